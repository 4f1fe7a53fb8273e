import json
import os
import signal
import subprocess
import sys
import threading
from contextlib import nullcontext
from pathlib import Path

import pytest

from pyg_sage_ext import TrainedModel, fit, read_graph
from tests.cli.helpers import (
    DEADLINE,
    ENVIRONMENT,
    GRAPH,
    QUICK,
    TRAIN,
    python,
    write_graph,
    write_rows,
)
from tests.io.test_sources import graphsage


def test_json_is_one_object_on_stdout_and_progress_is_on_stderr(run):
    result = run("train --epochs 2 --json")
    report = json.loads(result.out)
    assert {"metric", "val", "test", "backend", "seconds"} <= set(report)
    assert report["test"] > 0.9 > report["baselines"]["features"]
    assert "epoch 2/2" in result.err


def test_the_command_trains_the_model_that_fit_does(run):
    write_graph()
    result = run(f"{TRAIN} --seed 3 --out model.sage")
    data = read_graph("edges.csv", features="features.csv", labels="labels.csv")
    expected = fit(data, epochs=8, hidden_channels=16, lr=0.05, seed=3, progress=False)
    found = TrainedModel.load("model.sage")
    assert found.predict(data).probabilities.equal(expected.predict(data).probabilities)
    assert f"{expected.report['test']:.3f}" in result.out
    assert "features only" in result.out and "majority class" in result.out
    assert "Read 150 nodes" in result.err and "0 isolated nodes" in result.err


def test_a_score_on_samples_is_printed_beside_the_exact_one(run):
    write_graph()
    out = run(f"{TRAIN} --sampled-scores --out model.sage").out
    assert f"test is {TrainedModel.load('model.sage').report['exact_test']:.3f}" in out


def test_the_summary_says_what_the_reader_left_out(run):
    _, labels = write_graph()
    write_rows("labels.csv", [("id", "kind"), *labels.items(), ("ghost", "x")])
    result = run(f"{TRAIN} --json")
    assert "  labels.csv: left out 1 row with an unknown id" in result.err
    assert json.loads(result.out)["graph"]["unknown_ids"] == 1


def test_the_papers_file_format_trains(run):
    graphsage(class_map={"a": 0, "b": 1, "c": 0})
    report = json.loads(run(f"train --graphsage-prefix g {QUICK} --json").out)
    assert report["nodes"] == {"train": 1, "val": 1, "test": 1}
    assert "it is an input" in run("train --graphsage-prefix g --out g-feats.npy", 1).err


@pytest.mark.parametrize(
    "flags, message",
    [
        ("--out gone/model.sage", "there is no folder"),
        ("--out .", "it is a folder"),
        ("--out ./labels.csv", "it is an input"),
        ("--out linked.csv", "it is an input"),
        ("--out a.png --plot a.png", "it is another output"),
        ("--plot gone/a.png", "there is no folder"),
        ("--plot a.bmp", "end its name in .png"),
    ],
)
def test_a_bad_output_is_refused_before_anything_is_read(run, flags, message):
    write_graph()
    os.link("edges.csv", "linked.csv")
    before = {path: path.read_bytes() for path in Path().iterdir()}
    [line] = run(f"{TRAIN} {flags}", 1).err.splitlines()
    assert message in line
    assert {path: path.read_bytes() for path in Path().iterdir()} == before


@pytest.mark.parametrize(
    "flags, words",
    [
        ("--labels labels.csv", ["Accuracy", "majority baseline", "$5 to $10", "_北京"]),
        ("--labels labels.csv --multilabel --no-baselines", ["Micro-F1"]),
        ("--labels labels.csv --unsupervised", ["MRR", "untrained baseline", "true label"]),
        ("--unsupervised --hidden-channels 1", ["MRR", "Embeddings of 150 nodes"]),
    ],
)
def test_every_kind_of_run_is_reported_and_plotted(run, flags, words):
    matplotlib = pytest.importorskip("matplotlib")
    _, labels = write_graph()
    names = {"x": "$5 to $10", "y": "_北京", "z": "z"}
    write_rows("labels.csv", [("id", "kind"), *((n, names[y]) for n, y in labels.items())])
    with matplotlib.rc_context({"svg.fonttype": "none"}):
        result = run(f"train {GRAPH} {QUICK} --epochs 2 {flags} --plot run.svg")
    picture = Path("run.svg").read_text(encoding="utf-8")
    assert [word for word in words if word not in picture] == []
    assert words[0] in result.out
    assert "warning" not in result.err


def test_the_built_in_graph_needs_no_extra_and_the_rest_names_it(run):
    write_graph()
    script = f"""
import sys
sys.modules.update(dict.fromkeys(["duckdb", "matplotlib", "safetensors"]))
from pyg_sage_ext.cli.main import main
assert main("train {QUICK} --epochs 1".split()) == 0
for line in ("train --out m.sage", "train --plot m.png", "{TRAIN}"):
    assert main(line.split()) == 1
"""
    assert python("-c", script).stderr.count("pip install 'pyg_sage_ext[cli]'") == 3


@pytest.mark.skipif(os.name != "posix", reason="sends a POSIX signal")
def test_ctrl_c_saves_the_best_model_so_far(run):
    write_graph()
    line = f"{TRAIN} --progress --epochs 1000000 --patience 1000000 --out model.sage --json"
    with subprocess.Popen(
        [sys.executable, "-m", "pyg_sage_ext", *line.split()],
        env=ENVIRONMENT,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        # A shell starts background jobs, such as this suite may be, with Ctrl-C ignored.
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as process:
        try:
            next(text for text in process.stderr if text.startswith("epoch 1/"))
            process.send_signal(signal.SIGINT)
            out, err = process.communicate(timeout=DEADLINE)
        finally:
            process.kill()
    assert process.returncode == 130 and "Traceback" not in err
    report = TrainedModel.load("model.sage").report
    assert report["interrupted"] and report["test"] == json.loads(out)["test"]
    assert report["val"] == max(epoch["val"] for epoch in report["history"])


def test_an_interrupted_run_leaves_the_earlier_model(run, monkeypatch):
    write_graph()
    run(f"{TRAIN} --out model.sage")
    earlier, stop = Path("model.sage").read_bytes(), threading.Event()
    stop.set()
    monkeypatch.setattr("pyg_sage_ext.train.fit.deferred_interrupt", lambda: nullcontext(stop))
    assert "model.interrupted.sage" in run(f"{TRAIN} --out model.sage", 130).err
    assert Path("model.sage").read_bytes() == earlier
    assert TrainedModel.load("model.interrupted.sage").report["interrupted"]


def test_the_model_may_lie_in_a_new_checkpoint_folder_and_a_missing_score_is_explained(run):
    _, labels = write_graph()
    write_rows("labels.csv", [("id", "kind"), *list(labels.items())[:3]])
    assert "No test score" in run(f"{TRAIN} --epochs 1 --checkpoint run --out run/m.sage").out
    assert TrainedModel.load("run/m.sage").report["test"] is None


def test_other_ranks_neither_print_nor_write(run, monkeypatch):
    write_graph()
    run(f"{TRAIN} --out model.sage")
    monkeypatch.setenv("WORLD_SIZE", "1")
    monkeypatch.setenv("RANK", "1")
    for line in (
        f"{TRAIN} --out b.sage",
        f"embed model.sage {GRAPH} --out b.npy",
        "info model.sage",
    ):
        assert vars(run(line)) == {"out": "", "err": ""}
    assert not list(Path().glob("b.*"))


@pytest.mark.slow
def test_under_torchrun_there_is_one_report_and_one_model(run, monkeypatch):
    write_graph()
    monkeypatch.setitem(
        ENVIRONMENT, "GLOO_SOCKET_IFNAME", "lo" if sys.platform == "linux" else "lo0"
    )
    torchrun = "-m torch.distributed.run --nproc-per-node=2 --rdzv-backend=c10d"
    torchrun += " --rdzv-endpoint=127.0.0.1:0 --local-addr=127.0.0.1"
    done = python(*f"{torchrun} -m pyg_sage_ext {TRAIN} --out model.sage --json".split())
    assert json.loads(done.stdout)["processes"] == 2
    assert done.stderr.count("Read 150 nodes") == done.stderr.count("Saved the model") == 1
    assert TrainedModel.load("model.sage").report["test"] == json.loads(done.stdout)["test"]
