"""Matrix multiplications and a tail on a backend's kernels, with gradients of any order.

One matrix is saved for the tail at most. A ReLU's mask is read from the output, which then
takes the product's place. Any other tail keeps the product, and is computed again from that.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor

from pyg_sage_ext.kernels import scatter
from pyg_sage_ext.kernels.interface import Backend, KeyedTail, LayerNorm
from pyg_sage_ext.ops.backend import backend_name, is_mapped, kernels

# The places of the inputs of `_Dense`. The factors are x, weight, x, weight and so on.
_ADDEND, _RESIDUAL, _BIAS, _FACTORS = 1, 2, 3, 6


class _Form(NamedTuple):
    """All of a call that is not a differentiable tensor."""

    tail: KeyedTail
    dtype: torch.dtype
    backend: str
    learns: bool
    overwrites: bool


def fused_dense(
    factors: list[Tensor],
    bias: Tensor | None,
    addend: Tensor | None,
    tail: KeyedTail,
    residual: Tensor | None,
    dtype: torch.dtype,
    overwrites: bool = True,
) -> Tensor:
    """`ops.dense.dense` for arguments that fit each other. The result has `dtype`.

    Unless it `overwrites` the addend, there are no factors.
    """
    first = factors[0] if addend is None else addend
    bias = None if bias is None else bias.to(first.dtype)
    if addend is not None:
        # Autograd lets no function with two outputs overwrite a view.
        copies = (overwrites and addend._is_view()) or not addend.is_contiguous()
        addend = addend.clone(memory_format=torch.contiguous_format) if copies else addend
    weight = shift = None
    if tail.norm is not None:
        weight, shift, eps = tail.norm
        tail = tail._replace(norm=LayerNorm(None, None, eps))
    form = _Form(tail, dtype, backend_name(first.device), torch.is_grad_enabled(), overwrites)
    return _Dense.apply(form, addend, residual, bias, weight, shift, *factors)[0]


def _with_norm(tail: KeyedTail, weight: Tensor | None, shift: Tensor | None) -> KeyedTail:
    if tail.norm is None:
        return tail
    return tail._replace(norm=LayerNorm(weight, shift, tail.norm.eps))


class _Dense(torch.autograd.Function):
    """A product that is kept is a second output, so that backward can itself be differentiated."""

    @staticmethod
    def forward(ctx: Any, form: _Form, *inputs: Any) -> tuple[Tensor, Tensor | None]:
        addend, residual, bias, weight, shift, *factors = inputs
        launchers, tail, h = kernels(form.backend), form.tail, addend
        for x, matrix in zip(factors[::2], factors[1::2], strict=True):
            h = launchers.matmul(x, matrix.t(), h)
        shows_mask = tail.act == "relu" and residual is None
        keeps = tail.norm is not None or tail.normalize or (tail.act and not shows_mask)
        keeps = keeps and form.learns and any(ctx.needs_input_grad)
        is_apart = keeps or form.dtype != h.dtype or not form.overwrites
        out = launchers.empty(h.shape, form.dtype, h.device) if is_apart else h
        if is_apart or bias is not None or residual is not None or not tail.is_empty:
            full = _with_norm(tail, weight, shift)
            launchers.finish(h, bias, full, residual, out if is_apart else None)
        if addend is not None and (factors or not is_apart):
            ctx.mark_dirty(addend)
        ctx.form, ctx.dtype = form, h.dtype
        ctx.set_materialize_grads(False)
        saved = (h, bias) if keeps else (out if shows_mask else None, None)
        # Each factor is needed only for its partner's gradient.
        needs = ctx.needs_input_grad[_FACTORS:]
        partners = [factor if needs[place ^ 1] else None for place, factor in enumerate(factors)]
        ctx.save_for_backward(*saved, weight, shift, *partners)
        return out, h if factors and is_apart else None

    @staticmethod
    def backward(ctx: Any, grad: Any, grad_kept: Any) -> Any:
        h, bias, weight, shift, *factors = ctx.saved_tensors
        needs, tail = ctx.needs_input_grad, _with_norm(ctx.form.tail, weight, shift)
        if grad is None and grad_kept is None:
            return (None,) * len(needs)
        incoming = grad_kept if grad is None else grad
        is_plain = torch.is_grad_enabled() or is_mapped(incoming)
        launchers = cast(Backend, scatter) if is_plain else kernels(ctx.form.backend)
        sums: Any = None
        with torch.autocast(incoming.device.type, enabled=False):
            if grad is None:
                grad_h = incoming
            elif tail.is_empty:
                grad_h = grad.to(ctx.dtype)
                sums = [grad_h.sum(0)] if needs[_BIAS] else None
            else:
                h = grad.to(ctx.dtype) if h is None else h  # dropout alone reads no value of it
                may_split = launchers.offers.pieces and not needs[_ADDEND] and grad_kept is None
                if may_split and (size := launchers.piece_rows(h)) < grad.size(0):
                    sums, rest = _in_pieces(launchers, size, grad, h, bias, tail, factors)
                    return _needed(needs, None, grad, sums, rest)
                grad_h, sums = launchers.finish_backward(grad, h, bias, tail)
            if grad is not None and grad_kept is not None:
                grad_h = grad_h + grad_kept
            grad_h, rest = grad_h.contiguous(), [None] * len(factors)
            _multiply_back(launchers, grad_h, factors, slice(None), rest)
        return _needed(needs, grad_h, grad, sums, rest)


def _needed(
    needs: tuple[bool, ...], grad_h: Tensor | None, grad: Tensor | None, sums: Any, rest: list[Any]
) -> tuple[Tensor | None, ...]:
    """The gradients in the order of the inputs. Autograd casts each to its input's dtype."""
    vectors = [
        sums[row] if need and sums is not None else None
        for row, need in enumerate(needs[_BIAS:_FACTORS])
    ]
    matrices = (grad_h if needs[_ADDEND] else None, grad if needs[_RESIDUAL] else None)
    return None, *matrices, *vectors, *rest


def _multiply_back(
    launchers: Backend, piece: Tensor, factors: Sequence[Any], rows: slice, grads: list[Any]
) -> None:
    """Put into `grads` what the product's gradient at `rows` gives each of the `factors`.

    A factor that is None is one whose partner needs no gradient. Unless `rows` are all, `grads`
    holds a buffer for each x.
    """
    is_whole = rows == slice(None)
    for place in range(0, len(factors), 2):
        x, weight = factors[place : place + 2]
        if weight is not None and is_whole:
            grads[place] = launchers.matmul(piece, weight, None)
        elif weight is not None:
            launchers.matmul(piece, weight, grads[place][rows], False)
        if x is not None:
            share = launchers.matmul(piece.t(), x if is_whole else x[rows], None)
            grads[place + 1] = share if grads[place + 1] is None else grads[place + 1].add_(share)


def _in_pieces(
    launchers: Backend,
    size: int,
    grad: Tensor,
    h: Tensor,
    bias: Tensor | None,
    tail: KeyedTail,
    factors: Sequence[Any],
) -> tuple[Tensor | None, list[Any]]:
    """The gradients of the vectors and of the factors, taking `size` rows at a time.

    Whole, the product's gradient would be one more buffer of the output's size, and often the
    step's largest.
    """
    count, key, total = grad.size(0), int(tail.key), None
    grads: list[Any] = [None] * len(factors)
    grads[::2] = [
        None if weight is None else launchers.empty((count, weight.size(1)), h.dtype, h.device)
        for weight in factors[1::2]
    ]
    for first in range(0, count, size):
        rows = slice(first, first + size)
        # The mask counts rows from the key's low half.
        shifted = tail._replace(key=key >> 32 << 32 | (key + first) & 0xFFFFFFFF)
        piece, sums = launchers.finish_backward(grad[rows], h[rows], bias, shifted)
        total = sums if total is None else total.add_(sums)
        _multiply_back(launchers, piece, factors, rows, grads)
    return total, grads
