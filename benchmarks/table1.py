"""Table 1 of the GraphSAGE paper, by the authors' recipe: `python -m benchmarks.table1 --help`."""

import argparse
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch_geometric.data import Data

from benchmarks import results
from benchmarks.environment import environment
from benchmarks.workloads import real_graph
from pyg_sage_ext import fit
from pyg_sage_ext.io.datasets import load_dataset

VARIANTS = ("gcn", "mean", "meanpool", "maxpool", "lstm")
MODES = ("unsupervised", "supervised", "best")
# Micro-F1, unsupervised and supervised. The paper's table has no mean pool.
PAPER = {
    "ppi": {
        "gcn": (0.465, 0.500),
        "mean": (0.486, 0.598),
        "lstm": (0.482, 0.612),
        "maxpool": (0.502, 0.600),
    },
    "reddit": {
        "gcn": (0.908, 0.930),
        "mean": (0.897, 0.950),
        "lstm": (0.907, 0.954),
        "maxpool": (0.892, 0.948),
    },
}
# Our own settings for PPI, which are not the paper's.
BEST: dict[str, Any] = {
    "variant": "maxpool",
    "hidden_channels": 256,
    "layer_norm": True,
    "num_neighbors": [-1, -1],
    "dropout": 0.0,
    "weight_decay": 0.0,
    "lr": 0.005,
    "epochs": 30,
    "batch_size": 1024,
    "standardize": True,
    "inductive": True,
}


def load(name: str, root: Path) -> Data:
    if name != "ppi":
        return load_dataset(name, root)
    data = real_graph("ppi", root)
    with np.load(root / "ppi" / "ppi.npz") as file:
        data.y, split = torch.from_numpy(file["y"]), torch.from_numpy(file["split"])
    data.train_mask, data.val_mask, data.test_mask = (split == part for part in range(3))
    return data


def run(
    data: Data, name: str, mode: str, options: dict[str, Any], changes: dict[str, Any]
) -> list[results.Row]:
    """The rows of one training run: its score, the paper's, and the baselines. `changes` are the
    options that depart from the recipe."""
    report = fit(data, **options).report
    variant = options["variant"]
    section = ", ".join([f"{name} {mode}", *(f"{key}={value}" for key, value in changes.items())])
    scores = {results.OURS: report["test"], **report["baselines"]}
    if "exact_test" in report:
        scores["ours, all neighbours"] = report["exact_test"]
    if mode != "best" and variant in PAPER[name.lower()]:
        scores["paper"] = PAPER[name.lower()][variant][MODES.index(mode)]
    note = f"seed {options['seed']}, {report['epochs']} epochs, {report['seconds']:.0f} s"
    tables = {"micro-F1": scores}
    if mode == "unsupervised":
        tables["MRR"] = {results.OURS: report["mrr"], **report["mrr_baselines"]}
    rows, machine = [], environment(report["device"])
    for unit, table in tables.items():
        for who, value in table.items():
            columns = machine | {"note": note if who == results.OURS else ""}
            rows.append(results.Row(section, f"{variant} {unit}", who, value, unit, **columns))
    return rows


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.table1", description=__doc__)
    add = parser.add_argument
    add(
        "--dataset",
        choices=("ppi", "PPI", "Reddit"),
        default="PPI",
        help="ppi reads ROOT/ppi/ppi.npz; PyG downloads the other two into ROOT (default: PPI)",
    )
    add("--root", type=Path, default=Path("data"), help="folder of data sets (default: data)")
    add("--modes", nargs="+", choices=MODES, default=MODES[:2], help="best: our own settings")
    add("--variants", nargs="+", choices=VARIANTS, default=VARIANTS)
    add("--steps", type=int, help="end each epoch after this many steps (default: whole epochs)")
    add("--lr", type=float, help="in place of the recipe's rate, which suits whole epochs")
    add("--negatives", type=int, help="unsupervised: in place of the recipe's 20")
    add("--seed", type=int, default=0)
    add("--device", default="cpu")
    add("--out", type=Path, default=Path("benchmark-results/table1.csv"))
    given = parser.parse_args(arguments)

    data = load(given.dataset, given.root)
    changes = {"steps_per_epoch": given.steps, "lr": given.lr, "negatives": given.negatives}
    changes = {key: value for key, value in changes.items() if value is not None}
    common = {"seed": given.seed, "device": given.device, **changes}
    for mode in given.modes:
        recipe = {"recipe": "authors", "unsupervised": mode == "unsupervised"}
        runs = [BEST] if mode == "best" else [recipe | {"variant": v} for v in given.variants]
        for options in runs:
            rows = run(data, given.dataset, mode, options | common, changes)
            results.update(given.out, rows, whole_sections=False)
            for (section, case), same in results.by_case(rows).items():
                found = ", ".join(f"{row.contender} {row.value:.3f}" for row in same)
                print(f"{section}, {case}: {found}", flush=True)


if __name__ == "__main__":
    main()
