"""Treating PyG's two kinds of sampler output alike: a homogeneous graph's only type is None."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch_geometric.sampler import HeteroSamplerOutput, SamplerOutput

Output = Any  # SamplerOutput or HeteroSamplerOutput

# Not `edge`: 32-bit node ids may come with more edges than 32 bits can count.
_INDICES = ("node", "row", "col", "batch", "orig_row", "orig_col")


def by_type(value: Any) -> dict[Any, Any]:
    return value if isinstance(value, dict) else {None: value}


def homogeneous(out: HeteroSamplerOutput) -> SamplerOutput:
    return SamplerOutput(**{name: value[None] for name, value in vars(out).items() if value})


def mapped(value: Any, function: Callable[[Any, Tensor], Tensor]) -> Any:
    """Apply `function(type, tensor)` to a field of an output."""
    items = {k: None if v is None else function(k, v) for k, v in by_type(value).items()}
    return items if isinstance(value, dict) else items[None]


def with_dtype(out: Output, dtype: torch.dtype) -> Output:
    """Give the indices of `out` the type of the user's edges, as PyG's sampler does."""
    if dtype != torch.int64:
        for name in _INDICES:
            setattr(out, name, mapped(getattr(out, name), lambda _, index: index.to(dtype)))
    return out
