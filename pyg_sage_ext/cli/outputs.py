"""Refusing an output before the work, and not after it."""

import importlib.util
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from pyg_sage_ext.io.atomic import check_writable


def check_outputs(
    outputs: Sequence[Path], inputs: Sequence[Path], settings: dict[str, Any]
) -> None:
    """Also makes the folders that `settings` name, since an output may lie in one."""
    for name in ("checkpoint", "scratch"):
        if name in settings:
            if os.path.isfile(settings[name]):
                raise ValueError(f"`{name}` needs a folder, but {settings[name]} is a file.")
            os.makedirs(settings[name], exist_ok=True)
    for place, output in enumerate(outputs):
        for others, role in ((inputs, "an input"), (outputs[:place], "another output")):
            if any(_same_file(output, other) for other in others):
                raise ValueError(f"Will not write {output}: it is {role}. Choose another name.")
        check_writable(output)


def check_id_list(outputs: Sequence[Path]) -> None:
    """The user never named the list beside a matrix, so it must not replace a file of theirs."""
    if len(outputs) == 2 and outputs[1].exists() and not outputs[0].exists():
        raise ValueError(
            f"Will not write {outputs[0]}: its ids would replace {outputs[1]}. Choose another name."
        )


def sparing(path: str) -> str:
    """Where an interrupted run writes: Ctrl-C is also how one tries to save the earlier file."""
    file = Path(path)
    taken = file.is_file() and file.stat().st_size > 0
    return str(file.with_suffix(f".interrupted{file.suffix}")) if taken else path


def check_plot(path: str) -> None:
    if Path(path).suffix.lower() not in (".png", ".svg", ".pdf"):
        raise ValueError(f"Cannot draw {path}: end its name in .png, .svg or .pdf.")
    require("matplotlib", "--plot")


def require(module: str, what: str) -> None:
    if importlib.util.find_spec(module) is None:
        raise ModuleNotFoundError(
            f"{what} needs {module}, which comes with the extra cli: "
            "pip install 'pyg_sage_ext[cli]'."
        )


def _same_file(first: Path, second: Path) -> bool:
    if first.exists() and second.exists():
        return first.is_file() and os.path.samefile(first, second)
    return first.resolve() == second.resolve()
