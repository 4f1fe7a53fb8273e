"""What a tensor is, which takes none of its rows, and conversions."""

from typing import Any

import torch
from torch import Tensor

from pyg_sage_ext.nn.deferred.dispatch import Call, rule
from pyg_sage_ext.nn.deferred.nodes import RowWise
from pyg_sage_ext.nn.deferred.tensor import Deferred, mapped


@rule("dim ndim ndimension", Tensor)
def _ndim(call: Call, x: Tensor) -> int:
    return call.node(x).ndim


@rule("size shape", Tensor)
def size(call: Call, x: Tensor, dim: Any = None) -> Any:
    node = call.node(x)
    if dim in (0, -node.ndim):
        return node.count
    shape = torch.Size([node.count, *node.sample().shape[1:]])
    return shape if dim is None else shape[dim]


@rule("__len__", Tensor)
def _len(call: Call, x: Tensor) -> int:
    return call.node(x).count


@rule("numel nelement")
def _numel(call: Call, x: Tensor) -> int:
    return size(call, x).numel()


@rule("dtype device layout is_cuda is_cpu is_meta is_sparse is_nested requires_grad", Tensor)
@rule("is_floating_point is_complex element_size new_zeros new_ones new_full new_empty new_tensor")
def _as_its_sample(call: Call, x: Tensor, *args: Any, **kwargs: Any) -> Any:
    return call.func(call.node(x).sample(), *call.real(args), **call.real(kwargs))


@rule("zeros_like ones_like full_like empty_like rand_like randn_like", torch)
def _like(call: Call, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    like = call.node(x).sample().new_empty(size(call, x))
    return call.func(like, *call.real(args), **call.real(kwargs))


@rule("to type_as float double half bfloat16 long int bool cpu cuda", Tensor)
def _converted(call: Call, x: Tensor, *args: Any, **kwargs: Any) -> Any:
    func, node = call.func, call.node(x)
    args, kwargs = mapped(lambda like: call.node(like).sample(), (args, kwargs), Deferred)
    if not isinstance(x, Deferred):
        return func(x, *args, **kwargs)
    if func(node.sample(), *args, **kwargs) is node.sample():
        return x
    return call.trace.defer(RowWise(lambda rows: func(rows, *args, **kwargs), [node]))
