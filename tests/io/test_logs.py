"""Foreign keys, times of nodes, dated labels, and the columns of edges."""

from pathlib import Path

import pytest

from pyg_sage_ext import read_graph
from pyg_sage_ext.io.lists import read_edges
from pyg_sage_ext.io.options import Options
from pyg_sage_ext.io.read import read_tables

pytest.importorskip("yaml")

ORDERS = "order,shopper,day,amount\no1,ann,10,5\no2,ann,20,7\no3,,25,1\no4,bob,30,2\n"
CHURN = "shopper,day,churn,split\nann,15,no,train\nann,25,yes,test\nbob,35,no,val\n"
RATINGS = "user,film,stars,day,price,split\nu,a,4,1,9.5,train\nu,a,2,3,9.5,test\nv,a,,2,3,\n"
TYPES = {"source_type": "user", "target_type": "film"}


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def shop(
    orders=ORDERS,
    churn=CHURN,
    shoppers="id,joined\nann,1\nbob,28\n",
    keys="label_time: day",
    **options,
):
    for name, text in {"orders": orders, "churn": churn, "shoppers": shoppers}.items():
        Path(f"{name}.csv").write_text(text)
    Path("graph.yaml").write_text(
        "nodes:\n"
        f"  shopper: {{features: shoppers.csv, labels: churn.csv, label_column: churn, {keys}}}\n"
        "  order: {features: orders.csv, time_column: day, references: {shopper: shopper}}\n"
    )
    return read_graph(graph="graph.yaml", **options)


def edges(text, **options):
    Path("edges.csv").write_text(text)
    return read_graph("edges.csv", **options)


def test_a_key_is_a_relation_and_neither_it_nor_the_time_is_a_feature():
    data = shop()
    assert data["order", "shopper", "shopper"].edge_index.tolist() == [[0, 1, 3], [0, 0, 1]]
    assert data["shopper", "rev_shopper", "order"].edge_index.tolist() == [[0, 0, 1], [0, 1, 3]]
    assert data["order"].feature_names == ["amount"]
    assert data["order"].node_time.tolist() == [10, 20, 25, 30]


def test_a_log_needs_neither_ids_nor_features():
    data = shop("shopper,day\nann,10\nann,20\nbob,30\n")
    assert data["order"].num_nodes == 3 and "x" not in data["order"]
    assert data["order", "shopper", "shopper"].edge_index.tolist() == [[0, 1, 2], [0, 0, 1]]


def test_a_key_into_the_same_type_has_a_direction():
    Path("staff.csv").write_text("id,boss,age\n1,,50\n2,1,30\n3,1,40\n")
    Path("graph.yaml").write_text(
        "nodes:\n  staff: {features: staff.csv, references: {boss: staff}}\n"
    )
    data = read_graph(graph="graph.yaml")
    assert data["staff", "boss", "staff"].edge_index.tolist() == [[1, 2], [0, 0]]
    assert data["staff", "rev_boss", "staff"].edge_index.tolist() == [[0, 0], [1, 2]]


def test_an_id_has_a_label_and_a_part_at_each_of_its_times():
    store = shop()["shopper"]
    assert (store.label_index.tolist(), store.label_time.tolist()) == ([0, 0, 1], [15, 25, 35])
    assert (store.y.tolist(), store.test_mask.tolist()) == ([0, 1, 0], [False, True, False])


@pytest.mark.parametrize(("stated", "time"), [("latest", 30), ("22", 22), ("1970-01-02", 86_400)])
def test_one_time_serves_all_labels(stated, time):
    data = shop(churn="shopper,churn\nann,no\nbob,yes\n", keys=f"label_time: {stated}")
    assert data["shopper"].label_time.tolist() == [time, time]


def test_until_leaves_out_later_edges_and_keeps_the_labels():
    data = shop(until=20)
    assert data["order", "shopper", "shopper"].edge_index.tolist() == [[0, 1], [0, 0]]
    assert data["shopper"].label_time.tolist() == [15, 25, 35]


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (
            {"orders": ORDERS + "o5,cat,9,1\n"},
            r"orders.csv, row 6: .*'cat', which is not in shoppers",
        ),
        ({"orders": ORDERS + "o5,ann,soon,1\n"}, r"orders.csv, row 6: .*'soon'"),
        ({"churn": CHURN + "bob,,no,val\n"}, r"churn.csv, row 5: column 'day'"),
        ({"churn": CHURN + "ann,15,yes,train\n"}, r"churn.csv, row 5: 'ann' is listed above"),
        (
            {"churn": CHURN + "bob,5,no,val\n", "keys": "label_time: day, time_column: joined"},
            r"churn.csv, row 5: this label is earlier than 'bob'",
        ),
        ({"keys": "label_time: when"}, "'when', but must be a column of churn.csv, a date"),
        ({"until": "2024-01-01"}, "Give both in one unit"),
    ],
)
def test_a_fault_is_named_with_its_file_and_row(change, words):
    with pytest.raises(ValueError, match=words):
        shop(**change)


def test_edges_keep_their_labels_features_and_split():
    options = {"edge_label": "stars", "edge_features": "price", "time_column": "day"}
    store = edges(RATINGS, **TYPES, **options, task="regression")["user", "to", "film"]
    assert store.edge_label.nan_to_num(-1).tolist() == [4, 2, -1]
    assert store.edge_columns["price"].values.tolist() == [9.5, 9.5, 3]
    assert store.test_mask.tolist() == [False, True, False] and "edge_weight" not in store


def test_an_undirected_edge_has_its_row_in_both_directions():
    text = "source,target,kind,zip\nb,a,foe,007\nb,c,friend,7\n"
    data = edges(text, edge_label="kind", edge_features="zip", categorical="zip")
    assert [data.class_names[label] for label in data.edge_label] == [
        "foe",
        "foe",
        "friend",
        "friend",
    ]
    assert data.edge_columns["zip"].as_written().tolist() == ["007", "007", "7", "7"]


@pytest.mark.parametrize(
    ("text", "options", "words"),
    [
        ("source,target,kind\na,b,foe\nb,a,friend\n", {}, "another label.*directed=True"),
        (
            "source,target,kind\na,b,foe\na,b,friend\n",
            {"directed": True},
            "events, give `time_column`",
        ),
        ("source,target,kind\na,b,foe\n", {"edge_features": "kind"}, "is the label"),
        (
            "source,target,kind,copy\n" + "".join(f"a,b{n},{n % 2},{n % 2}\n" for n in range(60)),
            {"edge_features": "copy"},
            "a copy of the label",
        ),
    ],
)
def test_labels_of_edges_that_have_two_readings_are_refused(text, options, words):
    with pytest.raises(ValueError, match=words):
        edges(text, edge_label="kind", **options)


@pytest.mark.parametrize(("multilabel", "classes"), [(True, ["a", "b"]), (False, ["a|b", "b"])])
def test_multilabel_says_how_the_labels_of_edges_are_read(multilabel, classes):
    text = "user,film,tags\nu,x,a|b\nv,x,b\n"
    data = edges(text, **TYPES, edge_label="tags", multilabel=multilabel)
    assert data["user", "to", "film"].class_names == classes


@pytest.mark.parametrize(
    ("header", "column", "cells"),
    [("source,target,stars,fit\n", "fit", ["0.5 1", "1.5 2"]), ("", "4", ["0.5", "1.5"])],
    ids=["one vector", "no header"],
)
def test_a_file_of_pairs_gives_the_features_that_the_edges_had(header, column, cells):
    Path("edges.csv").write_text(header + "1,2,1,{}\n2,3,2,{}\n".format(*cells))
    options = Options(edges="edges.csv", edge_label="3", edge_features=column)
    graph, _ = read_tables(options)
    names = list(graph.edges[None].columns)
    pairs = read_edges("edges.csv", graph, None, Options(), [], names).examples
    assert pairs.nodes.tolist() == [[0, 1], [1, 2]]
    assert pairs.columns[names[0]].as_written().tolist() == cells


def test_a_stated_split_of_edges_needs_no_header():
    data = edges("1,2,0.5,train\n2,3,2,test\n", split_column=4, directed=True)
    assert (data.edge_weight.tolist(), data.test_mask.tolist()) == ([0.5, 2], [False, True])


@pytest.mark.parametrize(("keys", "task"), [("", "link"), (", split_column: split", None)])
def test_links_keep_their_split_beside_the_labels_of_nodes(keys, task):
    Path("ratings.csv").write_text("user,film,split\nu,a,train\nv,a,test\n")
    Path("users.csv").write_text("user,plan\nu,free\nv,pro\n")
    Path("graph.yaml").write_text(
        "nodes:\n  user: {labels: users.csv}\n"
        f"edges:\n  - {{edges: ratings.csv, source_type: user, target_type: film{keys}}}\n"
    )
    data = read_graph(graph="graph.yaml", task=task)
    assert data["user", "to", "film"].test_mask.tolist() == [False, True]
