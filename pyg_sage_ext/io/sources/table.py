"""A user's table inside DuckDB, whatever its format was."""

import re
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from pyg_sage_ext.io.messages import quoted
from pyg_sage_ext.io.names import fold
from pyg_sage_ext.io.sources.database import Database, brief, literal

SPREADSHEET_ERROR = r"#(N/A|REF!|VALUE!|DIV/0!|NAME\?|NUM!|NULL!)"
# "None" and "unknown" are not here: they are often real classes.
MISSING = ("", "na", "n/a", "<na>", "nan", "null", "\\n", "?", "-")
LINE_BREAKS = "\n\r\v\f\x1c\x1d\x1e\x85\u2028\u2029"  # Where `str.splitlines` splits.
_EXPONENT = r"\d[.,]\d+[eE]\+\d+"  # What a spreadsheet makes of a long id.
_WHOLE_FLOAT = r"-?(0|[1-9]\d*)\.0+|-?\d(\.\d+)?[eE]\+\d\d"
_FLOATS = {"FLOAT": 2**24, "DOUBLE": 2**53}  # Whole numbers are exact below these.


def usual(name: str) -> str:
    """A name to compare with the usual ones. Neo4j's user:START_ID(User) and weight:float are
    known by their role and by their name."""
    if role := re.fullmatch(r".*:(START_ID|END_ID|ID|LABEL)(\(.*\))?", name):
        return fold(role[1])
    return fold(re.sub(r":(int|long|float|double|string)$", "", name))


def is_number(cell: str) -> bool:
    return bool(re.fullmatch(r"[-+]?(\d+[.,]?\d*|[.,]\d+)([eE][-+]?\d+)?", cell))


def trimmed(cell: str) -> str:
    """SQL for a cell without the spaces and tabs around it. Naming them to `trim` is slow."""
    return f"trim(if(contains({cell}, chr(9)), trim({cell}, ' ' || chr(9)), {cell}))"


@dataclass
class Table:
    """`relation` has a row number `n`, which counts from 1 as a spreadsheet does, and the columns
    `c0`, `c1`, ... An `index` below counts the rows of data from 0."""

    db: Database
    origin: str
    relation: str
    types: list[str]
    names: list[str] | None = None
    delimiter: str | None = None  # Of a text file, which may or may not have a header.
    comments: list[tuple[int, str]] = field(default_factory=list)  # Row and text.
    notes: list[str] = field(default_factory=list)  # What the reader decided, for the summary.
    doubts: list[str] = field(default_factory=list)  # Guesses that the user should check.
    skipped: list[str] = field(default_factory=list)  # The lines of `skip_rows`.
    row_ids: int | None = None  # A column, not among `columns`, that numbers the rows of data.
    whole: set[int] = field(default_factory=set)  # Columns of ids that were saved as floats.
    columns: list[int] = field(init=False)  # Those in use.

    def __post_init__(self) -> None:
        self.columns = list(range(len(self.types)))

    @property
    def is_array(self) -> bool:
        return self.names is None and self.delimiter is None

    def rows(self, sql: str) -> list[tuple[Any, ...]]:
        with reading(self.db, self.origin):
            return self.db.rows(sql)

    def arrays(self, sql: str) -> list[np.ndarray]:
        with reading(self.db, self.origin):
            return self.db.columns(sql)

    def cells(self, select: str) -> np.ndarray:
        """What the SQL `select` gives for each row."""
        return self.arrays(f"SELECT {select} FROM {self.relation}")[0]

    def drop(self, condition: str) -> int:
        """Leaves out the rows that meet `condition`, and counts them."""
        if count := self.count(condition):
            self.relation = f"(FROM {self.relation} WHERE ({condition}) IS NOT TRUE)"
        return count

    def starts_with(self, cells: Sequence[str]) -> str:
        """SQL for whether a row of a text table starts as `cells` do."""
        return " AND ".join(f"{self.text(c)} = {literal(cell)}" for c, cell in enumerate(cells[:3]))

    def count(self, condition: str = "true") -> int:
        return self.rows(f"SELECT count(*) FROM {self.relation} WHERE {condition}")[0][0]

    def distinct(self, *columns: int) -> int:
        cells = ", ".join(map(self.text, columns))
        return self.rows(f"SELECT count(DISTINCT ({cells})) FROM {self.relation}")[0][0]

    def first(self, condition: str, select: str = "n") -> tuple[Any, ...] | None:
        """The number of the first row that meets `condition`, and what `select` gives there."""
        found = self.rows(f"SELECT n, {select} FROM {self.relation} WHERE {condition} LIMIT 1")
        return found[0] if found else None

    def at(self, index: int, column: int) -> tuple[int, str]:
        """The number of a row, and its cell."""
        select = f"SELECT n, {self.text(column)} FROM {self.relation}"
        return self.rows(f"{select} LIMIT 1 OFFSET {int(index)}")[0]  # type: ignore[return-value]

    def error(self, row: int, message: str) -> ValueError:
        return ValueError(f"{self.origin}, row {row}: {message}")

    def note(self, message: str) -> None:
        if not self.is_array:  # An array has no names or titles to decide about.
            self.notes.append(f"{self.origin}: {message}")

    def doubt(self, message: str) -> None:
        self.doubts.append(f"{self.origin}: {message}")

    def title(self, column: int) -> str:
        if column == self.row_ids:
            return "the rows' order"
        named = self.names and self.names[column]
        return f"column {named!r}" if named else f"column {column + 1}"

    def titles(self, columns: Sequence[int]) -> str:
        return quoted([(self.names and self.names[c]) or c + 1 for c in columns])

    def text(self, column: int) -> str:
        """SQL for a cell as trimmed text, which is empty where the cell is missing."""
        cell, kind = f"c{column}", self.types[column]
        if column in self.whole:
            return f"{cell}::DOUBLE::BIGINT::VARCHAR"
        if self.delimiter is not None:  # Trimmed as it was loaded.
            return f"coalesce({cell}, '')"
        if kind in _FLOATS:  # One missing value turns a data frame's integers into floats.
            cell = (
                f"CASE WHEN isnan({cell}) THEN '' WHEN {cell} = round({cell}) AND abs({cell}) < "
                f"{_FLOATS[kind]} THEN {cell}::BIGINT::VARCHAR ELSE {cell}::VARCHAR END"
            )
        cell = f"({cell})::VARCHAR"
        return f"coalesce({trimmed(cell) if kind.startswith(('VARCHAR', 'ENUM')) else cell}, '')"

    def is_gap(self, column: int) -> str:
        """SQL for whether a cell is empty, or holds a usual mark for a missing value."""
        text, marks = self.text(column), ", ".join(map(literal, MISSING))
        return f"(lower({text}) IN ({marks}) OR regexp_full_match({text}, '{SPREADSHEET_ERROR}'))"

    def is_list(self, column: int) -> bool:
        return self.types[column].endswith("]")

    def check_ids(self, *columns: int) -> None:
        """Refuses cells that are no ids, or no longer the ids that they were. Where pandas or
        NumPy saved every id of a column as a float, 101.0 or 1.01e+02 is the id 101 from now on."""
        whole = [column for column in columns if self._holds_whole_floats(column)]
        others = [f"contains({self.text(c)}, '.')" for c in columns if c not in whole]
        if whole and not (others and self.first(" OR ".join(others))):  # Versions: 1.0 and 1.1.
            self.whole.update(whole)
        for column in columns:
            self._refuse_bad_ids(column)

    def _holds_whole_floats(self, column: int) -> bool:
        text, number = self.text(column), f"TRY_CAST(c{column} AS DOUBLE)"
        # With fewer digits than the number has, as in 1.45647E+17, it was rounded.
        digits = rf"length(regexp_replace({text}, '[-.]|[eE].*', '', 'g'))"
        whole = (
            f"regexp_full_match({text}, '{_WHOLE_FLOAT}') AND {number} = round({number}) "
            f"AND abs({number}) < pow(10, least({digits}, 15))"
        )
        spelt = self.types[column].startswith(("VARCHAR", "DECIMAL"))
        return spelt and not self.first(f"({whole}) IS NOT TRUE")

    def _refuse_bad_ids(self, column: int) -> None:
        text, kind = self.text(column), self.types[column]
        if self.is_list(column):
            raise ValueError(f"{self.origin}: {self.title(column)} holds lists, not ids.")
        # The plain tests spare nearly every cell the regular expression.
        bad = (
            f"CASE WHEN prefix({text}, '#') OR contains({text}, '+') "
            f"THEN regexp_full_match({text}, '(?s).*\\n.*|{SPREADSHEET_ERROR}|{_EXPONENT}') "
            f"ELSE {text} = '' OR contains({text}, chr(10)) END"
        )
        if kind in _FLOATS:
            bad += f" OR abs(c{column}) >= {_FLOATS[kind]}"
        if found := self.first(f"c{column} IS NULL" if kind.endswith("INT") else bad, text):
            row, cell = found
            cause = f"holds {cell[:60]!r}, a rounded number. Save ids as text or as integers."
            if "\n" in cell:
                cause = f"holds {cell[:60]!r}, which is several lines. Is a quote unclosed?"
            elif not cell or cell[0] == "#":
                cause = f"holds {cell or 'nothing'}, but needs an id. Fill in or remove the row."
            raise self.error(row, f"{self.title(column)} {cause}")

    def find(self, name: str) -> int | None:
        """The column called `name`: exactly, or else loosely, or else by its number, which is 1
        for the first and -1 for the last."""
        if re.fullmatch(r"-\d+", name) and name not in (self.names or ()):
            return self.columns[int(name)] if 0 < -int(name) <= len(self.columns) else None
        for same in (str, fold):
            found = [c for c in self.columns if self.names and same(self.names[c]) == same(name)]
            if len(found) > 1:
                raise ValueError(f"{self.origin} has {len(found)} columns named {name!r}.")
            if found:
                return found[0]
        return int(name) - 1 if name.isdecimal() and int(name) - 1 in self.columns else None

    def require(self, name: str, option: str) -> int:
        if (column := self.find(name)) is None:
            have = f"Its columns are {self.titles(self.columns)}"
            if self.names is None:
                have = f"It has no header, so give a number from 1 to {len(self.columns)}"
            raise ValueError(f"{self.origin} has no column {name!r} for `{option}`. {have}.")
        return column

    def named(self, words: Sequence[str], among: Collection[int]) -> int | None:
        """The column with the earliest of the folded `words` for its name."""
        names = {usual(self.names[c]): c for c in reversed(list(among))} if self.names else {}
        return next((names[word] for word in words if word in names), None)


@contextmanager
def reading(db: Database, origin: str) -> Iterator[None]:
    """Turns DuckDB's errors into ones that name the user's file."""
    try:
        yield
    except db.Error as error:
        if type(error).__name__ == "OutOfMemoryException":
            raise
        cause = re.sub(rf"{re.escape(str(db.folder))}.t\d+", lambda _: origin, brief(error))
        raise ValueError(f"Cannot read {origin}: {cause}") from error


def typed_table(db: Database, origin: str, relation: str, *, named: bool = True) -> Table:
    """A table whose columns have types, and so no header to look for. The first column of
    `relation` numbers its rows."""
    with reading(db, origin):
        _, *described = db.rows(f"DESCRIBE FROM {relation}")
    names, types = ([row[field] for row in described] for field in (0, 1))
    columns = ", ".join(f"c{column}" for column in range(len(names)))
    table = Table(db, origin, f"(FROM {relation} AS source(n, {columns}))", types)
    table.names = names if named else None
    for column, kind in enumerate(types):
        if kind in ("BLOB", "BLOB[]"):
            _decode(table, column)
    return table


def _decode(table: Table, column: int) -> None:
    """Some writers store text as bytes. Bytes that are no text, such as a hash, become hex."""
    cell, many = f"c{column}", table.is_list(column)
    cells = f"(SELECT {f'unnest({cell})' if many else cell} AS item FROM {table.relation})"
    binary = table.rows(f"FROM {cells} WHERE item NOT NULL AND try(decode(item)) IS NULL LIMIT 1")
    text = "lower(hex({}))" if binary else "decode({})"
    text = f"[{text.format('item')} FOR item IN {cell}]" if many else text.format(cell)
    table.relation = f"(SELECT * REPLACE ({text} AS {cell}) FROM {table.relation})"
    table.types[column] = "VARCHAR[]" if many else "VARCHAR"
