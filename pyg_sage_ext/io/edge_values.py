"""The labels, the split and the features in a table of edges, with a row for each of its rows."""

from dataclasses import replace

import numpy as np
import torch

from pyg_sage_ext.graph import tags
from pyg_sage_ext.graph.column import Column
from pyg_sage_ext.graph.examples import PARTS, Examples
from pyg_sage_ext.io.description import Entry
from pyg_sage_ext.io.features import FeatureReader
from pyg_sage_ext.io.index import Index
from pyg_sage_ext.io.labels import read_labels
from pyg_sage_ext.io.roles.columns import require
from pyg_sage_ext.io.roles.labels import Split, label_copies
from pyg_sage_ext.io.rows import Rows
from pyg_sage_ext.io.sources.table import Table


class EdgeValues:
    """Making one takes the columns that the options name, so that they get no other role."""

    def __init__(self, table: Table, entry: Entry) -> None:
        self.table, self.entry, options = table, entry, entry.options
        self.labels = [require(table, name, "edge_label") for name in [options.edge_label] if name]
        named = [require(table, name, "edge_features") for name in options.edge_features]
        if both := [column for column in named if column in self.labels]:
            raise ValueError(
                f"{table.origin}: {table.title(both[0])} is the label, so it cannot be in "
                "`edge_features`. The labels of other edges are inputs anyway."
            )
        self.features = list(dict.fromkeys(named))
        if options.split_column and options.split_by:
            raise ValueError("`split_column` and `split_by` each split the edges. Drop one.")
        split = [require(table, name, "split_column") for name in [options.split_column] if name]
        table.take([*self.labels, *self.features, *split])

    def read(self, with_split: bool) -> tuple[Examples | None, dict[str, Column]]:
        table, entry, options = self.table, self.entry, self.entry.options
        wanted = options.split_column or (with_split and table.names)
        split = Split.of(table, options) if wanted else None
        split = None if options.split_by else split
        if not (self.labels or self.features or split):
            return None, {}
        rows = Rows(table, Index(len(table)), np.arange(len(table)))
        examples = Examples(options.source_type, torch.arange(len(table)))
        if self.labels:
            task = options.task or entry.remembered.get("task")
            as_labels = replace(rows, table=table.seen_as("labels", options))
            examples = read_labels(
                as_labels, self.labels, replace(options, task=task), examples.node_type
            )
            assert examples.target is not None
            examples = replace(examples, target=tags.dense(examples.target))  # They are inputs too.
            entry.found["task"] = "regression" if examples.target_names else "classification"
            table.note(f"labels in {table.titles(self.labels)}")
        if split:
            examples = replace(examples, split=masks_of(split.read(options)))
        columns = self._columns(rows) if self.features else {}
        return examples if self.labels or split else None, columns

    def _columns(self, rows: Rows) -> dict[str, Column]:
        table = self.table.seen_as("edges", self.entry.options)
        table.free, rows = list(self.features), replace(rows, table=table)
        if copies := label_copies(rows, rows, self.labels):
            raise ValueError(
                f"{table.origin}: {table.titles(copies)} is a copy of the label. Drop it from "
                "`edge_features`."
            )
        reader = FeatureReader(rows, self.entry, None)
        columns = reader.columns({}, reader.stated_kinds())
        # A file of pairs to predict is asked for its columns by these names.
        names = list(columns) if table.names else [f"#{column + 1}" for column in self.features]
        return dict(zip(names, columns.values(), strict=True))


def masks_of(parts: np.ndarray) -> dict[str, torch.Tensor]:
    """From each row's place in `PARTS`, for the parts that occur."""
    return {part: torch.from_numpy(parts == i) for i, part in enumerate(PARTS) if i in parts}
