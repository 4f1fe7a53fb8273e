"""Kernels that choose edges.

Target i may draw from the positions `start[i]` to `start[i] + degree[i] - 1` and takes
`count[i]` of them. It is row `first + i` of the batch, which keys its draws.
"""

import numpy as np
from numpy.typing import NDArray

from pyg_sage_ext.kernels.numba.jit import inline, serial
from pyg_sage_ext.kernels.numba.sampling.hashing import below, bits, fraction
from pyg_sage_ext.kernels.numba.simd import prefetch

AHEAD = 48  # how many edges before its use a scattered read is requested


@serial
def find_spans(rowptr: NDArray, targets: NDArray, start: NDArray, degree: NDArray) -> None:
    """Fill `start` and `degree` with the whole rows of `targets`."""
    for i in range(len(targets)):
        prefetch(rowptr, targets[np.uint64(min(i + AHEAD, len(targets) - 1))])
        node = np.uint64(targets[i])
        start[i] = rowptr[node]
        degree[i] = rowptr[node + np.uint64(1)] - rowptr[node]


@serial
def count_draws(degree: NDArray, fanout: int, replace: bool, count: NDArray) -> tuple[int, int]:
    """Fill `count`. Returns its sum and the greatest degree."""
    total = longest = 0
    for i in range(len(degree)):
        size = degree[i]
        count[i] = fanout if size > 0 and (replace or 0 <= fanout < size) else size
        total, longest = total + count[i], max(longest, size)
    return total, longest


@serial
def draw_uniform(
    start: NDArray,
    degree: NDArray,
    count: NDArray,
    first: int,
    key: np.uint64,
    replace: bool,
    col: NDArray,
    taken: NDArray,
    source: NDArray,
    target: NDArray,
    position: NDArray,
) -> None:
    """Fill `source`, `target` and `position`. `taken` is all False, and as long as any row."""
    end = fetched = 0
    for i in range(len(start)):
        base, size, wanted = start[i], degree[i], count[i]
        begin, end = end, end + wanted
        row_key = bits(key, first + i)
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
        ready = end if i == len(start) - 1 else end - AHEAD
        while fetched < ready:
            source[np.uint64(fetched)] = col[np.uint64(position[np.uint64(fetched)])]
            fetched += 1


@inline
def _add_up(tree: NDArray, size: int) -> None:
    for node in range(size - 1, 0, -1):
        tree[np.uint64(node)] = tree[np.uint64(2 * node)] + tree[np.uint64(2 * node + 1)]


@serial
def draw_weighted(
    start: NDArray,
    degree: NDArray,
    count: NDArray,
    first: int,
    key: np.uint64,
    replace: bool,
    weight: NDArray,
    tree: NDArray,
    target: NDArray,
    position: NDArray,
) -> None:
    """As `draw_uniform`, each draw in proportion to the weights that are left.

    `tree` has room for twice the longest row: the weights are its leaves, and each inner node
    is the sum of its two children.
    """
    end = 0
    for i in range(len(start)):
        base, size, wanted = start[i], degree[i], count[i]
        begin, end = end, end + wanted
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


@serial
def gather(values: NDArray, position: NDArray, out: NDArray) -> None:
    """`out[:] = values[position]`, with many cache misses in flight at once."""
    last = len(position) - 1
    for e in range(len(position)):
        prefetch(values, position[np.uint64(min(e + AHEAD, last))])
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
