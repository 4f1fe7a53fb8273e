"""Opening a user's file, for Python and for DuckDB."""

import gzip
import shutil
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any

from pyg_sage_ext.io.sources.database import Database


@contextmanager
def opened(path: Path, mode: str, *, through: Path | None = None) -> Iterator[IO[Any]]:
    """A file as bytes ("rb") or as UTF-8 text ("rt"), unpacked if its name ends in .gz. `through`
    is what `plain_name` gave for it."""
    opener: Any = gzip.open if is_gzip(through or path) else open
    try:
        with opener(through or path, mode, encoding="utf-8-sig" if mode == "rt" else None) as file:
            yield file
    except UnicodeDecodeError as error:
        raise not_text(path) from error
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise ValueError(f"{path} is cut short, or is not a gzip file: {error}.") from error


def is_gzip(path: Path) -> bool:
    """pandas' df.parquet.gz is not: it is Parquet, which compresses its own pages."""
    return path.suffix.lower() == ".gz" and not start_of(path).startswith(b"PAR1")


def start_of(path: Path) -> bytes:
    """A file's first bytes. A pipe gives none, since it can be read only once."""
    if not path.is_file():
        return b""
    with open(path, "rb") as file:
        return file.read(256)


def plain_name(db: Database, path: Path) -> Path:
    """A name in DuckDB's folder for the bytes of `path`, which DuckDB cannot take for a pattern.
    It is a link where that is possible, and else a copy."""
    name = db.new_file()
    if db.may_read(path) and not is_gzip(path):
        with suppress(OSError):  # Windows allows links to few users.
            name.symlink_to(path.resolve())
            return name
    with opened(path, "rb") as file, open(name, "wb") as copy:
        shutil.copyfileobj(file, copy, 1 << 20)
    return name


def not_text(path: Path) -> ValueError:
    return ValueError(
        f"{path} is not UTF-8 text. Save it as UTF-8 (in a spreadsheet: CSV UTF-8), or, if it is "
        "Parquet, gzip or a NumPy array, end its name in .parquet, .gz or .npy."
    )
