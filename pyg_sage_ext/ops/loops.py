"""Self-loops, as PyG's ``GCNConv`` and attention layers add them to all the edges of a batch.

Those layers drop the loops that the edges already have. Dropping would make a device wait for the
new count, so here such an edge stays, with a weight of 0.
"""

import math

import torch
from torch import Tensor

from pyg_sage_ext.kernels import scatter
from pyg_sage_ext.ops.adjacency import Adjacency
from pyg_sage_ext.ops.backend import index_backend, kernels
from pyg_sage_ext.ops.blocks import Block
from pyg_sage_ext.ops.per_edge import PerEdge
from pyg_sage_ext.ops.reduce import reduce_rows

FILLS = {"add": "sum", "sum": "sum", "mean": "mean", "max": "max", "min": "min"}


def with_loops(whole: Block) -> Block:
    """`whole` with an edge from source ``t`` first in each row ``t``, at the place ``total + t``.

    Its weights are 1, and 0 for the loops that were there.
    """
    rowptr, count = whole.rowptr, whole.num_targets
    is_kept = ~_is_loop(whole)
    looped = Adjacency(rowptr, whole.col, whole.num_sources, is_kept.float()).with_self(None, False)
    places = _places(whole).long()
    heads = torch.arange(whole.total, whole.total + count, device=rowptr.device)
    places = kernels(index_backend(rowptr.device)).prepend(rowptr, places, heads)
    edges = (looped.rowptr, looped.col, whole.num_sources)
    out = Block(*edges, looped.weight, places, whole.total + count)
    out.longest = looped.longest
    out.reaches = {n: (size + n, max(read, n)) for n, (size, read) in whole.reaches.items()}
    return out


def loop_features(whole: Block, edge_attr: Tensor, fill: float | Tensor | str) -> Tensor:
    """A row for each target's loop: `fill`, or that reduction of its other edges' features."""
    shape = (whole.num_targets, edge_attr.size(1))
    if isinstance(fill, Tensor):
        return fill.to(edge_attr).expand(shape)
    if not isinstance(fill, str):
        return edge_attr.new_full(shape, fill)
    reduce, is_loop = FILLS[fill], _is_loop(whole).unsqueeze(1)
    rows = PerEdge(whole).into_targets
    counts = reduce_rows((~is_loop).float(), rows, "sum")
    neutral = {"max": -math.inf, "min": math.inf}.get(reduce, 0)
    features = whole.picked(edge_attr).masked_fill(is_loop, neutral)
    if reduce == "mean":
        return (reduce_rows(features, rows, "sum") / counts.clamp(min=1)).to(edge_attr.dtype)
    return reduce_rows(features, rows, reduce).masked_fill(counts == 0, 0)


def normalized(
    whole: Block, edge_weight: Tensor | None, loop: float | None, dtype: torch.dtype
) -> Block:
    """`whole` with the weights of PyG's ``gcn_norm``. New loops weigh `loop`; None adds none."""
    edges = whole if loop is None else with_loops(whole)
    if edge_weight is None:  # PyG then gives the loops a weight of 1, whatever it is told
        ones = edges.col.new_ones(edges.num_edges, dtype=dtype)
        weight = ones if edges.weight is None else edges.weight.to(dtype)
    elif loop is None:
        weight = whole.picked(edge_weight).to(dtype)
    else:
        assert edges.weight is not None
        given = edge_weight.to(dtype)
        weight = edges.picked(torch.cat([given, _loop_weights(whole, given, loop)]))
        weight = weight * edges.weight
    per_edge = PerEdge(edges)
    degree = reduce_rows(weight.unsqueeze(1), per_edge.into_targets, "sum")
    factor = degree.pow(-0.5)
    factor = factor.masked_fill(factor == math.inf, 0)
    weight = weight * (per_edge.of_sources(factor) * per_edge.of_targets(factor)).view(-1)
    out = Block(edges.rowptr, edges.col, edges.num_sources, weight, edges.places, edges.total)
    out.longest, out.reaches = edges.longest, edges.reaches
    return out


def _loop_weights(whole: Block, edge_weight: Tensor, default: float) -> Tensor:
    """A node keeps the weight of its last loop. As in PyG, all its loops get that gradient."""
    is_loop, rows = _is_loop(whole), PerEdge(whole).into_targets
    weight = whole.picked(edge_weight).masked_fill(~is_loop, 0)
    numbers = torch.arange(1, whole.num_edges + 1, dtype=torch.float64, device=weight.device)
    last = reduce_rows((numbers * is_loop).unsqueeze(1), rows, "max").view(-1).long()
    out = torch.cat([weight.new_full((1,), default), weight.detach()])[last]
    if not weight.requires_grad:
        return out
    total = reduce_rows(weight.unsqueeze(1), rows, "sum").view(-1)
    return out + (total - total.detach())


def _is_loop(whole: Block) -> Tensor:
    return whole.col == scatter.owners(whole.rowptr, whole.num_edges)


def _places(whole: Block) -> Tensor:
    if isinstance(whole.places, Tensor):
        return whole.places
    return torch.arange(whole.num_edges, device=whole.col.device)
