import inspect

import numpy as np
import pytest
import torch
import torch_geometric.nn as pyg

import pyg_sage_ext as ext
from tests.dropin.common import (
    FUSED,
    PROPAGATE,
    assert_as_pyg,
    each_kernel_variant,
    each_variant,
    hooked,
    layers,
    models,
    simple_graph,
    takes,
)
from tests.nn.common import F64, assert_same, layer, random_graph

WIDTHS = {"in_channels": 5, "out_channels": 5}
AGGREGATIONS = [
    *((name, None, FUSED) for name in ["add", "sum", "mean", "max", "min"]),
    (pyg.MeanAggregation(), None, FUSED),
    (pyg.MaxAggregation(), None, FUSED),
    (["mean"], None, FUSED),
    (("sum", pyg.MinAggregation(), "mean"), None, FUSED),
    *((["mean", "max"], {"mode": mode}, FUSED) for mode in ["sum", "logsumexp", "std"]),
    (["mean", "max"], {"mode": "proj", "mode_kwargs": {**WIDTHS, "out_channels": 7}}, FUSED),
    (["sum", "min"], {"mode": "attn", "mode_kwargs": {**WIDTHS, "num_heads": 1}}, FUSED),
    (pyg.MultiAggregation(["max", "sum"]), None, FUSED),
    *((name, None, PROPAGATE) for name in ["mul", "std", "var", "median", "lstm"]),
    ("variance_preserving", None, PROPAGATE),
    ("softmax", {"learn": True}, PROPAGATE),
    ("powermean", {"p": 2.0, "learn": True}, PROPAGATE),
    ("quantile", {"q": 0.3}, PROPAGATE),
    ("gru", WIDTHS, PROPAGATE),
    (["mean", "max", "std", "var", "softmax"], None, PROPAGATE),
    (pyg.MLPAggregation(5, 5, max_num_elements=12, num_layers=1), None, PROPAGATE),
    (pyg.AttentionalAggregation(torch.nn.Linear(5, 1)), None, PROPAGATE),
    (pyg.DegreeScalerAggregation("max", "amplification", torch.tensor([1, 4, 2])), None, PROPAGATE),
]


@pytest.mark.parametrize("name", ["SAGEConv", "GraphSAGE"])
def test_pygs_arguments_keep_their_places_and_defaults(name):
    for method in ("__init__", "forward"):
        ours, theirs = (
            [(p.name, p.default) for p in parameters if p.kind == p.POSITIONAL_OR_KEYWORD]
            for library in (ext, pyg)
            for function in [getattr(getattr(library, name), method)]
            for parameters in [inspect.signature(function).parameters.values()]
        )
        assert ours[: len(theirs)] == theirs
    assert issubclass(getattr(ext, name), getattr(pyg, name))


def test_modules_print_and_nest_as_pygs_do():
    for ours, theirs in [layers((-1, 3), 4, ["mean", "max"]), models(5, 8, 3, 2, jk="cat")]:
        assert repr(ours) == repr(theirs)
        assert list(dict(ours.named_modules())) == list(dict(theirs.named_modules()))
        assert list(ours.state_dict()) == list(theirs.state_dict())


@pytest.mark.parametrize(("aggr", "aggr_kwargs", "path"), AGGREGATIONS, ids=lambda a: str(a)[:24])
def test_every_aggregation_gives_pygs_numbers(both_kernels, aggr, aggr_kwargs, path):
    x, edge_index = simple_graph()
    options = {} if aggr_kwargs is None else {"aggr_kwargs": aggr_kwargs}
    assert_as_pyg(layers(5, 4, aggr, **options), path, x, edge_index, inputs=[x])


@pytest.mark.parametrize("aggr", ["mean", "max", "std"])
@pytest.mark.parametrize("project", [False, True])
def test_reversed_flow_gives_pygs_numbers(both_kernels, aggr, project):
    x, edge_index = simple_graph()
    pair = layers(5, 4, aggr, project=project, flow="target_to_source")
    assert_as_pyg(pair, PROPAGATE if aggr == "std" else FUSED, x, edge_index, inputs=[x])
    assert_as_pyg(pair, PROPAGATE, (x, x.detach() * 2), edge_index, inputs=[x])
    weight = torch.rand(edge_index.size(1), dtype=F64, requires_grad=True)
    forward = layers(5, 4, aggr, project=project)[0]
    for conv in (pair[0], hooked(pair[0])):
        expected = forward(x, edge_index.flip(0), edge_weight=weight)
        assert_same(conv(x, edge_index, edge_weight=weight), expected, [x, weight])


@pytest.mark.parametrize("aggr", ["mean", "min", "var"])
@pytest.mark.parametrize(
    "size",
    [None, (12, 7), [12, 7], (None, 7), (12, None), (np.int64(12), np.int64(7))],
    ids=str,
)
def test_size_counts_the_targets_of_a_pair(aggr, size):
    (x, edge_index), target = simple_graph(12, 7), torch.randn(7, 3, dtype=F64, requires_grad=True)
    pair, path = layers((5, 3), 4, aggr), PROPAGATE if aggr == "var" else FUSED
    assert_as_pyg(pair, path, (x, target), edge_index, size, inputs=[x, target])
    assert_as_pyg(pair, path, [x, None], edge_index, size, inputs=[x])


def test_size_may_be_computed_from_the_edges():
    x, edge_index = simple_graph(12, 7)
    size = edge_index.max(1).values + 1
    assert_as_pyg(layers(5, 4), FUSED, (x[: size[0]], None), edge_index, tuple(size))


@pytest.mark.parametrize("aggr", ["mean", "max", ["sum", "min"]], ids=str)
@pytest.mark.parametrize("lead", [(3,), (2, 3), (0,)], ids=str)
@pytest.mark.parametrize("width", [2, 9], ids=["project first", "aggregate first"])
def test_batched_features_give_pygs_numbers(aggr, lead, width):
    _, edge_index = simple_graph()
    x = torch.randn(*lead, 12, 5, dtype=F64, requires_grad=True)
    pair = layers(5, width, aggr, normalize=True)
    assert_as_pyg(pair, FUSED, x, edge_index, inputs=[x])
    assert_as_pyg((hooked(pair[0]), pair[1]), PROPAGATE, x, edge_index, inputs=[x])


@each_variant
def test_each_graph_of_a_batched_input_is_computed_alone(variant):
    (_, edge_index), x = random_graph(), torch.randn(3, 12, 5, dtype=F64, requires_grad=True)
    weight, conv = torch.rand(40, dtype=F64), layer(variant, 5, 4).eval()
    net = ext.GraphSAGE(5, 6, 2, 4, variant=variant).double().eval()
    for module, path in [(conv, FUSED), (hooked(conv), PROPAGATE), (net, FUSED)]:
        with takes(path):
            got = module(x, edge_index, edge_weight=weight)
        expected = torch.stack([module(one, edge_index, edge_weight=weight) for one in x])
        assert_same(got, expected, [x, *module.parameters()])


@pytest.mark.parametrize("aggr", ["mean", "max"])
@pytest.mark.parametrize(("shape", "path"), [((12, 5), FUSED), ((12, 3, 5), PROPAGATE)])
def test_nodes_may_lie_on_the_first_axis(aggr, shape, path):
    x = torch.randn(shape, dtype=F64, requires_grad=True)
    assert_as_pyg(layers(5, 4, aggr, node_dim=0), path, x, simple_graph()[1], inputs=[x])


@pytest.mark.parametrize("aggr", ["mean", "max", ["mean", "max"]], ids=str)
@pytest.mark.parametrize("width", [-1, (-1, -1), (5, -1)], ids=str)
def test_lazy_layer_draws_pygs_weights(aggr, width):
    (x, edge_index), target = simple_graph(12, 7), torch.randn(7, 3, dtype=F64)
    pair = layers(width, 4, aggr)
    assert_as_pyg(pair, FUSED, (x, target), edge_index, inputs=[x])
    torch.testing.assert_close(*(conv.state_dict() for conv in pair), rtol=0, atol=0)


@each_variant
@pytest.mark.parametrize("recipe", ["pyg", "authors"])
def test_lazy_model_gives_the_same_bits_from_its_first_call(variant, recipe):
    x, edge_index = random_graph(width=30)
    net = ext.GraphSAGE(-1, 4, 2, 3, variant=variant, recipe=recipe).double().eval()
    with takes(FUSED):
        assert torch.equal(net(x, edge_index), net(x, edge_index))


@pytest.mark.parametrize("aggr", ["mean", "max"])
def test_any_strides_and_empty_sets_give_pygs_numbers(both_kernels, aggr):
    pair, (x, edge_index) = layers(5, 4, aggr), simple_graph()
    columns = edge_index.t().contiguous().t()
    for strided in (x.t().contiguous().t(), x.repeat(2, 2)[::2, ::2], x[:1].expand(12, 5)):
        assert_as_pyg(pair, FUSED, strided, columns)
    for nodes in (x, x[:0], (x[:0], x), (x, x[:0])):
        assert_as_pyg(pair, FUSED, nodes, edge_index[:, :0])


@pytest.mark.parametrize("aggr", ["mean", "sum", ["mean", "max"]], ids=str)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_narrow_floats_are_summed_in_float32_on_both_paths(aggr, dtype):
    edge_index = torch.stack([torch.arange(5000), torch.zeros(5000, dtype=torch.long)])
    x = (torch.arange(5000) % 2).to(dtype).unsqueeze(1)
    conv = ext.SAGEConv(1, 1, aggr, root_weight=False, bias=False).to(dtype)
    torch.nn.init.ones_(conv.lin_l.weight)
    expected = {"mean": 0.5, "sum": 2500}.get(str(aggr), 1.5)
    for module in (conv, hooked(conv)):
        assert torch.equal(module(x, edge_index)[0, 0], torch.tensor(expected, dtype=dtype))


def test_decomposing_a_fused_layer_changes_nothing():
    x, edge_index = simple_graph()
    pair = layers(5, 4, decomposed_layers=2)[0], layers(5, 4)[1]
    assert_as_pyg(pair, FUSED, x, edge_index, inputs=[x])


@pytest.mark.parametrize(
    ("options", "error"),
    [
        ({"in_channels": -1, "project": True}, ValueError),
        ({"aggr": "nothing"}, ValueError),
        ({"flow": "sideways"}, ValueError),
        ({"heads": 2}, TypeError),
    ],
)
def test_what_pyg_refuses_is_refused(options, error):
    for library in (ext, pyg):
        with pytest.raises(error):
            library.SAGEConv(**{**WIDTHS, **options})


def test_lstm_aggregation_refuses_unsorted_edges_as_pygs_does():
    with pytest.raises(ValueError, match="not sorted"):
        layers(5, 4, "lstm")[0](*random_graph())


@each_kernel_variant
def test_meta_tensors_give_the_shape(variant):
    x, edge_index = (part.to("meta") for part in random_graph())
    conv = layer(variant, 5, 4).to("meta")
    assert conv(x, edge_index).shape == (12, 4)
