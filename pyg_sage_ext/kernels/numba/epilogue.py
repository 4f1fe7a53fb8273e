"""The one pass over a matrix product's result: bias, ReLU, then norm or dropout."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from pyg_sage_ext.kernels.interface import NORM_FLOOR, Epilogue, accumulator
from pyg_sage_ext.kernels.numba.jit import inline
from pyg_sage_ext.kernels.numba.memory import array, empty, optional, rows
from pyg_sage_ext.kernels.numba.simd import (
    filled,
    lane_count,
    lane_numbers,
    lane_sum,
    lanes_for,
    load,
    select,
    store,
)
from pyg_sage_ext.kernels.numba.threads import share, threaded
from pyg_sage_ext.kernels.scatter import dropout_threshold

_SLAB = 256  # rows per partial bias gradient; fixed, so that the sum's order is too


@inline
def _mix(bits: Any) -> Any:
    bits = (bits ^ (bits >> 16)) * 0x85EBCA6B
    bits = (bits ^ (bits >> 13)) * 0xC2B2AE35
    return bits ^ (bits >> 16)


@inline
def _stream(row: int, key: int, lanes: Any) -> Any:
    """A row's counters for its first columns. `scatter.kept` defines the mask."""
    numbers = lane_numbers(lanes)
    return (_mix(numbers * 0 + (row + key)) ^ (key >> 32)) + numbers * 0x9E3779B9


@inline
def _drop(values: Any, stream: Any, start: int, threshold: int, scale: float) -> Any:
    kept = _mix(stream + start * 0x9E3779B9) >> 8 >= threshold
    return select(kept, values * scale, values * 0)  # a dropped NaN stays NaN


@inline
def _activated(h: Any, row: int, start: int, bias: Any, relu: bool, lanes: Any) -> Any:
    values = load(h, row, start, lanes) + load(bias, 0, start, lanes)
    return select(values <= 0, 0, values) if relu else values


@threaded
def _finish(
    part: int,
    parts: int,
    h: Any,
    bias: Any,
    relu: bool,
    norm: Any,
    dropout: tuple[int, int, float],
    lanes: Any,
) -> None:
    key, threshold, scale = dropout
    first, last = share(len(h), part, parts)
    for row in range(first, last):
        if norm is not None:
            squares = filled(h, lanes, 0)
            for start in range(0, h.shape[1], lane_count(lanes)):
                values = _activated(h, row, start, bias, relu, lanes)
                squares = squares + values * values
            norm[row] = np.sqrt(lane_sum(squares))
        stream = _stream(row, key, lanes)
        for start in range(0, h.shape[1], lane_count(lanes)):
            values = _activated(h, row, start, bias, relu, lanes)
            if norm is not None:
                values = values / (NORM_FLOOR if norm[row] < NORM_FLOOR else norm[row])
            elif scale != 1:
                values = _drop(values, stream, start, threshold, scale)
            store(h, row, start, values)


def _dropout(epilogue: Epilogue) -> tuple[int, int, float]:
    return epilogue.key, dropout_threshold(epilogue.dropout), 1 / (1 - epilogue.dropout)


def finish(h: Tensor, bias: Tensor | None, epilogue: Epilogue) -> Tensor | None:
    norm = empty((h.size(0),), accumulator(h.dtype)) if epilogue.normalize else None
    bias = h.new_zeros(h.size(1)) if bias is None else bias.contiguous()
    settings = (epilogue.relu, optional(norm), _dropout(epilogue), lanes_for(1, h.element_size()))
    _finish(h.numel(), array(h), array(bias)[None], *settings)
    return norm


@threaded
def _finish_backward(
    part: int,
    parts: int,
    grad: Any,
    out: Any,
    relu: bool,
    norm: Any,
    dropout: tuple[int, int, float],
    grad_h: Any,
    sums: Any,
    lanes: Any,
) -> None:
    key, threshold, scale = dropout
    first, last = share(len(sums), part, parts)
    for row in range(first * _SLAB, min(last * _SLAB, len(grad))):
        along = filled(grad, lanes, 0)
        if norm is not None:
            for start in range(0, grad.shape[1], lane_count(lanes)):
                along = along + load(grad, row, start, lanes) * load(out, row, start, lanes)
            along = filled(grad, lanes, lane_sum(along) * (norm[row] >= NORM_FLOOR))
        stream = _stream(row, key, lanes)
        for start in range(0, grad.shape[1], lane_count(lanes)):
            values = load(grad, row, start, lanes)
            if norm is not None:
                values = values - along * load(out, row, start, lanes)
                values = values / (NORM_FLOOR if norm[row] < NORM_FLOOR else norm[row])
            elif scale != 1:
                values = _drop(values, stream, start, threshold, scale)
            if relu:
                values = select(load(out, row, start, lanes) <= 0, 0, values)
            store(grad_h, row, start, values)
            store(sums, row // _SLAB, start, load(sums, row // _SLAB, start, lanes) + values)


def finish_backward(
    grad: Tensor, out: Tensor | None, norm: Tensor | None, epilogue: Epilogue
) -> tuple[Tensor, Tensor]:
    grad_h, grad_rows = empty(grad.shape, grad.dtype), rows(grad)
    shape = (-(-grad.size(0) // _SLAB), grad.size(1))
    sums = np.zeros(shape, np.float64 if grad.dtype == torch.float64 else np.float32)
    saved = (grad_rows if out is None else rows(out), epilogue.relu, optional(norm))
    lanes = lanes_for(1, grad.element_size())
    _finish_backward(
        grad.numel(), grad_rows, *saved, _dropout(epilogue), array(grad_h), sums, lanes
    )
    with np.errstate(all="ignore"):
        return grad_h, torch.from_numpy(sums.sum(0)).to(grad.dtype)
