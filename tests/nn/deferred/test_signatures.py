"""Methods, parameters and outputs, as people write them."""

import dataclasses
from collections import OrderedDict
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
import torch_geometric.nn as pyg
from torch import nn
from torch_geometric.data import Data
from torch_geometric.utils import trim_to_layer

import pyg_sage_ext as ext
from tests.nn.deferred.common import (
    F64,
    NODES,
    SEEDS,
    Net,
    assert_as_plain,
    batch_of,
    graph,
    rows,
    typed_graph,
)
from tests.nn.deferred.common import WIDTH as W

pytestmark = pytest.mark.filterwarnings("ignore:There exist node")

says_nothing = pytest.mark.filterwarnings("error:to_minibatch loses")


def model_with(forward, **modules):
    """Its `gnn` has two layers."""
    model = type("Model", (nn.Module,), {"forward": forward})()
    for name, module in ({"gnn": pyg.GraphSAGE(W, W, 2)} | modules).items():
        setattr(model, name, module)
    return model.double()


def assert_saves_all(fast, batch):
    assert [done for done, _ in rows(fast).values()] == [
        block.num_targets for block in ext.to_blocks(batch)
    ]


def test_another_method_may_be_wrapped():
    model, data = pyg.GAE(pyg.GraphSAGE(W, 8, 2)).double(), graph()
    batch, fast = batch_of(data), ext.to_minibatch(model, method="encode")
    torch.testing.assert_close(fast(batch), model.encode(batch.x, batch.edge_index)[:SEEDS])
    assert_saves_all(fast, batch)
    torch.testing.assert_close(fast.inference(data), model.encode(data.x, data.edge_index))
    with pytest.raises(ValueError, match="GAE has no such method"):
        ext.to_minibatch(model, method="embed")


def test_an_optional_parameter_is_filled_only_with_the_batchs_structure():
    def forward(self, x, edge_index, y=None, batch_size=None, n_id=None, edge_attr=None):
        assert y is None and batch_size is None and len(edge_attr) == edge_index.size(1)
        return self.gnn(x, edge_index) + n_id[:, None]

    data = graph()
    data.y, data.edge_attr = torch.ones(NODES), torch.ones(1200, 2)
    plain = lambda m, b: m(b.x, b.edge_index, n_id=b.n_id, edge_attr=b.edge_attr)[:SEEDS]  # noqa: E731
    assert_as_plain(model_with(forward), batch_of(data), plain=plain)


@pytest.mark.filterwarnings("ignore:to_minibatch loses")
def test_a_graph_norm_is_not_given_a_disjoint_batchs_graphs():
    model = pyg.GraphSAGE(W, 8, 2, norm="graph_norm").double()
    assert_as_plain(model, batch_of(graph(), disjoint=True))


@pytest.mark.parametrize(
    "forward",
    [
        lambda self, graph: self.gnn(graph.x, graph.edge_index),
        lambda self, g, mask=None: self.gnn(g.x, g.edge_index),
        lambda self, batch, *, scale=1: self.gnn(batch.x, batch.edge_index),
        lambda self, h, adj=None: self.gnn(h, adj),
        lambda self, features, links: self.gnn(features, links),
        lambda self, edge_index, x: self.gnn(x, edge_index),
    ],
)
def test_the_first_parameter_gets_the_batch_unless_the_edges_follow(forward):
    data = graph()
    batch, plain = batch_of(data, disjoint=True), lambda m, b: m.gnn(b.x, b.edge_index)[:SEEDS]
    assert_saves_all(assert_as_plain(model_with(forward), batch, data.x, plain=plain), batch)


def test_a_model_of_features_alone_gets_them():
    for model in model_with(lambda self, x: self.lin(x), lin=nn.Linear(W, 2)), nn.Linear(W, 2):
        assert_as_plain(model.double(), batch_of(graph()), plain=lambda m, b: m(b.x)[:SEEDS])


def test_a_batch_and_the_name_of_a_table():
    def forward(self, batch, table):
        z = self.gnn(batch.x_dict, batch.edge_index_dict)
        return self.head(z[table][: batch[table].batch_size])

    data = typed_graph()
    gnn = pyg.to_hetero(pyg.GraphSAGE(W, W, 2), data.metadata())
    model, batch = model_with(forward, gnn=gnn, head=pyg.MLP([W, 4, 1])), batch_of(data)
    fast = assert_as_plain(model, batch, plain=lambda m, b: m(b, "paper"), table="paper")
    assert rows(fast)["gnn.convs.1.paper__cites__paper"][0] == SEEDS
    torch.testing.assert_close(fast(batch, "paper"), model(batch, "paper"))
    with pytest.raises(TypeError, match="takes 'table'"):
        fast(batch)


DECODERS = {
    "indexed": lambda z, ends: (z[ends[0]] * z[ends[1]]).sum(-1),
    "at once": lambda z, ends: z[ends].prod(0).sum(-1),
    "gathered": lambda z, ends: F.embedding(ends[0], z).softmax(0) * F.embedding(ends[1], z),
    "joined": lambda z, ends: torch.cat([z[ends[0, :16]], z[ends[1, 16:]]]),
    "from all pairs": lambda z, ends: (z @ z.t())[ends[0], ends[1]],
}


@pytest.mark.filterwarnings("ignore:to_minibatch loses")
@pytest.mark.parametrize("name", DECODERS)
def test_as_many_links_as_nodes_are_not_taken_for_nodes(name):
    def forward(self, x, edge_index, edge_label_index):
        z = self.gnn(x, edge_index)
        return DECODERS[name](z, edge_label_index), z

    def plain(model, batch):
        scores, z = model(batch.x, batch.edge_index, batch.edge_label_index)
        return scores, z[:29]

    batch = Data(torch.randn(32, W, dtype=F64), torch.randint(32, (2, 32)))
    batch.edge_label_index = torch.arange(64).view(2, 32) % 29
    assert_as_plain(model_with(forward), batch, plain=plain)


def test_as_many_columns_or_edges_as_nodes_are_not_taken_for_nodes():
    def forward(self, x, edge_index):
        return x + 1, x.mean(0), x.t(), x[edge_index[0]]

    batch = Data(torch.randn(W, W), torch.randint(W, (2, W)), batch_size=2)
    out = ext.to_minibatch(model_with(forward))(batch)
    assert [len(each) for each in out] == [2, W, W, W]


@pytest.mark.filterwarnings("ignore:to_minibatch loses")
@pytest.mark.parametrize("num_edges", [20, 30])
@pytest.mark.parametrize(
    "head",
    [
        lambda z, ends: (z[ends[0]] * z[ends[1]]).sum(-1),
        lambda z, ends: torch.einsum("ec,ec->e", z[ends[0]], z[ends[1]]),
        lambda z, ends: z[torch.tensor([5, 3, 9])],
        lambda z, ends: z.mean(0),
    ],
)
def test_a_lone_output_that_is_not_of_nodes_comes_back_whole(head, num_edges):
    model = model_with(lambda self, x, edges: head(self.gnn(x, edges), edges))
    batch = Data(torch.randn(20, W, dtype=F64), torch.randint(20, (2, num_edges)), batch_size=2)
    assert_as_plain(model, batch, plain=lambda m, b: m(b.x, b.edge_index))


@pytest.mark.filterwarnings("ignore:to_minibatch loses")
def test_nodes_from_shuffled_features_or_an_aggregation_are_cut():
    def forward(self, x, edges):
        z, shuffled = self.gnn(x, edges), x[torch.randperm(len(x))]
        return z, self.gnn(shuffled, edges), self.mean(z[edges[0]], edges[1], dim_size=len(x))

    def plain(model, batch):
        return tuple(each[:SEEDS] for each in model(batch.x, batch.edge_index))

    assert_as_plain(model_with(forward, mean=pyg.MeanAggregation()), batch_of(graph()), plain=plain)


def test_inference_takes_a_table_of_embeddings_for_nodes():
    def forward(self, edge_index):
        return self.table.weight, self.gnn(self.table.weight, edge_index)

    model, data = model_with(forward, table=nn.Embedding(NODES, W)), graph()
    expected = tuple(each[[7, 3]] for each in model(data.edge_index))
    torch.testing.assert_close(ext.to_minibatch(model).inference(data, [7, 3]), expected)


@dataclasses.dataclass(frozen=True)
class Result:
    z: torch.Tensor


class Plain:
    def __init__(self, z):
        self.z, self.module = z, nn.ReLU()


@pytest.mark.parametrize(
    ("pack", "unpack"),
    [
        (Result, lambda out: out.z),
        (Plain, lambda out: out.z),
        (lambda z: SimpleNamespace(parts=[Result(z)]), lambda out: out.parts[0].z),
        (lambda z: OrderedDict(z=z), lambda out: out.popitem(last=False)[1]),
        (lambda z: Data(x=z), lambda out: out.x),
    ],
)
def test_outputs_are_cut_in_any_container(pack, unpack):
    model, batch = model_with(lambda self, x, edges: pack(self.gnn(x, edges))), batch_of(graph())
    fast = ext.to_minibatch(model)
    got, expected = fast(batch), model(batch.x, batch.edge_index)
    assert type(got) is type(expected)
    torch.testing.assert_close(unpack(got), unpack(expected)[:SEEDS])
    assert_saves_all(fast, batch)


def test_a_model_that_trims_for_itself_is_cut_to_the_seeds():
    def forward(self, x_dict, edge_index_dict, num_sampled_edges_dict, num_sampled_nodes_dict):
        for layer, conv in enumerate(self.gnn):
            counts = num_sampled_nodes_dict, num_sampled_edges_dict
            x_dict, edge_index_dict, _ = trim_to_layer(layer, *counts, x_dict, edge_index_dict)
            x_dict = {key: x.relu() for key, x in conv(x_dict, edge_index_dict).items()}
        return x_dict["paper"]

    def plain(model, b):
        counts = b.num_sampled_edges_dict, b.num_sampled_nodes_dict
        return model(b.x_dict, b.edge_index_dict, *counts)[:SEEDS]

    data = typed_graph()
    convs = [{name: pyg.SAGEConv(W, W) for name in data.edge_types} for _ in range(2)]
    model = model_with(forward, gnn=nn.ModuleList(map(pyg.HeteroConv, convs)))
    assert_as_plain(model, batch_of(data), plain=plain)


def normed_seeds(self, batch):
    h = self.gnn(batch.x, batch.edge_index)
    return self.norm(h[: batch.batch_size])


def loss_on_seeds(self, batch):
    h = self.gnn(batch.x, batch.edge_index)
    loss = F.cross_entropy(h[: batch.batch_size], batch.y[: batch.batch_size])
    self.last = loss.detach()
    return loss + h[:2].square().mean(), h[: batch.batch_size]


@pytest.mark.parametrize("forward", [normed_seeds, loss_on_seeds])
@says_nothing
def test_work_on_the_seeds_inside_forward_keeps_the_saving(forward):
    data = graph()
    data.y = torch.randint(W, (NODES,))
    model, batch = model_with(forward, norm=nn.BatchNorm1d(W)), batch_of(data)
    assert_saves_all(assert_as_plain(model, batch, data.x, plain=lambda m, b: m(b)), batch)


@says_nothing
def test_a_loss_on_the_links_inside_forward_keeps_the_saving():
    def forward(self, batch):
        z, (source, target) = self.gnn(batch.x, batch.edge_index), batch.edge_label_index
        scores = (z[source] * z[target]).sum(-1)
        return F.logsigmoid(scores[:3]).mean() + F.logsigmoid(-scores[3:]).mean()

    batch = next(iter(ext.LinkNeighborLoader(graph(), [2, 2], batch_size=3, neg_sampling_ratio=1)))
    assert_saves_all(assert_as_plain(model_with(forward), batch, plain=lambda m, b: m(b)), batch)


@says_nothing
def test_deep_graph_infomax_saves_all_and_is_not_warned():
    class Encoder(pyg.GraphSAGE):
        def forward(self, x, edge_index, batch_size):
            return super().forward(x, edge_index)[:batch_size]

    model = pyg.DeepGraphInfomax(
        8,
        Encoder(W, 8, 2),
        summary=lambda z, *_, **__: z.mean(0).sigmoid(),
        corruption=lambda x, edges, batch_size: (x[torch.randperm(len(x))], edges, batch_size),
    ).double()
    batch = batch_of(graph())
    fast = assert_as_plain(
        model, batch, plain=lambda m, b: m(b.x, b.edge_index, batch_size=SEEDS), batch_size=SEEDS
    )
    assert rows(fast)["encoder.convs.1"][0] == SEEDS


def test_a_compiled_model_is_traced_as_written():
    def never(*_):
        raise AssertionError("nothing is to be compiled")

    batch, model = batch_of(graph()), pyg.GraphSAGE(W, 8, 2).double()
    expected = model(batch.x, batch.edge_index)[:SEEDS]
    whole = torch.compile(model, backend=never)
    for compiled in whole, Net(lambda n, x, e: n.part(x, e), part=whole):
        fast = ext.to_minibatch(compiled)
        torch.testing.assert_close(fast(batch), expected)
        assert_saves_all(fast, batch)


@says_nothing
def test_a_wrapped_model_may_be_part_of_another():
    inner = ext.to_minibatch(pyg.GraphSAGE(W, W, 2))
    data, model = graph(), model_with(lambda self, batch: self.gnn(batch).tanh(), gnn=inner)
    assert_as_plain(model, batch_of(data), data.x, plain=lambda m, b: m(b))
