"""Every draw in training follows from the seed and its place in the run, never from earlier draws.

So a resumed run needs no generator state, and all ranks agree without talking.
"""

import zlib
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from pyg_sage_ext.sampling.keys import derive


def subkey(key: int, *place: int | str) -> int:
    """An independent key for one use of `key`, named by words and numbers."""
    for part in place:
        key = derive(key, zlib.crc32(part.encode()) if isinstance(part, str) else part)
    return key >> 2  # Every generator takes a key that fits a signed integer.


def generator(key: int) -> torch.Generator:
    return torch.Generator().manual_seed(key)


def shuffled(values: Tensor, key: int) -> Tensor:
    return values[torch.randperm(len(values), generator=generator(key))]


def at_most(nodes: Tensor, count: int, key: int) -> Tensor:
    """`nodes`, or a sorted random `count` of them if there are more."""
    return nodes if len(nodes) <= count else shuffled(nodes, key)[:count].sort().values


class Initialising(TorchFunctionMode):
    """Modules built in this block draw their weights from `key`. Torch's global generator, which
    other threads may be using, is neither read nor moved."""

    def __init__(self, key: int) -> None:
        super().__init__()
        self.generator = generator(key)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if getattr(func, "__name__", "") in ("uniform_", "kaiming_uniform_", "normal_", "randn"):
            kwargs = kwargs | {"generator": self.generator}
        return func(*args, **kwargs)
