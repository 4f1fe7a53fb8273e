"""Bad input is an exception that names its cause, before any kernel or large allocation."""

import random

import pytest
import torch
import torch_geometric.loader as pyg
from torch_geometric.data import Data

from pyg_sage_ext import NeighborLoader, NeighborSampler
from pyg_sage_ext.sampling import limits
from tests.loader.graphs import CITES, WRITES, first, plain, random_graph, typed_graph

REFUSED = (ValueError, IndexError)


@pytest.mark.parametrize("seed", [5, -1, 10**15])
def test_a_seed_outside_the_graph_is_named(seed):
    data = Data(edge_index=torch.tensor([[0, 1], [2, 2]]), num_nodes=5)
    seeds, message = torch.tensor([4, seed]), f"seed at position 1 is {seed}, .* 0 to 4"
    with pytest.raises(IndexError, match=message):
        NeighborLoader(data, [2], seeds)
    with pytest.raises(IndexError, match=message):
        first(pyg.NodeLoader(data, NeighborSampler(data, [2]), seeds, batch_size=2))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"num_neighbors": [10**9], "replace": True}, "fan-out 1000000000, but the limit"),
        ({"num_neighbors": [-2]}, "fan-out -2"),
        ({"num_neighbors": [2.5]}, "integer fan-out"),
        ({"num_neighbors": 5}, "list"),
        ({"num_neighbors": {CITES: [2]}}, "list"),
        ({"input_nodes": torch.tensor([0.0, 1.0])}, "integer"),
        ({"input_nodes": [0.5]}, "integer"),
        ({"input_nodes": torch.zeros(2, 2).long()}, r"shape \[2, 2\]"),
        ({"input_nodes": torch.ones(40, 2).bool()}, r"shape \[40, 2\]"),
        ({"input_nodes": 3}, r"shape \[\]"),
        ({"input_nodes": "paper"}, "homogeneous"),
        ({"input_nodes": ("paper", torch.arange(2))}, "homogeneous"),
        ({"subgraph_type": "all"}, "'all'"),
        ({"subgraph_type": "induced", "disjoint": True}, "'disjoint' sampling not supported"),
        ({"subgraph_type": "induced", "resample": True}, "resample"),
        ({"transform_sampler_output": print, "resample": True}, "resample"),
        ({"temporal_strategy": "first"}, "'first'"),
        ({"temporal_strategy": "last"}, "needs time_attr"),
        ({"temporal_strategy": "last", "time_attr": "time", "weight_attr": "edge_weight"}, "Drop"),
        ({"time_attr": "when"}, "'when' is neither"),
        ({"time_attr": "x"}, "must hold 40 real numbers"),
        ({"time_attr": "edge_time"}, "needs input_time"),
        ({"time_attr": "time", "input_time": torch.arange(3)}, "must hold 40"),
        ({"time_attr": "time", "input_time": torch.full((40,), torch.nan)}, "nan at position 0"),
        ({"input_time": torch.arange(40)}, "conflicting"),
        ({"weight_attr": "y"}, "must hold 150"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_an_option_that_cannot_be_honoured_is_refused_at_once(options, message):
    with pytest.raises(REFUSED, match=message):
        NeighborLoader(random_graph(), **{"num_neighbors": [2], **options})


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"input_nodes": None}, "needs input_nodes"),
        ({"input_nodes": torch.arange(2)}, "needs input_nodes"),
        ({"input_nodes": "venue"}, "'venue'"),
        ({"input_nodes": ("venue", torch.arange(2))}, "'venue'"),
        ({"input_nodes": ("author", [20])}, "is 20, but the type 'author' has 20"),
        ({"num_neighbors": {WRITES: [2]}}, "Missing number of neighbors"),
        ({"resample": True}, "homogeneous"),
    ],
)
def test_so_is_one_on_a_graph_with_types(options, message):
    with pytest.raises(REFUSED, match=message):
        NeighborLoader(typed_graph(), **{"num_neighbors": [2], "input_nodes": "paper", **options})


def test_a_missing_weight_attribute_is_refused():
    with pytest.raises(KeyError, match="'strength'"):
        NeighborLoader(random_graph(), [2], weight_attr="strength")


@pytest.mark.parametrize("weight", [-1.0, torch.inf, torch.nan])
def test_a_weight_that_is_no_share_is_named(weight):
    data = random_graph()
    data.edge_weight[17] = weight
    with pytest.raises(ValueError, match=f"{weight} at position 17"):
        NeighborLoader(data, [2], weight_attr="edge_weight")


@pytest.mark.parametrize(
    ("edges", "message"),
    [
        (torch.zeros(2, 3), "integer"),
        (torch.zeros(3, 2).long(), r"shape \[3, 2\]"),
        (torch.zeros(4).long(), r"shape \[4\]"),
        (torch.tensor([[0, 1], [2, 3]]), r"edge_index\[1, 1\] is 3"),
        (torch.tensor([[0, -1], [2, 2]]), r"edge_index\[0, 1\] is -1"),
        (torch.tensor([[2**32], [0]]), "is 4294967296"),
    ],
)
def test_malformed_edges_are_named(edges, message):
    with pytest.raises(REFUSED, match=message):
        NeighborLoader(Data(edge_index=edges, num_nodes=3), [2])


@pytest.mark.filterwarnings("ignore:Unable to accurately infer")
def test_an_absurd_node_id_is_not_taken_for_the_size_of_the_graph():
    with pytest.raises(ValueError, match=f"{10**15 + 1} nodes"):
        NeighborLoader(Data(edge_index=torch.tensor([[0], [10**15]])), [2])


def test_a_huge_fanout_without_replacement_takes_every_neighbour():
    data = random_graph()
    huge, every = (first(NeighborLoader(data, [k], batch_size=9)) for k in (10**30, -1))
    assert plain(huge) == plain(every)


def test_a_batch_that_cannot_fit_is_refused_and_the_sampler_goes_on():
    data = random_graph(400, 4000)
    loader = NeighborLoader(data, [-1], batch_size=100, replace=True)
    before = plain(first(loader))
    loader.node_sampler.num_neighbors = [-1, limits.MAX_FANOUT]
    with pytest.raises(ValueError, match=r"A batch would hold \d{10} edges"):
        first(loader)
    loader.node_sampler.num_neighbors = [-1]
    assert plain(first(loader)) == before


def test_edge_positions_spoiled_by_a_transform_are_refused():
    def spoil(out):
        out.edge += 10**9
        return out

    with pytest.raises(IndexError, match="sampled edge 0"):
        first(NeighborLoader(random_graph(), [2], batch_size=9, transform_sampler_output=spoil))


def test_random_small_inputs_give_a_true_subgraph_or_an_index_error():
    """Most telling under NUMBA_BOUNDSCHECK=1, where a stray access in a kernel raises."""
    dice = random.Random(0)
    for _ in range(400):
        size, count = dice.randint(1, 9), dice.choice([0, 1, 2, 30, 200])
        dtype = dice.choice([torch.int32, torch.int64])
        edges, seeds = torch.randint(size, (2, count), dtype=dtype), torch.randint(size, (5,))
        data = Data(edge_index=edges, edge_weight=torch.randint(3, (count,)), num_nodes=size)
        data.edge_time = torch.randint(3, (count,))
        options = dice.choice(
            [
                {"resample": dice.random() < 0.5},
                {"disjoint": True},
                {"subgraph_type": "induced"},
                {"time_attr": "edge_time", "input_time": torch.randint(-1, 4, (5,))},
            ]
        )
        options.update(replace=dice.random() < 0.5, weight_attr=dice.choice([None, "edge_weight"]))
        fanouts = dice.choices([-1, 0, 1, 3, 40], k=dice.randint(0, 3))

        spoiled = dice.choice([edges, seeds]).view(-1)
        if len(spoiled) and dice.random() < 0.3:
            limit = torch.iinfo(spoiled.dtype)
            bad = spoiled[dice.randrange(len(spoiled))] = dice.choice(
                [-1, size, limit.min, limit.max]
            )
            with pytest.raises(IndexError, match=f"is {bad}, but the graph has {size}"):
                NeighborLoader(data, fanouts, seeds, **options)
            continue
        batch = first(NeighborLoader(data, fanouts, seeds, batch_size=5, **options))
        assert batch.n_id[:5].tolist() == seeds.tolist()
        assert torch.equal(batch.n_id[batch.edge_index], edges[:, batch.e_id])
