from datetime import date

import pytest
import torch
from torch.nn.functional import normalize
from torch_geometric.data import Data

from tests.tasks.link_graphs import BUYS, friends, link_fit, log, picks, shop
from tests.train.helpers import quick_fit, small_graph


@pytest.fixture(scope="module")
def trained():
    return link_fit(shop(), epochs=4)


def test_recommendations_are_the_best_cosines_among_new_links(trained, tmp_path):
    data = shop()
    users, items = (normalize(trained.embed(data, node_type=kind)) for kind in ("user", "item"))
    scores = (users @ items.T).index_put_(tuple(data[BUYS].edge_index), torch.tensor(-2.0))
    best, places = scores.topk(5)
    found = trained.recommend(data, k=5)
    assert found.ids == data["user"].node_ids
    assert found.targets == [[f"i{item}" for item in row] for row in places.tolist()]
    torch.testing.assert_close(found.scores, best)
    some = trained.recommend(data, ["u7", "u3"], k=5, scratch=tmp_path)
    assert (some.ids, some.targets) == (["u7", "u3"], [found.targets[7], found.targets[3]])
    assert trained.recommend(data, []).targets == []


def test_a_new_user_gets_recommendations_from_their_links_alone(trained):
    data = shop()
    for kind, node in ("user", "new"), ("item", "novelty"):
        data[kind].num_nodes, data[kind].node_ids = (
            len(data[kind].node_ids) + 1,
            [*data[kind].node_ids, node],
        )
    links = torch.tensor([[120, 120, 120], [3, 11, 19]])
    data[BUYS].edge_index = torch.cat([data[BUYS].edge_index, links], 1)
    (targets,) = trained.recommend(data, ["new"]).targets
    assert {int(item[1:]) % 8 for item in targets} == {3}
    assert not {"i3", "i11", "i19"} & set(targets)


def test_a_list_ends_where_no_target_is_left_and_never_holds_its_source():
    data = friends(16, 30)
    found = link_fit(data).recommend(data, k=100)
    for node, targets in enumerate(found.targets):
        linked = data.edge_index[1, data.edge_index[0] == node].tolist()
        assert sorted(targets) == sorted(set(range(16)) - {node, *linked})
        assert int(found.scores[node].isfinite().sum()) == len(targets)


def test_requests_that_do_not_fit_are_named(trained):
    with pytest.raises(ValueError, match="k is 0"):
        trained.recommend(shop(), k=0)
    with pytest.raises(ValueError, match="'i3' is not in the graph"):
        trained.recommend(shop(), ["i3"])
    with pytest.raises(ValueError, match="predicts links, not labels"):
        trained.predict(shop())
    with pytest.raises(ValueError, match="not trained to predict links"):
        quick_fit(small_graph(), epochs=1).recommend(small_graph())


@pytest.mark.parametrize("featured", [False, True])
def test_the_targets_that_the_model_knows_are_offered_though_the_log_lacks_them(featured):
    whole, today = shop(), log(torch.tensor([[0, 0, 0], [0, 1, 2]]))
    today["user"].node_ids, today["item"].node_ids = ["new"], ["i3", "i11", "i19"]
    if featured:
        whole["item"].x = torch.randn(240, 3)
        today["item"].x = whole["item"].x[[3, 11, 19]]
    trained = link_fit(whole, epochs=3)
    live = trained.bind(whole)
    live.add([("new", item) for item in today["item"].node_ids])
    small = trained.bind(today)
    for stock in None, ["i5", "i27", "i3", "i35"]:
        expected = live.recommend(["new"], candidates=stock)
        for found in trained.recommend(today, candidates=stock), small.recommend(candidates=stock):
            assert found.targets == expected.targets
    assert sorted(expected.targets[0]) == ["i27", "i35", "i5"]
    for each in live, small:
        each.add([("new", "i27")])
    torch.testing.assert_close(small.recommend().scores, live.recommend(["new"]).scores)
    for ask in small.recommend, lambda **given: trained.recommend(today, **given):
        with pytest.raises(ValueError, match="'i999'"):
            ask(candidates=["i5", "i999"])


def test_a_no_is_refused_by_a_model_that_never_met_one():
    data = log(picks(), edge_weight=torch.ones(1500))
    trained = link_fit(data, epochs=1)
    with pytest.raises(ValueError, match="says no"):
        trained.bind(data).add([("u1", "i2", 0)])
    data[BUYS].edge_weight[3] = -1
    with pytest.raises(ValueError, match="says no"):
        trained.recommend(data)


@pytest.mark.parametrize("typed", [False, True])
def test_a_standing_graph_with_edge_features_takes_links_and_negatives(typed):
    def graph(count):
        pairs, rows = picks(60, 60, 5)[:, -count:], torch.arange(300)[-count:]
        values = {"edge_attr": rows[:, None] % 7, "edge_label": (rows % 4 > 0).long()}
        values |= {"class_names": ["no", "yes"]} if typed else {}
        return log(pairs, 60, 60, **values) if typed else Data(None, pairs, num_nodes=60, **values)

    whole = graph(300)
    trained = link_fit(whole, epochs=1, baselines=False)
    live, (no, yes) = trained.bind(graph(298)), picks(60, 60, 5)[:, :2].T.tolist()
    no, yes = ((f"u{a}", f"i{b}") if typed else (a, b) for a, b in (no, yes))
    (column,) = trained._network.schema.edge_encoders[BUYS if typed else None].kinds
    live.add([(*no, 0, {column: 0}), (*yes, {column: 1})])
    found, expected = live.recommend(k=3), trained.recommend(whole, k=3)
    assert found.targets == expected.targets
    torch.testing.assert_close(found.scores, expected.scores)


@pytest.mark.parametrize("value", [None, "edge_weight", "edge_label"])
def test_an_added_event_counts_as_a_row_of_a_log_with_times_does(value):
    def events(pairs, values):
        more = {value: values.float() if value == "edge_weight" else values} if value else {}
        return log(pairs, edge_time=torch.arange(1, pairs.size(1) + 1), **more)

    pairs, values = picks(), (torch.arange(1500) % 7 > 0).long()
    data = events(pairs, values)
    trained, user, item = link_fit(data, epochs=1), "u0", f"i{pairs[1, 1]}"
    live, yes = trained.bind(data), (1,) if value else ()
    live.add([(user, item, *yes), (user, item, *yes, 1502)])
    live.add([(user, item, *yes, {"time": "1503"})])
    longer = events(torch.cat([pairs, pairs[:, [1] * 3]], 1), torch.cat([values, values[[1] * 3]]))
    torch.testing.assert_close(live.recommend().scores, trained.recommend(longer).scores)
    if not value:
        with pytest.raises(ValueError, match="says no"):
            live.add([(user, item, 0)])


@pytest.fixture(scope="module")
def dated():
    """A log of likes and dislikes in May 2024, and its model."""
    rows = torch.arange(300)
    values = {"edge_time": 1_714_521_600 + 3600 * rows, "edge_label": (rows % 4 > 0).long()}
    data = log(picks(60, 60, 5), 60, 60, **values)
    return data, link_fit(data, epochs=1, baselines=False)


def test_an_added_link_says_yes_or_no_as_a_cell_of_the_log_does(dated):
    def scores(*values):
        live = dated[1].bind(dated[0])
        live.add([("new", "i1"), ("new", "i2", *values)])
        return live.recommend(["new"]).scores

    day, yes, no = "2024-06-01", scores(), scores(0)
    assert not torch.equal(yes, no)
    for values in [1], ["Yes"], [day], [day, True], [1, date(2024, 6, 1)], [{"time": day}]:
        assert torch.equal(scores(*values), yes)
    for values in [-1], ["no"], ["0"], [False], [day, -1], [0, day], [day, {"label": "no"}]:
        assert torch.equal(scores(*values), no)


@pytest.mark.parametrize(
    ("values", "cause"),
    [
        (["soon"], "time must be a number, or a date.*'soon'"),
        ([None], "time must be a number, or a date"),
        ([[1, 2]], "time must be a number, or a date"),
        ([5], "in one unit"),
        (["2024-07-01"], "`until`"),
        (["2024-06-01", 5], "must say yes or no"),
        ([1, 0], "either value could be the label"),
        ([{"stars": 5}], r"must be \(source, target, time, label\)"),
        (["2024-06-01", 1, 1], r"must be \(source, target, time, label\)"),
    ],
)
def test_an_added_value_that_is_no_time_or_label_is_refused(dated, values, cause):
    data = dated[0].clone()
    data.until = 1_718_000_000
    with pytest.raises(ValueError, match=cause):
        dated[1].bind(data).add([("u1", "i2", *values)])


@pytest.mark.parametrize("dtype", [torch.int64, torch.float32])
def test_links_with_features_take_a_no_where_the_labels_are_1_and_minus_1(dtype):
    def graph(count):
        rows = torch.arange(300)[-count:]
        values = {"edge_attr": rows[:, None] % 7, "edge_label": (rows % 4 > 0).to(dtype) * 2 - 1}
        return log(picks(60, 60, 5)[:, -count:], 60, 60, **values)

    trained, (user, item) = link_fit(graph(300), epochs=1, baselines=False), picks(60, 60, 5)[:, 0]
    (column,) = trained._network.schema.edge_encoders[BUYS].kinds
    live = trained.bind(graph(299))
    live.add([(f"u{user}", f"i{item}", -1, {column: 0})])
    torch.testing.assert_close(live.recommend().scores, trained.recommend(graph(300)).scores)


def test_a_link_with_features_and_times_says_no_as_one_without_does():
    rows = torch.arange(300)
    values = {"edge_time": rows, "edge_attr": rows[:, None] % 7, "edge_label": (rows % 4).sign()}
    data = log(picks(60, 60, 5), 60, 60, **values)
    trained = link_fit(data, epochs=1, baselines=False)
    (column,) = trained._network.schema.edge_encoders[BUYS].kinds

    def scores(*values, **named):
        live = trained.bind(data)
        live.add([("new", "i1", 300, {column: 0}), ("new", "i2", *values, {column: 0} | named)])
        return live.recommend(["new"]).scores

    no = scores(time=301, label="no")
    assert not torch.equal(scores(301), no)
    for values in [0, 301], [301, -1], [301, False]:
        assert torch.equal(scores(*values), no)
    with pytest.raises(ValueError, match="needs a time"):
        scores(-1)
