import numpy as np
import pytest
import torch

from pyg_sage_ext.io.options import Options
from tests.io.files import (
    TRIANGLE,
    cases,
    features_of,
    labels_of,
    read,
    read_for_model,
    readings,
    saved,
)

WIDE = {"a": [1, 2], "b": [3, 4], "c": [5, 6]}
SPARSE = {"a": [1, 0, 1], "b": [0, 1, 0], "c": [0, 0, 0]}


def test_features_are_joined_by_id_and_ids_come_back_as_typed():
    data = read("007,145647315578475123\n", features="id,f\n145647315578475123,2\n007,1\n")
    assert features_of(data) == {"007": [1], "145647315578475123": [2]}


@cases(
    {
        "no header": "c,5,6\na,1,2\nb,3,4\n",
        "unusual names": "who,p,q\nc,5,6\na,1,2\nb,3,4\n",
        "numbers for names": "id,0,1\nc,5,6\na,1,2\nb,3,4\n",
        "index holds the ids": ",p,q\nc,5,6\na,1,2\nb,3,4\n",
        "ids under any name": "p,who,q\n5,c,6\n1,a,2\n3,b,4\n",
        "a column named feature": "id,feature,age\nc,5,6\na,1,2\nb,3,4\n",
        "index beside the ids": "Unnamed: 0,ID,p,q\n0,c,5,6\n1,a,1,2\n2,b,3,4\n",
        "ids last": "p,q,node_id\n5,6,c\n1,2,a\n3,4,b\n",
        "repeated row": "id,p,q\nc,5,6\na,1,2\nb,3,4\na,1,2\n",
        "pandas defaults": "0,1,2\nc,5,6\na,1,2\nb,3,4\n",
        "whole floats in JSON": '{"c": [5.0, 6.0], "a": [1.0, 2.0], "b": [3.0, 4.0]}',
        "vectors in JSON": '{"c": [5.00, 6], "a": [1, 2], "b": [3, 4]}',
    }
)
def test_a_wide_table_is_dense(text):
    data = read(features=text)
    assert data.x.layout == torch.strided
    assert features_of(data) == WIDE


def test_a_first_row_without_a_header_is_kept_though_its_node_has_no_edges():
    assert features_of(read(features="z,7,8\na,1,2\nb,3,4\nc,5,6\n"))["z"] == [7, 8]


def test_saved_row_numbers_are_not_taken_for_ids():
    text = ",user,%\n0,1,10\n1,0,20\n"
    found = readings("0,1\n", features=text, match="which column holds the ids")
    assert found == [{"id_column": 1}, {"id_column": "user"}]
    assert features_of(read("0,1\n", features=text, id_column="user")) == {"0": [20], "1": [10]}


def test_years_above_numbers_are_a_header():
    data = read(features="gene,2019,2020,2021\na,1,2,3\nb,1,2,3\nc,1,2,3\n")
    assert data.feature_names == ["2019", "2020", "2021"]


@cases(
    {
        "long": "node_id,feature_id,value\nb,7,1\na,30,1\na,2,1\nc,2,0\n",
        "long, no values": "node,feature\nb,7\na,30\na,2\nc,\n",
        "long, no header": "b,7,1\na,30,1\na,2,1\nc,2,0\nc,7,0\n",
        "JSON": '{"b": [7], "a": [30, 2], "c": []}',
        "JSON of strings": '{"b": ["7"], "a": ["30", 2.0], "c": []}',
        "JSON of objects": '{"b": {"7": 1}, "a": {"30": 1, "2": 1.0}, "c": {}}',
        "JSON with a repeated key": '{"a": [30], "b": [7], "a": [2], "c": []}',
    }
)
def test_a_long_table_or_a_list_of_ids_stays_sparse(text):
    data = read(features=text)
    assert data.x.layout == torch.sparse_csr
    assert data.feature_names == ["2", "7", "30"]
    assert features_of(data) == SPARSE


@cases(
    {
        "long": "id,feature,value\na,x,2\nb,x,1\nc,x,1\na,x,2\n",
        "JSON": '{"a": {"x": 2, "x": 2}, "b": {"x": 1}, "c": {"x": 1}}',
    }
)
def test_a_repeated_cell_is_not_added_up(text):
    data = read(features=text)
    assert features_of(data)["a"] == [2]
    assert data.summary["repeated_features"] == 1


def test_a_repeated_feature_id_in_a_list_counts_once():
    assert features_of(read(features='{"a": [4, 4], "b": [4], "c": []}'))["a"] == [1]


def test_lists_of_zeros_and_ones_are_vectors_and_not_feature_ids():
    data = read(features='{"a": [1, 0, 1], "b": [0, 1, 0], "c": [0, 0, 0]}')
    assert features_of(data) == SPARSE


def test_lists_of_one_length_may_be_vectors_or_feature_ids():
    text = '{"a": [31, 170, 2], "b": [45, 181, 0], "c": [28, 164, 2]}'
    vectors, ids = (
        read(features=text, **each) for each in readings(features=text, match="all hold 3")
    )
    assert features_of(vectors)["b"] == [45, 181, 0] and ids.x.shape == (3, 8)


def test_options_choose_the_columns():
    text = "n,who,p,city,q\n1,c,5,Rome,6\n2,a,1,Oslo,2\n3,b,3,Bern,4\n"
    data = read(features=text, id_column="who", ignore_columns=["n", "city"])
    assert (features_of(data), data.feature_names) == (WIDE, ["p", "q"])
    long = "who,count,word\nb,1,7\na,1,30\na,1,2\nc,0,2\n"
    assert features_of(read(features=long, feature_id_column="word")) == SPARSE


@pytest.mark.parametrize("name", ["nodes.csv", "copy.csv"])
def test_labels_and_split_are_never_features(name):
    text = "id,p,kind,q,split\na,1,0,2,train\nb,3,1,4,val\nc,5,0,6,test\n"
    features, labels = saved("nodes.csv", text), saved(name, text)
    data = read(features=features, labels=labels, label_column="kind")
    assert features_of(data) == WIDE
    assert labels_of(data) == {"a": "0", "b": "1", "c": "0"}


def test_a_column_with_the_name_of_the_labels_is_no_feature():
    data = read(features="id,p,Value,q\na,1,7,2\nb,3,8,4\nc,5,9,6\n", labels="id,value\na,1\n")
    assert features_of(data) == WIDE and "'Value', as a copy" in str(data.summary["notes"])


@pytest.mark.parametrize("values", [["0", "1"], ["cat", "dog", "eel"], ["0.25", "7", "-3"]])
@pytest.mark.parametrize("header", ["id,p,twin,q\n", ""])
def test_a_copy_of_the_labels_is_no_feature_and_a_later_file_may_have_it(values, header):
    def files(count):
        labels = [values[node % len(values)] for node in range(count)]
        rows = "".join(
            f"n{n},{n}.5,{y if n else ''},{y == values[0]:d}5\n" for n, y in enumerate(labels)
        )
        labels = "id,y\n" + "".join(f"n{node},{y}\n" for node, y in enumerate(labels[:-1]))
        task = "regression" if "7" in values else None
        return {"edges": "n0,n1\n", "features": header + rows, "labels": labels, "task": task}

    assert len(read(**files(6)).summary["columns"]) == 3  # It may be chance.
    data = read(**files(60))
    assert data.x.shape == (60, 2) and "a copy of the labels" in str(data.summary["notes"])
    options = Options.replay(data.read_options, {"edges": "edges.csv", "features": "features.csv"})
    assert read_for_model(options, data.summary["columns"], data.read_options).x.equal(data.x)


def test_a_copy_of_the_labels_is_left_out_though_its_kind_is_given():
    features = "id,p,team,q\na,1,7,2\nb,3,8,4\nc,5,9,6\n"
    assert features_of(read(features=features, labels="id,team\na,1\n", categorical="team")) == WIDE


def test_a_table_without_ids_is_asked_about():
    text = "p,q\n0.5,6\n1.5,2\n3.5,4\n"
    by_row = readings("0,1\n1,2\n", features=text, match="which column holds the ids")[-1]
    assert features_of(read("0,1\n1,2\n", features=text, **by_row))["2"] == [3.5, 4]


def test_recbole_names_the_kind_of_a_column():
    text = "user_id:token\tzip:token\tage:float\na\t85711\t3\nb\tT8H1N\t4\nc\t94043\t5\n"
    assert read(features=text).summary["columns"] == {
        "zip:token": "category",
        "age:float": "number",
    }


def test_missing_names_further_marks_of_an_empty_cell():
    text = "id,n\na,3\nb,Unknown\nc,5\n"
    marks = readings(features=text, match="row 3: column 'n' holds 'Unknown'")[0]
    assert marks == {"missing": ["Unknown"]}
    assert read(features=text, **marks).columns["n"].empty().tolist() == [0, 1, 0]


def test_labels_are_not_features_under_another_path_to_their_file():
    path = saved("nodes.csv", "a,1,2,0\nb,3,4,1\nc,5,6,0\n")
    assert features_of(read(features=path, labels=path.resolve(), label_column=4)) == WIDE


def test_a_models_vocabulary_picks_its_columns_from_a_wider_table():
    features = saved("f.csv", "id,Q,kind,P\na,2,x,1\nb,4,y,3\nc,6,x,5\n")
    data = read_for_model(Options(edges=saved("e.csv", TRIANGLE), features=features), ["p", "q"])
    assert (features_of(data), data.feature_names) == (WIDE, ["p", "q"])


@cases(
    {
        "two rows": ("id,p\na,1\nb,2\nc,3\na,4\n", "row 5: 'a' is listed above with other values"),
        "two values": ("id,feature,value\na,x,1\nb,x,1\nc,x,1\na,x,2\n", "row 5: feature 'x' of"),
        "two names": ("id,p,p\na,1,2\nb,3,4\nc,5,6\n", "several columns named 'p'"),
        "total": ("id,p\na,1\nb,2\nc,3\nTotal,6\n", "row 5: 'Total' .* a total"),
        "cut JSON": ('{"a": [1], "b": [', "features.json is not valid JSON"),
        "half an emoji": (r'{"a": ["\ud83d"], "b": [], "c": []}', "Cannot read features.json"),
        "nested JSON": ('{"a": [[1]], "b": [2], "c": []}', "value of 'a' is nested"),
        "mixed JSON": ('{"a": [1], "b": 2, "c": []}', "value of 'b'"),
        "null in JSON": ('{"a": [1], "b": [null], "c": []}', "row 2: .*needs an id"),
        "NaN in JSON": ('{"a": [0.5], "b": [NaN], "c": [1]}', "row 2: .*finite number"),
        "ragged vectors": (
            '{"a": [0.5, 1], "b": [2], "c": [1, 2]}',
            "row 2: .*another has 2 numbers",
        ),
        "no features": ('{"a": [], "b": [], "c": []}', "gives no node any feature"),
    }
)
def test_bad_features_are_refused_with_their_cause(text, expected):
    with pytest.raises(ValueError, match=expected):
        read(features=text)


@pytest.mark.parametrize("dtype", ["float16", "float32"])
def test_a_npy_matrix_stays_in_its_file_and_its_ids_are_row_numbers(dtype, tmp_path):
    np.save("x.npy", np.arange(8, dtype=dtype).reshape(4, 2))
    data = read("2,0\n", features=tmp_path / "x.npy", directed=True)
    assert (data.num_nodes, data.edge_index.tolist()) == (4, [[2], [0]])
    assert data.x.dtype == getattr(torch, dtype)
    assert "node_ids" not in data
    np.load("x.npy", mmap_mode="r+")[3, 1] = 99
    assert data.x[3].tolist() == [6, 99]


def test_feature_ids_name_the_rows_of_a_matrix():
    x = np.array([[5, 6], [1, 2], [3, 4]], np.float32)
    assert features_of(read(features=x, feature_ids=["c", "a", "b"])) == WIDE
    for text in ("c\na\nb\n", "id\nc\na\nb\n"):
        assert features_of(read(features=x, feature_ids=saved("ids.txt", text))) == WIDE
    for text, message in (("c\na\n", "has 2 ids, but .* 3 rows"), ("c\na\na\n", "'a' repeatedly")):
        with pytest.raises(ValueError, match=message):
            read(features=x, feature_ids=saved("ids.txt", text))


@pytest.mark.parametrize(
    "edges, x, message",
    [
        ("1,2\n", np.ones((2, 1)), "node '2' has no features.*0 to 1"),
        ("1,1000000000000000\n", np.ones((2, 1)), "node '1000000000000000' has no features"),
        ("0,0.6\n", np.ones((2, 1)), "node '0.6' has no features"),
        ("0,1\n", np.array([[1], [np.nan]], np.float16), r"x\.npy: \[1, 0\] is nan"),
        ("0,1\n", np.ones(2), r"x\.npy has shape \(2,\)"),
        ("0,1\n", np.ones((2, 1), ">f4"), r"x\.npy holds >f4"),
        ("0,1\n", np.array([[{}], [{}]]), r"x\.npy is not a whole"),
    ],
)
def test_a_bad_matrix_is_refused_with_its_cause(edges, x, message, tmp_path):
    np.save("x.npy", x)
    with pytest.raises(ValueError, match=message):
        read(edges, features=tmp_path / "x.npy")
