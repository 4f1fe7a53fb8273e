"""Layers and models with ``edge_dim``, against their formulas, one target at a time."""

import copy
import io

import pytest
import torch
import torch.nn.functional as F
import torch_geometric.nn as pyg
from torch_geometric.data import Data, HeteroData
from torch_geometric.explain import Explainer, GNNExplainer

import pyg_sage_ext as ext
from pyg_sage_ext.nn.inference import infer_typed
from pyg_sage_ext.nn.plans import run_minibatch
from pyg_sage_ext.nn.recipes import VARIANTS
from pyg_sage_ext.nn.typed_model import TypedGraphSAGE
from pyg_sage_ext.ops.adjacency import Adjacency
from pyg_sage_ext.ops.blocks import MiniBatch
from pyg_sage_ext.ops.trimming import trim, whole_block
from tests.nn.common import F64, assert_same, layer, model, random_graph

variants = pytest.mark.parametrize("variant", VARIANTS)
_REDUCE = {
    "mean": lambda rows: rows.mean(0),
    "sum": lambda rows: rows.sum(0),
    "max": lambda rows: rows.max(0).values,
    "min": lambda rows: rows.min(0).values,
}


def graph(nodes=12, edges=40):
    x, edge_index = random_graph(nodes, edges)
    edge_attr, weight = torch.randn(edges, 3, dtype=F64), torch.randn(edges, dtype=F64)
    return x.requires_grad_(), edge_index, edge_attr.requires_grad_(), weight.requires_grad_()


def by_formula(conv, source, target, edge_index, edge_attr, weight=None):
    is_lstm, is_gcn = isinstance(conv, ext.LSTMSAGEConv), isinstance(conv, ext.GCNSAGEConv)
    pools, width = not is_lstm and conv.project, source.size(1)
    if pools:
        messages = (conv.lin(source[edge_index[0]]) + conv.lin_edge(edge_attr)).relu()
    else:
        messages = torch.cat([source[edge_index[0]], edge_attr], dim=1)
    messages = messages if weight is None else messages * weight[:, None]
    rows = []
    for node in range(len(target)):
        own = messages[edge_index[1] == node]
        if is_lstm:
            state = conv.lstm(own)[0][-1] if len(own) else own.new_zeros(conv.lstm.hidden_size)
            rows.append(conv.lin_l(state))
            continue
        if is_gcn:
            own = torch.cat([own, F.pad(target[node : node + 1], (0, edge_attr.size(1)))])
        own = own if len(own) else own.new_zeros(1, own.size(1))
        names = conv.aggr if isinstance(conv.aggr, list) else [conv.aggr]
        parts = torch.stack([_REDUCE[name](own) for name in names])
        if pools:
            rows.append(conv.lin_l(parts.flatten()))
        else:
            nodes, edges = parts[:, :width].flatten(), parts[:, width:].flatten()
            rows.append(conv.lin_l(nodes) + conv.lin_edge(edges))
    out = torch.stack(rows)
    return out + conv.lin_r(target) if conv.root_weight else out


def watched(conv):
    """The same weights, on the path through propagate."""
    twin = copy.copy(conv)
    twin._message_forward_hooks = {0: lambda *_: None}
    return twin


@variants
def test_layer_follows_its_formula(variant, backend, device):
    conv = layer(variant, 5, 4, edge_dim=3).eval().to(device)
    x, edge_index, edge_attr, weight = (each.to(device) for each in graph())
    inputs = [x, edge_attr, weight, *conv.parameters()]
    for each in conv, watched(conv):
        got = each(x, edge_index, edge_weight=weight, edge_attr=edge_attr)
        assert_same(got, by_formula(conv, x, x, edge_index, edge_attr, weight), inputs)


@variants
def test_block_carries_features_through_a_typed_model(variant):
    buys, bought, knows = ("u", "buys", "i"), ("i", "rev_buys", "u"), ("u", "knows", "u")
    x = {"u": torch.randn(9, 5, dtype=F64), "i": torch.randn(7, 5, dtype=F64)}
    edges = {buys: torch.randint(7, (2, 30)), knows: torch.randint(9, (2, 20))}
    features = {buys: torch.randn(30, 2, dtype=F64)}
    options = {"variant": variant, "edge_dims": {buys: 2, bought: 2}, "seed_types": ["u"]}
    net = TypedGraphSAGE({"u": 5, "i": 5}, [buys, bought, knows], 6, 2, **options).double().eval()
    expected = net(x, edges, None, features)["u"]

    edges[bought], features[bought] = edges[buys].flip(0), features[buys]
    sizes = {name: (len(x[name[0]]), len(x[name[2]])) for name in edges}
    whole = {
        name: whole_block(index, *sizes[name]).with_batch_attr(features.get(name))
        for name, index in edges.items()
    }
    batch = trim(whole, {"u": 3}, 2).to(torch.device("cpu"))
    in_place = MiniBatch({k: torch.arange(len(v)) for k, v in x.items()}, batch.blocks, batch.sizes)
    adjacencies = {
        name: Adjacency.from_edge_index(index, *sizes[name], edge_attr=features.get(name))
        for name, index in edges.items()
    }
    for nodes in None, torch.tensor([4, 1]):
        got = infer_typed(net, x, adjacencies, {"u": nodes}, batch_size=4)["u"]
        torch.testing.assert_close(got, expected if nodes is None else expected[nodes])
    for each in batch, in_place:
        expected = net(x, edges, None, features)["u"][:3]
        assert_same(run_minibatch(net, each, x)["u"], expected, net.parameters())


@variants
def test_two_node_sets_and_lazy_widths(variant):
    (x, edge_index, edge_attr, _), target = graph(), torch.randn(14, 5, dtype=F64)
    states = []
    for wrap in (lambda conv: conv), watched:
        torch.manual_seed(1)
        conv = layer(variant, -1, 4, edge_dim=-1).eval()
        got = wrap(conv)((x, target), edge_index, edge_attr=edge_attr)
        expected = by_formula(conv, x, target, edge_index, edge_attr)
        assert_same(got, expected, [x, edge_attr, *conv.parameters()])
        states.append(conv.state_dict())
    torch.testing.assert_close(*states)
    for widths in (5, 3), (-1, -1), (5, -1), (-1, 3):
        again = layer(variant, widths[0], 4, edge_dim=widths[1]).eval()
        again.load_state_dict(states[0])
        torch.testing.assert_close(again((x, target), edge_index, edge_attr=edge_attr), got)
        with pytest.raises(ValueError, match=r"edge_attr.* 2"):
            again((x, target), edge_index, edge_attr=edge_attr[:, :2])


@pytest.mark.parametrize("project", [False, True])
@pytest.mark.parametrize("aggr", ["min", ["sum", "max"]])
def test_sage_conv_takes_other_aggregations(aggr, project):
    x, edge_index, edge_attr, _ = graph()
    conv = layer("mean", 5, 4, aggr, project=project, edge_dim=3)
    for each in conv, watched(conv):
        got = each(x, edge_index, edge_attr=edge_attr)
        assert_same(got, by_formula(conv, x, x, edge_index, edge_attr), [x, edge_attr])


def test_aggregations_without_kernels_treat_nodes_and_edges_alike():
    x, edge_index, edge_attr, _ = graph()
    conv = layer("mean", 5, 4, ["std", "median"], root_weight=False, edge_dim=3)
    nodes, edges = (
        conv.aggr_module(rows, edge_index[1], dim_size=12) for rows in (x[edge_index[0]], edge_attr)
    )
    expected = conv.lin_l(nodes) + conv.lin_edge(edges)
    assert_same(conv(x, edge_index, edge_attr=edge_attr), expected, [x, edge_attr])
    with pytest.raises(ValueError, match="each column alone"):
        ext.SAGEConv(5, 4, "lstm", edge_dim=3)


@variants
def test_forms_of_the_inputs(variant):
    x, edge_index, edge_attr, _ = graph()
    conv, counts = layer(variant, 5, 4, edge_dim=1).eval(), torch.randint(5, (40,))
    column = counts.double()[:, None]
    expected = by_formula(conv, x, x, edge_index, column)
    for each in conv, watched(conv):
        torch.testing.assert_close(each(x, edge_index, edge_attr=counts), expected)
        got = each(x.detach().to_sparse(), edge_index.int(), edge_attr=column.float())
        torch.testing.assert_close(got, expected)
        got = each(torch.stack([x.flip(0), x]), edge_index, edge_attr=column)
        torch.testing.assert_close(got[1], expected)
        got = each(x, edge_index[:, :0], edge_attr=column[:0])
        torch.testing.assert_close(got, by_formula(conv, x, x, edge_index[:, :0], column[:0]))
    lazy = layer(variant, 5, 4, edge_dim=-1).eval()
    got = lazy(x, edge_index, edge_attr=edge_attr[:, :0])
    torch.testing.assert_close(got, by_formula(lazy, x, x, edge_index, edge_attr[:, :0]))


@pytest.mark.parametrize("project", [False, True])
def test_reversed_flow_and_wrapped_matrices(project):
    x, edge_index, edge_attr, _ = graph()
    conv = layer("mean", 5, 4, project=project, edge_dim=3, flow="target_to_source")
    for name in "none", "lin_l", "lin_edge":
        if name != "none":
            getattr(conv, name).register_forward_hook(lambda _, __, out: 2 * out)
        for each in conv, watched(conv):
            got = each(x, edge_index.flip(0), edge_attr=edge_attr)
            assert_same(got, by_formula(conv, x, x, edge_index, edge_attr), [x, edge_attr])


@variants
def test_wrong_calls_are_refused(variant):
    x, edge_index, edge_attr, _ = graph()
    matrix = torch.eye(12, dtype=F64).to_sparse()
    for wrap in (lambda conv: conv), watched:
        conv = wrap(layer(variant, 5, 4, edge_dim=3))
        for edges, given, message in [
            (edge_index, None, "needs edge_attr"),
            (edge_index, edge_attr[1:], "one row per edge"),
            (edge_index, edge_attr[:, 1:], "2 columns"),
            (edge_index, edge_attr.tolist(), "dense tensor"),
            (matrix, edge_attr[:12], "not with a sparse matrix"),
        ]:
            with pytest.raises(ValueError, match=message):
                conv(x, edges, edge_attr=given)
        with pytest.raises(ValueError, match="edge_attr="):
            conv(x, edge_index, edge_attr)
        with pytest.raises(ValueError, match="without edge_dim"):
            wrap(layer(variant, 5, 4))(x, edge_index, edge_attr=edge_attr)
    for width in 0, -2, 2.5, True:
        with pytest.raises(ValueError, match="edge_dim must be"):
            layer(variant, 5, 4, edge_dim=width)


@variants
def test_edge_dim_adds_only_the_weights_of_the_edges(variant):
    plain, conv = layer(variant, 5, 4), layer(variant, 5, 4, edge_dim=3)
    assert not {"edge_dim", "_sage_edge_dim"} & vars(plain).keys()
    assert conv.edge_dim == 3 and repr(conv) == f"{repr(plain)[:-1]}, edge_dim=3)"
    added = conv.state_dict().keys() - plain.state_dict().keys()
    assert added == (set() if variant == "lstm" else {"lin_edge.weight"})
    before = copy.deepcopy(conv.state_dict())
    conv.reset_parameters()
    assert not any(torch.equal(before[name], each) for name, each in conv.state_dict().items())


def test_a_subclass_keeps_its_own_edge_dim():
    class Own(ext.SAGEConv):
        def __init__(self):
            super().__init__(5, 4)
            self.edge_dim, self.lin_edge = 3, torch.nn.Linear(3, 5)

    (x, edge_index, *_), conv = graph(), Own().double()
    plain = layer("mean", 5, 4)
    plain.load_state_dict(conv.state_dict(), strict=False)
    for each in conv, watched(conv):
        torch.testing.assert_close(each(x, edge_index), plain(x, edge_index))


def sampled_graph():
    x, edge_index, edge_attr, weight = (each.detach() for each in graph(30, 90))
    return Data(x, edge_index, edge_attr, edge_weight=weight)


def layer_by_layer(net, x, edge_index, edge_attr, weight=None):
    for conv in net.convs:
        x = by_formula(conv, x, x, edge_index, edge_attr, weight)
        x = x if conv is net.convs[-1] else x.relu()
    return x


@variants
def test_every_way_through_a_batch_gives_the_seeds_of_the_formula(variant):
    data, net = sampled_graph(), model(5, 6, 2, 4, variant=variant, edge_dim=3).eval()
    loader = ext.NeighborLoader(data, [3, 2], batch_size=4)
    batch = next(iter(loader))
    edges = {"edge_weight": batch.edge_weight, "edge_attr": batch.edge_attr.requires_grad_()}
    hops = batch.num_sampled_nodes, batch.num_sampled_edges
    trimmed = {"num_sampled_nodes_per_hop": hops[0], "num_sampled_edges_per_hop": hops[1]}
    first, second = ext.to_blocks(batch)
    fast = ext.to_minibatch(net)
    for got in (
        net(batch.x, batch.edge_index, **edges)[:4],
        net(batch.x, batch.edge_index, **edges, **trimmed)[:4],
        net.convs[1](net.convs[0](batch.x, first, **edges).relu(), second, **edges),
        watched(net.convs[1])(net.convs[0](batch.x, first, **edges).relu(), second, **edges),
        net.forward_batch(batch),
        fast(batch),
    ):
        expected = layer_by_layer(
            net, batch.x, batch.edge_index, batch.edge_attr, batch.edge_weight
        )
        assert_same(got, expected[:4], [batch.edge_attr, *net.parameters()])


@variants
@pytest.mark.parametrize("recipe", ["pyg", "authors"])
def test_features_in_place_and_layers_with_their_own_draws(variant, recipe):
    widths = {"meanpool": "pool_channels", "maxpool": "pool_channels", "lstm": "lstm_channels"}
    options = {widths[variant]: 5} if variant in widths else {}
    data = sampled_graph()
    net = model(5, 6, 2, 4, variant=variant, recipe=recipe, edge_dim=3, **options).eval()
    twin = copy.deepcopy(net)
    twin.convs = torch.nn.ModuleList(map(watched, twin.convs))
    expected = twin(data.x, data.edge_index, data.edge_weight, data.edge_attr)[:4]
    for resample in False, True:
        options = {"batch_size": 4, "fetch_features": False, "resample": resample}
        batch = next(iter(ext.NeighborLoader(data, [-1, -1], **options)))
        torch.testing.assert_close(net.forward_batch(batch, data.x), expected)


@variants
def test_inference_reads_the_features_of_the_graph(variant):
    data, net = sampled_graph(), model(5, 6, 2, 4, variant=variant, edge_dim=3).eval()
    del data.edge_weight
    expected = layer_by_layer(net, data.x, data.edge_index, data.edge_attr)
    for nodes in torch.arange(30), torch.tensor([7, 3]):
        loader = ext.NeighborLoader(data, [-1], input_nodes=nodes, batch_size=8)
        torch.testing.assert_close(net.inference(loader), expected[nodes])
        torch.testing.assert_close(ext.to_minibatch(net).inference(data, nodes), expected[nodes])
    order = torch.randperm(30)
    loader = ext.NeighborLoader(data, [-1], order, batch_size=8, transform=lambda batch: batch)
    for cache in False, True:
        torch.testing.assert_close(net.inference(loader, cache=cache), expected[order])


def test_wrapped_model_may_encode_its_edges_and_is_still_cut(recwarn):
    class Encoded(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.encode, self.norm = torch.nn.Linear(3, 2), torch.nn.LayerNorm(6)
            self.first = ext.MeanPoolSAGEConv(5, 6, edge_dim=2)
            self.second = ext.SAGEConv(6, 4, edge_dim=2)

        def forward(self, x, edge_index, edge_attr):
            edge_attr = self.encode(edge_attr).tanh()
            x = self.norm(self.first(x, edge_index, None, None, edge_attr)).relu()
            return self.second(x, edge_index, edge_attr=edge_attr)

    net, batch = Encoded().double(), next(iter(ext.NeighborLoader(sampled_graph(), [3, 2])))
    expected = net(batch.x, batch.edge_index, batch.edge_attr)[:1]
    assert_same(ext.to_minibatch(net)(batch), expected, net.parameters())
    assert not [each for each in recwarn if "speed" in str(each.message)]


@variants
def test_to_hetero_gives_each_relation_its_own_width(variant):
    data, widths = HeteroData(), {("u", "buys", "i"): 2, ("i", "sells", "u"): 3}
    data["u"].x, data["i"].x = torch.randn(2, 9, 5, dtype=F64)
    for name, width in widths.items():
        data[name].edge_index = torch.randint(9, (2, 25))
        data[name].edge_attr = torch.randn(25, width, dtype=F64)
    net = pyg.to_hetero(model(-1, 6, 2, variant=variant, edge_dim=-1), data.metadata()).eval()
    got, x = net(data.x_dict, data.edge_index_dict, edge_attr=data.edge_attr_dict), data.x_dict
    for convs in net.convs:
        x = {
            k[2]: by_formula(convs["__".join(k)], x[k[0]], x[k[2]], *data[k].values())
            for k in widths
        }
        x = x if convs is net.convs[-1] else {kind: rows.relu() for kind, rows in x.items()}
    torch.testing.assert_close(got, x)
    fast = ext.to_minibatch(net)
    batch = next(iter(ext.NeighborLoader(data, [-1, -1], "u", batch_size=3)))
    assert_same(fast(batch)["u"], x["u"][:3], net.parameters())
    torch.testing.assert_close(fast.inference(data), got)


@pytest.mark.parametrize("variant", ["gcn", "maxpool"])
def test_scripted_exported_and_pickled_models_agree(variant):
    x, edge_index, edge_attr, weight = (each.detach() for each in graph())
    net, file = model(5, 6, 2, variant=variant, edge_dim=3).eval(), io.BytesIO()
    given = x, edge_index, weight, edge_attr
    torch.save(net, file)
    file.seek(0)
    scripted, exported = torch.jit.script(net), torch.export.export(net, given).module()
    for other in scripted, exported, torch.load(file, weights_only=False):
        torch.testing.assert_close(other(*given), net(*given))
    with pytest.raises(torch.jit.Error, match="edge_dim"):
        scripted(x, edge_index)


@pytest.mark.parametrize("variant", ["gcn", "meanpool"])
def test_compiled_model_has_one_graph(variant):
    x, edge_index, edge_attr, _ = graph()
    net = model(5, 6, 2, variant=variant, edge_dim=3)
    torch.compiler.reset()
    compiled = torch.compile(net, backend="aot_eager", fullgraph=True)
    outs = [each(x, edge_index, edge_attr=edge_attr) for each in (compiled, net)]
    assert_same(*outs, [x, edge_attr, *net.parameters()])


@pytest.mark.parametrize("variant", ["mean", "meanpool"])
def test_explainer_masks_the_whole_message(variant):
    x, edge_index, edge_attr, weight = (each.detach() for each in graph())
    net = model(5, 6, 2, variant=variant, edge_dim=3).eval()
    config = {"mode": "regression", "task_level": "node", "return_type": "raw"}
    explainer = Explainer(net, GNNExplainer(1), "model", config, edge_mask_type="object")
    got = explainer.get_masked_prediction(x, edge_index, None, weight.abs(), edge_attr=edge_attr)
    torch.testing.assert_close(got, net(x, edge_index, weight.abs(), edge_attr))


@pytest.mark.parametrize("variant", ["mean", "meanpool", "lstm"])
def test_autocast_stays_near_float32(variant):
    x, edge_index, edge_attr, _ = (each.detach() for each in graph())
    net, x = ext.GraphSAGE(5, 6, 2, variant=variant, edge_dim=3).eval(), x.float()
    with torch.autocast("cpu", torch.bfloat16):
        got = net(x, edge_index, edge_attr=edge_attr)
    got.sum().backward()
    assert got.dtype == torch.bfloat16
    assert all(each.grad.isfinite().all() for each in net.parameters())
    expected = net(x, edge_index, edge_attr=edge_attr)
    torch.testing.assert_close(got.float(), expected, atol=0.05, rtol=0.05)
