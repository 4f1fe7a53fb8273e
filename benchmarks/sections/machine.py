"""The limits behind every floor."""

from collections.abc import Iterator

from benchmarks import limits
from benchmarks.results import Row
from benchmarks.run import Run


def measure(run: Run) -> Iterator[list[Row]]:
    found = {"copy, bytes read and written": (limits.bandwidth(run.quick), "GB/s")}
    for engine, rate in limits.matrix_rates(run.quick).items():
        found[f"float32 product, {engine}"] = rate, "GFLOP/s"
    for case, (value, unit) in found.items():
        if run.wants(case):
            yield [Row(run.section, case, "best", value / 1e9, unit)]
