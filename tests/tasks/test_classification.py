import itertools

import pytest
import torch
from torch_geometric.data import Data

from pyg_sage_ext.graph.labels import as_classes
from pyg_sage_ext.graph.pyg import examples_of, from_pyg
from pyg_sage_ext.graph.split import make_split
from pyg_sage_ext.tasks.metrics import of_labels, reciprocal_ranks
from pyg_sage_ext.tasks.probe import fit_probe, probe_outputs
from tests.train.helpers import quick_fit, same_weights, small_graph, task_of


def _examples(data):
    data.edge_index = torch.tensor([[0], [1]])
    graph = from_pyg(data)
    return examples_of(data, graph), graph


def micro_f1(predicted, truth):
    return of_labels(predicted, truth)["micro_f1"]


def _task(y):
    everyone = torch.ones(len(y), dtype=torch.bool)
    edges = torch.empty(2, 0, dtype=torch.int64)
    return task_of(Data(edge_index=edges, y=y, train_mask=everyone), patience=0)


@pytest.mark.parametrize(
    ("predicted", "truth", "score"),
    [
        ([[0, 0], [0, 0]], [[1, 0], [0, 0]], 0),
        ([[0, 0]], [[0, 0]], 0),
        ([[1, 1], [0, 1]], [[1, 0], [1, 1]], 2 / 3),
        ([[1, 1]], [[1, -1]], 1),
    ],
)
def test_micro_f1_pools_all_known_cells(predicted, truth, score):
    assert micro_f1(torch.tensor(predicted).bool(), torch.tensor(truth)) == pytest.approx(score)


def test_a_tied_rank_scores_what_a_random_order_would():
    negative = torch.tensor([[0.1, 0.2], [0.9, 0.2], [0.5, 0.5]])
    ranks = reciprocal_ranks(torch.full((3,), 0.5), negative)
    assert ranks.tolist() == pytest.approx([1, 1 / 2, (1 + 1 / 2 + 1 / 3) / 3])


def test_the_multi_label_constant_is_the_best_of_all_constants():
    y = (torch.rand(50, 5) < torch.tensor([0.05, 0.6, 0.4, 0.15, 0.8])).to(torch.int8)
    task = _task(y)
    constants = torch.tensor(list(itertools.product([-1, 1], repeat=5)))
    best = max(micro_f1(constant.expand(50, -1) > 0, y) for constant in constants)
    assert micro_f1(task.constant().expand(50, -1) > 0, y) == best


def test_a_missing_cell_has_no_gradient():
    logits = torch.zeros(1, 3, requires_grad=True)
    y = torch.tensor([[1, -1, 0]])
    _task(y).label_loss(logits, y).backward()
    assert logits.grad[0].tolist() == pytest.approx([-0.5, 0, 0.5])


def test_multi_label_targets_with_gaps_are_learned():
    data = small_graph()
    data.y = torch.stack([data.y == 0, data.y > 0, data.y < 2], dim=1).long()
    data.y[::7], data.y[1::7, 0] = -1, -1
    trained = quick_fit(data, epochs=40, baselines=True)
    report = trained.report
    assert report["metric"] == "micro_f1"
    assert report["test"] > 0.9 > report["baselines"]["majority"]
    assert sum(report["nodes"].values()) == 240 - 35
    prediction = trained.predict(data, data.test_mask)
    assert micro_f1(prediction.probabilities > 0.5, data.y[data.test_mask]) == pytest.approx(
        report["test"], abs=0.03
    )
    assert {(0, 2), (1, 2), (1,)} <= set(map(tuple, prediction.labels))


@pytest.mark.parametrize("missing", [-1, torch.nan])
def test_an_unlabelled_node_is_as_if_in_no_split(missing):
    gaps, masked = small_graph(), small_graph()
    gaps.y = gaps.y.float()
    gaps.y[::5] = missing
    for name in ("train_mask", "val_mask", "test_mask"):
        masked[name][::5] = False
    first, second = quick_fit(gaps), quick_fit(masked)
    assert same_weights(first, second) and first.report["test"] == second.report["test"]


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"y": torch.tensor([0, -2])}, r"y\[1\] is -2"),
        ({"y": torch.tensor([0, 10**15])}, r"y\[1\] is 1000000000000000"),
        ({"y": torch.tensor([0.5, 1])}, r"y\[0\] is 0.5"),
        ({"y": torch.tensor([0, torch.inf])}, r"y\[1\] is inf"),
        ({"y": torch.tensor([0, 2]), "class_names": ["a", "b"]}, "from 0 to 1"),
        ({"y": torch.tensor([[0, 1], [2, 0]])}, r"y\[1, 0\] is 2"),
        ({"y": torch.tensor([0, 1, 1])}, r"shape \[3\]"),
    ],
)
def test_a_label_outside_its_range_is_named(fields, words):
    with pytest.raises(ValueError, match=words):
        as_classes(_examples(Data(**fields, num_nodes=2))[0])


def test_without_masks_the_labelled_nodes_are_split_60_20_20_by_the_seed():
    labelled = torch.arange(200) % 2 == 0
    first, again, other = (
        make_split(*_examples(Data(y=labelled.long() - 1)), seed, True) for seed in (0, 0, 1)
    )
    assert (len(first.train), len(first.val), len(first.test)) == (60, 20, 20)
    assert sorted(torch.cat([first.train, first.val, first.test]).tolist()) == [*range(0, 200, 2)]
    assert torch.equal(first.test, again.test) and not torch.equal(first.test, other.test)


def test_a_missing_validation_set_comes_out_of_the_training_nodes():
    test = torch.arange(100) >= 50
    data = Data(y=test.long(), train_mask=~test, test_mask=test)
    split = make_split(*_examples(data), 0, True)
    assert (len(split.train), len(split.val), len(split.test)) == (40, 10, 50)
    assert split.val.max() < 50


@pytest.mark.parametrize(
    ("mask", "error", "words"),
    [
        (torch.ones(240, dtype=torch.bool), ValueError, "both train_mask and val_mask"),
        (torch.arange(100), TypeError, "boolean"),
        (torch.ones(240, 10, dtype=torch.bool), ValueError, "keep one column"),
    ],
)
def test_a_mask_that_would_mislead_is_refused(mask, error, words):
    with pytest.raises(error, match=words):
        quick_fit(small_graph(train_mask=mask))


def test_the_probe_ignores_the_size_and_offset_of_its_rows():
    x = torch.randn(100, 4)
    y = (x[:, 0] > x[:, 1]).long()
    found = []
    for rows in (x, x * 1000 + 5000):
        probe = fit_probe(
            rows.__getitem__, 4, torch.arange(100), y.__getitem__, _task(y).label_loss, 2
        )
        found.append(probe_outputs(probe, rows).softmax(1))
    torch.testing.assert_close(*found, atol=1e-3, rtol=0)
    assert (found[0].argmax(1) == y).float().mean() > 0.95
