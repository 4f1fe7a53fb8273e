"""A user's graph, checked and split, and the part of it that training may see."""

import copy
from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch_geometric.data import Data

from pyg_sage_ext.data.graph import Graph
from pyg_sage_ext.data.labels import Labels, read_labels
from pyg_sage_ext.data.split import Split, make_split
from pyg_sage_ext.ops.features import is_sparse
from pyg_sage_ext.train.settings import Settings

_BYTES_PER_EDGE = 48
_BYTES_PER_CELL = 20  # of a sparse matrix


@dataclass(frozen=True)
class Problem:
    """`seen` is `graph` itself, unless training is inductive."""

    data: Data
    graph: Graph
    seen: Graph
    labels: Labels | None
    split: Split

    @staticmethod
    def of(data: Data, settings: Settings) -> "Problem":
        graph = Graph.of(data)
        labels = read_labels(data, graph.num_nodes)
        if labels is None and not settings.unsupervised:
            raise ValueError("The graph has no labels (y). Give some, or add `unsupervised`.")
        nobody = torch.zeros(graph.num_nodes, dtype=torch.bool)
        labelled = nobody if labels is None else labels.known()
        split = make_split(data, labelled, settings)
        if labels is not None and len(split.train) == 0:
            raise ValueError(
                f"The training set is empty: none of the {int(labelled.sum()):,} labelled nodes "
                "is in it. Check the labels and the split."
            )
        seen = graph.without_nodes(split.held_out) if settings.inductive else graph
        return Problem(data, graph, seen, labels, split)

    def bytes_needed(self, settings: Settings) -> int:
        """About what the graph, its compressed forms and exact inference take on one device."""
        x, size = self.data.x, 0
        if isinstance(x, Tensor):
            size = x._nnz() * _BYTES_PER_CELL if is_sparse(x) else x.nbytes
        edges = self.graph.edge_index.size(1) + self.graph.num_nodes * settings.neighbor_table
        activations = 3 * self.graph.num_nodes * settings.hidden_channels * 4
        return size + edges * _BYTES_PER_EDGE + activations

    def to(self, device: torch.device) -> "Problem":
        """With edges and features on `device`. The user's `Data` stays as it is."""
        data, graph = copy.copy(self.data), self.graph.to(device)
        if isinstance(data.x, Tensor):
            data.x = data.x.to(device)
        seen = graph if self.seen is self.graph else self.seen.to(device)
        return replace(self, data=data, graph=graph, seen=seen)

    def seen_nodes(self) -> Tensor:
        if self.seen is self.graph:
            return torch.arange(self.graph.num_nodes)
        return (~self.split.held_out).nonzero().view(-1)
