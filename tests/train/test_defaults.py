"""What makes the default run short: centring, averaging, the plateau rule and validation's memo."""

import pytest
import torch
from torch.optim.optimizer import register_optimizer_step_post_hook
from torch_geometric.data import Data

from pyg_sage_ext import fit
from pyg_sage_ext.nn import inference
from pyg_sage_ext.tasks.task import Metric
from pyg_sage_ext.train import run
from pyg_sage_ext.train.settings import Settings
from pyg_sage_ext.train.state import State
from tests.train.helpers import changed, quick_fit, same_weights, small_graph, typed_graph, weights


@pytest.mark.parametrize(
    ("options", "steps", "wanted"),
    [
        ({}, 1, (3, 16, 0.005, True)),
        ({}, 12, (1, 4, 0.005, True)),
        ({}, 5000, (1, 3, 0.005, True)),
        ({"steps_per_epoch": 2}, 5000, (1, 24, 0.005, True)),
        ({"epochs": 7}, 1, (1, 48, 0.005, True)),
        ({"patience": 7}, 1, (1, 7, 0, True)),
        ({"inductive": True}, 1, (1, 0, 0.005, True)),
        ({"unsupervised": True}, 1, (1, 3, 0, False)),
        ({"recipe": "paper"}, 1, (1, 10, 0, False)),
        ({"recipe": "authors"}, 1, (1, 0, 0, False)),
    ],
    ids=str,
)
def test_defaults_count_steps_unless_the_user_counts_epochs(options, steps, wanted):
    found = Settings(**options).resolved(steps=steps)
    assert (found.passes, found.patience, found.min_gain, found.average) == wanted


@pytest.mark.parametrize(
    ("scores", "losses", "min_gain", "chance", "last"),
    [
        ([0.8 + i / 1e4 for i in range(30)], [0.5] * 30, 0.005, 1.0, 3),
        ([0.8 + i / 1e4 for i in range(30)], [0.5] * 30, 0, None, 30),
        ([0.8 + i * 0.003 for i in range(30)], [0.5] * 30, 0.005, 1.0, 30),  # small gains add up
        ([0.5] * 30, [0.9**i for i in range(10)] + [0.9**9] * 20, 0.005, 1.0, 12),
        ([0.5] * 30, [1.0] * 30, 0.005, 1.0, 9),  # nothing is learned yet
        # A loss that is small beside chance has little left to gain, however steeply it falls.
        ([0.9] * 30, [0.01 * 0.9**epoch for epoch in range(30)], 0.005, 1.0, 3),
    ],
)
def test_a_run_ends_on_a_plateau(scores, losses, min_gain, chance, last):
    settings = Settings(epochs=30, patience=2, min_gain=min_gain).resolved()
    state = State(torch.nn.Identity(), None, None, settings, Metric("accuracy"), chance)
    while not state.finished:
        state.record(1.0, (scores[len(state.history)], losses[len(state.history)]), 0)
    assert len(state.history) == last


def test_the_kept_weights_are_the_average_of_the_same_steps():
    seen = []

    def note(optimizer, *_):
        seen.append(optimizer.param_groups[0]["params"][0].detach().clone())

    with register_optimizer_step_post_hook(note):
        averaged = quick_fit(small_graph(), patience=0, batch_size=48)
    last = quick_fit(small_graph(), patience=0, batch_size=48, average=False)
    assert torch.equal(next(last.model.parameters()), seen[-1])
    shares = torch.tensor([t * (t + 1) * (t + 2) * (t + 3) for t in range(1, 10)])
    expected = (torch.stack(seen) * (shares / shares.sum())[:, None, None]).sum(0)
    torch.testing.assert_close(next(averaged.model.parameters()), expected)


def test_a_default_run_resumes_with_its_own_passes_and_repeats_from_its_settings(tmp_path):
    pytest.importorskip("safetensors")
    data, stop_at = small_graph(), lambda last: lambda record: record["epoch"] == last
    whole = quick_fit(data, epochs=None, on_epoch=stop_at(4))
    assert whole.report["settings"]["passes"] == 3
    quick_fit(data, epochs=None, on_epoch=stop_at(2), checkpoint=tmp_path)
    assert same_weights(quick_fit(data, epochs=4, checkpoint=tmp_path, resume=True), whole)
    assert same_weights(quick_fit(data, **whole.report["settings"] | {"epochs": 4}), whole)


@pytest.mark.parametrize("rule", ["sign", "exclusive or"])
def test_a_small_graph_whose_columns_decide_the_label_is_learned_whole(rule):
    draws = torch.Generator().manual_seed(0)
    x = torch.randint(2, (400, 5), generator=draws) * 2.0 - 1
    y = (x[:, 0] if rule == "sign" else x[:, 0] * x[:, 1]) > 0
    data = Data(x=x, y=y.long(), edge_index=torch.randint(400, (2, 1200), generator=draws))
    assert fit(data, progress=False, baselines=False).report["test"] == 1


def test_a_large_mean_row_is_taken_off_and_nothing_else_changes():
    data = small_graph()
    off = changed(data, x=torch.cat([data.x / 2 + 2, torch.ones(240, 1)], 1))
    found = quick_fit(off).features(off)
    torch.testing.assert_close(found[:, :8], (data.x - data.x.mean(0)) / 2)
    assert (found[:, 8] == 1).all()
    weighted = changed(off, edge_weight=torch.ones(data.num_edges))
    for graph, options in [
        (data, {}),
        (weighted, {}),
        (off, {"standardize": False}),
        (off, {"recipe": "paper"}),
    ]:
        assert torch.equal(quick_fit(graph, epochs=1, **options).features(graph), graph.x)


@pytest.mark.parametrize(
    ("make", "options"),
    [
        (small_graph, {}),
        (small_graph, {"variant": "gcn", "standardize": True}),
        (small_graph, {"variant": "maxpool"}),
        (small_graph, {"unsupervised": True, "steps_per_epoch": 1}),
        (lambda: small_graph(x=None), {"node_table": 4}),
        (lambda: small_graph(edge_weight=torch.linspace(0, 1, small_graph().num_edges)), {}),
        (typed_graph, {}),
    ],
)
def test_validation_finds_its_neighbourhoods_once_and_scores_the_same(make, options, monkeypatch):
    calls, find = [], inference.neighborhoods
    monkeypatch.setattr(inference, "neighborhoods", lambda *given: calls.append(1) or find(*given))
    remembering, count = quick_fit(make(), **options), len(calls)
    monkeypatch.setattr(run.Run, "validation", run.Run.outputs)
    forgetting = quick_fit(make(), **options)
    assert len(calls) - count == count + 2
    losses = [[r["val_loss"] for r in each.report["history"]] for each in (remembering, forgetting)]
    assert losses[0] == pytest.approx(losses[1], rel=1e-5)
    torch.testing.assert_close(weights(remembering), weights(forgetting))
