"""The backward pass of a large layer's dense half, some rows at a time.

Taken whole, the gradient before the epilogue would be one more buffer of the output's size, and
often the step's largest.
"""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from pyg_sage_ext.kernels.interface import Epilogue
from pyg_sage_ext.kernels.numba.epilogue import finish_backward
from pyg_sage_ext.kernels.numba.memory import empty, is_fresh
from pyg_sage_ext.kernels.numba.products import matmul, multiply

_PIECE = 1 << 23  # bytes
_LEAST_ROWS = 4096  # each piece's gradient of a weight is added to the total


def suits_pieces(grad: Tensor) -> bool:
    """Not in 16 bits, where each piece's sum would be rounded."""
    return grad.element_size() >= 4 and is_fresh(grad.shape, grad.dtype)


def backward_in_pieces(
    grad: Tensor, out: Any, norm: Any, epilogue: Epilogue, factors: Sequence[Tensor | None]
) -> tuple[Tensor, list[Tensor | None]]:
    """The gradients of the bias and of `factors`, which are x, weight, x, weight and so on.

    A factor that is None is one whose partner needs no gradient.
    """
    count, width = grad.shape
    terms = list(zip(factors[::2], factors[1::2], strict=True))
    grads: list[Any] = []
    for x, weight in terms:
        grads.append(None if weight is None else empty((count, weight.size(1)), grad.dtype))
        grads.append(None if x is None else grad.new_zeros(width, x.size(1)))
    grad_bias = grad.new_zeros(width)
    size = max(_PIECE // (width * grad.element_size()), _LEAST_ROWS)
    for first in range(0, count, size):
        rows = slice(first, first + size)
        # The mask counts rows from the key's low half.
        key = epilogue.key >> 32 << 32 | (epilogue.key + first) & 0xFFFFFFFF
        outs, norms = (None if tensor is None else tensor[rows] for tensor in (out, norm))
        piece, sums = finish_backward(grad[rows], outs, norms, epilogue._replace(key=key))
        grad_bias += sums
        for (x, weight), grad_x, grad_weight in zip(terms, grads[::2], grads[1::2], strict=True):
            if weight is not None:
                multiply(piece, weight, grad_x[rows])
            if x is not None:
                grad_weight += matmul(piece.t(), x[rows], None)
    return grad_bias, grads
