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

    def __init__(self, folder: str, name: str, settings: Settings, ranks: Ranks) -> None:
        self.path, self.ranks = Path(folder, f"{name}.safetensors"), ranks
        self.resume = settings.resume
        # No step depends on how many epochs are to come, so a finished run can be extended.
        run = settings.of_model() | {"epochs": None, "processes": ranks.size}
        self.header: dict[str, Any] = {"run": run, "begun_in": VERSION}
        self._saved = ranks.from_first(self._read)
        if self._saved:
            self.header["begun_in"] = self._saved[0].get("begun_in", 1)

    def start(self, state: State, digest: str) -> None:
        """Brings `state` up to the saved epoch, if there is one. `digest` is the data's."""
        self.header["data"], saved, self._saved = digest, self._saved, None
        if saved:
            if self.ranks.any(saved[0]["data"] != digest):
                raise ValueError(
                    f"{self.path} was made on other data. Resume on the same graph, labels and "
                    "split, or choose another folder."
                )
            state.restore(saved[0]["history"], saved[1])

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
        for name, value in self.header["run"].items():
            # A setting that is newer than the file had its default there.
            if (saved := header["run"].get(name, getattr(Settings, name, None))) != value:
                raise ValueError(
                    f"{self.path} was made with {name} {saved}, not {value}. Resume with the same "
                    "settings, or choose another folder."
                )
        return header, version1.renamed(tensors) if version == 1 else tensors
