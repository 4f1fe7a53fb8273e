"""A running average of the weights, which is what a run validates and keeps."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

# Step t of T counts about as (t / T) ** (_RECENCY - 1), so half of the average comes from the last
# eighth of the run, however long that is.
_RECENCY = 5


class Average:
    """Averaging takes out the noise of the steps as a falling learning rate would, but needs no
    knowledge of when the run will end. Of no `weights`, it does nothing."""

    def __init__(self, weights: list[Tensor]) -> None:
        self._weights = [weight.detach() for weight in weights]
        self._means = [weight.clone() for weight in self._weights]
        self._steps = 0

    def update(self) -> None:
        """After a step. It stays outside a CUDA graph, since the share changes with each step."""
        self._steps += 1
        if self._means:
            torch._foreach_lerp_(
                self._means, self._weights, _RECENCY / (self._steps + _RECENCY - 1)
            )

    def swap(self) -> None:
        """Exchanges the weights and their average in place, as a captured step needs."""
        for weight, mean in zip(self._weights, self._means, strict=True):
            kept = weight.clone()
            weight.copy_(mean)
            mean.copy_(kept)

    @contextmanager
    def applied(self) -> Iterator[None]:
        self.swap()
        try:
            yield
        finally:
            self.swap()

    def tensors(self) -> dict[str, Tensor]:
        means = {str(place): mean for place, mean in enumerate(self._means)}
        return means | {"steps": torch.tensor(self._steps)} if means else {}

    def restore(self, tensors: dict[str, Tensor]) -> None:
        for place, mean in enumerate(self._means):
            mean.copy_(tensors[str(place)])
        self._steps = int(tensors.get("steps", 0))
