"""The kind of each column of a wide table, and its cells as a `Column`."""

import re
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace

import numpy as np

from pyg_sage_ext.io.cells import (
    BLANKS,
    CATEGORY,
    DATE,
    LIST,
    MARKS,
    NO,
    NUMBER,
    NUMERIC,
    TEXT,
    UNITS,
    VECTOR,
    YES,
    YES_NO,
    Column,
    is_bracketed,
    is_gap,
    items_of,
    twins,
    words_of,
)
from pyg_sage_ext.io.dates import date_seconds, is_date
from pyg_sage_ext.io.messages import counted
from pyg_sage_ext.io.numbers import parse_numbers
from pyg_sage_ext.io.sources.database import literal
from pyg_sage_ext.io.sources.table import Table

_COLUMNS_AT_ONCE = 128
_NUMBER_TYPES = r"U?(TINY|SMALL|BIG|HUGE)INT|U?INTEGER|FLOAT|DOUBLE|DECIMAL\(.*\)"
_SPACES = " \u00a0\u202f"
_UNIT = rf"^([-+\x{{2212}}]?)[{UNITS}][{_SPACES}]?|[{_SPACES}]?[{UNITS}]$"
_DIGITS = (
    r"\d*[.,]?\d+|\d{1,3}"
    + rf"(([,'\x{{2019}}{_SPACES}]\d{{3}})+(\.\d*)?|([.{_SPACES}]\d{{3}})+(,\d*)?)"
)
_WRITTEN = rf"[-+\x{{2212}}]?({_DIGITS})([eE][-+]?\d+)?"
_PART = r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?"
_PARTS = "|".join(rf"({mark}{_PART})+" for mark in (r"\s*,\s*", r"\s*;\s*", r"\s*\|\s*", r"\s+"))
_OPENING = r"(tensor|array)?[\[({]+\s*"
_VECTOR = rf"\[\s*{_PART}\s*\]|({_OPENING})?{_PART}({_PARTS})\s*[\])}}]*"
# Fractions in brackets or in a row, with a point or a comma, whether or not they can be read.
_NEARLY_VECTOR = (
    rf"^({_OPENING}([\w.]+\()?-?\d*\.\d|-?\d+\.\d+[,; ]+-?\d+\.\d|-?\d+,\d+[;| ]+-?\d+,\d)"
)
_LETTERS = [word for word in YES + NO if len(word) == 1]
_SAMPLE = 5000  # distinct cells


@dataclass
class ColumnReader:
    """Reads the columns of `kinds`, and chooses the kind of those that have None."""

    table: Table
    kinds: Mapping[int, str | None]
    decimal: str | None
    strays: dict[int, tuple[int, str]] = field(default_factory=dict)  # Index, and what is wanted.

    def read(self) -> dict[int, Column]:
        sorts = count_sorts(self.table, [c for c, k in self.kinds.items() if k in (None, *NUMERIC)])
        numeric = {c: sorts[c] for c in sorts if self.kinds[c] or _holds_numbers(sorts[c])}
        found = self._numbers(numeric)
        found |= {c: self._other(c, kind) for c, kind in self.kinds.items() if c not in found}
        self._refuse_strays()
        return {column: found[column] for column in self.kinds}

    def _numbers(self, sorts: dict[int, Counter[str]]) -> dict[int, Column]:
        table = self.table
        # Most columns hold nothing but numbers and empty cells, and need no second look.
        untidy = [c for c in sorts if set(sorts[c]) - {"number", "empty"} or table.is_list(c)]
        tidy = replace(table, types=list(table.types))
        if untidy:
            cells = ", ".join(f"{_tidied(table, column)} AS c{column}" for column in untidy)
            tidy.relation = f"(SELECT * REPLACE ({cells}) FROM {table.relation})"
        for column in untidy:
            tidy.types[column] = "VARCHAR"
        matrix = parse_numbers(tidy, list(sorts), self.decimal)
        found = {}
        for (column, sort), values in zip(sorts.items(), matrix.T, strict=True):
            if sort["unit"]:
                values[table.cells(f"ends_with({table.text(column)}, '%')")] /= 100
            bad = ~(np.abs(values) <= np.finfo(np.float32).max)
            if bad.sum() > sort["empty"] + sort["blank"] + sort["mark"]:
                bad &= ~table.cells(_among(table, column, BLANKS + MARKS))
                self.strays[column] = int(bad.argmax()), "a finite number"
            elif sort["number"] and _flags(sort) and not np.isin(values[~bad], (0, 1)).all():
                # Among amounts, an F or a "yes" is a word. A spreadsheet does count TRUE as 1.
                if (words := table.cells(_among(table, column, YES[1:] + NO[1:]))).any():
                    self.strays[column] = int(words.argmax()), "a finite number"
            elif sort["mark"]:
                _, mark = table.first(_among(table, column, MARKS), table.text(column)) or (0, "")
                rows = counted(sort["mark"], "row")
                table.doubt(f"took {mark!r} in {table.title(column)} for an empty cell, in {rows}.")
            flags = _flags(sort) and not sort["number"]
            found[column] = Column(YES_NO if flags else NUMBER, values)
        return found

    def _other(self, column: int, kind: str | None) -> Column:
        table = self.table
        if kind in (None, VECTOR) and (vectors := read_vectors(table, column, kind == VECTOR)):
            return vectors
        text = table.text(column)
        if table.is_list(column):
            text = f"coalesce(array_to_string(c{column}::VARCHAR[], '|'), '')"
        texts = Column.of_texts(CATEGORY, table.cells(text))
        cells, places = texts.texts()
        found = replace(texts, kind=kind or _kind_of(table.types[column], cells, places))
        if found.kind == DATE:
            seconds = date_seconds(cells, day_first=False)
            if (bad := np.isnan(seconds)[places] & ~found.gaps()).any():
                self.strays[column] = int(bad.argmax()), "a date such as 2024-01-31"
        elif found.kind in (CATEGORY, LIST):
            items = (item for cell in cells for item in items_of(cell))
            if pair := twins(set(items) if found.kind == LIST else cells):
                table.doubt(
                    f"{pair[0]!r} and {pair[1]!r} in {table.title(column)} are two values. If "
                    "they are one, spell them alike."
                )
        if kind is None and found.kind in (CATEGORY, TEXT) and _are_amounts(cells):
            table.doubt(
                f"took {table.title(column)}, with cells such as {cells[1][:60]!r}, for "
                f"{found.kind}. If it holds numbers, remove their units and other marks. If not, "
                "name it in `categorical` or `text`."
            )
        return found

    def _refuse_strays(self) -> None:
        table, faults = self.table, []
        for column, (index, wanted) in sorted(self.strays.items()):
            row, cell = table.at(index, column)
            faults.append(
                f"row {row}: {table.title(column)} holds {cell[:60]!r}, but must be {wanted}"
            )
        if faults:
            raise ValueError(
                f"{table.origin}, {'; '.join(faults)}. Correct or empty such cells, or name the "
                "column in `categorical`, `text` or `ignore_columns`."
            )


def count_sorts(table: Table, columns: list[int]) -> dict[int, Counter[str]]:
    """How many cells of each column are a number, a number with a unit, a flag, a word, and so
    on. The database counts them, since a table may have millions of distinct numbers."""
    found: dict[int, Counter[str]] = {}
    for start in range(0, len(columns), _COLUMNS_AT_ONCE):
        part = columns[start : start + _COLUMNS_AT_ONCE]
        counts = ", ".join(f"histogram({_sort(table, column)})" for column in part)
        [row] = table.rows(f"SELECT {counts} FROM {table.relation}")
        found |= {column: Counter(counts) for column, counts in zip(part, row, strict=True)}
    return found


def _sort(table: Table, column: int) -> str:
    cell, text, kind = f"c{column}", table.text(column), table.types[column]
    if re.fullmatch(_NUMBER_TYPES, kind):
        return f"if({cell} IS NULL OR isnan({cell}::DOUBLE), 'empty', 'number')"
    if kind not in ("VARCHAR", "BOOLEAN"):
        return f"if({cell} IS NULL, 'empty', 'word')"
    sorts = {
        "number": f"isfinite(TRY_CAST({text} AS DOUBLE)) AND NOT contains({text}, '_')",
        "empty": f"{text} = ''",
        "blank": _among(table, column, BLANKS),
        "mark": _among(table, column, MARKS),
        **{letter: _among(table, column, [letter]) for letter in _LETTERS},
        "flag": _among(table, column, YES + NO),
    }
    cases = " ".join(f"WHEN {condition} THEN '{sort}'" for sort, condition in sorts.items())
    return (
        f"CASE {cases} WHEN regexp_full_match({text}, {literal(_WRITTEN)}) THEN 'number' "
        f"WHEN regexp_full_match({_without_unit(text)}, {literal(_WRITTEN)}) THEN 'unit' "
        "ELSE 'word' END"
    )


def _holds_numbers(sorts: Counter[str]) -> bool:
    numbers = sorts["number"] + sorts["unit"]
    if not numbers and ((sorts["t"] and sorts["y"]) or (sorts["f"] and sorts["n"])):
        return False  # Two letters for one answer are codes for different things.
    if not (numbers or _flags(sorts)) and (sorts["blank"] or sorts["mark"]):
        return False  # To a model that knows the column, NA may be a category.
    return numbers >= sorts["word"]


def _flags(sorts: Counter[str]) -> int:
    return sum(sorts[sort] for sort in ("flag", *_LETTERS))


def _among(table: Table, column: int, words: Iterable[str]) -> str:
    return f"lower({table.text(column)}) IN ({', '.join(map(literal, words))})"


def _without_unit(text: str) -> str:
    return f"regexp_replace({text}, {literal(_UNIT)}, '\\1')"


def _tidied(table: Table, column: int) -> str:
    return (
        f"CASE WHEN {_among(table, column, YES)} THEN '1' WHEN {_among(table, column, NO)} "
        f"THEN '0' ELSE {_without_unit(table.text(column))} END"
    )


def _kind_of(stored_as: str, cells: list[str], places: np.ndarray) -> str:
    """For a column that holds neither numbers nor vectors. docs/columns.md gives the rule."""
    if stored_as.startswith("ENUM"):
        return CATEGORY
    if stored_as.endswith("]"):
        return LIST
    uses = zip(cells, np.bincount(places).tolist(), strict=True)
    filled = sorted((cell, count) for cell, count in uses if not is_gap(cell))
    if not filled:
        return CATEGORY
    sample = filled[:: len(filled) // _SAMPLE + 1]  # Sorted, so the order of rows does not count.
    texts, counts = [cell for cell, _ in sample], [count for _, count in sample]

    def mean(values: Iterable[float]) -> float:
        return float(np.average(list(values), weights=counts))

    if mean(map(is_date, texts)) >= 0.5:
        return DATE
    if mean("|" in cell or is_bracketed(cell) for cell in texts) >= 0.05:
        parts = mean(len(words_of(cell)) / max(len(items_of(cell)), 1) for cell in texts)
        if parts <= 3:
            return LIST
    seldom_repeats = len(counts) > 0.75 * sum(counts)
    words = mean(len(words_of(cell)) for cell in texts)
    return TEXT if words > (1.5 if seldom_repeats else 3) else CATEGORY


def _are_amounts(cells: list[str]) -> bool:
    """Whether `cells` are many, and most are like ``12.5 kg``, ``09:30`` or ``'12``."""
    pattern = re.compile(r"[-+]?[\d.,]+ ?[^\d\s]{1,6}|[^\w]*\d[\d\W]*")
    amounts = map(pattern.fullmatch, cells)
    return len(cells) > 30 and 2 * sum(map(bool, amounts)) > len(cells)


def read_vectors(table: Table, column: int, stated: bool = False) -> Column | None:
    """The column as vectors, if its cells are lists of numbers and have one length. Lists of
    several lengths hold ids, unless they have fractions. 3|7 and {3, 7} are more often lists, so
    they also need fractions or repeats, unless a model has `stated` that they are vectors."""
    text, parts = table.text(column), f"c{column}"
    if table.is_list(column):
        if not re.fullmatch(_NUMBER_TYPES, table.types[column].rsplit("[", 1)[0]):
            return None
        filled = f"{parts} IS NOT NULL"
    else:
        filled = f"NOT {_among(table, column, BLANKS + MARKS)}"
        parts = f"regexp_extract_all({text}, '{_PART}')"
        fits = f"regexp_full_match({text}, '{_VECTOR}')"
        if stray := table.first(f"{filled} AND NOT {fits}", text):
            nearly = table.count(f"regexp_matches({text}, '{_NEARLY_VECTOR}')")
            if 2 * nearly <= table.count(filled):
                return None
            raise table.error(
                stray[0],
                f"{table.title(column)} holds vectors, but {stray[1][:60]!r} is not one such as "
                "[0.5, 1.5]. Correct or empty such cells, or name the column in `categorical`, "
                "`text` or `ignore_columns`.",
            )
    [(length, lengths, fractions, barred, repeats)] = table.rows(
        f"SELECT mode(len({parts})), count(DISTINCT len({parts})), "
        f"bool_or(regexp_matches({text}, '\\.\\d*[1-9]|\\de-')), "
        f"bool_or(regexp_matches({text}, '[|{{]')), bool_or(list_unique({parts}) < len({parts})) "
        f"FROM {table.relation} WHERE {filled}"
    )
    if not length or (lengths > 1 and not fractions):
        return None
    if barred and not stated and (lengths > 1 or not (fractions or repeats)):
        return None
    if odd := table.first(f"{filled} AND len({parts}) <> {length}", f"len({parts})"):
        raise table.error(
            odd[0],
            f"{table.title(column)} holds vectors of {length} numbers, but this one has {odd[1]}.",
        )
    relation = f"(SELECT n, unnest({parts}) AS c0 FROM {table.relation} WHERE {filled})"
    cells = Table(table.db, table.origin, relation, ["DOUBLE"])
    values = parse_numbers(cells, [0], ".", np.float32)
    if not np.isfinite(values).all():
        row, _ = cells.rows(f"FROM {relation} LIMIT 1 OFFSET {np.isfinite(values).argmin()}")[0]
        raise table.error(row, f"{table.title(column)} holds a value that is no finite number.")
    rows = np.flatnonzero(table.cells(filled))
    return Column(VECTOR, values.reshape(-1, length)).placed(rows, table.count())
