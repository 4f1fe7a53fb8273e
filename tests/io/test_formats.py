"""Parquet, arrays and data frames, and what a file's name may be."""

import gzip
import inspect
import os
import signal
import threading
from dataclasses import fields
from decimal import Decimal
from pathlib import Path

import duckdb
import numpy as np
import pytest
import torch

from pyg_sage_ext import read_graph
from pyg_sage_ext.cli.main import main
from pyg_sage_ext.io.options import Options
from pyg_sage_ext.io.sources.database import database
from tests.io.files import (
    TRIANGLE,
    TRIANGLE_EDGES,
    edges_of,
    features_of,
    labels_of,
    read,
    readings,
    saved,
    weights_of,
)


@pytest.fixture
def pd():
    return pytest.importorskip("pandas")


def parquet(name, query):
    with duckdb.connect() as connection:
        connection.execute(f"COPY ({query}) TO '{name}'")
    return Path(name)


def test_read_graph_has_the_keywords_and_defaults_of_the_flags():
    parameters = inspect.signature(read_graph).parameters
    defaults = {name: parameter.default for name, parameter in parameters.items()} | {"edges": None}
    assert defaults == {spec.name: spec.default for spec in fields(Options)}


def test_parquet_ids_join_with_text_ids_and_its_lists_are_read():
    long = 145647315578475123
    data = read(
        parquet("e.parquet", f"SELECT 7 AS source, {long} AS target, 0.5 AS weight"),
        features=parquet("f.parquet", f"FROM (VALUES ('{long}', [1.5::FLOAT]), ('7', [2.5]))"),
        labels=parquet("l.parquet", f"FROM (VALUES (7, ['x', 'y']), ({long}, NULL)) t(id, y)"),
    )
    assert weights_of(data) == {("7", str(long)): 0.5, (str(long), "7"): 0.5}
    assert features_of(data) == {"7": [2.5], str(long): [1.5]}
    assert labels_of(data) == {"7": {"x", "y"}}


def test_data_frames_read_as_files_do(pd):
    edges = pd.DataFrame({"s": ["x", "a", "b", "c"], "t": ["x", "b", "c", "a"]}).iloc[[3, 1, 2]]
    features = pd.DataFrame(np.float16([[3], [1], [2]]), index=["c", "a", "b"]).assign(old=True)
    labels = pd.Series(["red", None, "blue"], index=["b", "c", "a"], dtype="category")
    data = read(edges, features=features, labels=labels, directed=True)
    assert set(edges_of(data)) == TRIANGLE_EDGES
    assert features_of(data) == {"a": [1, 1], "b": [2, 1], "c": [3, 1]}
    assert labels_of(data) == {"a": "blue", "b": "red"}


def test_one_frame_may_hold_features_and_labels(pd):
    nodes = pd.DataFrame({"id": [2.0, 1.0], "f": [20, 10], "y": [np.nan, 3.0]})
    data = read(pd.DataFrame([[1, 2]]), features=nodes, labels=nodes, label_column="y")
    assert (features_of(data), labels_of(data)) == ({"1": [10], "2": [20]}, {"1": "3"})


def test_a_frames_missing_id_is_no_edge_and_a_rounded_one_is_refused(pd):
    assert read(pd.DataFrame({"s": [1, np.nan], "t": [2, 1]})).summary["incomplete_edges"] == 1
    with pytest.raises(ValueError, match=r"the edges DataFrame, row 2.*rounded number"):
        read(pd.DataFrame({"s": [1, 2.0**60], "t": [2, 1]}))


def test_a_pandas_index_in_parquet_is_ids_or_else_left_out(pd):
    pytest.importorskip("pyarrow")
    pd.DataFrame({"f": [3, 1, 2]}, index=["c", "a", "b"]).to_parquet("named.parquet")
    pd.DataFrame({"who": ["c", "a", "b"], "f": [3, 1, 2]}, index=[9, 2, 4]).to_parquet(
        "cut.parquet"
    )
    for name in ("named.parquet", "cut.parquet"):
        assert features_of(read(features=Path(name))) == {"a": [1], "b": [2], "c": [3]}


@pytest.mark.parametrize("transposed", [False, True])
def test_npy_edges_may_lie_either_way_and_npy_labels_go_by_row(transposed):
    edge_index = np.array([[0, 1, 3, 3], [1, 2, 0, 2]], np.int32)
    np.save("e.npy", edge_index.T if transposed else edge_index)
    np.save("y.npy", np.array([5, -1, 0, 5]))
    data = read(Path("e.npy"), features=torch.eye(4), labels=Path("y.npy"), directed=True)
    assert data.edge_index.tolist() == edge_index.tolist()
    assert (data.y.tolist(), data.class_names) == ([1, -1, 0, 1], ["0", "5"])


def test_an_array_of_labels_follows_the_rows_of_the_matrix():
    y = np.array([20, 0, 10])
    data = read("0,1\n1,2\n", features=np.eye(3), feature_ids=[2, 0, 1], labels=y)
    assert labels_of(data) == {"2": "20", "0": "0", "1": "10"}
    with pytest.raises(ValueError, match="has 3 rows, but the features have 4"):
        read("0,1\n", features=np.eye(4), labels=y)


def test_an_array_of_labels_is_not_shifted_onto_ids_from_one():
    with pytest.raises(ValueError, match=r"labels the nodes 0 to 2 .* has the node '3'"):
        read("1,2\n2,3\n", labels=np.array([7, 8, 9]))


def test_row_numbers_of_a_series_are_ids(pd):
    labels = pd.Series(["x", "y"])
    assert labels_of(read("0,1\n", labels=labels)) == {"0": "x", "1": "y"}
    assert labels_of(read("0,1\n", labels=labels.rename_axis("id"))) == {"0": "x", "1": "y"}


@pytest.mark.parametrize("form", [lambda y: y, lambda y: y.to_numpy()], ids=["series", "array"])
def test_labels_without_ids_follow_a_frames_rows_unless_its_ids_are_row_numbers_too(pd, form):
    frame = pd.DataFrame({"id": ["c", "a", "b"], "p": [1, 2, 3]}, index=[7, 3, 5])
    y = pd.Series(["z", "x", "y"], index=frame.index)
    assert labels_of(read(features=frame, labels=form(y))) == {"a": "x", "b": "y", "c": "z"}
    frame, y = frame.assign(id=[2, 0, 1]).reset_index(drop=True), y.reset_index(drop=True)
    with pytest.raises(ValueError, match="may follow either the rows of the features DataFrame"):
        read("0,1\n", features=frame, labels=form(y))


def test_one_text_id_among_a_frames_numbers_stays_as_typed(pd):
    edges = pd.DataFrame({"s": [1] * 5001 + ["007"] + [1] * 5000, "t": 2})
    assert read(edges).node_ids == ["1", "2", "007"]


def test_a_matrix_of_labels_is_multi_label():
    y = np.array([[1, 0], [-1, -1], [1, 1]])
    assert read("0,1\n1,2\n", labels=y).y.tolist() == y.tolist()
    with pytest.raises(ValueError, match=r"row 3.*holds 0 or 1"):
        read("0,1\n1,2\n", labels=np.array([[1, 0], [0, 0], [2, 1]]))


@pytest.mark.skipif(os.name != "posix", reason="Windows forbids some of these names")
@pytest.mark.parametrize("stem", ["e[1]", "e*", "e?", 'it\'s "e"', "year=2024/数据 (1)", "a\\b"])
def test_a_file_name_is_only_a_name(stem):
    for decoy in ("e1.csv", "e1.parquet"):
        saved(decoy, "source,target\nx,y\n")
    packed = parquet("t.parquet", "FROM (VALUES ('a', 'b'), ('b', 'c'), ('c', 'a'))").read_bytes()
    for name, content in ((f"{stem}.csv", TRIANGLE), (f"{stem}.parquet", packed)):
        assert set(edges_of(read(saved(name, content), directed=True))) == TRIANGLE_EDGES


@pytest.mark.skipif(not hasattr(os, "mkfifo"), reason="needs named pipes")
def test_a_pipe_is_read_whole():
    os.mkfifo("pipe")
    threading.Thread(target=saved, args=("pipe", TRIANGLE), daemon=True).start()
    assert set(edges_of(read(Path("pipe"), directed=True))) == TRIANGLE_EDGES


def test_duckdb_sees_no_other_folder_and_installs_nothing(tmp_path):
    outside = saved(tmp_path / "outside.csv", TRIANGLE)
    with database() as db:
        for name in ("autoinstall_known_extensions", "autoload_known_extensions"):
            assert db.rows("SELECT current_setting(?)", name) == [(False,)]
        with pytest.raises(duckdb.PermissionException):
            db.rows("FROM read_csv(?)", str(outside))
    assert not db.folder.exists()


def test_ctrl_c_during_a_query_is_a_keyboard_interrupt():
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt), database() as db:
            threading.Timer(0.1, signal.raise_signal, [signal.SIGINT]).start()
            while True:  # DuckDB may finish a query before it looks for signals.
                db.rows("SELECT sum(hash(i)) FROM range(100000000) t(i)")
    finally:
        signal.signal(signal.SIGINT, handler)


def test_sigterm_leaves_no_copy_of_the_data(monkeypatch, tmp_path):
    def terminate(*_):
        assert [path.read_text() for path in tmp_path.glob("temporary/pyg-sage-*/*")] == [TRIANGLE]
        signal.raise_signal(signal.SIGTERM)

    (tmp_path / "temporary").mkdir()
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path / "temporary"))
    monkeypatch.setattr("pyg_sage_ext.io.sources.text._load", terminate)
    saved("e.csv.gz", gzip.compress(TRIANGLE.encode()))
    assert main(["train", "--edges", "e.csv.gz", "--unsupervised"]) == 130
    assert list(tmp_path.glob("temporary/pyg-sage-*")) == []


def test_a_url_is_refused():
    with pytest.raises(ValueError, match="only local files"):
        read_graph(f"file://{saved('edges.csv', TRIANGLE).resolve()}")


@pytest.mark.parametrize(
    "name, message",
    [
        ("e.parquet", r"Cannot read e\.parquet"),
        ("e.npy", r"e\.npy is not a whole"),
        ("e.xlsx", "save it as CSV or Parquet"),
        ("e.json", r"e\.json is not valid JSON"),
    ],
)
def test_a_file_that_is_not_what_its_name_says_is_refused(name, message):
    with pytest.raises(ValueError, match=message) as error:
        read(saved(name, TRIANGLE))
    assert "pyg-sage-" not in str(error.value)


def test_a_missing_file_and_an_object_that_is_no_table_are_named():
    with pytest.raises(FileNotFoundError, match=r"nowhere\.csv"):
        read_graph("nowhere.csv")
    for edges in ([("a", "b")], None):
        with pytest.raises(TypeError, match="`edges` must be a path, a data frame or an array"):
            read_graph(edges)


def test_a_named_pandas_index_in_parquet_holds_the_ids(pd):
    pytest.importorskip("pyarrow")
    columns = {"rank": [2, 1, 3], "score": [0.5, 1.5, 2.5]}
    for index in (
        pd.RangeIndex(1, 4, name="id"),
        pd.RangeIndex(3, 0, -1, name="user"),
        pd.Index([3, 1, 2], name="user"),
    ):
        pd.DataFrame(columns, index=index).to_parquet("f.parquet")
        data = read("1,2\n2,3\n", features=Path("f.parquet"))
        assert features_of(data)[str(index[0])] == [2, 0.5]
    pd.DataFrame({"s": ["a"], "t": ["b"]}).rename_axis("row").to_parquet("e.parquet")
    assert read(Path("e.parquet")).node_ids == ["a", "b"]


def test_parquet_ids_stored_as_bytes_are_text_or_else_hexadecimal():
    edges = parquet("e.parquet", "SELECT encode('Zoë') AS source, encode(' b') AS target")
    labels = parquet("l.parquet", "SELECT encode('Zoë') AS id, [encode('é')] AS y")
    assert labels_of(read(edges, labels=labels)) == {"Zoë": {"é"}}
    hashes = parquet("h.parquet", r"SELECT '\xff\x00'::BLOB AS u, '\xfe'::BLOB AS v")
    assert read(hashes).node_ids == ["fe", "ff00"]


def test_a_folder_of_parquet_parts_is_one_table():
    saved("labels/_SUCCESS", "")
    for part, rows in (("train", "('a', 'x'), ('b', 'y')"), ("test", "('c', 'x')")):
        saved(f"labels/split={part}/.part-0.crc", "1")
        parquet(f"labels/split={part}/part-0.snappy.parquet", f"FROM (VALUES {rows}) t(id, y)")
    data = read(labels=Path("labels"))
    assert labels_of(data) == {"a": "x", "b": "y", "c": "x"}
    assert data.train_mask.tolist() == [True, True, False]
    saved("labels/more.csv", "id,y\n")
    with pytest.raises(ValueError, match="labels is a folder"):
        read(labels=Path("labels"))


def test_a_folder_may_have_more_parts_than_a_process_may_open():
    resource = pytest.importorskip("resource")
    Path("edges").mkdir()
    with duckdb.connect() as connection:
        for part in range(150):
            connection.execute(f"COPY (SELECT {part} AS src, 0 AS dst) TO 'edges/{part}.parquet'")
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (len(os.listdir("/dev/fd")) + 80, limits[1]))
    try:
        assert read(Path("edges")).summary["edges"] == 150
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)


@pytest.mark.parametrize("name", ["e.parquet.gz", "e.parquet.gzip", "packed.parquet.gz"])
def test_parquet_may_be_compressed_inside_or_outside(name):
    content = parquet("e.parquet", "SELECT 'a' AS source, 'b' AS target").read_bytes()
    content = gzip.compress(content) if name.startswith("packed") else content
    assert read(saved(name, content)).node_ids == ["a", "b"]


@pytest.mark.parametrize("kind", [int, float, str])
def test_a_masked_entry_is_missing(kind):
    labels = np.ma.array(np.array([4, 9, 5]).astype(kind), mask=[0, 1, 0])
    assert labels_of(read("0,1\n1,2\n", labels=labels)) == {"0": "4", "2": "5"}
    assert read("0,1\n1,2\n", labels=labels, task="regression").y[1].isnan()
    assert read(np.ma.stack([labels, labels])).node_ids == ["4", "5"]
    with pytest.raises(ValueError, match=r"\[0, 0\] is masked"):
        read("0,1\n", features=np.ma.masked_equal(np.eye(2), 1))


def test_categorical_ids_lose_their_spaces_as_others_do(pd):
    edges = pd.DataFrame({"s": [" a", "a"], "t": ["b", "c\t"]}, dtype="category")
    assert read(edges).node_ids == ["a", "b", "c"]


def test_a_matrix_stored_by_columns_is_put_in_rows_once():
    x = np.asfortranarray(np.arange(6, dtype=np.float32).reshape(3, 2))
    np.save("x.npy", x)
    for features, expected in ((Path("x.npy"), x), (x, x), (x[::-1], x[::-1])):
        found = read("0,1\n", features=features).x
        assert found.is_contiguous() and found.tolist() == expected.tolist()


MARKET = "%%MatrixMarket matrix coordinate {}\n% a comment\n{}\n"


def test_matrix_market_holds_edges_or_features_with_ids_from_zero():
    edges = saved("e.mtx", MARKET.format("pattern symmetric", "3 3 2\n2 1\n3 2"))
    features = saved("x.mtx", MARKET.format("real general", "3 2 2\n1 2 0.5\n3 1 4"))
    data = read(edges, features=features)
    assert data.edge_index.tolist() == [[0, 1, 1, 2], [1, 0, 2, 1]] and data.edge_weight is None
    assert features_of(data) == {"0": [0, 0.5], "1": [0, 0], "2": [4, 0]}
    packed = saved("w.mtx.gz", gzip.compress(features.read_bytes()))
    data = read(packed, **readings(packed, match="not square")[0])
    assert data["row", "to", "column"].edge_weight.tolist() == [0.5, 4] and data.num_nodes == 4
    with pytest.raises(ValueError, match=r"e\.mtx is not a whole Matrix Market"):
        read(saved("e.mtx", edges.read_text()[:-4]))


@pytest.mark.parametrize(
    "name, content, named",
    [
        ("g.mat", b"MATLAB 5.0 MAT-file\0", "MATLAB"),
        ("g.dat", b"PK\x03\x04\0", "archive"),
        ("g.csv.xz", b"\xfd7zXZ\0", "xz"),
        ("g.tar.gz", b"\x1f\x8b", "archive"),
        ("g.rds", b"\x1f\x8b", "of R"),
        ("g.tgf", "1 Ann\n2 Bob\n#\n1 2\n", "TGF"),
        ("g.net", '*Vertices 2\n1 "a"\n2 "b"\n*Edges\n1 2\n', "Pajek"),
        ("g.dot", "digraph g {\na -> b\n}\n", "DOT"),
        ("g.xml", '<?xml version="1.0"?>\n<graphml/>\n', "XML"),
        ("g.col", "c a graph\np edge 2 1\ne 1 2\n", "DIMACS"),
        ("g.json", '{"nodes": [], "links": []}', "JSON"),
        ("g.txt", "0 1 2 3\n1 2\n2 3 0\n3\n", "adjacency list"),
        ("g.adjlist", "#made\n# \na b c\nb c\nc\n", "adjacency list"),
        ("g.txt", "0: 1 2\n1: 2\n2: 0 1 3\n3: 1\n", "adjacency list"),
    ],
)
def test_another_format_is_named_as_one_that_is_not_read(name, content, named):
    with pytest.raises(ValueError, match=f"{named}.* a format that is not read"):
        read(saved(name, content))


def test_matrix_market_under_another_name_is_named():
    with pytest.raises(ValueError, match=r"For Matrix Market, end its name in \.mtx"):
        read("%%MatrixMarket matrix coordinate pattern general\n3 3 2\n2 1\n3 2\n")


def test_ids_from_a_databases_decimal_column_are_whole_numbers():
    pandas = pytest.importorskip("pandas")
    frame = pandas.DataFrame({"source": [Decimal("1.00"), Decimal("2.00")], "target": [2, 3]})
    assert read(frame).node_ids == ["1", "2", "3"]


def test_the_ranks_of_one_machine_share_its_threads_and_memory(monkeypatch):
    def settings():
        with database() as db:
            return db.rows("SELECT current_setting('threads'), current_setting('memory_limit')")[0]

    def in_bytes(text):
        return float(text.split()[0]) * 1024 ** " KMGT".index(text.split()[1][0])

    threads, memory = settings()
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "2")
    assert settings()[0] == max(threads // 2, 1)
    assert in_bytes(settings()[1]) == pytest.approx(in_bytes(memory) / 2, rel=0.1)
