"""Checking edges and grouping them, by a stable counting sort."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from pyg_sage_ext.kernels.interface import Transposed, index_dtype
from pyg_sage_ext.kernels.numba.jit import inline, serial
from pyg_sage_ext.kernels.numba.memory import array, empty, optional
from pyg_sage_ext.kernels.numba.simd import prefetch
from pyg_sage_ext.kernels.numba.threads import share, share_rows, thread_count, threaded

_AHEAD = 16
_EDGES_PER_CHUNK = 1 << 15
_BUCKETS = 256  # at most; more than any machine's threads, and few enough to write side by side


def _chunks(size: int) -> int:
    return min(size // _EDGES_PER_CHUNK, thread_count()) if size >= 2 * _EDGES_PER_CHUNK else 1


@threaded
def _survey(part: int, parts: int, source: Any, target: Any, found: Any) -> None:
    first, last = share(len(found), part, parts)
    for chunk in range(first, last):
        begin, end = share(len(source) - 1, chunk, len(found))
        sources, targets = source[begin : end + 1], target[begin : end + 1]
        least_source = greatest_source = sources[0]
        least_target = greatest_target = targets[0]
        unsorted = False
        for edge in range(len(sources) - 1):
            least_source = min(least_source, sources[edge + 1])
            greatest_source = max(greatest_source, sources[edge + 1])
            least_target = min(least_target, targets[edge + 1])
            greatest_target = max(greatest_target, targets[edge + 1])
            unsorted |= targets[edge + 1] < targets[edge]
        found[chunk, 0], found[chunk, 1] = least_source, greatest_source
        found[chunk, 2], found[chunk, 3], found[chunk, 4] = least_target, greatest_target, unsorted


def survey(source: Tensor, target: Tensor) -> Tensor:
    found = np.empty((_chunks(source.size(0)), 5), np.int64)
    _survey(source.size(0), array(source), array(target), found)
    if len(found) > 1:
        found[0] = np.where([True, False, True, False, False], found.min(0), found.max(0))
    return torch.from_numpy(found[0])


# Each chunk of the edges has its own row of `counts`, so chunks can be placed side by side. Edges
# are grouped by ``key >> shift``.


@threaded
def _count(part: int, parts: int, keys: Any, shift: int, counts: Any) -> None:
    first, last = share(len(counts), part, parts)
    for chunk in range(first, last):
        own = counts[chunk]
        for key in range(len(own)):
            own[key] = 0
        begin, end = share(len(keys), chunk, len(counts))
        for edge in range(begin, end):
            own[np.uint64(keys[edge] >> shift)] += 1


@serial
def _accumulate(counts: Any, pointers: Any) -> None:
    """Turn each count into the place of its first edge."""
    total = 0
    for key in range(counts.shape[1]):
        pointers[key] = total
        for chunk in range(len(counts)):
            counts[chunk, key], total = total, total + counts[chunk, key]
    pointers[-1] = total


@threaded
def _place(
    part: int, parts: int, keys: Any, shift: int, values: Any, places: Any, grouped: Any, order: Any
) -> None:
    first, last = share(len(places), part, parts)
    for chunk in range(first, last):
        own = places[chunk]
        begin, end = share(len(keys), chunk, len(places))
        for edge in range(begin, end):
            prefetch(own, keys[min(edge + 2 * _AHEAD, end - 1)] >> shift)
            coming = own[np.uint64(keys[min(edge + _AHEAD, end - 1)] >> shift)]
            prefetch(grouped, coming)
            key = np.uint64(keys[edge] >> shift)
            place = np.uint64(own[key])
            own[key] += 1
            grouped[place] = values[edge]
            if order is not None:
                prefetch(order, coming)
                order[place] = edge


def _counting_sort(
    keys: np.ndarray, shift: int, values: np.ndarray, chunks: int, outs: tuple[Any, Any, Any]
) -> None:
    """Fill `outs`: the groups' pointers, the grouped values and, unless None, their old places."""
    (pointers, grouped, order), work = outs, len(keys) if chunks > 1 else 0
    counts = np.empty((chunks, len(pointers) - 1), grouped.dtype)
    _count(work, keys, shift, counts)
    _accumulate(counts, pointers)
    _place(work, keys, shift, values, counts, grouped, order)


@threaded
def _sort_buckets(
    part: int,
    parts: int,
    buckets: Any,
    shift: int,
    values: Any,
    pointers: Any,
    grouped: Any,
    order: Any,
) -> None:
    """A counting sort within each bucket, whose keys' pointers first serve as their counts."""
    starts, keys, edges = buckets
    first, last = share_rows(starts, part, parts)
    for bucket in range(first, last):
        low, total = bucket << shift, starts[bucket]
        ends = pointers[low + 1 : low + 1 + (1 << shift)]
        ends[:] = 0
        for at in range(starts[bucket], starts[bucket + 1]):
            ends[np.uint64(keys[at] - low)] += 1
        for place in range(len(ends)):
            ends[place], total = total, total + ends[place]
        for at in range(starts[bucket], starts[bucket + 1]):
            key = np.uint64(keys[at] - low)
            slot = np.uint64(ends[key])
            ends[key] += 1
            grouped[slot] = values[np.uint64(edges[at])]
            if order is not None:
                order[slot] = edges[at]


def _group(
    keys: Tensor, values: Tensor, num_keys: int, dtype: torch.dtype, keep_order: bool
) -> tuple[Tensor, Tensor, Tensor | None]:
    size, key_array = keys.size(0), array(keys)
    pointers, grouped = empty((num_keys + 1,), torch.int64), empty((size,), dtype)
    order = empty((size,), dtype) if keep_order else None
    outs, wanted = (array(pointers), array(grouped), optional(order)), _chunks(size)
    chunks = max(min(wanted, size // (num_keys + 1)), 1)  # counts take no more room than edges
    if wanted <= 2 * chunks:
        _counting_sort(key_array, 0, array(values), chunks, outs)
        return pointers, grouped, order
    # With few edges to a key, as in a sampled batch, most threads would idle. Sorting first by the
    # keys' high bits is twice the work, but all of it is shared.
    shift = ((num_keys - 1) // _BUCKETS).bit_length()
    starts = np.empty((num_keys - 1 >> shift) + 2, np.int64)
    buckets = (starts, array(empty((size,), dtype)), array(empty((size,), dtype)))
    _counting_sort(key_array, shift, key_array, wanted, buckets)
    outs[0][0] = 0
    _sort_buckets(size, buckets, shift, array(values), *outs)
    return pointers, grouped, order


@inline
def _first_of(keys: Any, edge: int, num_keys: int) -> tuple[Any, int]:
    """The key at `edge` of the sorted `keys`, and that key's first edge."""
    if edge == len(keys):
        return num_keys, edge
    low, high = 0, edge
    while low < high:
        middle = (low + high) // 2
        low, high = (middle + 1, high) if keys[middle] < keys[edge] else (low, middle)
    return np.int64(keys[edge]), low


@threaded
def _group_sorted(
    part: int, parts: int, keys: Any, values: Any, pointers: Any, grouped: Any
) -> None:
    begin, end = share(len(keys), part, parts)
    low, begin = _first_of(keys, begin, len(pointers) - 1)
    high, end = _first_of(keys, end, len(pointers) - 1)
    if part == 0:
        low = pointers[0] = 0
    # Free of branches: rows are short, so each end of a row would be mispredicted.
    ends = pointers[low + 1 : high + 1]
    ends[:] = 0
    for edge in range(np.uint64(begin), np.uint64(end)):
        ends[np.uint64(keys[edge] - low)] = np.int64(edge) + 1
        grouped[edge] = values[edge]
    for key in range(len(ends)):
        ends[key] = begin = max(begin, ends[key])


def compress(
    source: Tensor,
    target: Tensor,
    num_targets: int,
    dtype: torch.dtype,
    keep_order: bool,
    is_sorted: bool,
) -> tuple[Tensor, Tensor, Tensor | None]:
    if not is_sorted:
        return _group(target, source, num_targets, dtype, keep_order)
    size = source.size(0)
    rowptr, col = empty((num_targets + 1,), torch.int64), empty((size,), dtype)
    _group_sorted(size, array(target), array(source), array(rowptr), array(col))
    return rowptr, col, torch.arange(size, dtype=dtype, device="cpu") if keep_order else None


@threaded
def _adopt(
    part: int, parts: int, given: Any, num_sources: int, target: Any, copies: Any, faults: Any
) -> None:
    (pointers, index), (rowptr, col), is_bad = given, copies, False
    begin, end = share(len(index), part, parts)
    for edge in range(np.uint64(begin), np.uint64(end)):
        is_bad |= (index[edge] < 0) | (index[edge] >= num_sources)
        col[edge] = index[edge]
    if target is not None:
        keys = target[begin : end + 1]
        for edge in range(len(keys) - 1):
            is_bad |= keys[edge + 1] < keys[edge]
    first, last = share(len(pointers) - 1, part, parts)
    for row in range(first, last):
        begin, end = pointers[row], pointers[row + 1]
        rowptr[row + 1] = end
        if not 0 <= begin <= end <= len(index):
            is_bad = True
        elif target is not None and begin < end:  # being sorted, the rest agree if these two do
            is_bad |= (target[begin] != row) | (target[end - 1] != row)
    if part == 0:
        rowptr[0] = 0
        is_bad |= (pointers[0] != 0) | (pointers[-1] != len(index))
    if is_bad:
        faults[0] = True


def adopt(
    rowptr: Tensor, col: Tensor, num_sources: int, target: Tensor | None
) -> tuple[Tensor, Tensor] | None:
    size, faults = col.size(0), np.zeros(1, np.bool_)
    dtype = index_dtype(num_sources, rowptr.size(0) - 1, size)
    copies = empty(rowptr.shape, torch.int64), empty(col.shape, dtype)
    given, arrays = (array(rowptr), array(col)), tuple(map(array, copies))
    _adopt(size, given, num_sources, optional(target), arrays, faults)
    return None if faults[0] else copies


@threaded
def _owners(part: int, parts: int, rowptr: Any, owners: Any) -> None:
    first, last = share_rows(rowptr, part, parts)
    for row in range(first, last):
        for edge in range(rowptr[row], rowptr[row + 1]):
            owners[np.uint64(edge)] = row


def transpose(rowptr: Tensor, col: Tensor, num_sources: int) -> Transposed:
    owners = empty((col.size(0),), col.dtype)
    _owners(col.size(0), array(rowptr), array(owners))
    colptr, row, position = _group(col, owners, num_sources, col.dtype, True)
    assert position is not None
    return Transposed(colptr, row, position)


@threaded
def _insert_heads(
    part: int,
    parts: int,
    rowptr: Any,
    col: Any,
    heads: Any,
    through: Any,
    apart: bool,
    pointers: Any,
    out: Any,
) -> None:
    first, last = share_rows(rowptr, part, parts)
    for row in range(first, last):
        begin, end = rowptr[row], rowptr[row + 1]
        out[begin + row] = row if heads is None else heads[row]
        for edge in range(begin, end):
            value = col[np.uint64(edge)]
            out[np.uint64(edge + row + 1)] = value if through is None else through[np.uint64(value)]
        if pointers is not None:
            pointers[(1 + apart) * row + 1] = begin + row + 1
            pointers[(1 + apart) * (row + 1)] = end + row + 1


def prepend(rowptr: Tensor, col: Tensor, heads: Tensor) -> Tensor:
    out = empty((col.size(0) + heads.size(0),), col.dtype)
    edges = array(rowptr), array(col), array(heads)
    _insert_heads(out.size(0), *edges, None, False, None, array(out))
    return out


def with_self(
    rowptr: Tensor,
    col: Tensor,
    heads: Tensor | None,
    through: Tensor | None,
    num_sources: int,
    apart: bool,
    dtype: torch.dtype,
) -> tuple[Tensor, Tensor]:
    num_rows = rowptr.size(0) - 1
    pointers = empty(((1 + apart) * num_rows + 1,), torch.int64)
    out, written = empty((num_rows + col.size(0),), dtype), array(pointers)
    written[0], edges = 0, (array(rowptr), array(col), optional(heads), optional(through))
    _insert_heads(out.size(0), *edges, apart, written, array(out))
    return pointers, out
