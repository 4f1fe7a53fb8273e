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

from pyg_sage_ext.kernels.numba.jit import inline

_STEP = 0x9E3779B97F4A7C15
_FIRST = 0xBF58476D1CE4E5B9
_SECOND = 0x94D049BB133111EB
_MASK = 2**64 - 1

_batch_keys: ContextVar[Iterator[int] | None] = ContextVar("batch_keys", default=None)


def new_key(generator: torch.Generator | None = None) -> int:
    """Take a key from torch's generator, so that draws follow `torch.manual_seed`."""
    device = "cpu" if generator is None else generator.device
    return int(torch.empty((), dtype=torch.int64, device=device).random_(generator=generator))


def derive(key: int, index: int) -> int:
    """The key of part `index` of the work that `key` stands for, in [0, 2^64)."""
    z = (int(key) + _STEP * (int(index) + 1)) & _MASK
    z = ((z ^ (z >> 30)) * _FIRST) & _MASK
    z = ((z ^ (z >> 27)) * _SECOND) & _MASK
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


@inline
def bits(key: np.uint64, index: int) -> np.uint64:
    """`derive`, inside a kernel."""
    # Numba turns a mix of signed and unsigned integers into floats, hence every cast.
    z = key + np.uint64(_STEP) * np.uint64(index + 1)
    z = (z ^ (z >> np.uint64(30))) * np.uint64(_FIRST)
    z = (z ^ (z >> np.uint64(27))) * np.uint64(_SECOND)
    return z ^ (z >> np.uint64(31))


@inline
def below(random: np.uint64, bound: int) -> np.int64:
    """Uniform in [0, bound), for bound < 2^32: the high 64 bits of `random * bound`."""
    half = np.uint64(32)
    high = (random >> half) * np.uint64(bound)
    low = (random & np.uint64(0xFFFFFFFF)) * np.uint64(bound)
    return np.int64((high + (low >> half)) >> half)


@inline
def fraction(random: np.uint64) -> np.float64:
    """Uniform in [0, 1)."""
    return np.float64(random >> np.uint64(11)) * 2.0**-53
