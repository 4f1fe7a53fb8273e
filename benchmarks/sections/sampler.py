"""Every sampling mode beside pyg-lib and torch-sparse. `benchmarks.sampler` makes the cases."""

from collections.abc import Iterator

from benchmarks.results import Row
from benchmarks.run import Run
from benchmarks.sampler import cases
from benchmarks.workloads import PRODUCTS, REDDIT


def measure(run: Run) -> Iterator[list[Row]]:
    for case, contenders in cases(run.quick):
        if run.wants(case):
            target = 8 if case in (PRODUCTS.name, REDDIT.name) else 1
            yield run.time(case, contenders, 0.5, {"pyg-lib": target})
