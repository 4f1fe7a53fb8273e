"""``fast.inference`` for every node, beside PyG's layer-wise recipe on the same model."""

import platform
from collections.abc import Iterator
from typing import Any

import torch
import torch_geometric.nn as pyg

import pyg_sage_ext
from benchmarks.peers.step import peer_loader_class
from benchmarks.results import OURS, Row
from benchmarks.run import Run, graph
from benchmarks.sections.memory import added_peak
from benchmarks.sections.step import noted
from benchmarks.timing import check_equal
from benchmarks.workloads import SKEWED

_LAYERWISE = "PyG inference"
_CASES: dict[str, tuple[Any, dict[str, Any], float | None]] = {
    "3 SAGEConv, batch norm": (pyg.GraphSAGE, {"norm": "batch_norm"}, 12),
    "3 GINConv": (pyg.GIN, {}, None),
    "3 GATConv": (pyg.GAT, {"heads": 4}, None),
}


def measure(run: Run) -> Iterator[list[Row]]:
    for case in filter(run.wants, _CASES):
        yield from _compare(run, case, *_CASES[case])


def _compare(
    run: Run, case: str, kind: Any, options: dict[str, Any], target: float | None
) -> Iterator[list[Row]]:
    workload = run.sized(SKEWED)
    data, widths = graph(workload), (workload.num_features, workload.width)
    model = kind(*widths, len(workload.fan_out), workload.num_classes, **options).eval()
    fast = pyg_sage_ext.to_minibatch(model)
    loader = peer_loader_class(data)(data, [-1], batch_size=4096)
    calls = {
        OURS: lambda: fast.inference(data, progress_bar=False),
        _LAYERWISE: torch.no_grad()(lambda: model.inference(loader, cache=True)),
    }
    check_equal(_LAYERWISE, calls[_LAYERWISE](), calls[OURS]())
    targets = {} if target is None else {_LAYERWISE: target}
    yield noted(run.time(case, calls, 2, targets, warm_up=False))
    if target is not None and platform.libc_ver()[0] == "glibc":
        peaks = {name: added_peak(call) for name, call in calls.items()}
        yield noted([Row(run.section, f"{case}: memory", *each, "MB") for each in peaks.items()])
