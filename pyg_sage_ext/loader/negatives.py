"""PyG's negative sampling, drawn from the batch's key."""

from typing import Any

import torch
from torch import Tensor
from torch_geometric.sampler import NegativeSampling

from pyg_sage_ext.sampling.keys import generator, next_key
from pyg_sage_ext.sampling.limits import check_batch
from pyg_sage_ext.sampling.negatives import WeightedNodes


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
