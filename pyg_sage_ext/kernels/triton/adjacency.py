"""Building an adjacency and its transpose on the device, around torch's stable radix sort."""

import torch
import triton.language as tl
from torch import Tensor

from ..interface import Transposed
from .launch import BLOCK, blocks, count_up_to, entries, kernel, launch


def compress(
    source: Tensor,
    target: Tensor,
    num_targets: int,
    dtype: torch.dtype,
    keep_order: bool,
    is_sorted: bool,
) -> tuple[Tensor, Tensor, Tensor | None]:
    num_edges, former = source.size(0), None
    if not is_sorted:
        target, former = target.to(dtype).sort(stable=True)  # 32-bit keys take half the passes
    rowptr = source.new_empty(num_targets + 1, dtype=torch.int64)
    col = source.new_empty(num_edges, dtype=dtype)
    order = torch.empty_like(col) if keep_order else None
    programs = blocks(max(num_edges, num_targets + 1))
    tensors = (source, target, former, rowptr, col, order)
    launch(group_edges, programs, *tensors, num_edges, num_targets, BLOCK=BLOCK)
    return rowptr, col, order


def transpose(rowptr: Tensor, col: Tensor, num_sources: int) -> Transposed:
    colptr, row, position = compress(owners(rowptr, col), col, num_sources, col.dtype, True, False)
    assert position is not None
    return Transposed(colptr, row, position)


def owners(rowptr: Tensor, col: Tensor) -> Tensor:
    """The row of each edge, in the dtype of `col`."""
    row, num_edges = torch.empty_like(col), col.size(0)
    launch(find_owners, blocks(num_edges), rowptr, row, rowptr.size(0) - 1, num_edges, BLOCK=BLOCK)
    return row


def prepend(rowptr: Tensor, col: Tensor, heads: Tensor) -> Tensor:
    num_rows, num_edges = heads.size(0), col.size(0)
    out = col.new_empty(num_rows + num_edges)
    programs = blocks(max(num_rows, num_edges))
    launch(insert_heads, programs, rowptr, col, heads, out, num_rows, num_edges, BLOCK=BLOCK)
    return out


@kernel()
def group_edges(
    source: tl.tensor,
    sorted_target: tl.tensor,
    former: tl.tensor,
    rowptr: tl.tensor,
    col: tl.tensor,
    order: tl.tensor,
    num_edges: tl.int64,
    num_targets: tl.int64,
    BLOCK: tl.constexpr,
) -> None:
    entry = entries(tl.program_id(0), BLOCK)
    place, live = entry, entry < num_edges
    if former is not None:
        place = tl.load(former + entry, live, 0)
    tl.store(col + entry, tl.load(source + place, live, 0).to(col.dtype.element_ty), live)
    if order is not None:
        tl.store(order + entry, place.to(order.dtype.element_ty), live)
    if tl.program_id(0) <= num_targets // BLOCK:
        earlier = count_up_to(sorted_target, num_edges, entry - 1)
        tl.store(rowptr + entry, earlier, entry <= num_targets)


@kernel()
def find_owners(
    rowptr: tl.tensor, row: tl.tensor, num_rows: tl.int64, num_edges: tl.int64, BLOCK: tl.constexpr
) -> None:
    edge = entries(tl.program_id(0), BLOCK)
    owner = count_up_to(rowptr + 1, num_rows, edge)
    tl.store(row + edge, owner.to(row.dtype.element_ty), edge < num_edges)


@kernel()
def insert_heads(
    rowptr: tl.tensor,
    col: tl.tensor,
    heads: tl.tensor,
    out: tl.tensor,
    num_rows: tl.int64,
    num_edges: tl.int64,
    BLOCK: tl.constexpr,
) -> None:
    entry = entries(tl.program_id(0), BLOCK)
    is_row, is_edge = entry < num_rows, entry < num_edges
    head_place = tl.load(rowptr + entry, is_row, 0) + entry
    tl.store(out + head_place, tl.load(heads + entry, is_row), is_row)
    edge_place = entry + count_up_to(rowptr + 1, num_rows, entry) + 1
    tl.store(out + edge_place, tl.load(col + entry, is_edge), is_edge)
