"""Training on features larger than memory, and the cost of a step as the graph grows. For Linux."""

import argparse
import multiprocessing
import re
import resource
import statistics
import tempfile
import threading
import time
import warnings
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from torch_geometric.data import Data

from benchmarks import results
from benchmarks.environment import environment
from benchmarks.workloads import Workload
from pyg_sage_ext import fit

MIB = 1 << 20
CAP = 2048 * MIB
CAPPED = Workload("capped", 1_050_000, 10_000_000, 2048, 8, (10, 25), width=64)
SMALL = Workload("small", 200_000, 6_000_000, 128, 8, (10, 25), width=128)
STEPS = 20  # in an epoch
_BLOCK = 8192


def write_features(workload: Workload, path: Path) -> None:
    """A float16 .npy file of noise, in which column ``node % classes`` stands out."""
    shape = (workload.num_nodes, workload.num_features)
    header = {"descr": "<f2", "fortran_order": False, "shape": shape}
    generator = torch.Generator().manual_seed(0)
    with open(path, "wb") as file:
        np.lib.format.write_array_header_1_0(file, header)
        for nodes in torch.arange(workload.num_nodes).split(_BLOCK):
            block = torch.rand(len(nodes), shape[1], generator=generator).sub_(0.5)
            block[torch.arange(len(nodes)), nodes % workload.num_classes] += 4
            file.write(block.half().numpy().data)


def mapped_graph(workload: Workload, path: Path) -> Data:
    """The workload's graph over the features in `path`, with `STEPS` batches of training nodes."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The given NumPy array is not writable")
        x = torch.from_numpy(np.load(path, mmap_mode="r"))
    order = torch.randperm(workload.num_nodes, generator=torch.Generator().manual_seed(0))
    seeds = STEPS * workload.batch_size
    return Data(
        x=x,
        edge_index=workload.edges().int(),
        y=torch.arange(workload.num_nodes) % workload.num_classes,
        train_mask=order < seeds,
        test_mask=order >= workload.num_nodes - workload.batch_size,
    )


def options(workload: Workload, epochs: int) -> dict:
    sizes = {"hidden_channels": workload.width, "batch_size": workload.batch_size}
    quiet = {"patience": 0, "baselines": False, "progress": False}
    return {"num_neighbors": list(workload.fan_out), "epochs": epochs, **sizes, **quiet}


def private_memory() -> int:
    """Bytes of private writable memory, touched or not: what RLIMIT_DATA bounds."""
    found = re.search(r"VmData:\s*(\d+) kB", Path("/proc/self/status").read_text())
    assert found
    return int(found[1]) * 1024


def under_cap(workload: Workload, path: Path, cap: int) -> dict[str, tuple[float, str]]:
    """Trains, then classifies every node onto disk. The cap lasts: give this its own process."""
    resource.setrlimit(resource.RLIMIT_DATA, (cap, cap))
    peak, done = [0], threading.Event()

    def watch() -> None:
        while not done.wait(0.01):
            peak[0] = max(peak[0], private_memory())

    threading.Thread(target=watch, daemon=True).start()
    data = mapped_graph(workload, path)
    trained = fit(data, scratch=path.parent, **options(workload, epochs=2))
    started = time.perf_counter()
    probabilities = trained.predict(data, scratch=path.parent).probabilities
    seconds = time.perf_counter() - started
    done.set()
    return {
        "feature file": (path.stat().st_size / MIB, "MiB"),
        "cap on private memory": (cap / MIB, "MiB"),
        "peak private memory": (peak[0] / MIB, "MiB"),
        "training": (trained.report["seconds"], "s"),
        "predicting every node": (seconds, "s"),
        "accuracy on every node": ((probabilities.argmax(1) == data.y).float().mean().item(), ""),
    }


def memory_rows(workload: Workload, folder: Path, cap: int) -> list[results.Row]:
    path = folder / "capped.npy"
    write_features(workload, path)
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        found = pool.submit(under_cap, workload, path, cap).result()
    path.unlink()
    case = f"{workload.num_nodes:,} nodes x {workload.num_features} float16"
    return [results.Row("memory", case, name, *figure) for name, figure in found.items()]


def step_rows(small: Workload, folder: Path, rounds: int) -> list[results.Row]:
    """Milliseconds a step, on a graph and on one with ten times its nodes and edges, in turns."""
    large = replace(small, num_nodes=10 * small.num_nodes, num_edges=10 * small.num_edges)
    graphs = {}
    for workload in (small, large):
        path = folder / f"{workload.num_nodes}.npy"
        write_features(workload, path)
        graphs[f"{workload.num_nodes:,} nodes"] = mapped_graph(workload, path)
    times: dict[str, list[float]] = {name: [] for name in graphs}
    for _ in range(rounds):
        for name, data in graphs.items():
            history = fit(data, **options(small, epochs=4)).report["history"]
            times[name] += [1000 * epoch["seconds"] / STEPS for epoch in history[1:]]
    first, second = map(statistics.median, times.values())
    ratio = results.Row("step", "mean", "ten times the nodes", second / first, "x")
    return [*results.timed_rows("step", "mean", times), ratio]


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.scale", description=__doc__)
    add = parser.add_argument
    add("--quick", action="store_true", help="tiny graphs, only to show that the script runs")
    add("--folder", type=Path, help="where 4 GiB of temporary files go; not a RAM disk")
    add("--out", type=Path, default=Path("benchmark-results/scale.csv"), help="the CSV to write")
    given = parser.parse_args(arguments)

    share = 0.005 if given.quick else 1
    cap = private_memory() + CAP if given.quick else CAP  # A CUDA build of torch may need it all.
    with tempfile.TemporaryDirectory(dir=given.folder) as folder:
        rows = memory_rows(CAPPED.scaled(share), Path(folder), cap)
        rows += step_rows(SMALL.scaled(share), Path(folder), rounds=1 if given.quick else 3)
    print("| Case | Figure | Value |\n|---|---|---|")
    for row in rows:
        digits = 0 if row.unit == "MiB" else 2
        print(f"| {row.case} | {row.contender} | {row.value:,.{digits}f} {row.unit} |")
    results.write(given.out, [replace(row, **environment()) for row in rows])


if __name__ == "__main__":
    main()
