import pytest
import torch
from torch_geometric.data import Data

from pyg_sage_ext.graph.features import Features
from pyg_sage_ext.graph.graph import EdgeTable, Graph, NodeTable
from pyg_sage_ext.graph.neighbor_table import neighbor_table
from pyg_sage_ext.graph.scaling import scaling
from tests.train.helpers import changed, quick_fit, same_weights, small_graph, weights


def test_scaling_survives_a_huge_offset_and_a_constant_column():
    x = torch.tensor([[1e7 - 1, 5], [1e7 + 1, 5], [0, 0]])
    mean, scale, _ = scaling(Features(x), torch.arange(2), always=False)
    assert (mean.tolist(), scale.tolist()) == ([1e7, 5], [1, 1])


@pytest.mark.parametrize("factor", [1e-4, 1e4])
def test_features_far_from_unit_size_are_standardized_unasked(factor):
    data = small_graph()
    plain = quick_fit(data, epochs=20)
    far = quick_fit(changed(data, x=(data.x + 10) * factor), epochs=20)
    assert "scale" not in weights(plain) and "scale" in weights(far)
    assert far.report["test"] == pytest.approx(plain.report["test"], abs=0.07)


@pytest.mark.parametrize("layout", [torch.sparse_csr, torch.sparse_coo])
def test_sparse_features_train_as_their_dense_copy(layout):
    data = small_graph()
    data.x = data.x.relu()
    options = {"dropout": 0.0, "baselines": True}
    sparse = quick_fit(changed(data, x=data.x.to_sparse(layout=layout)), **options)
    torch.testing.assert_close(weights(sparse), weights(quick_fit(data, **options)))
    assert sparse.report["baselines"]["features"] > 0.5


def test_sparse_features_stay_sparse_when_standardized():
    features = Features.of(torch.tensor([[0.0, 300], [8, 0], [0, 0], [0, 400]]).to_sparse())
    rows = features.scaled(*scaling(features, torch.arange(4), False)).rows(torch.tensor([1, 3]))
    assert rows.layout == torch.sparse_csr
    torch.testing.assert_close(rows.to_dense(), torch.tensor([[1, 0], [0, 400 / 125_000**0.5]]))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64, torch.int8])
def test_features_of_any_type_train_as_their_float32_copy(dtype):
    data = small_graph()
    data.x = data.x.round()
    other = quick_fit(changed(data, x=data.x.to(dtype)))
    torch.testing.assert_close(weights(other), weights(quick_fit(data)))


def _hubs_and_leaves(num_nodes):
    """A graph without features in which a node's class is whether it is a hub."""
    hub = torch.arange(num_nodes) % 10 == 0
    leaves = (~hub).nonzero().view(-1)
    edges = torch.stack([leaves, leaves // 10 * 10])
    return Data(edge_index=torch.cat([edges, edges.flip(0)], 1), y=hub.long())


def test_degree_features_carry_over_to_a_new_graph():
    trained, new = quick_fit(_hubs_and_leaves(200), epochs=40), _hubs_and_leaves(50)
    assert trained.predict(new).labels == new.y.tolist()


def test_a_node_table_learns_what_degrees_cannot():
    data = small_graph(x=None)
    table = quick_fit(data, node_table=16, epochs=60)
    assert table.report["test"] > 0.8 > 0.6 > quick_fit(data, epochs=60).report["test"]
    assert same_weights(table, quick_fit(data, node_table=16, epochs=60))


def test_a_node_table_follows_ids_and_refuses_new_nodes():
    data = small_graph(x=None, node_ids=[f"n{i}" for i in range(240)])
    trained = quick_fit(data, node_table=4)
    reverse = changed(data, edge_index=239 - data.edge_index, node_ids=data.node_ids[::-1])
    torch.testing.assert_close(trained.embed(reverse), trained.embed(data).flip(0))
    with pytest.raises(ValueError, match="'new' is new to the model"):
        trained.embed(changed(data, node_ids=["new", *data.node_ids[1:]]))
    with pytest.raises(ValueError, match="100 nodes, not 240"):
        trained.embed(small_graph(100, x=None))


def test_a_neighbour_table_cuts_long_lists_and_fills_short_ones():
    edges = torch.tensor([[*range(3, 13), 3, 4], [0] * 10 + [1] * 2])
    table = neighbor_table(
        Graph({None: NodeTable(13)}, {None: EdgeTable(edges, edges[0].float())}), 8, key=0
    )
    (source, target), weight = table.edges[None].index, table.edges[None].weight
    assert table.degree()[:3].tolist() == [8, 8, 0]
    assert len(source[target == 0].unique()) == 8
    assert source[target == 1].unique().tolist() == [3, 4]
    assert torch.equal(weight, source.float())
