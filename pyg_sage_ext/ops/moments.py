"""The statistics of a norm that mixes rows, with gradients of any order.

Most rows of a sampled batch are leaves: no edge leads to them, so a layer's output for them is
``x @ weight.T + bias``. The statistics of those outputs follow from the mean and the covariance
of `x`, so the outputs need not be computed for the sake of a norm.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from pyg_sage_ext.kernels import scatter
from pyg_sage_ext.kernels.interface import KeyedTail, LayerNorm, accumulator
from pyg_sage_ext.ops.backend import backend_name, is_mapped, kernels
from pyg_sage_ext.ops.dense import Tail
from pyg_sage_ext.ops.features import take_rows
from pyg_sage_ext.ops.pending import Pending
from pyg_sage_ext.ops.reduce import GATHER_COST

_SAMPLE = 32  # rows that give a rough centre, which keeps a large mean out of the products
_MOST_CANCELLED = 16  # a variance may be this many times smaller than its terms: four bits lost


class Moments(NamedTuple):
    """Each column's mean and biased variance over `size` rows."""

    size: int
    mean: Tensor
    variance: Tensor

    def pooled(self, other: "Moments") -> "Moments":
        """Those of both sets of rows together."""
        size = self.size + other.size
        share, gap = other.size / size, other.mean - self.mean
        within = self.variance * (1 - share) + other.variance * share
        return Moments(size, self.mean + gap * share, within + gap * gap * (share * (1 - share)))


class Affine(NamedTuple):
    """``(h - mean) * scale + shift``, which is what a norm does once it has its statistics."""

    mean: Tensor
    scale: Tensor
    shift: Tensor | None

    def of(self, h: Tensor, bias: Tensor | None = None) -> Pending:
        """That of ``h + bias``, as the first step of a tail. `h` is left unchanged."""
        mean = self.mean if bias is None else self.mean - bias
        # Subtracting first keeps a large mean out of the sums that give the scale's gradient.
        center = mean.detach().to(h.dtype)
        rest = (center - mean) * self.scale
        norm = LayerNorm(self.scale, rest if self.shift is None else rest + self.shift, None)
        return Pending([], -center, h, Tail(norm=norm), is_shared=True)


def measured(h: Tensor) -> tuple[Tensor, Moments]:
    """`h` and its moments. Go on with this `h`, and one pass gives the gradient of both uses."""
    h, mean, variance = _Measured.apply(h)
    return h, Moments(h.size(0), mean, variance)


class _Measured(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, h: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        mean, variance = kernels(backend_name(h.device)).column_moments(h)
        ctx.save_for_backward(h, mean)
        ctx.set_materialize_grads(False)
        return h.view_as(h), mean, variance

    @staticmethod
    def backward(ctx: Any, grad: Any, grad_mean: Any, grad_variance: Any) -> Any:
        h, mean = ctx.saved_tensors
        slope = torch.zeros_like(mean) if grad_variance is None else grad_variance * (2 / len(h))
        constant = torch.zeros_like(mean) if grad_mean is None else grad_mean / len(h)
        if (launchers := _launchers(slope, constant, grad)) is scatter:
            out = torch.addcmul(constant, h - mean, slope)
            return out if grad is None else out + grad
        out = launchers.empty(h.shape, h.dtype, h.device)
        launchers.finish(
            h.contiguous(), -mean, KeyedTail(LayerNorm(slope, constant, None)), grad, out
        )
        return out


class Leaves(NamedTuple):
    """The rows ``x[start:] @ weight.T + bias``. Slicing `x` here spares its gradient a copy.

    If some are `picked`, they are ``x[picked] @ weight.T + bias``, and `x` has no gradient.
    """

    x: Tensor
    start: int
    picked: Tensor | None
    weight: Tensor
    bias: Tensor | None

    def moments_with(self, others: Moments | None, eps: float) -> Moments | None:
        """The moments of these rows and the `others`, without computing these.

        None where that would cost more time or more precision than computing them. The answer
        depends on the values, so this is for the host.
        """
        weight = self.weight
        size = len(self.x) - self.start if self.picked is None else len(self.picked)
        (after, before), learns = weight.shape, self.x.requires_grad and torch.is_grad_enabled()
        # In multiply-adds: half the products, then three multiplications in float64.
        cost = before * before * (size * (0.6 + learns) + 6 * after)
        if cost > size * after * (before * (2 + learns) + 2 * GATHER_COST):
            return None
        mean, covariance, squares = _Covariance.apply(self.x, self.start, self.picked)
        wide = weight.double()
        mean, variance = wide @ mean, ((wide @ covariance) * wide).sum(1)
        mean = mean if self.bias is None else mean + self.bias
        found = Moments(size, mean.to(weight.dtype), variance.clamp(min=0).to(weight.dtype))
        found = found if others is None else others.pooled(found)
        terms = wide.detach().square() @ squares * (size / found.size)
        return found if bool((terms <= _MOST_CANCELLED * (found.variance + eps)).all()) else None

    def after(self, head: Tensor, count: int) -> Tensor:
        """The first `count` rows of `head` followed by these, all less the bias."""
        end = self.start + count - len(head)
        if self.picked is None:
            x = self.x if end == len(self.x) else self.x[:end]
        else:
            x = take_rows(self.x, self.picked[:end]).to(self.weight.dtype)
        return _Appended.apply(head, x, self.start, self.weight, self.bias)


class _Covariance(torch.autograd.Function):
    """The leaves' mean and covariance in float64, and the mean squares behind them."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, start: int, index: Tensor | None) -> tuple[Tensor, ...]:
        rows, size = x[start:], len(x) - start if index is None else len(index)
        every = slice(None, None, -(-size // _SAMPLE))
        sample = rows[every] if index is None else rows[index[every]]
        pivot = sample.to(accumulator(x.dtype)).median(0).values
        total, products = kernels(backend_name(x.device)).column_products(rows, index, pivot)
        offset, products = total / size, products / size
        mean, squares = offset + pivot, products.diagonal().clone()
        ctx.start = start
        ctx.save_for_backward(x, mean)
        ctx.mark_non_differentiable(squares)
        return mean, products - offset.outer(offset), squares

    @staticmethod
    def backward(ctx: Any, grad_mean: Tensor, grad: Tensor, _: Any) -> Any:
        (x, mean), start = ctx.saved_tensors, ctx.start
        slopes = (grad + grad.t()) / (len(x) - start)
        constant = grad_mean / (len(x) - start) - slopes @ mean
        return _below(start, x[start:], slopes.to(x.dtype), constant.to(x.dtype)), None, None


class _Appended(torch.autograd.Function):
    """``cat([head - bias, x[start:] @ weight.T])``, with the product written in its place."""

    @staticmethod
    def forward(ctx: Any, head: Tensor, x: Tensor, start: int, weight: Tensor, bias: Any) -> Tensor:
        launchers, size = kernels(backend_name(x.device)), len(head)
        out = launchers.empty((size + len(x) - start, len(weight)), x.dtype, x.device)
        torch.sub(head, 0 if bias is None else bias, out=out[:size])
        launchers.matmul(x[start:], weight.t(), out[size:], False)
        ctx.size, ctx.start = size, start
        ctx.save_for_backward(x, weight)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        (x, weight), rest = ctx.saved_tensors, grad[ctx.size :]
        grad_x = _below(ctx.start, rest, weight, None) if ctx.needs_input_grad[1] else None
        grad_weight = None
        if ctx.needs_input_grad[3]:
            grad_weight = _launchers(rest).matmul(rest.t(), x[ctx.start :], None)
        grad_bias = -grad[: ctx.size].sum(0) if ctx.needs_input_grad[4] else None
        return grad[: ctx.size], grad_x, None, grad_weight, grad_bias


def _launchers(*grads: Any) -> Any:
    """Torch's own operations for a backward pass that is itself differentiated or mapped."""
    is_plain = torch.is_grad_enabled() or any(map(is_mapped, grads))
    return scatter if is_plain else kernels(backend_name(grads[0].device))


def _below(start: int, a: Tensor, b: Tensor, constant: Tensor | None) -> Tensor:
    """``a @ b + constant``, below `start` rows of zeros."""
    if (launchers := _launchers(a, b)) is scatter:
        product = a @ b if constant is None else a @ b + constant
        return torch.cat([product.new_zeros(start, b.size(1)), product])
    out = launchers.empty((start + len(a), b.size(1)), a.dtype, a.device)
    out[:start] = 0
    if constant is not None:
        out[start:] = constant
    launchers.matmul(a, b, out[start:], constant is not None)
    return out
