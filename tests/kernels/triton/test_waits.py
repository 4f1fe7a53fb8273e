"""How often the host waits for the device, on the path that CUDA tensors take."""

import pytest
import torch
from torch_geometric.data import Data

from pyg_sage_ext import GraphSAGE, NeighborLoader, SAGEConv, aggregate, use_backend
from tests.kernels.triton.graphs import DEVICE
from tests.kernels.triton.waits import recorded_waits

VARIANTS = ["mean", "gcn", "meanpool", "maxpool"]


@pytest.fixture(autouse=True)
def _triton():
    with use_backend("triton"):
        yield


@pytest.fixture
def data():
    edge_index = torch.randint(12, (2, 30))
    return Data(torch.randn(12, 8), edge_index, edge_weight=torch.rand(30)).to(DEVICE)


def waits_of(forward):
    forward().sum().backward()  # whatever happens only once
    with recorded_waits() as waits:
        forward().sum().backward()
    return waits


def test_the_recorder_sees_each_kind_of_wait():
    x = torch.ones(3, device=DEVICE)
    for read in (x.tolist, x.sum().item, x.nonzero, lambda: x[x > 0], lambda: bool(x.any())):
        with recorded_waits() as waits:
            read()
        assert waits


@pytest.mark.parametrize("reduce", ["mean", "max"])
def test_aggregation_and_its_gradients_wait_once(data, reduce):
    x, weight = data.x.requires_grad_(), data.edge_weight.requires_grad_()
    assert len(waits_of(lambda: aggregate(x, data.edge_index, reduce, edge_weight=weight))) == 1


def test_layer_waits_once(data):
    conv = SAGEConv(8, 8, normalize=True, act="relu").to(DEVICE)
    assert len(waits_of(lambda: conv(data.x, data.edge_index))) == 1


def test_model_waits_once_for_all_its_layers(data):
    model = GraphSAGE(8, 8, 3, dropout=0.5).to(DEVICE)
    assert len(waits_of(lambda: model(data.x, data.edge_index))) == 1


@pytest.mark.parametrize("variant", VARIANTS)
def test_forward_batch_waits_only_before_its_first_layer(data, variant):
    batch = next(iter(NeighborLoader(data, [2, 2, 2], batch_size=2, fetch_features=False)))
    model = GraphSAGE(8, 8, 3, dropout=0.5, variant=variant).to(DEVICE)
    waits = waits_of(lambda: model.forward_batch(batch, data.x))
    # One checks the nodes and one the edges. The third sizes the blocks.
    assert len([wait for wait in waits if "trimming.py" not in str(wait)]) <= 2, waits
