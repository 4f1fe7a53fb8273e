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
from subprocess import TimeoutExpired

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

_KERNEL_TESTS = ["tests/kernels", "tests/ops", "tests/nn", "tests/sampling/test_device.py"]
_ON_CUDA = "(triton or cuda or test_device) and not test_compiled.py"
_SPARE_SECONDS = 3  # in which to report the failures of the tests that did finish
_REPEATS = 3


def branches(trial: Trial) -> Iterator[list[Row]]:
    """The tests that CI runs on the pretend device."""
    few = ["-p", "tests.pretend_cuda", "-k", "refused_by_name"]
    yield _tests(trial, "CUDA branches", ["tests/cuda"], few if trial.smoke else [])


def kernels(trial: Trial) -> Iterator[list[Row]]:
    paths = ["tests/kernels/triton/test_gather.py"] if trial.smoke else _KERNEL_TESTS
    yield _tests(trial, "kernels", paths, ["-k", _ON_CUDA])


def _tests(trial: Trial, subject: str, paths: list[str], options: list[str]) -> list[Row]:
    """Compiling kernels takes nearly all of their time, so several processes share them."""
    shards, deadline = [paths], trial.deadline - _SPARE_SECONDS
    if not trial.smoke:
        listed = _pytest([["--collect-only", *options, *paths]], deadline)
        names = [name for name in listed if name.startswith("tests/") and "::" in name]
        count = min(os.cpu_count() or 1, 12, len(names))
        shards = [names[shard::count] for shard in range(count)]
    lines = _pytest([options + shard for shard in shards], deadline)
    totals = Counter[str]()
    for number, outcome in re.findall(r"(\d+) (passed|skipped)\b", "\n".join(lines)):
        totals[outcome] += int(number)
    return [
        Row("check", f"{subject}, {outcome}", OURS, n, "tests") for outcome, n in totals.items()
    ]


def _pytest(shards: list[list[str]], deadline: float) -> list[str]:
    """What pytest prints, given each shard's arguments in a process of its own."""
    run = partial(
        subprocess.run,
        cwd=ROOT,
        env=os.environ | {"OMP_NUM_THREADS": "2"},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        timeout=deadline - time.monotonic(),
    )
    command = [sys.executable, "-m", "pytest", "-q", "--tb=short", "-p", "no:cacheprovider"]
    with ThreadPoolExecutor(len(shards)) as pool:
        runs = [pool.submit(run, command + shard) for shard in shards]
    # The error of a run that is late would list every one of its tests.
    done = [one.result() for one in runs if not isinstance(one.exception(), TimeoutExpired)]
    lines = [line for one in done for line in one.stdout.splitlines()]
    if failed := [one for one in done if one.returncode]:
        print(*(one.stdout for one in failed), sep="\n", file=sys.stderr)
        named = [line for line in lines if line.startswith(("FAILED", "ERROR"))]
        status = failed[0].returncode
        raise Mismatch(f"pytest exited with {status}. {len(named)} failed. {' '.join(named[:5])}")
    if len(done) < len(runs):
        raise TimeoutError(OUT_OF_TIME)
    return lines


def repeatability(trial: Trial) -> Iterator[list[Row]]:
    workload = trial.sized(PRODUCTS)
    data = trial.graph(workload)

    x = data.x.detach().requires_grad_()
    for reduce in ("mean", "max"):
        call = partial(passes, partial(aggregate, edge_index=data.edge_index, reduce=reduce))
        yield _same(
            f"{reduce} and its gradient, whole graph", [partial(call, x, data.x)] * _REPEATS
        )

    loader = our_loader(workload, data)
    with use_backend("auto"):
        host_loader = our_loader(workload, data.clone().cpu())

    def batch(loader: object, backend: str) -> list[Tensor]:
        torch.manual_seed(0)
        with use_backend(backend):
            drawn = next(iter(loader))
        return [drawn.n_id.cpu(), drawn.e_id.cpu(), drawn.edge_index.cpu()]

    draws = [partial(batch, host_loader, "auto"), partial(batch, loader, "triton")]
    yield _same("a batch drawn on the host and on the device", draws)

    def weights(variant: str) -> list[Tensor]:
        torch.manual_seed(0)
        step = our_step(workload, variant, data.x, loader)
        step(), step()
        return list(step.model.parameters())

    for variant in ("mean", "maxpool"):
        yield _same(f"weights after two steps, {variant}", [partial(weights, variant)] * 2)


def _same(case: str, calls: list[Callable]) -> list[Row]:
    first = calls[0]()
    for call in calls[1:]:
        if not all(map(torch.equal, call(), first)):
            raise Mismatch(f"{case}: two runs differ.")
    return [Row("check", f"equal bits in {case}", OURS, len(calls), "runs")]
