"""One side of `benchmarks.compare`: runs sections, and times our row whenever it is told to."""

import importlib
import json
import time
from collections.abc import Mapping
from typing import Any

import torch

from benchmarks.results import FLOOR, OURS, Row
from benchmarks.run import Run
from benchmarks.timing import Call

_SECONDS = 0.025  # of a turn, which has at least one call
_REST = 0.01  # Idle threads spin for a while, and would slow the other side.


class _InTurns(Run):
    def time(self, case: str, contenders: Mapping[str, Call], *_: Any, **__: Any) -> list[Row]:
        call = contenders[OURS]
        call()
        _reply(f"{self.section}: {case}")
        while input() == "time":
            times: list[float] = []
            while sum(times) < _SECONDS * 1e3:
                start = time.perf_counter()
                call()
                times.append((time.perf_counter() - start) * 1e3)
            _reply(times)
        return []

    def floor(self, case: str, **_: float) -> Row:
        return self.absent(case, FLOOR, "not needed")


def serve(sections: list[str], only: str, quick: bool) -> None:
    for name in sections:
        torch.manual_seed(0)
        section = importlib.import_module(f"benchmarks.sections.{name}")
        list(section.measure(_InTurns(name, quick, only=only, peers=False)))
    _reply(None)


def _reply(value: object) -> None:
    time.sleep(_REST)
    print(json.dumps(value), flush=True)
