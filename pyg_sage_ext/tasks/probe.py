"""A linear model: the probe on frozen embeddings, and the features-only baseline."""

from collections.abc import Callable

import torch
from torch import Tensor

from pyg_sage_ext.graph.randomness import at_most

MAX_WEIGHTS = 1 << 23  # L-BFGS keeps twenty copies of them.
_MAX_ROWS = 20_000
_MAX_VALUES = 1 << 26  # of the rows
_MAX_OUTPUTS = 1 << 25
_MAX_PRODUCTS = 1 << 36  # over all iterations
_LOSS_PRODUCTS = 128  # about what the loss costs for each output
_PENALTY = 1.0
_ITERATIONS = 100


def fit_probe(
    rows: Callable[[Tensor], Tensor],
    row_size: int,
    nodes: Tensor,
    truth: Callable[[Tensor], Tensor],
    label_loss: Callable[[Tensor, Tensor], Tensor],
    width: int,
) -> Tensor:
    """Weights [D + 1, width], bias last, for the `truth` of `nodes` from their `rows` [n, D].

    The rows, of `row_size` numbers each, may be sparse. They are brought to unit size first, so
    that one L2 penalty is equally fair to features and to embeddings. Large problems get fewer
    rows and iterations, which bounds the time and the memory.
    """
    most = min(_MAX_ROWS, _MAX_VALUES // row_size + 1, _MAX_OUTPUTS // width + 1)
    nodes = at_most(nodes, most, key=0)
    products = len(nodes) * width * (row_size + _LOSS_PRODUCTS)
    iterations = min(_ITERATIONS, _MAX_PRODUCTS // products + 5)
    x, y = rows(nodes).cpu(), truth(nodes)
    sparse = x.layout != torch.strided
    mean = torch.zeros(x.size(1), dtype=x.dtype) if sparse else x.mean(0)
    x = x if sparse else x - mean
    size = float((x.values() if sparse else x).norm()) / len(nodes) ** 0.5 or 1.0

    weight = torch.zeros(x.size(1), width, dtype=x.dtype, requires_grad=True)
    bias = torch.zeros(width, dtype=x.dtype, requires_grad=True)
    optimizer = torch.optim.LBFGS(
        [weight, bias], max_iter=iterations, history_size=10, line_search_fn="strong_wolfe"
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


def probe_outputs(probe: Tensor, x: Tensor) -> Tensor:
    return x @ probe[:-1] + probe[-1]
