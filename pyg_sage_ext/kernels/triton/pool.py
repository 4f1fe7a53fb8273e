"""Pooling the messages ``relu(h[source] + edge_attr @ matrix)``, and the gradients of that.

`fold_rows` gives the result and the gradient for `h`. The kernels here form the gradients of a
tile of messages again, in registers, and multiply them by the edges' features or by the matrix.
"""

import triton
import triton.language as tl
from torch import Tensor

from pyg_sage_ext.kernels.interface import Joined, Transposed
from pyg_sage_ext.kernels.triton.adjacency import owners
from pyg_sage_ext.kernels.triton.launch import blocks, entries, kernel, launch
from pyg_sage_ext.kernels.triton.rows import fold, join

_TILE = {"EDGES": 16, "COLUMNS": 32, "DEPTH": 16, "num_warps": 4}  # a product's least side is 16
# The matrix's gradient is summed in slabs of this many edges, or in multiples of that.
_SLAB_EDGES, _MOST_SLABS = 256, 1024


def pool_rows(
    joined: Joined,
    rowptr: Tensor,
    col: Tensor,
    weight: Tensor | None,
    reduce: str,
    keep_winner: bool,
    longest: int | None = None,
) -> tuple[Tensor, Tensor | None]:
    h, *edge_term = joined
    out = h.new_empty((rowptr.size(0) - 1, h.size(1)))
    winner = col.new_empty(out.shape) if keep_winner else None
    fold(out, winner, h, rowptr, col, weight, reduce, longest, joined=(None, *edge_term))
    return out, winner


def spread_pooled(
    grad: Tensor,
    joined: Joined,
    rowptr: Tensor,
    col: Tensor,
    transposed: Transposed,
    weight: Tensor | None,
    mean: bool,
    winner: Tensor | None,
) -> tuple[Tensor, Tensor]:
    joined, (colptr, row, position) = joined._replace(h=joined.h.contiguous()), transposed
    out, shared_by = grad.new_empty(joined.h.shape), rowptr if mean else None
    fold(out, None, grad, colptr, row, weight, "sum", None, position, shared_by, winner, joined)

    (depth, width), num_edges = joined.matrix.shape, col.size(0)
    size = _SLAB_EDGES * max(blocks(num_edges, _SLAB_EDGES * _MOST_SLABS), 1)
    sums = joined.matrix.new_empty((blocks(num_edges, size), depth, width))
    programs = len(sums) * blocks(depth, _TILE["DEPTH"]) * blocks(width, _TILE["COLUMNS"])
    given = _arguments(grad, joined, rowptr, col, weight, mean, winner)
    launch(sum_outer, programs, *given, sums, size, **_TILE)
    return out, sums.sum(0)


def pooled_dots(
    grad: Tensor,
    joined: Joined,
    rowptr: Tensor,
    col: Tensor,
    weight: Tensor | None,
    mean: bool,
    winner: Tensor | None,
) -> tuple[Tensor, Tensor]:
    num_edges, depth = joined.edge_attr.shape
    outs = joined.matrix.new_empty((num_edges, depth)), joined.matrix.new_empty(num_edges)
    programs = blocks(num_edges, _TILE["EDGES"]) * blocks(depth, _TILE["DEPTH"])
    given = _arguments(grad, joined, rowptr, col, weight, mean, winner)
    launch(multiply_back, programs, *given, *outs, **_TILE)
    return outs


def _arguments(
    grad: Tensor,
    joined: Joined,
    rowptr: Tensor,
    col: Tensor,
    weight: Tensor | None,
    mean: bool,
    winner: Tensor | None,
) -> tuple:
    """The first arguments of both kernels."""
    matrices = (grad.contiguous(), joined.h.contiguous(), joined.edge_attr, joined.matrix)
    edges = (col, owners(rowptr, col), weight, rowptr if mean else None, winner)
    return *matrices, *edges, rowptr.size(0) - 1, col.size(0), *joined.matrix.shape


@triton.jit
def _ends(
    col: tl.tensor, row: tl.tensor, edge: tl.tensor, num_rows: tl.tensor, num_edges: tl.tensor
) -> tuple:
    target = tl.load(row + edge, edge < num_edges, 0).to(tl.int64)
    live = (edge < num_edges) & (target < num_rows)  # unused room belongs to no row
    return tl.load(col + edge, live, 0).to(tl.int64), target, live


@triton.jit
def _share(
    grad: tl.tensor,
    shared_by: tl.tensor,
    won_by: tl.tensor,
    edge: tl.tensor,
    target: tl.tensor,
    live: tl.tensor,
    column: tl.tensor,
    width: tl.tensor,
    SUM: tl.constexpr,
) -> tl.tensor:
    """The gradient of each edge's weighted message."""
    cell, mask = target * width + column, live & (column < width)
    share = tl.load(grad + cell, mask, 0).to(SUM)
    if won_by is not None:
        share = tl.where(tl.load(won_by + cell, mask, 0) == edge, share, 0)
    if shared_by is not None:
        degree = tl.load(shared_by + target + 1, live, 1) - tl.load(shared_by + target, live, 0)
        share /= degree.to(SUM)
    return share


@triton.jit
def _product(a: tl.tensor, b: tl.tensor, total: tl.tensor) -> tl.tensor:
    """``total + a @ b`` at full precision. Not every Triton has `dot` for float64."""
    if total.dtype == tl.float64:
        total += tl.sum(a[:, None, :] * tl.trans(b)[None, :, :], 2)
    else:
        total = tl.dot(a, b, total, input_precision="ieee")
    return total


@kernel()
def sum_outer(
    grad: tl.tensor,
    h: tl.tensor,
    edge_attr: tl.tensor,
    matrix: tl.tensor,
    col: tl.tensor,
    row: tl.tensor,
    weight: tl.tensor,
    shared_by: tl.tensor,
    won_by: tl.tensor,
    num_rows: tl.int64,
    num_edges: tl.int64,
    depth: tl.int32,
    width: tl.int32,
    sums: tl.tensor,
    slab_size: tl.int64,
    EDGES: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    """Write `DEPTH` by `COLUMNS` elements of one slab's gradient for the matrix."""
    across, down = tl.cdiv(width, COLUMNS), tl.cdiv(depth, DEPTH)
    slab = (tl.program_id(0) // across // down).to(tl.int64)
    inner = tl.program_id(0) // across % down * DEPTH + tl.arange(0, DEPTH)
    column = (tl.program_id(0) % across * COLUMNS + tl.arange(0, COLUMNS))[None, :]
    total = tl.zeros((DEPTH, COLUMNS), sums.dtype.element_ty)
    for first in range(slab * slab_size, tl.minimum((slab + 1) * slab_size, num_edges), EDGES):
        edge = (first + tl.arange(0, EDGES).to(tl.int64))[:, None]
        source, target, live = _ends(col, row, edge, num_rows, num_edges)
        own = tl.load(h + source * width + column, live & (column < width), 0).to(total.dtype)
        value = join(own, edge_attr, matrix, edge, live, column, depth, width)
        share = _share(grad, shared_by, won_by, edge, target, live, column, width, total.dtype)
        if weight is not None:
            share *= tl.load(weight + edge, live, 0)
        mask = live & (inner[None, :] < depth)
        features = tl.load(edge_attr + edge * depth + inner[None, :], mask, 0)
        total = _product(tl.trans(features), tl.where(value <= 0, 0, share), total)
    cell = (slab * depth + inner[:, None]) * width + column
    tl.store(sums + cell, total, (inner[:, None] < depth) & (column < width))


@kernel()
def multiply_back(
    grad: tl.tensor,
    h: tl.tensor,
    edge_attr: tl.tensor,
    matrix: tl.tensor,
    col: tl.tensor,
    row: tl.tensor,
    weight: tl.tensor,
    shared_by: tl.tensor,
    won_by: tl.tensor,
    num_rows: tl.int64,
    num_edges: tl.int64,
    depth: tl.int32,
    width: tl.int32,
    for_attr: tl.tensor,
    for_weight: tl.tensor,
    EDGES: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    """Write `DEPTH` columns of the gradient for the features of `EDGES` edges. The program of the
    first columns also writes that for their weights."""
    down = tl.cdiv(depth, DEPTH)
    edge = entries(tl.program_id(0) // down, EDGES)[:, None]
    inner = (tl.program_id(0) % down * DEPTH + tl.arange(0, DEPTH))[None, :]
    source, target, live = _ends(col, row, edge, num_rows, num_edges)
    total = tl.zeros((EDGES, DEPTH), for_attr.dtype.element_ty)
    dots = tl.zeros((EDGES, COLUMNS), total.dtype)
    for first in range(0, width, COLUMNS):
        across = first + tl.arange(0, COLUMNS)
        column = across[None, :]
        own = tl.load(h + source * width + column, live & (column < width), 0).to(total.dtype)
        value = join(own, edge_attr, matrix, edge, live, column, depth, width)
        share = _share(grad, shared_by, won_by, edge, target, live, column, width, total.dtype)
        dots += share * tl.where((value <= 0) | (column >= width), 0, value)
        mask = (inner < depth) & (across[:, None] < width)
        factors = tl.load(matrix + inner * width + across[:, None], mask, 0)
        total = _product(tl.where(value <= 0, 0, share), factors, total)
    if weight is not None:
        total *= tl.load(weight + edge, live, 0)
    tl.store(for_attr + edge * depth + inner, total, (edge < num_edges) & (inner < depth))
    if tl.program_id(0) % down == 0:
        tl.store(for_weight + edge, tl.sum(dots, 1, keep_dims=True), edge < num_edges)
