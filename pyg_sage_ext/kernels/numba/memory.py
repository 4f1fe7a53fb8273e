"""Tensors as the arrays that kernels take, and memory that is quick to touch."""

import math

import numpy as np
import torch
from torch import Tensor

# Numba has neither 16-bit float. Kernels see their bits, and tell them apart by the sign.
_STAND_INS = {torch.bfloat16: torch.int16, torch.float16: torch.uint16}
_HUGE = 1 << 22  # from this many bytes, NumPy asks the system for huge pages
_FRESH = 1 << 25  # from this many, the C library never reuses freed memory
_LINE = 64


def empty(shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    """Like `torch.empty`, but large tensors lie on huge pages, which fault several times faster."""
    size = math.prod(shape) * dtype.itemsize
    if size < _HUGE:
        return torch.empty(shape, dtype=dtype, device="cpu")
    return _aligned(np.empty(size + _LINE, np.uint8), shape, dtype)


def is_fresh(shape: tuple[int, ...], dtype: torch.dtype) -> bool:
    """Whether such a tensor comes straight from the system, so that its zeros cost nothing."""
    return math.prod(shape) * dtype.itemsize >= _FRESH


def zeros(shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    """Like `empty`, but zero."""
    if not is_fresh(shape, dtype):
        return empty(shape, dtype).zero_()
    return _aligned(np.zeros(math.prod(shape) * dtype.itemsize + _LINE, np.uint8), shape, dtype)


def _aligned(raw: np.ndarray, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    start = -raw.ctypes.data % _LINE
    storage = torch.from_numpy(raw[start : start + len(raw) - _LINE]).untyped_storage()
    # Not a view: autograd forbids in-place changes to a view made inside a custom function.
    out = torch.empty(0, dtype=dtype, device="cpu")
    return out.set_(storage, 0, shape)  # type: ignore[call-overload]


def array(tensor: Tensor) -> np.ndarray:
    """The tensor's own memory."""
    if tensor.dtype in _STAND_INS:
        tensor = tensor.detach().view(_STAND_INS[tensor.dtype])
    return tensor.numpy(force=True)


def optional(tensor: Tensor | None) -> np.ndarray | None:
    return None if tensor is None else array(tensor)


def rows(matrix: Tensor) -> np.ndarray:
    """A matrix for vector loads, copied only if the elements of a row are not adjacent."""
    if matrix.stride(1) != 1 and matrix.size(1) > 1:
        matrix = empty(matrix.shape, matrix.dtype).copy_(matrix.detach())
    return array(matrix)
