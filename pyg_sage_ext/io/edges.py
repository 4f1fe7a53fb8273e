"""A table of edges into `edge_index`, `edge_weight` and `edge_time`."""

import numpy as np
import torch
from torch_geometric.data import Data

from pyg_sage_ext.io.doubts import doubt_lists, doubt_times, doubt_two_kinds
from pyg_sage_ext.io.index import Index, first_of_each
from pyg_sage_ext.io.messages import counted
from pyg_sage_ext.io.numbers import read_numbers
from pyg_sage_ext.io.options import Options
from pyg_sage_ext.io.roles.columns import WEIGHT, data_columns
from pyg_sage_ext.io.sources.table import Table
from pyg_sage_ext.io.times import read_times
from pyg_sage_ext.ops.distinct import distinct

Values = dict[str, np.ndarray]  # One for each edge, by the name of their attribute.
_NO_WEIGHTS = "To read the edges without weights, give `weighted=False`."
_MAYBE_TIMES = "If the column holds times, give `time_column`. "


def add_edges(
    data: Data,
    table: Table,
    ends: tuple[int, int],
    nodes: Index,
    options: Options,
    targets: Index | None = None,
) -> None:
    """Each distinct edge once, or once each way, sorted by source and then by target. With
    `targets`, which are nodes of another type, an edge is stored from source to target only."""
    one_type = targets is None
    both_ways, targets = one_type and not options.directed, targets or nodes
    source, target = _positions(table, ends[0], nodes), _positions(table, ends[1], targets)
    values = _values(table, ends, options)
    if one_type and not (options.source_type or options.target_type):
        at_ends = np.zeros((2, nodes.count), bool)
        at_ends[0, source] = at_ends[1, target] = True
        doubt_two_kinds(table, ends, int(at_ends.all(0).sum()))
    doubt_lists(table, ends)

    if both_ways:
        source, target = np.minimum(source, target), np.maximum(source, target)
    keys, values = _distinct(source * targets.count + target, values, table, ends, both_ways)
    data.summary |= {"edges": len(keys), "repeated_edges": len(source) - len(keys)}
    source, target = np.divmod(keys, targets.count)
    if one_type:
        apart = source != target
        touched = np.zeros(nodes.count, bool)
        touched[source[apart]] = touched[target[apart]] = True
        data.summary["self_loops"] = len(keys) - int(apart.sum())
        data.summary["isolated_nodes"] = nodes.count - int(touched.sum())
    if both_ways:
        keys = np.append(keys, (target * nodes.count + source)[apart])
        if values:
            order = np.argsort(keys)
            values = {name: np.append(v, v[apart])[order] for name, v in values.items()}
        keys.sort()

    edge_index = np.empty((2, len(keys)), np.int64)
    np.divmod(keys, targets.count, out=(edge_index[0], edge_index[1]))
    data.edge_index, data.directed = torch.from_numpy(edge_index), options.directed
    for name, value in values.items():
        data[name] = torch.from_numpy(value)


def _distinct(
    keys: np.ndarray, values: Values, table: Table, ends: tuple[int, int], both_ways: bool
) -> tuple[np.ndarray, Values]:
    """Each edge's key once, in order, with its weight and the earliest of its times."""
    if not values:  # Sorting the keys is several times as fast as finding their order.
        return distinct(keys), {}
    kept, clash = first_of_each(keys, values.get("edge_weight"))
    if clash is not None:
        (row, first), (_, second) = (table.at(clash, end) for end in ends)
        advice = "If each direction has its own, give `directed`. " if both_ways else ""
        advice += "" if table.names else _MAYBE_TIMES
        raise table.error(
            row,
            f"the edge from {first!r} to {second!r} is listed above with another weight. Add them "
            f"up into one row. {advice}{_NO_WEIGHTS}",
        )
    if "edge_time" in values and len(kept) < len(keys):
        by_time = np.argsort(values["edge_time"], kind="stable")
        kept = by_time[first_of_each(keys[by_time], None)[0]]
    return keys[kept], {name: value[kept] for name, value in values.items()}


def _values(table: Table, ends: tuple[int, int], options: Options) -> Values:
    """Each row's weight and time, where the table has them."""
    rest = [column for column in data_columns(table) if column not in ends]
    note = f"edges from {table.title(ends[0])} to {table.title(ends[1])}"
    values: Values = {}
    if options.time_column:
        column = _beside_the_ends(table, ends, options.time_column, "time_column")
        time = read_times(table, column, options.decimal)
        if (time == time.round()).all() and abs(time).max() < 2**63:
            time = time.astype(np.int64)  # As PyG's samplers want it.
        values["edge_time"] = time
        note += f", times in {table.title(column)}"
        rest = [other for other in rest if other != column]
    if (weighing := _weight_column(table, ends, rest, options)) is not None:
        advice = _NO_WEIGHTS if table.names else _MAYBE_TIMES + _NO_WEIGHTS
        weight = read_numbers(table, [weighing], options.decimal, advice)[:, 0]
        values["edge_weight"] = weight
        if not (table.names or options.weighted or options.weight_column):
            doubt_times(table, weighing, weight)
        note += f", weights in {table.title(weighing)}"
        rest = [other for other in rest if other != weighing]
    table.note(note + (f"; left out {table.titles(rest)}" if rest else ""))

    nameless = all(name.isdecimal() for name in table.names or ())
    if nameless and len(rest) > 1 and not (options.source_column or options.weight_column):
        table.doubt(
            f"left out the columns {table.titles(rest)}. Each row must be one edge; "
            "`weight_column` names its weight. An adjacency matrix or list is a format that is not "
            "read."
        )
    return values


def _beside_the_ends(table: Table, ends: tuple[int, int], name: str, option: str) -> int:
    if (column := table.require(name, option)) in ends:
        raise ValueError(
            f"{table.origin}: {table.title(column)} holds nodes, so it cannot be the `{option}`."
        )
    return column


def _positions(table: Table, column: int, nodes: Index) -> np.ndarray:
    positions = nodes.positions(table, column)
    if len(unknown := np.flatnonzero(positions < 0)):
        row, node = table.at(unknown[0], column)
        others = f" ({counted(len(unknown), 'row')} have such a node)" if len(unknown) > 1 else ""
        fill = (
            ""
            if nodes.ids is None
            else " Add its features, or give `fill_features` to treat them as missing."
        )
        if len(unknown) == len(positions) > 1:
            fill = " Are the ids in other columns? `id_column` and `source_column` name them."
        raise table.error(
            row, f"node {node!r} has no features{others}.{nodes.hint(table.db, node)}{fill}"
        )
    return positions


def _weight_column(
    table: Table, ends: tuple[int, int], rest: list[int], options: Options
) -> int | None:
    if options.weight_column:
        return _beside_the_ends(table, ends, options.weight_column, "weight_column")
    if options.weighted is False:
        return None
    if (named := table.named(WEIGHT, rest)) is not None:
        return named
    if options.weighted and len(rest) != 1:
        raise ValueError(
            f"{table.origin} must have weights, but has {counted(len(rest), 'column')} beside the "
            "source and the target. Add a column named weight, or give `weight_column`."
        )
    # Under another name a third column is as likely a time or a type. NetworkX writes {} there.
    unnamed = table.names is None and len(rest) == 1
    if options.weighted or (unnamed and table.first(f"{table.text(rest[0])} <> '{{}}'")):
        return rest[0]
    return None
