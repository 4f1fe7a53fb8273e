"""PyG's other layers under `to_minibatch`, beside the plain call in float64."""

import copy

import pytest
import torch
import torch_geometric.nn as pyg
from torch import nn
from torch_geometric import EdgeIndex

import pyg_sage_ext as ext
from pyg_sage_ext.ops import per_edge
from tests.nn.deferred.common import (
    CITES,
    F64,
    SEEDS,
    WRITES,
    WRITTEN,
    Net,
    assert_as_plain,
    batch_of,
    graph,
    rows,
    typed_graph,
)
from tests.nn.deferred.common import WIDTH as W

pytestmark = pytest.mark.filterwarnings("error:to_minibatch loses")
REVERSED = {"flow": "target_to_source"}


def mlp():
    return nn.Sequential(nn.Linear(W, 5), nn.Tanh(), nn.Linear(5, W))


def made(kind, options, width=W):
    options = copy.deepcopy(options)
    if kind in (pyg.GINConv, pyg.GINEConv):
        conv = kind(mlp(), **options)
    else:
        heads = options.get("heads", 1) if options.get("concat", True) else 1
        conv = kind(options.pop("in_channels", width), W // heads, **options)
    for name, weight in conv.named_parameters():  # PyG starts some at 0, which would hide them
        if name == "bias":
            nn.init.normal_(weight)
    return conv.double()


def attention_options(kind):
    looped = [
        ({}, None),
        ({"heads": 2, "negative_slope": -0.5, "residual": True}, None),
        ({"heads": 3, "concat": False, "bias": False, "add_self_loops": False}, None),
        ({"heads": 2, "in_channels": (W, W), "edge_dim": 3}, (3,)),
        ({"in_channels": -1, "edge_dim": -1, "residual": True, "fill_value": 0.5}, ()),
        ({"edge_dim": 3, "add_self_loops": False}, (3,)),
        ({"edge_dim": 3}, None),
        ({"edge_dim": 3, "fill_value": torch.arange(3.0)}, (3,)),
        *(({"edge_dim": 3, "fill_value": fill}, (3,)) for fill in ("add", "max", "min")),
    ]
    return [(kind, *each) for each in looped]


# A class, its options, and the shape of each edge's weight or features.
CASES = [
    (pyg.GraphConv, {}, None),
    (pyg.GraphConv, {"aggr": "mean", "bias": False}, ()),
    (pyg.GraphConv, {"aggr": "max", "in_channels": (-1, -1)}, (1,)),
    (pyg.GINConv, {}, None),
    (pyg.GINConv, {"eps": 0.3, "train_eps": True, "aggr": "mean"}, None),
    (pyg.GINEConv, {"train_eps": True}, (W,)),
    (pyg.GINEConv, {"edge_dim": 3, "aggr": "mean"}, (3,)),
    (pyg.GCNConv, {}, None),
    (pyg.GCNConv, {"improved": True}, None),
    (pyg.GCNConv, {"improved": True, "in_channels": -1}, ()),
    (pyg.GCNConv, {"add_self_loops": False, "bias": False}, None),
    (pyg.GCNConv, {"normalize": False, "aggr": "mean"}, ()),
    *attention_options(pyg.GATConv),
    (pyg.GATConv, {}, (3,)),
    *attention_options(pyg.GATv2Conv),
    (pyg.GATv2Conv, {"heads": 2, "share_weights": True}, None),
    (pyg.TransformerConv, {}, None),
    (pyg.TransformerConv, {"heads": 2, "edge_dim": 3, "beta": True}, (3,)),
    (pyg.TransformerConv, {"heads": 3, "concat": False, "bias": False, "in_channels": -1}, None),
    (pyg.TransformerConv, {"root_weight": False, "edge_dim": -1}, (3,)),
]
KINDS = list(dict.fromkeys(kind for kind, *_ in CASES if kind is not pyg.GINEConv))


def label(value):
    return getattr(value, "__name__", None) or str(value).replace(" ", "")


def looped_graph():
    """Half of the nodes have a loop, some of them two."""
    data = graph()
    loops = torch.cat([torch.arange(0, 300, 2), torch.arange(0, 300, 6)]).expand(2, -1)
    data.edge_index = torch.cat([data.edge_index, loops], dim=1)
    return data


def two_layers(kind, options, shape, batch, between=torch.tanh, **modules):
    def body(net, x, edges):
        values = [] if shape is None else [net.values]
        h = net.first(x, edges, *values)
        return net.second(net.norm(h).tanh() if modules else between(h), edges, *values)

    if shape is not None:
        values = nn.Parameter(torch.rand(batch.num_edges, *shape) + 0.1)
    layers = {"first": made(kind, options), "second": made(kind, options)}
    return Net(body, **layers, **modules, values=None if shape is None else values)


def assert_trimmed(fast, batch):
    hidden = ext.to_blocks(batch)[0].num_targets
    assert rows(fast) == {"first": (hidden, batch.num_nodes), "second": (SEEDS, batch.num_nodes)}


@pytest.mark.parametrize("gather_cost", [-1000, 1000], ids=["one order", "the other"])
@pytest.mark.parametrize(("kind", "options", "shape"), CASES, ids=label)
def test_layer_computes_only_the_needed_rows(kind, options, shape, gather_cost, monkeypatch):
    monkeypatch.setattr(per_edge, "GATHER_COST", gather_cost)
    data = looped_graph()
    batch = batch_of(data, (4, 3))
    net = two_layers(kind, options, shape, batch)
    assert_trimmed(assert_as_plain(net, batch, *[data.x][: gather_cost > 0]), batch)


@pytest.mark.parametrize(("kind", "options", "shape"), CASES, ids=label)
def test_batch_norm_after_the_layer_is_exact(kind, options, shape, recwarn):
    batch = batch_of(looped_graph(), (4, 3))
    assert_as_plain(two_layers(kind, options, shape, batch, norm=nn.BatchNorm1d(W)), batch)


@pytest.mark.parametrize(("kind", "options", "shape"), CASES[::3], ids=label)
def test_batch_without_edges(kind, options, shape):
    data = graph()
    data.edge_index = data.edge_index[:, :0]
    batch = batch_of(data)
    assert_as_plain(two_layers(kind, options, shape, batch), batch)


@pytest.mark.parametrize("kind", KINDS, ids=label)
def test_edges_in_any_order_and_of_any_class(kind):
    batch = batch_of(looped_graph())
    edges = batch.edge_index[:, torch.randperm(batch.num_edges)]
    for given in edges, EdgeIndex(edges, sparse_size=(batch.num_nodes,) * 2):
        batch.edge_index = given
        assert_trimmed(assert_as_plain(two_layers(kind, {}, None, batch), batch), batch)


@pytest.mark.parametrize("kind", [pyg.GraphConv, pyg.GINConv, pyg.GCNConv], ids=label)
def test_reversed_flow(kind):
    batch = batch_of(looped_graph())
    net = two_layers(kind, REVERSED, None, batch)
    hidden, batch.edge_index = ext.to_blocks(batch)[0].num_targets, batch.edge_index.flip(0)
    assert rows(assert_as_plain(net, batch))["first"][0] == hidden


@pytest.mark.parametrize("kind", [k for k in KINDS if k is not pyg.GCNConv], ids=label)
@pytest.mark.parametrize("between", [nn.Tanh(), nn.BatchNorm1d(W)], ids=["tanh", "batch norm"])
def test_several_node_types(kind, between, recwarn):
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            options = {"add_self_loops": False} if "GAT" in kind.__name__ else {}
            self.first, self.second = made(kind, options, (W, W)), made(kind, options, (W, W))
            self.between = copy.deepcopy(between)

        def forward(self, x, edge_index):
            return self.second(self.between(self.first(x, edge_index)), edge_index)

    data = typed_graph([WRITES, WRITTEN, CITES])
    batch = batch_of(data)
    fast = assert_as_plain(pyg.to_hetero(Model(), data.metadata()).double(), batch, data.x_dict)
    assert rows(fast)["second.paper__cites__paper"][0] == SEEDS


@pytest.mark.parametrize("kind", [k for k in KINDS if k is not pyg.GCNConv], ids=label)
def test_targets_that_are_the_first_sources(kind):
    def body(net, x, edges):
        count = int(edges[1].max()) + 1
        return net.conv((x, x[:count].sin()), edges)

    fast = assert_as_plain(Net(body, conv=made(kind, {})), batch_of(looped_graph()))
    assert rows(fast)["conv"][0] == SEEDS


@pytest.mark.parametrize("kind", [pyg.GraphConv, pyg.GINConv], ids=label)
def test_sources_alone(kind):
    net = Net(lambda net, x, edges: net.conv((x, None), edges), conv=made(kind, {}))
    assert rows(assert_as_plain(net, batch_of(graph())))["conv"][0] == SEEDS


@pytest.mark.parametrize("model", ["GCN", "GIN", "GAT"])
def test_pygs_own_models(model):
    data = graph()
    batch = batch_of(data)
    fast = assert_as_plain(getattr(pyg, model)(W, 8, 2, 3, jk="cat").double(), batch, data.x)
    assert rows(fast)["convs.1"] == (SEEDS, batch.num_nodes)


@pytest.mark.parametrize("kind", KINDS, ids=label)
def test_second_derivatives(kind):
    batch = batch_of(looped_graph())
    net = two_layers(kind, {}, None, batch)
    x, found = batch.x.requires_grad_(), []
    for out in ext.to_minibatch(net)(batch), net(x, batch.edge_index)[:SEEDS]:
        (slope,) = torch.autograd.grad(out.square().sum(), x, create_graph=True)
        found.append(torch.autograd.grad(slope.square().sum(), [x, *net.parameters()]))
    torch.testing.assert_close(*found)


def test_attention_runs_on_every_backend(backend, device):
    batch = batch_of(looped_graph(), (2,)).to(device)
    net = Net(lambda net, x, edges: net.conv(x, edges), conv=made(pyg.GATConv, {}))
    assert_as_plain(net.to(device), batch)


@pytest.mark.parametrize("kind", [pyg.GCNConv, pyg.GATConv, pyg.TransformerConv], ids=label)
def test_sparse_features_are_read_in_place(kind):
    data = looped_graph()
    data.x = data.x.relu()
    batch = batch_of(data)
    net = two_layers(kind, {}, None, batch)
    assert_trimmed(assert_as_plain(net, batch, data.x.to_sparse_csr()), batch)


def test_each_relation_has_its_own_edge_features():
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            kinds = {WRITES: pyg.GINEConv, WRITTEN: pyg.TransformerConv, CITES: pyg.GATv2Conv}
            self.convs = nn.ModuleList(
                pyg.HeteroConv({name: made(kind, {"edge_dim": 3}) for name, kind in kinds.items()})
                for _ in range(2)
            )

        def forward(self, x_dict, edge_index_dict, edge_attr_dict):
            for conv in self.convs:
                x_dict = conv(x_dict, edge_index_dict, edge_attr_dict)
            return x_dict

    def plain(model, batch):
        out = model(batch.x_dict, batch.edge_index_dict, batch.edge_attr_dict)
        return {"paper": out["paper"][:SEEDS]}

    data = typed_graph([WRITES, WRITTEN, CITES])
    for store in data.edge_stores:
        store.edge_attr = torch.randn(store.num_edges, 3, dtype=F64)
    fast = assert_as_plain(Model(), batch_of(data), data.x_dict, plain=plain)
    assert str(fast).count(f": {SEEDS} of") == 2


@pytest.mark.parametrize("kind", KINDS, ids=label)
def test_autocast_gives_the_plain_calls_dtype(kind):
    batch = batch_of(graph())
    net, batch.x = two_layers(kind, {}, None, batch).float(), batch.x.float()
    with torch.autocast("cpu", torch.bfloat16):
        found, expected = ext.to_minibatch(net)(batch), net(batch.x, batch.edge_index)[:SEEDS]
    torch.testing.assert_close(found, expected, rtol=0.05, atol=0.05)
    found.sum().backward()


@pytest.mark.parametrize("kind", [pyg.GATConv, pyg.GATv2Conv, pyg.TransformerConv], ids=label)
def test_attention_dropout_is_unbiased_and_only_in_training(kind):
    batch = batch_of(graph())
    conv = made(kind, {"dropout": 0.25})
    fast = ext.to_minibatch(Net(lambda net, x, edges: net.conv(x, edges), conv=conv))
    with torch.no_grad():
        draws = torch.stack([fast(batch) for _ in range(100)])
        expected = fast.eval()(batch)
    torch.testing.assert_close(expected, conv(batch.x, batch.edge_index)[:SEEDS])
    assert draws.std(0).mean() > 0.05
    assert ((draws.mean(0) - expected).abs() <= 0.5 * draws.std(0) + 1e-9).all()


class Doubled(pyg.GraphConv):
    def message(self, x_j, edge_weight):
        return 2 * x_j


def hooked(name):
    conv = pyg.GATConv(W, W)
    if name == "lin":
        conv.lin.register_forward_hook(lambda module, inputs, out: out - out.mean(0))
    else:
        getattr(conv, f"register_{name}_hook")(lambda module, inputs, out: out - out.mean(0))
    return conv


def patched():
    conv = pyg.GATConv(W, W)
    conv.forward = lambda x, edges: x.roll(1, 0)
    return conv


OTHERS = {
    "subclass": lambda: Doubled(W, W),
    "cached": lambda: pyg.GCNConv(W, W, cached=True),
    "mean with loops": lambda: pyg.GCNConv(W, W, aggr="mean"),
    "other aggregation": lambda: pyg.GraphConv(W, W, aggr="median"),
    "reversed attention": lambda: pyg.GATConv(W, W, **REVERSED),
    "patched": patched,
    **{
        name: lambda name=name: hooked(name)
        for name in ("forward", "message_forward", "edge_update_forward", "lin")
    },
}


@pytest.mark.parametrize("name", OTHERS)
def test_subclass_hook_or_other_option_gets_all_rows(name):
    def body(net, x, edges):
        return net.other(net.first(x, edges), edges)

    batch = batch_of(looped_graph())
    with pytest.warns(UserWarning, match="to_minibatch loses"):
        fast = assert_as_plain(Net(body, first=pyg.SAGEConv(W, W), other=OTHERS[name]()), batch)
    assert rows(fast) == {"first": (batch.num_nodes,) * 2}


def test_attention_weights_are_those_of_all_edges():
    def body(net, x, edges):
        out, (_, attention) = net.conv(x, edges, return_attention_weights=True)
        return out * attention.square().sum()

    with pytest.warns(UserWarning, match="to_minibatch loses"):
        assert_as_plain(Net(body, conv=pyg.GATConv(W, W)), batch_of(graph()))


def test_edge_features_of_the_wrong_width_are_refused():
    batch = batch_of(graph())
    features = torch.ones(batch.num_edges, 1, dtype=F64)
    net = Net(lambda net, x, edges: net.conv(x, edges, features), conv=pyg.GINEConv(mlp()))
    with pytest.raises(ValueError, match="edge_attr has 1 columns and x has 6"):
        ext.to_minibatch(net)(batch)
