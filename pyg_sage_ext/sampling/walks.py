"""Uniform random walks, as the pairs of nodes that unsupervised training pulls together."""

from collections.abc import Iterator

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from pyg_sage_ext.kernels.numba.sampling.draws import count_draws, draw_uniform
from pyg_sage_ext.sampling.keys import derive, generator
from pyg_sage_ext.sampling.limits import check_batch
from pyg_sage_ext.sampling.relation import Relation
from pyg_sage_ext.sampling.topology import Topology

_PAIRS_AT_ONCE = 1 << 18  # enough that a batch seldom holds two pairs of one walk


class RandomWalks:
    """`walks_per_node` walks of `length` nodes from each node that has a neighbour.

    A step goes to the source of one of the node's incoming edges. A node without any ends the walk.
    """

    def __init__(self, topology: Topology, *, length: int, walks_per_node: int) -> None:
        if length < 2 or walks_per_node < 1:
            raise ValueError(
                f"Asked for {walks_per_node} walks of {length} nodes from each node, "
                "but at least 1 walk of 2 nodes is needed."
            )
        check_batch(length, "nodes of one walk")
        self._relation = relation = topology.relations[None]
        self._starts = np.flatnonzero(relation.rowptr.diff().numpy())
        if not _leads_elsewhere(relation, self._starts):
            raise ValueError("The graph has no edge between two different nodes to walk along.")
        self._length, self._walks_per_node = length, walks_per_node

    def pairs(self, batch_size: int, key: int) -> Iterator[tuple[Tensor, Tensor]]:
        """One epoch of (start, node visited), shuffled, without returns to the start.

        Only the last batch is short. Walks are made as they are needed.
        """
        waiting = torch.empty(2, 0, dtype=torch.int64, device="cpu")
        for pairs in self._chunks(key):
            waiting = torch.cat([waiting, torch.from_numpy(pairs)], dim=1)
            while waiting.size(1) >= batch_size:
                yield waiting[0, :batch_size], waiting[1, :batch_size]
                waiting = waiting[:, batch_size:]
        if waiting.numel():
            yield waiting[0], waiting[1]

    def _chunks(self, key: int) -> Iterator[NDArray]:
        walks = max(_PAIRS_AT_ONCE // (self._length - 1), 1)
        for turn in range(self._walks_per_node):
            turn_key = derive(key, turn)
            shuffler = generator(turn_key)
            starts = shuffler.permutation(self._starts)
            for first in range(0, len(starts), walks):
                pairs = self._walk(starts[first : first + walks], derive(turn_key, first))
                yield pairs.take(shuffler.permutation(pairs.shape[1]), axis=1)

    def _walk(self, starts: NDArray, key: int) -> NDArray:
        """The pairs, [2, P], of one walk from each of `starts`. All walks step together."""
        pairs, nodes = [], starts
        for step in range(self._length - 1):
            start, degree = self._relation.spans(nodes)
            pointers = np.empty(len(degree) + 1, np.int64)
            total, _ = count_draws(degree, 1, True, pointers)
            nodes, walk, position = np.empty((3, total), np.int64)
            draw = (start, degree, pointers, 0, np.uint64(derive(key, step)), True)
            draw_uniform(draw, 0, self._relation.col.numpy(), (nodes, walk, position))
            starts = starts[walk]
            pairs.append(np.stack([starts, nodes]).compress(starts != nodes, axis=1))
        return np.concatenate(pairs, axis=1)


def _leads_elsewhere(relation: Relation, starts: NDArray) -> bool:
    """Whether any edge is not a self-loop. `starts` are the nodes that have edges."""
    col, first = relation.col.numpy(), relation.rowptr.numpy()[starts]
    return any((end.reduceat(col, first) != starts).any() for end in (np.minimum, np.maximum))
