"""Compressed edges that take new ones at a cost that does not follow their number."""

from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from pyg_sage_ext.graph.links import Lists
from pyg_sage_ext.ops.blocks import EdgeType, NodeType, ends
from pyg_sage_ext.ops.distinct import distinct
from pyg_sage_ext.sampling.relation import Relation
from pyg_sage_ext.sampling.topology import Topology

ByType = dict[NodeType, NDArray]

_NONE = np.empty(0, np.int64)


class Found(NamedTuple):
    """The edges of some nodes, node after node."""

    counts: NDArray
    others: NDArray  # the node at each edge's other end
    weights: NDArray | None


class GrowingEdges:
    """One relation, grouped by one of its ends. The compressed part never changes, and later edges
    are kept beside it, by node."""

    def __init__(self, pointers: Tensor, others: Tensor, weights: Tensor | None = None) -> None:
        self._pointers, self._others = pointers.numpy(), others.numpy()
        self._weights = None if weights is None else weights.clone().numpy()
        self._later: dict[int, dict[int, list[float]]] = {}

    def add(self, node: int, other: int, weight: float) -> None:
        self._later.setdefault(node, {}).setdefault(other, []).append(weight)

    def weight(self, node: int, other: int) -> float | None:
        """That of the edge between the two, which is 1 without weights. None if there is none."""
        if other in self._later.get(node, ()):
            return self._later[node][other][0]
        if node + 1 >= len(self._pointers):
            return None
        start, stop = self._pointers[node : node + 2].tolist()
        for place in (self._others[start:stop] == other).nonzero()[0]:
            return 1.0 if self._weights is None else float(self._weights[start + place])
        return None

    def of(self, nodes: NDArray) -> Found:
        # Clipping gives a node beyond the compressed part an empty span.
        start = self._pointers.take(nodes, mode="clip")
        counts = self._pointers.take(nodes + 1, mode="clip") - start
        stops = counts.cumsum()
        places = np.repeat(start + counts - stops, counts) + np.arange(counts.sum())
        others = self._others[places].astype(np.int64)
        weights = None if self._weights is None else self._weights[places]
        later = [
            (row, other, weight)
            for row, node in enumerate(nodes.tolist())
            if node in self._later
            for other, repeats in self._later[node].items()
            for weight in repeats
        ]
        if later:
            rows, more, their_weights = map(np.array, zip(*later, strict=True))
            counts += np.bincount(rows, minlength=len(nodes))
            others = np.insert(others, stops[rows], more)
            weights = None if weights is None else np.insert(weights, stops[rows], their_weights)
        return Found(counts, others, weights)

    def lists(self, nodes: Tensor) -> Lists:
        counts, others, _ = self.of(nodes.numpy())
        return Lists(torch.from_numpy(np.append(0, counts.cumsum())), torch.from_numpy(others))


def spread(
    edges: dict[EdgeType, GrowingEdges], nodes: ByType, forwards: bool = False
) -> tuple[ByType, dict[EdgeType, Found]]:
    """The sorted `nodes` together with their neighbours, and the edges that lead to those.

    `edges` are grouped by target or, to go `forwards`, by source.
    """
    reached, found = {kind: [some] for kind, some in nodes.items()}, {}
    for name, relation in edges.items():
        far, near = ends(name)[::-1] if forwards else ends(name)
        found[name] = relation.of(nodes[near])
        reached[far].append(found[name].others)
    return {kind: distinct(np.concatenate(parts)) for kind, parts in reached.items()}, found


def neighbourhood(
    edges: dict[EdgeType, GrowingEdges], kinds: list[NodeType], seeds: ByType, depth: int
) -> tuple[ByType, Topology]:
    """The sorted nodes within `depth` hops of `seeds`, and the edges that `depth` layers read,
    between their places in that order."""
    nodes = {kind: distinct(seeds.get(kind, _NONE)) for kind in kinds}
    for _ in range(depth):
        inner, (nodes, found) = nodes, spread(edges, nodes)
    relations = {}
    for name, (counts, others, weights) in found.items():
        source, target = ends(name)
        rowptr = np.zeros(len(nodes[target]) + 1, np.int64)
        rowptr[np.searchsorted(nodes[target], inner[target]) + 1] = counts
        col = torch.from_numpy(np.searchsorted(nodes[source], others))
        weight = None if weights is None else torch.from_numpy(weights)
        relations[name] = Relation(
            source, target, torch.from_numpy(rowptr.cumsum()), col, None, None, None, weight
        )
    sizes = {kind: len(some) for kind, some in nodes.items()}
    return nodes, Topology(sizes, relations, {}, torch.device("cpu"), torch.int64)
