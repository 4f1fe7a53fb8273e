"""Choosing the quickest way to a matrix product."""

import torch
from torch import Tensor

from pyg_sage_ext.kernels.numba.gemm import product
from pyg_sage_ext.kernels.numba.memory import empty
from pyg_sage_ext.kernels.numba.outer_sums import is_mostly_zero, skipping_zeros
from pyg_sage_ext.kernels.numba.simd import HAS_AVX512, IS_AMD
from pyg_sage_ext.kernels.numba.threads import thread_count

# Only there does torch's product, which is MKL's, leave much of the processor unused.
_IS_AMD_AVX512 = IS_AMD and HAS_AVX512
_LEAST_ROWS = 96  # per thread, each of which copies all of `b`
_LEAST_WIDTH = 32


def matmul(a: Tensor, b: Tensor, add_to: Tensor | None) -> Tensor:
    if add_to is not None:
        return multiply(a, b, add_to, adds=True)
    if is_mostly_zero(a.t(), b):
        return skipping_zeros(a.t(), b)
    return multiply(a, b, empty((a.size(0), b.size(1)), a.dtype))


def multiply(a: Tensor, b: Tensor, out: Tensor, adds: bool = False) -> Tensor:
    """Write or add ``a @ b`` to the contiguous `out`. What does not fit is for torch to refuse."""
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
