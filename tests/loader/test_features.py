import tracemalloc

import numpy as np
import pytest
import torch
from torch_geometric.data import Data

from pyg_sage_ext import LinkNeighborLoader, NeighborLoader
from tests.loader.graphs import WRITES, first, random_graph, typed_graph

LAYOUTS = [torch.sparse_csr, torch.sparse_coo, torch.sparse_csc]


@pytest.mark.parametrize("loader", [NeighborLoader, LinkNeighborLoader])
def test_without_features_a_batch_has_everything_but_x(loader):
    data = random_graph()
    full, bare = (first(loader(data, [-1], fetch_features=fetch)) for fetch in (True, False))
    assert set(full.keys()) - set(bare.keys()) == {"x"}
    assert bare.x is None
    assert bare.num_nodes == len(full.x)
    assert torch.equal(bare.y, full.y)
    assert data.x.shape == (40, 3)


def test_without_features_no_node_type_has_x():
    batch = first(LinkNeighborLoader(typed_graph(), [2], WRITES, fetch_features=False))
    assert [("x" in store, "time" in store) for store in batch.node_stores] == [(False, True)] * 2


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("workers", [0, 1])
def test_sparse_features_keep_their_layout_and_values(layout, workers):
    data = random_graph()
    dense = data.x.relu()
    data.x = dense.to_sparse(layout=layout)
    for batch in NeighborLoader(data, [2], batch_size=20, disjoint=True, num_workers=workers):
        assert batch.x.layout == layout
        assert torch.equal(batch.x.to_dense(), dense[batch.n_id])


def test_sparse_features_too_wide_to_be_dense_are_fetched():
    data, width = typed_graph(), 10**12
    ones = torch.stack([torch.arange(20), width - 1 - torch.arange(20)])
    data["author"].x = torch.sparse_coo_tensor(ones, torch.ones(20), (20, width))
    batch = first(NeighborLoader(data, [2], "paper", batch_size=8))["author"]
    assert torch.equal(batch.x.coalesce().indices()[1], width - 1 - batch.n_id)


@pytest.mark.parametrize(
    ("pointers", "columns", "message"),
    [([0, 2, 1], [0, 1], "pointers"), ([0, 1, 9], [0, 1], "pointers"), ([0, 1, 2], [0, 5], "is 5")],
)
def test_a_malformed_sparse_matrix_is_refused(pointers, columns, message):
    x = torch.sparse_csr_tensor(pointers, columns, [1.0, 1.0], (2, 3), check_invariants=False)
    with pytest.raises((ValueError, IndexError), match=message):
        NeighborLoader(Data(x=x), [1])


@pytest.mark.parametrize("loader", [NeighborLoader, LinkNeighborLoader])
def test_a_list_with_an_entry_per_node_or_edge_is_cut_and_another_is_kept(loader):
    data = random_graph()
    data.names, data.notes = [f"n{i}" for i in range(40)], tuple(f"e{i}" for i in range(150))
    data.classes = ["a", "b"]
    batch = first(loader(data, [3], batch_size=4))
    assert batch.names == [f"n{i}" for i in batch.n_id]
    assert batch.notes == [f"e{i}" for i in batch.e_id] != []
    assert (batch.classes, len(data.names)) == (["a", "b"], 40)


def test_lists_are_cut_for_each_type():
    data = typed_graph()
    data["author"].names, data[WRITES].notes, data.title = list(range(20)), list(range(60)), ["t"]
    batch = first(NeighborLoader(data, [3], "paper", batch_size=4))
    assert batch["author"].names == batch["author"].n_id.tolist() != []
    assert (batch[WRITES].notes, batch.title) == (batch[WRITES].e_id.tolist(), ["t"])


def test_gradients_reach_trainable_features():
    data = random_graph()
    data.x.requires_grad_()
    batch = first(NeighborLoader(data, [2], batch_size=4))
    batch.x.sum().backward()
    assert torch.equal(data.x.grad[:, 0], batch.n_id.bincount(minlength=40).float())


def test_changes_to_the_loaders_data_show_in_the_next_batch():
    loader = NeighborLoader(random_graph(), [2], batch_size=4)
    for x in torch.randn(40, 5), torch.eye(40).to_sparse(), 2 * torch.eye(40).to_sparse():
        loader.data.x = x
        batch = first(loader)
        assert torch.equal(batch.x.to_dense(), x.to_dense()[batch.n_id])
    del loader.data.x
    assert first(loader).x is None


def test_features_along_another_axis_are_cut_as_pyg_cuts_them():
    class Columns(Data):
        def __cat_dim__(self, key, value, *args, **kwargs):
            return 1 if key == "x" else super().__cat_dim__(key, value, *args, **kwargs)

    x = torch.randn(3, 3)
    assert torch.equal(first(NeighborLoader(Columns(x=x), [], [2])).x, x[:, 2:])


@pytest.mark.parametrize("order", ["C", "F"])
def test_only_a_batchs_rows_of_a_mapped_array_are_read(tmp_path, order):
    data, path = random_graph(4000, 8000), tmp_path / "x.npy"
    np.save(path, torch.randn(4000, 512).numpy().astype(np.float16, order=order))
    data.x = np.load(path, mmap_mode="r")
    loader = NeighborLoader(data, [2], batch_size=8)
    batch, peak = traced(lambda: first(loader))
    assert np.array_equal(batch.x.numpy(), data.x[batch.n_id.numpy()])
    assert peak < data.x.nbytes / 10


def traced(call):
    """The result of `call`, and the most that Python and NumPy allocated for it."""
    call()
    tracemalloc.start()
    try:
        return call(), tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@pytest.mark.filterwarnings("ignore:Unable to accurately infer")
@pytest.mark.parametrize(
    "options",
    [{}, {"disjoint": True}, {"weight_attr": "edge_weight"}, {"subgraph_type": "induced"}],
    ids=str,
)
def test_no_step_of_a_batch_touches_the_whole_graph(options):
    size = 300_000
    nodes = torch.arange(size)
    edges = torch.stack([nodes.roll(1), nodes]).repeat(1, 2)
    data = Data(edge_index=edges, edge_weight=torch.ones(2 * size))
    loader = NeighborLoader(data, [1, 1], batch_size=8, **options)
    assert traced(lambda: first(loader))[1] < size / 4
    with torch.profiler.profile(record_shapes=True) as profile:
        first(loader)
    whole = {
        event.name
        for event in profile.events()
        if any(isinstance(n, int) and n >= size for shape in event.input_shapes for n in shape)
    }
    free = {"as_strided", "detach", "resolve_conj", "resolve_neg", "to"}
    assert {name.removeprefix("aten::") for name in whole} - free == {"index", "index_select"}
