"""The standing graph of a model that reads times or the features of edges."""

import threading
from collections.abc import Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from pyg_sage_ext.graph.appending import Row, as_row, taken, with_edges, with_nodes
from pyg_sage_ext.graph.graph import EdgeTable, Graph, of_type
from pyg_sage_ext.graph.links import NO, mirrors
from pyg_sage_ext.graph.nodes import IndexedIds, Nodes
from pyg_sage_ext.io.cells.spelling import is_missing, text_of
from pyg_sage_ext.model.additions import edge_row, relation_of, values_by_type
from pyg_sage_ext.model.growing_nodes import Name, name_of, remembered_spelling
from pyg_sage_ext.model.recommend import Recommendation
from pyg_sage_ext.ops.blocks import EdgeType, NodeType, ends
from pyg_sage_ext.ops.transfer import host_by_default
from pyg_sage_ext.tasks.linker import Linker

if TYPE_CHECKING:
    from pyg_sage_ext.model.trained import TrainedModel

Given = dict[EdgeType, list[tuple[Name, Name, Row]]]


class StandingLog:
    """Has the methods of `StandingGraph`. An event may be older than others, and then changes all
    that follows it, so each `add` prepares the whole graph again. A request does not."""

    def __init__(self, trained: "TrainedModel", graph: Graph) -> None:
        self._trained, self._schema, self._lock = trained, trained._network.schema, threading.Lock()
        self._stand_on(graph)
        self._mirrors = {name: mirrors(graph, name) for name in graph.edges}

    @host_by_default()
    def add(self, edges: Any = (), features: Mapping[Any, Any] | None = None) -> None:
        """As `StandingGraph.add`. An edge ends in its time, or in a dict of its time, label and
        features by column. A node's values also hold its time and its foreign keys."""
        with self._lock:
            graph = self._given
            values = {
                node_type: {self._name(node, graph, node_type): row for node, row in rows.items()}
                for node_type, rows in values_by_type(features, list(graph.nodes)).items()
            }
            given = self._edges(graph, edges, values)
            graph, places = self._with_nodes(graph, values, given)
            for name, listed in given.items():
                source, target = (places[node_type] for node_type in ends(name))
                found = [(source[a], target[b], row) for a, b, row in listed]
                graph = self._with_edges(graph, name, found)
            _check_added_times(self._given, graph)
            self._stand_on(graph)

    @host_by_default()
    def predict(self, nodes: Any = None, *, at: Any = None) -> Any:
        """What `TrainedModel.predict` gives."""
        graph, prepared = self._state
        return self._trained._predict(graph, nodes, None, at, prepared)

    @host_by_default()
    def embed(self, nodes: Nodes = None, *, node_type: str | None = None, at: Any = None) -> Tensor:
        """What `TrainedModel.embed` gives."""
        (graph, prepared), kind = self._state, self._trained._node_type(node_type)
        return self._trained._embed(graph, kind, nodes, None, at, prepared)

    @host_by_default()
    def recommend(
        self, nodes: Nodes = None, k: int = 10, *, candidates: Nodes = None
    ) -> Recommendation:
        """What `TrainedModel.recommend` gives. It computes every target's embedding."""
        graph, prepared = self._state
        return self._trained._recommend(graph, nodes, k, candidates, None, prepared)

    def __repr__(self) -> str:
        return f"StandingGraph({sum(self._state[0].num_nodes.values()):,} nodes, {self._trained!r})"

    def _stand_on(self, given: Graph) -> None:
        """Additions go to the user's graph, from which a link model derives further relations."""
        graph = self._trained._network.checked(given)
        indexed = {
            node_type: nodes if nodes.ids is None else replace(nodes, ids=IndexedIds(nodes.ids))
            for node_type, nodes in graph.nodes.items()
        }
        graph = replace(graph, nodes=indexed)
        self._given, self._state = given, (graph, self._trained._prepared(graph))

    def _name(self, node: Any, graph: Graph, node_type: NodeType) -> Name:
        missing = remembered_spelling(self._schema.read_options).missing
        return name_of(node, graph.nodes[node_type].ids, node_type, missing)

    def _edges(self, graph: Graph, edges: Any, values: dict[NodeType, dict[Name, Any]]) -> Given:
        """Also those of the foreign keys in `values`, whose dicts become rows without them."""
        given: Given = {}

        def add(name: EdgeType, source: Any, target: Any, row: Row) -> None:
            first, second = (
                self._name(node, graph, node_type)
                for node, node_type in zip((source, target), ends(name), strict=True)
            )
            if origin := graph.edges[name].reverse_of:
                name, first, second = origin, second, first
            given.setdefault(name, []).append((first, second, row))

        links = head if isinstance(head := self._trained._network.head, Linker) else None
        predicted = links or self._schema.pairs
        default = [predicted.relation] if predicted else graph.given_relations
        for key, listed in edges.items() if isinstance(edges, Mapping) else [(None, edges)]:
            for edge in listed:
                name = relation_of(key, list(graph.edges), default)
                row = _row(edge, name, graph.edges[name], bool(links and name == links.relation))
                add(name, edge[0], edge[1], row)
        for node_type, rows in values.items():
            for node, row in rows.items():
                if not isinstance(row, Mapping):
                    continue
                rows[node] = row = as_row(row)
                for name, table in graph.edges.items():
                    column = (
                        table.summary.get("foreign_key") if ends(name)[0] == node_type else None
                    )
                    if not is_missing(text_of(key := taken(row, column))):
                        add(name, node, key, {})
        return given

    def _with_nodes(
        self, graph: Graph, values: dict[NodeType, dict[Name, Any]], given: Given
    ) -> tuple[Graph, dict[NodeType, dict[Name, int]]]:
        """Also the position of each node that `given` names."""
        tables, places = {}, {}
        for node_type, nodes in graph.nodes.items():
            new = values.get(node_type, {})
            named: list[Any] = [
                e[i] for k in given for i in (0, 1) if ends(k)[i] == node_type for e in given[k]
            ]
            wanted = {*named, *new}
            known = {name: place for place, name in enumerate(nodes.ids_at()) if name in wanted}
            if again := [node for node in new if node in known]:
                raise ValueError(
                    f"Node {again[0]!r}{of_type(node_type)} is in the graph already. To change its "
                    "features, bind the changed graph."
                )
            names = [node for node in dict.fromkeys([*new, *named]) if node not in known]
            if nodes.has_features and (bare := [node for node in names if new.get(node) is None]):
                raise ValueError(
                    f"Node {bare[0]!r}{of_type(node_type)} is new, so it needs an entry in "
                    "`features`."
                )
            if nodes.ids is None:
                names.sort()
                if names != [*range(nodes.count, nodes.count + len(names))]:
                    raise ValueError(
                        f"The new nodes {names} must take the positions from {nodes.count} on."
                    )
            rows: list[Any] = [{} if new.get(node) is None else new[node] for node in names]
            columns = self._schema.node_columns(node_type)
            tables[node_type] = with_nodes(nodes, names, rows, columns) if names else nodes
            places[node_type] = known | {
                name: place for place, name in enumerate(names, nodes.count)
            }
        return replace(graph, nodes=tables), places

    def _with_edges(
        self, graph: Graph, name: EdgeType, listed: list[tuple[int, int, Row]]
    ) -> Graph:
        """With times, repeated edges are events. Without, an edge that is there is refused."""
        turned = [(target, source, row) for source, target, row in listed]
        each = dict.fromkeys(self._mirrors[name], turned)
        each[name] = listed + [edge for edge in each.get(name, ()) if edge[0] != edge[1]]
        edges, encoders = dict(graph.edges), self._schema.edge_encoders or {}
        for other, some in each.items():
            pairs, table = torch.tensor([edge[:2] for edge in some]).T, graph.edges[other]
            rows = [dict(edge[2]) for edge in some]
            for row in rows if other != name else ():
                taken(row, graph.edges[name].summary.get("label_column"), "label")
            columns = encoders[other].known if other in encoders else {}
            table = replace(table, summary=graph.edges[name].summary)
            edges[other] = replace(
                with_edges(table, pairs, rows, columns), summary=graph.edges[other].summary
            )
        if (table := edges[name]).time is None:
            keys = table.index[0].long() * graph.num_nodes[ends(name)[1]] + table.index[1]
            old, new = keys.split([graph.edges[name].index.size(1), len(each[name])])
            if torch.isin(new, old).any() or len(new.unique()) < len(new):
                raise ValueError(
                    f"One of these edges{of_type(name)} is there already. To change an edge, bind "
                    "the changed graph."
                )
        return replace(graph, edges=edges)


def _check_added_times(old: Graph, new: Graph) -> None:
    tables: list[tuple[Any, Any]] = [(old.nodes[k], each) for k, each in new.nodes.items()]
    for before, after in [*tables, *((old.edges[k], each) for k, each in new.edges.items())]:
        if before.time is None or after.time is None:
            continue
        added = after.time[len(before.time) :]
        old.check_added(added[~added.isnan()])


def _row(edge: Any, name: EdgeType, table: EdgeTable, is_link: bool) -> Row:
    """Among links that have labels, which `with_both_answers` has spelt, one without says yes."""
    has = {"weight": table.weight is not None, "time": table.time is not None}
    row = edge_row(edge, name, table, has | {"label": table.has_targets}, is_link)
    if is_link and table.has_targets:
        row["label"] = "no" if text_of(row.get("label")).lower() in NO else "yes"
    return row
