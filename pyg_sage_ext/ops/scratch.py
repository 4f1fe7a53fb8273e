"""Tensors that live in a file, for results that are larger than the memory."""

import math
import os
import tempfile

import numpy as np
import torch
from torch import Tensor

_CHUNK_BYTES = 1 << 22


def in_file(folder: str | os.PathLike[str], shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    """Room in `folder`. The file has no name, so it goes with the tensor or the process."""
    size = math.prod(shape) * dtype.itemsize
    if size == 0:
        return torch.empty(shape, dtype=dtype, device="cpu")
    with tempfile.TemporaryFile(dir=folder) as file:
        # Claim the blocks now: a full disk is an OSError here, but a bus error under a map.
        zeros = memoryview(bytes(min(size, _CHUNK_BYTES)))
        for start in range(0, size, _CHUNK_BYTES):
            file.write(zeros[: size - start])
        file.flush()
        mapped = np.memmap(file, np.uint8, "r+", shape=(size,))
    return torch.from_numpy(mapped).view(dtype).view(shape)
