"""The counter-based generator: a random number is a hash of a key and of where it is used.

No state passes from one draw to the next, so a batch does not depend on the thread, worker or
device that makes it. The hash is SplitMix64's.
"""

import contextlib
import itertools
from collections.abc import Iterator
from contextvars import ContextVar

import numpy as np
import torch

from pyg_sage_ext.kernels.numba.sampling.hashing import FIRST, SECOND, STEP

_MASK = 2**64 - 1

_batch_keys: ContextVar[Iterator[int] | None] = ContextVar("batch_keys", default=None)


def new_key(generator: torch.Generator | None = None) -> int:
    """Take a key from torch's generator, so that draws follow `torch.manual_seed`."""
    device = "cpu" if generator is None else generator.device
    return int(torch.empty((), dtype=torch.int64, device=device).random_(generator=generator))


def derive(key: int, index: int) -> int:
    """The key of part `index` of the work that `key` stands for, in [0, 2^64)."""
    z = (int(key) + STEP * (int(index) + 1)) & _MASK
    z = ((z ^ (z >> 30)) * FIRST) & _MASK
    z = ((z ^ (z >> 27)) * SECOND) & _MASK
    return z ^ (z >> 31)


@contextlib.contextmanager
def keyed(key: int) -> Iterator[None]:
    """Make every `next_key` in the block follow from `key`, through PyG's calls in between."""
    token = _batch_keys.set(derive(key, index) for index in itertools.count())
    try:
        yield
    finally:
        _batch_keys.reset(token)


def next_key() -> int:
    """The next key of the batch being made or, outside our loaders, one from torch."""
    keys = _batch_keys.get()
    return new_key() if keys is None else next(keys)


def generator(key: int) -> np.random.Generator:
    """For draws that need no kernel."""
    return np.random.default_rng(key & _MASK)
