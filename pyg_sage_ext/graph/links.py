"""The relation whose links are predicted, and the relations that a link model reads beside it."""

from collections.abc import Collection
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from pyg_sage_ext.graph.graph import EdgeTable, Graph, of_type
from pyg_sage_ext.io.messages import quoted
from pyg_sage_ext.io.names import fold
from pyg_sage_ext.ops.adjacency import Adjacency
from pyg_sage_ext.ops.blocks import EdgeType, ends
from pyg_sage_ext.ops.distinct import distinct
from pyg_sage_ext.ops.features import row_entries
from pyg_sage_ext.sampling.hidden import reverse_name, reverses

YES = ("1", "1.0", "true", "yes", "like", "positive")
NO = ("0", "0.0", "-1", "-1.0", "false", "no", "dislike", "negative")


class Lists(NamedTuple):
    """Some nodes for each of a run of others: list i is `nodes[pointers[i]:pointers[i + 1]]`."""

    pointers: Tensor
    nodes: Tensor

    @staticmethod
    def by_source(pairs: Tensor, num_sources: int, num_targets: int) -> "Lists":
        """The targets of each source, in the order of `pairs`, [2, L]."""
        grouped = Adjacency.from_edge_index(pairs.cpu(), num_targets, num_sources, flipped=True)
        return Lists(grouped.rowptr, grouped.col)

    def take(self, which: Tensor) -> "Lists":
        pointers, places = row_entries(self.pointers, which)
        return Lists(pointers, self.nodes.index_select(0, places).long())

    def owners(self) -> Tensor:
        """The list that each of `nodes` is in."""
        return torch.repeat_interleave(self.pointers.diff().long(), output_size=len(self.nodes))


def predicted_relation(graph: Graph) -> EdgeType:
    """The relation that is marked, or else the only one that is no reverse."""
    if None in graph.edges:
        return None
    names = graph.given_relations
    wanted = graph.predict
    if wanted is None and len(names) == 1:
        return names[0]
    if wanted is None or wanted not in list(graph.edges):
        cause = "none is marked" if wanted is None else f"not {wanted!r}"
        raise ValueError(
            f"`task='link'` predicts one of the relations {names}, but {cause}. Mark one with "
            "'predict: true' in the graph's file, or set data.predict to its edge type."
        )
    return wanted


def mirrors(graph: Graph, name: EdgeType) -> list[EdgeType]:
    """The relations that hold exactly the edges of `name` turned round.

    An undirected relation within one type is its own mirror.
    """
    directed = graph.edges[name].directed
    turned, found = graph.edges[name].index.flip(0), []
    for other in reverses(name, graph.edges):
        index = graph.edges[other].index
        if other == name and directed is not None:
            is_mirror = not directed
        else:
            keys = (distinct(pair_keys(graph, other, each).numpy()) for each in (index, turned))
            is_mirror = torch.equal(index, turned) or torch.equal(*map(torch.from_numpy, keys))
        if is_mirror:
            found.append(other)
    return found


def pair_keys(graph: Graph, name: EdgeType, pairs: Tensor) -> Tensor:
    """One number for each of `pairs`, [2, L], on the host."""
    source, target = pairs.cpu().long()
    return source * graph.num_nodes[ends(name)[1]] + target


def negative_name(name: EdgeType) -> EdgeType:
    """The relation of the explicit negatives of `name`: its rows that say no."""
    source, target = ends(name)
    return source, f"not_{name[1] if name else 'to'}", target  # type: ignore[return-value]


def with_negatives_apart(graph: Graph, name: EdgeType, always: bool = False) -> Graph:
    """With the rows of `name` that say no in a relation of their own, if there are any or `always`.
    So they are no links, and the model learns apart what they tell about a source."""
    table, no = graph.edges[name], _says_no(graph.edges[name], name)
    if not (always or no.any()):
        return graph
    if negative_name(name) in graph.edges:
        raise ValueError(f"The name {negative_name(name)} is needed. Rename that relation.")
    turned = mirrors(graph, name)
    directed = name not in turned and len(set(ends(name))) == 1
    table = replace(table, directed=directed)
    edges = {name: table.take(~no), negative_name(name): replace(table.take(no), weight=None)}
    for other in (other for other in turned if other != name):
        index = graph.edges[other].index.flip(0)
        kept = ~no
        if not torch.equal(index, table.index):
            kept = torch.isin(
                *(pair_keys(graph, name, each) for each in (index, edges[name].index))
            )
        edges[other] = graph.edges[other].take(kept)
    return replace(graph, edges=graph.edges | edges)


def with_both_answers(graph: Graph, name: EdgeType) -> Graph:
    """With the labels of `name` as the classes no and yes. A new row can then say either, however
    the others spell it, and even if none of them says so."""
    if (table := graph.edges.get(name)) is None or table.labels is None or not table.has_targets:
        return graph
    target = (~_labelled_no(table, name)).long()
    labels = replace(table.labels, target=target, class_names=["no", "yes"], target_names=None)
    return replace(graph, edges=graph.edges | {name: replace(table, labels=labels)})


def with_reverses(graph: Graph, wanted: Collection[EdgeType] | None = None) -> Graph:
    """With the reverses that are `wanted`. By default, these are of the relations that have no
    mirror, so that a node also hears of the edges that leave it."""
    edges = dict(graph.edges)
    for name, table in graph.edges.items():
        if (reverse := reverse_name(name)) in edges:
            continue
        if not mirrors(graph, name) if wanted is None else reverse in wanted:
            if len(set(ends(name))) == 1:
                table = edges[name] = replace(table, directed=True)
            edges[reverse] = table.turned(name)
    return replace(graph, edges=edges)


def check_roles(graph: Graph, name: EdgeType, split_by: str | None) -> None:
    """Refuses a column that may say no and was not read, and a `split_by` that names no times."""
    edges = graph.edges[name]
    if column := edges.summary.get("yes_no_column"):
        raise ValueError(
            f"The column {column!r} of the links{of_type(name)} may say which rows are no links. "
            f"If it does, read them with `edge_label={column!r}`. If every row is a link, give "
            f"`weighted={edges.weight is not None}`."
        )
    known = (
        *map(edges.summary.get, ("split_by", "time_column")),
        graph.read_options.get("time_column"),
    )
    is_known = edges.time is not None and fold(split_by or "") in (fold(n) for n in known if n)
    if split_by is not None and not is_known:
        raise ValueError(
            f"`split_by` is {split_by!r}, but the links{of_type(name)} have no times of that name. "
            "Give that column as `time_column` too, or name a tensor such as edge_time."
        )


def _says_no(edges: EdgeTable, name: EdgeType) -> Tensor:
    """The mask of the rows with a label of 0, or a weight of 0 or less."""
    no = _labelled_no(edges, name)
    return no if edges.weight is None else no | (edges.weight.cpu() <= 0)


def _labelled_no(edges: EdgeTable, name: EdgeType) -> Tensor:
    if edges.labels is None or (target := edges.labels.target) is None:
        return torch.zeros(edges.index.size(1), dtype=torch.bool)
    values, rows = target.reshape(len(target), target.shape[1:].numel()).unique(return_inverse=True)
    names = edges.labels.class_names
    words = [
        f"{value:g}" if names is None else names[int(value)].lower() if value >= 0 else ""
        for value in values.tolist()
    ]
    if rows.size(1) != 1 or not set(words) <= {*YES, *NO} or {"-1", "0"} <= set(words):
        raise ValueError(
            f"The label of a link{of_type(name)} says yes or no, as 1 and 0, but these are "
            f"{quoted(words)}. For a link's strength use `weight_column`, where 0 or less says no. "
            "To predict the label itself, drop `task='link'`."
        )
    return torch.tensor([word in NO for word in words], dtype=torch.bool)[rows[:, 0]]
