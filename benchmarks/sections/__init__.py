"""One module for each section. Its ``measure(run)`` yields the rows of one case after another."""

NAMES = (
    "machine",
    "multiplication",
    "aggregation",
    "layer",
    "lstm",
    "sampler",
    "step",
    "heap",
    "avx2",
    "bfloat16",
    "models",
    "models_heap",
    "own_layers",
    "sparse",
    "inference",
    "own_inference",
    "standing",
    "memory",
    "reading",
    "startup",
    "growth",
    "threads",
    "serial",
)

# glibc reads this when a process starts, so the command gives a section whose ENVIRONMENT it is a
# process of its own.
HEAP_KEPT = {"GLIBC_TUNABLES": "glibc.malloc.mmap_max=0:glibc.malloc.trim_threshold=17179869184"}
