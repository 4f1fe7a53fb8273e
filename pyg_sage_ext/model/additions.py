"""What a user asks a standing graph to add, checked in full before anything is changed."""

import math
import numbers
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from pyg_sage_ext.graph.appending import Row, as_row
from pyg_sage_ext.graph.graph import EdgeTable, Graph, of_type
from pyg_sage_ext.graph.links import NO, YES, negative_name
from pyg_sage_ext.io.cells.columns import read_numbers, read_times
from pyg_sage_ext.io.cells.spelling import CellError, Spelling, text_of
from pyg_sage_ext.io.names import fold
from pyg_sage_ext.model.growing_edges import GrowingEdges
from pyg_sage_ext.model.growing_nodes import GrowingNodes, Name
from pyg_sage_ext.ops.blocks import EdgeType, NodeType, ends
from pyg_sage_ext.tasks.linker import Linker

_LARGEST = float(np.finfo(np.float32).max)


class Additions(NamedTuple):
    nodes: list[tuple[NodeType, Name, Tensor]]  # each with its row, in the order of their places
    # A weight for each relation, source, target and, where a pair may repeat, place in the call.
    edges: dict[tuple[EdgeType, int, int, int], float]


class Rules(NamedTuple):
    """What an edge must have, and what follows from it."""

    units: dict[EdgeType, float | None]  # of each relation's weights; None if it has none
    mirrors: dict[EdgeType, list[EdgeType]]  # the relations that get an edge's reverse
    default: list[EdgeType]  # those that a plain list of edges might be meant for
    outline: Graph  # the bound graph's, for the names of its columns and the unit of its times
    linker: Linker | None = None
    timed: Collection[EdgeType] = ()  # those whose edges are events

    def may_say_no(self, name: EdgeType) -> bool:
        return self.linker is not None and self.linker.reads_no and name == self.linker.relation

    def repeats(self, name: EdgeType) -> bool:
        """Whether an edge that is there already counts again."""
        head = self.linker
        if head is None or head.repeat_weight is None:
            return name in self.timed
        return name in self.timed or name in (head.relation, negative_name(head.relation))


def checked_additions(
    edges: Any,
    features: Any,
    rules: Rules,
    nodes: dict[NodeType, GrowingNodes],
    incoming: dict[EdgeType, GrowingEdges],
) -> Additions:
    """The nodes and the edges that are new, the edges in every direction that the graph stores."""
    given = list(_edges(edges, rules, nodes))
    values = _values(features, nodes)
    for name, *pair, _ in given:
        for kind, node in zip(ends(name), pair, strict=True):
            if nodes[kind].place(node) is None:
                values[kind].setdefault(node, None)
    places = {kind: nodes[kind].places_for(values[kind]) for kind in nodes}
    added = Additions([], {})
    for kind, new in places.items():
        for node, place in new.items():
            added.nodes.append((kind, node, nodes[kind].encoded(node, place, values[kind][node])))

    def place_of(kind: NodeType, node: Name) -> int:
        known = nodes[kind].place(node)
        return places[kind][node] if known is None else known

    for number, (name, *pair, weight) in enumerate(given, 1):
        source, target = map(place_of, ends(name), pair)
        event = number * rules.repeats(name)
        turned = [(other, target, source, event) for other in rules.mirrors[name]]
        for edge in (name, source, target, event), *turned:
            unit = rules.units[edge[0]]
            scaled = 1.0 if unit is None else weight / unit
            before = None if event else incoming[edge[0]].weight(edge[2], edge[1])
            before = added.edges.get(edge, before)
            if before is None:
                added.edges[edge] = scaled
            elif not math.isclose(before, scaled, rel_tol=1e-6):
                raise ValueError(
                    f"The edge from {pair[0]!r} to {pair[1]!r}{of_type(name)} is there already, "
                    "with another weight. To change a weight, bind the changed graph."
                )
    return added


def _edges(edges: Any, rules: Rules, nodes: dict[NodeType, GrowingNodes]) -> Iterator[Any]:
    """Each edge's relation, source, target and weight."""
    for key, listed in edges.items() if isinstance(edges, Mapping) else [(None, edges)]:
        if not isinstance(listed, Iterable) or isinstance(listed, str | Tensor | np.ndarray):
            raise TypeError(
                f"edges must be a list of (source, target) pairs, not a {type(listed).__name__}. "
                "For an edge_index, give edge_index.t().tolist()."
            )
        if not (listed := list(listed)):
            continue
        name = relation_of(key, list(rules.units), rules.default)
        rows = [_row(edge, name, rules) for edge in listed]
        if cells := [row["time"] for row in rows if "time" in row]:
            _check_times(cells, rules.outline)
        (source, target), head = ends(name), rules.linker
        for edge, row in zip(listed, rows, strict=True):
            weight = _weight(row.get("weight", 1.0), edge)
            says_no = rules.may_say_no(name) and (weight <= 0 or _is(row.get("label"), NO))
            if head and says_no and negative_name(name) not in rules.units:
                raise head.unknown_negatives()
            pair = nodes[source].name(edge[0]), nodes[target].name(edge[1])
            yield negative_name(name) if says_no else name, *pair, weight


def _row(edge: Any, name: EdgeType, rules: Rules) -> Row:
    table, weighted = rules.outline.edges[name], rules.units[name] is not None
    labelled = rules.may_say_no(name) and (table.has_targets or not weighted)
    has = {"weight": weighted, "time": name in rules.timed, "label": labelled}
    row = edge_row(edge, name, table, has, is_link=True)
    if not all(has.get(field) for field in row) or (weighted and "weight" not in row):
        raise _wrong_form(edge, name, has)
    return row


def edge_row(
    edge: Any, name: EdgeType, table: EdgeTable, has: dict[str, bool], is_link: bool
) -> Row:
    """What follows an edge's ends: the weight, the time and the label as far as the relation `has`
    them, and then a dict by column. The label of a link says yes or no."""
    fields = [field for field in has if has[field]]
    rest = list(edge[2:]) if isinstance(edge, tuple | list) else []
    named = as_row(rest.pop()) if rest and isinstance(rest[-1], Mapping) else {}
    for field in fields:
        if (column := fold(table.summary.get(f"{field}_column", ""))) in named:
            named[field] = named.pop(column)
    free = [field for field in fields if field not in named]
    if not isinstance(edge, tuple | list) or len(edge) < 2 or len(rest) > len(free):
        raise _wrong_form(edge, name, has)
    row = named | dict(zip(free, rest, strict=False))
    if not is_link:
        return row
    # A link may leave out its time, or end in it, so a yes or a no can stand in the time's place.
    if free[-2:] == ["time", "label"] and _is(row.get("time"), YES + NO):
        first, second = row["time"], row.get("label")
        if "label" not in row:
            row["label"] = row.pop("time")
        elif not _is(second, YES + NO):
            row |= {"label": first, "time": second}
        elif _is(first, NO) != _is(second, NO):
            raise ValueError(
                f"In {edge!r}, either value could be the label. Name them, as in (source, target, "
                f"{{'time': {first!r}, 'label': {second!r}}})."
            )
    if "label" in row and not _is(row["label"], YES + NO):
        raise ValueError(f"The label of the link {edge!r} must say yes or no, as 1 and 0 do.")
    return row


def _wrong_form(edge: Any, name: EdgeType, has: dict[str, bool]) -> ValueError:
    form = ", ".join(["source", "target", *filter(has.get, has)])
    return ValueError(f"An edge{of_type(name)} must be ({form}), not {edge!r}.")


def _is(value: Any, words: tuple[str, ...]) -> bool:
    return text_of(value).lower() in words


def _weight(value: Any, edge: Any) -> float:
    if isinstance(value, str):
        with suppress(ValueError):
            [value] = read_numbers([value], Spelling(), "weight")
    if not isinstance(value, numbers.Real) or not abs(float(value)) <= _LARGEST:
        raise ValueError(f"The weight of the edge {edge!r} must be a finite number.")
    return float(value)


def _check_times(cells: list[Any], graph: Graph) -> None:
    """This model reads all edges, whatever their times. But a value that is no time was meant as
    something else, and a row after `until` is not to be read."""
    problem = "An edge's time must be a number, or a date such as 2024-01-31"
    try:
        time = torch.from_numpy(read_times(cells, Spelling(), "time"))
    except CellError as error:  # Its advice names keywords of the reader, which `add` lacks.
        raise ValueError(f"{problem}, not {error.faults[0].cell!r}.") from None
    if len(missing := time.isnan().nonzero()):
        raise ValueError(f"{problem}, not {cells[int(missing[0])]!r}.")
    graph.check_added(time)


def relation_of(key: Any, relations: list[EdgeType], default: list[EdgeType]) -> EdgeType:
    """The relation with that edge type or that name."""
    named = [name for name in relations if name and key in (name, name[1])]
    if len(found := default if key is None else named) == 1:
        return found[0]
    if None in relations:
        raise ValueError(f"The graph has one unnamed relation, not {key!r}. Give a list of edges.")
    asked = "Give the edges by relation" if key is None else f"{key!r} does not name one relation"
    example = relations[0]
    raise ValueError(f"{asked}, as in {{{example}: edges}}. The graph has {relations}.")


def values_by_type(features: Any, types: list[NodeType]) -> Mapping[NodeType, Mapping[Any, Any]]:
    if features is None:
        return {}
    by_type = {None: features} if None in types or not isinstance(features, Mapping) else features
    if any(kind not in types or not isinstance(rows, Mapping) for kind, rows in by_type.items()):
        typed = f"{{type: {{node: values}}}}, with types from {types}"
        raise ValueError(f"features must be {'{node: values}' if None in types else typed}.")
    return by_type


def _values(features: Any, nodes: dict[NodeType, GrowingNodes]) -> dict[NodeType, dict[Name, Any]]:
    """The raw values of each type's new nodes."""
    values: dict[NodeType, dict[Name, Any]] = {kind: {} for kind in nodes}
    for kind, rows in values_by_type(features, list(nodes)).items():
        for node, row in rows.items():
            name = nodes[kind].name(node)
            if nodes[kind].place(name) is not None or name in values[kind]:
                raise ValueError(
                    f"Node {node!r}{of_type(kind)} is in the graph already. To change its "
                    "features, bind the changed graph."
                )
            values[kind][name] = row
    return values
