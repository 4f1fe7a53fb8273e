"""Using a Linear's weights directly, where that changes nothing."""

from typing import Any

import torch
from torch import Tensor
from torch_geometric.nn import Linear

from ..ops.checks import check_same_device
from ..ops.dense import Tail, dense
from ..ops.features import as_dense
from .internals import is_plain, own_weight


def is_bare(linear: Any) -> bool:
    """Whether `linear` is only its weights: not lazy, pruned, wrapped, quantised or hooked."""
    kinds = (torch.nn.Parameter, Tensor)
    return is_plain(linear, Linear, torch.nn.Linear) and type(own_weight(linear)) in kinds


def fitting(name: str, x: Tensor, weight: Tensor) -> Tensor:
    """`weight`, if it can multiply `x`."""
    if x.shape[-1] != weight.shape[1]:
        raise ValueError(f"{name} has {x.size(-1)} columns, but the layer takes {weight.size(1)}.")
    check_same_device(name, x, "the layer", weight)
    return weight


def rectified(linear: Any, x: Tensor) -> Tensor:
    """``linear(x).relu()``"""
    if not is_bare(linear):
        return linear(as_dense(x)).relu()
    return dense([(x, fitting("x", x, own_weight(linear)))], linear.bias, tail=Tail(act="relu"))


class LazySquare(torch.nn.LazyLinear):
    """A Linear as wide as its first input."""

    def __init__(self) -> None:
        super().__init__(0)

    def initialize_parameters(self, input: Tensor) -> None:  # type: ignore[override]
        self.out_features = input.size(-1)
        super().initialize_parameters(input)
