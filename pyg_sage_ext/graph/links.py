"""The links to predict: which relation holds them, and which of them are held out."""

from typing import NamedTuple

import torch
from torch import Tensor

from pyg_sage_ext.graph.examples import PARTS, Examples
from pyg_sage_ext.graph.graph import Graph
from pyg_sage_ext.graph.randomness import generator
from pyg_sage_ext.ops.adjacency import Adjacency
from pyg_sage_ext.ops.blocks import EdgeType, ends
from pyg_sage_ext.ops.distinct import distinct
from pyg_sage_ext.ops.features import row_entries
from pyg_sage_ext.sampling.hidden import both_directions, reverses

_HELD_OUT = 0.1  # for validation, and as much again for the test


class Lists(NamedTuple):
    """Some nodes for each of a run of others: list i is `nodes[pointers[i]:pointers[i + 1]]`."""

    pointers: Tensor
    nodes: Tensor

    @staticmethod
    def by_source(pairs: Tensor, num_sources: int, num_targets: int) -> "Lists":
        """The targets of each source, from `pairs`, [2, L] on the host."""
        grouped = Adjacency.from_edge_index(pairs, num_targets, num_sources, flipped=True)
        return Lists(grouped.rowptr, grouped.col)

    def take(self, which: Tensor) -> "Lists":
        pointers, places = row_entries(self.pointers, which)
        return Lists(pointers, self.nodes.index_select(0, places).long())

    def owners(self) -> Tensor:
        """The list that each of `nodes` is in."""
        return torch.repeat_interleave(self.pointers.diff(), output_size=len(self.nodes))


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
            keys = (_distinct_keys(graph, other, pairs) for pairs in (index, turned))
            is_mirror = torch.equal(index, turned) or torch.equal(*keys)
        if is_mirror:
            found.append(other)
    return found


def distinct_links(graph: Graph, name: EdgeType) -> Tensor:
    """The pairs [2, L] that a relation joins, in order and on the host, without self-loops."""
    return _pairs(graph, name, _distinct_keys(graph, name, _without_loops(graph, name)[0]))


def hold_out(graph: Graph, name: EdgeType, key: int) -> tuple[Graph, Examples]:
    """The graph to train on, and the links, of which it lacks the validation and test ones.

    Those are each source's latest links, or random ones if the edges have no times. An undirected
    link has no source, so there they are the latest of all, and come in both directions.
    """
    undirected, draws = name in mirrors(graph, name), generator(key)
    pairs, kept = _without_loops(graph, name)
    if undirected:
        pairs = pairs.sort(0).values
    time = graph.edges[name].time
    keys, order = _ordered(_keys(graph, name, pairs), time if time is None else time[kept], draws)
    links = _pairs(graph, name, keys[order])
    owner, order = (links[0] * (not undirected)).sort(stable=True)
    links, counts = links[:, order], torch.bincount(owner)
    later = counts.cumsum(0)[owner] - 1 - torch.arange(len(owner))
    # A random offset rounds each source's tenth up or down, so short lists give their share too.
    offset = torch.rand(len(counts), generator=draws, dtype=torch.float64)
    share = (later + offset[owner]) / counts[owner]
    share[later == counts[owner] - 1] = 1  # A source keeps its first link, to be known by.
    val, test = (
        links[:, (share >= _HELD_OUT) & (share < 2 * _HELD_OUT)],
        links[:, share < _HELD_OUT],
    )

    masks = {}
    for other, held in both_directions({name: torch.cat([val, test], 1)}, graph.edges).items():
        edges = _keys(graph, other, graph.edges[other].index)
        masks[other] = ~torch.isin(edges, _keys(graph, other, held))
    if undirected:
        val, test = (torch.cat([each, each.flip(0)], 1) for each in (val, test))
    rest = graph.keeping(masks)
    parts = [distinct_links(rest, name), val, test]
    codes = torch.arange(len(PARTS)).repeat_interleave(torch.tensor([p.size(1) for p in parts]))
    split = {part: codes == code for code, part in enumerate(PARTS)}
    return rest, Examples(ends(name)[0], torch.cat(parts, 1).T, split=split)


class Timeline:
    """The order in which the links of a relation came about. Equal times are ordered at random.

    Attributes:
        relations: Those that carry the links to their sources. There are none without times.
    """

    def __init__(self, graph: Graph, name: EdgeType, key: int) -> None:
        self._name, time = name, graph.edges[name].time
        self.relations = [] if time is None else mirrors(graph, name)
        if self.relations:
            edges = _keys(graph, name, graph.edges[name].index)
            self._keys, order = _ordered(edges, time, generator(key))
            self._ranks = order.argsort()

    def sorted(self, graph: Graph) -> Graph:
        """The whole graph or a part of it, with the edges of `relations` from first to last."""
        orders = {}
        for other in self.relations:
            places = self._places(graph, graph.edges[other].index.flip(0))
            orders[other] = self._ranks[places].argsort(stable=True)
        return graph.keeping(orders) if orders else graph

    def earlier(self, graph: Graph, links: Tensor) -> dict[EdgeType, Tensor]:
        """For each of `links`, how many edges into its source precede it in a `sorted` graph."""
        found = {}
        for other in self.relations:
            pairs = graph.edges[other].index.cpu().long().flip(0)
            owner, order = pairs[0].sort(stable=True)
            before = torch.arange(len(owner)) - torch.searchsorted(owner, owner)
            least = torch.full_like(self._keys, len(owner))
            least.scatter_reduce_(0, self._places(graph, pairs[:, order]), before, "amin")
            found[other] = least[self._places(graph, links)]
        return found

    def _places(self, graph: Graph, pairs: Tensor) -> Tensor:
        # A graph that only claims to be undirected may have an edge without its reverse.
        places = torch.searchsorted(self._keys, _keys(graph, self._name, pairs))
        return places.clamp_(max=len(self._keys) - 1)


def _ordered(edges: Tensor, time: Tensor | None, draws: torch.Generator) -> tuple[Tensor, Tensor]:
    """The distinct keys of `edges`, and their order: by `time`, and otherwise random."""
    keys, link = edges.unique(return_inverse=True)
    order = torch.randperm(len(keys), generator=draws)
    if time is not None:
        first = time.new_empty(len(keys))  # A link exists from its first time on.
        first.scatter_reduce_(0, link, time, "amin", include_self=False)
        order = order[first[order].argsort(stable=True)]
    return keys, order


def _without_loops(graph: Graph, name: EdgeType) -> tuple[Tensor, Tensor]:
    """A relation's edges between two different nodes, and the mask of those."""
    index, (source, target) = graph.edges[name].index.cpu().long(), ends(name)
    kept = (index[0] != index[1]) | (source != target)
    return index[:, kept], kept


def _keys(graph: Graph, name: EdgeType, pairs: Tensor) -> Tensor:
    """One number for each pair."""
    source, target = pairs.cpu().long()
    return source * graph.num_nodes[ends(name)[1]] + target


def _distinct_keys(graph: Graph, name: EdgeType, pairs: Tensor) -> Tensor:
    return torch.from_numpy(distinct(_keys(graph, name, pairs).numpy()))


def _pairs(graph: Graph, name: EdgeType, keys: Tensor) -> Tensor:
    width = max(graph.num_nodes[ends(name)[1]], 1)
    return torch.stack([keys // width, keys % width])
