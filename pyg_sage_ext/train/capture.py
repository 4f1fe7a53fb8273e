"""Running the same GPU work again and again as a CUDA graph, with new inputs each time."""

import contextlib
from collections.abc import Callable, Hashable
from itertools import accumulate
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from pyg_sage_ext.train.ranks import Ranks

_ALIGNMENT = 16  # bytes


class Staged:
    """Tensors at fixed addresses on the device, which one copy from the host fills anew."""

    def __init__(self, like: list[Tensor], device: torch.device) -> None:
        self._like = [(tensor.dtype, tensor.shape, tensor.nbytes) for tensor in like]
        self._starts = [0, *accumulate(-(-t.nbytes // _ALIGNMENT) * _ALIGNMENT for t in like)]
        self._bytes = torch.empty(self._starts[-1], dtype=torch.uint8, device=device)
        self.tensors = self._views(self._bytes)

    def send(self, values: list[Tensor]) -> None:
        """In the current stream. Torch reuses the pinned buffer only once the copy is done."""
        pinned = torch.empty(len(self._bytes), dtype=torch.uint8, device="cpu", pin_memory=True)
        for view, value in zip(self._views(pinned), values, strict=True):
            view.copy_(value)
        self._bytes.copy_(pinned, non_blocking=True)

    def _views(self, memory: Tensor) -> list[Tensor]:
        parts = zip(self._starts, self._like, strict=False)
        return [
            memory[at : at + size].view(dtype).view(shape) for at, (dtype, shape, size) in parts
        ]


class CaptureError(Exception):
    """Nothing of the function has run on the device, and `Graphs` will now run it eagerly."""


class Graphs:
    """Runs a function eagerly the first time that its key comes up, and after that as a replay.

    The first run compiles the kernels and makes whatever is made only once. A function must do the
    same work on the same tensors each time, never wait for the device, and run in a stream that is
    not the default one.

    NCCL demands that all ranks capture a collective together, and then replay the graphs of that
    very capture. So they must run the same keys in the same order, and a capture counts as failed
    if it failed on any of the `ranks`. A rank that failed halfway would have captured fewer
    collectives than the others, so they first agree on a rehearsal that leaves those out.
    """

    def __init__(self, enabled: bool, ranks: Ranks) -> None:
        self.enabled, self.replays, self._ranks = enabled, 0, ranks
        self._graphs: dict[Hashable, torch.cuda.CUDAGraph | None] = {}
        self._pools: dict[Hashable, Any] = {}
        self._has_collective: set[Hashable] = set()
        self._running: Hashable = None
        self._is_rehearsal = False

    def run(self, key: Hashable, function: Callable[[], None], pool: Hashable) -> None:
        """Graphs of one `pool` share memory, so they must not overlap, nor leave results there."""
        self._running = key
        if not self.enabled or key not in self._graphs:
            self._graphs.setdefault(key)
            function()
            return
        (self._graphs[key] or self._capture(key, function, pool)).replay()
        self.replays += 1

    def all_reduce(self, tensor: Tensor) -> None:
        """The one collective that a function may call."""
        self._has_collective.add(self._running)
        if not self._is_rehearsal:
            dist.all_reduce(tensor)

    def _capture(
        self, key: Hashable, function: Callable[[], None], pool: Hashable
    ) -> torch.cuda.CUDAGraph:
        if pool not in self._pools:
            self._pools[pool] = torch.cuda.graph_pool_handle()
        # A capture can neither use the blocks that torch has cached nor free them.
        torch.cuda.empty_cache()
        if key in self._has_collective:
            # The rehearsal is kept, because torch refuses a pool whose last graph has gone.
            self._agreed(("rehearsal", key), function, pool, is_rehearsal=True)
        return self._agreed(key, function, pool, is_rehearsal=False)

    def _agreed(
        self, key: Hashable, function: Callable[[], None], pool: Hashable, is_rehearsal: bool
    ) -> torch.cuda.CUDAGraph:
        graph, cause, self._is_rehearsal = None, "an error on another rank", is_rehearsal
        try:
            graph = self._graphs[key] = _captured(function, self._pools[pool])
        except Exception as error:
            cause = f"{type(error).__name__}: {error}".splitlines()[0]
            _free_generator()
        finally:
            self._is_rehearsal = False
        if self._ranks.any(graph is None) or graph is None:
            self.enabled = False
            raise CaptureError(cause)
        return graph

    def close(self) -> None:
        """NCCL cannot shut down while a graph holds one of its collectives."""
        for graph in filter(None, self._graphs.values()):
            graph.reset()
        self._graphs.clear()


def _captured(function: Callable[[], object], pool: Any) -> torch.cuda.CUDAGraph:
    # torch.cuda.graph would first wait for the device. Other threads, such as NCCL's watchdog, may
    # go on calling CUDA meanwhile.
    graph = torch.cuda.CUDAGraph()
    graph.capture_begin(pool=pool, capture_error_mode="thread_local")
    try:
        function()
    except BaseException:
        with contextlib.suppress(RuntimeError):  # the first error names the cause
            _end(graph, pool)
            graph.reset()
        raise
    _end(graph, pool)
    return graph


def _end(graph: torch.cuda.CUDAGraph, pool: Any) -> None:
    """Up to torch 2.11, a capture that CUDA broke off leaves the allocator inside its pool. It
    then never frees the pool, nor any block that two streams have used."""
    try:
        graph.capture_end()
    except RuntimeError:
        device, private = torch.cuda.current_device(), vars(torch._C)
        leave = private.get("_cuda_endAllocateToPool")  # its name from torch 2.8 on
        leave = leave or private["_cuda_endAllocateCurrentStreamToPool"]
        with contextlib.suppress(RuntimeError):  # a later torch has left the pool itself
            leave(device, pool)
            private["_cuda_releasePool"](device, pool)
        raise


def _free_generator() -> None:
    """After a capture that CUDA broke off, torch's generator refuses eager work until another
    capture has ended well."""
    with contextlib.suppress(RuntimeError):
        _captured(lambda: torch.zeros(1, device="cuda"), torch.cuda.graph_pool_handle()).reset()
