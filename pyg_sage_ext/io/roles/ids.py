"""Which column of features or labels holds the ids, and which type of node they describe."""

from collections.abc import Callable, Mapping

import numpy as np

from pyg_sage_ext.io.description import Entry
from pyg_sage_ext.io.index import Index
from pyg_sage_ext.io.messages import quoted
from pyg_sage_ext.io.names import fold, usual
from pyg_sage_ext.io.roles.columns import ID, LABEL, find, given, is_fraction, is_number, named
from pyg_sage_ext.io.sources.table import INDEX, Table


def _named_columns(table: Table, entry: Entry, words: list[str]) -> list[int]:
    """The column that the format or an option states. Failing that, the one with a usual name and
    the one that is called after the type by one of `words`."""
    options, earlier = entry.options, [usual(entry.remembered.get("ids", ""))]
    if options.row_ids:  # One flag serves two tables, of which one may have ids after all.
        ignored = given(table, options, "ignore_columns") if table.role == "features" else []
        column = named(table, ID, set(table.columns) - set(ignored))
        return [INDEX if column is None else column]
    if table.lacks_ids:
        return [INDEX]
    if (column := find(table, options.id_column)) is not None:
        return [column]
    found = {named(table, each, table.columns): None for each in (ID, earlier + words)}
    return [column for column in found if column is not None] or table.saved_index[:1]


def probable_id_column(table: Table, entry: Entry, words: list[str]) -> int:
    return (_named_columns(table, entry, words) or table.columns)[0]


def id_column(table: Table, entry: Entry, words: list[str], nodes: Callable[[], Index]) -> int:
    """The column with a name for ids, or else the first, unless another holds as many of the ids
    that the other tables give to the `nodes`."""
    columns = _named_columns(table, entry, words)
    column = columns[0] if len(columns) == 1 else _by_contents(table, columns, nodes())
    if table.role == "features" and table.names and not columns and column != INDEX:
        entry.found["ids"] = table.names[column]
    return column


def _by_contents(table: Table, columns: list[int], known: Index) -> int:
    first, *others = columns or table.columns
    sample = table.sample(others, slice(max(200_000 // len(table.columns), 20)))
    hits = {c: sum(map(known.__contains__, s)) for c, s in sample.items() if len({*s}) == len(s)}

    def held(column: int) -> tuple[int, bool]:
        """How many nodes a column holds, and whether it never repeats."""
        cells = table.texts(column)[0][1:]
        return sum(cell.removesuffix(".0") in known for cell in cells), len(cells) == len(table)

    own, is_key = held(first)
    is_label = table.role == "labels" and named(table, LABEL[:3], [first]) is not None
    # Of two columns, or without a header, the first holds the ids unless another does better.
    least = max(own + (len(table.columns) == 2 or table.names is None), 1)
    rivals = sorted(filter(hits.__getitem__, hits), key=lambda column: -hits[column])[:4]
    rivals = [c for c in rivals if (each := held(c))[1] and each[0] >= least]
    rivals = [c for c in rivals if not np.array_equal(table.cells(c), table.cells(first))]
    # Words identify a column, but numbers are among other numbers by chance.
    if not own and len(rivals) == 1 and not any(map(is_number, sample[rivals[0]])):
        return rivals[0]
    readings = {f"ids in {table.title(c)}": {"id_column": table.key(c)} for c in (first, *rivals)}
    poor = table.role == "features" and (2 * own <= len(known) or (len(others) > 2 and not is_key))
    # An unnamed pandas index that is not just 0, 1, 2 goes with its rows through any sorting.
    indexed = table.index is not None and (table.index != np.arange(len(table.index))).any()
    half = min(len(known), len(table)) / 2
    unfit = is_label or own <= half  # Classes may be numbered like nodes.
    if indexed and unfit and half < sum(node in known for node in table.cells(INDEX)):
        if not rivals and (is_label or (not own and any(map(is_fraction, table.texts(first)[0])))):
            return INDEX
        question = "its index may hold the ids. If so, name it with rename_axis('id')."
        table.ask(question, readings if own or rivals else {})
    elif (poor or is_label) and known and all(n.isdecimal() and int(n) < len(table) for n in known):
        readings["node i in row i"] = {"row_ids": True}
    if len(readings) > 1:
        table.ask("no name says which column holds the ids.", readings)
    return rivals[0] if rivals and not own else first


def listed_nodes(table: Table, in_edges: Callable[[], Index]) -> Index:
    """The ids of a table of features."""
    [ids] = table.ids(table.id_column)
    empty = np.array([not name for name in ids.names])[ids.places]
    table.refuse(empty, table.id_column, "but needs an id. Fill in or remove the row.")
    last = ids.names[ids.places[-1]]
    if fold(last) in ("total", "totals", "sum", "grandtotal") and last not in in_edges():
        raise table.error(-1, f"{last!r} has no edges and looks like a total. Remove the row.")
    return Index.of([ids])


def described_type(origin: str, ids: Index, whole: bool, types: Mapping[str, Index]) -> str:
    """Which of two `types`, each with the ids that the edges give it, a table of `ids` is about.
    A `whole` table has every node of its type, and any other has only nodes of that type."""
    shares = {
        name: sum(node in ids for node in own) / max(len(own if whole else ids), 1)
        for name, own in types.items()
    }
    worse, better = sorted(shares, key=lambda name: (shares[name], len(types[name])))
    # Both may count from 1, but it is no chance if a table has exactly the ids of the larger.
    exact = len(types[better]) == len(ids) > 1.25 * len(types[worse])
    if (shares[better] == 1 and (shares[worse] < 1 or exact)) or shares[better] > 2 * shares[worse]:
        return better
    raise ValueError(
        f"{origin} may describe either of {quoted(list(types))}, as far as its ids show. Name its "
        f"column of ids after its type, as in {better}_id, or list it under that type in a "
        "`graph` file."
    )
