import pytest
import torch
from torch_geometric import EdgeIndex
from torch_geometric.typing import SparseTensor

import pyg_sage_ext as ext
from tests.dropin.common import (
    FUSED,
    PROPAGATE,
    assert_as_pyg,
    each_variant,
    hooked,
    layers,
    models,
    needs_torch_sparse,
    simple_graph,
    takes,
)
from tests.nn.common import F64, assert_same, layer

pytestmark = pytest.mark.filterwarnings("ignore:Converting sparse tensor to CSR")


def coo(edge_index, size, values=None):
    values = torch.ones(edge_index.size(1), dtype=F64) if values is None else values
    return torch.sparse_coo_tensor(edge_index.flip(0), values, (*size[::-1], *values.shape[1:]))


def narrow_csr(*arguments):
    matrix = coo(*arguments).to_sparse_csr()
    indices = matrix.crow_indices().int(), matrix.col_indices().int()
    return torch.sparse_csr_tensor(*indices, matrix.values(), matrix.shape)


def sparse_tensor(edge_index, size, values=None):
    return SparseTensor.from_edge_index(edge_index, values, size).t()


def by_source(edge_index, size):
    return EdgeIndex(edge_index, sparse_size=size).sort_by("row")[0].fill_cache_()


LISTS = {
    "int32": lambda edges, size: edges.int(),
    "EdgeIndex": lambda edges, size: EdgeIndex(edges.contiguous(), sparse_size=size),
    "EdgeIndex without a size": lambda edges, size: EdgeIndex(edges.contiguous()),
    "EdgeIndex by target": lambda edges, size: EdgeIndex(
        edges.contiguous(), sparse_size=size, sort_order="col"
    ).fill_cache_(),
    "EdgeIndex by source": lambda edges, size: by_source(edges.contiguous(), size),
}
MATRICES = {
    "coo": lambda *arguments: coo(*arguments).coalesce(),
    "csr": lambda *arguments: coo(*arguments).to_sparse_csr(),
    "csc": lambda *arguments: coo(*arguments).to_sparse_csc(),
}
KINDS = {**LISTS, **MATRICES, "int32 csr": narrow_csr, "SparseTensor": sparse_tensor}
SPARSE_TENSOR = pytest.param("SparseTensor", marks=needs_torch_sparse)
each_kind = pytest.mark.parametrize("kind", [*list(KINDS)[:-1], SPARSE_TENSOR])
each_matrix = pytest.mark.parametrize("kind", [*MATRICES, SPARSE_TENSOR])


@each_kind
@pytest.mark.parametrize("aggr", ["mean", "add", "max", "min", ["mean", "max"], "std"], ids=str)
def test_every_adjacency_gives_what_pyg_gives_for_its_edges(kind, aggr):
    if aggr == "std" and kind in ("csc", "int32", "int32 csr"):
        kind = "csr"  # PyG's propagate takes none of these
    (x, edge_index), target = simple_graph(12, 7), torch.randn(7, 3, dtype=F64)
    (ours, theirs), adjacency = layers((5, 3), 4, aggr), KINDS[kind](edge_index, (12, 7))
    for nodes in [(x, target), (x, None)][: 1 if kind == "EdgeIndex without a size" else 2]:
        with takes(PROPAGATE if aggr == "std" else FUSED):
            got = ours(nodes, adjacency, (12, 7))
        expected = theirs(nodes, edge_index, (12, 7))
        assert_same(got, expected, [x, *ours.parameters()], [x, *theirs.parameters()])


@each_kind
@each_variant
def test_every_variant_takes_every_adjacency_on_both_paths(kind, variant):
    x, edge_index = simple_graph()
    adjacency, conv = KINDS[kind](edge_index, (12, 12)), layer(variant, 5, 4).eval()
    net = ext.GraphSAGE(5, 6, 2, 4, variant=variant).double().eval()
    for module, path in [(conv, FUSED), (hooked(conv), PROPAGATE), (net, FUSED)]:
        with takes(path):
            got = module(x, adjacency)
        assert_same(got, module(x, edge_index), [x, *module.parameters()])


@each_matrix
@pytest.mark.parametrize("aggr", ["mean", "sum", "max", "min"])
def test_values_weigh_the_messages_where_they_do_in_pyg(kind, aggr):
    x, edge_index = simple_graph()
    adjacency = KINDS[kind](edge_index, (12, 12), torch.randn(edge_index.size(1), dtype=F64))
    ours, theirs = layers(5, 4, aggr)
    assert_as_pyg((ours, theirs), FUSED, x, adjacency, inputs=[x])
    assert_as_pyg((hooked(ours), theirs), PROPAGATE, x, adjacency, inputs=[x])
    assert_as_pyg(models(5, 6, 2, aggr=aggr), FUSED, x, adjacency, inputs=[x])


@pytest.mark.parametrize("kind", ["coo", "csr", SPARSE_TENSOR])
def test_values_are_ignored_where_pyg_ignores_them(kind):
    x, edge_index = simple_graph()
    adjacency = KINDS[kind](edge_index, (12, 12), torch.randn(edge_index.size(1), dtype=F64))
    assert_as_pyg(layers(5, 4, ["mean", "max"]), FUSED, x, adjacency, inputs=[x])
    pair = layers(5, 4)
    for conv in pair:
        conv.fuse = False
    assert_as_pyg(pair, FUSED, x, adjacency, inputs=[x])


@pytest.mark.parametrize("kind", ["coo", SPARSE_TENSOR])
def test_values_may_be_edge_features_that_the_layer_ignores(kind):
    x, edge_index = simple_graph()
    adjacency = KINDS[kind](edge_index, (12, 12), torch.randn(edge_index.size(1), 3, dtype=F64))
    pair = layers(5, 4, ["mean", "max"])
    torch.testing.assert_close(pair[0](x, adjacency), pair[1](x, adjacency))


@pytest.mark.parametrize("kind", MATRICES)
@each_variant
def test_values_get_the_gradient_of_edge_weights(kind, variant):
    x, edge_index = simple_graph()
    weight = torch.randn(edge_index.size(1), dtype=F64, requires_grad=True)
    conv = layer(variant, 5, 4).eval()
    for module in (conv, hooked(conv)):
        got = module(x, KINDS[kind](edge_index, (12, 12), weight))
        assert_same(got, conv(x, edge_index, edge_weight=weight), [x, weight])


def test_repeated_entries_of_a_coo_matrix_are_one_edge_as_in_pyg():
    x, edge_index = simple_graph()
    repeated = torch.cat([edge_index, edge_index[:, :9]], dim=1)
    assert_as_pyg(layers(5, 4), FUSED, x, coo(repeated, (12, 12)), inputs=[x])


@each_kind
@pytest.mark.parametrize("aggr", ["mean", "max"])
def test_adjacency_without_edges_aggregates_to_zero(kind, aggr):
    (x, edge_index), conv = simple_graph(), layers(5, 4, aggr)[0]
    expected = conv.lin_l.bias + conv.lin_r(x)
    assert_same(conv(x, KINDS[kind](edge_index[:, :0], (12, 12))), expected, [x])


@pytest.mark.parametrize("kind", LISTS)
@each_variant
def test_every_edge_list_takes_weights_on_both_paths(kind, variant):
    x, edge_index = simple_graph()
    edges, conv = KINDS[kind](edge_index, (12, 12)), layer(variant, 5, 4).eval()
    weight, plain = torch.rand(edge_index.size(1), dtype=F64), torch.tensor(edges.tolist())
    for module in (conv, hooked(conv)):
        expected = conv(x, plain, edge_weight=weight)
        assert_same(module(x, edges, edge_weight=weight), expected, [x])


@pytest.mark.parametrize("kind", ["EdgeIndex", "EdgeIndex by source"])
def test_reversed_flow_over_an_edge_index_is_fused(kind):
    x, edge_index = simple_graph()
    pair = layers(5, 4, flow="target_to_source")
    assert_as_pyg(pair, FUSED, x, KINDS[kind](edge_index, (12, 12)), inputs=[x])


def test_edges_changed_in_place_are_read_again():
    (x, edge_index), pair = simple_graph(), layers(5, 4)
    assert_as_pyg(pair, FUSED, x, edge_index)
    edge_index.numpy()[0] = 3  # leaves no mark on the tensor
    assert_as_pyg(pair, FUSED, x, edge_index)


def test_false_claim_of_order_does_no_harm():
    (x, edge_index), conv = simple_graph(), layers(5, 4)[0]
    shuffled = edge_index[:, torch.randperm(edge_index.size(1))]
    torch.testing.assert_close(conv(x, EdgeIndex(shuffled, sort_order="col")), conv(x, edge_index))


@each_matrix
def test_bad_use_of_a_matrix_is_named_on_both_paths(kind):
    x, edge_index = simple_graph()
    adjacency, conv = KINDS[kind](edge_index, (12, 12)), layers(5, 4)[0]
    for module in (conv, hooked(conv)):
        with pytest.raises(ValueError, match="edge_weight goes with an edge_index"):
            module(x, adjacency, edge_weight=torch.ones(edge_index.size(1)))
        with pytest.raises(ValueError, match=r"11 rows, but .* expects 12"):
            module(x[:11], adjacency)
        with pytest.raises(ValueError, match=r"11 rows, but .* expects 12"):
            module((x, x[:11]), adjacency)
    with pytest.raises(ValueError, match="target_to_source"):
        layers(5, 4, flow="target_to_source")[0](x, adjacency)


@pytest.mark.parametrize("aggr", ["mean", "std"])
def test_index_outside_a_matrix_is_named_on_both_paths(aggr):
    parts = torch.tensor([0, 1, 2]), torch.tensor([0, 9]), torch.ones(2)
    with pytest.raises(IndexError, match="is 9, but that axis has 2"):
        ext.SAGEConv(1, 1, aggr)(torch.ones(2, 1), torch.sparse_csr_tensor(*parts, (2, 2)))
