"""What a fresh process waits for: the import, the first layer call and the first step."""

import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator

from benchmarks import ROOT
from benchmarks.peers.aggregation import PYG
from benchmarks.results import OURS, Row, timed_rows
from benchmarks.run import Run

_COLD = "ours, first process ever"


def measure(run: Run) -> Iterator[list[Row]]:
    if not any(map(run.wants, ("import", "first layer call", "first step"))):
        return
    times: dict[str, dict[str, list[float]]] = {}
    with tempfile.TemporaryDirectory() as empty:
        # Compiling every kernel anew would take most of a quick run.
        cache = {} if run.quick else {"NUMBA_CACHE_DIR": empty}
        for name in [OURS, PYG] if run.quick else [_COLD, *[OURS, PYG] * 3]:
            command = [sys.executable, "-m", "benchmarks.first_calls", PYG if name == PYG else OURS]
            printed = subprocess.check_output(command, env=os.environ | cache, cwd=ROOT)
            for case, ms in json.loads(printed).items():
                times.setdefault(case, {OURS: []}).setdefault(name, []).append(ms)
    for case in filter(run.wants, times):
        yield timed_rows(run.section, case, times[case])
