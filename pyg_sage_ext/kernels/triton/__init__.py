"""The launchers in Triton, for CUDA. Each output element has one writer, so runs repeat."""

from ..scatter import matmul, survey  # torch's own kernels already do these at full speed
from .adjacency import compress, prepend, transpose
from .dots import edge_dots
from .epilogue import finish, finish_backward
from .rows import reduce_rows, spread_rows

__all__ = [
    "compress",
    "edge_dots",
    "finish",
    "finish_backward",
    "matmul",
    "prepend",
    "reduce_rows",
    "spread_rows",
    "survey",
    "transpose",
]
