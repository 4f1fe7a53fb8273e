"""Naming the columns of text tables, and leaving only their rows of data."""

import re
from collections.abc import Sequence

from pyg_sage_ext.io.guess import Head, first_row, looks_like_names
from pyg_sage_ext.io.messages import counted, quoted
from pyg_sage_ext.io.options import Options, Remembered
from pyg_sage_ext.io.roles.columns import ID
from pyg_sage_ext.io.sources.table import Table, is_number
from pyg_sage_ext.io.sources.text import MATRIX_MARKET, split

_TOP = 30


def find_headers(
    tables: dict[str, Table], options: Options, listed: tuple[Table, int] | None
) -> None:
    """`tables` are keyed by role. `listed` is a further column of the nodes' ids."""
    own = [_head(table, role, options) for role, table in tables.items()]
    heads = own + ([Head(listed[0], "ids", options, [listed[1]], [])] if listed else [])
    texts = [head for head in own if head.table.delimiter is not None]
    for head in texts:
        if not head.rows:
            raise ValueError(f"{head.table.origin} has no rows.")
        place, is_header = first_row(head, heads) if head.ids else _first_row_without_ids(head)
        head.start = head.rows[place][0] + is_header
        _report_skipped(head, place, is_header, alone=len(texts) == 1)
        _cut(head, place, is_header)
    for head in own:
        if not head.table.first("true"):
            raise ValueError(f"{head.table.origin} has no rows of data.")
        if options.row_ids and head.role != "edges" and not (head.table.is_array or _has_ids(head)):
            _number_rows(head)


def top_rows(table: Table) -> list[tuple[int, list[str]]]:
    """The first rows with their numbers, without empty cells at their ends."""
    top = []
    for row, *cells in table.rows(f"FROM {table.relation} LIMIT {_TOP}"):
        cells = [cell or "" for cell in cells]
        while not cells[-1]:
            cells.pop()
        top.append((row, cells))
    return top


def _head(table: Table, role: str, options: Options) -> Head:
    ends = [options.source_column, options.target_column]
    if role != "edges":
        ends = [] if options.row_ids else [options.id_column]
    found = [table.find(end) if end else None for end in ends]
    ids = [default if column is None else column for default, column in enumerate(found)]
    rows = [] if table.delimiter is None else top_rows(table)
    return Head(table, role, options, [column for column in ids if column in table.columns], rows)


def _first_row_without_ids(head: Head) -> tuple[int, bool]:
    cells, header = head.rows[0][1], head.options.header
    if header is None and cells == [*map(str, range(max(len(cells), 2)))]:
        head.table.doubt(f"took {quoted(cells, 3)} for node 0. Say if so with `header=False`.")
    if header is None:
        header = head.score(cells) > 2 or looks_like_names(head, 0)
    return 0, header


def _report_skipped(head: Head, place: int, is_header: bool, alone: bool) -> None:
    table, options, (row, cells) = head.table, head.options, head.rows[place]
    if titles := table.skipped + [" ".join(title) for _, title in head.rows[:place]]:
        table.note(f"skipped {counted(len(titles), 'title row')}: {quoted(titles, 2)}")
    # One number for all tables, or one from a model's files, may not be meant for this table.
    meant = alone or head.role in options.skipped()
    meant = meant and not any(isinstance(count, Remembered) for count in options.skip_rows)  # type: ignore[union-attr]
    widths = {len(split(line, table.delimiter or "")) for line in table.skipped}
    if widths == {len(cells)} and not is_header and not meant:
        table.doubt(
            f"skipped {quoted(table.skipped, 2)}, which may be data. `skip_rows` can name the "
            f"table that has titles, as in {head.role}={len(table.skipped)}, or be 0."
        )
    for number, line in table.comments:
        if number > row and re.match(r".[^ #%]", line) and line.count(table.delimiter or ""):
            table.doubt(f"took row {number} for a comment. If it is data, put its id in quotes.")
            break


def _cut(head: Head, place: int, is_header: bool) -> None:
    """Removes titles and headers, and checks that every other row has the table's cells."""
    table, (row, cells) = head.table, head.rows[place]
    names = cells if is_header else _commented_header(head, row, len(cells))
    if table.comments:
        first = quoted([table.comments[0][1]])
        table.note(f"skipped {counted(len(table.comments), 'comment')}, such as {first}")
    table.drop(f"n < {head.start}")
    if is_header and not is_number(cells[0]) and (again := table.drop(table.starts_with(cells))):
        table.note(f"skipped {counted(again, 'repeated header')}")

    least, width = 2 if head.ids else 1, len(cells)
    if names is None:  # The first row may end in a missing value.
        filled = max(len(other) for _, other in head.rows[place:])
        [(_, *padded)] = table.rows(f"FROM {table.relation} WHERE n = {row}")
        width = min(filled, max(len(padded) - padded.count(None), least))
    if width < least:
        raise ValueError(
            f"{table.origin} has one column, but {head.role} need an id and more. Separate the "
            "cells of every row by commas, semicolons, tabs or spaces."
            + ("" if head.role == "edges" else " If row i is node i, give `row_ids`.")
        )
    _check_width(head, width, named=head.score(names or ()) > 0)
    table.names, table.columns = names, list(range(width))
    for column in [c for c in table.columns if c not in head.ids and not "".join(cells[c : c + 1])]:
        if not table.first(f"{table.text(column)} <> ''"):
            table.columns.remove(column)


def _commented_header(head: Head, row: int, width: int) -> list[str] | None:
    """The names in a comment such as ``# source target`` just above the first row."""
    table = head.table
    for place, (number, comment) in enumerate(table.comments):
        cells = comment.lstrip("#% ").split(None if table.delimiter == " " else table.delimiter)
        if number == row - 1 and len(cells) == width and head.score(cells):
            del table.comments[place]
            return [cell.strip() for cell in cells]
    return None


def _check_width(head: Head, width: int, named: bool) -> None:
    table = head.table
    cells = [f"c{column}" for column in table.columns]
    needed = 1 if head.role == "labels" and width == 2 else width  # A lone id has no label.
    extra = f"concat({', '.join(cells[width:])}) <> ''" if cells[width:] else "false"
    if found := table.first(f"c{needed - 1} IS NULL OR {extra}", ", ".join(cells)):
        row, *values = (value for value in found if value is not None)
        cause = f"it has {counted(len(values), 'cell')} ({quoted(values, 4)}), but the table has"
        raise table.error(row, f"{cause} {width}. {_advice(head, values, width, named)}")


def _advice(head: Head, values: Sequence[str], width: int, named: bool) -> str:
    if any(line.startswith("%%MatrixMarket") for _, line in head.table.comments):
        return MATRIX_MARKET
    advice = "Fill in or remove the row, or start it with '# ' if it is a comment."
    if len(values) > width:
        advice = f"Put a cell in double quotes if it holds {head.table.delimiter!r}."
    widths = {len(cells) for _, cells in head.rows}
    if head.role == "edges" and not named and len(widths) > 1:
        listed = "An adjacency list is a format that is not read: write one edge in each row."
        advice = listed if len(widths) > 2 else f"{advice} {listed}"
    if 2 * sum(len(cells) == len(values) for _, cells in head.rows) >= len(head.rows):
        advice += " If the rows above are titles, give `skip_rows`."
    return advice


def _has_ids(head: Head) -> bool:
    """`row_ids` is one flag for two tables, of which one may have ids after all."""
    table, options = head.table, head.options
    ignored = map(table.find, options.ignore_columns if head.role == "features" else ())
    column = table.named(ID[:3], sorted(set(table.columns) - set(ignored)))
    if column is None:
        return False
    if table.cells(table.text(column)).tolist() != [*map(str, range(table.count()))]:
        table.doubt(
            f"took the ids from {table.title(column)}, and not from the order of the rows as "
            "`row_ids` asks. If row i is node i here too, leave that column out."
        )
    return True


def _number_rows(head: Head) -> None:
    """Adds a column of ids that count the rows of data from 0, empty rows too."""
    table, start = head.table, head.start or 1
    if table.delimiter is not None and table.names is None:  # The first rows may be empty.
        above = [row for row, _ in table.comments if row < start]
        start = max([len(table.skipped), *above]) + 1
    table.row_ids, number = len(table.types), f"(n - {start})::VARCHAR"
    table.relation = f"(SELECT *, {number} AS c{table.row_ids} FROM {table.relation})"
    table.types.append("VARCHAR")
    [(count, last)] = table.rows(f"SELECT count(*), max(n) - {start} FROM {table.relation}")
    if last >= count:
        table.doubt(
            f"took {counted(last + 1 - count, 'row')} without data for nodes of which nothing is "
            "known. Remove any that are not, since `row_ids` counts them."
        )
