"""Every rule that infers the layout of a text table from its contents. Add none: add an option.

DuckDB's sniffer chooses among delimiters. The rest is here because the sniffer loses rows or ids
over it: it skips the rows above a longer one, cuts ``C#`` at the ``#``, knows no decimal comma,
and by types cannot tell ``alice,bob`` from ``person,friend``. A graph can: a node's id occurs
again, in this file or in another, and a column's name does not.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from pyg_sage_ext.io.messages import quoted
from pyg_sage_ext.io.names import fold
from pyg_sage_ext.io.options import Options
from pyg_sage_ext.io.roles.columns import ID, KNOWN, SOURCE, TARGET
from pyg_sage_ext.io.sources.database import Database, literal
from pyg_sage_ext.io.sources.table import SPREADSHEET_ERROR, Table, is_number, usual

SAMPLE_LINES = 200
DIALECT = """header = false, quote = '"', escape = '"', comment = ''"""
NO_DELIMITER = "\x03"


def comment_pattern(lines: list[str]) -> re.Pattern[str]:
    """``#tag`` may be an id, so a comment needs a space after its mark, unless ids are numbers."""
    starts = [line.lstrip(' \t"')[:1] for line in lines[:SAMPLE_LINES]]
    others = [start for start in starts if start not in "#%"]
    numbered = sum(start.isdigit() for start in others) >= max(len(others) - 1, 1)
    numbered = numbered and not all(start in "#%" for start in starts[len(starts) // 2 :])
    rest = ".*" if numbered else "(?: .*)?"
    return re.compile(rf"^ *(?!{SPREADSHEET_ERROR})[#%]+{rest}$", re.MULTILINE)


def delimiter(db: Database, lines: list[str], spaces: bool) -> str:
    """`spaces` says whether they may part cells, which the sniffer does not try."""
    if stated := re.fullmatch(r'"?sep=([,;|\t])"?', lines[0]):
        return stated[1]
    # What is inside quotes says nothing about the delimiter.
    masked = re.sub(r'(?<![^\s,;|])("[^"]*")+', "x", "\n".join(lines))
    lines = masked.replace('"', "x").split("\n")
    later = lines[len(lines) // 2 :]
    words = {len(line.split()) for line in lines}
    spaced = spaces and len(words) == 1 and words != {1}
    # Cells such as "Lee, Ann" or gi|12|ref split evenly too, but tabs are seldom inside cells.
    if all(re.search(r"(^|[^,;|\t])\t", line) for line in (lines if spaced else later)):
        return "\t"
    # And a;1,5;2,5 splits as evenly at its decimal commas.
    if all(re.match(r"[^,]*;|\d+ +\d+ ", row) and not re.search(r",(?!\d)", row) for row in later):
        lines, later = ([line.replace(",", "") for line in part] for part in (lines, later))
    # All rows agree in a clean file, the later ones below a title, and none in a ragged file.
    for part in (lines,) if spaced else (lines, later, later[:1], later[-1:]):
        mark = _sniff(db, part)
        if mark and 2 * sum(mark in line for line in later) >= len(later):
            return mark
    return " " if spaces else NO_DELIMITER


def _sniff(db: Database, lines: list[str]) -> str | None:
    """A delimiter that splits all of `lines` alike."""
    sample = db.new_file()
    sample.write_text("\n".join(lines) + "\n", encoding="utf-8")
    try:
        [(mark, width)] = db.rows(
            f"SELECT Delimiter, len(Columns) FROM sniff_csv({literal(sample)}, {DIALECT}, "
            "skip = 0, all_varchar = true)"
        )
    except db.Error:  # None does.
        return None
    finally:
        sample.unlink()
    return mark if width > 1 else None


def header_score(cells: Sequence[str], role: str, options: Options) -> int:
    """2 or more for a row that is a header whatever the nodes are called, 0 for no sign."""
    words = set(map(usual, cells))
    flags = {fold(name) for name in options.column_names(role) if not is_number(name)} - {""}
    if len(cells) < 2:
        return 0
    if flags & set(map(fold, cells)) or list(cells) == ["", *map(str, range(len(cells) - 1))]:
        return 3
    if role == "edges":
        ends = words & set(SOURCE), words & set(TARGET)
        like_nodes = any(len(word) == 1 or word[-1] == "1" for word in ends[0])  # u, node1
        return all(ends) * (2 - like_nodes)
    return bool(words & set(ID)) * (1 + bool(words & KNOWN))


@dataclass
class Head:
    """The first rows of a table, by number. Those from `start` on are certainly data."""

    table: Table
    role: str
    options: Options
    ids: list[int]  # The columns that hold nodes.
    rows: list[tuple[int, list[str]]]
    start: int = 0

    def __post_init__(self) -> None:
        if self.rows:
            sure = 1 + (self.role == "edges")  # Features and labels often share their header.
            likely = max(self.rows, key=lambda row: (self.score(row[1]) >= sure, len(row[1]) > 1))
            self.start = likely[0] + 1

    def score(self, cells: Sequence[str]) -> int:
        return header_score(cells, self.role, self.options)


def first_row(head: Head, heads: list[Head]) -> tuple[int, bool]:
    """The place in `head.rows` of the first row below any titles, and whether it is a header.
    `heads` are all the graph's tables."""
    header = head.options.header
    if header is None and _has_pandas_header(head):
        return 0, True
    scores = []
    named = [row for row, cells in head.rows if head.score(cells) > 1]
    for row, cells in head.rows:
        metadata = named and row < named[0] and len(cells) > 1 and is_number(cells[-1])
        if row not in named and (
            _names_a_node(head, cells[:-1] if metadata else cells, heads)  # Not Year,2024.
            or _has_another_delimiter(head, cells, heads)
        ):
            break
        scores.append(head.score(cells))
    if any(scores) and (header is not False or max(scores) == 3):
        return scores.index(max(scores)), True

    # A title is one cell, or, if a table's cells are words, words that outnumber them.
    widths = [len(cells) for _, cells in head.rows]
    spaced = head.table.delimiter == " "
    titles = [width < 2 or (spaced and width != widths[-1]) for width in widths[: len(scores)]]
    place = [*titles, False].index(False) % len(widths)
    if header is not None:
        return place, header
    return place, place < len(scores) and widths[place] > 1 and looks_like_names(head, place)


def _has_pandas_header(head: Head) -> bool:
    """Whether the first row is 0, 1, ... above ids that are all words."""
    row, cells = head.rows[0]
    if cells != list(map(str, range(max(len(cells), 2)))) or len(head.rows) < 2:
        return False
    numbers = " OR ".join(f"TRY_CAST(c{column} AS DOUBLE) IS NOT NULL" for column in head.ids)
    return not head.table.first(f"n > {row} AND ({numbers})")


def _has_another_delimiter(head: Head, cells: list[str], heads: list[Head]) -> bool:
    """Whether one cell is a whole row or header, which must not pass for a title."""
    words = re.split(r"[\s,;|]+", cells[0])
    if len(cells) > 1 or not 1 < len(words) <= len(head.rows[-1][1]):
        return False
    ends = words[: len(head.ids)]
    return head.score(words) > 1 or all(_names_a_node(head, [end], heads) for end in ends)


def _names_a_node(head: Head, cells: list[str], heads: list[Head]) -> bool:
    ids = [cells[column] for column in head.ids if column < len(cells) and cells[column]]
    if any(map(is_number, ids)) and (head.table.delimiter != " " or is_number(cells[0])):
        return True
    listed = ", ".join(literal(cell) for cell in ids if not is_number(cell))
    for other in (other for other in heads if listed and other.ids):
        table = other.table
        found = " OR ".join(f"{table.text(column)} IN ({listed})" for column in other.ids)
        # A row that repeats this one shows nothing: joined files repeat their header.
        alike = table.starts_with(cells) if other is head else "false"
        if table.first(f"n >= {other.start} AND ({found}) AND NOT ({alike})"):
            return True
    return False


def looks_like_names(head: Head, place: int) -> bool:
    """For a row in which no cell is a usual column name, or a node that occurs elsewhere."""
    table, options, (row, cells) = head.table, head.options, head.rows[place]
    below = [cells for _, cells in head.rows[place + 1 :]]

    def over_numbers(column: int) -> bool:
        lower = [other[column] for other in below if column < len(other)]
        return bool(lower) and all(map(is_number, lower))

    rest = [column for column in range(len(cells)) if column not in head.ids]
    numbers = [cells[column] for column in rest if is_number(cells[column])]
    if head.ids and (not cells[0] or any(map(over_numbers, head.ids)) or _count_up(numbers)):
        return True
    if numbers:
        return False
    if any(over_numbers(column) or fold(cells[column]) in KNOWN for column in rest):
        return True
    itself = table.starts_with(cells) if head.ids else f"n = {row}"
    if any(table.first(f"c{c} = {literal(cells[c])} AND NOT ({itself})") for c in rest):
        return False
    if head.role == "edges" and (options.features is None or options.fill_features):
        raise table.error(
            row,
            f"{quoted(cells)} may be column names or an edge. Say which with `header=True` or "
            "`header=False`, or name the columns source and target.",
        )
    return True


def _count_up(cells: list[str]) -> bool:
    """Whether `cells` are like 0, 1, 2 or 2019, 2020, 2021."""
    if len(cells) < 3 or not cells[0].isdecimal():
        return False
    return cells == [str(int(cells[0]) + step) for step in range(len(cells))]


def decimal_mark(table: Table, columns: Sequence[int]) -> str:
    """The mark that some cell proves, as 0,5 does and 1,234 does not."""
    texts = [table.text(column) for column in columns if table.types[column] == "VARCHAR"]
    if not texts:
        return "."
    cells = f"(SELECT n, unnest([{', '.join(texts)}]) AS cell FROM {table.relation})"

    def first(condition: str) -> tuple[int, str] | None:
        found = table.rows(f"SELECT n, cell FROM {cells} WHERE {condition} LIMIT 1")
        return found[0] if found else None  # type: ignore[return-value]

    def either(marks: str) -> str:
        return rf"regexp_full_match(cell, '\D?[1-9]\d{{0,2}}[{marks}]\d{{3}}')"

    point, comma = (
        first(
            rf"regexp_full_match(cell, '[-+\x{{2212}}]?[\d{other} ]*[{mark}]\d+([eE][-+]?\d+)?') "
            f"AND NOT {either(mark)}"
        )
        for mark, other in (".,", ",.")
    )
    if point and comma:
        raise table.error(
            max(point[0], comma[0]),
            f"{point[1]!r} (row {point[0]}) has a decimal point and {comma[1]!r} (row {comma[0]}) "
            "a decimal comma. Use one of them throughout.",
        )
    # Beside decimal commas, 1.234 is as likely a cell from elsewhere as a thousand.
    marks = "." if comma else "," if point or table.delimiter != ";" else ",."
    if unclear := first(either(marks)):
        raise table.error(
            unclear[0],
            f"{unclear[1]!r} may have a decimal mark or a thousands separator. Give the decimal "
            "mark as `decimal`.",
        )
    return "," if comma else "."
