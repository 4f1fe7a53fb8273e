"""One `SAGEConv` with the import swapped and nothing else."""

import functools
import itertools
from collections.abc import Iterator
from typing import Any

import torch
import torch_geometric
from torch import Tensor

import pyg_sage_ext
from benchmarks.peers.aggregation import PYG
from benchmarks.results import OURS, Row
from benchmarks.run import Run
from benchmarks.sections.aggregation import PASSES
from benchmarks.timing import Call, check_equal
from benchmarks.workloads import Workload

# A graph or a number of nodes; the layer's widths; the target.
_INPUTS: tuple[tuple[str | int, int, int, float], ...] = (
    (30, 16, 16, 1),
    (30, 256, 256, 1),
    (300, 64, 64, 1),
    (3000, 64, 64, 1),
    ("Cora", 1433, 16, 1),
    ("PubMed", 128, 128, 1),
    ("Photo", 256, 256, 3),
)
_KINDS: dict[str, dict[str, Any]] = {"mean": {}, "maxpool": {"aggr": "max", "project": True}}
_DEGREE = 4


def measure(run: Run) -> Iterator[list[Row]]:
    for (name, inputs, outputs, target), kind, passes in itertools.product(_INPUTS, _KINDS, PASSES):
        label = run.label(name) if isinstance(name, str) else f"{name} nodes"
        case = f"{label}, {inputs} to {outputs}, {kind}, {passes}"
        if not run.wants(case) or (kind == "maxpool" and inputs > 256):
            continue
        if isinstance(name, str):
            edge_index, num_nodes = run.whole(name).edge_index, run.whole(name).num_nodes
        else:
            small = run.sized(Workload(label, name, name * _DEGREE, inputs, outputs))
            edge_index, num_nodes = small.edges(), small.num_nodes
        x = torch.randn(num_nodes, inputs, requires_grad=PASSES[passes])
        theirs = torch_geometric.nn.SAGEConv(inputs, outputs, **_KINDS[kind])
        ours = pyg_sage_ext.SAGEConv(inputs, outputs, **_KINDS[kind])
        ours.load_state_dict(theirs.state_dict())
        check_equal(OURS, ours(x, edge_index), theirs(x, edge_index))

        grad = torch.randn(num_nodes, outputs) if PASSES[passes] else None
        calls = {
            contender: layer_call(conv, x, edge_index, grad)
            for contender, conv in ((OURS, ours), (PYG, theirs))
        }
        flops = 2 * num_nodes * sum(p.numel() for p in theirs.parameters() if p.dim() == 2)
        floor = run.floor(case, flops=flops * (3 if PASSES[passes] else 1))
        yield [*run.time(case, calls, 0.25, {PYG: target}), floor]


def layer_call(conv: torch.nn.Module, x: Any, edge_index: Tensor, grad: Tensor | None) -> Call:
    """Forward alone under `no_grad`, or with `grad` the gradient of everything that takes one."""
    if grad is None:
        return functools.partial(torch.no_grad()(conv.__call__), x, edge_index)
    leaves = [*conv.parameters(), *[x] * (isinstance(x, Tensor) and x.requires_grad)]
    return lambda: torch.autograd.grad(conv(x, edge_index), leaves, grad)
