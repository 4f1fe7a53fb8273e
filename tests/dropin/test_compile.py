import pytest
import torch
import torch_geometric.nn as pyg
from torch._dynamo.backends.debugging import aot_eager
from torch_geometric import EdgeIndex
from torch_geometric.data import Data
from torch_geometric.utils import to_torch_csr_tensor

import pyg_sage_ext as ext
from tests.dropin.common import from_both, joined, simple_graph, slow
from tests.dropin.test_containers import METADATA, TwoLayers, hetero_graph
from tests.nn.common import F64, assert_same, layer, random_graph

newer_torch = pytest.mark.skipif(torch.__version__ < "2.8", reason="PyG's layer fails there too")


class Graphs:
    """A compiler that keeps the code of the graphs that it is given."""

    def __init__(self):
        self.codes = []

    def __call__(self, graph, inputs):
        self.codes.append(graph.code)
        return aot_eager(graph, inputs)

    def are_fused(self):
        return any("pyg_sage_ext.reduce_rows" in code for code in self.codes)


@pytest.fixture
def graphs():
    torch.compiler.reset()
    return Graphs()


@pytest.mark.parametrize("variant", ["mean", "maxpool", slow("gcn"), slow("meanpool")])
def test_one_fused_graph_serves_ten_shapes(graphs, variant):
    net = ext.GraphSAGE(5, 8, 2, 3, variant=variant).double()
    compiled = torch.compile(net, backend=graphs, fullgraph=True, dynamic=True)
    for step in range(10):
        x, edge_index = random_graph(20 + 37 * step, 900 - 83 * step)
        weight = torch.rand(edge_index.size(1), dtype=F64, requires_grad=True)
        inputs = x.requires_grad_(), edge_index, weight
        with torch.compiler.set_stance("fail_on_recompile" if step else "default"):
            got = compiled(*inputs)
        assert_same(got, net(*inputs), [x, weight, *net.parameters()])
    assert graphs.are_fused()


def test_inductor_gives_eagers_values_on_any_shape():
    torch.compiler.reset()
    conv = layer("mean", 5, 3, aggr=["mean", "max"], normalize=True)
    compiled = torch.compile(conv, fullgraph=True, dynamic=True)
    for step in range(3):
        x, edge_index = random_graph(20 + 9 * step, 50 + 11 * step)
        with torch.compiler.set_stance("fail_on_recompile" if step else "default"):
            got = compiled(x.requires_grad_(), edge_index)
        assert_same(got, conv(x, edge_index), [x, *conv.parameters()])


@pytest.mark.parametrize(
    ("options", "is_fused"),
    [
        ({"project": True, "flow": "target_to_source", "act": "elu"}, True),
        ({"aggr": ["mean", "sum", "min", "max", "std"]}, False),
        ({"aggr": "softmax"}, False),
    ],
    ids=str,
)
def test_layer_compiles_whole(graphs, options, is_fused):
    (x, edge_index), conv = simple_graph(), layer("mean", 5, 4, **options)
    got = torch.compile(conv, backend=graphs, fullgraph=True)(x, edge_index)
    assert_same(got, conv(x, edge_index), [x, *conv.parameters()])
    assert graphs.are_fused() == is_fused


@pytest.mark.parametrize(
    "case",
    ["no targets", slow("batched"), pytest.param("EdgeIndex", marks=newer_torch), "gcn pair"],
)
def test_every_dense_input_compiles_whole(graphs, case):
    (x, edge_index), target = simple_graph(12, 7), torch.randn(7, 5, dtype=F64)
    inputs = {
        "no targets": ((x, None), edge_index, (12, 7)),
        "batched": (torch.randn(2, 12, 5, dtype=F64), edge_index),
        "EdgeIndex": ((x, target), EdgeIndex(edge_index.contiguous(), sparse_size=(12, 7))),
    }.get(case, ((x, target), edge_index))
    conv = layer("gcn" if case == "gcn pair" else "mean", 5, 4)
    got = torch.compile(conv, backend=graphs, fullgraph=True, dynamic=True)(*inputs)
    assert_same(got, conv(*inputs), conv.parameters())
    assert graphs.are_fused()


@pytest.mark.slow
def test_accelerated_heterogeneous_model_compiles_whole(graphs):
    (x, edges), net = (
        hetero_graph(),
        from_both(lambda nn: pyg.to_hetero(TwoLayers(nn), METADATA))[1],
    )
    expected = joined(net(x, edges))
    compiled = torch.compile(ext.accelerate(net), backend=graphs, fullgraph=True)
    assert_same(joined(compiled(x, edges)), expected, net.parameters())
    assert graphs.are_fused()


@pytest.mark.slow
def test_recipe_with_norms_compiles_whole_under_autocast(graphs):
    x, edge_index = random_graph()
    net = ext.GraphSAGE(5, 8, 2, 3, norm="batch_norm", recipe="authors")
    with torch.autocast("cpu", torch.bfloat16):
        got = torch.compile(net, backend=graphs, fullgraph=True)(x.float(), edge_index)
        expected = net(x.float(), edge_index)
    torch.testing.assert_close(got, expected, rtol=0, atol=0.03)
    got.sum().backward()
    assert graphs.are_fused() and all(weight.grad.isfinite().all() for weight in net.parameters())


@pytest.mark.parametrize(
    "case", ["matrix", "lazy", slow("sparse x"), slow("lstm"), slow("forward_batch")]
)
def test_what_needs_graph_breaks_still_gives_eagers_values(graphs, case):
    x, edges = simple_graph()
    variant, width = "lstm" if case == "lstm" else "mean", -1 if case == "lazy" else 5
    net = ext.GraphSAGE(width, 4, 1, variant=variant).double().eval()
    if case == "matrix":
        edges = to_torch_csr_tensor(edges.flip(0), size=(12, 12)).double()
    x = x.detach().to_sparse_csr() if case == "sparse x" else x
    call, inputs = net, (x, edges)
    if case == "forward_batch":
        call, inputs = net.forward_batch, [Data(x, edges, batch_size=3)]
    assert_same(torch.compile(call, backend=graphs)(*inputs), call(*inputs), net.parameters())


@pytest.mark.parametrize("transform", [torch.func.grad, slow(torch.func.jacfwd)])
def test_func_transform_compiles_to_the_right_derivative(graphs, transform):
    (x, edge_index), conv = simple_graph(), layer("mean", 5, 4)

    def loss(x):
        return conv(x, edge_index).square().sum()

    got = torch.compile(transform(loss), backend=graphs, fullgraph=True)(x.detach())
    torch.testing.assert_close(got, torch.autograd.grad(loss(x), x)[0])
    assert not graphs.are_fused()


def test_compiled_layer_follows_the_backend(graphs):
    (x, edge_index), conv = simple_graph(), layer("mean", 5, 4)
    compiled = torch.compile(conv, backend=graphs, fullgraph=True)
    compiled(x, edge_index)
    with ext.use_backend("scatter"):
        compiled(x, edge_index)
    assert ["'scatter'" in code for code in graphs.codes] == [False, True]


@newer_torch
def test_compiled_layer_follows_later_patches(graphs):
    (x, edge_index), conv = simple_graph(), layer("mean", 5, 4)
    compiled = torch.compile(conv, backend=graphs, fullgraph=True)
    compiled(x, edge_index)
    conv.message = lambda x_j: x_j.square()
    torch.testing.assert_close(compiled(x, edge_index), conv(x, edge_index))


def test_compiled_layer_names_a_bad_index(graphs):
    (x, edge_index), conv = simple_graph(), layer("mean", 5, 4)
    compiled = torch.compile(conv, backend=graphs, fullgraph=True)
    compiled(x, edge_index)
    edge_index[0, 3] = 12
    with pytest.raises(IndexError, match=r"edge_index\[0, 3\] is 12"):
        compiled(x, edge_index)
