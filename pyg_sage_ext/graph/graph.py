"""A graph as it travels from the files to training: typed tables of nodes and of edges.

Everything is keyed by node type or edge type. A homogeneous graph has the one key None.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from pyg_sage_ext.graph.column import Column
from pyg_sage_ext.graph.examples import Examples
from pyg_sage_ext.ops.blocks import EdgeType, NodeType, ends
from pyg_sage_ext.sampling.topology import Topology

_OTHER_UNIT = 300  # Times that are all so many times as large count something else.


def of_type(name: NodeType | EdgeType) -> str:
    """Words that name a type in a message, and none for a homogeneous graph."""
    return "" if name is None else f" of {name!r}"


@dataclass(frozen=True, eq=False)
class NodeTable:
    """The nodes of one type. Their features are a matrix `x` or a table of `columns`, never both.

    Attributes:
        ids: Distinct text for each node. Without it, a node is known by its position.
        x: Dense or sparse, and perhaps a memory map.
        feature_names: Of the columns of `x`.
        time: When each node came to be, in float64. NaN is a node that has always been there.
        summary: Counts of what was read, for the user.
    """

    count: int
    ids: Sequence[str] | None = None
    x: Tensor | None = None
    feature_names: list[str] | None = None
    columns: dict[str, Column] = field(default_factory=dict)
    time: Tensor | None = None
    summary: dict[str, Any] = field(default_factory=dict)

    @property
    def has_features(self) -> bool:
        return self.x is not None or bool(self.columns)

    def ids_at(self, nodes: Tensor | None = None) -> Sequence[Any]:
        """The ids of the positions `nodes`, or of all. Without ids, the positions stand in."""
        ids = range(self.count) if self.ids is None else self.ids
        return ids if nodes is None else [ids[node] for node in nodes.tolist()]

    def called(self, node: int) -> str:
        """A node in a message."""
        return f"Node {node if self.ids is None else self.ids[node]!r}"


@dataclass(frozen=True, eq=False)
class EdgeTable:
    """The checked edges of one relation. Messages go from row 0 of `index`, [2, E], to row 1.

    Attributes:
        weight: What each message is multiplied by, in float32.
        time: When each edge came to be, in int64 or float64.
        directed: False if every edge is also stored turned round: in this table if both ends have
            one type, and else in its reverse. None if a user's graph does not say.
        reverse_of: The relation whose edges these are, turned round.
        summary: Counts of what was read, for the user.
        columns: The edges' features.
        labels: A row for each edge, if the edges have targets or a split.
    """

    index: Tensor
    weight: Tensor | None = None
    time: Tensor | None = None
    directed: bool | None = None
    reverse_of: EdgeType = None
    summary: dict[str, Any] = field(default_factory=dict)
    columns: dict[str, Column] = field(default_factory=dict)
    labels: Examples | None = None

    @property
    def has_targets(self) -> bool:
        return self.labels is not None and self.labels.target is not None

    def take(self, which: Tensor) -> "EdgeTable":
        """Those that a mask or a list of positions selects."""
        weight, time = (
            None if values is None else values[which.to(values.device)]
            for values in (self.weight, self.time)
        )
        index = self.index[:, which.to(self.index.device)]
        columns = {name: each.take(which.cpu().numpy()) for name, each in self.columns.items()}
        labels = None if self.labels is None else self.labels.take(which.cpu())
        return replace(self, index=index, weight=weight, time=time, columns=columns, labels=labels)

    def turned(self, name: EdgeType) -> "EdgeTable":
        """As the reverse of the relation `name`, which keeps the labels."""
        return replace(self, index=self.index.flip(0), reverse_of=name, summary={}, labels=None)


@dataclass(frozen=True, eq=False)
class Graph:
    """The methods that drop edges return new graphs on the same nodes.

    Attributes:
        predict: The relation whose links are to be predicted, if one is marked.
        directed: How the edges were read. None if a user's graph does not say.
        read_options: What a model must remember in order to read new files in the same way.
        summary: What was read, for the user.
        until: The time after which no edge carries a message, though it may keep its label.
    """

    nodes: dict[NodeType, NodeTable]
    edges: dict[EdgeType, EdgeTable]
    predict: EdgeType = None
    directed: bool | None = None
    read_options: dict[str, Any] = field(default_factory=dict)
    summary: dict[str, Any] = field(default_factory=dict)
    until: float | None = None

    @cached_property
    def num_nodes(self) -> dict[NodeType, int]:
        return {node_type: nodes.count for node_type, nodes in self.nodes.items()}

    @property
    def device(self) -> torch.device:
        return next(iter(self.edges.values())).index.device

    @property
    def given_relations(self) -> list[EdgeType]:
        """Those that are not another's reverse."""
        return [name for name, edges in self.edges.items() if edges.reverse_of is None]

    def with_reverses(self, names: Sequence[EdgeType] | None = None) -> "Graph":
        """With a relation ``rev_NAME`` after each of `names`. By default, these are the relations
        between two types that are not directed."""
        if names is None:
            between = [name for name in self.given_relations if len(set(ends(name))) == 2]
            names = [name for name in between if not self.edges[name].directed]
        edges = {}
        for name, table in self.edges.items():
            edges[name] = table
            if name is not None and name in names:
                edges[name[2], f"rev_{name[1]}", name[0]] = table.turned(name)
        return replace(self, edges=edges)

    @cached_property
    def _periods(self) -> dict[NodeType | EdgeType, Tensor]:
        """The earliest and the latest time of each table that has times, so that a request need
        not read them all. A homogeneous graph has its nodes' under the key ""."""
        of_nodes = {name or "": nodes.time for name, nodes in self.nodes.items()}
        found: dict[Any, Any] = of_nodes | {name: edges.time for name, edges in self.edges.items()}
        known = {name: time[~time.isnan()] for name, time in found.items() if time is not None}
        return {name: torch.stack(t.aminmax()) if len(t) else t for name, t in known.items()}

    @property
    def has_times(self) -> bool:
        return bool(self._periods)

    @property
    def latest_time(self) -> float:
        latest = max((float(each[1]) for each in self._periods.values() if len(each)), default=0.0)
        return latest if self.until is None else min(latest, self.until)

    def check_unit(self, time: Tensor, what: str) -> None:
        """Refuses times that are not of the tables' unit, such as years beside dates."""
        for name, own in self._periods.items():
            if len(own) and len(time):
                (small, large) = sorted((time.double(), own.double()), key=lambda t: float(t.max()))
                # Dates written as 20240131 are less than a hundred times below their seconds.
                is_digits = small.min() > 19000000 and small.max() < 22000000
                if large.min() > (2 if is_digits else _OTHER_UNIT) * small.abs().max().clamp(min=1):
                    raise ValueError(
                        f"{what} holds {float(time[0]):.10g}, but the times{of_type(name or None)} "
                        f"are like {float(own[0]):.10g}. Give both in one unit. A date counts as "
                        "its seconds since 1970."
                    )

    def check_added(self, time: Tensor) -> None:
        """Refuses the times of new rows if they would be read wrongly, or never."""
        self.check_unit(time, "A new row")
        if self.until is not None and (time > self.until).any():
            raise ValueError(
                "The graph was read with `until`, so a later row would never be seen. Bind a graph "
                "that was read without it."
            )

    def outline(self) -> "Graph":
        """With only each relation's earliest and latest edge, which is all that `check_added`
        needs, and with no features of nodes."""
        kept = {
            name: torch.stack([edges.time.argmin(), edges.time.argmax()])
            if edges.time is not None and len(edges.time)
            else torch.arange(0)
            for name, edges in self.edges.items()
        }
        nodes = {name: NodeTable(each.count, time=each.time) for name, each in self.nodes.items()}
        return replace(self.keeping(kept), nodes=nodes)

    def edge_times(self, name: EdgeType) -> Tensor:
        """From when each edge exists: the latest of its own time and its ends', in float64 on the
        host. Where there is none, it has always been there."""
        edges = self.edges[name]
        time = torch.full((edges.index.size(1),), -torch.inf, dtype=torch.float64)
        if edges.time is not None:
            time = time.fmax(edges.time.double())
        for node_type, nodes in zip(ends(name), edges.index, strict=True):
            if (node_time := self.nodes[node_type].time) is not None:
                time = time.fmax(node_time[nodes.cpu()])
        return time

    def topology(
        self,
        units: Mapping[EdgeType, float | None],
        timed: bool = False,
        attrs: dict[EdgeType, Tensor] | None = None,
    ) -> Topology:
        """The edges compressed, with each relation's weights divided by its unit. If `timed`, each
        node's edges are in order of `edge_times`, for a sampler that gets the seeds' times.
        `attrs` are the encoded features of some relations."""
        weights = {
            name: edges.weight if units[name] == 1 else edges.weight / (units[name] or 1)
            for name, edges in self.edges.items()
            if edges.weight is not None
        }
        index = {name: edges.index for name, edges in self.edges.items()}
        times = {name: self.edge_times(name) for name in self.edges} if timed else None
        return Topology.from_edges(index, self.num_nodes, weights, times, attrs)

    def count_edges(self, name: EdgeType, end: int) -> Tensor:
        """How many edges of a relation have each node as their source (0) or target (1)."""
        size = self.num_nodes[ends(name)[end]]
        return torch.bincount(self.edges[name].index[end], minlength=size)

    def degree(self, node_type: NodeType = None, outgoing: bool = False) -> Tensor:
        """The number of edges into each node, or out of it, over all relations."""
        total = torch.zeros(self.num_nodes[node_type], dtype=torch.int64, device=self.device)
        for name in self.edges:
            if ends(name)[end := int(not outgoing)] == node_type:
                total += self.count_edges(name, end)
        return total

    def keeping(self, which: Mapping[EdgeType, Tensor]) -> "Graph":
        """With only some edges of the relations in `which`, by mask or by position."""
        taken = {name: self.edges[name].take(some) for name, some in which.items()}
        return replace(self, edges=self.edges | taken)

    def without_nodes(self, hidden: Mapping[NodeType, Tensor]) -> "Graph":
        """Without any edge that touches a node of the masks `hidden`."""
        kept: dict[EdgeType, Tensor] = {}
        for name, edges in self.edges.items():
            for node_type, nodes in zip(ends(name), edges.index, strict=True):
                if node_type in hidden:
                    clear = ~hidden[node_type].to(self.device)[nodes]
                    kept[name] = kept[name] & clear if name in kept else clear
        return self.keeping(kept)

    def before(self, time: float) -> "Graph":
        """Without the edges of that time or later, and those of such nodes."""
        return self.keeping({name: self.edge_times(name) < time for name in self.edges})

    def without_later_labels(self) -> "Graph":
        """Without the edges after `until` that stayed for their targets, which a link has no use
        for."""
        return self if self.until is None else self.before(math.nextafter(self.until, math.inf))

    def ending_at(self, until: float) -> "Graph":
        """Without the edges that are later than `until`. Those with targets stay, as examples."""
        if not self.has_times:
            raise ValueError("`until` needs times. Name their column with `time_column`.")
        self.check_unit(torch.tensor([until], dtype=torch.float64), "`until`")
        labelled = [k for k, edges in self.edges.items() if edges.has_targets]
        names = [
            k
            for k, edges in self.edges.items()
            if k not in labelled and (edges.reverse_of is None or edges.reverse_of not in labelled)
        ]
        graph = self.keeping({name: self.edge_times(name) <= until for name in names})
        return replace(graph, until=until)
