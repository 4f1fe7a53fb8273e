"""Checking edges and grouping them, by a stable counting sort."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from pyg_sage_ext.kernels.interface import Transposed
from pyg_sage_ext.kernels.numba.jit import serial
from pyg_sage_ext.kernels.numba.memory import array, empty, optional
from pyg_sage_ext.kernels.numba.simd import prefetch
from pyg_sage_ext.kernels.numba.threads import share, share_rows, thread_count, threaded

_AHEAD = 16
_EDGES_PER_CHUNK = 1 << 16


@serial
def _survey(source: Any, target: Any) -> Any:
    least_source = greatest_source = source[0]
    least_target = greatest_target = target[0]
    unsorted = False
    for edge in range(len(source) - 1):
        least_source = min(least_source, source[edge + 1])
        greatest_source = max(greatest_source, source[edge + 1])
        least_target = min(least_target, target[edge + 1])
        greatest_target = max(greatest_target, target[edge + 1])
        unsorted |= target[edge + 1] < target[edge]
    return least_source, greatest_source, least_target, greatest_target, np.int64(unsorted)


def survey(source: Tensor, target: Tensor) -> Tensor:
    return torch.from_numpy(np.array(_survey(array(source), array(target)), np.int64))


# Each chunk of the edges has its own row of `counts`, so chunks can be placed side by side.


@threaded
def _count(part: int, parts: int, keys: Any, counts: Any) -> None:
    first, last = share(len(counts), part, parts)
    for chunk in range(first, last):
        own = counts[chunk]
        for key in range(len(own)):
            own[key] = 0
        begin, end = share(len(keys), chunk, len(counts))
        for edge in range(begin, end):
            own[np.uint64(keys[edge])] += 1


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
    part: int, parts: int, keys: Any, values: Any, places: Any, grouped: Any, order: Any
) -> None:
    first, last = share(len(places), part, parts)
    for chunk in range(first, last):
        own = places[chunk]
        begin, end = share(len(keys), chunk, len(places))
        for edge in range(begin, end):
            prefetch(own, keys[min(edge + 2 * _AHEAD, end - 1)])
            coming = own[np.uint64(keys[min(edge + _AHEAD, end - 1)])]
            prefetch(grouped, coming)
            key = np.uint64(keys[edge])
            place = np.uint64(own[key])
            own[key] += 1
            grouped[place] = values[edge]
            if order is not None:
                prefetch(order, coming)
                order[place] = edge


def _group(
    keys: Tensor, values: Tensor, num_keys: int, dtype: torch.dtype, keep_order: bool
) -> tuple[Tensor, Tensor, Tensor | None]:
    size, key_array = keys.size(0), array(keys)
    # The counts never take more room than the edges.
    chunks = min(size // _EDGES_PER_CHUNK, size // (num_keys + 1))
    chunks = min(chunks, thread_count()) if chunks > 1 else 1
    work = size if chunks > 1 else 0
    pointers, grouped = empty((num_keys + 1,), torch.int64), empty((size,), dtype)
    order, grouped_array = empty((size,), dtype) if keep_order else None, array(grouped)
    counts = np.empty((chunks, num_keys), grouped_array.dtype)
    _count(work, key_array, counts)
    _accumulate(counts, array(pointers))
    _place(work, key_array, array(values), counts, grouped_array, optional(order))
    return pointers, grouped, order


@serial
def _group_sorted(keys: Any, values: Any, pointers: Any, grouped: Any) -> None:
    # Free of branches: rows are short, so each end of a row would be mispredicted.
    for key in range(len(pointers)):
        pointers[key] = 0
    for edge in range(len(keys)):
        pointers[np.uint64(keys[edge] + 1)] = edge + 1
        grouped[edge] = values[edge]
    end = 0
    for key in range(len(pointers)):
        pointers[key] = end = max(end, pointers[key])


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
    _group_sorted(array(target), array(source), array(rowptr), array(col))
    return rowptr, col, torch.arange(size, dtype=dtype, device="cpu") if keep_order else None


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
def _prepend(part: int, parts: int, rowptr: Any, col: Any, heads: Any, out: Any) -> None:
    first, last = share_rows(rowptr, part, parts)
    for row in range(first, last):
        out[rowptr[row] + row] = heads[row]
        for edge in range(rowptr[row], rowptr[row + 1]):
            out[np.uint64(edge + row + 1)] = col[np.uint64(edge)]


def prepend(rowptr: Tensor, col: Tensor, heads: Tensor) -> Tensor:
    out = empty((col.size(0) + heads.size(0),), col.dtype)
    _prepend(out.size(0), array(rowptr), array(col), array(heads), array(out))
    return out
