import pytest
import torch
from torch.nn.functional import softplus

from pyg_sage_ext.graph.graph import EdgeTable, Graph, NodeTable
from pyg_sage_ext.tasks.walks import hold_out
from tests.train.helpers import changed, quick_fit, same_weights, small_graph, task_of


def test_the_probe_and_mrr_stand_beside_their_baselines():
    data = small_graph(900)
    options = {"hidden_channels": 32, "num_neighbors": [5, 5], "lr": 0.01, "epochs": 6}
    trained = quick_fit(data, unsupervised=True, baselines=True, **options)
    report = trained.report
    assert (report["metric"], report["history_metric"]) == ("accuracy", "mrr")
    assert report["baselines"].keys() == {"majority", "features", "untrained"}
    assert report["test"] > report["baselines"]["features"] + 0.2
    assert report["mrr_baselines"].keys() == {"constant", "features", "untrained"}
    chance = sum(1 / rank for rank in range(1, 102)) / 101
    assert report["mrr_baselines"]["constant"] == pytest.approx(chance, abs=1e-3)
    assert report["mrr"] > chance * 1.3
    right = torch.tensor(trained.predict(data, data.test_mask).labels) == data.y[data.test_mask]
    assert right.float().mean().item() == pytest.approx(report["test"])


@pytest.mark.parametrize("negatives", [1, 20, 30])
def test_the_loss_is_equation_1_with_q_negatives_in_expectation(negatives):
    data = small_graph()
    data.x[:], data.edge_weight = 1, torch.zeros(data.num_edges)  # So all embeddings are equal.
    options = {"lr": 0.0, "dropout": 0.0, "epochs": 1, "negatives": negatives}
    trained = quick_fit(data, unsupervised=True, **options)
    product = trained.embed(data)[0].square().sum()
    expected = softplus(-product) + negatives * softplus(product)
    (record,) = trained.report["history"]
    assert [record["loss"], record["val_loss"]] == pytest.approx([expected.item()] * 2, rel=1e-4)


def test_labels_do_not_shape_the_encoder():
    data = small_graph()
    labelled, bare = (quick_fit(g, unsupervised=True) for g in (data, changed(data, y=None)))
    assert torch.equal(labelled.embed(data), bare.embed(data))
    assert not same_weights(labelled, bare)  # Only the first has a probe.


def test_without_labels_the_score_is_mrr_and_only_embedding_works():
    data = small_graph(y=None)
    trained = quick_fit(data, unsupervised=True, recipe="paper", epochs=1, baselines=True)
    report = trained.report
    assert report["metric"] == "mrr" and report["test"] == report["mrr"] > 0
    assert report["baselines"] == report["mrr_baselines"]
    torch.testing.assert_close(trained.embed(data).norm(dim=1), torch.ones(240))
    with pytest.raises(ValueError, match="can only embed"):
        trained.predict(data)


def test_a_held_out_edge_is_gone_in_both_directions_with_its_repeats():
    edges = small_graph().edge_index
    rest, *held = hold_out(
        Graph({None: NodeTable(240)}, {None: EdgeTable(edges.repeat(1, 2))}), key=0
    )
    pairs = torch.cat(held, 1)

    def listed(index):
        return set(map(tuple, index.T.tolist()))

    assert edges.size(1) / 12 < pairs.size(1) <= edges.size(1) / 10
    assert listed(edges) - listed(rest.edges[None].index) == listed(pairs) | listed(pairs.flip(0))


@pytest.mark.parametrize("edges", [[[], []], [[0, 1], [0, 1]]])
def test_a_graph_with_no_edges_to_walk_is_refused(edges):
    with pytest.raises(ValueError, match="walks along edges"):
        quick_fit(small_graph(edge_index=torch.tensor(edges, dtype=torch.int64)), unsupervised=True)


@pytest.mark.parametrize("edges", [[[0], [1]], [[0, 1], [1, 0]]])
def test_a_graph_too_small_to_hold_out_edges_trains_without_a_score(edges):
    data = small_graph(y=None, edge_index=torch.tensor(edges))
    report = quick_fit(data, unsupervised=True, baselines=True).report
    assert report["test"] is None and report["history"][-1]["loss"] > 0


def test_the_edges_own_split_says_which_are_held_out():
    data = small_graph(y=None, train_mask=None, val_mask=None, test_mask=None)
    source, target = data.edge_index
    data.test_mask, data.val_mask = (source < 9) & (source < target), source == 20
    task = task_of(data, unsupervised=True)
    assert torch.equal(task.test_pairs, data.edge_index[:, data.test_mask].unique(dim=1))
    assert (task.val_pairs == 20).any(0).all() and task.val_pairs.numel()
    left = task.train_graph.edges[None].index
    assert left.min() == 9 and not (left == 20).any()
    data.test_mask, data.val_mask = source >= 0, None
    with pytest.raises(ValueError, match="no edge to train on"):
        task_of(data, unsupervised=True)
