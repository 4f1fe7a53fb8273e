"""Which torch functions treat each row alone. A function without a rule gets all its rows.

A rule takes the `Call` and the function's own arguments. It returns the result, made of stand-ins,
or None where these arguments mix rows or are not understood.
"""

import functools
import inspect
import math
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any

import torch
import torch.nn.functional as F
from torch import Tensor

from pyg_sage_ext.nn.deferred import nodes
from pyg_sage_ext.nn.deferred.layers import Conv
from pyg_sage_ext.nn.deferred.nodes import Node, RowWise
from pyg_sage_ext.nn.deferred.tensor import Deferred, mapped, tensors_in
from pyg_sage_ext.nn.stages import GELUS
from pyg_sage_ext.ops.dense import LayerNorm, Tail

if TYPE_CHECKING:
    from pyg_sage_ext.nn.deferred.trace import Trace

Rule = Callable[..., Any]
_RULES: dict[Any, Rule] = {}
_OUT_OF_PLACE: dict[Any, Any] = {}
_PLAIN = (Tensor, torch.nn.Parameter)


def rule(names: str, *homes: Any) -> Callable[[Rule], Rule]:
    """Register for the functions and methods of these names, and for their in-place twins."""

    def register(function: Rule) -> Rule:
        for home in homes or (torch, Tensor, F):
            for name in names.split():
                if (func := getattr(home, name, None)) is None:
                    continue
                _RULES[func if callable(func) else func.__get__] = function
                for twin in (f"{name}_", f"__i{name}__"):
                    if hasattr(home, twin):
                        _OUT_OF_PLACE[getattr(home, twin)] = func
        return function

    return register


def name_of(func: Any) -> str:
    name = getattr(func, "__name__", str(func))
    return func.__self__.__name__ if name in ("__get__", "__set__") else name.strip("_")


def mutates(func: Any, kwargs: dict[str, Any]) -> bool:
    name = getattr(func, "__name__", "").partition(".")[0]
    if name.startswith("__"):
        return name in ("__set__", "__setitem__") or f"__{name[3:]}" in _OPERATORS
    return name.endswith("_") or bool(kwargs.get("inplace")) or kwargs.get("out") is not None


_OPERATORS = {
    f"__{name}__"
    for name in "add sub mul div truediv floordiv mod pow and or xor lshift rshift".split()  # noqa: SIM905
}


def apply(trace: "Trace", func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """The result of a call that needs no rows now, or else NotImplemented."""
    in_place = func in _OUT_OF_PLACE or bool(kwargs.get("inplace"))
    func = _OUT_OF_PLACE.get(func, func)
    kwargs = {key: value for key, value in kwargs.items() if key != "inplace"}
    function = _RULES.get(func)
    if function is None or not args or kwargs.pop("out", None) is not None:
        return NotImplemented
    if in_place and (not isinstance(args[0], Deferred) or args[0]._sage_node.is_aliased):
        return NotImplemented
    if not _accepts(function, len(args), tuple(kwargs)):
        return NotImplemented
    given = tensors_in((args, kwargs))
    for each in given:
        if isinstance(each, Deferred):
            node = each._sage_node
            if node.is_sparse() and function is not _linear:
                return NotImplemented
        elif type(each) not in _PLAIN or each.layout != torch.strided:
            return NotImplemented
    if isinstance(args[0], Deferred) and args[0]._sage_node.ndim == 0:
        return (
            NotImplemented
            if len(given) == 1 or in_place
            else _scalar_first(trace, func, args, kwargs)
        )
    result = function(Call(trace, func, args, kwargs), *args, **kwargs)
    if result is None:
        return NotImplemented
    return _written_back(trace, args[0], result, len(given)) if in_place else result


def _scalar_first(trace: "Trace", func: Any, args: Any, kwargs: Any) -> Any:
    args = (args[0]._sage_node.whole(), *args[1:])
    return apply(trace, func, args, kwargs)


@functools.cache
def _accepts(function: Rule, positional: int, keywords: tuple[str, ...]) -> bool:
    try:
        inspect.signature(function).bind(*range(positional + 1), **dict.fromkeys(keywords))
    except TypeError:
        return False
    return True


def _written_back(trace: "Trace", x: Deferred, result: Deferred, operands: int) -> Any:
    """Nothing shares the memory of `x`, so it may simply stand for the result from now on."""
    old, new = x._sage_node, result._sage_node
    if new is old:
        return x
    if (new.count, new.ndim) != (old.count, old.ndim) or new.is_aliased:
        return NotImplemented
    if operands > 1 or old.is_computed():
        before, after = old.sample(), new.sample()
        if before.shape != after.shape or not torch.can_cast(after.dtype, before.dtype):
            return NotImplemented
        if before.dtype != after.dtype:
            new = trace.defer(RowWise(lambda rows: rows.to(before.dtype), [new]))._sage_node
    x.become(new)
    return x


class Call:
    def __init__(self, trace: "Trace", func: Any, args: Any, kwargs: dict[str, Any]) -> None:
        self.trace, self.func, self.args, self.kwargs = trace, func, args, kwargs
        self.node = trace.node_of

    def real(self, value: Any) -> Any:
        return self.trace.real(value, name_of(self.func))

    def bound(self, by_row: list[Tensor], pick: int | None = None) -> tuple[Any, list[Tensor]]:
        """The call as a function of the rows of `by_row`, and the tensors that it reads whole."""
        places = {id(tensor): place for place, tensor in enumerate(by_row)}
        arguments = mapped(
            lambda t: _Slot(places[id(t)]) if id(t) in places else self.real(t),
            (self.args, self.kwargs),
        )
        func = self.func

        def function(*rows: Tensor) -> Tensor:
            args, kwargs = mapped(lambda slot: rows[slot.place], arguments, _Slot)
            return func(*args, **kwargs) if pick is None else func(*args, **kwargs)[pick]

        return function, tensors_in(arguments)

    def by_row(
        self, *by_row: Tensor, ndim: int | None = None, pick: int | None = None
    ) -> Deferred | None:
        """Put the call off. Each row of its result comes from that row of the tensors `by_row`."""
        inputs = [self.node(tensor) for tensor in by_row]
        if len({node.count for node in inputs}) != 1 or not all(node.ndim for node in inputs):
            return None
        # One tensor that is read both by row and whole, as in x @ x, is given away by its count.
        uses = [id(tensor) for tensor in tensors_in((self.args, self.kwargs))]
        if any(uses.count(id(t)) != sum(other is t for other in by_row) for t in by_row):
            return None
        function, reads = self.bound(list(by_row), pick)
        return self.trace.defer(RowWise(function, inputs, ndim), reads)

    def view(self, x: Tensor, function: Callable[[Tensor], Tensor], ndim: int) -> Deferred:
        return self.aliasing(x, self.trace.defer(RowWise(function, [self.node(x)], ndim)))

    def aliasing(self, x: Tensor, out: Any) -> Any:
        if out is not None:
            self.node(x).is_aliased = self.node(out).is_aliased = True
        return out

    def tailed(self, x: Tensor, tail: Tail, reads: Iterable[Any] = ()) -> Deferred | None:
        node = self.node(x)
        return self.trace.defer(nodes.Tailed(node, tail), reads) if node.ndim == 2 else None

    def spares_rows(self, x: Tensor, dim: Any, added: int = 0) -> bool:
        """Whether `dim` is one or more of the axes after the first, with `added` new ones."""
        ndim, dims = self.node(x).ndim + added, dim if isinstance(dim, tuple | list) else [dim]
        return bool(dims) and all(type(d) is int and -ndim < d < ndim and d for d in dims)


class _Slot:
    def __init__(self, place: int) -> None:
        self.place = place


# What a tensor is


@rule("dim ndim ndimension", Tensor)
def _ndim(call: Call, x: Tensor) -> int:
    return call.node(x).ndim


@rule("size shape", Tensor)
def _size(call: Call, x: Tensor, dim: Any = None) -> Any:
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
    return _size(call, x).numel()


@rule("dtype device layout is_cuda is_cpu is_meta is_sparse is_nested requires_grad", Tensor)
@rule("is_floating_point is_complex element_size new_zeros new_ones new_full new_empty new_tensor")
def _as_its_sample(call: Call, x: Tensor, *args: Any, **kwargs: Any) -> Any:
    return call.func(call.node(x).sample(), *call.real(args), **call.real(kwargs))


@rule("zeros_like ones_like full_like empty_like rand_like randn_like", torch)
def _like(call: Call, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    like = call.node(x).sample().new_empty(_size(call, x))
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


# Element by element


@rule("""abs neg negative sign exp expm1 log log1p log2 log10 sqrt rsqrt square reciprocal sin cos
tanh sigmoid logit erf floor ceil round clamp clip clamp_min clamp_max nan_to_num isnan isinf
isfinite clone sub subtract mul multiply div divide true_divide truediv pow maximum minimum lerp
addcmul addcdiv masked_fill eq ne lt le gt ge logical_and logical_or logical_not leaky_relu elu selu
celu silu mish relu6 softplus softsign hardtanh hardswish hardsigmoid logsigmoid tanhshrink
__rsub__ __rdiv__ __rtruediv__ __pow__ __rpow__ __neg__ __invert__ __and__ __or__ __eq__""")
def _elementwise(call: Call, *args: Any, **kwargs: Any) -> Any:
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
    return _elementwise(call, a, b, c)


@rule("prelu")
def _prelu(call: Call, x: Tensor, weight: Tensor) -> Any:
    return call.by_row(x) if call.node(x).ndim > 1 else None


@rule("add")
def _add(call: Call, a: Any, b: Any, **kwargs: Any) -> Any:
    if isinstance(a, Tensor) and isinstance(b, Tensor) and not kwargs:
        x, y = call.node(a), call.node(b)
        if x.count == y.count and x.ndim == y.ndim == 2:
            return call.trace.defer(nodes.Sum([x, y]))
    return _elementwise(call, a, b, **kwargs)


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
    return call.tailed(x, Tail(dropout=p)) if call.node(x).ndim == 2 else call.by_row(x)


# Within each row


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


@rule("batch_norm", F)
def _batch_norm(
    call: Call, x: Tensor, mean: Any, variance: Any, *, training: bool = False, **_: Any
) -> Any:
    if call.node(x).ndim < 2 or (training and not call.trace.keeps_rows):
        return None
    if not training:
        return call.by_row(x)
    function, _reads = call.bound([x])
    return call.trace.defer(nodes.BatchNormed(function, [call.node(x)]))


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
        if call.func in (torch.sum, Tensor.sum) and are_layers:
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
        return _elementwise(call, x, dim)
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


# Joining, cutting and reshaping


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
    if not shape or not all(type(size) is int for size in shape):
        return None
    (count, *old), (rows, *new) = _size(call, x), shape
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
        return _reshaped(call, x, -1, *(size for size in _size(call, x)[1:] if size != 1))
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
    return call.trace.defer(nodes.Picked(node, index), [index])
