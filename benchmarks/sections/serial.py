"""Each part of a step, split into the time that more threads shorten and the time that they do not.

The split is Amdahl's law, solved from the times on one thread and on all of them.
"""

import contextlib
import itertools
import statistics
from collections.abc import Iterator
from time import perf_counter

import torch
from torch.nn.functional import cross_entropy
from torch.optim.optimizer import register_optimizer_step_post_hook

import pyg_sage_ext
from benchmarks.peers.step import DROPOUT, our_loader, our_step
from benchmarks.results import Row, timed_rows
from benchmarks.run import Run, graph
from benchmarks.sections import HEAP_KEPT
from benchmarks.workloads import PRODUCTS, REDDIT, Workload

ENVIRONMENT = HEAP_KEPT

_PARTS = ("sampling", "forward", "loss", "backward", "Adam")
_CORES = (8, 32, 64)
_ROUNDS = 5
_BURST = 3  # steps in a row on one number of threads; the first is not timed

Times = dict[int, list[float]]  # by the number of threads


def measure(run: Run) -> Iterator[list[Row]]:
    counts = (1, max(2, torch.get_num_threads()))
    rounds = 1 if run.quick else max(1, round(_ROUNDS * run.effort))
    schedule = [(threads, n > 0) for threads in counts for n in range(_BURST)] * rounds
    for workload in (PRODUCTS, REDDIT):
        for job, timer in {"forward_batch": _step_parts, "fit": _fit_steps}.items():
            if run.wants(name := f"{workload.name}, {job}"):
                with _threads_restored():
                    parts = timer(run.sized(workload), schedule)
                for part, times in parts.items():
                    yield split(run.section, f"{name}, {part}", times)


def split(section: str, case: str, times: Times) -> list[Row]:
    """The measured times, their serial and threaded parts, and what those imply for more cores."""
    threads = max(times)
    one, many = (statistics.median(times[count]) for count in (1, threads))
    serial = min(max((threads * many - one) / (threads - 1), 0), one)
    computed = {"serial": serial, "threaded": one - serial}
    computed |= {f"{cores} cores, calculated": serial + (one - serial) / cores for cores in _CORES}
    return [
        *timed_rows(section, case, {"1 thread": times[1], f"{threads} threads": times[threads]}),
        Row(section, case, "serial share, %", 100 * serial / one, "%", runs=0),
        *(Row(section, case, name, ms, runs=0) for name, ms in computed.items()),
    ]


def _step_parts(workload: Workload, schedule: list[tuple[int, bool]]) -> dict[str, Times]:
    data = graph(workload)
    step = our_step(workload, "mean", data.x, our_loader(workload, data))
    parts: dict[str, Times] = {part: {} for part in (*_PARTS, "whole step")}
    for threads, counted in schedule:
        torch.set_num_threads(threads)
        marks = [perf_counter()]
        batch = next(step.batches)
        marks.append(perf_counter())
        scores = step.predict(batch)
        marks.append(perf_counter())
        loss = cross_entropy(scores, batch.y[: batch.batch_size])
        marks.append(perf_counter())
        loss.backward()
        marks.append(perf_counter())
        step.optimizer.step()
        step.optimizer.zero_grad()
        marks.append(perf_counter())
        spans = [*itertools.pairwise(marks), (marks[0], marks[-1])] if counted else []
        for times, (start, end) in zip(parts.values(), spans, strict=False):
            times.setdefault(threads, []).append((end - start) * 1e3)
    return parts


class _Enough(Exception):
    """Ends `fit` once the steps are timed."""


def _fit_steps(workload: Workload, schedule: list[tuple[int, bool]]) -> dict[str, Times]:
    """The time from one step of `fit`'s optimiser to the next."""
    marks: list[float] = []

    def mark(*_: object) -> None:
        marks.append(perf_counter())
        if len(marks) > len(schedule):
            raise _Enough
        torch.set_num_threads(schedule[len(marks) - 1][0])

    with register_optimizer_step_post_hook(mark), contextlib.suppress(_Enough):
        pyg_sage_ext.fit(
            graph(workload),
            num_neighbors=list(workload.fan_out),
            hidden_channels=workload.width,
            batch_size=workload.batch_size,
            dropout=DROPOUT,
            progress=False,
        )
    times: Times = {}
    for (threads, counted), (start, end) in zip(schedule, itertools.pairwise(marks), strict=True):
        if counted:
            times.setdefault(threads, []).append((end - start) * 1e3)
    return {"whole step": times}


@contextlib.contextmanager
def _threads_restored() -> Iterator[None]:
    threads = torch.get_num_threads()
    try:
        yield
    finally:
        torch.set_num_threads(threads)
