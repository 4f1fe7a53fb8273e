"""A user's table, whatever its format was, with what the reader has decided and asked about it."""

import copy
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from pyg_sage_ext.io.cells.ids import read_ids
from pyg_sage_ext.io.cells.spelling import CellError, Spelling, distinct, text_of
from pyg_sage_ext.io.messages import advice, quoted
from pyg_sage_ext.io.names import Names
from pyg_sage_ext.io.options import Options
from pyg_sage_ext.io.sources.stores import Relation, Store

INDEX = -1  # Stands for a column: the rows' own numbers.
_CELLS_AT_ONCE = 1 << 21


class Ids(NamedTuple):
    """Ids ("" is none), the cells that they were written as, and each row's place among them."""

    names: list[str]
    written: np.ndarray
    places: np.ndarray


@dataclass(eq=False)
class Table:
    """A column is known by its place in `store`. A row is known by its place in `rows`, and
    messages give it the number that a spreadsheet shows."""

    origin: str
    role: str  # "edges", "features", "labels" or "ids"
    store: Store
    names: list[str] | None = None
    spelling: Spelling = field(default_factory=Spelling)
    first_row: int = 1  # The number of the store's first row.
    delimiter: str = ""  # Of a text table.
    comments: dict[int, str] = field(default_factory=dict)  # By the number of their row.
    id_column: int = INDEX  # Of features or labels, once it is found.
    lacks_ids: bool = False  # As an array of labels does.
    saved_index: list[int] = field(default_factory=list)  # The columns of a pandas index of ids.
    index: np.ndarray | None = None  # The rows' own numbers, unless they count from 0.
    two_types: str | None = None  # What in the file says that it joins two types of node.
    notes: list[str] = field(default_factory=list)  # What was decided, for the summary.
    questions: list[str] = field(default_factory=list)  # Any of them refuses the table.
    numbers: np.ndarray | None = None  # Of the store's rows, unless they count up from the first.

    def __post_init__(self) -> None:
        self.columns = list(range(len(self.store.types)))  # Those in use.
        self.rows = np.arange(self.store.count)
        self._ids: dict[tuple[int, ...], list[Ids]] = {}

    def __len__(self) -> int:
        return len(self.rows)

    @property
    def is_array(self) -> bool:
        return self.names is None and not isinstance(self.store, Relation)

    @cached_property
    def header(self) -> Names:
        return Names(self.names or ())

    @cached_property
    def free(self) -> list[int]:
        """The columns that have no role yet. Those of pandas' or R's row numbers never get one."""
        names, numbers = self.names, re.compile(r"|Unnamed: \d+|__index_level_\d+__").fullmatch
        return [column for column in self.columns if not (names and numbers(names[column]))]

    def take(self, columns: Iterable[int]) -> None:
        taken = set(columns)
        self.free[:] = [column for column in self.free if column not in taken]

    def seen_as(self, role: str, options: Options) -> "Table":
        """In a second role. The two share their free columns, notes and questions."""
        other = copy.copy(self)
        other.role, other.spelling = role, replace(self.spelling, missing=options.marks(role))
        return other

    def drop(self, rows: np.ndarray) -> None:
        """Leaves out the rows of a mask."""
        if rows.any():
            self.rows, self._ids = self.rows[~rows], {}

    def cells(self, column: int) -> np.ndarray:
        if column == INDEX:
            return self.rows if self.index is None else self.index[self.rows]
        return self.store.fetch([column])[0][self.rows]

    def each(self, columns: Sequence[int], rows: Any = slice(None)) -> Iterator[np.ndarray]:
        """The cells of many columns in some `rows`. Only a batch of them is in memory at a time."""
        wanted = self.rows[rows]
        limit = int(wanted.max(initial=0)) + 1
        for start in range(0, len(columns), step := max(_CELLS_AT_ONCE // limit, 1)):
            yield from (c[wanted] for c in self.store.fetch(columns[start : start + step], limit))

    def sample(self, columns: Sequence[int], rows: Any) -> dict[int, list[str]]:
        cells = self.each(columns, rows)
        return {column: [*map(text_of, next(cells))] for column in columns}

    def texts(self, column: int) -> tuple[list[str], np.ndarray]:
        """The distinct cells as text, of which the first is empty, and each row's place."""
        return distinct(self.cells(column), self.spelling)

    def ids(self, *columns: int) -> list[Ids]:
        """The ids in each column. Columns that hold one type of node are best read together."""
        if columns not in self._ids:
            if len({self.store.types[column] for column in columns}) > 1:
                return [self.ids(column)[0] for column in columns]
            self._ids[columns] = self._read_ids(columns)
        return self._ids[columns]

    def _read_ids(self, columns: tuple[int, ...]) -> list[Ids]:
        if columns == (INDEX,):
            cells, places = self.cells(INDEX), np.arange(len(self))[None]
        else:
            if lists := [column for column in columns if self.is_list(column)]:
                raise ValueError(f"{self.origin}: {self.title(lists[0])} holds lists, not ids.")
            cells, places = self.store.factorize(columns)
            places, used = places.take(self.rows, axis=1), np.zeros(len(cells), bool)
            used[places] = True
            cells = np.where(used, cells, cells[places[0, 0]])  # A header's cells are no ids.
        try:  # A node's own row needs its id, so the marks of `missing` are for the other cells.
            names = read_ids(cells, self.spelling if self.role == "edges" else Spelling())
        except CellError as error:
            [fault] = error.faults
            row, column = np.argwhere(cells[places.T] == cells[fault.index])[0]
            raise self.error(row, fault.describe(self.title(columns[column]))) from None
        return [Ids(names, cells, each) for each in places]

    def parsed(self, column: int, read: Callable[..., np.ndarray], wanted: str = "") -> np.ndarray:
        """What `read_numbers` or `read_times` makes of a column. No cell is empty if it is `wanted`
        to be something."""
        with self.naming_faults({"": column}):
            values = read(self.cells(column), self.spelling)
        if wanted:
            self.refuse(np.isnan(values), column, f"but must be {wanted}.")
        return values

    @contextmanager
    def naming_faults(self, columns: Mapping[str, int]) -> Iterator[None]:
        """Refuses the cells that the parser finds fault with, by their rows and `columns`."""
        try:
            yield
        except CellError as error:
            for fault in error.faults:
                column = columns[fault.column]
                # The parser knows a column by the name that it was given, and the user by its key.
                key = self.key(column)
                readings = {
                    reading: {k: key if v == fault.column else v for k, v in given.items()}
                    for reading, given in fault.readings.items()
                }
                self.ask(fault.describe(self.title(column)), readings, fault.index)
            raise ValueError("\n".join(self.questions)) from None

    def is_list(self, column: int) -> bool:
        return self.store.types[column].endswith("]")

    def is_whole(self, column: int) -> bool:
        return bool(re.fullmatch(r"(?i)u?(tiny|small|big)?int(eger|\d*)", self.store.types[column]))

    def key(self, column: int) -> str | int:
        """What an option would call a column."""
        name = self.names[column] if self.names else ""
        return name if name and self.header.find(name) == [column] else column + 1

    def title(self, column: int) -> str:
        return "the rows' own numbers" if column == INDEX else f"column {self.key(column)!r}"

    def titles(self, columns: Sequence[int]) -> str:
        return quoted([self.key(column) for column in columns])

    def number(self, row: int) -> int:
        place = int(self.rows[row])
        return self.first_row + place if self.numbers is None else int(self.numbers[place])

    def error(self, row: Any, message: str) -> ValueError:
        return ValueError(f"{self.origin}, row {self.number(row)}: {message}")

    def refuse(self, rows: Any, column: int, problem: str) -> None:
        """Raises an error about the cell of the first of a mask of rows, if there is one."""
        if rows.any():
            cell = text_of(self.cells(column)[row := int(rows.argmax())])
            raise self.error(row, f"{self.title(column)} holds {cell[:60]!r}, {problem}")

    def note(self, message: str) -> None:
        self.notes.append(f"{self.origin}: {message}")

    def ask(self, question: str, readings: Mapping[str, Any], row: int | None = None) -> None:
        """`readings` maps each possible answer to the keywords that give it. The reader goes on
        with one of them, so that one refusal holds all that is open."""
        place = ": " if row is None else f", row {self.number(row)}: "
        self.questions.append(f"{self.origin}{place}{question}{advice(readings)}")


@contextmanager
def refusing(tables: list[Table], spell: Callable[[str], str] = str) -> Iterator[None]:
    """Raises the questions about `tables` in one error, also in place of an error that followed
    them: that may come from the reading with which the reader went on."""
    try:
        yield
    except ValueError:
        if not any(table.questions for table in tables):
            raise
    if questions := dict.fromkeys(question for table in tables for question in table.questions):
        raise ValueError(spell("\n".join(questions)))
