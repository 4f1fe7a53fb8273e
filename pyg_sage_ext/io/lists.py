"""Lists of node ids (one on each line, or the id column of a table), and of pairs of them."""

from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pyg_sage_ext.graph.graph import Graph, NodeTable
from pyg_sage_ext.io.cells.spelling import text_of
from pyg_sage_ext.io.index import Index
from pyg_sage_ext.io.options import Options
from pyg_sage_ext.io.roles.columns import ANY_ID, ID, named
from pyg_sage_ext.io.roles.ends import end_columns, named_ends
from pyg_sage_ext.io.roles.header import find_headers
from pyg_sage_ext.io.sources.database import Database, database
from pyg_sage_ext.io.sources.formats import load_table
from pyg_sage_ext.io.sources.paths import origin_of
from pyg_sage_ext.io.sources.table import Table, refusing
from pyg_sage_ext.io.sources.text import TextTable
from pyg_sage_ext.ops.blocks import EdgeType, ends


def _id_list(
    db: Database, source: Any, options: Options, is_header: Callable[[str, int], bool]
) -> tuple[Table, int]:
    """The table and its column of ids. `is_header` is asked about a usual name in the first row,
    and gets the number of rows too."""
    table = load_table(db, source, "ids", options)
    if isinstance(table, TextTable) and (top := table.top()):
        table.set_header(top[0], len(top[0]))
        column = named(table, ANY_ID, table.columns)
        if column is not None and is_header(top[0][column], len(table)):
            table.drop(np.arange(len(table)) == 0)
        else:
            table.set_header(None, len(top[0]))
            if len(top) == 1 and len(top[0]) > 1:
                raise table.error(0, f"it has {len(top[0])} cells. Put one id on each line.")
    if table.questions or not len(table):
        raise ValueError("\n".join(table.questions) or f"{table.origin} lists no ids.")
    return table, named(table, ID, table.columns) or 0


def matrix_rows(db: Database, count: int, options: Options) -> Index:
    """The nodes of a matrix of `count` rows."""
    if options.feature_ids is None:
        return Index(count)
    spelt = Options(
        encoding=options.for_table("encoding", "features", ""), delimiter=options.delimiter
    )
    table, column = _id_list(db, options.feature_ids, spelt, lambda _, rows: rows != count)
    [(names, written, places)] = table.ids(column)
    ids = [names[place] or text_of(written[place]) for place in places.tolist()]
    table.refuse(np.array([not name for name in ids]), column, "but needs an id.")
    if len(ids) != count:
        origin = origin_of(options.features, "features")
        raise ValueError(f"{table.origin} has {len(ids):,} ids, but {origin} has {count:,} rows.")
    if len(set(ids)) != count:
        raise ValueError(f"{table.origin} lists {Counter(ids).most_common(1)[0][0]!r} repeatedly.")
    return Index(count, ids)


def read_nodes(source: Any, nodes: NodeTable, options: Options | None = None) -> Tensor:
    """The positions of the nodes that `source` lists, in its order."""
    index = Index(nodes.count, nodes.ids)
    with database(source) as db:
        table, column = _id_list(
            db, source, options or Options(), lambda name, _: name not in index
        )
        advice = " If this is a header, name the column id."
        return torch.from_numpy(_known(table, column, index, advice))


def read_pairs(
    source: Any, graph: Graph, relation: EdgeType = None, options: Options | None = None
) -> Tensor:
    """The rows of a table of edges as positions [2, pairs], in order and with their repeats.
    In a graph of several types, they are pairs of that `relation`."""
    types = ends(relation)
    indices = [Index(graph.nodes[name].count, graph.nodes[name].ids) for name in types]
    options = replace(options or Options(), source_type=types[0], target_type=types[1])
    with database(source) as db, refusing(tables := [load_table(db, source, "edges", options)]):
        [table] = tables
        find_headers([(table, options)], indices)
        stated = named_ends(table, options, graph.edges[relation].summary.get("ends", ()))
        columns = end_columns(table, options, stated, indices)
        advice = " If this is a header, name the columns source and target."
        pairs = [_known(table, *end, advice) for end in zip(columns, indices, strict=True)]
    return torch.from_numpy(np.stack(pairs))


def _known(table: Table, column: int, nodes: Index, about_header: str) -> np.ndarray:
    nodes.check_comments(table)
    [positions] = nodes.positions(table, column)
    if len(unknown := np.flatnonzero(positions < 0)):
        name = text_of(table.cells(column)[unknown[0]])
        hint = nodes.hint(name) or about_header * (int(unknown[0]) == 0 and table.names is None)
        raise table.error(unknown[0], f"node {name!r} is not in the graph.{hint}")
    return positions
