"""Sending data to a GPU: without making the host wait, and only as much as there is room for."""

import contextlib
import functools
import threading
from collections.abc import Iterator

import torch
from torch import Tensor


def upload(tensor: Tensor, device: torch.device) -> Tensor:
    """``tensor.to(device)`` for a small dense tensor, queued behind the stream's earlier work."""
    if device.type != "cuda" or not tensor.is_cpu:
        return tensor.to(device)
    # A copy from memory that is not pinned may wait for all of that work.
    return tensor.pin_memory().to(device, non_blocking=True)


def key_tensor(keys: list[int]) -> Tensor:
    """The 64 bits of each key as an int64 on the host, which is how a kernel reads a key."""
    return torch.tensor([(key + 2**63) % 2**64 - 2**63 for key in keys], device="cpu").long()


def free_memory(device: torch.device) -> int:
    """The bytes that torch can still allocate on a GPU, its cache of freed blocks included."""
    cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return torch.cuda.mem_get_info(device)[0] + cached


def side_stream(device: torch.device, urgent: bool) -> torch.cuda.Stream:
    """One of this thread's two streams beside the default one. They serve all its runs, because
    torch keeps freed memory and a workspace of cuBLAS apart for each stream."""
    return _stream(device, urgent, threading.get_ident())


@functools.cache
def _stream(device: torch.device, urgent: bool, thread: int) -> torch.cuda.Stream:
    return torch.cuda.Stream(device, priority=-1 if urgent else 0)


@contextlib.contextmanager
def host_by_default() -> Iterator[None]:
    """Make new tensors on the host, whatever ``torch.set_default_device`` was told. It is for code
    that keeps its books there, and also serves as a decorator."""
    # Setting a default slows every call of torch, so it is done only where there is another one.
    with contextlib.nullcontext() if torch.empty(0).is_cpu else torch.device("cpu"):
        yield
