"""Exact inference for a network: shared among the ranks, checked, and on disk where asked."""

import os
import tempfile
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from pyg_sage_ext.model.network import Network, View, finite
from pyg_sage_ext.nn.inference import BATCH_SIZE, infer
from pyg_sage_ext.train.ranks import Ranks

_CHUNK_BYTES = 1 << 22
_BATCH_VALUES = 1 << 22  # so that wide rows come in smaller batches


@dataclass(frozen=True)
class Scorer:
    """With a `scratch` folder, every matrix that has a row per node lives in a file there."""

    ranks: Ranks
    scratch: str | os.PathLike[str] | None

    def __post_init__(self) -> None:
        if self.scratch is not None:
            os.makedirs(self.scratch, exist_ok=True)

    def __call__(
        self, network: Network, view: View, nodes: Tensor | None, embed: bool = False
    ) -> Tensor:
        """The outputs or the embeddings of `nodes`, on the CPU."""

        def compute(nodes: Tensor | None) -> Tensor:
            in_place = view.features.in_place(network.device) is not None
            widest = max(view.features.row_size, network.settings.hidden_channels)
            return infer(
                network.model,
                view.features.x,
                view.graph.adjacency,
                nodes=nodes,
                depth=network.embedding_depth if embed else None,
                batch_size=min(BATCH_SIZE, _BATCH_VALUES // widest + 1),
                allocate=None if self.scratch is None else self.matrix,
                read_rows=None if in_place else view.features.rows,
            ).cpu()

        with torch.autocast(network.device.type, enabled=False):
            out = compute(None) if nodes is None else self.ranks.sharded(compute, nodes)
        return finite(out, view)  # After the gather, so that every rank raises the same error.

    def matrix(self, rows: int, width: int, dtype: torch.dtype) -> Tensor:
        """Room on the host. A scratch file has no name, so it goes with the tensor or process."""
        size = rows * width * dtype.itemsize
        if self.scratch is None or size == 0:
            return torch.empty(rows, width, dtype=dtype)
        with tempfile.TemporaryFile(dir=self.scratch) as file:
            # Claim the blocks now: a full disk is an OSError here, but a bus error under a map.
            zeros = memoryview(bytes(min(size, _CHUNK_BYTES)))
            for start in range(0, size, _CHUNK_BYTES):
                file.write(zeros[: size - start])
            file.flush()
            mapped = np.memmap(file, np.uint8, "r+", shape=(size,))
        return torch.from_numpy(mapped).view(dtype).view(rows, width)
