import pytest
import torch
import torch_geometric.nn
from torch_geometric.data import Data

import pyg_sage_ext as ext
from pyg_sage_ext.nn.inference import allocator, infer
from pyg_sage_ext.nn.recipes import VARIANTS
from pyg_sage_ext.ops import dense
from tests.nn.common import F64, assert_same, model, random_graph

MODELS = [
    *({"variant": variant} for variant in VARIANTS),
    *({"variant": variant, "recipe": "authors"} for variant in VARIANTS),
    {"recipe": "paper"},
    {"aggr": "max", "normalize": True},
    {"aggr": ["sum", "min"], "act": "elu"},
    {"aggr": "softmax", "jk": "cat"},
    {"root_weight": False, "jk": "max"},
    {"project": True, "act_first": True, "norm": "layer_norm", "norm_kwargs": {"mode": "node"}},
    {"norm": "batch_norm", "jk": "last"},
    {"flow": "target_to_source"},
    {"flow": "target_to_source", "aggr": "std"},
]
each_model = pytest.mark.parametrize("options", MODELS, ids=str)


@pytest.fixture(autouse=True)
def _fuse_small_outputs(monkeypatch):
    monkeypatch.setattr(dense, "_FEW", 0)


def graph(weighted=False):
    x, edge_index = random_graph(60, 200, 6)
    return Data(x, edge_index, edge_weight=torch.rand(200, dtype=F64) if weighted else None)


def batch_of(data, fanouts=(3, 2), **options):
    seeds = torch.tensor([7, 59, 3, 20])
    return next(iter(ext.NeighborLoader(data, list(fanouts), seeds, batch_size=4, **options)))


@pytest.mark.parametrize(
    "options", [{}, {"jk": "lstm"}, {"norm": "graph_norm", "act_first": True}, {"aggr": "max"}]
)
def test_model_has_the_numbers_of_pygs_with_dropout(options):
    data, outs, models = graph(), [], []
    for kind in (ext.GraphSAGE, torch_geometric.nn.GraphSAGE):
        torch.manual_seed(5)
        models.append(kind(6, 8, 3, 4, dropout=0.4, **options).double())
        outs.append(models[-1](data.x, data.edge_index))
    assert_same(*outs, *(net.parameters() for net in models))


@each_model
def test_layers_called_one_by_one_give_the_same(options):
    data, net = graph(weighted=True), model(6, 8, 2, 3, **options).eval()
    fused = net(data.x, data.edge_index, data.edge_weight)
    for conv in net.convs:
        conv.register_message_forward_hook(lambda *_: None)
    assert_same(fused, net(data.x, data.edge_index, data.edge_weight), net.parameters())


@each_model
@pytest.mark.parametrize("weighted", [False, True])
def test_forward_batch_equals_forward_on_the_seeds(options, weighted):
    data, net = graph(weighted), model(6, 8, 2, 3, **options).eval()
    batch = batch_of(data)
    x = batch.x.requires_grad_()
    expected = net(x, batch.edge_index, batch.edge_weight)[:4]
    assert_same(net.forward_batch(batch), expected, [x, *net.parameters()])
    expected = net(x, batch.edge_index, batch.edge_weight)[:4]
    del batch.x
    assert_same(net.forward_batch(batch, data.x), expected, net.parameters())


@pytest.mark.parametrize("variant", ["mean", "gcn", "maxpool"])
def test_forward_batch_on_every_backend(backend, device, variant):
    data, net = graph(), model(6, 8, 2, 3, variant=variant).to(device)
    with ext.use_backend("auto"):
        batch = batch_of(data).to(device)
    with ext.use_backend("scatter"):
        expected = net(batch.x, batch.edge_index)[:4]
    assert_same(net.forward_batch(batch), expected, net.parameters())


@pytest.mark.parametrize("options", [{"norm": "batch_norm"}, {"norm": "layer_norm"}])
@pytest.mark.parametrize("subgraph_type", ["directional", "induced", "bidirectional"])
def test_rows_are_kept_where_the_seeds_depend_on_them(options, subgraph_type):
    batch = batch_of(graph(), subgraph_type=subgraph_type)
    for net in (model(6, 8, 2, **options), model(6, 8, 2)):
        expected = net(batch.x, batch.edge_index)[:4]
        assert_same(net.forward_batch(batch), expected, net.parameters())


@pytest.mark.parametrize("variant", VARIANTS)
def test_whole_features_may_be_sparse_narrow_or_trained(variant):
    data, net = graph(), ext.GraphSAGE(6, 8, 2, variant=variant).eval()
    data.n_id = torch.arange(60).flip(0)  # a user's own ids are not positions
    x = (data.x * (torch.rand(60, 6) < 0.5)).half().float()
    batch = batch_of(data, fetch_features=False)
    for given in (x.half(), x.to_sparse_csr(), x.to_sparse_coo(), x.clone().requires_grad_()):
        whole = given if given.requires_grad else x
        expected = net(whole[59 - batch.n_id], batch.edge_index)[:4]
        inputs = [*net.parameters(), *([given] if given.requires_grad else [])]
        assert_same(net.forward_batch(batch, given), expected, inputs)


def test_forward_batch_gives_the_rows_that_links_point_to():
    data, net = graph(), model(6, 8, 2)
    loader = ext.LinkNeighborLoader(data, [3, 2], batch_size=5, neg_sampling_ratio=1.0)
    batch = next(iter(loader))
    ends = batch.edge_label_index
    torch.testing.assert_close(net.forward_batch(batch)[ends], net(batch.x, batch.edge_index)[ends])


@each_model
def test_resampled_batch_of_all_neighbours_is_exact(options):
    data, net = graph(weighted=True), model(6, 8, 2, 3, **options).eval()
    batch = batch_of(data, (-1, -1), resample=True)
    if "flow" in options:
        with pytest.raises(ValueError, match="needs flow"):
            net.forward_batch(batch)
    else:
        expected = net(data.x, data.edge_index, data.edge_weight)[batch.n_id[:4]]
        assert_same(net.forward_batch(batch), expected, net.parameters())


def test_dropout_in_forward_batch_follows_the_seed_and_has_the_right_gradient():
    batch, net = batch_of(graph()), model(6, 8, 2, dropout=0.5)

    def run(x, seed=1):
        torch.manual_seed(seed)
        batch.x = x
        return net.forward_batch(batch)

    x = batch.x.requires_grad_()
    assert torch.equal(run(x), run(x)) and not torch.equal(run(x), run(x, seed=2))
    assert torch.autograd.gradcheck(run, x, fast_mode=True)


def test_authors_recipe_joins_two_halves_and_normalises_once():
    data, net = graph(), model(6, 8, 2, 3, recipe="authors")
    h = data.x
    for conv in net.convs:
        assert conv.lin_l.bias is None and conv.lin_l.weight.size(0) == 4
        h = h.relu() if conv is net.convs[1] else h
        h = torch.cat([conv.lin_r(h), conv.lin_l(ext.aggregate(h, data.edge_index))], dim=1)
    expected = net.classifier(torch.nn.functional.normalize(h))
    assert_same(net(data.x, data.edge_index), expected, net.parameters())


@each_model
@pytest.mark.parametrize("batch_size", [1, 2, 60])
def test_layer_wise_inference_gives_the_whole_graphs_rows(options, batch_size):
    data, net = graph(weighted=True), model(6, 8, 2, 3, **options)
    expected = net.eval()(data.x, data.edge_index, data.edge_weight)
    net.train()
    for nodes in (None, torch.tensor([41, 2, 59, 2, 17]), torch.tensor([], dtype=torch.long)):
        given = {"edge_weight": data.edge_weight, "nodes": nodes, "batch_size": batch_size}
        got = infer(net, data.x, data.edge_index, **given)
        torch.testing.assert_close(got, expected if nodes is None else expected[nodes])
    assert all(module.training for module in net.modules())


@pytest.mark.parametrize("variant", VARIANTS)
def test_inference_reads_sparse_narrow_and_indirect_features(variant):
    data, net = graph(), ext.GraphSAGE(6, 8, 2, variant=variant).eval()
    x = data.x.half().float()
    expected = net(x, data.edge_index)
    for given, read in [(x.to_sparse_coo(), None), (x.half(), None), (-x, lambda rows: x[rows])]:
        got = infer(net, given, data.edge_index, batch_size=16, read_rows=read)
        torch.testing.assert_close(got, expected)


def test_inference_method_takes_a_loader():
    data, net = graph(), model(6, 8, 2, 3, recipe="authors").eval()
    expected, nodes = net(data.x, data.edge_index), torch.randperm(60)[:9]
    for fanout, seeds in [(-1, None), (-1, nodes), (200, None)]:
        got = net.inference(ext.NeighborLoader(data, [fanout], seeds, batch_size=7))
        torch.testing.assert_close(got, expected if seeds is None else expected[seeds])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda d: model(6, 8, 2).forward_batch(batch_of(d, [3])), "2 layer.*with 1 hop"),
        (lambda d: model(6, 8, 2).forward_batch(batch_of(d), d.x), "x is given too"),
        (lambda d: model(6, 8, 2).forward_batch(batch_of(d, fetch_features=False)), "no features"),
        (lambda d: model(6, 8, 2).forward_batch(d), "no batch_size"),
        (lambda d: model(5, 8, 2).forward_batch(batch_of(d)), "6 columns, but the layer takes 5"),
        (lambda d: infer(model(6, 8, 2, norm="graph_norm"), d.x, d.edge_index), "whole graph"),
        (lambda d: model(6, 8, 2, variant="sum"), "Unknown variant 'sum'"),
        (lambda d: model(6, 8, 2, recipe="mine"), "Unknown recipe 'mine'"),
        (lambda d: model(6, 8, 2, variant="gcn", aggr="max"), "aggr goes with"),
        (lambda d: model(6, 8, 2, recipe="paper", normalize=False), "decides normalize"),
        (lambda d: model(6, 7, 2, recipe="authors"), "cannot be 7"),
    ],
)
def test_bad_use_is_named(call, message):
    with pytest.raises(ValueError, match=message):
        call(graph())


def test_too_short_whole_features_never_reach_a_kernel():
    data = graph()
    with pytest.raises(IndexError, match="is 59, but x has 50 rows"):
        model(6, 8, 2).forward_batch(batch_of(data, fetch_features=False), data.x[:50])


def test_aggregation_that_pads_to_the_longest_list_sees_all_rows():
    data, net = graph(), model(6, 6, 2, aggr="lstm").eval()
    data.edge_index = data.edge_index[:, data.edge_index[1].argsort()]
    nodes, batch = torch.tensor([4, 9]), batch_of(data)
    got = infer(net, data.x, data.edge_index, nodes=nodes, batch_size=1)
    torch.testing.assert_close(got, net(data.x, data.edge_index)[nodes])
    torch.testing.assert_close(net.forward_batch(batch), net(batch.x, batch.edge_index)[:4])


@pytest.mark.parametrize("variant", ["mean", "gcn", "maxpool"])
def test_inference_on_another_device_asks_nothing_of_cuda(monkeypatch, variant):
    meta = torch.device("meta")  # for MPS or XPU, which have autocast and take the fused path
    monkeypatch.setattr(torch, "is_autocast_enabled", lambda *_: False)
    monkeypatch.setattr("pyg_sage_ext.nn.inference.is_direct", lambda *_: True)
    monkeypatch.setattr("pyg_sage_ext.nn.inference.free_memory", None)
    model = ext.GraphSAGE(4, 8, 2, variant=variant).to(meta)
    edge_index = torch.randint(9, (2, 30))
    out = infer(model, torch.randn(9, 4), edge_index, depth=1, allocate=allocator(meta))
    assert (out.shape, out.device) == ((9, 8), meta)
