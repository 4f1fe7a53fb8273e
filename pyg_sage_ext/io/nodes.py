"""The nodes of one type, with their features and labels."""

import os
import re
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

from pyg_sage_ext.io.cells import YES_NO
from pyg_sage_ext.io.features import add_features
from pyg_sage_ext.io.index import Index
from pyg_sage_ext.io.kinds import ColumnReader
from pyg_sage_ext.io.labels import LabelReader, mask_columns
from pyg_sage_ext.io.lists import ids_of, read_ids
from pyg_sage_ext.io.names import fold
from pyg_sage_ext.io.options import NEEDS, Options
from pyg_sage_ext.io.roles.columns import ID, SPLIT, id_column
from pyg_sage_ext.io.sources.database import Database, literal
from pyg_sage_ext.io.sources.formats import is_array, is_path, load_table, origin_of
from pyg_sage_ext.io.sources.matrix import read_matrix
from pyg_sage_ext.io.sources.table import Table
from pyg_sage_ext.io.times import add_times
from pyg_sage_ext.io.wide import Vocabulary

_TOTALS = ("total", "totals", "sum", "grandtotal")


class NodeReader:
    """Making one loads the `tables`. Once they have their headers, `number` gives each node its
    position, and `add_to` reads the rest."""

    def __init__(self, db: Database, options: Options) -> None:
        self.options, matrix = options, is_array(options.features)
        _check_matrix_options(options, matrix)
        sources = {"features": None if matrix else options.features, "labels": options.labels}
        self.tables = {
            role: load_table(db, source, role, options)
            for role, source in sources.items()
            if source is not None
        }
        self.features, self.labels = self.tables.get("features"), self.tables.get("labels")
        self.x = read_matrix(options.features) if matrix else None
        self.listed: tuple[Table, int] | None = None  # The column that lists the nodes' ids.
        self.in_edges: list[tuple[Table, int]] = []
        if self.x is not None:
            self.nodes, self.listed = _matrix_rows(db, len(self.x), options)

    def number(self, in_edges: list[tuple[Table, int]]) -> Index:
        """The nodes are the rows of the features, or else the ids in the columns `in_edges`."""
        self.in_edges = in_edges
        _check_id_column(list(self.tables.values()), self.options)
        if self.features:
            self.listed = self.features, id_column(self.features, self.options)
            filled = in_edges if self.options.fill_features else []
            self.nodes = Index.of_cells(self.listed, *filled)
        elif self.x is None:
            self.nodes = Index.of_cells(*in_edges)
        for table in (*(table for table, _ in in_edges), *self.tables.values()):
            self.nodes.check_comments(table)
        if self.features and self.listed:
            _check_last_row(*self.listed, in_edges)
        return self.nodes

    def add_to(self, store: Any, vocabulary: Vocabulary) -> None:
        features, labels, nodes, options = self.features, self.labels, self.nodes, self.options
        store.num_nodes = store.summary["nodes"] = nodes.count
        if nodes.ids is not None:
            store.node_ids = nodes.ids
        if self.x is not None:
            store.x = self.x
        reader = LabelReader(labels, id_column(labels, options), options) if labels else None
        if features and self.listed:
            node = self.listed[1]
            answers = _answers(features, reader) + _split_columns(features, node)
            add_features(store, features, node, nodes, options, answers, vocabulary)
            if options.fill_features:
                store.summary["filled_nodes"] = nodes.count - features.distinct(node)
            _doubt_flags_of_a_split(features, answers, options)
            if reader and reader.split is None and not reader.masks:
                self._add_masks(store, features, node)
        if reader:
            reader.add_to(store, nodes)
        if options.split_by:
            add_times(store, [table for table in (labels, features) if table], nodes, options)

    def _add_masks(self, store: Any, table: Table, node: int) -> None:
        """The split that the features hold, for labels that have none."""
        masks = mask_columns(table, table.columns)
        read = ColumnReader(table, dict.fromkeys(masks.values(), YES_NO), None).read()
        for part, column in masks.items():
            chosen = self.nodes.positions(table, node)[read[column].values == 1]
            if len(chosen):
                mask = np.zeros(self.nodes.count, bool)
                mask[chosen] = True
                store[f"{part}_mask"] = torch.from_numpy(mask)
        if masks:
            table.note(f"split in {table.titles(list(masks.values()))}")
        elif unused := _split_columns(table, node):
            table.doubt(f"left out {table.titles(unused)}. A split belongs in the labels' table.")

    @contextmanager
    def blaming_absent_ids(self) -> Iterator[None]:
        """A table of features without ids fails in many ways, none of which shows the cause."""
        try:
            yield
        except ValueError as error:
            if not (cause := self._absent_ids()):
                raise
            raise ValueError(f"{cause} As it was read: {error}") from error
        if self.features and self.options.fill_features and (cause := self._absent_ids()):
            self.features.doubts.append(cause)

    def _absent_ids(self) -> str | None:
        table, options = self.features, self.options
        if not table or options.id_column or options.row_ids:
            return None
        if not _lacks_ids(table, self.in_edges):
            return None
        return (
            f"{table.origin}: {table.title(0)} was taken for the ids, but does not look like ids. "
            "If row i of the table is node i, give `row_ids`; if another column holds the ids, "
            "`id_column`."
        )


def same_table(first: Any, second: Any) -> bool:
    if is_path(first) and is_path(second):
        return os.path.samefile(os.path.expanduser(first), os.path.expanduser(second))
    return first is second


def _lacks_ids(table: Table, in_edges: list[tuple[Table, int]]) -> bool:
    if table.named(ID, table.columns) is not None:
        return False
    fractions = table.first(rf"regexp_full_match({table.text(0)}, '[-+]?\d*[.,]\d*[1-9].*')")
    # A long table repeats its ids too, but has three columns at most.
    if fractions or (len(table.columns) > 3 and table.distinct(0) < 0.9 * table.count()):
        return True
    ends = " UNION ".join(f"SELECT {t.text(c)} AS id FROM {t.relation}" for t, c in in_edges)
    # Or the edges' ids could all be row numbers, and most are not in the first column.
    return bool(ends) and bool(
        table.rows(
            f"SELECT bool_and(coalesce(TRY_CAST(id AS UINTEGER) < {table.count()}, false)) AND "
            f"avg((id IN (SELECT {table.text(0)} FROM {table.relation}))::INT) <= 0.5 FROM ({ends})"
        )[0][0]
    )


def _split_columns(table: Table, node: int) -> list[int]:
    """Those that say which nodes are for training, which is no property of a node."""
    rest = [column for column in table.columns if column != node]
    split = table.named(SPLIT, rest)
    worded = split is not None and table.first(f"lower({table.text(split)}) LIKE 'train%'")
    return [
        *mask_columns(table, rest).values(),
        *([split] if split is not None and worded else []),
    ]


def _doubt_flags_of_a_split(table: Table, left_out: list[int], options: Options) -> None:
    """Such as is_train and is_test, or train_mask_0 and test_mask_0."""
    left_out = [*left_out, *(table.require(n, "ignore_columns") for n in options.ignore_columns)]
    pattern = r"(is|in|mask)?(train|val|valid|validation|test)(ing)?(mask|set|split)?\d*"
    names = {c: fold(table.names[c]) for c in table.columns if table.names and c not in left_out}
    found = [column for column, name in names.items() if re.fullmatch(pattern, name)]
    if len(found) > 1 and any("train" in names[column] for column in found):
        table.doubt(
            f"took {table.titles(found)} for features. If they are a split, call them train_mask, "
            "val_mask and test_mask, or name them in `ignore_columns`."
        )


def _answers(features: Table, labels: LabelReader | None) -> list[int]:
    """The columns of `features` that hold the labels or the split, which a model must not see."""
    if labels is None:
        return []
    if same_table(labels.options.features, labels.options.labels):
        return labels.used
    # Names such as 0 and 1, or JSON's "value", are in both tables by chance.
    names = [name for name in labels.names() if not name.isdecimal() and name != "value"]
    found = [column for name in names if (column := features.find(name)) is not None]
    if found:
        features.doubt(f"left out {features.titles(found)}, which the labels have too.")
    return found


def _check_last_row(table: Table, node: int, in_edges: list[tuple[Table, int]]) -> None:
    row, name = table.at(table.count() - 1, node)
    if table.delimiter and fold(name) in _TOTALS:
        same = f" = {literal(name)}"
        if not any(edges.first(edges.text(end) + same) for edges, end in in_edges):
            raise table.error(row, f"{name!r} has no edges and looks like a total. Remove the row.")


def _check_matrix_options(options: Options, matrix: bool) -> None:
    for name in NEEDS["features"]:
        value = getattr(options, name)
        if (value is not None) if name == "feature_ids" else value:
            if matrix and name != "feature_ids":
                raise ValueError(f"`{name}` is for tables, but `features` is a matrix.")
            if not matrix and name == "feature_ids":
                raise ValueError("`feature_ids` is for a matrix, but `features` is a table.")


def _check_id_column(tables: list[Table], options: Options) -> None:
    name = options.id_column
    if name and not any(table.find(name) is not None for table in tables):
        if not tables:
            raise ValueError("`id_column` has no effect without a table of features or labels.")
        tables[-1].require(name, "id_column")


def _matrix_rows(
    db: Database, count: int, options: Options
) -> tuple[Index, tuple[Table, int] | None]:
    """The nodes of a matrix of `count` rows, and the column that lists their ids, if any."""
    if options.feature_ids is None:
        return Index(count), None
    table, column = read_ids(db, options.feature_ids, lambda cells: len(cells) != count)
    ids = ids_of(table, column)
    if len(ids) != count:
        origin = origin_of(options.features, "features")
        raise ValueError(f"{table.origin} has {len(ids):,} ids, but {origin} has {count:,} rows.")
    if len(set(ids)) != count:
        raise ValueError(f"{table.origin} lists {Counter(ids).most_common(1)[0][0]!r} repeatedly.")
    return Index.of_list(db, ids), (table, column)
