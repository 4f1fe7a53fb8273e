"""A wide table of features, with a row for each node, into `x` or `columns`."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch

from pyg_sage_ext.io.cells import CATEGORY, DATE, NUMBER, NUMERIC, TEXT, VECTOR, Column, unnamed
from pyg_sage_ext.io.index import Index, first_of_each
from pyg_sage_ext.io.kinds import ColumnReader
from pyg_sage_ext.io.messages import quoted
from pyg_sage_ext.io.names import places
from pyg_sage_ext.io.options import Options
from pyg_sage_ext.io.sources.table import Table

# What a model knows of its features: their names, or each name's kind.
Vocabulary = Sequence[str] | Mapping[str, str] | None

_KIND_OPTIONS = {"categorical": CATEGORY, "text": TEXT, "date": DATE}


def stated_kinds(table: Table, options: Options, usable: list[int]) -> dict[int, str]:
    """The kinds that the options give to some of the `usable` columns."""
    kinds: dict[int, str] = {}
    for option, kind in _KIND_OPTIONS.items():
        for name in getattr(options, option):
            column = table.require(name, option)
            where = f"{table.origin}: `{option}` names {table.title(column)}"
            if options.feature_id_column:
                raise ValueError(f"`{option}` is for a wide table, and `feature_id_column` is not.")
            if column not in usable:
                raise ValueError(f"{where}, which holds ids or labels, or is ignored.")
            if kinds.setdefault(column, kind) != kind:
                raise ValueError(f"{where}, which is also given as {kinds[column]}. Choose one.")
    return kinds


def known_columns(table: Table, usable: list[int], vocabulary: Vocabulary) -> dict[int, str]:
    """The column of each of a model's features, with the model's name for it. Empty unless the
    table has them all."""
    wanted = list(vocabulary or ())
    if table.names and wanted != unnamed(len(wanted)):
        found = [usable[place] for place in places(wanted, [table.names[c] for c in usable])]
    else:
        found = usable if len(usable) == len(wanted) and isinstance(vocabulary, Mapping) else []
    return dict(zip(found, wanted, strict=False))


def add_columns(
    store: Any,
    table: Table,
    node: int,
    nodes: Index,
    kinds: dict[int, str | None],
    names: list[str] | None,
    options: Options,
) -> None:
    """A complete table of numbers is `x`, and `columns` then holds only what `x` has lost: digits
    beyond float32, and which nodes were filled in. Any other table is `columns` alone."""
    if repeated := [name for name, count in Counter(names or ()).items() if count > 1]:
        raise ValueError(f"{table.origin} has several columns named {quoted(repeated)}.")
    read = list(ColumnReader(table, kinds, options.decimal).read().values())
    positions = row_positions(store, table, node, nodes, [column.values for column in read])
    plain = all(column.kind in NUMERIC and not column.gaps().any() for column in read)
    if [column.kind for column in read] == [VECTOR]:
        add_vectors(store, read[0].placed(positions, nodes.count))
        return
    columns = {
        name: column.placed(positions, nodes.count)
        for name, column in zip(names or unnamed(len(read)), read, strict=True)
    }
    store.summary["columns"] = {name: column.kind for name, column in columns.items()}
    if plain:
        x = np.stack([column.values.astype(np.float32) for column in columns.values()])
        lost = [
            (row != column.values).any() for row, column in zip(x, columns.values(), strict=True)
        ]
        columns = {name: columns[name] for name, kept in zip(columns, lost, strict=True) if kept}
        store.x = torch.from_numpy(np.nan_to_num(x.T.copy(), copy=False))
        if names:
            store.feature_names = names
    if columns:
        store.columns = columns
    _note_kinds(table, dict(zip(kinds, read, strict=True)))


def add_vectors(store: Any, vectors: Column) -> None:
    """A vector for each node is a matrix, like one from a .npy file."""
    if vectors.gaps().any():  # An encoder must know which nodes have none.
        names = unnamed(vectors.values.shape[1])
        store.summary["columns"] = dict.fromkeys(names, NUMBER)
        store.columns = {
            name: Column(NUMBER, values)
            for name, values in zip(names, vectors.values.T, strict=True)
        }
    store.x = torch.from_numpy(np.nan_to_num(vectors.values))


def row_positions(
    store: Any, table: Table, node: int, nodes: Index, columns: list[np.ndarray]
) -> np.ndarray:
    """The node of each row. A node may have several rows if they agree in all `columns`."""
    positions = nodes.positions(table, node)
    repeats = store.summary["repeated_features"] = len(positions) - len(np.unique(positions))
    for values in columns if repeats else ():
        _, clash = first_of_each(positions, np.where(values == values, values, np.inf))
        if clash is not None:
            row, name = table.at(clash, node)
            raise table.error(
                row,
                f"{name!r} has a row above with other values. Keep one. If the ids are not in "
                f"{table.title(node)}, give `id_column`; if this is a long table, "
                "`feature_id_column`.",
            )
    return positions


def _note_kinds(table: Table, columns: dict[int, Column]) -> None:
    groups = defaultdict(list)
    for place, column in columns.items():
        empty = int(column.gaps().sum())
        groups[column.kind].append(table.titles([place]) + f" ({empty:,} empty)" * bool(empty))
    for kind, titles in groups.items():
        more = f" and {len(titles) - 30:,} more" if len(titles) > 30 else ""
        table.note(f"{kind}: {', '.join(titles[:30])}{more}")
