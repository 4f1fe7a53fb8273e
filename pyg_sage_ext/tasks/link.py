"""Link prediction: a pair's score is the cosine between the embeddings of its two ends."""

import copy
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import cross_entropy, normalize

from pyg_sage_ext.graph.examples import PARTS, Examples
from pyg_sage_ext.graph.graph import Graph, of_type
from pyg_sage_ext.graph.links import Lists, Timeline, distinct_links, hold_out, predicted_relation
from pyg_sage_ext.graph.randomness import at_most, generator, subkey
from pyg_sage_ext.ops.blocks import EdgeType, NodeType, ends
from pyg_sage_ext.sampling.topology import Topology
from pyg_sage_ext.tasks.ranking import best_targets, most_common_neighbours, ranking_scores
from pyg_sage_ext.tasks.task import (
    ByType,
    Head,
    Metric,
    Outputs,
    Report,
    Seeds,
    Share,
    Task,
    TaskSettings,
    chosen_metric,
)

K = 20  # the length of the lists that are scored
_METRICS = [Metric("ndcg"), Metric("recall"), Metric("mrr")]
_SHARPNESS = 8  # what the softmax multiplies a cosine by
_DRAWN = 512  # uniform negatives of a step, beside the targets of its other links
_MOST_SOURCES = 4096  # that are scored, since each is ranked against all targets
_SMALL_TYPE = 1000  # nodes
_MOST_LINKS = 1024  # in the validation loss


class Linker(Head):
    """Knows the relation whose links the model predicts. `node_type` is its sources' type."""

    kind = "link"

    def __init__(self, relation: Sequence[str] | None) -> None:
        self.relation: EdgeType = None if relation is None else (*relation,)  # type: ignore[assignment]
        source, self.target_type = ends(self.relation)
        super().__init__(source)

    @property
    def one_type(self) -> bool:
        return self.node_type == self.target_type

    @property
    def seed_types(self) -> list[NodeType]:
        return list(dict.fromkeys(ends(self.relation)))

    def arguments(self) -> dict[str, Any]:
        return {"relation": self.relation and list(self.relation)}

    def seeds(self, sources: Tensor, targets: Tensor) -> ByType:
        if self.one_type:
            return {self.node_type: torch.cat([sources, targets])}
        return {self.node_type: sources, self.target_type: targets}

    def ends(self, out: ByType, num_sources: int) -> tuple[Tensor, Tensor]:
        """The outputs of `seeds`, as those of the sources and those of the targets."""
        first = num_sources if self.one_type else 0
        return out[self.node_type][:num_sources], out[self.target_type][first:]


class _HeldOut(NamedTuple):
    """The validation or the test links of the sources that are scored."""

    sources: Tensor
    truth: Lists  # for each of `sources`
    known: Lists  # for every node: the earlier links, which are no candidates


class Link(Task):
    """Each link of a step competes in a softmax with the step's other targets and with uniform
    negatives. The step's links are taken out of the graph that its neighbours are drawn from.

    With times, a link's source also reads only its earlier links. That is how the model is used:
    from what a source has done, it is to say what comes next.
    """

    head: Linker
    updates_rows = True

    def __init__(self, graph: Graph, examples: Examples | None, settings: TaskSettings) -> None:
        super().__init__(graph, examples, settings)
        relation = predicted_relation(graph)
        self.head = Linker(relation)
        self.metric = chosen_metric(settings.metric, _METRICS, "link prediction")
        self.sizes = [graph.num_nodes[kind] for kind in ends(relation)]
        if not any(ends(name)[1] == self.head.node_type for name in graph.edges):
            raise ValueError(
                f"No edge leads into the type {self.head.node_type!r}, so the model could not see "
                "a source's links. Read the graph without `directed`."
            )
        self._columns = np.full(self.sizes[1], -1, np.int32)  # of a step's candidates, or -1
        self.key = subkey(settings.seed_of_split, "held-out links")
        rest, self.examples = hold_out(graph, relation, self.key)
        train, val, test = (self.examples.part(name).T.contiguous() for name in PARTS)
        self._timeline = Timeline(graph, relation, self.key)
        self.edges_in_order = bool(self._timeline.relations)
        self._train_on(rest, train)
        if not self.links.size(1):
            raise ValueError(
                f"The graph has no link{of_type(relation)} between two different nodes."
            )
        self.val = self._held_out(val, self.known)
        before_test = Lists.by_source(torch.cat([self.links, val], 1), *self.sizes)
        self.test = self._held_out(test, before_test)
        parts = {"train": self.links, "val": val, "test": test}
        self.counts = {part: links.size(1) for part, links in parts.items()}

    def _train_on(self, graph: Graph, links: Tensor) -> None:
        self.train_graph = self._timeline.sorted(graph)
        self.links = links
        self._earlier = self._timeline.earlier(self.train_graph, self.links)
        self.known = Lists.by_source(self.links, *self.sizes)
        self.popularity = torch.bincount(self.links[1], minlength=self.sizes[1])

    def _held_out(self, links: Tensor, known: Lists) -> _HeldOut | None:
        if not links.size(1):
            return None
        sources = at_most(links[0].unique(), _MOST_SOURCES, self.key)
        return _HeldOut(sources, Lists.by_source(links, *self.sizes).take(sources), known)

    def featureless(self, node_type: NodeType) -> str:
        # A source is known by its links alone, so one that training never saw needs nothing more.
        if node_type in self.head.seed_types:
            return "table" if node_type == self.head.target_type else "constant"
        return "table" if 0 < self.graph.num_nodes[node_type] <= _SMALL_TYPE else "degree"

    def fingerprint(self) -> list[Tensor]:
        return [self.links, *self._earlier.values()]

    def refit(self) -> "Link | None":
        if self.val is None and self.test is None:
            return None
        task = copy.copy(self)
        task._train_on(self.graph, distinct_links(self.graph, self.head.relation))
        task.val = task.test = None
        return task

    def steps(self, batch_size: int) -> int:
        return math.ceil(self.links.size(1) / batch_size)

    def seeds(self, topology: Topology, batch_size: int, key: int, share: Share) -> Iterator[Seeds]:
        draws = generator(subkey(key, "links"))
        for places in torch.randperm(self.links.size(1), generator=draws).split(batch_size):
            mine, weight = share(places)
            links = self.links[:, mine]
            candidates, offsets = self._candidates(links, draws)
            seeds = self.head.seeds(links[0], candidates)
            earlier = {name: counts[mine] for name, counts in self._earlier.items()}
            yield Seeds(seeds, offsets, weight, {self.head.relation: links}, earlier=earlier)

    def _candidates(self, links: Tensor, draws: torch.Generator) -> tuple[Tensor, Tensor]:
        """The targets that `links` choose among, their own first, and what to add to each logit.

        Popular targets are candidates more often. Taking off the logarithm of that chance makes
        the softmax an estimate of the one over all targets. No negative counts twice, and none is
        a source's own link.
        """
        count, size = links.size(1), self.sizes[1]
        candidates = torch.cat([links[1], torch.randint(size, (_DRAWN,), generator=draws)])
        expected = self.popularity[candidates] * (count / self.links.size(1)) + _DRAWN / size
        own = -np.log(-np.expm1(-expected.numpy()))
        distinct, first = np.unique(candidates.numpy(), return_index=True)
        once = np.full(len(own), -np.inf, np.float32)
        once[first] = own[first]
        offsets = np.tile(once, (count, 1))

        known = self.known.take(links[0])
        rows, nodes = known.owners().numpy(), known.nodes.numpy()
        if self.head.one_type:
            rows, nodes = np.append(rows, np.arange(count)), np.append(nodes, links[0].numpy())
        self._columns[distinct] = first
        columns = self._columns[nodes]
        self._columns[distinct] = -1
        found = np.flatnonzero(columns >= 0)
        offsets[rows[found], columns[found]] = -np.inf
        offsets[np.arange(count), np.arange(count)] = own[:count]
        return candidates, torch.from_numpy(offsets)

    def loss(self, out: ByType, truth: Tensor | None) -> Tensor:
        assert truth is not None
        return self._loss(*self.head.ends(_at_unit_length(out), len(truth)), truth)

    def _loss(self, sources: Tensor, candidates: Tensor, offsets: Tensor) -> Tensor:
        logits = torch.addmm(offsets, sources, candidates.T, alpha=_SHARPNESS)
        return cross_entropy(logits, torch.arange(len(logits), device=logits.device))

    def validate(self, outputs: Outputs) -> tuple[float, float] | None:
        if (val := self.val) is None:
            return None
        sources, targets = self._vectors(outputs, val)
        some = at_most(torch.arange(len(val.truth.nodes)), _MOST_LINKS, self.key)
        rows = val.truth.owners()[some]
        links = torch.stack([val.sources[rows], val.truth.nodes[some]])
        candidates, offsets = self._candidates(links, generator(self.key))
        loss = self._loss(sources[rows], targets[candidates], offsets)
        return self._measure(val, sources, targets)[self.metric.name], float(loss)

    def scores(self, outputs: Outputs) -> Report:
        scores = {
            part: self._measure(held, *self._vectors(outputs, held)) if held else {}
            for part, held in (("val", self.val), ("test", self.test))
        }
        own = {part: found.get(self.metric.name) for part, found in scores.items()}
        about = {"k": K, "links": self.counts, "refitted": False}
        return {"metric": self.metric.name, **own, "scores": scores, **about}

    def baselines(self, outputs: Outputs, untrained: Outputs | None) -> Report:
        if (test := self.test) is None:
            return {}
        # Ties are broken at random: the order of a file may well follow popularity or time.
        ties = torch.rand(self.sizes[1], generator=generator(self.key), dtype=torch.float64)
        ones = ties.new_ones(len(test.sources), 1)
        found = {"popularity": self._measure(test, ones, (self.popularity + ties)[:, None])}
        if self.head.one_type:
            edges = torch.cat([self.links, self.links.flip(0)], 1)
            keys = (edges[0] * len(ties) + edges[1]).unique()
            both_ways = torch.stack([keys // len(ties), keys % len(ties)])
            neighbours = Lists.by_source(both_ways, *self.sizes)
            ranked = most_common_neighbours(test.sources, neighbours, test.known, K, ties)
            found["common_neighbors"] = ranking_scores(ranked, test.truth)
        own = {name: scores[self.metric.name] for name, scores in found.items()}
        return {"baselines": own, "baseline_scores": found}

    def _vectors(self, outputs: Outputs, held: _HeldOut) -> tuple[Tensor, Tensor]:
        """Of the sources that are scored, and of all targets."""
        seeds = self.head.seeds(held.sources, torch.arange(self.sizes[1]))
        out = outputs(self.train_graph, seeds, exact=True)
        return self.head.ends(_at_unit_length(out), len(held.sources))

    def _measure(self, held: _HeldOut, sources: Tensor, targets: Tensor) -> dict[str, float]:
        runs = best_targets(held.sources, sources, targets, held.known.take, K, self.head.one_type)
        return ranking_scores(torch.cat([run.targets for run in runs]), held.truth)


def _at_unit_length(out: ByType) -> ByType:
    return {kind: normalize(rows.float()) for kind, rows in out.items()}
