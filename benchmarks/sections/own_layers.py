"""A training step through `to_minibatch` with each kind of norm, and with PyG's other layers."""

import copy
import warnings
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import torch
import torch_geometric.nn as pyg
from torch import Tensor
from torch.nn import BatchNorm1d, Dropout, Identity, LayerNorm, Module, ModuleList
from torch_geometric.data import Data

import pyg_sage_ext
from benchmarks.peers.step import DROPOUT, STOCK, Step
from benchmarks.results import OURS, Row
from benchmarks.run import Run, graph
from benchmarks.sections import HEAP_KEPT
from benchmarks.sections.step import loaders, noted
from benchmarks.timing import check_equal
from benchmarks.workloads import SKEWED, Workload

ENVIRONMENT = HEAP_KEPT
_SECONDS = 1.5
_HEADS, _EDGE_DIM = 4, 8


def _gin(before: int, after: int) -> Module:
    return pyg.GINConv(pyg.MLP([before, before, after], norm=None))


def _gine(before: int, after: int) -> Module:
    return pyg.GINEConv(pyg.MLP([before, before, after], norm=None), edge_dim=_EDGE_DIM)


def _with_heads(kind: Any) -> Callable[[int, int], Module]:
    """Hidden layers have several heads, which share the width. The classes' layer has one."""

    def layer(before: int, after: int) -> Module:
        heads = _HEADS if after == before else 1
        return kind(before, after // heads, heads)

    return layer


class _Case(NamedTuple):
    layer: Callable[[int, int], Module] = pyg.SAGEConv
    norm: Callable[[int], Module] = Identity
    depth: int = 3
    target: float | None = None
    batch_norm: str = "all_rows"


CASES = {
    "3 SAGEConv": _Case(),
    "3 SAGEConv, torch's LayerNorm": _Case(norm=LayerNorm),
    "2 SAGEConv, batch norm": _Case(norm=BatchNorm1d, depth=2, target=7),
    "3 SAGEConv, batch norm": _Case(norm=BatchNorm1d, target=3.3),
    "3 SAGEConv, batch norm, kept_rows": _Case(norm=BatchNorm1d, target=15, batch_norm="kept_rows"),
    "2 SAGEConv, PyG's LayerNorm": _Case(norm=pyg.LayerNorm, depth=2),
    "3 SAGEConv, PyG's LayerNorm": _Case(norm=pyg.LayerNorm),
    "3 GraphConv": _Case(pyg.GraphConv, target=10),
    "3 GINConv": _Case(_gin, target=8),
    "3 GINEConv": _Case(_gine),
    "3 GCNConv": _Case(pyg.GCNConv, target=5),
    "3 GATConv": _Case(_with_heads(pyg.GATConv), target=3),
    "3 GATv2Conv": _Case(_with_heads(pyg.GATv2Conv)),
    "3 TransformerConv": _Case(_with_heads(pyg.TransformerConv)),
}


class Model(Module):
    """Each layer but the last is followed by the norm, a ReLU and dropout."""

    def __init__(self, workload: Workload, case: _Case) -> None:
        super().__init__()
        self.convs = ModuleList(case.layer(*widths) for widths in workload.layer_widths())
        self.norms = ModuleList(case.norm(workload.width) for _ in self.convs[1:])
        self.dropout = Dropout(DROPOUT)

    def forward(self, x: Tensor, edge_index: Tensor, edge_attr: Tensor | None = None) -> Tensor:
        edges = [edge_index] if edge_attr is None else [edge_index, edge_attr]
        for conv, norm in zip(self.convs, self.norms, strict=False):
            x = self.dropout(norm(conv(x, *edges)).relu())
        return self.convs[-1](x, *edges)


def measure(run: Run) -> Iterator[list[Row]]:
    for name in filter(run.wants, CASES):
        case = CASES[name]
        workload = run.sized(replace(SKEWED, fan_out=SKEWED.fan_out[: case.depth]))
        targets = {} if case.target is None else {STOCK: case.target}
        steps = checked_steps(workload, case, graph(workload).x, loaders(workload))
        yield noted(run.time(name, steps, _SECONDS, targets))


def checked_steps(workload: Workload, case: _Case, x: Tensor, batches: Any) -> dict[str, Step]:
    """Ours and stock PyG's, from the same weights, once they agree on a small batch."""
    our_batches, peer_batches, small_batch = batches
    plain = Model(workload, case).to(x.device)
    model = copy.deepcopy(plain)
    fast = pyg_sage_ext.to_minibatch(model, batch_norm=case.batch_norm)
    table = torch.randn(workload.num_edges, _EDGE_DIM).to(x) if case.layer is _gine else None

    def features(batch: Data) -> Tensor | None:
        return None if table is None else table.index_select(0, batch.e_id.to(x.device))

    def ours(batch: Data) -> Tensor:
        return fast(batch, None if "x" in batch else x, edge_attr=features(batch))

    def stock(batch: Data) -> Tensor:
        return plain(batch.x, batch.edge_index, features(batch))[: batch.batch_size]

    for each in model, plain:  # a batch norm is compared in training, where it should agree
        each.train(case.batch_norm == "all_rows").dropout.eval()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "to_minibatch loses")  # which it says only once
        check_equal(STOCK, stock(small_batch), ours(small_batch))
    return {
        OURS: Step(model.train(), ours, our_batches),
        STOCK: Step(plain.train(), stock, peer_batches),
    }
