"""Which columns of a table of edges hold the sources, the targets, the weights and the times."""

import re
from collections.abc import Iterator, Sequence
from itertools import combinations, filterfalse, islice, permutations
from typing import Any

import numpy as np

from pyg_sage_ext.io.cells.dates import is_date
from pyg_sage_ext.io.cells.spelling import is_missing
from pyg_sage_ext.io.index import Index
from pyg_sage_ext.io.messages import counted
from pyg_sage_ext.io.names import fold, singulars, usual, words_of
from pyg_sage_ext.io.options import Options, Remembered
from pyg_sage_ext.io.roles import columns
from pyg_sage_ext.io.roles.columns import find, is_fraction, is_number, named, require
from pyg_sage_ext.io.sources.table import Table

Pair = tuple[int, int]
Listed = Sequence[Index | None]  # For each end, its type's ids, if a table lists them.

_OPTIONS = ("source_column", "target_column")
_SIDES = [
    *(("src", "dst"), ("from", "to"), ("source", "target"), ("start", "end")),
    *(("head", "tail"), ("subject", "object"), ("left", "right"), ("first", "second")),
]
_PAIRS = [([a + noun], [b + noun]) for noun in ("id", "node", "") for a, b in _SIDES[:6]]
# Beginnings of words for a node's part in an edge. They do not say what kind of thing it is.
_PARTS = (
    *("parent", "child", "friend", "follow", "neighb", "partner", "contact", "alter", "other"),
    *("send", "receiv", "recipient", "cite", "citing", "citation", "ref", "trust", "link"),
    *("peer", "manager", "who", "orig", "dest", "sink"),
)
_SAMPLE_ROWS, _SAMPLE_COLUMNS, _FEW = 50_000, 12, 10


def named_ends(table: Table, options: Options, titles: Sequence[str] = ()) -> list[int | None]:
    """By an option, or else by the `titles` that an earlier table had, by a type's name or by a
    usual name."""
    names = [getattr(options, option) for option in _OPTIONS]
    ends = [require(table, n, o) if n else None for n, o in zip(names, _OPTIONS, strict=True)]
    types = [columns.type_names(name) for name in (options.source_type, options.target_type)]
    own = [[usual(t)] if usual(t) not in columns.SOURCE + columns.TARGET else [] for t in titles]
    for words in (own or [[], []], types, (columns.SOURCE, columns.TARGET), *_PAIRS):
        found = [named(table, each, set(table.columns) - set(ends)) for each in words]
        if None not in found and all(_are_dates(cells) for cells in _first(table, found)):
            continue  # A period runs from and to, too.
        # One usual name alone is chance: "source" may say where the data is from.
        alone = types[0] != types[1] if words is types else any(names) and words not in _PAIRS
        if alone or (ends == [None, None] and None not in found and found[0] != found[1]):
            ends = [new if old is None else old for old, new in zip(ends, found, strict=True)]
    return ends


def _first(table: Table, wanted: Sequence[Any]) -> list[list[str]]:
    """The first filled cells of each column."""
    sample = table.sample(wanted, slice(200))
    return [list(filterfalse(is_missing, sample[column])) for column in wanted]


def _are_dates(cells: list[str]) -> bool:
    return 2 * sum(map(is_date, cells)) > len(cells)


def _may_be_weights(table: Table, column: int) -> bool:
    """Unless it holds words alone, such as the relations of triples or NetworkX's {}."""
    [cells] = _first(table, [column])
    return not cells or any(cell.lstrip("-+.$")[:1].isdecimal() or is_date(cell) for cell in cells)


def end_columns(table: Table, options: Options, ends: list[int | None], listed: Listed) -> Pair:
    """Completes the `named_ends` by position, where the contents allow no other reading."""
    usable = table.free if len(table.free) > 1 else table.columns
    taken = {*ends, find(table, options.weight_column), find(table, options.time_column)}
    taken |= {named(table, columns.WEIGHT, usable), named(table, ["edgeid"], usable)}
    free = [column for column in usable if column not in taken][:_SAMPLE_COLUMNS]
    if len(free) < ends.count(None) or ends[0] == ends[1] is not None:
        raise ValueError(
            f"{table.origin} needs one column of sources and another of targets, but has "
            f"{table.titles(table.columns)}."
        )
    pair: Any = tuple(ends)
    if None in ends:
        pair = _Candidates(table, options, ends, free, listed).choose()
    if not (options.source_column or options.target_column) and _is_turned(table, options, pair):
        pair = pair[::-1]
    if not options.target_column:
        _refuse_neighbour_lists(table, pair)
    return pair


def _is_turned(table: Table, options: Options, pair: Pair) -> bool:
    """Whether the ends are named after each other's type, as fk_item and :START_ID(Item) may be."""
    nouns = [{*_things(table, end)[-1:]} for end in pair]
    types = [singulars(fold(name or "")) for name in (options.source_type, options.target_type)]
    straight, turned = (any(map(set.intersection, nouns, each)) for each in (types, types[::-1]))
    return turned and not straight


class _Candidates:
    """The ways to fill the open `ends` with `free` columns, judged by the first rows."""

    def __init__(
        self, table: Table, options: Options, ends: list[Any], free: list[int], listed: Listed
    ):
        self.table, self.listed, self.ends = table, listed, ends
        self.one_type = options.source_type == options.target_type
        sample = table.sample([*free, *(c for c in ends if c is not None)], slice(_SAMPLE_ROWS))
        self.cells = {c: [cell.removesuffix(".0") for cell in sample[c]] for c in sample}
        self.ids = {c: set(filterfalse(is_missing, {*cells})) for c, cells in self.cells.items()}
        able = list(filter(self._may_be_ids, free))
        self.free = able if len(able) >= ends.count(None) else free
        self.by_position = next(self._pairs(free))
        # Without names, only a third column of numbers has a usual meaning.
        self.unexplained = not table.names and len(free) > 3 and not options.weight_column
        self.triples = not table.names and len(free) == 3 and not _may_be_weights(table, free[2])

    def _pairs(self, free: list[int]) -> Iterator[Pair]:
        choices = combinations if self.one_type else permutations
        for chosen in map(list, choices(free, self.ends.count(None))):
            source, target = (chosen.pop(0) if end is None else end for end in self.ends)
            yield source, target

    def choose(self) -> Pair:
        table, (first, *others) = self.table, self._pairs(self.free)
        if self._is_matrix(first):
            question = "it may be an adjacency matrix, a format that is not read."
            self._ask(f"{question} Write one edge in each row.", [first])
            return first
        fitting = [pair for pair in others if self._listed_share(pair) > 0.9]
        rivals = [pair for pair in fitting if self._is_rival(pair, first)]
        # Words identify a column, but numbers are among other numbers by chance.
        if self._listed_share(first) < 0.5 and fitting:
            if len(fitting) == 1 and not any(map(self._is_numeric, fitting[0])):
                return fitting[0]
            rivals = fitting
        if not self._shared(first):
            sharing = list(filter(self._shared, rivals))
            if len(sharing) == 1 and first[0] in table.header.usual("id"):  # id,who,whom
                return sharing[0]
            if any(map(self._is_numeric, set(first) - set(self.by_position))):
                rivals.append(self.by_position)  # An id such as 0704.0001 looks like a fraction.
        if rivals or self.unexplained:
            rivals.sort(key=self._shared, reverse=True)
            self._ask("no name says which columns are the ends of an edge.", [first, *rivals[:3]])
        return first

    def _ask(self, question: str, pairs: list[Pair]) -> None:
        readings = {}
        for a, b in (map(self.table.key, pair) for pair in pairs):
            readings[f"edges from {a!r} to {b!r}"] = {"source_column": a, "target_column": b}
        self.table.ask(question, readings)

    def _is_rival(self, pair: Pair, first: Pair) -> bool:
        """Whether `pair` is as likely as the `first` columns."""
        shared, own = self._shared(pair), self._shared(first)
        many = len(self.ids[pair[0]] & self.ids[pair[1]]) >= _FEW
        if many and shared > max(0.2, 3 * own):  # date,payer,payee
            return True
        if self.triples and pair[0] == first[0]:  # ann likes bob
            return len(self.ids[pair[1]]) > 1 and shared >= own
        if self._is_key(first[0]) and pair == tuple(self.free[1:3]):  # txn,payer,payee
            if self.table.names:
                return shared >= own
            # A third column without a name is a weight, unless it is much like ids.
            varied = len(self.ids[pair[1]]) > max(len(self.ids[pair[0]]), _FEW)
            return (many and shared > own) or (varied and not own)
        new = set(pair) - set(first)  # bill,product,customer
        return not own and len(new) == 1 and self._looks_like_ids(*new)

    def _shared(self, pair: Pair) -> float:
        """The share of two columns' ids that are in both. A copy of a column shares none."""
        (one, other), cells = (self.ids[c] for c in pair), [self.cells[c] for c in pair]
        apart = np.mean([a != b for a, b in zip(*cells, strict=True)]) > 0.5
        return len(one & other) / max(len(one | other), 1) if self.one_type and apart else 0

    def _listed_share(self, pair: Pair) -> float:
        """The share of a column's ids that its type's table lists, for the worse of the two."""
        ends = [(self.ids[c], ids) for c, ids in zip(pair, self.listed, strict=True) if ids]
        shares = [sum(map(ids.__contains__, own)) / max(len(own), 1) for own, ids in ends]
        return min(shares, default=1)

    def _may_be_ids(self, column: int) -> bool:
        """Dates and fractions are no ids."""
        cells = self._some(column)
        fractions = any(map(is_fraction, cells)) and self._is_numeric(column)
        return not (fractions or _are_dates(cells))

    def _looks_like_ids(self, column: int) -> bool:
        """By its name, or by words that are many and yet repeat."""
        name = self.table.names[column] if self.table.names else ""
        if {*words_of(name)[-1:]} & {*columns.ID_ENDINGS}:
            return True
        repeats = _FEW < len(self.ids[column]) < 0.9 * len(self.cells[column])
        return repeats and 2 * sum(map(is_number, self.ids[column])) < len(self.ids[column])

    def _is_numeric(self, column: int) -> bool:
        return all(map(is_number, self._some(column)))

    def _some(self, column: int) -> list[str]:
        return list(islice(filterfalse(is_missing, self.cells[column]), 200))

    def _is_key(self, column: int) -> bool:
        return len(self.ids[column]) == len(self.cells[column]) > 1

    def _is_matrix(self, pair: Pair) -> bool:
        rows, width = len(self.table), len(self.table.columns)
        flags = any(self.ids[end] <= {"0", "1"} for end in pair)
        numbers = all(is_number(cells[-1]) for cells in list(self.cells.values())[1:])
        return width > 3 and rows > 4 and (flags or (numbers and width - rows in (0, 1)))


def _refuse_neighbour_lists(table: Table, ends: Pair) -> None:
    """A row for each node, with all its neighbours in one cell."""
    sources, targets = table.sample(ends, slice(1000)).values()
    is_list = re.compile(r"^\[|[,;|]|^\d+ \d").search
    lists = list(filter(is_list, targets))
    keyed = len(set(sources)) == len(sources) and not any(map(is_list, sources))
    if keyed and 2 * len(lists) >= len(targets):
        table.ask(
            f"{lists[0][:60]!r} may be a list of neighbours. An adjacency list is a format that is "
            "not read: write one edge in each row.",
            {"one id in each cell": {"target_column": table.key(ends[1])}},
        )


def check_one_type(table: Table, ends: Pair, source: Any, target: Any, nodes: Index) -> None:
    """User 1 and film 1 must not become one node."""
    things = [_things(table, end) for end in ends]
    for a, b in (*_SIDES, *(side[::-1] for side in _SIDES)):  # But student,subject are two things.
        if a in things[0] and b in things[1]:
            things = [[word for word in each if word not in (a, b)] for each in things]
    alike = any(a[:4] == b[:4] or a in b or b in a for a in things[0] for b in things[1])
    parts = any(word.startswith(_PARTS) for each in things for word in each)
    cause, types = table.two_types, ["row", "column"]
    if all(things) and not (alike or parts):
        cause = f"{table.title(ends[0])} and {table.title(ends[1])} are named for different things"
        types = [each[-1] for each in things]
    if not cause:
        return
    sources, targets = (np.bincount(end, minlength=len(nodes)) > 0 for end in (source, target))
    shared = np.flatnonzero(sources & targets).tolist()
    # A word at both ends is one thing, but any two types may count from 1.
    if shared and all(is_number(nodes.name(node)) for node in shared[:1000]):
        readings = {
            "two types of node": {"source_type": types[0], "target_type": types[1]},
            "one type": {"source_type": "node", "target_type": "node"},
        }
        table.ask(f"{cause}, but the ends have {counted(len(shared), 'id')} in common.", readings)


def _things(table: Table, column: int) -> list[str]:
    """The words of a column's name that may say what its ids stand for."""
    words = words_of(table.names[column]) if table.names else []
    return [word for word in words if word not in (*columns.ID_ENDINGS, "idx", "node")]


def value_columns(table: Table, ends: Pair, options: Options) -> tuple[int | None, int | None]:
    """The columns of the weights and of the times, if there are any."""
    found = {}
    for option in ("weight_column", "time_column"):
        name = getattr(options, option)
        # A model needs no times, and a graph of several relations needs them only in one.
        optional = option == "time_column" and isinstance(name, Remembered)
        found[option] = find(table, name) if optional or not name else require(table, name, option)
        if (column := found[option]) in ends:
            cause = f"{table.title(column)} holds nodes, so it cannot be the `{option}`."
            raise ValueError(f"{table.origin}: {cause}")
    weight, time = found.values()
    if weight is not None or options.weighted is False:
        return weight, time
    rest = [column for column in table.free if column not in (*ends, time)]
    if (weight := named(table, columns.WEIGHT, rest)) is not None:
        return weight, time
    if options.weighted and len(rest) != 1:
        raise ValueError(
            f"{table.origin} must have weights, but has {counted(len(rest), 'column')} beside the "
            "source and the target. Add a column named weight, or give `weight_column`."
        )
    # Under another name a third column is as likely a time or a type.
    if table.names is None and len(rest) == 1 and _may_be_weights(table, rest[0]):
        return rest[0], time
    return rest[0] if options.weighted else None, time


def check_not_times(table: Table, column: int, weight: np.ndarray) -> None:
    """A third column without a name may be years, months, dates, or seconds since some start."""
    steps, middle = np.diff(weight), np.median(weight)
    growing = (steps >= 0).all() and (steps > 0).sum() >= 20
    years = 1800 <= weight.min() <= weight.max() <= 2200
    if middle >= 1e7 or (not (weight % 1).any() and (middle >= 1e5 or growing or years)):
        ask_about_third_column(table, column)


def ask_about_third_column(table: Table, column: int) -> None:
    readings = {
        "times": {"time_column": table.key(column)},
        "weights": {"weighted": True},
        "neither": {"weighted": False},
    }
    cell = table.sample([column], [0])[column][0]
    table.ask(f"{table.title(column)} has no name, and {cell[:60]!r} may be no weight.", readings)
