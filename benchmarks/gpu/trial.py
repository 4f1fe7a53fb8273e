"""What a check is handed: its device, its sizes and its clocks."""

import contextlib
import traceback
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace

import torch
from torch_geometric.data import Data
from triton.testing import do_bench

from benchmarks.results import OURS, Row, timed_rows
from benchmarks.timing import Call, Mismatch, measure
from benchmarks.workloads import Workload

OUT_OF_TIME = "out of time. Run it again with --only: what has been compiled is kept."


@dataclass(frozen=True)
class Trial:
    smoke: bool
    device: torch.device
    deadline: float  # by `time.monotonic`; the check's process is then killed
    failures: list[str] = field(default_factory=list)

    @contextlib.contextmanager
    def going_on(self, case: str) -> Iterator[None]:
        """An error inside fails the check at its end, and costs only the rows of this `case`."""
        try:
            yield
        except Exception as error:
            traceback.print_exc()
            self.failures.append(f"{case}: {described(error)}")

    def compared(
        self,
        section: str,
        case: str,
        calls: dict[str, Call],
        verify: Callable[[str], object],
        targets: dict[str, float] | None = None,
        seconds: float = 0.3,
    ) -> list[Row]:
        """Times each of the `calls` whose name passes `verify`. The others get a row with their
        error, which fails the check unless a peer merely could not run."""
        working, absent = {}, []
        for name, call in calls.items():
            try:
                verify(name)
                call()  # which warms it up
                working[name] = call
            except Exception as error:
                absent.append(Row(section, case, name, None, note=f"{name}: {described(error)}"))
                if name.startswith(OURS) or isinstance(error, Mismatch):
                    traceback.print_exc()
                    self.failures.append(f"{case}, {absent[-1].note}")
        times = self.wall_ms(working, seconds) if working else {}
        return timed_rows(section, case, times, targets) + absent

    def sized(self, workload: Workload) -> Workload:
        if not self.smoke:
            return workload
        sizes = {"num_nodes": 24, "num_edges": 80, "num_features": 12, "num_classes": 3}
        fan_out = (2,) * len(workload.fan_out)
        return replace(workload, **sizes, fan_out=fan_out, batch_size=4, width=16)

    def graph(self, workload: Workload) -> Data:
        return workload.graph(self.device)

    def device_ms(self, call: Call) -> list[float]:
        """Times between CUDA events, each after emptying the L2 cache."""
        if self.smoke:
            return self.wall_ms({"": call})[""]
        return do_bench(call, warmup=5, rep=40, return_mode="all")

    def wall_ms(self, calls: dict[str, Call], seconds: float = 0.3) -> dict[str, list[float]]:
        """Times that include Python and end when the device is idle."""
        return measure(calls, 1e-9 if self.smoke else seconds, warm_up=False, device=self.device)


def described(error: Exception) -> str:
    return f"{type(error).__name__}: {error}".splitlines()[0]
