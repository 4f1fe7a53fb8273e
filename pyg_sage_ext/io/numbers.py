"""Columns of numbers, with a decimal point or a decimal comma."""

from collections.abc import Sequence

import numpy as np

from pyg_sage_ext.io.database import literal
from pyg_sage_ext.io.table import Table

_COLUMNS_AT_ONCE = 128


def read_numbers(
    table: Table, columns: Sequence[int], decimal: str | None, advice: str = ""
) -> np.ndarray:
    """A finite float32 matrix. `advice` ends the message about a cell that is text."""
    out = np.empty((table.count(), len(columns)), np.float32)
    # Only where commas are decimal marks can 1.234 mean a thousand.
    plain = decimal == "." or (decimal is None and table.delimiter != ";")
    for start in range(0, len(columns), _COLUMNS_AT_ONCE):
        part = columns[start : start + _COLUMNS_AT_ONCE]
        values = _cast(table, [f"c{column}" for column in part]) if plain else None
        if values is None or not np.isfinite(values).all():
            decimal = decimal or _decimal_mark(table, columns)
            values = _cast(table, [_plain(table, column, decimal) for column in part])
        if len(bad := np.argwhere(~np.isfinite(values))):
            row, cell = table.at(bad[0, 0], column := part[bad[0, 1]])
            found = f"holds {cell[:60]!r}" if cell else "is empty or NaN"
            raise table.error(
                row, f"{table.title(column)} {found}, but must be a finite number. {advice}".strip()
            )
        out[:, start : start + len(part)] = values
    return out


def _cast(table: Table, cells: list[str]) -> np.ndarray:
    casts = [f"coalesce(TRY_CAST({cell} AS FLOAT), 'nan') AS v{i}" for i, cell in enumerate(cells)]
    return np.stack(table.arrays(f"SELECT {', '.join(casts)} FROM {table.relation}"), axis=1)


def _plain(table: Table, column: int, decimal: str) -> str:
    """SQL for a cell without thousands separators and with a decimal point, or else NULL."""
    if table.types[column] != "VARCHAR":
        return f"c{column}"
    other = "," if decimal == "." else "."
    cell = f"replace({table.text(column)}, '\u2212', '-')"
    separator = f"[{other} \u00a0\u202f]"
    grouped = literal(rf"[-+]?[1-9]\d{{0,2}}({separator}\d{{3}})+([{decimal}]\d*)?")
    return (
        f"replace(CASE WHEN lower({cell}) = 'true' THEN '1' WHEN lower({cell}) = 'false' THEN '0' "
        f"WHEN regexp_full_match({cell}, {grouped}) "
        f"THEN regexp_replace({cell}, '{separator}', '', 'g') "
        f"WHEN NOT contains({cell}, '{other}') THEN {cell} END, ',', '.')"
    )


def _decimal_mark(table: Table, columns: Sequence[int]) -> str:
    """The mark that some cell proves, as 0,5 does and 1,234 does not."""
    texts = [table.text(column) for column in columns if table.types[column] == "VARCHAR"]
    if not texts:
        return "."
    cells = f"(SELECT n, unnest([{', '.join(texts)}]) AS cell FROM {table.relation})"

    def first(condition: str) -> tuple[int, str] | None:
        found = table.rows(f"SELECT n, cell FROM {cells} WHERE {condition} LIMIT 1")
        return found[0] if found else None  # type: ignore[return-value]

    def either(marks: str) -> str:
        return rf"regexp_full_match(cell, '\D?[1-9]\d{{0,2}}[{marks}]\d{{3}}')"

    point, comma = (
        first(
            rf"regexp_full_match(cell, '[-+\x{{2212}}]?[\d{other} ]*[{mark}]\d+([eE][-+]?\d+)?') "
            f"AND NOT {either(mark)}"
        )
        for mark, other in (".,", ",.")
    )
    if point and comma:
        raise table.error(
            max(point[0], comma[0]),
            f"{point[1]!r} (row {point[0]}) has a decimal point and {comma[1]!r} (row {comma[0]}) "
            "a decimal comma. Use one of them throughout.",
        )
    # Beside decimal commas, 1.234 is as likely a cell from elsewhere as a thousand.
    marks = "." if comma else "," if point or table.delimiter != ";" else ",."
    if unclear := first(either(marks)):
        raise table.error(
            unclear[0],
            f"{unclear[1]!r} may have a decimal mark or a thousands separator. Give the decimal "
            "mark as `decimal`.",
        )
    return "," if comma else "."
