"""Which column holds what: the one an option names, else one with a usual name, else the first."""

import itertools
import re
from collections.abc import Sequence
from dataclasses import replace

from pyg_sage_ext.io.names import fold
from pyg_sage_ext.io.options import COLUMNS, Options, Remembered, tables_of
from pyg_sage_ext.io.sources.table import Table

# Folded names, the most telling first.
ID = ("nodeid", "id", "node", "vertex", "name", "index")
SOURCE = ("source", "src", "from", "sourceid", "fromnodeid", "startid", "id1", "node1", "u")
TARGET = (
    "target",
    "dst",
    "dest",
    "destination",
    "to",
    "targetid",
    "tonodeid",
    "endid",
    "id2",
    "node2",
    "v",
)
# These name the ends only together, and do not make a row a header.
_PAIRS = [
    *(
        (f"{a}{noun}", f"{b}{noun}")
        for noun in ("id", "node")
        for a, b in (("src", "dst"), ("from", "to"), ("source", "target"), ("start", "end"))
    ),
    ("head", "tail"),
    ("subject", "object"),
]
WEIGHT = ("weight", "weights", "edgeweight", "w")
FEATURE = ("featureid", "feature", "featurename")
LABEL = ("label", "labels", "class", "target", "y")
SPLIT = ("split",)
KNOWN = {*WEIGHT, *FEATURE, *LABEL, *SPLIT, "value"}


def applicable(options: Options, tables: dict[str, Table]) -> Options:
    """`options` without the columns that a model remembers and `tables` lack."""
    changes: dict[str, str | list[str] | None] = {}
    for option in COLUMNS:
        table, value = tables.get(tables_of(option)[0]), getattr(options, option)
        lacking = [
            name
            for name in (value if isinstance(value, list) else [value])
            if isinstance(name, Remembered) and (table is None or table.find(name) is None)
        ]
        if isinstance(value, list):
            changes[option] = [name for name in value if name not in lacking]
        elif lacking:
            changes[option] = None
            if table and option != "time_column":
                table.doubt(
                    f"the model was trained with `{option}` {value}, but there is no such column "
                    "here, so the default applies. Give that option if the summary is wrong."
                )
    return replace(options, **changes)  # type: ignore[arg-type]


def data_columns(table: Table) -> list[int]:
    """Without those in which pandas or R saved their row numbers."""
    names = table.names
    unnamed = r"|Unnamed: \d+|__index_level_\d+__"
    return [c for c in table.columns if not (names and re.fullmatch(unnamed, names[c]))]


def id_column(table: Table, options: Options) -> int:
    """`options.id_column` may be in only one of the features and the labels."""
    if table.row_ids is not None:
        return table.row_ids
    column = table.find(options.id_column) if options.id_column else None
    if column is None:
        column = table.named(ID[:3], table.columns)
    if column is None:
        # Where a Parquet file has a pandas index, that is its last column.
        saved = table.named(["indexlevel0"], table.columns)
        column = (
            saved if saved is not None and table.types[saved] == "VARCHAR" else table.columns[0]
        )
        if column == 0 and data_columns(table)[:1] == [1] and len(table.columns) > 2:
            _check_not_row_numbers(table)
    table.check_ids(column)
    return column


def _check_not_row_numbers(table: Table) -> None:
    """An unnamed first column holds ids, or else row numbers beside the true ids."""
    first, second = table.text(0), table.text(1)
    [(either,)] = table.rows(
        f"SELECT bool_and(regexp_full_match({first}, '\\d+')) AND count(DISTINCT {second}) = "
        f"count(*) AND NOT bool_or(regexp_full_match({second}, '-?\\d*[.,]\\d+.*')) "
        f"FROM {table.relation}"
    )
    if either:
        raise ValueError(
            f"{table.origin}: the ids may be in column 1 or in {table.title(1)}. Say which with "
            "`id_column`."
        )


def end_columns(table: Table, options: Options) -> tuple[int, int]:
    """The source and the target of an edge."""
    ends = [
        table.require(name, option) if name else table.named(words, table.columns)
        for name, option, words in (
            (options.source_column, "source_column", SOURCE),
            (options.target_column, "target_column", TARGET),
        )
    ]
    if None in ends and not (options.source_column or options.target_column):
        ends = [None, None]  # One usual name alone is chance: "source" may say where data is from.
        pairs = ([table.named([word], table.columns) for word in pair] for pair in _PAIRS)
        ends = next((pair for pair in pairs if None not in pair), ends)
    by_position = ends == [None, None]
    others = [table.find(name) for name in (options.weight_column, options.time_column) if name]
    usable = data_columns(table) if len(data_columns(table)) > 1 else table.columns
    free = [c for c in usable if c not in (*ends, *others, table.named(WEIGHT, usable))]
    if 0 < ends.count(None) < len(free) and _holds_edge_ids(table, free[0]):
        free.pop(0)
    if len(free) < ends.count(None) or ends[0] == ends[1] is not None:
        raise ValueError(
            f"{table.origin} needs one column of sources and another of targets, but has "
            f"{table.titles(table.columns)}."
        )
    source, target = (free.pop(0) if end is None else end for end in ends)
    table.check_ids(source, target)
    if by_position and free and not options.weighted:
        _doubt_ends(table, source, target, free)
    return source, target


def id_names(node_type: str) -> list[str]:
    """The folded names of a column that is called after a type."""
    return [fold(node_type) + ending for ending in ("id", "")]


def with_typed_ends(table: Table, options: Options, titles: Sequence[str] = ("", "")) -> Options:
    """A column that is called after a type holds that type, wherever it stands. So does one with
    the title that the graph's own table of edges gives to that end."""
    named = []
    for kind, title in zip((options.source_type, options.target_type), titles, strict=True):
        own = {fold(title)} - {"", *SOURCE, *TARGET}
        named.append(table.named([*id_names(kind), *own], table.columns) if kind else None)
    if named[0] == named[1] or options.source_column or options.target_column:
        return options
    source, target = (None if c is None else (table.names or [])[c] for c in named)
    return replace(options, source_column=source, target_column=target)


def _holds_edge_ids(table: Table, column: int) -> bool:
    """``id,who,whom`` starts with the edge's id, but ``id,friend,since`` with a node's."""
    if table.named(["id"], [column]) is None:
        return table.named(["edgeid"], [column]) is not None
    if table.distinct(column) < table.count():
        return False
    table.doubt(
        f"took {table.title(column)} for the edges' own ids. If it holds nodes, give it as "
        "`source_column`."
    )
    return True


def _doubt_ends(table: Table, source: int, target: int, rest: list[int]) -> None:
    """In txn,payer,payee the first column never repeats, and the third is more like the second.
    In date,payer,payee it does repeat, but shares no ids with the second as the third does."""
    columns = [source, target, *rest[:8]]
    select = ", ".join(f"{table.text(column)} AS v{column}" for column in columns)
    sample = table.arrays(f"SELECT {select} FROM {table.relation} LIMIT 50000")
    cells = dict(zip(columns, sample, strict=True))
    ids = {column: set(cells[column]) for column in columns}

    def overlap(pair: tuple[int, ...]) -> float:
        shared = len(ids[pair[0]] & ids[pair[1]])
        # Two columns of ratings share a few values, and a copy of a column shares them all.
        many = shared >= max(10, min(len(ids[source]), len(ids[target])) / 2)
        apart = (cells[pair[0]] != cells[pair[1]]).mean() > 0.5
        return shared / len(ids[pair[0]] | ids[pair[1]]) if many and apart else 0

    rows, fraction = len(sample[0]), re.compile(r"|\{\}|-?\d*[.,]\d+([eE].*)?")
    first, third = (sum(c in ids[target] for c in cells[column]) for column in (source, rest[0]))
    counter = len(ids[source]) == rows > 1 and third >= first and (third or rows > 2)
    best = max(itertools.combinations(columns, 2), key=overlap)
    if counter and not any(map(fraction.fullmatch, ids[rest[0]])):
        cause = "the first never repeats, so it may hold the edges' own ids"
    elif overlap(best) > max(0.2, 3 * overlap((source, target))):
        cause = f"the columns {table.titles(best)} have more ids in common"
    else:
        return
    table.doubt(
        f"read edges from {table.title(source)} to {table.title(target)}, but {cause}. Name the "
        "ends with `source_column` and `target_column`."
    )
