import json
from pathlib import Path

import numpy as np
import pytest
import torch

from pyg_sage_ext import TrainedModel, read_graph
from tests.cli.helpers import GRAPH, QUICK, TRAIN, read_rows, write_graph, write_rows


@pytest.fixture
def labels(run):
    """Leaves a graph's files and model.sage in the folder."""
    _, labels = write_graph()
    run(f"{TRAIN} --out model.sage")
    return labels


def test_predictions_are_right_repeatable_and_the_same_on_stdout(run, labels):
    run(f"predict model.sage {GRAPH} --out all.csv")
    rows = read_rows("all.csv")
    assert [row["id"] for row in rows] == list(labels)
    assert sum(row["label"] == labels[row["id"]] for row in rows) > 135
    assert run(f"predict model.sage {GRAPH}").out == Path("all.csv").read_text()

    Path("ids.txt").write_text("120\n007\n")
    run(f"predict model.sage {GRAPH} --nodes ids.txt --out some.csv")
    for found, expected in zip(read_rows("some.csv"), (rows[120], rows[7]), strict=True):
        assert (found["id"], found["label"]) == (expected["id"], expected["label"])
        assert float(found["probability"]) == pytest.approx(float(expected["probability"]), 1e-5)


def test_the_model_picks_its_own_columns_from_a_wider_table(run, labels):
    rows = [(r["id"], "text", r["s"], r["r"], r["q"], r["p"]) for r in read_rows("features.csv")]
    write_rows("wider.csv", [("ID", "note", *"SRQP"), *rows])
    wider = run("predict model.sage --edges edges.csv --features wider.csv")
    assert wider.out == run(f"predict model.sage {GRAPH}").out
    model = TrainedModel.load("model.sage")
    found = model.embed(read_graph("edges.csv", features="wider.csv", ignore_columns="note"))
    torch.testing.assert_close(found, model.embed(read_graph("edges.csv", features="features.csv")))


def test_edges_are_read_as_they_were_in_training(run):
    write_graph()
    edges = [(*row.values(), 1 + n % 3) for n, row in enumerate(read_rows("edges.csv"))]
    write_rows("edges.csv", [("source", "target", "km"), *edges])
    run(f"{TRAIN} --directed --weight-column km --out model.sage")
    err = run(f"embed model.sage {GRAPH} --out z.npy").err
    assert "--weight-column km" in err and "warning" not in err
    data = read_graph("edges.csv", features="features.csv", directed=True, weight_column="km")
    assert np.array_equal(np.load("z.npy"), TrainedModel.load("model.sage").embed(data).numpy())
    assert Path("z.ids.txt").read_text().split() == data.node_ids


def test_float16_features_on_disk_train_and_embed(run):
    data, _ = write_graph()
    for name, array in {"x": data.x.half(), "edges": data.edge_index, "y": data.y}.items():
        np.save(f"{name}.npy", array.numpy())
    graph = "--edges edges.npy --features x.npy"
    report = json.loads(run(f"train {graph} --labels y.npy {QUICK} --out model.sage --json").out)
    assert report["test"] > 0.85
    Path("ids.txt").write_text("9\n2\n")
    run(f"embed model.sage {graph} --nodes ids.txt --scratch scratch --out z.npy")
    data.x = data.x.half().float()
    expected = TrainedModel.load("model.sage").embed(data, torch.tensor([9, 2]))
    torch.testing.assert_close(torch.from_numpy(np.load("z.npy")), expected)
    assert Path("z.ids.txt").read_text() == "9\n2\n"
    assert not list(Path("scratch").iterdir())


def test_info_gives_the_flags_that_train_the_model_again(run, labels):
    text = run("info model.sage").out
    assert "4 features: 'p', 'q', 'r', 's'" in text and "undirected" in text
    flags = text.split("Settings")[1].split("\n\n")[0]
    again = json.loads(run(f"train {GRAPH} --labels labels.csv {flags} --json").out)
    about = json.loads(run("info model.sage --json").out)
    assert again["settings"] == about["settings"]
    assert again["history"][-1]["loss"] == about["history"][-1]["loss"]
    assert (about["format_version"], about["schema"]["classes"]) == (3, ["x", "y", "z"])


def test_a_mismatch_or_a_bad_output_is_refused_and_writes_nothing(run, labels):
    Path("z.ids.txt").write_text("007\n7\n")
    before = {path: path.read_bytes() for path in Path().iterdir()}
    for line, message in {
        "predict model.sage --edges edges.csv --out p.csv": (
            "Cannot use model.sage on edges.csv. The model was trained with node features"
        ),
        f"predict model.sage {GRAPH} --directed --out p.csv": "directed=False",
        f"predict model.sage {GRAPH} --nodes z.ids.txt --out p.csv": "row 2: node '7' is not in",
        f"predict model.sage {GRAPH} --out features.csv": "it is an input",
        f"predict model.sage {GRAPH} --out p.xlsx": "end its name in",
        f"embed model.sage {GRAPH} --nodes z.ids.txt --out z.npy": "z.ids.txt: it is an input",
        f"embed model.sage {GRAPH} --out z.npy": "its ids would replace z.ids.txt",
        f"embed model.sage {GRAPH} --device cuda:99": "cuda:99",
    }.items():
        assert message in run(line, 1).err.splitlines()[-1]
    assert {path: path.read_bytes() for path in Path().iterdir()} == before


def test_the_events_of_one_pair_are_told_apart_by_their_times(run):
    events = [(f"u{n % 3}", f"f{n % 2}", 100 - n, n % 5) for n in range(30)]
    write_rows("log.csv", [("user", "film", "day", "stars"), *events])
    flags = "--source-type user --target-type film --time-column day --edge-label stars"
    run(f"train --edges log.csv {flags} --task regression --epochs 1 --no-baselines --out m.sage")
    run("predict m.sage --edges log.csv --out own.csv")
    run("predict m.sage --edges log.csv --pairs log.csv --out asked.csv")
    own = {(r["source"], r["target"], int(r["time"])): r["value"] for r in read_rows("own.csv")}
    asked = [float(row["value"]) for row in read_rows("asked.csv")]
    assert [float(own[event[:3]]) for event in events] == pytest.approx(asked, abs=1e-5)


@pytest.mark.parametrize("described", [False, True])
def test_a_model_remembers_how_the_labels_of_edges_were_read(run, described):
    rows = [(f"u{n % 5}", f"f{n // 5}", ["a|b", "b"][n % 2]) for n in range(30)]
    write_rows("log.csv", [("user", "film", "tags"), *rows])
    paths = "--edges log.csv"
    flags = f"{paths} --source-type user --target-type film --edge-label tags --no-multilabel"
    if described:
        pytest.importorskip("yaml")
        entry = "edges:\n  - {edges: log.csv, source_type: user, target_type: film"
        Path("first.yaml").write_text(entry + ", edge_label: tags, multilabel: false}\n")
        Path("later.yaml").write_text(entry + "}\n")
        flags, paths = "--graph first.yaml", "--graph later.yaml"
    run(f"train {flags} --epochs 1 --no-baselines --out m.sage")
    run(f"predict m.sage {paths} --probabilities --out own.csv")
    trained = TrainedModel.load("m.sage")
    data = read_graph(
        "log.csv", source_type="user", target_type="film", edge_label="tags", multilabel=False
    )
    found = [float(row["p_a|b"]) for row in read_rows("own.csv")]
    assert found == pytest.approx(trained.predict(data).probabilities[:, 0].tolist(), abs=1e-6)
