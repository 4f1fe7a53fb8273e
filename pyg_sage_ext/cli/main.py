"""The entry point: one line for bad input, and an exit status."""

import os
import sys
import time
import warnings
from collections.abc import Sequence
from typing import Any

from pyg_sage_ext.cli import commands
from pyg_sage_ext.cli.arguments import parser, with_flags
from pyg_sage_ext.cli.console import INTERRUPTED, rank, say
from pyg_sage_ext.cli.process import tune_process
from pyg_sage_ext.train.interrupts import signals_as_ctrl_c

_BAD_INPUT = (ValueError, TypeError, IndexError, OSError, FloatingPointError, MemoryError)
_SECONDS_FOR_RANK_0 = 10


def main(argv: Sequence[str] | None = None) -> int:
    """Runs `pyg-sage`. PYG_SAGE_DEBUG=1 turns its one-line errors back into tracebacks."""
    arguments = parser().parse_args(argv)
    tune_process()
    try:
        with warnings.catch_warnings(), signals_as_ctrl_c():
            warnings.showwarning = _show_warning
            warnings.filterwarnings("ignore", "Sparse (CS. tensor support|invariant checks)")
            status = getattr(commands, arguments.command)(arguments)
        sys.stdout.flush()
        return status
    except KeyboardInterrupt:
        say("pyg-sage: interrupted.")
        return INTERRUPTED
    except BrokenPipeError:  # The reader, such as head, has seen enough.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except (*_BAD_INPUT, ModuleNotFoundError, RuntimeError) as error:
        if os.environ.get("PYG_SAGE_DEBUG") or (type(error) is RuntimeError and not _full(error)):
            raise
        who = "pyg-sage"
        if rank():
            # If rank 0 fails too, it says why, and torchrun ends this wait.
            time.sleep(_SECONDS_FOR_RANK_0)
            who += f" (rank {rank()})"
        print(f"{who}: error: {_one_line(error)}", file=sys.stderr)
        return 1


def _full(error: Exception) -> bool:
    """Torch has no exception of its own for a failed allocation on the CPU."""
    return "can't allocate memory" in str(error)


def _one_line(error: Any) -> str:
    text = str(error) or type(error).__name__
    if isinstance(error, OSError) and error.strerror:
        text = f"{error.filename}: {error.strerror}." if error.filename else f"{error.strerror}."
    return with_flags(" ".join(line.strip() for line in text.splitlines()))


def _show_warning(message: Any, *_: Any, **__: Any) -> None:
    say(f"pyg-sage: warning: {_one_line(message)}")
