"""Random numbers inside a kernel: SplitMix64's hash of a key and a position."""

import numpy as np

from pyg_sage_ext.kernels.numba.jit import inline

STEP = 0x9E3779B97F4A7C15
FIRST = 0xBF58476D1CE4E5B9
SECOND = 0x94D049BB133111EB


@inline
def bits(key: np.uint64, index: int) -> np.uint64:
    """The random number at `index` of the stream that `key` names."""
    # Numba turns a mix of signed and unsigned integers into floats, hence every cast.
    z = key + np.uint64(STEP) * np.uint64(index + 1)
    z = (z ^ (z >> np.uint64(30))) * np.uint64(FIRST)
    z = (z ^ (z >> np.uint64(27))) * np.uint64(SECOND)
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
