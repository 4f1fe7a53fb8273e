"""The ranks on one host, of which only the first does the work that all of them need."""

import pickle
from collections.abc import Callable
from contextlib import ExitStack, suppress
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from pyg_sage_ext.train.shared_memory import Address, memory_file, pack, parts_of, unpack

T = TypeVar("T")

_COMPARED = 4096  # entries of a tensor


def first_on_host() -> list[int]:
    """For each rank, the first whose files it can open. This is a collective."""
    with ExitStack() as stack:
        own = None
        with suppress(OSError):  # such as a system without /proc
            own = Address.of(stack.enter_context(memory_file()).fileno())
        addresses = _from_all(own)
        reached = _from_all([each is not None and each.is_in_reach() for each in addresses])
    firsts: list[int] = []
    for rank, can_open in enumerate(reached):
        firsts.append(min((other for other in firsts if can_open[other]), default=rank))
    return firsts


def once(compute: Callable[[], T], firsts: list[int], known: Any, writable: bool) -> T:
    """See `Ranks.once`."""
    rank, parts = dist.get_rank(), list(parts_of(known))
    on_device = any(isinstance(part, Tensor) and not part.is_cpu for part in parts)
    outlines, devices = zip(*_from_all((list(map(_outline, parts)), on_device)), strict=True)
    if any(each != outlines[0] for each in outlines):
        raise ValueError(
            "The processes were given different graphs, labels or splits. Give each the same, and "
            "seed whatever draws them."
        )
    if any(devices):  # Each rank has such a graph on a card of its own.
        return compute()

    with ExitStack() as stack:
        value: Any = None
        packed = error = None
        try:
            if firsts[rank] == rank:
                value = compute()
                if firsts.count(rank) > 1:
                    packed = pack(value, parts, stack.enter_context(memory_file()))
        except Exception as caught:
            error = caught
        if (packed := _unless_any_failed(packed, error)[firsts[rank]]) is None:
            shared = value
        else:
            try:
                shared = unpack(packed, parts, writable)
            except Exception as caught:
                error = caught
        _unless_any_failed(None, error)  # Only then may the first rank close its files.
    return shared


def _outline(part: Any) -> Any:
    """What must be the same on every rank. Features may be a file, so their values are not read."""
    if not isinstance(part, Tensor):
        return type(part).__name__
    if part.layout != torch.strided:
        return part.shape, part.dtype
    outline = part.shape, part.dtype, part.stride(), part.storage_offset()
    if part.is_floating_point() and part.dim() > 1:
        return outline
    step = part.numel() // _COMPARED + 1
    places = torch.arange(0, part.numel(), step, device=part.device)
    return outline, part.detach().take(places).view(torch.uint8).cpu().numpy().tobytes()


def _unless_any_failed(value: T, error: Exception | None) -> list[T]:
    """Every rank's `value`. If one has an error, all raise it."""
    values, errors = zip(*_from_all((value, error and _portable(error))), strict=True)
    if first := error or next(filter(None, errors), None):
        raise first
    return list(values)


def _portable(error: Exception) -> Exception:
    try:
        return pickle.loads(pickle.dumps(error))  # type: ignore[no-any-return]
    except Exception:
        return RuntimeError(f"{type(error).__name__}: {error}")


def _from_all(value: T) -> list[T]:
    values: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values
