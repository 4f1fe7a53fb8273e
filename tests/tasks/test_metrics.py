"""Our metrics against scikit-learn's."""

import pytest
import torch

from pyg_sage_ext.tasks import metrics

reference = pytest.importorskip("sklearn.metrics")


def test_scores_of_classes_that_only_one_side_has():
    predicted, truth = torch.randint(1, 6, (200,)), torch.randint(4, (200,)) * 2
    assert metrics.of_classes(predicted, truth) == pytest.approx(
        {
            "accuracy": reference.accuracy_score(truth, predicted),
            "macro_f1": reference.f1_score(truth, predicted, average="macro"),
            "micro_f1": reference.f1_score(truth, predicted, average="micro"),
        }
    )


def test_scores_of_several_labels():
    predicted, truth = torch.rand(200, 5) < 0.3, (torch.rand(200, 5) < 0.2).long()
    expected = {
        f"{k}_f1": reference.f1_score(truth, predicted, average=k) for k in ("micro", "macro")
    }
    assert metrics.of_labels(predicted, truth) == pytest.approx(expected)


@pytest.mark.parametrize("levels", [1, 4, 10**6])
def test_auc_and_average_precision_with_ties(levels):
    truth = (torch.rand(300, 3) < 0.1).long()
    scores = ((torch.rand(300, 3) + truth / 3) * 0.7 * levels).floor()
    expected = {
        "auc": reference.roc_auc_score(truth, scores),
        "ap": reference.average_precision_score(truth, scores),
    }
    assert metrics.of_ranks(scores, truth) == pytest.approx(expected)
    with_gaps = torch.cat([scores, torch.rand(9, 3)]), torch.cat([truth, torch.full((9, 3), -1)])
    assert metrics.of_ranks(*with_gaps) == pytest.approx(expected)


def test_errors_of_amounts():
    truth = torch.randn(100, dtype=torch.float64) * 50 + 1e9
    predicted = truth + torch.randn(100) * 20
    expected = {
        "r2": reference.r2_score(truth[1:], predicted[1:]),
        "rmse": reference.mean_squared_error(truth[1:], predicted[1:]) ** 0.5,
        "mae": reference.mean_absolute_error(truth[1:], predicted[1:]),
    }
    truth[0] = torch.nan
    assert metrics.of_amounts(predicted, truth) == pytest.approx(expected)


def test_a_score_that_the_truth_leaves_undefined_is_none():
    assert metrics.of_ranks(torch.rand(5, 1), torch.ones(5, 1)) == {"auc": None, "ap": None}
    assert metrics.of_amounts(torch.rand(5), torch.ones(5))["r2"] is None


@pytest.mark.parametrize(
    ("metric", "score"),
    [
        ("accuracy", reference.accuracy_score),
        ("macro_f1", lambda *both: reference.f1_score(*both, average="macro")),
        ("auc", reference.f1_score),
    ],
)
def test_no_other_threshold_is_better(metric, score):
    truth = torch.rand(100) < 0.2
    scores = (torch.rand(100) + truth / 2).round(decimals=1)
    best = max(score(truth, scores > cut) for cut in scores.unique()[:-1])
    assert score(truth, scores > metrics.best_threshold(scores, truth, metric)) == best
