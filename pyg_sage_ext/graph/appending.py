"""A graph with further rows, which are read as a model reads the rows of its files."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pyg_sage_ext.graph.column import Column
from pyg_sage_ext.graph.encoder import column_of, read_as
from pyg_sage_ext.graph.examples import Examples
from pyg_sage_ext.graph.graph import EdgeTable, NodeTable
from pyg_sage_ext.io.cells.columns import read_numbers, read_times
from pyg_sage_ext.io.cells.spelling import Spelling, is_missing, text_of
from pyg_sage_ext.io.messages import quoted
from pyg_sage_ext.io.names import fold

Known = dict[str, tuple[str, Spelling]]  # the kind and the spelling of each column that is read
Row = dict[str, Any]  # values by folded name, from which each reader takes its own


def as_row(values: Mapping[Any, Any]) -> Row:
    return {fold(str(name)): value for name, value in values.items()}


def taken(row: Row, *names: str | None) -> Any:
    """Takes the value of the first of `names` that `row` has out of it."""
    return next((row.pop(fold(name)) for name in names if name and fold(name) in row), None)


def with_nodes(nodes: NodeTable, ids: Sequence[Any], rows: list[Any], known: Known) -> NodeTable:
    """Each of `rows` is a `Row` or, for a matrix, its numbers."""
    more = replace(nodes, count=nodes.count + len(ids))
    if nodes.ids is not None:
        more = replace(more, ids=[*nodes.ids, *ids])
    if nodes.x is not None:
        numbers = [_numbers(row, nodes) for row in rows]
        x = nodes.x if nodes.x.layout == torch.strided else nodes.x.to_sparse_coo()
        new = torch.stack(numbers).to(x.device, x.dtype if x.is_floating_point() else torch.float64)
        more = replace(
            more, x=torch.cat([x.to(new.dtype), new.to_sparse() if x.is_sparse else new])
        )
        rows = [row if isinstance(row, dict) else {} for row in rows]
    if wrong := [row for row in rows if not isinstance(row, dict)]:
        raise TypeError(f"A node's values must be a dict by column, not {wrong[0]!r}.")
    time = _with_times(nodes.time, rows, nodes.summary)
    return replace(more, time=time, columns=_with_columns(nodes.columns, rows, known))


def with_edges(edges: EdgeTable, pairs: Tensor, rows: list[Row], known: Known) -> EdgeTable:
    """`pairs` are [2, rows]. An edge has a weight and a time if the others have."""
    index, weight = torch.cat([edges.index, pairs.to(edges.index)], 1), edges.weight
    if weight is not None:
        cells = [taken(row, "weight") for row in rows]
        more = torch.from_numpy(read_numbers(cells, Spelling(), "weight")).to(weight)
        if not more.isfinite().all():
            raise ValueError("Each edge needs a finite weight, after its source and its target.")
        weight = torch.cat([weight, more])
    time = _with_times(edges.time, rows, edges.summary)
    if time is not None and time.isnan().any():
        raise ValueError("Each edge needs a time, as in (source, target, '2024-01-31').")
    labels = edges.labels if edges.has_targets else None
    if labels is not None:
        cells = [taken(row, edges.summary.get("label_column"), "label") for row in rows]
        labels = replace(_with_labels(labels, cells), nodes=index.cpu().long().T, split={})
    columns = _with_columns(edges.columns, rows, known)
    return replace(edges, index=index, weight=weight, time=time, labels=labels, columns=columns)


def _numbers(row: Any, nodes: NodeTable) -> Tensor:
    assert nodes.x is not None
    if isinstance(row, dict) and "x" not in row and nodes.feature_names:
        sparse = nodes.x.layout != torch.strided
        cells = [taken(row, name) for name in nodes.feature_names]
        row = read_numbers([0 if sparse and cell is None else cell for cell in cells], Spelling())
    numbers = torch.as_tensor(taken(row, "x") if isinstance(row, dict) else row, device="cpu")
    if numbers.shape != nodes.x.shape[1:] or not numbers.isfinite().all():
        raise ValueError(f"A new node needs {nodes.x.size(1)} finite numbers as its features.")
    return numbers.double()


def _with_times(time: Tensor | None, rows: list[Row], summary: dict[str, Any]) -> Tensor | None:
    if time is None:
        return None
    cells = [taken(row, summary.get("time_column"), "time") for row in rows]
    return torch.cat([time.double(), torch.from_numpy(read_times(cells, Spelling(), "time"))])


def _with_labels(labels: Examples, cells: list[Any]) -> Examples:
    y, names = labels.target, labels.class_names
    assert y is not None
    if names is None:
        values = [np.nan if cell is None else cell for cell in cells]
        if y.dim() == 1 or y.size(1) == 1:
            values = list(read_numbers(cells, Spelling(), "label"))
        more = torch.tensor(np.stack([np.broadcast_to(v, y.shape[1:]) for v in values]))
        y = y.double() if y.is_floating_point() else torch.where(y < 0, torch.nan, y.double())
        return replace(labels, target=torch.cat([y, more.double()]))
    more = y.new_full((len(cells), *y.shape[1:]), -1)
    for place, cell in enumerate(cells):
        texts = text_of(cell).split("|") if y.dim() == 2 else [text_of(cell)]
        if unknown := [text for text in texts if text not in names and not is_missing(text)]:
            raise ValueError(f"The label {unknown[0]!r} is none of the classes {quoted(names)}.")
        if found := [names.index(text) for text in texts if text in names]:
            more[place] = found[0] if y.dim() == 1 else torch.tensor([n in texts for n in names])
    return replace(labels, target=torch.cat([y, more]))


def _with_columns(columns: dict[str, Column], rows: list[Row], known: Known) -> dict[str, Column]:
    """Only those that the model reads. It is the last reader of `rows`, so it refuses the rest."""
    by_name, found = {fold(name): column for name, column in columns.items()}, {}
    for name, (kind, spelling) in known.items() if columns else ():
        old = read_as(by_name[fold(name)], kind, spelling, name)
        new = column_of([taken(row, name) for row in rows], kind, spelling)
        found[name] = _joined(old, read_as(new, kind, spelling, name), spelling)
    if unknown := [name for row in rows for name in row]:
        raise ValueError(f"The model reads no column {unknown[0]!r} here, only {quoted([*known])}.")
    return found


def _joined(old: Column, new: Column, spelling: Spelling) -> Column:
    if old.cells is None or new.cells is None:
        values = new.values.reshape(len(new), *old.values.shape[1:])
        return Column(old.kind, np.concatenate([old.values, values]), spelling=spelling)
    places = {cell: place for place, cell in enumerate(old.cells)}
    moved = np.array([places.setdefault(cell, len(places)) for cell in new.cells])
    return Column(old.kind, np.concatenate([old.values, moved[new.values]]), list(places), spelling)
