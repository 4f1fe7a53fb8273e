"""`fit` on a GPU, wherever the graph is. Without one, the first case keeps this code alive."""

import pytest
import torch
from torch_geometric.data import Data

from pyg_sage_ext import fit
from tests.kernels.triton.graphs import DEVICE, needs_cuda

# Each case's features and options. Its draws are all made alike on the CPU and on the device.
CASES = {
    "mean": ("dense", {}),
    "sparse": ("sparse", {"variant": "gcn", "inductive": True}),
    "scaled": ("large", {"variant": "maxpool", "resample": True}),
    "authors": (None, {"recipe": "authors", "neighbor_table": 4}),
    "unsupervised": (None, {"unsupervised": True, "node_table": 16, "steps_per_epoch": 2}),
}
OWN_DRAWS_OR_ROUNDING = {
    "lstm": ("dense", {"variant": "lstm"}),
    "bf16": ("dense", {"precision": "bf16"}),
}
HOMES = ["on the device", "moved there", "left on the host"]


def graph(features):
    torch.manual_seed(0)
    y = torch.randint(3, (100,))
    x = torch.randn(100, 16) + y[:, None]
    x = {"dense": x, "sparse": x.relu().to_sparse_csr(), "large": 50 * x, None: None}[features]
    return Data(x, torch.randint(100, (2, 400)), y=y, edge_weight=torch.rand(400))


def trained(data, options, device, scratch=None):
    small = {"epochs": 2, "batch_size": 20, "hidden_channels": 16, "num_neighbors": [3, 2]}
    return fit(data, device=device, scratch=scratch, **small, **options)


def on_device(features, options, home, folder):
    data = graph(features).to(DEVICE if home == "on the device" else "cpu")
    return data, trained(data, options, DEVICE.type, folder if home == "left on the host" else None)


def each(cases):
    return [pytest.param(*cases[n], id=n, marks=() if n == "mean" else needs_cuda) for n in cases]


@pytest.mark.parametrize("home", HOMES)
@pytest.mark.parametrize(("features", "options"), each(CASES))
def test_fit_follows_the_cpus_losses_and_predicts_as_it_does(features, options, home, tmp_path):
    data, found = on_device(features, options, home, tmp_path)
    expected = trained(graph(features), options, "cpu")
    losses = [[epoch["loss"] for epoch in run.report["history"]] for run in (found, expected)]
    assert losses[0] == pytest.approx(losses[1], rel=1e-2)  # Adam magnifies rounding

    some = torch.tensor([7, 2])
    there = found.predict(data).probabilities, found.embed(data, some)
    found._network.cpu()
    data = graph(features)
    here = found.predict(data).probabilities, found.embed(data, some)
    torch.testing.assert_close(there, here, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("home", HOMES[1:])
@pytest.mark.parametrize(("features", "options"), each(CASES | OWN_DRAWS_OR_ROUNDING))
def test_fit_gives_the_same_weights_twice(features, options, home, tmp_path):
    first, second = (on_device(features, options, home, tmp_path)[1].model for _ in range(2))
    torch.testing.assert_close(first.state_dict(), second.state_dict(), rtol=0, atol=0)
