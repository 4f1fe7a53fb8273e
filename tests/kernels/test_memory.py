"""The Numba backend's view of tensors, and the memory that it allocates."""

import copy
import gc

import pytest
import torch
import torch_geometric.nn as pyg

from pyg_sage_ext import SAGEConv, aggregate
from pyg_sage_ext.kernels import scatter
from pyg_sage_ext.kernels.numba import launchers, memory
from pyg_sage_ext.ops import dense, edge_list


@pytest.fixture(params=["small", "large"])
def _either_size(request, monkeypatch):
    """Small tensors on the paths of both sizes."""
    if request.param == "large":
        for owner, name in ((memory, "_HUGE"), (memory, "_FRESH"), (dense, "_FEW")):
            monkeypatch.setattr(owner, name, 1)
        monkeypatch.setattr(edge_list, "_FEW", -1)


@pytest.mark.usefixtures("_either_size")
@pytest.mark.parametrize("edges", [0, 90])
@pytest.mark.parametrize("reduce", ["mean", "max"])
def test_all_that_kernels_read_and_make_stays_resizable(reduce, edges):
    x, edge_index = torch.randn(30, 4, requires_grad=True), torch.randint(30, (2, edges))
    weight, conv = torch.rand(edges, requires_grad=True), SAGEConv(4, 4, reduce, act="relu")
    tensors = [x, edge_index, weight, *conv.parameters()]
    for out in (
        aggregate(x, edge_index, reduce),
        aggregate(x, edge_index, reduce, edge_weight=weight),
        conv(x, edge_index),
    ):
        out.backward(grad := torch.ones_like(out))
        tensors += [out, grad]
    tensors += [leaf.grad for leaf in (x, weight, *conv.parameters())]
    assert all(tensor.untyped_storage().resizable() for tensor in tensors)


@pytest.mark.usefixtures("_either_size")
def test_reversible_layers_give_pygs_result():
    x, edge_index, results = torch.randn(30, 8).double(), torch.randint(30, (2, 90)), []
    theirs = pyg.GroupAddRev(pyg.SAGEConv(4, 4), num_groups=2).double()
    ours = pyg.GroupAddRev(SAGEConv(4, 4), num_groups=2).double()
    ours.load_state_dict(copy.deepcopy(theirs.state_dict()))
    for model in (ours, theirs):
        leaf = x.clone().requires_grad_()
        out = model(leaf * 1, edge_index)
        values = out.detach().clone()
        out.square().sum().backward()
        results.append([values, leaf.grad, *(p.grad for p in model.parameters())])
    torch.testing.assert_close(*results)


def test_array_is_the_tensors_memory_and_keeps_it_alive():
    tensor = torch.arange(60_000.0).view(300, 200)
    view, expected = memory.array(tensor[3:, ::2].t()), tensor[3:, ::2].t().clone()
    view[0, 0] = expected[0, 0] = -1
    assert tensor[3, 0] == -1
    del tensor
    gc.collect()
    torch.zeros(60_000)  # which would take the freed memory
    assert (view == expected.numpy()).all()


@pytest.mark.usefixtures("_either_size")
def test_tensors_whose_values_are_not_in_memory_are_read_by_value():
    x, edge_index = torch.ones(1, 1, requires_grad=True), torch.zeros(2, 1, dtype=torch.long)
    assert aggregate(torch.tensor([[2j]]).conj().imag, edge_index).item() == -2
    aggregate(x, edge_index).sgn().backward()  # whose gradient is a zero without memory
    assert x.grad.item() == 0


@pytest.mark.parametrize("is_untouched", [False, True])
def test_zeros_are_zero_whatever_the_memory_held(monkeypatch, is_untouched):
    monkeypatch.setattr(memory, "_FRESH", 1)
    monkeypatch.setattr(memory, "_is_untouched", lambda _: is_untouched)
    monkeypatch.setattr(memory, "empty", lambda shape, dtype: torch.ones(shape, dtype=dtype))
    for shape in ((3, 5), (1, 1024), (1001, 47)):
        assert not memory.zeros(shape, torch.float32).any()


@pytest.mark.parametrize("reduce", ["mean", "max"])
@pytest.mark.parametrize("degrees", [[], [0, 0], [2, 0, 3], [0, 2, 0, 3, 0, 0]])
def test_last_rows_without_edges_are_zero_in_fresh_memory(monkeypatch, reduce, degrees):
    monkeypatch.setattr(memory, "_FRESH", 1)
    x, rowptr = torch.randn(9, 20, dtype=torch.float64), torch.tensor([0, *degrees]).cumsum(0)
    col = torch.randint(9, (sum(degrees),), dtype=torch.int32)
    arguments = (x, rowptr, col, None, reduce, x.dtype, reduce == "max")
    torch.testing.assert_close(launchers.reduce_rows(*arguments), scatter.reduce_rows(*arguments))
