"""From one column to its part of the feature matrix: an encoder for each kind of column.

An encoder's fields are saved in the model file, so a change to them needs a new format version.
It is given a `Column` of its own kind.
"""

import re
import unicodedata
from collections import Counter
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from scipy.special import ndtr, ndtri

from pyg_sage_ext.graph.column import CATEGORY, TEXT, Column
from pyg_sage_ext.graph.features import Features
from pyg_sage_ext.graph.scaling import scaling
from pyg_sage_ext.io.cells.dates import DAY
from pyg_sage_ext.io.cells.lists import items_of, words_of
from pyg_sage_ext.io.cells.numbers import FLAGS

MOST_TOKENS = 1 << 17  # for each column. Each has weights that every step updates.
_ENOUGH_TOKENS = 10_000  # if they make up this share of all that the column holds:
_COVERAGE = 0.95
_FEW_TOKENS = 100  # Beyond these, a token that occurs once only names its node.
_TYPESET = str.maketrans("\u2018\u2019\u201c\u201d\u2010\u2011\u2013\u2014\u2212", "''\"\"-----")
_QUANTILES = ndtr(np.linspace(-3.5, 3.5, 57))
_CYCLES = (DAY, 7 * DAY, 365.2425 * DAY)


class Entries(NamedTuple):
    """The cells of a sparse block, sorted by row and then by column."""

    rows: np.ndarray
    columns: np.ndarray
    values: np.ndarray


@dataclass(frozen=True, eq=False)
class Numbers:
    """A rising curve through `knots` and `levels`, flat beyond its ends; without them, the
    numbers themselves. An empty cell becomes `fill`, the column's mean."""

    knots: np.ndarray | None
    levels: np.ndarray | None
    fill: float

    width = 1

    @staticmethod
    def fit(values: np.ndarray, scale: bool) -> "Numbers":
        values = np.sort(values[~np.isnan(values)].astype(np.float64))
        if not len(values):
            return Numbers(np.zeros(1), np.zeros(1), 0.0)
        if not scale:
            return Numbers(None, None, float(values.mean()))
        knots = np.unique(values[[0, *(_QUANTILES * len(values)).astype(int), -1]])
        levels = knots if knots.tolist() == [0, 1] else _levels(values, knots)
        return Numbers(knots, levels, float(np.interp(values, knots, levels).mean()))

    def of(self, values: np.ndarray) -> np.ndarray:
        out = values.astype(np.float64, copy=False)
        if self.knots is not None and self.levels is not None:
            out = np.interp(out, self.knots, self.levels)
        return np.where(np.isnan(values), self.fill, out)[:, None]

    def encode(self, column: Column) -> np.ndarray:
        return self.of(column.values)


def _levels(values: np.ndarray, knots: np.ndarray) -> np.ndarray:
    """Halfway between a knot's rank, as a normal score, and its distance from the median, which
    counts logarithmically in the tails. The rank spreads out a skewed column, and the distance
    keeps the gaps between clusters. `values` are sorted."""
    median = values[len(values) // 2]
    distances = np.abs(values[values != median] - median)
    if not len(distances):
        return np.zeros(1)
    below, up_to = (np.searchsorted(values, knots, side) for side in ("left", "right"))
    rank = ndtri((below + up_to) / (2 * len(values)))
    distance = np.arcsinh((knots - median) / np.median(distances)).clip(-5, 5)
    return (rank + distance) / 2


@dataclass(frozen=True, eq=False)
class Dates(Numbers):
    """The moment as a number, and its place on the circle of each of `periods`."""

    periods: np.ndarray
    day_first: bool | None

    @property
    def width(self) -> int:  # type: ignore[override]
        return 1 + 2 * len(self.periods)

    @staticmethod
    def of_column(column: Column) -> "Dates":
        seconds = column.values[~column.empty()]
        # A cycle can be learned only if the dates go round it, and do not all share one phase.
        span = np.ptp(seconds) if len(seconds) else 0
        periods = [period for period in _CYCLES if span >= period and np.ptp(seconds % period)]
        line, day_first = Numbers.fit(seconds, True), column.spelling.day_first
        return Dates(line.knots, line.levels, line.fill, np.array(periods, np.float64), day_first)

    def encode(self, column: Column) -> np.ndarray:
        angles = column.values[:, None] % self.periods / self.periods * (2 * np.pi)
        circles = np.nan_to_num(np.hstack([np.sin(angles), np.cos(angles)]))
        return np.hstack([self.of(column.values), circles])


@dataclass(frozen=True, eq=False)
class Vectors:
    """Standardised with logarithmic tails, or, without a `scale`, as they are."""

    mean: np.ndarray
    scale: np.ndarray | None

    @property
    def width(self) -> int:
        return len(self.mean)

    @staticmethod
    def fit(values: np.ndarray, standardize: bool | None) -> "Vectors":
        values = values[~np.isnan(values[:, 0])]
        if not len(values):
            return Vectors(np.zeros(values.shape[1]), None)
        mean, spread = values.mean(0, np.float64), values.std(0, np.float64)
        scale = standardize
        if scale is None:
            matrix = Features(torch.from_numpy(values))
            scale = scaling(matrix, torch.arange(len(values)), always=False) is not None
        return Vectors(mean, np.where(spread > 0, spread, 1) if scale else None)

    def encode(self, column: Column) -> np.ndarray:
        if column.values.shape[1] != self.width and not column.empty().all():
            raise ValueError(f"its vectors have {column.values.shape[1]} values, not {self.width}.")
        values = np.tile(self.mean, (len(column), 1))
        if (filled := ~column.empty()).any():
            values[filled] = column.values[filled]
        return values if self.scale is None else np.arcsinh((values - self.mean) / self.scale)


@dataclass(frozen=True, eq=False)
class Tokens:
    """A row of unit length over the categories, items or words of a cell. Words are weighted by
    their inverse document frequency. A token outside the vocabulary adds nothing."""

    kind: str
    vocabulary: list[str]
    weights: np.ndarray

    @property
    def width(self) -> int:
        return len(self.vocabulary)

    @staticmethod
    def fit(column: Column, most: int) -> "Tokens":
        cells, places = column.texts()
        uses: Counter[str] = Counter()
        for cell, count in zip(cells, np.bincount(places).tolist(), strict=False):
            if count:
                uses.update(dict.fromkeys(_tokens(column.kind, cell), count))
        least = 1 if len(uses) <= _FEW_TOKENS else 2
        common = sorted((-count, token) for token, count in uses.items() if count >= least)
        counts = -np.array([count for count, _ in common], np.float64)
        # The rare words of a text add little, but a column of many equal groups needs them all.
        needed = int(np.searchsorted(counts.cumsum(), _COVERAGE * counts.sum())) + 1
        counts = counts[: min(max(needed, _ENOUGH_TOKENS), most)]
        vocabulary = [token for _, token in common[: len(counts)]]
        rarity = np.log(len(column) / counts) if column.kind == TEXT else np.zeros_like(counts)
        return Tokens(column.kind, vocabulary, 1 + rarity)

    @cached_property
    def _places(self) -> dict[str, int]:
        """A token is itself if training saw that spelling, and else the commonest one like it."""
        exact = {token: place for place, token in enumerate(self.vocabulary)}
        if self.kind == TEXT:
            return exact
        alike = {_normalized(token): place for token, place in reversed(exact.items())}
        # A data frame may hold True where the file had yes.
        flags = {
            name: place
            for token, place in alike.items()
            if token in FLAGS
            for name in (("1", "true") if FLAGS[token] else ("0", "false"))
        }
        return flags | alike | exact

    def _known(self, cell: str) -> list[int]:
        places, tokens = self._places, _tokens(self.kind, cell)
        if self.kind != TEXT:
            tokens = [token if token in places else _normalized(token) for token in tokens]
        return sorted({places[token] for token in tokens if token in places})

    def encode(self, column: Column) -> Entries:
        cells, places = column.texts()
        known = [self._known(cell) for cell in cells]
        sizes = np.array([len(tokens) for tokens in known])
        tokens = np.array([token for tokens in known for token in tokens], np.int64)
        owners, weights = np.repeat(np.arange(len(cells)), sizes), self.weights[tokens]
        weights = weights / np.sqrt(np.bincount(owners, np.square(weights)))[owners]
        # Each node repeats the entries of its cell.
        counts = sizes[places]
        shifts = (sizes.cumsum() - sizes)[places] - (counts.cumsum() - counts)
        rows = np.repeat(np.arange(len(places)), counts)
        entries = np.arange(len(rows)) + shifts[rows]
        return Entries(rows, tokens[entries], weights.astype(np.float32)[entries])


def _tokens(kind: str, cell: str) -> list[str]:
    if kind == CATEGORY:
        return [cell] if cell else []
    return words_of(cell) if kind == TEXT else items_of(cell)


def _normalized(token: str) -> str:
    """Without what saving or typing it again may change: letter case, Unicode form, runs of spaces,
    invisible marks, curly quotes, dashes, zeros around a number, and the midnight of a date."""
    if not token.isascii():
        token = unicodedata.normalize("NFKC", token).translate(_TYPESET)
        token = "".join(letter for letter in token if unicodedata.category(letter) != "Cf")
    token = " ".join(token.casefold().split()).removesuffix(" 00:00:00")
    if number := re.fullmatch(r"(-?)(\d+)(\.\d*)?", token):
        sign, whole, fraction = number.groups("")
        return sign + (whole.lstrip("0") or "0") + fraction.rstrip("0").rstrip(".")
    return token
