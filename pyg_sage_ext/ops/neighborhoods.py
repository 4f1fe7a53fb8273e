"""The whole neighbourhoods of some nodes, layer by layer, for exact inference."""

from typing import NamedTuple

import torch
from torch import Tensor

from pyg_sage_ext.kernels.interface import index_dtype
from pyg_sage_ext.ops.adjacency import Adjacency, taken
from pyg_sage_ext.ops.blocks import EdgeType, NodeType, ends
from pyg_sage_ext.ops.features import row_entries

Nodes = dict[NodeType, Tensor | None]  # None stands for all of a type's nodes, in order


class LayerGraph(NamedTuple):
    """One layer's work. Its sources are the rows that the layer before it computed."""

    sizes: dict[NodeType, int]  # of the targets
    blocks: dict[EdgeType, Adjacency]
    own: Nodes  # each target's row among its type's sources


def neighborhoods(
    edges: dict[EdgeType, Adjacency], sizes: dict[NodeType, int], nodes: Nodes, depth: int
) -> tuple[Nodes, list[LayerGraph]]:
    """The nodes whose features are read, and the hops from there to `nodes`, first layer first."""
    device = next((each.col.device for each in edges.values()), torch.device("cpu"))
    nodes = {kind: None if rows is None else rows.to(device) for kind, rows in nodes.items()}
    hops = []
    for _ in range(depth):
        into = {
            name: edges_into(each, nodes[ends(name)[1]])
            for name, each in edges.items()
            if ends(name)[1] in nodes
        }
        sources: Nodes = {}
        hop = LayerGraph(
            {k: sizes[k] if rows is None else len(rows) for k, rows in nodes.items()}, {}, {}
        )
        for kind in dict.fromkeys([*nodes, *(ends(name)[0] for name in into)]):
            out_of = {name: each for name, each in into.items() if ends(name)[0] == kind}
            own = nodes.get(kind, torch.arange(0, device=device))
            sources[kind], place = _needed(sizes[kind], own, list(out_of.values()))
            if kind in nodes:
                hop.own[kind] = own if place is None else place[own]
            for name, each in out_of.items():
                hop.blocks[name] = _renumbered(each, sources[kind], place)
        hops.append(hop)
        nodes = sources
    return nodes, hops[::-1]


def edges_into(edges: Adjacency, targets: Tensor | None) -> Adjacency:
    if targets is None:
        return edges
    rowptr, places = row_entries(edges.rowptr, targets)
    values = taken(edges.weight, places), taken(edges.edge_attr, places)
    return Adjacency(rowptr, edges.col.index_select(0, places), edges.num_sources, *values)


def _needed(
    size: int, own: Tensor | None, out_of: list[Adjacency]
) -> tuple[Tensor | None, Tensor | None]:
    """The nodes that are targets or sources, and each node's place among them; None if all are."""
    if own is None:
        return None, None
    needed = torch.zeros(size, dtype=torch.bool, device=own.device).index_fill_(0, own, True)
    for edges in out_of:
        needed.index_fill_(0, edges.col.long(), True)
    nodes = needed.nonzero().view(-1)
    return (None, None) if len(nodes) == size else (nodes, needed.cumsum(0) - 1)


def _renumbered(edges: Adjacency, sources: Tensor | None, place: Tensor | None) -> Adjacency:
    if sources is None or place is None:
        return edges
    dtype = index_dtype(len(place), edges.num_edges, edges.num_targets)
    col = place.to(dtype).index_select(0, edges.col)
    return edges.over(col, len(sources))
