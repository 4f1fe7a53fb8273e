import inspect
import json
from dataclasses import fields

import pytest
import torch
from torch_geometric import EdgeIndex

from pyg_sage_ext import GraphSAGE, fit, use_backend
from pyg_sage_ext.train.settings import Settings
from tests.train.helpers import changed, quick_fit, same_weights, small_graph, weights

VARIANTS = ["mean", "gcn", "meanpool", "maxpool", "lstm"]


def test_defaults_beat_both_baselines_where_the_edges_matter():
    report = fit(small_graph(600), progress=False).report
    assert report["baselines"]["majority"] == pytest.approx(1 / 3)
    assert 0.5 < report["baselines"]["features"] < report["test"] - 0.1
    assert report["test"] > 0.9
    assert (report["metric"], report["backend"], report["device"]) == ("accuracy", "numba", "cpu")
    assert report["nodes"] == {"train": 360, "val": 120, "test": 120}
    assert json.loads(json.dumps(report, allow_nan=False)) == report


@pytest.mark.parametrize("recipe", ["pyg", "paper", "authors"])
@pytest.mark.parametrize("variant", VARIANTS)
def test_every_variant_learns_under_every_recipe(variant, recipe):
    options = {"num_neighbors": [5, 5], "batch_size": 48, "epochs": 8}
    trained = quick_fit(small_graph(), variant=variant, recipe=recipe, **options)
    assert isinstance(trained.model, GraphSAGE) and not trained.model.training
    assert trained.report["test"] > 0.6


@pytest.mark.parametrize("options", [{}, {"resample": True}, {"unsupervised": True, "epochs": 1}])
def test_the_seed_alone_decides_the_weights(options):
    torch.set_num_threads(2)
    first = quick_fit(small_graph(), **options)
    torch.manual_seed(123)
    assert same_weights(first, quick_fit(small_graph(), **options))
    assert not same_weights(first, quick_fit(small_graph(), seed=1, **options))


def test_the_callers_graph_and_generator_are_left_as_found():
    data = small_graph(train_mask=None, val_mask=None, test_mask=None)
    before, state = data.clone(), torch.get_rng_state()
    quick_fit(data, recipe="authors", baselines=True).predict(data)
    assert torch.equal(torch.get_rng_state(), state)
    assert sorted(data.keys()) == sorted(before.keys())
    assert all(torch.equal(data[key], before[key]) for key in ("x", "y", "edge_index"))


def test_early_stopping_keeps_the_best_epoch():
    data = small_graph()
    data.y[data.val_mask] = torch.randint(3, (48,))  # So validation soon stops gaining.
    stopped = quick_fit(data, epochs=200, patience=4)
    report = stopped.report
    assert report["best_epoch"] + 4 <= report["epochs"] == len(report["history"]) < 200
    assert report["val"] == max(record["val"] for record in report["history"])
    assert same_weights(stopped, quick_fit(data, epochs=report["best_epoch"], patience=0))


def test_without_validation_nodes_the_last_epoch_is_kept():
    nobody = torch.zeros(240, dtype=torch.bool)
    report = quick_fit(small_graph(val_mask=nobody, test_mask=nobody), baselines=True).report
    assert (report["val"], report["test"], report["best_epoch"]) == (None, None, 3)


def test_scores_are_those_of_the_whole_graph_forward():
    data = small_graph()
    trained = quick_fit(data, num_neighbors=[1, 1])
    right = trained.model(data.x, data.edge_index).argmax(1) == data.y
    assert trained.report["test"] == pytest.approx(right[data.test_mask].float().mean().item())


def test_one_step_is_adam_on_the_whole_graph_loss():
    data = small_graph()
    data.edge_weight = torch.rand(data.num_edges)
    options = {"num_neighbors": [-1, -1], "dropout": 0.0, "epochs": 1}
    model = quick_fit(data, lr=0.0, **options).model
    optimizer = torch.optim.Adam(model.parameters(), 0.01, weight_decay=5e-4)
    out = model(data.x, data.edge_index, edge_weight=data.edge_weight)
    loss = torch.nn.functional.cross_entropy(out[data.train_mask], data.y[data.train_mask])
    loss.backward()
    optimizer.step()
    trained = quick_fit(data, **options)
    assert trained.report["history"][0]["loss"] == pytest.approx(loss.item())
    torch.testing.assert_close(trained.model.state_dict(), model.state_dict())


def test_bf16_changes_the_steps_but_keeps_float32_weights_and_the_score():
    plain, mixed = (quick_fit(small_graph(), epochs=15, precision=p) for p in ("fp32", "bf16"))
    assert not same_weights(plain, mixed)
    assert {value.dtype for value in weights(mixed).values()} == {torch.float32}
    assert mixed.report["test"] == pytest.approx(plain.report["test"], abs=0.05)


def test_the_chosen_backend_trains_to_the_same_weights():
    options = {"dropout": 0.0, "epochs": 2}
    with use_backend("scatter"):
        oracle = quick_fit(small_graph(), **options)
    assert oracle.report["backend"] == "scatter"
    torch.testing.assert_close(weights(quick_fit(small_graph(), **options)), weights(oracle))


def test_sampled_scores_stand_beside_the_exact_one():
    data = small_graph(600)
    options = {"sampled_scores": True, "epochs": 20}
    few, every = (quick_fit(data, num_neighbors=[k, k], **options) for k in (1, -1))
    right = torch.tensor(few.predict(data, data.test_mask).labels) == data.y[data.test_mask]
    assert few.report["test"] < few.report["exact_test"] == right.sum().item() / 120
    assert every.report["test"] == every.report["exact_test"]


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")
@pytest.mark.parametrize("home", ["cpu", "cuda", "scratch"])
@pytest.mark.parametrize("options", [{}, {"precision": "bf16"}, {"unsupervised": True}])
def test_cuda_trains_on_a_graph_in_either_memory(tmp_path, home, options):
    data = small_graph().to("cuda" if home == "cuda" else "cpu")
    options = options | {"scratch": tmp_path if home == "scratch" else None}
    first, second = (quick_fit(data, device="cuda", epochs=15, **options) for _ in range(2))
    assert first.report["test"] > 0.7 and same_weights(first, second)
    assert first.predict(data).probabilities.is_cpu


@pytest.mark.parametrize(
    "change",
    [
        lambda data: {"edge_index": data.edge_index.int()},
        lambda data: {"edge_index": EdgeIndex(data.edge_index)},
        lambda data: {"x": data.x.clone().requires_grad_()},
        lambda data: {"y": data.y[:, None].float()},
        lambda data: {"n_id": torch.arange(240).flip(0), "batch_size": 7},
    ],
)
def test_other_forms_of_the_same_graph_give_the_same_weights(change):
    data = small_graph()
    assert same_weights(quick_fit(data), quick_fit(changed(data, **change(data))))


def test_training_works_where_the_caller_switched_gradients_off():
    with torch.no_grad():
        trained = quick_fit(small_graph(), baselines=True)
    assert same_weights(trained, quick_fit(small_graph()))


def test_a_graph_without_edges_trains_on_its_features():
    data = small_graph(edge_index=torch.empty(2, 0, dtype=torch.int64))
    assert quick_fit(data, epochs=30).report["test"] > 0.55


def test_progress_goes_to_stderr_only(capsys):
    quick_fit(small_graph(), progress=True)
    out, err = capsys.readouterr()
    assert out == "" and "epoch 1/3: loss " in err and err.count(", val ") == 3


def test_the_signature_shows_every_setting():
    names = list(inspect.signature(fit).parameters)
    assert names == ["data", "on_epoch", *(spec.name for spec in fields(Settings))]


@pytest.mark.parametrize(
    ("change", "error", "words"),
    [
        ({"y": None}, ValueError, "no labels"),
        ({"train_mask": torch.zeros(240, dtype=torch.bool)}, ValueError, "training set is empty"),
        ({"y": torch.full((240,), -1)}, ValueError, "training set is empty"),
        ({"edge_index": torch.tensor([[0], [240]])}, IndexError, "is 240"),
        ({"edge_index": torch.tensor([[-1], [0]])}, IndexError, "is -1"),
        ({"edge_index": torch.tensor([[10**15], [0]])}, IndexError, "is 1000000000000000"),
        ({"edge_index": torch.zeros(2, 3)}, ValueError, "integer type"),
        ({"edge_index": None}, ValueError, "no edge_index"),
        ({"edge_weight": torch.ones(3)}, ValueError, "one number per edge"),
        ({"x": torch.ones(239, 8)}, ValueError, r"\[239, 8\]"),
        ({"x": [[1.0]] * 240}, TypeError, "x must be a tensor"),
    ],
)
def test_a_bad_graph_is_refused_with_its_cause(change, error, words):
    with pytest.raises(error, match=words):
        quick_fit(small_graph(**change))


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"device": "tpu7"}, "Unknown device"),
        ({"device": "cuda:99"}, "cuda:99"),
        ({"num_neighbors": [10**9, 10**9], "resample": True}, "1,?000,?000,?000"),
        ({"hidden_channels": 65_536, "num_layers": 64}, "memory"),
    ],
)
def test_what_cannot_run_is_refused_before_training(options, words):
    with pytest.raises((ValueError, MemoryError), match=words):
        quick_fit(small_graph(), **options)


@pytest.mark.parametrize("standardize", [None, True, False])
@pytest.mark.parametrize("sparse", [False, True])
def test_a_feature_that_is_not_finite_is_named(sparse, standardize):
    data = small_graph()
    data.x[17, 5] = torch.nan
    data.x = data.x.to_sparse_csr() if sparse else data.x
    with pytest.raises(FloatingPointError, match=r"x\[17, 5\] is nan"):
        quick_fit(data, standardize=standardize)


def test_an_overflow_stops_the_run_and_says_what_to_change():
    with pytest.raises(FloatingPointError, match=r"loss at epoch 1, step \d.*lower `lr`"):
        quick_fit(small_graph(), lr=1e30, batch_size=16)
