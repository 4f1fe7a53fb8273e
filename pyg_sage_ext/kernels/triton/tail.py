"""Bias, norm, activation, dropout and residual in one pass, and their gradient in one more.

A tile holds whole rows of up to `_TILE` columns, and wider rows take several bands of columns.
What needs a row's sums reads the row again, from the cache. The backward pass computes those sums
anew, so nothing is stored for it but the matrix product.
"""

import math
import struct
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from pyg_sage_ext.kernels.interface import NORM_FLOOR, KeyedTail, accumulator
from pyg_sage_ext.kernels.scatter import GELU_CUBIC, GELU_LINEAR, dropout_threshold
from pyg_sage_ext.kernels.triton.launch import (
    blocks,
    entries,
    halves,
    kernel,
    launch,
    sum_type,
    vector_length,
)

# A whole number of vectors for each of 128 threads. In a smaller tile two threads would hold the
# same element, and one could read it after the other has overwritten it.
_TILE = 1024
_DOUBLE_TILE = 256  # a vector holds two float64s, and a larger tile of them spills registers
# Rows of partial sums for the vectors. Fixed, so that their order does not depend on the card.
_STRIPS = 2048
_FLOOR = tl.constexpr(NORM_FLOOR)
_LINEAR, _CUBIC = tl.constexpr(GELU_LINEAR), tl.constexpr(GELU_CUBIC)
_ROOT_HALF, _BELL = tl.constexpr(math.sqrt(0.5)), tl.constexpr(math.sqrt(0.5 / math.pi))


def finish(
    h: Tensor,
    bias: Tensor | None,
    tail: KeyedTail,
    residual: Tensor | None = None,
    out: Tensor | None = None,
) -> None:
    if tail.is_empty and residual is None and out is None:
        if bias is not None:
            h += bias  # torch launches in less time
        return
    settings, constants = _settings(h, bias, tail)
    matrices = (h, _contiguous(residual), h if out is None else out)
    launch(finish_rows, blocks(h.size(0), constants["ROWS"]), *matrices, *settings, **constants)


def finish_backward(
    grad: Tensor, h: Tensor, bias: Tensor | None, tail: KeyedTail
) -> tuple[Tensor, Tensor]:
    if tail.is_empty:
        return grad.to(h.dtype), grad.sum(0, keepdim=True, dtype=accumulator(h.dtype))
    grad, h = grad.contiguous(), h.contiguous()
    (num_rows, width), (settings, constants) = h.shape, _settings(h, bias, tail)
    strips = min(blocks(num_rows, constants["ROWS"]), _STRIPS)
    grad_h = torch.empty_like(h)
    shape = (strips, 1 if tail.norm is None else 3, width)
    sums = h.new_empty(shape, dtype=accumulator(h.dtype))
    programs = strips * blocks(width, constants["COLUMNS"])
    constants["SCALED"] = tail.norm is not None
    launch(unfinish_rows, programs, grad, h, grad_h, sums, strips, *settings, **constants)
    return grad_h, sums.sum(0)


def _contiguous(tensor: Tensor | None) -> Tensor | None:
    return None if tensor is None else tensor.contiguous()


def _bits(number: float) -> int:
    """Triton would round a float argument to float32."""
    return struct.unpack("q", struct.pack("d", number))[0]


def _settings(
    h: Tensor, bias: Tensor | None, tail: KeyedTail
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """The arguments of both kernels from `bias` on, and their constants."""
    weight, shift, eps = tail.norm or (None, None, None)
    key, dropout, vector = tail.key, tail.dropout, vector_length(h)
    tile = _DOUBLE_TILE if h.dtype == torch.float64 else _TILE
    columns = min(1 << max(h.size(1) - 1, 7).bit_length(), tile)
    settings = (
        *map(_contiguous, (bias, weight, shift)),
        h.size(0),
        h.size(1) // vector,
        _bits(eps or 0.0),
        *((key, 0, 0) if isinstance(key, Tensor) else (None, *halves(key))),
        dropout_threshold(dropout),
        _bits(1 / (1 - dropout)),
    )
    return settings, {
        "NORM": eps is not None,
        "ACT": tail.act or "",
        "NORMALIZE": tail.normalize,
        "DROPOUT": dropout > 0,
        "SUM": sum_type(h.dtype),
        "VECTOR": vector,
        "ROWS": tile // columns,
        "COLUMNS": columns,
    }


# In the kernels, a `place` is a tile's rows as (offset, whether each exists, their width), and
# `moments` are those rows' means and the factors that bring their variances to 1.


@kernel("h", "residual", "out", "bias", "weight", "shift")
def finish_rows(
    h: tl.tensor,
    residual: tl.tensor,
    out: tl.tensor,
    bias: tl.tensor,
    weight: tl.tensor,
    shift: tl.tensor,
    num_rows: tl.int64,
    width: tl.int32,
    eps: tl.int64,
    key: tl.tensor,
    key_low: tl.int32,
    key_high: tl.int32,
    threshold: tl.int32,
    scale: tl.int64,
    NORM: tl.constexpr,
    ACT: tl.constexpr,
    NORMALIZE: tl.constexpr,
    DROPOUT: tl.constexpr,
    SUM: tl.constexpr,
    VECTOR: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    width *= VECTOR
    row = entries(tl.program_id(0), ROWS)[:, None]
    place, band = (row * width, row < num_rows, width), tl.arange(0, COLUMNS)[None, :]
    moments = _moments(h, bias, place, band, eps, NORM, SUM)
    dropout = (_stream(row, key, key_low, key_high), threshold, _number(scale, SUM))
    if NORMALIZE:
        squares = tl.zeros((ROWS, COLUMNS), SUM)
        for first in range(0, width, COLUMNS):
            value = _normed(h, bias, weight, shift, place, first + band, moments, NORM, SUM)[0]
            value = _activated(value, ACT)[0]
            squares += value * value
        length = _floored(tl.sqrt(tl.sum(squares, 1, keep_dims=True)))
    for first in range(0, width, COLUMNS):
        column = first + band
        value = _normed(h, bias, weight, shift, place, column, moments, NORM, SUM)[0]
        value = _activated(value, ACT)[0]
        if NORMALIZE:
            value /= length
        value = _drop(value, column, dropout, DROPOUT)
        if residual is not None:
            value += _load(residual, place, column, SUM)
        _store(out, place, column, value)


@kernel("grad", "h", "grad_h", "sums", "bias", "weight", "shift")
def unfinish_rows(
    grad: tl.tensor,
    h: tl.tensor,
    grad_h: tl.tensor,
    sums: tl.tensor,
    strips: tl.int32,
    bias: tl.tensor,
    weight: tl.tensor,
    shift: tl.tensor,
    num_rows: tl.int64,
    width: tl.int32,
    eps: tl.int64,
    key: tl.tensor,
    key_low: tl.int32,
    key_high: tl.int32,
    threshold: tl.int32,
    scale: tl.int64,
    NORM: tl.constexpr,
    ACT: tl.constexpr,
    NORMALIZE: tl.constexpr,
    DROPOUT: tl.constexpr,
    SUM: tl.constexpr,
    VECTOR: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    SCALED: tl.constexpr,
) -> None:
    """Write every `strips`-th tile of a band of columns of `grad_h`, and their sums to `sums`."""
    width *= VECTOR
    across, band = tl.cdiv(width, COLUMNS), tl.arange(0, COLUMNS)[None, :]
    strip, own = (tl.program_id(0) // across).to(tl.int64), tl.program_id(0) % across
    column = own * COLUMNS + band
    zero = tl.zeros((ROWS, COLUMNS), SUM)
    for_bias, for_weight, for_shift = zero, zero, zero
    top = strip * ROWS
    while top < num_rows:
        row = (top + tl.arange(0, ROWS))[:, None]
        place = (row * width, row < num_rows, width)
        moments = _moments(h, bias, place, band, eps, NORM, SUM)
        dropout = (_stream(row, key, key_low, key_high), threshold, _number(scale, SUM))
        unit = moments  # unused unless the rows are normalised
        if NORMALIZE:
            squares, dots = zero, zero
            for first in range(0, width, COLUMNS):
                at = first + band
                active = _normed(h, bias, weight, shift, place, at, moments, NORM, SUM)[0]
                active = _activated(active, ACT)[0]
                squares += active * active
                dots += active * _drop(_load(grad, place, at, SUM), at, dropout, DROPOUT)
            length = tl.sqrt(tl.sum(squares, 1, keep_dims=True))
            divisor = _floored(length)
            along = tl.sum(dots, 1, keep_dims=True) / divisor / divisor
            unit = (along * (length == divisor).to(SUM), divisor)
        given, standard = _normed(h, bias, weight, shift, place, column, moments, NORM, SUM)
        value = _back(grad, given, place, column, dropout, unit, ACT, NORMALIZE, DROPOUT)
        if SCALED:
            for_weight += value * standard
            for_shift += value
            value = _weighted(value, weight, place, column)
        if NORM:
            total, moment = value, value * standard
            for step in range(1, across):
                at = (own + step) % across * COLUMNS + band
                beside, there = _normed(h, bias, weight, shift, place, at, moments, NORM, SUM)
                other = _back(grad, beside, place, at, dropout, unit, ACT, NORMALIZE, DROPOUT)
                other = _weighted(other, weight, place, at)
                total += other
                moment += other * there
            value -= _mean(total, width) + standard * _mean(moment, width)
            value = tl.where(row < num_rows, value * moments[1], 0)
        _store(grad_h, place, column, value)
        for_bias += value
        top += strips * ROWS
    sums += strip * (3 if SCALED else 1) * width + column
    tl.store(sums, tl.sum(for_bias, 0, keep_dims=True), column < width)
    if SCALED:
        tl.store(sums + width, tl.sum(for_weight, 0, keep_dims=True), column < width)
        tl.store(sums + 2 * width, tl.sum(for_shift, 0, keep_dims=True), column < width)


@triton.jit
def _inside(place: tl.tuple, column: tl.tensor) -> tl.tensor:
    return place[1] & (column < place[2])


@triton.jit
def _load(matrix: tl.tensor, place: tl.tuple, column: tl.tensor, SUM: tl.constexpr) -> tl.tensor:
    return tl.load(matrix + place[0] + column, _inside(place, column), 0).to(SUM)


@triton.jit
def _store(matrix: tl.tensor, place: tl.tuple, column: tl.tensor, value: tl.tensor) -> None:
    tl.store(matrix + place[0] + column, value.to(matrix.dtype.element_ty), _inside(place, column))


@triton.jit
def _repeated(vector: tl.tensor, place: tl.tuple, column: tl.tensor) -> tl.tensor:
    inside = _inside(place, column)
    return tl.load(vector + tl.broadcast_to(column, inside.shape), inside, 0)


@triton.jit
def _biased(value: tl.tensor, bias: tl.tensor, place: tl.tuple, column: tl.tensor) -> tl.tensor:
    if bias is not None:
        value += _repeated(bias, place, column).to(value.dtype)
    return value


@triton.jit
def _weighted(value: tl.tensor, weight: tl.tensor, place: tl.tuple, column: tl.tensor) -> tl.tensor:
    if weight is not None:
        value *= _repeated(weight, place, column).to(value.dtype)
    return value


@triton.jit
def _number(bits: tl.tensor, SUM: tl.constexpr) -> tl.tensor:
    return bits.to(tl.int64).to(tl.float64, bitcast=True).to(SUM)


@triton.jit
def _mean(value: tl.tensor, width: tl.tensor) -> tl.tensor:
    return tl.sum(value, 1, keep_dims=True) / width.to(value.dtype)


@triton.jit
def _moments(
    h: tl.tensor,
    bias: tl.tensor,
    place: tl.tuple,
    band: tl.tensor,
    eps: tl.tensor,
    NORM: tl.constexpr,
    SUM: tl.constexpr,
) -> tl.tuple:
    mean = tl.zeros(place[1].shape, SUM)
    factor = mean
    if NORM:
        total = tl.zeros(_inside(place, band).shape, SUM)
        squares = total
        for first in range(0, place[2], band.shape[1]):
            total += _biased(_load(h, place, first + band, SUM), bias, place, first + band)
        mean = _mean(total, place[2])
        for first in range(0, place[2], band.shape[1]):
            value = _biased(_load(h, place, first + band, SUM), bias, place, first + band)
            value = tl.where(_inside(place, first + band), value - mean, 0)
            squares += value * value
        factor = 1 / tl.sqrt(_mean(squares, place[2]) + _number(eps, SUM))
    return mean, factor


@triton.jit
def _normed(
    h: tl.tensor,
    bias: tl.tensor,
    weight: tl.tensor,
    shift: tl.tensor,
    place: tl.tuple,
    column: tl.tensor,
    moments: tl.tuple,
    NORM: tl.constexpr,
    SUM: tl.constexpr,
) -> tl.tuple:
    """What the activation is given, and that before the norm's weight and bias. 0 outside."""
    standard = _biased(_load(h, place, column, SUM), bias, place, column)
    if NORM:
        standard = tl.where(_inside(place, column), (standard - moments[0]) * moments[1], 0)
    return _biased(_weighted(standard, weight, place, column), shift, place, column), standard


@triton.jit
def _activated(x: tl.tensor, ACT: tl.constexpr) -> tl.tuple:
    """The activation and, for a GELU, its slope."""
    slope = x
    if ACT == "relu":
        x = tl.where(x < 0, 0, x)  # a maximum would lose NaN
    elif ACT != "":
        if ACT == "gelu":
            gate, density = tl.erf(x * _ROOT_HALF) * 0.5 + 0.5, tl.exp(x * x * -0.5) * _BELL
        else:
            gate = 1 / (1 + tl.exp(-x * (x * x * _CUBIC + _LINEAR)))
            density = gate * (1 - gate) * (x * x * (3 * _CUBIC) + _LINEAR)
        x, slope = x * gate, gate + x * density
    return x, slope


@triton.jit
def _back(
    grad: tl.tensor,
    given: tl.tensor,
    place: tl.tuple,
    column: tl.tensor,
    dropout: tl.tuple,
    unit: tl.tuple,
    ACT: tl.constexpr,
    NORMALIZE: tl.constexpr,
    DROPOUT: tl.constexpr,
) -> tl.tensor:
    """The gradient for what the activation was `given`."""
    value = _drop(_load(grad, place, column, given.dtype), column, dropout, DROPOUT)
    active, slope = _activated(given, ACT)
    if NORMALIZE:
        value = (value - unit[0] * active) / unit[1]
    if ACT == "relu":
        value = tl.where(given <= 0, 0, value)
    elif ACT != "":
        value *= slope
    return value


@triton.jit
def _floored(length: tl.tensor) -> tl.tensor:
    floor = tl.full((1, 1), _FLOOR, length.dtype)
    return tl.where(length < floor, floor, length)


@triton.jit
def _stream(row: tl.tensor, key: tl.tensor, low: tl.tensor, high: tl.tensor) -> tl.tensor:
    """Each row's first counter, from the key in memory or else from its halves."""
    if key is not None:
        whole = tl.load(key)
        low, high = whole.to(tl.int32), (whole >> 32).to(tl.int32)
    return _mix(row.to(tl.uint32) + low.to(tl.uint32)) ^ high.to(tl.uint32)


@triton.jit
def _drop(
    value: tl.tensor, column: tl.tensor, dropout: tl.tuple, DROPOUT: tl.constexpr
) -> tl.tensor:
    """Apply the mask that `scatter.kept` defines."""
    if DROPOUT:
        stream, threshold, scale = dropout
        kept = (_mix(stream + column.to(tl.uint32) * 0x9E3779B9) >> 8).to(tl.int32) >= threshold
        value *= tl.where(kept, scale, 0)
    return value


@triton.jit
def _mix(bits: tl.tensor) -> tl.tensor:
    bits = (bits ^ (bits >> 16)) * 0x85EBCA6B
    bits = (bits ^ (bits >> 13)) * 0xC2B2AE35
    return bits ^ (bits >> 16)
