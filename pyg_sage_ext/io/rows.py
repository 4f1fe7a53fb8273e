"""The rows of a table of features or labels, each joined to its node."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from pyg_sage_ext.io.cells.spelling import text_of
from pyg_sage_ext.io.index import Index, first_of_each
from pyg_sage_ext.io.messages import counted
from pyg_sage_ext.io.sources.table import INDEX, Table


@dataclass
class Rows:
    """`positions` has the place in `nodes` of each row of `table`."""

    table: Table
    nodes: Index
    positions: np.ndarray

    @staticmethod
    def by_id(table: Table, nodes: Index) -> "Rows":
        nodes.check_comments(table)
        return Rows(table, nodes, *nodes.positions(table, table.id_column))

    def check_repeats(self, values: np.ndarray, rows: np.ndarray, what: str) -> None:
        """A node may have several of `rows` if they agree."""
        comparable = np.where(values == values, values, np.inf)[rows]
        if (clash := first_of_each(self.positions[rows], comparable)[1]) is not None:
            node = self.nodes.name(self.positions[rows[clash]])
            raise self.table.error(rows[clash], f"{node!r} is listed above with {what}")

    def by_node(self, values: np.ndarray, what: str) -> np.ndarray:
        """`values`, one for each row, as one for each node. NaN or -1 is missing."""
        floats = values.dtype.kind == "f"
        present = ~np.isnan(values) if floats else values >= 0
        rows = np.flatnonzero(present.reshape(len(values), -1).any(1))
        self.check_repeats(values, rows, what)
        out = np.full((len(self.nodes), *values.shape[1:]), np.nan if floats else -1)
        out[self.positions[rows]] = values[rows]
        return out

    def drop_unknown(self, noun: str, required_in: str | None) -> int:
        """Leaves out the rows of ids that are no nodes, and counts them. They are refused if they
        are `required_in` a table, or may be a node without a row in another spelling."""
        table, nodes, unknown = self.table, self.nodes, np.flatnonzero(self.positions < 0)
        if not len(unknown):
            return 0
        ids, have_rows = [*map(text_of, table.cells(table.id_column)[unknown])], {*self.positions}
        if len(unknown) == len(table):
            raise ValueError(
                f"{table.origin}: no id in {table.title(table.id_column)} is in the graph, such as "
                f"{ids[0]!r}.{nodes.hint(ids[0])} If the ids are elsewhere, give `id_column`."
            )
        for row, name in zip(unknown, ids, strict=True):
            if required_in or nodes.get(nodes.near(name) or "") not in have_rows:
                cause = f"{noun} {name!r} is not in {required_in or 'the graph'}."
                raise table.error(row, f"{cause}{nodes.hint(name)} Correct or remove the row.")
        table.note(f"left out {counted(len(ids), 'row')} with an unknown id, such as {ids[0]!r}")
        table.drop(self.positions < 0)
        self.positions = self.positions[self.positions >= 0]
        return len(ids)

    def follow(self, features: "Rows | None") -> None:
        """Labels without ids have numbers, which may be ids or stand for the rows of `features`.
        An array has a row for every node, and a series any rows of the features' frame."""
        table, nodes, numbers = self.table, self.nodes, self.table.cells(INDEX)
        lacking: Any = np.setdiff1d(np.arange(len(nodes)), self.positions) if table.is_array else []
        own = None if features is None else features.table.index
        if features and table.is_array and len(table) == len(features.table) == len(nodes):
            own = numbers
        if features and own is not None and len({*own}) == len(own) and np.isin(numbers, own).all():
            order = np.argsort(own)
            positions = features.positions[order[np.searchsorted(own, numbers, sorter=order)]]
            known = self.positions >= 0
            may_be_ids = known.all() if len(numbers) == len(own) else known.any()
            if may_be_ids and (positions != self.positions).any():
                raise ValueError(
                    f"{table.origin} has no ids, and may follow either the rows of "
                    f"{features.table.origin} or the nodes 0, 1 and so on. Give the labels as a "
                    "table with a column of ids."
                )
            self.positions, lacking = positions, []
        if len(lacking):
            raise ValueError(
                f"{table.origin} labels the nodes 0 to {len(table) - 1} by its rows, but the graph "
                f"has the node {nodes.name(lacking[0])!r}. Give a table of id and label instead."
            )
