"""The cells of a table into `Column`s, or one error about all the columns that are in doubt."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import compress
from typing import Any

import numpy as np

from pyg_sage_ext.graph.column import DATE, LIST, NUMBER, NUMERIC, VECTOR, YES_NO, Column, Written
from pyg_sage_ext.io.cells.dates import date_readings, is_date, moment_seconds, shown_order
from pyg_sage_ext.io.cells.kinds import SAMPLE, are_vectors, holds_numbers, other_kind, sampled
from pyg_sage_ext.io.cells.lists import vector_of
from pyg_sage_ext.io.cells.numbers import LARGEST, Numerals, plain_number, separates_thousands
from pyg_sage_ext.io.cells.spelling import (
    CellError,
    Cells,
    Fault,
    Spelling,
    distinct,
    is_missing,
    texts_of,
)

_OTHER_KINDS = {"categories": "categorical", "text": "text", "no such feature": "ignore_columns"}


def read_columns(
    table: Mapping[str, Cells] | Iterable[tuple[str, Cells]],
    spelling: Spelling,
    kinds: Mapping[str, str | None] | None = None,
    settled: bool = False,
) -> dict[str, Column]:
    """Each column as the kind that `kinds` states for it, or else as the kind that its cells show.
    All columns share one decimal mark. Pairs of name and cells are taken one at a time. If the
    kinds are `settled`, an error offers no other kind as a way out.

    Dates whose order of day and month is unclear stay text, since a model may know the order."""
    found: dict[str, Any] = {}
    faults: dict[str, Fault] = {}
    for name, cells in table.items() if isinstance(table, Mapping) else table:
        found[name] = None  # Faults are listed in the order of the columns.
        with _collected(faults):
            found[name] = _read(name, cells, spelling, (kinds or {}).get(name))
    numeric = [column for column in found.values() if isinstance(column, _Texts)]
    decimal = spelling.decimal
    with _collected(faults):
        decimal = decimal or _decimal_mark(numeric, spelling.comma_locale)
    for texts in numeric:
        # Where the table's mark is in doubt, the column's own still finds its other faults.
        mark = decimal or ("," if texts.numerals.needing(",").any() else None)
        with _collected(faults):
            found[texts.name] = texts.as_numbers(replace(spelling, decimal=mark))
    if faults:
        listed = [faults[name] for name in found if name in faults]
        raise CellError([*map(_without_other_kinds, listed)] if settled else listed)
    return found


def read_numbers(cells: Cells, spelling: Spelling, name: str = "") -> np.ndarray:
    """Weights, amounts or other values in float64, with NaN for a missing cell."""
    return read_column(cells, spelling, name, NUMBER).values.astype(np.float64, copy=False)


def read_times(cells: Cells, spelling: Spelling, name: str = "") -> np.ndarray:
    """Numbers as they are, or dates as seconds since 1970, with NaN for a missing cell."""
    chunks = (distinct(cells[row : row + 100], spelling)[0] for row in range(0, len(cells), 100))
    first = next((texts for texts in chunks if not all(map(is_missing, texts))), [])
    kind = DATE if any(map(is_date, first)) else NUMBER
    return read_column(cells, spelling, name, kind).values.astype(np.float64, copy=False)


def read_column(cells: Cells, spelling: Spelling, name: str, kind: str) -> Column:
    """A column that must be of this `kind`."""
    column = read_columns({name: cells}, spelling, {name: kind}, settled=True)[name]
    if kind == DATE and column.cells is not None:
        seconds = date_readings(column.cells)
        problem = (
            "which may start with the day or with the month, and no other date shows which. "
            "Write the dates as year-month-day, such as 2024-01-31"
        )
        texts = _Texts(name, column.cells, column.values)
        raise CellError([texts.fault(np.abs(seconds[:, 0] - seconds[:, 1]) > 0, problem, {})])
    return column


def _read(name: str, cells: Cells, spelling: Spelling, kind: str | None) -> "Column | _Texts":
    """Numbers in text stay `_Texts`, until all columns have had their say on the decimal mark."""
    if kind in (None, VECTOR) and not _is_typed(cells):
        cells, kind = _lists(cells, kind)
    if (column := _typed(cells, spelling, kind)) is not None:
        return column
    head = [""] if _is_typed(cells) else distinct(cells[:SAMPLE], spelling)[0]
    if kind in (None, *NUMERIC) and Numerals.of(head).is_number.sum() > SAMPLE / 2:
        # Among numbers that seldom repeat, finding the distinct ones would take most of the time.
        texts = _Texts(name, texts_of(cells, spelling), np.arange(1, len(cells) + 1))
        if kind or not (texts.numerals.units or 2 * texts.numerals.is_number.sum() < len(cells)):
            return texts
    texts = _Texts(name, *distinct(cells, spelling))
    if kind is None:
        counts, sample = np.bincount(texts.places, minlength=1), sampled(texts.texts)
        some = [texts.texts[place] for place in sample]
        words = len(texts.texts) > SAMPLE and Numerals.of(some).is_number.mean() < 0.1
        numeric = not words and holds_numbers(texts.numerals, counts)
        kind = NUMBER if numeric else other_kind(some, counts[sample])
    if kind in NUMERIC:
        return texts
    if kind == DATE:
        return texts.as_dates(spelling)
    if kind == VECTOR:
        return texts.as_vectors(spelling)
    return Column(kind, texts.places, texts.texts, Spelling(missing=spelling.missing))


def _is_typed(cells: Cells) -> bool:
    return isinstance(cells, np.ndarray) and cells.dtype.kind not in "OUT"


def _typed(cells: Cells, spelling: Spelling, kind: str | None) -> Column | None:
    """An array whose type fits `kind` needs no parser."""
    if not isinstance(cells, np.ndarray):
        return None
    kept, typecode = Spelling(missing=spelling.missing), cells.dtype.kind
    if typecode == "M" and kind in (None, DATE):
        seconds = moment_seconds(np.ma.filled(cells, np.datetime64("NaT")))
        return Column(DATE, seconds, spelling=kept)
    fitting = VECTOR if cells.ndim > 1 else YES_NO if typecode == "b" else NUMBER
    if typecode not in "biuf" or kind not in (None, *(NUMERIC if cells.ndim == 1 else [VECTOR])):
        return None
    short = cells.ndim > 1 or cells.dtype == np.float32
    with np.errstate(over="ignore"):
        values = np.ma.filled(cells.astype(np.float32 if short else np.float64), np.nan)
    if cells.ndim == 1:
        marks = np.array([plain_number(str(mark)) for mark in spelling.missing], values.dtype)
        values[np.isin(values, marks)] = np.nan
    elif (np.isnan(values) != np.isnan(values[:, :1])).any():
        return None
    # The way through text refuses infinity, and keeps the digits that float64 would lose.
    exact = not (np.abs(values) > (LARGEST if typecode == "f" else 2**53)).any()
    return Column(fitting, values, spelling=kept) if exact else None


def _lists(cells: Cells, kind: str | None) -> tuple[Cells, str | None]:
    """Python lists as a matrix if they are vectors, and their kind."""
    rows = cells.tolist() if isinstance(cells, np.ndarray) else cells
    types = {each for each in set(map(type, rows)) if issubclass(each, list | tuple | np.ndarray)}
    if not types:
        return cells, kind
    filled = {place: row for place, row in enumerate(rows) if type(row) in types and len(row)}
    try:
        sample = [np.asarray(row) for row in [*filled.values()][:: len(filled) // SAMPLE + 1]]
        numeric = sample and all(row.dtype.kind in "iuf" and row.ndim == 1 for row in sample)
    except ValueError:  # Lists of lists.
        numeric = False
    if not numeric or not (kind or are_vectors(sample, like_lists=False)):
        return cells, kind or LIST
    large = any(row.dtype.kind != "f" and np.abs(row).max() > 2**24 for row in sample)
    if large or len(set(map(len, filled.values()))) > 1:
        return cells, VECTOR  # The way through text keeps all digits, and finds a row to blame.
    matrix = np.full((len(rows), len(sample[0])), np.nan, np.float32)
    for place, row in filled.items():
        matrix[place] = np.ma.filled(np.asanyarray(row, np.float32), np.nan)
    return matrix, VECTOR


def _decimal_mark(columns: list["_Texts"], comma_locale: bool) -> str | None:
    """The mark that some cell shows, if any. Refuses a cell that it leaves in doubt."""
    shown = {m: c for c in columns[::-1] for m in ".," if c.numerals.needing(m).any()}
    if len(shown) == 2:
        point, comma = (shown[m].fault(shown[m].numerals.needing(m), "", {}) for m in ".,")
        problem = (
            f"with a decimal comma, but column {point.column!r} holds {point.cell[:60]!r}, with a "
            "decimal point. Use one of them throughout"
        )
        raise CellError([comma._replace(problem=problem, readings=_other_kinds(comma.column))])
    mark = next(iter(shown), None)
    if mark and any(separates_thousands(c.texts, c.numerals, mark) for c in columns):
        return mark
    problem = "which may have a decimal mark or a thousands separator"
    readings = {"a decimal point": {"decimal": "."}, "a decimal comma": {"decimal": ","}}
    # Beside decimal commas, 1.234 is as likely a cell from elsewhere as a thousand.
    points, commas = mark == "," or (comma_locale and not mark), mark != ","
    for column in columns:
        # The larger reading takes the cell's mark for a thousands separator.
        excess = np.abs(column.numerals.point) - np.abs(column.numerals.comma)
        if (unclear := ((excess > 0) & commas) | ((excess < 0) & points)).any():
            raise CellError([column.fault(unclear, problem, readings)])
    return mark


@contextmanager
def _collected(faults: dict[str, Fault]) -> Iterator[None]:
    try:
        yield
    except CellError as error:
        faults.setdefault(error.faults[0].column, error.faults[0])


def _other_kinds(name: str) -> dict[str, dict[str, Any]]:
    return {reading: {option: name} for reading, option in _OTHER_KINDS.items()}


def _without_other_kinds(fault: Fault) -> Fault:
    kept = {k: given for k, given in fault.readings.items() if k not in _OTHER_KINDS}
    return fault._replace(readings=kept)


@dataclass
class _Texts:
    """A column's distinct cells, and each row's place among them."""

    name: str
    texts: list[str]
    places: np.ndarray

    @cached_property
    def numerals(self) -> Numerals:
        return Numerals.of(self.texts)

    def fault(self, cells: np.ndarray, problem: str, readings: Mapping[str, Any]) -> Fault:
        """About the first row that holds one of these `cells`."""
        index = int(cells[self.places].argmax())
        return Fault(self.name, index, self.texts[self.places[index]], problem, readings)

    def require(self, fits: np.ndarray, wanted: str, spelling: Spelling) -> None:
        wrong = np.zeros_like(fits)
        wrong[~fits] = [not is_missing(self.texts[place]) for place in np.flatnonzero(~fits)]
        if wrong.any():
            marks = [*spelling.missing, *dict.fromkeys(compress(self.texts, wrong))]
            few = len(marks) <= 5 and max(map(len, map(str, marks))) <= 60
            readings = {"an empty cell": {"missing": marks}} if few else {}
            readings |= _other_kinds(self.name)
            raise CellError([self.fault(wrong, f"but must be {wanted}", readings)])

    def as_numbers(self, spelling: Spelling) -> Column:
        numerals = self.numerals
        values, numbers = numerals.values(spelling.decimal), numerals.is_number
        fits = ~np.isnan(values)
        if not np.isin(values[numbers], (0, 1)).all():
            # Among amounts, an F or a "yes" is a word. A spreadsheet does count TRUE as 1.
            fits[[p for p, flag in numerals.flags.items() if flag not in ("true", "false")]] = False
        unit = ""
        if numerals.units:
            units = np.array([numerals.units.get(place, "") for place in range(len(values))])
            [(unit, _)] = Counter(units[numbers].tolist()).most_common(1)
            fits &= units == unit
        self.require(fits, f"a number in {unit!r}" if unit else "a finite number", spelling)
        values[np.isin(values, [plain_number(str(mark)) for mark in spelling.missing])] = np.nan
        kind = YES_NO if numerals.flags and not numbers.any() else NUMBER
        return self._column(kind, values, replace(spelling, unit=unit, day_first=None))

    def as_dates(self, spelling: Spelling) -> Column:
        readings = date_readings(self.texts)
        shown = shown_order(readings)
        order = spelling.day_first if shown is None else shown
        seconds = readings[:, int(bool(order))]
        self.require(~np.isnan(seconds), "a date such as 2024-01-31", spelling)
        kept = Spelling(missing=spelling.missing, day_first=order)
        if order is None and (np.abs(readings[:, 0] - readings[:, 1]) > 0).any():
            return Column(DATE, self.places, self.texts, kept)
        return self._column(DATE, seconds, kept)

    def as_vectors(self, spelling: Spelling) -> Column:
        vectors = [vector_of(text) for text in self.texts]
        sizes = np.array([0 if vector is None else len(vector) for vector in vectors])
        size = int(np.bincount(sizes[self.places], minlength=2)[1:].argmax()) + 1
        self.require(sizes == size, f"a vector of {size} finite numbers", spelling)
        values = np.full((len(vectors), size), np.nan, np.float32)
        for place in np.flatnonzero(sizes).tolist():
            values[place] = vectors[place]
        return self._column(VECTOR, values, Spelling(missing=spelling.missing))

    def _column(self, kind: str, values: np.ndarray, spelling: Spelling) -> Column:
        written = Written.of(self.texts, self.places)
        return Column(kind, values[self.places], None, spelling, written)
