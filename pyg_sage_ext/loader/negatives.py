"""Drawing negative nodes from a key, at a cost that does not follow the graph's size."""

from typing import Any

import torch
from torch import Tensor
from torch_geometric.sampler import NegativeSampling

from pyg_sage_ext.loader.keys import generator, next_key
from pyg_sage_ext.loader.limits import check_batch, checked_weights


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


class KeyedNegatives(NegativeSampling):
    """A `NegativeSampling` that draws from the batch's key, not from torch's global generator."""

    def __init__(self, settings: NegativeSampling) -> None:
        super().__init__(settings.mode, settings.amount, settings.src_weight, settings.dst_weight)
        weights = {"src": self.src_weight, "dst": self.dst_weight}
        self._weighted = {
            end: WeightedNodes(weight, f"{end}_weight")
            for end, weight in weights.items()
            if weight is not None
        }

    def sample(self, num_samples: int, endpoint: str, num_nodes: Any = None) -> Tensor:
        weighted = self._weighted.get(endpoint)
        if weighted is None:
            check_batch(num_samples, "negatives")
            return torch.from_numpy(generator(next_key()).integers(num_nodes, size=num_samples))
        if num_nodes not in (None, len(weighted)):
            raise ValueError(
                f"{endpoint}_weight needs to match the number of nodes {num_nodes} "
                f"(got {len(weighted)})."
            )
        return weighted.draw(num_samples, next_key())
