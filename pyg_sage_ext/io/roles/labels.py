"""Which columns hold the labels and the split. A model must see neither among its features."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from pyg_sage_ext.graph.examples import PARTS
from pyg_sage_ext.io.cells.ids import whole_number
from pyg_sage_ext.io.cells.spelling import distinct, is_missing
from pyg_sage_ext.io.names import fold, words_of
from pyg_sage_ext.io.options import Options
from pyg_sage_ext.io.roles.columns import LABEL, find, given, is_number, named
from pyg_sage_ext.io.rows import Rows
from pyg_sage_ext.io.sources.table import Table

_PARTS = {"train": 0, "training": 0, "test": 2, "testing": 2}
_PARTS |= dict.fromkeys(("validation", "valid", "val", "dev"), 1)
_HELD_OUT = {*_PARTS, "eval", "evaluation", "holdout", "heldout"} - {"train", "training"}
_MASK = re.compile(rf"(is|in|mask)?({'|'.join(_PARTS)})(mask|set|split)?\d*")
_FLAGS = {"0": 0, "1": 1, "false": 0, "true": 1, "no": 0, "yes": 1, "-1": -1}
OTHER = 3  # A cell that is no flag, or names no part.


def _codes(table: Table, columns: Sequence[int], code: Callable[[str], int]) -> np.ndarray:
    """[columns, rows], with -1 for a missing cell."""
    out = np.empty((len(columns), len(table)), np.int8)
    for row, cells in zip(out, table.each(columns), strict=True):
        texts, places = distinct(cells, table.spelling)
        row[:] = np.array([-1 if is_missing(text) else code(text) for text in texts])[places]
    return out


def flags(table: Table, columns: Sequence[int]) -> np.ndarray:
    return _codes(table, columns, lambda t: _FLAGS.get(whole_number(t) or t.lower(), OTHER))


def _parts(table: Table, columns: Sequence[int]) -> np.ndarray:
    return _codes(table, columns, lambda text: _PARTS.get(fold(text), OTHER))


@dataclass
class Split:
    """The columns that say which nodes are for training: those that have `named` the parts, and
    `masks` of 0 and 1, each with the place of its part."""

    table: Table
    named: list[int]
    masks: dict[int, int]

    @staticmethod
    def of(table: Table, options: Options, features: Sequence[int | None] = ()) -> "Split | None":
        """Takes them from the table's free columns, but for those that are known as `features`.
        None if there are none."""
        stated, usual = find(table, options.split_column), named(table, ["split"], table.free)
        sample = table.sample(sorted(set(table.free) - {stated, *features}), slice(20))
        found = [] if stated is None else [stated]
        for column, first in sample.items():
            if column != usual and any(first) and not {*_PARTS, *_HELD_OUT} & {*map(fold, first)}:
                continue
            words = {fold(text) for text in table.texts(column)[0] if not is_missing(text)}
            trains = bool(words & {"train", "training"})
            # Among features, a column named split may be anything, and a train a vehicle.
            by_name = column == usual and (trains or table.role == "labels")
            by_cells = trains and bool(words & _HELD_OUT) and len(words - {*_PARTS}) <= 1
            if by_name or by_cells:
                found.append(column)

        matches = {c: _MASK.fullmatch(fold(table.names[c])) for c in sample if table.names}
        names = {column: match for column, match in matches.items() if match}
        marks = dict(zip(names, flags(table, list(names)), strict=True))
        # Columns that are just called train and test may count words, or be labels.
        bare = [c for c, name in names.items() if name[0] == name[2]]
        divide = len(bare) > 1 and np.all(sum(marks[column] == 1 for column in bare) == 1)
        masks = {
            c: _PARTS[names[c][2]]
            for c in names
            if OTHER not in marks[c] and (divide or c not in bare)
        }
        if masks and 0 not in masks.values() and not any("mask" in names[c][0] for c in masks):
            tests = [column for column, part in masks.items() if PARTS[part] == "test"]
            if tests and options.labels is not None and not (found or options.split_by):
                advice = "If so, write train and test in a column named split."
                feature = {"categorical": [*options.categorical, table.key(tests[0])]}
                table.ask(f"{table.titles(tests)} may be a split. {advice}", {"a feature": feature})
            masks = {}
        table.take([*found, *masks])
        return Split(table, found, masks) if found or masks else None

    def read(self, options: Options) -> np.ndarray:
        """Each row's place in `PARTS`, or -1."""
        table, masks = self.table, list(self.masks)
        if self.named:
            column = self.named[0] if options.split_column else named(table, ["split"], self.named)
            if column is None and len(self.named) > 1:
                readings = {table.title(c): {"split_column": table.key(c)} for c in self.named[:3]}
                table.ask(f"any of {table.titles(self.named)} may be the split.", readings)
            [parts] = _parts(table, [column := self.named[0] if column is None else column])
            problem = "but a split is train, val, test or empty. `missing` can name an empty cell."
            table.refuse(parts == OTHER, column, problem)
            table.note(f"split in {table.title(column)}")
            return parts
        if len(set(self.masks.values())) < len(masks):
            raise ValueError(
                f"{table.origin}: {table.titles(masks)} are several splits. Keep one mask for each "
                "part, and name the others in `ignore_columns`."
            )
        parts = np.full(len(table), -1)
        for column, chosen in zip(masks, flags(table, masks) == 1, strict=True):
            problem = f"as another mask does. Put a node in one part only, of {', '.join(PARTS)}."
            table.refuse(chosen & (parts >= 0), column, problem)
            parts[chosen] = self.masks[column]
        table.note(f"split in {table.titles(masks)}")
        return parts


def time_column(table: Table, label_time: str | None) -> int | None:
    """Under a header, a number is a time for all labels and not the number of a column."""
    is_time = table.names and label_time and label_time not in table.names and is_number(label_time)
    return None if is_time else find(table, label_time)


def label_columns(table: Table, options: Options) -> tuple[list[int], Split | None]:
    """Takes them from the table's free columns."""
    columns = given(table, options, "label_column")
    if table.id_column in columns:
        cause = f"{table.title(table.id_column)} cannot hold both the ids and the labels"
        raise ValueError(f"{table.origin}: {cause}. Give `id_column`.")
    columns = columns or (list(table.free) if len(table.free) == 1 or table.is_array else [])
    table.take(columns)
    split = Split.of(table, options, [find(table, name) for name in options.categorical])
    times = [find(table, options.split_by), time_column(table, options.label_time)]
    if not columns:
        columns = rest = [column for column in table.free if column not in times]
        usual = named(table, LABEL if options.task == "regression" else LABEL[:3], rest)
        if usual is not None:
            columns = [usual]
            if len(rivals := [c for c in table.header.usual(*LABEL[:4]) if c in rest]) > 1:
                readings = {table.title(c): {"label_column": table.key(c)} for c in rivals}
                table.ask(f"any of {table.titles(rivals)} may be the label.", readings)
        elif len(rest) != 1 and (
            not rest or options.multilabel is False or OTHER in flags(table, rest)
        ):
            choice = f"any of {table.titles(rest)} may be the label" if rest else "it has no label"
            raise ValueError(f"{table.origin}: {choice}. Name it with `label_column`.")
        table.take(columns)
    table.note(f"ids in {table.title(table.id_column)}, labels in {table.titles(columns)}")
    return columns, split


def label_copies(features: Rows, labels: Rows, columns: list[int]) -> list[int]:
    """The columns of `features` with the name of one of the label `columns`, or with its values at
    so many nodes that it is no chance. One such as label_id, with a usual name for labels or a word
    of their own name, may have other codes for them."""
    table, names = features.table, labels.table.names
    # pandas calls the columns of any table 0, 1 and so on.
    titles = [names[column] for column in columns if names and not names[column].isdecimal()]
    found = {column for title in titles for column in table.header.find(title)}
    free = [column for column in table.free if not table.is_list(column)]
    samples: dict[bytes, np.ndarray] = {}
    for own_column, cells in zip(columns, labels.table.each(columns), strict=True):
        by_node = np.full(len(labels.nodes), "", object)
        by_node[labels.positions] = _values(cells, labels.table)
        label = by_node[features.positions]
        rows = np.flatnonzero((label != "") & ((label != -1) | (not labels.table.is_array)))
        if len(columns) == 1 and names:
            words = {*words_of(names[own_column]), *LABEL}
            kin = [c for c in free if table.names and words & {*words_of(table.names[c])}]
            for column, own in zip(kin, table.each(kin, rows), strict=True):
                if _is_recoded(_values(own, table), label[rows]):
                    found.add(column)
        first = rows[:300]
        if (key := first.tobytes()) not in samples:
            sample = [_values(each, table) for each in table.each(free, first)]
            samples[key] = np.array(sample, object).reshape(len(free), len(first))
        alike = ((samples[key] == label[first]) | (samples[key] == "")).all(1)
        suspects = [column for column, same in zip(free, alike, strict=True) if same]
        for column, own in zip(suspects, table.each(suspects, rows), strict=True):
            filled = (values := _values(own, table)) != ""
            if (values == label[rows])[filled].all() and _chance_to_agree(values[filled]) < 1e-9:
                found.add(column)
    return [column for column in free if column in found]


def _is_recoded(values: np.ndarray, labels: np.ndarray) -> bool:
    """Whether each class has a value of its own, in too many rows for chance."""
    pairs = {*zip(values.tolist(), labels.tolist(), strict=True)}
    return 1 < len({*values}) == len({*labels}) == len(pairs) <= len(labels) / 10


def _values(cells: np.ndarray, table: Table) -> np.ndarray:
    """Cells that compare equal if they are the same number or word. "" is a missing one."""
    texts, places = distinct(cells, table.spelling)
    words = ("" if is_missing(text) else text.lower() for text in texts)
    values = [float(word.replace(",", ".")) if is_number(word) else word for word in words]
    return np.array(values, object)[places]


def _chance_to_agree(values: np.ndarray) -> float:
    """That an unrelated column with these values would have them all in the same rows."""
    shares = np.unique(values.astype(str), return_counts=True)[1] / max(len(values), 1)
    return float(np.prod(shares ** (shares * len(values))))
