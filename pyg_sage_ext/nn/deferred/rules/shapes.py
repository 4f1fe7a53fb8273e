"""Joining, cutting and reshaping."""

import math
from typing import Any

import torch
from torch import Tensor

from pyg_sage_ext.nn.deferred import nodes
from pyg_sage_ext.nn.deferred.dispatch import Call, rule
from pyg_sage_ext.nn.deferred.rules.queries import size
from pyg_sage_ext.nn.deferred.tensor import Deferred


@rule("cat concat concatenate", torch)
def _cat(call: Call, parts: Any, dim: Any = 0) -> Any:
    is_even = len({call.node(part).ndim for part in parts}) == 1
    return call.by_row(*parts) if is_even and call.spares_rows(parts[0], dim) else None


@rule("stack", torch)
def _stack(call: Call, parts: Any, dim: Any = 0) -> Any:
    inputs = [call.node(part) for part in parts]
    if len({(node.count, node.ndim) for node in inputs}) != 1 or not inputs[0].ndim:
        return None
    if dim == 0:
        return call.trace.defer(nodes.Stacked(inputs))
    return (
        call.by_row(*parts, ndim=inputs[0].ndim + 1) if call.spares_rows(parts[0], dim, 1) else None
    )


@rule("detach contiguous")
def _same(call: Call, x: Tensor) -> Any:
    return call.aliasing(x, call.by_row(x))


@rule("view reshape")
def _reshaped(call: Call, x: Tensor, *shape: Any) -> Any:
    shape = tuple(shape[0]) if len(shape) == 1 and isinstance(shape[0], tuple | list) else shape
    if not shape or not all(type(each) is int for each in shape):
        return None
    (count, *old), (rows, *new) = size(call, x), shape
    if rows == count and new.count(-1) == 1 and math.prod(new):
        new[new.index(-1)] = math.prod(old) // -math.prod(new)
    if rows not in (count, -1) or min(new, default=1) < 1 or math.prod(new) != math.prod(old):
        return None
    return call.view(x, lambda part: part.reshape(len(part), *new), len(shape))


@rule("flatten")
def _flatten(call: Call, x: Tensor, start_dim: Any = 0, end_dim: Any = -1) -> Any:
    return _measured(call, x) if call.spares_rows(x, [start_dim, end_dim]) else None


@rule("unsqueeze")
def _unsqueeze(call: Call, x: Tensor, dim: Any) -> Any:
    return _measured(call, x) if call.spares_rows(x, dim, 1) else None


@rule("squeeze")
def _squeeze(call: Call, x: Tensor, dim: Any = None) -> Any:
    if dim is None and call.node(x).count != 1:
        return _reshaped(call, x, -1, *(each for each in size(call, x)[1:] if each != 1))
    return _measured(call, x) if call.spares_rows(x, dim) else None


@rule("transpose")
def _transpose(call: Call, x: Tensor, dim0: Any, dim1: Any) -> Any:
    return _measured(call, x) if call.spares_rows(x, [dim0, dim1]) else None


@rule("chunk split")
def _pieces(call: Call, x: Tensor, sizes: Any, dim: Any = 0) -> Any:
    if isinstance(sizes, Tensor) or not call.spares_rows(x, dim):
        return None
    count = len(call.func(call.node(x).sample(), sizes, dim))
    return tuple(call.aliasing(x, call.by_row(x, pick=pick)) for pick in range(count))


def _measured(call: Call, x: Tensor) -> Any:
    """A view within each row, whose number of dimensions is found by trying it."""
    function, _ = call.bound([x])
    return call.view(x, function, function(call.node(x).sample()).dim())


@rule("__getitem__", Tensor)
def _indexed(call: Call, x: Tensor, index: Any) -> Any:
    node = call.node(x)
    if isinstance(index, Tensor):
        return _picked(call, x, 0, index)
    head, *rest = index if isinstance(index, tuple) and index else [index]
    parts = [part for each in [head, *rest] for part in _ends(each)]
    if not all(part is None or part is ... or type(part) is int for part in parts):
        return None
    if head is ... and sum(each is not None for each in rest) < node.ndim:
        return _measured(call, x)
    if not isinstance(head, slice) or head.start not in (None, 0) or head.step not in (None, 1):
        return None
    if head.stop is None:
        return _measured(call, x)
    prefix = _narrow(call, x, 0, 0, len(range(node.count)[head]))
    return prefix[(slice(None), *rest)] if rest else prefix


def _ends(index: Any) -> list[Any]:
    return [index.start, index.stop, index.step] if isinstance(index, slice) else [index]


@rule("narrow")
def _narrow(call: Call, x: Tensor, dim: Any, start: Any, length: Any) -> Any:
    node = call.node(x)
    if not type(dim) is type(start) is type(length) is int:
        return None
    if dim in (0, -node.ndim) and start == 0 and 0 <= length <= node.count:
        return call.aliasing(x, call.trace.defer(nodes.Prefix(node, length)))
    return _measured(call, x) if call.spares_rows(x, dim) else None


@rule("index_select")
def _picked(call: Call, x: Tensor, dim: Any, index: Tensor) -> Any:
    node, places = call.node(x), call.node(index)
    if dim not in (0, -node.ndim) or not node.ndim or not places.ndim:
        return None
    if places.sample().dtype not in (torch.int64, torch.int32):
        return None
    if not isinstance(x, Deferred):  # a table of embeddings, read by node id
        return call.by_row(index, ndim=node.ndim + places.ndim - 1)
    index = call.real(index)
    origin = places.origin or call.trace.origins.of_picked(index)
    return call.trace.defer(nodes.Picked(node, index, origin), [index])
