"""The operators registered for torch.compile: schemas, fake kernels and autograd rules."""

import pytest
import torch
from torch.library import opcheck

from pyg_sage_ext.ops.adjacency import Adjacency
from pyg_sage_ext.ops.pool import pool_rows  # noqa: F401
from pyg_sage_ext.ops.reduce import reduce_rows  # noqa: F401  (importing registers them)

OPS = torch.ops.pyg_sage_ext
each_backend = pytest.mark.parametrize("name", ["scatter", "numba"])


def problem():
    edge_index = torch.stack([torch.randint(7, (16,)), torch.randint(4, (16,))])
    adjacency = Adjacency.from_edge_index(edge_index, 7, 5)
    return torch.randn(7, 3), edge_index, adjacency.rowptr, adjacency.col


@each_backend
@pytest.mark.parametrize("keep_order", [False, True])
def test_compress(name, keep_order):
    edge_index = problem()[1]
    edge_index = edge_index if keep_order else edge_index.sort().values.int()
    opcheck(OPS.compress, (edge_index, 7, 5, False, keep_order, name))


@each_backend
@pytest.mark.parametrize(("reduce", "weighted"), [("mean", False), ("max", True)])
def test_reduce_rows(name, reduce, weighted):
    x, _, rowptr, col = problem()
    weight = torch.rand(16, requires_grad=True) if weighted else None
    x = x.t().contiguous().t().requires_grad_()
    opcheck(OPS.reduce_rows, (x, rowptr, col, weight, reduce, x.dtype, reduce == "max", name))


@each_backend
def test_gradients(name):
    (x, _, rowptr, col), grad = problem(), torch.randn(3, 5).t()
    winner = OPS.reduce_rows(x, rowptr, col, None, "max", x.dtype, True, name)[1]
    opcheck(OPS.spread_rows, (grad, rowptr, col, 7, torch.rand(16), False, winner, name))
    opcheck(OPS.edge_dots, (x.bfloat16(), grad.bfloat16(), rowptr, col, True, None, name))


@pytest.mark.parametrize(("reduce", "weighted"), [("mean", False), ("max", True)])
def test_pool_rows(reduce, weighted):
    x, _, rowptr, col = problem()
    joined = [each.requires_grad_() for each in (x, torch.randn(16, 2), torch.randn(2, 3))]
    weight = torch.rand(16, requires_grad=True) if weighted else None
    opcheck(OPS.pool_rows, (*joined, weight, rowptr, col, reduce, reduce == "max", "numba"))
