"""Telling the user why a first run waits."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager

from numba.core import event

NOTICE = "Compiling kernels for this processor. Later runs load them from disk."


class _Notice(event.Listener):
    """Numba reports a compilation only if its cache on disk lacks the kernel."""

    is_given = False  # once in a process

    def on_start(self, started: event.Event) -> None:
        module = started.data["dispatcher"].py_func.__module__
        if module.startswith("pyg_sage_ext.") and not _Notice.is_given:
            _Notice.is_given = True
            print(NOTICE, file=sys.stderr, flush=True)

    def on_end(self, ended: event.Event) -> None:
        pass


@contextmanager
def compiling_announced(wanted: bool = True) -> Iterator[None]:
    """Inside, the first kernel that has to be compiled prints a line on stderr."""
    if not wanted:
        yield
        return
    with event.install_listener("numba:compile", _Notice()):
        yield
