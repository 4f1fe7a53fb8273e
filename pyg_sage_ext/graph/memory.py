"""Refusing at once what the system would only kill later, without a word."""

import sys
from contextlib import suppress
from pathlib import Path

from pyg_sage_ext.sampling.limits import physical_memory

_CONTAINER_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


def check_fits(size: int, what: str, advice: str) -> None:
    if size > (room := _room()):
        raise MemoryError(
            f"{what} needs {size / 2**30:,.1f} GiB of memory, but this process can have "
            f"{max(room, 0) / 2**30:,.1f}. {advice}"
        )


def _room() -> float:
    """The least of the machine's memory, a container's, and what `ulimit` still allows."""
    limits = [physical_memory()]
    for path in _CONTAINER_LIMITS:
        with suppress(OSError, ValueError):  # There is no such file, or it says "max".
            limits.append(int(Path(path).read_text()))
    if sys.platform == "linux":
        import resource

        pages = Path("/proc/self/statm").read_text().split()
        for kind, used in ((resource.RLIMIT_AS, pages[0]), (resource.RLIMIT_DATA, pages[5])):
            if (limit := resource.getrlimit(kind)[0]) != resource.RLIM_INFINITY:
                limits.append(limit - int(used) * resource.getpagesize())
    return min(limits)
