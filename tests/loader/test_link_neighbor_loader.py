import itertools

import pytest
import torch
from torch_geometric.data import Data
from torch_geometric.sampler import NegativeSampling

from pyg_sage_ext import LinkNeighborLoader
from tests.loader.graphs import CITES, WRITES, first, fits, random_graph, typed_graph, uniform

LINKS = 4000


def test_each_link_comes_once_with_its_label_and_the_neighbours_of_both_ends():
    data, seen = random_graph(), []
    loader = LinkNeighborLoader(
        data, [-1], edge_label=data.edge_weight, batch_size=32, shuffle=True
    )
    for batch in loader:
        links = data.edge_index[:, batch.input_id]
        assert torch.equal(batch.n_id[batch.edge_label_index], links)
        assert torch.equal(batch.edge_label, data.edge_weight[batch.input_id])
        assert batch.num_edges == torch.isin(data.edge_index[1], links).sum()
        assert torch.equal(batch._sample.rows, batch.n_id)
        seen += batch.input_id.tolist()
    assert sorted(seen) == list(range(150))


@pytest.mark.parametrize("disjoint", [False, True])
@pytest.mark.parametrize("name", [CITES, WRITES])
def test_typed_links_and_their_negatives_point_at_the_right_rows(name, disjoint):
    data = typed_graph()
    links, options = data[name].edge_index[:, :8], {"batch_size": 8, "disjoint": disjoint}
    batch = first(LinkNeighborLoader(data, [2], name, neg_sampling_ratio=0.5, **options))
    sources, targets = batch[name[0]], batch[name[2]]
    source, target = batch[name].edge_label_index[:, :8]
    assert torch.equal(torch.stack([sources.n_id[source], targets.n_id[target]]), links)
    assert batch[name].edge_label.tolist() == [1] * 8 + [0] * 4

    batch = first(LinkNeighborLoader(data, [2], name, neg_sampling=("triplet", 3), **options))
    sources, targets = batch[name[0]], batch[name[2]]
    assert torch.equal(sources.n_id[sources.src_index], links[0])
    assert torch.equal(targets.n_id[targets.dst_pos_index], links[1])
    assert targets.dst_neg_index.shape == (8, 3)
    assert not disjoint or (torch.arange(8) == targets.batch[targets.dst_neg_index].T).all()


def negatives_batch(neg_sampling, **options):
    data, links = Data(num_nodes=4, time=torch.tensor([0, 9, 1, 2])), torch.zeros(2, LINKS).long()
    return first(
        LinkNeighborLoader(data, [], links, neg_sampling=neg_sampling, batch_size=LINKS, **options)
    )


def test_binary_negatives_are_uniform_over_pairs():
    batch = negatives_batch("binary")
    pairs = batch.n_id[batch.edge_label_index[:, batch.edge_label == 0]]
    assert fits(map(tuple, pairs.T.tolist()), uniform(itertools.product(range(4), repeat=2)))


def test_each_end_of_a_binary_negative_follows_its_own_weights():
    weights = torch.tensor([[1.0, 3, 0, 0], [0, 1, 0, 1]])
    batch = negatives_batch(NegativeSampling("binary", 1, *weights))
    pairs = batch.n_id[batch.edge_label_index[:, LINKS:]]
    chances = {(0, 1): 1 / 8, (0, 3): 1 / 8, (1, 1): 3 / 8, (1, 3): 3 / 8}
    assert fits(map(tuple, pairs.T.tolist()), chances)


def test_triplet_negatives_are_uniform_and_independent():
    batch = negatives_batch({"mode": "triplet", "amount": 2})
    pairs = map(tuple, batch.n_id[batch.dst_neg_index].tolist())
    assert fits(pairs, uniform(itertools.product(range(4), repeat=2)))


def test_temporal_negatives_are_uniform_over_the_nodes_that_exist_by_then():
    batch = negatives_batch("triplet", time_attr="time", edge_label_time=torch.full((LINKS,), 5))
    assert fits(batch.n_id[batch.dst_neg_index].tolist(), uniform([0, 2, 3]))


def test_no_edge_of_a_links_subgraph_is_later_than_the_link():
    data = random_graph()
    options = {"time_attr": "edge_time", "edge_label_time": data.edge_time - 1, "batch_size": 50}
    for batch in LinkNeighborLoader(data, [3, 3], neg_sampling="binary", **options):
        link = batch.batch[batch.edge_index[1]]
        assert batch.num_edges > 0
        assert (batch.edge_time <= batch.edge_label_time[link]).all()


def test_a_users_own_negative_sampling_is_kept():
    class Last(NegativeSampling):
        def sample(self, num_samples, endpoint, num_nodes=None):
            return torch.full((num_samples,), num_nodes - 1)

    batch = negatives_batch(Last("triplet"))
    assert batch.n_id[batch.dst_neg_index].unique().tolist() == [3]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"edge_label_index": torch.tensor([[0], [40]])}, "link end at position 0 is 40"),
        ({"edge_label_index": torch.tensor([[-1], [0]])}, "link end at position 0 is -1"),
        ({"edge_label_index": torch.zeros(5, 2).long()}, r"shape \[5, 2\]"),
        ({"edge_label_index": torch.zeros(2, 5)}, "integer"),
        ({"edge_label": torch.ones(7)}, "edge_label has 7 entries, but there are 150"),
        ({"time_attr": "time"}, "'edge_label_time' is not set"),
        ({"neg_sampling": "triplet", "neg_sampling_ratio": 1}, "one of the two"),
        ({"neg_sampling_ratio": 1e12}, "negatives"),
        ({"neg_sampling": {"mode": "binary", "src_weight": torch.zeros(40)}}, "0 for every node"),
        ({"neg_sampling": {"mode": "binary", "dst_weight": torch.ones(3)}}, r"40 \(got 3\)"),
    ],
)
def test_bad_links_and_negatives_are_refused(options, message):
    with pytest.raises((ValueError, IndexError), match=message):
        first(LinkNeighborLoader(random_graph(), [2], **options))


@pytest.mark.parametrize("links", [None, torch.zeros(2, 1).long(), ("paper", "reads", "paper")])
def test_a_graph_with_types_needs_an_edge_type_for_its_links(links):
    with pytest.raises(ValueError, match="needs edge_label_index"):
        LinkNeighborLoader(typed_graph(), [2], links)
