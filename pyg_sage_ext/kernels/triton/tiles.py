"""The launch table of the kernels that gather rows.

It is keyed by width and dtype alone, so batches share their compiled kernels and a row's sum
does not depend on the batch around it. The entries are reasoned, not yet tuned on a GPU:
``benchmarks/gpu_check.py --sweep`` times the alternatives.
"""

from typing import NamedTuple


class Tile(NamedTuple):
    """What one program works on."""

    rows: int  # fewer than its threads, or Triton passes the indices through shared memory
    unroll: int  # edges of each row whose loads are in flight together
    warps: int
    chunk: int  # a longer row is cut into pieces of this many edges


COLUMNS = (4, 16, 32, 64, 128)

# By kind of row and columns per program. A thread holds at most 8 elements per edge. Narrow rows
# get small programs, since a program lasts as long as the longest of its rows.
TILES = {
    ("16-bit", 16): Tile(32, 8, 2, 128),
    ("16-bit", 32): Tile(16, 8, 2, 128),
    ("16-bit", 64): Tile(16, 4, 4, 128),
    ("16-bit", 128): Tile(8, 4, 4, 128),
    ("32-bit", 16): Tile(16, 8, 2, 128),
    ("32-bit", 32): Tile(16, 8, 4, 128),
    ("32-bit", 64): Tile(16, 4, 4, 128),
    ("32-bit", 128): Tile(8, 4, 4, 128),
    ("64-bit", 16): Tile(16, 4, 4, 128),
    ("64-bit", 32): Tile(16, 4, 4, 128),
    ("64-bit", 64): Tile(8, 4, 4, 128),
    ("64-bit", 128): Tile(4, 4, 4, 128),
    # Rows that allow no 16-byte loads. With a single warp, a thread holds several columns of few
    # rows, and one edge's index and address serve several loads.
    ("unaligned", 4): Tile(16, 4, 1, 128),
    ("unaligned", 16): Tile(8, 4, 1, 128),
    ("unaligned", 32): Tile(4, 4, 1, 128),
    ("unaligned", 64): Tile(4, 4, 1, 128),
    ("unaligned", 128): Tile(2, 4, 1, 128),
}


def entry_for(width: int, itemsize: int, vector: int) -> tuple[str, int]:
    """The key in `TILES` for rows read `vector` elements at a time. Programs share a wide row."""
    columns = next((columns for columns in COLUMNS if columns >= width), COLUMNS[-1])
    aligned = vector * itemsize >= 16 and columns > COLUMNS[0]
    return f"{8 * itemsize}-bit" if aligned else "unaligned", columns
