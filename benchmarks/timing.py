"""Timing contenders side by side, once they are known to give the same result."""

import ctypes
import platform
from collections.abc import Callable, Mapping
from time import perf_counter

import torch
from torch import Tensor

Call = Callable[[], object]

_RUNS = 5
_PATIENCE = 4  # a slow contender stops short of _RUNS once it has used this many budgets


def measure(
    contenders: Mapping[str, Call],
    seconds: float,
    *,
    warm_up: bool = True,
    device: torch.device | str = "cpu",
) -> dict[str, list[float]]:
    """The time in ms of each run of each contender, which runs for about `seconds` in all.

    The one that is least far along goes next, so a slow spell of the machine falls on all alike.
    Each runs at least once.
    """
    wait = torch.cuda.synchronize if torch.device(device).type == "cuda" else lambda: None
    if warm_up:
        for call in contenders.values():
            call()
    times: dict[str, list[float]] = {name: [] for name in contenders}
    spent = dict.fromkeys(contenders, 0.0)

    def progress(name: str) -> float:
        budgets = spent[name] / seconds
        return max(min(budgets, len(times[name]) / _RUNS), budgets / _PATIENCE)

    while progress(name := min(contenders, key=progress)) < 1:
        wait()
        start = perf_counter()
        contenders[name]()
        wait()
        elapsed = perf_counter() - start
        times[name].append(elapsed * 1e3)
        spent[name] += elapsed
    return times


def measure_alone(step: Call, seconds: float, workers: int = 0) -> list[float]:
    """The times of steps in a row, for a loader that works ahead.

    Taking turns would let it work in the others' time. The untimed steps use up the batches that
    it made while it started: torch's loaders keep two for each worker.
    """
    for _ in range(2 + 2 * workers):
        step()
    return measure({"": step}, seconds, warm_up=False)[""]


def release_heap() -> None:
    """Make room for other processes. A forked worker would hold a second copy of a kept heap."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


class Mismatch(AssertionError):
    """A contender computes something else, so its time means nothing."""


def check_equal(name: str, found: Tensor, expected: Tensor) -> None:
    """Raise unless the two differ by rounding alone, relative to the size of the whole."""
    if found.shape != expected.shape:
        raise Mismatch(f"{name} gives shape {list(found.shape)}, not {list(expected.shape)}.")
    tolerance = 1e-4 if found.dtype.itemsize >= 4 else 2e-2
    found, expected = found.detach().float(), expected.detach().float()
    error, size = float(torch.dist(found, expected)), float(expected.norm())
    if not error <= tolerance * size:
        raise Mismatch(f"{name} is off by {error:.3g} in a result of norm {size:.3g}.")
