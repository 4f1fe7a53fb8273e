"""Functions of each element alone."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from pyg_sage_ext.nn.deferred import nodes
from pyg_sage_ext.nn.deferred.dispatch import Call, rule
from pyg_sage_ext.nn.deferred.tensor import Deferred, tensors_in
from pyg_sage_ext.nn.stages import GELUS
from pyg_sage_ext.ops.dense import Tail


@rule("""abs neg negative sign exp expm1 log log1p log2 log10 sqrt rsqrt square reciprocal sin cos
tanh sigmoid logit erf floor ceil round clamp clip clamp_min clamp_max nan_to_num isnan isinf
isfinite clone sub subtract mul multiply div divide true_divide truediv pow maximum minimum lerp
addcmul addcdiv masked_fill eq ne lt le gt ge logical_and logical_or logical_not leaky_relu elu selu
celu silu mish relu6 softplus softsign hardtanh hardswish hardsigmoid logsigmoid tanhshrink
__rsub__ __rdiv__ __rtruediv__ __pow__ __rpow__ __neg__ __invert__ __and__ __or__ __eq__""")
def elementwise(call: Call, *args: Any, **kwargs: Any) -> Any:
    """Broadcasting aligns the last axes, so only the operands with the most have rows."""
    operands = [(tensor, call.node(tensor)) for tensor in tensors_in((args, kwargs))]
    ndim = max(node.ndim for _, node in operands)
    counts = {node.count for _, node in operands if node.ndim == ndim}
    count = next(iter(counts - {1}), 1)
    by_row = [tensor for tensor, node in operands if (node.ndim, node.count) == (ndim, count)]
    if counts - {1, count} or not any(isinstance(tensor, Deferred) for tensor in by_row):
        return None
    return call.by_row(*by_row)


@rule("where", torch, Tensor)
def _where(call: Call, a: Any, b: Any, c: Any) -> Any:
    return elementwise(call, a, b, c)


@rule("prelu")
def _prelu(call: Call, x: Tensor, weight: Tensor) -> Any:
    return call.by_row(x) if call.node(x).ndim > 1 else None


@rule("add")
def _add(call: Call, a: Any, b: Any, **kwargs: Any) -> Any:
    if isinstance(a, Tensor) and isinstance(b, Tensor) and not kwargs:
        x, y = call.node(a), call.node(b)
        if x.count == y.count and x.ndim == y.ndim == 2:
            return call.trace.defer(nodes.Sum([x, y]))
    return elementwise(call, a, b, **kwargs)


@rule("relu")
def _relu(call: Call, x: Tensor) -> Any:
    return call.tailed(x, Tail(act="relu")) if call.node(x).ndim == 2 else call.by_row(x)


@rule("gelu", F)
def _gelu(call: Call, x: Tensor, *, approximate: str = "none") -> Any:
    if call.node(x).ndim == 2 and approximate in GELUS:
        return call.tailed(x, Tail(act=GELUS[approximate]))
    return call.by_row(x)


@rule("dropout", F)
def _dropout(call: Call, x: Tensor, p: Any = 0.5, training: bool = True) -> Any:
    if not isinstance(p, int | float) or not 0 <= p <= 1:
        return None
    if not (training and p):
        return x
    if call.node(x).ndim == 2:
        return call.tailed(x, Tail(dropout=p))
    if (out := call.by_row(x)) is not None:
        call.node(out).is_repeatable = False
    return out
