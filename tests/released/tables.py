"""Runs on files, which format 2 added: columns, several node types, amounts and links.

The recorder and the tests both read this file, so it uses public names only.
"""

import contextlib
import csv
import io
from pathlib import Path

import numpy as np
import torch

import pyg_sage_ext as ext
from pyg_sage_ext.cli.main import main

_SHORT = {"hidden_channels": 4, "epochs": 2, "batch_size": 16}
_PEOPLE = {"edges": "knows.csv", "features": "people.csv"}
_PLAN = {"labels": "answers.csv", "label_column": "plan"}
_VIEWS = {"edges": "views.csv", "source_type": "person", "target_type": "film"}

# A name, the keywords of read_graph, and the settings.
RUNS = {
    "columns": (_PEOPLE | _PLAN, {}),
    "numbers": ({"edges": "knows.csv", "features": "numbers.csv"} | _PLAN, {}),
    "commas": ({"edges": "knows.csv", "features": "commas.csv", "decimal": ","} | _PLAN, {}),
    "balanced": (_PEOPLE | _PLAN, {"class_weight": "balanced"}),
    "amounts": (
        _PEOPLE | {"labels": "answers.csv", "label_column": "spent", "task": "regression"},
        {"task": "regression", "linear_head": True},
    ),
    "walks": (_PEOPLE, {"unsupervised": True, "steps_per_epoch": 2}),
    "weights": ({"edges": "calls.csv", "features": "people.csv"} | _PLAN, {}),
    "typed": ({"graph": "graph.yaml"}, {}),
    "typed_pool": ({"graph": "graph.yaml"}, {"variant": "maxpool", "layer_norm": True}),
    "links": ({"edges": "knows.csv"}, {"task": "link"}),
    "typed_links": (_VIEWS | {"time_column": "day"}, {"task": "link"}),
}
RESUMED = ("columns", "numbers", "balanced", "amounts", "typed", "links", "typed_links")
PICKLED_RUNS = ("columns", "amounts", "walks", "weights", "typed", "typed_links")


def write_files():
    """Into the current folder. NumPy's legacy generator draws the same numbers in every version."""
    random, people = np.random.RandomState(0), range(60)

    def write(name, header, rows, mark=","):
        Path(name).write_text("\n".join(mark.join(map(str, row)) for row in [header, *rows]) + "\n")

    def person(n):
        words = " ".join(random.choice(["red", "old", "fast", "tall", "calm", "new"], 5))
        age, vector = 20 + n if n % 7 else "", f'"[{n / 9:.3f}, {random.rand():.3f}]"'
        joined, tags = f"2021-{1 + n % 12:02}-{1 + n % 28:02}", f"t{n % 3}|t{3 + n % 4}"
        return f"p{n}", age, ["yes", "no"][n % 2], f"city{n % 5}", words, tags, joined, vector

    pairs = sorted({tuple(sorted(pair)) for pair in random.randint(60, size=(200, 2)).tolist()})
    pairs = [(f"p{a}", f"p{b}") for a, b in pairs]
    write("knows.csv", ["source", "target"], pairs)
    write("calls.csv", ["source", "target", "weight"], [(*p, random.randint(1, 90)) for p in pairs])
    names = ["id", "age", "paid", "city", "bio", "tags", "joined", "place"]
    write("people.csv", names, map(person, people))
    rows = [(f"p{n}", round(random.randn(), 3), round(random.rand() / 1000, 6)) for n in people]
    write("numbers.csv", ["id", "score", "rate"], rows)
    rows = [(f"p{n}", f"{n + 1}.{100 + n}", f"{n},5") for n in people]
    write("commas.csv", ["id", "income", "size"], rows, ";")
    rows = [(f"p{n}", ["pro", "free"][n % 4 > 0], 100 + 7.5 * n) for n in people]
    write("answers.csv", ["id", "plan", "spent"], rows)
    rows = [(f"p{n}", f"f{f}", day) for n in people for day, f in enumerate(random.permutation(30))]
    write("views.csv", ["person", "film", "day"], [row for row in rows if row[2] < 8])
    write("owns.csv", ["person", "card"], [(f"p{n % 60}", f"c{n}") for n in range(1100)])
    Path("graph.yaml").write_text(
        "nodes:\n  person: {features: people.csv, labels: answers.csv, label_column: plan}\n"
        "edges:\n  - {edges: views.csv, source_type: person, target_type: film}\n"
        "  - {edges: owns.csv, source_type: person, target_type: card, name: owns}\n"
        "  - {edges: calls.csv, source_type: person, target_type: person, name: calls}\n"
    )


def train(name, **changes):
    options, settings = RUNS[name]
    data = ext.read_graph(**options)
    return ext.fit(data, **_SHORT | settings | changes, progress=False, baselines=False)


def resume(name, folder):
    trained = train(name, checkpoint=folder, resume=True, epochs=4)
    losses = [record["loss"] for record in trained.report["history"]]
    return [*use_trained(name, trained), torch.tensor(losses)]


def use_trained(name, trained):
    data, task = ext.read_graph(**RUNS[name][0]), trained.report["task"]
    outputs = [trained.embed(data), trained.bind(data).embed()]
    if task == "link":
        outputs.append(trained.recommend(data, k=3).scores)
    elif task == "regression":
        outputs.append(trained.predict(data).values)
    elif "walks" not in name:
        found = trained.predict(data)
        outputs += [found.probabilities, torch.tensor([*map(found.classes.index, found.labels)])]
    return outputs


def use_command(name, model):
    """The embeddings that the command writes, given only the paths."""
    paths = {k: v for k, v in RUNS[name][0].items() if k in ("edges", "features", "graph")}
    flags = [word for key, path in paths.items() for word in (f"--{key}", path)]
    with contextlib.redirect_stderr(io.StringIO()):
        assert main(["embed", str(model), *flags, "--out", "embedded.csv"]) == 0
    rows = list(csv.reader(Path("embedded.csv").read_text().splitlines()))[1:]
    return [torch.tensor([[float(cell) for cell in row[1:]] for row in rows])]
