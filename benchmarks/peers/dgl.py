"""DGL as a peer: hands a step to `dgl_process.py`, once for each of DGL's two loaders."""

import functools
import json
import os
import subprocess
import tempfile
from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor
from torch_geometric.data import Data

from benchmarks import ROOT
from benchmarks.peers.step import DROPOUT, Step
from benchmarks.results import Row, fastest_row
from benchmarks.run import Run, graph
from benchmarks.timing import release_heap
from benchmarks.workloads import Workload

VARIANTS = ("mean", "gcn", "maxpool")
LOADERS = {"DGL": "classic", "DGL GraphBolt": "graphbolt"}


def dgl_rows(
    run: Run, case: str, workload: Workload, variant: str, reference: Step, seconds: float
) -> list[Row]:
    """DGL's steps from the weights of `reference`, whose scores it must reproduce first.
    Several node types take its classic loader only."""
    if run.dgl is None or variant not in VARIANTS:
        return []
    data: Data = graph(workload)
    batch = replace(workload, batch_size=8).batch(data)
    if kind := workload.seed_type:
        job = {"edges": data.edge_index_dict, "x": data.x_dict, "y": data[kind].y}
        given = batch.x_dict, batch.edge_index_dict
    else:
        job = {"edges": _compressed(workload), "x": data.x, "y": data.y}
        given = batch.x, batch.edge_index
    job |= {
        "seed_type": kind,
        "fan_out": list(workload.fan_out),
        "batch_size": workload.batch_size,
        "variant": variant,
        "dropout": DROPOUT,
        "weights": dict(reference.model.state_dict()),
        "check": (*given, reference.evaluate(batch)),
        "threads": torch.get_num_threads(),
        "seconds": run.budget(seconds),
    }
    rows = []
    release_heap()
    with tempfile.TemporaryDirectory() as folder:
        torch.save(job, path := Path(folder, "job.pt"))
        for name, loader in list(LOADERS.items())[: 1 if kind else None]:
            times = {}
            for workers in (0, *run.workers):
                versions, times[workers] = _in_process(run.dgl, path, loader, workers)
            rows.append(replace(fastest_row(run.section, case, name, times), note=versions))
    return rows


def _in_process(python: Path, job: Path, loader: str, workers: int) -> tuple[str, list[float]]:
    command = [str(python), "-m", "benchmarks.peers.dgl_process", str(job), loader, str(workers)]
    variables = os.environ | {"DGLBACKEND": "pytorch", "PYTHONWARNINGS": "ignore"}
    return json.loads(subprocess.check_output(command, env=variables, cwd=ROOT).splitlines()[-1])


@functools.lru_cache(2)
def _compressed(workload: Workload) -> tuple[Tensor, Tensor]:
    source, target = graph(workload).edge_index
    degree = torch.bincount(target, minlength=workload.num_nodes)
    return torch.cat([degree.new_zeros(1), degree.cumsum(0)]), source[target.argsort()]
