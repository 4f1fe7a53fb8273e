"""What a user asks a standing graph to add, checked in full before anything is changed."""

import math
import numbers
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from pyg_sage_ext.graph.graph import of_type
from pyg_sage_ext.graph.links import negative_name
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
    linker: Linker | None = None
    timed: Collection[EdgeType] = ()  # those whose edges are events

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
        weighted, (source, target) = rules.units[name] is not None, ends(name)
        head = rules.linker
        may_say_no = head is not None and head.reads_no and name == head.relation
        labelled = may_say_no and negative_name(name) in rules.units
        timed = name in rules.timed
        for edge in listed:
            most = 2 + (weighted or labelled) + timed
            if not isinstance(edge, tuple | list) or not 2 + weighted <= len(edge) <= most:
                form = ", ".join(["source", "target", *["weight"] * weighted, *["time"] * timed])
                raise ValueError(f"An edge{of_type(name)} must be ({form}), not {edge!r}.")
            weight = edge[2] if len(edge) > 2 else 1.0
            # This model reads all edges, whatever their times. A lone 0 is a no, and never a time.
            is_no = may_say_no and isinstance(weight, numbers.Real) and float(weight) <= 0
            if timed and len(edge) == 3 and not (weighted or is_no):
                weight = 1.0
            if not isinstance(weight, numbers.Real) or not abs(float(weight)) <= _LARGEST:
                raise ValueError(f"The weight of the edge {edge!r} must be a finite number.")
            says_no = may_say_no and float(weight) <= 0
            if head and says_no and not labelled:
                raise head.unknown_negatives()
            pair = nodes[source].name(edge[0]), nodes[target].name(edge[1])
            yield negative_name(name) if says_no else name, *pair, float(weight)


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
