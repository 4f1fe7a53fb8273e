"""One file that holds the last finished epoch, from which a run goes on bit for bit."""

import hashlib
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from pyg_sage_ext.io.atomic import check_writable
from pyg_sage_ext.model.archive import read_archive, write_archive
from pyg_sage_ext.model.network import View
from pyg_sage_ext.train.ranks import Ranks
from pyg_sage_ext.train.settings import Settings
from pyg_sage_ext.train.state import State

_NAME = "checkpoint.safetensors"
_SAMPLED_ROWS = 1024


class Checkpoint:
    """The checkpoint of one run. Only rank 0 touches the folder, so hosts need not share it."""

    def __init__(self, folder: str, settings: Settings, ranks: Ranks, data_digest: str) -> None:
        self.path, self.resume, self.ranks = Path(folder, _NAME), settings.resume, ranks
        # No step depends on how many epochs are to come, so a finished run can be extended.
        self.run = settings.of_model() | {"epochs": None, "processes": ranks.size}
        self.data_digest = data_digest

    def start(self, state: State) -> None:
        """Brings `state` up to the saved epoch, if there is one."""
        if saved := self.ranks.from_first(self._read):
            state.restore(*saved)

    def save(self, state: State) -> None:
        header = {"run": self.run, "data": self.data_digest, "history": state.history}
        self.ranks.from_first(
            lambda: write_archive(self.path, "checkpoint", header, state.tensors())
        )

    def _read(self) -> tuple[list[dict[str, Any]], dict[str, Tensor]] | None:
        import safetensors  # noqa: F401  (Like the folder: if it is missing, fail before an epoch.)

        self.path.parent.mkdir(parents=True, exist_ok=True)
        check_writable(self.path)
        for unfinished in self.path.parent.glob(f".*.{_NAME}"):  # left by a kill during a write
            unfinished.unlink()
        if not self.path.exists():
            return None
        if not self.resume:
            raise FileExistsError(
                f"{self.path} holds an earlier run. Add `resume` to go on with it, or choose "
                "another folder."
            )
        header, tensors = read_archive(self.path, "checkpoint")
        for name, value in self.run.items():
            if header["run"].get(name) != value:
                raise ValueError(
                    f"{self.path} was made with {name} {header['run'].get(name)}, not {value}. "
                    "Resume with the same settings, or choose another folder."
                )
        if header["data"] != self.data_digest:
            raise ValueError(
                f"{self.path} was made on other data. Resume on the same graph, labels and split, "
                "or choose another folder."
            )
        return header["history"], tensors


def digest(view: View, *more: Tensor | None) -> str:
    """A fingerprint of the edges, of `more`, and of a sample of the feature rows."""
    graph, result = view.graph, hashlib.sha256()
    nodes = torch.arange(0, graph.num_nodes, max(graph.num_nodes // _SAMPLED_ROWS, 1))
    rows = None if view.features.learned else view.features.rows(nodes)
    sparse = rows is not None and rows.layout != torch.strided
    cells = (rows.col_indices(), rows.values()) if rows is not None and sparse else (rows,)
    for tensor in (graph.edge_index, graph.edge_weight, *cells, *more):
        if tensor is not None:
            result.update(str(tensor.shape).encode())
            result.update(tensor.cpu().contiguous().numpy().data)
    return result.hexdigest()
