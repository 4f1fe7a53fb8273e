"""Which file, if any, lies behind an address of this process. Only Linux tells."""

import contextlib
import os
from pathlib import Path
from typing import NamedTuple

_MAPS, _DESCRIPTORS = Path("/proc/self/maps"), "/proc/self/fd"


class Mapped(NamedTuple):
    path: str  # empty if the system does not say
    offset: int  # of the address in the file
    is_shared: bool  # or else the process may have changed its own view of the file

    @property
    def on_disk(self) -> bool:
        """Whether it may be larger than the memory."""
        return not self.path.startswith("/memfd:")

    def descriptor(self) -> int | None:
        """One through which the same bytes can be read. Python keeps one open for each map."""
        for name in os.listdir(_DESCRIPTORS) if self.is_shared else ():
            with contextlib.suppress(OSError):
                if os.readlink(f"{_DESCRIPTORS}/{name}") == self.path:
                    return int(name)
        return None


def mapped_at(address: int) -> Mapped | None:
    """None for ordinary memory. Torch itself cannot tell a map from an array of NumPy's."""
    if not _MAPS.exists():
        return Mapped("", 0, False)
    for line in os.fsdecode(_MAPS.read_bytes()).split("\n")[:-1]:
        addresses, modes, offset, _, inode, *path = line.split(maxsplit=5)
        start, end = (int(each, 16) for each in addresses.split("-"))
        if start <= address < end and inode != "0":
            return Mapped("".join(path), int(offset, 16) + address - start, modes[3] == "s")
    return None
