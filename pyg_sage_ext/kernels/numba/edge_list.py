"""Reducing straight from a list of edges, for when sorting it would cost more than the reduction.

Every thread reads and checks all the edges, and keeps those into its own range of targets. So a
target still has one writer, which takes its edges in their given order.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from .jit import inline
from .memory import empty, rows
from .simd import beats, filled, lanes_of, load, multiply_add, prefetch, select, store
from .threads import share, threaded

_WIDTH = 8
_LANES = lanes_of(_WIDTH)
_RUN = 1024  # edges sifted at a time
_AHEAD = 12


@inline
def _sift(ends: Any, begin: int, sizes: Any, first: int, last: int, kept: Any) -> int:
    """Keep a run's edges into targets `first` to `last`. Their number, or -1 if any is bad."""
    count, is_bad = 0, False
    for edge in range(begin, min(begin + _RUN, ends.shape[1])):
        source, target = ends[0, np.uint64(edge)], ends[1, np.uint64(edge)]
        is_bad |= (source < 0) | (source >= sizes[0]) | (target < 0) | (target >= sizes[1])
        kept[0, np.uint64(count)], kept[1, np.uint64(count)] = source, target
        count += (target >= first) & (target < last)
    return -1 if is_bad else count


@inline
def _edge(kept: Any, place: int, count: int, x: Any, out: Any) -> tuple[Any, Any]:
    later = np.uint64(min(place + _AHEAD, count - 1))
    for start in range(0, x.shape[1], 16):
        prefetch(x, (kept[0, later], start))
        prefetch(out, (kept[1, later], start))
    return np.uint64(kept[0, np.uint64(place)]), np.uint64(kept[1, np.uint64(place)])


@threaded
def _add(
    part: int, parts: int, x: Any, ends: Any, divisor: Any, mean: bool, out: Any, degree: Any
) -> None:
    first, last = share(len(out), part, parts)
    kept, width = np.empty((2, _RUN), np.int64), x.shape[1]
    out[first:last] = 0
    for begin in range(0, ends.shape[1], _RUN):
        count = _sift(ends, begin, (len(x), len(out)), first, last, kept)
        if count < 0:
            degree[-1] = 1
            return
        for place in range(count):
            source, target = _edge(kept, place, count, x, out)
            degree[target] += 1
            factor = x.dtype.type(1)
            if len(divisor):
                factor /= x.dtype.type(divisor[source])
            for start in range(0, width - _WIDTH + 1, _WIDTH):
                message, total = load(x, source, start, _LANES), load(out, target, start, _LANES)
                store(out, target, start, multiply_add(message, factor, total))
            for column in range(width - width % _WIDTH, width):
                out[target, column] += x[source, column] * factor
    if mean:
        for target in range(first, last):
            edges = x.dtype.type(max(degree[target], 1))
            for column in range(width):
                out[target, column] /= edges


@threaded
def _pick(
    part: int, parts: int, x: Any, ends: Any, sign: int, out: Any, winner: Any, degree: Any
) -> None:
    first, last = share(len(out), part, parts)
    kept, width = np.empty((2, _RUN), np.int64), x.shape[1]
    out[first:last], winner[first:last] = 0, len(x)
    for begin in range(0, ends.shape[1], _RUN):
        count = _sift(ends, begin, (len(x), len(out)), first, last, kept)
        if count < 0:
            degree[-1] = 1
            return
        for place in range(count):
            source, target = _edge(kept, place, count, x, out)
            is_first = filled(x, _LANES, degree[target]) == 0
            degree[target] += 1
            for step in range(0, width, _WIDTH):
                start = max(min(step, width - _WIDTH), 0)  # taking a maximum twice does no harm
                message, best = load(x, source, start, _LANES), load(out, target, start, _LANES)
                better = beats(message * sign, best * sign) | is_first
                store(out, target, start, select(better, message, best))
                former = load(winner, target, start, _LANES)
                store(winner, target, start, select(better, source, former))


_NO_DIVISOR = np.zeros(0, np.int64)


def reduce_edges(
    x: Tensor, ends: np.ndarray, num_targets: int, reduce: str, divisor: np.ndarray | None = None
) -> tuple[Tensor, Any] | None:
    """Reduce float32 or float64 rows over the unchecked edges `ends`; None if one is out of range.

    With the result comes what its gradient needs: for a sum or mean each target's number of edges,
    and otherwise each element's winning source, which is ``len(x)`` in an empty row. A sum's
    messages are first divided by their source's `divisor`.
    """
    shape = (num_targets, x.size(1))
    out, degree = empty(shape, x.dtype), np.zeros(num_targets + 1, np.int64)  # and a flag
    work = ends.shape[1] * shape[1]
    saved: Any = degree
    if reduce in ("sum", "mean"):
        divisor = _NO_DIVISOR if divisor is None else divisor
        _add(work, rows(x), ends, divisor, reduce == "mean", out.numpy(), degree)
    else:
        saved = empty(shape, torch.int32)
        _pick(work, rows(x), ends, 1 if reduce == "max" else -1, out.numpy(), saved.numpy(), degree)
    return None if degree[-1] else (out, saved)
