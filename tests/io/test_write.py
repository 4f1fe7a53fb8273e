import csv
import gzip
from pathlib import Path

import duckdb
import numpy as np
import pytest
import torch

from pyg_sage_ext.graph.pyg import from_pyg
from pyg_sage_ext.io.lists import read_dated_nodes, read_edges
from pyg_sage_ext.io.options import Options
from pyg_sage_ext.io.write import (
    result_files,
    write_embeddings,
    write_predictions,
    write_recommendations,
    write_scores,
    write_values,
)
from tests.io.files import features_of, read, saved

IDS = ["007", "145647315578475123", 'Lee, "Ann"', "# 1", "北京"]
EDGES = 'source,target\n007,145647315578475123\n"Lee, ""Ann""","# 1"\n北京,007\n'
PROBABILITIES = torch.tensor([[0.25, 0.75], [0.875, 0.625], [0.125, 0.25]])


def read_nodes(source, nodes):
    return read_dated_nodes(source, None, nodes, Options(), []).examples.nodes


def read_pairs(source, graph):
    return read_edges(source, graph, None, Options(), [], []).examples.nodes.T


def rows_of(path):
    if path.endswith(".parquet"):
        with duckdb.connect() as connection:
            return connection.execute(f"FROM '{path}'").fetchall()
    with (gzip.open if path.endswith(".gz") else open)(path, "rt", encoding="utf-8") as file:
        return list(csv.reader(file, delimiter="\t" if ".tsv" in path else ","))


@pytest.mark.parametrize("name", ["p.csv", "p.tsv", "p.csv.gz"])
def test_predictions_are_id_label_probability(name):
    write_predictions(name, IDS[:3], PROBABILITIES, ["no", "yes"], multilabel=False)
    assert rows_of(name) == [
        ["id", "label", "probability"],
        [IDS[0], "yes", "0.75"],
        [IDS[1], "no", "0.875"],
        [IDS[2], "yes", "0.25"],
    ]


def test_every_node_of_a_multi_label_prediction_has_a_row():
    for name in ("p.csv", "p.parquet"):
        write_predictions(name, range(3), PROBABILITIES, [4, 5], multilabel=True)
    lines = ["0,5,0.75", "1,4,0.875", "1,5,0.625", "2,,"]
    assert Path("p.csv").read_text().splitlines()[1:] == lines
    rows = [("0", "5", 0.75), ("1", "4", 0.875), ("1", "5", 0.625), ("2", None, None)]
    assert rows_of("p.parquet") == rows


def test_a_formula_stays_text_in_csv_and_stays_as_typed_in_parquet():
    ids = ["=1+1", "+49 30", "-2+3", "@bob", "-7", "a=b"]
    for name in ("p.csv", "p.parquet"):
        write_predictions(name, ids, torch.ones(6, 1), ["=A1"], multilabel=False)
    safe = ["'=1+1", "'+49 30", "'-2+3", "'@bob", "-7", "a=b"]
    assert [row[:2] for row in rows_of("p.csv")[1:]] == [[node, "'=A1"] for node in safe]
    assert [row[:2] for row in rows_of("p.parquet")] == [(node, "=A1") for node in ids]


@pytest.mark.parametrize("name", ["z.npy", "z.csv", "z.parquet"])
def test_embeddings_read_back_exactly_as_features(name, monkeypatch):
    monkeypatch.setattr("pyg_sage_ext.io.write._VALUES_AT_ONCE", 22)
    z = torch.randn(5, 3)
    write_embeddings(name, IDS, z)
    ids = {"feature_ids": "z.ids.txt"} if name == "z.npy" else {}
    data = read(EDGES, features=Path(name), **ids)
    assert features_of(data) == dict(zip(IDS, z.tolist(), strict=True))


def test_a_failed_write_leaves_the_earlier_files(monkeypatch):
    write_embeddings("z.npy", ["a"], torch.ones(1, 2))

    def full(*_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr("pyg_sage_ext.io.write._line", full)
    with pytest.raises(OSError, match=r"No space.*z\.ids\.txt"):
        write_embeddings("z.npy", ["b"], torch.zeros(1, 2))
    assert (np.load("z.npy").tolist(), Path("z.ids.txt").read_text()) == ([[1, 1]], "a\n")
    assert sorted(path.name for path in Path().iterdir()) == ["z.ids.txt", "z.npy"]


@pytest.mark.parametrize("name", ["p.xlsx", "p.npy", "p.parquet.gz"])
def test_an_ending_that_names_no_format_is_refused(name):
    with pytest.raises(ValueError, match="end its name in"):
        result_files(name, embeddings=False)


@pytest.mark.parametrize(
    "name, text",
    [
        ("ids.txt", "Lee, Ann\r\n\r\nNew York\r\nLee, Ann\r\n"),
        ("ids.txt", "\ufeffID\nLee, Ann\nNew York\nLee, Ann"),
        ("ids.csv", 'n,id\n1,"Lee, Ann"\n2,New York\n3,"Lee, Ann"\n'),
        ("ids.csv", 'id\n"Lee, Ann"\nNew York\n"Lee, Ann"\n'),
    ],
)
def test_listed_nodes_keep_their_order_and_repeats(name, text):
    data = from_pyg(read('source,target\n"Lee, Ann",New York\n')).nodes[None]
    assert read_nodes(saved(name, text), data).tolist() == [0, 1, 0]


def test_a_listed_node_that_is_not_in_the_graph_is_named():
    with pytest.raises(ValueError, match=r"ids\.txt, row 2: node 'z' is not in the graph"):
        read_nodes(saved("ids.txt", "a\nz\n"), from_pyg(read()).nodes[None])


@pytest.mark.parametrize(
    "text, message", [("a,b,c\n", "one id on each line"), ("user\na\n", "name the column id")]
)
def test_a_list_of_ids_in_another_shape_is_refused(text, message):
    with pytest.raises(ValueError, match=rf"ids\.csv, row 1: .*{message}"):
        read_nodes(saved("ids.csv", text), from_pyg(read()).nodes[None])


def test_an_id_that_was_kept_text_is_pointed_out_when_read_back():
    write_embeddings("z.csv", ["@a", "b"], torch.ones(2, 1))
    with pytest.raises(ValueError, match="""is "'@a" meant"""):
        read("source,target\n@a,b\n", features=Path("z.csv"))


def test_a_result_can_be_given_back_as_a_list_of_nodes_or_pairs():
    graph, ids = from_pyg(read("source,target\n@a,=b\n")), ["@a", "=b"]
    write_predictions("p.csv", ids, torch.ones(2, 1), ["x"], False)
    assert read_nodes("p.csv", graph.nodes[None]).tolist() == [1, 0]
    write_scores("s.csv", [(ids, ids[::-1], torch.ones(2))])
    assert read_pairs("s.csv", graph).tolist() == [[1, 0], [0, 1]]


def test_classes_that_parquet_would_rename_are_refused():
    with pytest.raises(ValueError, match="'p_a' and 'p_A' differ only in letter case"):
        write_predictions("p.parquet", "abc", PROBABILITIES, ["a", "A"], False, every_class=True)
    assert not list(Path().iterdir())


def lines_of(path):
    return [",".join(map(str, row)) for row in rows_of(path)][path.endswith(".csv") :]


@pytest.mark.parametrize("name", ["r.csv", "r.parquet"])
def test_every_kind_of_result_is_written_from_chunks(name):
    chunks = zip(PROBABILITIES.split(2), torch.tensor([0, 1, 1]).split(2), strict=True)
    write_predictions(name, "abc", chunks, ["no", 'y,"es'], False, every_class=True)
    assert lines_of(name) == ["a,no,0.25,0.75", 'b,y,"es,0.875,0.625', 'c,y,"es,0.125,0.25']
    assert duckdb.sql(f"FROM '{name}'").columns == ["id", "label", "p_no", 'p_y,"es']
    write_predictions(name, "ab", PROBABILITIES[:2], ["x", "y"], True, every_class=True)
    assert lines_of(name) == ["a,y,0.25,0.75", "b,x|y,0.875,0.625"]

    write_values(name, "abc", iter(torch.tensor([-1.5, 2, 3]).split(2)), ["income"])
    assert lines_of(name) == ["a,-1.5", "b,2.0", "c,3.0"]
    assert duckdb.sql(f"FROM '{name}'").columns == ["id", "value"]
    write_values(name, "abc", PROBABILITIES, ["p", "q"])
    assert duckdb.sql(f"FROM '{name}'").columns == ["id", "value_p", "value_q"]

    write_scores(name, [("ab", "xy", torch.tensor([0.5, -2])), ("c", "z", torch.ones(1))])
    assert lines_of(name) == ["a,x,0.5", "b,y,-2.0", "c,z,1.0"]
    targets = torch.tensor([[2, 0], [1, -1], [-1, -1]])
    chunks = [("c", targets[2:], PROBABILITIES[2:]), ("ab", targets[:2], PROBABILITIES[:2])]
    write_recommendations(name, chunks, "xyz")
    assert lines_of(name) == ["a,1,z,0.25", "a,2,x,0.75", "b,1,y,0.875"]


def test_a_matrix_is_written_from_chunks_and_only_if_they_are_all_there():
    write_embeddings("z.npy", "abc", iter(PROBABILITIES.split(2)))
    with pytest.raises(ValueError, match="2 rows for 3 nodes"):
        write_embeddings("z.npy", "abc", [torch.ones(2, 2)])
    assert np.load("z.npy").tolist() == PROBABILITIES.tolist()


@pytest.mark.parametrize("mark", ["\r", "\n", "\u2028", "\x85"])
def test_a_line_break_in_a_cell_never_starts_a_row(mark):
    node = f"a{mark}=1+1"
    write_predictions("p.csv", [node], torch.ones(1, 1), [node], False, every_class=True)
    expected = f'id,label,"p_{node}"\n"{node}","{node}",1.0\n'
    assert Path("p.csv").read_bytes().decode() == expected
    with pytest.raises(ValueError, match="does not fit on one line"):
        write_embeddings("z.npy", [node], torch.ones(1, 1))


@pytest.mark.parametrize("header", ["", "source,target\n", "who,whom\n"])
def test_pairs_keep_their_order_and_repeats(header):
    data = from_pyg(read())
    pairs = read_pairs(saved("pairs.csv", f"{header}c,a\na,b\nc,a\n"), data)
    assert pairs.tolist() == [[2, 0, 2], [0, 1, 0]]
    with pytest.raises(ValueError, match="node 'z' is not in the graph"):
        read_pairs(saved("pairs.csv", f"{header}c,a\na,z\n"), data)
