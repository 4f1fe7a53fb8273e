"""Bias, ReLU, and dropout or L2 norm in one pass, and their gradient in one more."""

import struct
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from pyg_sage_ext.kernels.interface import NORM_FLOOR, Epilogue, accumulator
from pyg_sage_ext.kernels.scatter import dropout_threshold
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
# Rows of partial sums for the bias. Fixed, so that their order does not depend on the card.
_STRIPS = 2048
_FLOOR = tl.constexpr(NORM_FLOOR)


def finish(h: Tensor, bias: Tensor | None, epilogue: Epilogue) -> Tensor | None:
    if _is_empty(epilogue):
        if bias is not None:
            h += bias  # torch launches in less time
        return None
    (num_rows, width), constants = h.shape, _constants(h, epilogue)
    norm = h.new_empty(num_rows, dtype=accumulator(h.dtype)) if epilogue.normalize else None
    bias = None if bias is None else bias.contiguous()
    sizes = (num_rows, width // constants["VECTOR"], *_dropout(epilogue))
    launch(finish_rows, blocks(num_rows, constants["ROWS"]), h, bias, norm, *sizes, **constants)
    return norm


def finish_backward(
    grad: Tensor, out: Tensor | None, norm: Tensor | None, epilogue: Epilogue
) -> tuple[Tensor, Tensor]:
    if _is_empty(epilogue):
        return grad, grad.sum(0)
    grad, out = grad.contiguous(), None if out is None else out.contiguous()
    (num_rows, width), constants = grad.shape, _constants(grad, epilogue)
    strips = min(blocks(num_rows, constants["ROWS"]), _STRIPS)
    grad_h = torch.empty_like(grad)
    sums = grad.new_empty((strips, width), dtype=accumulator(grad.dtype))
    sizes = (strips, num_rows, width // constants["VECTOR"], *_dropout(epilogue))
    programs = strips * blocks(width, constants["COLUMNS"])
    launch(unfinish_rows, programs, grad, out, norm, grad_h, sums, *sizes, **constants)
    return grad_h, sums.sum(0).to(grad.dtype)


def _is_empty(epilogue: Epilogue) -> bool:
    return not (epilogue.relu or epilogue.normalize or epilogue.dropout)


def _constants(matrix: Tensor, epilogue: Epilogue) -> dict[str, Any]:
    columns = min(1 << max(matrix.size(1) - 1, 7).bit_length(), _TILE)
    return {
        "RELU": epilogue.relu,
        "DROPOUT": epilogue.dropout > 0,
        "SUM": sum_type(matrix.dtype),
        "VECTOR": vector_length(matrix),
        "ROWS": _TILE // columns,
        "COLUMNS": columns,
    }


def _dropout(epilogue: Epilogue) -> tuple[int, ...]:
    """Key, threshold and the bits of the scale: Triton would round a float argument to float32."""
    (scale,) = struct.unpack("q", struct.pack("d", 1 / (1 - epilogue.dropout)))
    return *halves(epilogue.key), dropout_threshold(epilogue.dropout), scale


@kernel("h", "bias")
def finish_rows(
    h: tl.tensor,
    bias: tl.tensor,
    norm: tl.tensor,
    num_rows: tl.int64,
    width: tl.int32,
    key_low: tl.int32,
    key_high: tl.int32,
    threshold: tl.int32,
    scale: tl.int64,
    RELU: tl.constexpr,
    DROPOUT: tl.constexpr,
    SUM: tl.constexpr,
    VECTOR: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    width *= VECTOR
    row = entries(tl.program_id(0), ROWS)[:, None]
    live = row < num_rows
    h += row * width
    if norm is not None:
        squares = tl.zeros((ROWS, COLUMNS), SUM)
        for first in range(0, width, COLUMNS):
            column = (first + tl.arange(0, COLUMNS))[None, :]
            value = _activated(h, bias, live, column, width, RELU, SUM)
            squares += value * value
        length = tl.sqrt(tl.sum(squares, 1, keep_dims=True))
        tl.store(norm + row, length, live)
    for first in range(0, width, COLUMNS):
        column = (first + tl.arange(0, COLUMNS))[None, :]
        value = _activated(h, bias, live, column, width, RELU, SUM)
        if norm is not None:
            value /= _floored(length)
        if DROPOUT:
            value = _drop(value, row, column, key_low, key_high, threshold, scale)
        tl.store(h + column, value.to(h.dtype.element_ty), live & (column < width))


@kernel("grad", "out", "grad_h", "sums")
def unfinish_rows(
    grad: tl.tensor,
    out: tl.tensor,
    norm: tl.tensor,
    grad_h: tl.tensor,
    sums: tl.tensor,
    strips: tl.int32,
    num_rows: tl.int64,
    width: tl.int32,
    key_low: tl.int32,
    key_high: tl.int32,
    threshold: tl.int32,
    scale: tl.int64,
    RELU: tl.constexpr,
    DROPOUT: tl.constexpr,
    SUM: tl.constexpr,
    VECTOR: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Write every `strips`-th tile of a band of columns of `grad_h`, and their sum to `sums`."""
    width *= VECTOR
    across = tl.cdiv(width, COLUMNS)
    strip = (tl.program_id(0) // across).to(tl.int64)
    column = (tl.program_id(0) % across * COLUMNS + tl.arange(0, COLUMNS))[None, :]
    total = tl.zeros((ROWS, COLUMNS), SUM)
    top = strip * ROWS
    while top < num_rows:
        row = (top + tl.arange(0, ROWS))[:, None]
        live = row < num_rows
        cell, mask = row * width + column, live & (column < width)
        value = tl.load(grad + cell, mask, 0).to(SUM)
        if DROPOUT:
            value = _drop(value, row, column, key_low, key_high, threshold, scale)
        if out is not None:
            result = tl.load(out + cell, mask, 0).to(SUM)
            if norm is not None:
                length = tl.load(norm + row, live, 1)
                along = _dots(grad + row * width, out + row * width, live, width, SUM, COLUMNS)
                along *= (length >= tl.full((1, 1), _FLOOR, SUM)).to(SUM)
                value = (value - along * result) / _floored(length)
            if RELU:
                value = tl.where(result <= 0, 0, value)
        tl.store(grad_h + cell, value.to(grad_h.dtype.element_ty), mask)
        total += value
        top += strips * ROWS
    tl.store(sums + strip * width + column, tl.sum(total, 0, keep_dims=True), column < width)


@triton.jit
def _activated(
    rows: tl.tensor,
    bias: tl.tensor,
    live: tl.tensor,
    column: tl.tensor,
    width: tl.tensor,
    RELU: tl.constexpr,
    SUM: tl.constexpr,
) -> tl.tensor:
    mask = live & (column < width)
    value = tl.load(rows + column, mask, 0).to(SUM)
    if bias is not None:
        value += tl.load(bias + tl.broadcast_to(column, value.shape), mask, 0).to(SUM)
    if RELU:
        value = tl.where(value < 0, 0, value)  # a maximum would lose NaN
    return value


@triton.jit
def _dots(
    rows: tl.tensor,
    other_rows: tl.tensor,
    live: tl.tensor,
    width: tl.tensor,
    SUM: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> tl.tensor:
    total = tl.zeros((live.shape[0], COLUMNS), SUM)
    for first in range(0, width, COLUMNS):
        column = (first + tl.arange(0, COLUMNS))[None, :]
        mask = live & (column < width)
        left, right = tl.load(rows + column, mask, 0), tl.load(other_rows + column, mask, 0)
        total += left.to(SUM) * right.to(SUM)
    return tl.sum(total, 1, keep_dims=True)


@triton.jit
def _floored(length: tl.tensor) -> tl.tensor:
    floor = tl.full((1, 1), _FLOOR, length.dtype)
    return tl.where(length < floor, floor, length)


@triton.jit
def _drop(
    value: tl.tensor,
    row: tl.tensor,
    column: tl.tensor,
    key_low: tl.tensor,
    key_high: tl.tensor,
    threshold: tl.tensor,
    scale: tl.tensor,
) -> tl.tensor:
    """Apply the mask that `scatter.kept` defines."""
    stream = _mix(row.to(tl.uint32) + key_low.to(tl.uint32)) ^ key_high.to(tl.uint32)
    kept = (_mix(stream + column.to(tl.uint32) * 0x9E3779B9) >> 8).to(tl.int32) >= threshold
    return value * tl.where(kept, scale.to(tl.float64, bitcast=True).to(value.dtype), 0)


@triton.jit
def _mix(bits: tl.tensor) -> tl.tensor:
    bits = (bits ^ (bits >> 16)) * 0x85EBCA6B
    bits = (bits ^ (bits >> 13)) * 0xC2B2AE35
    return bits ^ (bits >> 16)
