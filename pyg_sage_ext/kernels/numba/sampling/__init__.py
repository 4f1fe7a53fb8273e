"""The CPU sampler's kernels. They take NumPy arrays, and run on the calling thread."""
