"""The mean and the variance of each column, with each row fetched from memory once."""

from typing import Any

import torch
from torch import Tensor

from pyg_sage_ext.kernels.interface import accumulator
from pyg_sage_ext.kernels.numba.memory import array, empty, rows
from pyg_sage_ext.kernels.numba.simd import filled, lane_count, lanes_for, load, multiply_add, store
from pyg_sage_ext.kernels.numba.threads import share, threaded

_SLAB = 128  # rows; fixed, so that the order of the sums is too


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
