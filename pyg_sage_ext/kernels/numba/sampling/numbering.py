"""Kernels that give the nodes of a batch their rows. A slot holds a row plus one, or 0."""

import numpy as np
from numpy.typing import NDArray

from pyg_sage_ext.kernels.numba.jit import inline, serial
from pyg_sage_ext.kernels.numba.sampling.draws import AHEAD
from pyg_sage_ext.kernels.numba.sampling.hashing import bits
from pyg_sage_ext.kernels.numba.simd import prefetch


@serial
def renumber_shared(source: NDArray, slots: NDArray, nodes: NDArray, size: int) -> int:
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
def renumber_pairs(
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
def count_within(start: NDArray, degree: NDArray, col: NDArray, slots: NDArray) -> int:
    size = 0
    for i in range(len(start)):
        prefetch(col, start[min(i + 4, len(start) - 1)])
        for position in range(start[i], start[i] + degree[i]):
            size += slots[np.uint64(col[np.uint64(position)])] != 0
    return size


@serial
def list_within(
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
