"""Kernels that choose edges.

Target i may draw from the positions `start[i]` to `start[i] + degree[i] - 1`, and fills the edges
`pointers[i]` to `pointers[i + 1] - 1`. It is row `first + i` of the batch, which keys its draws, so
threads can share the targets in any way.
"""

import numpy as np
from numpy.typing import NDArray

from pyg_sage_ext.kernels.numba.jit import inline, serial
from pyg_sage_ext.kernels.numba.sampling.hashing import below, bits, fraction
from pyg_sage_ext.kernels.numba.simd import prefetch
from pyg_sage_ext.kernels.numba.threads import share, share_rows, thread_count, threaded

AHEAD = 48  # how many edges before its use a scattered read is requested
_SCATTERED = 4  # the work of one scattered read, in elements read in order


def find_spans(rowptr: NDArray, targets: NDArray) -> tuple[NDArray, NDArray]:
    """The `start` and the `degree` of the whole rows of `targets`."""
    start, degree = np.empty(len(targets), np.int64), np.empty(len(targets), np.int64)
    _find_spans(_SCATTERED * len(targets), rowptr, targets, start, degree)
    return start, degree


@threaded
def _find_spans(
    part: int, parts: int, rowptr: NDArray, targets: NDArray, start: NDArray, degree: NDArray
) -> None:
    low, high = share(len(targets), part, parts)
    for i in range(low, high):
        prefetch(rowptr, targets[np.uint64(min(i + AHEAD, len(targets) - 1))])
        node = np.uint64(targets[i])
        start[i] = rowptr[node]
        degree[i] = rowptr[node + np.uint64(1)] - rowptr[node]


@serial
def count_draws(degree: NDArray, fanout: int, replace: bool, pointers: NDArray) -> tuple[int, int]:
    """Fill `pointers`. Returns the number of edges and the greatest degree."""
    total = longest = pointers[0] = 0
    for i in range(len(degree)):
        size = degree[i]
        total += fanout if size > 0 and (replace or 0 <= fanout < size) else size
        pointers[i + 1], longest = total, max(longest, size)
    return total, longest


# `start`, `degree`, `pointers`, `first`, the key, and whether an edge may be drawn again.
Draw = tuple[NDArray, NDArray, NDArray, int, np.uint64, bool]
Edges = tuple[NDArray, NDArray, NDArray]  # to fill with sources, target rows and positions


def draw_uniform(draw: Draw, longest: int, col: NDArray, edges: Edges) -> None:
    """Fill `edges`. Unless edges may be drawn again, no degree is above `longest`."""
    taken = np.zeros((thread_count(), longest), np.bool_)
    _draw_uniform(2 * _SCATTERED * len(edges[0]), *draw, col, taken, *edges)


@inline
def _own_targets(pointers: NDArray, part: int, parts: int, scratch: NDArray) -> tuple[int, int]:
    parts = min(parts, len(scratch))  # torch's thread count may have risen since that was made
    return share_rows(pointers, part, parts) if part < parts else (0, 0)


@threaded
def _draw_uniform(
    part: int,
    parts: int,
    start: NDArray,
    degree: NDArray,
    pointers: NDArray,
    first: int,
    key: np.uint64,
    replace: bool,
    col: NDArray,
    scratch: NDArray,
    source: NDArray,
    target: NDArray,
    position: NDArray,
) -> None:
    low, high = _own_targets(pointers, part, parts, scratch)
    taken, fetched = scratch[part % len(scratch)], pointers[low]
    for i in range(low, high):
        base, size, begin, end = start[i], degree[i], pointers[i], pointers[i + 1]
        wanted, row_key = end - begin, bits(key, first + i)
        if replace:
            for j in range(wanted):
                position[np.uint64(begin + j)] = base + below(bits(row_key, j), size)
        elif wanted == size:
            for j in range(wanted):
                position[np.uint64(begin + j)] = base + j
        else:
            # Floyd's draw: every subset is equally likely, and no draw is ever rejected.
            for j in range(wanted):
                top = size - wanted + j
                offset = below(bits(row_key, j), top + 1)
                offset = top if taken[np.uint64(offset)] else offset
                taken[np.uint64(offset)] = True
                position[np.uint64(begin + j)] = base + offset
            for e in range(begin, end):
                taken[np.uint64(position[np.uint64(e)] - base)] = False
        # A source is requested now and read some rows later: drawing hides the wait for memory.
        for e in range(begin, end):
            target[np.uint64(e)] = first + i
            prefetch(col, position[np.uint64(e)])
        ready = end if i == high - 1 else end - AHEAD
        while fetched < ready:
            source[np.uint64(fetched)] = col[np.uint64(position[np.uint64(fetched)])]
            fetched += 1


@inline
def _add_up(tree: NDArray, size: int) -> None:
    for node in range(size - 1, 0, -1):
        tree[np.uint64(node)] = tree[np.uint64(2 * node)] + tree[np.uint64(2 * node + 1)]


def draw_weighted(draw: Draw, longest: int, weight: NDArray, edges: Edges) -> None:
    """Fill all but the sources of `edges`, each draw in proportion to the weights that are left."""
    trees = np.empty((thread_count(), 2 * longest))
    _draw_weighted(8 * _SCATTERED * len(edges[0]), *draw, weight, trees, *edges[1:])


@threaded
def _draw_weighted(
    part: int,
    parts: int,
    start: NDArray,
    degree: NDArray,
    pointers: NDArray,
    first: int,
    key: np.uint64,
    replace: bool,
    weight: NDArray,
    trees: NDArray,
    target: NDArray,
    position: NDArray,
) -> None:
    """A row's weights are the leaves of a tree, whose inner nodes are their children's sums."""
    low, high = _own_targets(pointers, part, parts, trees)
    tree = trees[part % len(trees)]
    for i in range(low, high):
        base, size, begin, end = start[i], degree[i], pointers[i], pointers[i + 1]
        wanted = end - begin
        for e in range(begin, end):
            target[e] = first + i
        if wanted == 0 or (wanted == size and not replace):
            for j in range(wanted):
                position[begin + j] = base + j
            continue
        for j in range(size):
            tree[np.uint64(size + j)] = weight[np.uint64(base + j)]
        _add_up(tree, size)
        row_key = bits(key, first + i)
        for j in range(wanted):
            if tree[1] == 0:  # only edges of weight 0 are left: they are equally likely
                for edge in range(size):
                    tree[size + edge] = weight[base + edge] == 0
                _add_up(tree, size)
            point, node = fraction(bits(row_key, j)) * tree[1], 1
            while node < size:
                left = tree[np.uint64(2 * node)]
                # Rounding must not lead into an empty half.
                right = (point >= left) & (tree[np.uint64(2 * node + 1)] > 0)
                point -= left * right
                node = 2 * node + right
            position[begin + j] = base + node - size
            if not replace:
                # Adding up again, where subtracting would leave a residue of a large weight.
                tree[node] = 0
                while node > 1:
                    node >>= 1
                    tree[np.uint64(node)] = (
                        tree[np.uint64(2 * node)] + tree[np.uint64(2 * node + 1)]
                    )


@serial
def drop_later(time: NDArray, start: NDArray, degree: NDArray, limit: NDArray) -> None:
    """Shorten each row, which is in order of time, to its edges with `time <= limit[i]`."""
    for i in range(len(start)):
        if i + 8 < len(start):
            prefetch(time, start[i + 8] + degree[i + 8] // 2)
        low, high = start[i], start[i] + degree[i]
        while low < high:
            middle = (low + high) >> 1
            if time[middle] <= limit[i]:
                low = middle + 1
            else:
                high = middle
        degree[i] = low - start[i]


def gather(values: NDArray, position: NDArray, out: NDArray) -> None:
    """`out[:] = values[position]`, with many cache misses in flight at once."""
    _gather(_SCATTERED * len(position), values, position, out)


@threaded
def _gather(part: int, parts: int, values: NDArray, position: NDArray, out: NDArray) -> None:
    low, high = share(len(position), part, parts)
    for e in range(low, high):
        prefetch(values, position[np.uint64(min(e + AHEAD, high - 1))])
        out[e] = values[np.uint64(position[e])]


@serial
def find_links(
    colptr: NDArray, row: NDArray, source: NDArray, target: NDArray, first: NDArray, count: NDArray
) -> None:
    """Fill `first` and `count` with each link's run of edges in a transposed adjacency."""
    for i in range(len(source)):
        low, end = colptr[source[i]], colptr[source[i] + 1]
        high = end
        while low < high:
            middle = (low + high) >> 1
            if row[middle] < target[i]:
                low = middle + 1
            else:
                high = middle
        while high < end and row[high] == target[i]:
            high += 1
        first[i], count[i] = low, high - low


@serial
def add_counts(marks: NDArray, sign: int, values: NDArray) -> None:
    """Add to each of `values`, times `sign`, how many of the rising `marks` are at most it."""
    count = 0
    for i in range(len(values)):
        value = values[i]
        # The edges of a row come together, and seldom have a mark between them.
        if (count > 0 and marks[count - 1] > value) or (
            count < len(marks) and marks[count] <= value
        ):
            count, high = 0, len(marks)
            while count < high:
                middle = (count + high) >> 1
                if marks[middle] <= value:
                    count = middle + 1
                else:
                    high = middle
        values[i] = value + sign * count
