"""A list of node ids: one on each line, or the id column of a table."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch_geometric.data import Data

from pyg_sage_ext.io.columns import ID
from pyg_sage_ext.io.database import Database, database
from pyg_sage_ext.io.formats import load_table
from pyg_sage_ext.io.header import top_rows
from pyg_sage_ext.io.index import Index
from pyg_sage_ext.io.table import Table


def read_ids(
    db: Database, source: Any, is_header: Callable[[list[str]], bool]
) -> tuple[Table, int]:
    """The table and its column of ids. `is_header` says whether the first of the cells that it is
    given is a name and no id; it is asked only about usual names."""
    table = load_table(db, source, "ids")
    if table.delimiter is not None and (top := top_rows(table)):
        row, cells = top[0]
        table.names = cells + [""] * (len(table.types) - len(cells))
        column = table.named(ID, table.columns)
        if column is not None and is_header(ids_of(table, column)):
            table.rows(f"DELETE FROM {table.relation} WHERE n = {row}")
        else:
            table.names = None
            if len(top) == 1 and len(cells) > 1:
                raise table.error(row, f"it has {len(cells)} cells. Put one id on each line.")
    column = table.named(ID[:3], table.columns) or 0
    if not table.first("true"):
        raise ValueError(f"{table.origin} lists no ids.")
    table.check_ids(column)
    return table, column


def ids_of(table: Table, column: int) -> list[str]:
    return table.arrays(f"SELECT {table.text(column)} FROM {table.relation}")[0].tolist()


def read_nodes(source: Any, data: Data) -> Tensor:
    """The positions in `data` of the nodes that `source` lists, in its order."""
    with database() as db:
        known = data.node_ids if "node_ids" in data else None
        nodes = Index(data.num_nodes) if known is None else Index.of_list(db, known)
        table, column = read_ids(db, source, lambda cells: cells[0] not in (known or ()))
        nodes.check_comments(table)
        positions = nodes.positions(table, column)
        if len(unknown := np.flatnonzero(positions < 0)):
            row, name = table.at(unknown[0], column)
            hint = nodes.hint(db, name)
            if unknown[0] == 0 and table.names is None:
                hint = hint or " If this is a header, name the column id."
            raise table.error(row, f"node {name!r} is not in the graph.{hint}")
    return torch.from_numpy(positions)
