"""A user's own model through `to_minibatch`, fed by our loader on the device."""

import copy

import pytest
import torch
from torch_geometric.nn import GraphSAGE, to_hetero

from pyg_sage_ext import NeighborLoader, to_minibatch
from tests.cuda.helpers import graph, pretend_only, typed_graph
from tests.cuda.test_loop import calls_in_a_step, first_batch, user_step
from tests.kernels.triton.waits import recorded_waits

MODELS = {
    "plain": {"dropout": 0.5},
    "layer norm": {"norm": "layer_norm", "norm_kwargs": {"mode": "node"}, "act": "gelu"},
    "batch norm": {"norm": "batch_norm", "bias": False},
    "max and jumps": {"aggr": "max", "project": True, "jk": "cat"},
}


def gradients(model, batch, x):
    torch.manual_seed(2)
    out = to_minibatch(model)(batch, x)
    out = out["a"] if isinstance(out, dict) else out
    out.square().sum().backward()
    return [out, *(weight.grad for weight in model.parameters() if weight.grad is not None)]


def assert_same(found, expected):
    assert all(tensor.is_cuda for tensor in found)
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-4, check_device=False)


@pytest.mark.parametrize("fetch", [False, True])
@pytest.mark.parametrize("name", MODELS)
def test_untouched_batch_gives_the_cpus_gradients_with_no_wait(name, fetch):
    model, data = GraphSAGE(8, 16, 3, 3, **MODELS[name]), graph()
    there, moved = copy.deepcopy(model).cuda(), data.clone().cuda()
    expected = gradients(model, first_batch(data, fetch_features=fetch), None if fetch else data.x)
    batch = first_batch(moved, fetch_features=fetch)
    with recorded_waits() as seen:
        found = gradients(there, batch, None if fetch else moved.x)
    assert_same(found, expected)
    assert len(seen) == 0


def test_model_of_several_node_types_gives_the_cpus_gradients():
    def run(data, model):
        torch.manual_seed(1)
        loader = NeighborLoader(data, [3, 2], "a", batch_size=7, fetch_features=False)
        return gradients(model, next(iter(loader)), data.x_dict)

    model = to_hetero(GraphSAGE(8, 16, 2, 3), typed_graph().metadata())
    assert_same(run(typed_graph().cuda(), copy.deepcopy(model).cuda()), run(typed_graph(), model))


def test_step_waits_once():
    fast = to_minibatch(GraphSAGE(8, 16, 3, 3, dropout=0.5).cuda())
    step = user_step(graph().cuda(), fast, fast)
    with recorded_waits() as seen:
        step()
    assert len(seen) == 1


@pretend_only
def test_step_of_three_layers_makes_at_most_60_calls():
    fast = to_minibatch(GraphSAGE(8, 8, 3, 8, dropout=0.5).cuda())
    assert len(calls := calls_in_a_step(fast, fast)) <= 60, "\n".join(map(str, calls))


@pytest.mark.parametrize("place", ["device", "host", "scratch"])
@pytest.mark.parametrize("nodes", [None, [5, 2]])
def test_inference_gives_the_cpus_rows_wherever_the_graph_is(place, nodes, tmp_path):
    model, data = GraphSAGE(8, 16, 3, 3, **MODELS["max and jumps"]), graph()
    expected = to_minibatch(model).inference(data, nodes)
    data = data.cuda() if place == "device" else data
    scratch = tmp_path if place == "scratch" else None
    found = to_minibatch(model.cuda()).inference(data, nodes, scratch)
    assert found.is_cuda == (place == "device")
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-4, check_device=False)
