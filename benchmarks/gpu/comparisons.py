"""Aggregation, sampling and the training step beside the peers, Python's time included."""

import copy
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

import torch
from torch_geometric.data import Data

from benchmarks.gpu.trial import Trial
from benchmarks.peers import models
from benchmarks.peers import step as peers
from benchmarks.peers.aggregation import PYG, aggregation_peers, distinct_features
from benchmarks.results import OURS, Row
from benchmarks.sections.aggregation import passes
from benchmarks.timing import Call, check_equal
from benchmarks.workloads import MAG, PRODUCTS, REDDIT, Workload
from pyg_sage_ext import MeanPoolSAGEConv, SAGEConv, aggregate, use_backend

_OVER_PYG, _OVER_OTHERS = 3.0, {"mean": 1.0, "max": 1.5}
_STEPS = {
    PRODUCTS: {"mean": (peers.STOCK, peers.TRIMMED, peers.EXPERT)},
    REDDIT: dict.fromkeys(("mean", "maxpool"), (peers.STOCK, peers.EXPERT)),
}


def aggregation(trial: Trial) -> Iterator[list[Row]]:
    """Forward and backward. Ours starts from `edge_index`; the peers' formats are ready."""
    workload = trial.sized(PRODUCTS)
    graphs = {
        "products batch": workload.batch(trial.graph(workload)),
        "a fifth of products, whole": trial.graph(trial.sized(PRODUCTS.scaled(0.2))),
    }
    for name, data in graphs.items():
        for reduce in _OVER_OTHERS:
            with trial.going_on(f"{name}, {reduce}"):
                yield _aggregation(trial, name, data, reduce)


def _aggregation(trial: Trial, name: str, data: Data, reduce: str) -> list[Row]:
    size, width = data.num_nodes, 8 if trial.smoke else 128
    x = distinct_features(size, width, torch.float32, trial.device).requires_grad_()
    others = aggregation_peers(data.edge_index, size, size, reduce, x.dtype)
    if trial.smoke:
        del others["PyG compiled"]  # would need a C++ compiler, and most of the time
    ours = partial(aggregate, edge_index=data.edge_index, reduce=reduce)
    grad = x.detach().flip(0)
    calls = {n: partial(passes, f, x, grad) for n, f in {OURS: ours, **others}.items()}
    expected = calls[OURS]()

    def verify(contender: str) -> None:
        for found, wanted in zip(calls[contender](), expected, strict=True):
            check_equal(contender, found, wanted)

    targets = dict.fromkeys(others, _OVER_OTHERS[reduce]) | {PYG: _OVER_PYG}
    return trial.compared("aggregation", f"{name}, width {width}, {reduce}", calls, verify, targets)


def edge_features(trial: Trial) -> Iterator[list[Row]]:
    """A layer with `edge_dim`, forward and backward, beside the same in plain PyTorch."""
    workload = trial.sized(PRODUCTS)
    batch = workload.batch(trial.graph(workload))
    x = distinct_features(batch.num_nodes, 8 if trial.smoke else 128, torch.float32, trial.device)
    edge_attr = torch.randn(batch.num_edges, 8, device=trial.device)
    for kind in (SAGEConv, MeanPoolSAGEConv):
        with trial.going_on(kind.__name__):
            conv = kind(x.size(1), x.size(1), edge_dim=8).to(trial.device)
            yield _with_edge_features(trial, partial(conv, edge_attr=edge_attr), x, batch)


def _with_edge_features(trial: Trial, conv: partial, x: torch.Tensor, batch: Data) -> list[Row]:
    def run(backend: str, conv: partial = conv, x: torch.Tensor = x) -> list[torch.Tensor]:
        with use_backend(backend):
            out = conv(x, batch.edge_index)
        return [out, *torch.autograd.grad(out, list(conv.func.parameters()), x)]

    backends = {OURS: "auto", "scatter backend": "scatter"}
    calls = {name: partial(run, backend) for name, backend in backends.items()}
    # In float32, rounding flips a few of a pool's ReLUs, and each moves the gradients.
    wide = partial(copy.deepcopy(conv.func).double(), **conv.keywords), x.double()
    out, expected = run("scatter")[0], run("scatter", *wide)

    def verify(name: str) -> None:
        check_equal(name, calls[name]()[0], out)
        for found, wanted in zip(run(backends[name], *wide), expected, strict=True):
            check_equal(name, found, wanted)

    return trial.compared("layer", f"{type(conv.func).__name__}, edge features", calls, verify)


def step(trial: Trial, full: Workload) -> Iterator[list[Row]]:
    """A user's own loop. Graph and features are on the device, and our loader feeds the peers."""
    workload = trial.sized(full)
    data = trial.graph(workload)
    our_batches, peer_batches = peers.our_loader(workload, data), peers.peer_loader(workload, data)
    for variant, names in _STEPS[full].items():
        with trial.going_on(variant):
            ours = peers.our_step(workload, variant, data.x, our_batches)
            steps = {OURS: ours} | {
                name: peers.peer_step(name, workload, variant, ours, peer_batches) for name in names
            }
            others = {
                peers.NARROW: peers.narrow_step(workload, variant, data.x, our_batches),
                f"{OURS}, sampling alone": partial(next, ours.batches),
            }
            yield _timed_steps(trial, f"{full.name}, {variant}", workload, data, steps, others)


def own_model(trial: Trial) -> Iterator[list[Row]]:
    yield _through_to_minibatch(trial, "own model", PRODUCTS, models.own_model_steps)


def mag(trial: Trial) -> Iterator[list[Row]]:
    yield _through_to_minibatch(trial, "mag", MAG, models.mag_steps)


def _through_to_minibatch(trial: Trial, name: str, full: Workload, build: Callable) -> list[Row]:
    workload = trial.sized(full)
    data = trial.graph(workload)
    steps = build(
        workload, data, peers.our_loader(workload, data), peers.peer_loader(workload, data)
    )
    steps = {each: steps[each] for each in (OURS, peers.STOCK, peers.EXPERT)}
    for each in steps.values():
        each.model.to(trial.device)  # in place, so its optimizer follows
    return _timed_steps(trial, f"to_minibatch, {name}", workload, data, steps, {})


def _timed_steps(
    trial: Trial,
    case: str,
    workload: Workload,
    data: Data,
    steps: dict[str, peers.Step],
    others: dict[str, Call],
) -> list[Row]:
    """Only `steps` must give our scores."""
    batch = replace(workload, batch_size=8).batch(data)
    expected = steps[OURS].evaluate(batch)

    def verify(name: str) -> None:
        if name in steps:
            check_equal(name, steps[name].evaluate(batch), expected)

    return trial.compared("step", case, steps | others, verify, seconds=0.5)
