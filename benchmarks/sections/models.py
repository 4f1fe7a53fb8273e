"""A training step of a user's own model through `to_minibatch`, on one node type and on four."""

from collections.abc import Iterator
from dataclasses import replace

from benchmarks.peers import models
from benchmarks.peers import step as peers
from benchmarks.peers.dgl import dgl_rows
from benchmarks.peers.step import STOCK
from benchmarks.results import OURS, Row
from benchmarks.run import Run, graph
from benchmarks.sections import HEAP_KEPT
from benchmarks.sections.step import loaders, noted, with_workers
from benchmarks.workloads import MAG, PRODUCTS

ENVIRONMENT = HEAP_KEPT

OWN = "own model"
_BUILT_IN = f"{OURS}, GraphSAGE without a norm"
_CASES = {
    OWN: (PRODUCTS, models.own_model_steps, {STOCK: 30, _BUILT_IN: 1 / 1.25}),
    MAG.name: (MAG, models.mag_steps, {STOCK: 12}),
}
_SECONDS = 2


def measure(run: Run) -> Iterator[list[Row]]:
    for case in filter(run.wants, _CASES):
        workload, build, targets = _CASES[case]
        workload = run.sized(workload)
        data, (our_batches, peer_batches, small_batch) = graph(workload), loaders(workload)
        steps = build(workload, data, our_batches, peer_batches)
        peers.check_steps(steps, small_batch)
        if case == OWN:
            steps[_BUILT_IN] = peers.our_step(workload, "mean", data.x, our_batches)
        rows = with_workers(run, run.time(case, steps, _SECONDS), workload, steps, _SECONDS)
        rows = noted(rows) + dgl_rows(run, case, workload, "mean", steps[STOCK], _SECONDS)
        yield [replace(row, target=targets.get(row.column)) for row in rows]
