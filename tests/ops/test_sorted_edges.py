"""Edges that bring their own pointers are not sorted again, and are not trusted either."""

from unittest import mock

import pytest
import torch
from torch_geometric import EdgeIndex

from pyg_sage_ext import aggregate
from pyg_sage_ext.kernels.numba import launchers
from pyg_sage_ext.ops import edge_list


@pytest.fixture(autouse=True)
def _no_graph_is_small(monkeypatch):
    monkeypatch.setattr(edge_list, "_FEW", -1)


def by_target():
    edges = torch.tensor([[4, 0, 2, 2, 1, 3, 0], [0, 0, 2, 2, 2, 2, 3]])
    return EdgeIndex(edges, sparse_size=(5, 5), sort_order="col").fill_cache_()


@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize("reduce", ["mean", "max"])
def test_own_pointers_give_the_same_values_and_gradients(reduce, weighted):
    x, weight = torch.randn(5, 3, requires_grad=True), torch.rand(7, requires_grad=True)
    edges, inputs, results = by_target(), [x, weight][: 1 + weighted], []
    for given in (edges.as_tensor(), edges):
        with mock.patch.object(launchers, "compress", wraps=launchers.compress) as compress:
            out = aggregate(x, given, reduce, edge_weight=weight if weighted else None)
        assert compress.called == (given is not edges)
        results.append((out, *torch.autograd.grad(out, inputs, out)))
    torch.testing.assert_close(*results, rtol=0, atol=0)


@pytest.mark.parametrize("edge", range(7))
def test_stale_pointers_are_noticed(edge):
    x = torch.randn(5, 3)
    for target in range(5):
        edges = by_target()
        edges.as_tensor()[1, edge] = target
        assert torch.equal(aggregate(x, edges), aggregate(x, edges.as_tensor()))


@pytest.mark.parametrize("value", [-1, 5, 2**32])
@pytest.mark.parametrize("place", [(0, 0), (0, 6), (1, 0), (1, 3), (1, 6)])
def test_index_outside_is_named(place, value):
    edges = by_target()
    edges.as_tensor()[place] = value
    with pytest.raises(IndexError, match=rf"edge_index\[{place[0]}, {place[1]}\] is {value}"):
        aggregate(torch.randn(5, 3), edges)


@pytest.mark.parametrize("pointers", [[1, 2, 3], [0, 2, 2], [0, 4, 3], [0, -1, 3], [0, 2, 9]])
def test_pointers_that_do_not_rise_are_refused(pointers):
    parts = torch.tensor(pointers), torch.tensor([0, 1, 1]), torch.ones(3)
    matrix = torch.sparse_csr_tensor(*parts, (2, 2), check_invariants=False)
    with pytest.raises(ValueError, match="do not rise"):
        aggregate(torch.ones(2, 1), matrix)
