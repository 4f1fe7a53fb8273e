"""Using a Linear's weights directly, where that changes nothing."""

from typing import Any

import torch
from torch import Tensor
from torch_geometric.nn import Linear

from pyg_sage_ext.nn.internals import is_plain, own_weight
from pyg_sage_ext.ops.checks import check_same_device
from pyg_sage_ext.ops.dense import Tail, compute_dtype, dense
from pyg_sage_ext.ops.features import as_dense
from pyg_sage_ext.ops.pending import Pending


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


def applied(linear: Any, x: Tensor) -> Pending:
    """``linear(x)``, for features that may be sparse or stored in fewer bits."""
    weight = next(linear.parameters())
    x = x if x.dtype == compute_dtype(weight) else x.to(weight.dtype)
    if not is_bare(linear):
        return Pending.of(linear(as_dense(x)))
    return Pending([(x, fitting("x", x, weight))], linear.bias)


class LazySquare(torch.nn.LazyLinear):
    """A Linear as wide as its first input."""

    def __init__(self) -> None:
        super().__init__(0)

    def initialize_parameters(self, input: Tensor) -> None:  # type: ignore[override]
        self.out_features = input.size(-1)
        super().initialize_parameters(input)
