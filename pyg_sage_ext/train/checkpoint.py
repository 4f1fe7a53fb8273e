"""One file that holds the last finished epoch, from which a run goes on bit for bit."""

from pathlib import Path
from typing import Any

from torch import Tensor

from pyg_sage_ext.io.atomic import check_writable
from pyg_sage_ext.model import version1
from pyg_sage_ext.model.archive import VERSION, read_archive, write_archive
from pyg_sage_ext.train.ranks import Ranks
from pyg_sage_ext.train.settings import Settings
from pyg_sage_ext.train.state import State


class Checkpoint:
    """The checkpoint of one run. Only rank 0 touches the folder, so hosts need not share it."""

    def __init__(self, folder: str, name: str, resume: bool, ranks: Ranks) -> None:
        self.path, self.resume = Path(folder, f"{name}.safetensors"), resume
        self.ranks = ranks
        self._saved = ranks.from_first(self._read)
        self.begun_in = self._saved[0].get("begun_in", 1) if self._saved else VERSION

    def start(self, state: State, digest: str) -> None:
        """Brings `state` up to the saved epoch, if there is one. `digest` is the data's."""
        # No step depends on how many epochs are to come, so a finished run can be extended.
        run = state.settings.of_model() | {"epochs": None, "processes": self.ranks.size}
        self.header = {"run": run, "data": digest, "begun_in": self.begun_in}
        if self._saved is None:
            return
        (header, tensors), self._saved = self._saved, None
        # A setting that is newer than the file had its default there.
        saved = Settings().resolved().of_model() | header["run"]
        for name, value in run.items():
            if saved[name] != value:
                raise ValueError(
                    f"{self.path} was made with {name} {saved[name]}, not {value}. Resume with the "
                    "same settings, or choose another folder."
                )
        if self.ranks.any(header["data"] != digest):
            raise ValueError(
                f"{self.path} was made on other data. Resume on the same graph, labels and split, "
                "or choose another folder."
            )
        state.restore(header["history"], tensors)

    def save(self, state: State) -> None:
        header = self.header | {"history": state.history}
        self.ranks.from_first(
            lambda: write_archive(self.path, "checkpoint", header, state.tensors())
        )

    def _read(self) -> tuple[dict[str, Any], dict[str, Tensor]] | None:
        import safetensors  # noqa: F401  (Like the folder: if it is missing, fail before an epoch.)

        self.path.parent.mkdir(parents=True, exist_ok=True)
        check_writable(self.path)
        for unfinished in self.path.parent.glob(f".*.{self.path.name}"):  # left by a kill
            unfinished.unlink()
        if not self.path.exists():
            return None
        if not self.resume:
            raise FileExistsError(
                f"{self.path} holds an earlier run. Add `resume` to go on with it, or choose "
                "another folder."
            )
        version, header, tensors = read_archive(self.path, "checkpoint")
        return header, version1.renamed(tensors) if version == 1 else tensors
