"""Mini-batches as the layers read them: per layer, only the rows that the next layer needs.

Everything is keyed by node type or edge type. A homogeneous graph has the one key None.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from types import MappingProxyType
from typing import Any, NamedTuple

import torch
from torch import Tensor

from pyg_sage_ext.ops.adjacency import Adjacency, taken
from pyg_sage_ext.ops.checks import check_edge_attr, check_edge_weight

NodeType = str | None
EdgeType = tuple[str, str, str] | None


def ends(edge_type: EdgeType) -> tuple[NodeType, NodeType]:
    """The node types of a relation's sources and of its targets."""
    return (None, None) if edge_type is None else (edge_type[0], edge_type[-1])


class Block(Adjacency):
    """One layer's edges of one relation, from `to_blocks`. A layer takes it as ``edge_index``.

    Attributes:
        num_sources: The layer reads this many leading rows of the sources' features.
        num_targets: The layer computes this many leading rows of the targets.
        num_edges: The number of edges into those targets.

    Example:
        >>> import torch
        >>> from torch_geometric.data import Data
        >>> from pyg_sage_ext import NeighborLoader, to_blocks
        >>> path = Data(edge_index=torch.tensor([[1, 2, 3], [0, 1, 2]]), num_nodes=4)
        >>> first, second = to_blocks(next(iter(NeighborLoader(path, [-1, -1]))))
        >>> first, second.num_targets
        (Block(num_sources=3, num_targets=2, num_edges=2), 1)
    """

    # Where a sampler knows them: for some numbers of first targets, their edges and sources.
    reaches: Mapping[int, tuple[int, int]] = MappingProxyType({})

    def __init__(
        self,
        rowptr: Tensor,
        col: Tensor,
        num_sources: int,
        weight: Tensor | None = None,
        places: Tensor | slice | None = None,
        total: int = 0,
        edge_attr: Tensor | None = None,
    ) -> None:
        super().__init__(rowptr, col, num_sources, weight, edge_attr)
        # The edges' places among all those of the batch, by which the block picks its weights.
        self.places, self.total = places, total

    def first(self, num_targets: int, num_edges: int, num_sources: int) -> "Block":
        """The first targets' edges. The caller knows their counts, so the device is not asked."""
        weight, places = None if self.weight is None else self.weight[:num_edges], self.places
        if places is not None:
            places = slice(0, num_edges) if isinstance(places, slice) else places[:num_edges]
        rowptr, col = self.rowptr[: num_targets + 1], self.col[:num_edges]
        edge_attr = taken(self.edge_attr, slice(num_edges))
        return self._bounded(Block(rowptr, col, num_sources, weight, places, self.total, edge_attr))

    def weighted(self, edge_weight: Tensor | None) -> "Block":
        """The same edges, with their share of a weight for each edge of the batch."""
        if edge_weight is None:
            if self.weight is None:
                return self
        elif self.places is None:
            raise ValueError(
                "edge_weight goes with an edge_index, but this block was not cut from one. Put "
                "the weights of a sparse adjacency in the values of a torch sparse matrix."
            )
        else:
            check_edge_weight(edge_weight, self.col.new_empty(2, 1).expand(2, self.total))
            edge_weight = self.picked(edge_weight.reshape(-1))
        edges = (self.rowptr, self.col, self.num_sources)
        return self._bounded(Block(*edges, edge_weight, self.places, self.total, self.edge_attr))

    def with_edge_attr(self, edge_attr: Tensor | None) -> "Block":
        """The same edges with these features, which are in the block's own order."""
        edges = (self.rowptr, self.col, self.num_sources)
        return self._bounded(Block(*edges, self.weight, self.places, self.total, edge_attr))

    def with_batch_attr(self, edge_attr: Tensor | None) -> "Block":
        """The same edges, with their share of a row of features for each edge of the batch."""
        if edge_attr is None:
            return self
        if self.places is None:
            raise ValueError(
                "edge_attr goes with an edge_index, but this block was not cut from one."
            )
        edge_attr = check_edge_attr(edge_attr, self.total, self.col)
        return self.with_edge_attr(self.picked(edge_attr))

    def picked(self, values: Tensor) -> Tensor:
        """These edges' rows of `values`, which has one for each edge of the batch."""
        places = slice(0) if self.places is None and not self.num_edges else self.places
        assert places is not None
        return values[places] if isinstance(places, slice) else values.index_select(0, places)

    def to(self, device: torch.device | str) -> "Block":
        """The same block on `device`."""
        return self.moved(lambda tensor: tensor.to(device))

    def moved(self, move: Callable[[Tensor], Tensor]) -> "Block":
        """The same block with ``move(tensor)`` in place of each of its tensors."""
        weight = None if self.weight is None else move(self.weight)
        places = move(self.places) if isinstance(self.places, Tensor) else self.places
        edges = (move(self.rowptr), move(self.col), self.num_sources)
        edge_attr = None if self.edge_attr is None else move(self.edge_attr)
        return self._bounded(Block(*edges, weight, places, self.total, edge_attr))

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
        return self.moved(lambda tensor: tensor.to(device))

    def moved(self, move: Callable[[Tensor], Tensor]) -> "MiniBatch":
        """The same batch with ``move(tensor)`` in place of each of its tensors."""
        rows = {kind: move(nodes) for kind, nodes in self.rows.items()}
        blocks = [{name: block.moved(move) for name, block in each.items()} for each in self.blocks]
        return MiniBatch(rows, blocks, self.sizes)


class Sample(NamedTuple):
    """What our loaders know of a batch beyond PyG's fields. They leave it in ``batch._sample``."""

    # Each node's row in the whole graph, by type if there are types. `n_id` may be the user's own.
    rows: Tensor | dict[NodeType, Tensor]
    hops: int
    blocks: list[Adjacency] | None = None  # only when every layer has its own draw
    ids: dict[NodeType, Any] | None = None  # a copy of each `n_id` that is not its type's `rows`


torch.serialization.add_safe_globals([Sample])  # so a saved batch loads wherever PyG's does
