"""A graph as of any time. This is the one rule for what an example may see: training, scoring,
prediction and serving all draw their batches here.

A node sees what is no later than its time, and an edge what is strictly earlier. That holds at
every hop, and for counts and means too. Each node reads its latest edges, so a batch depends on its
examples alone.
"""

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from pyg_sage_ext.graph.column import DATE
from pyg_sage_ext.graph.encoder import read_as
from pyg_sage_ext.graph.examples import Examples
from pyg_sage_ext.graph.features import Features, side_by_side
from pyg_sage_ext.graph.graph import EdgeTable, Graph, NodeTable
from pyg_sage_ext.graph.labels import as_amounts, as_classes
from pyg_sage_ext.graph.schema import Schema
from pyg_sage_ext.graph.timeline import Timeline, edge_order, node_hashes, pair_order
from pyg_sage_ext.graph.timing import Timing
from pyg_sage_ext.io.cells.spelling import Spelling
from pyg_sage_ext.io.names import places
from pyg_sage_ext.model.readout import OWN
from pyg_sage_ext.ops.blocks import EdgeType, MiniBatch, NodeType, ends
from pyg_sage_ext.sampling.drawn import Drawn
from pyg_sage_ext.sampling.sampler import Sampler
from pyg_sage_ext.sampling.topology import Topology
from pyg_sage_ext.tasks.task import ByType


class Queries(NamedTuple):
    """Examples as a model reads them. Without a time, they see the whole graph."""

    node_type: NodeType
    nodes: Tensor  # [K], or pairs [K, 2]
    time: Tensor | None
    own: Tensor | None  # the features of pairs

    @staticmethod
    def of(examples: Examples, schema: Schema) -> "Queries":
        own, pairs = None, schema.pairs
        if pairs and examples.nodes.dim() == 2:
            own = schema.edge_inputs(pairs.relation, len(examples), examples.columns)
        return Queries(examples.node_type, examples.nodes, examples.time, own)

    def take(self, rows: Tensor) -> "Queries":
        time, own = (None if each is None else each[rows] for each in (self.time, self.own))
        return Queries(self.node_type, self.nodes[rows], time, own)


class History:
    """`features` are each type's inputs that do not depend on the time."""

    def __init__(self, graph: Graph, schema: Schema, features: dict[NodeType, Features]) -> None:
        assert schema.timing is not None
        self._graph, self._timing, self.features = graph, schema.timing, features
        self._hashes = {name: node_hashes(nodes) for name, nodes in graph.nodes.items()}
        self._moments = {name: self._node_moments(name) for name in graph.nodes}
        self._tables, self._lines = message_tables(graph, schema.timing), {}
        for name, (origin, edges) in self._tables.items():
            self._lines[name] = self._timeline(name, origin, edges, schema)
        relations = {name: line.relation for name, line in self._lines.items()}
        self.topology = Topology(graph.num_nodes, relations, {}, torch.device("cpu"), torch.int64)
        self.sampler = Sampler(self.topology, self._timing.fanouts, disjoint=True, latest=True)
        self.latest = graph.latest_time if self._timing.has_times else torch.inf

    def batch(self, queries: Queries, training: bool = False) -> tuple[MiniBatch, ByType]:
        """The blocks of `queries`, and the inputs of every row."""
        drawn, limit, hidden = self._draw(queries, training)
        types = (
            ends(self._timing.pairs.relation)
            if queries.nodes.dim() == 2 and self._timing.pairs
            else [queries.node_type]
        )
        widths = {name: self._timing.edge_width(name) for name in self._lines}
        attrs = {name: self._edge_inputs(drawn, name, limit) for name in widths if widths[name]}
        minibatch = drawn.minibatch(
            [*dict.fromkeys(types)], self.sampler.weights(drawn), False, attrs
        )
        x: ByType = {} if queries.own is None else {OWN: queries.own}
        for node_type, nodes in minibatch.rows.items():
            raw, means = self._node_values(drawn, node_type, limit, queries, hidden)
            timed = torch.cat([self._timing.node_squashes[node_type](raw), *means], 1)
            x[node_type] = side_by_side(self.features[node_type].rows(nodes).cpu(), timed)
        return replace(minibatch, rows={}), x

    def sizes(self, queries: Queries) -> tuple[ByType, dict[EdgeType, Tensor]]:
        """The counts and ages that training meets, from which their scales are learned."""
        drawn, limit, hidden = self._draw(queries, training=True)
        of_nodes = {k: self._node_values(drawn, k, limit, queries, hidden)[0] for k in drawn.nodes}
        return of_nodes, {k: self._edge_ages(drawn, k, limit) for k in self._timing.timed_edges}

    def fingerprint(self) -> Iterator[Tensor]:
        """What a checkpoint must find unchanged, besides the edges and the nodes' own features."""
        yield from self._moments.values()
        for line in self._lines.values():
            yield from (line.time, line.attr)

    def _draw(self, queries: Queries, training: bool) -> tuple[Drawn, Tensor, bool]:
        """Also each seed's limit, and whether a pair's own edges were left out of its draw."""
        timing, nodes = self._timing, queries.nodes
        seeds, limit = {queries.node_type: nodes}, queries.time
        if not timing.has_times:
            # A training edge reads the labels before it in a random order. If it read all but its
            # own, a model could tell its label by what a node's mean then lacks.
            is_edge = training and timing.pairs
            limit = self._order(timing.pairs.relation, nodes.T) if is_edge else None  # type: ignore[union-attr]
        if limit is None:
            limit = torch.full((len(nodes),), self.latest, dtype=torch.float64)
        elif nodes.dim() == 2:
            limit = limit.nextafter(limit.new_tensor(-torch.inf))
        if self._graph.until is not None:
            limit = limit.clamp(max=self._graph.until)
        hidden = (
            nodes.dim() == 2
            and queries.time is None
            and not (timing.has_times and timing.pairs_repeat)
        )
        if nodes.dim() == 2 and timing.pairs:
            source, target = ends(timing.pairs.relation)
            both = {source: nodes.T.reshape(-1)}
            seeds = both if source == target else {source: nodes[:, 0], target: nodes[:, 1]}
            limit = limit.repeat(2)
        seeds = {name: some.contiguous() for name, some in seeds.items()}
        drawn = self.sampler.draw(seeds, 0, {}, limit.contiguous().numpy())
        for name in self._lines if hidden else ():
            self._drop_own(drawn, name, nodes)
        return drawn, limit, hidden

    def _ways(self, name: EdgeType) -> list[tuple[int, int]]:
        assert self._timing.pairs is not None
        return self._timing.pairs.orientations(name, self._tables[name][1])

    def _drop_own(self, drawn: Drawn, name: EdgeType, pairs: Tensor) -> None:
        edges, (source, target) = drawn.edges[name], ends(name)
        own = torch.zeros(len(edges.source), dtype=torch.bool)
        for first, second in self._ways(name):
            asked = pairs[_seeds(drawn, target)[edges.target] % len(pairs)]
            starts = drawn.nodes[source][edges.source] == asked[:, first]
            own |= starts & (drawn.nodes[target][edges.target] == asked[:, second])
        if own.any():
            per_hop = [int(hop.sum()) for hop in (~own).split(edges.per_hop)]
            drawn.edges[name] = edges._replace(
                source=edges.source[~own],
                target=edges.target[~own],
                position=edges.position[~own],
                per_hop=per_hop,
            )

    def _node_values(
        self, drawn: Drawn, node_type: NodeType, limit: Tensor, queries: Queries, hidden: bool
    ) -> tuple[Tensor, list[Tensor]]:
        """For the type's rows: the counts and ages, and the inputs that need no scaling."""
        timing, nodes, seeds = self._timing, drawn.nodes[node_type], _seeds(drawn, node_type)
        now, asked = limit.index_select(0, seeds), queries.nodes
        raw, means = [now[:, None] - self._moments[node_type].index_select(0, nodes)], []
        for name in timing.counted_into(node_type):
            count, first, last, sums = self._lines[name].received(nodes, now)
            for way in self._ways(name) if hidden else ():
                own, own_sums = self._lines[name].between(asked[:, way], limit[: len(asked)])
                if way == (1, 0) and len(self._ways(name)) == 2:  # A self-loop is there once.
                    apart = asked[:, 0] != asked[:, 1]
                    own, own_sums = own * apart, own_sums * apart[:, None]
                example = seeds % len(asked)
                is_end = nodes == asked[example, way[1]]
                count = count - own[example] * is_end
                sums = sums - own_sums[example] * is_end[:, None]
            columns = [count.double(), *([now - first, now - last] if timing.has_times else [])]
            raw.append(torch.stack(columns, 1))
            means.append((sums / (count[:, None] + 1)).float())  # A few edges say less than many.
        if timing.pairs_repeat:
            other = torch.zeros_like(nodes, dtype=torch.bool)
            if asked.dim() == 2 and timing.pairs:
                for end, of_end in enumerate(ends(timing.pairs.relation)):
                    if of_end == node_type:
                        from_other_end = seeds // len(asked) != end
                        other |= from_other_end & (nodes == asked[seeds % len(asked), end])
            means.append(other[:, None].float())
        return torch.cat(raw, 1), means

    def _edge_ages(self, drawn: Drawn, name: EdgeType, limit: Tensor) -> Tensor:
        edges, time = drawn.edges[name], self._lines[name].own_time
        assert time is not None
        seeds = _seeds(drawn, ends(name)[1]).index_select(0, edges.target)
        return (limit.index_select(0, seeds) - time.index_select(0, edges.position))[:, None]

    def _edge_inputs(self, drawn: Drawn, name: EdgeType, limit: Tensor) -> Tensor:
        attr = self._lines[name].attr.index_select(0, drawn.edges[name].position)
        if name not in self._timing.timed_edges:
            return attr
        ages = self._timing.edge_squashes[name](self._edge_ages(drawn, name, limit))
        return torch.cat([attr, ages], 1)

    def _node_moments(self, node_type: NodeType) -> Tensor:
        """The times from which the type's ages count, [nodes, ages]."""
        nodes, dates = self._graph.nodes[node_type], self._timing.dates[node_type]
        found = [nodes.time] if node_type in self._timing.timed_nodes else []
        columns = list(nodes.columns.values())
        if len(where := places(list(dates), list(nodes.columns))) < len(dates):
            raise ValueError(f"The graph lacks one of the model's columns of dates, {list(dates)}.")
        for (name, day_first), place in zip(dates.items(), where, strict=True):
            column = read_as(columns[place], DATE, Spelling(day_first=day_first), name)
            found.append(torch.from_numpy(column.values).double())
        return torch.stack(found, 1) if found else torch.empty(nodes.count, 0, dtype=torch.float64)  # type: ignore[arg-type]

    def _order(self, name: EdgeType, index: Tensor) -> Tensor:
        pairs = self._timing.pairs
        hashes = (
            self._hashes[k][nodes] for k, nodes in zip(ends(name), index.numpy(), strict=True)
        )
        return pair_order(*hashes, symmetric=bool(pairs and pairs.undirected))  # type: ignore[call-arg, misc]

    def _timeline(
        self, name: EdgeType, origin: EdgeType, edges: EdgeTable, schema: Schema
    ) -> Timeline:
        """`edges` are those of the graph's relation `origin`, perhaps turned round."""
        graph, timing, given = self._graph, self._timing, self._graph.edges[origin]
        # Edges of one time come in an order that depends on no other row of the tables.
        ties = self._order(origin, given.index.cpu())
        time, count = graph.edge_times(origin), given.index.size(1)
        attr = schema.edge_inputs(origin, count, given.columns)
        if timing.pairs and timing.labels and origin == timing.pairs.relation:
            attr = torch.cat([_label_inputs(given, timing), attr], 1)
            time = time if timing.has_times else ties
        unit = schema.relations[origin]
        weight = None if unit is None or given.weight is None else given.weight.cpu() / unit
        order = edge_order(ties, attr, weight)
        weights = {} if weight is None else {name: weight[order]}
        index = {name: edges.index.cpu()[:, order]}
        relation = Topology.from_edges(
            index, graph.num_nodes, weights, {name: time[order]}
        ).relations[name]
        order = order[relation.edge_id]
        own_time = (
            given.time.double()[order]
            if given.time is not None and name in timing.timed_edges
            else None
        )
        return Timeline(relation, attr[order], own_time, timing.averaged(name))


def message_tables(graph: Graph, timing: Timing) -> dict[EdgeType, tuple[EdgeType, EdgeTable]]:
    """For each relation that carries messages: the graph's own that it comes from, and its edges.
    The reverse of the labelled edges is made anew, so that it has their labels in their order."""
    found: dict[EdgeType, tuple[EdgeType, EdgeTable]] = {}
    for name in timing.relations:
        edges = graph.edges.get(name)
        if edges is None or (timing.pairs and timing.pairs.is_reverse(name, edges)):
            assert name is not None
            origin = (
                None if None in graph.edges else (name[2], name[1].removeprefix("rev_"), name[0])
            )
            found[name] = origin, graph.edges[origin].turned(origin)
        else:
            found[name] = name, edges
    return found


def _label_inputs(edges: EdgeTable, timing: Timing) -> Tensor:
    inputs, labels = timing.labels, edges.labels
    assert inputs is not None and labels is not None
    if inputs.mean is None:
        return inputs.encode(as_classes(labels))
    return inputs.encode(as_amounts(labels, NodeTable(0)))


def _seeds(drawn: Drawn, node_type: NodeType) -> Tensor:
    assert drawn.subgraph is not None
    return drawn.subgraph[node_type]
