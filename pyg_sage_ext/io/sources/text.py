"""Delimited text into a table of all its rows.

A clean file goes to DuckDB as it is and is parsed in parallel, and a row's number follows from its
place in the table. A file with blank lines or comments among its rows, aligned columns or uneven
rows goes through a tidied copy instead, on one thread, which keeps the true row numbers.
"""

import csv
import itertools
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import IO

from pyg_sage_ext.io import guess
from pyg_sage_ext.io.options import Options
from pyg_sage_ext.io.sources.database import Database, brief, literal
from pyg_sage_ext.io.sources.paths import not_text, opened, plain_name
from pyg_sage_ext.io.sources.table import Table, trimmed

MATRIX_MARKET = "For Matrix Market, end its name in .mtx."
_CHUNK = 1 << 22
_END = "\x02"
_BOM = "\ufeff"


@dataclass
class _Text:
    """A file, and what its first lines show."""

    path: Path
    name: Path  # For DuckDB.
    skip: int
    comment: re.Pattern[str]
    delimiter: str
    top: list[str]  # The skipped, blank and comment lines above the first row.
    rows: list[str]  # The first lines that are none of those.


def read_text(db: Database, path: Path, role: str, options: Options) -> Table:
    """Every row of `path` that is not skipped, blank or a comment, a header included."""
    name = plain_name(db, path)
    asked = options.skipped()
    skip = asked.get(role, asked.get("", 0))
    text = _begin(db, path, name, role, skip)
    # One number serves all tables and is remembered for later ones, which may have no title.
    spared = role not in asked and skip and _starts_with_header(text, role, options)
    if spared:
        text = _begin(db, path, name, role, 0)
    if not text.rows:
        raise ValueError(f"{path} has no rows{' below those of `skip_rows`' if skip else ''}.")
    table = _load_clean(db, text) or _load_untidy(db, text)
    name.unlink()
    table.skipped = text.top[: text.skip]
    if spared:
        table.note("skipped no rows, since it starts with its header")
    cells = ", ".join(f"c{column}" for column in table.columns)
    table.drop(f"CASE WHEN c0 = '' THEN concat({cells}) = '' ELSE c0 = {literal(_END)} END")
    return table


def _begin(db: Database, path: Path, name: Path, role: str, skip: int) -> _Text:
    with opened(path, "rt", through=name) as file:
        lines = [line.rstrip("\n") for line in itertools.islice(file, skip)]
        lines += next(_chunks(file, path), "").split("\n")[:-1]
    comment = guess.comment_pattern(lines[skip:])
    filled = (
        place
        for place in range(skip, len(lines))
        if lines[place].strip() and not _is_comment(lines[place], comment)
    )
    places = list(itertools.islice(filled, guess.SAMPLE_LINES))
    rows = [lines[place] for place in places]
    # A list of ids is never split at spaces, and at other marks only if it is named as a table.
    tabular = role != "ids" or {".csv", ".tsv"} & set(Path(path.name.lower()).suffixes)
    delimiter = guess.delimiter(db, rows, role != "ids") if rows and tabular else guess.NO_DELIMITER
    return _Text(path, name, skip, comment, delimiter, lines[: places[0]] if rows else lines, rows)


def _starts_with_header(text: _Text, role: str, options: Options) -> bool:
    """Whether the lines to skip are the table's own header and first rows."""
    rows = [split(line, text.delimiter) for line in (*text.top[: text.skip], *text.rows[:1])]
    if len(set(map(len, rows))) != 1:
        return False
    first, last = (guess.header_score(cells, role, options) for cells in (rows[0], rows[-1]))
    return first > 0 and not last


def split(line: str, delimiter: str) -> list[str]:
    """The cells of one line."""
    try:
        return next(csv.reader([_tidy(line, delimiter)], delimiter=delimiter), [])
    except csv.Error:  # A cell is longer than the csv module allows.
        return line.split(delimiter)


def _load_clean(db: Database, text: _Text) -> Table | None:
    if '"' in "".join(text.top) or not _is_clean(text):  # DuckDB skips rows, and not lines.
        return None
    width = len(split(text.rows[0], text.delimiter))
    with suppress(db.InvalidInput):  # The tidied copy gets over the fault, or names its row.
        table = _load(db, text, text.name, width, len(text.top), f"skip = {len(text.top)}")
        table.comments = _comments(text.top[text.skip :], text.comment, text.skip)
        return table
    return None


def _is_clean(text: _Text) -> bool:
    """Whether nothing below the top would be read otherwise, or counted otherwise, by DuckDB.
    DuckDB itself refuses uneven rows, mixed line ends, open quotes and other encodings."""
    signs = ["\0", _BOM, "\n\n", "\r\r", "\n\r", "\r#", "\r%"]
    signs += ["\t", "  ", "\n ", "\r ", " \n", " \r"] if text.delimiter == " " else []
    with open(text.name, "rb") as file:
        file.seek(3 if file.read(3) == _BOM.encode() else 0)
        if any(b"\r" in file.readline().removesuffix(b"\r\n") for _ in text.top):
            return False
        while chunk := file.read(_CHUNK) + file.readline():
            chunk = b"\n" + (chunk if file.peek(1) else chunk.rstrip(b"\r\n"))
            # Looking for one byte is far faster, and mostly settles it.
            if any(
                s[-1:] in chunk and s[:1] in chunk and s in chunk for s in map(str.encode, signs)
            ):
                return False
            marked = b"#" in chunk or b"%" in chunk
            if marked and text.comment.search(chunk.decode(errors="replace").replace("\r", "\n")):
                return False
    return True


def _load_untidy(db: Database, text: _Text) -> Table:
    copy, row = db.new_file(), text.skip
    comments: list[tuple[int, str]] = []
    with (
        opened(text.path, "rt", through=text.name) as file,
        open(copy, "w", encoding="utf-8", newline="") as out,
    ):
        for _ in range(text.skip):
            file.readline()
        for chunk in _chunks(file, text.path):
            if "#" in chunk or "%" in chunk:
                lines = chunk.split("\n")
                for number, line in _comments(lines, text.comment, row):
                    comments.append((number, line))
                    lines[number - row - 1] = ""
                chunk = "\n".join(lines)
            row += chunk.count("\n")
            out.write(_tidy(chunk, text.delimiter))
        # Where short rows are allowed, DuckDB drops all that follows an unclosed quote.
        out.write(f"{_END}\n")

    width = 2 + max(_tidy(line, text.delimiter).count(text.delimiter) for line in text.rows)
    try:
        table = _load(db, text, copy, width, text.skip, "null_padding = true, parallel = false")
    except db.InvalidInput as error:
        cause = re.sub(r"(?<=on Line: )\d+", lambda n: str(int(n[0]) + text.skip), brief(error))
        advice = 'Every row needs the same cells, and a quote inside quotes is doubled ("").'
        raise ValueError(f"Cannot read {text.path}: {cause} {advice}") from error
    copy.unlink()
    if not table.count(f"c0 = {literal(_END)}"):
        raise table.error(text.skip + table.count() + 1, "a quote opens here and is never closed.")
    table.comments = comments
    return table


def _load(db: Database, text: _Text, file: Path, width: int, above: int, settings: str) -> Table:
    """A cell is NULL only where its row had ended. `above` rows precede the first that is read."""
    name, cells = db.new_name(), [f"c{column}" for column in range(width)]
    types = ", ".join(f"{cell}: 'VARCHAR'" for cell in cells)
    db.rows(
        f"CREATE TABLE {name} AS SELECT {', '.join(f'{trimmed(c)} AS {c}' for c in cells)} "
        f"FROM read_csv({literal(file)}, {guess.DIALECT}, delim = {literal(text.delimiter)}, "
        f"auto_detect = false, columns = {{{types}}}, nullstr = chr(1), "
        f"hive_partitioning = false, {settings})"
    )
    relation = f"(SELECT rowid + {above + 1} AS n, * FROM {name})"
    return Table(db, str(text.path), relation, ["VARCHAR"] * width, None, text.delimiter)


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


def _comments(lines: list[str], pattern: re.Pattern[str], above: int) -> list[tuple[int, str]]:
    numbered = enumerate(lines, above + 1)
    return [(row, line.strip()) for row, line in numbered if _is_comment(line, pattern)]


def _tidy(chunk: str, delimiter: str) -> str:
    if delimiter == " " and any(run in f"\n{chunk}" for run in ("\t", "  ", "\n ", " \n")):
        chunk = re.sub(r'("[^"\n]*")|[ \t]+', lambda match: match[1] or " ", chunk)
        chunk = re.sub(r"^ | $", "", chunk, flags=re.MULTILINE)
    # DuckDB does not count empty lines, and messages need the true row numbers.
    return re.sub(r"\n(?=\n)", "\n ", f"\n{chunk}")[1:]
