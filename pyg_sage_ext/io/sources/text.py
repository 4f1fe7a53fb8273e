"""Delimited text into a table of all its rows.

A clean file goes to DuckDB as it is and is parsed in parallel. A file with blank lines or comments
among its rows, aligned columns or uneven rows goes through a tidied copy instead, on one thread.
Either way, a row's number follows from its place in the table.
"""

import csv
import itertools
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO

import numpy as np

from pyg_sage_ext.io.messages import quoted
from pyg_sage_ext.io.names import Names
from pyg_sage_ext.io.options import Options
from pyg_sage_ext.io.roles.columns import header_score
from pyg_sage_ext.io.sources import dialect
from pyg_sage_ext.io.sources.database import Database, brief, literal
from pyg_sage_ext.io.sources.paths import not_text, opened, plain_name
from pyg_sage_ext.io.sources.stores import Relation, check_width
from pyg_sage_ext.io.sources.table import Table

_CHUNK = 1 << 22
_END = "\x02"
_BOM = "\ufeff"


@dataclass(eq=False)
class TextTable(Table):
    """Until its header is found, it has no names and holds any titles too. A cell is NULL only
    where its row had ended."""

    store: Relation
    skipped: list[str] = field(default_factory=list)  # The lines of `skip_rows`.

    def set_header(self, names: list[str] | None, width: int) -> None:
        self.names, self.columns, self.header = names, list(range(width)), Names(names or ())

    def written(self, row: int) -> list[str]:
        """The cells of a row, as far as it goes."""
        [cells] = self.store.db.rows(f"FROM {self.store.sql} WHERE rowid = {self.rows[row]}")
        return [cell.strip() for cell in cells if cell is not None]

    def top(self) -> list[list[str]]:
        """The first rows, without the empty cells at their ends."""
        rows = [*map(list, zip(*self.sample(self.columns, slice(30)).values(), strict=True))]
        for row in rows:
            while len(row) > 1 and not row[-1]:
                row.pop()
        return rows

    def starting_with(self, cells: Sequence[str]) -> np.ndarray:
        """A mask of the rows."""
        same = [f"trim(c{column}) = {literal(cell)}" for column, cell in enumerate(cells[:3])]
        # The plain test spares nearly every row the others.
        return self._where(f"if(contains(c0, {literal(cells[0])}), {' AND '.join(same)}, NULL)")

    def ended(self, column: int) -> np.ndarray:
        """A mask of the rows that end before `column`."""
        return self._where(f"c{column} IS NULL")

    def filled(self, columns: Sequence[int]) -> np.ndarray:
        """A mask of the rows that hold anything in `columns`."""
        cells = ", ".join(["''", *(f"c{column}" for column in columns)])
        first = f"c{columns[0]} >= '!'" if columns else "false"
        return self._where(rf"if({first}, true, regexp_matches(concat({cells}), '\S'))")

    def _where(self, condition: str) -> np.ndarray:
        return self.store.query(f"SELECT ({condition}) IS TRUE FROM {self.store.sql}")[0][self.rows]


class _Text:
    """What the first lines of `path` show. DuckDB knows the file by `name`."""

    def __init__(self, path: Path, name: Path, role: str, skip: int, options: Options) -> None:
        self.path, self.name, self.role, self.skip = path, name, role, skip
        with opened(path, "rt", through=name) as file:
            lines = [line.rstrip("\n") for line in itertools.islice(file, skip)]
            lines += next(_chunks(file, path), "").split("\n")[:-1]
        self.comment = dialect.comment_pattern(lines[skip:])
        filled = (
            place
            for place in range(skip, len(lines))
            if lines[place].strip() and not _is_comment(lines[place], self.comment)
        )
        places = list(itertools.islice(filled, dialect.SAMPLE_LINES))
        self.top = lines[: places[0]] if places else lines  # Skipped, blank or comments.
        self.rows = [lines[place] for place in places]  # The first lines that are none of those.
        self.delimiters = []  # Several, if they fit equally well.
        # A list of ids is never split at spaces, and at other marks only if it is named as a table.
        if places and (role != "ids" or {".csv", ".tsv"} & set(Path(path.name.lower()).suffixes)):
            self.delimiters = dialect.delimiters(self.rows, options.delimiter, role != "ids")
        self.delimiter = self.delimiters[0] if self.delimiters else dialect.NO_DELIMITER


def read_text(db: Database, path: Path, role: str, options: Options) -> TextTable:
    """Every row of `path` that is not skipped, blank or a comment, a header included."""
    name = plain_name(db, path, *options.for_table("encoding", role, ""))
    skip = int([*options.for_table("skip_rows", role, ""), "0"][0])
    text = _Text(path, name, role, skip, options)
    # One number serves all tables and is remembered for later ones, which may have no title.
    for_all = skip and not options.for_table("skip_rows", role)
    if spared := for_all and _starts_with_header(text, options):
        text = _Text(path, name, role, 0, options)
    if not text.rows:
        raise ValueError(f"{path} has no rows{' below those of `skip_rows`' if skip else ''}.")
    if any(line.startswith("%%MatrixMarket") for line in text.top[text.skip :]):
        raise ValueError(f"{path} is no table. For Matrix Market, end its name in .mtx.")
    table = _load_clean(db, text) or _load_untidy(db, text)
    name.unlink()
    table.drop(~table.filled(table.columns))
    table.skipped = text.top[: text.skip]
    if any(line.startswith("% bip ") for line in text.top):
        table.two_types = "its first comment says 'bip'"
    if spared:
        table.note("skipped no rows, since it starts with its header")
    if len(marks := text.delimiters) > 1:
        readings = {f"cells split at {mark!r}": {"delimiter": mark} for mark in marks}
        table.ask(f"each of {quoted(marks)} splits all rows evenly.", readings)
    return table


def _starts_with_header(text: _Text, options: Options) -> bool:
    """Whether the lines to skip are the table's own header and first rows."""
    rows = [split(line, text.delimiter) for line in (*text.top[: text.skip], *text.rows[:1])]
    if len(set(map(len, rows))) != 1:
        return False
    first, last = (header_score(cells, text.role, options) for cells in (rows[0], rows[-1]))
    return first > 0 and not last


def split(line: str, delimiter: str) -> list[str]:
    """The cells of one line."""
    line = _tidy(line, delimiter).replace(delimiter, _END)
    try:
        return next(csv.reader([line], delimiter=_END), [])
    except csv.Error:  # A cell is longer than the csv module allows.
        return line.split(_END)


def _load_clean(db: Database, text: _Text) -> TextTable | None:
    if '"' in "".join(text.top) or not _is_clean(text):  # DuckDB skips rows, and not lines.
        return None
    width, above = len(split(text.rows[0], text.delimiter)), len(text.top)
    with suppress(db.InvalidInput):  # The tidied copy gets over the fault, or names its row.
        table = _load(db, text, text.name, width, f"skip = {above}")
        table.first_row = above + 1
        table.comments = _comments(text.top[text.skip :], text.comment, text.skip)
        return table
    return None


def _is_clean(text: _Text) -> bool:
    """Whether nothing below the top would be read otherwise, or counted otherwise, by DuckDB.
    DuckDB itself refuses uneven rows, mixed line ends, open quotes and other encodings."""
    signs = [b"\0", _BOM.encode(), b"\n\n", b"\r\r", b"\n\r", b"\r#", b"\r%"]
    signs += [b"\t", b"  ", b"\n ", b"\r ", b" \n", b" \r"] if text.delimiter == " " else []
    with open(text.name, "rb") as file:
        file.seek(3 if file.read(3) == _BOM.encode() else 0)
        if any(b"\r" in file.readline().removesuffix(b"\r\n") for _ in text.top):
            return False
        while chunk := file.read(_CHUNK) + file.readline():
            chunk = b"\n" + (chunk if file.peek(1) else chunk.rstrip(b"\r\n"))
            # Looking for one byte is far faster, and mostly settles it.
            if any(sign[-1:] in chunk and sign[:1] in chunk and sign in chunk for sign in signs):
                return False
            marked = b"#" in chunk or b"%" in chunk
            if marked and text.comment.search(chunk.decode(errors="replace").replace("\r", "\n")):
                return False
    return True


def _load_untidy(db: Database, text: _Text) -> TextTable:
    copy, row, quotes = db.new_file(), text.skip, True
    comments: dict[int, str] = {}
    with (
        opened(text.path, "rt", through=text.name) as file,
        open(copy, "w", encoding="utf-8", newline="") as out,
    ):
        for _ in range(text.skip):
            file.readline()
        for chunk in _chunks(file, text.path):
            if "#" in chunk or "%" in chunk:
                lines = chunk.split("\n")
                comments |= (found := _comments(lines, text.comment, row))
                numbered = enumerate(lines, row + 1)
                chunk = "\n".join("" if number in found else line for number, line in numbered)
            row += chunk.count("\n")
            quotes = quotes and not dialect.quotes_are_text(chunk, text.delimiter)
            out.write(_tidy(chunk, text.delimiter))
        # Where short rows are allowed, DuckDB drops all that follows an unclosed quote.
        out.write(f"{_END}\n")

    width = 1 + max(_tidy(line, text.delimiter).count(text.delimiter) for line in text.rows)
    try:
        table = _load(db, text, copy, width + 1, "null_padding = true, parallel = false", quotes)
    except db.InvalidInput as error:
        cause = re.sub(r"(?<=on Line: )\d+", lambda n: str(int(n[0]) + text.skip), brief(error))
        raise ValueError(
            f"Cannot read {text.path}: {cause} Every row needs the same cells, and a quote inside "
            f'quotes is doubled (""). If {text.delimiter!r} splits no cells, give `delimiter`.'
        ) from error
    copy.unlink()
    if not (end := table.starting_with([_END])).any():
        row = text.skip + len(table) + 1
        raise ValueError(f"{text.path}, row {row}: a quote opens here and is never closed.")
    table.drop(end)
    table.first_row, table.comments = text.skip + 1, comments
    return table


def _load(
    db: Database, text: _Text, file: Path, width: int, settings: str, quotes: bool = True
) -> TextTable:
    check_width(str(text.path), len(split(text.rows[-1], text.delimiter)))
    name, quote = db.new_name(), literal('"' if quotes else "")
    types = ", ".join(f"c{column}: 'VARCHAR'" for column in range(width))
    db.rows(
        f"CREATE TABLE {name} AS FROM read_csv({literal(file)}, delim = {literal(text.delimiter)}, "
        f"quote = {quote}, escape = {quote}, comment = '', header = false, auto_detect = false, "
        f"columns = {{{types}}}, nullstr = chr(1), hive_partitioning = false, {settings})"
    )
    store = Relation(db, str(text.path), name, ["VARCHAR"] * width, "rowid")
    return TextTable(str(text.path), text.role, store, delimiter=text.delimiter)


def _chunks(file: IO[str], path: Path) -> Iterator[str]:
    """Runs of whole lines."""
    while chunk := file.read(_CHUNK) + file.readline():
        if "\0" in chunk:
            raise not_text(path)
        chunk = chunk.replace(_BOM, "")  # Joining files leaves their byte-order marks inside.
        yield chunk if chunk.endswith("\n") else chunk + "\n"


def _is_comment(line: str, pattern: re.Pattern[str]) -> bool:
    # With an odd number of quotes, the line may be the end of a cell of several lines.
    return bool(pattern.match(line)) and line.count('"') % 2 == 0


def _comments(lines: list[str], pattern: re.Pattern[str], above: int) -> dict[int, str]:
    numbered = enumerate(lines, above + 1)
    return {row: line.strip() for row, line in numbered if _is_comment(line, pattern)}


def _tidy(chunk: str, delimiter: str) -> str:
    if delimiter == " " and any(run in f"\n{chunk}" for run in ("\t", "  ", "\n ", " \n")):
        chunk = re.sub(r'("[^"\n]*")|[ \t]+', lambda match: match[1] or " ", chunk)
        chunk = re.sub(r"^ | $", "", chunk, flags=re.MULTILINE)
    # DuckDB does not count empty lines, and messages need the true row numbers.
    return re.sub(r"\n(?=\n)", "\n ", f"\n{chunk}")[1:]
