"""Aggregation, sampling and the training step beside the peers, Python's time included."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import torch

from benchmarks.gpu.trial import Trial
from benchmarks.peers import step as peers
from benchmarks.peers.aggregation import PYG, aggregation_peers, distinct_features
from benchmarks.results import OURS, Row, timed_rows
from benchmarks.sections.aggregation import passes
from benchmarks.timing import Mismatch, check_equal
from benchmarks.workloads import PRODUCTS, REDDIT
from pyg_sage_ext import aggregate

_OVER_PYG, _OVER_OTHERS = 3.0, {"mean": 1.0, "max": 1.5}
_OVER_STOCK, _STEP_MS = 5.0, 3.0
_STEPS = (
    (PRODUCTS, "mean", (peers.STOCK, peers.TRIMMED, peers.EXPERT)),
    (REDDIT, "mean", (peers.STOCK, peers.EXPERT)),
    (REDDIT, "maxpool", (peers.STOCK, peers.EXPERT)),
)


def aggregation(trial: Trial) -> Iterator[list[Row]]:
    """Forward and backward. Ours starts from `edge_index`; the peers' formats are ready."""
    workload = trial.sized(PRODUCTS)
    graphs = {
        "products batch": workload.batch(trial.graph(workload)),
        "a fifth of products, whole": trial.graph(trial.sized(PRODUCTS.scaled(0.2))),
    }
    for name, data in graphs.items():
        size, width = data.num_nodes, 8 if trial.smoke else 128
        x = distinct_features(size, width, torch.float32, trial.device).requires_grad_()
        grad = x.detach().flip(0)
        for reduce, over_others in _OVER_OTHERS.items():
            case = f"{name}, width {width}, {reduce}"
            others = aggregation_peers(data.edge_index, size, size, reduce, x.dtype)
            if trial.smoke:
                del others["PyG compiled"]  # would need a C++ compiler, and most of the time
            ours = partial(aggregate, edge_index=data.edge_index, reduce=reduce)
            calls = {n: partial(passes, f, x, grad) for n, f in {OURS: ours, **others}.items()}

            expected, absent = calls[PYG](), []
            for contender, call in list(calls.items()):
                try:  # this run also warms it up
                    for found, wanted in zip(call(), expected, strict=True):
                        check_equal(contender, found, wanted)
                except (Mismatch, RuntimeError) as error:
                    if contender == OURS:
                        raise
                    note = f"{contender}: {str(error).splitlines()[0]}"
                    absent.append(Row("aggregation", case, contender, None, note=note))
                    del calls[contender]
            targets = dict.fromkeys(others, over_others) | {PYG: _OVER_PYG}
            yield timed_rows("aggregation", case, trial.wall_ms(calls), targets) + absent


def step(trial: Trial) -> Iterator[list[Row]]:
    """Graph and features are on the device, and our loader feeds the peers too."""
    for full, variant, names in _STEPS:
        workload = trial.sized(full)
        data = trial.graph(workload)
        our_batches, peer_batches = (
            peers.our_loader(workload, data),
            peers.peer_loader(workload, data),
        )
        ours = peers.our_step(workload, variant, data.x, our_batches)
        steps = {
            name: peers.peer_step(name, workload, variant, ours, peer_batches) for name in names
        }
        peers.check_steps({OURS: ours, **steps}, replace(workload, batch_size=8).batch(data))

        narrow = peers.our_step(workload, variant, data.x, our_batches)
        narrow.predict = torch.autocast(trial.device.type, torch.bfloat16)(narrow.predict)
        calls = {
            OURS: ours,
            f"{OURS} in bfloat16": narrow,
            f"{OURS}, sampling alone": partial(next, ours.batches),
            **steps,
        }
        for call in calls.values():
            call()
        headline = (full, variant) == (PRODUCTS, "mean")
        targets = {peers.STOCK: _OVER_STOCK} if headline else {}
        rows = timed_rows("step", f"{full.name}, {variant}", trial.wall_ms(calls, 1.0), targets)
        rows[0].note = f"(target for ours: {_STEP_MS:g} ms)" if headline else ""
        yield rows
