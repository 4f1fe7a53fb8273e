"""Copying chosen rows to the device from pinned host memory, which a kernel can read."""

import triton.language as tl
from torch import Tensor

from pyg_sage_ext.kernels.triton.launch import blocks, entries, kernel, launch, vector_length

# The bus sets the speed, and this many programs keep it busy. The rest of the card stays free for
# the step that runs meanwhile.
_PROGRAMS = 32
_ELEMENTS = 4096  # that a program has in flight


def gather_rows(out: Tensor, x: Tensor, rows: Tensor, count: Tensor | None = None) -> Tensor:
    vector = vector_length(x)
    width, cells = x.size(1) // vector, min(_ELEMENTS // vector, 1024)
    programs = min(blocks(len(rows) * width, cells), _PROGRAMS)
    sizes = (len(rows), width, x.stride(0) // vector)
    launch(copy_rows, programs, out, x, rows, count, *sizes, VECTOR=vector, CELLS=cells)
    return out


@kernel("out", "x")
def copy_rows(
    out: tl.tensor,
    x: tl.tensor,
    rows: tl.tensor,
    count: tl.tensor,
    num_rows: tl.int64,
    width: tl.int64,
    stride: tl.int64,
    VECTOR: tl.constexpr,
    CELLS: tl.constexpr,
) -> None:
    """A cell is `VECTOR` neighbouring elements. `width` and `stride` are in cells."""
    wanted = num_rows if count is None else tl.load(count)
    lane = tl.arange(0, VECTOR)[None, :]
    tile = tl.program_id(0).to(tl.int64)
    while tile * CELLS < num_rows * width:
        cell = entries(tile, CELLS)[:, None]
        row = cell // width
        live = row < wanted
        source = tl.load(rows + row, live, 0).to(tl.int64) * stride + (cell - row * width)
        value = tl.load(x + source * VECTOR + lane, live, 0)
        tl.store(out + cell * VECTOR + lane, value.to(out.dtype.element_ty), row < num_rows)
        tile += tl.num_programs(0)
