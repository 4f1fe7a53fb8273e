"""Ids to positions. Positions follow the ids' values, so the order of rows changes nothing."""

import re
import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from itertools import chain, filterfalse, groupby, repeat

import numpy as np

from pyg_sage_ext.io.cells.spelling import text_of
from pyg_sage_ext.io.sources.table import INDEX, Ids, Table

_WHOLE = re.compile(r"-?[0-9]{1,38}").fullmatch
_ROW_NUMBER = re.compile(r"0|[1-9][0-9]{0,17}").fullmatch


def in_order(names: Iterable[str]) -> list[str]:
    """The distinct `names`: whole numbers by value, then the rest by code point."""
    names = [name for name, _ in groupby(sorted(names)) if name]
    return sorted(filter(_WHOLE, names), key=int) + list(filterfalse(_WHOLE, names))


class Index:
    """Without `ids`, an id is its position in decimal digits, and no list of them is ever made."""

    def __init__(self, count: int, ids: Sequence[str] | None = None) -> None:
        self.count, self.ids = count, ids

    @staticmethod
    def of(columns: Iterable[Ids]) -> "Index":
        lists = {id(column.names): column.names for column in columns}  # Two ends may share one.
        ids = in_order(chain(*lists.values()))
        return Index(len(ids), ids)

    def joined(self, other: "Index") -> "Index":
        return Index(len(ids := in_order([*self, *other])), ids)

    @cached_property
    def _places(self) -> dict[str, int]:
        return dict(zip(self.ids or (), range(self.count), strict=False))

    def __len__(self) -> int:
        return self.count

    def __iter__(self) -> Iterator[str]:
        return map(str, range(self.count)) if self.ids is None else iter(self.ids)

    def __contains__(self, name: object) -> bool:
        return self.get(str(name)) >= 0

    def get(self, name: str) -> int:
        if self.ids is not None:
            return self._places.get(name, -1)
        return int(name) if _ROW_NUMBER(name) and int(name) < self.count else -1

    def name(self, position: int) -> str:
        return str(position) if self.ids is None else self.ids[position]

    def positions(self, table: Table, *columns: int) -> list[np.ndarray]:
        """For each column, the position of each row's id, or -1 if it is not here."""
        if self.ids is None and all(c == INDEX or table.is_whole(c) for c in columns):
            numbers = [np.ma.filled(table.cells(c).astype(np.int64), -1) for c in columns]
            return [np.where((n >= 0) & (n < self.count), n, -1) for n in numbers]
        found, out = {}, []
        for names, written, places in table.ids(*columns):
            if id(names) not in found:
                found[id(names)] = self._find(names, written)
            out.append(found[id(names)][places])
        return out

    def _find(self, names: list[str], written: np.ndarray) -> np.ndarray:
        found = map(self._places.get, names, repeat(-1)) if self.ids else map(self.get, names)
        positions = np.fromiter(found, np.int64, len(names))
        for place in np.flatnonzero(positions < 0).tolist():
            # A node may be called NA or 1.0, and our own CSV files keep @ann text as '@ann.
            text = text_of(written[place])
            positions[place] = max(self.get(text), self.get(re.sub(r"^'(?=[-=+@])", "", text)))
        return positions

    def near(self, unknown: str) -> str | None:
        """An id that may be `unknown` in another spelling."""
        return self._loose.get(_loosely(unknown))

    @cached_property
    def _loose(self) -> dict[str, str]:
        return {_loosely(name): name for name in self.ids or ()}

    def hint(self, unknown: str) -> str:
        """Why `unknown` may not be here, as a sentence after a space, or nothing."""
        if self.ids is None:
            return f" Ids are row numbers, 0 to {self.count - 1}, unless `feature_ids` lists them."
        near = self.near(unknown)
        return f" Ids are compared as text: is {near!r} meant?" if near else ""

    def check_lookalikes(self, origin: str) -> None:
        for name in filterfalse(str.isascii, self):
            if (other := as_shown(name)) != name and other in self:
                raise ValueError(
                    f"{origin}: the ids {name!a} and {other!a} look the same, but differ in an "
                    "invisible way. Spell them alike, or list both among the features."
                )

    def check_comments(self, table: Table) -> None:
        """Refuses a line that was skipped as a comment, but starts with the id of a node."""
        for row, line in table.comments.items():
            if (first := line.split(table.delimiter)[0].strip()) in self:
                raise ValueError(
                    f"{table.origin}, row {row}: this may be a comment, or a row about the node "
                    f"{first!r}. Remove it, or put the id in double quotes."
                )


def as_shown(name: str) -> str:
    """Without the differences that no screen shows."""
    return unicodedata.normalize("NFC", name).replace("\u00a0", " ").replace("\u200b", "")


def _loosely(name: str) -> str:
    """An id without what typing or saving it again may change."""
    name = unicodedata.normalize("NFKC", name).casefold()
    if number := re.fullmatch(r"(-?\d+)(\.0*)?", name):
        return number[1].lstrip("0")
    return re.sub(r"[\W_]", "", name) or name


def first_of_each(keys: np.ndarray, values: np.ndarray | None) -> tuple[np.ndarray, int | None]:
    """Where each distinct key first occurs, by key; and a row, if any, whose values differ from
    those of an earlier row with its key."""
    _, first, places = np.unique(keys, return_index=True, return_inverse=True)
    if values is None or len(first) == len(keys):
        return first, None
    differ = (values != values[first[places]]).reshape(len(keys), -1).any(1)
    return first, int(differ.argmax()) if differ.any() else None
