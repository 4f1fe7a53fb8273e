"""Aggregation and its gradient: both gather rows of a matrix and fold them, edge by edge.

A program folds a few rows side by side. It takes only the first `CHUNK` edges of each: the rest
of a hub is cut into pieces of that length, which an earlier launch folds in parallel and the row
then merges in order. That launch needs no list of hubs, so the host never waits for one. Cut the
edge list into windows of `CHUNK`. At most one piece starts in each window, and it belongs to the
row that holds the window's first edge. So window ``w`` finds its piece by a search, and writes
row ``w`` of a scratch matrix.

An edge list may have unused room at its end. Only the last pointer says how many edges there are.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from pyg_sage_ext.kernels.interface import Transposed, accumulator
from pyg_sage_ext.kernels.triton.launch import (
    blocks,
    column_offsets,
    column_step,
    count_up_to,
    entries,
    kernel,
    launch,
    sum_type,
    vector_length,
)
from pyg_sage_ext.kernels.triton.tiles import TILES, entry_for

# What a load beyond a row's end gives: it changes no result and wins no tie.
_NEUTRAL = {"sum": 0.0, "mean": 0.0, "max": float("-inf"), "min": float("inf")}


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
    out = x.new_empty((rowptr.size(0) - 1, x.size(1)), dtype=dtype)
    winner = col.new_empty(out.shape) if keep_winner else None
    fold(out, winner, x, rowptr, col, weight, reduce, longest)
    return out, winner


def spread_rows(
    grad: Tensor,
    rowptr: Tensor,
    transposed: Transposed,
    weight: Tensor | None,
    mean: bool,
    winner: Tensor | None,
) -> Tensor:
    colptr, row, position = transposed
    out = grad.new_empty((colptr.size(0) - 1, grad.size(1)))
    fold(
        out,
        None,
        grad,
        colptr,
        row,
        weight,
        "sum",
        position=None if weight is None and winner is None else position,
        shared_by=rowptr if mean else None,
        won_by=None if winner is None else winner.contiguous(),
    )
    return out


def fold(
    out: Tensor,
    winner: Tensor | None,
    x: Tensor,
    pointers: Tensor,
    index: Tensor,
    weight: Tensor | None,
    reduce: str,
    longest: int | None = None,
    position: Tensor | None = None,
    shared_by: Tensor | None = None,
    won_by: Tensor | None = None,
    joined: tuple[Tensor | None, ...] = (None, None, None),
) -> None:
    """Fold the rows ``x[index]`` that `pointers` give to each row of `out`.

    No row has more than `longest` edges. The next three serve the gradient. `position` is each
    edge's place in `weight`. A row of `x` is divided by its length under the pointers `shared_by`,
    and an element of it counts only for the edge whose position `won_by` names.

    `joined` is a `Joined`, for a pool. Without its `h`, the rows of `x` take that place. With it,
    they are a gradient, which passes where the message of the output row's `h` is positive.
    """
    (num_rows, width), num_edges = out.shape, index.size(0)
    if column_step(x) is not None and num_edges >= x.size(0):
        x = x.contiguous()  # cheaper than a memory transaction per element per edge
    vector = vector_length(x)
    kind, columns = entry_for(width, x.element_size(), vector)
    tile, across = TILES[kind, columns], blocks(width, columns)

    # The scratch is never empty, so that the same kernel serves with and without windows.
    has_hubs = longest is None or longest > tile.chunk
    windows = blocks(num_edges, tile.chunk) if has_hubs else 0
    pieces = x.new_empty((windows + 1, width), dtype=accumulator(x.dtype))
    piece_winners = None if winner is None else winner.new_empty(pieces.shape)

    given = (pointers, index, weight, position, shared_by, won_by, *joined)
    edges, depth = (*given, pieces, piece_winners), 0 if joined[2] is None else len(joined[2])
    sizes = (num_rows, across, depth, width // vector, x.stride(0) // vector, column_step(x))
    constants = {
        "NEUTRAL": _NEUTRAL[reduce],
        "SUM": sum_type(x.dtype),
        "VECTOR": vector,
        "ROWS": tile.rows,
        "COLUMNS": columns,
        "UNROLL": 1 if depth else tile.unroll,  # a pool has a loop of its own for each edge
        "CHUNK": tile.chunk,
        "num_warps": tile.warps,
    }
    if windows > 1:
        programs, merge = blocks(windows, tile.rows) * across, "sum" if reduce == "mean" else reduce
        outputs = (pointers.new_empty(windows), None, None)
        launch(fold_rows, programs, x, *edges, *outputs, *sizes, REDUCE=merge, **constants)
    programs = blocks(num_rows, tile.rows) * across
    launch(fold_rows, programs, x, *edges, None, out, winner, *sizes, REDUCE=reduce, **constants)


@kernel("x", "won_by", "h", "matrix", "pieces", "piece_winners", "out", "winner")
def fold_rows(
    x: tl.tensor,
    pointers: tl.tensor,
    index: tl.tensor,
    weight: tl.tensor,
    position: tl.tensor,
    shared_by: tl.tensor,
    won_by: tl.tensor,
    h: tl.tensor,
    edge_attr: tl.tensor,
    matrix: tl.tensor,
    pieces: tl.tensor,
    piece_winners: tl.tensor,
    holders: tl.tensor,
    out: tl.tensor,
    winner: tl.tensor,
    num_rows: tl.int64,
    across: tl.int32,
    depth: tl.int32,
    width: tl.int32,
    stride: tl.int64,
    step: tl.tensor,
    REDUCE: tl.constexpr,
    NEUTRAL: tl.constexpr,
    SUM: tl.constexpr,
    VECTOR: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    UNROLL: tl.constexpr,
    CHUNK: tl.constexpr,
) -> None:
    """Write `ROWS` rows of `out`, or, if that is None, of `pieces`."""
    width, stride = width * VECTOR, stride * VECTOR
    row = entries(tl.program_id(0) // across, ROWS)[:, None]
    column = (tl.program_id(0) % across * COLUMNS + tl.arange(0, COLUMNS))[None, :]
    inside = column < width
    if out is None:
        begin, length, holder = _piece(pointers, holders, num_rows, row, CHUNK)
    else:
        holder = row
        begin = tl.load(pointers + row, row < num_rows, 0)
        length = tl.load(pointers + row + 1, row < num_rows, 0) - begin
    begin, length = begin.to(index.dtype.element_ty), length.to(index.dtype.element_ty)
    count = tl.minimum(length, CHUNK).to(tl.int32)

    total = tl.full((ROWS, COLUMNS), NEUTRAL, SUM)
    best = tl.broadcast_to(begin, (ROWS, COLUMNS))
    x += column_offsets(column, step)
    if h is not None:
        own = tl.load(h + holder * width + column, (length > 0) & inside, 0).to(SUM)
    longest = tl.max(length)
    for done in range(0, tl.minimum(longest, CHUNK).to(tl.int32), UNROLL):
        for ahead in tl.static_range(UNROLL):
            edge, live = begin + done + ahead, done + ahead < count
            source = tl.load(index + edge, live, 0).to(tl.int64)
            message = tl.load(x + source * stride, live & inside, NEUTRAL).to(SUM)
            place = edge
            if position is not None:
                place = tl.load(position + edge, live, 0)
            if h is None and matrix is not None:
                message = join(message, edge_attr, matrix, place, live, column, depth, width)
                message = tl.where(live, tl.where(message <= 0, 0, message), NEUTRAL)
            if shared_by is not None:
                degree = tl.load(shared_by + source + 1, live, 1)
                degree -= tl.load(shared_by + source, live, 0)
                message *= 1 / degree.to(edge.dtype).to(SUM)
            if won_by is not None:
                won = tl.load(won_by + source * width + column, live & inside, 0) == place
                message = tl.where(won, message, 0)
            if weight is not None:
                message *= tl.load(weight + place, live, 1)
            if h is not None:
                value = join(own, edge_attr, matrix, place, live, column, depth, width)
                message = tl.where(value <= 0, 0, message)
            total, best = _fold(total, best, message, edge, REDUCE)

    if out is None:
        _store(pieces, piece_winners, row * width + column, (length > 0) & inside, total, best)
    else:
        for done in range(0, (tl.maximum(longest - 1, 0) // CHUNK).to(tl.int32), UNROLL):
            for ahead in tl.static_range(1, UNROLL + 1):
                skipped = tl.cast(done + ahead, tl.int64) * CHUNK
                cell, there = (begin + skipped) // CHUNK * width + column, skipped < length
                piece, piece_best = tl.load(pieces + cell, there & inside, NEUTRAL), best
                if winner is not None:
                    piece_best = tl.load(piece_winners + cell, there & inside, 0)
                total, best = _fold(total, best, piece, piece_best, REDUCE)
        if REDUCE == "mean":
            total /= tl.maximum(length, 1).to(SUM)
        total, best = tl.where(length > 0, total, 0), tl.where(length > 0, best, -1)
        _store(out, winner, row * width + column, (row < num_rows) & inside, total, best)


@triton.jit
def _piece(
    pointers: tl.tensor,
    holders: tl.tensor,
    num_rows: tl.tensor,
    window: tl.tensor,
    CHUNK: tl.constexpr,
) -> tuple:
    """The first edge, the length and the row of the piece that starts in each `window`."""
    edge = window * CHUNK
    real = edge < tl.load(pointers + num_rows)
    # Triton 3.6 would hand a loop's result from thread to thread again for every edge, through
    # barriers. What comes from memory, each thread loads for itself.
    tl.store(holders + window, count_up_to(pointers + 1, num_rows, edge), real)
    tl.debug_barrier()
    row = tl.load(holders + window, real, 0)
    first, end = tl.load(pointers + row, real, 0), tl.load(pointers + row + 1, real, 0)
    begin = edge + first % CHUNK
    return begin, tl.where(first < edge, tl.minimum(tl.maximum(end - begin, 0), CHUNK), 0), row


@triton.jit
def join(
    own: tl.tensor,
    edge_attr: tl.tensor,
    matrix: tl.tensor,
    edge: tl.tensor,
    live: tl.tensor,
    column: tl.tensor,
    depth: tl.tensor,
    width: tl.tensor,
) -> tl.tensor:
    """``own + edge_attr[edge] @ matrix[:, column]``"""
    features = edge_attr + edge.to(tl.int64) * depth
    cells = tl.broadcast_to(matrix + column, own.shape)
    for inner in range(depth):
        factors = tl.load(cells + inner * width, live & (column < width), 0)
        own += factors * tl.load(features + inner, live, 0)
    return own


@triton.jit
def _fold(
    total: tl.tensor, best: tl.tensor, message: tl.tensor, edge: tl.tensor, REDUCE: tl.constexpr
) -> tuple:
    """Take in a later message. It wins if it is better or NaN, unless a NaN has won already."""
    if REDUCE == "max" or REDUCE == "min":
        no_better = message <= total if REDUCE == "max" else message >= total
        wins = ~no_better & (total == total)
        total, best = tl.where(wins, message, total), tl.where(wins, edge, best)
    else:
        total += message
    return total, best


@triton.jit
def _store(
    values: tl.tensor,
    winners: tl.tensor,
    cell: tl.tensor,
    mask: tl.tensor,
    total: tl.tensor,
    best: tl.tensor,
) -> None:
    tl.store(values + cell, total.to(values.dtype.element_ty), mask)
    if winners is not None:
        tl.store(winners + cell, best, mask)
