"""Exact scores for every node, beside PyG's layer-wise `inference` and its plain forward."""

from collections.abc import Iterator
from dataclasses import replace

import torch
import torch_geometric
from torch_geometric.data import Data

from benchmarks.peers.step import copy_weights, our_model, peer_loader_class
from benchmarks.results import OURS, Row
from benchmarks.run import Run, graph
from benchmarks.sections.step import noted
from benchmarks.timing import check_equal
from benchmarks.workloads import PRODUCTS, REAL, Workload

_LAYERWISE, _AT_ONCE = "PyG inference", "PyG forward"
_SMALL = replace(PRODUCTS.scaled(0.04), name="products at 1/25")


def measure(run: Run) -> Iterator[list[Row]]:
    if run.wants(_SMALL.name):
        yield _compare(run, _SMALL.name, _SMALL, graph(run.sized(_SMALL)))
    for name in ("Photo", "ppi"):
        if run.wants(case := run.label(name)):
            yield _compare(run, case, REAL[name], run.whole(name))


@torch.no_grad()
def _compare(run: Run, case: str, workload: Workload, data: Data) -> list[Row]:
    ours = our_model(workload, "mean").eval()
    theirs = torch_geometric.nn.GraphSAGE(
        workload.num_features, workload.width, len(workload.fan_out), workload.num_classes
    ).eval()
    copy_weights(ours, theirs)
    loader = peer_loader_class(data)(data, [-1], batch_size=4096)
    calls = {
        OURS: lambda: ours.inference(loader),
        _LAYERWISE: lambda: theirs.inference(loader, cache=True),
        _AT_ONCE: lambda: theirs(data.x, data.edge_index),
    }
    scores = {name: call() for name, call in calls.items()}
    for name, found in scores.items():
        check_equal(name, found, scores[OURS])

    rows = run.time(case, calls, 1, {_LAYERWISE: 5}, warm_up=False)
    noted([row for row in rows if row.contender == _LAYERWISE])
    flops = sum(
        4 * data.num_nodes * inputs * outputs for inputs, outputs in workload.layer_widths()
    )
    return [*rows, run.floor(case, traffic=data.x.nbytes + data.edge_index.nbytes, flops=flops)]
