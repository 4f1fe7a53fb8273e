"""What the training loop needs to know of a task: its batches, its loss and its validation."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from functools import partial

from torch import Tensor
from torch_geometric.data import Data

from pyg_sage_ext.data.graph import Graph
from pyg_sage_ext.data.problem import Problem
from pyg_sage_ext.data.randomness import subkey
from pyg_sage_ext.model.inference import Scorer
from pyg_sage_ext.model.network import Network, View, finite
from pyg_sage_ext.train.batches import Batches
from pyg_sage_ext.train.ranks import Ranks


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
        self._batches = {id(graph): Batches(self.view, network)}
        self.x = self._batches[id(graph)].x

    def sample(self, seeds: Tensor, share: float, key: int) -> Data:
        """This rank's training batch, whose loss has the weight `share`."""
        key = subkey(key, "rank", self.ranks.rank)
        batch = self._batches[id(self.view.graph)].draw(seeds, key)
        batch.share = share
        return batch

    def outputs(self, network: Network, view: View, nodes: Tensor) -> Tensor:
        """What scores are made from: exact outputs, unless the settings ask for sampled ones."""
        if not self.settings.sampled_scores or len(nodes) == 0:
            return self.scorer(network, view, nodes)
        if id(view.graph) not in self._batches:
            self._batches[id(view.graph)] = Batches(view, network)
        outputs = partial(self._batches[id(view.graph)].outputs, network)
        return finite(self.ranks.sharded(outputs, nodes), view)

    @abstractmethod
    def batches(self, key: int) -> Iterator[Data]:
        """One epoch, equally long on every rank, and a function of `key` alone."""

    @abstractmethod
    def loss(self, out: Tensor, batch: Data) -> Tensor:
        """The mean loss of the seeds' outputs."""

    @abstractmethod
    def validate(self, network: Network) -> tuple[float, float] | None:
        """The validation score and loss, or None if there is nothing to validate on."""
