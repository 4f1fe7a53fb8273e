"""What the reader in SQL still asks of io.cells."""

import math
import re
import unicodedata
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from pyg_sage_ext.graph.column import Column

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


def _of_texts(kind: str, texts: Iterable[str]) -> Column:
    seen = {"": 0}
    places = np.fromiter((seen.setdefault(text, len(seen)) for text in texts), np.int64)
    return Column(kind, places, list(seen))


Column.of_texts = staticmethod(_of_texts)  # type: ignore[attr-defined]
Column.gaps = Column.empty  # type: ignore[attr-defined]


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
