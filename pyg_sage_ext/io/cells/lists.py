"""Cells that hold several things: the words of a text, the items of a list, or a vector."""

import re
import unicodedata

import numpy as np

from pyg_sage_ext.io.cells.numbers import LARGEST

_UNSPACED = "\u3040-\u30ff\u3400-\u9fff"  # In Chinese and Japanese, each character is a word.
_MARKED = "\u0900-\u0963\u0966-\u0eff"  # South Asian vowel signs, which \w leaves out.
_WORD = re.compile(rf"[{_UNSPACED}]|(?:[^\W_{_UNSPACED}]|[{_MARKED}])+")
_ITEM = re.compile(r"""'([^']*)'|"([^"]*)"|([^\s,][^,]*)""")
# Fractions in brackets or in a row, with a point or a comma, whether or not they can be read.
_LIKE_VECTOR = re.compile(
    r"(tensor|array)?[\[({]+\s*([\w.]+\()?-?\d*\.\d"
    r"|-?\d+\.\d+[,; ]+-?\d+\.\d|-?\d+,\d+[;| ]+-?\d+,\d"
)


def words_of(text: str) -> list[str]:
    return _WORD.findall(unicodedata.normalize("NFKC", text).casefold())


def is_bracketed(text: str) -> bool:
    return text[:1] + text[-1:] in ("[]", "{}")


def items_of(text: str) -> list[str]:
    """The parts of ``a|b``, or of a list or a set that was saved as text."""
    parts = map("".join, _ITEM.findall(text[1:-1])) if is_bracketed(text) else text.split("|")
    return list(filter(None, map(str.strip, parts)))


def vector_of(text: str) -> np.ndarray | None:
    """The finite numbers in a cell such as ``[0.5, 1]``, ``0.5 1`` or ``tensor([0.5, 1])``."""
    inner = text.removeprefix("tensor").removeprefix("array").lstrip("[({ ").rstrip("])} ")
    parts = inner.split(next((mark for mark in ";|," if mark in inner), None))
    try:
        vector = np.fromiter(map(float, parts), np.float64, len(parts))
    except ValueError:
        return None
    usable = parts and "_" not in inner and np.abs(vector).max() <= LARGEST
    return vector if usable else None


def looks_like_vector(text: str) -> bool:
    return bool(_LIKE_VECTOR.match(text[:80]))
