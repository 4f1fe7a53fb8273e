"""Each task, and several node types, trained and applied on the device."""

import pytest
import torch

from tests.train.helpers import quick_fit, small_graph, typed_graph, weights

RARE = (torch.arange(60) % 5 == 0).long()
CASES = {
    "regression": (
        lambda: small_graph(60, y=torch.arange(120.0).view(60, 2)),
        {"task": "regression"},
    ),
    "rare class": (lambda: small_graph(60, y=RARE), {"class_weight": "balanced", "metric": "ap"}),
    "linear head": (lambda: small_graph(60), {"linear_head": True}),
    "node types": (typed_graph, {}),
}


@pytest.mark.parametrize("home", ["cpu", "cuda", "scratch"])
@pytest.mark.parametrize("case", CASES)
def test_the_device_gives_the_cpus_model_and_results(case, home, tmp_path):
    make, options = CASES[case]
    options = options | {"epochs": 2, "num_neighbors": [3, 3], "baselines": True}
    expected = quick_fit(make(), **options)
    data, scratch = make().to("cuda" if home == "cuda" else "cpu"), home == "scratch"
    found = quick_fit(data, device="cuda", scratch=tmp_path if scratch else None, **options)
    close = {"check_device": False, "rtol": 1e-3, "atol": 1e-4}
    torch.testing.assert_close(weights(found), weights(expected), **close)
    assert found.report["baselines"] == pytest.approx(expected.report["baselines"], abs=1e-3)
    name = "values" if case == "regression" else "probabilities"
    results = getattr(found.predict(data), name)
    assert results.is_cpu
    torch.testing.assert_close(results, getattr(expected.predict(make()), name), **close)
    torch.testing.assert_close(found.features(data), expected.features(make()), **close)
