"""A dense float32 product, for AMD processors, of which torch's own leaves much unused.

Six rows by 64 columns of the result fill 24 of AVX-512's 32 vector registers, and six by 16 fill 12
of AVX2's 16. Those rows of `a` stay in the first-level cache while a block of `b`, cut into panels
of that many columns, streams from the second.
"""

from typing import Any

from torch import Tensor

from pyg_sage_ext.kernels.numba.jit import HAS_AVX512, inline
from pyg_sage_ext.kernels.numba.memory import array, empty
from pyg_sage_ext.kernels.numba.simd import (
    filled,
    lanes_of,
    load,
    multiply_add,
    prefetch,
    prefetch_lanes,
    store,
)
from pyg_sage_ext.kernels.numba.threads import share, thread_count, threaded

TILE_ROWS, _LANES = 6, 64 if HAS_AVX512 else 16
_DEPTH, _PANELS = 256, 8 if HAS_AVX512 else 16  # a block of `b` is half the second-level cache


def product(a: Tensor, b: Tensor, out: Tensor, adds: bool) -> None:
    """Write or add ``a @ b`` to the contiguous `out`. The factors may have any strides."""
    threads = thread_count()
    tiles = empty((threads, TILE_ROWS, _DEPTH), a.dtype)
    blocks = empty((threads, _PANELS, _DEPTH, _LANES), a.dtype)
    arrays = (array(a), array(b), array(out), array(tiles), array(blocks))
    _product(a.numel() * b.size(1), *arrays, adds, lanes_of(_LANES))


@inline
def _copy(matrix: Any, top: int, left: int, height: int, width: int, to: Any, lanes: Any) -> None:
    """Put a window of `matrix` in the corner of `to`, reading it in the order of its memory."""
    if matrix.strides[1] == matrix.itemsize:
        for row in range(height):
            for start in range(0, width, _LANES):
                prefetch_lanes(matrix, top + row + TILE_ROWS, left + start, lanes)
                store(to, row, start, load(matrix, top + row, left + start, lanes))
    else:
        window = matrix[top : top + height, left : left + width]
        for column in range(window.shape[1]):
            prefetch(matrix, (top + 3 * height, left + column))
            for row in range(window.shape[0]):
                to[row, column] = window[row, column]


@inline
def _multiply(tile: Any, panel: Any, depth: int, lanes: Any) -> Any:
    s0 = s1 = s2 = s3 = s4 = s5 = filled(panel, lanes, 0)
    for inner in range(depth):
        values = load(panel, inner, 0, lanes)
        s0 = multiply_add(values, tile[0, inner], s0)
        s1 = multiply_add(values, tile[1, inner], s1)
        s2 = multiply_add(values, tile[2, inner], s2)
        s3 = multiply_add(values, tile[3, inner], s3)
        s4 = multiply_add(values, tile[4, inner], s4)
        s5 = multiply_add(values, tile[5, inner], s5)
    return s0, s1, s2, s3, s4, s5


@inline
def _put(out: Any, row: int, end: int, left: int, total: Any, adds: bool, lanes: Any) -> None:
    if row < end:
        store(out, row, left, total + load(out, row, left, lanes) if adds else total)


@inline
def add_tile(
    tile: Any,
    panel: Any,
    depth: int,
    out: Any,
    top: int,
    end: int,
    left: int,
    adds: bool,
    lanes: Any,
) -> None:
    """Write or add ``tile @ panel`` to `out` from (`top`, `left`) on, and above row `end`."""
    s0, s1, s2, s3, s4, s5 = _multiply(tile, panel, depth, lanes)
    _put(out, top, end, left, s0, adds, lanes)
    _put(out, top + 1, end, left, s1, adds, lanes)
    _put(out, top + 2, end, left, s2, adds, lanes)
    _put(out, top + 3, end, left, s3, adds, lanes)
    _put(out, top + 4, end, left, s4, adds, lanes)
    _put(out, top + 5, end, left, s5, adds, lanes)


@threaded
def _product(
    part: int, parts: int, a: Any, b: Any, out: Any, tiles: Any, blocks: Any, adds: bool, lanes: Any
) -> None:
    parts = min(parts, len(tiles))  # torch's thread count may have risen since they were made
    if part >= parts:
        return
    begin, end = share(len(a), part, parts)
    tile, block, width = tiles[part], blocks[part], b.shape[1]
    for first in range(0, width, _PANELS * _LANES):
        panels = min(_PANELS, (width - first + _LANES - 1) // _LANES)
        for inner in range(0, len(b), _DEPTH):
            depth, onto = min(_DEPTH, len(b) - inner), adds or inner > 0
            for panel in range(panels):
                left = first + panel * _LANES
                if width - left < _LANES:  # stale bytes may be subnormal, which multiply slowly
                    block[panel, :depth] = 0
                _copy(b, inner, left, depth, min(_LANES, width - left), block[panel], lanes)
            for top in range(begin, end, TILE_ROWS):
                _copy(a, top, inner, min(TILE_ROWS, end - top), depth, tile, lanes)
                for panel in range(panels):
                    left = first + panel * _LANES
                    for row in range(top, top + TILE_ROWS):
                        prefetch_lanes(out, row, left, lanes)
                    add_tile(tile, block[panel], depth, out, top, end, left, onto, lanes)
