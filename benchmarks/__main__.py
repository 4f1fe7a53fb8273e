"""Measure the package beside every peer that is installed, and write OUT/results.csv."""

import argparse
import importlib
import os
import re
import subprocess
import sys
import time
import warnings
from dataclasses import replace
from pathlib import Path

import torch

from benchmarks import ROOT, results, sections
from benchmarks.environment import environment
from benchmarks.run import Run
from benchmarks.tables import HEADLINES, line


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    parser.add_argument(
        "sections", nargs="*", metavar="SECTION", help=f"default: {' '.join(sections.NAMES)}"
    )
    parser.add_argument("--only", default="", metavar="PATTERN", help="a regex on case names")
    parser.add_argument("--headline", action="store_true", help="only the cases in the README")
    parser.add_argument("--quick", action="store_true", help="tiny sizes; the times mean nothing")
    parser.add_argument("--out", type=Path, default=Path("benchmark-results"), metavar="DIR")
    parser.add_argument("--data", type=Path, metavar="DIR", help="the folder of the real graphs")
    parser.add_argument("--effort", type=float, default=1.0, help="multiplies the time budgets")
    parser.add_argument("--dgl", type=Path, metavar="PYTHON", help="a Python that has DGL")
    parser.add_argument(
        "--workers",
        type=int,
        nargs="+",
        default=(),
        metavar="N",
        help="numbers of loader workers that each peer of a step also tries; it keeps its best",
    )
    options = parser.parse_args(arguments)
    if options.headline:
        if options.sections or options.only:
            parser.error("--headline chooses the sections and cases itself")
        cases = [*HEADLINES, ("job", results.WHOLE_JOB)]
        options.sections = list(dict.fromkeys(section for section, _ in cases))
        options.only = f"^({'|'.join(case for _, case in cases)})$"
    if options.dgl and not options.dgl.is_file():
        parser.error(f"there is no program {options.dgl}")
    if min(options.workers, default=1) < 1:
        parser.error("--workers takes numbers from 1 up")
    for name in set(options.sections) - set(sections.NAMES):
        parser.error(f"there is no section {name!r}; choose from {', '.join(sections.NAMES)}")
    if options.data and not options.data.is_dir():
        parser.error(f"there is no folder {options.data}")
    if not options.effort > 0:
        parser.error(f"--effort must be above 0, not {options.effort}")
    try:
        re.compile(options.only)
    except re.error as error:
        parser.error(f"--only {options.only!r} is not a regular expression: {error}")

    options.out.mkdir(parents=True, exist_ok=True)
    data = options.data.resolve() if options.data and not options.quick else None
    dgl, workers = options.dgl and options.dgl.absolute(), tuple(options.workers)
    for name in options.sections or sections.NAMES:
        run = Run(name, options.quick, data, options.only, options.effort, dgl, workers)
        _run(run, options.out)


def _run(run: Run, out: Path) -> None:
    section = importlib.import_module(f"benchmarks.sections.{run.section}")
    variables = getattr(section, "ENVIRONMENT", {})
    if not run.quick and not variables.items() <= os.environ.items():
        command = [sys.executable, "-m", "benchmarks", run.section, f"--out={out.resolve()}"]
        command += [f"--only={run.only}", f"--effort={run.effort}"]
        command += [f"--data={run.data}"] * bool(run.data) + [f"--dgl={run.dgl}"] * bool(run.dgl)
        command += ["--workers", *map(str, run.workers)] * bool(run.workers)
        subprocess.run(command, env=os.environ | variables, cwd=ROOT, check=True)
        return

    # A quick run has a file of its own, so that it can never replace real figures.
    path, columns = out / ("quick.csv" if run.quick else "results.csv"), environment()
    rows: list[results.Row] = []
    start = time.perf_counter()
    torch.manual_seed(0)
    print(f"{run.section}:", flush=True)
    with torch.compiler.set_stance("force_eager" if run.quick else "default"):
        for case in section.measure(run):
            print(f"  {line(case)}", flush=True)
            rows += [replace(row, **columns) for row in case]  # type: ignore[arg-type]
            results.update(path, rows, whole_sections=False)  # an interruption loses one case
    results.update(path, rows, whole_sections=not run.only)
    print(f"  ({time.perf_counter() - start:.0f} s)", flush=True)


if __name__ == "__main__":
    warnings.filterwarnings("ignore", "Sparse (CSR tensor support|invariant checks)")
    # conda's torch.compile fails without this, in an environment that was not activated.
    os.environ.setdefault("CONDA_PREFIX", sys.prefix)
    main()
