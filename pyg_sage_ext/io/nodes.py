"""The nodes of one type, with their features, labels and split."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np
import torch

from pyg_sage_ext.graph.examples import PARTS, Examples
from pyg_sage_ext.graph.graph import NodeTable
from pyg_sage_ext.io.cells.columns import read_times
from pyg_sage_ext.io.description import Entry
from pyg_sage_ext.io.features import FeatureReader, Vocabulary
from pyg_sage_ext.io.index import Index
from pyg_sage_ext.io.labels import read_labels
from pyg_sage_ext.io.lists import matrix_rows
from pyg_sage_ext.io.options import NEEDS
from pyg_sage_ext.io.roles import ids
from pyg_sage_ext.io.roles.columns import find, given, require
from pyg_sage_ext.io.roles.labels import Split, label_columns, label_copies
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
        matrix, forms = is_array(options.features), ("a table", "a matrix")
        for name in NEEDS["features"]:
            value, for_matrix = getattr(options, name), name == "feature_ids"
            if (value is not None if for_matrix else value) and matrix != for_matrix:
                raise ValueError(f"`{name}` is for {forms[for_matrix]}, but got {forms[matrix]}.")
        self.origin = origin_of(options.features, "features")
        self.x = read_matrix(options.features) if matrix else None
        self.listed = None if self.x is None else matrix_rows(db, len(self.x), options)
        sources = {"features": None if matrix else options.features, "labels": options.labels}
        self.one_table = options.labels is not None and same_source(*sources.values())
        roles = [role for role in sources if sources[role] is not None][: 2 - self.one_table]
        self.tables = {role: load_table(db, sources[role], role, options) for role in roles}

    def probable_ids(self, words: list[str]) -> Index | None:
        """Those of the matrix or the first table, before the edges can confirm their column."""
        for table in [] if self.listed else self.tables.values():
            return Index.of(table.ids(ids.probable_id_column(table, self.entry, words)))
        return self.listed

    def find_ids(self, words: list[str], in_edges: Callable[[], Index]) -> None:
        """`words` are the names that the type and the edges suggest for a column of its ids."""
        name, tables = self.options.id_column, list(self.tables.values())
        if name and all(find(table, name) is None for table in tables):
            if not tables:
                raise ValueError("`id_column` has no effect without a table of features or labels.")
            require(tables[-1], name, "id_column")
        for table in tables:
            column = ids.id_column(table, self.entry, words, lambda: self.listed or in_edges())
            table.id_column = column
            table.take([column])
            if table.role == "features":
                self.listed = ids.listed_nodes(table, in_edges)

    def read(
        self, name: str | None, nodes: Index, vocabulary: Vocabulary
    ) -> tuple[NodeTable, Examples | None]:
        options, summary = self.options, {"nodes": len(nodes)}
        joined = {role: Rows.by_id(table, nodes) for role, table in self.tables.items()}
        if features := joined.get("features"):
            features.table.take(given(features.table, options, "ignore_columns"))
            if self.one_table:
                joined["labels"] = replace(
                    features, table=features.table.seen_as("labels", options)
                )
        result, examples, answers = NodeTable(len(nodes), nodes.ids, self.x), None, []
        if labels := joined.get("labels"):
            summary["unknown_ids"] = self._join_labels(labels, features, name)
            columns, split = label_columns(labels.table, options)
            examples, splits = read_labels(labels, columns, options, name), [(labels, split)]
            answers = label_copies(features, labels, columns) if features else []
        if features:
            reader = FeatureReader(features, self.entry, vocabulary)
            split = Split.of(features.table, options, reader.stated_columns())
            splits = [*(splits if labels else ()), (features, split)]
            result = reader.read(answers)
        if examples is not None:
            examples = replace(examples, split=self._split(splits))
        time = self._times([*joined.values()][::-1]) if options.split_by else None
        return replace(result, time=time, summary=summary | result.summary), examples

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
        # Where ids are row numbers, one too many may mean that all are off by one.
        strict = self.listed and (name or labels.nodes.ids is None or self.options.row_ids)
        return labels.drop_unknown(name or "node", self.origin if strict else None)

    def _split(self, splits: list[tuple[Rows, Split]]) -> dict[str, torch.Tensor]:
        """From the table that has `split_column`, or else from the first that has a split."""
        if name := self.options.split_column:
            require(_having(name, [rows for rows, _ in splits]).table, name, "split_column")
            splits = [(rows, split) for rows, split in splits if find(rows.table, name) is not None]
        for rows, split in splits:
            if split.named or split.masks:
                parts = rows.by_node(split.read(self.options), "another split. Keep one.")
                return {k: torch.from_numpy(parts == i) for i, k in enumerate(PARTS) if i in parts}
        return {}

    def _times(self, joined: list[Rows]) -> torch.Tensor:
        """A node of several rows gets the latest of their times, and one without a time NaN."""
        if not joined:
            raise ValueError("`split_by` needs a table of labels or features.")
        rows = _having(name := self.options.split_by or "", joined)
        times = rows.table.parsed(require(rows.table, name, "split_by"), read_times)
        np.fmax.at(latest := np.full(len(rows.nodes), np.nan), rows.positions, times)
        return torch.from_numpy(latest)


def _having(name: str, joined: list[Rows]) -> Rows:
    return next((rows for rows in joined if find(rows.table, name) is not None), joined[0])
