"""A trained model: predictions and embeddings for any graph."""

import os
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from pyg_sage_ext.graph.examples import Examples
from pyg_sage_ext.graph.graph import Graph
from pyg_sage_ext.graph.links import with_both_answers
from pyg_sage_ext.graph.memory import check_fits
from pyg_sage_ext.graph.nodes import Nodes, positions
from pyg_sage_ext.graph.pyg import AnyData, from_pyg
from pyg_sage_ext.graph.timing import Timing
from pyg_sage_ext.model import as_of
from pyg_sage_ext.model.architecture import Model
from pyg_sage_ext.model.archive import VERSION
from pyg_sage_ext.model.file import network_of, read_model, write_model
from pyg_sage_ext.model.history import History, Queries
from pyg_sage_ext.model.inference import Scorer
from pyg_sage_ext.model.migrations import version1
from pyg_sage_ext.model.network import Network, View
from pyg_sage_ext.model.recommend import Recommendation, Recommender, checked_k, linker_of
from pyg_sage_ext.model.standing import StandingGraph
from pyg_sage_ext.model.standing_log import StandingLog
from pyg_sage_ext.nn.typed_model import TypedGraphSAGE
from pyg_sage_ext.ops.blocks import NodeType
from pyg_sage_ext.ops.transfer import host_by_default
from pyg_sage_ext.tasks.linker import Linker
from pyg_sage_ext.tasks.nodes import NodeHead

Folder = str | os.PathLike[str] | None

_CHUNK_VALUES = 1 << 22


class TrainedModel:
    """A trained model, which predicts, embeds and recommends on any graph with the same features.

    It comes from `fit` or from `TrainedModel.load`. The constructor is private.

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
        """The GraphSAGE module, which reads `features`. Move it to predict on another device."""
        return self._network.model

    @host_by_default()
    def predict(
        self, data: AnyData, nodes: Any = None, *, at: Any = None, scratch: Folder = None
    ) -> Any:
        """Classify nodes or edges, or estimate their amounts.

        Args:
            data: The training graph or any other with the same features. The nodes' labels are
                not read.
            nodes: Ids from ``data.node_ids``, or a tensor of positions, or a mask. Only their
                neighbourhoods are computed. By default, all nodes. In a `HeteroData`, they are
                nodes of the type that had the labels. A model for labels on edges takes a list of
                ``(source, target)``, each followed by a dict if the edges have features, or
                positions ``[2, pairs]``. By default it predicts the graph's own edges.
            at: For a model that was trained with times: a date or a number, or one for each of
                `nodes`. A prediction reads nothing later. By default, the time of the latest row.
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
        self._node_head()  # A model of another kind says so before the graph is read.
        return self._predict(self._graph(data), nodes, scratch, at)

    @host_by_default()
    def embed(
        self,
        data: AnyData,
        nodes: Nodes = None,
        *,
        node_type: str | None = None,
        at: Any = None,
        scratch: Folder = None,
    ) -> Tensor:
        """Embeddings ``[nodes, hidden_channels]`` on the CPU, from all neighbours.

        A supervised model's embedding is what its last, classifying layer reads.

        Args:
            data: The training graph or any other with the same features.
            nodes: Ids from ``data.node_ids``, or a tensor of positions, or a mask. By default, all.
            node_type: In a `HeteroData`, the type of `nodes`. By default, the predicted type.
            at: As for `predict`.
            scratch: A folder in which activations and the result live, in place of memory.

        Example:
            >>> from torch_geometric.datasets import KarateClub
            >>> from pyg_sage_ext import fit
            >>> data = KarateClub()[0]
            >>> fit(data, epochs=2, progress=False).embed(data).shape
            torch.Size([34, 128])
        """
        kind = self._node_type(node_type)
        return self._embed(self._graph(data), kind, nodes, scratch, at)

    @host_by_default()
    def recommend(
        self,
        data: AnyData,
        nodes: Nodes = None,
        k: int = 10,
        *,
        candidates: Nodes = None,
        scratch: Folder = None,
    ) -> Recommendation:
        """Each source's exact best `k` targets, among those that `data` does not link it to.

        The model must come from ``fit(task="link")``. A score is the cosine between the embeddings
        of a source and a target. A source that training never saw is known by its links, and a
        target that training saw is offered even if `data` lacks it. A model that was trained with
        ``repeats=True`` also offers a source's own targets, and adds to their scores.

        Args:
            data: The training graph or any other with the same types and features.
            nodes: The sources: ids from ``node_ids``, a tensor of positions, or a mask. By default,
                all.
            k: The most targets for each source.
            candidates: The only targets to offer, such as those in stock, given as `nodes` are.
            scratch: A folder in which activations and embeddings live, in place of memory.

        Returns:
            An object with ``ids`` (the sources, in the order asked), ``targets`` (a list of ids for
                each, best first) and ``scores`` (``[nodes, k]``; NaN where no target is left).

        Example:
            >>> from torch_geometric.datasets import KarateClub
            >>> from pyg_sage_ext import fit
            >>> data = KarateClub()[0]
            >>> best = fit(data, task="link", epochs=2, progress=False).recommend(data, [5], k=3)
            >>> best.ids, len(best.targets[0])
            ([5], 3)
        """
        linker_of(self._network)  # A model of another kind says so before the graph is read.
        return self._recommend(self._graph(data), nodes, k, candidates, scratch)

    @host_by_default()
    def bind(self, data: AnyData) -> StandingGraph | StandingLog:
        """Check and sort a graph once, for a service that adds to it and asks about a few nodes.

        Args:
            data: The training graph or any other with the same features. It is never changed. Its
                ``x`` is read in place, so leave that, and the model's weights, as they are.

        Returns:
            An object with ``add(edges, features)`` for new edges and nodes, and with ``predict``,
                ``embed`` and ``recommend``, which take this model's arguments but for ``data`` and
                ``scratch``. Their cost follows a node's neighbourhood and not the graph's size.
                Several threads may call them.

        Example:
            >>> from torch_geometric.datasets import KarateClub
            >>> from pyg_sage_ext import fit
            >>> data = KarateClub()[0]
            >>> live = fit(data, epochs=2, progress=False).bind(data)
            >>> live.add([(34, 0), (34, 1)], features={34: data.x[0]})
            >>> live.predict([34]).ids
            [34]
        """
        schema, head = self._network.schema, self._network.head
        if schema.edge_encoders and isinstance(head, Linker):
            return StandingLog(self, with_both_answers(from_pyg(data), head.relation))
        if schema.timing or schema.edge_encoders:
            return StandingLog(self, from_pyg(data))
        return StandingGraph(self, self._graph(data))

    @host_by_default()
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
        if self._timing():
            raise ValueError("This model's inputs depend on each example, so no matrix holds them.")
        graph = self._graph(data)
        found: dict[Any, Tensor] = {}
        for kind, size in graph.num_nodes.items():
            features = self._network.features(graph, kind)
            what = f"A dense matrix of {size:,} by {features.width:,} features"
            check_fits(4 * size * features.width, what, "Give a smaller graph.")
            found[kind] = features.rows(torch.arange(size)).detach().cpu().to_dense()
        return found.get(None, found)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write all that prediction needs, except the graph, to one safetensors file.

        After a crash or on a full disk, an earlier file at `path` is still whole. Of the processes
        that trained the model together, only the first writes.

        Args:
            path: The file, by convention with the ending ``.sage``.

        Example:
            >>> from torch_geometric.datasets import KarateClub
            >>> from pyg_sage_ext import fit
            >>> fit(KarateClub()[0], epochs=2, progress=False).save("karate.sage")
        """
        if self._writes:
            write_model(path, self._network, self.report)

    @classmethod
    @host_by_default()
    def load(cls, path: str | os.PathLike[str]) -> "TrainedModel":
        """Read a model file onto the CPU. Nothing in the file is ever run as code.

        Args:
            path: A file from `save` or ``pyg-sage train --out``, of this or an earlier release.

        Raises:
            ValueError: If the file is damaged, is not a model file, or has a newer format.

        Example:
            >>> from torch_geometric.datasets import KarateClub
            >>> from pyg_sage_ext import TrainedModel, fit
            >>> fit(KarateClub()[0], epochs=2, progress=False).save("karate.sage")
            >>> TrainedModel.load("karate.sage").report["epochs"]
            2
        """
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
        if not isinstance(old := state["_network"], Network):
            self._network = network_of(*version1.unpickled(old, self.report))
            self._network.to(next(old.parameters()).device)
        elif isinstance(old.model, TypedGraphSAGE):  # In format 2, only the schema had them.
            old.model.weight_units = dict(old.schema.relations)

    def _node_head(self) -> NodeHead:
        if isinstance(self._network.head, Linker):
            raise ValueError(
                "The model predicts links, not labels. Use recommend or, in the command, predict "
                "--pairs."
            )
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
        """`data`, if it is a graph that the model can read."""
        return self._network.checked(from_pyg(data))

    def _predict(
        self, graph: Graph, nodes: Any, scratch: Folder = None, at: Any = None, prepared: Any = None
    ) -> Any:
        head, pairs = self._node_head(), self._network.schema.pairs
        if self._timing(at):
            if pairs:
                examples = as_of.asked_pairs(graph, pairs, nodes, at)
            else:
                examples = as_of.asked_nodes(graph, head.node_type, nodes, at)
            runs = self._results_as_of(prepared or self._prepared(graph), examples)
            return head.prediction(as_of.ids_of(examples, graph, pairs), torch.cat([*runs]))
        table, scorer = graph.nodes[head.node_type], Scorer(self._network, scratch)
        wanted = positions(nodes, table)
        results, done = scorer.matrix(len(wanted), len(head.names), head.dtype), 0
        for rows in self._results(scorer, prepared or self._prepared(graph), wanted):
            results[done : done + len(rows)], done = rows, done + len(rows)
        return head.prediction(table.ids_at(None if nodes is None else wanted), results)

    def _embed(
        self,
        graph: Graph,
        kind: NodeType,
        nodes: Nodes,
        scratch: Folder = None,
        at: Any = None,
        prepared: Any = None,
    ) -> Tensor:
        is_timed, examples = self._timing(at), as_of.asked_nodes(graph, kind, nodes, at)
        prepared = prepared or self._prepared(graph)
        if is_timed:
            queries = Queries.of(examples, self._network.schema)
            return torch.cat([*as_of.outputs_of(self._network, prepared, queries, embed=True)])
        out = Scorer(self._network, scratch)(prepared, {kind: examples.nodes}, embed=True)
        return prepared.finite(out)[kind]

    def _recommend(
        self,
        graph: Graph,
        nodes: Nodes,
        k: int,
        candidates: Nodes,
        scratch: Folder = None,
        prepared: Any = None,
    ) -> Recommendation:
        table, k = graph.nodes[linker_of(self._network).node_type], checked_k(k)
        recommender, sources = Recommender(self._network, graph), positions(nodes, table)
        offered = None if candidates is None else positions(candidates, recommender.targets)
        view = prepared or self._network.view(graph)
        runs = recommender.best(Scorer(self._network, scratch), view, sources, k, offered)
        return Recommendation.of(table.ids_at(sources), runs, recommender.targets.ids_at())

    def _timing(self, at: Any = None) -> Timing | None:
        timing = self._network.schema.timing
        if at is not None and not (timing and timing.has_times):
            raise ValueError("The model was trained on labels without times, so it takes no `at`.")
        return timing

    @torch.no_grad()
    def _prepared(self, graph: Graph) -> Any:
        """What requests on `graph` are answered from: its `History`, or else its `View`."""
        if not self._timing():
            return self._network.view(graph)
        features = {kind: self._network.features(graph, kind) for kind in graph.nodes}
        return History(graph, self._network.schema, features)

    def _results_as_of(self, history: History, examples: Examples) -> Iterator[Tensor]:
        """The results of `examples`, some rows at a time."""
        queries = Queries.of(examples, self._network.schema)
        return map(self._node_head().results, as_of.outputs_of(self._network, history, queries))

    def _results(self, scorer: Scorer, view: View, nodes: Tensor) -> Iterator[Tensor]:
        """The results of `nodes`, some rows at a time."""
        head = self._node_head()
        kind = head.node_type
        for run in head.runs(nodes, view.topology.num_nodes[kind]):
            out = view.finite(scorer(view, {kind: run}))[kind]
            for rows in out.split(_CHUNK_VALUES // len(head.names) + 1):
                yield head.results(head(rows))
