"""Pooling messages that join a source's row with an edge's features."""

import torch.nn.functional as F
from torch import Tensor

from pyg_sage_ext.ops.adjacency import Adjacency
from pyg_sage_ext.ops.per_edge import PerEdge
from pyg_sage_ext.ops.reduce import reduce_rows


def over_edges(adjacency: Adjacency) -> Adjacency:
    """The same edges and weights, over a matrix that has a row for each edge."""
    edges = PerEdge(adjacency).into_targets
    edges.weight = adjacency.weight
    return edges


def joined_rows(h: Tensor, edge_attr: Tensor, matrix: Tensor, adjacency: Adjacency) -> Tensor:
    """``h[source] + edge_attr @ matrix.T``, with a row for each edge."""
    return PerEdge(adjacency).of_sources(h) + F.linear(edge_attr, matrix)


def pool_rows(
    h: Tensor, edge_attr: Tensor, matrix: Tensor, adjacency: Adjacency, reduce: str
) -> Tensor:
    """`reduce_rows` of the messages ``relu(h[source] + edge_attr @ matrix.T)``."""
    messages = joined_rows(h, edge_attr, matrix, adjacency).relu()
    return reduce_rows(messages, over_edges(adjacency), reduce)
