"""Reducing the rows of a matrix over an `Adjacency`, with gradients of any order."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from pyg_sage_ext.kernels.interface import accumulator
from pyg_sage_ext.ops.adjacency import Adjacency
from pyg_sage_ext.ops.backend import backend_name, is_mapped, kernels
from pyg_sage_ext.ops.edge_list import EdgeList

REDUCTIONS = ("sum", "mean", "max", "min")
GATHER_COST = 16  # gathering an element takes about as long as this many multiply-adds


def reduce_rows(
    x: Tensor, adjacency: Adjacency, reduce: str, dtype: torch.dtype | None = None
) -> Tensor:
    """[..., sources, width] to [..., targets, width], in `dtype` if that is given."""
    if x.dim() > 2:
        x = x.movedim(-2, 0)
        out = reduce_rows(x.flatten(1), adjacency, reduce, dtype)
        return out.unflatten(1, x.shape[1:]).movedim(0, -2).contiguous()
    if type(adjacency) is EdgeList and dtype in (None, x.dtype) and adjacency.suits(x):
        return adjacency.reduce(x, reduce)
    dtype, sums = dtype or x.dtype, accumulator(x.dtype)
    if accumulator(dtype) != sums:
        return reduce_rows(x, adjacency, reduce, sums).to(dtype)
    weight = None if adjacency.weight is None else adjacency.weight.to(sums).contiguous()
    backend = backend_name(x.device)
    learns = torch.is_grad_enabled() and (
        x.requires_grad or (weight is not None and weight.requires_grad)
    )
    keep_winner = learns and reduce in ("max", "min")
    arguments = (x, adjacency.rowptr, adjacency.col, weight, reduce, dtype, keep_winner)
    if torch.compiler.is_compiling():
        return _reduce_op(*arguments, backend)[0]
    if not learns:
        return kernels(backend).reduce_rows(*arguments, adjacency.longest)[0]
    return _Partial.apply(_Form(adjacency, reduce, dtype, backend), _OUT, x, weight, None)


def edge_dots(x: Tensor, y: Tensor, adjacency: Adjacency) -> Tensor:
    """For each edge, the dot product of its source's row of `x` and its target's row of `y`."""
    form = _Form(adjacency, "sum", y.dtype, backend_name(x.device))
    return _Partial.apply(form, _WEIGHT, x, None, y, None)


def _spread(
    grad: Tensor,
    edges: Adjacency,
    weight: Tensor | None,
    mean: bool,
    winner: Tensor | None,
    backend: str,
) -> Tensor:
    """The gradient for x."""
    launchers = kernels(backend)
    if winner is not None and launchers.offers.winners:
        return launchers.spread_winners(
            grad, edges.rowptr, edges.col, edges.num_sources, weight, winner
        )
    return launchers.spread_rows(
        grad, edges.rowptr, edges.transposed(backend), weight, mean, winner
    )


# With the winners fixed, ``(out * grad).sum()`` is linear in each of x, weight and grad. Its three
# partial derivatives are the three kernels, so a derivative of any one of them is another of them.
_X, _WEIGHT, _OUT = range(3)


class _Form(NamedTuple):
    adjacency: Adjacency
    reduce: str
    dtype: torch.dtype
    backend: str

    def partial(
        self, wanted: int, x: Any, weight: Any, grad: Any, winner: Tensor | None
    ) -> tuple[Tensor, Tensor | None]:
        """The derivative for the `wanted` one of x, weight and grad, and the winners."""
        launchers, mean = kernels(self.backend), self.reduce == "mean"
        rowptr, col = self.adjacency.rowptr, self.adjacency.col
        if wanted == _X:
            return _spread(grad, self.adjacency, weight, mean, winner, self.backend), winner
        if wanted == _WEIGHT:
            return launchers.edge_dots(x, grad, rowptr, col, mean, winner), winner
        if winner is None:
            picks = self.reduce in ("max", "min")
            options = (self.reduce, self.dtype, picks, self.adjacency.longest)
            return launchers.reduce_rows(x, rowptr, col, weight, *options)
        if col.size(0) == 0:
            return x.new_zeros(winner.shape, dtype=self.dtype), winner
        edge = winner.clamp(min=0)
        out = x.gather(0, col[edge].long()) * (1 if weight is None else weight[edge])
        return out.masked_fill(winner < 0, 0).to(self.dtype), winner


class _Partial(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, form: _Form, wanted: int, x: Any, weight: Any, grad: Any, winner: Any = None
    ) -> Tensor:
        out, winner = form.partial(wanted, x, weight, grad, winner)
        ctx.form, ctx.wanted = form, wanted
        for_x, for_weight, for_grad = ctx.needs_input_grad[2:5]
        ctx.save_for_backward(
            x if for_weight or for_grad else None,
            weight if for_x or for_grad else None,
            grad if for_x or for_weight else None,
            winner,
        )
        return out

    @staticmethod
    def backward(ctx: Any, incoming: Tensor) -> Any:
        *factors, winner = ctx.saved_tensors
        factors[ctx.wanted] = incoming.contiguous() if ctx.wanted == _WEIGHT else incoming
        grads = [None] * len(ctx.needs_input_grad)
        for wanted in (_X, _WEIGHT, _OUT):
            if not ctx.needs_input_grad[2 + wanted]:
                continue
            others = [None if slot == wanted else factors[slot] for slot in range(3)]
            if is_mapped(incoming):
                plain = ctx.form._replace(backend="scatter")
                grads[2 + wanted] = plain.partial(wanted, *others, winner)[0]
            elif torch.is_grad_enabled():
                grads[2 + wanted] = _Partial.apply(ctx.form, wanted, *others, winner)
            else:
                grads[2 + wanted] = ctx.form.partial(wanted, *others, winner)[0]
        return tuple(grads)


# The compiler cannot look inside a Function that calls kernels, so it gets registered operators.
# They cost more per call and differentiate only once, which is why eager mode does not use them.


@torch.library.custom_op("pyg_sage_ext::reduce_rows", mutates_args=())
def _reduce_op(
    x: Tensor,
    rowptr: Tensor,
    col: Tensor,
    weight: Tensor | None,
    reduce: str,
    dtype: torch.dtype,
    keep_winner: bool,
    backend: str,
) -> tuple[Tensor, Tensor]:
    out, winner = kernels(backend).reduce_rows(x, rowptr, col, weight, reduce, dtype, keep_winner)
    return out, col.new_empty(0) if winner is None else winner


@_reduce_op.register_fake
def _(
    x: Tensor,
    rowptr: Tensor,
    col: Tensor,
    weight: Tensor | None,
    reduce: str,
    dtype: torch.dtype,
    keep_winner: bool,
    backend: str,
) -> tuple[Tensor, Tensor]:
    shape = (rowptr.size(0) - 1, x.size(1))
    return x.new_empty(shape, dtype=dtype), col.new_empty(shape if keep_winner else 0)


@torch.library.custom_op("pyg_sage_ext::spread_rows", mutates_args=())
def _spread_op(
    grad: Tensor,
    rowptr: Tensor,
    col: Tensor,
    num_sources: int,
    weight: Tensor | None,
    mean: bool,
    winner: Tensor | None,
    backend: str,
) -> Tensor:
    return _spread(grad, Adjacency(rowptr, col, num_sources), weight, mean, winner, backend)


@_spread_op.register_fake
def _(grad: Tensor, rowptr: Tensor, col: Tensor, num_sources: int, *_: Any) -> Tensor:
    return grad.new_empty(num_sources, grad.size(1))


@torch.library.custom_op("pyg_sage_ext::edge_dots", mutates_args=())
def _dots_op(
    x: Tensor,
    grad: Tensor,
    rowptr: Tensor,
    col: Tensor,
    mean: bool,
    winner: Tensor | None,
    backend: str,
) -> Tensor:
    return kernels(backend).edge_dots(x, grad, rowptr, col, mean, winner)


@_dots_op.register_fake
def _(x: Tensor, grad: Tensor, rowptr: Tensor, col: Tensor, *_: Any) -> Tensor:
    return x.new_empty(col.size(0), dtype=accumulator(x.dtype))


def _save(ctx: Any, inputs: Any, output: Any) -> None:
    x, rowptr, col, weight, reduce, _, keep_winner, ctx.backend = inputs
    ctx.mean, ctx.num_sources = reduce == "mean", x.size(0)
    for_weight = weight is not None and weight.requires_grad
    winner = output[1] if keep_winner else None
    ctx.save_for_backward(x if for_weight else None, rowptr, col, weight, winner)


def _backward(ctx: Any, grad: Tensor, _: Any) -> Any:
    x, rowptr, col, weight, winner = ctx.saved_tensors
    grad_x = grad_weight = None
    rest = (ctx.mean, winner, ctx.backend)
    if ctx.needs_input_grad[0]:
        grad_x = _spread_op(grad, rowptr, col, ctx.num_sources, weight, *rest)
    if x is not None:
        grad_weight = _dots_op(x, grad, rowptr, col, *rest)
    return grad_x, None, None, grad_weight, None, None, None, None


_reduce_op.register_autograd(_backward, setup_context=_save)
