"""Each source's best targets, and how good such lists are."""

import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from pyg_sage_ext.graph.links import Lists

_SOURCES_AT_ONCE = 256
_SCORES_AT_ONCE = 1 << 22


class Ranked(NamedTuple):
    """Best first. Where a source has run out of targets, the target is -1 and the score NaN."""

    sources: Tensor
    targets: Tensor  # [sources, k]
    scores: Tensor


def best_targets(
    sources: Tensor,
    vectors: Tensor,
    targets: Tensor,
    known: Callable[[Tensor], Lists],
    k: int,
    one_type: bool,
) -> Iterator[Ranked]:
    """The exact top `k` by dot product, for a run of `sources` at a time.

    `vectors` has a row for each of `sources`, and `targets` one for each node of its type. Left out
    are the `known` targets of a source and, on `one_type`, the source itself.
    """
    for run, rows in zip(
        *(each.split(_SOURCES_AT_ONCE) for each in (sources, vectors)), strict=True
    ):
        lists = known(run)
        owner, left_out = lists.owners(), lists.nodes
        if one_type:
            owner, left_out = torch.cat([owner, torch.arange(len(run))]), torch.cat([left_out, run])
        best, places = rows.new_empty(len(run), 0), run.new_empty(len(run), 0)
        step = _SCORES_AT_ONCE // max(len(run), 1)
        for start in range(0, len(targets), step):
            with torch.autocast("cpu", enabled=False):
                scores = rows @ targets[start : start + step].T
            here = (left_out >= start) & (left_out < start + step)
            scores[owner[here], left_out[here] - start] = -math.inf
            scores, found = scores.topk(min(k, scores.size(1)))
            best, order = torch.cat([best, scores], 1).sort(descending=True, stable=True)
            best, places = (
                best[:, :k],
                torch.cat([places, found + start], 1).gather(1, order[:, :k]),
            )
        none = best == -math.inf
        yield Ranked(run, places.masked_fill(none, -1), best.masked_fill(none, math.nan))


def most_common_neighbours(
    sources: Tensor, neighbours: Lists, known: Lists, k: int, ties: Tensor
) -> Tensor:
    """For each source, the `k` nodes that share the most neighbours with it, and then -1.

    `ties` has a number below 1 for each node, which decides between equal counts.
    """
    found = np.full((len(sources), k), -1)
    for row, source in enumerate(sources.split(1)):
        reached = neighbours.take(neighbours.take(source).nodes).nodes.numpy()
        nodes, counts = np.unique(reached, return_counts=True)
        new = ~np.isin(nodes, torch.cat([source, known.take(source).nodes]).numpy())
        best = nodes[new][np.argsort(-counts[new] - ties.numpy()[nodes[new]])[:k]]
        found[row, : len(best)] = best
    return torch.from_numpy(found)


def ranking_scores(ranked: Tensor, truth: Lists) -> dict[str, float]:
    """Recall, NDCG and MRR of the lists `ranked`, [sources, k], as PyG's `LinkPred` metrics define
    them: each is a mean over the sources. Every source has distinct true targets, at least one."""
    count, k = ranked.shape
    width = int(max(ranked.max(), truth.nodes.max())) + 2  # so that -1 meets no true target
    rows = torch.arange(count)[:, None]
    hits = torch.isin(rows * width + ranked, truth.owners() * width + truth.nodes).double()
    ranks, sizes = torch.arange(1, k + 1, dtype=torch.float64), truth.pointers.diff()
    gains = 1 / (ranks + 1).log2()
    return {
        "recall": float((hits.sum(1) / sizes).mean()),
        "ndcg": float((hits @ gains / gains.cumsum(0)[sizes.clamp(max=k) - 1]).mean()),
        "mrr": float((hits / ranks).amax(1).mean()),
    }
