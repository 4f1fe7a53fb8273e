"""The stand-in that a model's forward gets in place of a tensor."""

import threading
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from pyg_sage_ext.nn.deferred.errors import untraceable
from pyg_sage_ext.nn.deferred.nodes import Node


class _Current(threading.local):
    trace: Any = None  # the `Trace` that this thread is recording


current = _Current()
_CPU = torch.device("cpu")


class Deferred(Tensor):
    """It answers for its true shape. One that outlives its trace acts as the computed tensor."""

    _sage_node: Node

    @staticmethod
    def of(node: Node) -> "Deferred":
        stand_in: Any = Tensor._make_wrapper_subclass(Deferred, (0,), device=_CPU)
        stand_in.become(node)
        return stand_in

    def become(self, node: Node) -> None:
        if "_sage_node" in self.__dict__:
            self._sage_node.holder = None
        self._sage_node, node.holder = node, weakref.ref(self)

    @classmethod
    def __torch_function__(
        cls, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if current.trace is not None:
            return current.trace.call(func, args, kwargs or {})
        args, kwargs = unwrapped((args, kwargs or {}))
        return func(*args, **kwargs)

    @classmethod
    def __torch_dispatch__(cls, func: Any, *_: Any, **__: Any) -> Any:  # type: ignore[override]
        raise untraceable("hands a tensor to scripted or compiled code")


def mapped(function: Callable[[Any], Any], value: Any, kind: type = Tensor) -> Any:
    """`value` with `function` applied to each `kind` in its lists, tuples and dicts."""
    if isinstance(value, kind):
        return function(value)
    if isinstance(value, list | tuple) and not isinstance(value, torch.Size):
        items = [mapped(function, item, kind) for item in value]
        return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)
    if isinstance(value, dict):
        return {key: mapped(function, item, kind) for key, item in value.items()}
    return value


def tensors_in(value: Any) -> list[Tensor]:
    found: list[Tensor] = []
    mapped(found.append, value)
    return found


def unwrapped(value: Any) -> Any:
    """`value` with the real tensor for each stand-in, all of which have been computed."""
    return mapped(lambda stand_in: stand_in._sage_node.whole(), value, Deferred)
