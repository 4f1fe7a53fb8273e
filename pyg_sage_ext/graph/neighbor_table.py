"""The authors' fixed table of neighbours, from which their batches are drawn."""

import torch
from torch import Tensor

from pyg_sage_ext.graph.graph import Graph
from pyg_sage_ext.graph.memory import check_fits
from pyg_sage_ext.graph.randomness import generator

_TABLE_BYTES = 64  # for each entry, while the table is being made


def neighbor_table(graph: Graph, size: int, key: int) -> Graph:
    """Exactly `size` edges of each relation into each node that has any: a random choice of a
    longer list, and draws with replacement from a shorter one."""
    draws = generator(key)
    return graph.keeping(
        {name: _table(edges.index[1].cpu(), size, draws) for name, edges in graph.edges.items()}
    )


def _table(target: Tensor, size: int, draws: torch.Generator) -> Tensor:
    degree = torch.bincount(target)[:, None]
    start, filled = degree.cumsum(0) - degree, degree.view(-1) > 0
    start, degree = start[filled], degree[filled]
    check_fits(
        len(degree) * size * _TABLE_BYTES,
        f"A table of {size} neighbours for {len(degree):,} nodes",
        "Set `neighbor_table` lower, or to 0.",
    )
    order = torch.randperm(len(target), generator=draws)
    order = order[target[order].argsort(stable=True)]
    drawn = torch.randint(2**62, (len(degree), size), generator=draws) % degree
    return order[(start + torch.where(degree >= size, torch.arange(size), drawn)).view(-1)]
