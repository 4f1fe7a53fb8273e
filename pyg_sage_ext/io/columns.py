"""Which column holds what: the one an option names, else one with a usual name, else the first."""

import re
from dataclasses import replace

from pyg_sage_ext.io.options import COLUMNS, NEEDS, Options, Remembered
from pyg_sage_ext.io.table import Table

# Folded names, the most telling first.
ID = ("nodeid", "id", "node", "vertex", "name", "index")
SOURCE = ("source", "src", "from", "sourceid", "fromnodeid", "id1", "node1", "u")
TARGET = ("target", "dst", "dest", "destination", "to", "targetid", "tonodeid", "id2", "node2", "v")
WEIGHT = ("weight", "weights", "edgeweight", "w")
FEATURE = ("featureid", "feature", "featurename")
LABEL = ("label", "labels", "class", "target", "y")
SPLIT = ("split",)
KNOWN = {*WEIGHT, *FEATURE, *LABEL, *SPLIT, "value"}


def applicable(options: Options, tables: dict[str, Table]) -> Options:
    """`options` without the columns that a model remembers and `tables` lack."""
    changes: dict[str, str | list[str] | None] = {}
    for option in COLUMNS:
        role = "features" if option in (*NEEDS["features"], "id_column") else "edges"
        table, value = tables.get(role), getattr(options, option)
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
    column = table.find(options.id_column) if options.id_column else None
    if column is None:
        column = table.named(ID[:3], table.columns)
    if column is None:
        # Where a Parquet file has a pandas index, that is its last column.
        saved = table.named(["indexlevel0"], table.columns)
        column = saved if saved is not None and table.types[saved] == "VARCHAR" else 0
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
    table.check_ids(source)
    table.check_ids(target)
    return source, target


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
