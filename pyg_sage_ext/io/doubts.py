"""Signs that a table of edges was read by the wrong columns. They only warn."""

import re

import numpy as np

from pyg_sage_ext.io.columns import SOURCE, TARGET
from pyg_sage_ext.io.table import Table, counted, usual

_SAMPLE = 100_000
_ID_WORDS = {"id", "ids", "idx", "index", "key", "no", "num", "number", "code"}
# Beginnings of words that name an end's part in an edge, and not what kind of thing it is.
_PARTS = (
    *("start", "end", "head", "tail", "left", "right", "first", "second", "other", "subj", "obj"),
    *("parent", "child", "friend", "follow", "neighb", "partner", "contact", "alter", "who"),
    *("send", "receiv", "recipient", "orig", "cit", "ref", "trust", "link", "peer", "manager"),
)


def doubt_two_kinds(table: Table, ends: tuple[int, int], shared: int) -> None:
    """User 1 and film 1 are one node. `shared` ids occur at both ends."""
    if not (shared and table.names):
        return
    first, second = (_words(table.names[end]) for end in ends)
    alike = any(a[:4] == b[:4] or a in b or b in a for a in first for b in second)
    parts = any(word in (*SOURCE, *TARGET) or word.startswith(_PARTS) for word in first | second)
    if not (first and second) or alike or parts or usual(table.names[ends[0]]) in SOURCE:
        return
    # Names that occur at both ends are the same things, but any two kinds may count from 1.
    sample = f"(FROM {table.relation} LIMIT {_SAMPLE})"
    numbers = " AND ".join(f"TRY_CAST({table.text(end)} AS DOUBLE) IS NOT NULL" for end in ends)
    if table.rows(f"SELECT bool_and({numbers}) FROM {sample}")[0][0]:
        table.doubt(
            f"{table.title(ends[0])} and {table.title(ends[1])} are named for different things, "
            f"but have {counted(shared, 'id')} in common, and each id is one node. Give the kinds "
            "of node as `source_type` and `target_type`, with one name twice if they are alike."
        )


def _words(name: str) -> set[str]:
    words = {word.lower() for word in re.findall(r"[A-Z]+(?![a-z])|[^\W\d_][^\W\d_A-Z]*", name)}
    return {word for word in words if len(word) > 1} - _ID_WORDS


def doubt_times(table: Table, column: int, weight: np.ndarray) -> None:
    """A third column without a name may be years, dates, or seconds that only ever grow."""
    low, high = weight.min(), weight.max()
    growing = (np.diff(weight) >= 0).all() and (np.diff(weight) > 0).sum() >= 20
    if low >= 1e7 or (
        (weight == weight.round()).all() and (growing or 1800 <= low <= high <= 2200)
    ):
        table.doubt(
            f"took {table.title(column)} for weights, though values such as "
            f"{table.at(0, column)[1]} may be times. If so, give it as `time_column` or give "
            "`weighted=False`; if not, give `weighted`."
        )
