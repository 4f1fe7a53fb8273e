"""One module for each section. Its ``measure(run)`` yields the rows of one case after another."""

NAMES = (
    "job",
    "aggregation",
    "layer",
    "lstm",
    "edge_features",
    "sampler",
    "step",
    "bfloat16",
    "models",
    "temporal",
    "own_layers",
    "sparse",
    "inference",
    "own_inference",
    "standing",
    "memory",
    "reading",
    "threads",
)

# glibc reads this when a process starts, so the command gives a section whose ENVIRONMENT it is a
# process of its own.
HEAP_KEPT = {"GLIBC_TUNABLES": "glibc.malloc.mmap_max=0:glibc.malloc.trim_threshold=17179869184"}
