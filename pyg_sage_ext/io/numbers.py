"""Columns of numbers, with a decimal point or a decimal comma."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from pyg_sage_ext.io.guess import decimal_mark
from pyg_sage_ext.io.sources.database import literal
from pyg_sage_ext.io.sources.table import Table

_COLUMNS_AT_ONCE = 128


def read_numbers(
    table: Table,
    columns: Sequence[int],
    decimal: str | None,
    advice: str = "",
    *,
    dtype: Any = np.float32,
    gaps: bool = False,
) -> np.ndarray:
    """A matrix of finite numbers and, with `gaps`, of NaN where a cell is missing. `advice` ends
    the message about any other cell."""
    values = parse_numbers(table, columns, decimal, dtype)
    strays = ~np.isfinite(values)
    for place in np.flatnonzero(strays.any(0)).tolist() if gaps else ():
        strays[:, place] &= ~table.cells(table.is_gap(columns[place]))
    if strays.any():
        index, place = divmod(int(strays.argmax()), len(columns))
        row, cell = table.at(index, columns[place])
        found = f"holds {cell[:60]!r}" if cell else "is empty or NaN"
        message = f"{table.title(columns[place])} {found}, but must be a finite number. {advice}"
        raise table.error(row, message.strip())
    return values


def parse_numbers(
    table: Table, columns: Sequence[int], decimal: str | None, dtype: Any = np.float64
) -> np.ndarray:
    """A matrix with NaN for each cell that is no number. Refuses an unclear decimal mark."""
    out = np.empty((table.count(), len(columns)), dtype)
    kind = "FLOAT" if out.itemsize == 4 else "DOUBLE"
    # Only where commas are decimal marks can 1.234 mean a thousand.
    plain = decimal == "." or (decimal is None and table.delimiter != ";")
    for start in range(0, len(columns), _COLUMNS_AT_ONCE):
        part = columns[start : start + _COLUMNS_AT_ONCE]
        values = _cast(table, [_as_typed(table, c) for c in part], kind) if plain else None
        if values is None or not np.isfinite(values).all():
            decimal = decimal or decimal_mark(table, columns)
            values = _cast(table, [_plain(table, column, decimal) for column in part], kind)
        out[:, start : start + len(part)] = values
    return out


def _cast(table: Table, cells: list[str], kind: str) -> np.ndarray:
    casts = [f"coalesce(TRY_CAST({cell} AS {kind}), 'nan') AS v{i}" for i, cell in enumerate(cells)]
    return np.stack(table.arrays(f"SELECT {', '.join(casts)} FROM {table.relation}"), axis=1)


def _as_typed(table: Table, column: int) -> str:
    """SQL for a cell, or NULL for one such as 1_2, which DuckDB would read as 12."""
    cell = f"c{column}"
    return f"if(contains({cell}, '_'), NULL, {cell})" if table.types[column] == "VARCHAR" else cell


def _plain(table: Table, column: int, decimal: str) -> str:
    """SQL for a cell without thousands separators and with a decimal point, or else NULL."""
    if table.types[column] != "VARCHAR":
        return f"c{column}"
    other = "," if decimal == "." else "."
    cell = f"replace({table.text(column)}, '\u2212', '-')"
    separator = f"[{other} \u00a0\u202f'\u2019]"
    grouped = literal(rf"[-+]?[1-9]\d{{0,2}}({separator}\d{{3}})+([{decimal}]\d*)?")
    return (
        f"replace(CASE WHEN lower({cell}) = 'true' THEN '1' WHEN lower({cell}) = 'false' THEN '0' "
        f"WHEN regexp_full_match({cell}, {grouped}) "
        f"THEN regexp_replace({cell}, {literal(separator)}, '', 'g') "
        f"WHEN NOT regexp_matches({cell}, '[{other}_]') THEN {cell} END, ',', '.')"
    )
