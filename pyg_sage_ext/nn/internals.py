"""All that the layers know of PyG's and torch's private names."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch.nn import LazyLinear, Module, UninitializedParameter
from torch.nn.modules import module as torch_module
from torch_geometric.nn import MessagePassing, SAGEConv
from torch_geometric.utils import is_sparse

_PROPAGATE, _EDGE_UPDATER = MessagePassing.propagate, MessagePassing.edge_updater
_STEPS = ("message", "aggregate", "message_and_aggregate", "update")
_PACKAGE = __name__.partition(".")[0] + "."


def _functions(kind: type) -> tuple[Any, ...]:
    return tuple(getattr(kind, name) for name in ("forward", *_STEPS))


_PYGS = _functions(SAGEConv)


def is_unhooked(module: Module) -> bool:
    """Whether calling `module` runs its class's forward and nothing else."""
    return not (
        module._forward_hooks
        or module._forward_pre_hooks
        or module._backward_hooks
        or module._backward_pre_hooks
        or torch_module._global_forward_hooks
        or torch_module._global_forward_pre_hooks
        or torch_module._global_backward_hooks
        or torch_module._global_backward_pre_hooks
        or "forward" in module.__dict__
    )


def has_backward_hooks(module: Module) -> bool:
    return bool(module._backward_hooks or module._backward_pre_hooks)


def divert_calls(module: Module, call: Callable[..., Any]) -> Callable[[], None]:
    """Make ``module(...)`` run ``call(the real call, ...)``. Returns the function that ends this.

    It uses the place of ``Module.compile``, which comes before the hooks and is never pickled.
    """
    own, name = vars(module), "_compiled_call_impl"
    before = own.get(name)
    own[name] = functools.partial(call, before or module._call_impl)
    return lambda: own.update({name: before}) if before else own.pop(name)


def uncompiled_call(module: Module) -> Callable[..., Any]:
    """What calling `module` would run without ``torch.compile``."""
    original = module._modules.get("_orig_mod")
    is_hooked = module._forward_hooks or module._forward_pre_hooks or has_backward_hooks(module)
    return module._call_impl if original is None or is_hooked else original


def as_it_is(module: Any) -> Any:
    """A copy with the same tensors, which later changes to the module's attributes do not reach."""
    twin = object.__new__(type(module))
    state = vars(twin)
    state.update(vars(module))
    state.pop("_compiled_call_impl", None)
    for table in "_parameters", "_buffers", "_forward_hooks", "_forward_pre_hooks":
        state[table] = state[table].copy()
    state["_modules"] = {
        name: None if child is None else as_it_is(child) for name, child in module._modules.items()
    }
    return twin


def is_plain(module: Any, *kinds: type) -> bool:
    """Whether `module` is exactly one of `kinds`, so that its work may be done without it."""
    return type(module) in kinds and is_unhooked(module)


def own_weight(module: Any) -> Any:
    """The parameter "weight", or None; quicker than the attribute, which small graphs notice."""
    return module._parameters.get("weight")


def parameters_of(module: Module) -> list[Any]:
    """As ``module.parameters()`` with repeats, and several times as quick."""
    found = [each for each in module._parameters.values() if each is not None]
    for child in module._modules.values():
        found += () if child is None else parameters_of(child)
    return found


def has_bias(linear: Any) -> bool:
    return linear._parameters.get("bias") is not None


def is_lazy(module: Any) -> bool:
    """Whether `module` is waiting for its first input, which no user's hook could change."""
    return len(module._forward_pre_hooks) == 1 and isinstance(
        own_weight(module), UninitializedParameter
    )


def give_width(linear: Any, width: int) -> None:
    """Initialise a lazy Linear, PyG's or torch's, as its first call would."""
    (initialize,) = linear._forward_pre_hooks.values()
    initialize(linear, (torch.empty(0, width),), *([{}] if isinstance(linear, LazyLinear) else []))


def _is_generated(kind: Any) -> bool:
    """Whether the class's propagate is PyG's, as written or as generated for the class."""
    return kind.propagate is _PROPAGATE or (
        kind.propagate is getattr(kind, "_jinja_propagate", None)
        and kind._orig_propagate is _PROPAGATE
    )


class _External:
    """Tells torch.package, which refuses modules that it was not told of, to import this package
    rather than copy it. Programs written for PyG name only PyG's."""

    def __reduce_package__(self, exporter: Any) -> tuple[Any, tuple[()]]:
        exporter.extern(f"{_PACKAGE}**")
        return _nothing, ()

    def __reduce__(self) -> tuple[Any, tuple[()]]:
        return _nothing, ()


def _nothing(*_: Any) -> None:
    """What an `_External` becomes when it is loaded."""


class WatchedPassing(MessagePassing):
    """A MessagePassing that can tell whether anyone has changed or watches its steps."""

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        # PyG generates propagate once per class. An inherited one would be taken for the original,
        # which the explainer falls back on, and edge masks would be ignored.
        if "propagate" not in cls.__dict__ and _is_generated(cls):
            cls.propagate = _PROPAGATE
        if cls.__module__.startswith(_PACKAGE):
            cls._sage_shipped = _functions(cls)

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_sage_external": _External()}

    def _set_jittable_templates(self, raise_on_error: bool = False) -> None:
        # The first instance decides whether the class's propagate ever takes sparse input.
        fuse: bool = getattr(self, "fuse")  # noqa: B009
        self.fuse = True
        try:
            super()._set_jittable_templates(raise_on_error)
        finally:
            self.fuse = fuse
        # The generated code imports * from our modules, where this name means something else.
        if _is_generated(type(self)):
            type(self).propagate.__globals__["is_sparse"] = is_sparse


def has_shipped_forward(layer: Any) -> bool:
    """Whether `layer` has the forward of one of our layers, or of PyG's ``SAGEConv``."""
    return type(layer).forward is getattr(type(layer), "_sage_shipped", _PYGS)[0]


def stock_functions(kind: Any) -> tuple[Any, ...]:
    """What one of PyG's classes has now, for `is_stock` to compare with later."""
    return (*_functions(kind), kind.edge_update)


def is_stock(layer: Any, functions: tuple[Any, ...]) -> bool:
    """Whether calling `layer` runs just the `functions` of its class, with nobody watching."""
    kind, own = type(layer), layer.__dict__
    return (
        stock_functions(kind) == functions
        and is_unhooked(layer)
        and has_shipped_steps(layer, functions[:-1])
        and kind.edge_updater in (_EDGE_UPDATER, getattr(kind, "_jinja_edge_updater", None))
        and not (layer._edge_update_forward_pre_hooks or layer._edge_update_forward_hooks)
        and not own.keys() & {"edge_update", "edge_updater"}
    )


def has_shipped_steps(layer: MessagePassing, functions: tuple[Any, ...] = _PYGS) -> bool:
    """Whether propagate would do just what we wrote. Patches come at any time, so ask each time."""
    kind, own = type(layer), layer.__dict__
    _, message, aggregate, message_and_aggregate, update = getattr(kind, "_sage_shipped", functions)
    if torch.compiler.is_compiling():  # it notices a later patch only of what it has seen read
        _ = layer.propagate, layer.message, layer.aggregate, layer.update
    return (
        kind.message is message
        and kind.aggregate is aggregate
        and kind.message_and_aggregate is message_and_aggregate
        and kind.update is update
        and _is_generated(kind)
        and not (
            layer._explain
            or layer._propagate_forward_pre_hooks
            or layer._propagate_forward_hooks
            or layer._message_forward_pre_hooks
            or layer._message_forward_hooks
            or layer._aggregate_forward_pre_hooks
            or layer._aggregate_forward_hooks
            or layer._message_and_aggregate_forward_pre_hooks
            or layer._message_and_aggregate_forward_hooks
            or "message" in own
            or "aggregate" in own
            or "message_and_aggregate" in own
            or "update" in own
        )
        # An explainer leaves PyG's own propagate bound to the instance.
        and (
            "propagate" not in own
            or getattr(own["propagate"], "__func__", None) in (kind.propagate, _PROPAGATE)
        )
    )


def change_class(layer: MessagePassing, kind: type) -> None:
    """Make a layer of PyG's one of `kind`, as the same object with the same state."""
    inherited = getattr(layer.__dict__.get("propagate"), "__func__", None) is type(layer).propagate
    if inherited:
        del layer.propagate
    patched = layer.__dict__.pop("propagate", None)
    layer.__class__ = kind
    layer._set_jittable_templates()
    if patched is not None:
        layer.propagate = patched
