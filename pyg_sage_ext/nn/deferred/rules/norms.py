"""Norms whose statistics are taken over all rows: a batch norm, and PyG's default ``LayerNorm``.

The statistics are taken at once, so that the running ones change when the plain call's do. What
is left is a scale and a shift for each column, which is deferred like any other tail.
"""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch.nn.functional as F
import torch_geometric.nn as pyg
from torch import Tensor

from pyg_sage_ext.kernels.interface import LayerNorm, accumulator
from pyg_sage_ext.nn.deferred.dispatch import Call, rule
from pyg_sage_ext.nn.deferred.layers import MODULE_RULES
from pyg_sage_ext.nn.deferred.nodes import BatchNormed, Known, Node
from pyg_sage_ext.nn.deferred.rules.leaves import Extended, split_at_leaves
from pyg_sage_ext.nn.deferred.tensor import Deferred
from pyg_sage_ext.nn.internals import is_unhooked
from pyg_sage_ext.ops.dense import Tail
from pyg_sage_ext.ops.moments import Affine, Moments, measured
from pyg_sage_ext.ops.pending import Pending

if TYPE_CHECKING:
    from pyg_sage_ext.nn.deferred.trace import Trace

Norm = Callable[[Moments], Affine]  # it may also update running statistics
_LAYER_NORM = pyg.LayerNorm.forward


class Scaled(Node):
    """A norm of rows that are all computed."""

    is_repeatable = is_row_wise = True

    def __init__(self, x: Node, affine: Affine) -> None:
        super().__init__([x], x.count, 2)
        self.affine = affine

    def compute(self, count: int, inputs: list[Any]) -> Pending:
        return self.affine.of(inputs[0].first(count))


class KeptRows(BatchNormed):
    """`BatchNormed`, with the scale and the shift as the first step of a tail."""

    def __init__(self, norm: Norm, x: Node) -> None:
        super().__init__(norm, [x])  # type: ignore[arg-type]
        self.norm = norm

    def compute(self, count: int, inputs: list[Any]) -> Pending:
        h, moments = measured(inputs[0].first(*self.needs(count)))
        return self.norm(moments).of(h if count == len(h) else h[:count])


def _normed(trace: "Trace", x: Deferred, norm: Norm, eps: float, reason: str) -> Deferred:
    """`norm` of `x`, given the moments of all its rows."""
    if (split := split_at_leaves(trace, x, reason)) is not None:
        head, moments = measured(split.head)
        if (found := split.leaves.moments_with(moments, eps)) is not None:
            return Extended(split.inputs, split, head, split.leaves, norm(found)).deferred(trace)
    h, moments = measured(trace.real(x, reason))
    affine = norm(moments)
    return trace.defer(Scaled(Known(h, x._sage_node.origin), affine), [h, *affine])


def _fits(x: Tensor, node: Node, vectors: tuple[Tensor | None, ...]) -> bool:
    """Whether `x` is a matrix, with an entry in each of the `vectors` for each column."""
    if not isinstance(x, Deferred) or node.ndim != 2 or node.is_sparse():
        return False
    like = node.sample()
    dtypes = like.dtype, accumulator(like.dtype)
    return like.is_floating_point() and all(
        (each.shape, each.device) == (like.shape[1:], like.device) and each.dtype in dtypes
        for each in vectors
        if each is not None
    )


def _is_worth_measuring(node: Node) -> bool:
    """On a GPU, torch's own norm takes one launch where this takes dozens."""
    return node.count > 1 and node.sample().is_cpu and node.sample().size(1) > 0


@rule("batch_norm", F)
def _batch_norm(
    call: Call,
    x: Tensor,
    mean: Any,
    variance: Any,
    weight: Any = None,
    bias: Any = None,
    training: bool = False,
    momentum: Any = 0.1,
    eps: float = 1e-5,
) -> Any:
    node, trace = call.node(x), call.trace
    vectors = mean, variance, weight, bias = call.real((mean, variance, weight, bias))
    if node.ndim < 2 or (mean is None) != (variance is None) or not (training or mean is not None):
        return None

    def affine(center: Tensor, spread: Tensor) -> Affine:
        scale = (spread + eps).rsqrt()
        return Affine(center, scale if weight is None else scale * weight, bias)

    def norm(moments: Moments) -> Affine:
        if mean is not None:
            unbiased = moments.variance.detach() * (moments.size / (moments.size - 1))
            for running, found in (mean, moments.mean.detach()), (variance, unbiased):
                # Without a new version, as in torch, whose earlier calls have saved the tensor.
                running.data.copy_(running * (1 - momentum) + found * momentum)
        return affine(moments.mean, moments.variance)

    fits = _fits(x, node, vectors) and eps > 0
    if not training and fits:
        trace.guard.before_read([mean, variance])
        center, scale, _ = affine(mean, variance.to(accumulator(variance.dtype)))
        shift = -center * scale if bias is None else bias - center * scale
        return call.tailed(x, Tail(norm=LayerNorm(scale, shift, None)))
    if not training:
        return call.by_row(x)
    fits = fits and _is_worth_measuring(node)
    if trace.keeps_rows and fits:
        return trace.defer(KeptRows(norm, node), [weight, bias])
    if trace.keeps_rows:
        return trace.defer(BatchNormed(call.bound([x])[0], [node]), [weight, bias])
    return _normed(trace, x, norm, eps, "batch_norm") if fits else None  # type: ignore[arg-type]


def _graph_norm(
    trace: "Trace", module: Any, x: Any, batch: Any = None, batch_size: Any = None
) -> Any:
    """PyG's ``LayerNorm`` over a whole batch, which has one mean and one variance."""
    is_stock = is_unhooked(module) and type(module).forward is _LAYER_NORM
    if not (is_stock and module.mode == "graph" and batch is None and isinstance(x, Deferred)):
        return None
    node, weight, bias, eps = x._sage_node, module.weight, module.bias, module.eps
    if not (_fits(x, node, (weight, bias)) and _is_worth_measuring(node)):
        return None
    is_affine = weight is not None and bias is not None
    if is_affine and weight.dtype != node.sample().dtype:
        return None  # which widens the result

    def norm(moments: Moments) -> Affine:
        mean = moments.mean.mean().expand_as(moments.mean)
        variance = (moments.variance + (moments.mean - mean).square()).mean()
        is_flat = variance == 0  # where torch's standard deviation has the gradient 0
        deviation = variance.masked_fill(is_flat, 1).sqrt().masked_fill(is_flat, 0)
        scale = (1 / (deviation + eps)).expand_as(moments.mean)
        return Affine(mean, scale * weight, bias) if is_affine else Affine(mean, scale, None)

    return _normed(trace, x, norm, eps**2, trace.report.label(module))


MODULE_RULES[pyg.LayerNorm] = _graph_norm
