"""Pooling messages that join a source's row with an edge's features, with gradients of any order.

The kernels give the result and its first gradients with no tensor of edges by channels. All else
takes the route of `_unfused`, which is also their oracle.
"""

import itertools
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from pyg_sage_ext.kernels.interface import Joined, accumulator
from pyg_sage_ext.ops.adjacency import Adjacency
from pyg_sage_ext.ops.backend import backend_name, is_mapped, kernels, use_backend
from pyg_sage_ext.ops.per_edge import PerEdge
from pyg_sage_ext.ops.reduce import reduce_rows


def joined_rows(h: Tensor, edge_attr: Tensor, matrix: Tensor, adjacency: Adjacency) -> Tensor:
    """``h[source] + edge_attr @ matrix.T``, with a row for each edge."""
    return PerEdge(adjacency).of_sources(h) + F.linear(edge_attr, matrix)


def pool_rows(
    h: Tensor, edge_attr: Tensor, matrix: Tensor, adjacency: Adjacency, reduce: str
) -> Tensor:
    """`reduce_rows` of the messages ``relu(h[source] + edge_attr @ matrix.T)``."""
    if h.dim() > 2:
        outs = [pool_rows(each, edge_attr, matrix, adjacency, reduce) for each in h]
        return torch.stack(outs) if outs else _unfused(h, edge_attr, matrix, adjacency, reduce)
    if matrix.numel() == 0:  # the sum keeps it in the graph
        return reduce_rows((h + matrix.sum()).relu(), adjacency, reduce)
    if not _has_kernels(backend := backend_name(h.device)):
        return _unfused(h, edge_attr, matrix, adjacency, reduce)
    sums, weight = accumulator(h.dtype), adjacency.weight
    inputs = [h, edge_attr.to(sums).contiguous(), matrix.t().to(sums).contiguous()]
    weight = None if weight is None else weight.to(sums).contiguous()
    learns = torch.is_grad_enabled() and any(
        each is not None and each.requires_grad for each in (*inputs, weight)
    )
    keep_winner = learns and reduce in ("max", "min")
    if torch.compiler.is_compiling():
        edges = (adjacency.rowptr, adjacency.col)
        return _pool_op(*inputs, weight, *edges, reduce, keep_winner, backend)[0]
    return _Pool.apply(*inputs, weight, adjacency, reduce, keep_winner, backend)


@torch.compiler.assume_constant_result
def _has_kernels(backend: str) -> bool:
    return kernels(backend).offers.pools


def _unfused(
    h: Tensor, edge_attr: Tensor, matrix: Tensor, adjacency: Adjacency, reduce: str
) -> Tensor:
    sums = accumulator(h.dtype)
    with torch.autocast(h.device.type, enabled=False):
        messages = joined_rows(h.to(sums), edge_attr.to(sums), matrix.to(sums), adjacency).relu()
    return reduce_rows(messages, adjacency.over_edges(), reduce, h.dtype)


class _Pool(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> Tensor:
        *joined, weight, edges, reduce, keep_winner, backend = arguments
        out, winner = kernels(backend).pool_rows(
            Joined(*joined), edges.rowptr, edges.col, weight, reduce, keep_winner, edges.longest
        )
        ctx.form = edges, reduce, backend
        ctx.save_for_backward(*joined, weight, winner)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        (*inputs, winner), (edges, reduce, backend) = ctx.saved_tensors, ctx.form
        needs, launchers = ctx.needs_input_grad, kernels(backend)
        if torch.is_grad_enabled() or is_mapped(grad):
            with use_backend(backend):
                return _again(grad, inputs, edges, reduce, needs)
        grads: list[Any] = [None] * len(needs)
        given = (grad, Joined(*inputs[:3]), edges.rowptr, edges.col)
        rest = (inputs[3], reduce == "mean", winner)
        if needs[0] or needs[2]:
            grads[0], grads[2] = launchers.spread_pooled(*given, edges.transposed(backend), *rest)
        if needs[1] or needs[3]:
            grads[1], grads[3] = launchers.pooled_dots(*given, *rest)
        return tuple(each if need else None for each, need in zip(grads, needs, strict=True))


def _again(
    grad: Tensor, inputs: list[Any], edges: Adjacency, reduce: str, needs: tuple[bool, ...]
) -> tuple[Any, ...]:
    """The gradients by way of `_unfused`, which can be differentiated or mapped."""
    with torch.enable_grad():
        # Through views, so that each derivative stays partial where one input came from another.
        inputs = [None if tensor is None else tensor.view_as(tensor) for tensor in inputs]
        edges = Adjacency(edges.rowptr, edges.col, edges.num_sources, inputs[3])
        out = _unfused(inputs[0], inputs[1], inputs[2].t(), edges, reduce)
    wanted = list(itertools.compress(inputs, needs))
    found = iter(torch.autograd.grad(out, wanted, grad, create_graph=torch.is_grad_enabled()))
    return tuple(next(found) if need else None for need in needs)


# For the compiler, as in `reduce`.


@torch.library.custom_op("pyg_sage_ext::pool_rows", mutates_args=())
def _pool_op(
    h: Tensor,
    edge_attr: Tensor,
    matrix: Tensor,
    weight: Tensor | None,
    rowptr: Tensor,
    col: Tensor,
    reduce: str,
    keep_winner: bool,
    backend: str,
) -> tuple[Tensor, Tensor]:
    joined = Joined(h, edge_attr.contiguous(), matrix.contiguous())
    out, winner = kernels(backend).pool_rows(joined, rowptr, col, weight, reduce, keep_winner)
    return out, col.new_empty(0) if winner is None else winner


@_pool_op.register_fake
def _(h: Tensor, *arguments: Any) -> tuple[Tensor, Tensor]:
    rowptr, col, _, keep_winner, _ = arguments[3:]
    shape = (rowptr.size(0) - 1, h.size(1))
    return h.new_empty(shape), col.new_empty(shape if keep_winner else 0)


@torch.library.custom_op("pyg_sage_ext::pool_gradients", mutates_args=())
def _gradients_op(
    grad: Tensor,
    h: Tensor,
    edge_attr: Tensor,
    matrix: Tensor,
    weight: Tensor | None,
    rowptr: Tensor,
    col: Tensor,
    winner: Tensor | None,
    mean: bool,
    for_edges: bool,
    backend: str,
) -> tuple[Tensor, Tensor]:
    """The gradients for `edge_attr` and `weight` if `for_edges`, else for `h` and `matrix`."""
    launchers, joined = kernels(backend), Joined(h, edge_attr.contiguous(), matrix.contiguous())
    given, rest = (grad, joined, rowptr, col), (weight, mean, winner)
    if for_edges:
        return launchers.pooled_dots(*given, *rest)
    return launchers.spread_pooled(*given, launchers.transpose(rowptr, col, h.size(0)), *rest)


@_gradients_op.register_fake
def _(grad: Tensor, h: Tensor, edge_attr: Tensor, matrix: Tensor, *rest: Any) -> Any:
    if rest[-2]:
        return matrix.new_empty(edge_attr.shape), matrix.new_empty(edge_attr.size(0))
    return grad.new_empty(h.shape), matrix.new_empty(matrix.shape)


def _save(ctx: Any, inputs: Any, output: Any) -> None:
    *tensors, reduce, keep_winner, ctx.backend = inputs
    ctx.mean = reduce == "mean"
    ctx.save_for_backward(*tensors, output[1] if keep_winner else None)


def _backward(ctx: Any, grad: Tensor, _: Any) -> Any:
    needs, given = ctx.needs_input_grad, (grad, *ctx.saved_tensors, ctx.mean)
    grads: list[Any] = [None] * len(needs)
    if needs[0] or needs[2]:
        grads[0], grads[2] = _gradients_op(*given, False, ctx.backend)
    if needs[1] or needs[3]:
        grads[1], grads[3] = _gradients_op(*given, True, ctx.backend)
    return tuple(each if need else None for each, need in zip(grads, needs, strict=True))


_pool_op.register_autograd(_backward, setup_context=_save)
