"""The nodes of one type, with their features, labels and split."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from pyg_sage_ext.graph.examples import Examples
from pyg_sage_ext.graph.graph import NodeTable
from pyg_sage_ext.io.cells.columns import read_times
from pyg_sage_ext.io.cells.dates import is_date
from pyg_sage_ext.io.description import Entry
from pyg_sage_ext.io.edge_values import masks_of
from pyg_sage_ext.io.features import FeatureReader, Vocabulary
from pyg_sage_ext.io.index import Index
from pyg_sage_ext.io.labels import read_labels
from pyg_sage_ext.io.lists import matrix_rows
from pyg_sage_ext.io.options import NEEDS
from pyg_sage_ext.io.roles import ids
from pyg_sage_ext.io.roles.columns import find, given, is_number, require
from pyg_sage_ext.io.roles.labels import Split, label_columns, label_copies, time_column
from pyg_sage_ext.io.rows import Rows
from pyg_sage_ext.io.sources.database import Database
from pyg_sage_ext.io.sources.formats import load_table
from pyg_sage_ext.io.sources.matrix import is_array, read_matrix
from pyg_sage_ext.io.sources.paths import origin_of, same_source
from pyg_sage_ext.io.sources.table import INDEX


class NodeReader:
    """Making one loads the `tables`. Once they have their headers, `find_ids` finds their ids and
    the nodes that the features have `listed`. `read` does the rest."""

    def __init__(self, db: Database, entry: Entry) -> None:
        self.entry, self.options = entry, (options := entry.options)
        matrix = is_array(options.features)
        if options.feature_ids is not None and not matrix:
            raise ValueError("`feature_ids` is for a matrix, but got a table.")
        for name in NEEDS["features"]:
            if matrix and name != "feature_ids" and getattr(options, name):
                raise ValueError(f"`{name}` is for a table, but got a matrix.")
        self.origin = origin_of(options.features, "features")
        self.x = read_matrix(options.features) if matrix else None
        self.listed = None if self.x is None else matrix_rows(db, len(self.x), options)
        sources = {"features": None if matrix else options.features, "labels": options.labels}
        self.one_table = options.labels is not None and same_source(*sources.values())
        if self.one_table:
            del sources["labels"]
        roles = [role for role in sources if sources[role] is not None]
        self.tables = {role: load_table(db, sources[role], role, options) for role in roles}

    def probable_ids(self, words: list[str]) -> Index | None:
        """Those of the matrix or the first table, before the edges can confirm their column."""
        if self.listed or not self.tables:
            return self.listed
        table = next(iter(self.tables.values()))
        return Index.of(table.ids(ids.probable_id_column(table, self.entry, words)))

    def find_ids(self, words: list[str], in_edges: Callable[[], Index], keys: list[int]) -> None:
        """`words` are the names that the type and the edges suggest for a column of its ids.
        `keys` are the columns of the features that name other nodes."""
        name, tables = self.options.id_column, list(self.tables.values())
        if name and all(find(table, name) is None for table in tables):
            if not tables:
                raise ValueError("`id_column` has no effect without a table of features or labels.")
            require(tables[-1], name, "id_column")
        self.has_keys = bool(keys)
        for table in tables:
            column = ids.id_column(table, self.entry, words, lambda: self.listed or in_edges())
            if table.role == "features" and not name:  # A log needs no ids.
                repeats = column in keys and len(table.texts(column)[0]) <= len(table)
                if repeats or column == find(table, self.options.time_column):
                    column = INDEX
            table.id_column = column
            table.take([column])
            if table.role == "features":
                self.listed = ids.listed_nodes(table, in_edges)

    def read(
        self, name: str | None, nodes: Index, vocabulary: Vocabulary
    ) -> tuple[NodeTable, Examples | None]:
        options, summary = self.options, dict[str, Any](nodes=len(nodes))
        joined = {role: Rows.by_id(table, nodes) for role, table in self.tables.items()}
        if features := joined.get("features"):
            features.table.take(given(features.table, options, "ignore_columns"))
            if self.one_table:
                as_labels = features.table.seen_as("labels", options)
                joined["labels"] = replace(features, table=as_labels)
        result, examples, time = NodeTable(len(nodes), nodes.ids, self.x), None, None
        copies, splits = [], []
        if options.time_column:
            summary["time_column"] = options.time_column
            time = self._times([*joined.values()], "time_column")
        if labels := joined.get("labels"):
            summary["unknown_ids"] = self._join_labels(labels, features, name)
            columns, split = label_columns(labels.table, options)
            copies = label_copies(features, labels, columns) if features else []
            labels, of_nodes, when = self._dated(labels, time)
            examples = read_labels(labels, columns, options, name)
            examples = replace(examples, nodes=torch.from_numpy(of_nodes), time=when)
            splits.append((labels, split))
        if features:
            reader = FeatureReader(features, self.entry, vocabulary)
            splits.append((features, Split.of(features.table, options, reader.stated_columns())))
            if features.table.free or not (self.has_keys or options.time_column):
                result = reader.read(copies)
        if examples is not None and not (options.split_by and options.label_time):
            examples = replace(examples, split=self._split(splits, of_nodes))
        if options.split_by and not options.label_time:
            if options.time_column not in (None, options.split_by):
                raise ValueError("`split_by` must name the type's `time_column`, if it has one.")
            time = self._times([*joined.values()][::-1], "split_by")
        return replace(result, time=time, summary=summary | result.summary), examples

    def _dated(
        self, labels: Rows, exists: torch.Tensor | None
    ) -> tuple[Rows, np.ndarray, torch.Tensor | None]:
        """The rows joined to their examples, and each example's node and time. The time of
        `latest` is infinite, until all tables are read."""
        table, stated, nodes = labels.table, self.options.label_time, labels.nodes
        if stated is None:
            return labels, np.arange(len(nodes)), None
        if self.options.split_by not in (None, stated):
            raise ValueError("`split_by` must name the column of `label_time`, or be dropped.")
        if (column := time_column(table, stated)) is not None:
            time = table.parsed(column, read_times, "a number, or a date such as 2024-01-31")
            self.entry.found["label_time"] = str(table.key(column))
            table.take([column])
        elif stated == "latest":
            time = np.full(len(table), np.inf)
        elif is_number(stated) or is_date(stated):
            time = read_times([stated], table.spelling, "label_time").repeat(len(table))
        else:
            raise ValueError(
                f"`label_time` is {stated!r}, but must be a column of {table.origin}, a date, a "
                f"number or latest. Its columns are {table.titles(table.columns)}."
            )
        if exists is not None and (early := exists.numpy()[labels.positions] > time).any():
            node = nodes.name(labels.positions[row := early.argmax()])
            raise table.error(row, f"this label is earlier than {node!r} is in {self.origin}.")
        pairs = np.stack([labels.positions, time], 1)
        pairs, places = np.unique(pairs, axis=0, return_inverse=True)
        of_nodes = pairs[:, 0].astype(np.int64)
        rows = Rows(table, Index(len(pairs), [*map(nodes.name, of_nodes.tolist())]), places.ravel())
        return rows, of_nodes, torch.from_numpy(pairs[:, 1].copy())

    def _join_labels(self, labels: Rows, features: Rows | None, name: str | None) -> int:
        table, count = labels.table, len(labels.nodes)
        if table.is_array and self.x is not None:
            if len(table) != count:
                raise ValueError(
                    f"{table.origin} has {len(table):,} rows, but the features have {count:,}. "
                    "Give each node a row, with -1 for no label."
                )
            labels.positions = np.arange(count)
        elif table.id_column == INDEX and not self.options.row_ids:
            labels.follow(features)
        elif table.id_column == INDEX and "0" not in labels.nodes and len(table) in labels.nodes:
            raise ValueError(
                f"{table.origin}: `row_ids` counts rows from 0, but the nodes seem to count from "
                "1. Give a table of id and label instead."
            )
        # Where ids are row numbers, one too many may mean that all are off by one.
        strict = self.listed and (name or labels.nodes.ids is None or self.options.row_ids)
        return labels.drop_unknown(name or "node", self.origin if strict else None)

    def _split(
        self, splits: list[tuple[Rows, Split | None]], nodes: np.ndarray
    ) -> dict[str, torch.Tensor]:
        """From the table that has `split_column`, or else from the first that has a split. Two
        must agree. `nodes` are those of the examples."""
        if name := self.options.split_column:
            require(_having(name, [rows for rows, _ in splits]).table, name, "split_column")
            splits = [(rows, split) for rows, split in splits if find(rows.table, name) is not None]
        found = []
        for rows, split in splits:
            if split:
                parts = rows.by_node(split.read(self.options), "another split. Keep one.")
                found.append(parts if rows.table.role == "labels" else parts[nodes])
        if found and ((found[0] != found[-1]) & (np.minimum(found[0], found[-1]) >= 0)).any():
            raise ValueError(
                f"{splits[0][0].table.origin} and {self.origin} have different splits. To use the "
                "first, name the split of the second in `ignore_columns`."
            )
        return masks_of(found[0]) if found else {}

    def _times(self, joined: list[Rows], option: str) -> torch.Tensor:
        """A node of several rows gets the latest of their times, and one without a time NaN."""
        if not joined:
            raise ValueError(f"`{option}` needs a table of labels or features.")
        rows = _having(name := getattr(self.options, option), joined)
        times = rows.table.parsed(column := require(rows.table, name, option), read_times)
        if option == "time_column":
            rows.table.take([column])
            rows.table.note(f"times in {rows.table.title(column)}")
        known = rows.positions >= 0
        np.fmax.at(latest := np.full(len(rows.nodes), np.nan), rows.positions[known], times[known])
        return torch.from_numpy(latest)


def _having(name: str, joined: list[Rows]) -> Rows:
    return next((rows for rows in joined if find(rows.table, name) is not None), joined[0])
