"""The LSTM layer on long tails, extreme values and many threads."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import pyg_sage_ext as ext
from benchmarks.workloads import real_graph
from pyg_sage_ext.kernels.numba import lstm, threads
from tests.kernels.triton.waits import recorded_waits
from tests.nn.common import F64, assert_same
from tests.nn.test_lstm import lstm_layer, node_by_node


class Costs(TorchDispatchMode):
    """Counts the elements of all new tensors, and the multiply-adds of matrix products."""

    elements = products = 0

    def __torch_dispatch__(self, function, types, arguments=(), options=None):
        out = function(*arguments, **(options or {}))
        if isinstance(out, torch.Tensor) and function._schema.returns[0].alias_info is None:
            self.elements += out.numel()
        if function.overloadpacket is torch.ops.aten.mm:
            self.products += out.numel() * arguments[0].size(1)
        return out


def star(degree):
    """One node of that degree, and as many nodes of degree 1."""
    leaves = torch.arange(1, degree + 1)
    edge_index = torch.stack([leaves, torch.zeros_like(leaves)])
    return torch.randn(degree + 1, 2, dtype=F64), torch.cat([edge_index, edge_index.flip(0)], 1)


@pytest.mark.parametrize(("name", "degree"), [("numba", 10_000), ("scatter", 400)])
def test_all_that_is_allocated_grows_with_the_edges(name, degree, monkeypatch):
    monkeypatch.setattr(lstm, "empty", lambda shape, dtype: torch.empty(shape, dtype=dtype))
    conv, totals = ext.LSTMSAGEConv(2, 2).double(), []
    for x, edge_index in (star(degree // 10), star(degree)):
        with ext.use_backend(name), Costs() as costs:
            conv(x.requires_grad_(), edge_index).sum().backward()
        totals.append(costs.elements)
    assert 9 * totals[0] < totals[1] < 11 * totals[0]


def test_hub_reads_all_its_edges():
    (x, edge_index), conv = star(2000), lstm_layer(2, 2)
    conv.lstm.bias_ih_l0.data[2:4] = 8  # hardly forgets
    conv.lstm.bias_ih_l0.data[:2] = -8
    expected = node_by_node(conv, (x.requires_grad_(), x[:1]), edge_index[:, :2000])
    assert_same(conv(x, edge_index)[:1], expected, [x, *conv.parameters()])


def test_input_is_projected_once_per_source():
    x, edge_index = torch.randn(10, 1000), torch.randint(10, (2, 500))
    with Costs() as costs:
        ext.LSTMSAGEConv(1000, 1, lstm_channels=2, root_weight=False)(x, edge_index)
    projection = 10 * 1000 * 8
    assert projection <= costs.products < 2 * projection


@pytest.mark.parametrize("dtype", [torch.float32, F64])
def test_activations_are_precise_from_tiny_to_infinite_inputs(dtype):
    values = torch.cat([torch.logspace(-30, 30, 601), torch.linspace(0, 45, 2000)])
    values = torch.cat([values, -values, torch.tensor([torch.inf, -torch.inf, torch.nan])])
    conv = lstm_layer(1, 1, root_weight=False, bias=False).requires_grad_(False)
    for name, parameter in conv.named_parameters():
        parameter.fill_("weight" in name)
    exact = values.double()
    expected = exact.sigmoid() * (exact.sigmoid() * exact.tanh()).tanh()
    got = conv.to(dtype)(values[:, None].to(dtype), torch.arange(len(values)).repeat(2, 1))
    limits = {"rtol": 8 * torch.finfo(dtype).eps, "atol": 1e-34}  # gates stop at exp(-40)
    torch.testing.assert_close(got[:, 0].double(), expected, equal_nan=True, **limits)


def test_kernels_give_the_same_bits_on_any_number_of_threads(monkeypatch):
    x, edge_index = torch.randn(900, 50, requires_grad=True), torch.randint(900, (2, 5000))
    conv, results = ext.LSTMSAGEConv(50, 4), []
    for count in (1, min(2, threads.numba.config.NUMBA_NUM_THREADS)):
        monkeypatch.setattr(threads, "thread_count", lambda count=count: count)
        torch.manual_seed(1)
        out = conv(x, edge_index)
        results.append([out, *torch.autograd.grad(out.square().sum(), [x, *conv.parameters()])])
    torch.testing.assert_close(*results, rtol=0, atol=0)


def test_backward_may_run_twice():
    (x, edge_index), conv = star(5), lstm_layer(2, 2)
    loss, inputs = conv(x, edge_index).square().sum(), list(conv.parameters())
    grads = [torch.autograd.grad(loss, inputs, retain_graph=on) for on in (True, False)]
    torch.testing.assert_close(*grads, rtol=0, atol=0)


def test_host_waits_three_times_however_many_steps_there_are():
    pytest.importorskip("triton")
    device = "cuda" if torch.cuda.is_available() else "cpu"
    x, edge_index = (part.to(device) for part in star(20))
    conv = ext.LSTMSAGEConv(2, 2).to(device, F64)
    with ext.use_backend("triton"), recorded_waits() as waits:
        conv(x, edge_index).sum().backward()
    assert len(waits) == 3, waits


@pytest.mark.slow
def test_whole_photo_runs(shared_data):
    data = real_graph("Photo", shared_data)
    conv = ext.LSTMSAGEConv(data.num_features, 8, lstm_channels=64).eval()
    degree = data.edge_index[1].bincount(minlength=data.num_nodes)
    out = conv(data.x, data.edge_index)
    out.sum().backward()
    assert all(parameter.grad.isfinite().all() for parameter in conv.parameters())
    for node in (degree.argmax(), degree.argmin()):
        sources = data.edge_index[0, data.edge_index[1] == node]
        own = torch.stack([sources, torch.zeros_like(sources)])
        torch.testing.assert_close(
            out[node], node_by_node(conv, (data.x, data.x[node][None]), own)[0]
        )
