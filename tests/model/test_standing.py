from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from torch_geometric.data import Data
from torch_geometric.utils import coalesce

from pyg_sage_ext import read_graph
from tests.tasks.link_graphs import BUYS, friends, link_fit, shop
from tests.train.helpers import changed, quick_fit, small_graph

close = torch.testing.assert_close


def first_nodes(data, count):
    """The graph of the first `count` nodes."""
    kept = (data.edge_index < count).all(0)
    weight = None if data.edge_weight is None else data.edge_weight[kept]
    x = None if data.x is None else data.x.to_dense()[:count]
    x = x.to_sparse_csr() if x is not None and data.x.is_sparse_csr else x
    return Data(x, data.edge_index[:, kept], edge_weight=weight, num_nodes=count)


def grow(live, data, nodes):
    """Adds `nodes` one by one, with their edges to earlier nodes."""
    for node in nodes:
        own = data.edge_index.amax(0) == node
        edges = data.edge_index[:, own].T.tolist()
        if data.edge_weight is not None:
            edges = [(*e, w) for e, w in zip(edges, data.edge_weight[own].tolist(), strict=True)]
        live.add(edges, {node: None if data.x is None else data.x.to_dense()[node]})


def assert_same_lists(found, expected):
    assert list(found.ids) == list(expected.ids)
    close(found.scores, expected.scores, equal_nan=True)
    assert [*map(set, found.targets)] == [*map(set, expected.targets)]


def _graphs():
    data = small_graph(60)
    data.edge_index = coalesce(data.edge_index)
    index = data.edge_index
    return {
        "plain": (data, {}),
        "scaled": (changed(data, x=data.x * 100 + 7), {"num_layers": 3}),
        "sparse": (changed(data, x=(data.x.relu() * 9).to_sparse_csr()), {"variant": "gcn"}),
        "weighted": (changed(data, edge_weight=index.sum(0) + 1.0), {"variant": "maxpool"}),
        "directed": (changed(data, edge_index=index[:, ::2]), {"recipe": "paper"}),
        "degrees": (changed(data, x=None, edge_index=index[:, ::2]), {"standardize": True}),
        "probe": (data, {"unsupervised": True}),
        "amounts": (changed(data, y=data.x[:, 0]), {"task": "regression"}),
    }


@pytest.mark.parametrize("case", _graphs())
def test_a_grown_graph_gives_what_the_rebuilt_one_gives(case):
    data, options = _graphs()[case]
    trained = quick_fit(data, epochs=1, **options)
    live = trained.bind(first_nodes(data, 50))
    grow(live, data, range(50, 60))
    for nodes in None, [59, 3, 59], []:
        close(live.embed(nodes), trained.embed(data, nodes))
        found, expected = live.predict(nodes), trained.predict(data, nodes)
        result = "values" if case == "amounts" else "probabilities"
        close(getattr(found, result), getattr(expected, result))
        assert list(found.ids) == list(expected.ids)


@pytest.mark.parametrize("layers", [1, 2, 3])
@pytest.mark.parametrize("directed", [False, True])
def test_kept_embeddings_follow_each_addition(layers, directed):
    data = friends(64, 90)
    data.x, data.edge_index = torch.randn(64, 4), data.edge_index[:, :: 1 + directed]
    trained = link_fit(data, num_layers=layers, epochs=1, baselines=False)
    live = trained.bind(first_nodes(data, 58))
    for node in range(58, 64):
        grow(live, data, [node])
        assert_same_lists(
            live.recommend(k=64), trained.recommend(first_nodes(data, node + 1), k=64)
        )


def test_new_users_and_items_get_what_the_rebuilt_graph_gives():
    data, shelved = shop(16, 24, 80), ("item", "on", "shelf")
    data["shelf"].num_nodes, data.predict = 2000, BUYS  # so many that they are known by degree
    data[shelved].edge_index = torch.stack([torch.arange(24), torch.arange(24) // 3])
    trained = link_fit(data, num_layers=2)
    live = trained.bind(data)
    live.add([("ann", "i3"), ("ann", "hat"), ("u2", "hat"), ("ann", "i3")])
    live.add({"on": [("i5", 0)]})
    for kind, node in ("user", "ann"), ("item", "hat"):
        data[kind].node_ids.append(node)
        data[kind].num_nodes += 1
    for name, more in (BUYS, [[16, 16, 2], [3, 24, 24]]), (shelved, [[5], [0]]):
        data[name].edge_index = torch.cat([data[name].edge_index, torch.tensor(more)], 1)
    assert_same_lists(live.recommend(k=30), trained.recommend(data, k=30))
    close(live.embed(["hat"], node_type="item"), trained.embed(data, ["hat"], node_type="item"))


def test_a_node_that_training_knew_gets_its_own_row_back():
    data = friends(24, 60)
    data.node_ids = [f"n{n}" for n in range(24)]
    trained = link_fit(data, baselines=False)
    live = trained.bind(changed(first_nodes(data, 23), node_ids=data.node_ids[:23]))
    live.add([("n23", f"n{n}") for n in data.edge_index[0, data.edge_index[1] == 23].tolist()])
    close(live.embed(), trained.embed(data))


def test_raw_values_are_encoded_as_the_files_would_be(tmp_path, monkeypatch):
    pytest.importorskip("duckdb")
    monkeypatch.chdir(tmp_path)
    rows = "".join(f"n{n},{20 + n},{'ab'[n % 2]},2024-01-{n + 1:02},{n % 2}\n" for n in range(20))
    nodes, edges = Path("nodes.csv"), Path("edges.csv")
    nodes.write_text("id,age,city,joined,label\n" + rows)
    edges.write_text("source,target\n" + "".join(f"n{n},n{(n + 2) % 20}\n" for n in range(20)))
    files = {"edges": edges, "features": nodes, "labels": nodes, "label_column": "label"}
    data = read_graph(**files)
    trained = quick_fit(data)
    live = trained.bind(data)
    live.add(
        [("new", "n7"), ("n7", "n9"), ("other", "new")],
        features={"new": {"age": 31}, "other": {"age": 5, "city": "c", "joined": "2024-03-01"}},
    )
    nodes.write_text(nodes.read_text() + "new,31,,,\nother,5,c,2024-03-01,\n")
    edges.write_text(edges.read_text() + "new,n7\nn7,n9\nother,new\n")
    asked = ["new", "other", "n7", "n9"]
    expected = trained.predict(read_graph(**files), asked)
    close(live.predict(asked).probabilities, expected.probabilities)
    with pytest.raises(ValueError, match=r"Node 'x': .*no column 'agee'"):
        live.add(features={"x": {"agee": 1}})


@pytest.fixture(scope="module")
def named():
    data = small_graph(60, node_ids=[f"n{n}" for n in range(60)], feature_names=[*"abcdefgh"])
    data.edge_weight = torch.ones(data.num_edges)
    return data, quick_fit(data, epochs=1)


ROW = dict.fromkeys("abcdefgh", 1.0)
GOOD = ("new", "n1", 1.0)


@pytest.mark.parametrize(
    ("edges", "features", "cause"),
    [
        ([GOOD, ("other", "n1", 1)], {"new": ROW}, "'other' is new, so it needs"),
        ([GOOD, ("n1", "n2")], {"new": ROW}, r"must be \(source, target, weight\)"),
        ([GOOD, ("n1", "n2", float("nan"))], {"new": ROW}, "must be a finite number"),
        ([GOOD, ("n1", "new", 2.0)], {"new": ROW}, "with another weight"),
        ([GOOD, (None, "n1", 1)], {"new": ROW}, "must be an id"),
        ([GOOD], {"new": ROW, "n1": ROW}, "'n1' is in the graph already"),
        ([GOOD], {"new": ROW, "other": {"a": 1}}, "but the model's are"),
        ([GOOD], {"new": ROW, "other": ROW | {"a": "much"}}, "Node 'other'"),
        ([GOOD], {"new": ROW, "other": [float("inf")] * 8}, "NaN or infinite"),
        ([GOOD], {"new": [1, 2]}, "it has 2 features"),
        ([GOOD], [ROW], "features must be"),
        ({"knows": [GOOD]}, {"new": ROW}, "one unnamed relation"),
        (torch.zeros(2, 2), None, "list of"),
    ],
)
def test_a_refused_addition_changes_nothing(named, edges, features, cause):
    data, trained = named
    live = trained.bind(data)
    before = live.embed()
    with pytest.raises((TypeError, ValueError), match=cause):
        live.add(edges, features)
    assert torch.equal(live.embed(), before)
    live.add([GOOD], {"new": ROW})
    assert live.predict().ids == [*data.node_ids, "new"] and len(data.node_ids) == 60


def test_positions_must_go_on_without_a_gap():
    data = small_graph(60, x=None)
    with pytest.raises(ValueError, match="next new node's position is 60"):
        quick_fit(data, epochs=1).bind(data).add([(61, 0)])
    with pytest.raises(ValueError, match="new to the model"):
        quick_fit(data, epochs=1, node_table=4).bind(data).add([(60, 0)])


def test_threads_see_each_addition_whole():
    data = shop(16, 24, 80)
    trained = link_fit(data)
    live, alone = trained.bind(data), trained.bind(data)

    def serve(graph, user):
        graph.add([(f"new{user}", f"i{(user + n) % 24}") for n in range(4)])
        # The items' own scores depend on who came first, but the user's embedding does not.
        return graph.embed([f"new{user}"]), len(graph.recommend([f"new{user}"], k=24).targets[0])

    with ThreadPoolExecutor(4) as pool:
        found = list(pool.map(serve, [live] * 40, range(40)))
    close(found, [serve(alone, user) for user in range(40)])
    close(live.recommend(["u0"]).scores, alone.recommend(["u0"]).scores)


def test_a_request_reads_only_its_neighbourhood(monkeypatch):
    from pyg_sage_ext.graph.features import Features

    ring = torch.arange(5000)
    data = Data(torch.randn(5000, 8), torch.stack([ring, ring.roll(1)]))
    live, read, rows = quick_fit(small_graph(60), epochs=1).bind(data), [], Features.rows
    monkeypatch.setattr(Features, "rows", lambda self, n: read.append(len(n)) or rows(self, n))
    live.add([(7, 5000)], {5000: [0.0] * 8})
    live.predict([5000])
    assert max(read) == 2
