"""The whole job, from files to predictions, in a fresh process. `peers.job` has the scripts."""

import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from torch_geometric.typing import WITH_PYG_LIB

from benchmarks import ROOT
from benchmarks.peers.step import EXPERT, STOCK
from benchmarks.results import OURS, WHOLE_JOB, Row
from benchmarks.run import Run
from pyg_sage_ext.io.generated import generated_graph

COLD, TO_THE_END = f"{OURS}, first run ever", f"{OURS}, until it stops"
_NODES, _CLASSES, _FEATURES = 50_000, 40, 100
_SCORE = 0.97  # accuracy on validation


def measure(run: Run) -> Iterator[list[Row]]:
    if not run.wants(WHOLE_JOB):
        return
    score = 0 if run.quick else _SCORE
    # Each contender's Python, its script, and the score at which it stops.
    jobs = {COLD: (sys.executable, OURS, score), OURS: (sys.executable, OURS, score)}
    jobs[TO_THE_END] = sys.executable, OURS, 2
    if WITH_PYG_LIB:
        jobs |= {name: (sys.executable, name, score) for name in (STOCK, EXPERT)}
    if run.dgl:
        jobs["DGL"] = str(run.dgl), "DGL", score
    cases: dict[str, list[Row]] = {}
    with tempfile.TemporaryDirectory() as folder:
        write_files(Path(folder), 300 if run.quick else _NODES)
        # A user's process has the default allocator.
        variables = {k: v for k, v in os.environ.items() if k != "GLIBC_TUNABLES"}
        variables |= {"DGLBACKEND": "pytorch", "PYTHONWARNINGS": "ignore"}
        if not run.quick:  # Compiling every kernel anew would take most of a quick run.
            variables["NUMBA_CACHE_DIR"] = f"{folder}/kernels"
        for name, (python, script, goal) in jobs.items():
            command = [python, "-m", "benchmarks.peers.job", script, folder, str(goal)]
            start = time.perf_counter()
            printed = subprocess.check_output(command, env=variables, cwd=ROOT)
            whole, found = time.perf_counter() - start, json.loads(printed.splitlines()[-1])
            missed = found["val"] < goal <= 1
            note = f"gave up at a validation accuracy of {found['val']:.3f}" if missed else ""
            for case, seconds in {**found["seconds"], WHOLE_JOB: whole}.items():
                row = Row(run.section, case, name, seconds, "s", note=note)
                cases.setdefault(case, []).append(row)
            for case, unit in (("epochs", "count"), ("test accuracy", "%")):
                cases.setdefault(case, []).append(Row(run.section, case, name, found[case], unit))
    for rows in cases.values():
        yield sorted(rows, key=lambda row: row.contender != OURS)


def write_files(folder: Path, num_nodes: int) -> None:
    data = generated_graph(num_nodes, num_classes=_CLASSES, num_features=_FEATURES)
    edges = data.edge_index[:, data.edge_index[0] < data.edge_index[1]].T.numpy()
    np.savetxt(folder / "edges.csv", edges, "%d", ",", header="source,target", comments="")
    np.save(folder / "features.npy", data.x.numpy())
    parts = np.random.default_rng(0).choice(["train", "val", "test"], num_nodes, p=[0.6, 0.2, 0.2])
    rows = np.column_stack([np.arange(num_nodes).astype(str), data.y.numpy().astype(str), parts])
    np.savetxt(folder / "labels.csv", rows, "%s", ",", header="id,label,split", comments="")
