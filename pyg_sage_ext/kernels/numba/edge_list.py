"""Reducing straight from a short list of edges, where sorting it would cost more than that.

Wrapping a tensor as an array costs as much here as the work, so the kernels take addresses.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from pyg_sage_ext.kernels.numba.jit import inline, serial
from pyg_sage_ext.kernels.numba.memory import at, packed


@inline
def _arrays(
    x: int,
    out: int,
    ends: int,
    num_sources: int,
    num_targets: int,
    width: int,
    num_edges: int,
    flipped: bool,
    number: Any,
    index: Any,
) -> tuple[Any, Any, Any, Any]:
    """x, the edges' sources and targets, and the output. `number` and `index` give the dtypes."""
    pairs = at(ends, (2, num_edges), index)
    sources, targets = pairs[int(flipped)], pairs[int(not flipped)]
    return (
        at(x, (num_sources, width), number),
        sources,
        targets,
        at(out, (num_targets, width), number),
    )


@inline
def _are_inside(sources: Any, targets: Any, num_sources: int, num_targets: int) -> bool:
    inside = True
    for edge in range(len(sources)):
        inside &= (0 <= sources[edge] < num_sources) & (0 <= targets[edge] < num_targets)
    return inside


@serial
def _add(mean: bool, divisor: Any, degree: Any, *operands: Any) -> bool:
    x, sources, targets, out = _arrays(*operands)
    out[:] = 0
    if not _are_inside(sources, targets, len(x), len(out)):
        return False
    for edge in range(len(sources)):
        source, target = np.uint64(sources[edge]), np.uint64(targets[edge])
        degree[target] += 1
        factor = x.dtype.type(1 / divisor[source] if len(divisor) else 1)
        for column in range(x.shape[1]):
            out[target, column] += x[source, column] * factor
    for row in range(len(out) if mean else 0):
        edges = x.dtype.type(max(degree[row], 1))
        for column in range(x.shape[1]):
            out[row, column] /= edges
    return True


@serial
def _pick(largest: bool, winner: Any, *operands: Any) -> bool:
    x, sources, targets, out = _arrays(*operands)
    out[:] = 0
    if not _are_inside(sources, targets, len(x), len(out)):
        return False
    winner[:] = len(x)
    sign = x.dtype.type(1 if largest else -1)
    for edge in range(len(sources)):
        source, target = np.uint64(sources[edge]), np.uint64(targets[edge])
        for column in range(x.shape[1]):
            value, best, former = x[source, column], out[target, column], winner[target, column]
            # Written with no branch, so that it vectorises. The first NaN wins.
            better = (not sign * value <= sign * best) & (best == best) | (former == len(x))
            out[target, column] = value if better else best
            winner[target, column] = np.int64(source) if better else former
    return True


_NO_DIVISOR = np.zeros(0, np.int64)
_SAMPLES = {
    getattr(torch, name): np.empty(0, name) for name in ("float32", "float64", "int32", "int64")
}


def reduce_edges(
    x: Tensor, ends: Tensor, flipped: bool, num_targets: int, reduce: str, divisor: Any
) -> tuple[Tensor, Any] | None:
    x, ends = packed(x), packed(ends)
    num_sources, width = x.shape
    out = torch.empty_like(x) if num_targets == num_sources else x.new_empty(num_targets, width)
    operands = (
        *(x.data_ptr(), out.data_ptr(), ends.data_ptr()),
        *(num_sources, num_targets, width, ends.numel() // 2, flipped),
        *(_SAMPLES[x.dtype], _SAMPLES[ends.dtype]),
    )
    if reduce in ("sum", "mean"):
        saved = np.zeros(num_targets, np.int64)
        inside = _add(
            reduce == "mean", _NO_DIVISOR if divisor is None else divisor, saved, *operands
        )
    else:
        saved = np.empty((num_targets, width), np.int64)
        inside = _pick(reduce == "max", saved, *operands)
    return (out, saved) if inside else None
