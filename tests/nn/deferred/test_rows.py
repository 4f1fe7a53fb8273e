"""Which rows `to_minibatch` computes, and what it says when it must compute more."""

import warnings

import pytest
import torch
import torch.nn.functional as F
import torch_geometric.nn as pyg
from torch import nn

import pyg_sage_ext as ext
from pyg_sage_ext.ops import pending
from pyg_sage_ext.ops import rows as rows_module
from tests.nn.deferred.common import (
    ABOUT,
    CITES,
    SEEDS,
    WORKS,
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

pytestmark = pytest.mark.filterwarnings("error:to_minibatch loses", "ignore:There exist node")


def two_layers(between, **modules):
    """`between(net, the first layer's output, the input)` stands between two layers."""

    def body(net, x, edges):
        return net.second(between(net, net.first(x, edges), x), edges)

    return Net(body, first=pyg.SAGEConv(W, W), second=pyg.SAGEConv(-1, 3), **modules)


def assert_as_blocks(fast, batch, names=("first", "second")):
    blocks = ext.to_blocks(batch, len(names))
    assert rows(fast) == {
        name: (block.num_targets, batch.num_nodes)
        for name, block in zip(names, blocks, strict=True)
    }


def add_in_place(_, h, x):
    h += x
    return h.relu_()


def scale_without_gradient(_, h, x):
    with torch.no_grad():
        scale = h.abs().sum(1, keepdim=True)
    return h / (1 + scale)


ROW_WISE = {
    "residual": lambda n, h, x: x + F.relu(n.norm(h)),
    "residual before the norm": lambda n, h, x: F.gelu(n.norm(h + n.lin(x))),
    "in place": add_in_place,
    "no_grad": scale_without_gradient,
    "jumping": lambda n, h, x: n.jump([h, x]),
    "cat": lambda n, h, x: torch.cat([h, x], dim=-1),
    "sizes": lambda n, h, x: h.view(h.size(0), 2, -1).softmax(-1).flatten(1) / x.shape[0],
    "noise": lambda n, h, x: h + torch.randn_like(h),
    "cast": lambda n, h, x: h.to(x.dtype).contiguous() @ n.lin.weight,
    "columns": lambda n, h, x: h[:, :2] * h.chunk(3, 1)[1],
    "isinstance": lambda n, h, x: h.tanh() if isinstance(h, torch.Tensor) and h.dim() == 2 else h,
    "statistics of the input": lambda n, h, x: h + (x - x.mean(0)),
    "running statistics": lambda n, h, x: n.batch_norm(h),
}


@pytest.mark.parametrize("name", ROW_WISE)
def test_row_wise_operations_keep_every_layer_to_its_block(name):
    data = graph()
    jump, batch_norm = pyg.JumpingKnowledge("lstm", W, 2), nn.BatchNorm1d(W).eval()
    parts = {"norm": nn.LayerNorm(W), "lin": nn.Linear(W, W), "jump": jump}
    net, batch = two_layers(ROW_WISE[name], **parts, batch_norm=batch_norm), batch_of(data)
    assert_as_blocks(assert_as_plain(net, batch, data.x), batch)


@pytest.mark.parametrize(
    ("between", "cause"),
    [
        (lambda n, h, x: n.norm(h.relu()), r"batch_norm in norm \(BatchNorm1d\)"),
        (lambda n, h, x: h - h.mean(0), "mean"),
        (lambda n, h, x: h.roll(1, 0), "roll"),
        (lambda n, h, x: h / h.max().item(), "max"),
    ],
)
def test_mixing_rows_costs_only_the_layers_before_it_and_is_said_once(between, cause):
    batch, net = batch_of(graph()), two_layers(between, norm=nn.BatchNorm1d(W))
    with warnings.catch_warnings(record=True) as said:
        warnings.simplefilter("always")
        fast = assert_as_plain(net, batch)
        fast(batch)
    with pytest.warns(
        UserWarning, match=rf"up to {cause}, at .*test_rows.py\", line \d+: \(lambda"
    ):
        (once,) = (each for each in said if "to_minibatch" in str(each.message))
        warnings.warn(once.message, stacklevel=1)
    assert rows(fast) == {"first": (batch.num_nodes,) * 2, "second": (SEEDS, batch.num_nodes)}
    assert "All rows were needed by:" in str(fast)


def test_another_kind_of_layer_gets_all_rows():
    def body(net, x, edges):
        return net.last(net.other(net.first(x, edges), edges).relu(), edges)

    layers = {"first": ext.SAGEConv(W, W), "other": pyg.TAGConv(W, W), "last": ext.SAGEConv(W, 2)}
    batch = batch_of(graph())
    with pytest.warns(UserWarning, match=r"other \(TAGConv\)"):
        fast = assert_as_plain(Net(body, **layers), batch)
    assert rows(fast) == {"first": (batch.num_nodes,) * 2, "last": (SEEDS, batch.num_nodes)}


def test_batch_norm_may_keep_to_the_needed_rows():
    batch, net = batch_of(graph()), two_layers(lambda n, h, x: n.norm(h), norm=nn.BatchNorm1d(W))
    fast = ext.to_minibatch(net, batch_norm="kept_rows")
    got = fast(batch)
    assert_as_blocks(fast, batch)
    count = ext.to_blocks(batch)[0].num_targets
    hidden = net.first(batch.x, batch.edge_index)
    torch.testing.assert_close(net.norm.running_mean, 0.1 * hidden[:count].mean(0))
    hidden = torch.cat([net.norm(hidden[:count]), hidden[count:]])
    torch.testing.assert_close(got, net.second(hidden, batch.edge_index)[:SEEDS])


@pytest.mark.parametrize("library", [pyg, ext])
@pytest.mark.parametrize("jk", [None, "cat", "max"])
@pytest.mark.parametrize("depth", [1, 2, 4])
def test_graphsage_of_any_depth(library, jk, depth):
    data = graph()
    norm = {"norm": "layer_norm", "norm_kwargs": {"mode": "node"}}
    model, batch = library.GraphSAGE(-1, 8, depth, 3, jk=jk, **norm).double(), batch_of(data)
    names = [f"convs.{index}" for index in range(depth)]
    assert_as_blocks(assert_as_plain(model, batch, data.x), batch, names)


@pytest.mark.parametrize("library", [pyg, ext])
@pytest.mark.parametrize("aggr", ["sum", "mean", "max"])
def test_to_hetero_skips_what_leads_to_no_seed(library, aggr):
    data = typed_graph([WRITES, WRITTEN, CITES, ABOUT])
    model = pyg.to_hetero(library.GraphSAGE((-1, -1), 8, 2).double(), data.metadata(), aggr)
    batch = batch_of(data)
    fast = assert_as_plain(model, batch, data.x_dict)
    expected = {
        f"convs.{index}.{'__'.join(name)}": (block.num_targets, batch[name[2]].num_nodes)
        for index, blocks in enumerate(ext.to_blocks(batch))
        for name, block in blocks.items()
    }
    assert rows(fast) == expected and len(expected) == 5
    assert "convs.0.paper__about__topic (SAGEConv): skipped" in str(fast)


def test_relation_that_drew_nothing_still_gets_its_zero_gradient():
    relations = [WRITES, CITES, WORKS, ("author", "rev_employs", "school")]
    data = typed_graph(relations)
    data[WRITES].edge_index = torch.empty(2, 0, dtype=torch.long)
    model = pyg.to_hetero(pyg.GraphSAGE(W, 8, 2).double(), data.metadata())
    fast = assert_as_plain(model, batch_of(data))
    assert rows(fast)["convs.0.school__employs__author"] == (0, 0)


@pytest.fixture
def products(monkeypatch):
    """The number of terms and the tail of each call of `dense`."""
    calls, dense = [], pending.dense

    def spy(terms, bias, addend, tail):
        calls.append((len(terms), tail))
        return dense(terms, bias, addend, tail)

    monkeypatch.setattr(pending, "dense", spy)
    return calls


def test_norm_activation_dropout_and_residual_join_the_layers_pass(products):
    def between(net, h, x):
        return x + F.dropout(F.gelu(net.norm(h)), 0.25, net.training)

    net = two_layers(between, norm=nn.LayerNorm(W))
    net.second = pyg.SAGEConv(W, W).double()
    ext.to_minibatch(net)(batch_of(graph()))
    (_, tail), _ = products
    assert (tail.act, tail.dropout) == ("gelu", 0.25)
    assert tail.norm.weight is net.norm.weight and tail.residual is not None


@pytest.mark.parametrize("container", ["to_hetero", "HeteroConv"])
def test_relations_of_a_type_share_one_matrix_multiplication(products, container):
    data = typed_graph([WRITES, WRITTEN, CITES])
    if container == "to_hetero":
        model = pyg.to_hetero(pyg.GraphSAGE(W, W, 1), data.metadata())
    else:
        model = pyg.HeteroConv({name: pyg.SAGEConv(W, W) for name in data.edge_types})
    assert_as_plain(model.double(), batch_of(data))
    assert [terms for terms, _ in products] == [3]  # two aggregates, and the papers' own rows once


def test_features_are_read_in_place(monkeypatch):
    data, taken, take_rows = graph(), [], rows_module.take_rows
    monkeypatch.setattr(
        rows_module, "take_rows", lambda x, index: taken.append(x) or take_rows(x, index)
    )
    fast = ext.to_minibatch(pyg.GraphSAGE(W, 8, 2).double())
    fast(batch_of(data, fetch_features=False), data.x)
    assert not any(x is data.x for x in taken)


def test_embeddings_are_looked_up_for_the_needed_nodes_only():
    class Featureless(nn.Module):
        def __init__(self):
            super().__init__()
            self.table, self.conv = nn.Embedding(300, W, sparse=True), pyg.SAGEConv(W, 2)

        def forward(self, n_id, edge_index):
            return self.conv(self.table(n_id), edge_index)

    batch, model = batch_of(graph(), fetch_features=False), Featureless()
    out = ext.to_minibatch(model)(batch)
    torch.testing.assert_close(out, model(batch.n_id, batch.edge_index)[:SEEDS])
    out.sum().backward()
    assert model.table.weight.grad._nnz() == ext.to_blocks(batch)[1].num_sources < batch.num_nodes
