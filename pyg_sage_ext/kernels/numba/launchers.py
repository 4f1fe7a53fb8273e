"""The Numba backend. It is not in `__init__`, so that its helpers can be imported alone."""

from .adjacency import compress, prepend, survey, transpose
from .aggregation import edge_dots, reduce_rows, spread_rows, spread_winners
from .edge_list import reduce_edges
from .epilogue import finish, finish_backward
from .lstm import lstm_backward, lstm_forward
from .pieces import backward_in_pieces, suits_pieces
from .products import matmul

__all__ = [
    "backward_in_pieces",
    "compress",
    "edge_dots",
    "finish",
    "finish_backward",
    "lstm_backward",
    "lstm_forward",
    "matmul",
    "prepend",
    "reduce_edges",
    "reduce_rows",
    "spread_rows",
    "spread_winners",
    "suits_pieces",
    "survey",
    "transpose",
]
