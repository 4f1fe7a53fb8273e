"""The step with glibc keeping its heap, which spares everyone most page faults."""

from collections.abc import Iterator

from benchmarks.peers.step import EXPERT, STOCK, SWAPPED, TRIMMED
from benchmarks.results import FLOOR, Row
from benchmarks.run import Run
from benchmarks.sections import HEAP_KEPT
from benchmarks.sections.step import compare
from benchmarks.tables import best_peer
from benchmarks.workloads import PRODUCTS, REDDIT

ENVIRONMENT = HEAP_KEPT

_CASES = (
    (PRODUCTS, "mean", (STOCK, EXPERT, SWAPPED)),
    (PRODUCTS, "gcn", (EXPERT,)),
    (PRODUCTS, "maxpool", (EXPERT,)),
    (REDDIT, "mean", (STOCK, TRIMMED, EXPERT, SWAPPED)),
    (REDDIT, "gcn", (EXPERT,)),
    (REDDIT, "meanpool", (EXPERT,)),
    (REDDIT, "maxpool", (EXPERT,)),
)
_OVER_FLOOR = 1.3
_OVER_BEST_PEER = {"products, mean": 2.8, "reddit, mean": 2.6}


def measure(run: Run) -> Iterator[list[Row]]:
    for workload, variant, names in _CASES:
        if run.wants(case := f"{workload.name}, {variant}"):
            rows = compare(run, case, run.sized(workload), variant, names)
            best = best_peer(rows)
            for row in rows:
                if row is best:
                    row.target = _OVER_BEST_PEER.get(case)
                elif row.contender == FLOOR:
                    row.target = 1 / _OVER_FLOOR
            yield rows
