"""A table of every kind of column, from the files to a saved model's predictions."""

import random

import pytest

from pyg_sage_ext import TrainedModel, fit, read_graph
from tests.cli.helpers import read_rows, write_rows

pytest.importorskip("duckdb")

SIGNALS = {
    "amount": lambda high, draw: 10 ** (3 * high + 2.9 * draw.random()),
    "serial": lambda high, _: 2024010100 + high,
    "paid": lambda high, _: "yes" if high else "no",
    "zip": lambda high, draw: f"{2 * draw.randrange(4) + high:05}",
    "bio": lambda high, draw: f"The {draw.randrange(60)}th day was {'fine' if high else 'dull'}",
    "tags": lambda high, draw: f"{draw.choice('abc')}|{'xy'[high]}",
    "joined": lambda high, draw: f"2024-01-{7 * draw.randrange(4) + 1 + 3 * high:02}",
}
FILES = "--edges edges.csv --features nodes.csv"


def write_nodes(columns, count=300):
    """Each of `columns` tells a node's class, but every tenth row is empty."""
    draw = random.Random(0)
    rows = []
    for node in range(count):
        high = draw.randrange(2)
        cells = [SIGNALS[name](high, draw) if node % 10 else "" for name in columns]
        rows.append([node, *cells, "lh"[high] if node % 10 else ""])
    write_rows("nodes.csv", [["id", *columns, "label"], *rows])
    write_rows("edges.csv", [("source", "target"), (0, 1), (1, 2)])
    return rows


@pytest.mark.parametrize("column", SIGNALS)
def test_each_kind_of_column_can_be_learned_from(column, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_nodes([column])
    categorical = [column] if column == "zip" else []
    data = read_graph(
        "edges.csv", features="nodes.csv", labels="nodes.csv", categorical=categorical
    )
    options = {"epochs": 30, "patience": 0, "hidden_channels": 32, "lr": 0.03, "dropout": 0.0}
    assert fit(data, progress=False, baselines=False, **options).report["test"] > 0.9


def test_a_saved_model_reads_a_few_new_rows_as_it_read_its_own(run):
    rows = write_nodes(list(SIGNALS))
    err = run(f"train {FILES} --labels nodes.csv --categorical zip --epochs 2 --out m.sage").err
    assert "number: 'amount' (30 empty), 'serial' (30 empty)" in err
    assert "category: 'zip'" in err
    run(f"predict m.sage {FILES} --out all.csv")
    expected = read_rows("all.csv")[:4]

    unseen = [900, 5, 7, "no", "A1", "Never heard of it", "q|r", "1999-12-31"]
    few = [["ID", *map(str.upper, SIGNALS)], *(row[:-1] for row in rows[:4]), unseen]
    write_rows("nodes.csv", [row[::-1] for row in few])
    run(f"predict m.sage {FILES} --out few.csv")
    found = read_rows("few.csv")
    assert [row["label"] for row in found[:4]] == [row["label"] for row in expected]
    probabilities = pytest.approx([float(row["probability"]) for row in expected], abs=1e-5)
    assert [float(row["probability"]) for row in found[:4]] == probabilities

    write_rows("nodes.csv", few[:-1])  # In Python the reader takes the codes for numbers.
    data = read_graph("edges.csv", features="nodes.csv")
    assert TrainedModel.load("m.sage").predict(data).probabilities.amax(1).tolist() == probabilities
