"""Numbering the nodes of a batch: the seeds as given, then the others as they first appear."""

import numpy as np
from numpy.typing import NDArray

from pyg_sage_ext.kernels.numba.sampling.numbering import (
    count_within,
    list_within,
    renumber_pairs,
    renumber_shared,
)
from pyg_sage_ext.sampling.limits import check_batch


def extended(array: NDArray, extra: int) -> NDArray:
    """A copy of `array` followed by `extra` unwritten entries."""
    out = np.empty(len(array) + extra, np.int64)
    out[: len(array)] = array
    return out


class SharedRows:
    """One row per node, whichever seed reached it.

    `slots` has an entry per node of the graph: its row plus one, or 0. It is borrowed, and clean
    again after work in proportion to the batch, so a batch's cost does not follow the graph's size.
    """

    subgraph = None

    def __init__(self, seeds: NDArray, slots: NDArray) -> None:
        self.nodes = seeds.copy()
        self.slots = slots
        slots[seeds[::-1]] = np.arange(len(seeds), 0, -1)  # a repeated seed: its first row wins

    def renumber(self, source: NDArray) -> None:
        """Replace the node ids in `source` by rows, adding those that are new."""
        known = len(self.nodes)
        nodes = extended(self.nodes, min(len(source), len(self.slots) + 1))
        self.nodes = nodes[: renumber_shared(source, self.slots, nodes, known)]

    def edges_within(self, start: NDArray, degree: NDArray, col: NDArray) -> NDArray:
        """Source row, target row and position, [3, E], of these targets' edges from our nodes."""
        size = count_within(start, degree, col, self.slots)
        check_batch(size)
        edges = np.empty((3, size + 1), np.int64)
        list_within(start, degree, col, self.slots, edges)
        return edges[:, :size]

    def release(self) -> NDArray:
        """Give `slots` back, all zero."""
        dense = len(self.slots) < 16 * len(self.nodes)  # a cache line of slots for each node
        self.slots[slice(None) if dense else self.nodes] = 0
        return self.slots


class DisjointRows:
    """One row per node and seed. `subgraph` is each row's seed, counted from `first`."""

    def __init__(self, seeds: NDArray, first: int) -> None:
        self.nodes = seeds.copy()
        self.subgraph = np.arange(first, first + len(seeds))
        self.table = np.zeros(0, np.int32)  # open addressing; a row plus one, or 0

    def renumber(self, source: NDArray, subgraph: NDArray) -> None:
        """Replace the node ids in `source` by their rows in `subgraph`, adding new ones."""
        known = len(self.nodes)
        most = known + len(source)
        if len(self.table) < 2 * most:
            self.table = np.zeros(1 << (2 * most).bit_length(), np.int32)
            renumber_pairs(
                self.nodes.copy(), self.subgraph, self.table, self.nodes, self.subgraph, 0
            )
        nodes, subgraphs = extended(self.nodes, len(source)), extended(self.subgraph, len(source))
        size = renumber_pairs(source, subgraph, self.table, nodes, subgraphs, known)
        self.nodes, self.subgraph = nodes[:size], subgraphs[:size]
