"""Labels over time and on edges, from PyG's own graphs."""

import datetime

import pytest
import torch
from torch_geometric.data import Data, HeteroData

from pyg_sage_ext import TrainedModel
from pyg_sage_ext.graph.examples import Examples
from pyg_sage_ext.graph.nodes import IndexedIds
from pyg_sage_ext.graph.pyg import from_pyg
from pyg_sage_ext.model.history import Queries
from tests.train.helpers import changed, quick_fit, same_weights, small_graph, task_of

BUYS = ("user", "buys", "item")


def shop(timed=True, events=1500):
    """Each user buys at a rate of their own, and pays more for the items with high numbers."""
    draws, data = torch.Generator().manual_seed(0), HeteroData()
    users = torch.multinomial(torch.arange(1.0, 61) ** 2, events, True, generator=draws)
    items = torch.randint(40, (events,), generator=draws)
    if not timed:
        users, items = torch.stack([users, items]).unique(dim=1)
    data["user"].num_nodes, data["item"].num_nodes = 60, 40
    data[BUYS].edge_index = torch.stack([users, items])
    if timed:
        data[BUYS].edge_time = torch.randint(100, (events,), generator=draws)
    return data


def dated():
    """The label says whether the user has bought more than five things so far."""
    data = shop()
    users, times = torch.cartesian_prod(torch.arange(60), torch.arange(20, 100, 10)).T
    earlier = data[BUYS].edge_time <= times[:, None]
    counts = (earlier & (data[BUYS].edge_index[0] == users[:, None])).sum(1)
    data["user"].update({"label_index": users, "label_time": times, "y": (counts > 5).long()})
    return data


def rated(timed=True):
    data = shop(timed)
    users, items = data[BUYS].edge_index
    data[BUYS].edge_label = (items % 5 + users % 2).double()
    return data


def friends(directed):
    """On one node type and without times. An edge's class is that of its target, or of both."""
    pairs = torch.randint(80, (2, 1200), generator=torch.Generator().manual_seed(0))
    pairs = (pairs if directed else torch.cat([pairs, pairs.flip(0)], 1)).unique(dim=1)
    label = pairs[1] % 2 if directed else (pairs % 2).amax(0)
    return Data(edge_index=pairs, edge_label=label, num_nodes=80, directed=directed)


def fitted(data, **options):
    return quick_fit(data, **{"batch_size": 64, "lr": 0.01, "epochs": 8} | options)


def test_a_model_counts_beyond_its_fan_out_and_the_latest_labels_are_the_test():
    data = dated()
    report = fitted(data, num_neighbors=[2, 2], baselines=True).report
    assert report["test"] > 0.95 and report["baselines"]["features"] > 0.85
    task = task_of(data)
    times = [
        task.examples.time[rows] for rows in (task.split.train, task.split.val, task.split.test)
    ]
    assert times[0].max() < times[1].min() <= times[1].max() < times[2].min()


@pytest.mark.parametrize("seed", range(3))
def test_a_batch_holds_the_latest_edges_and_the_counts_as_of_each_time(seed):
    data = dated()
    trained = fitted(data, epochs=1, num_neighbors=[3])
    history = trained._prepared(trained._graph(data))
    draws = torch.Generator().manual_seed(seed)
    users, times = (
        torch.randint(60, (20,), generator=draws),
        torch.randint(100, (20,), generator=draws),
    )
    queries = Queries.of(Examples("user", users, time=times.double()), trained._network.schema)
    of_nodes, of_edges = history.sizes(queries)
    ages = []
    for place, (user, time) in enumerate(zip(users, times, strict=True)):
        own = data[BUYS].edge_time[data[BUYS].edge_index[0] == user]
        own = (time - own[own <= time]).sort(descending=True).values.double()
        ends = [own[0], own[-1]] if len(own) else [torch.nan] * 2
        expected = torch.tensor([len(own), *ends], dtype=torch.float64)
        torch.testing.assert_close(of_nodes["user"][place], expected, equal_nan=True)
        ages += own[-3:].tolist()
    assert of_edges["item", "rev_buys", "user"].view(-1).tolist() == ages


def test_one_date_for_all_labels_gives_a_random_split():
    data = shop()
    data["user"].update({"y": torch.arange(60) // 30, "label_time": torch.full((60,), 50)})
    assert fitted(data, epochs=1).report["nodes"] == {"train": 36, "val": 12, "test": 12}


@pytest.mark.parametrize("timed", [True, False])
def test_an_edges_amount_is_learned_from_the_other_edges(timed):
    report = fitted(rated(timed), task="regression", baselines=True).report
    assert report["test"] > 0.85 and report["baselines"]["features"] > 0.7


@pytest.mark.parametrize("directed", [True, False])
def test_edges_within_one_type_are_classified_and_only_directed_ones_have_a_direction(directed):
    data = friends(directed)
    trained = fitted(data)
    assert trained.report["test"] > 0.9
    there, back = trained.predict(data, [(2, 3), (3, 2)]).probabilities
    assert torch.allclose(there, back, atol=1e-5) != directed


@pytest.mark.parametrize(
    "make", [rated, lambda: rated(False), lambda: friends(True), lambda: friends(False)]
)
def test_an_edge_is_predicted_as_if_it_were_not_there(make):
    data = make()
    store = data[BUYS] if isinstance(data, HeteroData) else data
    trained = fitted(data, epochs=1, task="regression", num_neighbors=[-1, -1])
    for edge in range(0, 400, 80):
        pair = store.edge_index[:, edge : edge + 1]
        at = store.edge_time[edge] if "edge_time" in store else None
        own = (store.edge_index == pair).all(0)
        own |= (store.edge_index == pair.flip(0)).all(0) & (getattr(data, "directed", 1) is False)
        own &= True if at is None else store.edge_time == at
        other = data.clone()
        rest = other[BUYS] if isinstance(data, HeteroData) else other
        for key in {"edge_index", "edge_label", "edge_time"} & set(rest.keys()):
            rest[key] = rest[key][..., ~own]
        found = (trained.predict(each, pair, at=at).values for each in (data, other))
        torch.testing.assert_close(*found, rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("timed", [True, False])
def test_held_out_labels_never_reach_the_weights(timed):
    data = rated(timed)
    part = torch.arange(data[BUYS].num_edges) % 5
    data[BUYS].update({"train_mask": part < 3, "val_mask": part == 3, "test_mask": part == 4})
    other = data.clone()
    other[BUYS].edge_label[part >= 3] += 7
    options = {"task": "regression", "epochs": 2, "patience": 0}
    assert same_weights(fitted(data, **options), fitted(other, **options))


def test_an_edges_own_features_reach_the_head():
    data = shop()
    data[BUYS].edge_attr = torch.randn(1500, 2)
    data[BUYS].edge_label = (data[BUYS].edge_attr[:, 1] > 0).long()
    trained = fitted(data)
    assert trained.report["test"] > 0.93
    pairs = [(50, 3, {"#1": 0, "#2": value}) for value in (-2, 2)]
    assert trained.predict(data, pairs, at=50).labels == [0, 1]
    with pytest.raises(ValueError, match="trained with the edge features"):
        trained.predict(data, [(50, 3)])


@pytest.mark.parametrize("variant", [None, "mean"])
def test_the_features_of_edges_decide_the_labels_of_nodes(variant):
    data = small_graph(600)
    data.x = torch.randn(600, 2)
    data.edge_attr = 100 * torch.eye(3)[data.y[data.edge_index[1]]] + 5000
    trained = fitted(data, variant=variant)
    assert trained.report["test"] > 0.95
    assert trained.report["settings"]["variant"] == (variant or "meanpool")
    found = trained.bind(data).predict([3, 4]).probabilities
    torch.testing.assert_close(found, trained.predict(data, [3, 4]).probabilities)
    with pytest.raises(ValueError, match="trained with the edge features"):
        trained.predict(changed(data, edge_attr=None))


@pytest.mark.parametrize("make", [dated, rated, lambda: friends(True)])
def test_a_run_resumes_and_a_loaded_model_is_the_saved_one(make, tmp_path):
    pytest.importorskip("safetensors")
    data = make()
    whole = fitted(data, epochs=3, task="classification")
    fitted(data, epochs=1, task="classification", checkpoint=tmp_path)
    resumed = fitted(data, epochs=3, task="classification", checkpoint=tmp_path, resume=True)
    assert same_weights(whole, resumed)
    whole.save(tmp_path / "model.sage")
    loaded = TrainedModel.load(tmp_path / "model.sage")
    assert torch.equal(loaded.predict(data).probabilities, whole.predict(data).probabilities)


def test_a_time_may_be_a_number_a_date_or_one_for_each_node():
    data = dated()
    trained = fitted(data, epochs=1)

    def at(time):
        return trained.predict(data, [58, 59], at=time).probabilities

    assert torch.equal(at(None), at(99)) and not torch.equal(at(30), at(99))
    assert torch.equal(at(0), at("1970-01-01")) and torch.equal(
        at(0), at(datetime.date(1970, 1, 1))
    )
    torch.testing.assert_close(at([30, 99]), torch.stack([at(30)[0], at(torch.tensor(99))[1]]))
    assert trained.embed(data, [1], at=30).shape == (1, 16)
    assert trained.predict(data, []).probabilities.shape == (0, 2)


def test_a_standing_graph_takes_events_in_any_order():
    data = rated()
    trained, late = fitted(data, epochs=1, task="regression"), torch.arange(1500) % 10 == 0
    first = data.clone()
    for key in ("edge_index", "edge_label", "edge_time"):
        first[BUYS][key] = data[BUYS][key][..., ~late]
    live, store = trained.bind(first), data[BUYS]
    rows = zip(
        *(
            store[k][..., late].T.tolist() if k == "edge_index" else store[k][late].tolist()
            for k in ("edge_index", "edge_time", "edge_label")
        ),
        strict=True,
    )
    live.add([(*pair, time, {"label": label}) for pair, time, label in rows])
    with pytest.raises(ValueError, match="needs a time"):
        live.add([(1, 2, 5), (1, 2)])
    pairs = store.edge_index[:, :50]
    expected = trained.predict(data, pairs, at=70).values
    torch.testing.assert_close(live.predict(pairs, at=70).values, expected, rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("column", ["edge_attr", "edge_weight", "edge_label"])
def test_the_order_of_rows_does_not_choose_among_events_of_one_pair_and_time(column):
    data = rated() if column == "edge_label" else dated()
    store = data[BUYS]
    store.edge_index, store.edge_time = store.edge_index % 4, store.edge_time // 20 * 20
    store[column] = torch.rand(1500, generator=torch.Generator().manual_seed(0))
    trained = fitted(data, epochs=1, task="regression", num_neighbors=[2], batch_size=512)
    other = data.clone()
    for key in ("edge_index", "edge_time", column):
        other[BUYS][key] = store[key].flip(-1)
    asked = [(0, 1), (2, 3)] if column == "edge_label" else [0, 1, 2, 3]
    found = (trained.predict(each, asked, at=60).values for each in (data, other))
    torch.testing.assert_close(*found)


def test_amounts_train_though_no_edge_is_left_to_read():
    data = rated()  # Each pair has a held-out edge at each time, which hides its other ones.
    data[BUYS].edge_index %= 4
    data[BUYS].edge_time //= 50
    assert fitted(data, epochs=1, task="regression", batch_size=512).report["epochs"] == 1


def test_times_that_would_not_be_read_are_refused():
    unnamed, ratings, reverse, column = dated(), rated(), dated(), dated()
    for data in (unnamed, ratings):
        data[BUYS].time = data[BUYS].pop("edge_time")
    reverse["item", "sold", "user"].edge_index = reverse[BUYS].edge_index.flip(0)
    column["item"].node_time = torch.zeros(40, 1)
    digits = dated()
    digits[BUYS].edge_time += 20240100
    digits["user"].label_time += 1704067200
    for data, words in [
        (unnamed, "Call it node_time or edge_time"),
        (ratings, "Call it node_time or edge_time"),
        (reverse, "turned round, but have no times"),
        (column, r"node_time of 'item' must be a tensor of shape \[40\]"),
        (digits, "Give both in one unit"),
    ]:
        with pytest.raises(ValueError, match=words):
            fitted(data)


def test_a_request_or_an_addition_loses_nothing_in_silence():
    data = rated()
    trained = fitted(data, epochs=1, task="regression", batch_size=512)
    with pytest.raises(ValueError, match="no feature 'time'"):
        trained.predict(data, [(1, 2, {"time": 5})])
    with pytest.raises(ValueError, match="Give both in one unit"):
        trained.bind(data).add([(1, 2, "2024-01-31")])
    data.until = 50
    live = trained.bind(data)
    live.add([(1, 2, 50)])
    with pytest.raises(ValueError, match="would never be seen"):
        live.add([(1, 2, 51)])


def test_what_does_not_fit_times_is_named():
    undated, early, static = shop(), dated(), quick_fit(small_graph())
    undated["user"].y = torch.arange(60) % 2
    early["user"].node_time = torch.full((60,), 25)
    trained, timeless, late = fitted(dated(), epochs=1), shop(False), dated()
    for edges in late.edge_stores:
        edges.edge_time = edges.edge_time + 100
    by_default, by_name = (trained.predict(dated(), at=at) for at in (None, "latest"))
    assert torch.equal(by_default.probabilities, by_name.probabilities)
    for call, words in [
        (lambda: fitted(undated), "a column of the labels, one date for all, or latest"),
        (
            lambda: fitted(early),
            "Node 0 of 'user' is to be predicted as of 20, but exists only from",
        ),
        (lambda: fitted(late), "earlier than every edge"),
        (lambda: fitted(dated(), inductive=True), "`inductive` does not go with"),
        (lambda: fitted(dated(), recipe="paper"), "`recipe` does not go with"),
        (lambda: static.predict(small_graph(), at=3), "takes no `at`"),
        (lambda: trained.predict(timeless), "trained with edge times"),
        (lambda: trained.predict(dated(), [1, 2], at=[1, 2, 3]), "has 3 times"),
        (lambda: trained.predict(dated(), at="soon"), "'soon'"),
        (lambda: trained.features(dated()), "no matrix holds them"),
    ]:
        with pytest.raises(ValueError, match=words):
            call()


def test_standardize_holds_for_the_features_of_edges():
    data = small_graph()
    data.edge_attr = torch.arange(data.num_edges)[:, None] * 10.0
    network = quick_fit(data, epochs=1, standardize=False)._network
    columns = from_pyg(data).edges[None].columns
    assert torch.equal(network.schema.edge_inputs(None, data.num_edges, columns), data.edge_attr)


def test_a_request_to_a_standing_graph_reads_neither_all_ids_nor_all_times(monkeypatch):
    data = dated()
    data["user"].node_ids = [f"u{n}" for n in range(60)]
    live = fitted(data, epochs=1).bind(data)
    expected = live.predict(["u7"], at=50).probabilities
    monkeypatch.setattr(IndexedIds, "__iter__", None)
    monkeypatch.setitem(vars(live._state[0].edges[BUYS]), "time", "not to be read")
    assert torch.equal(live.predict(["u7"], at=50).probabilities, expected)
