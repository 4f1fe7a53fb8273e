"""A graph's labels, checked, with the loss and the score that suit them."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits, cross_entropy
from torch_geometric.data import Data

from pyg_sage_ext.tasks.metrics import accuracy, micro_f1

MAX_CLASSES = 100_000


@dataclass(frozen=True)
class Labels:
    """`y` is int64 [N], or int8 [N, C] of 0 and 1 if multi-label. -1 is a missing label."""

    y: Tensor
    classes: list[Any]

    @property
    def multilabel(self) -> bool:
        return self.y.dim() == 2

    @property
    def metric(self) -> str:
        return "micro_f1" if self.multilabel else "accuracy"

    def known(self) -> Tensor:
        """Mask of the nodes that have a label."""
        return (self.y >= 0).any(1) if self.multilabel else self.y >= 0

    def score(self, logits: Tensor, nodes: Tensor) -> float | None:
        """The metric of `logits`, one row for each of `nodes`; None if there are none."""
        if len(nodes) == 0:
            return None
        if self.multilabel:
            return micro_f1(logits > 0, self.y[nodes])
        return accuracy(logits.argmax(1), self.y[nodes])

    def majority(self, nodes: Tensor) -> Tensor:
        """Logits [C] of the constant prediction that scores best on `nodes`."""
        y = self.y[nodes]
        if not self.multilabel:
            return torch.bincount(y, minlength=len(self.classes))
        counts, order = (y == 1).sum(0).sort(descending=True, stable=True)
        predicted = (y >= 0).sum(0)[order].cumsum(0)
        last = (counts.cumsum(0) / (predicted + counts.sum()).clamp(min=1)).argmax()
        return torch.where(order.argsort() <= last, 1, -1)


def label_loss(logits: Tensor, y: Tensor) -> Tensor:
    """Cross-entropy per node. A multi-label row sums its cells, so that weight decay weighs the
    same whatever their number; a missing cell adds nothing."""
    if y.dim() == 1:
        return cross_entropy(logits.float(), y)
    mean = binary_cross_entropy_with_logits(logits.float(), (y == 1).float(), (y >= 0).float())
    return mean * y.size(1)


def read_labels(data: Data, num_nodes: int) -> Labels | None:
    """The labels of `data`, or None if it has no `y`."""
    y, names = data.y, getattr(data, "class_names", None)
    if y is None:
        return None
    if not isinstance(y, Tensor):
        raise TypeError(f"y must be a tensor, not {type(y).__name__}.")
    if y.dim() not in (1, 2) or len(y) != num_nodes or y.numel() == 0:
        raise ValueError(
            f"y has shape {list(y.shape)}, but must be [{num_nodes}], or [{num_nodes}, classes] "
            "for multi-label targets. Mark unlabelled nodes with -1."
        )
    y = y.detach().cpu()
    if y.dim() == 2 and y.size(1) == 1 and (names is None or len(names) != 1):
        y = y[:, 0]  # The form of the OGB data sets.
    y = torch.where(y.isnan(), -1, y) if y.is_floating_point() else y.long()

    if y.dim() == 2:
        _check_range(y, 2, "multi-label targets are 0 or 1")
        if names is not None and len(names) != y.size(1):
            raise ValueError(f"y has {y.size(1)} columns, but class_names has {len(names)} names.")
        y, count = y.to(torch.int8), y.size(1)
    else:
        limit = MAX_CLASSES if names is None else len(names)
        _check_range(y, limit, f"classes are whole numbers from 0 to {limit - 1}")
        y, count = y.long(), int(y.max()) + 1
    return Labels(y, list(range(count)) if names is None else [str(name) for name in names])


def _check_range(y: Tensor, limit: int, rule: str) -> None:
    bad = (y < -1) | (y >= limit) | (y % 1 != 0)
    if bad.any():
        where = bad.nonzero()[0].tolist()
        raise ValueError(
            f"y{where} is {y[tuple(where)].item()}, but {rule}. Mark missing labels with -1."
        )
