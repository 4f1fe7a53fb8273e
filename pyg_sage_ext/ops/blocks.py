"""Mini-batches as the layers read them: per layer, only the rows that the next layer needs.

Everything is keyed by node type or edge type. A homogeneous graph has the one key None.
"""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from pyg_sage_ext.ops.adjacency import Adjacency

NodeType = str | None
EdgeType = tuple[str, str, str] | None


def ends(edge_type: EdgeType) -> tuple[NodeType, NodeType]:
    """The node types of a relation's sources and of its targets."""
    return (None, None) if edge_type is None else (edge_type[0], edge_type[-1])


class Block(Adjacency):
    """One layer's edges of one relation. A layer takes it in place of ``edge_index``.

    The layer reads the first `num_sources` rows of the sources' features, and computes the first
    `num_targets` rows of the targets. A block that was cut from a batch's ``edge_index`` knows its
    edges' `places` among the `total` there, so that it can pick its own edge weights.
    """

    def __init__(
        self,
        rowptr: Tensor,
        col: Tensor,
        num_sources: int,
        weight: Tensor | None = None,
        places: Tensor | None = None,
        total: int = 0,
    ) -> None:
        super().__init__(rowptr, col, num_sources, weight)
        self.places, self.total = places, total

    def to(self, device: torch.device | str) -> "Block":
        """The same block on `device`."""
        weight, places = (None if t is None else t.to(device) for t in (self.weight, self.places))
        rowptr, col = self.rowptr.to(device), self.col.to(device)
        return Block(rowptr, col, self.num_sources, weight, places, self.total)

    def __repr__(self) -> str:
        sizes = f"num_sources={self.num_sources}, num_targets={self.num_targets}"
        return f"Block({sizes}, num_edges={self.num_edges})"


@dataclass(frozen=True)
class MiniBatch:
    """A sampled batch, which the layers trust.

    The nodes of each type are numbered so that every layer reads and writes a prefix of them.
    Layer ``i`` reads the first ``sizes[i][type]`` nodes and, through ``blocks[i]``, computes the
    first ``sizes[i + 1][type]``. So ``sizes[-1]`` counts the seeds. A type or a relation that
    cannot reach a seed from some layer has no entry there. One that could, but drew nothing in
    this batch, has an empty entry, so that the same weights get a gradient in every step.
    """

    rows: dict[NodeType, Tensor]  # each node's row in the whole graph
    blocks: list[dict[EdgeType, Block]]
    sizes: list[dict[NodeType, int]]

    @property
    def num_seeds(self) -> dict[NodeType, int]:
        return self.sizes[-1]

    def to(self, device: torch.device) -> "MiniBatch":
        rows = {kind: nodes.to(device) for kind, nodes in self.rows.items()}
        blocks = [{name: block.to(device) for name, block in each.items()} for each in self.blocks]
        return MiniBatch(rows, blocks, self.sizes)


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
