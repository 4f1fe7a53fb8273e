"""The distinct values of an array of ids, on the host."""

import numpy as np
from numpy.typing import NDArray


def distinct(ids: NDArray) -> NDArray:
    """`np.unique`, which from NumPy 2.3 on builds a hash table and takes several times as long."""
    ids = np.sort(ids)
    is_first = np.ones(len(ids), np.bool_)
    is_first[1:] = ids[1:] != ids[:-1]
    return ids[is_first]
