"""Learning from random walks, scored by how well held-out edges are ranked."""

import math
from collections.abc import Iterator

import torch
from torch import Tensor
from torch.nn.functional import normalize

from pyg_sage_ext.graph.examples import Examples
from pyg_sage_ext.graph.graph import Graph
from pyg_sage_ext.graph.randomness import at_most, generator, subkey
from pyg_sage_ext.graph.split import make_split
from pyg_sage_ext.nn.loss import unsupervised_loss
from pyg_sage_ext.ops.blocks import NodeType
from pyg_sage_ext.sampling.negatives import DegreeNegatives
from pyg_sage_ext.sampling.topology import Topology
from pyg_sage_ext.sampling.walks import RandomWalks
from pyg_sage_ext.tasks.metrics import reciprocal_ranks
from pyg_sage_ext.tasks.nodes import NodeTask, RowsOf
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

RIVALS = 100  # Negatives that a held-out edge is ranked among.
_LEAST_DRAWN = 20  # A batch shares its negatives, so a single one would be mostly noise.
_MAX_HELD_OUT = 4096
_CHUNK_VALUES = 1 << 22


def hold_out(graph: Graph, key: int) -> tuple[Graph, Tensor, Tensor]:
    """The graph to train on, and the test and validation pairs [2, P] of distinct neighbours that
    it must not see. They are as the edges' split says, or else random.

    It has no edge between the nodes of a pair: neither the reverse edge nor a repeat.
    """
    source, target = graph.edges[None].index.cpu().long()
    edges, size = int((source != target).sum()), graph.num_nodes[None]
    if edges == 0:
        raise ValueError(
            "Unsupervised training walks along edges, but the training graph has none between "
            "two different nodes. Add edges, or train on labels."
        )
    pair = torch.minimum(source, target) * size + torch.maximum(source, target)
    draws = generator(key)
    if (labels := graph.edges[None].labels) is not None:
        masks = (labels.split.get(part, False) & (source != target) for part in ("test", "val"))
        test, val = (pair[mask].unique() for mask in masks)
        val = val[~torch.isin(val, test)]
    else:
        chosen = torch.randint(len(pair), (min(edges // 20, _MAX_HELD_OUT),), generator=draws)
        held = pair[chosen[source[chosen] != target[chosen]]].unique()
        test, val = held[torch.randperm(len(held), generator=draws)].tensor_split(2)
    rest = graph.keeping({None: ~torch.isin(pair, torch.cat([test, val]))})
    if not (rest.edges[None].index.diff(dim=0) != 0).any():
        raise ValueError("The split leaves no edge to train on. Put some rows in `train`.")
    test, val = (at_most(each, _MAX_HELD_OUT, key) for each in (test, val))
    return rest, torch.stack([test // size, test % size]), torch.stack([val // size, val % size])


class Walks(Task):
    """Equation 1 on random walks. Some edges are held out, to validate and to test.

    If the graph has labels, the task `probed` scores a linear probe on the embeddings.
    """

    metric = Metric("mrr")

    def __init__(
        self,
        graph: Graph,
        examples: Examples | None,
        settings: TaskSettings,
        probed: NodeTask | None,
    ) -> None:
        super().__init__(graph, examples, settings)
        if None not in graph.num_nodes:
            raise ValueError(
                "`unsupervised` walks on one node type. To learn from the edges between several "
                "types, give `task='link'`."
            )
        self.probed, self.head = probed, probed.head if probed else Head()
        if probed:
            self.examples, self.split, self.seen = probed.examples, probed.split, probed.seen
        else:
            chosen_metric(settings.metric, [self.metric], "a graph without labels")
            self.examples = examples or Examples(None, torch.arange(0))
            self.split = make_split(self.examples, graph, settings.seed_of_split, validates=False)
            self.seen = self.split.visible(graph, None, settings.inductive)["train"]
        seed = settings.seed_of_split
        held_out = hold_out(self.seen, subkey(seed, "held-out edges"))
        self.train_graph, self.test_pairs, self.val_pairs = held_out
        degree = self.train_graph.degree().cpu()
        self.negatives = DegreeNegatives(degree)
        self.drawn = max(settings.negatives, _LEAST_DRAWN)
        self.rivals = self.negatives.draw(RIVALS, subkey(seed, "rivals"))
        self.pairs = int((degree > 0).sum()) * settings.walks_per_node * (settings.walk_length - 1)

    def seen_nodes(self, node_type: NodeType) -> Tensor:
        nodes = super().seen_nodes(node_type)
        return nodes[~self.split.held_out] if self.settings.inductive else nodes

    def fingerprint(self) -> list[Tensor]:
        if (labels := self.graph.edges[None].labels) is not None:
            return list(labels.split.values())
        return self.probed.fingerprint() if self.probed else [self.split.train, self.split.val]

    def steps(self, batch_size: int) -> int:
        return math.ceil(self.pairs / batch_size)

    def seeds(self, topology: Topology, batch_size: int, key: int, share: Share) -> Iterator[Seeds]:
        # Walks cost little beside a step, so every rank makes them all and agrees on their number.
        length, count = self.settings.walk_length, self.settings.walks_per_node
        walks = RandomWalks(topology, length=length, walks_per_node=count)
        for step, pair in enumerate(walks.pairs(batch_size, subkey(key, "walks"))):
            mine, weight = share(torch.stack(pair, dim=1))
            negatives = self.negatives.draw(self.drawn, subkey(key, "negatives", step))
            yield Seeds({None: torch.cat([*mine.T, negatives])}, share=weight)

    def loss(self, out: ByType, truth: Tensor | None) -> Tensor:
        pairs = (len(out[None]) - self.drawn) // 2
        return self._loss(*out[None].split([pairs, pairs, self.drawn]))

    def validate(self, outputs: Outputs) -> tuple[float, float] | None:
        rows = self._embeddings(outputs, self.val_pairs)
        mrr = self._mrr(rows, self.val_pairs)
        if mrr is None:
            return None
        return mrr, float(self._loss(*map(rows, (*self.val_pairs, self.rivals))))

    def scores(self, outputs: Outputs) -> Report:
        val, test = (
            self._mrr(self._embeddings(outputs, pairs), pairs)
            for pairs in (self.val_pairs, self.test_pairs)
        )
        report: Report = {"metric": "mrr", "val": val, "test": test, "mrr": test}
        report["mrr_baselines"] = {}
        return report | (self.probed.scores(outputs) if self.probed else {})

    def baselines(self, outputs: Outputs, untrained: Outputs | None) -> Report:
        assert untrained is not None
        pairs, features = self.test_pairs, outputs.features(self.train_graph, None)
        rows: dict[str, RowsOf] = {"constant": lambda nodes: torch.ones(len(nodes), 1)}
        rows |= {} if features.learned else {"features": features.rows}
        rows["untrained"] = self._embeddings(untrained, pairs)
        found = {name: self._mrr(lookup, pairs) for name, lookup in rows.items()}
        report = {"baselines": found, "mrr_baselines": found}
        return report | (self.probed.baselines(outputs, untrained) if self.probed else {})

    def _loss(self, z: Tensor, positive: Tensor, negative: Tensor) -> Tensor:
        """Equation 1, with its expectation taken over all the negatives given."""
        without = unsupervised_loss(z, positive, negative[:0])
        share = self.settings.negatives / len(negative)
        return torch.lerp(without, unsupervised_loss(z, positive, negative), share)

    def _embeddings(self, outputs: Outputs, pairs: Tensor) -> RowsOf:
        """A look-up of the embeddings that ranking `pairs` needs."""
        nodes = torch.cat([*pairs, self.rivals]).unique()
        z = outputs(self.train_graph, {None: nodes})[None]
        return lambda wanted: z[torch.searchsorted(nodes, wanted.contiguous())]

    def _mrr(self, rows: RowsOf, pairs: Tensor) -> float | None:
        """Mean reciprocal rank of each pair's second node among the rivals, by the cosine between
        their `rows` and the first node's."""
        if pairs.numel() == 0:
            return None

        def unit(nodes: Tensor) -> Tensor:
            return normalize(rows(nodes).cpu().to_dense().double())

        rivals, ranks = unit(self.rivals), []
        for first, second in pairs.split(max(_CHUNK_VALUES // rivals.size(1), 1), dim=1):
            z = unit(first)
            own = (self.rivals == first[:, None]) | (self.rivals == second[:, None])
            cosines = (z @ rivals.T).masked_fill(own, -math.inf)
            ranks.append(reciprocal_ranks((z * unit(second)).sum(1), cosines))
        return float(torch.cat(ranks).mean())
