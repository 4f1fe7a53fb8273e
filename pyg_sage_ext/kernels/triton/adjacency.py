"""Building an adjacency and its transpose on the device, around torch's stable radix sort."""

import torch
import triton.language as tl
from torch import Tensor

from pyg_sage_ext.kernels.interface import Transposed
from pyg_sage_ext.kernels.triton.launch import BLOCK, blocks, count_up_to, entries, kernel, launch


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
    """Unused room at the end of `col` must name the last source, so that it stays at the end."""
    source, former = col.sort(stable=True)
    colptr = rowptr.new_empty(num_sources + 1)
    row, position = torch.empty_like(col), torch.empty_like(col)
    num_edges, tensors = col.size(0), (source, former, rowptr, colptr, row, position)
    sizes = (rowptr.size(0) - 1, num_edges, num_sources)
    launch(reverse_edges, blocks(max(num_edges, num_sources + 1)), *tensors, *sizes, BLOCK=BLOCK)
    return Transposed(colptr, row, position)


def owners(rowptr: Tensor, col: Tensor) -> Tensor:
    """The row of each edge, in the dtype of `col`."""
    row, num_edges = torch.empty_like(col), col.size(0)
    launch(find_owners, blocks(num_edges), rowptr, row, rowptr.size(0) - 1, num_edges, BLOCK=BLOCK)
    return row


def prepend(rowptr: Tensor, col: Tensor, heads: Tensor) -> Tensor:
    out = col.new_empty(heads.size(0) + col.size(0))
    _insert(rowptr, col, heads, None, None, out, 0, False)
    return out


def with_self(
    rowptr: Tensor,
    col: Tensor,
    heads: Tensor | None,
    through: Tensor | None,
    num_sources: int,
    apart: bool,
    dtype: torch.dtype,
) -> tuple[Tensor, Tensor]:
    """Unused room in the result names the last source, as `transpose` needs it."""
    num_rows = rowptr.size(0) - 1
    pointers = rowptr.new_empty((1 + apart) * num_rows + 1)
    out = col.new_empty(num_rows + col.size(0), dtype=dtype)
    _insert(rowptr, col, heads, through, pointers, out, num_sources - 1, apart)
    return pointers, out


def _insert(
    rowptr: Tensor,
    col: Tensor,
    heads: Tensor | None,
    through: Tensor | None,
    pointers: Tensor | None,
    out: Tensor,
    filler: int,
    apart: bool,
) -> None:
    num_rows, room = rowptr.size(0) - 1, col.size(0)
    tensors, sizes = (rowptr, col, heads, through, pointers, out), (num_rows, room, filler)
    programs = blocks(max(num_rows + 1, room))
    launch(insert_heads, programs, *tensors, *sizes, APART=apart, BLOCK=BLOCK)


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
def reverse_edges(
    sorted_source: tl.tensor,
    former: tl.tensor,
    rowptr: tl.tensor,
    colptr: tl.tensor,
    row: tl.tensor,
    position: tl.tensor,
    num_rows: tl.int64,
    num_edges: tl.int64,
    num_sources: tl.int64,
    BLOCK: tl.constexpr,
) -> None:
    entry = entries(tl.program_id(0), BLOCK)
    live = entry < num_edges
    place = tl.load(former + entry, live, 0)
    tl.store(position + entry, place.to(position.dtype.element_ty), live)
    tl.store(row + entry, count_up_to(rowptr + 1, num_rows, place).to(row.dtype.element_ty), live)
    if tl.program_id(0) <= num_sources // BLOCK:
        earlier = count_up_to(sorted_source, tl.load(rowptr + num_rows), entry - 1)
        tl.store(colptr + entry, earlier, entry <= num_sources)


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
    through: tl.tensor,
    pointers: tl.tensor,
    out: tl.tensor,
    num_rows: tl.int64,
    room: tl.int64,
    filler: tl.int64,
    APART: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    entry = entries(tl.program_id(0), BLOCK)
    is_row, is_edge = entry < num_rows, entry < tl.load(rowptr + num_rows)
    head_place = tl.load(rowptr + entry, entry <= num_rows, 0) + entry
    if pointers is not None:
        tl.store(pointers + (2 * entry if APART else entry), head_place, entry <= num_rows)
        if APART:
            tl.store(pointers + 2 * entry + 1, head_place + 1, is_row)
    head, source = entry, tl.load(col + entry, is_edge, 0)
    if heads is not None:
        head = tl.load(heads + entry, is_row, 0)
    if through is not None:
        source = tl.load(through + source, is_edge, 0)
    tl.store(out + head_place, head.to(out.dtype.element_ty), is_row)
    heads_before = tl.minimum(count_up_to(rowptr + 1, num_rows, entry) + 1, num_rows)
    source = tl.where(is_edge, source.to(out.dtype.element_ty), filler.to(out.dtype.element_ty))
    tl.store(out + entry + heads_before, source, entry < room)
