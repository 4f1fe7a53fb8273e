"""How far a first full step raises the peak resident memory. Needs Linux and glibc."""

import ctypes
import gc
import platform
import re
from collections.abc import Iterator
from pathlib import Path

from benchmarks.peers.step import EXPERT, STOCK, SWAPPED, TRIMMED
from benchmarks.results import OURS, Row
from benchmarks.run import Run
from benchmarks.sections.step import checked_steps, noted
from benchmarks.timing import Call
from benchmarks.workloads import PRODUCTS, REDDIT

_CASES = (
    (PRODUCTS, "mean", (STOCK, EXPERT)),
    (REDDIT, "mean", (STOCK, TRIMMED, EXPERT, SWAPPED)),
    (REDDIT, "maxpool", (STOCK, EXPERT)),
)
_TARGETS = {STOCK: 8.0}


def measure(run: Run) -> Iterator[list[Row]]:
    for workload, variant, names in _CASES:
        if not run.wants(case := f"{workload.name}, {variant}"):
            continue
        if platform.libc_ver()[0] != "glibc":
            yield [run.absent(case, OURS, "measuring it needs Linux and glibc")]
            continue
        # A small graph loads the code. Buffers that a full step would keep are still counted.
        for step in checked_steps(run.sized(workload.scaled(0.004)), variant, names).values():
            step()
        steps = checked_steps(run.sized(workload), variant, names)
        yield noted(
            [
                Row(run.section, case, name, added_peak(step), "MB", target=_TARGETS.get(name))
                for name, step in steps.items()
            ]
        )


def added_peak(call: Call) -> float:
    """In MB, over what the process holds before `call`."""
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)  # or freed pages would be reused unseen
    Path("/proc/self/clear_refs").write_text("5")  # the peak starts again from here
    before = _peak()
    call()
    return _peak() - before


def _peak() -> float:
    (kibibytes,) = re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())
    return int(kibibytes) * 1024 / 1e6
