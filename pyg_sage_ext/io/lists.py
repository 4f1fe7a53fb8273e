"""Lists of node ids (one on each line, or the id column of a table), and of pairs of them."""

import warnings
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pyg_sage_ext.io.index import Index
from pyg_sage_ext.io.options import Options
from pyg_sage_ext.io.roles.columns import ID, end_columns, with_typed_ends
from pyg_sage_ext.io.roles.header import find_headers, top_rows
from pyg_sage_ext.io.sources.database import Database, database
from pyg_sage_ext.io.sources.formats import load_table
from pyg_sage_ext.io.sources.table import Table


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
            table.drop(f"n = {row}")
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
    return table.cells(table.text(column)).tolist()


def read_nodes(source: Any, data: Any) -> Tensor:
    """The positions of the nodes that `source` lists, in its order. `data` is a graph, or the
    store of one node type."""
    with database(source) as db:
        known = data.ids or ()
        table, column = read_ids(db, source, lambda cells: cells[0] not in known)
        advice = " If this is a header, name the column id."
        return torch.from_numpy(
            _known(table, column, Index.of_list(db, known) if known else Index(data.count), advice)
        )


def read_pairs(source: Any, data: Any, relation: tuple[str, str, str] | None = None) -> Tensor:
    """The rows of a table of edges as positions [2, pairs], in order and with their repeats.
    In a graph of several types, they are pairs of that `relation`."""
    sources, targets, options, titles = data, data, Options(), ("", "")
    if relation is not None:
        sources, targets = data[relation[0]], data[relation[2]]
        options = Options(source_type=relation[0], target_type=relation[2])
        titles = getattr(data[relation], "summary", {}).get("ends", titles)
    with database(source) as db:
        indices = [_index(db, sources), _index(db, targets)]
        tables = {"edges": load_table(db, source, "edges", options)}
        # The graph's ids tell a header from a pair.
        find_headers(tables, replace(options, features=sources), indices[0].as_column(db))
        table = tables["edges"]
        ends = end_columns(table, with_typed_ends(table, options, titles))
        advice = " If this is a header, name the columns source and target."
        pairs = [_known(table, *end, advice) for end in zip(ends, indices, strict=True)]
    for doubt in table.doubts:
        warnings.warn(doubt, stacklevel=2)
    return torch.from_numpy(np.stack(pairs))


def _index(db: Database, data: Any) -> Index:
    return Index.of_list(db, data.node_ids) if "node_ids" in data else Index(data.num_nodes)


def _known(table: Table, column: int, nodes: Index, about_header: str) -> np.ndarray:
    nodes.check_comments(table)
    positions = nodes.positions(table, column)
    if len(unknown := np.flatnonzero(positions < 0)):
        row, name = table.at(unknown[0], column)
        hint = nodes.hint(table.db, name)
        if unknown[0] == 0 and table.names is None:
            hint = hint or about_header
        raise table.error(row, f"node {name!r} is not in the graph.{hint}")
    return positions
