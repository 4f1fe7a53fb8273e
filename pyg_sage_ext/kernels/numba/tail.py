"""The one pass over a matrix product's result, and the one pass back.

A row comes from memory once. What needs its sums walks it again in the first-level cache. The
backward pass computes all of that anew, so nothing is stored for it but the product. An argument
that is None takes its step out of the compiled kernel.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from pyg_sage_ext.kernels.interface import NORM_FLOOR, KeyedTail, accumulator
from pyg_sage_ext.kernels.numba.activations import gelu
from pyg_sage_ext.kernels.numba.jit import inline
from pyg_sage_ext.kernels.numba.memory import array, empty, rows
from pyg_sage_ext.kernels.numba.simd import (
    filled,
    lane_count,
    lane_numbers,
    lane_sum,
    lanes_for,
    load,
    multiply_add,
    prefetch,
    select,
    store,
)
from pyg_sage_ext.kernels.numba.threads import share, threaded
from pyg_sage_ext.kernels.scatter import dropout_threshold

_SLAB = 256  # rows per partial gradient of a vector; fixed, so that the sum's order is too
_BIAS, _WEIGHT, _SHIFT = range(3)  # the rows of `vectors` and of their gradients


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
def _drop(values: Any, stream: Any, start: int, dropout: tuple[int, int, float]) -> Any:
    _, threshold, scale = dropout
    if scale == 1:
        return values
    kept = _mix(stream + start * 0x9E3779B9) >> 8 >= threshold
    return select(kept, values * scale, values * 0)  # a dropped NaN stays NaN


@inline
def _moments(h: Any, row: int, vectors: Any, eps: Any, lanes: Any) -> tuple[Any, Any]:
    """The mean of a biased row, and the factor that brings its variance to 1."""
    total = squares = filled(h, lanes, 0)
    if eps is None:
        return total, total
    width = h.shape[1]
    for start in range(0, width, lane_count(lanes)):
        total = total + (load(h, row, start, lanes) + load(vectors, _BIAS, start, lanes))
    mean = filled(h, lanes, lane_sum(total) / width)
    for start in range(0, width, lane_count(lanes)):
        values = load(h, row, start, lanes) + load(vectors, _BIAS, start, lanes) - mean
        if start + lane_count(lanes) > width:
            values = select(lane_numbers(lanes) >= width - start, 0, values)
        squares = multiply_add(values, values, squares)
    return mean, filled(h, lanes, 1 / np.sqrt(lane_sum(squares) / width + eps))


@inline
def _normed(
    h: Any, row: int, start: int, vectors: Any, eps: Any, moments: Any, lanes: Any
) -> tuple[Any, Any]:
    """What the activation is given, and that before the norm's weight and bias."""
    values = load(h, row, start, lanes) + load(vectors, _BIAS, start, lanes)
    if eps is None and len(vectors) == 1:
        return values, values
    standard = values if eps is None else (values - moments[0]) * moments[1]
    weight, shift = load(vectors, _WEIGHT, start, lanes), load(vectors, _SHIFT, start, lanes)
    return multiply_add(standard, weight, shift), standard


@inline
def _activated(values: Any, relu: bool, approximate: Any, one: Any) -> Any:
    """`approximate` is None unless the activation is a GELU."""
    if approximate is not None:
        return gelu(values, approximate, one)[0]
    return select(values <= 0, 0, values) if relu else values


@threaded
def _finish(
    part: int,
    parts: int,
    h: Any,
    residual: Any,
    out: Any,
    vectors: Any,
    eps: Any,
    relu: bool,
    approximate: Any,
    floor: Any,
    dropout: tuple[int, int, float],
    lanes: Any,
) -> None:
    first, last = share(len(h), part, parts)
    one = filled(h, lanes, 1)
    for row in range(first, last):
        moments, stream = _moments(h, row, vectors, eps, lanes), _stream(row, dropout[0], lanes)
        if floor is not None:
            squares = filled(h, lanes, 0)
            for start in range(0, h.shape[1], lane_count(lanes)):
                values, _ = _normed(h, row, start, vectors, eps, moments, lanes)
                values = _activated(values, relu, approximate, one)
                squares = squares + values * values
            length = np.sqrt(lane_sum(squares))
        for start in range(0, h.shape[1], lane_count(lanes)):
            prefetch(h, (row + 2, start))
            values, _ = _normed(h, row, start, vectors, eps, moments, lanes)
            values = _activated(values, relu, approximate, one)
            if floor is not None:
                values = values / (floor if length < floor else length)
            values = _drop(values, stream, start, dropout)
            if residual is not None:
                values = values + load(residual, row, start, lanes)
            store(out, row, start, values)


@inline
def _add(sums: Any, row: int, start: int, values: Any) -> None:
    store(sums, row, start, load(sums, row, start, values) + values)


@threaded
def _finish_backward(
    part: int,
    parts: int,
    grad: Any,
    h: Any,
    grad_h: Any,
    slabs: Any,
    vectors: Any,
    eps: Any,
    relu: bool,
    approximate: Any,
    floor: Any,
    dropout: tuple[int, int, float],
    lanes: Any,
) -> None:
    first, last = share(len(slabs), part, parts)
    width, one, zero = h.shape[1], filled(h, lanes, 1), filled(h, lanes, 0)
    if eps is not None:
        waiting = np.empty((2, width), slabs.dtype)  # a row's gradient and its standard values
    for slab in range(first, last):
        sums = slabs[slab]
        for row in range(slab * _SLAB, min((slab + 1) * _SLAB, len(h))):
            moments, stream = _moments(h, row, vectors, eps, lanes), _stream(row, dropout[0], lanes)
            if floor is not None:
                squares = dots = zero
                for start in range(0, width, lane_count(lanes)):
                    given, _ = _normed(h, row, start, vectors, eps, moments, lanes)
                    active = _activated(given, relu, approximate, one)
                    values = _drop(load(grad, row, start, lanes), stream, start, dropout)
                    squares, dots = squares + active * active, dots + values * active
                length = np.sqrt(lane_sum(squares))
                divisor = floor if length < floor else length
                along = lane_sum(dots) / divisor / divisor * (length >= floor)
            total = moment = zero
            for start in range(0, width, lane_count(lanes)):
                prefetch(h, (row + 2, start))
                prefetch(grad, (row + 2, start))
                given, standard = _normed(h, row, start, vectors, eps, moments, lanes)
                values = _drop(load(grad, row, start, lanes), stream, start, dropout)
                if floor is not None:
                    values = (values - _activated(given, relu, approximate, one) * along) / divisor
                if approximate is not None:
                    values = values * gelu(given, approximate, one)[1]
                elif relu:
                    values = select(given <= 0, 0, values)
                if eps is not None or len(vectors) > 1:
                    _add(sums, _WEIGHT, start, values * standard)
                    _add(sums, _SHIFT, start, values)
                    values = values * load(vectors, _WEIGHT, start, lanes)
                if eps is None:
                    store(grad_h, row, start, values)
                    _add(sums, _BIAS, start, values)
                else:
                    total, moment = total + values, multiply_add(values, standard, moment)
                    store(waiting, 0, start, values)
                    store(waiting, 1, start, standard)
            if eps is not None:
                mean, slope = lane_sum(total) / width, lane_sum(moment) / width
                for start in range(0, width, lane_count(lanes)):
                    values = load(waiting, 0, start, lanes) - mean
                    values = (values - load(waiting, 1, start, lanes) * slope) * moments[1]
                    store(grad_h, row, start, values)
                    _add(sums, _BIAS, start, values)


def _settings(h: Tensor, bias: Tensor | None, tail: KeyedTail) -> tuple[Any, ...]:
    """The arguments of both kernels, from `vectors` on."""
    norm, act, dtype = tail.norm, tail.act, accumulator(h.dtype)
    given = [bias] if norm is None else [bias, norm.weight, norm.bias]
    vectors = np.empty((len(given), h.size(1)), f"f{dtype.itemsize}")
    for row, vector in enumerate(given):
        vectors[row] = row == _WEIGHT if vector is None else array(vector.to(dtype))
    return (
        vectors,
        None if norm is None or norm.eps is None else float(norm.eps),
        act == "relu",
        None if act in (None, "relu") else act == "gelu_tanh",
        NORM_FLOOR if tail.normalize else None,
        (int(tail.key), dropout_threshold(tail.dropout), 1 / (1 - tail.dropout)),
        lanes_for(1, h.element_size()),
    )


def finish(
    h: Tensor,
    bias: Tensor | None,
    tail: KeyedTail,
    residual: Tensor | None = None,
    out: Tensor | None = None,
) -> None:
    given, added = array(h), None if residual is None else rows(residual)
    target = given if out is None else array(out)
    _finish(h.numel(), given, added, target, *_settings(h, bias, tail))


def finish_backward(
    grad: Tensor, h: Tensor, bias: Tensor | None, tail: KeyedTail
) -> tuple[Tensor, Tensor]:
    grad_h, settings = empty(h.shape, h.dtype), _settings(h, bias, tail)
    shape = (-(-h.size(0) // _SLAB), *settings[0].shape)
    slabs = np.zeros(shape, settings[0].dtype)
    _finish_backward(h.numel(), rows(grad), rows(h), array(grad_h), slabs, *settings)
    sums = torch.empty(shape[1:], dtype=accumulator(h.dtype), device=h.device)
    with np.errstate(all="ignore"):  # torch's sum would order its terms by the number of threads
        slabs.sum(0, out=array(sums))
    return grad_h, sums
