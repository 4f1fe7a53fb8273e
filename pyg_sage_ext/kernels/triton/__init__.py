"""The launchers in Triton, for CUDA. Each output element has one writer, so runs repeat."""

from pyg_sage_ext.kernels.interface import Offers
from pyg_sage_ext.kernels.scatter import (
    column_moments,
    column_products,
    empty,
    matmul,
    survey,
)  # torch's will do
from pyg_sage_ext.kernels.triton.adjacency import compress, prepend, transpose, with_self
from pyg_sage_ext.kernels.triton.dots import edge_dots
from pyg_sage_ext.kernels.triton.gather import gather_rows
from pyg_sage_ext.kernels.triton.pool import pool_rows, pooled_dots, spread_pooled
from pyg_sage_ext.kernels.triton.rows import reduce_rows, spread_rows
from pyg_sage_ext.kernels.triton.tail import finish, finish_backward

__all__ = [
    "column_moments",
    "column_products",
    "compress",
    "edge_dots",
    "empty",
    "finish",
    "finish_backward",
    "gather_rows",
    "matmul",
    "offers",
    "pool_rows",
    "pooled_dots",
    "prepend",
    "reduce_rows",
    "spread_pooled",
    "spread_rows",
    "survey",
    "transpose",
    "with_self",
]

offers = Offers(pools=True, self_edges=True, host_rows=True)
