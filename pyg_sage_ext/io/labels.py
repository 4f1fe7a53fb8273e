"""A table of labels into classes or amounts."""

import re
import unicodedata
from collections import Counter
from itertools import compress

import numpy as np
import torch

from pyg_sage_ext.graph import tags
from pyg_sage_ext.graph.examples import Examples
from pyg_sage_ext.io.cells.columns import read_numbers
from pyg_sage_ext.io.cells.ids import whole_number
from pyg_sage_ext.io.cells.lists import items_of
from pyg_sage_ext.io.cells.numbers import Numerals
from pyg_sage_ext.io.cells.spelling import is_missing, text_of
from pyg_sage_ext.io.index import Index, as_shown, in_order
from pyg_sage_ext.io.options import Options
from pyg_sage_ext.io.roles.columns import ask_about_marks, is_fraction, is_number
from pyg_sage_ext.io.roles.labels import OTHER, flags
from pyg_sage_ext.io.rows import Rows
from pyg_sage_ext.io.sources.table import Table

Labels = list[list[str] | None]  # For each distinct cell its classes, or None if it is missing.

_MANY_CLASSES = 50
_LIKE_NUMBERS = re.compile(r"[-+$\[]*[\d.,|; ]+[%\]]?")
_NO_LABEL = "gives none of the graph's nodes a label."


def read_labels(
    rows: Rows, columns: list[int], options: Options, node_type: str | None
) -> Examples:
    table, nodes = rows.table, torch.arange(len(rows.nodes))
    names = [table.names[c] if table.names else str(place) for place, c in enumerate(columns)]
    amounts = options.task == "regression"
    if len(columns) > 1 and not (amounts or options.task or options.multilabel):
        amounts = any(any(map(is_fraction, table.texts(column)[0])) for column in columns)
    if len(columns) > 1 and not amounts:
        values = flags(table, columns)
        rule = "but each of several labels holds 0 or 1. For amounts, give `task='regression'`."
        for column, each in zip(columns, values, strict=True):
            table.refuse(each == OTHER, column, rule)
        y = rows.by_node(values.T, "another label. Keep one.")
        return Examples(node_type, nodes, torch.from_numpy(y), names)
    if not amounts and (classes := _classes(rows, columns[0], options)):
        return Examples(node_type, nodes, *classes)
    values = np.stack([table.parsed(column, read_numbers) for column in columns], 1)
    if (empty := np.isnan(values).all(0)).any():
        raise ValueError(f"{table.origin}: {table.title(columns[empty.argmax()])} {_NO_LABEL}")
    y = rows.by_node(values if len(columns) > 1 else values[:, 0], "another value. Keep one.")
    return Examples(node_type, nodes, torch.from_numpy(y), target_names=names)


def _classes(rows: Rows, column: int, options: Options) -> tuple[torch.Tensor, list[str]] | None:
    """None if the column holds numbers that cannot be classes."""
    table, several, places = rows.table, True, np.arange(len(rows.table))
    if table.is_list(column):
        cells = table.cells(column).tolist()
        labels: Labels = [c if c is None else [*filter(None, map(text_of, c))] for c in cells]
    else:
        texts, places = table.texts(column)
        broken = np.array(["\n" in text for text in texts])[places]
        table.refuse(broken, column, "which is several lines. Is a quote unclosed?")
        uses = np.bincount(places, minlength=len(texts))  # A masked value has none.
        marks = _missing_marks(table, [*compress(texts, uses)])
        texts = [t if n and t not in marks else "" for t, n in zip(texts, uses, strict=True)]
        parts = _parts(table, column, [*filter(None, texts)], options.multilabel)
        if parts is None:
            several, names = False, _class_names(table, column, texts, places, options.task)
            if names is None:
                return None
            parts = {text: [name] for text, name in zip(texts, names, strict=True) if text}
        labels = [parts.get(text) for text in texts]
    labels = [each and [whole_number(label) or label for label in each] for each in labels]
    classes = _checked_classes(f"{table.origin}: {table.title(column)}", labels, places)
    if not several:
        if options.multilabel is None:
            _check_spellings(table, classes)
        chosen = np.array([classes.get(each[0]) if each else -1 for each in labels])[places]
        advice = "another label. Keep one, or give `multilabel` if a node may have several."
        return torch.from_numpy(rows.by_node(chosen, advice)), list(classes)
    listed = [np.array([*map(classes.get, each or ())], np.int64) for each in labels]
    of_rows = [listed[place] for place in places.tolist()]
    owners = rows.positions.repeat([*map(len, of_rows)])
    known = np.zeros(len(rows.nodes), bool)
    known[rows.positions[np.array([each is not None for each in labels])[places]]] = True
    return tags.from_pairs(owners, np.concatenate(of_rows), known, len(classes)), list(classes)


def _checked_classes(where: str, labels: Labels, places: np.ndarray) -> Index:
    names = in_order(label for each in labels for label in each or ())
    lengths = {len(each) for each in labels if each is not None}
    uses = int(np.array([len(each or ()) for each in labels])[places].sum())
    if not names:
        raise ValueError(f"{where} {_NO_LABEL}")
    if _mostly_distinct(len(names), uses):
        raise ValueError(
            f"{where} has {len(names):,} different values in {uses:,}, so they are no classes. "
            "Name another with `label_column`, or give `task='regression'` for amounts."
        )
    if set(names) <= {"0", "1", "true", "false"} and min(lengths) == max(lengths) > 2:
        raise ValueError(
            f"{where} holds vectors of 0 and 1. List the names of each node's labels, or give "
            "each label a column."
        )
    return Index(len(names), names)


def _check_spellings(table: Table, classes: Index) -> None:
    """Cat and cat are likely one class. In codes as short as AA and Aa, the case counts."""
    seen: dict[str, str] = {}
    for name in (name for name in classes if len(name) > 2):
        key = " ".join(unicodedata.normalize("NFKC", as_shown(name)).casefold().rstrip(".").split())
        if (first := seen.setdefault(key, name)) != name:
            question = f"{first!r} and {name!r} may be one class. If so, spell them alike."
            table.ask(question, {"each cell as it is written": {"multilabel": False}})
            return


def _missing_marks(table: Table, texts: list[str]) -> set[str]:
    """NA is no number, but beside EU it may be a class, and so may - beside +. Among numbered
    classes, a word or a lone negative number may be one too."""
    marks = {"", "-1"} if table.is_array else {""}  # As in PyG.
    if "" in table.spelling.missing:
        return marks
    marks |= {text for text in texts if is_missing(text) and text.lower() != "none"}
    rest = [text for text in texts if text not in marks]
    words = [text for text in rest if not (_LIKE_NUMBERS.fullmatch(text) or is_number(text))]
    negative = [text for text in rest if re.fullmatch(r"-\d+", whole_number(text) or text)]
    unclear = [mark for mark in marks if words and mark.lower() in ("na", "nat", "-")]
    if 0 < len(words) <= min(2, len(rest) - 2):
        unclear = words
    elif len(negative) == 1 and not words and (2 < len(rest) <= _MANY_CLASSES or "0" in rest[:3]):
        unclear = negative
    ask_about_marks(table, sorted(unclear), "may mean that a node has no label.", "a class")
    return marks | set(unclear)


def _parts(
    table: Table, column: int, cells: list[str], stated: bool | None
) -> dict[str, list[str]] | None:
    """The labels in each cell, or None if each cell is one label."""
    if stated is False or not cells:
        return None
    parts, unclear = {cell: [cell] for cell in cells} if stated else None, False
    if all(cell[0] + cell[-1] == "[]" for cell in cells):  # A list that was saved as text.
        parts = {cell: items_of(re.sub(r"(?<=\d) +(?=\d)", ",", cell)) for cell in cells}
        unclear = all(len(each) == 2 and all(map(is_number, each)) for each in parts.values())
    else:
        marks = "|;, " if all(re.fullmatch(r"[\d ]+", cell) for cell in cells) else "|;,"
        for mark in filter("".join(cells).__contains__, marks):
            split = {cell: [*filter(None, map(str.strip, cell.split(mark)))] for cell in cells}
            uses = Counter(part for each in split.values() for part in set(each))
            # "Paris, France" and "Lyon, France" share a part too, but it never stands alone.
            if stated or any(n > 1 and (mark != "," or part in split) for part, n in uses.items()):
                parts, unclear = split, mark == "," and all(map(is_number, cells))
                break
    if unclear and stated is None:  # [0, 10] may be a range, and 0,5 a half.
        readings = {"several labels": {"multilabel": True}, "one": {"multilabel": False}}
        example = f"{max(cells, key=len)[:60]!r} in {table.title(column)}"
        table.ask(f"{example} may be one label or several.", readings)
    return parts


def _class_names(
    table: Table, column: int, texts: list[str], places: np.ndarray, task: str | None
) -> list[str] | None:
    """The class of each of `texts`, or None if they are amounts. Classes have a few codes or are
    numbered without gaps, and amounts are many, or fractions."""
    numerals, filled = Numerals.of(texts), np.array([bool(text) for text in texts])
    if not (filled.any() and numerals.is_number[filled].all()) or numerals.units:
        return texts
    if not task and _mostly_distinct(int(filled.sum()), int(filled[places].sum())):
        return None
    values = np.full(len(texts), np.nan)
    with table.naming_faults({"": column}):  # 1.000 may be 1 or 1000.
        values[places] = read_numbers(np.array(texts, object)[places], table.spelling)
    different = np.unique(values[filled])
    numbered = different[0] in (0, 1) and (np.diff(different) == 1).all() and len(different) <= 200
    if not (task or numbered) and len(different) > (2 if (different % 1).any() else _MANY_CLASSES):
        readings = {"amounts": {"task": "regression"}, "classes": {"task": "classification"}}
        table.ask(f"{table.title(column)} holds {len(different):,} different numbers.", readings)
    return [
        str(int(value)) if value % 1 == 0 and re.fullmatch(r"-?\d+([.,]\d+)+", text) else text
        for text, value in zip(texts, values.tolist(), strict=True)
    ]


def _mostly_distinct(distinct: int, count: int) -> bool:
    return distinct > max(_MANY_CLASSES, 0.9 * count)
