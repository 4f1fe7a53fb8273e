"""A table of features into columns or, from entries or lists of ids, into a sparse matrix."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import chain
from typing import Any

import numpy as np
import torch

from pyg_sage_ext.graph.column import CATEGORY, DATE, NUMBER, TEXT, VECTOR, Column, unnamed
from pyg_sage_ext.graph.graph import NodeTable
from pyg_sage_ext.io.cells.columns import read_columns, read_numbers
from pyg_sage_ext.io.cells.spelling import CellError, text_of
from pyg_sage_ext.io.description import Entry
from pyg_sage_ext.io.index import Index, first_of_each
from pyg_sage_ext.io.messages import counted, quoted
from pyg_sage_ext.io.names import places
from pyg_sage_ext.io.roles.columns import FEATURE, given, is_fraction, named, require
from pyg_sage_ext.io.rows import Rows
from pyg_sage_ext.io.sources.stores import Store
from pyg_sage_ext.io.sources.table import Table
from pyg_sage_ext.ops.features import to_csr

# What a model knows of its features: their names, or each name's kind.
Vocabulary = Sequence[str] | Mapping[str, str] | None

_KIND_OPTIONS = {"categorical": CATEGORY, "text": TEXT, "date": DATE, "vector": VECTOR}
_KIND_ENDINGS = {"token": CATEGORY, "token_seq": TEXT}  # Of RecBole's names of columns.


class FeatureReader:
    """A table that has all of a model's `vocabulary` gives only those columns."""

    def __init__(self, rows: Rows, entry: Entry, vocabulary: Vocabulary) -> None:
        self.rows, self.table, self.entry, self.vocabulary = rows, rows.table, entry, vocabulary
        self.kinds = vocabulary if isinstance(vocabulary, Mapping) else {}  # A matrix has none.
        self.covered = len(np.unique(rows.positions))  # The nodes that have a row.
        self.empty = NodeTable(len(rows.nodes), rows.nodes.ids)

    def stated_columns(self) -> list[int]:
        """Those that an option or the model calls features."""
        known = chain.from_iterable(map(self.table.header.find, self.vocabulary or ()))
        return [*known, *self.stated_kinds()]

    def read(self, copies: list[int]) -> NodeTable:
        """From the table's free columns. If each is a feature, `copies` of the labels are not."""
        table, options = self.table, self.entry.options
        known, stated = self._known(), self.stated_kinds()
        feature = None if stated or known else self._feature_column()
        if feature is None and copies:
            table.take(copies)
            table.note(f"left out {table.titles(copies)}, as a copy of the labels")
            if table.names is None:  # Its columns are matched by position.
                self.entry.found["copies"] = [str(table.key(column)) for column in copies]
        if not (used := list(known) or table.free):
            raise ValueError(f"{table.origin} has no column of features beside the ids and labels.")
        lists = len(used) == 1 and table.is_list(used[0]) and {*stated.values()} <= {VECTOR}
        layout = "a row for each node" if feature is None else "entries"
        unused = sorted(set(table.columns) - {table.id_column, *used})
        left_out = f"; left out {table.titles(unused)}" if unused else ""
        ids = table.title(table.id_column)
        table.note(f"{'lists' if lists else layout}, ids in {ids}{left_out}")
        if lists and list(known.values()) in ([], unnamed(1)):
            features = self._lists(used[0], bool(stated))
        elif feature is not None:
            features = self._entries(feature)
        else:
            features = self._by_node(self.columns(known, stated))
        if options.fill_features:
            filled = features.summary["filled_nodes"] = features.count - self.covered
            gift = "empty cells" if features.columns else "no features"
            table.note(f"gave {gift} to {counted(filled, 'node')} that it lacks")
        return features

    def _known(self) -> dict[int, str]:
        """The column of each of a model's features, with the model's name for it."""
        table, wanted = self.table, list(self.vocabulary or ())
        if table.names and wanted != unnamed(len(wanted)):
            names = [table.names[column] for column in table.free]
            return dict(zip((table.free[i] for i in places(wanted, names)), wanted, strict=False))
        if len(table.free) > len(wanted):
            table.take([int(number) - 1 for number in self.entry.remembered.get("copies", ())])
        by_position = len(table.free) == len(wanted) and self.kinds
        return dict(zip(table.free, wanted, strict=True)) if by_position else {}

    def stated_kinds(self) -> dict[int, str]:
        table, options, kinds = self.table, self.entry.options, dict[int, str]()
        for option, kind in _KIND_OPTIONS.items():
            for column in given(table, options, option):
                where = f"{table.origin}: `{option}` names {table.title(column)}, which"
                if options.feature_id_column:
                    raise ValueError(f"`{option}` conflicts with `feature_id_column`. Drop one.")
                if column not in table.free:
                    raise ValueError(f"{where} holds ids or labels, or is ignored.")
                if kinds.setdefault(column, kind) != kind:
                    raise ValueError(f"{where} is also given as {kinds[column]}. Choose one.")
        return kinds

    def _feature_column(self) -> int | None:
        """The column of feature ids, if each row is an entry of the matrix."""
        table, name = self.table, self.entry.options.feature_id_column
        if name:
            return require(table, name, "feature_id_column")
        column = named(table, FEATURE, table.free) if table.names else min(table.free, default=None)
        if column is None or len(table.free) > 2 or table.is_list(column):
            return None
        texts, cells = table.texts(column)
        if not table.names:
            enough = len(np.unique(self.rows.positions * len(texts) + cells)) >= 1.5 * self.covered
        else:  # With a row for each node, only names tell id,feature,value from id,feature,age.
            enough = len(table) > self.covered or bool(table.header.usual("value", *FEATURE[:2]))
        return column if enough and not any(map(is_fraction, texts)) else None

    def _entries(self, feature: int) -> NodeTable:
        table, values = self.table, [column for column in self.table.free if column != feature]
        if len(values) > 1:
            raise ValueError(
                f"{table.origin} has a row for each entry, so only one of {table.titles(values)} "
                "can hold the values. Leave the others out with `ignore_columns`."
            )
        # A row with nothing but an id declares a node whose features are all zero.
        filled = np.any([table.texts(column)[1] > 0 for column in (feature, *values)], axis=0)
        entries = replace(table)
        entries.rows = table.rows[filled]
        numbers = entries.parsed(values[0], read_numbers, "a finite number") if values else None
        return self._sparse(entries, feature, self.rows.positions[filled], numbers)

    def _lists(self, column: int, vectors: bool) -> NodeTable:
        """Lists hold feature ids, or are vectors. Ids are whole, and a list names each once."""
        table, positions = self.table, self.rows.positions
        lists = [() if cell is None else cell for cell in table.cells(column).tolist()]
        sizes, items = np.array([*map(len, lists)]), _flat(lists)
        rows, even = np.repeat(np.arange(len(table)), sizes), sizes.min() == sizes.max() > 0
        numbers = items.dtype.kind in "biuf" and not self.entry.options.feature_id_column
        # 2.0 may be an id that went through pandas, but not in lists that all have one length.
        vectors |= numbers and items.dtype.kind == "f" and bool(even or (items % 1 != 0).any())
        if numbers and even and sizes[0] > 1 and not vectors:
            repeats = np.diff(np.sort(items.reshape(len(table), -1), axis=1), axis=1) == 0
            vectors = repeats.any(1).mean() > 0.5 or items.min() < 0
            if self.vocabulary:
                vectors = list(self.vocabulary) == unnamed(len(self.vocabulary))
            elif not vectors and len(table) > 1:
                key = table.key(column)
                readings = {"vectors": {"vector": key}, "feature ids": {"feature_id_column": key}}
                table.ask(f"the lists all hold {sizes[0]} whole numbers.", readings)
        if not vectors:
            entries = Table(table.origin, "features", Store([items]), ["feature id"])
            entries.numbers = table.first_row + table.rows[rows]
            return self._sparse(entries, 0, positions[rows], None)
        problem = f"but the lists are vectors, and another has {counted(sizes.max(), 'number')}."
        table.refuse(sizes < max(sizes.max(), 1), column, problem)
        with np.errstate(over="ignore"):
            values = items.astype(np.float32) if numbers else np.full(len(items), np.nan)
        values = values.reshape(len(table), -1)
        table.refuse(~np.isfinite(values).all(1), column, "but a vector holds finite numbers.")
        return self._by_node({"": Column(VECTOR, values)})

    def _sparse(self, entries: Table, feature: int, nodes: np.ndarray, values: Any) -> NodeTable:
        if not len(entries):
            raise ValueError(f"{entries.origin} gives no node any feature.")
        [ids] = entries.ids(feature)
        # A feature may be called anything, also NA or null.
        names = [name or text_of(cell) for name, cell in zip(ids.names, ids.written, strict=True)]
        features = Index.of([ids._replace(names=names)])
        columns = np.array([*map(features.get, names)])[ids.places]
        entries.refuse(columns < 0, feature, "but needs an id.")
        kept, clash = first_of_each(nodes * len(features) + columns, values)
        if clash is not None:
            pair = f"{features.name(columns[clash])!r} of {self.rows.nodes.name(nodes[clash])!r}"
            raise entries.error(clash, f"feature {pair} is given above with another value.")
        x = torch.sparse_coo_tensor(
            torch.from_numpy(np.stack([nodes[kept], columns[kept]])),
            torch.ones(len(kept)) if values is None else torch.from_numpy(values[kept]).float(),
            (self.empty.count, len(features)),
            is_coalesced=True,
            check_invariants=False,
        )
        summary = {"repeated_features": len(nodes) - len(kept)}
        return replace(self.empty, x=to_csr(x), feature_names=list(features), summary=summary)

    def columns(self, known: dict[int, str], stated: dict[int, str]) -> dict[str, Column]:
        """Those that a model has `known`, or else all the free ones, with a cell for each row."""
        table, used = self.table, list(known) or self.table.free
        names = [table.names[column] for column in used] if table.names else unnamed(len(used))
        if repeated := [name for name, count in Counter(names).items() if count > 1]:
            raise ValueError(f"{table.origin} has several columns named {quoted(repeated)}.")
        sources = dict(zip(list(known.values()) or names, used, strict=True))
        kinds: dict[str, str | None] = {}
        for name, column in sources.items():
            if known:
                kinds[name] = self.kinds.get(name, NUMBER)
            else:
                enum = CATEGORY if table.store.types[column].startswith("ENUM") else None
                kinds[name] = stated.get(column, enum or _KIND_ENDINGS.get(name.partition(":")[2]))
        with table.naming_faults(sources):
            columns = self._parsed(sources, kinds, settled=bool(known))
        groups = defaultdict(list)
        for name, read in columns.items():
            if (empty := read.empty()).any() and known and not self.kinds:
                table.refuse(empty, sources[name], "but the model was trained on numbers alone.")
            note = f" ({empty.sum():,} empty)" if empty.any() else ""
            groups[read.kind].append(table.titles([sources[name]]) + note)
        for kind, titles in groups.items():
            more = f" and {len(titles) - 30:,} more" if len(titles) > 30 else ""
            table.note(f"{kind}: {', '.join(titles[:30])}{more}")
        return columns

    def _parsed(
        self, sources: dict[str, int], kinds: dict[str, str | None], settled: bool
    ) -> dict[str, Column]:
        """Where a table does not show its decimal mark, that of the model's table holds."""
        spelling, earlier = self.table.spelling, self.entry.remembered.get("decimal_mark")

        def read(decimal: str | None) -> dict[str, Column]:
            cells = zip(sources, self.table.each([*sources.values()]), strict=True)
            return read_columns(cells, replace(spelling, decimal=decimal), kinds, settled)

        try:
            columns = read(spelling.decimal)
        except CellError:
            if spelling.decimal or not earlier:
                raise
            return read(earlier)
        for mark in {column.spelling.decimal for column in columns.values()} - {spelling.decimal}:
            if mark == "," or (mark and spelling.comma_locale):
                self.entry.found["decimal_mark"] = mark
        return columns

    def _by_node(self, columns: dict[str, Column]) -> NodeTable:
        rows, summary = self.rows, {"repeated_features": len(self.table) - self.covered}
        advice = (
            "other values. Keep one. If the first row is a header, give `header`; if the ids are "
            "elsewhere, `id_column`; if a row is one feature of a node, `feature_id_column`."
        )
        for column in columns.values() if summary["repeated_features"] else ():
            rows.check_repeats(column.values, np.arange(len(self.table)), advice)
        columns = {k: each.placed(rows.positions, len(rows.nodes)) for k, each in columns.items()}
        if [column.kind for column in columns.values()] == [VECTOR]:  # A matrix, as from .npy.
            [vectors] = columns.values()
            if not vectors.empty().any():
                return replace(self.empty, x=torch.from_numpy(vectors.values), summary=summary)
            pairs = zip(unnamed(vectors.values.shape[1]), vectors.values.T, strict=True)
            columns = {name: Column(NUMBER, values) for name, values in pairs}
        return replace(self.empty, columns=columns, summary=summary)


def _flat(lists: list[Any]) -> np.ndarray:
    """The items of all lists, as numbers if they all are."""
    filled = [each for each in lists if len(each)]
    if filled and all(type(each) is np.ndarray for each in filled):
        return np.concatenate(filled)
    items = list(chain.from_iterable(filled))
    numbers = set(map(type, items)) <= {int, float, bool}
    return np.array(items) if numbers else np.fromiter(items, object, len(items))
