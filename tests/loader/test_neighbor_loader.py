import copy
import inspect
import pickle
import pkgutil
import warnings

import numpy as np
import pytest
import torch
import torch_geometric.loader as pyg
import torch_geometric.sampler
from torch_geometric import EdgeIndex
from torch_geometric.data import Data, HeteroData
from torch_geometric.sampler import NodeSamplerInput, NumNeighbors

from pyg_sage_ext import LinkNeighborLoader, NeighborLoader, NeighborSampler
from pyg_sage_ext.loader.epochs import Ticket
from tests.loader.graphs import (
    CITES,
    WRITES,
    WRITTEN,
    first,
    plain,
    random_graph,
    three_nodes,
    typed_graph,
)


@pytest.mark.parametrize(
    ("ours", "theirs", "added"),
    [
        (NeighborLoader, pyg.NeighborLoader, ["fetch_features", "resample"]),
        (LinkNeighborLoader, pyg.LinkNeighborLoader, ["fetch_features", "exclude_links"]),
        (NeighborSampler, torch_geometric.sampler.NeighborSampler, []),
    ],
)
def test_classes_take_pygs_arguments_and_add_only_keywords(ours, theirs, added):
    mine, pygs = (inspect.signature(cls.__init__).parameters.values() for cls in (ours, theirs))
    assert issubclass(ours, theirs)
    assert [p.name for p in mine if p.kind == p.KEYWORD_ONLY] == added
    shared = [(p.name, p.default) for p in mine if p.kind != p.KEYWORD_ONLY]
    assert shared == [(p.name, p.default) for p in pygs]


def test_a_full_neighbourhood_needs_no_add_on_and_gives_no_warning():
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        batch = first(NeighborLoader(three_nodes(), [-1], torch.tensor([2])))
    assert batch.n_id.tolist() == [2, 0, 1]
    assert batch.x.tolist() == [[10], [1], [3]]
    assert batch.edge_index.tolist() == [[1, 2], [0, 0]]
    assert batch.e_id.tolist() == [0, 1]
    assert (batch.num_sampled_nodes, batch.num_sampled_edges) == ([1, 2], [2])
    assert (batch.batch_size, batch.input_id.tolist()) == (1, [0])
    assert "num_nodes" not in batch


@pytest.mark.parametrize("edges", [torch.tensor([[0, 1], [2, 2]]), torch.empty(2, 0).long(), None])
def test_an_isolated_seed_is_one_node_and_no_edges(edges):
    batch = first(NeighborLoader(Data(edge_index=edges, num_nodes=5), [3, 3], torch.tensor([4])))
    assert (batch.n_id.tolist(), batch.num_nodes, batch.num_edges) == ([4], 1, 0)
    assert batch.num_sampled_nodes == [1, 0, 0]


@pytest.mark.parametrize("form", [torch.tensor, np.array, list, tuple])
@pytest.mark.parametrize("seeds", [[0, 2], [True, False, True]])
def test_seeds_are_ids_or_a_mask_in_any_container(form, seeds):
    batch = first(NeighborLoader(three_nodes(), [], form(seeds), batch_size=3))
    assert batch.n_id.tolist() == [0, 2]
    assert batch.input_id.tolist() == ([0, 1] if len(seeds) == 2 else [0, 2])


@pytest.mark.parametrize(
    "seeds", [np.array([0, 2], np.uint32), [0.0, 2.0], range(0, 3, 2)], ids=str
)
def test_seeds_that_pyg_casts_to_ids_are_cast(seeds):
    assert first(NeighborLoader(three_nodes(), [], seeds, batch_size=3)).n_id.tolist() == [0, 2]


@pytest.mark.parametrize("fanouts", [(1, 2), np.array([1, 2]), torch.tensor([1, 2]), range(1, 3)])
def test_fanouts_come_in_any_sequence(fanouts):
    assert first(NeighborLoader(three_nodes(), fanouts, [2])).num_sampled_edges == [1, 0]


def test_no_seeds_give_no_batches():
    assert list(NeighborLoader(three_nodes(), [1], [])) == []


def test_an_epoch_holds_each_seed_once_in_the_order_that_pyg_shuffles():
    data = random_graph()
    ours = NeighborLoader(data, [2], batch_size=16, shuffle=True)
    theirs = pyg.NodeLoader(data, NeighborSampler(data, [2]), batch_size=16, shuffle=True)
    orders = []
    for loader in ours, theirs:
        torch.manual_seed(3)
        orders.append(torch.cat([batch.n_id[: batch.batch_size] for batch in loader]).tolist())
    assert orders[0] == orders[1] != sorted(orders[0]) == list(range(40))
    assert (len(ours), repr(ours)) == (3, "NeighborLoader()")


def test_samplers_of_indices_and_direct_calls_work():
    data = random_graph()
    loader = NeighborLoader(data, [], batch_sampler=[[3, 1], [2]])
    assert [batch.n_id.tolist() for batch in loader] == [[3, 1], [2]]
    assert loader([5, 4]).n_id.tolist() == [5, 4]
    assert list(loader.dataset) == list(range(40))
    loader = NeighborLoader(data, [], sampler=[9, 8, 7], batch_size=2, drop_last=True)
    assert [batch.n_id.tolist() for batch in loader] == [[9, 8]]


def test_a_subclass_collates_a_plain_list_of_indices():
    class Listing(NeighborLoader):
        def collate_fn(self, index):
            return index, super().collate_fn(index).n_id.tolist()

    loader = Listing(random_graph(), [], batch_sampler=[torch.tensor([3, 1])])
    assert first(loader) == ([3, 1], [3, 1])


def test_pygs_zip_loader_joins_two_of_ours():
    data = random_graph()
    parts = [NeighborLoader(data, [2], torch.arange(start, start + 4)) for start in (0, 10)]
    one, other = first(pyg.ZipLoader(parts, batch_size=2))
    assert (one.n_id[:2].tolist(), other.n_id[:2].tolist()) == ([0, 1], [10, 11])


def test_a_users_own_ids_are_kept_and_the_true_rows_travel_beside_them():
    data = three_nodes()
    data.n_id, data.e_id = torch.tensor([70, 71, 72]), torch.tensor([80, 81])
    batch = first(NeighborLoader(data, [-1, 2], [2]))
    assert (batch.n_id.tolist(), batch.e_id.tolist()) == ([72, 70, 71], [80, 81])
    for same in batch, batch.clone(), pickle.loads(pickle.dumps(batch)):
        rows, hops, blocks, _ = same._sample
        assert (rows.tolist(), hops, blocks) == ([2, 0, 1], 2, None)


@pytest.mark.parametrize("wrap", [torch.Tensor.int, EdgeIndex, lambda e: e.T.contiguous().T])
def test_any_form_of_edge_index_gives_the_same_draws(wrap):
    data, batches = random_graph(), []
    for edges in data.edge_index, wrap(data.edge_index):
        data.edge_index = edges
        torch.manual_seed(1)
        batch = first(NeighborLoader(data, [2, 2], batch_size=4))
        assert batch.edge_index.dtype == batch.n_id.dtype == edges.dtype
        batches.append([batch[key].tolist() for key in ("n_id", "e_id", "edge_index", "x")])
    assert batches[0] == batches[1]


def test_a_sparse_tensor_adjacency_comes_back_with_its_values():
    sparse = pytest.importorskip("torch_sparse")
    dense = torch.rand(9, 9) * (torch.rand(9, 9) < 0.3)
    data = Data(adj_t=sparse.SparseTensor.from_dense(dense), time=torch.randperm(9), num_nodes=9)
    for options in {}, {"time_attr": "time", "input_time": torch.tensor([9])}:
        batch = first(NeighborLoader(data, [-1], [4], **options))
        assert torch.equal(batch.adj_t.to_dense()[0], dense[4, batch.n_id])


def test_a_wrong_claim_of_sorted_edges_does_no_harm():
    data = random_graph()
    batches = [first(NeighborLoader(data, [-1], is_sorted=claim)) for claim in (False, True)]
    assert plain(batches[0]) == plain(batches[1])


def test_the_graph_is_kept_in_32_bits_and_apart_from_the_users_edges():
    data = three_nodes()
    loader = NeighborLoader(data, [-1], [2])
    data.edge_index.fill_(10**9)
    assert first(loader).n_id.tolist() == [2, 0, 1]
    relation = NeighborSampler(random_graph(), [1])._graph.relations[None]
    assert relation.col.dtype == relation.edge_id.dtype == torch.int32


def test_both_transforms_run_once_and_in_order():
    calls = []

    def on_output(out):
        calls.append(type(out).__name__)
        return out

    def on_batch(batch):
        calls.append(batch.x.tolist())
        return "done"

    options = {"transform": on_batch, "transform_sampler_output": on_output}
    assert first(NeighborLoader(three_nodes(), [-1], [2], **options)) == "done"
    assert calls == ["SamplerOutput", [[10], [1], [3]]]


def test_options_changed_on_the_sampler_apply_to_the_next_batch():
    loader = NeighborLoader(three_nodes(), [1], [2])
    loader.node_sampler.num_neighbors, loader.node_sampler.replace = [5], True
    assert first(loader).num_edges == 5


@pytest.mark.parametrize("typed", [False, True])
def test_weights_assigned_to_the_sampler_apply_to_the_next_batch(typed):
    data = three_nodes().to_heterogeneous() if typed else three_nodes()
    loader = NeighborLoader(data, [8], ("0", [2]) if typed else [2], replace=True)

    def drawn(weight):
        loader.node_sampler.edge_weight = {"0__0__0": weight} if typed and weight else weight
        return set(first(loader).edge_stores[0].e_id.tolist())

    assert [drawn(weight) for weight in ([0, 1], [1, 0], None)] == [{1}, {0}, {0, 1}]
    with pytest.raises(ValueError, match="must hold 2"):
        drawn([1])


def test_a_saved_batch_loads_once_pygs_classes_are_allowed(tmp_path):
    batch = first(NeighborLoader(three_nodes(), [-1], [2]))
    torch.save(batch, tmp_path / "batch")
    names = torch.serialization.get_unsafe_globals_in_checkpoint(tmp_path / "batch")
    assert all(name.startswith("torch_geometric.") for name in names)
    with torch.serialization.safe_globals([pkgutil.resolve_name(name) for name in names]):
        assert plain(torch.load(tmp_path / "batch")) == plain(batch)


def test_a_copied_or_pickled_loader_gives_the_same_batches():
    loader, epochs = NeighborLoader(random_graph(), [2, 2], batch_size=16, shuffle=True), []
    list(loader)
    for same in loader, copy.deepcopy(loader), pickle.loads(pickle.dumps(loader)):
        torch.manual_seed(1)
        epochs.append([plain(batch) for batch in same])
    assert epochs[0] == epochs[1] == epochs[2]


def test_the_deprecated_directed_flag_means_induced():
    with pytest.warns(UserWarning, match="deprecated"):
        loader = NeighborLoader(three_nodes(), [], [0, 2], batch_size=2, directed=False)
    assert first(loader).edge_index.tolist() == [[0], [1]]


def test_a_given_sampler_is_used_unless_an_argument_contradicts_it():
    data = random_graph()
    sampler = NeighborSampler(data, [3], replace=True)
    for agreed in {"num_neighbors": None}, {"num_neighbors": (3,), "replace": True}:
        assert NeighborLoader(data, neighbor_sampler=sampler, **agreed).node_sampler is sampler
    for name, value in [
        ("num_neighbors", [4]),
        ("disjoint", True),
        ("subgraph_type", "induced"),
        ("time_attr", "time"),
        ("weight_attr", "edge_weight"),
    ]:
        with pytest.raises(ValueError, match=f"{name} is .* neighbor_sampler"):
            NeighborLoader(data, neighbor_sampler=sampler, **{"num_neighbors": [3], name: value})


def test_a_users_own_sampler_is_served_too():
    class Loops(torch_geometric.sampler.BaseSampler):
        def sample_from_nodes(self, index):
            rows, metadata = torch.arange(len(index.node)), (index.input_id, None)
            out = index.node, rows, rows, None
            return torch_geometric.sampler.SamplerOutput(*out, metadata=metadata)

        def sample_from_edges(self, index, neg_sampling=None):
            raise NotImplementedError

    batch = first(NeighborLoader(three_nodes(), None, [2], neighbor_sampler=Loops()))
    assert (batch.x.tolist(), batch.edge_index.tolist()) == ([[10]], [[0], [0]])


def test_each_edge_type_has_its_own_fanouts_or_the_default():
    fanouts = NumNeighbors({CITES: [0, 0], WRITES: [3, 0]}, default=[0, 2])
    data = typed_graph()
    seed = data[WRITES].edge_index[1, :1]
    batch = first(NeighborLoader(data, fanouts, ("paper", seed), replace=True))
    assert batch[CITES].num_sampled_edges == [0, 0]
    assert batch[WRITES].num_sampled_edges == [3, 0]
    assert batch[WRITTEN].num_sampled_edges == [0, 2 * batch["author"].num_nodes]


def test_a_type_without_times_is_always_early_enough():
    data = typed_graph()
    del data["author"].time
    early = torch.full((30,), -1)
    batch = first(NeighborLoader(data, [-1], "paper", early, time_attr="time", batch_size=30))
    assert (batch[WRITES].num_edges, batch[CITES].num_edges) == (60, 0)


def test_a_seed_without_a_given_time_uses_its_own_even_a_fractional_one():
    data = three_nodes()
    data.time = torch.tensor([0.25, 0.75, 0.5])
    assert first(NeighborLoader(data, [-1], [2], time_attr="time")).n_id.tolist() == [2, 0]


def test_types_that_are_empty_or_out_of_reach_stay_in_the_batch():
    data = HeteroData(paper={"x": torch.ones(2, 1)}, author={"x": torch.ones(0, 4)})
    data["venue"].num_nodes = 3
    data[WRITES].edge_index = torch.empty(2, 0, dtype=torch.int64)
    batch = first(NeighborLoader(data, [2], "paper"))
    assert batch["venue"].num_nodes == 0
    assert (batch["author"].x.shape, batch[WRITES].edge_index.shape) == ((0, 4), (2, 0))


def test_backward_sampling_follows_outgoing_edges_and_keeps_their_direction():
    data = typed_graph()
    fanouts = {CITES: [0], WRITES: [-1], WRITTEN: [0]}
    sampler = NeighborSampler(data, fanouts, sample_direction="backward")
    batch = first(pyg.NodeLoader(data, sampler, "author", batch_size=20))
    author, paper = batch[WRITES].edge_index
    drawn = torch.stack([batch["author"].n_id[author], batch["paper"].n_id[paper]])
    assert torch.equal(drawn, data[WRITES].edge_index[:, batch[WRITES].e_id])
    assert sorted(batch[WRITES].e_id.tolist()) == list(range(60))


def test_the_bare_sampler_follows_torchs_seed():
    sampler, nodes = NeighborSampler(random_graph(), [2, 2]), []
    for seed in 1, 1, 2:
        torch.manual_seed(seed)
        out = sampler.sample_from_nodes(NodeSamplerInput(None, torch.arange(8)))
        nodes.append(out.edge.tolist())
    assert nodes[0] == nodes[1] != nodes[2]


def test_a_keyed_batch_depends_on_its_seeds_and_key_alone():
    loader, seeds = NeighborLoader(random_graph(), [2, 2]), [5, 5, 9]
    state = torch.get_rng_state()
    one, same, other = (plain(loader(Ticket(seeds, key))) for key in (1, 1, 2))
    assert one == same != other
    assert torch.equal(state, torch.get_rng_state())
    assert loader(Ticket([], 1)).num_nodes == 0


@pytest.mark.parametrize("options", [{}, {"replace": True}, {"disjoint": True}], ids=str)
def test_resampling_gives_each_layer_a_block_over_all_nodes_so_far(options):
    data, fanouts = random_graph(200, 1500), [4, 3, 2]
    batch = first(NeighborLoader(data, fanouts, batch_size=6, resample=True, **options))
    degree = data.edge_index[1].bincount(minlength=200)[batch.n_id]
    ids, targets = batch.e_id.split(batch.num_sampled_edges), 6
    for block, fanout, e_id in zip(batch._sample.blocks[::-1], fanouts, ids, strict=True):
        wanted = (degree > 0) * fanout if options.get("replace") else degree.clamp(max=fanout)
        assert torch.equal(block.rowptr.diff(), wanted[:targets])
        assert torch.equal(batch.n_id[block.edge_index()], data.edge_index[:, e_id])
        assert torch.equal(block.weight, data.edge_weight[e_id])
        assert (block.rowptr.dtype, block.col.dtype) == (torch.int64, torch.int32)
        assert block.col.max() < block.num_sources
        targets = block.num_sources
    assert targets == batch.num_nodes


def test_resampling_leaves_a_shared_sampler_as_it_was():
    data = random_graph()
    options = {"num_neighbors": [2], "neighbor_sampler": NeighborSampler(data, [2])}
    assert len(first(NeighborLoader(data, resample=True, **options))._sample.blocks) == 1
    assert first(NeighborLoader(data, **options))._sample.blocks is None
