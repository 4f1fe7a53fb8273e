"""One module for each section. Its ``measure(run)`` yields the rows of one case after another."""

NAMES = (
    "machine",
    "aggregation",
    "layer",
    "lstm",
    "sampler",
    "step",
    "heap",
    "sparse",
    "inference",
    "memory",
    "startup",
    "growth",
    "threads",
)
