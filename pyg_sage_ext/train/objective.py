"""What the training loop needs to know of a task: its batches, its loss and its validation."""

from abc import ABC, abstractmethod
from collections.abc import Iterator

from torch import Tensor
from torch_geometric.data import Data

from pyg_sage_ext.loader.neighbor_loader import NeighborLoader
from pyg_sage_ext.train.graph import Graph
from pyg_sage_ext.train.network import Network
from pyg_sage_ext.train.problem import Problem
from pyg_sage_ext.train.randomness import subkey
from pyg_sage_ext.train.ranks import Ranks
from pyg_sage_ext.train.scorer import Scorer


class Objective(ABC):
    """A task on `graph`, which is `problem.seen` or a part of it.

    Batches come from `view`, on that graph. `seen` and `whole` are on the problem's two.
    """

    metric: str
    steps: int  # In an epoch, at most.

    def __init__(self, problem: Problem, graph: Graph, network: Network, ranks: Ranks) -> None:
        settings = network.settings
        self.problem, self.settings, self.ranks = problem, settings, ranks
        self.scorer = Scorer(ranks, settings.scratch)
        self.whole = network.view(problem.data, problem.graph)
        self.seen = network.view(problem.data, problem.seen, like=self.whole)
        self.view = network.view(problem.data, graph, like=self.seen)
        self.x = self.view.features.in_place(ranks.device)
        if settings.neighbor_table:
            graph = graph.neighbor_table(settings.neighbor_table, subkey(settings.seed, "table"))
        self._loader = NeighborLoader(
            Data(
                edge_index=graph.edge_index,
                edge_weight=graph.edge_weight,
                num_nodes=graph.num_nodes,
            ),
            list(settings.num_neighbors),
            # The paper's draws have a fixed size; a table has done that filling already.
            replace=settings.resample and not settings.neighbor_table,
            resample=settings.resample,
        )

    def sample(self, seeds: Tensor, share: float, key: int) -> Data:
        """This rank's batch, which holds its features unless the model reads `self.x` in place."""
        batch = self._loader._batch(seeds, subkey(key, "rank", self.ranks.rank))
        if self.x is None:
            batch.x = self.view.features.rows(batch.n_id)
        batch.share = share
        return batch

    @abstractmethod
    def batches(self, key: int) -> Iterator[Data]:
        """One epoch, equally long on every rank, and a function of `key` alone."""

    @abstractmethod
    def loss(self, out: Tensor, batch: Data) -> Tensor:
        """The mean loss of the seeds' outputs."""

    @abstractmethod
    def validate(self, network: Network) -> tuple[float, float] | None:
        """The validation score and loss, or None if there is nothing to validate on."""
