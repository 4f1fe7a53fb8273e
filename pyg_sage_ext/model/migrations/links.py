"""The link task of format 2, under which a checkpoint of that format goes on as it began."""

import copy
import math
from collections.abc import Iterator
from dataclasses import replace

import torch
from torch import Tensor

from pyg_sage_ext.graph.examples import Examples
from pyg_sage_ext.graph.graph import Graph
from pyg_sage_ext.graph.link_split import Visible
from pyg_sage_ext.graph.links import Lists, mirrors, pair_keys, predicted_relation
from pyg_sage_ext.graph.randomness import at_most, generator, subkey
from pyg_sage_ext.model.migrations.repeats import merged_repeats
from pyg_sage_ext.ops.blocks import EdgeType, NodeType, ends
from pyg_sage_ext.sampling.hidden import both_directions
from pyg_sage_ext.sampling.topology import Topology
from pyg_sage_ext.tasks.link import MOST_SOURCES, HeldOut, Link
from pyg_sage_ext.tasks.link_steps import LinkSteps
from pyg_sage_ext.tasks.linker import Linker
from pyg_sage_ext.tasks.task import Metric, Seeds, Share, Task, TaskSettings, chosen_metric

DEFAULTS = {"epochs": 15, "hidden_channels": 128}


class FormerLink(Link):
    """Links of one time come in a random order, only sources have times, other relations keep the
    held-out pairs, and the run on all links starts from new weights."""

    refits_anew = True

    def __init__(self, graph: Graph, examples: Examples | None, settings: TaskSettings) -> None:
        graph = merged_repeats(graph)
        Task.__init__(self, graph, examples, settings)
        self.head = Linker(relation := predicted_relation(graph))
        metrics = [Metric(name) for name in ("ndcg", "recall", "mrr")]
        self.metric = chosen_metric(settings.metric, metrics, "link prediction")
        self.sizes = graph.num_nodes[self.head.node_type], graph.num_nodes[self.head.target_type]
        self.key = subkey(settings.seed_of_split, "held-out links")
        self._turned, time = mirrors(graph, relation), graph.edges[relation].time
        self.timed_seeds = time is not None and bool(self._turned)
        self._keys, order = self._ordered(graph.edges[relation].index, time, generator(self.key))
        self._ranks = order.argsort()
        val, test = self._hold_out()
        held = both_directions({relation: torch.cat([val, test], 1)}, graph.edges)
        kept = {
            name: ~torch.isin(
                *(pair_keys(graph, name, p) for p in (graph.edges[name].index, pairs))
            )
            for name, pairs in held.items()
        }
        self._use(graph.keeping(kept))
        self.val = self._scored(val, self.links)
        self.test = self._scored(test, torch.cat([self.links, val], 1))
        counts = {"train": self.links.size(1), "val": val.size(1), "test": test.size(1)}
        self._about = {"links": counts}

    def featureless(self, node_type: NodeType) -> str:
        if node_type in self.head.seed_types:
            return "table" if node_type == self.head.target_type else "constant"
        return "table" if 0 < self.graph.num_nodes[node_type] <= 1000 else "degree"

    def keeps_rows(self, node_type: NodeType) -> bool:
        return False

    def fingerprint(self) -> list[Tensor]:
        """With how many edges into its source precede each link."""
        found, size = [self.links], len(self._ranks)
        for name in self._turned if self.timed_seeds else ():
            edges = self.train_graph.edges[name]
            order = (edges.index[1].cpu().long() * size + self._rank(edges.index.flip(0))).sort()[0]
            start = self.links[0] * size
            own = torch.searchsorted(order, start + self._rank(self.links))
            found.append(own - torch.searchsorted(order, start))
        return found

    def refit(self) -> "FormerLink | None":
        if self.val is None and self.test is None:
            return None
        task = copy.copy(self)
        task._use(self.graph)
        task.val = task.test = None
        return task

    def steps(self, batch_size: int) -> int:
        return math.ceil(self.links.size(1) / batch_size)

    def seeds(self, topology: Topology, batch_size: int, key: int, share: Share) -> Iterator[Seeds]:
        draws = generator(subkey(key, "links"))
        for places in torch.randperm(self.links.size(1), generator=draws).split(batch_size):
            mine, weight = share(places)
            links, time = self.links[:, mine], None
            targets, truth = self._steps.candidates(links, draws)
            if self.timed_seeds:
                time = torch.cat(
                    [self._rank(links) - 1, torch.full_like(targets, len(self._ranks))]
                )
                time = time.double()
            seeds = self.head.seeds(links[0], targets)
            yield Seeds(seeds, truth, weight, {self.head.relation: links}, time=time)

    def _use(self, graph: Graph) -> None:
        """Trains on all the links of `graph`."""
        edges = {name: replace(each, time=None) for name, each in graph.edges.items()}
        for name in self._turned if self.timed_seeds else ():
            time = self._rank(edges[name].index.flip(0))
            edges[name] = replace(edges[name], time=time).take(time.argsort(stable=True))
        self.train_graph = replace(graph, edges=edges)
        keys = pair_keys(graph, self.head.relation, self._links(graph)[0]).unique()
        self.links = self._pairs(keys)
        self.examples = Examples(self.head.node_type, self.links.T, torch.ones_like(keys))
        self._steps = LinkSteps(graph, self.examples, self.head, None, drawn=512)

    def _hold_out(self) -> list[Tensor]:
        undirected, draws = self.head.relation in self._turned, generator(self.key)
        pairs, time = self._links(self.graph)
        keys, order = self._ordered(pairs.sort(0).values if undirected else pairs, time, draws)
        links = self._pairs(keys[order])
        owner, order = (links[0] * (not undirected)).sort(stable=True)
        links, counts = links[:, order], torch.bincount(owner)
        later = counts.cumsum(0)[owner] - 1 - torch.arange(len(owner))
        offset = torch.rand(len(counts), generator=draws, dtype=torch.float64)
        share = (later + offset[owner]) / counts[owner]
        share[later == counts[owner] - 1] = 1
        parts = [links[:, (share >= 0.1) & (share < 0.2)], links[:, share < 0.1]]
        return [torch.cat([each, each.flip(0)], 1) if undirected else each for each in parts]

    def _scored(self, links: Tensor, known: Tensor) -> HeldOut | None:
        if not links.size(1):
            return None
        sources = at_most(links[0].unique(), MOST_SOURCES, self.key)
        truth, before = (Lists.by_source(each, *self.sizes) for each in (links, known))
        visible = Visible(self.train_graph, self.train_graph)
        return HeldOut(sources, truth.take(sources), visible, before, None)

    def _links(self, graph: Graph) -> tuple[Tensor, Tensor | None]:
        name: EdgeType = self.head.relation
        index = graph.edges[name].index
        edges = graph.edges[name].take((index[0] != index[1]).cpu() | (len(set(ends(name))) == 2))
        return edges.index.cpu().long(), edges.time

    def _ordered(
        self, pairs: Tensor, time: Tensor | None, draws: torch.Generator
    ) -> tuple[Tensor, Tensor]:
        keys, link = pair_keys(self.graph, self.head.relation, pairs).unique(return_inverse=True)
        order = torch.randperm(len(keys), generator=draws)
        if time is not None:
            first = time.new_empty(len(keys))
            first.scatter_reduce_(0, link, time, "amin", include_self=False)
            order = order[first[order].argsort(stable=True)]
        return keys, order

    def _rank(self, pairs: Tensor) -> Tensor:
        places = torch.searchsorted(self._keys, pair_keys(self.graph, self.head.relation, pairs))
        return self._ranks[places.clamp_(max=len(self._keys) - 1)]

    def _pairs(self, keys: Tensor) -> Tensor:
        return torch.stack([keys // self.sizes[1], keys % self.sizes[1]])
