"""Logistic regression: the probe on frozen embeddings, and the features-only baseline."""

from collections.abc import Callable

import torch
from torch import Tensor

from pyg_sage_ext.data.labels import Labels, label_loss
from pyg_sage_ext.data.randomness import at_most

_MAX_ROWS = 20_000
_MAX_VALUES = 1 << 26
_PENALTY = 1.0
_ITERATIONS = 100


def fit_probe(
    rows: Callable[[Tensor], Tensor], row_size: int, nodes: Tensor, labels: Labels
) -> Tensor:
    """A classifier [D + 1, C], bias last, of the labels of `nodes` from their `rows` [n, D].

    The rows, of `row_size` numbers each, may be sparse. They are brought to unit size first, so
    that one L2 penalty is equally fair to features and to embeddings.
    """
    nodes = at_most(nodes, min(_MAX_ROWS, _MAX_VALUES // row_size + 1), key=0)
    x, y = rows(nodes).cpu(), labels.y[nodes]
    sparse = x.layout != torch.strided
    mean = torch.zeros(x.size(1), dtype=x.dtype) if sparse else x.mean(0)
    x = x if sparse else x - mean
    size = float((x.values() if sparse else x).norm()) / len(nodes) ** 0.5 or 1.0

    classes = len(labels.classes)
    weight = torch.zeros(x.size(1), classes, dtype=x.dtype, requires_grad=True)
    bias = torch.zeros(classes, dtype=x.dtype, requires_grad=True)
    optimizer = torch.optim.LBFGS(
        [weight, bias], max_iter=_ITERATIONS, history_size=10, line_search_fn="strong_wolfe"
    )

    def objective() -> Tensor:
        optimizer.zero_grad()
        loss = label_loss(x @ (weight / size) + bias, y)
        loss = loss + _PENALTY * weight.square().sum() / (2 * len(nodes))
        loss.backward()
        return loss

    optimizer.step(objective)
    folded = weight.detach() / size
    return torch.cat([folded, (bias.detach() - mean @ folded)[None]])


def probe_logits(probe: Tensor, x: Tensor) -> Tensor:
    return x @ probe[:-1] + probe[-1]
