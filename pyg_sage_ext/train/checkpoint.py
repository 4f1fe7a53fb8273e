"""One file that holds the last finished epoch, from which a run goes on bit for bit."""

import hashlib
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any

from torch import Tensor

from pyg_sage_ext.graph.schema import Schema
from pyg_sage_ext.io.atomic import check_writable
from pyg_sage_ext.model.archive import VERSION, packed, read_archive, unpacked, write_archive
from pyg_sage_ext.model.migrations import checkpoints, links, version1
from pyg_sage_ext.model.network import Network
from pyg_sage_ext.tasks.task import Task
from pyg_sage_ext.train.ranks import Ranks
from pyg_sage_ext.train.run import Run
from pyg_sage_ext.train.settings import Settings
from pyg_sage_ext.train.state import State

# Their defaults follow the release or the other arguments. No task's split depends on them.
_INHERITED = ("min_gain", "average", "passes", "lr", "dropout", "weight_decay")


class Checkpoint:
    """The checkpoint of one run. Only rank 0 touches the folder, so hosts need not share it."""

    def __init__(self, folder: str, name: str, resume: bool, ranks: Ranks) -> None:
        self.path, self.resume = Path(folder, f"{name}.safetensors"), resume
        self.ranks = ranks
        self._saved = ranks.from_first(self._read)

    @property
    def has_former_links(self) -> bool:
        """Whether it is of a run that began under the link task of format 2."""
        header = self._saved[1] if self._saved else None
        return bool(
            header and header["run"].get("task") == "link" and header.get("begun_in", 1) < 3
        )

    def settings(self, given: Settings) -> Settings:
        """`given`, with the saved run's values in place of today's defaults."""
        if self._saved is None:
            return given
        saved = self._saved[1]["run"]
        validates = saved["patience"] and given.resolved().patience
        names = (*_INHERITED, "patience") if validates else _INHERITED
        found = {name: saved[name] for name in names}
        if self.has_former_links:
            found |= links.DEFAULTS | {
                name: saved[name] for name in ("num_layers", "num_neighbors")
            }
        return replace(given, **{k: v for k, v in found.items() if getattr(given, k) is None})

    def schema(self, task: Task) -> Schema | None:
        """That of the saved run, which goes on with the inputs that it began with."""
        if self._saved is None:
            return None
        version, header, tensors = self._saved
        if version < VERSION:
            schema = checkpoints.schema(task, header, tensors)
        else:
            schema = Schema.from_state(**unpacked(header["schema"], tensors))
        checkpoints.restore_loss(task, header)
        try:
            schema.check(task.graph)
            for node_type, node in schema.nodes.items():
                if node.has_table and node.table_rows != task.graph.num_nodes[node_type]:
                    raise self._other_data()
        except ValueError as error:
            raise self._other_data() from error
        return schema

    def restore_scales(self, network: Network) -> None:
        """Ahead of the weights, since the features are scaled before training starts."""
        for name, buffer in network.named_buffers(recurse=False) if self._saved else ():
            buffer.copy_(self._saved[2][f"network/{name}"])

    def start(self, state: State, run: Run) -> None:
        """Brings `state` up to the saved epoch, if there is one."""
        # No step depends on how many epochs are to come, so a finished run can be extended.
        settings = state.settings.of_model() | {"epochs": None, "processes": self.ranks.size}
        self._tensors: dict[str, Tensor] = {}
        schema = packed(run.network.schema.state(), "schema", self._tensors)
        self._header = {"run": settings, "data": _digest(run.fingerprint()), "schema": schema}
        if self._saved is None:
            self._header["begun_in"] = 2 if isinstance(run.task, links.FormerLink) else VERSION
            return
        (version, header, tensors), self._saved = self._saved, None
        self._header["begun_in"] = header.get("begun_in", 1)
        # A setting that is newer than the file had its default there.
        saved = Settings().resolved().of_model() | header["run"]
        for name, value in settings.items():
            if saved[name] != value:
                raise ValueError(
                    f"{self.path} was made with {name} {saved[name]}, not {value}. Resume with the "
                    "same settings, or choose another folder."
                )
        digest = self._header["data"]
        if version < VERSION:
            digest = _digest(checkpoints.fingerprint(run.task, run.view(run.task.graph)))
        if self.ranks.any(header["data"] != digest):
            raise self._other_data()
        state.restore(header["history"], tensors)

    def save(self, state: State) -> None:
        header = self._header | {"history": state.history}
        self.ranks.from_first(
            lambda: write_archive(self.path, "checkpoint", header, self._tensors | state.tensors())
        )

    def remove_others(self, pattern: str) -> None:
        """Those in this folder whose names match, and which this one supersedes."""

        def remove() -> None:
            for path in {*self.path.parent.glob(pattern + self.path.suffix)} - {self.path}:
                path.unlink()

        self.ranks.from_first(remove)

    def _other_data(self) -> ValueError:
        return ValueError(
            f"{self.path} was made on other data. Resume on the same graph, labels and split, or "
            "choose another folder."
        )

    def _read(self) -> tuple[int, dict[str, Any], dict[str, Tensor]] | None:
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
        header["run"] = checkpoints.SETTINGS | header["run"]
        return version, header, version1.renamed(tensors) if version == 1 else tensors


def _digest(parts: Iterable[Tensor]) -> str:
    result = hashlib.sha256()
    for tensor in parts:
        result.update(str(tensor.shape).encode())
        result.update(tensor.cpu().contiguous().numpy().data)
    return result.hexdigest()
