"""Settings of the whole process, which the command may change and the library may not."""

import atexit
import gc
import math
import os
import sys
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

# How long an idle thread spins before it sleeps, in GNU's OpenMP and in LLVM's or Intel's. By
# default it spins for so long that, on a busy machine, it holds the core that its team waits for.
_SPINNING = {"GOMP_SPINCOUNT": "3000", "KMP_BLOCKTIME": "1"}
_CGROUPS = Path("/sys/fs/cgroup")


def tune_process() -> None:
    """OpenMP reads its variables when torch loads. A program that has torch already is calling the
    command as a function, and keeps its process as it is."""
    if "torch" in sys.modules:
        return
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    os.environ.update(thread_variables(os.environ, cores or 1, cpu_quota()))
    atexit.register(_spare_last_collection)


def _spare_last_collection() -> None:
    """It would walk all of torch's objects in vain. But Triton's bindings report every object that
    outlives the interpreter."""
    if "triton" not in sys.modules:
        gc.freeze()


def thread_variables(given: Mapping[str, str], cores: int, quota: float) -> dict[str, str]:
    """The variables to add to those `given`. What the user has chosen stays."""
    wanted = {} if given.keys() & {*_SPINNING, "OMP_WAIT_POLICY"} else dict(_SPINNING)
    if quota < cores and not given.keys() & {"OMP_NUM_THREADS", "MKL_NUM_THREADS"}:
        wanted["OMP_NUM_THREADS"] = str(math.ceil(quota))
    return wanted


def cpu_quota(root: Path = _CGROUPS) -> float:
    """How many cores' time the container may use. Torch counts the host's cores instead."""
    for names in (["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"]):
        with suppress(OSError, ValueError):  # There is no such file, or it says "max".
            quota, period = map(int, " ".join((root / n).read_text() for n in names).split())
            if quota > 0:
                return quota / period
    return math.inf
