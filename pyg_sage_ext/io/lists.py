"""Lists of node ids (one on each line, or the id column of a table), and of pairs of them."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch

from pyg_sage_ext.graph.column import CATEGORY, Column
from pyg_sage_ext.graph.examples import Examples
from pyg_sage_ext.graph.graph import Graph, NodeTable
from pyg_sage_ext.io.cells.columns import read_times
from pyg_sage_ext.io.cells.dates import is_date
from pyg_sage_ext.io.cells.spelling import text_of
from pyg_sage_ext.io.index import Index
from pyg_sage_ext.io.options import Options
from pyg_sage_ext.io.roles.columns import ANY_ID, ID, named, require, type_names
from pyg_sage_ext.io.roles.ends import end_columns, named_ends
from pyg_sage_ext.io.roles.header import find_headers
from pyg_sage_ext.io.sources.database import Database, database
from pyg_sage_ext.io.sources.formats import load_table
from pyg_sage_ext.io.sources.paths import origin_of
from pyg_sage_ext.io.sources.table import Table, refusing
from pyg_sage_ext.io.sources.text import TextTable
from pyg_sage_ext.ops.blocks import EdgeType, NodeType, ends


def _id_list(
    db: Database,
    source: Any,
    options: Options,
    is_header: Callable[[str, int], bool],
    words: Sequence[str] = (),
) -> tuple[Table, int]:
    """The table and its column of ids. `is_header` is asked about a usual name in the first row,
    and gets the number of rows too. `words` are further names of the ids."""
    table = load_table(db, source, "ids", options)
    if isinstance(table, TextTable) and (top := table.top()):
        table.set_header(top[0], len(top[0]))
        column = named(table, [*words, *ANY_ID], table.columns)
        if column is not None and is_header(top[0][column], len(table)):
            table.drop(np.arange(len(table)) == 0)
        else:
            table.set_header(None, len(top[0]))
            if len(top) == 1 and len(top[0]) > 1:
                raise table.error(0, f"it has {len(top[0])} cells. Put one id on each line.")
    if table.questions or not len(table):
        raise ValueError("\n".join(table.questions) or f"{table.origin} lists no ids.")
    return table, named(table, [*ID, *words], table.columns) or 0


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


class Asked(NamedTuple):
    """The rows of a file, in its order."""

    examples: Examples
    times_as_written: np.ndarray | None


def read_dated_nodes(
    source: Any, node_type: NodeType, nodes: NodeTable, options: Options, time_names: list[str]
) -> Asked:
    """The nodes that `source` lists, in its order. They have times if it has a column with one of
    `time_names`."""
    index = Index(nodes.count, nodes.ids)
    with database(source) as db:
        words = type_names(node_type)
        table, column = _id_list(db, source, options, lambda name, _: name not in index, words)
        advice = " If this is a header, name the column id."
        found = torch.from_numpy(_known(table, column, index, advice))
        return _dated(table, Examples(node_type, found), time_names, [column])


def read_edges(
    source: Any,
    graph: Graph,
    relation: EdgeType,
    options: Options,
    time_names: list[str],
    features: list[str],
) -> Asked:
    """The rows of a table as pairs of `relation`, in order and with their repeats. They have times
    as in `read_dated_nodes`, and the cells of their `features`."""
    types = ends(relation)
    indices = [Index(graph.nodes[name].count, graph.nodes[name].ids) for name in types]
    options = replace(options, source_type=types[0], target_type=types[1], edge_features=features)
    with database(source) as db, refusing(tables := [load_table(db, source, "edges", options)]):
        [table] = tables
        find_headers([(table, options)], indices)
        own = {name: require(table, name.removeprefix("#"), "edge_features") for name in features}
        table.take([*own.values(), *(c for name in time_names for c in table.header.find(name))])
        stated = named_ends(table, options, graph.edges[relation].summary.get("ends", ()))
        columns = end_columns(table, options, stated, indices)
        advice = " If this is a header, name the columns source and target."
        pairs = [_known(table, *end, advice) for end in zip(columns, indices, strict=True)]
        cells = {name: Column(CATEGORY, *table.texts(c)[::-1]) for name, c in own.items()}
        examples = Examples(types[0], torch.from_numpy(np.stack(pairs, 1)), columns=cells)
        return _dated(table, examples, time_names, [*columns, *own.values()])


def _dated(table: Table, examples: Examples, names: list[str], used: list[int]) -> Asked:
    """A column of dates under another name is refused, since it would seem to have been read."""
    if (column := next((c for name in names for c in table.header.find(name)), None)) is not None:
        time = table.parsed(column, read_times, "a number, or a date such as 2024-01-31")
        texts, places = table.texts(column)
        return Asked(
            replace(examples, time=torch.from_numpy(time)), np.array(texts, object)[places]
        )
    for column, [cell] in table.sample(
        [c for c in table.columns if c not in used and names], [0]
    ).items():
        if is_date(cell) and not cell.isdecimal():
            raise ValueError(
                f"{table.origin}: {table.title(column)} holds dates. To predict as of them, call "
                f"it {names[0]!r}. Otherwise remove it."
            )
    return Asked(examples, None)


def _known(table: Table, column: int, nodes: Index, about_header: str) -> np.ndarray:
    nodes.check_comments(table)
    [positions] = nodes.positions(table, column)
    if len(unknown := np.flatnonzero(positions < 0)):
        name = text_of(table.cells(column)[unknown[0]])
        hint = nodes.hint(name) or about_header * (int(unknown[0]) == 0 and table.names is None)
        raise table.error(unknown[0], f"node {name!r} is not in the graph.{hint}")
    return positions
