"""``fast.inference``: a traced model on a whole graph."""

import pytest
import torch
import torch.nn.functional as F
import torch_geometric.nn as pyg
from torch import nn
from torch_geometric.utils import k_hop_subgraph, to_torch_csr_tensor

import pyg_sage_ext as ext
from pyg_sage_ext.nn.deferred import chunks, whole_graph
from pyg_sage_ext.nn.recipes import VARIANTS
from tests.nn.deferred.common import F64, NODES, SIZES, Net, graph, rows, typed_graph
from tests.nn.deferred.common import WIDTH as W

pytestmark = pytest.mark.filterwarnings("ignore:There exist node")
SOME = torch.tensor([7, 3, 250, 7])


@pytest.fixture(autouse=True)
def _small_chunks(monkeypatch):
    monkeypatch.setattr(chunks, "BATCH_SIZE", 64)
    monkeypatch.setattr(chunks, "_MOST_EDGES", 200)


@pytest.fixture
def stored(monkeypatch):
    """The shape of each matrix that is made room for."""
    shapes, room = [], whole_graph._WholeGraph._room
    spy = lambda self, shape, like: shapes.append(shape) or room(self, shape, like)  # noqa: E731
    monkeypatch.setattr(whole_graph._WholeGraph, "_room", spy)
    return shapes


def assert_exact(model, data, *arguments):
    """For all nodes and then for some. Returns the fast model."""
    fast = ext.to_minibatch(model.double())
    with torch.no_grad():
        expected = model.eval()(data.x, data.get("edge_index", data.get("adj_t")), *arguments)
    torch.testing.assert_close(fast.inference(data), expected)
    torch.testing.assert_close(fast.inference(data, SOME), expected[SOME])
    return fast


@pytest.mark.parametrize("variant", VARIANTS)
def test_each_variant_with_weights_on_the_edges(variant):
    data = graph()
    data.edge_weight = None if variant == "lstm" else torch.rand(1200, dtype=F64)
    assert_exact(ext.GraphSAGE(W, 8, 3, 2, variant=variant, jk="cat"), data, data.edge_weight)


LAYERS = {
    "GraphConv": (lambda: pyg.GraphConv(W, W), "edge_weight"),
    "GCNConv": (lambda: pyg.GCNConv(W, W, improved=True), "edge_weight"),
    "GINConv": (lambda: pyg.GINConv(pyg.MLP([W, W, W]), train_eps=True), None),
    "GINEConv": (lambda: pyg.GINEConv(nn.Linear(W, W), edge_dim=2), "edge_attr"),
    "GATConv": (lambda: pyg.GATConv(W, W // 2, heads=2, edge_dim=2, dropout=0.5), "edge_attr"),
    "GATv2Conv": (lambda: pyg.GATv2Conv(W, W, edge_dim=2), "edge_attr"),
    "TransformerConv": (lambda: pyg.TransformerConv(W, W, edge_dim=2, beta=True), "edge_attr"),
    "ChebConv": (lambda: pyg.ChebConv(W, W, K=3), "edge_weight"),
}


class Two(nn.Module):
    def __init__(self, make, reads):
        super().__init__()
        self.first, self.second, self.reads = make(), make(), reads

    def forward(self, x, edge_index, edge_weight=None, edge_attr=None):
        given = {"edge_weight": [edge_weight], "edge_attr": [edge_attr], None: []}[self.reads]
        return self.second(self.first(x, edge_index, *given).relu(), edge_index, *given)


@pytest.mark.filterwarnings("ignore:inference computes")
@pytest.mark.parametrize("name", LAYERS)
def test_other_layers_with_their_edges_values(name):
    data = graph()
    data.edge_weight, data.edge_attr = torch.rand(1200, dtype=F64), torch.randn(1200, 2, dtype=F64)
    fast = assert_exact(Two(*LAYERS[name]), data, data.edge_weight, data.edge_attr)
    assert rows(fast).get("second") == (None if name == "ChebConv" else (3, NODES))


def test_what_needs_the_whole_graph_at_once_is_said():
    model = Two(*LAYERS["ChebConv"]).double()
    with pytest.warns(UserWarning, match=r"whole graph at once, up to second \(ChebConv\)") as said:
        ext.to_minibatch(model).inference(graph())
    assert said[0].filename == __file__


def test_only_the_neighbourhoods_of_the_nodes_are_computed():
    data = graph()
    fast = assert_exact(pyg.GraphSAGE(W, 8, 3), data)
    sizes = [len(k_hop_subgraph(SOME, hops, data.edge_index)[0]) for hops in (2, 1, 0)]
    assert [done for done, _ in rows(fast).values()] == sizes


def test_only_what_crosses_a_layer_is_stored(stored):
    def body(net, x, edges):
        h = F.dropout(net.norm(net.first(x, edges)).relu(), 0.5, net.training)
        return net.head(h + net.mlp(net.second(h, edges))).log_softmax(-1)

    parts = {"norm": nn.BatchNorm1d(8), "mlp": pyg.MLP([8, 32, 8]), "head": nn.Linear(8, 2)}
    net = Net(body, first=pyg.SAGEConv(W, 8), second=pyg.SAGEConv(8, 8), **parts)
    out = ext.to_minibatch(net).inference(graph())
    assert stored == [(NODES, 8), (NODES, 2)]
    assert net.training and not out.requires_grad and net.norm.num_batches_tracked == 0


def test_scratch_holds_the_outputs_and_leaves_no_file(tmp_path, monkeypatch):
    data, fast = graph(), ext.to_minibatch(pyg.GraphSAGE(W, 8, 2).double())
    expected = fast.inference(data)
    monkeypatch.setattr(whole_graph, "empty", None)
    assert torch.equal(fast.inference(data, scratch=tmp_path / "new"), expected)
    assert not list((tmp_path / "new").iterdir())


def test_features_may_be_sparse_narrow_or_given_apart(stored):
    data = graph()
    x = (data.x * (torch.rand(data.x.shape) < 0.5)).half()
    net = Net(lambda n, x, e: n.a(x, e) + n.b(x), a=pyg.SAGEConv(W, 9), b=nn.Linear(W, 9)).float()
    expected, fast = net(x.float(), data.edge_index).detach(), ext.to_minibatch(net)
    for data.x in x, x.numpy(), x.float().to_sparse_csr(), x.float().to_sparse_coo():
        torch.testing.assert_close(fast.inference(data), expected)
        torch.testing.assert_close(fast.inference(data, SOME), expected[SOME])
    assert stored[0] == (NODES, 9)  # and no wider copy of the features before it
    data.x, data.num_nodes = None, NODES
    torch.testing.assert_close(fast.inference(data, x=x), expected)


def test_a_sparse_matrix_of_edges_and_a_reversed_flow():
    data = graph()
    assert_exact(pyg.GraphSAGE(W, 8, 2, flow="target_to_source"), data)
    data.adj_t = to_torch_csr_tensor(data.pop("edge_index"), size=(NODES, NODES)).double()
    assert_exact(pyg.GraphSAGE(W, 8, 2), data)


def test_a_model_without_features_gets_the_nodes_ids():
    class Featureless(pyg.GraphSAGE):
        def forward(self, data):
            return super().forward(self.table(data.n_id), data.edge_index)

    data, model = graph(), Featureless(W, 8, 2)
    data.x, data.num_nodes, model.table = None, NODES, nn.Embedding(NODES, W)
    expected = pyg.GraphSAGE.forward(model, model.table.weight, data.edge_index)[SOME]
    torch.testing.assert_close(ext.to_minibatch(model).inference(data, SOME), expected.detach())
    assert "n_id" not in data


def test_nodes_of_several_types():
    data = typed_graph()
    model = pyg.to_hetero(pyg.GraphSAGE(W, 8, 2).double(), data.metadata())
    fast, mask = ext.to_minibatch(model), torch.rand(SIZES["author"]) < 0.3
    with torch.no_grad():
        z = model(data.x_dict, data.edge_index_dict)
    torch.testing.assert_close(fast.inference(data), z)
    torch.testing.assert_close(fast.inference(data, "paper"), {"paper": z["paper"]})
    assert "convs.1.paper__about__topic (SAGEConv): skipped" in str(fast)
    torch.testing.assert_close(
        fast.inference(data, {"author": mask, "topic": [], "paper": slice(3)}),
        {"paper": z["paper"][:3], "author": z["author"][mask], "topic": z["topic"][:0]},
    )
    with pytest.raises(ValueError, match="nodes must name one"):
        fast.inference(data, [1])
    papers = ext.to_minibatch(Net(lambda n, x, e: n.gnn(x, e)["paper"], gnn=model))
    torch.testing.assert_close(papers.inference(data, [5, 1]), z["paper"][[5, 1]])


def test_progress_is_shown_unless_it_is_turned_off(capsys, monkeypatch):
    monkeypatch.setattr(whole_graph, "_QUIET_SECONDS", 0)
    fast = ext.to_minibatch(pyg.GraphSAGE(W, 8, 2).double())
    fast.inference(graph(), progress_bar=False)
    assert not capsys.readouterr().err
    fast.inference(graph())
    assert "Inference: 100%" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("nodes", "error", "message"),
    [
        ([0, NODES], IndexError, r"nodes\[1\] is 300"),
        (torch.ones(5, dtype=torch.bool), ValueError, "mask of 5 nodes"),
        ([0.5], ValueError, "vector of ids or a mask"),
        ("paper", ValueError, "the graph has none"),
    ],
)
def test_bad_nodes_are_named(nodes, error, message):
    with pytest.raises(error, match=message):
        ext.to_minibatch(pyg.GraphSAGE(W, 8, 2).double()).inference(graph(), nodes)
