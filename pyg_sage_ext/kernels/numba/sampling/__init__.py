"""The CPU sampler's kernels. They take NumPy arrays."""
