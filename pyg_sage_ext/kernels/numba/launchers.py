"""The Numba backend. It is not in `__init__`, so that its helpers can be imported alone."""

from pyg_sage_ext.kernels.interface import Offers
from pyg_sage_ext.kernels.numba.adjacency import (
    adopt,
    compress,
    prepend,
    survey,
    transpose,
    with_self,
)
from pyg_sage_ext.kernels.numba.aggregation import (
    edge_dots,
    reduce_rows,
    spread_rows,
    spread_winners,
)
from pyg_sage_ext.kernels.numba.edge_list import reduce_edges
from pyg_sage_ext.kernels.numba.lstm import lstm_backward, lstm_forward
from pyg_sage_ext.kernels.numba.memory import empty
from pyg_sage_ext.kernels.numba.moments import column_moments, column_products
from pyg_sage_ext.kernels.numba.pool import pool_rows, pooled_dots, spread_pooled
from pyg_sage_ext.kernels.numba.products import matmul, piece_rows
from pyg_sage_ext.kernels.numba.tail import finish, finish_backward

__all__ = [
    "adopt",
    "column_moments",
    "column_products",
    "compress",
    "edge_dots",
    "empty",
    "finish",
    "finish_backward",
    "lstm_backward",
    "lstm_forward",
    "matmul",
    "offers",
    "piece_rows",
    "pool_rows",
    "pooled_dots",
    "prepend",
    "reduce_edges",
    "reduce_rows",
    "spread_pooled",
    "spread_rows",
    "spread_winners",
    "survey",
    "transpose",
    "with_self",
]

offers = Offers(
    adoption=True,
    edge_lists=True,
    winners=True,
    lstm=True,
    pieces=True,
    pools=True,
    self_edges=True,
    small_tails=False,
)
