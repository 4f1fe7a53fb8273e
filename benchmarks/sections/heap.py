"""The step again with glibc keeping its heap, which spares everyone most page faults."""

from collections.abc import Iterator

from benchmarks.peers.step import EXPERT, STOCK, SWAPPED, TRIMMED
from benchmarks.results import Row
from benchmarks.run import Run
from benchmarks.sections.step import compare
from benchmarks.workloads import PRODUCTS, REDDIT

# glibc reads this when a process starts, so the command gives the section a process of its own.
ENVIRONMENT = {"GLIBC_TUNABLES": "glibc.malloc.mmap_max=0:glibc.malloc.trim_threshold=17179869184"}

_CASES = (
    (PRODUCTS, "mean", (EXPERT,)),
    (REDDIT, "mean", (STOCK, TRIMMED, EXPERT, SWAPPED)),
    (REDDIT, "meanpool", (EXPERT,)),
    (REDDIT, "maxpool", (EXPERT,)),
)


def measure(run: Run) -> Iterator[list[Row]]:
    for workload, variant, names in _CASES:
        if run.wants(case := f"{workload.name}, {variant}"):
            yield compare(run, case, run.sized(workload), variant, names, {})
