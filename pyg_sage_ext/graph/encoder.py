"""The columns of a table of features, as the matrix that a model reads.

A `store` is a `Data`, or one node type of a `HeteroData`. The reader leaves a complete table of
numbers in `x`, with `columns` for those that float32 cannot hold, and any other table in `columns`.
"""

import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, fields
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pyg_sage_ext.graph.column_encoders import (
    Dates,
    Entries,
    Numbers,
    Tokens,
    Vectors,
    near_unit_size,
    seconds_of,
)
from pyg_sage_ext.io.cells import (
    CATEGORY,
    DATE,
    NUMBER,
    NUMERIC,
    VECTOR,
    YES_NO,
    Column,
    text_of,
    unnamed,
)
from pyg_sage_ext.io.messages import counted, quoted
from pyg_sage_ext.io.names import fold

Part = Numbers | Vectors | Tokens

_CLASSES: dict[str, Any] = {NUMBER: Numbers, YES_NO: Numbers, DATE: Dates, VECTOR: Vectors}
_DENSE_TOKENS = 64  # Up to here, a dense row is about as small as a sparse one, and faster.


@dataclass(frozen=True, eq=False)
class Encoder:
    """A row of the matrix has one part for each column of `kinds`, and then a flag for each column
    in `flagged`, which is 1 where its cell is empty."""

    kinds: dict[str, str]
    parts: list[Part]
    flagged: list[int]

    @staticmethod
    def fit(store: Any, rows: Tensor, standardize: bool | None = None) -> "Encoder":
        """Learns scales and vocabularies from the nodes `rows` alone."""
        columns, seen = _columns(store), rows.cpu().numpy()
        scale = standardize
        if scale is None:
            numeric = all(column.kind in NUMERIC for column in columns.values())
            scale = not (numeric and near_unit_size(c.values[seen] for c in columns.values()))
        parts: list[Part] = []
        patterns: dict[bytes, int] = {}
        for place, (name, whole) in enumerate(columns.items()):
            column = whole.take(seen)
            with _naming(name):
                if column.kind in NUMERIC:
                    parts.append(Numbers.fit(column.numbers(), scale))
                elif column.kind == DATE:
                    parts.append(Dates.of_column(whole, seen))
                elif column.kind == VECTOR:
                    parts.append(Vectors.fit(column.values, standardize))
                else:
                    parts.append(Tokens.fit(column))
            if not parts[-1].width:
                warnings.warn(
                    f"Column {name!r} has no value that two nodes share, so the model cannot learn "
                    "from it. Leave it out with `ignore_columns`.",
                    stacklevel=2,
                )
            if (gaps := column.gaps()).any():  # Columns that are empty together share one flag.
                patterns.setdefault(np.packbits(gaps).tobytes(), place)
        flagged = list(patterns.values())
        if not flagged and not any(part.width for part in parts):
            flagged = [0]  # A layer needs an input.
        return Encoder({name: column.kind for name, column in columns.items()}, parts, flagged)

    @cached_property
    def width(self) -> int:
        return sum(part.width for part in self.parts) + len(self.flagged)

    @cached_property
    def sparse(self) -> bool:
        tokens = sum(part.width for part in self.parts if isinstance(part, Tokens))
        return tokens > max(_DENSE_TOKENS, self.width - tokens)

    def encode(self, store: Any) -> Tensor:
        """Float32 rows on the CPU, dense or CSR. Columns are found by name where both the model
        and `store` have names, and else by position."""
        given, names = _columns(store), list(self.kinds)
        if names == unnamed(len(names)) or list(given) == unnamed(len(given)):
            if len(given) != len(names):
                raise ValueError(
                    f"The graph has {counted(len(given), 'feature')}, but the model was trained "
                    f"on {len(names)}. Give the same columns in the same order."
                )
            return self._matrix(list(given.values()))
        found = {self._name(name): given[name] for name in given if name not in self.kinds} | given
        missing = [name for name in names if name not in found]
        x = getattr(store, "x", None)
        if x is not None and x.layout != torch.strided and len(missing) < len(names):
            # Sparse data lists only the features that occur.
            found |= dict.fromkeys(missing, Column(NUMBER, np.zeros(len(x))))
        elif missing:
            raise ValueError(
                f"The graph lacks {len(missing)} of the model's {len(names)} features, such as "
                f"{missing[0]!r}. Give the features that the model was trained on."
            )
        if unknown := [name for name in given if self._name(name) not in self.kinds]:
            warnings.warn(
                f"Ignoring {counted(len(unknown), 'feature')} that the model was not trained on, "
                f"such as {unknown[0]!r}.",
                stacklevel=2,
            )
        return self._matrix([found[name] for name in names])

    def encode_rows(self, rows: Sequence[Mapping[str, Any]]) -> Tensor:
        """The same for rows of Python values by column name. An absent one is an empty cell."""
        cells = [{self._name(str(name)): value for name, value in row.items()} for row in rows]
        if unknown := [name for row in cells for name in row if name not in self.kinds]:
            raise ValueError(
                f"The model has no column {unknown[0]!r}. Its columns are {quoted([*self.kinds])}."
            )
        texts = ([text_of(row.get(name)) for row in cells] for name in self.kinds)
        return self._matrix([Column.of_texts(CATEGORY, column) for column in texts])

    def state(self) -> dict[str, Any]:
        """A tree of JSON values, tensors and lists of strings."""
        parts = [{f.name: getattr(part, f.name) for f in fields(part)} for part in self.parts]
        return {
            "names": list(self.kinds),
            "kinds": list(self.kinds.values()),
            "parts": [_converted(part, np.ndarray, torch.from_numpy) for part in parts],
            "flagged": self.flagged,
        }

    @staticmethod
    def from_state(state: Mapping[str, Any]) -> "Encoder":
        parts = [
            _CLASSES.get(kind, Tokens)(**_converted(part, Tensor, Tensor.numpy))
            for kind, part in zip(state["kinds"], state["parts"], strict=True)
        ]
        kinds = dict(zip(state["names"], state["kinds"], strict=True))
        return Encoder(kinds, parts, list(state["flagged"]))

    @cached_property
    def _folded(self) -> dict[str, str]:
        return {fold(name): name for name in self.kinds}

    def _name(self, name: str) -> str:
        """The model's spelling of a column's name."""
        return name if name in self.kinds else self._folded.get(fold(name), name)

    def _blocks(self, columns: list[Column]) -> Iterator[tuple[int, np.ndarray | Entries]]:
        """Each part of the matrix, after the number of its first column."""
        start = 0
        for name, part, column in zip(self.kinds, self.parts, columns, strict=True):
            with _naming(name):
                block = part.encode(column)
            yield start, block
            start += part.width
        for offset, place in enumerate(self.flagged):
            yield start + offset, columns[place].gaps()[:, None]

    def _matrix(self, columns: list[Column]) -> Tensor:
        shape = len(columns[0]), self.width
        if self.sparse:
            return _compressed(self._blocks(columns), shape)
        out = np.zeros(shape, np.float32)
        for start, block in self._blocks(columns):
            if isinstance(block, Entries):
                out[block.rows, start + block.columns] = block.values
            else:
                out[:, start : start + block.shape[1]] = block
        return torch.from_numpy(out)


def has_columns(store: Any) -> bool:
    """Whether the features of `store` are a table's columns, which an `Encoder` should read. They
    are not if the user has put a matrix of other columns in `x`."""
    x = getattr(store, "x", None)
    return hasattr(store, "columns") if x is None else _table_kinds(store, x) is not None


def order_column(store: Any, name: str) -> Tensor:
    """A float64 number for each node, or NaN, from the tensor or the feature called `name`."""
    value = getattr(store, name, None)
    if isinstance(value, Tensor) and value.shape == (store.num_nodes,):
        return value.cpu().double()
    named = has_columns(store) or hasattr(store, "feature_names")
    columns = _columns(store) if named else {}
    column = columns.get(name) or {fold(key): columns[key] for key in columns}.get(fold(name))
    if column is None or column.kind not in (NUMBER, DATE):
        usable = [key for key in columns if columns[key].kind in (NUMBER, DATE)]
        raise ValueError(
            f"`split_by` is {name!r}, but the graph has no numbers or dates of that name"
            + (f", only {quoted(usable)}" if usable else "")
            + ". For a column that is no feature, give `split_by` to read_graph as well."
        )
    with _naming(name):
        return torch.from_numpy(seconds_of(column) if column.kind == DATE else column.numbers())


def _table_kinds(store: Any, x: Any) -> dict[str, str] | None:
    """The name and kind of each column of `x`, if it still has the shape of the table."""
    summary = getattr(store, "summary", None)
    kinds = summary.get("columns") if isinstance(summary, dict) else None
    if not kinds or not isinstance(x, Tensor) or x.layout != torch.strided or x.is_complex():
        return None
    same = x.shape[1:] == (len(kinds),) and all(kind in NUMERIC for kind in kinds.values())
    return kinds if same else None


def _columns(store: Any) -> dict[str, Column]:
    raw, x = getattr(store, "columns", {}), getattr(store, "x", None)
    kinds = _table_kinds(store, x)
    if raw and not kinds:
        if (count := len(next(iter(raw.values())))) != store.num_nodes:
            raise ValueError(
                f"The graph has {store.num_nodes:,} nodes, but its columns have {count:,} rows. "
                "Filter the tables before read_graph, not the graph after it."
            )
        return raw
    if not isinstance(x, Tensor) or x.dim() != 2:
        raise ValueError("The model was trained with node features, but this graph has none.")
    x = x.detach().to_dense().cpu()
    matrix = (x if x.dtype == torch.float64 else x.float()).numpy()
    names = list(map(str, getattr(store, "feature_names", unnamed(x.size(1)))))
    if not len(set(names)) == len(names) == x.size(1):
        raise ValueError(
            f"feature_names must hold {x.size(1)} distinct names, but has {len(names)} "
            f"({len(set(names))} distinct)."
        )
    columns = {}
    for name, values in zip(names, matrix.T, strict=True):
        # Where the user has changed x since it was read, x holds.
        exact = name in raw and np.array_equal(np.nan_to_num(raw[name].values).astype("f"), values)
        columns[name] = raw[name] if exact else Column((kinds or {}).get(name, NUMBER), values)
    return columns


def _compressed(
    blocks: Iterator[tuple[int, np.ndarray | Entries]], shape: tuple[int, int]
) -> Tensor:
    found = []
    for start, block in blocks:
        if not isinstance(block, Entries):
            rows, columns = block.nonzero()
            block = Entries(rows, columns, block[rows, columns].astype(np.float32))
        found.append(block._replace(columns=block.columns + start))
    rows, columns, values = map(np.concatenate, zip(*found, strict=True))
    order = np.argsort(rows, kind="stable")
    pointers = np.append(0, np.bincount(rows, minlength=shape[0]).cumsum())
    crow, col, entries = map(torch.from_numpy, (pointers, columns[order], values[order]))
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Sparse CSR tensor support is in beta")
        return torch.sparse_csr_tensor(
            crow, col, entries, shape, device="cpu", check_invariants=False
        )


def _converted(values: Mapping[str, Any], kind: type, convert: Any) -> dict[str, Any]:
    return {key: convert(v) if isinstance(v, kind) else v for key, v in values.items()}


@contextmanager
def _naming(column: str) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise ValueError(f"Column {column!r}: {error}") from None
