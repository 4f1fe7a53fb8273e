"""The built-in demo of the command, on an idle machine and beside a busy process for each core."""

import os
import subprocess
import sys
from collections.abc import Iterator
from contextlib import ExitStack
from functools import partial

import torch

from benchmarks import ROOT
from benchmarks.results import OURS, Row
from benchmarks.run import Run

_CONTENDERS = {
    OURS: {},
    f"{OURS}, one thread": {"OMP_NUM_THREADS": "1"},
    f"{OURS}, OpenMP's own spinning": {"GOMP_SPINCOUNT": "300000", "KMP_BLOCKTIME": "200"},
}
_SECONDS = 8


def measure(run: Run) -> Iterator[list[Row]]:
    command = [sys.executable, "-m", "pyg_sage_ext", "train", *["--epochs", "1"] * run.quick]
    plain = {k: v for k, v in os.environ.items() if not k.startswith(("GOMP_", "OMP_", "KMP_"))}
    demo = partial(subprocess.run, command, cwd=ROOT, capture_output=True, check=True)
    calls = {name: partial(demo, env=plain | own) for name, own in _CONTENDERS.items()}
    for case, rivals in (("demo, idle", 0), ("demo, busy", torch.get_num_threads())):
        if not run.wants(case):
            continue
        if not run.quick:
            calls[OURS]()  # which compiles
        with ExitStack() as stack:
            for _ in range(rivals):
                rival = subprocess.Popen([sys.executable, "-c", "while True: pass"])
                stack.callback(stack.enter_context(rival).kill)
            rows = run.time(case, calls, _SECONDS, warm_up=False)
        yield rows
