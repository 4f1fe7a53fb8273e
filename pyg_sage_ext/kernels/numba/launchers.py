"""The Numba backend. It is not in `__init__`, so that its helpers can be imported alone."""

from pyg_sage_ext.kernels.numba.adjacency import compress, prepend, survey, transpose
from pyg_sage_ext.kernels.numba.aggregation import (
    edge_dots,
    reduce_rows,
    spread_rows,
    spread_winners,
)
from pyg_sage_ext.kernels.numba.edge_list import reduce_edges
from pyg_sage_ext.kernels.numba.epilogue import finish, finish_backward
from pyg_sage_ext.kernels.numba.lstm import lstm_backward, lstm_forward
from pyg_sage_ext.kernels.numba.pieces import backward_in_pieces, suits_pieces
from pyg_sage_ext.kernels.numba.products import matmul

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
