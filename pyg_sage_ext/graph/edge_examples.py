"""Edges as the things to predict, and the edges that stand for the same pair."""

from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from pyg_sage_ext.graph.examples import Examples
from pyg_sage_ext.graph.graph import EdgeTable, Graph, of_type
from pyg_sage_ext.ops.blocks import EdgeType, ends


@dataclass(frozen=True)
class LabelledEdges:
    """The relation whose edges have the targets. An `undirected` one is within one type, and holds
    each edge in both directions."""

    relation: EdgeType
    undirected: bool

    @staticmethod
    def of(graph: Graph) -> "LabelledEdges | None":
        found = [name for name, edges in graph.edges.items() if edges.has_targets]
        if len(found) > 1:
            raise ValueError(
                f"The edges of both {found[0]} and {found[1]} have labels, but a model predicts "
                "one relation. Keep the labels of one."
            )
        if not found:
            return None
        (name,), edges = found, graph.edges[found[0]]
        both_ways = _is_symmetric(edges) if edges.directed is None else not edges.directed
        return LabelledEdges(name, both_ways and len(set(ends(name))) == 1)

    def examples(self, graph: Graph) -> Examples:
        """Each edge once, at the time from which it exists if the graph has times."""
        edges = graph.edges[self.relation]
        pairs, time = edges.index.cpu().long().T, None
        if graph.has_times:
            time = graph.edge_times(self.relation)
            if time.isinf().any():
                raise ValueError(
                    f"The graph has times, but the edges{of_type(self.relation)} have none, so "
                    "they would read what came after them. Give their `time_column`."
                )
        labels = edges.labels or Examples(ends(self.relation)[0], pairs)
        examples = replace(labels, nodes=pairs, time=time, columns=edges.columns)
        return examples.take(pairs[:, 0] <= pairs[:, 1]) if self.undirected else examples

    def orientations(self, name: EdgeType, edges: EdgeTable) -> list[tuple[int, int]]:
        """Each way in which an edge of `name` can join a pair: the ends of the pair that are its
        source and its target."""
        if name == self.relation and not self.undirected:
            return [(0, 1)]
        if self.is_reverse(name, edges):
            return [(1, 0)]
        own = ends(self.relation)
        return [way for way in ((0, 1), (1, 0)) if ends(name) == (own[way[0]], own[way[1]])]

    def is_reverse(self, name: EdgeType, edges: EdgeTable) -> bool:
        if self.relation is None:
            return name is not None
        return edges.reverse_of == self.relation

    def without(self, graph: Graph, hidden: Examples) -> Graph:
        """Without the edges, in any relation, that join a pair of `hidden` at its time."""
        kept: dict[EdgeType, Tensor] = {}
        for name, edges in graph.edges.items():
            for way in self.orientations(name, edges):
                keys = [edges.index.cpu().numpy(), hidden.nodes.T[list(way)].numpy()]
                columns = [*np.concatenate(keys, 1)]
                if hidden.time is not None:
                    columns.append(torch.cat([graph.edge_times(name), hidden.time]).numpy())
                groups, count = _groups(columns), edges.index.size(1)
                clear = torch.from_numpy(~np.isin(groups[:count], groups[count:]))
                kept[name] = kept[name] & clear if name in kept else clear
        return graph.keeping(kept)


def has_repeats(pairs: Tensor) -> bool:
    return len(pairs) > 1 and int(_groups([*pairs.T.numpy()]).max()) + 1 < len(pairs)


def _groups(columns: list[np.ndarray]) -> np.ndarray:
    """A number for each row, from 0, which is the same where all `columns` are."""
    order = np.lexsort(columns)
    differs = np.any([column[order][1:] != column[order][:-1] for column in columns], 0)
    groups = np.zeros(len(order), np.int64)
    groups[order[1:]] = differs.cumsum()
    return groups


def _is_symmetric(edges: EdgeTable) -> bool:
    """Whether each edge is there turned round, with the same label."""
    assert edges.labels is not None and edges.labels.target is not None
    (source, target), y = edges.index.cpu().numpy(), edges.labels.target
    cells = y.double().nan_to_num(-1).reshape(len(y), -1).numpy()
    columns = [np.append(source, target), np.append(target, source), *np.tile(cells, (2, 1)).T]
    return np.array_equal(*np.sort(_groups(columns).reshape(2, -1)))
