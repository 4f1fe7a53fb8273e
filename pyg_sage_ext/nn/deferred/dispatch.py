"""Finding the rule for a torch function, and what rules have in common."""

import functools
import inspect
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any

import torch
import torch.nn.functional as F
from torch import Tensor

from pyg_sage_ext.nn.deferred import nodes
from pyg_sage_ext.nn.deferred.memory import full_name
from pyg_sage_ext.nn.deferred.nodes import Node, RowWise
from pyg_sage_ext.nn.deferred.tensor import Deferred, mapped, tensors_in
from pyg_sage_ext.ops.dense import Tail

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
    return full_name(func).strip("_")


def apply(trace: "Trace", func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """The result of a call that needs no rows now, or else NotImplemented."""
    in_place = func in _OUT_OF_PLACE or bool(kwargs.get("inplace"))
    func = _OUT_OF_PLACE.get(func, func)
    kwargs = {key: value for key, value in kwargs.items() if key != "inplace"}
    function = _RULES.get(func)
    if function is None or not args or kwargs.pop("out", None) is not None:
        return NotImplemented
    if in_place and not (isinstance(args[0], Deferred) and _is_private(args[0]._sage_node)):
        return NotImplemented
    if not _accepts(function, len(args), tuple(kwargs)):
        return NotImplemented
    given = tensors_in((args, kwargs))
    for each in given:
        if isinstance(each, Deferred):
            node = each._sage_node
            if node.is_sparse() and func is not F.linear:
                return NotImplemented
        elif type(each) not in _PLAIN or each.layout != torch.strided:
            return NotImplemented
    if isinstance(args[0], Deferred) and args[0]._sage_node.ndim == 0:  # a number has no rows
        if in_place or len(given) == 1:
            return NotImplemented
        args = (args[0]._sage_node.whole(), *args[1:])
    result = function(Call(trace, func, args, kwargs), *args, **kwargs)
    if result is None:
        return NotImplemented
    return _written_back(trace, args[0], result, len(given)) if in_place else result


@functools.cache
def _accepts(function: Rule, positional: int, keywords: tuple[str, ...]) -> bool:
    try:
        inspect.signature(function).bind(*range(positional + 1), **dict.fromkeys(keywords))
    except TypeError:
        return False
    return True


def _is_private(node: Node) -> bool:
    """Whether nobody can see the node's memory, so that a change in place need not happen there."""
    if node.is_aliased or node.mode is None:
        return False
    is_real = node.is_computed() and (node.rows is None or node.rows.index is None)
    return not is_real and node.mode.inference == torch.is_inference_mode_enabled()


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
    assert old.mode is not None
    if old.mode.grad and not torch.is_grad_enabled():
        with torch.enable_grad():
            new = trace.defer(RowWise(_overwritten, [old, new]))._sage_node
    new.origin = old.origin
    x.become(new)
    return x


def _overwritten(old: Tensor, new: Tensor) -> Tensor:
    """A change that autograd does not see: the `new` values, whose gradient goes to the `old`."""
    out = old.clone()
    out.detach().copy_(new)
    return out


class Call:
    """A torch function with its arguments, among which is a stand-in."""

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
        # In x @ x, one tensor is read both by row and whole.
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
