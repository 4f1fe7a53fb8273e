"""Drawing negative nodes from a key, at a cost that does not follow the graph's size."""

import torch
from torch import Tensor

from pyg_sage_ext.sampling.keys import generator
from pyg_sage_ext.sampling.limits import check_batch, checked_weights


class WeightedNodes:
    """Draws nodes with replacement, in proportion to `weight`, [N]."""

    def __init__(self, weight: Tensor, name: str) -> None:
        totals = checked_weights(weight, weight.numel(), name).double().cumsum(0)
        if len(totals) == 0 or totals[-1] == 0:
            raise ValueError(f"{name} is 0 for every node, so no negative can be drawn.")
        self._shares = totals / totals[-1]  # ends at exactly 1, above every draw

    def __len__(self) -> int:
        return len(self._shares)

    def draw(self, count: int, key: int) -> Tensor:
        """`count` nodes, int64, on the host."""
        check_batch(count, "negatives")
        points = torch.from_numpy(generator(key).random(count))
        return torch.searchsorted(self._shares, points, right=True)


class DegreeNegatives(WeightedNodes):
    """The paper's noise distribution: in proportion to `degree`, [N], to the power 0.75."""

    def __init__(self, degree: Tensor) -> None:
        super().__init__(degree.double() ** 0.75, "The degree")
