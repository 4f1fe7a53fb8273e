"""One run of the GPU check: its device, sizes and clocks, and what becomes of its results."""

import sys
import time
import traceback
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import torch
from torch_geometric.data import Data
from triton.testing import do_bench

from benchmarks import results
from benchmarks.environment import environment
from benchmarks.results import Row
from benchmarks.tables import line
from benchmarks.timing import Call, measure
from benchmarks.workloads import Workload
from pyg_sage_ext import use_backend

Part = Callable[["Trial"], Iterator[list[Row]]]

OUT_OF_TIME = "out of time. Run again: what has been compiled is kept."

_SECONDS = 420  # no case starts after this, which keeps the whole run under 8 minutes
_SMOKE_NOTE = "Triton's interpreter on the CPU: the figures mean nothing"


class Trial:
    def __init__(self, smoke: bool, started: float) -> None:
        self.smoke, self.started = smoke, started
        self.device = torch.device("cpu" if smoke else "cuda")
        self._graphs: dict[Workload, Data] = {}

    def sized(self, workload: Workload) -> Workload:
        if not self.smoke:
            return workload
        return Workload(workload.name, 24, 80, 12, 3, (2,) * len(workload.fan_out), 4, 16)

    def graph(self, workload: Workload) -> Data:
        """On the device, and made once."""
        if workload not in self._graphs:
            self._graphs[workload] = workload.graph(self.device)
        return self._graphs[workload]

    def device_ms(self, call: Call) -> list[float]:
        """Times between CUDA events, each after emptying the L2 cache."""
        if self.smoke:
            return self.wall_ms({"": call})[""]
        return do_bench(call, warmup=5, rep=40, return_mode="all")

    def wall_ms(self, calls: dict[str, Call], seconds: float = 0.3) -> dict[str, list[float]]:
        """Times that include Python and end when the device is idle."""
        return measure(calls, 1e-9 if self.smoke else seconds, warm_up=False, device=self.device)

    def run(self, parts: Sequence[Part], path: Path | None) -> int:
        """Returns the exit status. A part that fails loses neither its rows nor the later parts."""
        setup, rows, failed = environment(self.device), [], []
        if self.smoke:
            setup["hardware"] = _SMOKE_NOTE
        if path:
            path.parent.mkdir(parents=True, exist_ok=True)
        for part in parts:
            try:
                for case in self._in_time(part):
                    rows += [replace(row, **setup) for row in case]
                    if path:
                        results.write(path, rows)
            except Exception as error:
                traceback.print_exc()
                name = f"{part.__module__.rpartition('.')[2]}.{part.__name__}"
                failed.append(f"FAILED {name}: {type(error).__name__}: {error}".splitlines()[0])

        print(*setup.values(), sep="; ")
        for case in results.by_case(rows).values():
            print(f"{case[0].section}: {line(case)}", *{row.note for row in case} - {""})
        print(*failed or ["All checks passed."], sep="\n")
        return int(bool(failed))

    def _in_time(self, part: Part) -> Iterator[list[Row]]:
        cases = part(self)
        while (elapsed := time.monotonic() - self.started) < _SECONDS:
            with use_backend("triton" if self.smoke else "auto"):
                case = next(cases, None)
            if case is None:
                return
            print(f"{elapsed:3.0f} s  {case[0].section}: {case[0].case}", file=sys.stderr)
            yield case
        raise TimeoutError(OUT_OF_TIME)
