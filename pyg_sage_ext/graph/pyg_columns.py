"""A table's columns as attributes of a PyG store, where a user may change them.

A complete table of numbers is also `x`, and `columns` then holds only what `x` has lost: digits
beyond float32, how cells were written, and which were filled in. Any other table is `columns`
alone.
"""

import re
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pyg_sage_ext.graph.column import NUMBER, NUMERIC, Column, unnamed
from pyg_sage_ext.graph.graph import NodeTable

_NOT_PLAIN = re.compile(r"[^-\d\0]|\0(-0|0\d)", re.ASCII)  # among whole numbers, as in 1.0 or 07


def write_columns(store: Any, nodes: NodeTable) -> None:
    columns = nodes.columns
    kinds = {name: column.kind for name, column in columns.items()}
    store["summary"] = getattr(store, "summary", {}) | {"columns": kinds}
    if matrix := columns_matrix(nodes):
        store.x, names = matrix
        if names:
            store.feature_names = names
        pairs = zip(columns.items(), store.x.numpy().T, strict=True)
        columns = {name: each for (name, each), values in pairs if _says_more(each, values)}
    if columns:
        store.columns = columns


def _says_more(column: Column, values: np.ndarray) -> bool:
    """Whether a model could read anything from `column` that `values` do not tell it."""
    spelling = column.spelling
    if spelling.missing or spelling.decimal == "," or (values != column.values).any():
        return True
    return column.written is not None and bool(_NOT_PLAIN.search(column.written.joined))


def columns_matrix(nodes: NodeTable) -> tuple[Tensor, list[str] | None] | None:
    """A complete table of numbers in float32, and its names if it has any. The nodes that the
    table lacked get zeros."""
    columns, filled = nodes.columns, nodes.summary.get("filled_nodes", 0)
    if any(each.kind not in NUMERIC or each.empty().sum() > filled for each in columns.values()):
        return None
    x = np.stack([column.values.astype(np.float32) for column in columns.values()])
    names = None if list(columns) == unnamed(len(columns)) else list(columns)
    return torch.from_numpy(np.nan_to_num(x.T.copy(), copy=False)), names


def read_columns(store: Any, count: int) -> dict[str, Column]:
    """Empty unless the features are a table. They are not if the user has put a matrix of other
    columns in `x`."""
    stored, x = getattr(store, "columns", {}), getattr(store, "x", None)
    if x is None:
        if stored and (rows := len(next(iter(stored.values())))) != count:
            raise ValueError(
                f"The graph has {count:,} nodes, but its columns have {rows:,} rows. "
                "Filter the tables before read_graph, not the graph after it."
            )
        return stored
    summary = getattr(store, "summary", None)
    kinds = summary.get("columns") if isinstance(summary, dict) else None
    if not kinds or not isinstance(x, Tensor) or x.layout != torch.strided or x.is_complex():
        return {}
    names = list(map(str, getattr(store, "feature_names", unnamed(len(kinds)))))
    same = x.shape == (count, len(kinds)) and len(set(names)) == len(names) == len(kinds)
    if not (same and all(kind in NUMERIC for kind in kinds.values())):
        return {}
    columns = matrix_columns(x, names)
    for name, column in columns.items():
        # Where the user has changed x since it was read, x holds.
        as_read = name in stored and np.nan_to_num(stored[name].values).astype(np.float32)
        if np.array_equal(as_read, column.values):
            columns[name] = stored[name]
        else:
            columns[name] = Column(kinds.get(name, NUMBER), column.values)
    return columns


def matrix_columns(x: Tensor, names: list[str] | None) -> dict[str, Column]:
    x = x.detach().to_dense().cpu()
    matrix = (x if x.dtype == torch.float32 else x.double()).numpy()
    pairs = zip(names or unnamed(x.size(1)), matrix.T, strict=True)
    return {name: Column(NUMBER, values) for name, values in pairs}
