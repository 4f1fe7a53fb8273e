"""Treating PyG's two kinds of sampler output alike: a homogeneous graph's only type is None."""

from collections.abc import Callable
from itertools import accumulate, pairwise
from typing import Any

import torch
from torch import Tensor
from torch_geometric.sampler import HeteroSamplerOutput, SamplerOutput

from pyg_sage_ext.ops.adjacency import Adjacency
from pyg_sage_ext.ops.blocks import EdgeType
from pyg_sage_ext.sampling.drawn import Drawn, Edges
from pyg_sage_ext.sampling.expand import Plan

Output = Any  # SamplerOutput or HeteroSamplerOutput

# Not `edge`: 32-bit node ids may come with more edges than 32 bits can count.
_INDICES = ("node", "row", "col", "batch", "orig_row", "orig_col")


def by_type(value: Any) -> dict[Any, Any]:
    return value if isinstance(value, dict) else {None: value}


def to_pyg(drawn: Drawn, plan: Plan) -> Output:
    edges = drawn.edges.items()
    out = HeteroSamplerOutput(
        node=drawn.nodes,
        row={name: each.source for name, each in edges},
        col={name: each.target for name, each in edges},
        edge={name: each.position for name, each in edges},
        batch=drawn.subgraph,
    )
    if not plan.induced:  # induced edges belong to no hop
        out.num_sampled_nodes = {
            kind: [b - a for a, b in pairwise([0, *known])] for kind, known in drawn.known.items()
        }
        out.num_sampled_edges = {name: each.per_hop for name, each in edges}
    if None not in drawn.nodes:
        return out
    return SamplerOutput(**{name: value[None] for name, value in vars(out).items() if value})


def resampled_blocks(out: SamplerOutput, weight: Tensor | None) -> list[Adjacency]:
    """The blocks of a batch in which every layer has its own draw: the paper's Algorithm 2."""
    edges = Edges(out.row, out.col, out.edge, out.num_sampled_edges)
    drawn = Drawn({None: out.node}, {None: list(accumulate(out.num_sampled_nodes))}, {None: edges})
    weights: dict[EdgeType, Tensor] = {}
    if weight is not None:
        weights[None] = weight.reshape(len(out.row)).to(out.row.device)
    return [layer[None] for layer in drawn.minibatch([None], weights, resample=True).blocks]


def mapped(value: Any, function: Callable[[Any, Tensor], Tensor]) -> Any:
    """Apply `function(type, tensor)` to a field of an output."""
    items = {k: None if v is None else function(k, v) for k, v in by_type(value).items()}
    return items if isinstance(value, dict) else items[None]


def with_dtype(out: Output, dtype: torch.dtype) -> Output:
    """Give the indices of `out` the type of the user's edges, as PyG's sampler does."""
    if dtype != torch.int64:
        for name in _INDICES:
            setattr(out, name, mapped(getattr(out, name), lambda _, index: index.to(dtype)))
    return out
