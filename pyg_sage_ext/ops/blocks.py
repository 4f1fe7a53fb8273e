"""Blocks: one adjacency per layer, holding only the rows that the next layer reads."""

from typing import NamedTuple

import torch
from torch import Tensor

from .adjacency import Adjacency


class Sample(NamedTuple):
    """What our loaders know of a batch beyond PyG's fields. They leave it in ``batch._sample``."""

    rows: Tensor  # each node's row in the whole graph; `n_id` may be the user's own attribute
    hops: int
    blocks: list[Adjacency] | None = None  # only when every layer has its own draw


torch.serialization.add_safe_globals([Sample])  # so a saved batch loads wherever PyG's does


def trim(adjacency: Adjacency, num_seeds: int, depth: int) -> list[Adjacency]:
    """The blocks, first layer first, that give the first `num_seeds` rows after `depth` layers.

    Each block keeps the shortest prefix of the nodes that holds all its sources. That is right
    for any numbering, and least where nodes are numbered hop by hop, as samplers do. It needs no
    per-hop counts, which some samplers lack and which a user's transform makes wrong.
    """
    rowptr, col = adjacency.rowptr, adjacency.col
    if col.device.type == "cpu":
        sizes = [num_seeds]
        for _ in range(depth):
            read = col[: int(rowptr[sizes[-1]])]
            sizes.append(max(sizes[-1], int(read.max()) + 1 if len(read) else 0))
        edges = rowptr[sizes].tolist()
    else:
        sizes, edges = _prefixes_on_device(rowptr, col, num_seeds, depth)
    return [
        adjacency.part(slice(sizes[hop]), slice(edges[hop]), sizes[hop + 1])
        for hop in reversed(range(depth))
    ]


def _prefixes_on_device(
    rowptr: Tensor, col: Tensor, num_seeds: int, depth: int
) -> tuple[list[int], list[int]]:
    """Node and edge counts hop by hop, read back with one wait for all hops."""
    place = torch.arange(col.size(0) + 1, device=col.device)
    needed = torch.cat([col + 1, col.new_zeros(1)])  # never empty, so it has a maximum
    sizes = [rowptr.new_full((1,), num_seeds)]
    for _ in range(depth):
        read = needed * (place < rowptr.index_select(0, sizes[-1]))
        sizes.append(torch.maximum(sizes[-1], read.max()))
    counts = torch.cat(sizes)
    nodes, edges = torch.stack([counts, rowptr.index_select(0, counts)]).tolist()
    return nodes, edges
