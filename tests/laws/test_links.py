"""Laws 1 to 5 for links. Each law is a function that asserts it, and also meets a planted fault."""

import pytest
import torch
from torch_geometric.data import Data

from pyg_sage_ext import TrainedModel
from pyg_sage_ext.graph import link_split, links
from pyg_sage_ext.graph.graph import Graph
from pyg_sage_ext.graph.revealing import Revealing
from pyg_sage_ext.graph.rows_and_features import RowsAndFeatures
from pyg_sage_ext.model.additions import Rules
from pyg_sage_ext.sampling.sampler import Sampler
from pyg_sage_ext.tasks.link import Link
from pyg_sage_ext.train import tables
from tests.tasks.link_graphs import link_fit, log, picks, share_of_group

LINKS = 1500  # of `picks`: 150 users with 10 of 200 items
CHANCE = 20 / 191  # recall


@pytest.fixture
def no_refit(monkeypatch):
    monkeypatch.setattr(Link, "refit", lambda self: None)


def recall(data, **options):
    options = {"epochs": 2, "patience": 0, "baselines": False, "hidden_channels": 32} | options
    return link_fit(data, metric="recall", **options).report["test"]


def noise(*shape):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(shape[0]))


def turns():
    return torch.arange(LINKS) % 10


def related(data, name, pairs, **attributes):
    data[name].update({"edge_index": pairs, **attributes})
    return data


def through_orders(pairs):
    data, orders = log(pairs), torch.arange(LINKS)
    data["user", "placed", "order"].edge_index = torch.stack([pairs[0], orders])
    return related(data, ("order", "of", "item"), torch.stack([orders, pairs[1]]))


def listed_twice(pairs):
    """Once to train on, and once, for a fifth of the pairs, to test on."""
    both = torch.cat([pairs, pairs[:, turns() > 7]], 1)
    return log(both, test_mask=torch.arange(both.size(1)) >= LINKS)


def mutual(pairs):
    """Directed, though nearly every link is there both ways."""
    return Data(edge_index=torch.cat([pairs, pairs.flip(0)[:, 5:]], 1), num_nodes=200)


def baskets(_):
    """Each day's three items belong together, and say nothing of the next day's."""
    pairs = picks(items=66, each=4, shift=None).repeat_interleave(3, 1)
    pairs[1] = 3 * pairs[1] + torch.arange(1800) % 3
    return log(pairs, edge_time=torch.arange(1800) % 12 // 3)


REVIEWED = "user", "reviewed", "item"
LAYOUTS = {
    "copy": lambda pairs: related(log(pairs), REVIEWED, pairs),
    "turned copy": lambda pairs: related(log(pairs), ("item", "bought_by", "user"), pairs.flip(0)),
    "later copy": lambda pairs: related(
        log(pairs, edge_time=turns()), REVIEWED, pairs, edge_time=turns() + 10
    ),
    "copy at once": lambda pairs: related(
        log(pairs, edge_time=turns()), REVIEWED, pairs, edge_time=turns()
    ),
    "copy without times": lambda pairs: related(log(pairs, edge_time=turns()), REVIEWED, pairs),
    "repeated later": lambda pairs: log(
        pairs.repeat(1, 2), edge_time=torch.cat([turns(), turns() + 1])
    ),
    "orders": through_orders,
    "listed twice": listed_twice,
    "mutual": mutual,
    "baskets": baskets,
}


def noise_scores_chance(layout):
    assert recall(LAYOUTS[layout](picks(shift=None)), lr=0.1) < 2 * CHANCE


@pytest.mark.parametrize("layout", LAYOUTS)
def test_1_noise_in_chance_out(layout, no_refit):
    noise_scores_chance(layout)


@pytest.mark.parametrize("layout", ["copy", "turned copy"])
def test_1_fails_if_only_the_predicted_relation_is_hidden(layout, no_refit, monkeypatch):
    edges = Revealing.edges
    monkeypatch.setattr(
        Revealing,
        "edges",
        lambda self, graph, name: edges(self, graph, name) if name[1].endswith("buys") else (),
    )
    with pytest.raises(AssertionError):
        noise_scores_chance(layout)


def future_changes_nothing(one_type, **options):
    """Up to the test's cut, two logs are the same. So are the weights, and validation's scores."""
    found = []
    for seed in 1, 2:
        late = turns() == 9
        pairs, more = (torch.where(late, picks(seed=seed + k), picks(seed=k)) for k in (0, 5))
        if one_type:
            data = Data(edge_index=pairs, edge_time=turns(), num_nodes=200)
        else:
            data = related(
                log(pairs, 150, 200, edge_time=turns()), REVIEWED, more, edge_time=turns()
            )
            related(data, ("user", "knows", "user"), more % 150, edge_time=turns(), directed=True)
        trained = link_fit(data, epochs=1, split_by="edge_time", baselines=False, **options)
        found.append((trained.report["scores"]["val"], trained._network.state_dict()))
    torch.testing.assert_close(*found, atol=0, rtol=0)


@pytest.mark.parametrize("one_type", [False, True])
@pytest.mark.parametrize("repeats", [False, True])
def test_2_the_future_changes_nothing(one_type, repeats, no_refit):
    future_changes_nothing(one_type, repeats=repeats, num_layers=2)


def test_2_holds_for_the_scales_of_weights_and_edge_features(no_refit):
    found = []
    for size in 1, 50:
        values = torch.where(turns() == 9, size, 1) * (1.0 + turns())
        data = log(picks(), edge_time=turns(), edge_weight=values, edge_attr=values[:, None])
        trained = link_fit(data, epochs=1, split_by="edge_time", baselines=False)
        found.append(trained._network.state_dict())
    torch.testing.assert_close(*found, atol=0, rtol=0)


def test_2_fails_if_other_relations_outlast_the_cut(no_refit, monkeypatch):
    monkeypatch.setattr(Graph, "before", lambda self, time: self)
    with pytest.raises(AssertionError):
        future_changes_nothing(False, num_layers=2)


def each_sources_future_changes_nothing():
    """Users buy one after another, and their friends' reviews come later than all that. Learned
    rows would carry one user's later links to another's score, so nothing is learned here."""
    found, friend = [], torch.tensor([[0], [150]])
    for seed in 1, 2:
        data = log(picks(), 300, edge_time=turns() + 20 * picks()[0])
        related(data, ("user", "knows", "user"), picks(150, 150, 3) + friend)
        related(data, REVIEWED, picks(seed=seed) + friend.flip(0), edge_time=turns() + 20 * 150)
        found.append(link_fit(data, epochs=1, steps_per_epoch=1, lr=0.0).report["scores"])
    assert found[0] == found[1]


def test_2_holds_at_the_second_hop_for_each_sources_own_time(no_refit, monkeypatch):
    each_sources_future_changes_nothing()
    sample = Sampler.sample

    def too_late(self, seeds, key, hidden, time):
        return sample(self, seeds, key, hidden, time + 1e6)

    monkeypatch.setattr(Sampler, "sample", too_late)
    with pytest.raises(AssertionError):
        each_sources_future_changes_nothing()


def with_features(kind, x):
    data = log(picks())
    data[kind].x = x
    return data


USELESS = {
    "item colour": lambda: with_features("item", torch.eye(5)[noise(200, 5).argmax(1)]),
    "item numbers": lambda: with_features("item", 1000 * noise(200, 20)),
    "user numbers": lambda: with_features("user", noise(150, 4)),
    "views": lambda: related(log(picks()), REVIEWED, picks(shift=None, seed=3)),
    "friends": lambda: related(log(picks()), ("user", "knows", "user"), picks(150, 150, 3, None)),
    "shelves": lambda: related(log(picks()), ("item", "on", "shelf"), picks(200, 30, 1, None)),
    "times": lambda: log(picks(), edge_time=turns()),
    "weights": lambda: log(picks(), edge_weight=1e6 * (1 + noise(LINKS).abs())),
}


def useless_data_costs_little(name):
    plain = 1.0  # A list of 20 holds all 15 items of a group that a user lacks.
    assert recall(USELESS[name](), epochs=3) - CHANCE > 0.9 * (plain - CHANCE)


@pytest.mark.parametrize("name", USELESS)
def test_3_more_data_never_ruins_a_model(name, no_refit):
    useless_data_costs_little(name)


def test_3_fails_if_features_replace_the_rows(no_refit, monkeypatch):
    monkeypatch.setattr(tables, "_WITHOUT_ROW", 1.0)
    monkeypatch.setattr(RowsAndFeatures, "rows", lambda self, nodes: self.projected(nodes))
    with pytest.raises(AssertionError):
        useless_data_costs_little("item colour")


def one_answer(kind):
    """The model, its file, and a standing graph that has grown from a part of the log."""
    pairs = picks(200, 200, each=5, shift=1)
    pairs = pairs[:, pairs[0] != pairs[1]]
    pairs = torch.cat([pairs, pairs[:, ::7]], 1) if kind == "repeats" else pairs
    count = pairs.size(1)
    weight = torch.where(torch.arange(count) % 4 > 0, 2.0, -1.0) if kind == "negatives" else None

    def graph(some):
        values = {"edge_time": torch.arange(count)[some]}
        values |= {} if weight is None else {"edge_weight": weight[some]}
        if kind == "directed":
            return Data(edge_index=pairs[:, some], num_nodes=200, **values)
        data = log(pairs[:, some], 200, 200, **values)
        if kind == "features":
            data["item"].x = noise(200, 3)
        return data

    whole, rest = graph(slice(None)), slice(count - 60, None)
    trained = link_fit(whole, epochs=1, baselines=False, repeats=kind == "repeats")
    trained.save("model.sage")
    live = TrainedModel.load("model.sage").bind(graph(slice(count - 60)))
    live.recommend(k=1)
    edges = pairs[:, rest].T.tolist()
    edges = edges if kind == "directed" else [[f"u{a}", f"i{b}"] for a, b in edges]
    live.add(
        edges
        if weight is None
        else [[*e, w] for e, w in zip(edges, weight[rest].tolist(), strict=True)]
    )
    for candidates in None, torch.arange(0, 200, 3):
        expected = trained.recommend(whole, k=5, candidates=candidates)
        torch.testing.assert_close(
            live.recommend(k=5, candidates=candidates).scores, expected.scores
        )


@pytest.mark.parametrize("kind", ["features", "directed", "negatives", "repeats"])
def test_4_one_answer(kind, tmp_path, monkeypatch):
    pytest.importorskip("safetensors")
    monkeypatch.chdir(tmp_path)
    one_answer(kind)


def test_4_fails_if_a_standing_graph_drops_repeats(tmp_path, monkeypatch):
    pytest.importorskip("safetensors")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(Rules, "repeats", lambda self, name: False)
    with pytest.raises(AssertionError):
        one_answer("repeats")


def split_takes_effect(how):
    """The user's test rows are noise, and all others follow a taste."""
    late = turns() == 9
    pairs = torch.where(late, picks(shift=None, seed=4), picks())
    if how == "masks":
        assert recall(log(pairs, test_mask=late)) < 2 * CHANCE
    else:  # The noise is the latest of all, and yet it is all of some users' links.
        late = pairs[0] >= 135
        time = torch.where(late, 20 + turns(), turns())
        report = link_fit(log(picks(), edge_time=time), split_by="edge_time", epochs=1).report
        assert report["links"]["test"] == 150 and report["scores"]["test"]["recall"] < 2 * CHANCE


def no_takes_effect(how):
    """Each user says yes to their own group, and no to the next."""
    pairs, yes = torch.cat([picks(), picks(shift=1)], 1), torch.arange(2 * LINKS) < LINKS
    said = (
        {"edge_label": yes.long()}
        if how == "label"
        else {"edge_weight": torch.where(yes, 1.0, how)}
    )
    data = log(pairs, **said)
    trained = link_fit(data, epochs=2, baselines=False)
    assert share_of_group(trained.recommend(data, k=10)) > 0.9
    others = torch.arange(200) % 8 > 0  # Among these, users of group 0 put the refused group last.
    assert (
        share_of_group(trained.recommend(data, torch.arange(0, 150, 8), 30, candidates=others), 1)
        < 0.03
    )


@pytest.mark.parametrize("how", ["masks", "time"])
def test_5_a_split_is_not_ignored(how, no_refit):
    split_takes_effect(how)


@pytest.mark.parametrize("how", ["label", -1.0, 0.0])
def test_5_a_no_is_not_ignored(how, no_refit):
    no_takes_effect(how)


def test_5_fails_if_masks_or_labels_go_unread(no_refit, monkeypatch):
    monkeypatch.setattr(link_split, "_given_parts", lambda edges: None)
    with pytest.raises(AssertionError):
        split_takes_effect("masks")
    monkeypatch.setattr(
        links, "_says_no", lambda edges, name: torch.zeros(edges.index.size(1)).bool()
    )
    with pytest.raises(AssertionError):
        no_takes_effect("label")
