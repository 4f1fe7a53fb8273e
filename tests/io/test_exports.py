"""Tables as databases, pandas and other tools hand them over."""

from io import StringIO

import numpy as np
import pandas as pd
import pytest

from pyg_sage_ext.io.options import Options
from tests.io.files import edges_of, features_of, labels_of, read, read_for_model, readings, saved

PATH = "source,target\n1,2\n2,3\n3,4\n"


@pytest.mark.parametrize(
    ("header", "types"),
    [
        ("item_id,user_id", ("users", "items")),
        ("category_id,user_id", ("users", "categories")),
        ("ItemNr,Buyer", ("user", "item")),
        ("fk_item,buyerUserId", ("user", "item")),
        (":START_ID(Item),:END_ID(User)", ("user", "item")),
    ],
)
def test_an_end_that_is_named_after_a_type_holds_that_type(header, types):
    data = read(f"{header}\n1,1\n2,1\n3,2\n", source_type=types[0], target_type=types[1])
    assert [data[name].num_nodes for name in types] == [2, 3]


def test_dates_called_from_and_to_are_no_ends():
    text = "user,friend,from,to\na,b,2020-01-01,2021-01-01\nb,c,2020-02-01,2021-03-01\n"
    assert edges_of(read(text, directed=True)) == [("a", "b"), ("b", "c")]


@pytest.mark.parametrize("text", ["a likes b\nb likes c\n", "a likes x\nb likes y\n"])
def test_triples_offer_ends_that_work(text):
    options = {"header": False, "directed": True}
    chosen = readings(text, match="ends of an edge", **options)[-1]
    rows = [line.split() for line in text.splitlines()]
    assert edges_of(read(text, **options, **chosen)) == [(a, b) for a, _, b in rows]


def test_a_lone_negative_id_may_mean_no_node():
    text = "id,parent_id\n1,-1\n2,1\n3,1\n4,-1\n"
    empty, node = readings(text, match="may mean no node")
    assert read(text, **empty).node_ids == ["1", "2", "3"]
    assert "-1" in read(text, **node).node_ids


def test_a_key_called_id_does_not_hide_the_column_that_the_edges_name():
    edges, features = "user_id,friend_id\n1,2\n2,3\n", "id,user_id,age\n1,3,30\n2,1,10\n3,2,20\n"
    chosen = readings(edges, features=features, match="holds the ids")[-1]
    data = read(edges, features=features, ignore_columns="id", **chosen)
    assert features_of(data) == {"1": [10], "2": [20], "3": [30]}


def test_an_unnamed_index_is_not_mistaken_for_the_order_of_rows():
    edges = "source,target\n0,1\n1,2\n"
    frame = pd.DataFrame({"size": [0.5, 2.5, 1.5], "age": [30, 10, 20]}).sort_values("age")
    assert features_of(read(edges, features=frame))["0"] == [0.5, 30]
    offered = readings(edges, features=frame[["age", "size"]], match="index may hold the ids")
    assert {"row_ids": True} not in offered
    labels = pd.DataFrame({"label": [1, 0], "split": ["train", "test"]}, index=[2, 0])
    assert labels_of(read(edges, labels=labels)) == {"2": "1", "0": "0"}


def test_labels_by_row_are_refused_if_the_nodes_count_from_one():
    with pytest.raises(ValueError, match="seem to count from 1"):
        read(PATH, labels="x\ny\nx\ny\n", row_ids=True)


def test_the_types_of_pandas_are_read():
    frame = pd.DataFrame(
        {
            "id": [1, 2, 3, 4],
            "wait": pd.to_timedelta([1, 2, 3, 40], unit="D"),
            "month": pd.period_range("2020-01", periods=4, freq="M"),
            "band": pd.cut([1, 2, 8, 9], 2),
            "count": pd.arrays.SparseArray([0, 0, 2, 0]),
        }
    )
    before = frame.copy()
    kinds = read(PATH, features=frame).summary["columns"]
    assert kinds == {"wait": "number", "month": "date", "band": "category", "count": "number"}
    assert frame.equals(before)


def test_the_values_of_a_series_are_an_array():
    data = read("source,target\n0,1\n1,2\n", labels=pd.array(["x", None, "y"], "string"))
    assert labels_of(data) == {"0": "x", "2": "y"}


@pytest.mark.parametrize(
    ("name", "cells"),
    [
        ("subset", "train train holdout holdout"),
        ("part", "train test unlabeled train"),
        ("is_test", "0 0 1 1"),
    ],
)
def test_a_split_in_other_words_is_not_replaced(name, cells):
    rows = "".join(f"{i},{i % 2},9,{cell}\n" for i, cell in enumerate(cells.split(), 1))
    table = pd.read_csv(StringIO(f"id,label,age,{name}\n{rows}"))
    with pytest.raises(ValueError, match="split"):
        read(PATH, features=table, labels=table)
    assert "train_mask" not in read(PATH, features=table, labels=table, categorical=name)


def test_two_splits_must_agree():
    features = "id,age,split\n1,5,train\n2,6,train\n3,7,test\n4,8,test\n"
    labels = "id,label,split\n1,x,test\n2,y,train\n3,x,train\n"
    with pytest.raises(ValueError, match="different splits"):
        read(PATH, features=features, labels=labels)
    data = read(PATH, features=features, labels=labels, ignore_columns="split")
    assert data.test_mask.tolist() == [True, False, False, False]


def test_of_two_usual_names_for_the_label_neither_wins():
    offered = readings(PATH, labels="id,class,target\n1,3,0\n2,1,1\n", match="may be the label")
    assert offered == [{"label_column": "class"}, {"label_column": "target"}]


def test_the_label_in_other_codes_is_no_feature():
    ids = np.arange(40)
    frame = pd.DataFrame({"id": ids, "plan": np.array(["free", "pro"])[ids % 2]})
    frame = frame.assign(plan_id=7 - ids % 2, plan_age=ids % 3, colour=5 + ids % 2)
    edges = np.stack([ids, np.roll(ids, 1)])
    data = read(edges, features=frame, labels=frame, label_column="plan")
    assert data.feature_names == ["plan_age", "colour"]


def test_a_model_is_not_offered_another_kind_for_its_column():
    features = saved("later.csv", "id,age\n1,5\n2,6\n3,7\n4,old\n")
    with pytest.raises(ValueError, match="missing=") as refusal:
        read_for_model(Options(edges=saved("e.csv", PATH), features=features), {"age": "number"})
    assert "categorical" not in str(refusal.value)


def test_numbered_classes_are_not_taken_for_ids():
    edges, labels = "source,target\n0,1\n1,2\n", "label,split\n1,train\n0,test\n2,train\n"
    chosen = readings(edges, labels=labels, match="holds the ids")[-1]
    assert labels_of(read(edges, labels=labels, **chosen)) == {"0": "1", "1": "0", "2": "2"}
