"""Torch's operations on marked tensors: which device a result lies on, and what CUDA refuses."""

import functools
import threading

import torch
import torch._dynamo
import torch.utils._device
import torch_geometric  # noqa: F401  (these two must see the real torch while they load)
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from tests.pretend_cuda.memory import (
    CUDA,
    HOST,
    mark,
    place,
    storage,
    tensors_in,
    thread,
    unpatched,
)
from tests.pretend_cuda.work import Work, allocated, call, host_uses, submit, wait
from tests.pretend_cuda.work import thread as working

_FACTORIES = """arange as_tensor empty empty_like eye full full_like linspace ones ones_like rand
    rand_like randint randn randn_like randperm sparse_coo_tensor sparse_csc_tensor
    sparse_csr_tensor tensor zeros zeros_like"""
_ALLOCATIONS = {"empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided"}
_METADATA = {"_unsafe_view", "is_same_size", "_has_same_storage_numel", "lift_fresh", "set_"}
_INDEXING = {"index", "index_put", "index_put_", "_index_put_impl_"}
_READS_VALUES = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}


class _Dispatch(TorchDispatchMode):
    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        kwargs, name = kwargs or {}, op.overloadpacket.__name__
        if not thread.pretending or op.namespace in ("pyg_sage_ext", "profiler"):
            return op(*args, **kwargs)
        inputs = tensors_in([args, kwargs])
        places = [place(tensor) for tensor in inputs]
        on_host = [tensor for tensor, at in zip(inputs, places, strict=True) if at in HOST]
        moves_nothing = op.is_view or name in _METADATA or torch.Tag.inplace_view in op.tags
        if "cuda" in places:
            where = "cuda"
        else:
            certain = len(on_host) == len(inputs) > 0 or any(t.dim() for t in on_host)
            where = "cpu" if certain else None

        if where == "cpu" or moves_nothing or name in _ALLOCATIONS:
            if "pinned" in places and not moves_nothing and name not in _ALLOCATIONS:
                host_uses(inputs, _written(op, args, kwargs))
            with unpatched():
                out = op(*args, **kwargs)
            out = allocated(out) if where != "cpu" and name in _ALLOCATIONS else out
        else:
            random = torch.Tag.nondeterministic_seeded in op.tags and where == "cuda"
            with call():
                kind = _checked(op, name, args, kwargs, on_host) if where else None
                work = Work(op, args, kwargs, _written(op, args, kwargs), random)
                out = submit(kind, name, work)

        known = {id(storage(t)) for t, at in zip(inputs, places, strict=True) if at is not None}
        for tensor in tensors_in(out):
            if id(storage(tensor)) not in known:
                mark(tensor, where)
        return out


def _written(op, args, kwargs):
    names = [argument.name for argument in op._schema.arguments]
    values = dict(zip(names, args, strict=False)) | kwargs
    changed = [a.name for a in op._schema.arguments if a.alias_info and a.alias_info.is_write]
    return tensors_in([values.get(name) for name in changed])


def _checked(op, name, args, kwargs, on_host):
    """Raise or wait where CUDA would. Returns the kind of log entry that the call makes."""
    if name == "copy_" and on_host:
        return _crossing(on_host[0], len(args) > 2 and args[2])
    _check_generator(kwargs)
    indices = tensors_in(args[1]) if name in _INDEXING and place(args[0]) not in HOST else []
    for tensor in on_host:
        if any(tensor is index for index in indices):
            wait("an index on the host")
        elif tensor.dim() or (name.endswith("_") and tensor is args[0]):
            raise RuntimeError(f"Expected all tensors to be on the same device, in {op}.")
    if name in _INDEXING:
        reads = any(index.dtype == torch.bool for index in indices)
        if name != "index" and not reads and args[2].dim() == 0 and place(args[2]) != "cuda":
            wait("the copy of a host scalar")  # only a mask or a slice takes it by value
    else:
        reads = _READS_VALUES.intersection(op.tags) and kwargs.get("output_size") is None
    if reads:
        wait(name)
    return None if name == "_local_scalar_dense" else "op"


def _check_generator(kwargs):
    if kwargs.get("generator") is not None and kwargs["generator"].device.type != "cuda":
        raise RuntimeError("Expected a 'cuda' device type for generator but found 'cpu'")


def _crossing(on_host, non_blocking):
    """A copy between the host and the device. Only pinned memory is sure not to stop the host."""
    if not non_blocking or place(on_host) != "pinned":
        wait("a copy between host and device")
    return "copy"


class _Move(torch.autograd.Function):
    @staticmethod
    def forward(ctx, tensor, where, non_blocking):
        ctx.back = "cuda" if place(tensor) == "cuda" else "cpu"
        with call():
            if where == "cuda":
                _crossing(tensor, non_blocking)
            elif non_blocking:
                where = "pinned"  # as torch allocates it
            else:
                wait("a copy between host and device")
            out = submit("copy", f"to {where}", Work(Tensor.clone, (tensor,), {}, []))
        return mark(out, where)

    @staticmethod
    def backward(ctx, grad):
        return _Move.apply(grad, ctx.back, False), None, None


def _moved(tensor, where, non_blocking=False):
    if place(tensor) is None:
        mark(tensor, "cpu")
    stays = (place(tensor) == "cuda") == (where == "cuda")
    return tensor if stays else _Move.apply(tensor, where, non_blocking)


def _patched_to(real_to):
    def to(tensor, *args, **kwargs):
        if not thread.pretending:
            return real_to(tensor, *args, **kwargs)
        options = {name: value for name, value in kwargs.items() if name != "copy"}
        if args and isinstance(args[0], Tensor):
            args = (args[0].device, args[0].dtype, *args[1:])
        device, dtype, non_blocking, _ = torch._C._nn._parse_to(*args, **options)
        if device is None or device.type not in ("cpu", "cuda"):
            return real_to(tensor, *args, **kwargs)
        out = _moved(tensor, device.type, non_blocking)
        return real_to(out, dtype or out.dtype, copy=kwargs.get("copy", False) and out is tensor)

    return to


def _patched_factory(function, name):
    follows_input = name.startswith("new_") or name.endswith(("_like", "tensor"))

    @functools.wraps(function)
    def factory(*args, **kwargs):
        device = kwargs.get("device")
        where = None if device is None else "cuda" if isinstance(device, int) else str(device)
        where = where and where.partition(":")[0]
        if not thread.pretending or (where or _default_device()) not in ("cpu", "cuda"):
            return function(*args, **kwargs)
        given = [a for a in args[: 3 if "sparse" in name else 1] if isinstance(a, Tensor)]
        if where is None:
            like = given[-1] if given and follows_input else kwargs.get("out")
            where = _default_device() if like is None else "cuda" if like.is_cuda else "cpu"
        pinned = kwargs.pop("pin_memory", False)
        kwargs |= {} if device is None else {"device": "cpu"}

        if given and (name == "as_tensor" or "sparse" in name):  # these keep autograd's history
            args = [_moved(a, where) if isinstance(a, Tensor) else a for a in args]
        elif where == "cuda" and name.endswith("tensor"):
            wait("a copy between host and device")
        elif where == "cuda" and name not in _ALLOCATIONS:
            _check_generator(kwargs)
            work = Work(function, args, kwargs, tensors_in(kwargs.get("out")), "rand" in name)
            return mark(submit("op", name, work), where)
        with unpatched():
            out = function(*args, **kwargs)
        if given and out is given[0]:
            return out
        out = allocated(out) if where == "cuda" and name in _ALLOCATIONS else out
        return mark(out, "pinned" if pinned else where)

    return factory


def _default_device():
    modes = torch.overrides._get_current_function_mode_stack()
    chosen = [mode for mode in modes if isinstance(mode, torch.utils._device.DeviceContext)]
    return chosen[-1].device.type if chosen else "cpu"


def _is_cuda(tensor):
    return thread.pretending and place(tensor) == "cuda"


def _before(name, action):
    """Make the method `name` of a tensor on the device call `action` first."""
    real = getattr(Tensor, name)

    def method(tensor, *args, **kwargs):
        if _is_cuda(tensor) and not kwargs.get("force"):
            action()
        elif thread.pretending:
            host_uses([tensor])
        with unpatched():
            return real(tensor, *args, **kwargs)

    setattr(Tensor, name, method)


def _refuse_numpy():
    raise TypeError("can't convert cuda:0 device type tensor to numpy. Use Tensor.cpu() first.")


def _pin_memory(tensor, device=None):
    if _is_cuda(tensor):
        raise RuntimeError("cannot pin a CUDA tensor: only dense CPU tensors can be pinned")
    if working.graph is not None:
        wait("allocating pinned memory")
    return tensor if place(tensor) == "pinned" else mark(tensor.clone(), "pinned")


def _record_stream(tensor, stream):
    if not _is_cuda(tensor):
        raise NotImplementedError("Could not run 'aten::record_stream' on the CPU.")


def install():
    real = torch._C.TensorBase
    Tensor.device = property(lambda t: CUDA if _is_cuda(t) else real.device.__get__(t))
    Tensor.is_cuda = property(_is_cuda)
    Tensor.is_cpu = property(lambda t: not _is_cuda(t) and real.is_cpu.__get__(t))
    Tensor.is_pinned = lambda t: place(t) == "pinned"
    Tensor.to = _patched_to(Tensor.to)
    Tensor.cpu = lambda t: t.to("cpu")
    Tensor.cuda = lambda t, device=None, non_blocking=False: t.to(CUDA, non_blocking=non_blocking)
    Tensor.pin_memory, Tensor.record_stream = _pin_memory, _record_stream
    _before("numpy", _refuse_numpy)
    _before("tolist", lambda: wait("tolist"))
    for name in _FACTORIES.split():
        setattr(torch, name, _patched_factory(getattr(torch, name), name))
    for name in ("new_empty", "new_full", "new_ones", "new_tensor", "new_zeros"):
        setattr(Tensor, name, _patched_factory(getattr(Tensor, name), name))
    torch.utils._device._device_constructors.cache_clear()  # it must know only the patched ones

    # A dispatch mode belongs to one thread.
    start_thread = threading.Thread.run

    def run_pretending(self):
        with _Dispatch():
            start_thread(self)

    threading.Thread.run = run_pretending
    _Dispatch().__enter__()
