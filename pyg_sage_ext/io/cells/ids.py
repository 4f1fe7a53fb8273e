"""Ids are text. This undoes what saving them has changed, or refuses if that cannot be done."""

import re

import numpy as np

from pyg_sage_ext.io.cells.spelling import (
    ERROR_MARKS,
    CellError,
    Cells,
    Fault,
    Spelling,
    distinct,
)

_NEVER_IDS = {"\\N", "<NA>", "N/A", "NaN", "NaT", *map(str.upper, ERROR_MARKS)}
_SOMETIMES_IDS = {"NA", "NULL", "null", "nan", "None", "n/a", "?", "-"}
_FLOAT = re.compile(r"-?(0|[1-9]\d{0,39})\.0+|-?\d(\.\d+)?[eE]\+\d\d")
_POWER = re.compile(r"[1-9]e\+(0[5-9]|1[0-4])")  # How R writes 100000.
_ROUNDED = re.compile(r"\d[.,]\d+[eE]\+\d+")  # What a spreadsheet makes of a long id.


def read_ids(cells: Cells, spelling: Spelling, name: str = "") -> list[str]:
    """The id in each cell, or "" for none. The result for one cell depends on which others there
    are, but not on how often, so the distinct cells of a column will do."""
    texts, places = distinct(cells, spelling)
    absent = _NEVER_IDS | _marks_of_no_id(texts)
    ids = ["" if text in absent else text for text in texts]
    ids = [f"{float(text):.0f}" if "+" in text and _POWER.fullmatch(text) else text for text in ids]
    dotted = {place: whole_number(text) for place, text in enumerate(ids) if "." in text}
    if all(dotted.values()):  # Otherwise 1.0 and 1.1 are versions, or the like.
        ids = [dotted.get(place) or text for place, text in enumerate(ids)]

    def refuse(rows: np.ndarray, problem: str) -> None:
        if rows.any():
            index = int(rows.argmax())
            raise CellError([Fault(name, index, texts[places[index]], problem, {})])

    rounded = np.array(["+" in text and bool(_ROUNDED.fullmatch(text)) for text in ids])[places]
    if isinstance(cells, np.ndarray) and cells.dtype.kind == "f":
        rounded |= np.ma.filled(np.abs(cells) >= 2.0 ** (np.finfo(cells.dtype).nmant + 1), False)
    refuse(rounded, "which is a rounded number. Save ids as text or as integers")
    broken = np.array(["\n" in text for text in ids])[places]
    refuse(broken, "which is several lines. A quote may be unclosed")
    return np.array(ids, object)[places].tolist()


def whole_number(text: str) -> str | None:
    """101 for 101.0 and for 1.010000e+02, as pandas and NumPy save whole numbers. With fewer
    digits than the number has, as in 1.45647E+17, it was rounded."""
    if not (match := _FLOAT.fullmatch(text)):
        return None
    if match[1]:
        return text.partition(".")[0]
    number, digits = float(text), len(match[2] or ".")
    return str(int(number)) if number.is_integer() and abs(number) < 10 ** min(digits, 15) else None


def _marks_of_no_id(texts: list[str]) -> set[str]:
    """NA is an id among DE and FR, and null among other words. Among u1 and u2 they are marks."""

    def form(text: str) -> tuple[bool, ...]:
        return text.isalpha(), text.isupper(), text.islower(), len(text) == 1 and not text.isalnum()

    marks = _SOMETIMES_IDS.intersection(texts)
    others = {form(text) for text in texts if text not in marks} if marks else set()
    return {mark for mark in marks if form(mark) not in others or "/" in mark}
