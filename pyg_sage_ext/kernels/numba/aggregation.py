"""Reducing neighbours' rows, and the gradients of that.

A thread owns a range of output rows. It takes each row in stretches that fit the registers, and
walks the row's edges once per stretch, so an output element is written once.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from pyg_sage_ext.kernels.interface import Transposed, accumulator
from pyg_sage_ext.kernels.numba.adjacency import transpose
from pyg_sage_ext.kernels.numba.jit import inline
from pyg_sage_ext.kernels.numba.memory import array, empty, is_fresh, optional, rows, zeros
from pyg_sage_ext.kernels.numba.simd import (
    beats,
    filled,
    lane_count,
    lane_sum,
    lanes_for,
    load,
    multiply_add,
    prefetch,
    prefetch_lanes,
    select,
    store,
)
from pyg_sage_ext.kernels.numba.threads import share, share_rows, thread_count, threaded

_AHEAD = 12  # edges; enough fetches in flight to hide the memory's latency
_MOST_IDLE = 4  # threads per band of columns; past this, work per edge on all of them is quicker


@inline
def stretch(step: int, width: int, lanes: Any) -> int:
    """Where a stretch starts. The last overlaps the one before, which is cheaper than a mask."""
    return max(min(step, width - lane_count(lanes)), 0)


@inline
def fetch_ahead(x: Any, col: Any, edge: int, start: int, lanes: Any) -> None:
    prefetch_lanes(x, col[np.uint64(min(edge + _AHEAD, len(col) - 1))], start, lanes)


@threaded
def _sum(
    part: int,
    parts: int,
    x: Any,
    rowptr: Any,
    col: Any,
    weight: Any,
    mean: bool,
    out: Any,
    lanes: Any,
) -> None:
    first, last = share_rows(rowptr, part, parts)
    width = x.shape[1]
    for row in range(first, last):
        begin, end = rowptr[row], rowptr[row + 1]
        for step in range(0, width, lane_count(lanes)):
            start = stretch(step, width, lanes)
            total = filled(x, lanes, 0)
            for edge in range(begin, end):
                fetch_ahead(x, col, edge, start, lanes)
                message = load(x, col[np.uint64(edge)], start, lanes)
                if weight is None:
                    total = total + message
                else:
                    total = multiply_add(message, weight[np.uint64(edge)], total)
            if mean and end - begin > 1:
                total = total / (end - begin)
            store(out, row, start, total)


@inline
def scaled(message: Any, sign: int, weight: Any, edge: int) -> Any:
    if weight is None:
        return message * sign
    return message * (sign * weight[np.uint64(edge)])


@threaded
def _best(
    part: int,
    parts: int,
    x: Any,
    rowptr: Any,
    col: Any,
    weight: Any,
    sign: int,
    out: Any,
    winner: Any,
    lanes: Any,
) -> None:
    """The greatest message, or with `sign` -1 the least."""
    first, last = share_rows(rowptr, part, parts)
    width = x.shape[1]
    for row in range(first, last):
        begin, end = rowptr[row], rowptr[row + 1]
        for step in range(0, width, lane_count(lanes)):
            start = stretch(step, width, lanes)
            best, place = filled(x, lanes, -np.inf), filled(col, lanes, begin)
            for edge in range(begin, end):
                fetch_ahead(x, col, edge, start, lanes)
                message = scaled(load(x, col[np.uint64(edge)], start, lanes), sign, weight, edge)
                better = beats(message, best)
                best, place = select(better, message, best), select(better, edge, place)
            store(out, row, start, best * sign if end > begin else filled(x, lanes, 0))
            if winner is not None:
                store(winner, row, start, place if end > begin else filled(winner, lanes, -1))


def reduce_rows(
    x: Tensor,
    rowptr: Tensor,
    col: Tensor,
    weight: Tensor | None,
    reduce: str,
    dtype: torch.dtype,
    keep_winner: bool,
    longest: int | None = None,
) -> tuple[Tensor, Tensor | None]:
    shape = (rowptr.size(0) - 1, x.size(1))
    winner = empty(shape, col.dtype) if keep_winner else None
    # In a whole sampled batch most rows, the last hop's, have no edges.
    if is_fresh(shape, dtype) and (used := array(rowptr).searchsorted(len(col))) < shape[0]:
        out, rowptr = zeros(shape, dtype), rowptr[: used + 1]
        if winner is not None:
            winner[used:] = -1
    else:
        out = empty(shape, dtype)
    registers = 8 if reduce in ("sum", "mean") else 4  # a maximum needs as many again for winners
    lanes = lanes_for(shape[1], x.element_size(), registers)
    work = (col.size(0) + shape[0]) * shape[1]
    edges = (rows(x), array(rowptr), array(col), optional(weight))
    if reduce in ("sum", "mean"):
        _sum(work, *edges, reduce == "mean", array(out), lanes)
    else:
        _best(work, *edges, 1 if reduce == "max" else -1, array(out), optional(winner), lanes)
    return out, winner


@threaded
def _edge_factors(
    part: int, parts: int, rowptr: Any, row: Any, position: Any, weight: Any, mean: bool, out: Any
) -> None:
    first, last = share(len(row), part, parts)
    for edge in range(first, last):
        target = row[edge]
        count = rowptr[np.uint64(target + 1)] - rowptr[np.uint64(target)] if mean else 1
        out[edge] = (1 if weight is None else weight[np.uint64(position[edge])]) / count


def edge_factors(
    grad: Tensor, rowptr: Tensor, transposed: Any, weight: Tensor | None, mean: bool
) -> np.ndarray | None:
    """What multiplies the target's gradient along each of the `transposed` edges, if not 1."""
    if not mean and weight is None:
        return None
    _, row, position = transposed
    factor = np.empty(len(row), np.float64 if grad.dtype == torch.float64 else np.float32)
    _edge_factors(len(row), array(rowptr), row, position, optional(weight), mean, factor)
    return factor


@threaded
def _add_to_winners(
    part: int, parts: int, grad: Any, rowptr: Any, col: Any, weight: Any, winner: Any, out: Any
) -> None:
    """Here a thread owns some columns, and adds the targets' gradients in the targets' order."""
    width = grad.shape[1]
    first, last = share(-(-width // 16), part, parts)
    first, last = 16 * first, min(16 * last, width)
    for row in range(len(winner)):
        begin, end = rowptr[row], rowptr[row + 1]
        if begin == end:
            continue
        if end - begin <= _AHEAD:  # of a longer row, few edges win in any one cache line
            for edge in range(begin, end):
                later = col[np.uint64(min(edge + _AHEAD, len(col) - 1))]
                for start in range(first, last, 16):
                    prefetch(out, (later, start))
        for column in range(np.uint64(first), np.uint64(last)):
            won, value = np.uint64(winner[row, column]), grad[row, column]
            if weight is not None:
                value *= weight[won]
            out[np.uint64(col[won]), column] += value


def spread_winners(
    grad: Tensor,
    rowptr: Tensor,
    col: Tensor,
    num_sources: int,
    weight: Tensor | None,
    winner: Tensor,
) -> Tensor:
    """One addition per element, while the columns give the threads enough to share."""
    if thread_count() > _MOST_IDLE * -(-grad.size(1) // 16):
        return spread_rows(grad, rowptr, transpose(rowptr, col, num_sources), weight, False, winner)
    wide = grad.to(accumulator(grad.dtype))
    out, edges = zeros((num_sources, grad.size(1)), wide.dtype), (array(rowptr), array(col))
    _add_to_winners(
        4 * grad.numel(), rows(wide), *edges, optional(weight), rows(winner), array(out)
    )
    return out.to(grad.dtype)


@threaded
def _gather_wins(
    part: int, parts: int, grad: Any, edges: Any, weight: Any, winner: Any, out: Any, lanes: Any
) -> None:
    """The sums of `_add_to_winners`, in the same order. Here a thread owns some sources."""
    colptr, row, position = edges
    first, last = share_rows(colptr, part, parts)
    for source in range(first, last):
        for start in range(0, grad.shape[1], lane_count(lanes)):
            total = filled(grad, lanes, 0)
            for edge in range(colptr[source], colptr[source + 1]):
                fetch_ahead(grad, row, edge, start, lanes)
                fetch_ahead(winner, row, edge, start, lanes)
                values = scaled(load(grad, row[edge], start, lanes), 1, weight, position[edge])
                wins = load(winner, row[edge], start, lanes) == position[edge]
                total = total + select(wins, values, 0)
            store(out, source, start, total)


def spread_rows(
    grad: Tensor,
    rowptr: Tensor,
    transposed: Transposed,
    weight: Tensor | None,
    mean: bool,
    winner: Tensor | None,
) -> Tensor:
    colptr, row, _ = edges = tuple(map(array, transposed))
    shape = (len(colptr) - 1, grad.size(1))
    out, work = empty(shape, grad.dtype), (len(row) + shape[0]) * shape[1]
    if winner is not None:
        lanes = lanes_for(1, grad.element_size())
        _gather_wins(work, rows(grad), edges, optional(weight), rows(winner), array(out), lanes)
        return out
    factor = edge_factors(grad, rowptr, edges, weight, mean)
    lanes = lanes_for(shape[1], grad.element_size())
    _sum(work, rows(grad), colptr, row, factor, False, array(out), lanes)
    return out


@threaded
def _dots(
    part: int,
    parts: int,
    x: Any,
    grad: Any,
    rowptr: Any,
    col: Any,
    mean: bool,
    winner: Any,
    out: Any,
    lanes: Any,
) -> None:
    first, last = share_rows(rowptr, part, parts)
    for row in range(first, last):
        begin, end = rowptr[row], rowptr[row + 1]
        for edge in range(begin, end):
            total = filled(x, lanes, 0)
            for start in range(0, x.shape[1], lane_count(lanes)):
                fetch_ahead(x, col, edge, start, lanes)
                product = load(grad, row, start, lanes)
                if winner is not None:
                    product = select(load(winner, row, start, lanes) == edge, product, 0)
                total = multiply_add(product, load(x, col[edge], start, lanes), total)
            out[edge] = lane_sum(total) / (end - begin if mean else 1)


def edge_dots(
    x: Tensor, grad: Tensor, rowptr: Tensor, col: Tensor, mean: bool, winner: Tensor | None
) -> Tensor:
    out = empty((col.size(0),), accumulator(x.dtype))
    edges = (array(rowptr), array(col), mean, None if winner is None else rows(winner))
    lanes = lanes_for(1, x.element_size())
    _dots(col.size(0) * x.size(1), rows(x), rows(grad), *edges, array(out), lanes)
    return out
