import numpy as np
import pytest
import torch

from pyg_sage_ext import TrainedModel
from tests.train.helpers import changed, quick_fit, same_weights, small_graph

CLOSE_FIT = {"dropout": 0.0, "batch_size": 120, "num_neighbors": [-1, -1]}


def amounts(size=600):
    """A node's amount is the mean of its neighbours' first feature."""
    data = small_graph(size)
    source, target = data.edge_index
    total = torch.zeros(size).index_add_(0, target, data.x[source, 0])
    return changed(data, y=(total / torch.bincount(target, minlength=size).clamp(min=1)).double())


def regress(data, **options):
    return quick_fit(data, task="regression", **options)


def test_results_are_in_the_targets_units_and_beat_the_baselines(tmp_path):
    pytest.importorskip("safetensors")
    data = amounts()
    data.y = data.y * 5000 + 1e12
    regress(data, epochs=30, **CLOSE_FIT, baselines=True).save(tmp_path / "model.sage")
    trained = TrainedModel.load(tmp_path / "model.sage")
    report, truth = trained.report, data.y[data.test_mask]
    error = trained.predict(data, data.test_mask).values - truth
    expected = {
        "r2": 1 - error.square().mean() / truth.var(correction=0),
        "rmse": error.square().mean().sqrt(),
        "mae": error.abs().mean(),
    }
    assert report["scores"]["test"] == pytest.approx(
        {k: float(v) for k, v in expected.items()}, rel=1e-4
    )
    assert report["test"] > 0.9 > 0.6 > report["baselines"]["features"]
    shift = truth.mean() - data.y[data.train_mask].mean()
    assert report["baselines"]["mean"] == pytest.approx(
        -float(shift**2 / truth.var(correction=0)), 1e-4
    )
    out = trained.model(trained.features(data), data.edge_index).detach().double()[:, 0]
    by_hand = out * report["target_scale"][0] + report["target_mean"][0]
    torch.testing.assert_close(by_hand, trained.predict(data).values, rtol=0, atol=0.05)


@pytest.mark.filterwarnings("ignore:The given NumPy array is not writable")
def test_mapped_features_and_scratch_files_give_what_memory_gives(tmp_path):
    data = amounts(240)
    np.save(tmp_path / "x.npy", data.x.numpy())
    mapped = changed(data, x=torch.from_numpy(np.load(tmp_path / "x.npy", mmap_mode="r")))
    on_disk = regress(mapped, scratch=tmp_path).predict(mapped, scratch=tmp_path)
    assert torch.equal(on_disk.values, regress(data).predict(data).values)


def test_the_targets_unit_does_not_change_the_weights():
    data = amounts(240)
    assert same_weights(regress(data), regress(changed(data, y=data.y * 1024)))


def test_several_targets_with_gaps_each_get_their_scores():
    data = amounts()
    y = torch.stack([data.y * 1e6, -data.x[:, 1].double()], dim=1)
    y[::5, 0] = y[::3, 1] = torch.nan
    trained = regress(changed(data, y=y, target_names=["price", "age"]), epochs=40, **CLOSE_FIT)
    scores, estimate = trained.report["scores"]["test"], trained.predict(data)
    assert min(scores["r2/price"], scores["r2/age"]) > 0.8
    assert scores["r2"] == pytest.approx((scores["r2/price"] + scores["r2/age"]) / 2)
    assert sum(trained.report["nodes"].values()) == 600 - 40
    assert estimate.values.shape == (600, 2) and estimate.targets == ["price", "age"]


@pytest.mark.parametrize("metric", ["rmse", "mae"])
def test_the_lowest_error_picks_the_epoch(metric):
    report = regress(amounts(240), epochs=12, lr=0.2, metric=metric).report
    errors = [record["val"] for record in report["history"]]
    assert report["val"] == pytest.approx(min(errors)) and min(errors) < errors[0]


def test_minus_one_is_an_amount_and_numbers_read_as_classes_are_their_values():
    data = small_graph()
    named = regress(changed(data, class_names=["-1", "2.5", "10"]))
    plain = regress(changed(data, y=torch.tensor([-1, 2.5, 10])[data.y]))
    assert torch.equal(named.predict(data).values, plain.predict(data).values)
    assert sum(plain.report["nodes"].values()) == 240


def test_a_constant_target_is_predicted_exactly_and_has_no_r2():
    data = small_graph(y=torch.full((240,), 7.5))
    trained = regress(data, baselines=True)
    assert trained.predict(data).values.unique().tolist() == [7.5]
    assert trained.report["scores"]["test"] == {"r2": None, "rmse": 0, "mae": 0}


def test_a_probe_on_unsupervised_embeddings_estimates_amounts():
    data = small_graph()
    trained = regress(changed(data, y=data.y * 10.0), unsupervised=True, baselines=True)
    assert trained.report["test"] > 0.3 and "untrained" in trained.report["baselines"]
    assert trained.predict(data).values.mean() == pytest.approx(10, abs=2)


@pytest.mark.parametrize(
    ("y", "words"),
    [
        (torch.ones(240).index_fill(0, torch.tensor(3), torch.inf), r"Node 3 has the amount inf"),
        (torch.full((240,), -1.7e308, dtype=torch.float64), r"-1.7e\+308, but the limit"),
        (torch.tensor([1, torch.nan]).repeat(240, 1), "No training node has a value .* 1"),
    ],
)
def test_a_target_that_cannot_be_learned_is_named(y, words):
    with pytest.raises(ValueError, match=words):
        regress(small_graph(y=y))


def test_a_validation_target_that_overflows_the_loss_does_not_lose_the_model(tmp_path):
    pytest.importorskip("safetensors")
    data = amounts(240)
    data.y[data.val_mask.nonzero()[0]] = 3.4e38
    trained = regress(data, checkpoint=tmp_path, baselines=True)
    trained.save(tmp_path / "model.sage")
    assert TrainedModel.load(tmp_path / "model.sage").report == trained.report
