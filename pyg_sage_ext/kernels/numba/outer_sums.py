"""A weight's gradient that skips the zeros which ReLU, dropout and max leave behind.

It is the sum over rows of ``outer(grad[row], x[row])``. Rows are taken 64 at a time, with a stretch
of their `x` held in the first-level cache, and a 64-bit mask per column of `grad` lists the rows to
add. So each multiply-add costs one load, and the work follows the number of nonzeros.
"""

from typing import Any

import numpy as np
import torch
from numba.cpython.unsafe.numbers import trailing_zeros
from torch import Tensor

from pyg_sage_ext.kernels.numba.jit import HAS_AVX512, inline
from pyg_sage_ext.kernels.numba.memory import array, empty, zeros
from pyg_sage_ext.kernels.numba.simd import (
    lane_count,
    lanes_for,
    lanes_of,
    load,
    multiply_add,
    select,
    store,
)
from pyg_sage_ext.kernels.numba.threads import share, thread_count, threaded

_TILE = 64
_LANES = 128 if HAS_AVX512 else 64  # eight registers
_MOST_NONZERO = 0.55  # well above this share, a dense product is as fast
_LEAST_ROWS = 1024  # per thread, each of which sums into a copy of the result


def is_mostly_zero(grad: Tensor, x: Tensor) -> bool:
    if (
        grad.size(0) < _LEAST_ROWS * thread_count()
        or min(grad.size(1), x.size(1)) < 64
        or not (grad.is_contiguous() and x.is_contiguous())
        or not grad.dtype == x.dtype == torch.float32
    ):
        return False
    sample = array(grad)[:: grad.size(0) // 64]
    return int(np.count_nonzero(sample)) < _MOST_NONZERO * sample.size


@inline
def _list_nonzeros(grad: Any, first: int, count: int, values: Any, masks: Any, lanes: Any) -> None:
    """Copy a tile of `grad` to `values`, and mark its nonzero rows in two halves of `masks`."""
    masks[:] = 0
    for row in range(count):
        for start in range(0, grad.shape[1], lane_count(lanes)):
            part = load(grad, first + row, start, lanes)
            store(values, row, start, part)
            marks = load(masks, row >> 5, start, lanes)
            store(masks, row >> 5, start, select(part == 0, marks, marks ^ (1 << (row & 31))))


@threaded
def _outer_sums(
    part: int,
    parts: int,
    grad: Any,
    x: Any,
    sums: Any,
    tiles: Any,
    lanes: Any,
    few_lanes: Any,
) -> None:
    height, width = grad.shape[1], lane_count(lanes)
    # An odd number of cache lines per row keeps a column's values in different cache sets.
    padded = ((height + 15) // 16 | 1) * 16
    values, masks = np.empty((_TILE, padded), np.float32), np.empty((2, padded), np.uint32)
    first_slab, last_slab = share(len(sums), part, parts)
    for slab in range(first_slab, last_slab):
        begin, end = share(len(grad), slab, len(sums))
        tile = tiles[slab]
        for first in range(begin, end, _TILE):
            count = min(_TILE, end - first)
            _list_nonzeros(grad, first, count, values, masks, few_lanes)
            for stretch in range(sums.shape[1]):
                for row in range(count):
                    store(tile, row, 0, load(x, first + row, stretch * width, lanes))
                totals = sums[slab, stretch]
                for column in range(height):
                    rows = np.uint64(masks[1, column]) << np.uint64(32) | masks[0, column]
                    total = load(totals, column, 0, lanes)
                    while rows:
                        row = trailing_zeros(rows)
                        rows &= rows - np.uint64(1)
                        factor = values[np.uint64(row), np.uint64(column)]
                        total = multiply_add(load(tile, row, 0, lanes), factor, total)
                    store(totals, column, 0, total)


def skipping_zeros(grad: Tensor, x: Tensor) -> Tensor:
    slabs, height, width = thread_count(), grad.size(1), x.size(1)
    sums = zeros((slabs, -(-width // _LANES), height, _LANES), x.dtype)
    tiles = empty((slabs, _TILE, _LANES), x.dtype)
    arrays = map(array, (grad, x, sums, tiles))
    _outer_sums(grad.numel() * width, *arrays, lanes_of(_LANES), lanes_for(1, 4))
    total = sums.sum(0).transpose(0, 1).flatten(1)[:, :width]
    return total.clone(memory_format=torch.contiguous_format)  # a gradient of its own, not a view
