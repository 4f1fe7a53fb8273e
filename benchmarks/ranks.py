"""Several ranks on this host: each one's memory, their traffic and their step. For Linux.

The ranks talk over Gloo on the loopback interface, and have one thread each.
"""

import argparse
import multiprocessing
import os
import re
import resource
import tempfile
import threading
import warnings
from collections.abc import Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import numpy as np
import torch
import torch.distributed as dist
from torch_geometric.data import Data

from benchmarks import results
from benchmarks.environment import environment
from benchmarks.results import Row
from benchmarks.scale import CAPPED, MIB, STEPS, options, private_memory, write_features
from benchmarks.workloads import Workload
from pyg_sage_ext import fit
from pyg_sage_ext.train.ranks import leave
from pyg_sage_ext.train.step import Steps

WIDE = Workload("wide", 2_000_000, 20_000_000, 256, 8, (10, 25), width=128)
NARROW = Workload("narrow", 200_000, 10_000_000, 128, 8, (10, 25), width=128)
CAP = 2560 * MIB
LOADED, MAPPED, SHARDED = "in each rank's memory", "mapped", "sharded"


class Job(NamedTuple):
    workload: Workload
    folder: Path
    size: int
    features: str
    epochs: int = 4
    validated: float = 0.001  # of the nodes
    cap: int | None = None


class Figures(NamedTuple):
    """Of one rank. Memory is the peak above what it had before it opened the graph."""

    private: float  # MiB that RLIMIT_DATA counts
    resident: float  # MiB in memory, with shared and mapped pages
    whole: float  # the peak of private memory, with the libraries
    step_ms: list[float]
    sent: float  # MiB of feature rows and their ids, to other ranks in a step
    accuracy: float


def write_graph(workload: Workload, folder: Path) -> None:
    write_features(workload, folder / "x.npy")
    np.save(folder / "edges.npy", workload.edges().int().numpy())


def _graph(job: Job) -> Data:
    """The edges are mapped, since a list that each rank loaded would be its own in any case."""
    workload, mode = job.workload, None if job.features == LOADED else "r"
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The given NumPy array is not writable")
        x = torch.from_numpy(np.load(job.folder / "x.npy", mmap_mode=mode))
        edges = torch.from_numpy(np.load(job.folder / "edges.npy", mmap_mode="r"))
    order = torch.randperm(len(x), generator=torch.Generator().manual_seed(0))
    return Data(
        x=x,
        edge_index=edges,
        y=torch.arange(len(x)) % workload.num_classes,
        train_mask=order < STEPS * workload.batch_size * job.size,
        val_mask=order >= (1 - job.validated) * len(x),
    )


def _memory() -> np.ndarray:
    found = re.search(r"VmRSS:\s*(\d+) kB", Path("/proc/self/status").read_text())
    assert found
    return np.array([private_memory(), int(found[1]) * 1024]) / MIB


def _rank(job: Job, rank: int) -> Figures:
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    store = (job.folder / "store").as_uri()
    dist.init_process_group("gloo", store, rank=rank, world_size=job.size)
    settings = options(job.workload, job.epochs) | {"shard_features": job.features == SHARDED}
    small = replace(job.workload, num_nodes=2000, num_edges=20_000).graph()
    fit(small.update({"x": small.x.half()}), **settings | {"epochs": 1, "patience": 1})  # warms up
    if job.cap:
        resource.setrlimit(resource.RLIMIT_DATA, (job.cap, job.cap))

    done, sent = threading.Event(), {"all": 0, "in steps": 0}
    all_to_all, epoch = dist.all_to_all_single, Steps.epoch

    def watch() -> None:
        while not done.wait(0.01):
            np.maximum(peak, _memory(), out=peak)

    def counted(out, rows, inward, outward, **options):
        sent["all"] += sum(outward) - outward[rank]
        return all_to_all(out, rows, inward, outward, **options)

    def counted_epoch(*arguments):
        before, found = sent["all"], epoch(*arguments)
        sent["in steps"] += sent["all"] - before
        return found

    peak = _memory()
    threading.Thread(target=watch, daemon=True).start()
    start = _memory()
    try:
        with (
            mock.patch.object(dist, "all_to_all_single", counted),
            mock.patch.object(Steps, "epoch", counted_epoch),
        ):
            report = fit(_graph(job), **settings).report
    finally:
        done.set()
        leave()
    steps = [1000 * each["seconds"] / STEPS for each in report["history"][1:]]
    per_step = sent["in steps"] / MIB / STEPS / job.epochs
    return Figures(*(peak - start), peak[0], steps, per_step, report["val"])


def run(job: Job) -> list[Figures]:
    (job.folder / "store").unlink(missing_ok=True)
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["pyg_sage_ext.train.fit", "torch._dynamo"])
    with ProcessPoolExecutor(job.size, context) as pool:
        return list(pool.map(_rank, [job] * job.size, range(job.size)))


def feature_rows(workload: Workload, folder: Path) -> Iterator[Row]:
    write_graph(workload, folder)
    for size in (2, 3):
        for features in (LOADED, MAPPED, SHARDED):
            last, case = run(Job(workload, folder, size, features))[-1], f"{size} ranks, {features}"
            yield Row("features", case, "private memory", last.private, "MiB")
            yield Row("features", case, "resident memory", last.resident, "MiB")
            yield Row("features", case, "sent in a step", last.sent, "MiB")
            yield from results.timed_rows("features", case, {"step": last.step_ms})


def edge_rows(workload: Workload, folder: Path) -> Iterator[Row]:
    """The same nodes with more edges. Half are validated, so that inference reaches nearly all."""
    counts, found = [workload.num_edges * times for times in (1, 5)], []
    for count in counts:
        write_graph(sized := replace(workload, num_edges=count), folder)
        job = Job(sized, folder, 2, MAPPED, epochs=1, validated=0.5)
        found.append([each.private for each in run(job)])
    for name, (few, many) in zip(("first", "second"), zip(*found, strict=True), strict=True):
        for count, size in zip(counts, (few, many), strict=True):
            yield Row("edges", f"{count:,} edges", f"private memory, {name} rank", size, "MiB")
        growth = (many - few) * MIB / (counts[1] - counts[0])
        yield Row("edges", "each further edge", f"private memory, {name} rank", growth, "B")


def cap_rows(workload: Workload, folder: Path, cap: int) -> Iterator[Row]:
    write_graph(workload, folder)
    case = f"3 ranks, {workload.num_nodes:,} nodes x {workload.num_features} float16"
    yield Row("cap", case, "feature file", (folder / "x.npy").stat().st_size / MIB, "MiB")
    yield Row("cap", case, "cap on each rank's private memory", cap / MIB, "MiB")
    for features in (LOADED, SHARDED):
        name = f"peak private memory, {features}"
        try:
            ranks = run(Job(workload, folder, 3, features, epochs=2, cap=cap))
        except MemoryError:
            yield Row("cap", case, name, None, "MiB", note="out of memory")
        else:
            yield Row("cap", case, name, max(each.whole for each in ranks), "MiB")
            yield Row("cap", case, f"validation accuracy, {features}", ranks[0].accuracy, "")


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.ranks", description=__doc__)
    add, sections = parser.add_argument, ["features", "edges", "cap"]
    add("--only", choices=sections, help="run one section, and keep the others' rows in the CSV")
    add("--quick", action="store_true", help="tiny graphs, only to show that the script runs")
    add("--folder", type=Path, help="where 4 GiB of temporary files go; not a RAM disk")
    add("--out", type=Path, default=Path("benchmark-results/ranks.csv"), help="the CSV to write")
    given = parser.parse_args(arguments)

    share, cap = (0.005, private_memory() + CAP) if given.quick else (1, CAP)
    kept = results.read(given.out) if given.only and given.out.exists() else []
    rows = [row for row in kept if row.section != given.only]
    with tempfile.TemporaryDirectory(dir=given.folder) as name:
        parts = {
            "features": feature_rows(WIDE.scaled(share), Path(name)),
            "edges": edge_rows(NARROW.scaled(share), Path(name)),
            "cap": cap_rows(CAPPED.scaled(share), Path(name), cap),
        }
        for section in [given.only] if given.only else sections:
            for row in parts[section]:
                figure = row.note or f"{row.value:,.1f} {row.unit}"
                print(f"{row.case}: {row.contender}: {figure}", flush=True)
                rows.append(replace(row, **environment()))
                results.write(given.out, rows)


if __name__ == "__main__":
    main()
