"""Graphs in a `FeatureStore` and a `GraphStore` give the batches that they give in memory."""

import pytest
import torch
from torch_geometric.testing import MyFeatureStore, MyGraphStore

from pyg_sage_ext import LinkNeighborLoader, NeighborLoader
from tests.loader.graphs import WRITES, first, random_graph, typed_graph


def stored(data, layout="coo"):
    """The stores for `data`, whose edges are first put in the order that `layout` has."""
    features, graph = MyFeatureStore(), MyGraphStore()
    for store in data.node_stores:
        for name in "x", "time":
            features.put_tensor(store[name], group_name=store._key, attr_name=name, index=None)
    for store in data.edge_stores:
        ends, axis = list(store.edge_index), int(layout == "csc")
        if layout != "coo":
            store.edge_index = store.edge_index[:, ends[axis].argsort()]
            ends = list(store.edge_index)
            ends[axis] = torch.searchsorted(ends[axis], torch.arange(store.size(axis) + 1))
        graph.put_edge_index(tuple(ends), edge_type=store._key, layout=layout, size=store.size())
    return features, graph


def assert_same_draws(loader, data, stores, *inputs, **options):
    batches = []
    for source in data, stores:
        torch.manual_seed(1)
        batches.append(first(loader(source, [3, 2], *inputs, batch_size=6, **options)).to_dict())
    flat = [b if "x" in b else {(t, k): v for t in b for k, v in b[t].items()} for b in batches]
    tensors = [key for key, value in flat[1].items() if torch.is_tensor(value)]
    assert len(tensors) >= 5
    for key in tensors:
        assert torch.equal(flat[0][key], flat[1][key]), key


@pytest.mark.parametrize("layout", ["coo", "csr", "csc"])
@pytest.mark.parametrize("options", [{}, {"time_attr": "time"}], ids=str)
def test_every_layout_gives_the_same_node_batches(layout, options):
    for data, seeds in (random_graph(), torch.arange(6)), (typed_graph(), "paper"):
        assert_same_draws(NeighborLoader, data, stored(data, layout), seeds, **options)


def test_stores_give_the_same_link_batches():
    data = typed_graph()
    assert_same_draws(LinkNeighborLoader, data, stored(data), WRITES, neg_sampling="binary")


def test_a_type_without_seeds_stands_for_all_its_nodes():
    assert len(NeighborLoader(stored(typed_graph()), [2], ("author", None))) == 20


def test_edge_times_in_a_store_need_no_sorting():
    data = typed_graph()
    features, graph = stored(data)
    for name, store in data.edge_items():
        features.put_tensor(store.edge_time, group_name=name, attr_name="edge_time", index=None)
    options = {"time_attr": "edge_time", "input_time": torch.full((30,), 5)}
    assert_same_draws(NeighborLoader, data, (features, graph), "paper", **options)


def test_without_features_the_store_is_asked_for_all_but_x():
    batch = first(NeighborLoader(stored(typed_graph()), [2], "paper", fetch_features=False))
    assert [("x" in store, "time" in store) for store in batch.node_stores] == [(False, True)] * 2


def test_weights_in_a_store_are_refused_as_in_pyg():
    with pytest.raises(NotImplementedError, match="weight_attr"):
        NeighborLoader(stored(typed_graph()), [2], "paper", weight_attr="edge_weight")


@pytest.mark.parametrize("pointers", [[0, 2, 1, 2], [0, 1, 1, 9], [1, 1, 2, 2], [0, 10**15, 1, 2]])
@pytest.mark.parametrize("layout", ["csr", "csc"])
def test_malformed_pointers_in_a_store_are_refused(layout, pointers):
    graph, parts = MyGraphStore(), (torch.tensor(pointers), torch.tensor([0, 1]))
    parts = parts if layout == "csr" else parts[::-1]
    graph.put_edge_index(parts, edge_type=None, layout=layout, size=(3, 3))
    with pytest.raises(ValueError, match="pointers"):
        NeighborLoader((MyFeatureStore(), graph), [2], torch.arange(3))
