"""The pools over edge features beside the same formula as a ``MessagePassing`` of PyG's."""

import itertools
from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor
from torch.nn import Module
from torch_geometric.nn import Linear, MessagePassing

from benchmarks.peers.aggregation import PYG
from benchmarks.results import OURS, Row
from benchmarks.run import Run, graph
from benchmarks.timing import Call, check_equal
from benchmarks.workloads import PRODUCTS
from pyg_sage_ext import MaxPoolSAGEConv, MeanPoolSAGEConv

POOLS = {"mean": MeanPoolSAGEConv, "max": MaxPoolSAGEConv}
_WIDTHS = ((32, 4), (64, 8), (128, 8), (128, 60))  # of the layer and of the edges' features


class PlainPool(MessagePassing):
    """It applies ``lin`` to each source once, and not to each edge."""

    def __init__(self, width: int, edge_dim: int, aggr: str) -> None:
        super().__init__(aggr)
        self.lin, self.lin_edge = Linear(width, width), Linear(edge_dim, width, bias=False)
        self.lin_l, self.lin_r = Linear(width, width), Linear(width, width, bias=False)

    def forward(self, x: tuple[Tensor, Tensor], edge_index: Tensor, edge_attr: Tensor) -> Tensor:
        out = self.propagate(edge_index, x=(self.lin(x[0]), x[1]), edge_attr=edge_attr)
        return self.lin_l(out) + self.lin_r(x[1])

    def message(self, x_j: Tensor, edge_attr: Tensor) -> Tensor:
        return (x_j + self.lin_edge(edge_attr)).relu()


def measure(run: Run) -> Iterator[list[Row]]:
    workload, batch = run.sized(PRODUCTS), None
    for aggr, (width, edge_dim) in itertools.product(POOLS, _WIDTHS):
        if run.wants(case := f"products batch, {aggr} pool, width {width}, edge_dim {edge_dim}"):
            batch = workload.batch(graph(workload)) if batch is None else batch
            sizes = batch.num_nodes, sum(batch.num_sampled_nodes[:-1])
            calls = partial(pool_calls, aggr, batch.edge_index, sizes, width, edge_dim)
            # In float32, rounding flips a few ReLUs or winners, and each moves the gradients.
            exact = calls(torch.float64)
            for found, expected in zip(exact[OURS](), exact[PYG](), strict=True):
                check_equal(OURS, found, expected)
            del exact
            yield run.time(case, calls(), 0.5)


def pool_calls(
    aggr: str,
    edge_index: Tensor,
    sizes: tuple[int, int],
    width: int,
    edge_dim: int,
    dtype: torch.dtype = torch.float32,
) -> dict[str, Call]:
    """Each gives the targets' outputs and the weights' gradients, from the same weights."""
    ours, theirs = POOLS[aggr](width, width, edge_dim=edge_dim), PlainPool(width, edge_dim, aggr)
    theirs.load_state_dict(ours.state_dict())
    device = edge_index.device
    x, grad = (torch.randn(size, width, device=device, dtype=dtype) for size in sizes)
    edge_attr = torch.randn(edge_index.size(1), edge_dim, device=device, dtype=dtype)

    def passes(conv: Module) -> list[Tensor]:
        out = conv((x, x[: len(grad)]), edge_index, edge_attr=edge_attr)
        weights = [weight for _, weight in sorted(conv.named_parameters())]
        return [out, *torch.autograd.grad(out, weights, grad)]

    return {
        OURS: partial(passes, ours.to(device, dtype)),
        PYG: partial(passes, theirs.to(device, dtype)),
    }
