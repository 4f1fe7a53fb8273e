"""The mean step with the heap kept, and with every contender limited to AVX2."""

from collections.abc import Iterator

from benchmarks.peers.step import EXPERT
from benchmarks.results import Row
from benchmarks.run import Run
from benchmarks.sections import HEAP_KEPT
from benchmarks.sections.step import compare
from benchmarks.workloads import PRODUCTS, REDDIT

ENVIRONMENT = HEAP_KEPT | {
    "ATEN_CPU_CAPABILITY": "avx2",
    "MKL_ENABLE_INSTRUCTIONS": "AVX2",
    "ONEDNN_MAX_CPU_ISA": "AVX2",
    "NUMBA_CPU_NAME": "haswell",
    "NUMBA_CPU_FEATURES": "+avx2,+fma,+f16c",
}


def measure(run: Run) -> Iterator[list[Row]]:
    for workload in (PRODUCTS, REDDIT):
        if run.wants(case := f"{workload.name}, mean"):
            yield compare(run, case, run.sized(workload), "mean", (EXPERT,))
