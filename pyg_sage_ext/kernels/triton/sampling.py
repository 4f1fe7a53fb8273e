"""One hop of neighbour sampling, giving exactly what the CPU sampler gives.

How many nodes and edges a hop has stays on the device, in `tally`. The host knows only upper
bounds, by which it sizes buffers and grids.

Nodes are numbered as they first appear. `slots` holds the batch row of each node that has one.
Every edge offers its source a ticket, which is greater than any row and rises with the edge's
place. The least ticket stays, in whatever order they arrive, and so names the first edge.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from .launch import BLOCK, blocks, count_up_to, entries, halves, kernel, launch

_UNSEEN = 2**31 - 1


class Batch(NamedTuple):
    """A batch as it grows."""

    nodes: Tensor  # the node of each row; only the first ones are written
    slots: Tensor  # int32, one per node of the graph
    tally: Tensor  # int64 [hops + 2, 2]: rows so far and edges added, for none, seeds, each hop


def begin(seeds: Tensor, num_nodes: int, hops: int, dtype: torch.dtype) -> Batch:
    # Filling new slots is as quick as clearing used ones, and leaves nothing for two threads,
    # two streams or an exception to spoil.
    batch = Batch(
        seeds.new_empty(len(seeds) + num_nodes, dtype=dtype),
        seeds.new_full((num_nodes,), _UNSEEN, dtype=torch.int32),
        seeds.new_empty((hops + 2, 2)),
    )
    launch(enter_seeds, max(blocks(len(seeds)), 1), seeds, *batch, len(seeds), BLOCK=BLOCK)
    return batch


def count(
    rowptr: Tensor, batch: Batch, hop: int, most: int, fanout: int, replace: bool, resample: bool
) -> Tensor:
    """Where the edges of each of the hop's `most` possible targets end. The last is the total."""
    counts = rowptr.new_empty(max(most, 1))
    tensors, sizes = (rowptr, batch.nodes, batch.tally, counts), (hop, counts.size(0), fanout)
    constants = {"REPLACE": replace, "RESAMPLE": resample, "BLOCK": BLOCK}
    launch(count_draws, blocks(counts.size(0)), *tensors, *sizes, **constants)
    return counts.cumsum_(0)


def draw(
    rowptr: Tensor,
    col: Tensor,
    batch: Batch,
    hop: int,
    ends: Tensor,
    most: int,
    key: int,
    replace: bool,
    resample: bool,
) -> Tensor:
    """Add the hop to `batch`. Returns source row, target row and position of up to `most` edges."""
    most = max(most, 1)  # a hop without edges still has to write its tally
    edges = rowptr.new_empty((3, most))
    tickets, ranks = batch.slots.new_empty(most), batch.slots.new_empty(most)
    programs, sizes = blocks(most), (hop, most)
    tensors, keys = (rowptr, col, ends, *batch, edges), halves(key)
    constants = {"REPLACE": replace, "RESAMPLE": resample, "BLOCK": BLOCK}
    launch(draw_edges, programs, *tensors, *sizes, ends.size(0), *keys, **constants)
    launch(mark_firsts, programs, edges, *batch[1:], tickets, ranks, *sizes, BLOCK=BLOCK)
    ranks.cumsum_(0)
    launch(number_sources, programs, edges, *batch, tickets, ranks, *sizes, BLOCK=BLOCK)
    return edges


@kernel()
def enter_seeds(
    seeds: tl.tensor,
    nodes: tl.tensor,
    slots: tl.tensor,
    tally: tl.tensor,
    num_seeds: tl.int64,
    BLOCK: tl.constexpr,
) -> None:
    row = entries(tl.program_id(0), BLOCK)
    live = row < num_seeds
    seed = tl.load(seeds + row, live, 0)
    tl.store(nodes + row, seed.to(nodes.dtype.element_ty), live)
    tl.atomic_min(slots + seed, row.to(tl.int32), live, sem="relaxed")  # a seed may repeat
    tl.store(tally + row, tl.where(row == 2, num_seeds, 0).to(tl.int64), row < 4)


@kernel()
def count_draws(
    rowptr: tl.tensor,
    nodes: tl.tensor,
    tally: tl.tensor,
    counts: tl.tensor,
    hop: tl.int32,
    most: tl.int64,
    fanout: tl.int64,
    REPLACE: tl.constexpr,
    RESAMPLE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    place = entries(tl.program_id(0), BLOCK)
    first, known = _frontier(tally, hop, RESAMPLE)
    _, degree = _span(rowptr, nodes, first + place, first + place < known)
    wanted = tl.where(degree > 0, fanout, 0) if REPLACE else tl.minimum(degree, fanout)
    tl.store(counts + place, wanted.to(tl.int64), place < most)


@kernel()
def draw_edges(
    rowptr: tl.tensor,
    col: tl.tensor,
    ends: tl.tensor,
    nodes: tl.tensor,
    slots: tl.tensor,
    tally: tl.tensor,
    edges: tl.tensor,
    hop: tl.int32,
    most: tl.int64,
    most_targets: tl.int64,
    key_low: tl.int32,
    key_high: tl.int32,
    REPLACE: tl.constexpr,
    RESAMPLE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """One thread per edge, so a hub's edges are spread like any others. Sources stay node ids."""
    edge = entries(tl.program_id(0), BLOCK)
    first, known = _frontier(tally, hop, RESAMPLE)
    total = tl.load(ends + most_targets - 1)
    live = edge < total
    place = count_up_to(ends, known - first, edge)
    before = tl.load(ends + place - 1, live & (place > 0), 0)
    start, degree = _span(rowptr, nodes, first + place, live)

    key = key_low.to(tl.uint32).to(tl.uint64) | (key_high.to(tl.uint32).to(tl.uint64) << 32)
    row_key, turn = _derive(key, first + place), tl.where(live, edge - before, 0)
    if REPLACE:
        offset = _below(_derive(row_key, turn), degree)
    else:
        offset = _floyd(row_key, turn, degree - (tl.load(ends + place, live, 0) - before))

    source = tl.load(col + start + offset, live, 0).to(tl.int64)
    tl.atomic_min(slots + source, (known + edge).to(tl.int32), live, sem="relaxed")
    tl.store(edges + edge, source, live)
    tl.store(edges + most + edge, first + place, live)
    tl.store(edges + most + most + edge, start + offset, live)
    if tl.program_id(0) == 0:
        tl.store(tally + 2 * hop + 5, total)


@kernel()
def mark_firsts(
    edges: tl.tensor,
    slots: tl.tensor,
    tally: tl.tensor,
    tickets: tl.tensor,
    is_first: tl.tensor,
    hop: tl.int32,
    most: tl.int64,
    BLOCK: tl.constexpr,
) -> None:
    """Copy out each source's slot, so that the next kernel may overwrite the slots."""
    edge = entries(tl.program_id(0), BLOCK)
    known, live = tl.load(tally + 2 * hop + 2), edge < tl.load(tally + 2 * hop + 5)
    ticket = tl.load(slots + tl.load(edges + edge, live, 0), live, -1)
    tl.store(tickets + edge, ticket, live)
    tl.store(is_first + edge, (ticket == known + edge).to(tl.int32), edge < most)


@kernel()
def number_sources(
    edges: tl.tensor,
    nodes: tl.tensor,
    slots: tl.tensor,
    tally: tl.tensor,
    tickets: tl.tensor,
    ranks: tl.tensor,
    hop: tl.int32,
    most: tl.int64,
    BLOCK: tl.constexpr,
) -> None:
    """Replace node ids by rows. `ranks` counts the new nodes up to and including each edge."""
    edge = entries(tl.program_id(0), BLOCK)
    known, live = tl.load(tally + 2 * hop + 2), edge < tl.load(tally + 2 * hop + 5)
    ticket = tl.load(tickets + edge, live, -1).to(tl.int64)
    is_new, is_first = ticket >= known, ticket == known + edge
    row = tl.where(is_new, known + tl.load(ranks + (ticket - known), is_new, 0) - 1, ticket)
    source = tl.load(edges + edge, is_first, 0)
    tl.store(nodes + row, source.to(nodes.dtype.element_ty), is_first)
    tl.store(slots + source, row.to(tl.int32), is_first)
    tl.debug_barrier()  # the compiler may give an element's load and its store to two threads
    tl.store(edges + edge, row, live)
    if tl.program_id(0) == 0:
        tl.store(tally + 2 * hop + 4, known + tl.load(ranks + most - 1))


@triton.jit
def _frontier(tally: tl.tensor, hop: tl.tensor, RESAMPLE: tl.constexpr) -> tuple:
    """The first row that draws in this hop, and the number of rows before the hop."""
    return tl.load(tally + (0 if RESAMPLE else 2 * hop)), tl.load(tally + 2 * hop + 2)


@triton.jit
def _span(rowptr: tl.tensor, nodes: tl.tensor, row: tl.tensor, live: tl.tensor) -> tuple:
    pointer = rowptr + tl.load(nodes + row, live, 0)
    start = tl.load(pointer, live, 0)
    return start, tl.load(pointer + 1, live, 0) - start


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
