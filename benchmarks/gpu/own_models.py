"""`to_minibatch` on models with a batch norm or with PyG's other layers, and their inference."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import torch
from torch_geometric.data import Data

from benchmarks.gpu.trial import Trial
from benchmarks.peers import step as peers
from benchmarks.results import OURS, Row
from benchmarks.sections.own_layers import CASES, Model, checked_steps
from benchmarks.timing import check_equal
from benchmarks.workloads import SKEWED, Workload
from pyg_sage_ext import to_minibatch

NORMS = ["2 SAGEConv, batch norm", "3 SAGEConv, batch norm", "3 SAGEConv, batch norm, kept_rows"]
LAYERS = ["3 GraphConv", "3 GINConv", "3 GCNConv", "3 GATConv"]

_INFERRED = ["3 SAGEConv, batch norm", "3 GCNConv"]
_WHOLE = "PyG, whole graph"


def steps(trial: Trial, names: list[str]) -> Iterator[list[Row]]:
    """Each is first compared with the plain call, a batch norm in training mode."""
    data = trial.graph(trial.sized(SKEWED))
    for name in names[:1] if trial.smoke else names:
        with trial.going_on(name):
            case = CASES[name]
            workload = trial.sized(replace(SKEWED, fan_out=SKEWED.fan_out[: case.depth]))
            loaders = peers.our_loader(workload, data), peers.peer_loader(workload, data)
            small = replace(workload, batch_size=8).batch(data)
            calls = checked_steps(workload, case, data.x, (*loaders, small))
            yield trial.compared("step", f"to_minibatch, {name}", calls, lambda _: None)


def inference(trial: Trial) -> Iterator[list[Row]]:
    """Every node's output, with the graph on the device and on the host."""
    workload = trial.sized(SKEWED)
    graphs = {OURS: trial.graph(workload), f"{OURS}, from the host": workload.graph()}
    for name in _INFERRED:
        with trial.going_on(name):
            yield _inference(trial, workload, name, graphs)


@torch.no_grad()
def _inference(trial: Trial, workload: Workload, name: str, graphs: dict[str, Data]) -> list[Row]:
    model = Model(workload, CASES[name]).to(trial.device).eval()
    infer = partial(to_minibatch(model).inference, progress_bar=False)
    calls = {each: partial(infer, data) for each, data in graphs.items()}
    calls[_WHOLE] = partial(model, graphs[OURS].x, graphs[OURS].edge_index)
    expected = calls[_WHOLE]().cpu()

    def verify(each: str) -> None:
        check_equal(each, calls[each]().cpu(), expected)

    return trial.compared("inference", f"to_minibatch, {name}", calls, verify)
