"""Published tables as they are, with no flags but the columns, the task and the metric."""

import json
from pathlib import Path

import pytest
import torch

from pyg_sage_ext.tasks import metrics
from tests.cli.helpers import python, read_rows

pytestmark = pytest.mark.slow


def _trained(run, shared_data, name, graph, flags, labels):
    """The report, and each test node's labels beside what a new process predicts for it."""
    Path("set").symlink_to(shared_data / name)
    report = json.loads(run(f"train {graph} {flags} --out model.sage --json --no-progress").out)
    every_class = [] if report["task"] == "regression" else ["--probabilities"]
    python(
        "-m", "pyg_sage_ext", "predict", "model.sage", *graph.split(), *every_class, "--out=p.csv"
    )
    predicted = {row["id"]: row for row in read_rows("p.csv")}
    test = [row for row in read_rows(f"set/{labels}") if row["split"] == "test"]
    return report, [(row, predicted[row["id"]]) for row in test]


def test_counties_income(run, shared_data):
    graph = "--edges set/edges.csv --features set/nodes.csv"
    flags = "--labels set/nodes.csv --label-column income --task regression"
    report, rows = _trained(run, shared_data, "counties", graph, flags, "nodes.csv")
    pairs = torch.tensor([(float(b["value"]), float(a["income"] or "nan")) for a, b in rows])
    assert metrics.of_amounts(*pairs.double().T)["r2"] == pytest.approx(report["test"], abs=1e-5)
    assert report["test"] >= 0.78


def test_tolokers_bans(run, shared_data):
    graph = "--edges set/edges.csv.gz --features set/nodes.csv"
    flags = "--labels set/nodes.csv --label-column banned --metric auc"
    report, rows = _trained(run, shared_data, "tolokers", graph, flags, "nodes.csv")
    pairs = torch.tensor([(float(b["p_1"]), float(a["banned"])) for a, b in rows])
    assert metrics.of_ranks(*pairs.split(1, 1))["auc"] == pytest.approx(report["test"], abs=1e-5)
    assert report["test"] >= 0.83


def test_acm_classes(run, shared_data):
    report, rows = _trained(run, shared_data, "acm", "--graph set/graph.yaml", "", "labels.csv")
    assert sum(a["label"] == b["label"] for a, b in rows) / len(rows) == report["test"] >= 0.87
