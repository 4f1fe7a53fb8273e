"""Ids to positions. Positions follow the ids' values, so the order of rows changes nothing."""

from dataclasses import dataclass, replace

import numpy as np

from pyg_sage_ext.io.cells import TYPESET
from pyg_sage_ext.io.sources.database import Database, literal
from pyg_sage_ext.io.sources.table import Table

# ASCII, and the same as East Asian keyboards and word processors type it.
_NARROW = "".join(map(chr, [*range(0x21, 0x7F), *TYPESET.values()]))
_WIDE = "".join(map(chr, [*range(0xFF01, 0xFF5F), *TYPESET]))


@dataclass(frozen=True)
class Index:
    """Without `ids`, an id is its position in decimal digits, and no list of them is ever made."""

    count: int
    ids: list[str] | None = None
    relation: str | None = None

    @staticmethod
    def of_cells(*columns: tuple[Table, int]) -> "Index":
        """The distinct cells of `columns`: whole numbers by value, then the rest by code point."""
        table = columns[0][0]
        cells = " UNION ALL ".join(
            f"SELECT {t.text(c)} AS id FROM {t.relation}" for t, c in columns
        )
        name = table.db.new_name()
        table.rows(
            f"CREATE TABLE {name} AS SELECT id, row_number() OVER (ORDER BY "
            "TRY_CAST(regexp_extract(id, '^-?\\d+$') AS HUGEINT) NULLS LAST, id) - 1 AS position "
            f"FROM (SELECT DISTINCT id FROM ({cells}) WHERE id <> '')"
        )
        ids = table.arrays(f"SELECT id FROM {name} ORDER BY position")[0].tolist()
        return Index(len(ids), ids, name)

    @staticmethod
    def of_list(db: Database, ids: list[str]) -> "Index":
        records = [{"id": name, "position": position} for position, name in enumerate(ids)]
        return Index(len(ids), ids, db.records(records, {"id": "VARCHAR", "position": "BIGINT"}))

    def positions(self, table: Table, column: int) -> np.ndarray:
        """The position of each row's id, or -1 if it is not here."""
        positions = self._positions(table, column)
        if column in table.whole and (positions < 0).any():  # The nodes may be 1.0 and 1.1.
            return np.maximum(positions, self._positions(replace(table, whole=set()), column))
        return positions

    def _positions(self, table: Table, column: int) -> np.ndarray:
        text = table.text(column)
        if self.relation:
            rows, positions = table.arrays(
                f"SELECT n, coalesce(position, -1) FROM {table.relation} "
                f"LEFT JOIN {self.relation} ON id = {text}"
            )
            # A join leaves the rows nearly in order, which NumPy's merge sort makes use of.
            return positions[np.argsort(rows, kind="stable")]
        number = f"TRY_CAST(regexp_extract({text}, '^(0|[1-9]\\d*)$') AS BIGINT)"
        if table.types[column] in ("INTEGER", "BIGINT"):
            number = f"c{column}"
        inside = f"{number} BETWEEN 0 AND {self.count - 1}"
        return table.cells(f"CASE WHEN {inside} THEN {number} ELSE -1 END").astype(np.int64)

    def as_column(self, db: Database) -> tuple[Table, int] | None:
        relation = f"(SELECT position AS n, id AS c0 FROM {self.relation})"
        return (Table(db, "the graph", relation, ["VARCHAR"]), 0) if self.relation else None

    def name(self, position: int) -> str:
        return str(position) if self.ids is None else self.ids[position]

    def hint(self, db: Database, unknown: str) -> str:
        """Why `unknown` may not be here, as a sentence after a space, or nothing."""
        if self.relation is None:
            return f" Ids are row numbers, 0 to {self.count - 1}, unless `feature_ids` lists them."
        same = f"{loosely('id')} = {loosely(literal(unknown))}"
        near = db.rows(f"SELECT min(id) FROM {self.relation} WHERE {same}")[0][0]
        return f" Ids are compared as text: is {near!r} meant?" if near else ""

    def check_comments(self, table: Table) -> None:
        """Refuses a line that was skipped as a comment, but starts with the id of a node."""
        known = set(self.ids or ()) if table.comments else ()
        for row, line in table.comments:
            first = line.split(table.delimiter)[0].strip()
            if first in known:
                raise table.error(
                    row,
                    f"this may be a comment, or a row about the node {first!r}. Remove it, or put "
                    "the id in double quotes.",
                )

    def doubt_strays(self, table: Table) -> None:
        """Looks for signs that some of `table`'s ids, which no other file confirms, are slips."""
        [(twins,)] = table.rows(
            f"SELECT min([one, other]) FROM (SELECT min(id) AS one, max(id) AS other "
            f"FROM {self.relation} GROUP BY {loosely('id')}) WHERE one <> other"
        )
        if twins:
            table.doubt(f"ids are text, so {twins[0]!r} and {twins[1]!r} are two nodes.")
        [(count, word)] = table.rows(
            f"SELECT count(*), min(id) FROM {self.relation} "
            "WHERE NOT coalesce(isfinite(TRY_CAST(id AS DOUBLE)), false) OR contains(id, 'e+')"
        )
        if 0 < count <= min(4, self.count // 3):
            table.doubt(f"all ids but {count} are numbers. Is {word!r} a node?")


def loosely(cell: str) -> str:
    """SQL for an id without its letter case, Unicode form, kind and number of spaces, invisible
    marks, leading zeros, last full stop, ".0", and the apostrophe that keeps a formula text."""
    narrow = f"translate(nfc_normalize({cell}), {literal(_WIDE)}, {literal(_NARROW)})"
    cell = f"lower(if(strlen({cell}) = length({cell}), {cell}, {narrow}))"  # ASCII is plain.
    cell = f"rtrim(ltrim({cell}, chr(39)), '.')"
    cell = rf"regexp_replace(regexp_replace({cell}, '\p{{Cf}}', '', 'g'), '[\pZ\s]+', ' ', 'g')"
    return rf"regexp_replace({cell}, '^0*(\d+)(\.0*)?$', '\1')"


def first_of_each(keys: np.ndarray, values: np.ndarray | None) -> tuple[np.ndarray, int | None]:
    """Where each distinct key first occurs, by key; and a row, if any, whose values differ from
    those of an earlier row with its key."""
    order = np.argsort(keys, kind="stable")
    repeats = np.flatnonzero(np.diff(keys[order]) == 0) + 1
    clash = None
    if values is not None and len(repeats):
        differ = values[order[repeats]] != values[order[repeats - 1]]
        rows = order[repeats[differ.reshape(len(repeats), -1).any(1)]]
        clash = int(rows.min()) if len(rows) else None
    return np.delete(order, repeats), clash
