"""A model that changes what its deferred operations read gets the plain call's result."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import torch_geometric.nn as pyg
from torch import nn
from torch.utils.checkpoint import checkpoint

import pyg_sage_ext as ext
from tests.nn.deferred import random_models
from tests.nn.deferred.common import F64, SEEDS, Net, assert_as_plain, batch_of, graph, rows
from tests.nn.deferred.common import WIDTH as W

pytestmark = pytest.mark.filterwarnings("ignore:to_minibatch loses")


def net_of(body, **modules):
    own = {name: nn.Parameter(torch.randn(W)) for name in "pq"}
    net = Net(body, first=pyg.SAGEConv(W, W), second=pyg.SAGEConv(W, W), **own, **modules)
    net.register_buffer("centre", torch.randn(W, dtype=F64))
    return net


def around(effect):
    return net_of(lambda n, x, e: n.second(effect(n, n.first(x, e), x), e))


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
@pytest.mark.parametrize("effect", random_models.EFFECTS)
def test_each_effect_between_two_layers(effect, mode):
    data, net, twin = graph(), around(effect), around(effect)
    twin.load_state_dict(net.state_dict())
    with mode():
        assert_as_plain(net, batch_of(data), data.x, twin=twin)


@pytest.mark.parametrize("name", ["clamped_unseen", "checkpointed", "of_the_seeds", "branched"])
def test_effects_that_need_no_other_rows_keep_the_saving(name):
    batch = batch_of(graph())
    fast = assert_as_plain(around(getattr(random_models, name)), batch)
    assert rows(fast)["first"][0] == ext.to_blocks(batch)[0].num_targets


def test_checkpoints_around_layers_keep_the_saving():
    def body(net, x, edges):
        for conv in net.first, net.second:
            x = checkpoint(lambda h, c: c(h, edges) * net.q.tanh(), x, conv, use_reentrant=False)
        return x

    assert rows(assert_as_plain(net_of(body), batch_of(graph())))["second"][0] == SEEDS


def test_a_change_to_the_features_reaches_the_batch_but_not_the_whole_graph():
    def body(net, x, edges):
        x[:, :3].div_(100)
        return net.first(x.mul_(2), edges)

    data, net = graph(), net_of(body)
    batch, before = batch_of(data), data.x.clone()
    assert_as_plain(net, batch, data.x)
    ext.to_minibatch(net)(batch)
    assert torch.equal(data.x, before)
    torch.testing.assert_close(batch.x[:, 3:], 2 * before[batch.n_id, 3:])


def swaps_weights(net, x, edges):
    other = {name: weight * 2 for name, weight in net.first.named_parameters()}
    h = torch.func.functional_call(net.first, other, (x, edges))
    return net.first(h, edges)


def switches_options(net, x, edges):
    h = net.first(x, edges)
    net.first.normalize = not net.first.normalize
    return net.first(h, edges)


def changes_edges(net, x, edges):
    edges = edges.clone()
    with torch.no_grad():
        h = net.first(x, edges)
    edges.data[0] = edges[0].flip(0)
    return net.second(h, edges)


def follows_a_teacher(net, x, edges):
    with torch.no_grad():
        target = net.second(x, edges)
        for old, new in zip(net.second.parameters(), net.first.parameters(), strict=True):
            old.data.lerp_(new, 0.5)
    return net.first(x, edges) - target


def freezes_a_layer(net, x, edges):
    for weight in net.second.parameters():
        weight.requires_grad = False
    out = net.second(net.first(x, edges), edges)
    for weight in net.second.parameters():
        weight.requires_grad = True
    return out


def sums_in_a_checkpoint(net, x, edges):
    def block(h):
        out = torch.zeros(h.shape, dtype=h.dtype)
        for scale in net.p, net.q:
            out += h * scale
        return out

    return checkpoint(block, net.first(x, edges), use_reentrant=False)


def reads_running_statistics(net, x, edges):
    h = net.norm(net.first(x, edges))
    return h + net.norm.running_mean.clone()


@pytest.mark.parametrize(
    "body",
    [
        swaps_weights,
        switches_options,
        changes_edges,
        follows_a_teacher,
        freezes_a_layer,
        sums_in_a_checkpoint,
        reads_running_statistics,
    ],
)
def test_a_layer_computes_with_what_it_had_when_it_was_called(body):
    assert_as_plain(net_of(body, norm=nn.BatchNorm1d(W)), batch_of(graph()))


def test_a_layer_that_is_not_known_may_write_to_its_input():
    class Doubling(pyg.MessagePassing):
        def forward(self, x, edge_index):
            return self.propagate(edge_index, x=x.mul_(2))

    def body(net, x, edges):
        h = net.first(x, edges)
        return (h + 1) * net.other(h, edges)

    assert_as_plain(net_of(body, other=Doubling()), batch_of(graph()))


@pytest.mark.parametrize("is_kept", [False, True])
def test_running_statistics_of_kept_rows_are_updated_once_and_before_they_are_read(is_kept):
    def body(net, x, edges):
        h = net.norm(net.first(x, edges))
        seeds = h[:SEEDS].sum(0)
        net.seen = net.norm.running_mean.clone()
        net.kept = h if is_kept else h.mean(0)
        return seeds + h

    net = net_of(body, norm=nn.BatchNorm1d(W))
    ext.to_minibatch(net, batch_norm="kept_rows")(batch_of(graph()))
    assert net.seen.any() and torch.equal(net.seen, net.norm.running_mean)


@pytest.mark.parametrize("shape", [(-1, W), (-1, 2, W // 2)])
def test_a_dropout_keeps_its_mask_when_more_of_its_rows_are_needed(shape):
    def body(net, x, edges):
        h = F.dropout(net.first(x, edges).view(shape), 0.5).flatten(1) + 1
        early = h[:SEEDS].flip(0).flip(0)
        return early - h.flip(0).flip(0)[:SEEDS]

    assert not ext.to_minibatch(net_of(body))(batch_of(graph())).any()


def through_an_array(net, x, edges):
    array = np.ones(W)
    h = net.first(x, edges) + torch.from_numpy(array)
    array *= 2
    return h


def clips_after_use(net, x, edges):
    h = net.second(net.first(x, edges), edges)
    net.second.lin_l.weight.data.clamp_(-0.01, 0.01)
    return h


def writes_under_a_view(net, x, edges):
    h = net.first(x, edges)
    seeds = h[:SEEDS]
    total = seeds.sum()
    h[0] = 1
    return seeds + total


def asks_for_a_gradient(net, x, edges):
    h = net.first(x, edges)
    return torch.autograd.grad(h[:SEEDS].sum(), h)[0]


@pytest.mark.parametrize(
    ("body", "line"),
    [
        (through_an_array, "from_numpy"),
        (clips_after_use, "clamp_"),
        (writes_under_a_view, r"h\[0\] = 1"),
        (asks_for_a_gradient, "autograd.grad"),
    ],
)
def test_what_cannot_be_kept_exact_is_refused_with_its_line(body, line):
    with pytest.raises(RuntimeError, match=rf"test_changes.py\", line \d+: .*{line}"):
        ext.to_minibatch(net_of(body))(batch_of(graph()))


def test_a_call_that_fails_leaves_real_buffers():
    def body(net, x, edges):
        net.centre = net.centre + net.first(x, edges).detach().mean(0)
        raise KeyError("the model's own")

    net = net_of(body)
    with pytest.raises(KeyError, match="own"):
        ext.to_minibatch(net)(batch_of(graph()))
    assert type(net.centre) is torch.Tensor and torch._C._len_torch_function_stack() == 0
