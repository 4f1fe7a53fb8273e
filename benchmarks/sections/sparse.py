"""A step on bag-of-words features kept sparse, beside PyG on their dense copy."""

import copy
from collections.abc import Iterator

from benchmarks.peers import step as peers
from benchmarks.peers.step import EXPERT, STOCK
from benchmarks.results import OURS, Row
from benchmarks.run import Run
from benchmarks.sections.step import noted
from benchmarks.timing import check_equal
from benchmarks.workloads import REAL


def measure(run: Run) -> Iterator[list[Row]]:
    if not run.wants(case := f"{run.label('facebook')}, mean"):
        return
    workload, sparse = run.sized(REAL["facebook"]), run.whole("facebook")
    dense = copy.copy(sparse)
    dense.x = sparse.x.to_dense()

    ours = peers.our_step(workload, "mean", sparse.x, peers.our_loader(workload, sparse))
    batches = peers.peer_loader(workload, dense)
    steps = {
        name: peers.peer_step(name, workload, "mean", ours, batches) for name in (STOCK, EXPERT)
    }
    found, batch = ours.evaluate(workload.batch(sparse)), workload.batch(dense)  # the same draw
    for name, step in steps.items():
        check_equal(name, step.evaluate(batch), found)
    yield noted(run.time(case, {OURS: ours, **steps}, 1.5, {STOCK: 20}))
