"""``torch.cuda``, and the other parts of torch that ask whether there is a GPU."""

import contextlib
from types import SimpleNamespace

import torch
import torch.distributed as dist

from tests.pretend_cuda import work
from tests.pretend_cuda.memory import CUDA, registered, unpatched

_MEMORY = 80 * 2**30


def _register(address, size, flags):
    if any(address < start + n and start < address + size for start, n in registered.items()):
        return 712  # cudaErrorHostMemoryAlreadyRegistered
    registered[address] = size
    return 0


def _unregister(address):
    work.host_unpins(address, registered.get(address, 0))
    return 0 if registered.pop(address, None) else 713  # cudaErrorHostMemoryNotRegistered


@contextlib.contextmanager
def _capturing(graph, pool=None, stream=None, capture_error_mode="global"):
    work.synchronize()
    with work.in_stream(stream or work.Stream()):
        graph.capture_begin(pool)
        try:
            yield
        finally:
            graph.capture_end()


def _set_sync_debug_mode(mode):
    work.sync_debug_mode[0] = mode


def _unpatched(function):
    def call(*args, **kwargs):
        with unpatched():
            return function(*args, **kwargs)

    return call


def _install_cuda():
    def nothing(*args, **kwargs):
        return contextlib.nullcontext()

    cudart = SimpleNamespace(cudaHostRegister=_register, cudaHostUnregister=_unregister)
    replacements = {
        "is_available": lambda: True,
        "device_count": lambda: 1,
        "current_device": lambda: 0,
        "get_device_capability": lambda device=None: (9, 0),
        "get_device_name": lambda device=None: "pretend device",
        "is_bf16_supported": lambda *args, **kwargs: True,
        "mem_get_info": lambda device=None: (_MEMORY, _MEMORY),
        "memory_allocated": lambda device=None: 0,
        "memory_reserved": lambda device=None: 0,
        "cudart": lambda: cudart,
        "Stream": work.Stream,
        "Event": work.Event,
        "stream": work.in_stream,
        "current_stream": work.current_stream,
        "default_stream": lambda device=None: work.default_stream,
        "synchronize": work.synchronize,
        "CUDAGraph": work.Graph,
        "graph": _capturing,
        "graph_pool_handle": work.Pool,
        "empty_cache": lambda: work.note("empty_cache", "allocator"),
        "is_current_stream_capturing": lambda: work.thread.graph is not None,
        "get_sync_debug_mode": lambda: work.sync_debug_mode[0],
        "set_sync_debug_mode": _set_sync_debug_mode,
        "manual_seed": work.generator.manual_seed,
        "manual_seed_all": work.generator.manual_seed,
        "get_rng_state": _unpatched(lambda device=None: work.generator.get_state()),
        "set_rng_state": _unpatched(lambda state, device=None: work.generator.set_state(state)),
    }
    replacements |= dict.fromkeys(("device", "device_of", "set_device", "_sleep"), nothing)
    for name, value in replacements.items():
        setattr(torch.cuda, name, value)
    torch._C._cuda_endAllocateToPool = lambda device, pool: pool.leave()
    torch._C._cuda_releasePool = lambda device, pool: pool.release()


def _install_generator():
    real = torch.Generator

    class AnyGenerator(type(real)):
        def __instancecheck__(cls, instance):
            return isinstance(instance, real)

    class Generator(real, metaclass=AnyGenerator):
        device = CUDA

        def __new__(cls, device="cpu"):
            return real.__new__(cls) if torch.device(device).type == "cuda" else real(device)

    torch.Generator = Generator


def _install_autocast():
    def as_cpu(kind):
        return "cpu" if kind == "cuda" else kind

    start, enabled, dtype = (
        torch.autocast.__init__,
        torch.is_autocast_enabled,
        torch.get_autocast_dtype,
    )
    torch.autocast.__init__ = lambda self, device_type, *args, **kwargs: start(
        self, as_cpu(device_type), *args, **kwargs
    )
    torch.is_autocast_enabled = lambda kind="cuda": enabled(as_cpu(kind))
    torch.get_autocast_dtype = lambda kind: dtype(as_cpu(kind))


def _install_optimizer_check():
    def check(optimizer):
        if work.thread.graph is not None and not all(
            group["capturable"] for group in optimizer.param_groups
        ):
            raise RuntimeError("Attempting CUDA graph capture of step() but capturable is False.")

    for kind in ("cuda", "accelerator"):  # its name depends on the version of torch
        setattr(torch.optim.Optimizer, f"_{kind}_graph_capture_health_check", check)


def _install_nccl():
    """Gloo does the work of a group that asks for NCCL."""
    start, all_reduce, asked = dist.init_process_group, dist.all_reduce, []
    collectives_captured = [0]

    def init_process_group(backend, *args, **kwargs):
        asked.append(backend)
        start("gloo", *args, **kwargs)

    def reduce_alike(capture, tensor, *args, **kwargs):
        if work.thread.graph is not None:
            collectives_captured[0] += 1
            return  # a capture sends nothing
        span = torch.tensor([capture, -capture, collectives_captured[0], -collectives_captured[0]])
        all_reduce(span, dist.ReduceOp.MAX)
        if span[:2].sum():
            raise RuntimeError("NCCL: the ranks must all be eager, or replay the same capture.")
        if span[2:].sum():
            raise RuntimeError("NCCL: only some of the ranks have captured a collective.")
        all_reduce(tensor, *args, **kwargs)

    def recorded_all_reduce(tensor, *args, **kwargs):
        if asked[-1] == "nccl" and not tensor.is_cuda:
            raise RuntimeError("No backend type associated with device type cpu")
        if asked[-1] != "nccl":
            work.wait("a collective of Gloo")
        capture = 0 if work.thread.graph is None else work.captures[0]
        call = work.Work(reduce_alike, (capture, tensor, *args), kwargs, [tensor])
        work.submit("op", "all_reduce", call)

    def all_to_all_single(out, rows, *sizes, async_op):
        """In a stream of the group's own, which only `wait` orders before the caller's."""
        if asked[-1] == "nccl" and not (out.is_cuda and rows.is_cuda):
            raise RuntimeError("No backend type associated with device type cpu")
        own_stream.wait_stream(work.current_stream())
        with work.in_stream(own_stream):
            work.submit("op", "all_to_all", work.Work(all_to_all, (out, rows, *sizes), {}, [out]))
        return own_stream.record_event()

    all_to_all, own_stream = dist.all_to_all_single, work.Stream()
    dist.all_to_all_single = all_to_all_single
    dist.init_process_group, dist.all_reduce = init_process_group, recorded_all_reduce
    dist.get_backend = lambda group=None: asked[-1]


def install():
    torch.backends.cudnn.enabled = False  # or a CUDA build of torch hands it an LSTM's weights
    _install_cuda()
    _install_generator()
    _install_autocast()
    _install_optimizer_check()
    _install_nccl()
