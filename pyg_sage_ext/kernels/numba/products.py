"""Choosing the quickest way to a matrix product."""

import torch
from torch import Tensor

from pyg_sage_ext.kernels.numba.gemm import product
from pyg_sage_ext.kernels.numba.jit import HAS_AVX2, HAS_AVX512, IS_AMD
from pyg_sage_ext.kernels.numba.memory import empty, is_fresh
from pyg_sage_ext.kernels.numba.outer_sums import is_mostly_zero, skipping_zeros
from pyg_sage_ext.kernels.numba.threads import thread_count

# Only there does torch's product, which is MKL's, leave much of the processor unused.
_IS_AMD_AVX512 = IS_AMD and HAS_AVX512
_IS_AMD_AVX2 = IS_AMD and HAS_AVX2
_LEAST_ROWS = 96  # per thread, each of which copies all of `b`
_LEAST_ROWS_AVX2 = 4096  # where the gain is a sixth, and only once `a` has outgrown the cache
_LEAST_WIDTH = 32
_GRAIN, _LEAST_GRAINS = 256, 16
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
    dtype = a.dtype
    if (dtype, dtype, a.size(1), *out.shape) != (b.dtype, out.dtype, len(b), len(a), b.size(1)):
        return _by_torch(a, b, out, adds)
    if dtype == torch.bfloat16 and max(a.shape) >= _LEAST_GRAINS * _GRAIN:
        return _in_recurring_shapes(a, b, out, adds)
    if dtype == torch.float32 and min(b.shape) >= _LEAST_WIDTH and _is_ours_faster(a):
        product(a, b, out, adds)
        return out
    return _by_torch(a, b, out, adds)


def _is_ours_faster(a: Tensor) -> bool:
    if _IS_AMD_AVX512:
        return len(a) >= _LEAST_ROWS * thread_count()
    is_long = _IS_AMD_AVX2 and len(a) >= _LEAST_ROWS_AVX2 * thread_count()
    return is_long and a.size(1) >= 4 * _LEAST_WIDTH and a.stride(1) == 1


def _by_torch(a: Tensor, b: Tensor, out: Tensor, adds: bool) -> Tensor:
    return out.addmm_(a, b) if adds else torch.mm(a, b, out=out)


def _in_recurring_shapes(a: Tensor, b: Tensor, out: Tensor, adds: bool) -> Tensor:
    """Split the batch's nodes into whole grains and one padded grain.

    Torch multiplies bfloat16 with oneDNN, which compiles and keeps a kernel for each new shape,
    and every sampled batch has a new number of nodes.
    """
    whole, rest = max(a.shape) // _GRAIN * _GRAIN, max(a.shape) % _GRAIN
    if len(a) >= len(b):
        _by_torch(a[:whole], b, out[:whole], adds)
        out[whole:] = _by_torch(_grain(a[whole:]), b, _grain(out[whole:]), adds)[:rest]
        return out
    _by_torch(_grain(a.t()[whole:]).t(), _grain(b[whole:]), out, adds)  # a weight's gradient
    return out.addmm_(a[:, :whole], b[:whole])


def _grain(rows: Tensor) -> Tensor:
    return torch.nn.functional.pad(rows, (0, 0, 0, _GRAIN - len(rows)))
