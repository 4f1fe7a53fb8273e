"""A DuckDB that sees one private folder and nothing else.

Files are copied into that folder under plain names. So DuckDB never takes a user's path for a
pattern or a URL, and a pipe, which can be read only once, works as a file does.
"""

import itertools
import json
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

_CONFIG: dict[str, Any] = {
    "autoinstall_known_extensions": False,
    "autoload_known_extensions": False,
    "python_enable_replacements": False,
    "pandas_analyze_sample": 2**62,  # From a sample, a lone "007" among numbers would become 7.
}


class Database:
    def __init__(self, connection: Any, folder: Path, error: type[Exception]) -> None:
        self.connection, self.folder, self.Error = connection, folder, error
        self._numbers = itertools.count()

    def new_name(self) -> str:
        return f"t{next(self._numbers)}"

    def new_file(self) -> Path:
        return self.folder / self.new_name()

    def rows(self, sql: str, *parameters: Any) -> list[tuple[Any, ...]]:
        return self.connection.execute(sql, parameters).fetchall()

    def columns(self, sql: str) -> list[np.ndarray]:
        return list(self.connection.execute(sql).fetchnumpy().values())

    def register(self, frame: Any) -> str:
        """The name under which SQL reads a data frame, or a dict of arrays, in place."""
        self.connection.register(name := self.new_name(), frame)
        return name

    def records(self, records: Sequence[Any], structure: Any) -> str:
        """The name of a new table of `records`, whose types `structure` gives as DuckDB's JSON
        does. One string crosses into DuckDB far faster than many Python objects."""
        name, text, types = self.new_name(), json.dumps(records), json.dumps([structure])
        self.rows(
            f"CREATE TABLE {name} AS SELECT unnest(from_json_strict(?, {literal(types)}), "
            "max_depth := 2)",
            text,
        )
        return name


@contextmanager
def database() -> Iterator[Database]:
    try:
        import duckdb
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            "Tables need DuckDB, which comes with the extra cli: pip install 'pyg_sage_ext[cli]'."
        ) from error

    with tempfile.TemporaryDirectory(prefix="pyg-sage-") as name:
        folder = Path(name).resolve()
        config = _CONFIG | {"temp_directory": str(folder / "spill")}
        with duckdb.connect(config=config) as connection:
            connection.execute(f"SET allowed_directories = [{literal(folder)}]")
            connection.execute("SET enable_external_access = false")
            connection.execute("SET enable_progress_bar = false")
            connection.execute("SET TimeZone = 'UTC'")
            try:
                yield Database(connection, folder, duckdb.Error)
            except duckdb.OutOfMemoryException as error:
                raise MemoryError(f"The tables do not fit in memory: {brief(error)}") from error
            except RuntimeError as error:
                if str(error) == "Query interrupted":  # What DuckDB makes of Ctrl-C.
                    connection.interrupt()  # Its threads work on, and closing would wait for them.
                    raise KeyboardInterrupt from error
                raise


def literal(text: object) -> str:
    return "'" + str(text).replace("'", "''") + "'"


def brief(error: Exception) -> str:
    """DuckDB's message in one line, without its advice on options that users cannot set."""
    lines = [line[:200].strip(" .") for line in str(error).split("Possible ")[0].splitlines()]
    kept = itertools.takewhile(lambda line: not line.startswith("LINE "), filter(None, lines))
    return "; ".join(kept).removeprefix("Invalid Input Error: ") + "."
