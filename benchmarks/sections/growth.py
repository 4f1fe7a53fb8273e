"""Our time on a graph, and on one with ten times its nodes and edges."""

import functools
from collections.abc import Callable, Iterator
from dataclasses import replace

import torch

import pyg_sage_ext
from benchmarks.peers.step import endless, our_loader, our_model, our_step
from benchmarks.results import OURS, Row
from benchmarks.run import Run, graph
from benchmarks.sections.aggregation import passes
from benchmarks.timing import Call
from benchmarks.workloads import PRODUCTS, Workload
from pyg_sage_ext.nn.inference import infer


def _aggregation(workload: Workload) -> Call:
    data = graph(workload)
    mean = functools.partial(pyg_sage_ext.aggregate, edge_index=data.edge_index)
    return functools.partial(passes, mean, data.x.detach().requires_grad_(), data.x)


def _inference(workload: Workload) -> Call:
    data, model = graph(workload), our_model(workload, "mean").eval()
    return functools.partial(torch.no_grad()(infer), model, data.x, data.edge_index)


def _step(workload: Workload) -> Call:
    data = graph(workload)
    return our_step(workload, "mean", data.x, our_loader(workload, data))


def _sampling(workload: Workload) -> Call:
    return functools.partial(next, endless(our_loader(workload, graph(workload))))


JOBS: dict[str, Callable[[Workload], Call]] = {
    "whole-graph mean, forward + backward": _aggregation,
    "whole-graph inference": _inference,
    "sampling a batch": _sampling,
    "step": _step,
}
TENTH = replace(PRODUCTS.scaled(0.1), batch_size=PRODUCTS.batch_size)


def measure(run: Run) -> Iterator[list[Row]]:
    sizes = {OURS: run.sized(TENTH), "ten times the edges": run.sized(PRODUCTS)}
    for case in filter(run.wants, JOBS):
        yield run.time(case, {name: JOBS[case](size) for name, size in sizes.items()}, 0.75)
