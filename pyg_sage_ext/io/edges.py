"""A table of edges into one relation."""

from collections.abc import Callable
from dataclasses import replace
from string import digits
from typing import Any

import numpy as np
import torch

from pyg_sage_ext.graph.column import Column
from pyg_sage_ext.graph.examples import Examples
from pyg_sage_ext.graph.graph import EdgeTable
from pyg_sage_ext.graph.links import NO, YES
from pyg_sage_ext.io.cells.columns import read_numbers, read_times
from pyg_sage_ext.io.cells.dates import is_date
from pyg_sage_ext.io.cells.spelling import text_of
from pyg_sage_ext.io.description import Entry
from pyg_sage_ext.io.edge_values import EdgeValues
from pyg_sage_ext.io.index import Index
from pyg_sage_ext.io.messages import counted
from pyg_sage_ext.io.names import usual
from pyg_sage_ext.io.roles import ends as roles
from pyg_sage_ext.io.roles.columns import ID, SOURCE, TARGET, ask_about_marks, find, is_number
from pyg_sage_ext.io.sources.database import Database
from pyg_sage_ext.io.sources.formats import load_table
from pyg_sage_ext.io.sources.table import Ids
from pyg_sage_ext.ops.distinct import distinct


class EdgeReader:
    """`find_ends` comes first, then the nodes are numbered from `ids`, and `read` does the rest."""

    def __init__(self, db: Database, entry: Entry) -> None:
        self.entry, self.options = entry, entry.options
        self.table = load_table(db, self.options.edges, "edges", self.options)
        self.types = self.options.source_type, self.options.target_type
        self.summary: dict[str, Any] = {}

    def find_ends(self, listed: Callable[[str | None], Index | None]) -> None:
        """`listed` gives the ids of a type, if a table has them all."""
        table, self.values = self.table, EdgeValues(self.table, self.entry)
        named = roles.named_ends(table, self.options, self.entry.remembered.get("ends", ()))
        known = [listed(name) if None in named else None for name in self.types]
        self.ends = roles.end_columns(table, self.options, named, known)
        if table.names:
            self.summary["ends"] = [table.names[end] for end in self.ends]
            if None in named:
                self.entry.found["ends"] = self.summary["ends"]

    def titles(self, node_type: str | None) -> list[str]:
        """The folded names of the columns of a type, if they say more than which end that is."""
        names = self.table.names
        titles = [usual(names[column]) for column in self.columns_of(node_type) if names]
        if len(titles) > 1:  # In id,manager_id the second names another node.
            titles = [] if titles[0] in ID else titles[:1]
        return [title for title in titles if title.strip(digits) and title not in SOURCE + TARGET]

    def columns_of(self, node_type: str | None) -> list[int]:
        return [end for end, name in zip(self.ends, self.types, strict=True) if name == node_type]

    def ids(self, node_type: str | None) -> list[Ids]:
        return self.table.ids(*columns) if (columns := self.columns_of(node_type)) else []

    def drop_rows_without_an_end(self, listed: dict[str | None, Index]) -> None:
        """Such as a guest's purchase. An id that a table lists is never a mark for none."""
        table, empty = self.table, np.zeros(len(self.table), bool)
        for node_type in dict.fromkeys(self.types):
            columns = self.columns_of(node_type)
            whole = all(table.is_whole(c) and not np.ma.is_masked(table.cells(c)) for c in columns)
            if whole and not table.spelling.missing:
                continue
            for names, written, places in self.ids(node_type):
                if "" in names:
                    known = listed.get(node_type, ())
                    pairs = zip(names, written, strict=True)
                    empty |= np.array([not n and text_of(w) not in known for n, w in pairs])[places]
        if empty.all():
            raise ValueError(f"{table.origin}: no row has an id in both {table.titles(self.ends)}.")
        if count := int(empty.sum()):
            self.summary["incomplete_edges"] = count
            first = table.number(int(empty.argmax()))
            table.note(f"left out {counted(count, 'row')} with an empty end, such as row {first}")
            table.drop(empty)

    def check_words(self, node_type: str | None, nodes: Index, listed: Index | None) -> None:
        """Among numbered `nodes`, a few words or a lone negative number may be marks for none.
        The words come last, and that number first."""
        names, most = nodes.ids or [], min(4, len(nodes) // 3)
        words = [name for name in names[-5:] if not is_number(name) and name not in (listed or ())]
        if most and len(words) <= most and names and names[-len(words) - 1].isdecimal():
            lone = names[0][0] == "-" and names[1].isdecimal() and names[0] not in (listed or ())
            marks = [*names[:lone], *words]
            own = [mark for mark in marks if any(mark in ids.names for ids in self.ids(node_type))]
            ask_about_marks(self.table, own, "may mean no node, unlike other ids.", "a node")

    def read(
        self, nodes: dict[str | None, Index], origins: dict[str | None, str], with_split: bool
    ) -> EdgeTable:
        """The edges, sorted by source and then by target. Within one type, an
        undirected edge is there once each way. `origins` are the tables that list the nodes."""
        options, one_type = self.options, self.types[0] == self.types[1]
        source, target = (
            positions
            for name in dict.fromkeys(self.types)
            for positions in self._positions(name, nodes[name], origins.get(name))
        )
        targets = nodes[self.types[1]]
        if self.types[0] is None:
            roles.check_one_type(self.table, self.ends, source, target, targets)
        both_ways, turned = one_type and not options.directed, None
        if both_ways:
            turned = source > target
            source, target = np.minimum(source, target), np.maximum(source, target)
        values, labels, columns = self._values(with_split)
        bits = len(targets).bit_length()  # An edge's key is its source's bits and its target's.
        keys = source << bits | target
        if values or labels is not None or columns:
            rows = self._kept(keys, values, labels, columns, turned)
            keys = keys[rows]
        else:  # Sorting the keys is several times as fast as finding their order.
            rows, keys = None, distinct(keys)
        self.summary |= {"edges": len(keys), "repeated_edges": len(source) - len(keys)}
        if one_type:
            source, target = _ends(keys, bits)
            apart, touched = source != target, np.zeros(len(targets), bool)
            source, target = source[apart], target[apart]
            touched[source] = touched[target] = True
            self.summary["self_loops"] = len(keys) - len(source)
            self.summary["isolated_nodes"] = len(targets) - int(touched.sum())
        if both_ways:
            keys = np.append(keys, target << bits | source)
            if rows is not None:
                rows = np.append(rows, rows[apart])[np.argsort(keys, kind="stable")]
            keys.sort()
        index = _ends(keys, bits)
        edges = EdgeTable(torch.from_numpy(index), directed=options.directed, summary=self.summary)
        if rows is None:
            return edges
        if labels is not None:
            labels = replace(labels.take(torch.from_numpy(rows)), nodes=edges.index.T)
        numbers: Any = {name: torch.from_numpy(each[rows]) for name, each in values.items()}
        columns = {name: column.take(rows) for name, column in columns.items()}
        return replace(edges, **numbers, labels=labels, columns=columns)

    def _positions(self, name: str | None, nodes: Index, origin: str | None) -> list[np.ndarray]:
        table, columns = self.table, self.columns_of(name)
        nodes.check_comments(table)
        found = nodes.positions(table, *columns)
        for column, positions in zip(columns, found, strict=True):
            if len(unknown := np.flatnonzero(positions < 0)):
                node = text_of(table.cells(column)[unknown[0]])
                others = f" ({len(unknown):,} rows have such an id)" if len(unknown) > 1 else ""
                advice = " Add it there, or give `fill_features` to treat its features as missing."
                if len(unknown) == len(positions) > 1:
                    advice = (
                        " Are the ids in other columns? `id_column` and `source_column` name them."
                    )
                raise table.error(
                    unknown[0],
                    f"{name or 'node'} {node!r} has no features: it is not in {origin}{others}."
                    f"{nodes.hint(node)}{'' if nodes.ids is None else advice}",
                )
        return found

    def _values(
        self, with_split: bool
    ) -> tuple[dict[str, np.ndarray], Examples | None, dict[str, Column]]:
        """Of each row: its time and its weight, its label and its part, and its features."""
        table, options = self.table, self.options
        weight, time = roles.value_columns(table, self.ends, options)
        if options.split_by and options.edge_label and find(table, options.split_by) != time:
            raise ValueError(
                f"{table.origin}: for labels on edges, `split_by` is the `time_column`."
            )
        self._weight_column = weight
        table.take(c for c in (*self.ends, weight, time) if c is not None)
        note = f"edges from {table.title(self.ends[0])} to {table.title(self.ends[1])}"
        values = {}
        if time is not None:
            times = table.parsed(time, read_times, "a number, or a date such as 2024-01-31")
            whole = not (times % 1).any() and np.abs(times).max() < 2**63
            values["time"] = times.astype(np.int64) if whole else times  # As PyG's samplers want.
            self.summary["time_column"] = str(table.key(time))
            note += f", times in {table.title(time)}"
        if weight is not None:
            values["weight"] = self._weights(weight)
            note += f", weights in {table.title(weight)}"
        labels, columns = self.values.read(with_split)
        if self.values.labels:
            self.summary["label_column"] = str(table.key(self.values.labels[0]))
        if with_split and not self.values.labels and options.weighted is None:
            self._note_answers()
        table.note(note + (f"; left out {table.titles(table.free)}" if table.free else ""))
        return values, labels, columns

    def _note_answers(self) -> None:
        """A left-out column of yes and no may mean that some rows are no links. Only link
        prediction minds that, and the task may not be known yet."""
        table = self.table
        for column, first in table.sample(table.free, slice(20)).items():
            if all(cell.lower() in (*YES, *NO) for cell in first):
                words = {cell.lower() for cell in table.texts(column)[0][1:]}
                if words <= {*YES, *NO} and words & {*YES} and words & {*NO}:
                    self.summary.setdefault("yes_no_column", str(table.key(column)))

    def _kept(
        self,
        keys: np.ndarray,
        values: dict[str, np.ndarray],
        labels: Examples | None,
        columns: dict[str, Column],
        turned: np.ndarray | None,
    ) -> np.ndarray:
        """The rows that are edges, in order. With times, each is an event. Without, a row that
        repeats another is one edge with it, and one with another weight or label is a further edge
        if anything else tells the two apart.
        `turned` marks the rows of undirected edges that were written the other way round."""
        if "time" in values:
            return np.lexsort([*values.values(), keys])
        target = [] if labels is None or labels.target is None else [labels.target.numpy()]
        parts = [mask.numpy() for mask in labels.split.values()] if labels else []
        answers = _cells([*values.values(), *target])
        others = _cells([*parts, *(column.values for column in columns.values())])
        order = np.lexsort([*others, *answers, keys])

        def differ(arrays: list[np.ndarray]) -> np.ndarray:
            found = np.zeros(len(order), bool)
            for each in arrays:
                found[1:] |= each[order[1:]] != each[order[:-1]]
            return found

        same_ends, other_answer, other_value = ~differ([keys]), differ(answers), differ(others)
        same_ends[0] = False
        later = np.flatnonzero(same_ends & other_answer)
        rows, earlier, alike = order[later], order[later - 1], ~other_value[later]
        for column in self.table.free if len(later) else ():
            places = self.table.texts(column)[1]
            alike &= places[rows] == places[earlier]
        if target and turned is not None:  # Who has rated whom would be lost.
            alike |= turned[rows] != turned[earlier]
        if alike.any():
            self._ask_about_repeat(int(np.maximum(rows, earlier)[alike].min()), turned is not None)
        return order[~same_ends | other_answer | other_value]

    def _weights(self, column: int) -> np.ndarray:
        table, options = self.table, self.options
        by_position = not (table.names or options.weighted or options.weight_column)
        first = table.sample([column], [0])[column][0]
        if by_position and not is_number(first) and is_date(first):
            roles.ask_about_third_column(table, column)
        wanted = "a finite number. To read the edges without weights, give `weighted=False`"
        weights = table.parsed(column, read_numbers, wanted)
        if by_position:
            roles.check_not_times(table, column, weights)
        return weights.astype(np.float32)

    def _ask_about_repeat(self, row: int, both_ways: bool) -> None:
        table, column = self.table, self._weight_column
        first, second = (text_of(table.cells(end)[row]) for end in self.ends)
        readings: dict[str, dict[str, object]] = {"no weights": {"weighted": False}}
        if self.values.labels:
            question = f"the edge from {first!r} to {second!r} is listed above with another label."
            readings = {"a label for each direction": {"directed": True}} if both_ways else {}
            return table.ask(f"{question} If they are events, give `time_column`.", readings, row)
        if both_ways:
            readings["a weight for each direction"] = {"directed": True}
        if column is not None and not table.names:
            readings["times"] = {"time_column": table.key(column)}
        question = f"the edge from {first!r} to {second!r} is listed above with another weight."
        table.ask(f"{question} For their sum, add them up into one row.", readings, row)


def _cells(arrays: list[np.ndarray]) -> list[np.ndarray]:
    """The columns of `arrays`, in which two empty cells are equal."""
    columns = (column for each in arrays for column in each.reshape(len(each), -1).T)
    return [np.nan_to_num(column, nan=np.inf) for column in columns]


def _ends(keys: np.ndarray, bits: int) -> np.ndarray:
    ends = np.empty((2, len(keys)), np.int64)
    np.right_shift(keys, bits, out=ends[0])
    np.bitwise_and(keys, (1 << bits) - 1, out=ends[1])
    return ends
