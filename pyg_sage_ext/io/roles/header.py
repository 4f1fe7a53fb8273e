"""Which row of a text table is its header, and which rows are its data.

Types cannot tell ``alice,bob`` from ``person,friend``. A graph can: a node's id occurs again, in
this table or in another, and a column's name does not.
"""

import re
from collections.abc import Container, Sequence

import numpy as np

from pyg_sage_ext.io.cells.spelling import text_of
from pyg_sage_ext.io.messages import counted, quoted
from pyg_sage_ext.io.names import fold
from pyg_sage_ext.io.options import Options, Remembered
from pyg_sage_ext.io.roles.columns import KNOWN, find, header_score, is_number
from pyg_sage_ext.io.sources.table import Table
from pyg_sage_ext.io.sources.text import TextTable, split

_HEADER_OR_NOT = {"a header": {"header": True}, "data": {"header": False}}


def find_headers(tables: Sequence[tuple[Table, Options]], listed: Sequence[Container[str]]) -> None:
    """Names the columns of a graph's text tables, and leaves only their rows of data. `listed` are
    further ids of its nodes."""
    heads: list[_Head] = []
    for table, options in tables:
        heads.append(_Head(table, options, heads, listed))
    for head in heads:
        if isinstance(table := head.table, TextTable) and head.top:
            place, is_header = head.first_row()
            _check_skipped(table, head, place, is_header)
            _cut(table, head, place, is_header)
            head.start = 0
        if not len(table):
            raise ValueError(f"{table.origin} has no rows of data.")


class _Head:
    """The `top` rows of a table. Those from `start` on are certainly data. `heads` are those of
    all the graph's tables."""

    def __init__(
        self, table: Table, options: Options, heads: list["_Head"], listed: Sequence[Container[str]]
    ) -> None:
        self.table, self.options, self.heads, self.listed = table, options, heads, listed
        self.top, self.start = table.top() if isinstance(table, TextTable) else [], 0
        names = [options.source_column, options.target_column]
        if table.role != "edges":
            names = [] if options.row_ids else [options.id_column]
        found = enumerate(find(table, name) for name in names)
        ids = [default if column is None else column for default, column in found]
        self.ids = tuple(column for column in ids if column in table.columns)
        if self.top:
            sure = 1 + (table.role == "edges")  # Features and labels often share their header.
            signs = [(self.score(cells) >= sure, len(cells) > 1) for cells in self.top]
            self.start = signs.index(max(signs)) + 1

    def score(self, cells: Sequence[str]) -> int:
        return header_score(cells, self.table.role, self.options)

    def holds(self, ids: set[str], unless: Sequence[str] = ()) -> bool:
        """Whether any of `ids` is in a row of data that does not start with the cells `unless`."""
        table, rows = self.table, np.arange(len(self.table)) >= self.start
        if unless and isinstance(table, TextTable):  # Joined files repeat their header.
            rows &= ~table.starting_with(unless)
        if any(name in known for name in ids for known in self.listed):
            return True
        if not (ids and self.ids) or any(map(table.is_list, self.ids)):
            return False
        for columns in [self.ids] if isinstance(table, TextTable) else zip(self.ids):
            cells, places = table.store.factorize(columns)
            wanted = np.array([text_of(cell) in ids for cell in cells])
            if wanted[places[:, table.rows[rows]]].any():
                return True
        return False

    def names_a_node(self, cells: list[str]) -> bool:
        ids = {cells[column] for column in self.ids if column < len(cells)} - {""}
        if any(map(is_number, ids)) and (self.table.delimiter != " " or is_number(cells[0])):
            return True
        words = {cell for cell in ids if not is_number(cell)}
        return any(head.holds(words, cells if head is self else ()) for head in self.heads)

    def first_row(self) -> tuple[int, bool]:
        """The place of the first row below any titles, and whether it is a header."""
        header, first = self.options.header, self.top[0]
        if header is None and first == [*map(str, range(max(len(first), 2)))]:
            return 0, self._is_pandas_header()
        if not self.ids:
            guess = header is None and (self.score(first) > 2 or self._looks_like_names(0))
            return 0, bool(header or guess)
        scores = []
        named = [place for place, cells in enumerate(self.top) if self.score(cells) > 1]
        for place, cells in enumerate(self.top):
            if place not in named:
                # Above a header, Year,2024 is no edge. A row with another delimiter is no title.
                fact = named and place < named[0] and len(cells) > 1 and is_number(cells[-1])
                if self.names_a_node(cells[:-1] if fact else cells):
                    break
                words = re.split(r"[\s,;|]+", cells[0])
                ends = (self.names_a_node([word]) for word in words[: len(self.ids)])
                whole_row = len(cells) == 1 < len(words) <= len(self.top[-1])
                if whole_row and (self.score(words) > 1 or all(ends)):
                    break
            scores.append(self.score(cells))
            if named and place >= named[-1]:
                break
        if any(scores) and (header is not False or max(scores) == 3):
            return scores.index(max(scores)), True

        # A title is one cell or, if a table's cells are words, words that outnumber them.
        widths, spaced = [len(cells) for cells in self.top], self.table.delimiter == " "
        titles = [width < 2 or (spaced and width != widths[-1]) for width in widths[: len(scores)]]
        place = [*titles, False].index(False) % len(widths)
        if header is None:
            header = place < len(scores) and widths[place] > 1 and self._looks_like_names(place)
        return place, header

    def _is_pandas_header(self) -> bool:
        """0,1 is what pandas calls unnamed columns, and also how a list sorted by id starts."""
        below = [cells[c] for cells in self.top[1:] for c in self.ids if c < len(cells)]
        if below and not any(map(is_number, below)):
            return True
        is_node = any(head.holds({"0"}) for head in self.heads)
        if self.table.role == "edges":
            in_order = not below or {"0", "1", "2"} & set(below[:2])
            is_node = bool(in_order) or (is_node and len(self.table) < 20)
        if not (is_node and self.ids):
            question = f"{quoted(self.top[0], 3)} may be data, or pandas' names for the columns."
            self.table.ask(question, _HEADER_OR_NOT, 0)
        return not is_node

    def _looks_like_names(self, place: int) -> bool:
        """For a row in which no cell is a usual column name, or a node that occurs elsewhere."""
        table, cells, below = self.table, self.top[place], self.top[place + 1 :]

        def over_numbers(column: int) -> bool:
            lower = [other[column] for other in below if column < len(other)]
            return bool(lower) and all(map(is_number, lower))

        rest = [column for column in range(len(cells)) if column not in self.ids]
        numbers = [cells[column] for column in rest if is_number(cells[column])]
        if self.ids and (not cells[0] or any(map(over_numbers, self.ids)) or _count_up(numbers)):
            return True
        if numbers:
            return False
        if any(over_numbers(column) or fold(cells[column]) in KNOWN for column in rest):
            return True
        others = np.arange(len(table)) != place
        if self.ids and isinstance(table, TextTable):
            others = ~table.starting_with(cells)
        for column, values in zip(rest, table.each(rest), strict=True):
            if cells[column] and cells[column] in map(text_of, values[others]):
                return False
        # If features list all nodes, a first edge between two others is a header.
        roles = [head.table.role for head in self.heads]
        complete = roles.count("edges") == 1 and ("features" in roles or self.listed)
        filled = any(head.options.fill_features for head in self.heads)
        if table.role == "edges" and (filled or not complete):
            table.ask(f"{quoted(cells)} may be column names or an edge.", _HEADER_OR_NOT, place)
        return True


def _count_up(cells: list[str]) -> bool:
    """Whether `cells` are like 0, 1, 2 or 2019, 2020, 2021."""
    if len(cells) < 3 or not cells[0].isdecimal():
        return False
    return cells == [str(int(cells[0]) + step) for step in range(len(cells))]


def _check_skipped(table: TextTable, head: _Head, place: int, is_header: bool) -> None:
    """Titles and comments may be data."""
    options, heads, width = head.options, head.heads, len(head.top[place])
    if titles := table.skipped + [" ".join(title) for title in head.top[:place]]:
        table.note(f"skipped {counted(len(titles), 'title row')}: {quoted(titles, 2)}")
    # One number for all tables, or one from a model's files, may not be meant for this table.
    alike = {h.table.origin for h in heads if h.top and h.options.skip_rows == options.skip_rows}
    meant = len(alike) == 1 or bool(options.for_table("skip_rows", table.role))
    meant = meant and not any(isinstance(n, Remembered) for n in options.skip_rows)  # type: ignore[union-attr]
    widths = {len(split(line, table.delimiter)) for line in table.skipped}
    if widths == {width} and not is_header and not meant:
        others = [n for n in options.skip_rows if not n.startswith(table.role)]  # type: ignore[union-attr]
        counts = {"titles": len(table.skipped), "data": 0}
        readings = {k: {"skip_rows": [*others, f"{table.role}={n}"]} for k, n in counts.items()}
        table.ask(f"the skipped lines {quoted(table.skipped, 2)} may be data.", readings)
    for number, line in table.comments.items():
        cells = split(line, table.delimiter)
        like_a_row = number > table.number(place) or is_number(cells[0][1:])
        if re.match(r".[^ #%]", line) and len(cells) == width and like_a_row:
            raise ValueError(
                f"{table.origin}, row {number}: {line[:60]!r} may be a comment or data. Put a "
                f"space after the {line[0]} of a comment, and an id in double quotes."
            )


def _cut(table: TextTable, head: _Head, place: int, is_header: bool) -> None:
    """Removes titles and headers, and checks that every other row has the table's cells."""
    cells, number = head.top[place], table.number(place)
    names = cells if is_header else None
    above = table.comments.get(number - 1, "").lstrip("#% ")  # Such as: # source target
    above_cells = [cell.strip() for cell in split(above, table.delimiter)]
    if not is_header and len(above_cells) == len(cells) and head.score(above_cells):
        names = above_cells
        del table.comments[number - 1]
    if comments := list(table.comments.values()):
        table.note(f"skipped {counted(len(comments), 'comment')}, such as {quoted(comments[:1])}")
    table.drop(np.arange(len(table)) < place + is_header)
    if is_header and not is_number(cells[0]) and (again := table.starting_with(cells)).any():
        table.drop(again)
        table.note(f"skipped {counted(int(again.sum()), 'repeated header')}")

    least, width = 2 if head.ids else 1, len(cells)
    if names is None:  # The first row may end in a missing value.
        width = min(max(map(len, head.top[place:])), max(len(table.written(0)), least))
    if width < least:
        by_row = "" if table.role == "edges" else " If row i is node i, give `row_ids`."
        raise ValueError(
            f"{table.origin} has one column, but {table.role} need an id and more. If its cells "
            "are separated by another mark than a comma, semicolon, tab, | or space, give "
            f"`delimiter`.{by_row}"
        )
    if len(table):
        _check_width(table, head, width, head.score(names or ()) > 0)
    if not head.ids:
        # An empty row is a node too, and so the first rows may be empty.
        top = max([len(table.skipped), *(row for row in table.comments if row < number)])
        _number_rows(table, (number if is_header else top) + 1, width)
    table.set_header(names, width)
    blank = [c for c in table.columns if c not in head.ids and not "".join(cells[c : c + 1])]
    for column, values in zip(blank, table.each(blank), strict=True):
        if not any(map(text_of, values)):
            table.columns.remove(column)


def _number_rows(table: TextTable, start: int, width: int) -> None:
    """For `row_ids`. In a single column, an empty line is an empty cell."""
    table.index = np.arange(table.store.count) + table.first_row - start
    skipped = np.flatnonzero(table.index[table.rows] != np.arange(len(table)))
    if len(skipped) and (width > 1 or any(row >= start for row in table.comments)):
        cause = "the line above holds no data, but `row_ids` counts lines. Remove it."
        raise table.error(int(skipped[0]), cause)


def _check_width(table: TextTable, head: _Head, width: int, named: bool) -> None:
    needed = 1 if table.role == "labels" and width == 2 else width  # A lone id has no label.
    if not (wrong := table.ended(needed - 1) | table.filled(table.columns[width:])).any():
        return
    cells, widths = table.written(row := int(wrong.argmax())), list(map(len, head.top))
    advice = "Fill in or remove the row, or start it with '# ' if it is a comment."
    if len(cells) > width:
        advice = f"Put a cell in double quotes if it holds {table.delimiter!r}."
    if table.role == "edges" and not named and len(set(widths)) > 1:
        advice += " An adjacency list is a format that is not read: write one edge in each row."
    if 2 * widths.count(len(cells)) >= len(widths):
        advice += " If the rows above are titles, give `skip_rows`."
    raise table.error(
        row,
        f"it has {counted(len(cells), 'cell')} ({quoted(cells, 4)}), but the table has {width}. "
        f"{advice} If cells are not split at {table.delimiter!r}, give `delimiter`.",
    )
