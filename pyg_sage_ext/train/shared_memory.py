"""Handing a value to the other processes of a host without a copy of its arrays in each.

The value is pickled into a file in memory, with its arrays laid out so that they can be mapped. The
file has no name, so the system frees it when its last process ends, however that happens. The
others open it through ``/proc``, which is why this needs Linux.
"""

import ctypes
import dataclasses
import mmap
import os
import pickle
import secrets
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO, Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from pyg_sage_ext.graph.mapped import mapped_at
from pyg_sage_ext.ops.exchange import as_bytes
from pyg_sage_ext.ops.features import csr

_SMALL = 1 << 16  # bytes, up to which each process gets a copy of an array
_ALIGNMENT = 64
_CLOSE_ON_EXEC = 1


class Address(NamedTuple):
    """Of a file that a process has open."""

    process: int
    descriptor: int
    name: str

    @staticmethod
    def of(descriptor: int) -> "Address":
        return Address(os.getpid(), descriptor, os.readlink(f"/proc/self/fd/{descriptor}"))

    @property
    def path(self) -> str:
        return f"/proc/{self.process}/fd/{self.descriptor}"

    def is_in_reach(self) -> bool:
        """On another host or in another container, the numbers mean some other file or none."""
        try:
            return os.readlink(self.path) == self.name
        except OSError:
            return False


@contextmanager
def memory_file() -> Iterator[IO[bytes]]:
    # From the C library, since conda's builds of Python lack os.memfd_create.
    library = ctypes.CDLL(None, use_errno=True) if sys.platform == "linux" else None
    if (create := getattr(library, "memfd_create", None)) is None:
        raise OSError("This system has no files in memory.")
    if (descriptor := create(f"pyg-sage-{secrets.token_hex(16)}".encode(), _CLOSE_ON_EXEC)) < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    with open(descriptor, "w+b") as file:
        yield file


def parts_of(value: Any) -> Iterator[Any]:
    """`value` and all that its dataclasses, dicts and tuples hold, in a fixed order."""
    if value is None or isinstance(value, str | int | float):
        return
    yield value
    if dataclasses.is_dataclass(value):
        value = tuple(getattr(value, field.name) for field in dataclasses.fields(value))
    if isinstance(value, dict | tuple):
        for part in value.values() if isinstance(value, dict) else value:
            yield from parts_of(part)


class Packed(NamedTuple):
    file: Address
    start: int  # of the pickle, which follows the arrays


def pack(value: Any, known: list[Any], file: IO[bytes]) -> Packed:
    """The `known` objects, of which every process has its own, are only referred to. So are the
    arrays in a mapped file, and so `value` must live until the others have unpacked it."""
    with memory_file() as pickled:
        _Pickler(pickled, file, known).dump(value)
        start = file.tell()
        pickled.seek(0)
        file.writelines(iter(lambda: pickled.read(1 << 20), b""))
    file.flush()
    return Packed(Address.of(file.fileno()), start)


def unpack(packed: Packed, known: list[Any], writable: bool) -> Any:
    """Large arrays are read-only. If they are to be `writable`, a page is copied once written."""
    with open(packed.file.path, "rb") as file:
        file.seek(packed.start)
        return _Unpickler(file, known, writable).load()


class _Array(NamedTuple):
    number: int  # the same for the same object
    home: Address | int  # a file, or the number of a known tensor of the same storage
    offset: int  # in bytes
    shape: tuple[int, ...]
    strides: tuple[int, ...]  # in bytes
    dtype: Any  # torch's or NumPy's


def _is_dense(value: Any) -> bool:
    is_plain = type(value) is Tensor and value.is_cpu and not value.requires_grad
    return is_plain and value.layout == torch.strided and value.numel() > 0


class _Pickler(pickle.Pickler):
    def __init__(self, pickled: IO[bytes], arrays: IO[bytes], known: list[Any]) -> None:
        super().__init__(pickled, pickle.HIGHEST_PROTOCOL)
        self._file, self._kept = arrays, [*known]  # kept, so that no id is used again
        self._found: dict[int, Any] = {id(part): number for number, part in enumerate(known)}
        self._storages = {
            (part.untyped_storage().data_ptr(), part.dtype): number
            for number, part in enumerate(known)
            if _is_dense(part)
        }

    def reducer_override(self, value: Any) -> Any:
        if type(value) is Tensor and value.is_sparse_csr:  # torch's own way keeps it alive for good
            return csr, (value.crow_indices(), value.col_indices(), value.values(), value.shape)
        return NotImplemented

    def persistent_id(self, value: Any) -> Any:
        if id(value) not in self._found:
            is_array = isinstance(value, np.ndarray) and not np.ma.isMaskedArray(value)
            if is_array and value.nbytes > _SMALL and value.dtype.kind in "biufmMSU":
                self._found[id(value)] = self._array(value, value.ctypes.data, value.strides)
            elif _is_dense(value):
                strides = tuple(step * value.itemsize for step in value.stride())
                self._found[id(value)] = self._array(value, value.data_ptr(), strides)
        return self._found.get(id(value))

    def _array(self, value: Any, address: int, strides: tuple[int, ...]) -> _Array:
        self._kept.append(value)
        home, offset = self._home(value, address) if min(strides, default=0) >= 0 else (None, 0)
        if home is None:
            self._file.write(bytes(-self._file.tell() % _ALIGNMENT))
            home, offset = Address.of(self._file.fileno()), self._file.tell()
            if isinstance(value, Tensor):
                self._file.write(as_bytes(value).numpy().data)
            else:
                self._file.write(np.ascontiguousarray(value).reshape(-1).view(np.uint8).data)
            sizes = np.cumprod([value.itemsize, *value.shape[:0:-1]])[::-1]
            strides = tuple(sizes.tolist()[: value.ndim])
        return _Array(len(self._kept), home, offset, tuple(value.shape), strides, value.dtype)

    def _home(self, value: Any, address: int) -> tuple[Address | int | None, int]:
        """Where the other processes can find an array as it lies."""
        if isinstance(value, Tensor):
            start = value.untyped_storage().data_ptr()
            if (start, value.dtype) in self._storages:
                return self._storages[start, value.dtype], address - start
        mapped = mapped_at(address) if value.nbytes > _SMALL else None
        if mapped is None or (descriptor := mapped.descriptor()) is None:
            return None, 0
        return Address.of(descriptor), mapped.offset


class _Unpickler(pickle.Unpickler):
    def __init__(self, file: IO[bytes], known: list[Any], writable: bool) -> None:
        super().__init__(file)
        self._known, self._access = known, mmap.ACCESS_COPY if writable else mmap.ACCESS_READ
        self._maps: dict[Address, mmap.mmap] = {}
        self._arrays: dict[int, Any] = {}

    def persistent_load(self, found: Any) -> Any:
        if isinstance(found, int):
            return self._known[found]
        if found.number not in self._arrays:
            self._arrays[found.number] = self._array(*found[1:])
        return self._arrays[found.number]

    def _array(self, home: Address | int, offset: int, shape: Any, strides: Any, dtype: Any) -> Any:
        size = dtype.itemsize
        steps = [stride // size for stride in strides]
        if isinstance(home, int):
            return self._known[home].as_strided(shape, steps, offset // size)
        if home not in self._maps:
            with open(home.path, "rb") as file:
                self._maps[home] = mmap.mmap(file.fileno(), 0, access=self._access)
        count = size + sum((n - 1) * stride for n, stride in zip(shape, strides, strict=True))
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "The given buffer is not writable")
            memory = torch.frombuffer(
                self._maps[home], dtype=torch.uint8, count=count, offset=offset
            )
        if not isinstance(dtype, torch.dtype):  # through torch, or Numba would compile anew
            return np.ndarray(shape, dtype, memory.numpy().data, strides=strides)
        return (memory.clone() if count <= _SMALL else memory).view(dtype).as_strided(shape, steps)
