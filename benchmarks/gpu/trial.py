"""What a check is handed: its device, its sizes and its clocks."""

from dataclasses import dataclass, replace

import torch
from torch_geometric.data import Data
from triton.testing import do_bench

from benchmarks.timing import Call, measure
from benchmarks.workloads import Workload

OUT_OF_TIME = "out of time. Run it again with --only: what has been compiled is kept."


@dataclass(frozen=True)
class Trial:
    smoke: bool
    device: torch.device
    deadline: float  # by `time.monotonic`; the check's process is then killed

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
