"""The public aggregation."""

from typing import Any

from torch import Tensor

from pyg_sage_ext.kernels import scatter
from pyg_sage_ext.kernels.interface import accumulator
from pyg_sage_ext.ops.backend import needs_plain_torch
from pyg_sage_ext.ops.checks import FLOATS, check_edge_index, check_edge_weight
from pyg_sage_ext.ops.edges import (
    agreed_size,
    as_count,
    is_matrix,
    refuse_second_weight,
    stated_sizes,
    to_adjacency,
    to_edge_list,
)
from pyg_sage_ext.ops.features import is_sparse
from pyg_sage_ext.ops.reduce import REDUCTIONS, reduce_rows


def aggregate(
    x: Tensor,
    edge_index: Any,
    reduce: str = "mean",
    *,
    dim_size: int | None = None,
    edge_weight: Tensor | None = None,
) -> Tensor:
    """For each target, reduce ``edge_weight[e] * x[source[e]]`` over its edges ``e``.

    A target without edges gets 0. A mean divides by the number of edges. On a tie in max or min
    the first edge takes the whole gradient. NaN propagates. 16-bit floats are summed in float32.

    Args:
        x: Source features, ``[sources, width]`` or ``[..., sources, width]``.
        edge_index: ``[2, edges]`` with the sources in the first row, or a sparse matrix of
            targets by sources. A CSR matrix needs no sorting, nor do edges sorted by target.
        reduce: ``"sum"``, ``"mean"``, ``"max"`` or ``"min"``.
        dim_size: The number of targets. By default the adjacency's own, else that of the sources.
        edge_weight: One factor per edge. It has a gradient.

    Returns:
        ``[..., targets, width]``, in the dtype of `x`.

    Example:
        >>> import torch
        >>> from pyg_sage_ext import aggregate
        >>> x = torch.tensor([[1.0], [3.0], [8.0]])
        >>> aggregate(x, torch.tensor([[0, 1, 2], [2, 2, 0]]), "mean").tolist()
        [[8.0], [0.0], [2.0]]
    """
    if reduce not in REDUCTIONS:
        raise ValueError(f"Unknown reduce {reduce!r}. Choose one of: {', '.join(REDUCTIONS)}.")
    if not isinstance(x, Tensor) or is_sparse(x) or x.dtype not in FLOATS or x.dim() < 2:
        found = f"{x.layout} {x.dtype} {list(x.shape)}" if isinstance(x, Tensor) else type(x)
        raise ValueError(f"x must be a dense float tensor [sources, width], but is {found}.")
    num_sources, num_targets = stated_sizes(edge_index)
    num_sources = agreed_size(num_sources, x.size(-2), "x")
    if num_targets is None:
        num_targets = num_sources if dim_size is None else as_count(dim_size)
    elif dim_size is not None and dim_size != num_targets:
        raise ValueError(f"dim_size is {dim_size}, but the adjacency has {num_targets} targets.")
    if not needs_plain_torch(x):
        adjacency = to_adjacency(edge_index, x, (num_sources, num_targets), edge_weight)
        return reduce_rows(x, adjacency, reduce)

    refuse_second_weight(edge_index, edge_weight)
    if is_matrix(edge_index):
        edge_index, edge_weight = to_edge_list(edge_index)
    edge_index = check_edge_index(edge_index)
    check_edge_weight(edge_weight, edge_index)
    if edge_weight is not None:
        edge_weight = edge_weight.reshape(-1).to(accumulator(x.dtype))
    x = x.movedim(-2, 0)
    messages = scatter.messages_of(x.flatten(1), edge_index[0], edge_weight)
    out = scatter.reduce_messages(messages, edge_index[1], num_targets, reduce)
    return out.unflatten(1, x.shape[1:]).movedim(0, -2).to(x.dtype)
