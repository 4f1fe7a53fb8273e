"""The Numba backend. It is not in `__init__`, so that its helpers can be imported alone."""

from .adjacency import compress, prepend, survey, transpose
from .aggregation import edge_dots, reduce_rows, spread_rows
from .epilogue import finish, finish_backward
from .products import matmul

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
