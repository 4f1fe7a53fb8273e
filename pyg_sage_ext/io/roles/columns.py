"""The column that an option names, or that has a usual name."""

import math
import re
from collections.abc import Collection, Sequence

from pyg_sage_ext.io.cells.numbers import plain_number
from pyg_sage_ext.io.messages import quoted
from pyg_sage_ext.io.names import fold, singulars, usual
from pyg_sage_ext.io.options import Options, Remembered
from pyg_sage_ext.io.sources.table import Table

# Folded names, the most telling first.
ID = ("nodeid", "id", "node")
ANY_ID = (*ID, "vertex", "name", "index")
SOURCE = ("source", "src", "from", "sourceid", "fromnodeid", "startid", "id1", "node1", "u")
TARGET = (
    *("target", "dst", "dest", "destination", "to"),
    *("targetid", "tonodeid", "endid", "id2", "node2", "v"),
)
WEIGHT = ("weight", "weights", "edgeweight", "w")
FEATURE = ("featureid", "featurename", "feature")
LABEL = ("label", "labels", "class", "target", "y")
KNOWN = {*WEIGHT, *FEATURE, *LABEL, "split", "value"}
ID_ENDINGS = ("id", "key", "code", "no", "nr", "number", "uuid")


def is_number(cell: str) -> bool:
    return not math.isnan(plain_number(cell.replace(",", ".")))


def is_fraction(cell: str) -> bool:
    return plain_number(cell.replace(",", ".")) % 1 > 0


def type_names(node_type: str | None) -> list[str]:
    """The folded names of a column that is called after a type."""
    endings = ("id", "", *ID_ENDINGS[1:], "name")
    nouns = singulars(fold(node_type)) if node_type else []
    return [noun + ending for noun in nouns for ending in endings]


def find(table: Table, name: str | None) -> int | None:
    """The column called `name`, or else the one of that number: 1 is the first and -1 the last."""
    if name is None:
        return None
    if re.fullmatch(r"-\d+", name) and name not in (table.names or ()):
        return table.columns[int(name)] if 0 < -int(name) <= len(table.columns) else None
    if len(found := table.header.find(name)) > 1:
        raise ValueError(f"{table.origin} has {len(found)} columns named {name!r}.")
    if found:
        return found[0]
    return int(name) - 1 if name.isdecimal() and int(name) - 1 in table.columns else None


def require(table: Table, name: str, option: str) -> int:
    if (column := find(table, name)) is not None:
        return column
    have = f"Its columns are {table.titles(table.columns)}."
    if table.names is None:
        have = f"It has no header, so give a number from 1 to {len(table.columns)}."
    if isinstance(name, Remembered):
        have = f"The model was trained with that one, so add it or give `{option}`. {have}"
    raise ValueError(f"{table.origin} has no column {name!r} for `{option}`. {have}")


def given(table: Table, options: Options, option: str) -> list[int]:
    """The columns of an option that names several. Those that a model remembers may be gone."""
    names = getattr(options, option)
    there = (n for n in names if not isinstance(n, Remembered) or find(table, n) is not None)
    return [require(table, name, option) for name in there]


def named(table: Table, words: Sequence[str], among: Collection[int | None]) -> int | None:
    """The column with the earliest of the folded `words` for its name."""
    return next((column for column in table.header.usual(*words) if column in among), None)


def ask_about_marks(table: Table, marks: Sequence[str], question: str, otherwise: str) -> None:
    """An empty text among the marks of `missing` says that there are no others."""
    if marks and "" not in (known := table.spelling.missing):
        # A number that marks an empty cell here may well be a value in another table.
        own = [f"{table.role}={mark}" if is_number(mark) else mark for mark in (*known, *marks)]
        answers = {"an empty cell": own, otherwise: [*own[: len(known)], ""]}
        table.ask(f"{quoted(marks)} {question}", {k: {"missing": v} for k, v in answers.items()})


def header_score(cells: Sequence[str], role: str, options: Options) -> int:
    """2 or more for a row that is a header whatever the nodes are called, and 0 for no sign."""
    words = set(map(usual, cells))
    flags = {fold(name) for name in options.column_names(role) if not is_number(name)} - {""}
    if len(cells) < 2:
        return 0
    if flags & {*words, *map(fold, cells)} or list(cells) == ["", *map(str, range(len(cells) - 1))]:
        return 3
    if role == "edges":
        ends = words & set(SOURCE), words & set(TARGET)
        like_nodes = any(len(word) == 1 or word[-1] == "1" for word in ends[0])  # u, node1
        return 2 - like_nodes if all(ends) else 0
    return 1 + bool(words & KNOWN) if words & set(ANY_ID) else 0
