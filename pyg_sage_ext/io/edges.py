"""A table of edges into `edge_index`, `edge_weight` and `edge_time`."""

import numpy as np
import torch
from torch_geometric.data import Data

from pyg_sage_ext.io.columns import WEIGHT, data_columns
from pyg_sage_ext.io.index import Index, first_of_each
from pyg_sage_ext.io.numbers import read_numbers
from pyg_sage_ext.io.options import Options
from pyg_sage_ext.io.table import Table, counted
from pyg_sage_ext.io.times import read_times

_NO_WEIGHTS = "To read the edges without weights, give `weighted=False`."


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
    weight, time = _values(table, ends, options)

    if both_ways:
        source, target = np.minimum(source, target), np.maximum(source, target)
    keys = source * targets.count + target
    kept, clash = first_of_each(keys, weight)
    if clash is not None:
        (row, first), (_, second) = (table.at(clash, end) for end in ends)
        way = "If each direction has its own, give `directed`. " if both_ways else ""
        raise table.error(
            row,
            f"the edge from {first!r} to {second!r} is listed above with another weight. Add them "
            f"up into one row. {way}{_NO_WEIGHTS}",
        )
    if time is not None and len(kept) < len(keys):  # A link exists from its first time on.
        by_time = np.argsort(time, kind="stable")
        kept = by_time[first_of_each(keys[by_time], None)[0]]
    source, target = source[kept], target[kept]
    data.summary |= {"edges": len(kept), "repeated_edges": len(keys) - len(kept)}
    if one_type:
        apart = source != target
        touched = np.zeros(nodes.count, bool)
        touched[source[apart]] = touched[target[apart]] = True
        data.summary["self_loops"] = len(kept) - int(apart.sum())
        data.summary["isolated_nodes"] = nodes.count - int(touched.sum())

    if both_ways:
        source, target = np.append(source, target[apart]), np.append(target, source[apart])
        order = np.argsort(source * nodes.count + target)
        source, target, kept = source[order], target[order], np.append(kept, kept[apart])[order]
    data.edge_index, data.directed = torch.from_numpy(np.stack([source, target])), options.directed
    for name, values in (("edge_weight", weight), ("edge_time", time)):
        if values is not None:
            data[name] = torch.from_numpy(values[kept])


def _values(
    table: Table, ends: tuple[int, int], options: Options
) -> tuple[np.ndarray | None, np.ndarray | None]:
    """Each row's weight and time, where the table has them."""
    rest = [column for column in data_columns(table) if column not in ends]
    note = f"edges from {table.title(ends[0])} to {table.title(ends[1])}"
    weight = time = None
    if options.time_column:
        column = _beside_the_ends(table, ends, options.time_column, "time_column")
        time = read_times(table, column, options.decimal)
        if (time == time.round()).all() and abs(time).max() < 2**63:
            time = time.astype(np.int64)  # As PyG's samplers want it.
        note += f", times in {table.title(column)}"
        rest = [other for other in rest if other != column]
    if (weighing := _weight_column(table, ends, rest, options)) is not None:
        weight = read_numbers(table, [weighing], options.decimal, _NO_WEIGHTS)[:, 0]
        note += f", weights in {table.title(weighing)}"
        rest = [other for other in rest if other != weighing]
    table.note(note + (f"; left out {table.titles(rest)}" if rest else ""))

    nameless = all(name.isdecimal() for name in table.names or ())
    if nameless and len(rest) > 1 and not (options.source_column or options.weight_column):
        table.doubt(
            f"left out the columns {table.titles(rest)}. Each row must be one edge; "
            "`weight_column` names its weight."
        )
    return weight, time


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
        fill = "" if nodes.ids is None else " Add its features, or give `fill_features` for zeros."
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
