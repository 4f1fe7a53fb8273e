"""Functions within each row: matrix multiplications, norms and reductions."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from pyg_sage_ext.nn.deferred import nodes
from pyg_sage_ext.nn.deferred.dispatch import Call, name_of, rule
from pyg_sage_ext.nn.deferred.layers import Conv
from pyg_sage_ext.nn.deferred.nodes import Node, RowWise
from pyg_sage_ext.nn.deferred.rules.elements import elementwise
from pyg_sage_ext.nn.deferred.tensor import Deferred
from pyg_sage_ext.ops.dense import LayerNorm, Tail


@rule("linear", F)
def _linear(call: Call, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Any:
    node = call.node(x)
    if not isinstance(x, Deferred) or node.ndim < 2:
        return None
    weight, bias = call.real((weight, bias))
    if node.ndim == weight.dim() == 2 and (bias is None or bias.shape == weight.shape[:1]):
        return call.trace.defer(nodes.Linear(node, weight, bias), [weight, bias])
    return (
        None
        if node.is_sparse() or (bias is not None and bias.dim() > 1)
        else call.by_row(x, ndim=node.ndim + weight.dim() - 2)
    )


@rule("matmul mm __matmul__", torch, Tensor)
def _matmul(call: Call, x: Tensor, other: Tensor) -> Any:
    ndim, other_ndim = call.node(x).ndim, call.node(other).ndim
    if not isinstance(x, Deferred) or ndim < 2 or other_ndim not in (1, 2):
        return None
    return call.by_row(x, ndim=ndim + other_ndim - 2)


@rule("embedding", F)
def _embedding(
    call: Call,
    x: Tensor,
    weight: Tensor,
    *,
    max_norm: Any = None,
    scale_grad_by_freq: bool = False,
    **_: Any,
) -> Any:
    if max_norm is not None or scale_grad_by_freq:
        return None
    return call.by_row(x, ndim=call.node(x).ndim + 1)


@rule("layer_norm", F)
def _layer_norm(
    call: Call, x: Tensor, shape: Any, weight: Any = None, bias: Any = None, eps: float = 1e-5
) -> Any:
    node = call.node(x)
    if len(shape) >= node.ndim:
        return None
    if node.ndim == 2 and weight is not None and weight.shape == tuple(shape):
        weight, bias = call.real((weight, bias))
        return call.tailed(x, Tail(norm=LayerNorm(weight, bias, eps)), [weight, bias])
    return call.by_row(x)


@rule("rms_norm", F)
def _rms_norm(call: Call, x: Tensor, shape: Any, *_: Any, **__: Any) -> Any:
    return call.by_row(x) if len(shape) < call.node(x).ndim else None


@rule("group_norm", F)
def _group_norm(call: Call, x: Tensor, *_: Any, **__: Any) -> Any:
    return call.by_row(x) if call.node(x).ndim > 1 else None


@rule("softmax log_softmax cumsum")
@rule("glu", F)
def _along(call: Call, x: Tensor, dim: Any = None, *_: Any, **__: Any) -> Any:
    return call.by_row(x) if call.spares_rows(x, dim) else None


@rule("normalize", F)
def _normalize(call: Call, x: Tensor, p: Any = 2.0, dim: Any = 1, eps: float = 1e-12) -> Any:
    if not call.spares_rows(x, dim):
        return None
    if (call.node(x).ndim, p, eps) == (2, 2, 1e-12):
        return call.tailed(x, Tail(normalize=True))
    return call.by_row(x)


@rule("sum mean prod amax amin argmax argmin logsumexp any all", torch, Tensor)
def _reduced(
    call: Call, x: Tensor, dim: Any = None, keepdim: bool = False, *, dtype: Any = None
) -> Any:
    node = call.node(x)
    if _is_stack(node, dim, keepdim) and dtype is None:
        are_layers = all(isinstance(each, Conv | nodes.Linear) for each in node.inputs)
        if call.func in (torch.sum, Tensor.sum) and are_layers and len(node.inputs) > 1:
            return call.trace.defer(nodes.Sum(node.inputs))
        return _over_stack(call, node, None)
    if not call.spares_rows(x, dim):
        return None
    return call.by_row(x, ndim=node.ndim - (0 if keepdim else 1 if type(dim) is int else len(dim)))


@rule("std var", torch, Tensor)
def _spread(
    call: Call,
    x: Tensor,
    dim: Any = None,
    *,
    keepdim: bool = False,
    unbiased: Any = None,
    correction: Any = None,
) -> Any:
    return _reduced(call, x, dim, keepdim) if call.spares_rows(x, dim) else None


@rule("norm", torch, Tensor)
@rule("norm vector_norm", torch.linalg)
def _norm(
    call: Call,
    x: Tensor,
    p: Any = None,
    dim: Any = None,
    keepdim: bool = False,
    *,
    ord: Any = None,
    dtype: Any = None,
) -> Any:
    return _reduced(call, x, dim, keepdim) if call.spares_rows(x, dim) else None


@rule("max min", torch, Tensor)
def _extreme(call: Call, x: Tensor, dim: Any = None, keepdim: bool = False) -> Any:
    node = call.node(x)
    if isinstance(dim, Tensor):
        return elementwise(call, x, dim)
    both: list[Deferred | None]
    if _is_stack(node, dim, keepdim):
        both = [_over_stack(call, node, pick) for pick in range(2)]
    elif call.spares_rows(x, dim):
        both = [call.by_row(x, ndim=node.ndim - (not keepdim), pick=pick) for pick in range(2)]
    else:
        return None
    return getattr(torch.return_types, name_of(call.func))(both)


def _is_stack(node: Node, dim: Any, keepdim: bool) -> bool:
    is_open = isinstance(node, nodes.Stacked) and not node.is_computed()
    return is_open and type(dim) is int and dim == 0 and not keepdim


def _over_stack(call: Call, stack: Node, pick: int | None) -> Deferred:
    function, _ = call.bound([call.args[0]], pick)
    return call.trace.defer(RowWise(lambda *rows: function(torch.stack(rows)), stack.inputs))


@rule("cosine_similarity")
def _cosine(call: Call, a: Tensor, b: Tensor, dim: int = 1, eps: float = 1e-8) -> Any:
    ndim = call.node(a).ndim
    is_paired = call.node(b).ndim == ndim and call.spares_rows(a, dim)
    return call.by_row(a, b, ndim=ndim - 1) if is_paired else None
