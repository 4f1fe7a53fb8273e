"""Learning from random walks, scored by how well held-out edges are ranked."""

import math
from collections.abc import Callable, Iterator

import torch
from torch import Tensor
from torch.nn.functional import normalize
from torch_geometric.data import Data

from pyg_sage_ext.data.graph import Graph
from pyg_sage_ext.data.problem import Problem
from pyg_sage_ext.data.randomness import subkey
from pyg_sage_ext.model.network import Network
from pyg_sage_ext.nn.loss import unsupervised_loss
from pyg_sage_ext.sampling.negatives import DegreeNegatives
from pyg_sage_ext.sampling.topology import Topology
from pyg_sage_ext.sampling.walks import RandomWalks
from pyg_sage_ext.tasks.metrics import reciprocal_ranks
from pyg_sage_ext.tasks.task import Objective
from pyg_sage_ext.train.ranks import Ranks

RIVALS = 100  # Negatives that a held-out edge is ranked among.
_LEAST_DRAWN = 20  # A batch shares its negatives, so a single one would be mostly noise.
_MAX_HELD_OUT = 4096
_CHUNK_VALUES = 1 << 22


def _hold_out_edges(graph: Graph, seed: int) -> tuple[Graph, Tensor]:
    """The graph to train on, and the pairs [2, P] of neighbours that it must not see."""
    source, target = graph.edge_index
    edges = int((source != target).sum())
    if edges == 0:
        raise ValueError(
            "Unsupervised training walks along edges, but the training graph has none between "
            "two different nodes. Add edges, or train on labels."
        )
    return graph.hold_out(min(edges // 20, _MAX_HELD_OUT), subkey(seed, "held-out edges"))


class Unsupervised(Objective):
    """Equation 1 on random walks. Half of the held-out edges validate, and half are the test."""

    metric = "mrr"

    def __init__(self, problem: Problem, network: Network, ranks: Ranks) -> None:
        settings = network.settings
        graph, held_out = _hold_out_edges(problem.seen, settings.seed)
        super().__init__(problem, graph, network, ranks)
        self.test_pairs, self.val_pairs = held_out.tensor_split(2, dim=1)
        degree = graph.degree().cpu()
        self.walks = RandomWalks(
            Topology.from_edges({None: graph.edge_index}, {None: graph.num_nodes}),
            length=settings.walk_length,
            walks_per_node=settings.walks_per_node,
        )
        self.negatives = DegreeNegatives(degree)
        self.drawn = max(settings.negatives, _LEAST_DRAWN)
        self.rivals = self.negatives.draw(RIVALS, subkey(settings.seed, "rivals"))
        pairs = int((degree > 0).sum()) * settings.walks_per_node * (settings.walk_length - 1)
        self.steps = math.ceil(pairs / (settings.batch_size * ranks.size))

    def batches(self, key: int) -> Iterator[Data]:
        # Walks cost little beside a step, so every rank makes them all and agrees on their number.
        pairs = self.walks.pairs(self.settings.batch_size * self.ranks.size, subkey(key, "walks"))
        for step, pair in enumerate(pairs):
            mine, share = self.ranks.share(torch.stack(pair, dim=1))
            negatives = self.negatives.draw(self.drawn, subkey(key, "negatives", step))
            yield self.sample(torch.cat([*mine.T, negatives]), share, subkey(key, step))

    def loss(self, out: Tensor, batch: Data) -> Tensor:
        pairs = (len(out) - self.drawn) // 2
        return self._loss(*out.split([pairs, pairs, self.drawn]))

    def _loss(self, z: Tensor, positive: Tensor, negative: Tensor) -> Tensor:
        """Equation 1, with its expectation taken over all the negatives given."""
        without = unsupervised_loss(z, positive, negative[:0])
        share = self.settings.negatives / len(negative)
        return torch.lerp(without, unsupervised_loss(z, positive, negative), share)

    def validate(self, network: Network) -> tuple[float, float] | None:
        rows = self.embeddings(network, self.val_pairs)
        mrr = self.mrr(rows, self.val_pairs)
        if mrr is None:
            return None
        return mrr, float(self._loss(*map(rows, (*self.val_pairs, self.rivals))))

    def embeddings(self, network: Network, pairs: Tensor) -> Callable[[Tensor], Tensor]:
        """A look-up of the embeddings that ranking `pairs` needs."""
        nodes = torch.cat([*pairs, self.rivals]).unique()
        z = self.outputs(network, self.view, nodes)
        return lambda wanted: z[torch.searchsorted(nodes, wanted.contiguous())]

    def mrr(self, rows: Callable[[Tensor], Tensor], pairs: Tensor) -> float | None:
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
