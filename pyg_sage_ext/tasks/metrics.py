"""Scores of predictions and of embeddings. A score that the truth leaves undefined is None."""

from collections.abc import Iterable

import torch
from torch import Tensor

_TIE = 1e-6  # Cosines this close are equal but for rounding.


def mean_of(scores: Iterable[float | None]) -> float | None:
    defined = [score for score in scores if score is not None]
    return sum(defined) / len(defined) if defined else None


def of_classes(predicted: Tensor, truth: Tensor) -> dict[str, float | None]:
    """Of one class for each node. Macro-F1 is over the classes that occur on either side."""
    right = predicted == truth
    both = torch.bincount(torch.cat([predicted, truth]))
    hits = torch.bincount(truth[right], minlength=len(both))
    accuracy = int(right.sum()) / len(truth)
    return {"accuracy": accuracy, "macro_f1": _macro_f1(hits, both), "micro_f1": accuracy}


def of_labels(predicted: Tensor, truth: Tensor) -> dict[str, float | None]:
    """Of boolean `predicted` [N, C], over the cells whose `truth` is not -1."""
    positive = truth == 1
    hits, both = (predicted & positive).sum(0), (predicted & (truth >= 0)).sum(0) + positive.sum(0)
    micro = 2 * int(hits.sum()) / max(int(both.sum()), 1)
    return {"micro_f1": micro, "macro_f1": _macro_f1(hits, both)}


def _macro_f1(hits: Tensor, both: Tensor) -> float:
    """`both` counts each class's predictions and its true members together."""
    return float((2 * hits.double() / both)[both > 0].mean()) if both.any() else 0.0


def of_ranks(scores: Tensor, truth: Tensor) -> dict[str, float | None]:
    """The area under the ROC curve and the average precision, as means over the columns."""
    areas, precisions = [], []
    for column, cells in zip(scores.T, truth.T, strict=True):
        _, hits, false = ranked(column[cells >= 0], cells[cells >= 0] == 1)
        if len(hits) and hits[-1] and false[-1]:
            recall = torch.cat([hits.new_zeros(1), hits / hits[-1]])
            fallout = torch.cat([hits.new_zeros(1), false / false[-1]])
            areas.append(float(torch.trapezoid(recall, fallout)))
            precisions.append(float((recall.diff() * hits / (hits + false)).sum()))
    return {"auc": mean_of(areas), "ap": mean_of(precisions)}


def ranked(scores: Tensor, positive: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The distinct scores, highest first, and how many positives and negatives reach each."""
    scores, order = scores.sort(descending=True)
    values, counts = scores.unique_consecutive(return_counts=True)
    reached = counts.cumsum(0)
    hits = positive[order].cumsum(0)[reached - 1].double()
    return values, hits, reached - hits


def best_threshold(scores: Tensor, positive: Tensor, metric: str, default: float = 0.5) -> float:
    """The cut between two scores that is best for `metric`. A metric of ranks depends on no cut,
    so it gets the one with the best F1 of the positive class."""
    values, hits, false = ranked(scores, positive)
    if len(values) < 2 or not (hits[-1] and false[-1]):
        return default
    missed, rejected = hits[-1] - hits, false[-1] - false
    goodness = 2 * hits / (2 * hits + false + missed)
    if metric == "macro_f1":
        goodness = goodness + 2 * rejected / (2 * rejected + false + missed)
    elif metric in ("accuracy", "micro_f1"):
        goodness = hits + rejected
    best = int(goodness[:-1].argmax())
    above, below = values[best : best + 2]
    middle = (above + below) / 2
    return float(middle if middle < above else below)  # Neighbouring floats have no middle.


def of_amounts(predicted: Tensor, truth: Tensor) -> dict[str, float | None]:
    """R², the root mean squared error and the mean absolute error, where `truth` is not NaN."""
    error, truth = (predicted - truth)[~truth.isnan()], truth[~truth.isnan()]
    if len(truth) == 0:
        return dict.fromkeys(("r2", "rmse", "mae"))
    squared, variance = float(error.square().mean()), float(truth.var(correction=0))
    r2 = 1 - squared / variance if variance else None
    return {"r2": r2, "rmse": squared**0.5, "mae": float(error.abs().mean())}


def reciprocal_ranks(positive: Tensor, negative: Tensor) -> Tensor:
    """1 / rank of each cosine in `positive` [P] among its row of `negative` [P, Q].

    Ties give the mean over all their orders, so a constant scores what a random guess would.
    """
    ahead = (negative > positive[:, None] + _TIE).sum(1)
    last = (negative >= positive[:, None] - _TIE).sum(1) + 1
    inverse = 1 / torch.arange(1, negative.size(1) + 2, dtype=torch.float64)
    harmonic = torch.cat([inverse.new_zeros(1), inverse.cumsum(0)])
    return (harmonic[last] - harmonic[ahead]) / (last - ahead)
