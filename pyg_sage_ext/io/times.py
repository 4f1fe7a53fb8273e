"""When an edge or a node came to be, from a column of numbers or dates."""

import numpy as np
import torch
from torch_geometric.data import Data

from pyg_sage_ext.io.columns import id_column
from pyg_sage_ext.io.index import Index
from pyg_sage_ext.io.numbers import read_numbers
from pyg_sage_ext.io.options import Options
from pyg_sage_ext.io.table import Table


def read_times(table: Table, column: int, decimal: str | None, *, gaps: bool = False) -> np.ndarray:
    """Numbers as they are, or dates as seconds since 1970, in float64."""
    text, present = table.text(column), f"NOT {table.is_gap(column)}"
    seconds = f"epoch(TRY_CAST({text} AS TIMESTAMPTZ))"
    _, is_date = table.first(present, f"{seconds} IS NOT NULL") or (0, False)
    if not is_date:
        advice = "A time is a number, or a date such as 2024-01-31 or 2024-01-31 09:30."
        return read_numbers(table, [column], decimal, advice, dtype=np.float64, gaps=gaps)[:, 0]
    if found := table.first(f"{seconds} IS NULL AND {present if gaps else 'true'}", text):
        cause = f"holds {found[1][:60]!r}, but must be a date such as 2024-01-31."
        raise table.error(found[0], f"{table.title(column)} {cause}")
    return table.cells(f"coalesce({seconds}, 'nan')")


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
