"""Cutting all the edges of a batch down to those that lead to its seeds.

Each layer keeps the shortest prefix of a type's nodes that holds all the sources it needs. That is
right for any numbering, and least where nodes are numbered hop by hop, as samplers do. It needs no
per-hop counts, which some samplers lack and which a user's transform makes wrong. Only the edges
that our device sampler drew, which are trusted, bring their own.
"""

from typing import Any

import torch
from torch import Tensor

from pyg_sage_ext.ops.adjacency import compress
from pyg_sage_ext.ops.blocks import Block, EdgeType, MiniBatch, NodeType, ends
from pyg_sage_ext.ops.checks import check_edge_index
from pyg_sage_ext.ops.edges import agreed_size, is_matrix, stated_sizes, to_adjacency
from pyg_sage_ext.ops.trusted import trusted

Count = Any  # an int on the host, and a tensor of one element on a device


def whole_block(edges: Any, num_sources: int, num_targets: int, flipped: bool = False) -> Block:
    """A user's ``edge_index`` or sparse matrix, checked, as a block with every target."""
    drawn = None if flipped else trusted(edges)
    if drawn is not None and drawn.num_sources == num_sources == num_targets:
        return drawn
    stated = stated_sizes(edges)
    agreed_size(stated[0], num_sources, "x")
    agreed_size(stated[1], num_targets, "The targets' x")
    if is_matrix(edges):
        like = edges if isinstance(edges, Tensor) else edges.storage.col()
        matrix = to_adjacency(edges, like, (num_sources, num_targets))
        return Block(matrix.rowptr, matrix.col, num_sources, matrix.weight)
    rowptr, col, places = compress(check_edge_index(edges), num_sources, num_targets, flipped, True)
    return Block(rowptr, col, num_sources, None, places, col.size(0))


def first_targets(whole: Block, count: int) -> Block:
    """The block of the first `count` targets. On a device, this waits once."""
    if count == whole.num_targets:
        return whole
    return whole.first(count, *_on_host(list(_reach(whole, count))))


def trim(edges: dict[EdgeType, Block], seeds: dict[NodeType, int], depth: int) -> MiniBatch:
    """The blocks that give the `seeds` after `depth` layers. On a device, this waits once."""
    needed: dict[NodeType, Count] = dict(seeds)
    reached: list[dict[EdgeType, tuple[Count, Count]]] = []
    for _ in range(depth):
        into = {name: ends(name)[1] for name in edges if ends(name)[1] in needed}
        reached.append({name: _reach(edges[name], needed[kind]) for name, kind in into.items()})
        for name, (_, sources) in reached[-1].items():
            needed[ends(name)[0]] = _larger(needed.get(ends(name)[0], 0), sources)

    counts = iter(_on_host([n for hop in reached for pair in hop.values() for n in pair]))
    sizes, blocks = [dict(seeds)], []
    for hop in reached:
        targets, read, layer = sizes[-1], dict(sizes[-1]), {}
        for name in hop:
            (source, target), num_edges, num_sources = ends(name), next(counts), next(counts)
            if source == target:  # a layer may read the targets' own rows among the sources
                num_sources = max(num_sources, targets[target])
            layer[name] = edges[name].first(targets[target], num_edges, num_sources)
            read[source] = max(read.get(source, 0), num_sources)
        sizes.append(read)
        blocks.append(layer)
    return MiniBatch({}, blocks[::-1], sizes[::-1])


def _reach(whole: Block, targets: Count) -> tuple[Count, Count]:
    """The number of edges of the first `targets`, and of the sources up to the last they read."""
    if isinstance(targets, int) and targets in whole.reaches:
        return whole.reaches[targets]
    rowptr, col = whole.rowptr, whole.col
    if col.device.type == "cpu":
        num_edges = int(rowptr[targets])
        return num_edges, int(col[:num_edges].max()) + 1 if num_edges else 0
    ended = rowptr[targets : targets + 1] if isinstance(targets, int) else rowptr[targets]
    is_read = torch.arange(col.size(0) + 1, device=col.device) < ended
    needed = torch.cat([col + 1, col.new_zeros(1)])  # never empty, so it has a maximum
    return ended, (needed * is_read).amax(0, keepdim=True).long()


def _larger(known: Count, found: Count) -> Count:
    return found.clamp(min=known) if isinstance(found, Tensor) else max(known, found)


def _on_host(counts: list[Count]) -> list[int]:
    return torch.cat(counts).tolist() if counts and isinstance(counts[0], Tensor) else counts
