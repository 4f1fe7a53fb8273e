import pytest
import torch

from pyg_sage_ext import TrainedModel
from pyg_sage_ext.tasks import metrics, nodes, probe
from tests.train.helpers import changed, quick_fit, small_graph, task_of


@pytest.fixture(scope="module")
def data():
    """A quarter of one community is fraud, so a fraud is never the likelier class."""
    data = small_graph(1500)
    fraud = (data.y == 0) & (torch.rand(1500, generator=torch.Generator().manual_seed(0)) < 0.25)
    return changed(data, y=(~fraud).long(), class_names=["fraud", "ok"])


def _recall(trained, data):
    return trained.predict(data, data.test_mask & (data.y == 0)).labels.count("fraud") / int(
        (data.test_mask & (data.y == 0)).sum()
    )


def test_two_classes_get_auc_and_average_precision_beside_the_baselines(data):
    trained = quick_fit(data, epochs=15, baselines=True)
    report, prediction = trained.report, trained.predict(data, data.test_mask)
    assert (report["positive_class"], report["threshold"]) == ("fraud", 0.5)
    assert prediction.labels == [data.class_names[i] for i in prediction.probabilities.argmax(1)]
    fraud = 1 - data.y[data.test_mask, None]
    expected = metrics.of_ranks(prediction.probabilities[:, :1], fraud)
    assert {name: report["scores"]["test"][name] for name in expected} == pytest.approx(expected)
    majority, features = (report["baseline_scores"][name] for name in ("majority", "features"))
    assert (majority["auc"], majority["ap"]) == pytest.approx((0.5, fraud.float().mean().item()))
    assert features["auc"] > 0.6 and features["ap"] > majority["ap"]


@pytest.mark.parametrize("metric", ["auc", "ap", "macro_f1"])
def test_the_metric_picks_the_epoch_and_the_threshold_is_saved(data, metric, tmp_path):
    pytest.importorskip("safetensors")
    trained = quick_fit(data, epochs=15, metric=metric)
    report = trained.report
    assert report["val"] == pytest.approx(max(record["val"] for record in report["history"]))
    assert report["val"] == report["scores"]["val"][metric] and report["threshold"] < 0.5
    trained.save(tmp_path / "model.sage")
    loaded = TrainedModel.load(tmp_path / "model.sage")
    prediction = loaded.predict(data, data.test_mask)
    flagged = torch.tensor([label == "fraud" for label in prediction.labels])
    assert torch.equal(flagged, prediction.probabilities[:, 0] > report["threshold"])
    right = flagged == (data.y[data.test_mask] == 0)
    assert report["scores"]["test"]["accuracy"] == pytest.approx(right.float().mean().item())
    assert _recall(loaded, data) > 0.2


def test_balanced_weights_find_the_rare_class(data):
    plain, balanced = (quick_fit(data, epochs=15, class_weight=w) for w in (None, "balanced"))
    assert balanced.report["metric"] == "macro_f1"
    assert _recall(plain, data) < 0.1 and _recall(balanced, data) > 0.2


@pytest.mark.parametrize("labels", ["two", "three", "several"])
def test_balanced_weights_leave_the_probabilities_calibrated(data, labels):
    fraud, community = data.y == 0, small_graph(1500).y
    y = {
        "two": fraud.long(),
        "three": torch.where(fraud, 2, (community == 1).long()),
        "several": torch.stack([fraud, community == 1], 1).long(),
    }[labels]
    data = changed(data, y=y, class_names=None)
    trained = quick_fit(data, epochs=40, class_weight="balanced")
    found, column = trained.predict(data), {"two": 1, "three": 2, "several": 0}[labels]
    assert 0.6 < found.probabilities[:, column].mean() / fraud.float().mean() < 1.4
    flagged = [column in each if labels == "several" else column == each for each in found.labels]
    assert torch.tensor(flagged)[fraud].float().mean() > 0.3


def test_balanced_weights_give_each_class_the_same_share_of_the_loss(data):
    task, y = task_of(data, class_weight="balanced"), data.y[data.train_mask]
    out = torch.randn(len(y), 2)
    weighed = out + (len(y) / y.bincount()).log()
    each = [torch.nn.functional.cross_entropy(weighed[y == k], y[y == k]) for k in (0, 1)]
    torch.testing.assert_close(task.label_loss(out, y), sum(each) / 2)


@pytest.mark.parametrize(
    ("change", "options", "words"),
    [
        ({}, {"metric": "auc"}, "not fit 3 classes. Choose from: accuracy, macro_f1, micro_f1"),
        ({}, {"metric": "r2"}, "task='regression'`, or for 3 classes choose from: accuracy"),
        ({"y": torch.eye(240, 3)}, {"metric": "accuracy"}, "multi-label.*micro_f1, macro_f1, auc"),
        ({}, {"task": "regression", "metric": "auc"}, "regression. Choose from: r2, rmse, mae"),
        ({}, {"task": "regression", "class_weight": "balanced"}, "needs classes"),
        ({"y": torch.linspace(0.5, 9, 240)}, {}, "task='regression'"),
        ({"class_names": list("abc")}, {"task": "regression"}, "task='classification'"),
        ({"y": None}, {"unsupervised": True, "metric": "auc"}, "Choose from: mrr"),
    ],
)
def test_a_target_or_metric_that_does_not_fit_names_what_would(change, options, words):
    with pytest.raises(ValueError, match=words):
        quick_fit(small_graph(**change), **options)


@pytest.mark.parametrize(("zeros", "positive"), [(1, 0), (3, 0), (5, 1), (7, 1), (11, 1)])
def test_the_second_class_is_positive_unless_the_first_is_rare(zeros, positive):
    assert (
        task_of(small_graph(y=(torch.arange(240) % 12 >= zeros).long())).head.positive == positive
    )


def test_training_nodes_of_one_class_are_refused():
    with pytest.raises(ValueError, match="All 144 training nodes have the class 0"):
        task_of(small_graph(y=(torch.arange(240) > 200).long()))


def test_many_whole_numbers_need_a_task():
    data = small_graph(y=torch.arange(240) % 120)
    with pytest.raises(
        ValueError, match=r"120 different whole numbers.*regression.*classification"
    ):
        quick_fit(data)
    assert len(quick_fit(data, task="classification").predict(data).classes) == 120


def test_many_classes_are_scored_in_runs_with_the_same_result(monkeypatch):
    data = small_graph(y=torch.arange(240) % 30)
    whole = quick_fit(data, baselines=True)
    monkeypatch.setattr(nodes, "_RUN_VALUES", 300)
    monkeypatch.setattr(nodes, "_RUN_WIDTH", 1)
    assert len(whole._network.head.runs(torch.arange(48), 240)) == 5
    in_runs = quick_fit(data, baselines=True)
    for key in ("scores", "baseline_scores"):
        assert in_runs.report[key] == whole.report[key]
    torch.testing.assert_close(*(each.predict(data).probabilities for each in (whole, in_runs)))


def test_the_baselines_work_is_bounded_however_many_classes_there_are(monkeypatch):
    monkeypatch.setattr(probe, "_MAX_OUTPUTS", 10_000)
    monkeypatch.setattr(probe, "_MAX_PRODUCTS", 10**6)
    x, y, sizes = torch.randn(5000, 8), torch.arange(5000) % 100, []

    def loss(out, truth):
        sizes.append(out.numel())
        return torch.nn.functional.cross_entropy(out, truth)

    probe.fit_probe(x.__getitem__, 8, torch.arange(5000), y.__getitem__, loss, 100)
    assert max(sizes) <= 10_100 and len(sizes) <= 10
