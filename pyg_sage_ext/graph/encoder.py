"""The columns of a table of features, as the matrix that a model reads."""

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
)
from pyg_sage_ext.graph.features import csr
from pyg_sage_ext.graph.graph import NodeTable
from pyg_sage_ext.graph.pyg_columns import matrix_columns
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
    def fit(nodes: NodeTable, rows: Tensor, standardize: bool | None = None) -> "Encoder":
        """Learns scales and vocabularies from the nodes `rows` alone."""
        columns, seen = _columns(nodes), rows.cpu().numpy()
        scale = standardize is not False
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

    def encode(self, nodes: NodeTable) -> Tensor:
        """Float32 rows on the CPU, dense or CSR. Columns are found by name where both the model
        and `nodes` have names, and else by position."""
        given, names = _columns(nodes), list(self.kinds)
        if names == unnamed(len(names)) or list(given) == unnamed(len(given)):
            if len(given) != len(names):
                raise ValueError(
                    f"The graph has {counted(len(given), 'feature')}, but the model was trained "
                    f"on {len(names)}. Give the same columns in the same order."
                )
            return self._matrix(list(given.values()))
        found = {self._name(name): given[name] for name in given if name not in self.kinds} | given
        missing = [name for name in names if name not in found]
        x = nodes.x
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


def _columns(nodes: NodeTable) -> dict[str, Column]:
    return nodes.columns if nodes.x is None else matrix_columns(nodes.x, nodes.feature_names)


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
    return csr(crow, col, entries, shape)


def _converted(values: Mapping[str, Any], kind: type, convert: Any) -> dict[str, Any]:
    return {key: convert(v) if isinstance(v, kind) else v for key, v in values.items()}


@contextmanager
def _naming(column: str) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise ValueError(f"Column {column!r}: {error}") from None
