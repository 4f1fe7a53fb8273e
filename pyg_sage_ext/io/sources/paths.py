"""Opening a user's file, for Python and for DuckDB."""

import gzip
import os
import re
import shutil
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any

from pyg_sage_ext.io.sources.database import Database


def is_path(source: Any) -> bool:
    return isinstance(source, str | os.PathLike)


def same_source(first: Any, second: Any) -> bool:
    if is_path(first) and is_path(second):
        return os.path.samefile(local(first), local(second))
    return first is second


def ending(path: str | os.PathLike[str]) -> str:
    return Path(Path(path).name.lower().removesuffix(".gz")).suffix


def origin_of(source: Any, role: str) -> str:
    """What messages call `source`."""
    return os.fspath(source) if is_path(source) else f"the {role} {type(source).__name__}"


def local(source: Any) -> Path:
    if re.match(r"\w\w+://", os.fspath(source)):
        raise ValueError(f"{source} is a URL, and only local files are read. Download it first.")
    return Path(source).expanduser()


@contextmanager
def opened(
    path: Path, mode: str, encoding: str | None = None, *, through: Path | None = None
) -> Iterator[IO[Any]]:
    """A file as bytes ("rb") or as text ("rt"), unpacked if its name ends in .gz. `through`
    is what `plain_name` gave for it."""
    opener: Any = gzip.open if is_gzip(through or path) else open
    try:
        codec = (encoding or "utf-8-sig") if mode == "rt" else None
        with opener(through or path, mode, encoding=codec) as file:
            yield file
    except UnicodeError as error:
        raise not_text(path, encoding) from error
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


def plain_name(db: Database, path: Path, encoding: str | None = None) -> Path:
    """A name in DuckDB's folder for the bytes of `path`, which DuckDB cannot take for a pattern.
    It is a link where that is possible, and else a copy. Text of an `encoding` becomes UTF-8."""
    name = db.new_file()
    if encoding:
        with opened(path, "rt", encoding) as file, open(name, "w", encoding="utf-8") as text:
            shutil.copyfileobj(file, text, 1 << 20)
        return name
    if db.may_read(path) and not is_gzip(path):
        with suppress(OSError):  # Windows allows links to few users.
            name.symlink_to(path.resolve())
            return name
    with opened(path, "rb") as file, open(name, "wb") as copy:
        shutil.copyfileobj(file, copy, 1 << 20)
    return name


def not_text(path: Path, encoding: str | None = None) -> ValueError:
    return ValueError(
        f"{path} is not {encoding or 'UTF-8'} text. Name its encoding, as in `encoding='cp1252'` "
        "or `encoding='utf-16'`. If it is Parquet, gzip or a NumPy array, end its name in "
        ".parquet, .gz or .npy."
    )
