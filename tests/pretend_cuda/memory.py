"""Where a tensor lies. The mark is on its storage, so all its views share it."""

import contextlib
import threading
from types import SimpleNamespace

import torch

CUDA = torch.device("cuda", 0)
HOST = ("cpu", "pinned")

registered = {}  # the length of each range that cudaHostRegister has pinned, by its address


class _Thread(threading.local):
    pretending = True


thread = _Thread()


@contextlib.contextmanager
def unpatched():
    """Inside, torch is as it really is."""
    before, thread.pretending = thread.pretending, False
    try:
        with torch._C._DisableTorchDispatch():
            yield
    finally:
        thread.pretending = before


def storage(tensor):
    with torch._C._DisableTorchDispatch(), torch._C.DisableTorchFunction():
        tensor = tensor.__dict__.get("_data", tensor)  # PyG's EdgeIndex wraps its tensor
        try:
            if tensor.layout == torch.strided:
                return tensor.untyped_storage()
            tensor = tensor.detach()
            values = tensor._values() if tensor.layout == torch.sparse_coo else tensor.values()
            return values.untyped_storage()
        except (RuntimeError, NotImplementedError):  # a tensor of functorch has no memory
            return SimpleNamespace(place=None)


def place(tensor):
    """One of "cuda", "pinned" and "cpu". None if C++ code made the tensor after the pattern of
    another, whose mark it could not see: such a tensor goes with either device."""
    memory = storage(tensor)
    where = getattr(memory, "place", "cpu")
    if where == "cpu" and registered:
        address = memory.data_ptr() + tensor.storage_offset() * tensor.element_size()
        if any(0 <= address - start < size for start, size in registered.items()):
            return "pinned"
    return where


def mark(tensor, where):
    storage(tensor).place = where
    return tensor


def tensors_in(value):
    """The tensors in nested lists, tuples and dicts."""
    if isinstance(value, torch.Tensor):
        return [value]
    parts = value.values() if isinstance(value, dict) else value
    if not isinstance(value, list | tuple | dict):
        return []
    return [tensor for part in parts for tensor in tensors_in(part)]


def poison(tensor):
    """Make it show if the tensor is read before it is written."""
    if tensor.layout == torch.strided and tensor.dtype != torch.bool:
        unlikely = torch.nan if tensor.is_floating_point() else torch.iinfo(tensor.dtype).max // 2
        tensor.detach().fill_(unlikely)
    return tensor
