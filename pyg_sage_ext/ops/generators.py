"""Where the layers' random draws come from: torch's generators, unless a thread has its own."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

import torch


class _Own(threading.local):
    def __init__(self) -> None:
        self.generators: dict[str, torch.Generator] = {}


_own = _Own()


def generator_for(device_type: str) -> torch.Generator | None:
    """None stands for torch's global generator."""
    return _own.generators.get(device_type)


@contextmanager
def seeded(key: int, device: torch.device | str = "cpu") -> Iterator[None]:
    """In this block and thread, dropout keys and the LSTM's shuffles follow from `key` alone.
    Torch's global generators, which other threads may be using, are neither read nor moved."""
    devices = {torch.device("cpu"), torch.device(device)}
    before = _own.generators
    _own.generators = {each.type: torch.Generator(each).manual_seed(key) for each in devices}
    try:
        yield
    finally:
        _own.generators = before
