import pytest
import torch

from pyg_sage_ext.train import tables
from tests.tasks.link_graphs import friends, link_fit, shop


@pytest.mark.parametrize("graph", [shop, friends])
@pytest.mark.parametrize("large", [False, True])
def test_a_link_model_trains_and_serves_on_the_device_as_on_the_host(graph, large, monkeypatch):
    monkeypatch.setattr(tables, "_LARGE", 0 if large else 1000)
    data = graph(*[24] * (1 + (graph is shop)), 80)
    edge = ("new", "i3") if graph is shop else (24, 3)
    found = []
    for device in ("cpu", "cuda"):
        trained = link_fit(data, device=device, lr=0.001, patience=0)
        assert trained._network.device.type == device
        live = trained.bind(data.clone().to(device))
        live.add([edge])
        found.append([trained.recommend(data).scores, live.recommend().scores, live.embed()])
    torch.testing.assert_close(*found, atol=1e-3, rtol=0, equal_nan=True)
