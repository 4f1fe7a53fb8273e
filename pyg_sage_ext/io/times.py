"""When an edge or a node came to be, from a column of numbers or dates."""

import numpy as np
import torch
from torch_geometric.data import Data

from pyg_sage_ext.io.dates import date_seconds, is_date
from pyg_sage_ext.io.index import Index
from pyg_sage_ext.io.numbers import read_numbers
from pyg_sage_ext.io.options import Options
from pyg_sage_ext.io.roles.columns import id_column
from pyg_sage_ext.io.sources.table import Table


def read_times(table: Table, column: int, decimal: str | None, *, gaps: bool = False) -> np.ndarray:
    """Numbers as they are, or dates as seconds since 1970, in float64."""
    text, present = table.text(column), f"NOT {table.is_gap(column)}"
    _, cell = table.first(present, text) or (0, "")
    if cell.isdecimal() or not is_date(cell):
        advice = "A time is a number, or a date such as 2024-01-31 or 2024-01-31 09:30."
        return read_numbers(table, [column], decimal, advice, dtype=np.float64, gaps=gaps)[:, 0]
    table.rows("SET TimeZone = 'UTC'")
    # DuckDB reads the standard form far faster, but would take 01/02/03 for the year 1.
    standard = rf"regexp_extract({text}, '^\d{{4}}-\d\d-\d\d.*')"
    seconds = table.cells(f"coalesce(epoch(TRY_CAST({standard} AS TIMESTAMPTZ)), 'nan')")
    needed = table.cells(present) | (not gaps)
    if (needed & np.isnan(seconds)).any():
        cells = Index.of_cells((table, column))
        try:
            seconds = np.append(date_seconds(cells.ids or []), np.nan)
        except ValueError as error:
            raise ValueError(f"{table.origin}, {table.title(column)}: {error}") from error
        seconds = seconds[cells.positions(table, column)]
    if len(bad := np.flatnonzero(needed & np.isnan(seconds))):
        row, cell = table.at(bad[0], column)
        cause = f"holds {cell[:60]!r}, but must be a date such as 2024-01-31."
        raise table.error(row, f"{table.title(column)} {cause}")
    return seconds


def add_times(data: Data, tables: list[Table], nodes: Index, options: Options) -> None:
    """`node_time` from the first of `tables` that has the column `split_by`. A node of several
    rows gets the latest of their times, and one without a time NaN."""
    name = options.split_by or ""
    if not tables:
        raise ValueError("`split_by` needs a table of labels or features.")
    table = next((table for table in tables if table.find(name) is not None), tables[0])
    times = read_times(table, table.require(name, "split_by"), options.decimal, gaps=True)
    positions = nodes.positions(table, id_column(table, options))
    by_node = np.full(nodes.count, np.nan)
    np.fmax.at(by_node, positions[positions >= 0], times[positions >= 0])
    data.node_time = torch.from_numpy(by_node)
