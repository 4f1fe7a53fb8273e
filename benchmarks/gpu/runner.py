"""Runs each check in a process of its own, and saves each row as it arrives.

After an illegal memory access a process can no longer use CUDA, and a fault in a graph may hang it.
"""

import contextlib
import importlib
import multiprocessing
import os
import signal
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from multiprocessing.connection import Connection
from pathlib import Path
from typing import NamedTuple

import torch

from benchmarks import results
from benchmarks.environment import environment
from benchmarks.gpu.trial import OUT_OF_TIME, Trial
from benchmarks.results import OURS, Row
from benchmarks.tables import line
from pyg_sage_ext import use_backend

_SECONDS = 465  # for all checks, which keeps the command under 8 minutes
_SMOKE_PATIENCE = 5  # times as long, since a smoke run may share a slow CPU
_SMOKE_NOTE = "Triton's interpreter on the CPU: the figures mean nothing"
_LIBRARIES = ["numba", "torch", "torch_geometric", "triton"]  # imported once, before the forks


class Check(NamedTuple):
    name: str
    part: Callable[[Trial], Iterator[list[Row]]]
    seconds: float  # after which it counts as hung
    pretends: bool = False  # whether a smoke run gives it the pretend device in place of the CPU


class _Failure(Exception):
    pass


def run(
    checks: Sequence[Check], smoke: bool, started: float, path: Path | None, keep_rows: bool = False
) -> int:
    """Returns the exit status. Each check also gets a row with its seconds, or with its failure."""
    setup, patience = environment("cpu" if smoke else "cuda"), _SMOKE_PATIENCE if smoke else 1
    setup |= {"hardware": _SMOKE_NOTE} if smoke else {}
    kept = results.read(path) if keep_rows and path and path.exists() else []
    rows, failed = [], []

    def save(case: list[Row]) -> None:
        rows.extend(replace(row, **setup) for row in case)
        if path:
            path.parent.mkdir(parents=True, exist_ok=True)
            cases = results.by_case(kept) | results.by_case(rows)
            results.write(path, (row for each in cases.values() for row in each))

    for check in checks:
        begun = time.monotonic()
        print(f"{begun - started:3.0f} s  {check.name}", file=sys.stderr, flush=True)
        deadline = min(begun + patience * check.seconds, started + patience * _SECONDS)
        try:
            _apart(check, smoke, deadline, save)
            save([Row("run", check.name, OURS, time.monotonic() - begun, "s")])
        except _Failure as error:
            save([Row("run", check.name, OURS, None, "s", note=str(error))])
            failed.append(f"FAILED {check.name}: {error}")

    print(*setup.values(), sep="; ")
    for case in results.by_case(row for row in rows if row.section != "run").values():
        print(f"{case[0].section}: {line(case)}", *{row.note for row in case} - {""})
    print(*failed or ["All checks passed."], sep="\n")
    return int(bool(failed))


def _apart(check: Check, smoke: bool, deadline: float, save: Callable[[list[Row]], None]) -> None:
    if time.monotonic() >= deadline:
        raise _Failure(OUT_OF_TIME)
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(_LIBRARIES)
    messages, sender = context.Pipe(duplex=False)
    process = context.Process(target=_work, args=(check, smoke, deadline, sender))
    process.start()
    sender.close()
    try:
        while messages.poll(max(deadline - time.monotonic(), 0)):
            if (message := messages.recv()) is None:
                return
            if isinstance(message, str):
                raise _Failure(message)
            save(message)
        raise _Failure(OUT_OF_TIME)
    except EOFError:
        process.join()
        raise _Failure(f"its process died with status {process.exitcode}.") from None
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)  # with whatever it has started
        process.kill()
        process.join()


def _work(check: Check, smoke: bool, deadline: float, sender: Connection) -> None:
    """Sends each case's rows, and then None or what went wrong."""
    os.setpgrp()
    on_cpu = smoke and not check.pretends
    trial = Trial(smoke, torch.device("cpu" if on_cpu else "cuda"), deadline)
    with trial.going_on(""):
        if smoke and check.pretends:
            importlib.import_module("tests.pretend_cuda")
        with use_backend("triton" if on_cpu else "auto"):
            for case in check.part(trial):
                sender.send(case)
    sys.stderr.flush()
    sender.send("; ".join(each.removeprefix(": ") for each in trial.failures) or None)
