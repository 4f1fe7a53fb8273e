"""The columns of a table of features, as the matrix that a model reads."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, fields, replace
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pyg_sage_ext.graph.column import (
    CATEGORY,
    DATE,
    NUMBER,
    NUMERIC,
    VECTOR,
    YES_NO,
    Column,
    unnamed,
)
from pyg_sage_ext.graph.column_encoders import MOST_TOKENS, Dates, Entries, Numbers, Tokens, Vectors
from pyg_sage_ext.graph.graph import NodeTable
from pyg_sage_ext.graph.pyg_columns import matrix_columns
from pyg_sage_ext.io.cells.columns import read_column
from pyg_sage_ext.io.cells.numbers import Numerals
from pyg_sage_ext.io.cells.spelling import Spelling, distinct, text_of
from pyg_sage_ext.io.messages import counted, quoted
from pyg_sage_ext.io.names import fold
from pyg_sage_ext.ops.features import csr

Part = Numbers | Vectors | Tokens

_CLASSES: dict[str, Any] = {NUMBER: Numbers, YES_NO: Numbers, DATE: Dates, VECTOR: Vectors}
_DENSE_TOKENS = 64  # Up to here, a dense row is about as small as a sparse one, and faster.


@dataclass(frozen=True, eq=False)
class Encoder:
    """A row of the matrix has one part for each column of `kinds`, and then a flag for each column
    in `flagged`, which is 1 where its cell is empty. `spellings` says how each column was written,
    and a model of format 2 has none."""

    kinds: dict[str, str]
    parts: list[Part]
    flagged: list[int]
    spellings: Sequence[Spelling] = ()

    @staticmethod
    def fit(
        nodes: NodeTable,
        rows: Tensor,
        standardize: bool | None = None,
        most_tokens: int = MOST_TOKENS,
    ) -> "Encoder":
        """Learns scales and vocabularies from the nodes `rows` alone."""
        given, seen = _columns(nodes).items(), rows.cpu().numpy()
        columns = {name: read_as(each, each.kind, each.spelling, name) for name, each in given}
        parts: list[Part] = []
        patterns: dict[bytes, int] = {}
        for place, whole in enumerate(columns.values()):
            column = whole.take(seen)
            if column.kind in NUMERIC:
                parts.append(Numbers.fit(column.values, standardize is not False))
            elif column.kind == DATE:
                parts.append(Dates.of_column(column))
            elif column.kind == VECTOR:
                parts.append(Vectors.fit(column.values, standardize))
            else:
                parts.append(Tokens.fit(column, most_tokens))
            if (empty := column.empty()).any():  # Columns that are empty together share one flag.
                patterns.setdefault(np.packbits(empty).tobytes(), place)
        flagged = list(patterns.values())
        if not flagged and not any(part.width for part in parts):
            flagged = [0]  # A layer needs an input.
        kinds = {name: column.kind for name, column in columns.items()}
        return Encoder(kinds, parts, flagged, [column.spelling for column in columns.values()])

    @cached_property
    def width(self) -> int:
        return sum(part.width for part in self.parts) + len(self.flagged)

    @cached_property
    def sparse(self) -> bool:
        tokens = sum(part.width for part in self.parts if isinstance(part, Tokens))
        return tokens > max(_DENSE_TOKENS, self.width - tokens)

    def encode(self, nodes: NodeTable) -> Tensor:
        """Float32 rows on the CPU, dense or CSR. Columns are found by name where both the model
        and `nodes` have names, and else by position. Further columns are ignored."""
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
        return self._matrix([found[name] for name in names])

    def encode_rows(self, rows: Sequence[Mapping[str, Any]]) -> Tensor:
        """The same for rows of Python values by column name. An absent one is an empty cell."""
        cells = [{self._name(str(name)): value for name, value in row.items()} for row in rows]
        if unknown := [name for row in cells for name in row if name not in self.kinds]:
            raise ValueError(
                f"The model has no column {unknown[0]!r}. Its columns are {quoted([*self.kinds])}."
            )
        return self._matrix(
            [column_of([row.get(name) for row in cells], *how) for name, how in self.known.items()]
        )

    @property
    def known(self) -> dict[str, tuple[str, Spelling]]:
        """Each column's kind and spelling."""
        return dict(
            zip(self.kinds, zip(self.kinds.values(), self._spellings, strict=True), strict=True)
        )

    def state(self) -> dict[str, Any]:
        """A tree of JSON values, tensors and lists of strings."""
        parts = [{f.name: getattr(part, f.name) for f in fields(part)} for part in self.parts]
        return {
            "names": list(self.kinds),
            "kinds": list(self.kinds.values()),
            "parts": [_converted(part, np.ndarray, torch.from_numpy) for part in parts],
            "flagged": self.flagged,
            "spellings": [asdict(each) | {"missing": [*each.missing]} for each in self.spellings],
        }

    @staticmethod
    def from_state(state: Mapping[str, Any]) -> "Encoder":
        parts = [
            _CLASSES.get(kind, Tokens)(**_converted(part, Tensor, Tensor.numpy))
            for kind, part in zip(state["kinds"], state["parts"], strict=True)
        ]
        kinds = dict(zip(state["names"], state["kinds"], strict=True))
        spellings = [
            Spelling(**each | {"missing": tuple(each["missing"])})
            for each in state.get("spellings", ())
        ]
        return Encoder(kinds, parts, list(state["flagged"]), spellings)

    @cached_property
    def _spellings(self) -> Sequence[Spelling]:
        orders = (part.day_first if isinstance(part, Dates) else None for part in self.parts)
        return self.spellings or [Spelling(day_first=order) for order in orders]

    @cached_property
    def _folded(self) -> dict[str, str]:
        return {fold(name): name for name in self.kinds}

    def _name(self, name: str) -> str:
        """The model's spelling of a column's name."""
        return name if name in self.kinds else self._folded.get(fold(name), name)

    def _blocks(self, columns: list[Column]) -> Iterator[tuple[int, np.ndarray | Entries]]:
        """Each part of the matrix, after the number of its first column."""
        start, flags = 0, dict.fromkeys(self.flagged, np.zeros(0))
        for place, (name, kind) in enumerate(self.kinds.items()):
            column = read_as(columns[place], kind, self._spellings[place], name)
            try:
                yield start, self.parts[place].encode(column)
            except ValueError as error:
                raise ValueError(f"Column {name!r}: {error}") from None
            start += self.parts[place].width
            if place in flags:
                flags[place] = column.empty()[:, None]
        yield from enumerate(flags.values(), start)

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


def read_as(column: Column, kind: str, known: Spelling, name: str) -> Column:
    """`column` as a model reads it that knows it by this `kind` and spelling. What the column's own
    table has shown or stated about its spelling holds, and `known` fills in the rest."""
    own = column.spelling
    spelling = replace(own, missing=own.missing or known.missing, day_first=known.day_first)
    same = kind == column.kind or (kind in NUMERIC and column.kind in NUMERIC)
    if same and column.cells is None and not column.written:  # It came as values, not as text.
        if kind in NUMERIC and spelling.missing != own.missing:
            column = read_column(column.values, spelling, name, kind)
    elif (
        not same
        or (kind == DATE and column.cells is not None)
        or (kind in NUMERIC and not own.decimal and known.decimal == ",")
        or spelling.missing != own.missing
    ):
        if kind in NUMERIC and not own.decimal:
            numerals = Numerals.of(column.texts()[0])
            shown = any(numerals.needing(mark).any() for mark in ".,")
            spelling = replace(spelling, decimal=None if shown else known.decimal)
        column = read_column(column.as_written(), spelling, name, kind)
    if column.spelling.unit not in ("", known.unit):
        unit = f"in {known.unit!r}" if known.unit else "without a unit"
        raise ValueError(
            f"Column {name!r} is in {column.spelling.unit!r}, but the model learned it {unit}."
        )
    return column


def column_of(values: list[Any], kind: str, known: Spelling) -> Column:
    """Python values as the cells that a file of this spelling would hold for them."""
    if kind in NUMERIC:
        values = [_spelt(value, known.decimal or ".") for value in values]
    texts, places = distinct(values, known)
    return Column(CATEGORY, places, texts, replace(known, decimal=None, unit=""))


def _spelt(value: Any, decimal: str) -> str:
    """A cell of a column of numbers. An exponent keeps the float 1.234 from passing for 1234."""
    text = text_of(value)
    if isinstance(value, str) or "." not in text:
        return text
    return text.replace(".", decimal) + ("" if "e" in text.lower() else "e0")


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
