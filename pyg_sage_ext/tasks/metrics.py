"""Scores of predictions and of embeddings."""

import torch
from torch import Tensor

_TIE = 1e-6  # Cosines this close are equal but for rounding.


def accuracy(predicted: Tensor, truth: Tensor) -> float:
    return int((predicted == truth).sum()) / len(truth)


def micro_f1(predicted: Tensor, truth: Tensor) -> float:
    """F1 over all cells of boolean `predicted` whose `truth` is not -1; 0 without a positive."""
    positive = truth == 1
    total = int((predicted & (truth >= 0)).sum()) + int(positive.sum())
    return 2 * int((predicted & positive).sum()) / max(total, 1)


def reciprocal_ranks(positive: Tensor, negative: Tensor) -> Tensor:
    """1 / rank of each cosine in `positive` [P] among its row of `negative` [P, Q].

    Ties give the mean over all their orders, so a constant scores what a random guess would.
    """
    ahead = (negative > positive[:, None] + _TIE).sum(1)
    last = (negative >= positive[:, None] - _TIE).sum(1) + 1
    inverse = 1 / torch.arange(1, negative.size(1) + 2, dtype=torch.float64)
    harmonic = torch.cat([inverse.new_zeros(1), inverse.cumsum(0)])
    return (harmonic[last] - harmonic[ahead]) / (last - ahead)
