"""Pooling the messages ``relu(h[source] + edge_attr @ matrix)``, and the gradients of that.

A message exists only in registers, a stretch at a time, so the backward pass forms it again.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from pyg_sage_ext.kernels.interface import Joined, Transposed
from pyg_sage_ext.kernels.numba.aggregation import edge_factors, fetch_ahead, scaled, stretch
from pyg_sage_ext.kernels.numba.jit import inline
from pyg_sage_ext.kernels.numba.memory import array, empty, optional, rows, zeros
from pyg_sage_ext.kernels.numba.simd import (
    beats,
    filled,
    lane_count,
    lane_sum,
    lanes_for,
    load,
    multiply_add,
    prefetch,
    select,
    store,
)
from pyg_sage_ext.kernels.numba.threads import share, share_rows, threaded

_TILE = 64  # edges whose gradients wait in the first-level cache for the matrix's
# The matrix's gradient is summed in slabs of sources. Their number follows the edges and not the
# threads, so the order of the sums does too.
_SLAB_EDGES, _MOST_SLABS = 2048, 64


@inline
def _joined(own: Any, edge_attr: Any, edge: int, matrix: Any, start: int, lanes: Any) -> Any:
    """A stretch of a message before its ReLU, from the source's `own` stretch."""
    for inner in range(len(matrix)):
        factor = edge_attr[np.uint64(edge), np.uint64(inner)]
        own = multiply_add(load(matrix, inner, start, lanes), factor, own)
    return own


@inline
def _message(joined: Any, col: Any, edge: int, start: int, lanes: Any) -> Any:
    h, edge_attr, matrix = joined
    fetch_ahead(h, col, edge, start, lanes)
    own = load(h, col[np.uint64(edge)], start, lanes)
    value = _joined(own, edge_attr, edge, matrix, start, lanes)
    return select(value <= 0, 0, value)


@threaded
def _pool_sum(
    part: int, parts: int, joined: Any, edges: Any, weight: Any, mean: bool, out: Any, lanes: Any
) -> None:
    rowptr, col = edges
    first, last = share_rows(rowptr, part, parts)
    width = out.shape[1]
    for row in range(first, last):
        begin, end = rowptr[row], rowptr[row + 1]
        for step in range(0, width, lane_count(lanes)):
            start, total = stretch(step, width, lanes), filled(out, lanes, 0)
            for edge in range(begin, end):
                total = total + scaled(_message(joined, col, edge, start, lanes), 1, weight, edge)
            if mean and end - begin > 1:
                total = total / (end - begin)
            store(out, row, start, total)


@threaded
def _pool_best(
    part: int,
    parts: int,
    joined: Any,
    edges: Any,
    weight: Any,
    sign: int,
    out: Any,
    winner: Any,
    lanes: Any,
) -> None:
    """The greatest message, or with `sign` -1 the least."""
    rowptr, col = edges
    first, last = share_rows(rowptr, part, parts)
    width = out.shape[1]
    for row in range(first, last):
        begin, end = rowptr[row], rowptr[row + 1]
        for step in range(0, width, lane_count(lanes)):
            start = stretch(step, width, lanes)
            best, place = filled(out, lanes, -np.inf), filled(col, lanes, begin)
            for edge in range(begin, end):
                message = scaled(_message(joined, col, edge, start, lanes), sign, weight, edge)
                better = beats(message, best)
                best, place = select(better, message, best), select(better, edge, place)
            store(out, row, start, best * sign if end > begin else filled(out, lanes, 0))
            if winner is not None:
                store(winner, row, start, place if end > begin else filled(winner, lanes, -1))


def _prepared(joined: Joined, num_edges: int) -> tuple[int, tuple[Any, ...], np.ndarray]:
    """The work of one pass, the arrays of `joined`, and the lanes."""
    h, edge_attr, matrix = joined
    work = (num_edges * (1 + len(matrix) // 4) + len(h)) * h.size(1)
    arrays = rows(h), array(edge_attr), array(matrix)
    return work, arrays, lanes_for(h.size(1), h.element_size(), 4)


def pool_rows(
    joined: Joined,
    rowptr: Tensor,
    col: Tensor,
    weight: Tensor | None,
    reduce: str,
    keep_winner: bool,
    longest: int | None = None,
) -> tuple[Tensor, Tensor | None]:
    out = empty((len(rowptr) - 1, joined.h.size(1)), joined.h.dtype)
    winner = empty(out.shape, col.dtype) if keep_winner else None
    work, arrays, lanes = _prepared(joined, len(col))
    given = (work, arrays, (array(rowptr), array(col)), optional(weight))
    if reduce in ("sum", "mean"):
        _pool_sum(*given, reduce == "mean", array(out), lanes)
    else:
        _pool_best(*given, 1 if reduce == "max" else -1, array(out), optional(winner), lanes)
    return out, winner


@inline
def _share(grad: Any, target: int, edge: int, start: int, winner: Any, lanes: Any) -> Any:
    """The elements of a target's gradient that go to `edge`."""
    if winner is None:
        return load(grad, target, start, lanes)
    wins = load(winner, target, start, lanes) == edge
    return select(wins, load(grad, target, start, lanes), 0)


@inline
def _add_outer(tile: Any, places: Any, edge_attr: Any, sums: Any, lanes: Any) -> None:
    """Add ``edge_attr[places].T @ tile`` to `sums`. Two rows at a time share each load."""
    for inner in range(0, len(sums), 2):
        second = min(inner + 1, len(sums) - 1)
        one = two = filled(tile, lanes, 0)
        for number in range(len(places)):
            values, edge = load(tile, number, 0, lanes), np.uint64(places[number])
            one = multiply_add(values, edge_attr[edge, np.uint64(inner)], one)
            two = multiply_add(values, edge_attr[edge, np.uint64(second)], two)
        one, two = one + load(sums, inner, 0, lanes), two + load(sums, second, 0, lanes)
        store(sums, inner, 0, one)
        store(sums, second, 0, two)


@threaded
def _pool_spread(
    part: int,
    parts: int,
    grad: Any,
    joined: Any,
    transposed: Any,
    factor: Any,
    winner: Any,
    out: Any,
    sums: Any,
    lanes: Any,
) -> None:
    """`sums` is [slabs, stretches, edge_dim, lanes]."""
    h, edge_attr, matrix = joined
    colptr, row, position = transposed
    tile = np.empty((_TILE, lane_count(lanes)), matrix.dtype)
    first_slab, last_slab = share(len(sums), part, parts)
    for slab in range(first_slab, last_slab):
        first, last = share_rows(colptr, slab, len(sums))
        for number in range(sums.shape[1]):
            start = stretch(number * lane_count(lanes), h.shape[1], lanes)
            totals, done = sums[slab, number], colptr[first]
            for source in range(first, last):
                own, total = load(h, source, start, lanes), filled(h, lanes, 0)
                for edge in range(colptr[source], colptr[source + 1]):
                    fetch_ahead(grad, row, edge, start, lanes)
                    if winner is not None:
                        fetch_ahead(winner, row, edge, start, lanes)
                    prefetch(edge_attr, (position[np.uint64(min(edge + 12, len(row) - 1))], 0))
                    place = position[np.uint64(edge)]
                    value = _share(grad, row[np.uint64(edge)], place, start, winner, lanes)
                    is_off = _joined(own, edge_attr, place, matrix, start, lanes) <= 0
                    value = select(is_off, 0, scaled(value, 1, factor, edge))
                    total = total + value
                    store(tile, edge - done, 0, value)
                    if edge + 1 - done == _TILE or edge + 1 == colptr[last]:
                        _add_outer(tile, position[done : edge + 1], edge_attr, totals, lanes)
                        done = edge + 1
                store(out, source, start, total)


def spread_pooled(
    grad: Tensor,
    joined: Joined,
    rowptr: Tensor,
    col: Tensor,
    transposed: Transposed,
    weight: Tensor | None,
    mean: bool,
    winner: Tensor | None,
) -> tuple[Tensor, Tensor]:
    (depth, width), edges = joined.matrix.shape, tuple(map(array, transposed))
    work, arrays, lanes = _prepared(joined, len(col))
    slabs, count = min(len(col) // _SLAB_EDGES + 1, _MOST_SLABS), lanes.dtype.itemsize
    out = empty(joined.h.shape, grad.dtype)
    sums = zeros((slabs, -(-width // count), depth, count), joined.matrix.dtype)
    factor = edge_factors(grad, rowptr, edges, weight, mean)
    won = None if winner is None else rows(winner)
    _pool_spread(2 * work, rows(grad), arrays, edges, factor, won, array(out), array(sums), lanes)
    total, whole = sums.sum(0).transpose(0, 1).flatten(1), width // count * count
    if 0 < whole < width:  # the last stretch overlaps the one before
        total[:, whole:width] = total[:, whole - width :].clone()
    return out, total[:, :width].clone(memory_format=torch.contiguous_format)


@threaded
def _pool_dots(
    part: int,
    parts: int,
    grad: Any,
    joined: Any,
    edges: Any,
    weight: Any,
    mean: bool,
    winner: Any,
    for_attr: Any,
    for_weight: Any,
    lanes: Any,
) -> None:
    rowptr, col = edges
    matrix, width = joined[2], grad.shape[1]
    values = np.empty((1, -(-width // lane_count(lanes)) * lane_count(lanes)), matrix.dtype)
    first, last = share_rows(rowptr, part, parts)
    for row in range(first, last):
        begin, end = rowptr[row], rowptr[row + 1]
        part_of_row = 1 / (end - begin) if mean else 1.0
        for edge in range(begin, end):
            total = filled(grad, lanes, 0)
            for start in range(0, width, lane_count(lanes)):
                value = _share(grad, row, edge, start, winner, lanes) * part_of_row
                message = _message(joined, col, edge, start, lanes)
                total = multiply_add(value, message, total)
                store(values, 0, start, select(message <= 0, 0, scaled(value, 1, weight, edge)))
            for_weight[edge] = lane_sum(total)
            for inner in range(len(matrix)):
                total = filled(grad, lanes, 0)
                for start in range(0, width, lane_count(lanes)):
                    value = load(values, 0, start, lanes)
                    total = multiply_add(value, load(matrix, inner, start, lanes), total)
                for_attr[edge, inner] = lane_sum(total)


def pooled_dots(
    grad: Tensor,
    joined: Joined,
    rowptr: Tensor,
    col: Tensor,
    weight: Tensor | None,
    mean: bool,
    winner: Tensor | None,
) -> tuple[Tensor, Tensor]:
    dtype = joined.matrix.dtype
    for_attr, for_weight = empty(joined.edge_attr.shape, dtype), empty(col.shape, dtype)
    work, arrays, lanes = _prepared(joined, len(col))
    edges = ((array(rowptr), array(col)), optional(weight), mean)
    outs = (None if winner is None else rows(winner), array(for_attr), array(for_weight))
    _pool_dots(2 * work, rows(grad), arrays, *edges, *outs, lanes)
    return for_attr, for_weight
