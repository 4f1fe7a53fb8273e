"""The gradient for edge weights: a dot product per edge, so hubs need no special care."""

import triton.language as tl
from torch import Tensor

from pyg_sage_ext.kernels.interface import accumulator
from pyg_sage_ext.kernels.triton.adjacency import owners
from pyg_sage_ext.kernels.triton.launch import (
    blocks,
    column_offsets,
    column_step,
    entries,
    kernel,
    launch,
    vector_length,
)
from pyg_sage_ext.kernels.triton.tiles import TILES, entry_for


def edge_dots(
    x: Tensor, grad: Tensor, rowptr: Tensor, col: Tensor, mean: bool, winner: Tensor | None
) -> Tensor:
    num_edges, width = col.size(0), x.size(1)
    out = x.new_empty(num_edges, dtype=accumulator(x.dtype))
    vector = vector_length(x)
    kind, columns = entry_for(width, x.element_size(), vector)
    tile = TILES[kind, columns]
    launch(
        multiply_ends,
        blocks(num_edges, tile.rows),
        x,
        grad.contiguous(),
        col,
        owners(rowptr, col),
        rowptr if mean else None,
        None if winner is None else winner.contiguous(),
        out,
        rowptr.size(0) - 1,
        num_edges,
        width // vector,
        x.stride(0) // vector,
        column_step(x),
        VECTOR=vector,
        EDGES=tile.rows,
        COLUMNS=columns,
        num_warps=tile.warps,
    )
    return out


@kernel("x", "grad", "won_by")
def multiply_ends(
    x: tl.tensor,
    grad: tl.tensor,
    col: tl.tensor,
    row: tl.tensor,
    shared_by: tl.tensor,
    won_by: tl.tensor,
    out: tl.tensor,
    num_rows: tl.int64,
    num_edges: tl.int64,
    width: tl.int32,
    stride: tl.int64,
    step: tl.tensor,
    VECTOR: tl.constexpr,
    EDGES: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    width, stride = width * VECTOR, stride * VECTOR
    edge = entries(tl.program_id(0), EDGES)[:, None]
    target = tl.load(row + edge, edge < num_edges, 0).to(tl.int64)
    live = (edge < num_edges) & (target < num_rows)  # unused room belongs to no row
    source = tl.load(col + edge, live, 0).to(tl.int64)
    total = tl.zeros((EDGES, COLUMNS), out.dtype.element_ty)
    for first in range(0, width, COLUMNS):
        column = (first + tl.arange(0, COLUMNS))[None, :]
        cell, mask = target * width + column, live & (column < width)
        share = tl.load(grad + cell, mask, 0).to(total.dtype)
        if won_by is not None:
            share = tl.where(tl.load(won_by + cell, mask, 0) == edge, share, 0)
        message = tl.load(x + source * stride + column_offsets(column, step), mask, 0)
        total += share * message.to(total.dtype)
    dot = tl.sum(total, 1, keep_dims=True)
    if shared_by is not None:
        degree = tl.load(shared_by + target + 1, live, 1) - tl.load(shared_by + target, live, 0)
        dot /= degree.to(dot.dtype)
    tl.store(out + edge, dot, edge < num_edges)
