"""A table of edges into `edge_index` and `edge_weight`."""

import numpy as np
import torch
from torch_geometric.data import Data

from pyg_sage_ext.io.columns import WEIGHT, data_columns
from pyg_sage_ext.io.index import Index, first_of_each
from pyg_sage_ext.io.numbers import read_numbers
from pyg_sage_ext.io.options import Options
from pyg_sage_ext.io.table import Table, counted

_NO_WEIGHTS = "To read the edges without weights, give `weighted=False`."


def add_edges(
    data: Data, table: Table, ends: tuple[int, int], nodes: Index, options: Options
) -> None:
    """Each distinct edge once, or once each way, sorted by source and then by target."""
    source, target = (_positions(table, column, nodes) for column in ends)
    column = _weight_column(table, ends, options)
    weight = None
    if column is not None:
        weight = read_numbers(table, [column], options.decimal, _NO_WEIGHTS)[:, 0]
    used = [*ends, *([] if column is None else [column])]
    unused = [other for other in data_columns(table) if other not in used]
    table.note(
        f"edges from {table.title(ends[0])} to {table.title(ends[1])}"
        + ("" if column is None else f", weights in {table.title(column)}")
        + (f"; left out {table.titles(unused)}" if unused else "")
    )

    nameless = all(name.isdecimal() for name in table.names or ())
    if nameless and len(unused) > 1 and not (options.source_column or options.weight_column):
        table.doubt(
            f"left out the columns {table.titles(unused)}. Each row must be one edge; "
            "`weight_column` names its weight."
        )

    if not options.directed:
        source, target = np.minimum(source, target), np.maximum(source, target)
    kept, clash = first_of_each(source * nodes.count + target, weight)
    if clash is not None:
        (row, first), (_, second) = (table.at(clash, end) for end in ends)
        way = "" if options.directed else "If each direction has its own, give `directed`. "
        raise table.error(
            row,
            f"the edge from {first!r} to {second!r} is listed above with another weight. Add them "
            f"up into one row. {way}{_NO_WEIGHTS}",
        )
    repeats, source, target = len(source) - len(kept), source[kept], target[kept]
    loops = source == target
    touched = np.zeros(nodes.count, bool)
    touched[source[~loops]] = touched[target[~loops]] = True
    data.summary |= {
        "edges": len(kept),
        "repeated_edges": repeats,
        "self_loops": int(loops.sum()),
        "isolated_nodes": nodes.count - int(touched.sum()),
    }

    if not options.directed:
        source, target = np.append(source, target[~loops]), np.append(target, source[~loops])
        order = np.argsort(source * nodes.count + target)
        source, target, kept = source[order], target[order], np.append(kept, kept[~loops])[order]
    data.edge_index, data.directed = torch.from_numpy(np.stack([source, target])), options.directed
    if weight is not None:
        data.edge_weight = torch.from_numpy(weight[kept])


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


def _weight_column(table: Table, ends: tuple[int, int], options: Options) -> int | None:
    rest = [column for column in data_columns(table) if column not in ends]
    if options.weight_column:
        column = table.require(options.weight_column, "weight_column")
        if column in ends:
            raise ValueError(f"{table.origin}: {table.title(column)} holds nodes, not weights.")
        return column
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
