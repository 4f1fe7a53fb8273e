"""Signs that a table of edges was read by the wrong columns. They only warn."""

import re

import numpy as np

from pyg_sage_ext.io.messages import counted
from pyg_sage_ext.io.sources.table import Table

_SAMPLE = 100_000
_ID_WORDS = {"id", "ids", "idx", "index", "key", "no", "num", "number", "code", "node"}
# Beginnings of words that name an end's part in an edge, and not what kind of thing it is. The
# sides do so only in pairs: student,subject and drug,target are two kinds.
_SIDES = (
    *("source", "src", "from", "orig", "start", "head", "left", "first", "subj"),
    *("target", "dst", "dest", "to", "sink", "end", "tail", "right", "second", "obj"),
)
_PARTS = (
    *("parent", "child", "friend", "follow", "neighb", "partner", "contact", "alter", "other"),
    *("send", "receiv", "recipient", "cite", "citing", "citation", "ref", "trust", "link", "peer"),
    *("manager", "who"),
)


def doubt_two_kinds(table: Table, ends: tuple[int, int], shared: int) -> None:
    """User 1 and film 1 are one node. `shared` ids occur at both ends."""
    if not (shared and table.names):
        return
    first, second = (_words(table.names[end]) for end in ends)
    sides = [{word for word in words if word.startswith(_SIDES)} for words in (first, second)]
    if all(sides):
        first, second = first - sides[0], second - sides[1]
    alike = any(a[:4] == b[:4] or a in b or b in a for a in first for b in second)
    if not (first and second) or alike or any(word.startswith(_PARTS) for word in first | second):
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


def doubt_lists(table: Table, ends: tuple[int, int]) -> None:
    """A row for each node, with all its neighbours in one cell."""
    source, target = map(table.text, ends)
    listed = r"regexp_matches({}, '^\[|[,;|]|^\d+ \d')"
    [(found, cell)] = table.rows(
        f"SELECT count(DISTINCT {source}) = count(*) AND NOT bool_or({listed.format(source)}) AND "
        f"avg({listed.format(target)}::INT) >= 0.5, arg_max({target}, length({target})) "
        f"FROM (FROM {table.relation} LIMIT 1000)"
    )
    if found:
        table.doubt(
            f"took {cell[:60]!r} for one id. An adjacency list is a format that is not read: write "
            "one edge in each row."
        )


def doubt_times(table: Table, column: int, weight: np.ndarray) -> None:
    """A third column without a name may be years, months, dates, or seconds since some start."""
    low, high = weight.min(), weight.max()
    growing = (np.diff(weight) >= 0).all() and (np.diff(weight) > 0).sum() >= 20
    usual, whole = np.median(weight), (weight == weight.round()).all()
    if usual >= 1e7 or (whole and (usual >= 1e5 or growing or 1800 <= low <= high <= 2200)):
        table.doubt(
            f"took {table.title(column)} for weights, though values such as "
            f"{table.at(0, column)[1]} may be times. If so, give it as `time_column` or give "
            "`weighted=False`; if not, give `weighted`."
        )
