"""Whether the CUDA path is right: the tests, and equal bits from equal seeds at full size."""

import os
import re
import subprocess
import sys
import time
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import torch
from torch import Tensor

from benchmarks import ROOT
from benchmarks.gpu.trial import OUT_OF_TIME, Trial
from benchmarks.peers.step import our_loader, our_step
from benchmarks.results import OURS, Row
from benchmarks.sections.aggregation import passes
from benchmarks.timing import Mismatch
from benchmarks.workloads import PRODUCTS
from pyg_sage_ext import aggregate, use_backend

# Each compiles kernels at about a second apiece, so the most telling come first. Those of the
# layers use the same kernels in further dtypes and widths, and get what time is left at the end.
KERNEL_TESTS = [
    *(
        f"tests/kernels/triton/test_{name}.py"
        for name in ("hardware", "gather", "adjacency", "rows", "tail")
    ),
    "tests/sampling/test_device.py",
]
LAYER_TESTS = ["tests/nn", "tests/ops", "tests/kernels/test_launchers.py"]
_ON_CUDA = "(triton or cuda or test_device) and not test_compiled.py"
_SPARE_SECONDS = 3  # in which to report the failures of the tests that did finish
_REPEATS = 3
_MOST_SHARDS = 16  # each has a CUDA context of its own
_OUTCOME = re.compile(r"^(tests/.+::.+?) (PASSED|SKIPPED|XFAIL|FAILED|ERROR)\b", re.MULTILINE)


def branches(trial: Trial) -> Iterator[list[Row]]:
    """The tests that CI runs on the pretend device."""
    few = ["-p", "tests.pretend_cuda", "-k", "refused_by_name"]
    yield from _tests(trial, "CUDA branches", ["tests/cuda"], few if trial.smoke else [])


def kernels(trial: Trial, subject: str, paths: list[str]) -> Iterator[list[Row]]:
    paths = ["tests/kernels/triton/test_gather.py"] if trial.smoke else paths
    yield from _tests(trial, subject, paths, ["-k", _ON_CUDA])


def _tests(trial: Trial, subject: str, paths: list[str], options: list[str]) -> Iterator[list[Row]]:
    """Compiling kernels takes nearly all of their time, so each core gets a share of the tests,
    in their order. What has run by the deadline counts."""
    shards, deadline = [paths], trial.deadline - _SPARE_SECONDS
    if not trial.smoke:
        _, listed = _pytest(["--collect-only", "-q", *options, *paths], deadline)
        names = [name for name in listed.splitlines() if re.match("tests/.*::", name)]
        count = min(len(os.sched_getaffinity(0)), _MOST_SHARDS, len(names))
        shards = [names[shard::count] for shard in range(count)] or shards
    with ThreadPoolExecutor(len(shards)) as pool:
        runs = list(pool.map(lambda shard: _pytest(["-v", *options, *shard], deadline), shards))
    outcomes = dict(found for _, output in runs for found in _OUTCOME.findall(output))
    if totals := Counter(outcome.lower() for outcome in outcomes.values()):
        yield [Row("check", f"{subject}, {each}", OURS, n, "tests") for each, n in totals.items()]

    failed = [name for name, outcome in outcomes.items() if outcome in ("FAILED", "ERROR")]
    if failed or any(status for status, _ in runs):
        print(*(output for status, output in runs if status != 0), sep="\n", file=sys.stderr)
        statuses = sorted({status for status, _ in runs if status})
        raise Mismatch(f"{len(failed)} failed, with statuses {statuses}. {' '.join(failed[:5])}")
    if any(status is None for status, _ in runs):
        raise TimeoutError(OUT_OF_TIME)


def _pytest(arguments: list[str], deadline: float) -> tuple[int | None, str]:
    """The exit status, which is None if the deadline came first, and all that was printed."""
    try:
        done = subprocess.run(
            [sys.executable, "-u", "-m", "pytest", "--tb=short", "-pno:cacheprovider", *arguments],
            cwd=ROOT,
            env=os.environ | {"OMP_NUM_THREADS": "2"},
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            timeout=deadline - time.monotonic(),
        )
    except subprocess.TimeoutExpired as late:
        return None, (late.output or b"").decode(errors="replace")
    return done.returncode, done.stdout.decode(errors="replace")


def repeatability(trial: Trial) -> Iterator[list[Row]]:
    workload = trial.sized(PRODUCTS)
    data = trial.graph(workload)

    x = data.x.detach().requires_grad_()
    for reduce in ("mean", "max"):
        call = partial(passes, partial(aggregate, edge_index=data.edge_index, reduce=reduce))
        calls = [partial(call, x, data.x)] * _REPEATS
        yield from _same(trial, f"{reduce} and its gradient, whole graph", calls)

    loader = our_loader(workload, data)
    with use_backend("auto"):
        host_loader = our_loader(workload, data.clone().cpu())

    def batch(loader: object, backend: str) -> list[Tensor]:
        torch.manual_seed(0)
        with use_backend(backend):
            drawn = next(iter(loader))
        return [drawn.n_id.cpu(), drawn.e_id.cpu(), drawn.edge_index.cpu()]

    draws = [partial(batch, host_loader, "auto"), partial(batch, loader, "triton")]
    yield from _same(trial, "a batch drawn on the host and on the device", draws)

    def weights(variant: str) -> list[Tensor]:
        torch.manual_seed(0)
        step = our_step(workload, variant, data.x, loader)
        step(), step()
        return list(step.model.parameters())

    for variant in ("mean", "maxpool"):
        calls = [partial(weights, variant)] * 2
        yield from _same(trial, f"weights after two steps, {variant}", calls)


def _same(trial: Trial, case: str, calls: list[Callable]) -> Iterator[list[Row]]:
    with trial.going_on(case):
        first = calls[0]()
        if not all(all(map(torch.equal, call(), first)) for call in calls[1:]):
            raise Mismatch("two runs differ.")
        yield [Row("check", f"equal bits in {case}", OURS, len(calls), "runs")]
