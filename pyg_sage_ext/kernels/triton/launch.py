"""Declaring and launching kernels so that a new batch never compiles anything."""

import inspect
import math
import struct
from collections.abc import Callable
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from pyg_sage_ext.kernels.interface import accumulator

BLOCK = 512  # entries per program in the kernels over index vectors

# Without a stated limit, ptxas saves registers by using each load before it issues the next, or by
# spilling. Triton's default for fused multiply-adds changes between versions.
_OPTIONS = {"enable_fp_fusion": True} | ({} if torch.version.hip else {"maxnreg": 255})


def kernel(*matrices: str) -> Callable[[Callable], Any]:
    """`triton.jit`, specialised only on constants, dtypes and the alignment of `matrices`.

    Left alone, Triton compiles again whenever a size becomes 1 or a multiple of 16, or a slice of
    an index vector starts at another alignment. It also types an integer by its value, unless the
    parameter is annotated ``tl.int32`` or ``tl.int64``.
    """

    def declare(function: Callable) -> Any:
        varying = [
            name
            for name, parameter in inspect.signature(function).parameters.items()
            if name not in matrices and parameter.annotation is not tl.constexpr
        ]
        return triton.jit(function, do_not_specialize=varying)

    return declare


def launch(function: Any, programs: int, first: Tensor, /, *args: Any, **constants: Any) -> None:
    """Run `function` on the device of `first`, its first argument, in that device's stream."""
    if programs == 0:
        return
    # Triton launches on the current device, wherever the tensors are. Only the first axis of a
    # grid may be longer than 65,535.
    with torch.cuda.device_of(first):
        function[(programs,)](first, *args, **constants, **_OPTIONS)


def blocks(size: int, block: int = BLOCK) -> int:
    """How many blocks cover `size`. `triton.cdiv` does the same at several times the cost."""
    return -(-size // block)


def vector_length(*matrices: Tensor) -> int:
    """How many neighbouring elements, up to 8, one instruction may move in all of `matrices`.

    Triton would find this out only for multiples of 16, and read rows of 100 floats one float at
    a time. So kernels take widths and row strides in these units, and multiply them back.
    """
    return math.gcd(8, matrices[0].size(1), *[matrix.stride(0) for matrix in matrices])


def column_step(matrix: Tensor) -> int | None:
    """The stride between columns, or None if they are adjacent, which a kernel then knows."""
    return None if matrix.stride(1) == 1 or matrix.size(1) == 1 else matrix.stride(1)


def halves(key: int) -> tuple[int, ...]:
    """The low and high 32 bits of `key`, signed: the interpreter garbles 2**31 to 2**32 - 1."""
    return struct.unpack("<ii", struct.pack("<Q", key))


def sum_type(dtype: torch.dtype) -> tl.dtype:
    """`accumulator`, as Triton names it."""
    return tl.float64 if accumulator(dtype) == torch.float64 else tl.float32


@triton.jit
def entries(program: tl.tensor, SIZE: tl.constexpr) -> tl.tensor:
    """The `SIZE` consecutive 64-bit numbers that belong to `program`."""
    return program.to(tl.int64) * SIZE + tl.arange(0, SIZE)


@triton.jit
def column_offsets(column: tl.tensor, step: tl.tensor) -> tl.tensor:
    if step is not None:
        column = column.to(tl.int64) * step
    return column


@triton.jit
def count_up_to(rising: tl.tensor, size: tl.tensor, value: tl.tensor) -> tl.tensor:
    """For each `value`, how many of the first `size` entries of `rising` do not exceed it."""
    count = tl.zeros_like(value).to(tl.int64)
    left = size.to(tl.int64)  # the answer lies between count and count + left
    while left > 0:
        half = left >> 1
        reached = tl.load(rising + count + half) <= value
        count = tl.where(reached, count + (left - half), count)
        left = half
    return count
