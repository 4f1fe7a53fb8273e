"""Each source's best targets, and how good such lists are."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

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


class Offsets(NamedTuple):
    """What to add to some scores of a run of sources. Minus infinity leaves a target out."""

    rows: Tensor  # places in the run
    targets: Tensor
    values: Tensor

    @staticmethod
    def of(lists: Lists, values: Tensor | float = -math.inf) -> "Offsets":
        return Offsets(
            lists.owners(), lists.nodes, torch.as_tensor(values).expand(len(lists.nodes))
        )

    @staticmethod
    def joined(*parts: "Offsets") -> "Offsets":
        return Offsets(*map(torch.cat, zip(*parts, strict=True)))


def best_targets(
    sources: Tensor,
    vectors: Tensor,
    targets: Sequence[Tensor],
    offsets: Callable[[Tensor], Offsets],
    k: int,
    allowed: Tensor | None = None,
) -> Iterator[Ranked]:
    """The exact top `k` by dot product plus `offsets`, for a run of `sources` at a time.

    `vectors` has a row for each of `sources`. The matrices `targets`, one after the other, have one
    for each target, as has the mask `allowed`.
    """
    for run, rows in zip(
        *(each.split(_SOURCES_AT_ONCE) for each in (sources, vectors)), strict=True
    ):
        added, start = offsets(run), 0
        best, places = rows.new_empty(len(run), 0), run.new_empty(len(run), 0)
        step = _SCORES_AT_ONCE // max(len(run), 1)
        for part in (part for matrix in targets for part in matrix.split(step)):
            with torch.autocast("cpu", enabled=False):
                scores = rows @ part.T
            here = (added.targets >= start) & (added.targets < start + len(part))
            cells = added.rows[here] * len(part) + added.targets[here] - start
            scores.view(-1).index_add_(0, cells, added.values[here].to(scores.dtype))
            if allowed is not None:
                scores.masked_fill_(~allowed[start : start + len(part)], -math.inf)
            scores, found = scores.topk(min(k, len(part)))
            best, order = torch.cat([best, scores], 1).sort(descending=True, stable=True)
            best = best[:, :k]
            places = torch.cat([places, found + start], 1).gather(1, order[:, :k])
            start += len(part)
        none = best == -math.inf
        yield Ranked(run, places.masked_fill(none, -1), best.masked_fill(none, math.nan))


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
