"""Reducing straight from a short list of edges, where sorting it would cost more than that."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from pyg_sage_ext.kernels.numba.jit import inline, serial
from pyg_sage_ext.kernels.numba.memory import rows


@inline
def _are_inside(ends: Any, num_sources: int, num_targets: int) -> bool:
    inside = True
    for edge in range(ends.shape[1]):
        inside &= (0 <= ends[0, edge] < num_sources) & (0 <= ends[1, edge] < num_targets)
    return inside


@serial
def _add(x: Any, ends: Any, divisor: Any, mean: bool, out: Any, degree: Any) -> bool:
    if not _are_inside(ends, len(x), len(out)):
        return False
    for edge in range(ends.shape[1]):
        source, target = np.uint64(ends[0, edge]), np.uint64(ends[1, edge])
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
def _pick(x: Any, ends: Any, largest: bool, out: Any, winner: Any) -> bool:
    if not _are_inside(ends, len(x), len(out)):
        return False
    winner[:] = len(x)
    sign = x.dtype.type(1 if largest else -1)
    for edge in range(ends.shape[1]):
        source, target = np.uint64(ends[0, edge]), np.uint64(ends[1, edge])
        for column in range(x.shape[1]):
            value, best, former = x[source, column], out[target, column], winner[target, column]
            # Written with no branch, so that it vectorises. The first NaN wins.
            better = (not sign * value <= sign * best) & (best == best) | (former == len(x))
            out[target, column] = value if better else best
            winner[target, column] = np.int64(source) if better else former
    return True


_NO_DIVISOR = np.zeros(0, np.int64)


def reduce_edges(
    x: Tensor, ends: np.ndarray, num_targets: int, reduce: str, divisor: np.ndarray | None = None
) -> tuple[Tensor, Any] | None:
    """Reduce float32 or float64 rows over the unchecked edges `ends`; None if one is out of range.

    With the result comes what its gradient needs: for a sum or mean each target's number of edges,
    and otherwise each element's winning source, which is ``len(x)`` in an empty row. A sum's
    messages are first divided by their source's `divisor`.
    """
    values = rows(x)
    out = np.zeros((num_targets, values.shape[1]), values.dtype)
    if reduce in ("sum", "mean"):
        saved = np.zeros(num_targets, np.int64)
        divisor = _NO_DIVISOR if divisor is None else divisor
        inside = _add(values, ends, divisor, reduce == "mean", out, saved)
    else:
        saved = np.empty(out.shape, np.int64)
        inside = _pick(values, ends, reduce == "max", out, saved)
    return (torch.from_numpy(out), saved) if inside else None
