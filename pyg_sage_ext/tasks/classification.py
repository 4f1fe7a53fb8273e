"""Learning from labels."""

import math
from collections.abc import Iterator

from torch import Tensor
from torch_geometric.data import Data

from pyg_sage_ext.data.labels import label_loss
from pyg_sage_ext.data.problem import Problem
from pyg_sage_ext.data.randomness import shuffled, subkey
from pyg_sage_ext.model.network import Network
from pyg_sage_ext.tasks.task import Objective
from pyg_sage_ext.train.ranks import Ranks


class Supervised(Objective):
    """Trains on the graph that training may see, and validates on the whole one."""

    def __init__(self, problem: Problem, network: Network, ranks: Ranks) -> None:
        super().__init__(problem, problem.seen, network, ranks)
        assert problem.labels is not None
        self.labels, self.split = problem.labels, problem.split
        self.metric = self.labels.metric
        self.steps = math.ceil(len(self.split.train) / (self.settings.batch_size * ranks.size))

    def batches(self, key: int) -> Iterator[Data]:
        order = shuffled(self.split.train, key)
        # Equal steps: a last batch of a few seeds would get a whole step of Adam for its noise.
        for step, joined in enumerate(order.tensor_split(self.steps)):
            seeds, share = self.ranks.share(joined)
            batch = self.sample(seeds, share, subkey(key, step))
            batch.truth = self.labels.y[seeds]
            yield batch

    def loss(self, out: Tensor, batch: Data) -> Tensor:
        return label_loss(out, batch.truth)

    def validate(self, network: Network) -> tuple[float, float] | None:
        nodes = self.split.val
        if len(nodes) == 0:
            return None
        logits = self.outputs(network, self.whole, nodes)
        score = self.labels.score(logits, nodes) or 0.0
        return score, float(label_loss(logits, self.labels.y[nodes]))
