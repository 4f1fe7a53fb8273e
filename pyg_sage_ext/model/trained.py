"""A trained model: predictions and embeddings for any graph."""

import os
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from pyg_sage_ext.data.graph import AnyData, Graph, store_of
from pyg_sage_ext.data.nodes import Nodes, ids_at, positions
from pyg_sage_ext.model import version1
from pyg_sage_ext.model.architecture import Model
from pyg_sage_ext.model.archive import VERSION
from pyg_sage_ext.model.file import network_of, read_model, write_model
from pyg_sage_ext.model.inference import Scorer
from pyg_sage_ext.model.network import Network, View
from pyg_sage_ext.ops.blocks import NodeType
from pyg_sage_ext.tasks.nodes import NodeHead

Folder = str | os.PathLike[str] | None

_CHUNK_VALUES = 1 << 22


class TrainedModel:
    """What `fit` returns and `TrainedModel.load` reads.

    Attributes:
        report: The scores, baselines, history and settings of training, as plain JSON values.

    Example:
        >>> from torch_geometric.datasets import KarateClub
        >>> from pyg_sage_ext import TrainedModel, fit
        >>> data = KarateClub()[0]
        >>> fit(data, epochs=2, progress=False).save("karate.sage")
        >>> trained = TrainedModel.load("karate.sage")
        >>> trained.predict(data, [0, 33]).probabilities.shape
        torch.Size([2, 4])
    """

    _version = VERSION  # of the file that it was read from

    def __init__(self, network: Network, report: dict[str, Any], writes: bool = True) -> None:
        self._network, self._writes = network, writes
        self.report = report

    @property
    def model(self) -> Model:
        """The `GraphSAGE` module, which reads `features`. Move it to predict on another device."""
        return self._network.model

    def predict(self, data: AnyData, nodes: Nodes = None, *, scratch: Folder = None) -> Any:
        """Classify nodes, or estimate their amounts, from all their neighbours.

        Args:
            data: The training graph or any other with the same features. Labels are not read.
            nodes: Ids from ``data.node_ids``, or a tensor of positions, or a mask. Only their
                neighbourhoods are computed. By default, all nodes. In a `HeteroData`, they are
                nodes of the type that had the labels.
            scratch: A folder in which activations and the result live, in place of memory.

        Returns:
            An object with ``ids``, in the order asked, and tensors on the CPU. A classifier gives
                ``labels``, ``probabilities`` (``[nodes, classes]``) and ``classes``. A regression
                gives ``values`` (``[nodes]``, or ``[nodes, targets]``) and ``targets``.

        Example:
            >>> from torch_geometric.datasets import KarateClub
            >>> from pyg_sage_ext import fit
            >>> data = KarateClub()[0]
            >>> prediction = fit(data, epochs=2, progress=False).predict(data, [0, 33])
            >>> prediction.ids, len(prediction.labels)
            ([0, 33], 2)
        """
        head, scorer = self._node_head(), Scorer(self._network, scratch)
        view, wanted = self._asked(data, nodes, head.node_type)
        results, at = scorer.matrix(len(wanted), len(head.names), head.dtype), 0
        for rows in self._results(scorer, view, wanted):
            results[at : at + len(rows)], at = rows, at + len(rows)
        size = view.topology.num_nodes[head.node_type]
        ids = ids_at(store_of(data, head.node_type), size, None if nodes is None else wanted)
        return head.prediction(ids, results)

    def embed(
        self,
        data: AnyData,
        nodes: Nodes = None,
        *,
        node_type: str | None = None,
        scratch: Folder = None,
    ) -> Tensor:
        """Embeddings ``[nodes, hidden_channels]`` on the CPU, from all neighbours.

        A supervised model's embedding is what its last, classifying layer reads.

        Args:
            data: The training graph or any other with the same features.
            nodes: Ids from ``data.node_ids``, or a tensor of positions, or a mask. By default, all.
            node_type: In a `HeteroData`, the type of `nodes`. By default, the predicted type.
            scratch: A folder in which activations and the result live, in place of memory.

        Example:
            >>> from torch_geometric.datasets import KarateClub
            >>> from pyg_sage_ext import fit
            >>> data = KarateClub()[0]
            >>> fit(data, epochs=2, progress=False).embed(data).shape
            torch.Size([34, 128])
        """
        kind = self._node_type(node_type)
        view, wanted = self._asked(data, nodes, kind)
        return view.finite(Scorer(self._network, scratch)(view, {kind: wanted}, embed=True))[kind]

    def features(self, data: AnyData) -> Tensor | dict[str, Tensor]:
        """The matrix that `model` reads: columns encoded, ordered and scaled as in training.

        Args:
            data: The training graph or any other with the same features.

        Returns:
            A dense float32 tensor ``[nodes, width]`` on the CPU or, for a `HeteroData`, a dict of
                them by node type.

        Example:
            >>> from torch_geometric.datasets import KarateClub
            >>> from pyg_sage_ext import fit
            >>> data = KarateClub()[0]
            >>> trained = fit(data, epochs=2, standardize=True, progress=False)
            >>> scores = trained.model(trained.features(data), data.edge_index)
            >>> scores.argmax(1).tolist() == trained.predict(data).labels
            True
        """
        graph = self._graph(data)
        found: dict[Any, Tensor] = {}
        for kind, size in graph.num_nodes.items():
            rows = self._network.features(data, graph, kind).rows(torch.arange(size))
            found[kind] = rows.detach().cpu().to_dense()
        return found.get(None, found)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the model file, atomically. Of the ranks that trained it, only the first writes."""
        if self._writes:
            write_model(path, self._network, self.report)

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> "TrainedModel":
        """Read a model file onto the CPU. Nothing in the file is ever run as code."""
        network, report, version = read_model(path)
        trained = cls(network, report)
        trained._version = version
        return trained

    def __repr__(self) -> str:
        metric, test = self.report["metric"], self.report["test"]
        score = "" if test is None else f", test {metric} {test:.3f}"
        return f"TrainedModel({self._network.architecture.variant}{score})"

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        if not isinstance(old := state["_network"], Network):  # pickled by release 0.1.0
            header = version1.header(vars(old.settings), vars(old.schema), self.report)
            network = network_of(header, version1.renamed(old.state_dict()))
            self._network = network.to(next(old.parameters()).device)

    def _node_head(self) -> NodeHead:
        if not isinstance(head := self._network.head, NodeHead):
            raise ValueError("The model was trained without labels, so it can only embed.")
        return head

    def _node_type(self, wanted: str | None) -> NodeType:
        types = self._network.schema.nodes
        if wanted is not None and wanted not in types:
            known = "it has one unnamed type" if None in types else f"it has {list(types)}"
            raise ValueError(f"The model knows no node type {wanted!r}: {known}.")
        return self._network.head.node_type if wanted is None else wanted

    def _graph(self, data: AnyData) -> Graph:
        """`data`'s edges, if it is a graph that the model can read."""
        graph = Graph.of(data)
        self._network.schema.check(data, graph)
        return graph

    def _asked(self, data: AnyData, nodes: Nodes, node_type: NodeType) -> tuple[View, Tensor]:
        graph = self._graph(data)
        wanted = positions(nodes, store_of(data, node_type), graph.num_nodes[node_type])
        return self._network.view(data, graph), wanted

    def _results(self, scorer: Scorer, view: View, nodes: Tensor) -> Iterator[Tensor]:
        """The results of `nodes`, some rows at a time."""
        head = self._node_head()
        kind = head.node_type
        for run in head.runs(nodes, view.topology.num_nodes[kind]):
            out = view.finite(scorer(view, {kind: run}))[kind]
            for rows in out.split(_CHUNK_VALUES // len(head.names) + 1):
                yield head.results(head(rows))
