"""Refusing an output before the work, and not after it."""

import importlib.util
import os
from collections.abc import Sequence
from pathlib import Path

from pyg_sage_ext.io.atomic import check_writable


def check_outputs(outputs: Sequence[Path], inputs: Sequence[Path]) -> None:
    for place, output in enumerate(outputs):
        for others, role in ((inputs, "an input"), (outputs[:place], "another output")):
            if any(_same_file(output, other) for other in others):
                raise ValueError(f"Will not write {output}: it is {role}. Choose another name.")
        check_writable(output)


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
