"""Reading any of PyG's sampled batches: the checking way to a `MiniBatch`."""

from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch_geometric.data import Data, HeteroData

from pyg_sage_ext.ops.blocks import Block, EdgeType, MiniBatch, NodeType, Sample, ends
from pyg_sage_ext.ops.features import check_range, is_sparse, to_csr
from pyg_sage_ext.ops.rows import Rows
from pyg_sage_ext.ops.trimming import trim, whole_block
from pyg_sage_ext.ops.trusted import trusted

NO_FEATURES = "The batch has no features. Pass the whole graph's matrix as x."


class BatchReader:
    """A ``Data`` or ``HeteroData`` from a neighbour loader, with everything keyed by type.

    If it `is_whole`, it is a whole graph instead, which has no seeds.
    """

    def __init__(self, batch: Any, caller: str, is_whole: bool = False) -> None:
        if not isinstance(batch, Data | HeteroData):
            what = "a graph" if is_whole else "a batch from a neighbour loader"
            raise TypeError(
                f"{caller} takes {what} (Data or HeteroData), not a {type(batch).__name__}."
            )
        self.batch, self.is_whole = batch, is_whole
        self.caller, self.is_typed = caller, isinstance(batch, HeteroData)
        self.sample: Sample | None = getattr(batch, "_sample", None)
        whole: dict[Any, Any] = {None: batch.stores[0]}
        self.nodes: dict[NodeType, Any] = dict(batch.node_items()) if self.is_typed else whole
        self.relations: dict[EdgeType, Any] = dict(batch.edge_items()) if self.is_typed else whole

    def hops(self) -> int | None:
        """None if the sampler does not say, as torch-sparse's does not."""
        if self.sample is not None:
            return self.sample.hops
        counts = (store.get("num_sampled_nodes") for store in self.nodes.values())
        return max((len(each) - 1 for each in counts if each is not None), default=None)

    def num_nodes(self, kind: NodeType) -> int:
        store = self.nodes[kind]
        held = store.get("n_id") if store.get("x") is None else store["x"]
        return store.num_nodes or 0 if held is None else held.shape[0]

    def edges(self) -> dict[EdgeType, Any]:
        """Each relation's ``edge_index``, or else its sparse matrix."""
        found = {name: s.get("edge_index", s.get("adj_t")) for name, s in self.relations.items()}
        return {name: edges for name, edges in found.items() if edges is not None}

    def has_node_seeds(self) -> bool:
        return any("batch_size" in store for store in self.nodes.values())

    def has_link_seeds(self) -> bool:
        return not (self.is_whole or self.has_node_seeds())

    def seeds(self) -> dict[NodeType, int]:
        """How many of each type's first nodes are seeds, or ends of the links to predict."""
        seeds = {k: int(s["batch_size"]) for k, s in self.nodes.items() if "batch_size" in s}
        for kind, index in () if seeds else self._link_ends():
            seeds[kind] = max(seeds.get(kind, 0), int(index.max()) + 1 if index.numel() else 0)
        if not seeds:
            raise ValueError(
                f"{self.caller} takes a batch from a neighbour loader, but this has no "
                "batch_size. For a whole graph, call the model itself."
            )
        for kind, count in seeds.items():
            if not 0 <= count <= self.num_nodes(kind):
                raise ValueError(f"The batch has {count} seeds, but {self.num_nodes(kind)} nodes.")
        return seeds

    def _link_ends(self) -> list[tuple[NodeType, Tensor]]:
        # Another relation may hold links of the whole graph, as a split leaves them there.
        drawn = {name: s for name, s in self.relations.items() if "input_id" in s} or self.relations
        triplets = [
            (kind, store[name])
            for kind, store in self.nodes.items()
            for name in ("src_index", "dst_pos_index", "dst_neg_index")
            if name in store
        ]
        return triplets or [
            end
            for name, store in drawn.items()
            if "edge_label_index" in store
            for end in zip(ends(name), store["edge_label_index"], strict=True)
        ]

    def by_type(self, x: Any) -> dict[NodeType, Any]:
        """A user's matrix, or dict of them, by node type."""
        if x is not None and isinstance(x, dict) != self.is_typed:
            raise ValueError(
                f"x is a {type(x).__name__}, but this batch needs "
                + ("a dict of matrices by node type." if self.is_typed else "one matrix.")
            )
        whole = {} if x is None else x if self.is_typed else {None: x}
        for kind in whole.keys() - self.nodes.keys():
            raise ValueError(f"x has the node type {kind!r}, but the batch has {list(self.nodes)}.")
        return whole

    def features(self, x: Any) -> dict[NodeType, Rows]:
        """The features of each type that has any: the batch's own, or its rows of `x`."""
        whole, features = self.by_type(x), {}
        for kind, store in self.nodes.items():
            own, matrix = store.get("x"), whole.get(kind)
            if own is not None and matrix is not None:
                raise ValueError(
                    "The batch has features, and x is given too. Leave out x, or build the loader "
                    "with fetch_features=False."
                )
            if own is not None:
                features[kind] = Rows(to_csr(own) if is_sparse(_tensor(own)) else own)
            elif matrix is not None:
                features[kind] = Rows(_tensor(matrix), self._rows_in(matrix, kind))
        return features

    def _rows_in(self, x: Tensor, kind: NodeType) -> Tensor:
        rows = n_id = self.nodes[kind].get("n_id")
        if self.sample is not None:
            rows = self.sample.rows
            rows = rows.get(kind, n_id) if isinstance(rows, dict) else rows
            if n_id is not None and n_id is not rows:
                rows = _followed(rows, (self.sample.ids or {}).get(kind, rows), n_id)
        if rows is None:
            raise ValueError("The batch has no n_id to find its nodes in x by.")
        # Checking before the move costs no wait when the loader ran on the host.
        if (bound := trusted(rows)) is None or bound > x.size(0):
            holder = "x" if kind is None else f"x[{kind!r}]"
            check_range("The batch's node {}", rows, x.size(0), holder)
        return rows.to(x.device, non_blocking=x.is_cuda)

    def is_resampled(self) -> bool:
        return self.sample is not None and self.sample.blocks is not None

    def minibatch(self, depth: int, flipped: bool = False) -> MiniBatch:
        """The blocks for `depth` layers. Only a sparse matrix's values are weights in them."""
        if self.is_resampled():
            return self._as_drawn(depth)
        edges = {
            name: whole_block(given, self.num_nodes(source), self.num_nodes(target), flipped)
            for name, given in self.edges().items()
            for source, target in [ends(name)]
        }
        if not edges:
            raise ValueError("The batch has neither an edge_index nor an adj_t.")
        return trim(edges, self.seeds(), depth)

    def _as_drawn(self, depth: int) -> MiniBatch:
        """With ``resample=True`` each layer has its own edges, the last layer's first."""
        assert self.sample is not None and self.sample.blocks is not None
        drawn, edge_index = self.sample.blocks, self.edges()[None]
        if depth != len(drawn):
            raise ValueError(f"resample=True drew {len(drawn)} layer(s), not {depth}.")
        if drawn and drawn[0].num_sources != self.num_nodes(None):
            raise ValueError(
                f"The batch was drawn with {drawn[0].num_sources} nodes, but now has "
                f"{self.num_nodes(None)}. With resample=True, a transform cannot add or drop nodes."
            )
        total = end = sum(edges.num_edges for edges in drawn)
        blocks: list[dict[EdgeType, Block]] = []
        for edges in drawn:
            places = torch.arange(end - edges.num_edges, end, device=edges.col.device)
            block = Block(edges.rowptr, edges.col, edges.num_sources, None, places, total)
            blocks.append({None: block.to(edge_index.device)})
            end -= edges.num_edges
        sizes: list[dict[NodeType, int]] = [{None: edges.num_sources} for edges in drawn]
        return MiniBatch({}, blocks, [*sizes, self.seeds()])


def _followed(rows: Tensor, drawn: Any, n_id: Any) -> Tensor:
    """The rows of the nodes `n_id`, which a transform may have picked from the `drawn` ones."""
    if isinstance(drawn, Tensor) and isinstance(n_id, Tensor):
        if torch.equal(drawn := drawn.to(n_id), n_id):
            return rows
        if len(drawn) and drawn.dim() == n_id.dim() == 1:
            ids, order = drawn.sort()
            places = order[torch.searchsorted(ids, n_id.contiguous()).clamp_(max=len(ids) - 1)]
            by_id = rows[order.to(rows.device)].to(ids.device)
            is_unclear = ((ids.diff() == 0) & (by_id.diff() != 0)).any()
            if torch.equal(drawn[places], n_id) and not is_unclear:
                return rows[places.to(rows.device)]
    elif type(drawn) is type(n_id) and np.array_equal(drawn, n_id):
        return rows
    raise ValueError(
        "The batch's nodes changed after sampling, so their rows in x are unknown. Build the "
        "loader with fetch_features=True."
    )


def _tensor(x: Any) -> Tensor:
    if not isinstance(x, Tensor) or x.dim() == 0:
        raise ValueError(f"x must be a tensor with a row for each node, but is {type(x)}.")
    return x


def to_blocks(batch: Data | HeteroData, num_layers: int | None = None) -> list[Any]:
    """Cut a sampled batch into one block per layer, so that each computes only the needed rows.

    Every layer of this package takes a block in place of ``edge_index``. It then returns the
    first ``block.num_targets`` rows, which are all that the next layer reads, and the last layer
    returns the seeds. `to_minibatch` does this for a whole model.

    Args:
        batch: A node or link batch from this package's or PyG's neighbour loaders. The seeds of a
            link batch are the first nodes, up to the last that its links point to.
        num_layers: The number of blocks; by default the number of hops that were sampled.

    Returns:
        A block for each layer, the first layer's first. For a heterogeneous batch each is a dict
        by edge type, as ``HeteroConv`` takes it, without the relations that lead to no seed.

    Example:
        >>> import torch
        >>> from torch_geometric.data import Data
        >>> from pyg_sage_ext import NeighborLoader, SAGEConv, to_blocks
        >>> data = Data(torch.randn(100, 16), torch.randint(100, (2, 500)))
        >>> batch = next(iter(NeighborLoader(data, [5, 5], batch_size=8)))
        >>> x = batch.x
        >>> for conv, block in zip([SAGEConv(16, 16), SAGEConv(16, 16)], to_blocks(batch)):
        ...     x = x[: block.num_targets] + conv(x, block).relu()
        >>> x.shape
        torch.Size([8, 16])
    """
    reader = BatchReader(batch, "to_blocks")
    depth = reader.hops() if num_layers is None else num_layers
    if depth is None:
        reader.seeds()  # which names the likelier cause: this is a whole graph
        raise ValueError("The batch does not say how many hops it has. Give num_layers.")
    if depth < 0:
        raise ValueError(f"num_layers must be at least 0, but is {depth}.")
    blocks = reader.minibatch(depth).blocks
    return blocks if reader.is_typed else [layer[None] for layer in blocks]
