"""Delimited text into a table of all its rows.

DuckDB's sniffer chooses the delimiter and nothing else. Left to itself it also skips the rows
above a longer one, cuts ``C#`` at the ``#`` and joins the rows between two apostrophes.
"""

import gzip
import itertools
import re
import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

from pyg_sage_ext.io.database import Database, brief, literal
from pyg_sage_ext.io.table import SPREADSHEET_ERROR, Table, trimmed

_CHUNK = 1 << 22
_SAMPLE_LINES = 200
_DIALECT = """header = false, quote = '"', escape = '"', comment = ''"""
_END = "\x02"
_NO_DELIMITER = "\x03"


@contextmanager
def opened(path: Path, mode: str) -> Iterator[IO[Any]]:
    """A file as bytes ("rb") or as UTF-8 text ("rt"), unpacked if its name ends in .gz."""
    opener: Any = gzip.open if path.suffix.lower() == ".gz" else open
    try:
        with opener(path, mode, encoding="utf-8-sig" if mode == "rt" else None) as file:
            yield file
    except UnicodeDecodeError as error:
        raise _not_text(path) from error
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise ValueError(f"{path} is cut short, or is not a gzip file: {error}.") from error


def read_text(db: Database, path: Path, *, ids: bool = False) -> Table:
    """Every row of `path` that is neither blank nor a comment, a header included.

    A list of `ids` is never split at spaces, and at other marks only if it is named as a table.
    """
    tabular = not ids or bool({".csv", ".tsv"} & set(Path(path.name.lower()).suffixes))
    copy = db.new_file()
    comments: list[tuple[int, str]] = []
    with opened(path, "rt") as file, open(copy, "w", encoding="utf-8", newline="") as out:
        chunks = _chunks(file, path)
        head = next(chunks, "")
        comment = _comment_pattern(head)
        lines = [line for line in comment.sub(_blank, head).split("\n") if line.strip()]
        if not lines:
            raise ValueError(f"{path} has no rows.")
        sample = lines[:_SAMPLE_LINES]
        delimiter = _delimiter(db, sample, spaces=not ids) if tabular else _NO_DELIMITER
        row = 0
        for chunk in itertools.chain([head], chunks):
            comments += _comments(comment, chunk, row)
            row += chunk.count("\n")
            out.write(_tidy(comment.sub(_blank, chunk) if comments else chunk, delimiter))
        # Where short rows are allowed, DuckDB drops all that follows an unclosed quote.
        out.write(f"{_END}\n")

    width = 2 + max(
        line.count(delimiter) for line in _tidy("\n".join(sample), delimiter).split("\n")
    )
    table = Table(db, str(path), db.new_name(), ["VARCHAR"] * width, None, delimiter, comments)
    _load(table, copy)
    copy.unlink()
    return table


def _load(table: Table, copy: Path) -> None:
    """A cell is NULL only where its row had ended."""
    types = ", ".join(f"c{column}: 'VARCHAR'" for column in table.columns)
    cells = [f"c{column}" for column in table.columns]
    select = ", ".join(f"{trimmed(cell)} AS {cell}" for cell in cells)
    try:
        table.db.rows(
            f"CREATE TABLE {table.relation} AS SELECT row_number() OVER () AS n, {select} "
            f"FROM read_csv({literal(copy)}, {_DIALECT}, delim = {literal(table.delimiter)}, "
            f"auto_detect = false, columns = {{{types}}}, null_padding = true, "
            "nullstr = chr(1), parallel = false, hive_partitioning = false)"
        )
    except table.db.Error as error:
        advice = 'Every row needs the same cells, and a quote inside quotes is doubled ("").'
        raise ValueError(f"Cannot read {table.origin}: {brief(error)} {advice}") from error
    if not table.count(f"c0 = {literal(_END)}"):
        raise table.error(table.count() + 1, "a quote opens here and is never closed.")
    blank = f"CASE WHEN c0 = '' THEN concat({', '.join(cells)}) = '' END"
    table.rows(f"DELETE FROM {table.relation} WHERE c0 = {literal(_END)} OR {blank}")


def _chunks(file: IO[str], path: Path) -> Iterator[str]:
    """Runs of whole lines."""
    while chunk := file.read(_CHUNK) + file.readline():
        if "\0" in chunk:
            raise _not_text(path)
        chunk = chunk.replace("\ufeff", "")  # Joining files leaves their byte-order marks inside.
        yield chunk if chunk.endswith("\n") else chunk + "\n"


def _not_text(path: Path) -> ValueError:
    return ValueError(
        f"{path} is not UTF-8 text. Save it as UTF-8 (in a spreadsheet: CSV UTF-8), or, if it is "
        "Parquet, gzip or a NumPy array, end its name in .parquet, .gz or .npy."
    )


def _comment_pattern(head: str) -> re.Pattern[str]:
    """``#tag`` may be an id, so a comment needs a space after its mark, unless ids are numbers."""
    lines = head.split("\n", _SAMPLE_LINES)[:-1]
    starts = [line.lstrip(' \t"')[:1] for line in lines]
    others = [start for start in starts if start not in "#%"]
    numbered = sum(start.isdigit() for start in others) >= max(len(others) - 1, 1)
    numbered = numbered and not all(start in "#%" for start in starts[len(starts) // 2 :])
    rest = ".*" if numbered else "(?: .*)?"
    return re.compile(rf"^ *(?!{SPREADSHEET_ERROR})[#%]+{rest}$", re.MULTILINE)


def _blank(comment: re.Match[str]) -> str:
    # With an odd number of quotes, the line may be the end of a cell of several lines.
    return comment[0] if comment[0].count('"') % 2 else ""


def _comments(pattern: re.Pattern[str], chunk: str, row: int) -> Iterable[tuple[int, str]]:
    if "#" not in chunk and "%" not in chunk:
        return []
    matches = enumerate(map(pattern.match, chunk.split("\n")), row + 1)
    return [(number, match[0].strip()) for number, match in matches if match and not _blank(match)]


def _tidy(chunk: str, delimiter: str) -> str:
    if delimiter == " " and any(run in f"\n{chunk}" for run in ("\t", "  ", "\n ", " \n")):
        chunk = re.sub(r'("[^"\n]*")|[ \t]+', lambda match: match[1] or " ", chunk)
        chunk = re.sub(r"^ | $", "", chunk, flags=re.MULTILINE)
    # DuckDB does not count empty lines, and messages need the true row numbers.
    return re.sub(r"\n(?=\n)", "\n ", f"\n{chunk}")[1:]


def _delimiter(db: Database, lines: list[str], spaces: bool) -> str:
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
    if all(map(_decimal_commas, later)):
        lines, later = ([line.replace(",", "") for line in part] for part in (lines, later))
    # All rows agree in a clean file, the later ones below a title, and none in a ragged file.
    for part in (lines,) if spaced else (lines, later, later[:1], later[-1:]):
        delimiter = _sniff(db, part)
        if delimiter and 2 * sum(delimiter in line for line in later) >= len(later):
            return delimiter
    return " " if spaces else _NO_DELIMITER


def _sniff(db: Database, lines: list[str]) -> str | None:
    """A delimiter that splits all of `lines` alike."""
    sample = db.new_file()
    sample.write_text("\n".join(lines) + "\n", encoding="utf-8")
    try:
        [(delimiter, width)] = db.rows(
            f"SELECT Delimiter, len(Columns) FROM sniff_csv({literal(sample)}, {_DIALECT}, "
            "skip = 0, all_varchar = true)"
        )
    except db.Error:  # None does.
        return None
    return delimiter if width > 1 else None


def _decimal_commas(line: str) -> bool:
    """Whether `line` is like ``a;1,5;2,5``, which splits as evenly at its commas."""
    return bool(re.match(r"[^,]*;|\d+ +\d+ ", line)) and not re.search(r",(?!\d)", line)
