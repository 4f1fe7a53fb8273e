"""Where a table's cells lie: in DuckDB, or in arrays. Neither gives a cell any meaning."""

import re
from collections.abc import Sequence

import numpy as np

from pyg_sage_ext.io.cells.spelling import Spelling, distinct
from pyg_sage_ext.io.sources.database import Database

MAX_COLUMNS = 20_000
_IN_NUMPY = r"U?(TINY|SMALL|BIG)INT|U?INTEGER|FLOAT|DOUBLE|BOOLEAN|VARCHAR|DATE|TIMESTAMP.*"


def check_width(origin: str, width: int) -> None:
    if width > MAX_COLUMNS:
        raise ValueError(
            f"{origin} has {width:,} columns, and a table may have {MAX_COLUMNS:,}. Save so many "
            "features as a .npy matrix, or with a row for each value (node_id, feature_id, value)."
        )


class Store:
    """Arrays of one length. The type of a column of lists ends in a bracket."""

    def __init__(self, arrays: Sequence[np.ndarray]) -> None:
        self.arrays, self.count = arrays, len(arrays[0])
        self.types = ["[]" if _holds_lists(cells) else cells.dtype.name for cells in arrays]

    def fetch(self, columns: Sequence[int], limit: int | None = None) -> list[np.ndarray]:
        return [self.arrays[column][:limit] for column in columns]

    def factorize(self, columns: tuple[int, ...]) -> tuple[np.ndarray, np.ndarray]:
        """The distinct cells of columns of one type, and their places as [columns, rows]."""
        cells = np.ma.concatenate(self.fetch(columns))
        cells = cells.filled(np.nan) if cells.dtype.kind == "f" else cells
        if cells.dtype.kind in "iuf" and not np.ma.is_masked(cells):
            values, places = np.unique(np.ma.getdata(cells), return_inverse=True)
        else:
            texts, places = distinct(cells, Spelling())
            values = np.array(texts, object)
        return values, places.reshape(len(columns), -1)


def _holds_lists(cells: np.ndarray) -> bool:
    return cells.dtype == object and any(isinstance(cell, list) for cell in cells)


class Relation(Store):
    """A table in DuckDB. `sql` has the columns c0, c1, ..., and `number` counts its rows from 0."""

    def __init__(self, db: Database, origin: str, sql: str, types: list[str], number: str) -> None:
        self.db, self.origin, self.sql, self.types, self.number = db, origin, sql, types, number
        self.count = int(self.query(f"SELECT count(*) FROM {sql}")[0][0])
        self._factorized: dict[tuple[int, ...], tuple[np.ndarray, np.ndarray]] = {}

    @staticmethod
    def described(db: Database, origin: str, sql: str) -> tuple["Relation", list[str]]:
        """A table whose columns have names and types, and those names."""
        with db.reading(origin):
            described = db.rows(f"DESCRIBE FROM {sql}")
        check_width(origin, len(described))
        names, types = ([row[part] for row in described] for part in (0, 1))
        sql = f"{sql} AS source({', '.join(f'c{column}' for column in range(len(names)))})"
        return Relation(db, origin, sql, types, "row_number() OVER () - 1"), names

    def query(self, sql: str) -> list[np.ndarray]:
        with self.db.reading(self.origin):
            return list(self.db.connection.execute(sql).fetchnumpy().values())

    def fetch(self, columns: Sequence[int], limit: int | None = None) -> list[np.ndarray]:
        cells = ", ".join(f"{self._cell(c)} AS v{place}" for place, c in enumerate(columns))
        return self.query(f"SELECT {cells} FROM {self.sql}" + (f" LIMIT {limit}" if limit else ""))

    def factorize(self, columns: tuple[int, ...]) -> tuple[np.ndarray, np.ndarray]:
        """Text is joined in DuckDB, so that only the distinct cells become Python's strings."""
        if self.types[columns[0]] != "VARCHAR":
            return super().factorize(columns)
        if columns not in self._factorized:
            name, cells = self.db.new_name(), [f"coalesce(c{column}, '')" for column in columns]
            every = " UNION ALL ".join(f"SELECT {cell} AS cell FROM {self.sql}" for cell in cells)
            self.query(f"CREATE TABLE {name} AS SELECT DISTINCT cell FROM ({every}) ORDER BY cell")
            joins = (f"JOIN {name} AS j{i} ON j{i}.cell = {cell}" for i, cell in enumerate(cells))
            rows, *found = self.query(
                f"SELECT n, {', '.join(f'j{i}.rowid::UINTEGER' for i in range(len(cells)))} "
                f"FROM (SELECT {self.number} AS n, * FROM {self.sql}) {' '.join(joins)}"
            )
            places = np.empty((len(columns), self.count), np.uint32)
            for out, each in zip(places, found, strict=True):
                out[rows] = each  # A join does not keep the order of the rows.
            self._factorized[columns] = self.query(f"FROM {name}")[0], places
        return self._factorized[columns]

    def _cell(self, column: int) -> str:
        """SQL for a cell in a type that NumPy holds without loss."""
        cell, (item, bracket, _) = f"c{column}", self.types[column].partition("[")
        if re.fullmatch(_IN_NUMPY, item):
            return cell
        if item != "BLOB":
            fractions = item.startswith("DECIMAL") and not item.endswith(",0)")
            return f"{cell}::{'DOUBLE' if fractions else 'VARCHAR'}" + ("[]" if bracket else "")
        # Some writers store text as bytes. Bytes that are no text, such as a hash, become hex.
        items = f"(SELECT {f'unnest({cell})' if bracket else cell} AS item FROM {self.sql})"
        [binary] = self.query(f"FROM {items} WHERE item NOT NULL AND try(decode(item)) IS NULL")
        text = "lower(hex({}))" if len(binary) else "decode({})"
        return f"[{text.format('item')} FOR item IN {cell}]" if bracket else text.format(cell)
