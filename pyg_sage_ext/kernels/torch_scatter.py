"""The launchers over the torch-scatter library, which does the segment reductions."""

import torch
import torch_scatter
from torch import Tensor

from pyg_sage_ext.kernels.interface import Transposed
from pyg_sage_ext.kernels.scatter import (
    column_moments,
    column_products,
    compress,
    edge_dots,
    edge_gradients,
    empty,
    finish,
    finish_backward,
    matmul,
    messages_of,
    offers,
    pick,
    prepend,
    survey,
    transpose,
)

__all__ = [
    "column_moments",
    "column_products",
    "compress",
    "edge_dots",
    "empty",
    "finish",
    "finish_backward",
    "matmul",
    "offers",
    "prepend",
    "reduce_rows",
    "spread_rows",
    "survey",
    "transpose",
]


def _segment(values: Tensor, pointers: Tensor, reduce: str) -> Tensor:
    if values.numel() == 0:  # the library cannot size an empty reduction
        return values.new_zeros(len(pointers) - 1, values.size(1))
    return torch_scatter.segment_csr(values, pointers, reduce=reduce)


def _winners(score: Tensor, rowptr: Tensor) -> Tensor:
    """The first NaN or greatest score of each row; ``len(score)`` if it has none."""
    none = len(score)
    if score.numel() == 0:
        return rowptr.new_full((len(rowptr) - 1, score.size(1)), none)
    # The library skips NaN, and its winner is wrong unless some value is above the least finite.
    _, winner = torch_scatter.segment_max_csr(score, rowptr)
    rank = score.isnan() * 3.0 + (score > float("-inf")) + (score > torch.finfo(score.dtype).min)
    top_rank, first = torch_scatter.segment_max_csr(rank, rowptr)
    return torch.where(top_rank == 2, winner, first)


def reduce_rows(
    x: Tensor,
    rowptr: Tensor,
    col: Tensor,
    weight: Tensor | None,
    reduce: str,
    dtype: torch.dtype,
    keep_winner: bool,
    longest: int | None = None,
) -> tuple[Tensor, Tensor | None]:
    messages = messages_of(x, col, weight)
    if reduce in ("sum", "mean"):
        return _segment(messages, rowptr, reduce).to(dtype), None
    winner = _winners(messages if reduce == "max" else -messages, rowptr)
    out = pick(messages, winner).to(dtype)
    return out, winner.masked_fill(winner == len(col), -1).to(col.dtype) if keep_winner else None


def spread_rows(
    grad: Tensor,
    rowptr: Tensor,
    transposed: Transposed,
    weight: Tensor | None,
    mean: bool,
    winner: Tensor | None,
) -> Tensor:
    colptr, row, position = transposed
    share = edge_gradients(grad, rowptr, row, position, mean, winner)
    if weight is not None:
        share = share * weight[position].unsqueeze(1)
    return _segment(share, colptr, "sum").to(grad.dtype)
