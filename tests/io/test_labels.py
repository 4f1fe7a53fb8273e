import pytest

from tests.io.files import cases, labels_of, read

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
    assert labels_of(read(labels=text, multilabel=False))["a"] == "0,5"


def test_missing_label_option_says_which_text_is_missing():
    text = "id,y\na,NA\nb,-1\nc,0\n"
    assert labels_of(read(labels=text, missing_label=-1)) == {"a": "NA", "c": "0"}
    assert labels_of(read(labels=text, warns="took 'NA' for no|took -1")) == {"b": "-1", "c": "0"}


@pytest.mark.parametrize("other", ["CAFÉ", "cafe\u0301"])
def test_spellings_of_one_class_are_merged_with_a_warning(other):
    data = read(labels=f"id,y\na,café\nb,{other}\nc,café\n", warns="for one class")
    assert data.class_names == ["café"]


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


def test_amounts_are_refused_as_classes():
    rows = "".join(f"{i},{i + 0.5}\n" for i in range(60))
    with pytest.raises(ValueError, match="60 different values in 60"):
        read("".join(f"{i},0\n" for i in range(60)), labels="id,price\n" + rows)
