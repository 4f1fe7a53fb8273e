"""What goes into and comes out of `to_minibatch`'s model, and the code that it cannot trace."""

import copy
import io
import random
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
import torch_geometric.nn as pyg
from torch import nn
from torch.utils.checkpoint import checkpoint

import pyg_sage_ext as ext
from pyg_sage_ext.train.ranks import leave
from tests.nn.deferred.common import (
    SEEDS,
    WRITES,
    Net,
    assert_as_plain,
    batch_of,
    graph,
    rows,
    typed_graph,
)
from tests.nn.deferred.common import WIDTH as W

pytestmark = pytest.mark.filterwarnings("ignore:to_minibatch loses")


def one_layer(body, **modules):
    return Net(body, conv=ext.SAGEConv(W, W), **modules)


def test_model_on_every_backend(backend, device):
    def body(net, x, edges):
        return net.head(x + net.norm(net.conv(x, edges)).relu())

    net = one_layer(body, norm=nn.LayerNorm(W), head=nn.Linear(W, 2)).to(device)
    with ext.use_backend("auto"):
        batch = batch_of(graph(), [2]).to(device)
    got = ext.to_minibatch(net)(batch)
    with ext.use_backend("scatter"):
        torch.testing.assert_close(got, net(batch.x, batch.edge_index)[:SEEDS])


def test_further_parameters_come_from_keywords_or_else_the_batch():
    class Weighted(nn.Module):
        def __init__(self):
            super().__init__()
            self.conv = ext.SAGEConv(W, 2).double()

        def forward(self, h, adjacency, edge_weight=None, *, age, scale=1.0):
            return scale * self.conv(h * age[:, None], adjacency, edge_weight=edge_weight)

    data = graph()
    data.edge_weight, data.age = torch.rand(1200).double(), torch.rand(300).double()
    batch = batch_of(data)
    for given in {}, {"edge_weight": None, "scale": 2.0}:
        named = {"edge_weight": batch.edge_weight, "age": batch.age} | given
        expected = lambda net, b: net(b.x, b.edge_index, **named)[:SEEDS]  # noqa: B023, E731
        assert_as_plain(Weighted(), batch, plain=expected, **given)


def test_forward_may_take_the_batch_itself():
    class OfData(pyg.GraphSAGE):
        def forward(self, data):
            return super().forward(data.x, data.edge_index).log_softmax(-1)[: data.batch_size]

    data = graph()
    fast = assert_as_plain(
        OfData(W, 8, 2).double(), batch_of(data), data.x, plain=lambda m, b: m(b)
    )
    assert rows(fast)["convs.1"][0] == SEEDS


def test_each_output_with_a_row_per_node_is_cut_to_the_seeds():
    def body(net, x, edges):
        h = net.conv(x, edges)
        return h.relu(), h.pow(2).mean(), h.mean(0)

    def plain(net, batch):
        h, *rest = net(batch.x, batch.edge_index)
        return h[:SEEDS], *rest

    assert_as_plain(one_layer(body), batch_of(graph()), plain=plain)


class Decoder(nn.Module):
    def __init__(self, encoder):
        super().__init__()
        self.encoder = encoder.double()

    def forward(self, x_dict, edge_index_dict, edge_label_index):
        z, (source, target) = self.encoder(x_dict, edge_index_dict), edge_label_index
        if isinstance(z, dict):
            return (z["author"][source] * z["paper"][target]).sum(-1)
        return (z[source] * z.index_select(0, target)).sum(-1)


@pytest.mark.parametrize("is_typed", [False, True])
def test_link_batch_gives_the_ends_or_the_models_own_scores(is_typed):
    data = typed_graph() if is_typed else graph()
    links = (WRITES, data[WRITES].edge_index) if is_typed else None
    loader = ext.LinkNeighborLoader(data, [2, 2], links, batch_size=3, neg_sampling_ratio=1.0)
    batch, encoder = next(iter(loader)), pyg.GraphSAGE(W, 8, 2).double()
    if is_typed:
        encoder = pyg.to_hetero(encoder, data.metadata())
        inputs = batch.x_dict, batch.edge_index_dict, batch[WRITES].edge_label_index
        sizes = dict(zip(("author", "paper"), (inputs[2].amax(1) + 1).tolist(), strict=True))
        ends = lambda m, _: {k: z[: sizes[k]] for k, z in m(*inputs[:2]).items() if k in sizes}  # noqa: E731
    else:
        inputs = batch.x, batch.edge_index, batch.edge_label_index
        ends = lambda m, _: m(*inputs[:2])[: inputs[2].max() + 1]  # noqa: E731
    needed = rows(assert_as_plain(encoder, batch, plain=ends))
    fast = assert_as_plain(Decoder(encoder), batch, plain=lambda m, _: m(*inputs))
    assert list(rows(fast).values()) == list(needed.values())


def test_whole_features_may_be_sparse_narrow_or_trained():
    data = graph()
    x = (data.x * (torch.rand(data.x.shape) < 0.5)).half().float()
    batch = batch_of(data, fetch_features=False)
    net = Net(lambda n, x, e: n.a(x, e) + n.b(x), a=pyg.SAGEConv(W, 3), b=nn.Linear(W, 3)).float()
    stored = x.half(), x.to_sparse_csr(), x.to_sparse_coo()
    expected = net(x.requires_grad_()[batch.n_id], batch.edge_index)[:SEEDS]
    for given in *stored, x:
        got = ext.to_minibatch(net)(batch, given)
        torch.testing.assert_close(got, expected)
    torch.testing.assert_close(*(torch.autograd.grad(out.sum(), x) for out in (got, expected)))


def test_edges_that_the_model_makes_are_followed():
    def body(net, x, edges):
        return net.conv(net.conv(x, edges.flip(0)), edges[:, ::2])

    fast = assert_as_plain(one_layer(body), batch_of(graph()))
    assert rows(fast)["conv"][0] == SEEDS


def test_nothing_of_an_earlier_call_goes_stale():
    def body(net, x, edges):
        net.calls += 1
        h = net.conv(x, edges) * net.scale
        return F.dropout(h.relu() if random.random() < 0.5 else h, 1.0, net.training)

    net, batch = one_layer(body, scale=1.0, calls=0).eval(), batch_of(graph())
    fast = ext.to_minibatch(net)
    for seed in range(4):
        net.scale = seed
        outs = []
        for call in lambda: fast(batch), lambda: net(batch.x, batch.edge_index)[:SEEDS]:
            random.seed(seed)
            outs.append(call())
        torch.testing.assert_close(*outs)
    assert net.calls == 8 and not fast.train()(batch).any()


def test_dropout_follows_the_seed_and_has_the_right_gradient():
    batch, fast = batch_of(graph()), ext.to_minibatch(pyg.GraphSAGE(W, 8, 2, dropout=0.5).double())

    def run(x, seed=1):
        torch.manual_seed(seed)
        batch.x = x
        return fast(batch)

    x = batch.x.requires_grad_()
    assert torch.equal(run(x), run(x)) and not torch.equal(run(x), run(x, seed=2))
    assert torch.autograd.gradcheck(run, x, fast_mode=True)


def test_a_dropout_that_is_read_twice_has_one_mask():
    def body(net, x, edges):
        h = F.dropout(net.conv(x, edges), 0.5)
        return h[:2].flip(0).flip(0).sum(0) - h[0] - h[1] + 0 * h

    assert ext.to_minibatch(one_layer(body))(batch_of(graph())).abs().max() < 1e-12


def test_a_dropouts_result_may_be_changed_in_place():
    def body(net, x, edges):
        h = F.dropout(net.conv(x, edges).relu(), 0.5)
        h[0] = 1
        return F.dropout(net.conv(h, edges).relu(), 0.5)

    net = one_layer(body)
    ext.to_minibatch(net)(batch_of(graph())).mul_(2).sum().backward()
    assert net.conv.lin_l.weight.grad.any()


def test_results_that_the_model_or_a_hook_keeps_are_whole_and_real():
    def body(net, x, edges):
        net.hidden = net.act(net.conv(x, edges))
        return net.hidden * 2

    net, batch, seen = one_layer(body, act=nn.Tanh()), batch_of(graph()), []
    net.act.register_forward_hook(lambda _, inputs, out: seen.append(inputs[0]))
    ext.to_minibatch(net)(batch)
    kept, before = net.hidden, seen[0]
    net(batch.x, batch.edge_index)
    assert type(kept) is torch.Tensor and kept.requires_grad
    torch.testing.assert_close([kept, before + 0], [net.hidden, seen[1]])


def test_hooks_on_a_layer_see_all_rows_and_act():
    net, batch = (
        one_layer(lambda n, x, e: n.lin(n.conv(x, e)), lin=nn.Linear(W, 2)),
        batch_of(graph()),
    )
    net.conv.register_forward_hook(lambda _, inputs, out: out - out.mean(0))
    net.lin.register_full_backward_hook(lambda _, grads, __: (2 * grads[0],))
    assert_as_plain(net, batch)


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x

    @staticmethod
    def backward(ctx, grad):
        return -grad


def reverses(net, x, edges):
    return Reversed.apply(net.conv(x, edges))


def checkpoints(net, x, edges):
    return checkpoint(lambda h: net.norm(net.conv(h, edges)), x, use_reentrant=False)


@pytest.mark.parametrize(
    ("body", "line"),
    [(reverses, "Reversed.apply"), (checkpoints, "checkpoint")],
)
def test_untraceable_model_is_refused_with_its_line(body, line):
    net, batch = one_layer(body, norm=nn.BatchNorm1d(W)), batch_of(graph())
    with pytest.raises(RuntimeError, match=rf"test_calls.py\", line \d+: .*{line}.*\n.*to_blocks"):
        ext.to_minibatch(net)(batch)
    assert type(net(batch.x, batch.edge_index)) is torch.Tensor
    assert "_compiled_call_impl" not in vars(net.conv)


def test_parameters_mode_and_state_dict_are_the_models():
    model = pyg.GraphSAGE(W, 8, 2, norm="batch_norm")
    fast, before = ext.to_minibatch(model), copy.deepcopy(model.state_dict())
    assert dict(fast.named_parameters()).keys() == dict(model.named_parameters()).keys()
    assert list(fast.state_dict()) == list(before)
    assert fast.double().eval() is fast and not model.training
    assert model.norms[0].module.running_mean.dtype == torch.float64
    fast.training = True
    assert model.training
    fast.load_state_dict({name: value + 1 for name, value in before.items()})
    torch.testing.assert_close(model.convs[0].lin_l.bias.float(), before["convs.0.lin_l.bias"] + 1)


def test_copies_and_pickles_stand_alone():
    batch, fast = batch_of(graph()), ext.to_minibatch(pyg.GraphSAGE(W, 8, 2).double())
    expected, file = fast(batch), io.BytesIO()
    torch.save(fast, file)
    for twin in copy.deepcopy(fast), torch.load(io.BytesIO(file.getvalue()), weights_only=False):
        assert torch.equal(twin(batch), expected)
        twin.convs[1].lin_l.bias.data += 1
        torch.testing.assert_close([twin(batch) - 1, fast(batch)], [expected, expected])


def test_autocast_gives_the_plain_calls_dtype_and_values():
    def body(net, x, edges):
        h = net.conv(x, edges)
        h += x
        with torch.autocast("cpu", enabled=False):
            h = net.lin(h.float())
        return x + F.gelu(net.norm(net.conv(h, edges)))

    net, data = one_layer(body, norm=nn.LayerNorm(W), lin=nn.Linear(W, W)).float(), graph()
    data.x = data.x.float()
    batch = batch_of(data)
    with torch.autocast("cpu", torch.bfloat16):
        got, expected = ext.to_minibatch(net)(batch), net(batch.x, batch.edge_index)[:SEEDS]
    torch.testing.assert_close(got, expected, atol=0.05, rtol=0.02)
    got.sum().backward()


def test_distributed_data_parallel_wraps_it(tmp_path):
    batch, model = batch_of(graph()), pyg.GraphSAGE(W, 8, 2).double()
    expected = torch.autograd.grad(
        model(batch.x, batch.edge_index)[:SEEDS].sum(), model.parameters()
    )
    store = torch.distributed.FileStore(str(tmp_path / "store"), 1)
    torch.distributed.init_process_group("gloo", store=store, rank=0, world_size=1)
    try:
        shared = nn.parallel.DistributedDataParallel(ext.to_minibatch(model))
        for _ in range(2):
            shared.zero_grad()
            shared(batch).sum().backward()
        with pytest.raises(TypeError, match="in that order"):
            ext.to_minibatch(shared)
    finally:
        leave()
    torch.testing.assert_close([each.grad for each in model.parameters()], list(expected))


def test_threads_may_share_the_model_with_plain_calls():
    data, model = graph(), pyg.GraphSAGE(W, 8, 2).double()
    fast, batches = ext.to_minibatch(model), [batch_of(data) for _ in range(24)]

    def both(batch):
        torch.testing.assert_close(fast(batch), model(batch.x, batch.edge_index)[:SEEDS])

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(both, batches))


@pytest.mark.parametrize("context", [torch.no_grad, torch.inference_mode])
def test_evaluation_needs_no_gradients(context):
    model = pyg.GraphSAGE(W, 8, 2, jk="cat").double()
    with context():
        batch = batch_of(graph())
        got = ext.to_minibatch(model)(batch)
        torch.testing.assert_close(got, model(batch.x, batch.edge_index)[:SEEDS])


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda m, d: ext.to_minibatch(m.forward), TypeError, "takes a torch.nn.Module"),
        (lambda m, d: ext.to_minibatch(m, batch_norm="x"), ValueError, "'kept_rows'"),
        (lambda m, d: ext.to_minibatch(m)(d.x, d.edge_index), TypeError, "batch from a neighbour"),
        (lambda m, d: ext.to_minibatch(m)(d), ValueError, "no batch_size"),
        (lambda m, d: ext.to_minibatch(m)(batch_of(d), d.x), ValueError, "x is given too"),
        (
            lambda m, d: ext.to_minibatch(m)(batch_of(d, fetch_features=False)),
            ValueError,
            "no feat",
        ),
        (lambda m, d: ext.to_minibatch(Decoder(m))(batch_of(d)), TypeError, "'edge_label_index'"),
        (
            lambda m, d: ext.to_minibatch(m)(batch_of(typed_graph()), d.x),
            ValueError,
            "needs a dict",
        ),
    ],
)
def test_bad_use_is_named(call, error, message):
    with pytest.raises(error, match=message):
        call(pyg.GraphSAGE(W, 8, 2).double(), graph())
