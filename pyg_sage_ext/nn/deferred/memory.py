"""Which memory a torch function writes to, or hands out to code that torch cannot see."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.parameter import is_lazy

from pyg_sage_ext.nn.deferred.tensor import tensors_in

_OPERATORS = "add sub mul div truediv floordiv mod pow and or xor lshift rshift"
_MUTATORS = {"__setitem__", *(f"__i{name}__" for name in _OPERATORS.split())}
_EXPORTS = "numpy __array__ __dlpack__ __cuda_array_interface__ data_ptr storage untyped_storage"
_EXPOSERS = frozenset(_EXPORTS.split())
_METADATA = """shape size dim ndim numel __len__ dtype device layout is_cuda is_cpu is_sparse
requires_grad is_floating_point"""
_QUERIES = frozenset(_METADATA.split())


def full_name(func: Any) -> str:
    """A function's name, or that of the attribute which it gets or sets."""
    name = getattr(func, "__name__", str(func))
    if name in ("__get__", "__set__"):
        return getattr(func.__self__, "__name__", None) or func.__self__.fget.__name__
    return name.partition(".")[0]


def memory_of(tensor: Tensor) -> int:
    """Equal for tensors that lie in one storage. A sparse tensor lies where its values do."""
    if is_lazy(tensor):
        return id(tensor)
    if tensor.layout != torch.strided:
        tensor = tensor._values() if tensor.is_sparse else tensor.values()
    try:
        return tensor.untyped_storage()._cdata
    except NotImplementedError:  # a wrapper of torch.func has none
        return id(tensor)


def is_foreign(tensor: Tensor) -> bool:
    """Whether something other than torch, such as a NumPy array, may share the memory."""
    is_ordinary = type(tensor) in (Tensor, torch.nn.Parameter) and tensor.layout == torch.strided
    if not (is_ordinary and tensor.is_cpu):
        return False
    storage = tensor.untyped_storage()
    return not (storage.resizable() or storage.is_shared())  # other processes write at any time


def exposes(func: Any) -> bool:
    """Whether the caller can write to the first argument through the result, unseen by torch."""
    return full_name(func) in _EXPOSERS


def is_query(func: Any) -> bool:
    """Whether it reads no values."""
    return full_name(func) in _QUERIES and func.__name__ != "__set__"


def changed_by(func: Any, args: Any, kwargs: dict[str, Any]) -> list[Tensor]:
    """The arguments whose values, shape or part in autograd the call changes."""
    name = getattr(func, "__name__", "").partition(".")[0]
    if kwargs.get("out") is not None:
        return tensors_in(kwargs["out"])
    if name == "__set__":
        return [args[0]] if full_name(func) != "grad" else []
    if name in _MUTATORS or kwargs.get("inplace") or (name[-1:] == "_" and name[-2:] != "__"):
        return tensors_in(args[0]) if args else tensors_in(kwargs)[:1]
    if func is F.batch_norm:
        return statistics_of(func, args, kwargs)
    if func in (F.embedding, F.embedding_bag):
        return [args[1]] if kwargs.get("max_norm") is not None else []
    if "batch_norm" in name or "instance_norm" in name or "fake_quant" in name:
        return tensors_in((args[1:], kwargs))
    if getattr(getattr(func, "_schema", None), "is_mutable", False):  # a custom operator
        return tensors_in((args, kwargs))
    return []


def statistics_of(func: Any, args: Any, kwargs: dict[str, Any]) -> list[Tensor]:
    """The running statistics that the call updates, if it is a batch norm in training."""
    return tensors_in(args[1:3]) if func is F.batch_norm and kwargs.get("training") else []
