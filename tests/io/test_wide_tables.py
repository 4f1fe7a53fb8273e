import datetime

import numpy as np
import pytest
import torch

from pyg_sage_ext.io.options import Options
from tests.io.files import TRIANGLE, cases, features_of, read, read_for_model, readings, saved


def table(*cells, name="v"):
    """A column of `cells` for the nodes a, b, c, ..., beside a column of numbers."""
    rows = (f'{"abcdefgh"[row]},{row},"{cell}"\n' for row, cell in enumerate(cells))
    return f"id,p,{name}\n{''.join(rows)}"


def numbers(data, name="v"):
    values = data.columns[name].values if data.x is None else data.x[:, -1]
    return [None if value != value else value for value in values.tolist()]


def test_a_columns_kind_follows_from_its_type_in_a_data_frame():
    pandas = pytest.importorskip("pandas")
    frame = pandas.DataFrame(
        {
            "id": ["a", "b", "c"],
            "age": pandas.array([31, None, 45], "Int64"),
            "paid": pandas.array([True, None, False], "boolean"),
            "zip": pandas.Categorical(["02134", None, "10001"]),
            "seen": pandas.to_datetime(["2024-01-31 10:00", None, "2024-02-01 00:00"], utc=True),
            "born": [datetime.date(1990, 1, 2), None, datetime.date(1980, 3, 4)],
            "tags": [["x", "y"], None, ["y"]],
            "place": [[0.5, 1.0], None, [2.0, 3.0]],
        }
    )
    data = read(features=frame)
    kinds = ["number", "yes/no", "category", "date", "date", "list", "vector"]
    assert list(data.summary["columns"].values()) == kinds
    assert all(column.empty().tolist() == [0, 1, 0] for column in data.columns.values())
    assert data.columns["place"].values[2].tolist() == [2, 3]


@pytest.mark.parametrize("option", ["categorical", "text", "date"])
def test_an_option_overrides_the_kind(option):
    data = read(features=table("20240101", "20240102", "20240103"), **{option: "V"})
    assert data.summary["columns"]["v"] == option.replace("categorical", "category")


@cases(
    {
        "unknown": ({"text": "w"}, "no column 'w' for `text`"),
        "twice": ({"text": "v", "categorical": "v"}, "column 'v', which is also given as category"),
        "ignored": ({"text": "v", "ignore_columns": "v"}, "column 'v', which .* is ignored"),
        "no date": ({"date": "v"}, "row 2: column 'v' holds 'x', but must be a date"),
    }
)
def test_an_option_that_does_not_fit_is_refused(text, expected):
    with pytest.raises(ValueError, match=expected):
        read(features=table("x", "y", "z"), **text)


def test_one_message_names_every_column_with_a_stray_word():
    text = "id,p,q,r,day\na,1,two,1,2024-01-01\nb,2,3,1,soon\nc,x,4,,2024-01-03\n"
    expected = "row 4: column 'p' holds 'x'.*row 2: column 'q' holds 'two'.*row 3: column 'day'"
    with pytest.raises(ValueError, match=f"(?s){expected}.*`categorical='day'`"):
        read(features=text)


def test_a_first_row_of_empty_cells_is_kept():
    data = read(features="a,NaN,NaN\nb,3,4\nc,5,6\n")
    assert numbers(data, "#2") == [None, 4, 6]


def test_the_summary_names_each_feature_with_its_kind():
    notes = read(features="id,account,age,city\na,70012,,Rome\nb,70013,2,Oslo\nc,70014,3,\n")
    assert notes.summary["notes"][2:4] == [
        "features.csv: number: 'account', 'age' (1 empty)",
        "features.csv: category: 'city' (1 empty)",
    ]


def test_a_repeated_row_may_have_gaps_but_must_agree():
    text = "id,p,city\na,,Rome\nb,2,Oslo\nc,3,Bern\na,,{}\n"
    assert read(features=text.format("Rome")).summary["repeated_features"] == 1
    with pytest.raises(ValueError, match="row 5: 'a' is listed above with other values"):
        read(features=text.format("Oslo"))


@cases(
    {
        "no header": "a\t0,1,0,1\nb\t1,1,0,0\nc\t0,0,0,2\n",
        "named feature": "node_id\tfeature\na\t0,1,0,1\nb\t1,1,0,0\nc\t0,0,0,2\n",
        "brackets": 'id,x\na,"[0, 1.0, 0, 1]"\nb,"[1, 1, 0, 0]"\nc,"[0, 0, 0, 2e0]"\n',
        "bars": "id,x\na,0|1|0|1\nb,1|1|0|0\nc,0|0|0|2\n",
        "PostgreSQL": "id\tx\na\t{0,1,0,1}\nb\t{1,1,0,0}\nc\t{0,0,0,2}\n",
        "tensors": "id;x\na;tensor([0, 1, 0, 1])\nb;tensor([1, 1, 0, 0])\nc;array([[0,0,0,2]])\n",
        "NumPy's text": "id,x\na,[0. 1. 0. 1.]\nb,[1. 1. 0. 0.]\nc,[0. 0. 0. 2.]\n",
    }
)
def test_a_vector_in_one_cell_is_the_nodes_row(text):
    expected = {"a": [0, 1, 0, 1], "b": [1, 1, 0, 0], "c": [0, 0, 0, 2]}
    assert features_of(read(features=text)) == expected


@pytest.mark.parametrize("names", ["is_train,is_test", "train_mask_0,val_mask_0"])
def test_other_flags_of_a_split_are_no_features(names):
    text = f"id,p,{names}\na,1,1,0\nb,2,0,1\nc,3,1,0\n"
    assert read(features=text).feature_names == ["p"]


@pytest.mark.parametrize("labels, val", [("features.csv", "val"), ("labels.csv", "valid")])
def test_mask_columns_are_the_split_and_not_features(labels, val):
    saved("labels.csv", "id,label\na,x\nb,y\nc,x\n")
    text = f"node_id,train_mask,{val}_mask,test_mask,f,label\n"
    text += "c,False,False,True,3,x\na,True,False,False,1,x\nb,False,True,False,2,y\n"
    data = read(features=text, labels=saved("features.csv", text).with_name(labels))
    assert features_of(data) == {"a": [1], "b": [2], "c": [3]}
    masks = torch.stack([data.train_mask, data.val_mask, data.test_mask])
    assert masks.equal(torch.eye(3, dtype=torch.bool))


def test_a_split_is_no_category_even_without_labels():
    assert read(features=table("train", "val", "test", name="split")).feature_names == ["p"]


@cases(
    {
        "fractions": "0.5,0.25\n0.75,1.5\n0.1,2\n",
        "flags": "0,1,0,1\n1,1,0,0\n0,0,0,1\n",
        "whole numbers": "12,1\n45,0\n33,1\n",
        "a header": "age,city\n31,Rome\n45,Oslo\n28,Rome\n",
    }
)
def test_a_table_without_ids_is_blamed_and_its_option_named(text):
    with pytest.raises(ValueError, match=r"^features\.csv: no name says .*`row_ids=True`"):
        read("0,1\n1,2\n", features=text)


def test_filling_features_does_not_hide_that_they_have_no_ids():
    readings(
        "0,1\n1,2\n", features="12,1\n45,0\n33,1\n", fill_features=True, match="`row_ids=True`"
    )


def test_a_model_has_its_columns_read_as_the_kinds_that_it_knows():
    features = saved("f.csv", "id,ZIP,note,age\na,02134,x,\nb,7,1,2\nc,7,2,3\n")
    options = Options(edges=saved("e.csv", TRIANGLE), features=features)
    data = read_for_model(options, {"age": "number", "zip": "category"})
    assert list(data.columns) == ["age", "zip"]
    assert "02134" in data.columns["zip"].cells
    with pytest.raises(ValueError, match=r"row 2: column 'age' holds ''.*numbers alone"):
        read_for_model(options, ["age"])


def test_a_table_that_float32_holds_exactly_is_kept_once():
    data = read(features="id,p,q\na,1,0.1\nb,2,0.2\nc,3,0.3\n")
    assert data.x.equal(torch.tensor([[1, 0.1], [2, 0.2], [3, 0.3]]))
    assert data.x.is_contiguous()
    assert list(data.columns) == ["q"]
    assert np.array_equal(data.columns["q"].values, [0.1, 0.2, 0.3])
