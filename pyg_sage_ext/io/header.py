"""Which row of a text table is the header, and which are titles.

Types cannot tell ``alice,bob`` from ``person,friend``. A graph can: a node's id occurs again, in
this file or in another, and a column's name does not.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from pyg_sage_ext.io.columns import ID, KNOWN, SOURCE, TARGET
from pyg_sage_ext.io.database import literal
from pyg_sage_ext.io.options import Options
from pyg_sage_ext.io.table import Table, counted, fold, quoted

_TOP = 30


@dataclass
class _Head:
    """The first rows of a table. Those from `start` on are certainly data."""

    table: Table
    role: str
    ids: list[int]
    flags: set[str]
    rows: list[tuple[int, list[str]]]
    start: int = 0

    def score(self, cells: Sequence[str]) -> int:
        """2 or more for a row that is a header whatever the nodes are called, 0 for no sign."""
        words = {fold(cell) for cell in cells}
        if len(cells) < 2:
            return 0
        if self.flags & words or list(cells) == ["", *map(str, range(len(cells) - 1))]:
            return 3
        if self.role == "edges":
            ends = words & set(SOURCE), words & set(TARGET)
            like_nodes = any(len(word) == 1 or word[-1] == "1" for word in ends[0])  # u, node1
            return all(ends) * (2 - like_nodes)
        return bool(words & set(ID)) * (1 + bool(words & KNOWN))


def find_headers(
    tables: dict[str, Table], options: Options, listed: tuple[Table, int] | None
) -> None:
    """Names the columns of the text tables among `tables`, and leaves only data in them. `listed`
    is a further column of the nodes' ids."""
    own = [_head(table, role, options) for role, table in tables.items()]
    heads = own + ([_Head(listed[0], "ids", [listed[1]], set(), [])] if listed else [])
    for head in own:
        if head.table.delimiter is None:
            continue
        if not head.rows:
            raise ValueError(f"{head.table.origin} has no rows.")
        place, is_header = _first_row(head, heads, options)
        head.start = head.rows[place][0] + is_header
        _cut(head, place, is_header)
    for table in tables.values():
        if not table.first("true"):
            raise ValueError(f"{table.origin} has no rows of data.")


def top_rows(table: Table) -> list[tuple[int, list[str]]]:
    """The first rows with their numbers, without empty cells at their ends."""
    top = []
    for row, *cells in table.rows(f"FROM {table.relation} LIMIT {_TOP}"):
        cells = [cell or "" for cell in cells]
        while not cells[-1]:
            cells.pop()
        top.append((row, cells))
    return top


def _head(table: Table, role: str, options: Options) -> _Head:
    ends = (
        [options.source_column, options.target_column] if role == "edges" else [options.id_column]
    )
    flags = {
        "edges": [options.weight_column, options.time_column],
        "features": [
            options.feature_id_column,
            *options.ignore_columns,
            *options.categorical,
            *options.text,
            *options.date,
        ],
        "labels": [options.split_column, *options.label_column],
    }[role]
    words = {
        fold(flag) for flag in (*ends, *flags) if flag and not flag.lstrip("-").isdecimal()
    } - {""}
    found = [table.find(end) if end else None for end in ends]
    ids = [default if column is None else column for default, column in enumerate(found)]
    head = _Head(table, role, [column for column in ids if column in table.columns], words, [])
    if table.delimiter is not None and (rows := top_rows(table)):
        head.rows = rows
        sure = 1 + (role == "edges")  # Features and labels often share their header.
        likely = max(rows, key=lambda row: (head.score(row[1]) >= sure, len(row[1]) > 1))
        head.start = likely[0] + 1
    return head


def _first_row(head: _Head, heads: list[_Head], options: Options) -> tuple[int, bool]:
    """The place in `head.rows` of the first row below any titles, and whether it is a header."""
    if options.header is None and _has_pandas_header(head):
        return 0, True
    scores = []
    named = [row for row, cells in head.rows if head.score(cells) > 1]
    for row, cells in head.rows:
        score = head.score(cells)
        metadata = named and row < named[0] and len(cells) > 1 and _is_number(cells[-1])
        is_data = _names_a_node(head, cells[:-1] if metadata else cells, heads)  # Not Year,2024.
        if score < 2 and (is_data or _has_another_delimiter(head, cells, heads)):
            break
        scores.append(score)
    if any(scores) and (options.header is not False or max(scores) == 3):
        return scores.index(max(scores)), True

    # A title is one cell, or, if a table's cells are words, words that outnumber them.
    widths = [len(cells) for _, cells in head.rows]
    spaced = head.table.delimiter == " "
    titles = [width < 2 or (spaced and width != widths[-1]) for width in widths[: len(scores)]]
    place = [*titles, False].index(False)
    if place == len(widths):
        raise _one_column(head)
    if options.header is not None:
        return place, options.header
    return place, place < len(scores) and _looks_like_names(head, place, options)


def _has_pandas_header(head: _Head) -> bool:
    """Whether the first row is 0, 1, ... above ids that are all words."""
    table, (row, cells) = head.table, head.rows[0]
    if cells != list(map(str, range(max(len(cells), 2)))) or len(head.rows) < 2:
        return False
    numbers = " OR ".join(f"TRY_CAST(c{column} AS DOUBLE) IS NOT NULL" for column in head.ids)
    return not table.first(f"n > {row} AND ({numbers})")


def _has_another_delimiter(head: _Head, cells: list[str], heads: list[_Head]) -> bool:
    """Whether one cell is a whole row or header, which must not pass for a title."""
    words = re.split(r"[\s,;|]+", cells[0])
    if len(cells) > 1 or not 1 < len(words) <= len(head.rows[-1][1]):
        return False
    ends = words[: len(head.ids)]
    return head.score(words) > 1 or all(_names_a_node(head, [end], heads) for end in ends)


def _names_a_node(head: _Head, cells: list[str], heads: list[_Head]) -> bool:
    ids = [cells[column] for column in head.ids if column < len(cells) and cells[column]]
    if any(map(_is_number, ids)) and (head.table.delimiter != " " or _is_number(cells[0])):
        return True
    ids = [cell for cell in ids if not _is_number(cell)]
    for other in heads if ids else ():
        table, listed = other.table, ", ".join(map(literal, ids))
        found = " OR ".join(f"{table.text(column)} IN ({listed})" for column in other.ids)
        # A row that repeats this one shows nothing: joined files repeat their header.
        alike = _same_cells(table, cells) if other is head else "false"
        if table.first(f"n >= {other.start} AND ({found}) AND NOT ({alike})"):
            return True
    return False


def _looks_like_names(head: _Head, place: int, options: Options) -> bool:
    """For a row in which no cell is a usual column name, or a node that occurs elsewhere."""
    table, (row, cells) = head.table, head.rows[place]
    below = [cells for _, cells in head.rows[place + 1 :]]

    def over_numbers(column: int) -> bool:
        lower = [other[column] for other in below if column < len(other)]
        return bool(lower) and all(map(_is_number, lower))

    rest = [column for column in range(len(cells)) if column not in head.ids]
    numbers = [cells[column] for column in rest if _is_number(cells[column])]
    if not cells[0] or any(map(over_numbers, head.ids)) or _count_up(numbers):
        return True
    if numbers:
        return False
    if any(over_numbers(column) or fold(cells[column]) in KNOWN for column in rest):
        return True
    for column in rest:
        same = f"{table.text(column)} = {literal(cells[column])}"
        if table.first(f"{same} AND NOT ({_same_cells(table, cells)})"):
            return False
    if head.role == "edges" and (options.features is None or options.fill_features):
        raise table.error(
            row,
            f"{quoted(cells)} may be column names or an edge. Say which with `header=True` or "
            "`header=False`, or name the columns source and target.",
        )
    return True


def _cut(head: _Head, place: int, is_header: bool) -> None:
    """Removes titles and headers, and checks that every other row has the table's cells."""
    table, (row, cells) = head.table, head.rows[place]
    if titles := [" ".join(title) for _, title in head.rows[:place]]:
        table.note(f"skipped {counted(len(titles), 'title row')}: {quoted(titles, 2)}")
    names = cells if is_header else _commented_header(head, row, len(cells))
    if table.comments:
        first = quoted([table.comments[0][1]])
        table.note(f"skipped {counted(len(table.comments), 'comment')}, such as {first}")
    for number, line in table.comments:
        if number > row and re.match(r".[^ #%]", line) and line.count(table.delimiter or ""):
            table.doubt(f"took row {number} for a comment. If it is data, put its id in quotes.")
            break
    table.rows(f"DELETE FROM {table.relation} WHERE n < {head.start}")
    if is_header and not _is_number(cells[0]):
        [(again,)] = table.rows(f"DELETE FROM {table.relation} WHERE {_same_cells(table, cells)}")
        if again:
            table.note(f"skipped {counted(again, 'repeated header')}")

    width = len(cells)
    if names is None:  # The first row may end in a missing value.
        filled = max(len(other) for _, other in head.rows[place:])
        [(_, *padded)] = table.rows(f"FROM {table.relation} WHERE n = {row}")
        width = min(filled, max(len(padded) - padded.count(None), 2))
    if width < 2:
        raise _one_column(head)
    _check_width(head, width)
    table.names, table.columns = names, list(range(width))
    for column in [c for c in table.columns if c not in head.ids and not "".join(cells[c : c + 1])]:
        if not table.first(f"{table.text(column)} <> ''"):
            table.columns.remove(column)


def _commented_header(head: _Head, row: int, width: int) -> list[str] | None:
    """The names in a comment such as ``# source target`` just above the first row."""
    table = head.table
    for place, (number, comment) in enumerate(table.comments):
        cells = comment.lstrip("#% ").split(None if table.delimiter == " " else table.delimiter)
        if number == row - 1 and len(cells) == width and head.score(cells):
            del table.comments[place]
            return [cell.strip() for cell in cells]
    return None


def _check_width(head: _Head, width: int) -> None:
    table = head.table
    cells = [f"c{column}" for column in table.columns]
    needed = 1 if head.role == "labels" and width == 2 else width  # A lone id has no label.
    extra = f"concat({', '.join(cells[width:]) or 'NULL'}) <> ''"
    if found := table.first(f"c{needed - 1} IS NULL OR {extra}", ", ".join(cells)):
        row, *values = (value for value in found if value is not None)
        advice = "Fill in or remove the row, or start it with '# ' if it is a comment"
        if len(values) > width:
            advice = f"Put a cell in double quotes if it holds {table.delimiter!r}"
        raise table.error(
            row,
            f"it has {counted(len(values), 'cell')} ({quoted(values, 4)}), but the table "
            f"has {width}. {advice}.",
        )


def _one_column(head: _Head) -> ValueError:
    return ValueError(
        f"{head.table.origin} has one column, but {head.role} need an id and more. Separate the "
        "cells of every row by commas, semicolons, tabs or spaces."
    )


def _same_cells(table: Table, cells: list[str]) -> str:
    return " AND ".join(f"{table.text(c)} = {literal(cell)}" for c, cell in enumerate(cells[:3]))


def _is_number(cell: str) -> bool:
    return bool(re.fullmatch(r"[-+]?(\d+[.,]?\d*|[.,]\d+)([eE][-+]?\d+)?", cell))


def _count_up(cells: list[str]) -> bool:
    """Whether `cells` are like 0, 1, 2 or 2019, 2020, 2021."""
    if len(cells) < 3 or not cells[0].isdecimal():
        return False
    return cells == [str(int(cells[0]) + step) for step in range(len(cells))]
