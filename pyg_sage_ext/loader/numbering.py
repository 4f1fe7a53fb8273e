"""Numbering the nodes of a batch: the seeds as given, then the others as they first appear."""

import numpy as np
from numpy.typing import NDArray

from pyg_sage_ext.kernels.numba.jit import inline, serial
from pyg_sage_ext.kernels.numba.simd import prefetch
from pyg_sage_ext.loader.draws import AHEAD
from pyg_sage_ext.loader.keys import bits
from pyg_sage_ext.loader.limits import check_batch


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
        self.nodes = nodes[: _renumber_shared(source, self.slots, nodes, known)]

    def edges_within(self, start: NDArray, degree: NDArray, col: NDArray) -> NDArray:
        """Source row, target row and position, [3, E], of these targets' edges from our nodes."""
        size = _count_within(start, degree, col, self.slots)
        check_batch(size)
        edges = np.empty((3, size + 1), np.int64)
        _list_within(start, degree, col, self.slots, edges)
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
            _renumber_pairs(
                self.nodes.copy(), self.subgraph, self.table, self.nodes, self.subgraph, 0
            )
        nodes, subgraphs = extended(self.nodes, len(source)), extended(self.subgraph, len(source))
        size = _renumber_pairs(source, subgraph, self.table, nodes, subgraphs, known)
        self.nodes, self.subgraph = nodes[:size], subgraphs[:size]


@serial
def _renumber_shared(source: NDArray, slots: NDArray, nodes: NDArray, size: int) -> int:
    # Whether a node is new cannot be predicted, so the loop has no branch: it always writes the
    # next entry of `nodes`, and moves on only past a new node.
    last = len(source) - 1
    for e in range(len(source)):
        prefetch(slots, source[np.uint64(min(e + AHEAD, last))])
        node = source[e]
        slot = slots[np.uint64(node)]
        new = int(slot == 0)
        nodes[np.uint64(size)] = node
        size += new
        slot += size * new
        slots[np.uint64(node)] = slot
        source[e] = slot - 1
    return size


@inline
def _home(node: int, subgraph: int, mask: np.uint64) -> np.uint64:
    return bits(np.uint64(node), subgraph) & mask


@serial
def _renumber_pairs(
    source: NDArray,
    subgraph: NDArray,
    table: NDArray,
    nodes: NDArray,
    subgraphs: NDArray,
    size: int,
) -> int:
    mask, last = np.uint64(len(table) - 1), len(source) - 1
    for e in range(len(source)):
        later = np.uint64(min(e + AHEAD, last))
        prefetch(table, np.int64(_home(source[later], subgraph[later], mask)))
        node, owner = source[e], subgraph[e]
        place = _home(node, owner, mask)
        row = table[place] - 1
        while row >= 0 and (subgraphs[row] != owner or nodes[row] != node):
            place = (place + np.uint64(1)) & mask
            row = table[place] - 1
        if row < 0:
            row = size
            nodes[row], subgraphs[row] = node, owner
            size += 1
            table[place] = size
        source[e] = row
    return size


@serial
def _count_within(start: NDArray, degree: NDArray, col: NDArray, slots: NDArray) -> int:
    size = 0
    for i in range(len(start)):
        prefetch(col, start[min(i + 4, len(start) - 1)])
        for position in range(start[i], start[i] + degree[i]):
            size += slots[np.uint64(col[np.uint64(position)])] != 0
    return size


@serial
def _list_within(
    start: NDArray, degree: NDArray, col: NDArray, slots: NDArray, edges: NDArray
) -> None:
    size = 0
    for i in range(len(start)):
        prefetch(col, start[min(i + 4, len(start) - 1)])
        for position in range(start[i], start[i] + degree[i]):
            slot = slots[np.uint64(col[np.uint64(position)])]
            e = np.uint64(size)
            edges[0, e], edges[1, e], edges[2, e] = slot - 1, i, position
            size += slot != 0
