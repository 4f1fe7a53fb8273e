"""Classic recommenders to compare with. Each scores some targets of a run of sources."""

from collections.abc import Callable, Iterator

import numpy as np
import torch
from scipy.sparse import csr_array
from torch import Tensor

from pyg_sage_ext.graph.randomness import generator
from pyg_sage_ext.tasks.ranking import Offsets

Scores = Callable[[Tensor], Offsets]

_NEIGHBORS = 100  # that item-kNN keeps of each target
_LEAST_WORK, _WORK_PER_LINK = 1 << 26, 64  # products that a baseline may take in all
_WORK_AT_ONCE = 1 << 22


def matrix(pairs: Tensor, shape: tuple[int, int], counts: bool = False) -> csr_array:
    """Has a 1 for each of `pairs`, [2, L], or how often it is there."""
    found = csr_array((np.ones(pairs.size(1), np.float32), tuple(pairs.cpu().numpy())), shape)
    found.sum_duplicates()
    if not counts:
        found.data[:] = 1
    return found


def own_items(history: csr_array) -> Scores:
    """By how often a source has linked to each target."""
    return lambda run: _offsets(history[run.numpy()])


def item_knn(links: csr_array, history: csr_array, sources: Tensor, key: int) -> Scores:
    """By the sum of a target's cosines with a source's own targets, where each of those keeps its
    nearest ones. Two targets are near if the same sources have `links` to both."""
    degrees = np.diff(links.indptr)
    links = _thinned(links, degrees, key)
    links.data /= np.sqrt(np.bincount(links.indices))[links.indices]
    wanted = np.unique(history[sources.numpy()].indices)
    by_target, near = links.T.tocsr()[wanted], []
    for rows in _pieces(by_target, links):
        similar = by_target[rows] @ links
        for target, start, stop in zip(
            wanted[rows], similar.indptr[:-1], similar.indptr[1:], strict=True
        ):
            others, cosines = similar.indices[start:stop], similar.data[start:stop]
            cosines[others == target] = 0
            best = np.argpartition(-cosines, min(_NEIGHBORS, len(others)) - 1)[:_NEIGHBORS]
            near.append((others[best], cosines[best]))
    pointers = np.zeros(links.shape[1] + 1, np.int64)
    pointers[wanted + 1] = [len(others) for others, _ in near]
    others, cosines = map(np.concatenate, zip(*near, ([0], [0.0]), strict=True))
    nearest = csr_array((cosines[:-1], others[:-1], pointers.cumsum()), (links.shape[1],) * 2)
    return lambda run: _offsets(history[run.numpy()] @ nearest)


def common_neighbors(history: csr_array, sources: Tensor, key: int) -> Scores:
    """By the number of neighbours, in either direction, that two nodes of one type share."""
    both = (history + history.T).tocsr()
    both.data[:] = 1
    second = _thinned(
        both, np.bincount(both[sources.numpy()].indices, minlength=both.shape[0]), key
    )
    return lambda run: _offsets(both[run.numpy()] @ second)


def _thinned(links: csr_array, reads: np.ndarray, key: int) -> csr_array:
    """A copy whose longest rows are cut to a random part, as far as the work needs that. Each row
    is read `reads` times, and one hub would make that quadratic."""
    degrees = np.diff(links.indptr).astype(np.int64)
    most, budget = int(degrees.max(initial=1)), max(_LEAST_WORK, _WORK_PER_LINK * links.nnz)
    while most > 1 and reads @ np.minimum(degrees, most) > budget:
        most = most * 3 // 4
    chance = np.repeat(most / np.maximum(degrees, 1), degrees)
    found = links.copy()
    found.data *= torch.rand(links.nnz, generator=generator(key)).numpy() < chance
    found.eliminate_zeros()
    return found


def _pieces(left: csr_array, right: csr_array) -> Iterator[slice]:
    """Runs of the rows of `left` whose product with `right` is small."""
    work = np.append(0, np.diff(right.indptr)[left.indices].cumsum())[left.indptr[1:]]
    starts = np.flatnonzero(np.diff(work // _WORK_AT_ONCE, prepend=-1))
    return map(slice, starts, [*starts[1:], len(work)])


def _offsets(scores: csr_array) -> Offsets:
    cells = scores.tocoo()
    rows, targets = (torch.from_numpy(each).long() for each in (cells.row, cells.col))
    return Offsets(rows, targets, torch.from_numpy(cells.data).float())
