"""Link prediction: each source's list of all targets is scored on the links that were held out."""

import copy
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import NamedTuple, cast

import torch
from torch import Tensor
from torch.nn.functional import normalize

from pyg_sage_ext.graph.examples import PARTS, Examples
from pyg_sage_ext.graph.graph import Graph
from pyg_sage_ext.graph.link_split import TEST, VAL, LinkSplit, Visible
from pyg_sage_ext.graph.links import (
    Lists,
    check_roles,
    mirrors,
    negative_name,
    predicted_relation,
    with_negatives_apart,
    with_reverses,
)
from pyg_sage_ext.graph.randomness import at_most, generator, subkey
from pyg_sage_ext.graph.revealing import Revealing
from pyg_sage_ext.ops.blocks import NodeType, ends
from pyg_sage_ext.sampling.topology import Topology
from pyg_sage_ext.tasks import link_baselines as classic
from pyg_sage_ext.tasks.link_steps import LinkSteps
from pyg_sage_ext.tasks.linker import Linker
from pyg_sage_ext.tasks.ranking import Offsets, best_targets, ranking_scores
from pyg_sage_ext.tasks.task import (
    ByType,
    Metric,
    Outputs,
    Report,
    Seeds,
    Share,
    Task,
    TaskSettings,
    TimedOutputs,
    chosen_metric,
)

K = 20  # the length of the lists that are scored
_METRICS = [Metric("ndcg"), Metric("recall"), Metric("mrr")]
MOST_SOURCES = 4096  # that are scored, since each is ranked against all targets
_MOST_LINKS = 1024  # in the validation loss
_REPEAT_WEIGHTS = (0.0, 0.05, 0.1, 0.2, 0.4, 0.8)  # from no say to more than a cosine has


class HeldOut(NamedTuple):
    """The validation or the test links of the sources that are scored."""

    sources: Tensor
    truth: Lists  # for each of `sources`
    visible: Visible
    known: Lists  # for every node: its links so far
    negatives: Lists | None  # likewise


class Link(Task):
    """`LinkSplit` says what each part may see, and `LinkSteps` what a step compares."""

    head: Linker
    updates_rows = True

    def __init__(self, graph: Graph, examples: Examples | None, settings: TaskSettings) -> None:
        relation, graph = predicted_relation(graph), graph.without_later_labels()
        check_roles(graph, relation, settings.split_by)
        directed = len(set(ends(relation))) == 1 and relation not in mirrors(graph, relation)
        graph = with_negatives_apart(graph, relation)
        if settings.recipe == "pyg":  # The others are published for one relation.
            graph = with_reverses(graph)
        linear = (settings.recipe, settings.variant) == ("pyg", "mean")
        self.head = Linker(relation, directed, True, linear, 0.0 if settings.repeats else None)
        self.metric = chosen_metric(settings.metric, _METRICS, "link prediction")
        self.sizes = graph.num_nodes[self.head.node_type], graph.num_nodes[self.head.target_type]
        self.key = subkey(settings.seed_of_split, "held-out links")
        self.split = split = LinkSplit(
            graph, relation, self.key, settings.repeats, settings.split_by is not None
        )
        super().__init__(split.graph, examples, settings)
        self.timed_seeds = split.examples.time is not None
        self.counts = {part: int(mask.sum()) for part, mask in split.examples.split.items()}
        self._about: Report = {"links": self.counts, "split": split.by, "repeated": split.repeated}
        if not self.counts["train"]:
            raise ValueError("The split leaves no link to train on. Put some rows in `train`.")
        rest, visible = split.visible(VAL)
        self.val, self.test = self._held_out(VAL, visible), self._held_out(TEST)
        self._train_on(rest, split.examples.split["train"], visible.graph)
        # Units and vocabularies come from training's edges, but the refit needs every relation's.
        edges = self.graph.edges
        unseen = {name: edges[name] for name, each in rest.edges.items() if not each.index.numel()}
        self.seen = replace(rest, edges=rest.edges | unseen)

    def _train_on(self, graph: Graph, rows: Tensor, past: Graph) -> None:
        """On those `rows` of the links, and on the explicit negatives in `past`."""
        self.train_graph, examples = graph, replace(self.split.examples.take(rows), split={})
        if (name := negative_name(self.head.relation)) in past.edges:
            pairs, time = past.edges[name].index.cpu().long().T, examples.time
            examples = Examples(
                examples.node_type,
                torch.cat([examples.nodes, pairs]),
                torch.cat([pairs.new_ones(len(examples)), pairs.new_zeros(len(pairs))]),
                time=None if time is None else torch.cat([time, past.edge_times(name)]),
            )
        self.examples = examples
        self._steps = LinkSteps(graph, examples, self.head, self.split.revealing)
        self.links = self._steps.links

    def _held_out(self, part: int, visible: Visible | None = None) -> HeldOut | None:
        if not self.counts[PARTS[part]]:
            return None
        visible = visible or self.split.visible(part)[1]
        links, edges = self.split.examples.part(PARTS[part]).T.unique(dim=1), visible.graph.edges
        sources = at_most(links[0].unique(), MOST_SOURCES, self.key)
        known = (
            edges[self.head.relation].index if self.settings.repeats else self.split.before(part)
        )
        refused = edges.get(negative_name(self.head.relation))
        return HeldOut(
            sources,
            Lists.by_source(links, *self.sizes).take(sources),
            visible,
            Lists.by_source(known, *self.sizes),
            None if refused is None else Lists.by_source(refused.index, *self.sizes),
        )

    def featureless(self, node_type: NodeType) -> str:
        # A source is known by its links alone, so one that training never saw needs nothing more.
        if node_type in self.head.seed_types:
            return "table" if node_type == self.head.target_type else "constant"
        private = node_type in self.split.revealing.private or not self.graph.num_nodes[node_type]
        return "constant" if private else "table"

    def keeps_rows(self, node_type: NodeType) -> bool:
        return self.featureless(node_type) == "table"

    def fingerprint(self) -> list[Tensor]:
        return [self.examples.nodes, *self.split.examples.split.values()]

    def refit(self) -> "Link | None":
        if self.val is None and self.test is None:
            return None
        task, masks = copy.copy(self), self.split.examples.split
        task._train_on(self.graph, masks["train"] | masks["val"] | masks["test"], self.graph)
        task.val = task.test = None
        return task

    def steps(self, batch_size: int) -> int:
        return self._steps.count(batch_size)

    def seeds(self, topology: Topology, batch_size: int, key: int, share: Share) -> Iterator[Seeds]:
        return self._steps.seeds(batch_size, key, share)

    def loss(self, out: ByType, truth: Tensor | None) -> Tensor:
        assert truth is not None
        sources, targets = map(_at_unit_length, self.head.ends(out, len(truth)))
        return self._steps.loss(sources, targets, truth)

    def validate(self, outputs: Outputs) -> tuple[float, float] | None:
        if (val := self.val) is None:
            return None
        sources, targets = self._vectors(outputs, val)
        some = at_most(torch.arange(len(val.truth.nodes)), _MOST_LINKS, self.key)
        rows = val.truth.owners()[some]
        links = torch.stack([val.sources[rows], val.truth.nodes[some]])
        candidates, truth = self._steps.candidates(links, generator(self.key))
        loss = self._steps.loss(sources[rows], targets[candidates], truth)
        return self._best(val, sources, targets)[1][self.metric.name], float(loss)

    def scores(self, outputs: Outputs) -> Report:
        scores: dict[str, dict[str, float]] = {"val": {}, "test": {}}
        if val := self.val:
            self.head.repeat_weight, scores["val"] = self._best(val, *self._vectors(outputs, val))
        if test := self.test:
            past = self._past(test, self.head.repeat_weight)
            scores["test"] = self._measure(test, *self._vectors(outputs, test), past)
        own = {part: found.get(self.metric.name) for part, found in scores.items()}
        about = {"k": K, **self._about, "refitted": False}
        return {"metric": self.metric.name, **own, "scores": scores, **about}

    def baselines(self, outputs: Outputs, untrained: Outputs | None) -> Report:
        """Like the model, they learn from the training links and read what a source may see."""
        if (test := self.test) is None:
            return {}
        seen, key = test.visible.graph.edges[self.head.relation].index, self.key
        links, history = (classic.matrix(each, self.sizes) for each in (self.links, seen))
        methods = {"item_knn": classic.item_knn(links, history, test.sources, key)}
        if self.head.one_type:
            methods["common_neighbors"] = classic.common_neighbors(history, test.sources, key)
        if self.settings.repeats:
            methods["own_items"] = classic.own_items(classic.matrix(seen, self.sizes, counts=True))
        # Popularity breaks their ties, and chance its own: a file's order may well follow time.
        ties = torch.rand(self.sizes[1], generator=generator(key), dtype=torch.float64)
        popular, ones = (
            (self._steps.popularity + ties)[:, None],
            ties.new_ones(len(test.sources), 1),
        )
        popular *= 1e-7 / popular.max()
        past = self._past(test, 0.0 if self.settings.repeats else None)
        found = {"popularity": self._measure(test, ones, popular, past)}
        for name, method in methods.items():
            found[name] = self._measure(test, ones, popular, past, method)
        own = {name: scores[self.metric.name] for name, scores in found.items()}
        return {"baselines": own, "baseline_scores": found}

    def _vectors(self, outputs: Outputs, held: HeldOut) -> tuple[Tensor, Tensor]:
        """Of the sources that are scored, and of all targets."""
        head, (graph, of_targets, cuts) = self.head, held.visible
        kind, everyone = head.node_type, {head.target_type: torch.arange(self.sizes[1])}
        if cuts is not None and self.timed_seeds and self.settings.num_layers > 1:
            # No one graph ends at each source's own time beyond the first hop.
            time = cuts[held.sources].nextafter(cuts.new_tensor(-torch.inf))
            sources = cast(TimedOutputs, outputs).as_of(graph, kind, held.sources, time)
        else:
            sources = outputs(graph, {kind: held.sources}, exact=True)[kind]
        targets = outputs(of_targets, everyone, exact=True)[head.target_type]
        return _at_unit_length(head.as_sources(sources)), _at_unit_length(head.as_targets(targets))

    def _best(
        self, held: HeldOut, sources: Tensor, targets: Tensor
    ) -> tuple[float | None, dict[str, float]]:
        """The `repeat_weight` that suits these vectors, and the scores under it."""
        found = [
            (weight, self._measure(held, sources, targets, self._past(held, weight)))
            for weight in (_REPEAT_WEIGHTS if self.settings.repeats else [None])
        ]
        return max(found, key=lambda each: each[1][self.metric.name])

    def _past(self, held: HeldOut, weight: float | None) -> Callable[[Tensor], Offsets]:
        def offsets(run: Tensor) -> Offsets:
            negatives = None if held.negatives is None else held.negatives.take(run)
            return self.head.offsets(run, held.known.take(run), negatives, weight)

        return offsets

    def _measure(
        self, held: HeldOut, sources: Tensor, targets: Tensor, *added: Callable[[Tensor], Offsets]
    ) -> dict[str, float]:
        def offsets(run: Tensor) -> Offsets:
            return Offsets.joined(*(each(run) for each in added))

        runs = best_targets(held.sources, sources, [targets], offsets, K)
        return ranking_scores(torch.cat([run.targets for run in runs]), held.truth)


def needs_two_hops(graph: Graph) -> bool:
    """Whether a source has neighbours that are known only by their own edges: other sources, such
    as friends, or nodes that belong to it, such as orders."""
    relation = predicted_relation(graph)
    source, target = ends(relation)
    joined = {pair for name in graph.edges for pair in (ends(name), ends(name)[::-1])}
    between = {kind for kind in Revealing(graph, relation).private if (kind, target) in joined}
    return any((source, kind) in joined for kind in between | ({source} - {target}))


def _at_unit_length(rows: Tensor) -> Tensor:
    return normalize(rows.float())
