"""The Facebook page graph (Rozemberczki, Allen and Sarkar, 2021), from its files as published."""

import json
import random
from pathlib import Path

import pytest

from tests.cli.helpers import python, read_rows, write_rows

pytestmark = pytest.mark.slow


@pytest.fixture
def files(shared_data, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = ("edges.csv", "features.json", "target.csv")
    return [shared_data / "facebook" / f"facebook_{name}" for name in names]


def train(edges, features, labels):
    graph = ["--edges", edges, "--features", features, "--labels", labels]
    flags = ["--label-column", "page_type", "--out", "model.sage", "--json"]
    return json.loads(python("-m", "pyg_sage_ext", "train", *graph, *flags).stdout)


def test_default_settings_score_093(files):
    report = train(*files)
    assert (report["graph"]["nodes"], report["graph"]["edges"]) == (22_470, 171_002)
    assert report["test"] >= 0.93


def test_a_new_process_scores_093_on_nodes_absent_from_the_training_files(files):
    edges, features, labels = files
    truth = {row["id"]: row["page_type"] for row in read_rows(labels)}
    new = set(random.Random(0).sample(list(truth), len(truth) // 5))
    kept = [list(row.values()) for row in read_rows(edges) if new.isdisjoint(row.values())]
    write_rows("edges.csv", kept)
    write_rows("labels.csv", [("id", "page_type"), *(r for r in truth.items() if r[0] not in new)])
    old = {node: ids for node, ids in json.loads(features.read_text()).items() if node not in new}
    Path("features.json").write_text(json.dumps(old))
    Path("new.txt").write_text("\n".join(sorted(new)))
    assert train("edges.csv", "features.json", "labels.csv")["graph"]["nodes"] == len(old)

    graph = ["--edges", edges, "--features", features, "--nodes", "new.txt"]
    python("-m", "pyg_sage_ext", "predict", "model.sage", *graph, "--out", "predictions.csv")
    rows = read_rows("predictions.csv")
    assert {row["id"] for row in rows} == new
    accuracy = sum(row["label"] == truth[row["id"]] for row in rows) / len(rows)
    print(f"accuracy on {len(rows)} new nodes: {accuracy:.3f}")
    assert accuracy >= 0.93
