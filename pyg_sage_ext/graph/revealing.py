"""The edges that would give a link away.

Such an edge joins the same two nodes, in any relation and in either direction. Or it joins one of
them to a node that belongs to the other alone, as an order belongs to its customer.
"""

from collections.abc import Iterator

import torch
from torch import Tensor

from pyg_sage_ext.graph.graph import Graph
from pyg_sage_ext.ops.blocks import EdgeType, NodeType, ends

_Owners = dict[NodeType, list[Tensor]]  # for each way of belonging: every node's owner, or -1

_STEPS = 2  # A line belongs to an order, and so to the order's customer.


class Revealing:
    """Which pair of a source and a target of `relation` each edge stands for.

    Attributes:
        private: The further types whose every node belongs to one source or to one target.
    """

    def __init__(self, graph: Graph, relation: EdgeType) -> None:
        source, target = self._ends = ends(relation)
        self._width, self.private = graph.num_nodes[target], set[NodeType]()
        self._sources = self._owners(graph, source)
        self._targets = self._sources if source == target else self._owners(graph, target)

    def keys(self, pairs: Tensor) -> Tensor:
        """One number for each of `pairs`, [2, L]. Within one type, it is the same both ways."""
        source, target = pairs.cpu().long()
        if self._ends[0] == self._ends[1]:
            source, target = source.minimum(target), source.maximum(target)
        return source * self._width + target

    def edges(self, graph: Graph, name: EdgeType) -> Iterator[tuple[Tensor, Tensor]]:
        """The positions of some edges of a relation, and the `keys` of what they stand for."""
        index, kinds = graph.edges[name].index.cpu().long(), ends(name)
        for end in (0,) if self._sources is self._targets else (0, 1):
            for sources in self._sources.get(kinds[end], ()):
                for targets in self._targets.get(kinds[1 - end], ()):
                    pairs = torch.stack([sources[index[end]], targets[index[1 - end]]])
                    places = (pairs >= 0).all(0).nonzero().view(-1)
                    yield places, self.keys(pairs[:, places])

    def without(self, graph: Graph, links: Tensor, time: Tensor | None) -> Graph:
        """Without the edges that stand for `links`, but for those known to be earlier than the
        link's `time`: a view before a purchase is what the model is there to read."""
        if not links.size(1):
            return graph
        keys, link = self.keys(links).unique(return_inverse=True)
        first = torch.full((len(keys),), -torch.inf, dtype=torch.float64)
        if time is not None:
            first.scatter_reduce_(0, link, time, "amin", include_self=False)
        kept: dict[EdgeType, Tensor] = {}
        for name in graph.edges:
            for places, found in self.edges(graph, name):
                at = torch.searchsorted(keys, found).clamp_(max=len(keys) - 1)
                when = graph.edge_times(name)[places]
                shown = (keys[at] != found) | (when.isfinite() & (when < first[at]))
                mask = kept.setdefault(name, torch.ones(graph.edges[name].index.size(1)).bool())
                mask[places[~shown]] = False
        return graph.keeping(kept)

    def _owners(self, graph: Graph, kind: NodeType) -> _Owners:
        found: _Owners = {kind: [torch.arange(graph.num_nodes[kind])]}
        for _ in range(_STEPS):
            known = dict(found)
            for name, edges in graph.edges.items():
                for near, far in (0, 1), (1, 0):
                    if (other := ends(name)[far]) in known or other in self._ends:
                        continue
                    for owners in known.get(ends(name)[near], ()):
                        index = edges.index.cpu().long()
                        mine = _only(index[far], owners[index[near]], graph.num_nodes[other])
                        if bool((mine[index[far]] >= 0).all()) and index.size(1):
                            self.private.add(other)
                        ways = found.get(other, [])
                        if (mine >= 0).any() and not any(torch.equal(mine, each) for each in ways):
                            found[other] = [*ways, mine]
        return found


def _only(nodes: Tensor, owners: Tensor, count: int) -> Tensor:
    """For each of `count` nodes, the one owner that all its entries name, or else -1."""
    low, high = (
        owners.new_full((count,), -1).scatter_reduce_(0, nodes, owners, how, include_self=False)
        for how in ("amin", "amax")
    )
    return torch.where(low == high, low, -1)
