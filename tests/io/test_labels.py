import numpy as np
import pytest

from tests.io.files import cases, labels_of, read, readings, saved

SEVERAL = {"a": {"x", "y"}, "b": {"y"}}


@cases(
    {
        "lone column": "who,team\nb,red\na,blue\n",
        "no header": "b,red\na,blue\n",
        "empty cell": "id,team\nb,red\nc,\na,blue\n",
        "first cell empty, no header": "c,\nb,red\na,blue\n",
        "lone id": "id,team\nb,red\nc\na,blue\n",
        "named label": "id,name,Label\nb,Bo,red\na,Al,blue\n",
        "repeated row": "id,team\nb,red\na,blue\nb,red\n",
        "JSON": '{"b": "red", "a": "blue", "c": null}',
    }
)
def test_labels_are_joined_by_id_and_may_be_missing(text):
    data = read(labels=text)
    assert data.class_names == ["blue", "red"]
    assert data.y.tolist() == [0, 1, -1]


def test_numbers_are_classes_in_order_of_value_without_the_point_that_pandas_adds():
    data = read(labels="id,y\na,10.0\nb,9\nc,10\n")
    assert (data.class_names, data.y.tolist()) == (["9", "10"], [1, 0, 1])


@cases(
    {
        "commas": ('id,y\na,"Paris, France"\nb,"Lyon, France"\n', "Paris, France"),
        "spaces": ("id,y\na,New York\nb,York\n", "New York"),
        "None": ("id,y\na,None\nb,Mild\n", "None"),
        "letters": ("id,y\na,A\nb,a\n", "A"),
        "minus one": ("id,y\na,-1\nb,1\n", "-1"),
    }
)
def test_a_label_is_kept_as_typed(text, expected):
    assert labels_of(read(labels=text))["a"] == expected


@cases(
    {
        "bars": "id,tags\na,x|y\nb,y\n",
        "semicolons": "id,tags\na,y; x\nb,y\n",
        "commas": 'id,tags\na,"x,y"\nb,y\n',
        "Python lists": "id,tags\na,\"['x', 'y']\"\nb,['y']\n",
        "columns": "id,x,y\na,1,1\nb,0,1\nc,,\n",
        "columns of booleans": "id,x,y\na,True,True\nb,False,True\n",
        "JSON": '{"a": ["x", "y"], "b": ["y"], "c": null}',
    }
)
def test_a_node_may_have_several_labels(text):
    data = read(labels=text)
    assert labels_of(data) == SEVERAL
    assert data.y[2].tolist() == [-1, -1]


def test_multilabel_option_gathers_rows_or_keeps_cells_whole():
    assert labels_of(read(labels="id,tag\na,x\nb,y\na,y\n", multilabel=True)) == SEVERAL
    assert labels_of(read(labels="id,tag\na,x|y\nb,y\n", multilabel=False))["a"] == "x|y"
    assert labels_of(read(labels='{"a": ["x"], "b": []}')) == {"a": {"x"}, "b": set()}


@pytest.mark.parametrize("cells", [("0,5", "0", "5"), ("[0, 10]", "[10, 20]", "[0, 10]")])
def test_a_cell_that_may_be_one_label_or_several_is_asked_about(cells):
    text = "id;y\na;{}\nb;{}\nc;{}\n".format(*cells)
    several, one = readings(labels=text, match="may be one label or several")
    assert len(labels_of(read(labels=text, **several))["a"]) == 2
    assert labels_of(read(labels=text, task="classification", **one))["a"] == cells[0]


@pytest.mark.parametrize("cells", ["AA Aa aa", "C++ C# C", "licit illicit unknown"])
def test_classes_are_as_written(cells):
    text = "id,y\na,{}\nb,{}\nc,{}\n".format(*cells.split())
    assert list(labels_of(read(labels=text)).values()) == cells.split()


@pytest.mark.parametrize("other", ["CAFÉ", "cafe\u0301", "café."])
def test_two_spellings_that_may_be_one_class_are_asked_about(other):
    text = f"id,y\na,café\nb,{other}\n"
    [written] = readings(labels=text, match="may be one class")
    assert labels_of(read(labels=text, **written)) == {"a": "café", "b": other}


@pytest.mark.parametrize(
    "cells", ["EU APAC NA", "+ + -", "1 2 unknown", "1 2 None", "1 2 -1", "0 1 -999"]
)
def test_a_cell_that_may_be_a_class_or_none_is_asked_about(cells):
    text, mark = "id,y\na,{}\nb,{}\nc,{}\n".format(*cells.split()), cells.split()[2]
    empty, kept = readings(labels=text, match="may mean that a node has no label")
    assert "c" not in labels_of(read(labels=text, **empty))
    assert labels_of(read(labels=text, **kept))["c"] == mark


@pytest.mark.parametrize("cells", ["1 2 NA", "1 2 -", "x y NaN", "x y N/A", "x y \\N", "x y #REF!"])
def test_a_usual_mark_for_no_label_needs_no_flag(cells):
    assert read(labels="id,y\na,{}\nb,{}\nc,{}\n".format(*cells.split())).y.tolist() == [0, 1, -1]


def test_a_mark_for_the_labels_alone_spares_ids_and_features():
    nodes = saved("nodes.csv", "id,p,y\n0,0,5\n1,7,0\n")
    data = read("0,1\n", features=nodes, labels=nodes, label_column="y", missing="labels=0")
    assert (data.x.tolist(), labels_of(data)) == ([[0], [7]], {"0": "5"})


def test_a_point_that_may_separate_thousands_is_not_dropped_from_a_class():
    text = "id;y\na;500\nb;1.000\nc;2.000\n"
    point, comma = readings(labels=text, match="row 3: .*thousands separator")
    assert read(labels=text, **point).class_names == ["1", "2", "500"]
    assert read(labels=text, **comma).class_names == ["500", "1000", "2000"]


def test_a_label_of_an_unknown_id_is_counted_unless_it_is_a_slip():
    data = read(labels="id,y\na,x\nz,y\n")
    assert (data.summary["unknown_ids"], labels_of(data)) == (1, {"a": "x"})
    with pytest.raises(ValueError, match=r"row 3: node 'B' is not in the graph.*is 'b' meant"):
        read(labels="id,y\na,x\nB,y\n")
    with pytest.raises(ValueError, match=r"row 3: node '2' is not in .* 0 to 1"):
        read("0,1\n", features=np.eye(2), labels="id,y\n1,x\n2,y\n")


@cases(
    {
        "in the features": ("id,p,split", "id,y"),
        "under another name": ("id,p", "id,y,set"),
        "under another name in the features": ("id,p,fold", "id,y"),
        "as flags": ("id,p,is_train,is_test", "id,y"),
        "as bare flags": ("id,p", "id,y,train,test"),
    }
)
def test_a_split_takes_effect_wherever_it_stands(text, expected):
    def table(names):
        cells = {"id": "abc", "p": "123", "y": "xyx", "train": "110", "test": "001"}
        words = ["train", "train", "test"]
        columns = (cells.get(name.removeprefix("is_"), words) for name in names.split(","))
        return "\n".join([names, *map(",".join, zip(*columns, strict=True))])

    data = read(features=table(text), labels=table(expected))
    assert (data.train_mask.tolist(), data.test_mask.tolist()) == ([1, 1, 0], [0, 0, 1])
    assert data.feature_names == ["p"] and data.class_names == ["x", "y"]


def test_two_splits_are_asked_about():
    text = "id,y,s0,s1\na,x,train,test\nb,y,test,train\n"
    second = readings(labels=text, match="may be the split")[1]
    assert read(labels=text, **second).test_mask.tolist() == [1, 0, 0]


def test_a_split_column_gives_only_the_masks_that_it_names():
    data = read(labels="id,y,Split\nc,x,TEST\na,y,Training\nb,x,\n")
    assert data.train_mask.tolist() == [True, False, False]
    assert data.test_mask.tolist() == [False, False, True]
    assert "val_mask" not in data
    named = read(labels="id,fold,y\nb,valid,x\n", split_column="fold")
    assert named.val_mask.tolist() == [False, True, False]


@cases(
    {
        "two columns": ("id,name,team\na,Al,red\n", "any of 'name', 'team'.*`label_column`"),
        "two labels": ("id,y\na,x\nb,x\na,y\n", "row 4: 'a' is listed above.*`multilabel`"),
        "two splits": ("id,y,split\na,x,train\na,x,test\n", "row 3: 'a' .* another split"),
        "bad split": ("id,y,split\na,x,train\nb,x,holdout\n", "row 3: .*'holdout', but a split"),
        "no known id": ("who,y\n1,x\n2,y\n", "no id in column 'who' is in the graph"),
        "all missing": ("id,y\na,\nb,\n", "gives none of the graph's nodes a label"),
        "short row": ("id,name,label\na,Al,x\nb,y\n", "row 3: it has 2 cells"),
        "vectors": ('{"a": [0, 1, 1], "b": [1, 0, 0]}', "vectors of 0 and 1"),
    }
)
def test_bad_labels_are_refused_with_their_cause(text, expected):
    with pytest.raises(ValueError, match=expected):
        read(labels=text)


CHAIN = "".join(f"{i},0\n" for i in range(300))


def column_of(cells):
    return "id,price\n" + "".join(f"{i},{cell}\n" for i, cell in enumerate(cells))


def test_numbers_that_cannot_be_classes_are_amounts_and_names_are_refused():
    prices = column_of(i + 0.5 for i in range(60))
    assert read(CHAIN, labels=prices).y[:3].tolist() == [0.5, 1.5, 2.5]
    with pytest.raises(ValueError, match=r"60 different values in 60.*`task='regression'`"):
        read(CHAIN, labels=prices, task="classification")
    assert len(read(CHAIN, labels=column_of([*range(60), *["other"] * 99]), missing="").y) == 300
    with pytest.raises(ValueError, match="60 different values in 60"):
        read(CHAIN, labels=column_of(f"name{i}" for i in range(60)))


@pytest.mark.parametrize("cells", [[7 * (i % 100) for i in range(300)], [0.5, 1.5, 2] * 4])
def test_many_numbers_or_fractions_need_a_task(cells):
    amounts, classes = readings(CHAIN, labels=column_of(cells), match="different numbers")
    assert read(CHAIN, labels=column_of(cells), **amounts).y[:3].tolist() == cells[:3]
    data = read(CHAIN, labels=column_of(cells), **classes)
    assert len(data.class_names) == len(set(cells))


@cases(
    {
        "empty cell": ("id,y\nb,-1\nc,\na,20240101.5\n", {}),
        "no row": ("id,y\nb,-1\na,20240101.5\n", {}),
        "marks": ("id,y\nb,-1\nc,N/A\na,20240101.5\nc,#DIV/0!\n", {}),
        "own mark": ("id,y\nb,-1\nc,-999.0\na,20240101.5\n", {"missing": -999}),
        "decimal commas": ("id;y\nb;-1\nc;\na;20.240.101,5\n", {}),
        "currency": ('id,y\nb,-$1\nc,\na,"$20,240,101.50"\n', {}),
        "JSON": ('{"b": -1, "c": null, "a": 20240101.5}', {}),
    }
)
def test_a_regression_target_keeps_its_digits_and_its_gaps(text, expected):
    data = read(labels=text, task="regression", **expected)
    assert data.y[:2].tolist() == [20240101.5, -1] and data.y[2].isnan()
    assert "class_names" not in data


@pytest.mark.parametrize("task", [None, "regression"])
def test_several_regression_targets_have_gaps_of_their_own(task):
    text = "id,p,f,q\na,1.5,7,\nb,,8,4\nc,5,9,6\na,1.5,7,\n"
    path = saved("nodes.csv", text)
    data = read(features=path, labels=path, label_column=["p", "q"], task=task)
    assert data.y.nan_to_num(-9).tolist() == [[1.5, -9], [-9, 4], [5, 6]]
    assert (data.target_names, data.feature_names) == (["p", "q"], ["f"])


@cases(
    {
        "a word": ("id,y\na,1\nb,high\n", "row 3: column 'y' holds 'high', but must be a finite"),
        "infinite": ("id,y\na,1\nb,inf\n", "row 3: column 'y' holds 'inf'"),
        "two values": ("id,y\na,1\na,2\n", "row 3: 'a' is listed above with another value"),
        "no values": ("id,y\na,\nb,NA\n", "gives none of the graph's nodes a label"),
    }
)
def test_a_bad_regression_target_is_refused_with_its_cause(text, expected):
    with pytest.raises(ValueError, match=expected):
        read(labels=text, task="regression")


def test_columns_of_masks_are_the_split():
    text = "id,y,train_mask,valid_mask,test_mask\na,x,True,0,0\nb,y,False,1,0\nc,x,False,0,1\n"
    data = read(labels=text)
    masks = [data[f"{part}_mask"].tolist() for part in ("train", "val", "test")]
    assert masks == [[1, 0, 0], [0, 1, 0], [0, 0, 1]]
    with pytest.raises(ValueError, match=r"row 2: column 'valid_mask' .* one part only"):
        read(labels=text.replace("True,0", "True,1"))


def test_a_negative_number_counts_columns_from_the_last():
    assert labels_of(read(labels="a,1,x\nb,1,y\n", label_column=-1)) == {"a": "x", "b": "y"}
    assert labels_of(read(labels="id,1,-2,z\na,p,q,r\n", label_column=-1)) == {"a": "r"}
    assert labels_of(read(labels="id,-2,1,z\na,p,q,r\n", label_column=-2)) == {"a": "p"}


def test_split_by_gives_each_node_its_time():
    data = read(labels="id,y,day\nb,x,1970-01-02\na,y,1970-01-01T01:00+01:00\n", split_by="day")
    assert data.node_time.nan_to_num(-1).tolist() == [0, 86400, -1]
    data = read(features="id,year\na,3\nb,1\nc,2\n", labels="id,y\na,x\n", split_by="year")
    assert data.node_time.tolist() == [3, 1, 2]
