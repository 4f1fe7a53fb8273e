"""Makes the next batches while the GPU works on this one."""

from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor

from pyg_sage_ext.ops.backend import backend_name, use_backend
from pyg_sage_ext.ops.features import is_sparse
from pyg_sage_ext.ops.transfer import side_stream
from pyg_sage_ext.train.batches import Batch

T = TypeVar("T")

_DEPTH = 2  # one batch being sampled and one being copied; more would only hold memory


class _Sent(NamedTuple):
    batch: Batch
    memory: list[Tensor]
    arrived: torch.cuda.Event
    copied: bool  # whether its edges or its features came from the host


def prefetch(batches: Iterable[Batch], device: torch.device) -> Generator[Batch, None, None]:
    """Yields `batches` in order, on `device`. Their `x` is dense or CSR.

    For CUDA they are made in a stream of their own, so that neither a copy nor the sampler's wait
    queues behind training. If they come from the host, a thread makes them ahead of time. So
    `batches` must not draw from torch's global generator, nor read a tensor that training changes.
    """
    if device.type != "cuda":
        yield from (batch.to(device) for batch in batches)
        return

    iterator, side = iter(batches), side_stream(torch.cuda.current_stream(device).device, True)
    side.wait_stream(torch.cuda.current_stream(device))  # which may still be writing the graph
    # A thread inherits no backend, and must stay off Triton if the caller does.
    backend = "auto" if backend_name(device) == "triton" else "scatter"

    def send_next() -> _Sent | None:
        with torch.cuda.stream(side), use_backend(backend):
            batch = next(iterator, None)
            return None if batch is None else _send(batch, side)

    def receive(sent: _Sent) -> Batch:
        stream = torch.cuda.current_stream(device)
        stream.wait_event(sent.arrived)
        for tensor in sent.memory:
            tensor.record_stream(stream)  # or a later batch could get it while it is being read
        return sent.batch

    if (first := send_next()) is None:
        return
    if not first.copied:
        # Sampling on the device is mostly Python, so a thread would only compete for the
        # interpreter. The next batch's gather still runs beside this batch's step.
        while first is not None:
            sent, first = first, send_next()
            yield receive(sent)
        return
    rest = _ahead(send_next, side.device)
    with closing(rest):
        yield receive(first)
        del first
        yield from map(receive, rest)


def _send(batch: Batch, side: torch.cuda.Stream) -> _Sent:
    memory: list[Tensor] = []

    def move(tensor: Tensor) -> Tensor:
        if is_sparse(tensor):
            tensor = tensor.to(side.device)
            memory.extend([tensor.crow_indices(), tensor.col_indices(), tensor.values()])
            return tensor
        tensor = tensor.pin_memory() if tensor.is_cpu else tensor
        memory.append(tensor.to(side.device, non_blocking=True))
        return memory[-1]

    minibatch = batch.minibatch
    columns = [block.col for layer in minibatch.blocks for block in layer.values()]
    copied = any(tensor.is_cpu for tensor in (*columns, *batch.x.values()))
    x = {kind: move(matrix) for kind, matrix in batch.x.items()}
    truth = None if batch.truth is None else move(batch.truth)
    moved = Batch(minibatch.moved(move), x, truth, batch.share)
    return _Sent(moved, memory, side.record_event(), copied)


def _ahead(produce: Callable[[], T | None], device: torch.device) -> Generator[T, None, None]:
    """Yields what `produce` returns until that is None, calling it early on another thread."""
    # A new thread is on the first GPU, where every rank would then open a context.
    pool = ThreadPoolExecutor(1, "prefetch", torch.cuda.set_device, (device,))
    try:
        pending = deque(pool.submit(produce) for _ in range(_DEPTH))
        while (item := pending.popleft().result()) is not None:
            pending.append(pool.submit(produce))
            yield item
    finally:
        pool.shutdown(cancel_futures=True)
