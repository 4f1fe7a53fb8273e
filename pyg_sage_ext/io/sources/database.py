"""A DuckDB that sees one private folder and the files to be read, and nothing else.

It meets each file under a plain name in that folder, so it never takes a user's path for a
pattern or a URL.
"""

import itertools
import os
import re
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

_CONFIG: dict[str, Any] = {
    "autoinstall_known_extensions": False,
    "autoload_known_extensions": False,
    "python_enable_replacements": False,
    "pandas_analyze_sample": 2**62,  # From a sample, a lone "007" among numbers would become 7.
}


class Database:
    def __init__(self, duckdb: Any, connection: Any, folder: Path, inputs: list[Path]) -> None:
        self.connection, self.folder, self._inputs = connection, folder, inputs
        self.Error, self.InvalidInput = duckdb.Error, duckdb.InvalidInputException
        self._numbers = itertools.count()

    def may_read(self, path: Path) -> bool:
        """Whether DuckDB can read `path` where it lies. It cannot read a pipe twice."""
        path = path.resolve()
        given = any(map(path.is_relative_to, self._inputs))
        return given and path.is_file() and _has_usual_name(path)

    def new_name(self) -> str:
        return f"t{next(self._numbers)}"

    def new_file(self) -> Path:
        return self.folder / self.new_name()

    def rows(self, sql: str, *parameters: Any) -> list[tuple[Any, ...]]:
        return self.connection.execute(sql, parameters).fetchall()

    def register(self, frame: Any) -> str:
        """The name under which SQL reads a data frame, or a dict of arrays, in place."""
        self.connection.register(name := self.new_name(), frame)
        return name

    @contextmanager
    def reading(self, origin: str) -> Iterator[None]:
        """Turns DuckDB's errors into ones that name the user's file."""
        try:
            yield
        except self.Error as error:
            if type(error).__name__ == "OutOfMemoryException":
                raise
            cause = re.sub(rf"{re.escape(str(self.folder))}.t\d+", lambda _: origin, brief(error))
            raise ValueError(f"Cannot read {origin}: {cause}") from error


@contextmanager
def database(*sources: Any) -> Iterator[Database]:
    """The files and folders among `sources` are read in place, and any others through a copy."""
    try:
        import duckdb
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            "Tables need DuckDB, which comes with the extra cli: pip install 'pyg_sage_ext[cli]'."
        ) from error

    paths = [Path(path).expanduser() for path in sources if isinstance(path, str | os.PathLike)]
    inputs = [path.resolve() for path in paths if path.is_file() or path.is_dir()]
    inputs = list(filter(_has_usual_name, inputs))
    with tempfile.TemporaryDirectory(prefix="pyg-sage-") as name:
        folder = Path(name).resolve()
        config = _CONFIG | {"temp_directory": str(folder / "spill")}
        with duckdb.connect(config=config) as connection:
            for setting, wanted in (("directories", Path.is_dir), ("paths", Path.is_file)):
                allowed = ", ".join(map(literal, filter(wanted, [folder, *inputs])))
                connection.execute(f"SET allowed_{setting} = [{allowed}]::VARCHAR[]")
            _share_among_ranks(connection)
            connection.execute("SET enable_external_access = false")
            connection.execute("SET enable_progress_bar = false")
            try:
                yield Database(duckdb, connection, folder, inputs)
            except duckdb.OutOfMemoryException as error:
                raise MemoryError(f"The tables do not fit in memory: {brief(error)}") from error
            except duckdb.IOException as error:
                raise OSError(brief(error)) from error
            except RuntimeError as error:
                if str(error) == "Query interrupted":  # What DuckDB makes of Ctrl-C.
                    connection.interrupt()  # Its threads work on, and closing would wait for them.
                    raise KeyboardInterrupt from error
                raise


def _has_usual_name(path: Path) -> bool:
    """DuckDB takes any backslash for a separator, and cannot hold a name that is not Unicode."""
    return "\\" not in path.as_posix() and path.as_posix().isprintable()


def _share_among_ranks(connection: Any) -> None:
    """By itself, the DuckDB of each of torchrun's processes would count on the whole machine."""
    ranks = int(os.environ.get("LOCAL_WORLD_SIZE", "1"))
    if ranks > 1:
        current = "SELECT current_setting('threads'), current_setting('memory_limit')"
        threads, memory = connection.execute(current).fetchone()
        amount, unit = memory.split()
        connection.execute(f"SET threads = {max(threads // ranks, 1)}")
        connection.execute(f"SET memory_limit = '{float(amount) / ranks:f} {unit}'")


def identifier(name: str) -> str:
    return '"' + name.replace('"', '""') + '"'


def literal(text: object) -> str:
    return "'" + str(text).replace("'", "''") + "'"


def brief(error: Exception) -> str:
    """DuckDB's message in one line, without its advice on options that users cannot set."""
    lines = [line[:200].strip(" .") for line in str(error).split("Possible ")[0].splitlines()]
    kept = itertools.takewhile(lambda line: not line.startswith("LINE "), filter(None, lines))
    return "; ".join(kept).removeprefix("Invalid Input Error: ") + "."
