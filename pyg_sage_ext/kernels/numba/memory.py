"""Tensors as the arrays that kernels take, and memory that is quick to touch.

Every tensor keeps memory of torch's own. `Tensor.numpy` would mark a user's storage as not
resizable for good, and so is a storage that NumPy allocated. Reversible layers and FSDP free
tensors by resizing their storage.
"""

import ctypes
import math
import mmap
import sys
from typing import Any

import numba
import numpy as np
import torch
from numba.extending import intrinsic
from torch import Tensor

from pyg_sage_ext.kernels.numba.jit import inline

# Numba has neither 16-bit float. Kernels see their bits, and tell them apart by the sign.
_DTYPES: dict[torch.dtype, np.dtype] = {
    torch.bfloat16: np.dtype("int16"),
    torch.float16: np.dtype("uint16"),
} | {
    getattr(torch, name): np.dtype(name)
    for name in ("float32", "float64", "int8", "int16", "int32", "int64", "uint8", "bool")
}
_HUGE = 1 << 22  # from this many bytes, huge pages pay
_FRESH = 1 << 25  # from this many, the C library by default never reuses freed memory
_LIBC = ctypes.CDLL(None) if sys.platform == "linux" else None
_CPU = torch.device("cpu")


def _pages(tensor: Tensor) -> tuple[int, int]:
    """The range of a new tensor's bytes that fills whole pages."""
    start = -tensor.data_ptr() % mmap.PAGESIZE
    return start, start + (tensor.nbytes - start) // mmap.PAGESIZE * mmap.PAGESIZE


def _advise(tensor: Tensor, advice: str) -> bool:
    if _LIBC is None or not hasattr(mmap, advice):
        return False
    start, end = _pages(tensor)
    span = ctypes.c_void_p(tensor.data_ptr() + start), ctypes.c_size_t(end - start)
    return end > start and _LIBC.madvise(*span, getattr(mmap, advice)) == 0


def _is_untouched(tensor: Tensor) -> bool:
    """Judged by one page in the middle."""
    middle = (tensor.data_ptr() + tensor.nbytes // 2) // mmap.PAGESIZE * mmap.PAGESIZE
    state = ctypes.c_ubyte(1)
    if _LIBC is not None:
        _LIBC.mincore(ctypes.c_void_p(middle), ctypes.c_size_t(1), ctypes.byref(state))
    return not state.value & 1


def empty(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device = _CPU) -> Tensor:
    """Like `torch.empty`, but large tensors lie on huge pages, which fault several times faster."""
    out = torch.empty(shape, dtype=dtype, device=device)
    if out.nbytes >= _HUGE:
        _advise(out, "MADV_HUGEPAGE")
    return out


def is_fresh(shape: tuple[int, ...], dtype: torch.dtype) -> bool:
    """Whether such a tensor comes straight from the system, so that its zeros cost nothing."""
    return math.prod(shape) * dtype.itemsize >= _FRESH


def zeros(shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    """Like `empty`, but zero. Fresh pages take no memory until they are written."""
    out = empty(shape, dtype)
    # Only the advice makes sure that pages read as zero. For pages in use, writing is quicker.
    if not (is_fresh(shape, dtype) and _is_untouched(out) and _advise(out, "MADV_DONTNEED")):
        return out.zero_()
    (start, end), raw = _pages(out), out.view(-1).view(torch.uint8)
    raw[:start], raw[end:] = 0, 0
    return out


def packed(tensor: Tensor) -> Tensor:
    """`tensor`, or a copy if its values do not lie in order in the host's memory.

    Torch has tensors that only stand for zeros, or for the negative of their memory.
    """
    if tensor.is_contiguous() and tensor.is_cpu and tensor.data_ptr() and not tensor.is_neg():
        return tensor
    return empty(tensor.shape, tensor.dtype).copy_(tensor.detach())


@intrinsic
def _pointer(typing: Any, address: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.inttoptr(values[0], context.get_value_type(numba.types.voidptr))

    return numba.types.voidptr(address), generate


@inline
def at(address: int, shape: tuple[int, int], sample: Any) -> Any:
    """In a kernel, the `packed` tensor at `address`, which has the dtype of the array `sample`."""
    return numba.carray(_pointer(address), shape, sample.dtype)


class _Window(ctypes.c_char * (sys.maxsize // 2)):  # type: ignore[misc]
    """The memory from a tensor's first element on. It keeps that tensor alive."""

    __slots__ = ("owner",)


def array(tensor: Tensor) -> np.ndarray:
    """A CPU tensor's own memory. The array must not outlive a resizing of the tensor."""
    address, dtype = tensor.data_ptr(), _DTYPES[tensor.dtype]
    if not address or tensor.is_neg() or not tensor.is_cpu:
        return array(packed(tensor)) if tensor.numel() else np.empty(tensor.shape, dtype)
    window = _Window.from_address(address)
    window.owner = tensor
    if tensor.is_contiguous():
        return np.ndarray(tensor.shape, dtype, window)
    strides = [stride * dtype.itemsize for stride in tensor.stride()]
    return np.ndarray(tensor.shape, dtype, window, 0, strides)


def optional(tensor: Tensor | None) -> np.ndarray | None:
    return None if tensor is None else array(tensor)


def rows(matrix: Tensor) -> np.ndarray:
    """A matrix for vector loads, copied only if the elements of a row are not adjacent."""
    if matrix.stride(1) != 1 and matrix.size(1) > 1:
        matrix = packed(matrix)
    return array(matrix)
