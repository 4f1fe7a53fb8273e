"""What a model remembers of its files' options, and how that applies to other files."""

import json
from pathlib import Path

import pytest

from pyg_sage_ext import read_graph
from pyg_sage_ext.cli.main import main
from pyg_sage_ext.io.options import Options
from tests.io.files import TRIANGLE, edges_of, features_of, read, read_for_model, saved

USERS = "id,user_id,p\nc,a,1\na,b,2\nb,c,3\n"


@pytest.fixture
def record():
    options = {"id_column": "user_id", "ignore_columns": "id", "label_column": "y"}
    data = read(features=USERS, labels="user_id,y\na,x\n", directed=True, **options)
    return json.loads(json.dumps(data.read_options))


def replayed(record, features, **given):
    files = {"edges": saved("e.csv", TRIANGLE), "features": features and saved("f.csv", features)}
    return read_for_model(Options.replay(record, files | given), None, record)


def test_a_graph_records_its_options_without_the_paths(record):
    columns = {"id_column": "user_id", "ignore_columns": ["id"], "label_column": ["y"]}
    assert record == {"directed": True, "weighted": False, **columns}


def test_remembered_options_read_new_files_as_the_old_ones(record):
    data = replayed(record, USERS)
    assert features_of(data) == {"a": [1], "b": [2], "c": [3]} and data.directed
    assert replayed(record, None).x is None


def test_a_given_option_outranks_a_remembered_one(record):
    data = replayed(record, USERS, id_column="id", ignore_columns="user_id")
    assert features_of(data) == {"a": [2], "b": [3], "c": [1]}
    weighted = saved("w.csv", "source,target,km\na,b,2\n")
    assert replayed(record, None, edges=weighted, weight_column="km").edge_weight.tolist() == [2]


def test_a_remembered_column_that_a_file_lacks_is_refused(record):
    with pytest.raises(ValueError, match=r"no column 'user_id' for `id_column`. The model was"):
        replayed(record, "node,p\na,1\nb,2\nc,3\n")
    data = replayed(record, "node,p\na,1\nb,2\nc,3\n", id_column="node")
    assert features_of(data) == {"a": [1], "b": [2], "c": [3]}


def test_columns_that_were_found_by_position_are_found_again_by_name():
    record = read("who,whom\n1,2\n", features="key,p\n1,2\n2,1\n", directed=True).read_options
    data = replayed(record, "p,key\n2,1\n1,2\n", edges=saved("new.csv", "whom,who\n2,1\n"))
    assert edges_of(data) == [("1", "2")] and features_of(data) == {"1": [2], "2": [1]}


def test_the_decimal_mark_of_training_settles_a_new_file_that_shows_none():
    record = read(features="id;p\na;0,5\nb;2\nc;3\n").read_options
    assert replayed(record, "id;p\na;1.234\nb;2\nc;3\n").x[0].item() == 1234
    assert replayed(record, "id;p\na;1.5\nb;2\nc;3\n").x[0].item() == 1.5


def test_remembered_title_rows_take_no_edge_silently():
    record = read("1,2\n3,4\n" + TRIANGLE, skip_rows=2).read_options
    assert replayed(record, None).summary["edges"] == 3
    with pytest.raises(ValueError, match="may be data"):
        replayed(record, None, edges=saved("bare.csv", "1,2\n2,3\n3,4\n4,5\n"))


def test_the_command_prints_each_reading_as_flags(capsys):
    saved("e.csv", "Txn No,the `payer`,payee\n1,a,b\n2,b,c\n3,a,c\n")
    assert main(["train", "--edges", "e.csv", "--unsupervised"]) == 1
    assert "give --source-column 'the `payer`' --target-column payee." in capsys.readouterr().err


def test_predict_needs_only_the_paths(capsys):
    saved("e.csv", "7,7\nwhom,who\n" + "".join(f"u{i},u{(i + 2) % 20}\n" for i in range(20)))
    rows = "".join(f"u{19 - i},u{i},{i % 2},{'xy'[i % 2]}\n" for i in range(20))
    saved("n.csv", "id,user_id,p,y\n" + rows)
    paths = ["--edges", "e.csv", "--features", "n.csv"]
    flags = "--id-column user_id --ignore-columns id --skip-rows edges=1 --source-column who"
    flags = [*flags.split(), "--directed"]
    labels = ["--labels", "n.csv", "--label-column", "-1"]
    assert main(["train", *paths, *flags, *labels, "--epochs", "2", "--out", "m.sage"]) == 0
    assert main(["predict", "m.sage", *paths, *flags, "--out", "given.csv"]) == 0
    capsys.readouterr()
    assert main(["predict", "m.sage", *paths, "--out", "remembered.csv"]) == 0
    assert Path("remembered.csv").read_text() == Path("given.csv").read_text()
    assert "Reading as in training, with --directed --skip-rows edges=1" in capsys.readouterr().err


def test_an_unknown_keyword_is_named():
    with pytest.raises(TypeError, match="unexpected keyword argument 'label_colum'"):
        read_graph("edges.csv", label_colum="y")
