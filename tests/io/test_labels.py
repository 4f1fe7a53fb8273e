import pytest

from tests.io.files import cases, labels_of, read, saved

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


def test_a_comma_that_may_be_decimal_parts_labels_with_a_warning():
    text = "id;y\na;0,5\nb;0\nc;5\n"
    assert labels_of(read(labels=text, warns="If it is decimal"))["a"] == {"0", "5"}
    assert labels_of(read(labels=text, multilabel=False, task="classification"))["a"] == "0,5"


def test_missing_label_option_says_which_text_is_missing():
    text = "id,y\na,NA\nb,-1\nc,0\n"
    assert labels_of(read(labels=text, missing_label=-1)) == {"a": "NA", "c": "0"}
    assert labels_of(read(labels=text, warns="took 'NA' for no|took -1")) == {"b": "-1", "c": "0"}


@pytest.mark.parametrize("other", ["CAFÉ", "cafe\u0301"])
def test_spellings_of_one_class_are_merged_with_a_warning(other):
    data = read(labels=f"id,y\na,café\nb,{other}\nc,café\n", warns="for one class")
    assert data.class_names == ["café"]


def test_classes_that_differ_by_a_full_stop_are_pointed_out():
    read(labels="id,y\na,red\nb,red.\n", warns="'red' and 'red.' for two classes")


def test_a_label_of_an_unknown_id_is_counted_with_a_warning():
    data = read(labels="id,y\na,x\nB,y\n", warns="left out 1 row .* 'B' in row 3.*is 'b' meant")
    assert (data.summary["unknown_ids"], labels_of(data)) == (1, {"a": "x"})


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
    with pytest.raises(ValueError, match=r"60 different values in 60.*`task` regression"):
        read(CHAIN, labels=prices, task="classification")
    assert len(read(CHAIN, labels=column_of([*range(60), *["other"] * 99]), warns="other").y) == 300
    with pytest.raises(ValueError, match="60 different values in 60"):
        read(CHAIN, labels=column_of(f"name{i}" for i in range(60)))


@pytest.mark.parametrize("cells", [[7 * (i % 100) for i in range(300)], [0.5, 1.5, 2] * 4])
def test_many_numbers_or_fractions_are_classes_with_a_warning_that_names_regression(cells):
    read(CHAIN, labels=column_of(cells), warns="different numbers .* `task` regression")
    data = read(CHAIN, labels=column_of(cells), task="classification")
    assert len(data.class_names) == len(set(cells))


@pytest.mark.parametrize("word", ["unknown", "None", "tbd"])
def test_a_word_among_numbered_classes_is_pointed_out(word):
    text = f"id,y\na,1\nb,2\nc,{word}\n"
    read(labels=text, warns=f"took '{word}' for a class.*`missing_label`")
    assert read(labels=text, missing_label=word).y.tolist() == [0, 1, -1]


@pytest.mark.parametrize("cells", ["licit illicit Unknown", "1 2 -1", "0 1 -999"])
def test_another_likely_mark_for_no_label_is_pointed_out(cells):
    text = "id,y\na,{}\nb,{}\nc,{}\n".format(*cells.split())
    read(labels=text, warns=f"took '?{cells.split()[2]}'? for a class.*`missing_label`")
    assert read(labels="id,y\na,-1\nb,1\n").class_names == ["-1", "1"]


@cases(
    {
        "empty cell": ("id,y\nb,-1\nc,\na,20240101.5\n", {}),
        "no row": ("id,y\nb,-1\na,20240101.5\n", {}),
        "marks": ("id,y\nb,-1\nc,N/A\na,20240101.5\nc,#DIV/0!\n", {}),
        "own mark": ("id,y\nb,-1\nc,-999.0\na,20240101.5\n", {"missing_label": -999}),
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
        "a word": ("id,y\na,1\nb,high\n", "row 3: column 'y' holds 'high'.*`task` classif"),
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
