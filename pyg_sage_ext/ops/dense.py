"""The dense half of a layer: a sum of matrix multiplications, a bias and a tail, in one pass."""

import contextlib
import threading
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from pyg_sage_ext.kernels.interface import KeyedTail, LayerNorm, accumulator
from pyg_sage_ext.kernels.scatter import activate
from pyg_sage_ext.ops.backend import backend_name, kernels, needs_plain_torch
from pyg_sage_ext.ops.features import as_adjacency, is_sparse
from pyg_sage_ext.ops.fused_dense import fused_dense
from pyg_sage_ext.ops.generators import generator_for
from pyg_sage_ext.ops.reduce import reduce_rows

# Below this many outputs, on the CPU, a Python backward costs more than fusing saves.
_FEW = 1 << 16


class Tail(NamedTuple):
    """What follows a matrix multiplication and its bias, in this order."""

    norm: LayerNorm | None = None
    act: str | None = None  # "relu", "gelu" or "gelu_tanh"
    normalize: bool = False  # to an L2 norm of 1
    dropout: float = 0.0
    residual: Tensor | None = None  # added last, and left unchanged


NO_TAIL = Tail()
STEPS = range(len(Tail._fields))


def steps_of(tail: Tail) -> list[int]:
    """The places of the fields that do something."""
    return [step for step in STEPS if isinstance(tail[step], Tensor) or tail[step]]


def draw_key() -> int:
    """The key of a dropout mask. The CPU's generator is read without waiting for any device."""
    return int(torch.randint(2**63 - 1, (), device="cpu", generator=generator_for("cpu")))


class _Keys(threading.local):
    def __init__(self) -> None:
        self.supply: Callable[[], int | Tensor] = draw_key


_keys = _Keys()


@contextlib.contextmanager
def keys_from(supply: Callable[[], int | Tensor]) -> Iterator[None]:
    """Have each fused dropout of this thread call `supply` in place of `draw_key`.

    A key that is a tensor is read by the kernels, forward and backward, whenever they run.
    """
    before, _keys.supply = _keys.supply, supply
    try:
        yield
    finally:
        _keys.supply = before


def compute_dtype(tensor: Tensor) -> torch.dtype:
    """The dtype in which a product with `tensor` is formed: autocast's, if that applies."""
    kind = "cpu" if tensor.is_cpu else tensor.device.type
    if tensor.dtype != torch.float64 and torch.is_autocast_enabled(kind):
        return torch.get_autocast_dtype(kind)
    return tensor.dtype


def dense(
    terms: list[tuple[Tensor, Tensor]],
    bias: Tensor | None = None,
    addend: Tensor | None = None,
    tail: Tail = NO_TAIL,
) -> Tensor:
    """``addend + sum(x @ weight.T for x, weight in terms) + bias``, then the `tail`.

    An `x` may be sparse. `addend` may be overwritten, so nothing else may need it.
    """
    factors = []
    for x, weight in terms:
        dtype = compute_dtype(weight)
        if is_sparse(x):
            product = reduce_rows(weight.t(), as_adjacency(x), "sum", dtype)
            addend = product if addend is None else addend + product
        else:
            factors += [x, weight] if dtype == weight.dtype else [x.to(dtype), weight.to(dtype)]
    return _finished(factors, bias, addend, tail, overwrites=True)


def side_by_side(left: Tensor, right: Tensor) -> Tensor:
    """Two weights as the halves of one matrix."""
    if left.is_cuda and left.shape == right.shape:
        return _SideBySide.apply(left, right)
    return torch.cat([left, right], dim=1)


class _SideBySide(torch.autograd.Function):
    """One launch makes both gradients contiguous. After ``cat``, autograd would copy each."""

    @staticmethod
    def forward(ctx: Any, left: Tensor, right: Tensor) -> Tensor:
        return torch.cat([left, right], dim=1)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        return grad.unflatten(1, (2, grad.size(1) // 2)).transpose(0, 1).contiguous().unbind()


def fused_tail(x: Tensor, tail: Tail, bias: Tensor | None = None) -> Tensor:
    """The `tail` of ``x + bias`` in one pass, as `dense` computes it, but leaving `x` unchanged."""
    is_fit = steps_of(tail) and x.is_floating_point() and x.dim() == 2 and not is_sparse(x)
    if not is_fit or needs_plain_torch(x):
        return apply_tail(_plain([], bias, x), tail)
    return _finished([], bias, x, tail, overwrites=False)


def _finished(
    factors: list[Tensor], bias: Tensor | None, addend: Tensor | None, tail: Tail, overwrites: bool
) -> Tensor:
    if not _worth_fusing(factors, bias, addend, tail.dropout):
        return apply_tail(_plain(factors, bias, addend), tail)
    first, shape = _product(factors, addend)
    dtype, residual = _tail_dtype(tail, first, shape), tail.residual
    if dtype is None and residual is not None:
        return _finished(factors, bias, addend, tail._replace(residual=None), overwrites) + residual
    if dtype is None:
        out = (
            fused_dense(factors, bias, addend, KeyedTail(), None, first.dtype)
            if overwrites
            else _plain([], bias, first)
        )
        return apply_tail(out, tail)
    key = _keys.supply() if tail.dropout else 0
    keyed = KeyedTail(tail.norm, tail.act, tail.normalize, tail.dropout, key)
    return fused_dense(factors, bias, addend, keyed, residual, dtype, overwrites)


def apply_tail(out: Tensor, tail: Tail) -> Tensor:
    """`tail` by torch's own operations, with torch's dropout masks."""
    if tail.norm is not None:
        weight, shift, eps = tail.norm
        if eps is None:
            assert weight is not None and shift is not None
            out = torch.addcmul(shift, out, weight).to(out.dtype)
        else:
            out = F.layer_norm(out, out.shape[-1:], weight, shift, eps)
    out = activate(out, tail.act)
    out = F.normalize(out, dim=-1) if tail.normalize else out
    out = F.dropout(out, tail.dropout) if tail.dropout else out
    return out if tail.residual is None else out + tail.residual


def _product(factors: list[Tensor], addend: Tensor | None) -> tuple[Tensor, tuple[int, int]]:
    """A tensor with the dtype and device of the sum of products, and the shape of that sum."""
    if addend is None:
        return factors[0], (factors[0].size(0), factors[1].size(0))
    return addend, (addend.size(0), addend.size(-1))


def _worth_fusing(
    factors: list[Tensor], bias: Tensor | None, addend: Tensor | None, dropout: float
) -> bool:
    if torch.compiler.is_compiling() or not 0 <= dropout < 1:
        return False
    first, (count, width) = _product(factors, addend)
    is_small = not dropout and count * width < _FEW
    if is_small and not kernels(backend_name(first.device)).offers.small_tails:
        return False
    # Anything else is left to torch to broadcast, promote or refuse.
    if bias is not None and bias.shape != (width,):
        return False
    return first.dim() == 2 and all(
        x.dim() == 2 and (x.size(0), weight.size(0), x.dtype) == (count, width, first.dtype)
        for x, weight in zip(factors[::2], factors[1::2], strict=True)
    )


def _tail_dtype(tail: Tail, first: Tensor, shape: tuple[int, int]) -> torch.dtype | None:
    """The dtype of `apply_tail` on such a product. None where the kernels cannot stand in."""
    dtype, sums = first.dtype, accumulator(first.dtype)
    is_cast = dtype != torch.float64 and torch.is_autocast_enabled(first.device.type)
    if tail.normalize and is_cast:  # autocast has its own rule for the length's dtype
        return None
    if tail.norm is not None:
        is_scaling = tail.norm.eps is None  # which keeps the dtype, as a batch norm does
        allowed = (dtype, sums) if is_cast or is_scaling else (dtype,)
        for vector in (tail.norm.weight, tail.norm.bias):
            if vector is not None and not (
                vector.shape == shape[1:] and vector.dtype in allowed and _is_beside(vector, first)
            ):
                return None
        dtype = sums if is_cast and not (first.is_cpu or is_scaling) else dtype  # as autocast does
    if (residual := tail.residual) is None:
        return dtype
    fits = residual.shape == shape and residual.is_floating_point() and _is_beside(residual, first)
    if not fits or accumulator(residual.dtype) != sums:
        return None
    return torch.promote_types(dtype, residual.dtype)


def _is_beside(tensor: Tensor, first: Tensor) -> bool:
    return tensor.device == first.device and not is_sparse(tensor)


def _plain(factors: list[Tensor], bias: Tensor | None, out: Tensor | None) -> Tensor:
    for place in range(0, len(factors), 2):
        x, weight = factors[place], factors[place + 1]
        if out is not None and bias is None and x.dim() == out.dim() == 2:
            out = torch.addmm(out, x, weight.t())
        else:
            product, bias = F.linear(x, weight, bias), None
            out = product if out is None else out + product
    assert out is not None
    return out if bias is None else out + bias.to(out.dtype)
