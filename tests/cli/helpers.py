import csv
import os
import subprocess
import sys
from pathlib import Path

from pyg_sage_ext.io.generated import generated_graph

GRAPH = "--edges edges.csv --features features.csv"
QUICK = "--epochs 8 --hidden-channels 16 --lr 0.05 --no-progress"
TRAIN = f"train {GRAPH} --labels labels.csv {QUICK}"
ENVIRONMENT = os.environ | {"PYTHONPATH": str(Path(__file__).parents[2]), "OMP_NUM_THREADS": "1"}
DEADLINE = 600  # Only so that a hang ends.


def write_rows(path, rows):
    with open(path, "w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows(rows)


def read_rows(path):
    with open(path, newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def write_graph():
    """Writes a graph of 150 nodes with ids such as 007. Returns it, and each id's label."""
    data = generated_graph(150, num_classes=3, num_features=4)
    ids = [f"{node:03}" for node in range(150)]
    labels = {node: "xyz"[y] for node, y in zip(ids, data.y.tolist(), strict=True)}
    edges = [(ids[s], ids[t]) for s, t in data.edge_index.T.tolist() if s < t]
    features = [(node, *row) for node, row in zip(ids, data.x.tolist(), strict=True)]
    write_rows("edges.csv", [("source", "target"), *edges])
    write_rows("features.csv", [("id", *"pqrs"), *reversed(features)])
    write_rows("labels.csv", [("id", "kind"), *labels.items()])
    return data, labels


def python(*arguments):
    """Runs a new process, which must succeed."""
    done = subprocess.run(
        [sys.executable, *map(str, arguments)],
        env=ENVIRONMENT,
        capture_output=True,
        text=True,
        timeout=DEADLINE,
    )
    assert done.returncode == 0, done.stderr
    return done
