"""Tables of several node types and relations into one `HeteroData`."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from torch_geometric.data import HeteroData

from pyg_sage_ext.io.description import (
    EDGE_KEYS,
    NODE_KEYS,
    Description,
    Relation,
    read_description,
    stored_as,
    subset,
)
from pyg_sage_ext.io.edges import add_edges
from pyg_sage_ext.io.messages import counted
from pyg_sage_ext.io.names import fold
from pyg_sage_ext.io.nodes import NodeReader, same_table
from pyg_sage_ext.io.options import NEEDS, Options, Remembered
from pyg_sage_ext.io.roles.columns import (
    applicable,
    end_columns,
    id_column,
    id_names,
    with_typed_ends,
)
from pyg_sage_ext.io.roles.header import find_headers
from pyg_sage_ext.io.sources.database import Database
from pyg_sage_ext.io.sources.formats import load_table, origin_of
from pyg_sage_ext.io.sources.table import Table


@dataclass
class _Edges:
    table: Table
    ends: tuple[int, int]
    options: Options


def read_typed(db: Database, options: Options, vocabulary: Any) -> tuple[HeteroData, list[Table]]:
    """`vocabulary` has a model's features by node type. A model needs no labels."""
    predicting = vocabulary is not None
    description = _one_relation(options) if options.graph is None else read_description(options)
    readers = {
        name: _node_reader(db, _without_labels(entry) if predicting else entry)
        for name, entry in description.nodes.items()
    }
    edges = {}
    for relation, entry in description.edges.items():
        if options.time_column and description.predict not in (None, relation):
            entry = replace(entry, time_column=entry.time_column and Remembered(entry.time_column))
        edges[relation] = _edges(db, entry, readers.get(relation[0]) or readers.get(""))
    if "" in readers:
        [(relation, only)] = edges.items()
        readers = {_described_type(readers[""], relation, only): readers[""]}
    readers |= {
        name: NodeReader(db, Options()) for name in description.types() if name not in readers
    }

    data = HeteroData()
    data.summary = {}
    known = vocabulary if isinstance(vocabulary, Mapping) else {}
    for name in description.types():
        _add_type(data[name], name, readers[name], edges, known.get(name))
    for relation, entry_edges in edges.items():
        _add_relation(data, relation, entry_edges, readers)
    data.directed = all(entry.directed for entry in description.edges.values())
    if description.predict:
        data.predict = description.predict
    data.read_options = options.record()
    if options.graph is None:
        data.read_options["weighted"] = "edge_weight" in data[description.predict]
    tables = [table for reader in readers.values() for table in reader.tables.values()]
    return data, [entry.table for entry in edges.values()] + tables


def _one_relation(options: Options) -> Description:
    """The short form. Its features and labels are those of the type "" until their ids are read."""
    description = Description()
    description.predict = description.add_relation(Options(**subset(options, EDGE_KEYS)))
    description.nodes[""] = Options(**subset(options, NODE_KEYS))
    return description


def _without_labels(options: Options) -> Options:
    """Label columns that stand among the features are still left out, if they are there."""
    ignored = list(options.ignore_columns)
    if same_table(options.features, options.labels):
        ignored += map(Remembered, filter(None, (*options.label_column, options.split_column)))
    dropped: dict[str, Any] = dict.fromkeys(("labels", "split_by", *NEEDS["labels"]))
    if options.features is None:
        dropped["id_column"] = None
    return replace(options, ignore_columns=ignored, **dropped)


def _node_reader(db: Database, options: Options) -> NodeReader:
    reader = NodeReader(db, options)
    find_headers(reader.tables, options, reader.listed)
    reader.options = applicable(options, reader.tables)
    if reader.features:
        with reader.blaming_absent_ids():
            reader.listed = reader.features, id_column(reader.features, reader.options)
    return reader


def _edges(db: Database, options: Options, sources: NodeReader | None) -> _Edges:
    table = load_table(db, options.edges, "edges", options)
    find_headers({"edges": table}, options, sources.listed if sources else None)
    options = with_typed_ends(table, applicable(options, {"edges": table}))
    return _Edges(table, end_columns(table, options), options)


def _described_type(reader: NodeReader, relation: Relation, edges: _Edges) -> str:
    """Which end the short form's tables describe: the one whose name their ids have."""
    types, names = relation[::2], edges.table.names
    if types[0] == types[1] or not (reader.tables or reader.x is not None):
        return types[0]
    found = {}
    for table in reader.tables.values():
        node = id_column(table, reader.options)
        for name, end in zip(types, edges.ends, strict=True):
            words = id_names(name) + ([fold(names[end])] if names else [])
            if table.named(words, [node]) is not None:
                found[name] = table
    if len(found) > 1:
        raise ValueError(
            f"{found[types[0]].origin} describes {types[0]!r} and {found[types[1]].origin} "
            f"{types[1]!r}. List the tables of several types in a `graph` file."
        )
    if not found:
        edges.table.doubt(
            f"took the features and labels for those of the source type {types[0]!r}. Call their "
            "column of ids after its type, or list the tables in a `graph` file."
        )
    return next(iter(found), types[0])


def _add_type(
    store: Any, name: str, reader: NodeReader, edges: dict[Relation, _Edges], vocabulary: Any
) -> None:
    in_edges = [
        (entry.table, column)
        for relation, entry in edges.items()
        for end, column in zip(relation[::2], entry.ends, strict=True)
        if end == name
    ]
    store.summary = {}
    with reader.blaming_absent_ids():
        nodes = reader.number(in_edges)
        if reader.options.features is None or reader.options.fill_features:
            nodes.doubt_strays(in_edges[0][0])
        if reader.options.features is not None:
            labels = reader.labels
            with_ids = [] if labels is None or labels.is_array else [labels]
            for table, column in in_edges + [(t, id_column(t, reader.options)) for t in with_ids]:
                _check_listed(table, column, name, reader)
        reader.add_to(store, vocabulary)


def _check_listed(table: Table, column: int, name: str, reader: NodeReader) -> None:
    if len(unknown := np.flatnonzero(reader.nodes.positions(table, column) < 0)):
        row, node = table.at(unknown[0], column)
        others = f" ({counted(len(unknown), 'row')} have such an id)" if len(unknown) > 1 else ""
        advice = " Add it there, or remove the row."
        if reader.features and table is not reader.labels:
            advice = f" Add it there, or give `fill_features` for {name}."
        raise table.error(
            row,
            f"{name} {node!r} in {table.title(column)} is not in "
            f"{origin_of(reader.options.features, 'features')}{others}."
            f"{reader.nodes.hint(table.db, node)}{advice}",
        )


def _add_relation(
    data: HeteroData, relation: Relation, edges: _Edges, readers: dict[str, NodeReader]
) -> None:
    source, _, target = relation
    store, targets = data[relation], None if source == target else readers[target].nodes
    names = edges.table.names
    store.summary = {"ends": [names[end] for end in edges.ends]} if names else {}
    add_edges(store, edges.table, edges.ends, readers[source].nodes, edges.options, targets)
    for reverse in stored_as(relation, edges.options)[1:]:
        data[reverse].edge_index, data[reverse].directed = store.edge_index.flip(0), False
        for key in ("edge_weight", "edge_time"):
            if key in store:
                data[reverse][key] = store[key]
