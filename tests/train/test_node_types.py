import pytest
import torch
from torch_geometric.transforms import ToUndirected
from torch_geometric.utils import scatter

from pyg_sage_ext import TrainedModel
from tests.train.helpers import quick_fit, same_weights, small_graph, typed_graph

WROTE, ABOUT = ("author", "wrote", "paper"), ("paper", "about", "topic.v2")


@pytest.fixture(scope="module")
def trained():
    return quick_fit(typed_graph(), epochs=30, baselines=True)


def test_labels_are_learned_from_neighbours_of_other_types(trained):
    data, report = typed_graph(), trained.report
    assert report["test"] > 0.9 > 0.6 > report["baselines"]["features"]
    test = data["paper"].test_mask
    right = torch.tensor(trained.predict(data, test).labels) == data["paper"].y[test]
    assert right.float().mean().item() == pytest.approx(report["test"])


@pytest.mark.parametrize("variant", ["meanpool", "maxpool", "lstm"])
def test_every_variant_learns(variant):
    options = {"variant": variant, "epochs": 20, "layer_norm": variant == "maxpool"}
    assert quick_fit(typed_graph(), **options).report["test"] > 0.7


def test_inference_is_the_sum_over_relations_of_the_mean_over_all_neighbours(trained):
    data = ToUndirected()(typed_graph())
    h, model = trained.features(data), trained.model
    for depth, convs in enumerate(model.convs):
        h, out = {kind: x.relu() if depth else x for kind, x in h.items()}, {}
        for place, conv in convs.items():
            source, _, target = name = model.edge_types[int(place)]
            start, end = data[name].edge_index
            mean = scatter(h[source][start], end, dim_size=len(h[target]), reduce="mean")
            out[target] = out.get(target, 0) + conv.lin_l(mean) + conv.lin_r(h[target])
        if depth == 0:
            torch.testing.assert_close(
                trained.embed(data, node_type="author"), out["author"].relu()
            )
        h = out
    torch.testing.assert_close(trained.predict(data).probabilities, h["paper"].softmax(1))


def test_a_relation_gets_its_reverse_unless_it_has_one_or_is_directed():
    data = typed_graph()
    assert same_weights(quick_fit(data), quick_fit(ToUndirected()(data.clone())))
    assert data.edge_types == [WROTE, ABOUT]
    data.directed = True
    assert quick_fit(data).model.edge_types == [WROTE, ABOUT]


def test_a_new_node_without_features_has_no_input_and_known_ones_keep_theirs(trained):
    data, known = typed_graph(), trained.features(typed_graph())["topic.v2"]
    data["topic.v2"].node_ids = ["new", *data["topic.v2"].node_ids]
    data[ABOUT].edge_index[1] += 1
    expected = trained.predict(typed_graph()).probabilities
    torch.testing.assert_close(trained.predict(data).probabilities, expected)
    rows = trained.features(data)["topic.v2"]
    assert torch.equal(known[:, -6:].sign(), torch.eye(6))
    torch.testing.assert_close(rows, torch.cat([torch.zeros_like(known[:1]), known]))
    data[ABOUT].edge_index[1, 0] = 0
    assert trained.predict(data, [0]).probabilities.isfinite().all()


@pytest.mark.parametrize("variant", ["mean", "maxpool"])
def test_the_model_can_be_called_and_exported(variant):
    data = typed_graph()
    data[WROTE].edge_weight = 100 * torch.rand(480)
    trained = quick_fit(data, variant=variant, layer_norm=True)
    given = trained.features(data), data.edge_index_dict, data.edge_weight_dict
    expected = trained.predict(data).probabilities
    torch.testing.assert_close(trained.model(*given)["paper"].softmax(1), expected)
    exported = torch.export.export(trained.model, given).module()
    torch.testing.assert_close(exported(*given)["paper"].softmax(1), expected)
    with pytest.raises(ValueError, match=r"trained with weights for .*'wrote'"):
        trained.model(*given[:2])


def test_a_loaded_model_is_the_saved_one(trained, tmp_path):
    pytest.importorskip("safetensors")
    trained.save(tmp_path / "model.sage")
    loaded, data = TrainedModel.load(tmp_path / "model.sage"), typed_graph()
    assert torch.equal(loaded.predict(data).probabilities, trained.predict(data).probabilities)


def test_hidden_papers_cannot_affect_the_weights():
    data, other = typed_graph(), typed_graph()
    hidden = ~data["paper"].train_mask
    other["paper"].x[hidden] += 100
    other[WROTE].edge_index[0, hidden[other[WROTE].edge_index[1]]] = 0
    assert same_weights(*(quick_fit(graph, inductive=True) for graph in (data, other)))


@pytest.mark.parametrize(
    "options",
    [{"task": "regression"}, {"resample": True}, {"neighbor_table": 4}, {"sampled_scores": True}],
    ids=str,
)
def test_the_other_settings_work_on_several_types(options):
    assert quick_fit(typed_graph(), epochs=25, **options).report["test"] > 0.7


def test_what_does_not_fit_several_types_is_named(trained):
    both, outside, fewer = typed_graph(), typed_graph(), typed_graph()
    both["author"].y = torch.zeros(90)
    outside[WROTE].edge_index[0, 4] = 90
    del fewer[ABOUT]
    for call, error, words in [
        (lambda: quick_fit(both), ValueError, "Both 'paper' and 'author' have labels"),
        (lambda: quick_fit(outside), IndexError, r"'wrote'.*edge_index\[0, 4\] is 90"),
        (lambda: quick_fit(fewer, recipe="paper"), ValueError, "for one node type"),
        (lambda: quick_fit(fewer, variant="gcn"), ValueError, "another `variant`"),
        (lambda: quick_fit(fewer, unsupervised=True), ValueError, "task='link'"),
        (lambda: trained.predict(fewer), ValueError, "trained on the edge types .*'about'"),
        (lambda: trained.predict(small_graph()), ValueError, "one unnamed node type"),
        (lambda: trained.embed(fewer, node_type="venue"), ValueError, "no node type 'venue'"),
    ]:
        with pytest.raises(error, match=words):
            call()
