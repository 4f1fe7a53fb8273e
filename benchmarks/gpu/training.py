"""`fit` with replayed steps beside eager ones, and inference from the device and from the host."""

from collections.abc import Iterator
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from unittest import mock

import torch

from benchmarks.gpu.trial import Trial
from benchmarks.peers.step import DROPOUT, our_model
from benchmarks.results import OURS, Row, timed_rows
from benchmarks.timing import Mismatch, check_equal
from benchmarks.workloads import PRODUCTS, Workload
from pyg_sage_ext import fit, use_backend
from pyg_sage_ext.model.placement import Placement
from pyg_sage_ext.nn.inference import infer

EAGER = f"{OURS}, eager"

_STEPS, _EPOCHS = 60, 4  # the first epoch compiles and captures, and is not timed


def replay(
    trial: Trial,
    workload: Workload = PRODUCTS,
    variant: str = "mean",
    precision: str = "fp32",
    features: str = "device",
    target_ms: float | None = None,
) -> Iterator[list[Row]]:
    """A step's time is an epoch's over its steps. `features` is "device" or "pinned"."""
    case = f"{workload.name}, {variant}, {precision}" + ", host features" * (features == "pinned")
    steps, epochs = (2, 2) if trial.smoke else (_STEPS, _EPOCHS)
    workload = trial.sized(workload)
    data = workload.graph()
    data.train_mask = torch.arange(workload.num_nodes) < steps * workload.batch_size
    data.val_mask = data.test_mask = torch.zeros_like(data.train_mask)
    train = partial(
        fit,
        data,
        device="cuda",
        variant=variant,
        precision=precision,
        num_layers=len(workload.fan_out),
        num_neighbors=list(workload.fan_out),
        hidden_channels=workload.width,
        batch_size=workload.batch_size,
        dropout=DROPOUT,
        standardize=False,
        epochs=epochs,
        baselines=False,
        progress=False,
    )
    # As on a card that is too small for the features.
    without_room = mock.patch.object(
        Placement, "of", lambda view, network, *_: Placement(network.device, edges=True)
    )
    with without_room if features == "pinned" else nullcontext():
        models = {OURS: train(), EAGER: train(cuda_graph=False)}

    report = models[OURS].report
    if report["placement"]["features"] != features:
        raise Mismatch(f"The features are not {features}: the placement is {report['placement']}.")
    if report["steps"] != "replayed":
        trial.failures.append(f"No step was replayed, because {report['eager_because']}.")
        models[OURS] = models[EAGER]
    replayed, eager = (model.model.parameters() for model in models.values())
    if not all(map(torch.equal, replayed, eager)):
        trial.failures.append("Replayed and eager steps give different weights.")
    times = {
        name: [1e3 * epoch["seconds"] / steps for epoch in model.report["history"][1:]]
        for name, model in models.items()
    }
    if models[OURS] is models[EAGER]:
        del times[OURS]
    rows = timed_rows("fit", case, times)
    rows[0].note = f"(target for ours: {target_ms:g} ms)" if target_ms else ""
    yield rows


def inference(trial: Trial) -> Iterator[list[Row]]:
    """Every node's output, with the graph and the layers' buffers on the device or on the host."""
    workload = trial.sized(replace(PRODUCTS, name="a fifth of products").scaled(0.2))
    on_host, on_device = workload.graph(), trial.graph(workload)
    model = our_model(workload, "mean").to(trial.device)
    calls = {
        name: partial(infer, model, data.x, data.edge_index)
        for name, data in {OURS: on_device, f"{OURS}, from the host": on_host}.items()
    }
    with use_backend("scatter"):
        expected = calls[OURS]().cpu()
    yield trial.compared(
        "inference",
        workload.name,
        calls,
        lambda name: check_equal(name, calls[name]().cpu(), expected),
    )
