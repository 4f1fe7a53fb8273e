"""A column of a table before it is encoded."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from pyg_sage_ext.io.cells.spelling import EMPTY_MARKS, Spelling, distinct

NUMBER, YES_NO, DATE, VECTOR = "number", "yes/no", "date", "vector"
CATEGORY, TEXT, LIST = "category", "text", "list"
NUMERIC = (NUMBER, YES_NO)


class Written(NamedTuple):
    """The cells that a column's values were read from. A model may know them as another kind, in
    which 1.1 and 1.10 differ. One string takes a fraction of the memory of a list of them."""

    joined: str
    places: np.ndarray

    @staticmethod
    def of(texts: list[str], places: np.ndarray) -> "Written":
        return Written("\0".join(texts), places.astype(np.min_scalar_type(len(texts))))


@dataclass(frozen=True, eq=False, repr=False)
class Column:
    """A cell for each row. Numbers, vectors and dates (in seconds since 1970) are `values`, with
    NaN for an empty cell. If there are `cells`, these are the distinct texts, of which the first is
    empty, and `values` are places among them."""

    kind: str
    values: np.ndarray
    cells: list[str] | None = None
    spelling: Spelling = Spelling()  # noqa: RUF009
    written: Written | None = None

    def __len__(self) -> int:
        return len(self.values)

    def __repr__(self) -> str:
        return f"{self.kind}{list(self.values.shape)}"

    def take(self, rows: np.ndarray) -> "Column":
        written = self.written and self.written._replace(places=self.written.places[rows])
        return replace(self, values=self.values[rows], written=written)

    def placed(self, positions: np.ndarray, count: int) -> "Column":
        """`count` cells: these at `positions`, and empty ones elsewhere."""

        def spread(values: np.ndarray, empty: float) -> np.ndarray:
            out = np.full((count, *values.shape[1:]), empty, values.dtype)
            out[positions] = values
            return out

        written = self.written and self.written._replace(places=spread(self.written.places, 0))
        values = spread(self.values, np.nan if self.cells is None else 0)
        return replace(self, values=values, written=written)

    def empty(self) -> np.ndarray:
        """Which rows have no value."""
        if self.cells is None:
            return np.isnan(self.values if self.values.ndim == 1 else self.values[:, 0])
        return np.array([cell.lower() in EMPTY_MARKS for cell in self.cells])[self.values]

    def texts(self) -> tuple[list[str], np.ndarray]:
        """The distinct cells as they were written, and each row's place among them."""
        if self.cells is not None:
            return self.cells, self.values
        if self.written:
            return self.written.joined.split("\0"), self.written.places
        values = self.values
        if self.kind == DATE:
            values = np.round(values * 1e6).astype("datetime64[us]")
        missing = np.broadcast_to(self.empty(), values.T.shape).T
        return distinct(np.ma.array(values, mask=missing), Spelling())

    def as_written(self) -> np.ndarray:
        """The text of each row."""
        texts, places = self.texts()
        return np.array(texts, object)[places]


def unnamed(count: int) -> list[str]:
    """Names for the features of a table without a header."""
    return [f"#{number}" for number in range(1, count + 1)]
