"""TorchScript, tracing, torch.export and ONNX. What they record is torch's operators alone."""

import io

import pytest
import torch
from torch.export import Dim
from torch_geometric.typing import SparseTensor
from torch_geometric.utils import to_torch_csr_tensor

import pyg_sage_ext as ext
from tests.dropin.common import (
    each_kernel_variant,
    hooked,
    layers,
    needs_torch_sparse,
    sequential,
    simple_graph,
    slow,
)
from tests.nn.common import F64, assert_same, layer, random_graph

pytestmark = pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning")
MODELS = [
    {"jk": "cat", "norm": "batch_norm"},
    {"aggr": ["min", "mean"], "normalize": True},
    {"variant": "gcn", "recipe": "paper"},
    {"variant": "maxpool", "recipe": "authors", "pool_channels": 6},
]
each_model = pytest.mark.parametrize("options", MODELS, ids=str)


def reloaded(script):
    file = io.BytesIO()
    torch.jit.save(script, file)
    return torch.jit.load(io.BytesIO(file.getvalue()))


def weighted_graph(nodes, edges):
    x, edge_index = random_graph(nodes, edges)
    return x.float(), edge_index, torch.rand(edges)


@each_kernel_variant
def test_scripted_layer_takes_every_dense_input(variant):
    (x, edge_index), target = simple_graph(12, 7), torch.randn(7, 5, dtype=F64)
    weight = torch.rand(edge_index.size(1), dtype=F64, requires_grad=True)
    conv = layer(variant, 5, 4, act="relu", normalize=True)
    script = torch.jit.script(conv)
    nodes = [x, (x, target), torch.stack([x, -x]), *([] if variant == "gcn" else [(x, None)])]
    for given in nodes:
        for options in ({}, {"edge_weight": weight}):
            options["size"] = (12, 7) if isinstance(given, tuple) else None
            got, expected = (module(given, edge_index, **options) for module in (script, conv))
            assert_same(got.clone(), expected.clone(), [weight, *conv.parameters()])


@each_kernel_variant
@pytest.mark.parametrize("kind", ["csr", pytest.param("SparseTensor", marks=needs_torch_sparse)])
def test_scripted_layer_takes_a_matrix(variant, kind):
    (x, edge_index), conv = simple_graph(), layer(variant, 5, 4)
    values = torch.rand(edge_index.size(1), dtype=F64)
    if kind == "csr":
        matrix = to_torch_csr_tensor(edge_index.flip(0), values, size=(12, 12))
    else:
        matrix = SparseTensor.from_edge_index(edge_index, values, (12, 12)).t()
    script = torch.jit.script(conv)
    torch.testing.assert_close(script(x, matrix), conv(x, matrix))
    with pytest.raises(torch.jit.Error, match="edge_weight goes with an edge_index"):
        script(x, matrix, edge_weight=values)


@pytest.mark.parametrize(
    "options",
    [{"aggr": "std"}, {"aggr": "lstm"}, {"flow": "target_to_source", "root_weight": False}],
    ids=str,
)
def test_scripted_layer_gives_pygs_numbers(options):
    (x, edge_index), (ours, theirs) = simple_graph(), layers(5, 4, **options)
    for conv in (ours, ext.accelerate(layers(5, 4, **options)[1])):
        torch.testing.assert_close(torch.jit.script(conv)(x, edge_index), theirs(x, edge_index))


@pytest.mark.parametrize("aggr", ["mean", "max", "std"])
def test_32_bit_edges_give_the_gradients_of_64_bit_ones_on_every_path(aggr):
    (x, edge_index), (ours, theirs) = simple_graph(), layers(5, 4, aggr)
    for conv in ours, hooked(ours), torch.jit.script(ours):
        assert_same(conv(x, edge_index.int()), theirs(x, edge_index), [x])


@pytest.mark.parametrize("aggr", ["max", "min"])
def test_scripted_tie_goes_to_the_first_edge(aggr):
    conv = ext.SAGEConv(1, 1, aggr, root_weight=False)
    torch.nn.init.ones_(conv.lin_l.weight)
    x = torch.tensor([[2.0], [2.0], [0.0]], requires_grad=True)
    torch.jit.script(conv)(x, torch.tensor([[0, 1], [2, 2]]))[2].backward()
    assert x.grad.view(-1).tolist() == [1, 0, 0]


@each_model
def test_scripted_and_traced_models_serve_another_graph(options):
    net = ext.GraphSAGE(5, 8, 2, 3, **options).eval()
    graph, other = weighted_graph(12, 40), weighted_graph(31, 77)
    script = reloaded(torch.jit.script(net))
    for count in (2, 3):
        for module in (script, reloaded(torch.jit.trace(net, graph[:count], check_trace=False))):
            torch.testing.assert_close(module(*other[:count]), net(*other[:count]))


def test_sequential_of_our_layers_is_scriptable():
    steps = [(ext.SAGEConv(5, 4), "x, edge_index -> x"), torch.nn.ReLU()]
    net, graph = sequential("x: Tensor, edge_index: Tensor", steps), weighted_graph(12, 40)[:2]
    torch.testing.assert_close(torch.jit.script(net)(*graph), net(*graph))


def exported(net, graph, **options):
    nodes, edges = Dim("nodes", min=2, max=10**6), Dim("edges", min=2, max=10**6)
    shapes = ({0: nodes}, {1: edges}, {0: edges})[: len(graph)]
    return torch.export.export(net, graph, dynamic_shapes=shapes, **options)


def each_model_both_ways(flag):
    """Each model without `flag`, and with it the one that has most of our own code."""
    flagged = [
        (options, True) if options is MODELS[1] else slow(options, True) for options in MODELS
    ]
    cases = [*((options, False) for options in MODELS), *flagged]
    return pytest.mark.parametrize(("options", flag), cases, ids=str)


@each_model_both_ways("strict")
def test_exported_model_serves_another_graph(options, strict):
    net, count = ext.GraphSAGE(5, 8, 2, 3, **options).eval(), 2 if strict else 3
    program = exported(net, weighted_graph(12, 40)[:count], strict=strict)
    assert not any("pyg_sage_ext" in str(node.target) for node in program.graph.nodes)
    other = weighted_graph(31, 77)[:count]
    torch.testing.assert_close(program.module()(*other), net(*other))


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
@each_model_both_ways("dynamo")
def test_onnx_model_serves_another_graph(options, dynamo, tmp_path):
    runtime = pytest.importorskip("onnxruntime")
    net, path = ext.GraphSAGE(5, 8, 2, 3, **options).eval(), str(tmp_path / "model.onnx")
    names = ["x", "edge_index", "edge_weight"][: 2 + ("variant" in options)]
    graph = weighted_graph(12, 40)[: len(names)]
    if dynamo:
        torch.onnx.export(exported(net, graph), (), path, verbose=False)
    else:
        axes = dict(zip(names, [{0: "nodes"}, {1: "edges"}, {0: "edges"}], strict=False))
        given = {"input_names": names, "dynamic_axes": axes, "opset_version": 18}
        torch.onnx.export(net, graph, path, dynamo=False, **given)
    session = runtime.InferenceSession(path, providers=["CPUExecutionProvider"])
    other = weighted_graph(31, 77)[: len(names)]
    (got,) = session.run(None, {n: part.numpy() for n, part in zip(names, other, strict=True)})
    torch.testing.assert_close(torch.from_numpy(got), net(*other))
