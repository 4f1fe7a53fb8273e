"""A table of features: its layout, and sparse `x` from a long table or from lists."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np
import torch
from torch_geometric.data import Data

from pyg_sage_ext.io.cells import VECTOR, Column, twins
from pyg_sage_ext.io.index import Index, first_of_each
from pyg_sage_ext.io.kinds import read_vectors
from pyg_sage_ext.io.messages import counted
from pyg_sage_ext.io.numbers import read_numbers
from pyg_sage_ext.io.options import Options
from pyg_sage_ext.io.roles.columns import FEATURE, data_columns
from pyg_sage_ext.io.sources.table import Table
from pyg_sage_ext.io.wide import (
    Vocabulary,
    add_columns,
    add_vectors,
    known_columns,
    row_positions,
    stated_kinds,
)
from pyg_sage_ext.ops.features import to_csr


def add_features(
    data: Data,
    table: Table,
    node: int,
    nodes: Index,
    options: Options,
    answers: Sequence[int],
    vocabulary: Vocabulary,
) -> None:
    """`node` is the column of ids, and the columns `answers` are left out. A wide table that has
    all of a model's `vocabulary` gives only those columns, as the kinds that the model knows."""
    ignored = [table.require(name, "ignore_columns") for name in options.ignore_columns]
    rest = [column for column in data_columns(table) if column not in (node, *ignored)]
    known = known_columns(table, rest, vocabulary)
    rest = list(known) or [column for column in rest if column not in answers]
    if not rest:
        raise ValueError(f"{table.origin} has no column of features beside the ids and labels.")
    stated = stated_kinds(table, options, rest)
    if known and isinstance(vocabulary, Mapping):
        stated = {column: vocabulary[name] for column, name in known.items()}

    layout = "a wide table"
    if not stated and len(rest) == 1 and table.is_list(rest[0]):
        layout = _lists(data, table, node, rest[0], nodes)
    elif not stated and (feature := _feature_column(table, node, rest, options)) is not None:
        layout = _long(data, table, node, feature, rest, nodes, options)
    else:
        names = list(known.values()) or (table.names and [table.names[c] for c in rest])
        if known and not stated:  # The model reads a matrix, which has no room for gaps or words.
            read_numbers(table, rest, options.decimal, "The model was trained on numbers alone.")
        add_columns(data, table, node, nodes, {c: stated.get(c) for c in rest}, names, options)
    if options.fill_features:
        filled = counted(nodes.count - table.distinct(node), "node")
        given = "empty cells" if "columns" in data else "no features"
        table.note(f"gave {given} to {filled} that it lacks")
    left_out = [column for column in table.columns if column != node and column not in rest]
    table.note(
        f"{layout}, ids in {table.title(node)}"
        + (f"; left out {table.titles(left_out)}" if left_out else "")
    )


def _feature_column(table: Table, node: int, rest: list[int], options: Options) -> int | None:
    """The column of feature ids, if the table is long."""
    if options.feature_id_column:
        return table.require(options.feature_id_column, "feature_id_column")
    column = table.named(FEATURE, rest) if table.names else rest[0]
    if column is None or len(rest) > 2:
        return None
    if table.first(rf"regexp_full_match({table.text(column)}, '[-+]?\d*[.,]\d+([eE].*)?')"):
        return None
    if read_vectors(table, column) and table.distinct(node) == table.count():
        return None
    if table.names:
        return column
    # A wide table has one row for each id.
    return column if table.distinct(node, column) >= 1.5 * table.distinct(node) else None


def _long(
    data: Data,
    table: Table,
    node: int,
    feature: int,
    rest: list[int],
    nodes: Index,
    options: Options,
) -> str:
    value = [column for column in rest if column != feature]
    if len(value) > 1:
        raise ValueError(
            f"{table.origin} is a long table, so only one of {table.titles(value)} can hold its "
            "values. Leave the others out with `ignore_columns`."
        )
    # A row with nothing but an id declares a node whose features are all zero.
    filled = " OR ".join(f"{table.text(column)} <> ''" for column in (feature, *value))
    cells = replace(table, relation=f"(FROM {table.relation} WHERE {filled})")
    values = read_numbers(cells, value, options.decimal)[:, 0] if value else None
    _sparse(data, cells, node, feature, nodes, values)
    vague = not options.feature_id_column and table.named(["feature"], [feature]) is not None
    if vague and cells.count() == cells.distinct(node):
        table.doubt(
            f"took {table.title(feature)} for the feature ids of a long table, though no node has "
            "two rows. If it holds values, rename it."
        )
    return f"a long table, features in {table.title(feature)}"


def _lists(data: Data, table: Table, node: int, column: int, nodes: Index) -> str:
    kind = table.types[column].split("[")[0]
    select = f"SELECT n, c{node} AS c0, unnest(c{column}) AS c1 FROM {table.relation}"
    names = ["id", table.names[column]] if table.names else None
    cells = Table(table.db, table.origin, f"({select})", [table.types[node], kind], names)
    cells.doubts = table.doubts
    size = f"coalesce(len(c{column}), 0)"
    [(shortest, longest, repeating)] = table.rows(
        f"SELECT min({size}), max({size}), avg((list_unique(c{column}) < {size})::INT) "
        f"FROM {table.relation}"
    )
    # No list of ids holds fractions, or has one length and repeats at most nodes.
    if kind in ("FLOAT", "DOUBLE") or (shortest == longest and repeating > 0.5):
        if not shortest or shortest != longest:
            row, name = table.first(f"{size} = {shortest}", table.text(node)) or (0, "")
            raise table.error(
                row,
                f"the lists hold fractions, so they are vectors and not feature ids, but {name!r} "
                f"has {counted(shortest, 'value')} and another has {longest}.",
            )
        values = read_numbers(cells, [1], None).reshape(-1, longest)
        positions = row_positions(data, table, node, nodes, [values])
        add_vectors(data, Column(VECTOR, values).placed(positions, nodes.count))
        return "vectors"
    _sparse(data, cells, 0, 1, nodes, None)
    if shortest == longest > 1 and table.count() > 1:
        table.doubt(
            f"took the lists for feature ids, though all have {longest}. If they are vectors, "
            "save them as floats (1.0 for 1)."
        )
    return "lists of feature ids"


def _sparse(
    data: Data, cells: Table, node: int, feature: int, nodes: Index, values: np.ndarray | None
) -> None:
    cells.check_ids(feature)
    features = Index.of_cells((cells, feature))
    if not features.count:
        raise ValueError(f"{cells.origin} gives no node any feature.")
    if pair := twins(features.ids or ()):
        cells.doubt(f"feature ids are text, so {pair[0]!r} and {pair[1]!r} are two features.")
    # One cell's node and feature must come from one ordering of the rows.
    numbered = f"(SELECT * REPLACE (row_number() OVER () AS n) FROM {cells.relation})"
    ordered = replace(cells, relation=numbered)
    rows, columns = nodes.positions(ordered, node), features.positions(ordered, feature)
    kept, clash = first_of_each(rows * features.count + columns, values)
    if clash is not None:
        raise cells.error(
            cells.at(clash, node)[0],
            f"feature {features.name(columns[clash])!r} of {nodes.name(rows[clash])!r} is given "
            "above with another value. Keep one.",
        )
    x = torch.sparse_coo_tensor(
        torch.from_numpy(np.stack([rows[kept], columns[kept]])),
        torch.ones(len(kept)) if values is None else torch.from_numpy(values[kept]),
        (nodes.count, features.count),
        is_coalesced=True,
        check_invariants=False,
    )
    data.x, data.feature_names = to_csr(x), features.ids
    data.summary["repeated_features"] = len(rows) - len(kept)
