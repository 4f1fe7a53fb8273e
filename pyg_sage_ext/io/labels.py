"""A table of labels into `y` (classes or amounts), its names, and the masks of a split."""

import re
from collections import Counter
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch_geometric.data import Data

from pyg_sage_ext.io.cells import NUMBER
from pyg_sage_ext.io.classes import (
    LIST_SEPARATOR,
    MANY_CLASSES,
    doubt_amounts,
    doubt_marks,
    in_order,
    missing_cells,
    name_classes,
    plain,
    split_cells,
)
from pyg_sage_ext.io.index import Index, first_of_each
from pyg_sage_ext.io.kinds import ColumnReader
from pyg_sage_ext.io.messages import counted, quoted
from pyg_sage_ext.io.names import fold
from pyg_sage_ext.io.numbers import parse_numbers
from pyg_sage_ext.io.options import Options
from pyg_sage_ext.io.roles.columns import LABEL, SPLIT, data_columns
from pyg_sage_ext.io.sources.database import literal
from pyg_sage_ext.io.sources.formats import is_array
from pyg_sage_ext.io.sources.table import Table

_FLAGS = {"0": 0, "1": 1, "0.0": 0, "1.0": 1, "false": 0, "true": 1, "no": 0, "yes": 1}
_PARTS = {
    "train": ("train", "training"),
    "val": ("val", "valid", "validation", "dev"),
    "test": ("test", "testing"),
}
_NO_LABEL = "gives none of the graph's nodes a label."


@dataclass
class LabelReader:
    """`node` is the column of ids."""

    table: Table
    node: int
    options: Options

    def __post_init__(self) -> None:
        table, options = self.table, self.options
        rest = [column for column in data_columns(table) if column != self.node]
        self.split = table.named(SPLIT, rest)
        if options.split_column:
            self.split = table.require(options.split_column, "split_column")
        self.columns = [table.require(name, "label_column") for name in options.label_column]
        self.masks = mask_columns(table, [column for column in rest if column not in self.columns])
        splits = [*([] if self.split is None else [self.split]), *self.masks.values()]
        time = table.find(options.split_by) if options.split_by else None
        self.columns = self.columns or self._default([c for c in rest if c not in (*splits, time)])
        self.used = [*self.columns, *splits]
        if self.node in self.columns:
            raise ValueError(
                f"{table.origin}: {table.title(self.node)} cannot hold both the ids and the "
                "labels. Give `id_column`."
            )

    def names(self) -> list[str]:
        return [self.table.names[column] for column in self.used] if self.table.names else []

    def add_to(self, data: Data, nodes: Index) -> None:
        table = self.table
        positions = self._by_row(nodes) if table.is_array else nodes.positions(table, self.node)
        if len(unknown := np.flatnonzero(positions < 0)):
            row, name = table.at(unknown[0], self.node)
            example = f"such as {name!r} in row {row}.{nodes.hint(table.db, name)}"
            if len(unknown) == len(positions):
                raise ValueError(
                    f"{table.origin}: no id in {table.title(self.node)} is in the graph, {example} "
                    "If the ids are in another column, give `id_column`."
                )
            lost = counted(len(unknown), "row")
            table.doubt(f"left out {lost} with an unknown id, {example}")
        data.summary["unknown_ids"] = len(unknown)
        self.rows = np.flatnonzero(positions >= 0)
        self.positions, self.count = positions[self.rows], nodes.count

        if self._holds_amounts():
            data.y, data.target_names = torch.from_numpy(self._amounts()), self._label_names()
        else:
            y, data.class_names = self._flags() if len(self.columns) > 1 else self._classes()
            data.y = torch.from_numpy(y)
        note = f"ids in {table.title(self.node)}, labels in {table.titles(self.columns)}"
        if self.split is not None:
            self._add_split(data, self.split)
            note += f", split in {table.title(self.split)}"
        elif self.masks:
            self._add_masks(data)
            note += f", split in {table.titles(list(self.masks.values()))}"
        table.note(note)

    def _label_names(self) -> list[str]:
        return self.names()[: len(self.columns)] or [*map(str, range(len(self.columns)))]

    def _by_row(self, nodes: Index) -> np.ndarray:
        """An array has no ids. Its rows are those of the matrix, or else the nodes 0, 1, ..."""
        table, rows = self.table, self.table.count()
        if is_array(self.options.features):
            if rows != nodes.count:
                raise ValueError(
                    f"{table.origin} has {counted(rows, 'row')}, but the features have "
                    f"{nodes.count:,}. Give each node a row, with -1 for no label."
                )
            return np.arange(rows)
        positions = nodes.positions(table, self.node)
        if len(lacking := np.setdiff1d(np.arange(nodes.count), positions)):
            raise ValueError(
                f"{table.origin} labels the nodes 0 to {rows - 1} by its rows, but the graph has "
                f"the node {nodes.name(lacking[0])!r}. Give a table of id and label instead."
            )
        return positions

    def _default(self, rest: list[int]) -> list[int]:
        table = self.table
        if len(rest) == 1 or table.is_array:
            return rest
        regression = self.options.task == "regression"
        if (named := table.named(LABEL if regression else LABEL[:3], rest)) is not None:
            return [named]
        allowed = ", ".join(map(literal, ("", "-1", *_FLAGS)))
        flags = " AND ".join(f"lower({table.text(column)}) IN ({allowed})" for column in rest)
        if rest and self.options.multilabel is not False and not table.first(f"NOT ({flags})"):
            return rest
        choice = f"any of {table.titles(rest)} may be the label" if rest else "there is no label"
        raise ValueError(f"{table.origin}: {choice}. Name it with `label_column`.")

    def _cells(self, column: int) -> tuple[list[str], np.ndarray]:
        """The distinct cells of the rows of known nodes, and each row's place among them."""
        table, text = self.table, self.table.text(column)
        if table.is_list(column):
            mark = literal(LIST_SEPARATOR)
            text = f"coalesce({mark} || coalesce(array_to_string(c{column}::VARCHAR[], {mark}), "
            text += f"if(c{column} IS NULL, NULL, '')), '')"
        relation = f"(SELECT n, {text} AS c0 FROM {table.relation})"
        cells = Table(table.db, table.origin, relation, ["VARCHAR"])
        index = Index.of_cells((cells, 0))
        used, codes = np.unique(index.positions(cells, 0)[self.rows], return_inverse=True)
        return [index.name(place) if place >= 0 else "" for place in used], codes

    def _error(self, place: int, column: int, message: str) -> ValueError:
        """About the cell in `column` of the row `self.rows[place]`."""
        row, cell = self.table.at(self.rows[place], column)
        return self.table.error(row, f"{self.table.title(column)} holds {cell[:60]!r}, {message}")

    def _by_node(self, values: np.ndarray, what: str) -> np.ndarray:
        """`values`, one for each row, as one for each node. NaN is missing among floats, and -1
        among integers."""
        floats = values.dtype.kind == "f"
        present = ~np.isnan(values) if floats else values >= 0
        given = np.flatnonzero(present.reshape(len(values), -1).any(1))
        _, clash = first_of_each(self.positions[given], np.where(present, values, np.inf)[given])
        if clash is not None:
            row, name = self.table.at(self.rows[given[clash]], self.node)
            raise self.table.error(row, f"{name!r} is listed above with another {what}")
        out = np.full((self.count, *values.shape[1:]), np.nan if floats else -1)
        out[self.positions[given]] = values[given]
        return out

    def _holds_amounts(self) -> bool:
        """Without a task, only numbers that cannot be classes are amounts: most of them differ, or
        several columns hold fractions."""
        table, options = self.table, self.options
        if options.task or options.multilabel or any(map(table.is_list, self.columns)):
            return options.task == "regression"
        if len(self.columns) == 1 and table.distinct(*self.columns) <= MANY_CLASSES:
            return False
        values = parse_numbers(table, self.columns, options.decimal or ".")[self.rows]
        values = values[~np.isnan(values)]
        if len(self.columns) > 1:
            return bool((values != values.round()).any())
        given = table.cells(f"NOT {table.is_gap(self.columns[0])}")[self.rows]
        return _mostly_distinct(len(np.unique(values)), int(given.sum()))

    def _amounts(self) -> np.ndarray:
        """Read as a feature column of numbers is, so $1,200 and 12% are amounts too."""
        table, marker = self.table, self.options.missing_label

        def blanked(column: int) -> str:
            text, gap = table.text(column), table.is_gap(column)
            if marker is not None:
                same = f"TRY_CAST({text} AS DOUBLE) = TRY_CAST({literal(marker)} AS DOUBLE)"
                gap += f" OR {text} = {literal(marker)} OR {same}"
            return f"if({gap}, NULL, c{column}) AS c{column}"

        cells = (
            f"(SELECT * REPLACE ({', '.join(map(blanked, self.columns))}) FROM {table.relation})"
        )
        kinds = dict.fromkeys(self.columns, NUMBER)
        reader = ColumnReader(replace(table, relation=cells), kinds, self.options.decimal)
        try:
            values = np.stack([column.values for column in reader.read().values()], 1)[self.rows]
        except ValueError:
            if not reader.strays:
                raise
            column, (index, wanted) = min(reader.strays.items())
            row, cell = table.at(index, column)
            raise table.error(
                row,
                f"{table.title(column)} holds {cell[:60]!r}, but must be {wanted}. Leave it empty "
                "if it is unknown. Labels in words need `task` classification.",
            ) from None
        for column, empty in zip(self.columns, np.isnan(values).all(0), strict=True):
            if empty:
                raise ValueError(f"{table.origin}: {table.title(column)} {_NO_LABEL}")
        return self._by_node(values[:, 0] if len(self.columns) == 1 else values, "value. Keep one.")

    def _flags(self) -> tuple[np.ndarray, list[str]]:
        """One column of 0 and 1 for each label."""
        rule = "each of several label columns holds 0 or 1. For amounts, give `task` regression."
        values = np.stack([self._flag(c, self.options, rule) for c in self.columns], axis=1)
        return self._by_node(values, "label. Keep one."), self._label_names()

    def _flag(self, column: int, options: Options, rule: str) -> np.ndarray:
        """0, 1 or, if it is missing, -1 for each row."""
        cells, codes = self._cells(column)
        missing = missing_cells(cells, options) | {"-1"}
        flags = [
            -1 if plain(cell) in missing or cell in missing else _FLAGS.get(plain(cell).lower(), 2)
            for cell in cells
        ]
        values = np.array(flags, np.int8)[codes]
        if 2 in flags:
            raise self._error(int(values.argmax()), column, f"but {rule}")
        return values

    def _classes(self) -> tuple[np.ndarray, list[str]]:
        table, [column] = self.table, self.columns
        cells, codes = self._cells(column)
        counts = dict(zip(cells, np.bincount(codes).tolist(), strict=True))
        if broken := [place for place, cell in enumerate(cells) if "\n" in cell]:
            first = int(np.argmax(codes == broken[0]))
            raise self._error(first, column, "which is several lines. Is a quote unclosed?")
        missing = missing_cells(cells, self.options)
        if table.is_array:
            missing.add("-1")  # PyG's convention.
        elif self.options.missing_label is None and (marks := sorted(missing - {""})):
            table.doubt(
                f"took {quoted(marks)} for no label, in "
                f"{counted(sum(map(counts.__getitem__, marks)), 'row')}. Give `missing_label` to "
                "say which text means that."
            )
        given = [cell for cell in cells if cell not in missing]
        several = split_cells(given, self.options.multilabel) if given else None
        amounts = all(re.fullmatch(r"\d+(,\d+)?", cell) for cell in given)
        if several and amounts and self.options.multilabel is None:
            table.doubt(
                "took a comma to part two labels. If it is decimal, give `multilabel=False`."
            )
        labels = dict(zip(given, several or ([cell] for cell in given), strict=True))
        uses: Counter[str] = Counter()
        for cell, parts in labels.items():
            uses.update(dict.fromkeys(parts, counts[cell]))
        self._check_classes(uses, labels, several is not None)
        classes = name_classes(table, uses)
        names = in_order(classes.values())
        if several is None and self.options.task != "classification":
            doubt_amounts(table, column, names)
        if self.options.missing_label is None:
            doubt_marks(table, names)
        number = {name: place for place, name in enumerate(names)}

        if several is None:
            chosen = np.array([number[classes[cell]] if cell in labels else -1 for cell in cells])
            advice = "label. Keep one, or give `multilabel` if a node may have several."
            return self._by_node(chosen[codes], advice), names
        flags = np.full((len(cells), len(names)), -1, np.int8)
        for place, cell in enumerate(cells):
            if cell in labels:
                flags[place] = 0
                flags[place, [number[classes[label]] for label in labels[cell]]] = 1
        y = np.full((self.count, len(names)), -1, np.int8)
        np.maximum.at(y, self.positions, flags[codes])
        return y.astype(np.int64), names

    def _check_classes(self, uses: Counter[str], labels: dict[str, list[str]], many: bool) -> None:
        where = f"{self.table.origin}: {self.table.title(self.columns[0])}"
        if not uses:
            raise ValueError(f"{where} {_NO_LABEL}")
        if _mostly_distinct(len(uses), uses.total()):
            raise ValueError(
                f"{where} has {len(uses):,} different values in {uses.total():,}, so it holds "
                "names or amounts and not classes. Name another with `label_column`, or give "
                "`task` regression for amounts."
            )
        lengths = {len(parts) for parts in labels.values()}
        if many and set(uses) <= set(_FLAGS) and len(lengths) == 1 and min(lengths) > 2:
            raise ValueError(
                f"{where} holds vectors of 0 and 1. List the names of each node's labels, or give "
                "each label a column."
            )

    def _add_split(self, data: Data, column: int) -> None:
        cells, codes = self._cells(column)
        known = {word: part for part, words in enumerate(_PARTS.values()) for word in words}
        missing = missing_cells(cells, Options())
        parts = np.array([-1 if cell in missing else known.get(fold(cell), 3) for cell in cells])
        if parts.max() == 3:
            first = int(np.argmax(parts[codes]))
            raise self._error(first, column, "but a split is train, val, test or empty.")
        split = self._by_node(parts[codes], "split. Keep one.")
        for part, name in enumerate(_PARTS):
            if part in parts:
                data[f"{name}_mask"] = torch.from_numpy(split == part)

    def _add_masks(self, data: Data) -> None:
        """One column of 0 and 1 for each part, as DGL and PyG keep a split."""
        columns = list(self.masks.values())
        flags = np.stack([self._flag(c, Options(), "a mask holds 0 or 1.") for c in columns], 1)
        if len(both := np.flatnonzero((flags == 1).sum(1) > 1)):
            column = columns[np.flatnonzero(flags[both[0]] == 1)[-1]]
            raise self._error(both[0], column, "as another mask does. Put a node in one part only.")
        masks = self._by_node(flags, "split. Keep one.") == 1
        for part, mask in zip(self.masks, masks.T, strict=True):
            if mask.any():
                data[f"{part}_mask"] = torch.from_numpy(mask.copy())


def mask_columns(table: Table, among: list[int]) -> dict[str, int]:
    """The column of each part of the split that has one, such as train_mask."""
    found = {
        part: table.named([f"{w}mask" for w in words], among) for part, words in _PARTS.items()
    }
    return {part: column for part, column in found.items() if column is not None}


def _mostly_distinct(distinct: int, count: int) -> bool:
    return distinct > max(MANY_CLASSES, 0.9 * count)
