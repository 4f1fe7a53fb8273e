"""A matrix of features that stays in its file."""

import tempfile
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pyg_sage_ext.io.sources.paths import ending, is_path, local, origin_of

_VALUES_AT_ONCE = 1 << 22
_DTYPES = ("float16", "float32", "float64", "bool", "uint8", "int8", "int16", "int32", "int64")
_scans = ContextVar("scans", default=True)


@contextmanager
def scanning(wanted: bool) -> Iterator[None]:
    """Whether a matrix is read whole inside, to check it. Ranks that each read only their own range
    find a cell that is not finite later, by the model's output."""
    token = _scans.set(wanted)
    try:
        yield
    finally:
        _scans.reset(token)


def is_array(source: Any) -> bool:
    return isinstance(source, np.ndarray | Tensor) or (is_path(source) and ending(source) == ".npy")


def load_array(source: Any) -> np.ndarray:
    """An array as it is, or a read-only memory map of a .npy file."""
    if not is_path(source):
        return source.numpy(force=True) if isinstance(source, Tensor) else source
    try:
        return np.lib.format.open_memmap(local(source), mode="r")
    except (ValueError, EOFError) as error:
        raise ValueError(
            f"{source} is not a whole, unpacked .npy file of numbers or strings: {error}."
        ) from error


def read_matrix(source: Any) -> Tensor:
    """A .npy file as a read-only memory map, or an array in place, checked in one pass."""
    array, origin = load_array(source), origin_of(source, "features")
    if array.ndim != 2 or not array.size:
        raise ValueError(f"{origin} has shape {array.shape}, but must be [nodes, features].")
    if array.dtype.name not in _DTYPES or not array.dtype.isnative:
        raise ValueError(f"{origin} holds {array.dtype}. Save it as float32 or float16.")
    if np.ma.is_masked(array):
        row, column = np.argwhere(np.ma.getmask(array))[0]
        raise ValueError(
            f"{origin}: [{row}, {column}] is masked, but must be a number. Fill it in."
        )
    if not array.flags.c_contiguous:
        array = _by_rows(array)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The given NumPy array is not writable")
        x = torch.from_numpy(array)
    step = max(_VALUES_AT_ONCE // x.size(1), 1)
    for start in range(0, len(x) if x.is_floating_point() and _scans.get() else 0, step):
        rows = x[start : start + step]
        if not torch.stack(rows.aminmax()).float().isfinite().all():
            row, column = (~rows.float().isfinite()).nonzero()[0].tolist()
            raise ValueError(
                f"{origin}: [{start + row}, {column}] is {float(rows[row, column])}, but must be "
                "a finite float32 number. Fill it in."
            )
    return x


def _by_rows(array: np.ndarray) -> np.ndarray:
    """A copy in which each row is in one piece, as the kernels read it. `np.save` stores a data
    frame's values by columns. A file is copied to a nameless file, which no crash leaves."""
    if not isinstance(array, np.memmap):
        return np.ascontiguousarray(array)
    with tempfile.TemporaryFile() as file:
        step = max(_VALUES_AT_ONCE // array.shape[1], 1)
        file.writelines(array[row : row + step].tobytes() for row in range(0, len(array), step))
        file.flush()
        return np.memmap(file, array.dtype, "r", shape=array.shape)
