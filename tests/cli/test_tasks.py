"""The command on tables as they are: regression, rare classes, dates and several node types."""

import json
import os
import signal
from functools import partial
from pathlib import Path

import pytest
from torch.optim.optimizer import register_optimizer_step_post_hook

from pyg_sage_ext import TrainedModel
from pyg_sage_ext.tasks.nodes import NodeTask
from tests.cli.helpers import GRAPH, QUICK, TRAIN, read_rows, write_graph, write_rows
from tests.train.helpers import typed_graph

TABLE = "--edges edges.csv --features nodes.csv"


@pytest.fixture
def table(run):
    """Leaves nodes.csv, with a category, a date, gaps, two amounts and a rare class."""
    data, labels = write_graph()
    rows = [("id", "size", "colour", "joined", "price", "age", "status")]
    for n, (node, label) in enumerate(labels.items()):
        size = "" if n % 9 == 0 else float(data.x[n, 0])
        price = 1e6 * "xyz".index(label) + n + 0.5
        status = "fraud" if label == "x" and n % 4 else "ok"
        rows.append((node, size, label * 3, f"{1870 + n}-03-15", price, n / 7, status))
    write_rows("nodes.csv", rows)
    return read_rows("nodes.csv")


def _plotted(run, line):
    matplotlib = pytest.importorskip("matplotlib")
    with matplotlib.rc_context({"svg.fonttype": "none"}):
        out = run(f"{line} --out model.sage --plot run.svg").out
    return out, Path("run.svg").read_text(encoding="utf-8")


def test_a_regression_writes_values_in_the_targets_units(run, table):
    line = f"train {TABLE} --labels nodes.csv --label-column price --task regression {QUICK}"
    out, picture = _plotted(run, f"{line} --epochs 30")
    assert all(word in out for word in ("R²", "RMSE", "MAE", "training mean"))
    assert "Prediction against truth" in picture
    run(f"predict model.sage {TABLE} --out values.csv")
    rows = read_rows("values.csv")
    assert list(rows[0]) == ["id", "value"]
    errors = [abs(float(a["value"]) - float(b["price"])) for a, b in zip(rows, table, strict=True)]
    assert sum(errors) / 150 < 2e5
    assert "needs classes" in run(f"predict model.sage {TABLE} --probabilities", 1).err
    assert "Targets   'price'" in run("info model.sage").out


def test_several_targets_get_a_column_and_a_score_each(run, table):
    line = f"train {TABLE} --labels nodes.csv --label-column price age {QUICK}"
    assert "--task regression" in run(f"{line} --task classification", 1).err
    assert "RMSE of age" in _plotted(run, f"{line} --task regression")[0]
    assert run(f"predict model.sage {TABLE}").out.startswith("id,value_price,value_age\n")


def test_two_classes_show_auc_and_predict_with_the_saved_threshold(run, table):
    line = f"train {TABLE} --labels nodes.csv --label-column status --class-weight balanced {QUICK}"
    out, picture = _plotted(run, line)
    assert all(word in out for word in ("Macro-F1", "AUC", "Average precision", "'fraud'"))
    assert "Precision against recall" in picture
    run(f"predict model.sage {TABLE} --probabilities --out p.csv")
    rows, threshold = read_rows("p.csv"), TrainedModel.load("model.sage").report["threshold"]
    assert list(rows[0]) == ["id", "label", "p_fraud", "p_ok"] and threshold != 0.5
    assert all((row["label"] == "fraud") == (float(row["p_fraud"]) > threshold) for row in rows)


def test_split_by_tests_on_the_latest_dates(run, table):
    line = f"train {TABLE} --labels nodes.csv --label-column age --task regression {QUICK}"
    report = json.loads(run(f"{line} --split-by joined --ignore-columns joined --json").out)
    assert report["nodes"] == {"train": 90, "val": 30, "test": 30}
    assert report["target_mean"] == pytest.approx([44.5 / 7])


def test_predict_needs_only_the_paths(run):
    write_graph()
    rows = read_rows("features.csv")
    decoys = [row["id"] for row in reversed(rows)]
    cells = [(decoy, *row.values()) for decoy, row in zip(decoys, rows, strict=True)]
    write_rows("features.csv", [("id", "user_id", *"pqrs"), *cells])
    flags = "--id-column user_id --ignore-columns id"
    run(f"{TRAIN} {flags} --out model.sage")
    expected = run(f"predict model.sage {GRAPH} {flags}").out
    assert run(f"predict model.sage {GRAPH}").out == expected
    assert flags in run("info model.sage").out


def test_info_quotes_flags_for_the_shell_and_has_the_edge_columns(run):
    write_graph()
    write_rows("edges.csv", [("a(1)", "b"), *(row.values() for row in read_rows("edges.csv"))])
    run(f"{TRAIN} --epochs 1 --source-column a(1) --target-column b --out model.sage")
    assert "--source-column 'a(1)'" in run("info model.sage").out
    columns = json.loads(run("info model.sage --json").out)["edge_columns"]
    assert columns == {"source_column": "a(1)", "target_column": "b"}


def test_a_score_that_is_undefined_is_explained_and_a_small_one_has_digits(run):
    _, labels = write_graph()
    parts = ["train", "val", "test"] * 50
    rows = [(node, int(n % 6 == 0), n / 1e4, parts[n]) for n, node in enumerate(labels)]
    write_rows("labels.csv", [("id", "fraud", "rate", "split"), *rows])
    with_auc = run(f"{TRAIN} --epochs 1 --label-column fraud --metric auc")
    assert "No test score: AUC is undefined" in with_auc.out and "Average" not in with_auc.out
    assert "0.00433" in run(f"{TRAIN} --epochs 1 --label-column rate --task regression").out


def test_a_set_of_tables_trains_predicts_and_embeds(run):
    pytest.importorskip("yaml")
    data = typed_graph()
    papers = zip(range(240), data["paper"].x[:, 0].tolist(), data["paper"].y.tolist(), strict=True)
    write_rows("papers.csv", [("id", "score", "area"), *papers])
    write_rows("about.csv", [("paper", "topic"), *data["about"].edge_index.T.tolist()])
    Path("graph.yaml").write_text(
        "nodes:\n  paper: {features: papers.csv, labels: papers.csv, label_column: area}\n"
        "edges:\n  - {edges: about.csv, source_type: paper, target_type: topic}\n"
    )
    _plotted(run, f"train --graph graph.yaml {QUICK} --epochs 20")
    run("predict model.sage --graph graph.yaml --out p.csv")
    truth = {row["id"]: row["area"] for row in read_rows("papers.csv")}
    assert sum(row["label"] == truth[row["id"]] for row in read_rows("p.csv")) > 220
    Path("ids.txt").write_text("5\n2\n")
    run("embed model.sage --graph graph.yaml --node-type topic --nodes ids.txt --out z.csv")
    assert [row["id"] for row in read_rows("z.csv")] == ["5", "2"]
    assert "topic: no features" in run("info model.sage").out
    assert json.loads(run("info model.sage --json").out)["schema"]["node_type"] == "paper"


def test_the_model_is_saved_before_the_baselines_run(run, monkeypatch):
    write_graph()

    def out_of_memory(*_):
        raise MemoryError

    monkeypatch.setattr(NodeTask, "baselines", out_of_memory)
    assert "Saved the model" in run(f"{TRAIN} --out model.sage", 1).err
    assert TrainedModel.load("model.sage").report["test"] > 0.8


@pytest.mark.skipif(os.name != "posix", reason="sends POSIX signals")
@pytest.mark.parametrize(
    ("name", "handler", "epochs"),
    [("SIGTERM", signal.SIG_DFL, 3), ("SIGHUP", signal.SIG_DFL, 3), ("SIGHUP", signal.SIG_IGN, 8)],
)
def test_a_signal_to_end_is_as_ctrl_c_unless_it_is_ignored(run, request, name, handler, epochs):
    write_graph()
    steps, number = [], signal.Signals[name]
    request.addfinalizer(partial(signal.signal, number, signal.signal(number, handler)))

    def terminate(*_):
        steps.append(1)
        if len(steps) == 3:  # Both the sender and a launcher in between may deliver it.
            signal.raise_signal(number)
            signal.raise_signal(number)

    with register_optimizer_step_post_hook(terminate):
        run(f"{TRAIN} --out model.sage", 130 if epochs < 8 else 0)
    report = TrainedModel.load("model.sage").report
    assert (report["interrupted"], report["epochs"]) == (epochs < 8, epochs)
    assert signal.getsignal(number) is handler
