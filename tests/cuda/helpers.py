import contextlib
import sys

import pytest
import torch
from torch_geometric.data import Data, HeteroData

from pyg_sage_ext import fit
from pyg_sage_ext.train import replay
from tests.kernels.triton.waits import recorded_waits

PRETENDING = "tests.pretend_cuda" in sys.modules

pretend_only = pytest.mark.skipif(not PRETENDING, reason="needs the pretend device")


def graph(num_nodes=60, num_edges=300, width=8, classes=3):
    """A graph on the host with hubs, repeated edges and a node without edges."""
    draws = torch.Generator().manual_seed(0)
    options = {"generator": draws, "device": "cpu"}
    y = torch.randint(classes, (num_nodes,), **options)
    x = torch.randn(num_nodes, width, **options) + y[:, None] / 2
    ends = torch.rand(2, num_edges, **options).square() * (num_nodes - 1)
    return Data(x, ends.long(), y=y)


def typed_graph():
    data, plain = HeteroData(), graph()
    data["a"].x, data["b"].x = plain.x, -plain.x
    data["a", "b"].edge_index, data["b", "a"].edge_index = plain.edge_index, plain.edge_index
    return data


def logged():
    """Yields a list of all that the host asks of the pretend device."""
    from tests.pretend_cuda import work

    return work.logged()


def waits_per_epoch(monkeypatch):
    """A list that gains the number of waits in each epoch of fixed shapes."""
    counts, epoch = [], replay.PaddedSteps.epoch

    def counted(*args):
        with recorded_waits() as seen:
            result = epoch(*args)
        counts.append(len(seen))
        return result

    monkeypatch.setattr(replay.PaddedSteps, "epoch", counted)
    return counts


def interpreted():
    """Inside, the pretend device runs every Triton kernel itself, with no stand-in."""
    if not PRETENDING:
        return contextlib.nullcontext()
    from tests.pretend_cuda import kernels

    return kernels.interpreted()


def of_kind(log, *kinds):
    return [entry for entry in log if entry.kind in kinds]


# Three steps in an epoch, of two sizes.
SMALL = {"epochs": 2, "batch_size": 14, "hidden_channels": 16, "num_neighbors": [3, 2]}


def labelled_graph(**changes):
    """With 38 nodes to train on."""
    data, node = graph(), torch.arange(60, device="cpu")
    data.train_mask, data.val_mask, data.test_mask = (
        node < 38,
        (node >= 38) & (node < 50),
        node >= 50,
    )
    return data.update(changes)


def trained(data, device="cuda", **options):
    return fit(data, device=device, **{"progress": False, "baselines": False} | SMALL | options)


def losses(model):
    return [epoch["loss"] for epoch in model.report["history"]]


def assert_same_weights(first, second):
    first, second = (model._network.state_dict() for model in (first, second))
    torch.testing.assert_close(first, second, rtol=0, atol=0)


def assert_follows_the_cpu(data, **options):
    """Equal losses mean equal batches and dropout masks. Returns the device's model."""
    found, expected = trained(data, **options), trained(data.clone().cpu(), "cpu", **options)
    assert losses(found) == pytest.approx(losses(expected), rel=2e-3)  # Adam magnifies rounding
    assert found.report["test"] == pytest.approx(expected.report["test"], abs=0.15)
    return found
