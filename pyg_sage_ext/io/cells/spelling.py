"""How cells are spelt, which of them are missing, and the error about those that cannot be read."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import timedelta
from itertools import count
from typing import Any, NamedTuple

import numpy as np

from pyg_sage_ext.io.messages import advice

Cells = np.ndarray | Sequence[Any]

# In lower case: what programs, people and spreadsheets write where they have no value.
EMPTY_MARKS = frozenset(
    ("", "nan", "na", "<na>", "nat", "null", "\\n", "n/a", "#n/a", "none", *"?-\u2013\u2014")
)
ERROR_MARKS = frozenset(("#n/a", "#ref!", "#value!", "#div/0!", "#name?", "#num!", "#null!"))


@dataclass(frozen=True)
class Spelling:
    """What is known about the cells of a table or column. None is not known."""

    decimal: str | None = None
    missing: tuple[str, ...] = ()  # Further marks of an empty cell, in any kind of column.
    comma_locale: bool = False  # 1.234 may mean 1234, as it may between semicolons.
    day_first: bool | None = None
    unit: str = ""  # What all of a column's numbers carry, such as kg.


class Fault(NamedTuple):
    """The cell of `column` at `index`, from 0. `readings` maps each thing that the user may have
    meant to the keywords that say so."""

    column: str
    index: int  # type: ignore[assignment]
    cell: str
    problem: str
    readings: Mapping[str, Mapping[str, Any]]

    def describe(self, title: str) -> str:
        return f"{title} holds {self.cell[:60]!r}, {self.problem}."


class CellError(ValueError):
    """The first fault of each column that has one. Its text names no row: a reader knows how its
    rows are numbered, and calls each fault's `describe`."""

    def __init__(self, faults: Sequence[Fault]) -> None:
        super().__init__(faults)
        self.faults = faults

    def __str__(self) -> str:
        lines = (f.describe(f"Column {f.column!r}") + advice(f.readings) for f in self.faults)
        return "\n".join(lines)


def is_missing(text: str) -> bool:
    """Whether `text` is a usual mark for no number or no date. Among words it may be a word."""
    return (text := text.lower()) in EMPTY_MARKS or text in ERROR_MARKS


def text_of(value: Any) -> str:
    """A Python value as the cell that a table would hold for it."""
    if isinstance(value, str):
        return value.strip()
    if value is None or value is np.ma.masked:
        return ""
    if isinstance(value, bool | np.bool_):
        return str(bool(value)).lower()
    if isinstance(value, float | np.floating):
        return "" if math.isnan(value) else str(value).removesuffix(".0")
    if isinstance(value, timedelta | np.timedelta64):
        return text_of(float(np.timedelta64(value) / np.timedelta64(1, "s")))
    if isinstance(value, np.datetime64):
        return text_of(value.astype("datetime64[us]").item())
    if getattr(value, "ndim", None) == 0 and not isinstance(value, np.generic):
        return text_of(value.item())
    if isinstance(value, Sequence | set) or getattr(value, "ndim", None):
        return "|".join(filter(None, map(text_of, value)))
    return "" if is_missing(str(value)) else str(value)


def distinct(cells: Cells, spelling: Spelling) -> tuple[list[str], np.ndarray]:
    """The distinct cells as text without the spaces around it, and each row's place among them.
    Place 0 is the empty cell, which also stands for the marks in `spelling.missing`."""
    if isinstance(cells, np.ndarray) and cells.dtype.kind not in "OUT":
        axis = 0 if cells.ndim > 1 else None
        values, rows = np.unique(np.ma.getdata(cells), return_inverse=True, axis=axis)
        texts, places = distinct(list(values), spelling)
        empty = np.ma.getmaskarray(cells).all(tuple(range(1, cells.ndim)))
        return texts, np.where(empty, 0, places[rows.reshape(-1)])
    seen: dict[str, int] = {}
    texts = texts_of(cells, spelling)
    first_rows = np.fromiter(map(seen.setdefault, texts, count()), np.int64, len(texts))
    return list(seen), (np.cumsum(first_rows == np.arange(len(texts))) - 1)[first_rows[1:]]


def texts_of(cells: Cells, spelling: Spelling) -> list[str]:
    """An empty text, and then that of each row."""
    rows = cells.tolist() if isinstance(cells, np.ndarray) else cells
    texts = ["", *[cell.strip() if type(cell) is str else text_of(cell) for cell in rows]]
    marks = {text_of(mark) + end for mark in spelling.missing for end in ("", ".0")}
    return ["" if text in marks else text for text in texts] if marks else texts
