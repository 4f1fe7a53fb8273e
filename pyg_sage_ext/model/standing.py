"""A graph that stays in memory with a model, takes new nodes and edges, and answers requests."""

import threading
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from pyg_sage_ext.graph.graph import Graph, NodeTable
from pyg_sage_ext.graph.links import mirrors, negative_name
from pyg_sage_ext.graph.nodes import Nodes, positions
from pyg_sage_ext.model.additions import Additions, Rules, checked_additions
from pyg_sage_ext.model.growing_edges import GrowingEdges, neighbourhood, spread
from pyg_sage_ext.model.growing_nodes import GrowingNodes
from pyg_sage_ext.model.inference import Scorer
from pyg_sage_ext.model.network import View
from pyg_sage_ext.model.recommend import (
    Recommendation,
    Unlisted,
    checked_k,
    linker_of,
    mask_of,
    to_unit_length,
)
from pyg_sage_ext.ops.blocks import EdgeType, NodeType, ends
from pyg_sage_ext.ops.transfer import host_by_default
from pyg_sage_ext.tasks.linker import Linker
from pyg_sage_ext.tasks.ranking import Offsets, best_targets

if TYPE_CHECKING:
    from pyg_sage_ext.model.trained import TrainedModel

EdgeList = Iterable[Sequence[Any]]


class StandingGraph:
    """What `TrainedModel.bind` returns: a graph that is checked and sorted once, and can grow.

    `predict`, `embed` and `recommend` give what the model gives on a graph that was built with
    all the additions, up to rounding. Their cost follows the neighbourhoods of the nodes asked for.
    Any method may be called from several threads, and sees each `add` wholly or not at all.

    Example:
        >>> from torch_geometric.datasets import KarateClub
        >>> from pyg_sage_ext import fit
        >>> data = KarateClub()[0]
        >>> live = fit(data, epochs=2, progress=False).bind(data)
        >>> live.add([(34, 0), (34, 1)], features={34: data.x[0]})
        >>> live.predict([34]).probabilities.shape
        torch.Size([1, 4])
    """

    def __init__(self, trained: "TrainedModel", graph: Graph) -> None:
        network = trained._network
        self._trained, self._scorer = trained, Scorer(network, None)
        self._lock = threading.Lock()
        with torch.no_grad():
            self._nodes = {kind: GrowingNodes(network, kind, graph) for kind in graph.nodes}
        topology = graph.topology(network.schema.relations)
        self._incoming = {
            name: GrowingEdges(relation.rowptr, relation.col, relation.message_weight)
            for name, relation in topology.relations.items()
        }
        head, events = network.head, network.schema.keeps_repeats
        self._rules = Rules(
            network.schema.relations,
            {name: mirrors(graph, name) for name in graph.edges},
            [head.relation] if isinstance(head, Linker) else graph.given_relations,
            graph.outline(),
            head if isinstance(head, Linker) else None,
            [name for name, edges in graph.edges.items() if edges.time is not None and events],
        )
        # For recommendations: the edges by source, and every target's vector. The vectors within
        # reach of the `touched` nodes are out of date.
        self._outgoing: dict[EdgeType, GrowingEdges] = {}
        self._touched: dict[NodeType, set[int]] = {kind: set() for kind in self._nodes}
        if isinstance(head, Linker):
            for name, turned in self._rules.mirrors.items():
                if turned:
                    self._outgoing[name] = self._incoming[turned[0]]
                else:
                    self._outgoing[name] = GrowingEdges(*topology.by_source(name)[:2])
            everyone = {head.target_type: torch.arange(graph.num_nodes[head.target_type])}
            with torch.no_grad():
                view = View(topology, {kind: network.features(graph, kind) for kind in graph.nodes})
            out = view.finite(self._scorer(view, everyone))
            self._targets = to_unit_length(head.as_targets(out[head.target_type]))
            unlisted = Unlisted.of(network, graph.nodes[head.target_type])
            self._unlisted = {name: row for row, name in enumerate(unlisted.ids)}
            self._more = unlisted.vectors(self._scorer, view) if unlisted.ids else self._targets[:0]

    @host_by_default()
    def add(
        self,
        edges: EdgeList | Mapping[Any, EdgeList] = (),
        features: Mapping[Any, Any] | None = None,
    ) -> None:
        """Add edges, and the nodes that are new among their ends or in `features`.

        An edge gets its reverse if the graph's edges of that relation have theirs. An edge that
        is there already is not added again, unless its relation has times or the model was
        trained with ``repeats``. If anything is refused, nothing is added.

        Args:
            edges: ``(source, target)`` pairs, or ``(source, target, weight)`` if the model was
                trained with weights. Nodes are ids or, in a graph without ``node_ids``, positions,
                where a new node takes the next one. With several relations, a dict of such lists
                by edge type or by the relation's name; a plain list is of the predicted links. If
                some of those said no in training, a label such as 0 or "no" says no here too.
                Where a relation has times, an edge may also have its time. A dict at the end of
                an edge may name these values, as in ``{"time": 0, "label": 1}``.
            features: The values of each new node whose type has features: ``{node: values}``, or
                for a `HeteroData` ``{type: {node: values}}``. Values are a dict by column, as raw
                as in the training files, or a row of ``x``.

        Example:
            >>> from torch_geometric.datasets import KarateClub
            >>> from pyg_sage_ext import fit
            >>> data = KarateClub()[0]
            >>> live = fit(data, epochs=2, progress=False).bind(data)
            >>> live.add([(34, 0), (5, 9)], features={34: [0.0] * 34})
            >>> len(live.predict().ids)
            35
        """
        with self._lock, torch.no_grad():
            self._take(checked_additions(edges, features, self._rules, self._nodes, self._incoming))

    @host_by_default()
    def predict(self, nodes: Nodes = None) -> Any:
        """What `TrainedModel.predict` gives: each node's class or its estimated amounts.

        Args:
            nodes: Ids, a tensor of positions, or a mask. By default, all nodes.

        Example:
            >>> from torch_geometric.datasets import KarateClub
            >>> from pyg_sage_ext import fit
            >>> data = KarateClub()[0]
            >>> fit(data, epochs=2, progress=False).bind(data).predict([0, 33]).ids
            [0, 33]
        """
        head = self._trained._node_head()
        with self._lock:
            wanted = self._nodes[head.node_type].positions(nodes)
            ids = self._ids(head.node_type, wanted)
            view, places = self._around(head.node_type, wanted)
        results = self._trained._results(self._scorer, view, places)
        return head.prediction(ids, torch.cat(list(results)))

    @host_by_default()
    def embed(self, nodes: Nodes = None, *, node_type: str | None = None) -> Tensor:
        """What `TrainedModel.embed` gives: embeddings ``[nodes, hidden_channels]``.

        Args:
            nodes: Ids, a tensor of positions, or a mask. By default, all nodes.
            node_type: In a `HeteroData`, the type of `nodes`. By default, the predicted type.

        Example:
            >>> from torch_geometric.datasets import KarateClub
            >>> from pyg_sage_ext import fit
            >>> data = KarateClub()[0]
            >>> fit(data, epochs=2, progress=False).bind(data).embed([0]).shape
            torch.Size([1, 128])
        """
        kind = self._trained._node_type(node_type)
        with self._lock:
            around = self._around(kind, self._nodes[kind].positions(nodes), embed=True)
        return self._embeddings(kind, *around)

    @host_by_default()
    def recommend(
        self, nodes: Nodes = None, k: int = 10, *, candidates: Nodes = None
    ) -> Recommendation:
        """What `TrainedModel.recommend` gives for the sources `nodes`: their best `k` targets.

        The targets' embeddings are kept, and only those that an `add` may have changed are computed
        again. Each source is still compared with every target.

        Args:
            nodes: The sources: ids, a tensor of positions, or a mask. By default, all.
            k: The most targets for each source.
            candidates: The only targets to offer, such as those in stock, given as `nodes` are.

        Example:
            >>> from torch_geometric.datasets import KarateClub
            >>> from pyg_sage_ext import fit
            >>> data = KarateClub()[0]
            >>> live = fit(data, task="link", epochs=2, progress=False).bind(data)
            >>> len(live.recommend([0], k=3).targets[0])
            3
        """
        head, k = linker_of(self._scorer.network), checked_k(k)
        kind, targets = head.node_type, self._nodes[head.target_type]
        with self._lock:
            sources = self._nodes[kind].positions(nodes)
            allowed = None if candidates is None else self._offered(targets, candidates)
            vectors = head.as_sources(self._embeddings(kind, *self._around(kind, sources)))
            both = [self._current(head), self._more]
            runs = best_targets(sources, to_unit_length(vectors), both, self._offsets, k, allowed)
            ids = self._ids(kind, sources)
            return Recommendation.of(ids, runs, targets.ids, list(self._unlisted))

    def __repr__(self) -> str:
        count = sum(nodes.size for nodes in self._nodes.values())
        return f"StandingGraph({count:,} nodes, {self._trained!r})"

    def _take(self, additions: Additions) -> None:
        touched, listed = [], set()
        for kind, node, row in additions.nodes:
            touched.append((kind, self._nodes[kind].size))
            self._nodes[kind].append(node, row)
            if (head := self._rules.linker) and kind == head.target_type and node in self._unlisted:
                listed.add(node)
        if listed:
            rest = {name: row for name, row in self._unlisted.items() if name not in listed}
            self._more = self._more[list(rest.values())]
            self._unlisted = {name: row for row, name in enumerate(rest)}
        for (name, source, target, _), weight in additions.edges.items():
            self._incoming[name].add(target, source, weight)
            if self._outgoing and not self._rules.mirrors[name]:
                self._outgoing[name].add(source, target, weight)
            for end, (kind, node) in enumerate(zip(ends(name), (source, target), strict=True)):
                self._nodes[kind].count_edge(name, end, node)
                touched.append((kind, node))
        for kind, node in touched if self._outgoing else ():
            self._touched[kind].add(node)

    def _ids(self, kind: NodeType, nodes: Tensor) -> list[Any]:
        ids = self._nodes[kind].ids
        return [ids[node] for node in nodes.tolist()]

    @torch.no_grad()
    def _around(self, kind: NodeType, nodes: Tensor, embed: bool = False) -> tuple[View, Tensor]:
        """A copy of the part of the graph that `nodes` depend on, and their places in it."""
        network, seeds = self._scorer.network, nodes.clone().numpy()
        depth = network.embedding_depth if embed else network.architecture.num_layers
        reached, topology = neighbourhood(self._incoming, list(self._nodes), {kind: seeds}, depth)
        features = {each: self._nodes[each].features(some) for each, some in reached.items()}
        return View(topology, features), torch.from_numpy(np.searchsorted(reached[kind], seeds))

    def _embeddings(self, kind: NodeType, view: View, places: Tensor) -> Tensor:
        return view.finite(self._scorer(view, {kind: places}, embed=True))[kind]

    def _offsets(self, sources: Tensor) -> Offsets:
        head = linker_of(self._scorer.network)
        refused = self._outgoing.get(negative_name(head.relation))
        links = self._outgoing[head.relation].lists(sources)
        negatives = None if refused is None else refused.lists(sources)
        return head.offsets(sources, links, negatives, head.repeat_weight)

    def _offered(self, targets: GrowingNodes, candidates: Nodes) -> Tensor:
        """Their mask among the graph's targets and, after those, the unlisted ones."""
        count = targets.size + len(self._unlisted)
        if not targets.has_ids or isinstance(candidates, Tensor | str | bytes):
            return mask_of(positions(candidates, NodeTable(count)), count)
        names: list[Any] = list(candidates)  # type: ignore[arg-type]
        more = [targets.size + self._unlisted[name] for name in names if name in self._unlisted]
        own = targets.positions([name for name in names if name not in self._unlisted])
        return mask_of(torch.cat([own, torch.tensor(more, dtype=torch.int64)]), count)

    def _current(self, head: Linker) -> Tensor:
        """The vector of every target, brought up to date."""
        kind = head.target_type
        size = self._nodes[kind].size
        if any(self._touched.values()):
            # A new edge changes its ends' first layer. If degrees are inputs, it changes those.
            early = any(nodes.follows_edges for nodes in self._nodes.values())
            stale = {k: np.array(sorted(some), np.int64) for k, some in self._touched.items()}
            for _ in range(self._scorer.network.architecture.num_layers - 1 + early):
                stale = spread(self._outgoing, stale, forwards=True)[0]
            nodes = torch.from_numpy(stale[kind])
            vectors = self._embeddings(kind, *self._around(kind, nodes))
            vectors = to_unit_length(head.as_targets(vectors))
            # A buffer that was made in inference mode can be written only in that mode.
            with torch.inference_mode():
                if size > len(self._targets):  # With room to spare, so that this is seldom done.
                    room = vectors.new_empty(size + size // 4 - len(self._targets), vectors.size(1))
                    self._targets = torch.cat([self._targets, room])
                self._targets[nodes] = vectors
            self._touched = {each: set() for each in self._nodes}
        return self._targets[:size]
