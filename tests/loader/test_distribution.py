"""Every mode draws with the right probabilities, not merely valid neighbours."""

import itertools
import math
from collections import Counter

import pytest
import torch
import torch_geometric.loader as pyg
from torch_geometric.data import Data, HeteroData
from torch_geometric.testing import MyFeatureStore, MyGraphStore

from pyg_sage_ext import LinkNeighborLoader, NeighborLoader, NeighborSampler
from tests.loader.graphs import WRITES, first, fits, uniform

STARS = 6000


def stars(degree, **per_arm):
    """Centres 0 to STARS - 1, each with leaves of its own, on shuffled edges."""
    edge = torch.randperm(STARS * degree)
    data = Data(num_nodes=STARS * (degree + 1))
    data.edge_index = torch.stack([STARS + edge, edge // degree])
    for name, values in per_arm.items():
        data[name] = torch.tensor(values)[edge % degree]
    return data


def draw(data, fanout, **options):
    centres = torch.arange(STARS)
    return first(NeighborLoader(data, [fanout], centres, batch_size=STARS, **options))


def arms(edges, degree):
    """For each centre, the sorted arms among `edges`, which are in the graph's own ids."""
    drawn = [[] for _ in range(STARS)]
    for leaf, centre in edges.T.tolist():
        if centre < STARS:
            assert (leaf - STARS) // degree == centre
            drawn[centre].append((leaf - STARS) % degree)
    return [tuple(sorted(row)) for row in drawn]


def arms_of(batch, degree):
    return arms(batch.n_id[batch.edge_index], degree)


def subsets(items, size):
    return uniform(itertools.combinations(items, size))


def by_weight(weights, size, replace):
    """The chance of each multiset, when each draw follows the weights that are left."""
    chances = Counter()
    for order in itertools.product(range(len(weights)), repeat=size):
        left, chance = list(weights), 1.0
        for arm in order:
            chance *= left[arm] / sum(left)
            left[arm] *= replace
            if chance == 0:
                break
        chances[tuple(sorted(order))] += chance
    return chances


def test_the_check_rejects_a_slight_bias():
    assert not fits([0] * 3200 + [1] * 2800, uniform([0, 1]))


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"disjoint": True},
        {"resample": True},
        {"subgraph_type": "bidirectional"},
        {"subgraph_type": "induced"},
        {"weight_attr": "edge_weight"},
    ],
    ids=str,
)
def test_each_pair_of_four_neighbours_is_drawn_a_sixth_of_the_time(options):
    batch = draw(stars(4, edge_weight=[2.0] * 4), 2, **options)
    assert fits(arms_of(batch, 4), subsets(range(4), 2))


@pytest.mark.parametrize(("degree", "fanout"), [(2, 1), (3, 2), (7, 1), (7, 3), (7, 6), (12, 10)])
def test_every_subset_is_equally_likely(degree, fanout):
    assert fits(arms_of(draw(stars(degree), fanout), degree), subsets(range(degree), fanout))


@pytest.mark.parametrize("replace", [False, True])
@pytest.mark.parametrize("degree", [257, 70_000])
def test_a_hub_favours_no_neighbour(degree, replace):
    leaves = torch.arange(1, degree + 1)
    data = Data(edge_index=torch.stack([leaves, 0 * leaves]), num_nodes=degree + 1)
    seeds = torch.zeros(degree // 4 + 500, dtype=torch.int64)
    batch = first(NeighborLoader(data, [25], seeds, replace=replace, batch_size=len(seeds)))
    assert fits(batch.e_id.tolist(), uniform(range(degree)))
    assert replace or (batch.e_id.view(-1, 25).sort().values.diff() > 0).all()


@pytest.mark.parametrize(("degree", "fanout"), [(4, 2), (3, 3), (2, 5)])
def test_draws_with_replacement_are_independent_and_always_fill_the_fanout(degree, fanout):
    batch = draw(stars(degree), fanout, replace=True)
    assert fits(arms_of(batch, degree), by_weight([1] * degree, fanout, replace=True))


def test_neighbouring_rows_and_successive_epochs_draw_independently():
    loader = NeighborLoader(stars(3), [1], torch.arange(STARS), batch_size=STARS // 2)
    one, two = (torch.cat([batch.n_id[STARS // 2 :] % 3 for batch in loader]) for _ in range(2))
    pairs = uniform(itertools.product(range(3), repeat=2))
    for left, right in (one[::2], one[1::2]), one.chunk(2), (one, two):
        assert fits(zip(left.tolist(), right.tolist(), strict=True), pairs)


def test_the_second_hop_is_uniform_too():
    data = stars(4)
    seeds = data.num_nodes + torch.arange(STARS)
    data.edge_index = torch.cat([data.edge_index, torch.stack([torch.arange(STARS), seeds])], 1)
    data.num_nodes += STARS
    batch = first(NeighborLoader(data, [1, 2], seeds, batch_size=STARS))
    assert fits(arms_of(batch, 4), subsets(range(4), 2))


def test_weights_1_3_0_give_shares_of_a_quarter_three_quarters_and_none():
    batch = draw(stars(3, edge_weight=[1.0, 3.0, 0.0]), 1, weight_attr="edge_weight")
    assert fits(arms_of(batch, 3), {(0,): 0.25, (1,): 0.75})


@pytest.mark.parametrize("replace", [False, True])
@pytest.mark.parametrize("fanout", [2, 3])
def test_each_weighted_draw_follows_the_weights_that_are_left(fanout, replace):
    weights = [2, 0, 5, 3, 4]
    data = stars(5, edge_weight=weights)
    batch = draw(data, fanout, weight_attr="edge_weight", replace=replace)
    assert fits(arms_of(batch, 5), by_weight(weights, fanout, replace))


@pytest.mark.parametrize("huge", [1e30, 1.7e308])
def test_a_huge_weight_does_not_blur_the_small_ones(huge):
    data = stars(4, arm=[0, 1, 2, 3])
    data.edge_weight = torch.tensor([huge, 1, 3, huge], dtype=torch.float64)[data.arm]
    batch = draw(data, 3, weight_attr="edge_weight")
    assert fits(arms_of(batch, 4), {(0, 1, 3): 0.25, (0, 2, 3): 0.75})


def test_edges_of_weight_zero_only_fill_a_fanout_that_nothing_else_can():
    batch = draw(stars(4, edge_weight=[0.0, 5.0, 0.0, 0.0]), 2, weight_attr="edge_weight")
    assert fits(arms_of(batch, 4), uniform([(0, 1), (1, 2), (1, 3)]))


def timed_stars(level, **per_arm):
    """At time 5, arms 0, 2, 3 and 5 exist; 0 and 5 are the latest of them."""
    data = stars(6, stamp=[5, 9, 1, 2, 6, 4], **per_arm)
    if level == "node":
        data.stamp = data.stamp.new_zeros(data.num_nodes).scatter(0, data.edge_index[0], data.stamp)
    return data, {"time_attr": "stamp", "input_time": torch.full((STARS,), 5)}


@pytest.mark.parametrize("level", ["node", "edge"])
@pytest.mark.parametrize(
    ("options", "chances"),
    [
        ({}, subsets([0, 2, 3, 5], 2)),
        ({"replace": True}, by_weight([1, 0, 1, 1, 0, 1], 2, True)),
        ({"temporal_strategy": "last"}, {(0, 5): 1}),
        ({"temporal_strategy": "last", "replace": True}, by_weight([1, 0, 0, 0, 0, 1], 2, True)),
        ({"weight_attr": "edge_weight"}, by_weight([1, 0, 3, 4, 0, 6], 2, False)),
    ],
)
def test_temporal_draws_are_among_the_edges_no_later_than_the_seed(level, options, chances):
    data, timed = timed_stars(level, edge_weight=[1, 2, 3, 4, 5, 6])
    assert fits(arms_of(draw(data, 2, **timed, **options), 6), chances)


@pytest.mark.parametrize("disjoint", [False, True])
def test_edge_types_draw_their_own_fanouts_independently(disjoint):
    data, edits = HeteroData(), ("author", "edits", "paper")
    data["paper"].num_nodes, data["author"].num_nodes = STARS, STARS * 5
    data[WRITES].edge_index = data[edits].edge_index = stars(4).edge_index
    fanouts = {WRITES: [2], edits: [1]}
    batch = first(NeighborLoader(data, fanouts, "paper", batch_size=STARS, disjoint=disjoint))
    drawn = [arms(data[name].edge_index[:, batch[name].e_id], 4) for name in fanouts]
    joint = itertools.product(subsets(range(4), 2), subsets(range(4), 1))
    assert fits(zip(*drawn, strict=True), uniform(joint))


def test_a_graph_store_is_sampled_uniformly():
    data, graph = stars(4), MyGraphStore()
    graph.put_edge_index(data.edge_index, edge_type=None, layout="coo", size=data.size())
    assert fits(arms_of(draw((MyFeatureStore(), graph), 2), 4), subsets(range(4), 2))


@pytest.mark.parametrize("backward", [False, True])
def test_the_bare_sampler_is_uniform_in_pygs_loader(backward):
    data, order = stars(4), [1, 0] if backward else [0, 1]
    data.edge_index = data.edge_index[order]
    sampler = NeighborSampler(data, [2], sample_direction="backward" if backward else "forward")
    batch = first(pyg.NodeLoader(data, sampler, torch.arange(STARS), batch_size=STARS))
    assert fits(arms(batch.n_id[batch.edge_index][order], 4), subsets(range(4), 2))


def test_the_ends_of_links_draw_uniformly():
    links = torch.arange(STARS).view(2, -1)
    batch = first(LinkNeighborLoader(stars(4), [2], links, batch_size=STARS))
    assert fits(arms_of(batch, 4), subsets(range(4), 2))


def test_resampling_draws_independently_for_each_layer():
    centres = torch.arange(STARS)
    batch = first(NeighborLoader(stars(4), [2, 2], centres, batch_size=STARS, resample=True))
    layers = [arms(batch.n_id[block.edge_index()], 4) for block in batch._sample.blocks]
    joint = uniform(itertools.product(subsets(range(4), 2), repeat=2))
    assert len(joint) == math.comb(4, 2) ** 2
    assert fits(zip(*layers, strict=True), joint)
