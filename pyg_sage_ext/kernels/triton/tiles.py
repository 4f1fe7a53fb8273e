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

# By bytes per element and columns per program. Narrow rows get small programs, since a program
# lasts as long as the longest of its rows.
TILES = {
    (2, 4): Tile(32, 8, 2, 128),
    (2, 16): Tile(32, 8, 2, 128),
    (2, 32): Tile(16, 8, 2, 128),
    (2, 64): Tile(16, 4, 4, 128),
    (2, 128): Tile(8, 4, 4, 128),
    (4, 4): Tile(32, 8, 2, 128),
    (4, 16): Tile(16, 8, 2, 128),
    (4, 32): Tile(16, 8, 4, 128),
    (4, 64): Tile(16, 4, 4, 128),
    (4, 128): Tile(8, 4, 4, 128),
    (8, 4): Tile(32, 4, 2, 128),
    (8, 16): Tile(16, 4, 4, 128),
    (8, 32): Tile(16, 4, 4, 128),
    (8, 64): Tile(8, 4, 4, 128),
    (8, 128): Tile(4, 4, 4, 128),
}


def tile_for(width: int, itemsize: int) -> tuple[int, Tile]:
    """The columns per program, and its tile. Several programs share a wider row."""
    columns = next((columns for columns in COLUMNS if columns >= width), COLUMNS[-1])
    return columns, TILES[itemsize, columns]
