"""What a link model says about a graph: each source's best targets, and the scores of pairs."""

import operator
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from pyg_sage_ext.graph.features import Features
from pyg_sage_ext.graph.graph import Graph, NodeTable
from pyg_sage_ext.graph.links import Lists, negative_name
from pyg_sage_ext.graph.rows_and_features import RowsAndFeatures
from pyg_sage_ext.model.inference import Scorer
from pyg_sage_ext.model.network import Network, View
from pyg_sage_ext.sampling.topology import Topology
from pyg_sage_ext.tasks.linker import Linker
from pyg_sage_ext.tasks.ranking import Offsets, Ranked, best_targets

_PAIRS_AT_ONCE = 1 << 14
_VALUES_AT_ONCE = 1 << 22


@dataclass(frozen=True)
class Recommendation:
    """Each source's best targets.

    Attributes:
        ids: The sources, in the order asked.
        targets: For each source, the ids of its targets, best first. There are fewer than ``k``
            only if no other target is left.
        scores: The targets' scores as a ``[sources, k]`` tensor on the CPU. It has NaN where a list
            has ended, and no more columns than there are targets.

    Example:
        >>> from torch_geometric.datasets import KarateClub
        >>> from pyg_sage_ext import fit
        >>> data = KarateClub()[0]
        >>> fit(data, task="link", epochs=2, progress=False).recommend(data, k=3).scores.shape
        torch.Size([34, 3])
    """

    ids: Sequence[Any]
    targets: list[list[Any]]
    scores: Tensor

    @staticmethod
    def of(
        ids: Sequence[Any], runs: Iterable[Ranked], first: Sequence[Any], rest: Sequence[Any] = ()
    ) -> "Recommendation":
        """The targets' ids are the `first` and then the `rest`."""
        _, places, scores = map(torch.cat, zip(*runs, strict=True))
        targets = [
            [
                first[place] if place < len(first) else rest[place - len(first)]
                for place in row
                if place >= 0
            ]
            for row in places.tolist()
        ]
        return Recommendation(ids, targets, scores)


def linker_of(network: Network) -> Linker:
    if not isinstance(network.head, Linker):
        raise ValueError(
            "The model was not trained to predict links. Train one with `task='link'`."
        )
    return network.head


def checked_k(k: Any) -> int:
    if isinstance(k, bool) or not hasattr(k, "__index__") or operator.index(k) < 1:
        raise ValueError(f"k is {k!r}, but must be a whole number of at least 1.")
    return operator.index(k)


class Unlisted(NamedTuple):
    """The targets that the model knows and a graph lacks. They follow the graph's own."""

    ids: Sequence[Any]
    inputs: Tensor

    @staticmethod
    @torch.no_grad()
    def of(network: Network, nodes: NodeTable) -> "Unlisted":
        """`nodes` are the graph's targets."""
        head = linker_of(network)
        schema, rows = network.schema.nodes[head.target_type], []
        if nodes.ids is not None and schema.table_ids is not None:
            listed = set(nodes.ids)
            rows = [row for row, name in enumerate(schema.table_ids) if name not in listed]
        elif nodes.ids is None and not (head.one_type or schema.row_width):
            # Elsewhere, fewer positions are as likely to be another graph as a part of this one.
            rows = list(range(nodes.count, schema.table_rows))
        if not rows:
            return Unlisted([], torch.empty(0, schema.width))
        inputs = network.tensor("table", head.target_type)[rows].cpu()
        inputs = inputs if schema.projected is None else inputs + schema.projected[rows]
        names = range(schema.table_rows) if nodes.ids is None else schema.table_ids or []
        return Unlisted([names[row] for row in rows], inputs)

    def vectors(self, scorer: Scorer, like: View) -> Tensor:
        """Theirs as nodes without edges, in a view `like` another."""
        head, count = linker_of(scorer.network), len(self.ids)
        none = torch.arange(0)
        features = {kind: Features(each.rows(none).cpu()) for kind, each in like.features.items()}
        features[head.target_type] = Features(self.inputs)
        sizes = {kind: len(each.x) for kind, each in features.items()}
        relations = {
            name: replace(
                relation,
                rowptr=relation.rowptr.new_zeros(sizes[relation.target] + 1),
                **{key: rows[:0] for key, rows in vars(relation).items() if _by_edge(key, rows)},
            )
            for name, relation in like.topology.relations.items()
        }
        view = View(Topology(sizes, relations, {}, torch.device("cpu"), torch.int64), features)
        out = view.finite(scorer(view, {head.target_type: torch.arange(count)}))
        return to_unit_length(head.as_targets(out[head.target_type]))


def _by_edge(key: str, value: Any) -> bool:
    return key != "rowptr" and isinstance(value, Tensor)


@torch.no_grad()
def remember_targets(network: Network, graph: Graph) -> None:
    """Keeps what the features in the training `graph` add to a link model's targets, for the day
    when a graph lacks some of those."""
    if isinstance(network.head, Linker):
        kind, nodes = network.head.target_type, network.schema.nodes
        if isinstance(features := network.own_features(graph, kind), RowsAndFeatures):
            runs = torch.arange(len(features.x)).split(max(_VALUES_AT_ONCE // features.row_size, 1))
            projected = torch.cat([features.projected(run).cpu() for run in runs])
            nodes = nodes | {kind: replace(nodes[kind], projected=projected)}
            network.schema = replace(network.schema, nodes=nodes)


class Recommender:
    """A link model on one graph.

    Attributes:
        targets: The graph's targets, and then the others that the model knows.
    """

    def __init__(self, network: Network, graph: Graph) -> None:
        self._head, self._graph = linker_of(network), graph
        nodes = graph.nodes[self._head.target_type]
        self._unlisted = unlisted = Unlisted.of(network, nodes)
        ids = None if nodes.ids is None else [*nodes.ids, *unlisted.ids]
        self.targets = NodeTable(nodes.count + len(unlisted.ids), ids)
        sizes = graph.num_nodes[self._head.node_type], nodes.count
        self._links, self._negatives = (
            Lists.by_source(graph.edges[name].index, *sizes) if name in graph.edges else None
            for name in (self._head.relation, negative_name(self._head.relation))
        )

    def best(
        self, scorer: Scorer, view: View, sources: Tensor, k: int, candidates: Tensor | None
    ) -> Iterator[Ranked]:
        """The best `k` of `targets`, or of those `candidates`, for a run of `sources` at a time."""
        allowed = None if candidates is None else mask_of(candidates, self.targets.count)
        everyone = torch.arange(self._graph.num_nodes[self._head.target_type])
        vectors, *targets = self._vectors(scorer, view, sources, everyone)
        return best_targets(sources, vectors, targets, self._offsets, k, allowed)

    def scores(self, scorer: Scorer, view: View, pairs: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
        """Runs of `pairs`, [2, P], each with its scores. No pair is left out."""
        (sources, first), (targets, second) = (end.unique(return_inverse=True) for end in pairs)
        listed = targets < (count := self._graph.num_nodes[self._head.target_type])
        of_sources, of_targets, *more = self._vectors(scorer, view, sources, targets[listed])
        of_targets = torch.cat([of_targets, *(each[targets[~listed] - count] for each in more)])
        gains = torch.zeros(pairs.size(1))
        if self._head.repeat_weight:
            rows, known, values = self._offsets(sources)
            keys, place = torch.cat(
                [torch.stack([rows, known]), torch.stack([first, pairs[1]])], 1
            ).unique(dim=1, return_inverse=True)
            by_pair = torch.zeros(keys.size(1)).index_add_(
                0, place[: len(rows)], values.clamp(min=0)
            )
            gains = by_pair[place[len(rows) :]]
        for run in torch.arange(pairs.size(1)).split(_PAIRS_AT_ONCE):
            cosines = (of_sources[first[run]] * of_targets[second[run]]).sum(1)
            yield pairs[:, run], cosines + gains[run]

    def _offsets(self, run: Tensor) -> Offsets:
        assert self._links is not None
        negatives = None if self._negatives is None else self._negatives.take(run)
        return self._head.offsets(run, self._links.take(run), negatives, self._head.repeat_weight)

    def _vectors(
        self, scorer: Scorer, view: View, sources: Tensor, targets: Tensor
    ) -> list[Tensor]:
        """Of `sources`, of `targets` in the graph, and of any that are not in it."""
        out = view.finite(scorer(view, self._head.seeds(sources, targets)))
        found = [*map(to_unit_length, self._head.ends(out, len(sources)))]
        return [*found, self._unlisted.vectors(scorer, view)] if self._unlisted.ids else found


def mask_of(nodes: Tensor, count: int) -> Tensor:
    return torch.zeros(count, dtype=torch.bool).index_fill_(0, nodes, True)


def to_unit_length(rows: Tensor) -> Tensor:
    """In place, since `rows` may be a file that is larger than memory."""
    return rows.div_(rows.norm(dim=1, keepdim=True).clamp_(min=1e-12))
