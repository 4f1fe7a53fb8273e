import pytest
import torch

from tests.train.helpers import changed, quick_fit, same_weights, small_graph


def _with_other_held_out_nodes(data):
    """The same training nodes, beside validation and test nodes that differ in everything."""
    other, hidden = data.clone(), ~data.train_mask
    if other.x is not None:
        other.x[hidden] = 1000 * torch.randn(int(hidden.sum()), 8)
    other.y[hidden] = torch.randint(3, (int(hidden.sum()),))
    more = torch.stack([torch.randint(144, 240, (500,)), torch.randint(240, (500,))])
    other.edge_index = torch.cat([data.edge_index, more, more.flip(0)], dim=1)
    return other


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"standardize": True},
        {"recipe": "authors"},
        {"unsupervised": True, "epochs": 2},
        {"x": None},
    ],
    ids=str,
)
def test_validation_and_test_nodes_cannot_affect_the_weights(options):
    options = dict(options)
    data = small_graph(x=options.pop("x")) if "x" in options else small_graph()
    other = _with_other_held_out_nodes(data)
    for inductive in (True, False):  # The second shows that the test can see a leak.
        runs = [quick_fit(graph, inductive=inductive, **options) for graph in (data, other)]
        assert same_weights(*runs) == inductive


def test_an_unlabelled_test_node_is_hidden_too():
    data = small_graph()
    data.y[-1] = -1
    other = changed(data)
    other.x[-1] += 5
    assert same_weights(*(quick_fit(graph, inductive=True) for graph in (data, other)))


def test_a_model_classifies_a_whole_graph_that_it_never_saw():
    data = small_graph(1000)
    first, second = torch.arange(1000).split(500)
    trained, unseen = quick_fit(data.subgraph(first), epochs=40, patience=0), data.subgraph(second)
    predicted = torch.tensor(trained.predict(changed(unseen, y=None)).labels)
    assert (predicted == unseen.y).float().mean() > 0.85
