"""What a section is handed: the user's choices, the graphs that they imply, and a stopwatch."""

import functools
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from torch_geometric.data import Data

from benchmarks import limits
from benchmarks.results import FLOOR, Row, timed_rows
from benchmarks.timing import Call, measure
from benchmarks.workloads import REAL, Workload, real_graph, stand_in

_QUICK_NODES = 300


@dataclass(frozen=True)
class Run:
    section: str
    quick: bool = False
    data: Path | None = None
    only: str = ""
    effort: float = 1.0
    dgl: Path | None = None  # a Python that has DGL
    workers: tuple[int, ...] = ()  # the numbers of loader workers that peers try, besides none
    peers: bool = True  # False spares the costliest peers where only our own times are wanted

    def wants(self, case: str) -> bool:
        return re.search(self.only, case) is not None

    def sized(self, workload: Workload) -> Workload:
        return (
            workload.scaled(min(1, _QUICK_NODES / workload.num_nodes)) if self.quick else workload
        )

    def label(self, name: str) -> str:
        """What `whole` gives for `name`, so that a stand-in never passes for the real graph."""
        return name if self.data else f"{name}-sized"

    def whole(self, name: str) -> Data:
        if self.data:
            return _real_graph(name, self.data)
        return graph(self.sized(REAL[name]))

    def budget(self, seconds: float) -> float:
        return 1e-9 if self.quick else seconds * self.effort

    def time(
        self,
        case: str,
        contenders: Mapping[str, Call],
        seconds: float,
        targets: Mapping[str, float] | None = None,
        *,
        warm_up: bool = True,
    ) -> list[Row]:
        """Time each contender for about `seconds`. A quick run calls each once."""
        times = measure(contenders, self.budget(seconds), warm_up=warm_up and not self.quick)
        return timed_rows(self.section, case, times, targets)

    def floor(self, case: str, *, traffic: float = 0, flops: float = 0) -> Row:
        """The time to move `traffic` bytes and to do `flops` operations at this machine's best."""
        seconds = traffic / limits.bandwidth(self.quick) + flops / limits.matrix_rate(self.quick)
        return Row(self.section, case, FLOOR, seconds * 1e3, runs=0)

    def absent(self, case: str, contender: str, why: str) -> Row:
        return Row(self.section, case, contender, None, runs=0, note=why)


# Sections share graphs, and never change them.
graph = functools.cache(stand_in)
_real_graph = functools.cache(real_graph)
