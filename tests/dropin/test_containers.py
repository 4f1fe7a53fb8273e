import pytest
import torch
import torch_geometric.nn as pyg
from torch_geometric.utils import to_torch_csr_tensor

import pyg_sage_ext as ext
from tests.dropin.common import (
    FUSED,
    PROPAGATE,
    assert_as_pyg,
    each_variant,
    from_both,
    sequential,
    simple_graph,
    takes,
)
from tests.nn.common import F64, assert_same, layer

SIZES = {"user": 9, "item": 6}
RELATIONS = [("user", "rates", "item"), ("item", "rated_by", "user"), ("user", "knows", "user")]
METADATA = list(SIZES), RELATIONS


def hetero_graph(widths=(5, 3)):
    x = {
        name: torch.randn(size, width, dtype=F64, requires_grad=True)
        for (name, size), width in zip(SIZES.items(), widths, strict=True)
    }
    return x, {key: simple_graph(SIZES[key[0]], SIZES[key[2]])[1] for key in RELATIONS}


class TwoLayers(torch.nn.Module):
    def __init__(self, library, width=(-1, -1), aggr="max"):
        super().__init__()
        self.first, self.second = library.SAGEConv(width, 8), library.SAGEConv(8, 4, aggr)

    def forward(self, x, edge_index):
        return self.second(self.first(x, edge_index).tanh_(), edge_index)


def chain(library):
    steps = [(library.SAGEConv(-1, 8), "x, edge_index -> x"), torch.nn.ELU(inplace=True)]
    return sequential("x, edge_index", [*steps, (library.SAGEConv(8, 4), "x, edge_index -> x")])


BUILDERS = {
    "layers": TwoLayers,
    "Sequential": chain,
    "GraphSAGE": lambda nn: nn.GraphSAGE((-1, -1), 8, 2, 4, dropout=0.3),
    "GraphSAGE with norms": lambda nn: nn.GraphSAGE(-1, 8, 3, 4, norm="batch_norm", jk="cat"),
}


@pytest.mark.parametrize("name", BUILDERS)
@pytest.mark.parametrize("as_matrix", [False, True])
def test_to_hetero_gives_pygs_numbers(name, as_matrix):
    x, edges = hetero_graph()
    if as_matrix:
        edges = {
            key: to_torch_csr_tensor(index.flip(0), size=(SIZES[key[2]], SIZES[key[0]])).double()
            for key, index in edges.items()
        }
    pair = from_both(lambda library: pyg.to_hetero(BUILDERS[name](library), METADATA))
    assert_as_pyg(pair, FUSED, x, edges, inputs=x.values())


@pytest.mark.parametrize("name", BUILDERS)
def test_containers_give_pygs_numbers_on_one_graph(name):
    x, edge_index = simple_graph()
    assert_as_pyg(from_both(BUILDERS[name]), FUSED, x, edge_index, inputs=[x])


def test_to_hetero_with_bases_gives_pygs_numbers():
    x, edges = hetero_graph((5, 5))
    pair = from_both(lambda nn: pyg.to_hetero_with_bases(TwoLayers(nn, 5), METADATA, num_bases=2))
    assert_as_pyg(pair, PROPAGATE, x, edges, inputs=x.values())


@each_variant
@pytest.mark.parametrize("recipe", ["pyg", "paper", "authors"])
def test_to_hetero_of_one_relation_is_the_model_itself(variant, recipe):
    (x, edge_index), key = simple_graph(), ("node", "to", "node")
    weight = torch.rand(edge_index.size(1), dtype=F64)
    net = ext.GraphSAGE(5, 6, 2, 3, variant=variant, recipe=recipe).double().eval()
    hetero = pyg.to_hetero(net, (["node"], [key]))
    with takes(FUSED):
        got = hetero({"node": x}, {key: edge_index}, {key: weight})["node"]
    assert_same(got, net(x, edge_index, weight), [x])


@each_variant
def test_to_hetero_gives_each_relation_its_own_lazy_widths(variant):
    x, edges = hetero_graph((5, 5) if variant == "gcn" else (5, 3))
    hetero = pyg.to_hetero(ext.GraphSAGE(-1, 6, 1, variant=variant), METADATA).double().eval()
    with takes(FUSED):
        got = hetero(x, edges)
    parts = [hetero.convs[0]["__".join(k)]((x[k[0]], x[k[2]]), edges[k]) for k in RELATIONS]
    torch.testing.assert_close(got, {"item": parts[0], "user": parts[1] + parts[2]})


def test_hetero_conv_gives_pygs_numbers():
    x, edges = hetero_graph()
    pair = from_both(lambda nn: pyg.HeteroConv({k: nn.SAGEConv((-1, -1), 4) for k in RELATIONS}))
    assert_as_pyg(pair, FUSED, x, edges, inputs=x.values())


@each_variant
def test_hetero_conv_hands_each_layer_its_weights(variant):
    (x, edges), key = hetero_graph((5, 5)), RELATIONS[0]
    conv, weight = layer(variant, (-1, -1), 4).eval(), torch.rand(edges[key].size(1), dtype=F64)
    with takes(FUSED):
        got = pyg.HeteroConv({key: conv})(x, edges, edge_weight_dict={key: weight})["item"]
    torch.testing.assert_close(got, conv((x["user"], x["item"]), edges[key], None, weight))


def test_layer_scores_nodes_for_pooling():
    x, edge_index = simple_graph()
    ours, theirs = from_both(lambda library: pyg.SAGPooling(5, GNN=library.SAGEConv))
    with takes(FUSED):
        torch.testing.assert_close(ours(x, edge_index), theirs(x, edge_index))
