"""Our step and our scores in float32 and in bfloat16, on a processor that has the latter."""

import statistics
from collections.abc import Iterator

import llvmlite.binding

from benchmarks.peers.step import NARROW, narrow_step, our_loader, our_step
from benchmarks.results import OURS, Row
from benchmarks.run import Run, graph
from benchmarks.sections import HEAP_KEPT
from benchmarks.workloads import PRODUCTS, REDDIT
from pyg_sage_ext import fit

ENVIRONMENT = HEAP_KEPT

_SECONDS = 6
_SEEDS = range(5)
_PRECISIONS = {OURS: "fp32", NARROW: "bf16"}


def measure(run: Run) -> Iterator[list[Row]]:
    # Without these instructions oneDNN emulates the type, which is slower than float32.
    if not run.quick and "+avx512bf16" not in llvmlite.binding.get_host_cpu_features().flatten():
        return
    for workload in map(run.sized, (PRODUCTS, REDDIT)):
        for variant in ("mean", "gcn", "maxpool"):
            if run.wants(case := f"{workload.name}, {variant}"):
                data = graph(workload)
                steps = {
                    name: make(workload, variant, data.x, our_loader(workload, data))
                    for name, make in {OURS: our_step, NARROW: narrow_step}.items()
                }
                yield run.time(case, steps, _SECONDS)
    for name in ("Cora", "PubMed", "Photo") if run.data else ():
        if run.wants(case := f"{name}, test accuracy"):
            yield [_accuracy(run, case, name, contender) for contender in _PRECISIONS]


def _accuracy(run: Run, case: str, name: str, contender: str) -> Row:
    data, precision = run.whole(name), _PRECISIONS[contender]
    reports = [fit(data, precision=precision, seed=seed, progress=False).report for seed in _SEEDS]
    scores = [100 * report["test"] for report in reports]
    spread = len(scores), min(scores), max(scores)
    return Row(run.section, case, contender, statistics.mean(scores), "%", *spread)
