"""Which kind a column has, from its distinct cells. docs/columns.md gives the rules."""

from zlib import crc32

import numpy as np

from pyg_sage_ext.graph.column import CATEGORY, DATE, LIST, TEXT, VECTOR
from pyg_sage_ext.io.cells.dates import is_date
from pyg_sage_ext.io.cells.lists import (
    is_bracketed,
    items_of,
    looks_like_vector,
    vector_of,
    words_of,
)
from pyg_sage_ext.io.cells.numbers import Numerals
from pyg_sage_ext.io.cells.spelling import is_missing

_FEW = 20  # So many distinct values lose nothing as categories.
_MOST_UNITS = 10
SAMPLE = 2000  # distinct cells


def holds_numbers(numerals: Numerals, counts: np.ndarray) -> bool:
    """Numbers, or yes and no. `counts` says how many rows hold each cell."""
    flags, units = set(numerals.flags.values()), set(numerals.units.values())
    numbers, judged = numerals.is_number, ~numerals.missing
    judged[list(numerals.flags)] = False
    if not judged.any():
        # Two letters for one answer are codes for different things, and NA alone may be a region.
        codes = {"t", "y"} <= flags or {"f", "n"} <= flags
        return not codes and (bool(flags) or len(counts) == 1)
    if len(units) == 1 and len(numerals.units) == judged.sum():
        return True
    like_units = len(units) == 1 or (len(units) <= _MOST_UNITS and " " not in "".join(units))
    if len(numerals.units) <= _FEW or not like_units:
        numbers[list(numerals.units)] = False  # 4G and 720p are names, and 12 Elm Road is text.
    return _mostly(numbers[judged], counts[judged])


def sampled(texts: list[str]) -> list[int]:
    """The places of some cells that are not missing. The order of rows does not change which."""
    hashes = np.array([crc32(text.encode(errors="replace")) for text in texts])
    chosen = np.argsort(hashes)[:SAMPLE].tolist()
    return [place for place in chosen if not is_missing(texts[place])]


def other_kind(texts: list[str], counts: np.ndarray) -> str:
    """From a sample of a column that does not hold numbers."""
    if not texts:
        return CATEGORY
    vectors = [vector for text in texts if (vector := vector_of(text)) is not None]
    if len(vectors) == len(texts):
        # A single number is a list only in brackets.
        several = any(len(vector) > 1 for vector in vectors) or all(map(is_bracketed, texts))
        if several and are_vectors(vectors, any("|" in text or "{" in text for text in texts)):
            return VECTOR
    elif _mostly(np.array([looks_like_vector(text) for text in texts]), counts):
        return VECTOR
    if _mostly(np.array([is_date(text) for text in texts]), counts):
        return DATE
    words = np.array([len(words_of(text)) for text in texts])
    lists = np.array(["|" in text or is_bracketed(text) for text in texts])
    if max(lists.mean(), np.average(lists, weights=counts)) >= 0.05:
        items = np.array([max(len(items_of(text)), 1) for text in texts])
        if (words / items).mean() <= 3:
            return LIST
    # A category that occurs once teaches nothing, but its words may.
    seldom_repeats = len(counts) > 0.75 * counts.sum() or _mostly_many(counts == 1)
    return TEXT if words.mean() > (1.5 if seldom_repeats else 3) else CATEGORY


def _mostly(fits: np.ndarray, counts: np.ndarray) -> bool:
    """Half of the rows, or half of many distinct cells: a mark such as Unknown may fill most rows,
    and must not turn the amounts in the others into categories."""
    return 2 * counts[fits].sum() >= counts.sum() or _mostly_many(fits)


def _mostly_many(fits: np.ndarray) -> bool:
    return fits.sum() > max(_FEW, len(fits) / 2)


def are_vectors(vectors: list[np.ndarray], like_lists: bool) -> bool:
    """Lists of numbers are vectors or lists of ids. Ids are whole, and a list names each once.
    `like_lists` says that they were written with bars or braces, as vectors seldom are."""
    fractions = any((vector % 1).any() for vector in vectors)
    if len({len(vector) for vector in vectors}) > 1:
        return fractions and not like_lists
    matrix = np.array(vectors)
    if fractions or _rows_with_repeats(matrix):
        return True
    # If the elements were unrelated, as they are after this shuffle, some rows would have repeats.
    shuffled = np.random.default_rng(0).permuted(np.tile(matrix, (10, 1)), axis=0)
    return not like_lists and (matrix.shape[1] < 3 or _rows_with_repeats(shuffled) < 50)


def _rows_with_repeats(matrix: np.ndarray) -> int:
    return int((np.diff(np.sort(matrix, axis=1), axis=1) == 0).any(1).sum())
