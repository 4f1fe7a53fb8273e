"""Norms that mix rows: the plain call's values, gradients and running statistics."""

import copy
import warnings

import pytest
import torch
import torch.nn.functional as F
import torch_geometric.nn as pyg
from torch import nn
from torch_geometric.data import Data

import pyg_sage_ext as ext
from pyg_sage_ext.ops import dense, moments
from tests.nn.deferred.common import (
    SEEDS,
    Net,
    assert_as_plain,
    batch_of,
    graph,
    rows,
    typed_graph,
)
from tests.nn.deferred.common import WIDTH as W

pytestmark = pytest.mark.filterwarnings("ignore:to_minibatch loses")

NORMS = {
    "batch": lambda: nn.BatchNorm1d(W),
    "cumulative": lambda: nn.BatchNorm1d(W, momentum=None, eps=0.1),
    "bare": lambda: nn.BatchNorm1d(W, affine=False, track_running_stats=False),
    "frozen": lambda: nn.BatchNorm1d(W).eval(),
    "PyG's batch": lambda: pyg.BatchNorm(W, momentum=0.7),
    "PyG's layer": lambda: pyg.LayerNorm(W, eps=0.1),
    "PyG's bare layer": lambda: pyg.LayerNorm(W, affine=False),
}


def shaken(norm):
    """With weights of both signs, and running statistics that are not the first ones."""
    for name, tensor in norm.state_dict(keep_vars=True).items():
        if tensor.is_floating_point():
            nn.init.uniform_(tensor, 0.5 if "var" in name else -2, 2)
    return norm


def stack(depth, norm, step=lambda net, conv, norm, x, edges: norm(conv(x, edges)).relu()):
    def body(net, x, edges):
        for conv, norm in zip(net.convs, net.norms, strict=False):
            x = step(net, conv, norm, x, edges)
        return net.convs[-1](x, edges)

    convs = nn.ModuleList(pyg.SAGEConv(W, W) for _ in range(depth))
    norms = nn.ModuleList(shaken(norm()) for _ in range(depth - 1))
    return Net(body, convs=convs, norms=norms, lin=nn.Linear(W, W))


@pytest.fixture
def covariances(monkeypatch):
    """For each norm that had leaves, whether their covariance served."""
    served, real = [], moments.Leaves.moments_with

    def recorded(*arguments):
        found = real(*arguments)
        served.append(found is not None)
        return found

    monkeypatch.setattr(moments.Leaves, "moments_with", recorded)
    return served


@pytest.mark.parametrize("in_place", [False, True])
@pytest.mark.parametrize("depth", [2, 3])
@pytest.mark.parametrize("name", NORMS)
def test_norm_is_exact_and_no_layer_computes_the_leaves(name, depth, in_place, covariances):
    data, net = graph(), stack(depth, NORMS[name])
    for _ in range(2):
        batch = batch_of(data, [3] * depth)
        found = rows(assert_as_plain(net, batch, *[data.x][:in_place]))
        assert found["convs.0"][0] <= ext.to_blocks(batch)[0].num_targets
    assert covariances == [True] * (0 if name == "frozen" else 2 * (depth - 1))


def used_twice(net, conv, norm, x, edges):
    h = conv(x, edges)
    return norm(h).relu() + h


def read_before(net, conv, norm, x, edges):
    h = conv(x, edges)
    early = h.tanh()
    return norm(h) * early


def changed_afterwards(net, conv, norm, x, edges):
    x = x.tanh().clone()
    with torch.no_grad():
        h = conv(x, edges)
        out = norm(h)
        x[0], h[1] = 5, 7
    return out + h + x


def statistics_read(net, conv, norm, x, edges):
    out = norm(conv(x, edges))
    return out + norm.running_mean.clone()


def unused(net, conv, norm, x, edges):
    norm(conv(x, edges))
    return x


def layer_without_gradient(net, conv, norm, x, edges):
    with torch.no_grad():
        h = conv(x, edges)
    return norm(h)


STEPS = {
    "residual after": lambda n, conv, norm, x, e: x + F.gelu(norm(conv(x, e))),
    "residual before": lambda n, conv, norm, x, e: norm(conv(x, e) + x),
    "skip": lambda n, conv, norm, x, e: norm(conv(x, e) + n.lin(x.sin())).relu_(),
    "linear": lambda n, conv, norm, x, e: norm(n.lin(conv(x, e))),
    "two layers": lambda n, conv, norm, x, e: norm(conv(x, e) + conv(x.cos(), e[:, :9])),
    "broadcast": lambda n, conv, norm, x, e: norm(conv(x, e) + x.sum(1, keepdim=True)),
    "activation first": lambda n, conv, norm, x, e: norm(conv(x, e).relu()),
    "norm first": lambda n, conv, norm, x, e: conv(norm(x), e),
    "twice": lambda n, conv, norm, x, e: norm(norm(conv(x, e)).relu()),
    "three axes": lambda n, conv, norm, x, e: norm(conv(x, e).unsqueeze(2)).squeeze(2),
    "no leaves": lambda n, conv, norm, x, e: norm(conv(x, torch.cat([e, e.flip(0)], 1))),
    "only leaves": lambda n, conv, norm, x, e: norm(conv(x, e[:, :0])),
    **{
        each.__name__: each
        for each in (
            used_twice,
            read_before,
            changed_afterwards,
            statistics_read,
            unused,
            layer_without_gradient,
        )
    },
}


@pytest.mark.parametrize("name", STEPS)
def test_batch_norm_anywhere_is_exact(name):
    assert_as_plain(stack(3, NORMS["batch"], STEPS[name]), batch_of(graph(), [3, 3, 3]))


LAYERS = {
    "max": lambda: pyg.SAGEConv(W, W, "max", project=True),
    "no root": lambda: pyg.SAGEConv(W, W, root_weight=False),
    "normalised": lambda: pyg.SAGEConv(W, W, normalize=True),
    "no bias": lambda: pyg.SAGEConv(-1, W, bias=False),
    "two aggregations": lambda: pyg.SAGEConv(W, W, ["mean", "std"]),
    "norm inside": lambda: pyg.GINConv(pyg.MLP([W, 8, W])),
    **{
        name: lambda name=name: getattr(ext, name)(W, W)
        for name in ext.__all__
        if name.endswith("Conv") and "LSTM" not in name
    },
}


@pytest.mark.parametrize("name", LAYERS)
def test_batch_norm_after_any_layer_is_exact(name):
    net = stack(2, NORMS["batch"])
    net.convs[0] = LAYERS[name]().double()
    assert_as_plain(net, batch_of(graph()))


def test_node_types_that_reach_no_seed_keep_their_running_statistics(covariances):
    data = typed_graph()
    model = pyg.to_hetero(pyg.GraphSAGE(W, W, 2, norm="batch_norm"), data.metadata()).double()
    batch = batch_of(data)
    batch["topic"].x = torch.randn(5, W, dtype=torch.float64)
    batch["topic"].num_nodes = 5
    assert_as_plain(model, batch)
    assert any(covariances)


@pytest.mark.parametrize("name", ["batch", "PyG's layer", "frozen"])
def test_second_derivatives(name):
    batch, net = batch_of(graph(), [3, 3, 3]), stack(3, NORMS[name])
    x, found = batch.x.requires_grad_(), []
    for out in ext.to_minibatch(net)(batch), net(x, batch.edge_index)[:SEEDS]:
        (slope,) = torch.autograd.grad(out.square().sum(), x, create_graph=True)
        weights = [x, *net.convs.parameters(), *net.norms.parameters()]
        found.append(torch.autograd.grad(slope.square().sum(), weights))
    torch.testing.assert_close(*found)


def test_batch_norm_runs_on_every_backend(backend, device):
    assert_as_plain(stack(2, NORMS["batch"]).to(device), batch_of(graph(), (2, 2)).to(device))


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_running_statistics_are_updated_without_gradients(mode):
    net, batch = stack(3, NORMS["batch"]), batch_of(graph(), [3, 3, 3])
    twin = copy.deepcopy(net)
    with mode():
        found, expected = ext.to_minibatch(net)(batch), twin(batch.x, batch.edge_index)[:SEEDS]
    torch.testing.assert_close((found, net.state_dict()), (expected, twin.state_dict()))


@pytest.mark.parametrize("form", ["bfloat16", "float32", "sparse", "learnt", "wide"])
def test_features_in_any_form_give_the_same_statistics(form):
    data, net = graph(), stack(3, NORMS["batch"])
    if form == "wide":  # where the leaves' outputs cost less than their inputs' covariance
        data.x, net.convs[0] = data.x.repeat(1, 20), pyg.SAGEConv(20 * W, W).double()
    data.x = data.x.relu().bfloat16().double()
    batch, x = batch_of(data, [3, 3, 3]), data.x.clone()
    if form in ("bfloat16", "float32"):
        x = x.to(getattr(torch, form))
    x = x.to_sparse_csr() if form == "sparse" else x.requires_grad_(form == "learnt")
    batch.x.requires_grad_(form == "learnt")
    assert_as_plain(net, batch, x)
    if form == "learnt":
        torch.testing.assert_close(x.grad[batch.n_id], batch.x.grad)


def test_stored_input_of_a_norm_has_its_whole_gradient():
    def step(net, conv, norm, x, edges):
        net.hidden = conv(x, edges)
        return norm(net.hidden).relu()

    net, batch, found = stack(2, NORMS["batch"], step), batch_of(graph()), []
    for call in ext.to_minibatch(net), lambda batch: net(batch.x, batch.edge_index)[:SEEDS]:
        found.append(torch.autograd.grad(call(batch).square().sum(), net.hidden))
    torch.testing.assert_close(*found)


@pytest.mark.parametrize("first", [lambda norm, h: norm(h), lambda norm, h: h[:SEEDS].sum() * h])
def test_a_result_kept_after_its_first_rows_has_its_values_but_refuses_its_gradient(first):
    def step(net, conv, norm, x, edges):
        out = first(norm, hidden := conv(x, edges)).relu()
        net.kept = [hidden]
        return out

    net, batch, found = stack(2, NORMS["batch"], step), batch_of(graph()), []
    for call in lambda batch: net(batch.x, batch.edge_index)[:SEEDS], ext.to_minibatch(net):
        loss = call(batch).square().sum() + net.kept[0].square().sum()
        found.append(torch.autograd.grad(loss, [*net.convs.parameters()], retain_graph=True))
    torch.testing.assert_close(*found)
    for ask in torch.autograd.grad, lambda loss, h: h.retain_grad():
        with pytest.raises(RuntimeError, match="its gradient is now asked for"):
            ask(loss, net.kept[0])


def test_vectorised_jacobian():
    batch, net = batch_of(graph(), [3, 3, 3]), stack(3, NORMS["batch"])
    x, found = batch.x.requires_grad_(), []
    for out in ext.to_minibatch(net)(batch), net(x, batch.edge_index)[:SEEDS]:
        vectors = torch.eye(out.numel(), dtype=out.dtype).view(-1, *out.shape)
        found.append(torch.autograd.grad(out, x, vectors, is_grads_batched=True))
    torch.testing.assert_close(*found)


def nearly_equal_columns(x, net):
    """The layer takes the difference of columns that differ in their last few bits."""
    for linear in net.convs[0].lin_l, net.convs[0].lin_r:
        linear.weight.data -= linear.weight.data.mean(1, keepdim=True)
    return x + 1000 * x[:, :1]


HARD = {
    "ordinary": (lambda x, net: x, True),
    "large mean": (lambda x, net: x + 1000, True),
    "mixed units": (lambda x, net: x * torch.logspace(-4, 4, W) + torch.logspace(-2, 6, W), True),
    "constant": (lambda x, net: torch.full_like(x, 3.3), True),
    "an outlier": (lambda x, net: x.index_fill(0, torch.arange(0, len(x), 97), 1e4), None),
    "nearly equal columns": (nearly_equal_columns, False),
}


@pytest.mark.parametrize("name", HARD)
def test_float32_is_as_precise_as_the_plain_call(name, covariances):
    change, serves = HARD[name]
    net = stack(2, NORMS["batch"], lambda n, conv, norm, x, e: norm(conv(x, e)).tanh()).float()
    data = Data(change(torch.randn(20_000, W), net), torch.randint(20_000, (2, 200_000)))
    batch = next(iter(ext.NeighborLoader(data, [10, 10], batch_size=128)))

    def results(model, call):
        out = call(model)
        out.sin().sum().backward()
        weights = [model.convs[0].lin_r.weight, *model.norms.parameters()]
        return [out, *(each.grad for each in weights), model.norms[0].running_var]

    exact = results(
        copy.deepcopy(net).double(), lambda m: m(batch.x.double(), batch.edge_index)[:128]
    )
    plain = results(copy.deepcopy(net), lambda m: m(batch.x, batch.edge_index)[:128])
    ours = results(net, lambda m: ext.to_minibatch(m)(batch))
    assert serves is None or covariances == [serves]
    for found, theirs, right in zip(ours, plain, exact, strict=True):
        assert (found - right).norm() <= 4 * (theirs - right).norm() + 1e-5 * right.norm()


def test_nan_in_a_leaf_spreads_as_in_the_plain_call():
    batch, net = batch_of(graph()), stack(2, NORMS["batch"])
    batch.x[-1, 0] = torch.nan
    assert ext.to_minibatch(net)(batch).isnan().all()


@pytest.mark.parametrize("mode", ["all_rows", "kept_rows"])
@pytest.mark.parametrize("name", ["batch", "frozen", "PyG's layer"])
def test_norm_relu_and_dropout_are_one_pass(name, mode, monkeypatch):
    tails, real = [], dense.fused_dense
    monkeypatch.setattr(dense, "fused_dense", lambda *a: tails.append(a[3]) or real(*a))
    net = stack(2, NORMS[name], lambda n, conv, norm, x, e: F.dropout(norm(conv(x, e)).relu()))
    ext.to_minibatch(net, batch_norm=mode)(batch_of(graph()))
    (tail,) = (each for each in tails if not each.is_empty)
    assert (tail.norm.eps, tail.act, tail.dropout) == (None, "relu", 0.5)


def test_kept_rows_is_the_norm_of_each_block():
    batch, net = batch_of(graph(), [3, 3, 3]), stack(3, NORMS["batch"])
    twin, x = ext.accelerate(copy.deepcopy(net)), batch.x
    *blocks, last = ext.to_blocks(batch)
    for conv, norm, block in zip(twin.convs, twin.norms, blocks, strict=False):
        x = norm(conv(x, block)).relu()
    outs = ext.to_minibatch(net, batch_norm="kept_rows")(batch), twin.convs[-1](x, last)
    torch.testing.assert_close(*outs)
    for out in outs:
        out.sin().sum().backward()
    torch.testing.assert_close(*([w.grad for w in each.parameters()] for each in (net, twin)))
    torch.testing.assert_close(net.state_dict(), twin.state_dict())


@pytest.mark.parametrize("name", ["batch", "frozen", "PyG's layer"])
def test_autocast_gives_the_plain_calls_result(name):
    batch = batch_of(graph())
    net, batch.x = stack(2, NORMS[name]).float(), batch.x.float()
    twin = copy.deepcopy(net)
    with torch.autocast("cpu", torch.bfloat16):
        found, expected = ext.to_minibatch(net)(batch), twin(batch.x, batch.edge_index)[:SEEDS]
    found.sum().backward()
    torch.testing.assert_close(found, expected, rtol=0.05, atol=0.05)
    torch.testing.assert_close(net.state_dict(), twin.state_dict(), rtol=0.01, atol=0.01)


@pytest.mark.parametrize(("depth", "said"), [(2, 0), (3, 1)])
def test_only_a_norm_that_needs_all_of_an_earlier_layer_warns(depth, said):
    with warnings.catch_warnings(record=True) as seen:
        warnings.simplefilter("always")
        ext.to_minibatch(stack(depth, NORMS["batch"]))(batch_of(graph(), [3] * depth))
    assert sum("kept_rows" in str(each.message) for each in seen) == said


def test_one_row_is_refused_as_by_the_plain_call():
    data = graph()
    data.edge_index = data.edge_index[:, :0]
    batch = next(iter(ext.NeighborLoader(data, [2, 2])))
    with pytest.raises(ValueError, match="more than 1 value per channel"):
        ext.to_minibatch(stack(2, NORMS["batch"]))(batch)


def test_a_batch_norm_may_also_run_plainly_before_the_backward_pass():
    def body(net, x, edges):
        return net.norm(net.table.weight)[0] + net.norm(net.conv(x, edges))

    parts = {"conv": pyg.SAGEConv(W, W), "table": nn.Embedding(3, W)}
    assert_as_plain(Net(body, norm=nn.BatchNorm1d(W), **parts), batch_of(graph()))


@pytest.mark.parametrize("name", ["batch", "frozen", "PyG's layer"])
@pytest.mark.parametrize("before", [nn.Identity(), nn.Tanh()])
def test_a_norm_has_the_bias_of_the_time_of_its_call(name, before):
    def body(net, x, edges):
        with torch.no_grad():
            target = net.norm(before(net.conv(x, edges)))
            net.norm.bias.add_(1)
        return target

    model = Net(body, conv=pyg.SAGEConv(W, W), norm=NORMS[name]())
    assert_as_plain(model, batch_of(graph()))
