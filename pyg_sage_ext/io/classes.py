"""The distinct cells of a label column into classes: which are missing, alike, or several."""

import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Sequence

from pyg_sage_ext.io.options import Options
from pyg_sage_ext.io.table import SPREADSHEET_ERROR, Table, quoted

# "None" and "unknown" are not here: they are often real classes.
_MISSING = ("na", "n/a", "<na>", "nan", "null", "\\n", "?", "-")
LIST_SEPARATOR = "\x1f"


def missing_cells(cells: Iterable[str], options: Options) -> set[str]:
    if options.missing_label is not None:
        marker = _plain(options.missing_label)
        return {cell for cell in cells if not cell or _plain(cell) == marker}
    return {c for c in cells if c.lower() in _MISSING or re.fullmatch(f"|{SPREADSHEET_ERROR}", c)}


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
        key = unicodedata.normalize("NFKC", _plain(label)).casefold() if len(label) > 1 else label
        spellings.setdefault(key, []).append(label)
    classes = {label: _plain(alike[0]) for alike in spellings.values() for label in alike}
    for alike in spellings.values():
        if len({_plain(label) for label in alike}) > 1:
            table.doubt(f"took {quoted(alike)} for one class.")
    if "-1" in classes.values() and "0" in classes.values():
        table.doubt("took -1 for a class. If it means no label, give it as `missing_label`.")
    return classes


def in_order(names: Iterable[str]) -> list[str]:
    """Whole numbers by value, then the rest by code point."""
    return sorted(
        set(names), key=lambda n: (0, int(n), n) if re.fullmatch(r"-?\d+", n) else (1, 0, n)
    )


def _parts(cell: str, separator: str, quotes: str = "") -> list[str]:
    return [label for part in cell.split(separator) if (label := part.strip().strip(quotes))]


def _plain(label: str) -> str:
    """1 for 1.0, which is how pandas saves whole numbers beside a missing one."""
    return re.sub(r"^(-?\d+)\.0+$", r"\1", label)
