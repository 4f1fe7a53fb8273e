"""The distinct cells of a label column into classes: which are missing, alike, or several."""

import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Sequence

from pyg_sage_ext.io.messages import quoted
from pyg_sage_ext.io.names import fold
from pyg_sage_ext.io.options import Options
from pyg_sage_ext.io.sources.table import MISSING, SPREADSHEET_ERROR, Table

LIST_SEPARATOR = "\x1f"
MANY_CLASSES = 50
_NO_CLASS = ("unknown", "unlabeled", "unlabelled", "nolabel", "missing")
_NUMBER = re.compile(r"[-+]?\d*[.,]?\d+([eE][-+]?\d+)?")


def missing_cells(cells: Iterable[str], options: Options) -> set[str]:
    if options.missing_label is not None:
        marker = plain(options.missing_label)
        return {cell for cell in cells if not cell or plain(cell) == marker}
    return {c for c in cells if c.lower() in MISSING or re.fullmatch(SPREADSHEET_ERROR, c)}


def split_cells(cells: Sequence[str], multilabel: bool | None) -> list[list[str]] | None:
    """The labels in each cell, or None if each cell is one label."""
    if multilabel is False:
        return None
    if any(LIST_SEPARATOR in cell for cell in cells):
        return [_parts(cell, LIST_SEPARATOR) for cell in cells]
    if all(cell[0] + cell[-1] == "[]" for cell in cells):  # A Python or JSON list, saved as text.
        return [
            _parts(re.sub(r"""['"]\s*(,\s*|\s)['"]""", ",", c[1:-1]), ",", "'\"") for c in cells
        ]
    numbers = all(re.fullmatch(r"[\d ]+", cell) for cell in cells)
    for separator in "|;, " if numbers else "|;,":
        if not any(separator in cell for cell in cells):
            continue
        parts = [_parts(cell, separator) for cell in cells]
        uses = Counter(part for labels in parts for part in set(labels))
        # "Paris, France" and "Lyon, France" share a part too, but it never stands alone.
        shared = [part for part, count in uses.items() if count > 1]
        if multilabel or (set(shared) & set(cells) if separator == "," else shared):
            return parts
    return [[cell] for cell in cells] if multilabel else None


def name_classes(table: Table, uses: Counter[str]) -> dict[str, str]:
    """The class of each label in `uses`. Spellings of one class take the commonest of them."""
    spellings: dict[str, list[str]] = {}
    for label in sorted(uses, key=lambda label: (-uses[label], label)):
        # A and a are more likely two letters than one class.
        key = " ".join(unicodedata.normalize("NFKC", plain(label)).casefold().split())
        key = key if len(label) > 1 else label
        spellings.setdefault(key, []).append(label)
    classes = {label: plain(alike[0]) for alike in spellings.values() for label in alike}
    for alike in spellings.values():
        if len({plain(label) for label in alike}) > 1:
            table.doubt(f"took {quoted(alike)} for one class.")
    if dotted := sorted(name for name in classes if f"{name}." in classes):
        table.doubt(f"took {dotted[0]!r} and {dotted[0] + '.'!r} for two classes.")
    return classes


def doubt_marks(table: Table, names: Sequence[str]) -> None:
    """Likely marks for no label: a word or two among numbered classes, a lone negative number
    unless the classes are -1 and 1, and "unknown" anywhere."""
    words = [name for name in names if not _NUMBER.fullmatch(name)]
    negative = [name for name in names if re.fullmatch(r"-\d+", name)]
    marks = [word for word in words if fold(word) in _NO_CLASS]
    if 0 < len(words) <= min(2, len(names) - 2):
        marks = words
    if len(negative) == 1 and (len(names) > 2 or "0" in names):
        marks += negative
    if marks:
        table.doubt(
            f"took {marks[0] if marks == negative else quoted(marks)} for a class. If it means no "
            "label, give it as `missing_label`."
        )


def doubt_amounts(table: Table, column: int, names: Sequence[str]) -> None:
    """Classes are numbered without gaps, or have a few codes. Amounts are many, or fractions."""
    if len(names) < 3 or not all(map(_NUMBER.fullmatch, names)):
        return
    if all(re.fullmatch(r"-?\d+", name) for name in names):
        span = int(names[-1]) - int(names[0]) + 1
        if len(names) <= MANY_CLASSES or (names[0] in ("0", "1") and span == len(names) <= 200):
            return
    table.doubt(
        f"took the {len(names):,} different numbers in {table.title(column)} for classes. If they "
        "are amounts, give `task` regression; `task` classification ends this warning."
    )


def in_order(names: Iterable[str]) -> list[str]:
    """Whole numbers by value, then the rest by code point."""
    return sorted(
        set(names), key=lambda n: (0, int(n), n) if re.fullmatch(r"-?\d+", n) else (1, 0, n)
    )


def _parts(cell: str, separator: str, quotes: str = "") -> list[str]:
    return [label for part in cell.split(separator) if (label := part.strip().strip(quotes))]


def plain(label: str) -> str:
    """1 for 1.0 and 1.000000e+00, which is how pandas and NumPy may save whole numbers."""
    if re.fullmatch(r"-?\d\.\d{6,}e\+\d\d", label) and float(label).is_integer():
        return str(int(float(label)))
    return re.sub(r"^(-?\d+)\.0+$", r"\1", label)
