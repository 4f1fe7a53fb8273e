"""A column of features before it is encoded, and what the text of a cell means.

Nothing here needs the database, so a few rows of Python values go the same way as a file.
"""

import math
import re
import unicodedata
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

NUMBER, YES_NO, DATE, VECTOR = "number", "yes/no", "date", "vector"
CATEGORY, TEXT, LIST = "category", "text", "list"
NUMERIC = (NUMBER, YES_NO)

# In lower case. Programs write the first group for an empty cell, and people the second.
BLANKS = ("", "nan", "na", "<na>", "nat", "null", "\\n")
MARKS = ("n/a", "#n/a", "none", "?", "-", "\u2013", "\u2014")
YES, NO = ("true", "yes", "t", "y"), ("false", "no", "f", "n")
FLAGS = dict.fromkeys(YES, "1") | dict.fromkeys(NO, "0")
UNITS = "$€£¥₹%"
TYPESET = str.maketrans("\u2018\u2019\u201c\u201d\u2010\u2011\u2013\u2014\u2212", "''\"\"-----")

_GAPS = frozenset(BLANKS + MARKS)
_UNSPACED = "\u3040-\u30ff\u3400-\u9fff"  # In Chinese and Japanese, each character is a word.
_MARKED = "\u0900-\u0963\u0966-\u0eff"  # South Asian vowel signs, which \w leaves out.
_WORD = re.compile(rf"[{_UNSPACED}]|(?:[^\W_{_UNSPACED}]|[{_MARKED}])+")
_ITEM = re.compile(r"""'([^']*)'|"([^"]*)"|([^\s,][^,]*)""")


@dataclass(frozen=True, eq=False, repr=False)
class Column:
    """A cell for each node. Numbers and vectors are `values`, with NaN for an empty cell. For the
    other kinds, `values` are places in the distinct `cells`."""

    kind: str
    values: np.ndarray
    cells: list[str] | None = None

    @staticmethod
    def of_texts(kind: str, texts: Iterable[str]) -> "Column":
        seen = {"": 0}
        places = np.fromiter((seen.setdefault(text, len(seen)) for text in texts), np.int64)
        return Column(kind, places, list(seen))

    def __len__(self) -> int:
        return len(self.values)

    def __repr__(self) -> str:
        return f"{self.kind}{list(self.values.shape)}"

    def take(self, rows: np.ndarray) -> "Column":
        return replace(self, values=self.values[rows])

    def placed(self, positions: np.ndarray, count: int) -> "Column":
        """`count` cells: these at `positions`, and empty ones elsewhere."""
        empty = np.nan if self.cells is None else 0
        values = np.full((count, *self.values.shape[1:]), empty, self.values.dtype)
        values[positions] = self.values
        return replace(self, values=values)

    def gaps(self) -> np.ndarray:
        if self.cells is None:
            return np.isnan(self.values if self.values.ndim == 1 else self.values[:, 0])
        return np.array([is_gap(cell) for cell in self.cells])[self.values]

    def texts(self) -> tuple[list[str], np.ndarray]:
        """The distinct cells as text, and each node's place among them."""
        if self.cells is not None:
            return self.cells, self.values
        axis = 0 if self.values.ndim > 1 else None
        distinct, places = np.unique(self.values, return_inverse=True, axis=axis)
        return [text_of(value) for value in distinct], places.reshape(-1)

    def numbers(self) -> np.ndarray:
        if self.cells is None and self.values.ndim == 1:
            return self.values.astype(np.float64, copy=False)
        cells, places = self.texts()
        return np.array([number_of(cell) for cell in cells])[places]


def unnamed(count: int) -> list[str]:
    """Names for the features of a table without a header."""
    return [f"#{number}" for number in range(1, count + 1)]


def is_gap(cell: str) -> bool:
    return cell.lower() in _GAPS


def text_of(value: Any) -> str:
    """A Python value as the cell that a table would hold for it."""
    if isinstance(value, str):
        return value.strip()
    if isinstance(value, bool | np.bool_):
        return str(bool(value)).lower()
    if isinstance(value, float | np.floating):
        return "" if math.isnan(value) else str(value).removesuffix(".0")
    if getattr(value, "ndim", None) == 0 and not isinstance(value, np.generic):
        return text_of(value.item())
    if isinstance(value, Sequence | set) or getattr(value, "ndim", None):
        return "|".join(filter(None, map(text_of, value)))
    return "" if value is None or is_gap(str(value)) else str(value)


def number_of(cell: str) -> float:
    """NaN for an empty cell."""
    if is_gap(cell):
        return math.nan
    try:
        number = float(FLAGS.get(cell.lower(), cell).strip(UNITS).replace("_", "?"))
    except ValueError:
        number = math.nan
    if not math.isfinite(number):
        raise ValueError(f"{cell[:60]!r} is not a finite number.")
    return number / 100 if cell.endswith("%") else number


def words_of(cell: str) -> list[str]:
    return _WORD.findall(unicodedata.normalize("NFKC", cell).casefold())


def is_bracketed(cell: str) -> bool:
    return cell[:1] + cell[-1:] in ("[]", "{}")


def items_of(cell: str) -> list[str]:
    """The parts of ``a|b``, or of a list or a set that was saved as text."""
    parts = map("".join, _ITEM.findall(cell[1:-1])) if is_bracketed(cell) else cell.split("|")
    return list(filter(None, map(str.strip, parts)))


def loose(cell: str) -> str:
    """A category without what saving or typing it again may change: letter case, Unicode form,
    runs of spaces, invisible marks, curly quotes, dashes, and zeros around a number."""
    if not cell.isascii():
        cell = unicodedata.normalize("NFKC", cell).translate(TYPESET)
        cell = "".join(letter for letter in cell if unicodedata.category(letter) != "Cf")
    cell = " ".join(cell.casefold().split())
    if number := re.fullmatch(r"(-?)0*(\d+)(?:(\.\d*[1-9])0*|\.0*)?", cell):
        return "".join(number.groups(""))
    return cell


def twins(names: Iterable[str]) -> tuple[str, str] | None:
    """Two of the distinct `names` that differ only as `loose` allows."""
    seen: dict[str, str] = {}
    for name in sorted(names):
        if (first := seen.setdefault(loose(name), name)) != name:
            return first, name
    return None
