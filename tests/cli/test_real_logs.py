"""Published logs as they are, with no flags but the columns, the task and the metric."""

import json
from pathlib import Path

import pytest
import torch

from pyg_sage_ext.tasks import metrics
from tests.cli.helpers import read_rows

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    ("name", "label", "flags", "least"),
    [
        ("f1", "dnf", "", 0.82),
        ("f1", "dnf", "--until 2010-01-01", 0.726),
        ("retail", "churn", "", 0.72),
    ],
)
def test_labels_over_time(run, shared_data, name, label, flags, least):
    Path("set").symlink_to(shared_data / name)
    graph = f"--graph set/{label}.yaml {flags}"
    report = json.loads(run(f"train {graph} --metric auc --out m.sage --json --no-progress").out)
    run(f"predict m.sage {graph} --nodes set/{label}.csv --probabilities --out p.csv")
    rows = zip(read_rows(f"set/{label}.csv"), read_rows("p.csv"), strict=True)
    pairs = torch.tensor(
        [(float(b["p_1"]), float(a[label])) for a, b in rows if a["split"] == "test"]
    )
    assert metrics.of_ranks(*pairs.split(1, 1))["auc"] == pytest.approx(report["test"], abs=1e-4)
    assert report["test"] >= least


def test_ratings(run, shared_data):
    Path("set").symlink_to(shared_data / "movielens")
    graph = "--edges set/all_ratings.csv.gz --source-type user --target-type movie"
    flags = "--time-column timestamp --edge-label rating --task regression --no-baselines"
    report = json.loads(run(f"train {graph} {flags} --json --no-progress").out)
    assert report["scores"]["test"]["rmse"] <= 0.87
