import numpy as np
import pytest
import torch

from tests.train.helpers import changed, quick_fit, small_graph

NAMES = list("abcdefgh")


@pytest.fixture(scope="module")
def data():
    ids = ["007", "145647315578475123", *(str(500 - i) for i in range(238))]
    return small_graph(node_ids=ids, class_names=["x", "y", "z"], feature_names=NAMES)


@pytest.fixture(scope="module")
def trained(data):
    return quick_fit(data, standardize=True)


@pytest.mark.parametrize("recipe", ["pyg", "paper", "authors"])
def test_prediction_is_the_whole_graph_forward(recipe):
    data = small_graph()
    data.edge_weight = torch.rand(data.num_edges)
    trained = quick_fit(data, recipe=recipe, standardize=False, layer_norm=True)
    out = trained.model(data.x, data.edge_index, edge_weight=data.edge_weight)
    torch.testing.assert_close(trained.predict(data).probabilities, out.softmax(1))
    assert trained.embed(data).shape == (240, 16)


def test_an_embedding_is_what_the_last_layer_reads(data):
    trained = quick_fit(data)
    out = trained.model.convs[-1](trained.embed(data), data.edge_index)
    torch.testing.assert_close(out.softmax(1), trained.predict(data).probabilities)


def test_prediction_repeats_whatever_the_mode_of_the_model(trained, data):
    first = trained.predict(data)
    trained.model.train()
    with torch.autocast("cpu", torch.bfloat16):
        second = trained.predict(data)
    trained.model.eval()
    assert torch.equal(first.probabilities, second.probabilities)
    assert not first.probabilities.requires_grad
    assert first.ids == data.node_ids
    assert first.labels == [first.classes[i] for i in first.probabilities.argmax(1)]


@pytest.mark.parametrize(
    ("nodes", "rows"),
    [
        (["500", "007", "145647315578475123", "007"], [2, 0, 1, 0]),
        (np.array(["499", "007"]), [3, 0]),
        (torch.tensor([9, 3, 9]), [9, 3, 9]),
        (torch.arange(240) > 237, [238, 239]),
        ([], []),
    ],
)
def test_rows_come_in_the_order_asked(trained, data, nodes, rows):
    some = trained.predict(data, nodes)
    assert some.ids == [data.node_ids[row] for row in rows]
    torch.testing.assert_close(some.probabilities, trained.predict(data).probabilities[rows])
    torch.testing.assert_close(trained.embed(data, nodes), trained.embed(data)[rows])


def test_without_ids_numbers_are_positions(trained, data):
    bare = changed(data, node_ids=None)
    assert trained.predict(bare, [5, 2]).ids == [5, 2]
    assert list(trained.predict(bare).ids) == list(range(240))
    with pytest.raises(ValueError, match="no node_ids"):
        trained.predict(bare, ["5"])


@pytest.mark.parametrize(
    ("nodes", "error", "words"),
    [
        (["7"], ValueError, "'7' is not in the graph"),
        ([5], ValueError, "could be an id or a position"),
        (torch.tensor([0, 240]), IndexError, r"nodes\[1\] is 240"),
        (torch.tensor([-1]), IndexError, "is -1"),
        (torch.tensor([10**15]), IndexError, "is 1000000000000000"),
        (torch.tensor([1.0]), ValueError, "list of positions"),
        (torch.ones(3, dtype=torch.bool), ValueError, "mask of 240"),
        ("007", TypeError, "list or a tensor"),
        (["007", 3], TypeError, "all ids"),
    ],
)
def test_a_node_that_is_absent_or_ambiguous_is_refused(trained, data, nodes, error, words):
    with pytest.raises(error, match=words):
        trained.predict(data, nodes)


def test_only_the_neighbourhood_asked_for_is_read(trained, data):
    chain = changed(data, edge_index=torch.stack([torch.arange(1, 240), torch.arange(239)]))
    expected = trained.predict(chain).probabilities[:1]
    chain.x[3:] = torch.nan
    torch.testing.assert_close(trained.predict(chain, ["007"]).probabilities, expected)
    with pytest.raises(FloatingPointError, match=r"x\[3, 0\] is nan"):
        trained.predict(chain, torch.tensor([1]))


@pytest.mark.parametrize("sparse", [False, True])
def test_features_are_matched_by_name(trained, data, sparse):
    x = torch.cat([torch.ones(240, 1), data.x.flip(1)], dim=1)
    other = changed(data, x=x.to_sparse_csr() if sparse else x, feature_names=["?", *NAMES[::-1]])
    torch.testing.assert_close(trained.embed(other), trained.embed(data))


def test_a_word_that_no_node_has_is_a_zero(trained, data):
    fewer = changed(data, x=data.x[:, 1:].to_sparse_csr(), feature_names=NAMES[1:])
    zeroed = changed(data, x=data.x * (torch.arange(8) > 0))
    torch.testing.assert_close(trained.embed(fewer), trained.embed(zeroed))


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"x": torch.ones(240, 7), "feature_names": NAMES[1:]}, "lacks 1 .* such as 'a'"),
        ({"x": torch.ones(240, 7), "feature_names": None}, "has 7 features, .* on 8"),
        ({"x": None}, "with node features"),
        ({"directed": True}, "directed=False"),
        ({"edge_index": torch.tensor([[0], [1]]), "edge_weight": torch.ones(1)}, "without edge w"),
    ],
)
def test_a_graph_unlike_the_training_graph_is_refused(data, change, words):
    data = changed(data, directed=False)
    with pytest.raises(ValueError, match=words):
        quick_fit(data, epochs=1).predict(changed(data, **change))
