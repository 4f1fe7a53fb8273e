"""Neighbour sampling hop by hop, giving exactly what the CPU sampler gives.

The key, and how many nodes and edges a hop has, stay on the device. The host knows only upper
bounds, by which it sizes buffers and grids, so the launches can be replayed for another batch.

A hop starts from its `pointers`: where the edges of each row of the batch will lie, those of
earlier hops included. Together with the edges' sources they are a layer's block. Pointers beyond
the batch's last row repeat the total, so such rows have no edges.

Nodes are numbered as they first appear. `slots` holds the batch row of each node that has one.
Every edge offers its source a ticket, which is greater than any row and rises with the edge's
place. The least ticket stays, in whatever order they arrive, and so names the first edge.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from pyg_sage_ext.kernels.triton.launch import BLOCK, blocks, count_up_to, entries, kernel, launch

_UNSEEN = 2**31 - 1


class Batch(NamedTuple):
    """A batch as it grows."""

    nodes: Tensor  # int64, the node of each row; only the first ones are written
    slots: Tensor  # int32, one per node of the graph
    tally: Tensor  # int64 [hops + 1, 2]: the rows and the last pointer, after seeds and each hop


class Hop(NamedTuple):
    """What the host knows of a hop before it is drawn."""

    depth: int  # the number of hops before it
    fanout: int
    replace: bool
    resample: bool  # every row draws anew, and the pointers leave out earlier hops


def begin(rowptr: Tensor, seeds: Tensor, nodes: Tensor, first: Hop, hops: int) -> tuple:
    """A `Batch` of the seeds alone, whose rows go to `nodes`, and the pointers of hop `first`."""
    # Filling new slots is as quick as clearing used ones, and leaves nothing for two threads,
    # two streams or an exception to spoil.
    slots = seeds.new_full((len(rowptr) - 1,), _UNSEEN, dtype=torch.int32)
    batch, counts = (
        Batch(nodes, slots, seeds.new_empty(hops + 1, 2)),
        seeds.new_empty(len(seeds) + 1),
    )
    tensors, sizes = (rowptr, seeds, *batch, counts), (len(seeds), first.fanout)
    launch(enter_seeds, blocks(len(counts)), *tensors, *sizes, REPLACE=first.replace, BLOCK=BLOCK)
    return batch, counts.cumsum_(0)


def draw(
    rowptr: Tensor,
    col: Tensor,
    edge_ids: Tensor | None,
    key: Tensor,
    batch: Batch,
    hop: Hop,
    pointers: Tensor,
    edges: Tensor,
    most: int,
    distinct: bool,
) -> None:
    """Draw a hop of at most `most` edges. The batch's `key` is an int64 on the device.

    The rows of `edges` get each edge's source, target, position and, with `edge_ids`, its id. If
    nodes are to be `distinct`, `number` must follow. Otherwise each edge's source is a new row.
    """
    tensors = (rowptr, col, edge_ids, key, *batch, pointers, edges)
    sizes = (edges.stride(0), len(pointers) - 1, hop.depth)
    constants = {"REPLACE": hop.replace, "RESAMPLE": hop.resample, "DISTINCT": distinct}
    launch(draw_edges, blocks(most), *tensors, *sizes, **constants, BLOCK=BLOCK)


def number(
    rowptr: Tensor,
    batch: Batch,
    hop: Hop,
    pointers: Tensor,
    edges: Tensor,
    most: int,
    following: Hop | None,
    most_rows: int,
) -> Tensor:
    """Turn the hop's sources from nodes into rows. Returns the `following` hop's pointers, if any.

    One prefix sum serves both. It runs over a flag for each edge that brings a new node, then the
    edge counts of the old rows, then those of the new nodes, each at the place of its first edge.
    """
    old_rows = 0 if following is None else len(pointers) - 1
    sums = rowptr.new_empty(most if following is None else 2 * most + old_rows)
    later = None if following is None else rowptr.new_empty(most_rows + 1)
    shared = (edges, *batch, batch.slots.new_empty(most), sums, hop.depth, most, old_rows)
    constants = {"RESAMPLE": hop.resample, "BLOCK": BLOCK}
    counting = (None, None, 0) if following is None else (rowptr, pointers, following.fanout)
    replace = following is not None and following.replace
    launch(
        mark_firsts, blocks(max(most, old_rows)), *shared, *counting, REPLACE=replace, **constants
    )
    sums.cumsum_(0)
    programs = blocks(most if later is None else max(most, most_rows))
    launch(number_sources, programs, *shared, later, most_rows, **constants)
    return pointers if later is None else later


@kernel()
def enter_seeds(
    rowptr: tl.tensor,
    seeds: tl.tensor,
    nodes: tl.tensor,
    slots: tl.tensor,
    tally: tl.tensor,
    counts: tl.tensor,
    num_seeds: tl.int64,
    fanout: tl.int64,
    REPLACE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row = entries(tl.program_id(0), BLOCK)
    live = row < num_seeds
    seed = tl.load(seeds + row, live, 0)
    tl.store(nodes + row, seed, live)
    tl.atomic_min(slots + seed, row.to(tl.int32), live, sem="relaxed")  # a seed may repeat
    tl.store(counts + row + 1, _wanted(rowptr, seed, live, fanout, REPLACE), live)
    tl.store(counts + row, tl.zeros_like(row), row == 0)
    tl.store(tally + row, tl.where(row == 0, num_seeds, 0).to(tl.int64), row < 2)


@kernel()
def draw_edges(
    rowptr: tl.tensor,
    col: tl.tensor,
    edge_ids: tl.tensor,
    key: tl.tensor,
    nodes: tl.tensor,
    slots: tl.tensor,
    tally: tl.tensor,
    pointers: tl.tensor,
    edges: tl.tensor,
    stride: tl.int64,
    most_rows: tl.int64,
    hop: tl.int32,
    REPLACE: tl.constexpr,
    RESAMPLE: tl.constexpr,
    DISTINCT: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """One thread per edge, so a hub's edges are spread like any others."""
    entry = entries(tl.program_id(0), BLOCK)
    known, first = _so_far(tally, hop, RESAMPLE)
    edge, end = first + entry, tl.load(pointers + most_rows)
    live = edge < end
    row = count_up_to(pointers + 1, known, edge)
    before = tl.load(pointers + row, live, 0)
    start, degree = _span(rowptr, tl.load(nodes + row, live, 0), live)

    row_key = _derive(_derive(tl.load(key).to(tl.uint64), hop), row)
    turn = tl.where(live, edge - before, 0)
    if REPLACE:
        offset = _below(_derive(row_key, turn), degree)
    else:
        offset = _floyd(row_key, turn, degree - (tl.load(pointers + row + 1, live, 0) - before))

    source = tl.load(col + start + offset, live, 0).to(tl.int64)
    if DISTINCT:
        tl.atomic_min(slots + source, (known + entry).to(tl.int32), live, sem="relaxed")
    else:
        tl.store(nodes + known + entry, source, live)
        source = known + entry
    tl.store(edges + edge, source, live)
    tl.store(edges + stride + edge, row, live)
    tl.store(edges + 2 * stride + edge, start + offset, live)
    if edge_ids is not None:
        edge_id = tl.load(edge_ids + start + offset, live, 0)
        tl.store(edges + 3 * stride + edge, edge_id.to(tl.int64), live)
    if tl.program_id(0) == 0:
        tl.store(tally + 2 * hop + 2, known + end - first)  # numbering may lower this
        tl.store(tally + 2 * hop + 3, end)


@kernel()
def mark_firsts(
    sources: tl.tensor,
    nodes: tl.tensor,
    slots: tl.tensor,
    tally: tl.tensor,
    tickets: tl.tensor,
    sums: tl.tensor,
    hop: tl.int32,
    most: tl.int64,
    old_rows: tl.int64,
    rowptr: tl.tensor,
    pointers: tl.tensor,
    fanout: tl.int64,
    REPLACE: tl.constexpr,
    RESAMPLE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Write the terms of `sums`. Copy out each source's slot, which the next kernel overwrites."""
    entry = entries(tl.program_id(0), BLOCK)
    known, first = _so_far(tally, hop, RESAMPLE)
    live = first + entry < tl.load(tally + 2 * hop + 3)
    source = tl.load(sources + first + entry, live, 0)
    ticket = tl.load(slots + source, live, -1)
    is_first = ticket == known + entry
    tl.store(tickets + entry, ticket, live)
    tl.store(sums + entry, is_first.to(tl.int64), entry < most)
    if pointers is not None:
        is_row = entry < known
        if RESAMPLE:
            count = _wanted(rowptr, tl.load(nodes + entry, is_row, 0), is_row, fanout, REPLACE)
        else:
            _, count = _span(pointers, entry, is_row)
        tl.store(sums + most + entry, count, entry < old_rows)
        count = _wanted(rowptr, source, is_first, fanout, REPLACE)
        tl.store(sums + most + old_rows + entry, count, entry < most)


@kernel()
def number_sources(
    sources: tl.tensor,
    nodes: tl.tensor,
    slots: tl.tensor,
    tally: tl.tensor,
    tickets: tl.tensor,
    sums: tl.tensor,
    hop: tl.int32,
    most: tl.int64,
    old_rows: tl.int64,
    later: tl.tensor,
    most_rows: tl.int64,
    RESAMPLE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    entry = entries(tl.program_id(0), BLOCK)
    known, first = _so_far(tally, hop, RESAMPLE)
    live, added = first + entry < tl.load(tally + 2 * hop + 3), tl.load(sums + most - 1)
    ticket = tl.load(tickets + entry, live, -1).to(tl.int64)
    is_new, is_first = ticket >= known, ticket == known + entry
    row = tl.where(is_new, known + tl.load(sums + (ticket - known), is_new, 0) - 1, ticket)
    source = tl.load(sources + first + entry, is_first, 0)
    tl.store(nodes + row, source, is_first)
    tl.store(slots + source, row.to(tl.int32), is_first)
    tl.debug_barrier()  # the compiler may give an element's load and its store to two threads
    tl.store(sources + first + entry, row, live)
    if later is not None:
        end = tl.load(sums + most + old_rows + entry, is_first, 0)
        tl.store(later + row + 1, end - added, is_first)
        is_old, is_spare = entry < known, (entry >= known + added) & (entry < most_rows)
        end = tl.load(sums + most + tl.where(is_old, entry, old_rows + most - 1))
        tl.store(later + entry + 1, end - added, is_old | is_spare)
        tl.store(later + entry, tl.zeros_like(entry), entry == 0)
    if tl.program_id(0) == 0:
        tl.store(tally + 2 * hop + 2, known + added)


@triton.jit
def _so_far(tally: tl.tensor, hop: tl.tensor, RESAMPLE: tl.constexpr) -> tuple:
    """The number of rows before the hop, and the pointer to its first edge."""
    return tl.load(tally + 2 * hop), tl.load(tally + 1 + (0 if RESAMPLE else 2 * hop))


@triton.jit
def _span(pointers: tl.tensor, row: tl.tensor, live: tl.tensor) -> tuple:
    start = tl.load(pointers + row, live, 0)
    return start, tl.load(pointers + row + 1, live, 0) - start


@triton.jit
def _wanted(
    rowptr: tl.tensor, node: tl.tensor, live: tl.tensor, fanout: tl.tensor, REPLACE: tl.constexpr
) -> tl.tensor:
    """How many edges `node` draws."""
    _, degree = _span(rowptr, node, live)
    wanted = tl.where(degree > 0, fanout, 0) if REPLACE else tl.minimum(degree, fanout)
    return wanted.to(tl.int64)


@triton.jit
def _floyd(row_key: tl.tensor, turn: tl.tensor, spare: tl.tensor) -> tl.tensor:
    """What Floyd's draw takes at `turn`, where it leaves `spare` edges, without the turns before.

    Turn ``i`` draws a number up to ``spare + i``, and takes that top itself if the number is taken.
    It is taken if an earlier turn drew it, or if it is the top of an earlier turn whose own number
    was taken. No turn before that one can have drawn so high, so one walk backwards settles both.
    """
    drawn = _below(_derive(row_key, turn), spare + turn + 1)
    number, taken = drawn, spare == 0  # with none to spare, every turn takes its top
    earlier = tl.max(tl.where(taken, 0, turn))
    while earlier > 0:
        earlier -= 1
        other = _below(_derive(row_key, earlier), spare + earlier + 1)
        taken |= (earlier < turn) & (other == number)
        number = tl.where((earlier < turn) & (number == spare + earlier), other, number)
    return tl.where(taken, spare + turn, drawn)


@triton.jit
def _derive(key: tl.tensor, index: tl.tensor) -> tl.tensor:
    """SplitMix64, as the CPU sampler derives its keys."""
    bits = key + (index + 1).to(tl.uint64) * 0x9E3779B97F4A7C15
    bits = (bits ^ (bits >> 30)) * 0xBF58476D1CE4E5B9
    bits = (bits ^ (bits >> 27)) * 0x94D049BB133111EB
    return bits ^ (bits >> 31)


@triton.jit
def _below(random: tl.tensor, bound: tl.tensor) -> tl.tensor:
    """Uniform in [0, bound), for a bound below 2**32: the high 64 bits of the product."""
    bound = bound.to(tl.uint32).to(tl.uint64)
    low = random.to(tl.uint32).to(tl.uint64) * bound
    return (((random >> 32) * bound + (low >> 32)) >> 32).to(tl.int64)
