"""The statistics of a matrix's columns, with each row fetched from memory once."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from pyg_sage_ext.kernels.interface import accumulator
from pyg_sage_ext.kernels.numba.gemm import TILE_ROWS, add_tile
from pyg_sage_ext.kernels.numba.jit import HAS_AVX512, inline
from pyg_sage_ext.kernels.numba.memory import array, at, empty, optional, rows
from pyg_sage_ext.kernels.numba.simd import (
    filled,
    lane_count,
    lanes_for,
    lanes_of,
    load,
    multiply_add,
    prefetch,
    store,
)
from pyg_sage_ext.kernels.numba.threads import share, threaded

_SLAB = 256  # rows; fixed, so that the order of the sums is too
_MOST_SHARES = 16  # of the rows, each with its own sums of products
_AHEAD = 2  # rows of the next slab that are fetched during each block of products


@threaded
def _slab_moments(part: int, parts: int, h: Any, means: Any, squares: Any, lanes: Any) -> None:
    """Each slab's mean, less the first row of `h`, and its squared distances from that mean."""
    first, last = share(len(means), part, parts)
    for slab in range(first, last):
        begin, end = slab * _SLAB, min((slab + 1) * _SLAB, len(h))
        for start in range(0, h.shape[1], lane_count(lanes)):
            pivot = load(h, 0, start, lanes)
            total = spread = filled(h, lanes, 0)
            for row in range(begin, end):
                total = total + (load(h, row, start, lanes) - pivot)
            mean = total / (end - begin)
            for row in range(begin, end):
                distance = load(h, row, start, lanes) - pivot - mean
                spread = multiply_add(distance, distance, spread)
            store(means, slab, start, mean)
            store(squares, slab, start, spread)


def column_moments(h: Tensor) -> tuple[Tensor, Tensor]:
    (count, width), dtype = h.shape, accumulator(h.dtype)
    means, squares = empty((2, -(-count // _SLAB), width), dtype)
    lanes = lanes_for(width, h.element_size(), 4)
    _slab_moments(h.numel(), rows(h), array(means), array(squares), lanes)
    sizes = torch.full((len(means), 1), _SLAB, dtype=torch.float64)
    sizes[-1] = count - _SLAB * (len(means) - 1)
    mean = (means * sizes).sum(0) / count
    variance = ((means - mean).square_() * sizes).add_(squares).sum(0) / count
    return (mean + h[0]).to(dtype), variance.to(dtype)


@inline
def _row(index: Any, place: int) -> int:
    return place if index is None else index[place]


@inline
def _from_column(slab: Any, column: int) -> Any:
    """``slab[:, column:]`` with a unit stride that the compiler can see. Rows run into the next."""
    return at(slab.ctypes.data + np.uint64(column * slab.itemsize), slab.shape, slab)


@threaded
def _products(
    part: int, parts: int, x: Any, index: Any, pivot: Any, slabs: Any, sums: Any, lanes: Any
) -> None:
    """For each share, the products' blocks that reach the upper triangle, and a row of sums."""
    count, width, step = len(x) if index is None else len(index), x.shape[1], lane_count(lanes)
    first, last = share(len(sums), part, parts)
    for place in range(first, last):
        (begin, end), products, slab = share(count, place, len(sums)), sums[place], slabs[first]
        products[:], slab[:] = 0, 0
        for top in range(begin, end, _SLAB):
            depth = min(_SLAB, end - top)
            for row in range(depth):
                for left in range(0, width, step):
                    values = load(x, _row(index, top + row), left, lanes)
                    store(slab, row, left, values - load(pivot, 0, left, lanes))
            ahead, stop = top + depth, min(top + 2 * _SLAB, end)
            for left in range(0, width, step):
                panel, total = _from_column(slab, left), filled(slab, lanes, 0)
                for row in range(depth):
                    total = total + load(slab, row, left, lanes)
                store(products, width, left, load(products, width, left, lanes) + total)
                for column in range(0, min(left + step, width), TILE_ROWS):
                    for _ in range(min(_AHEAD, stop - ahead)):
                        for start in range(0, width, 16):
                            prefetch(x, (_row(index, ahead), start))
                        ahead += 1
                    tile = _from_column(slab, column).T
                    add_tile(tile, panel, depth, products, column, width, left, True, lanes)


def column_products(x: Tensor, index: Tensor | None, pivot: Tensor) -> tuple[Tensor, Tensor]:
    count, width = len(x if index is None else index), x.size(1)
    shares = min(-(-count // (8 * _SLAB)), _MOST_SHARES)
    step = (128 if HAS_AVX512 else 64) // pivot.element_size()  # two registers
    # An odd number of cache lines per row keeps a column's values in different cache sets.
    slabs = empty((shares, _SLAB, ((width + step + 15) // 16 | 1) * 16), pivot.dtype)
    sums = empty((shares, width + 1, width), pivot.dtype)
    given = rows(x), optional(index), rows(pivot[None])
    _products(count * width * width, *given, array(slabs), array(sums), lanes_of(step))
    total = sums.sum(0, dtype=torch.float64)
    return total[width], total[:width].triu() + total[:width].triu(1).t()
