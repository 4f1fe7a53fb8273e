"""Our time on all of torch's threads, and on one."""

import functools
from collections.abc import Iterator

import torch

from benchmarks.results import OURS, Row
from benchmarks.run import Run
from benchmarks.sections.growth import JOBS, TENTH
from benchmarks.timing import Call
from benchmarks.workloads import PRODUCTS


def measure(run: Run) -> Iterator[list[Row]]:
    for case in filter(run.wants, JOBS):
        call = JOBS[case](run.sized(TENTH if case.startswith("whole-graph") else PRODUCTS))
        yield run.time(case, {OURS: call, "one thread": functools.partial(_alone, call)}, 1)


def _alone(call: Call) -> None:
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        call()
    finally:
        torch.set_num_threads(threads)
