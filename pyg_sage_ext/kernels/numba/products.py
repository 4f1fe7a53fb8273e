"""Choosing the quickest way to a matrix product."""

import torch
from torch import Tensor

from pyg_sage_ext.kernels.numba.gemm import product
from pyg_sage_ext.kernels.numba.jit import HAS_AVX512, IS_AMD
from pyg_sage_ext.kernels.numba.memory import empty, is_fresh
from pyg_sage_ext.kernels.numba.outer_sums import is_mostly_zero, skipping_zeros
from pyg_sage_ext.kernels.numba.threads import thread_count

# Only there does torch's product, which is MKL's, leave much of the processor unused.
_IS_AMD_AVX512 = IS_AMD and HAS_AVX512
_LEAST_ROWS = 96  # per thread, each of which copies all of `b`
_LEAST_WIDTH = 32
_PIECE = 1 << 23  # bytes
_PIECE_ROWS = 2048  # per thread; each piece's gradient of a weight is added to the total


def piece_rows(h: Tensor) -> int:
    """All rows in 16 bits, where each piece's sum would be rounded."""
    if h.element_size() < 4 or not is_fresh(h.shape, h.dtype):
        return h.size(0)
    return max(_PIECE // (h.size(1) * h.element_size()), _PIECE_ROWS * max(thread_count(), 2))


def matmul(a: Tensor, b: Tensor, out: Tensor | None, adds: bool = True) -> Tensor:
    """What does not fit is for torch to refuse."""
    if out is None:
        if is_mostly_zero(a.t(), b):
            return skipping_zeros(a.t(), b)
        out, adds = empty((a.size(0), b.size(1)), a.dtype), False
    if (
        _IS_AMD_AVX512
        and a.dtype == b.dtype == out.dtype == torch.float32
        and a.size(0) >= _LEAST_ROWS * thread_count()
        and min(b.shape) >= _LEAST_WIDTH
        and (a.size(1), *out.shape) == (b.size(0), a.size(0), b.size(1))
    ):
        product(a, b, out, adds)
        return out
    return out.addmm_(a, b) if adds else torch.mm(a, b, out=out)
