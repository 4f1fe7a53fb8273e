"""Layers, models and `aggregate` on the device: the CPU's numbers, and one wait for the check."""

import copy

import pytest
import torch

from pyg_sage_ext import GraphSAGE, LSTMSAGEConv, SAGEConv, aggregate
from tests.cuda.helpers import graph
from tests.kernels.triton.waits import recorded_waits

MODULES = {
    "layer": lambda: SAGEConv(8, 8, normalize=True, act="relu"),
    "several aggregations": lambda: SAGEConv(8, 8, aggr=["mean", "max"], project=True),
    "mean": lambda: GraphSAGE(8, 8, 3, norm="layer_norm", norm_kwargs={"mode": "node"}),
    "gcn": lambda: GraphSAGE(8, 8, 3, variant="gcn"),
    "meanpool": lambda: GraphSAGE(8, 8, 2, variant="meanpool", jk="cat"),
    "maxpool": lambda: GraphSAGE(8, 8, 2, variant="maxpool"),
}


def passes(module, x, edge_index):
    module.zero_grad()
    out = module(x, edge_index)
    out.square().sum().backward()
    return [out, *(weight.grad for weight in module.parameters())]


def assert_like_the_cpu(module, x, edge_index):
    there = copy.deepcopy(module).cuda()
    found, expected = passes(there, x.cuda(), edge_index.cuda()), passes(module, x, edge_index)
    assert all(tensor.is_cuda for tensor in found)
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-3, check_device=False)
    return there


@pytest.mark.parametrize("name", MODULES)
def test_module_gives_the_cpus_gradients_and_waits_once_for_all_its_layers(name):
    data = graph()
    module = assert_like_the_cpu(MODULES[name](), data.x, data.edge_index)
    data = data.cuda()
    with recorded_waits() as seen:
        passes(module, data.x, data.edge_index)
    assert len(seen) == 1


def test_lstm_and_sparse_features_give_the_cpus_gradients():
    data = graph()
    assert_like_the_cpu(GraphSAGE(8, 8, 2, variant="lstm").eval(), data.x, data.edge_index)
    assert_like_the_cpu(GraphSAGE(8, 8, 2), data.x.relu().to_sparse_csr(), data.edge_index)


@pytest.mark.parametrize("reduce", ["mean", "max"])
def test_aggregation_and_its_gradients_wait_once(reduce):
    data = graph().cuda()
    x, weight = data.x.requires_grad_(), torch.rand(300, device="cuda", requires_grad=True)
    with recorded_waits() as seen:
        aggregate(x, data.edge_index, reduce, edge_weight=weight).sum().backward()
    assert len(seen) == 1


def test_edges_on_the_host_are_refused_by_name():
    data = graph()
    with pytest.raises((RuntimeError, ValueError), match="edge_index"):
        SAGEConv(8, 8).cuda()(data.x.cuda(), data.edge_index)


@pytest.mark.skipif(not hasattr(torch.Tag, "cudagraph_unsafe"), reason="needs torch 2.8")
def test_compiler_keeps_the_check_out_of_its_cuda_graphs():
    assert torch.Tag.cudagraph_unsafe in torch.ops.pyg_sage_ext.compress.default.tags


def test_lstm_module_in_evaluation_mode_keeps_off_cudnn_only_for_a_backward_pass(monkeypatch):
    data, conv, seen = graph().cuda(), LSTMSAGEConv(8, 4).cuda().eval(), []
    conv.lstm.register_forward_pre_hook(lambda *_: seen.append(torch.backends.cudnn.enabled))
    monkeypatch.setattr(torch.backends.cudnn, "enabled", True)
    conv(data.x, data.edge_index).sum().backward()
    with torch.no_grad():
        conv(data.x, data.edge_index)
    assert seen == [False, True]
    assert conv.lstm.weight_hh_l0.grad.any()
