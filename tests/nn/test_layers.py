import pytest
import torch
import torch_geometric.nn
from torch.utils._python_dispatch import TorchDispatchMode

import pyg_sage_ext as ext
from pyg_sage_ext.kernels.numba import aggregation
from pyg_sage_ext.ops import dense
from tests.nn.common import F64, KERNEL_VARIANTS, assert_same, by_formula, layer, random_graph

G_X, G_EDGES = torch.tensor([[1.0], [3.0], [10.0]]), torch.tensor([[0, 1], [2, 2]])


@pytest.fixture(autouse=True)
def _fuse_small_outputs(monkeypatch):
    monkeypatch.setattr(dense, "_FEW", 0)


def through_propagate(conv):
    conv.register_message_forward_hook(lambda *_: None)
    return conv


def bare(variant, device="cpu", **options):
    """Neighbour weight 1, no self term and no bias."""
    options |= {} if variant == "gcn" else {"root_weight": False}
    conv = layer(variant, 1, 1, bias=False, **options).float().to(device)
    torch.nn.init.ones_(conv.lin_l.weight)
    return conv


@pytest.mark.parametrize("variant", KERNEL_VARIANTS)
@pytest.mark.parametrize("widths", [(3, 20), (20, 3)], ids=["aggregate first", "project first"])
def test_layer_follows_its_formula(backend, device, variant, widths):
    x, edge_index = (part.to(device) for part in random_graph(width=widths[0]))
    weight = torch.rand(40, dtype=F64, device=device, requires_grad=True)
    conv = layer(variant, *widths, act="relu", normalize=True).to(device)
    x.requires_grad_()
    expected = by_formula(variant, conv, x, x, edge_index, weight)
    assert_same(conv(x, edge_index, None, weight), expected, [x, weight, *conv.parameters()])


@pytest.mark.parametrize("variant", KERNEL_VARIANTS)
@pytest.mark.parametrize("path", [lambda conv: conv, through_propagate], ids=["fused", "hooked"])
@pytest.mark.parametrize("act", [None, "tanh"])
@pytest.mark.parametrize("weighted", [False, True])
def test_bipartite_layer_follows_its_formula(variant, path, act, weighted):
    source = torch.randn(9, 5, dtype=F64, requires_grad=True)
    target = torch.randn(4, 5, dtype=F64, requires_grad=True)
    edge_index = torch.stack([torch.randint(9, (20,)), torch.randint(3, (20,))])
    weight = torch.randn(20, dtype=F64) if weighted else None
    conv = path(layer(variant, (5, 5), 4, act=act, normalize=act is None))
    expected = by_formula(variant, conv, source, target, edge_index, weight)
    got = conv((source, target), edge_index, edge_weight=weight)
    assert_same(got, expected, [source, target, *conv.parameters()])


@pytest.mark.parametrize("aggr", ["mean", "sum", "max", "min", ["mean", "max"], "std"])
@pytest.mark.parametrize("options", [{}, {"normalize": True, "project": True, "bias": False}])
def test_sage_conv_has_the_weights_and_numbers_of_pygs(aggr, options):
    layers = []
    for kind in (ext.SAGEConv, torch_geometric.nn.SAGEConv):
        torch.manual_seed(3)
        layers.append(kind(5, 7, aggr, **options).double())
    ours, theirs = layers
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict(), rtol=0, atol=0)
    x, edge_index = random_graph()
    x.requires_grad_()
    outs = [conv(x, edge_index) for conv in layers]
    assert_same(*outs, [x, *ours.parameters()], [x, *theirs.parameters()])


@pytest.mark.parametrize("variant", KERNEL_VARIANTS)
@pytest.mark.parametrize("layout", [torch.sparse_csr, torch.sparse_coo])
def test_sparse_features_give_what_their_dense_copy_gives(variant, layout):
    x, edge_index = random_graph(width=30)
    x, conv = x * (torch.rand_like(x) < 0.2), layer(variant, 30, 4)
    sparse = x.to_sparse(layout=layout)
    assert_same(conv(sparse, edge_index), conv(x, edge_index), conv.parameters())
    pair = (sparse, x[:11].to_sparse(layout=layout))
    assert_same(conv(pair, edge_index), conv((x, x[:11]), edge_index), conv.parameters())


def worked_example(last, device):
    rows = [[0.2, 0.1, 0.2, 0.3], [0.3, 0.8, 0.3, 0.4], [0.7, 0.9, 0.6, 0.9], last]
    return torch.tensor(rows, device=device), torch.tensor([[1, 2, 3], [0, 0, 0]], device=device)


def test_worked_example_of_the_mean(backend, device):
    conv = ext.SAGEConv(4, 2, normalize=True, bias=False, act="relu")
    model = ext.GraphSAGE(4, 2, 1, recipe="paper", bias=False)
    weights = {
        "lin_r.weight": torch.tensor([[1.0, 0, 0, 0], [0, 1, 0, 1]]),
        "lin_l.weight": torch.tensor([[1.0, 0, 1, 0], [0, 0, 1, 0]]),
    }
    conv.load_state_dict(weights)
    model.convs[0].load_state_dict(weights)
    for module in (conv, model):
        out = module.to(device)(*worked_example([0.8, 0.4, 0.3, 0.2], device))
        assert out[0].tolist() == pytest.approx([0.83205029, 0.55470020], abs=1e-6)


@pytest.mark.parametrize(
    ("variant", "expected"),
    [("meanpool", [1.262667, 0.077667, 0.235667]), ("maxpool", [1.514, 0.149, 0.628])],
)
def test_worked_example_of_the_pools(backend, device, variant, expected):
    conv = layer(variant, 4, 3, pool_channels=3, root_weight=False, bias=False).float()
    pool = [[0.17, 0.4, -0.14, 0.51], [0.75, -0.04, 0.67, -0.18], [0.53, -0.04, 0.4, 0.77]]
    weights = {"lin.weight": torch.tensor(pool), "lin.bias": torch.tensor([0.66, -0.58, -0.64])}
    conv.load_state_dict({**weights, "lin_l.weight": torch.eye(3)})
    out = conv.to(device)(*worked_example([0.8, 0.4, 0.2, 0.3], device))
    assert out[0].tolist() == pytest.approx(expected, abs=1e-6)


def test_values_worked_by_hand(backend, device):
    x, edges = G_X.to(device, copy=True).requires_grad_(), G_EDGES.to(device)
    assert bare("gcn", device)(x, edges)[2].item() == pytest.approx(14 / 3)
    for variant, expected in [("maxpool", 1), ("meanpool", 0.5)]:
        conv = bare(variant, device)
        torch.nn.init.constant_(conv.lin.weight, -1)
        torch.nn.init.constant_(conv.lin.bias, 2)
        assert conv(x, edges)[2].item() == expected
    conv = bare("mean", device)
    assert conv(x, edges, edge_weight=torch.tensor([1, 3], device=device))[2].item() == 5
    (grad,) = torch.autograd.grad(conv(x, edges).square().sum(), x, create_graph=True)
    assert grad.view(-1).tolist() == [2, 2, 0]
    assert torch.autograd.grad(grad.sum(), x)[0].view(-1).tolist() == [1, 1, 0]


@pytest.mark.parametrize("path", [lambda conv: conv, through_propagate], ids=["fused", "hooked"])
def test_first_edge_takes_the_whole_gradient_of_a_tie(backend, device, path):
    conv = path(bare("mean", device, aggr="max"))
    for values in ([2.0, 2.0], [0.0, -1.0]):
        x = torch.tensor([*values, 0], device=device).unsqueeze(1).requires_grad_()
        conv(x, G_EDGES.to(device))[2].backward()
        assert x.grad.view(-1).tolist() == [1, 0, 0]
    x = torch.tensor([[torch.nan], [1], [0]], device=device)
    assert conv(x, G_EDGES.to(device))[2].isnan()


@pytest.mark.parametrize("variant", KERNEL_VARIANTS)
def test_without_edges_the_aggregate_is_zero(backend, device, variant):
    out = bare(variant, device)(G_X.to(device), G_EDGES[:, :0].to(device))
    assert torch.equal(out.cpu(), G_X if variant == "gcn" else torch.zeros(3, 1))


def test_activation_comes_before_the_norm(backend, device):
    conv = ext.SAGEConv(1, 2, normalize=True, root_weight=False, act="relu").to(device)
    conv.load_state_dict({"lin_l.weight": torch.zeros(2, 1), "lin_l.bias": torch.tensor([3, -4])})
    assert conv(G_X.to(device), G_EDGES.to(device))[2].tolist() == pytest.approx([1, 0])


@pytest.mark.parametrize("variant", KERNEL_VARIANTS)
def test_lazy_layer_takes_its_width_from_input_or_state(variant):
    x, edge_index = random_graph()
    conv, other = layer(variant, -1, 3), layer(variant, -1, 3)
    first = conv(x, edge_index)
    other.load_state_dict(conv.state_dict())
    for out in (conv(x, edge_index), other(x, edge_index)):
        torch.testing.assert_close(out, first)
    torch.testing.assert_close(first, by_formula(variant, conv, x, x, edge_index))


@pytest.mark.parametrize("variant", KERNEL_VARIANTS)
@pytest.mark.parametrize("normalize", [False, True])
def test_output_may_be_changed_in_place(variant, normalize):
    x, edge_index = random_graph(width=20)
    conv = layer(variant, 20, 3, normalize=normalize)
    assert_same(conv(x, edge_index).relu_(), conv(x, edge_index).relu(), conv.parameters())


@pytest.mark.parametrize("variant", KERNEL_VARIANTS)
def test_no_tensor_of_edges_by_width_is_made(variant, monkeypatch):
    sizes, plain_empty = [], aggregation.empty

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, arguments=(), options=None):
            out = function(*arguments, **(options or {}))
            sizes.append(out.numel() if isinstance(out, torch.Tensor) else 0)
            return out

    def empty(shape, dtype):
        sizes.append(torch.Size(shape).numel())
        return plain_empty(shape, dtype)

    monkeypatch.setattr(aggregation, "empty", empty)
    x, edge_index = torch.randn(1000, 512, requires_grad=True), torch.randint(1000, (2, 200_000))
    with Watch():
        layer(variant, 512, 16).float()(x, edge_index).sum().backward()
    assert x.grad.any() and max(sizes) < 200_000 * 16


def test_isomorphic_graphs_get_the_same_embeddings():
    x, edge_index = random_graph()
    order, conv = torch.randperm(12), layer("mean", 5, 6, aggr="sum")
    renamed = conv(x[order], order.argsort()[edge_index][:, torch.randperm(40)])
    torch.testing.assert_close(renamed, conv(x, edge_index)[order])


@pytest.mark.parametrize("path", [lambda conv: conv, through_propagate], ids=["fused", "hooked"])
@pytest.mark.parametrize(
    ("edge_index", "error", "message"),
    [
        ([[0, 3], [1, 1]], IndexError, r"edge_index\[0, 1\] is 3, but x has 3 rows"),
        ([[0, 1], [-1, 1]], IndexError, r"edge_index\[1, 0\] is -1"),
        ([[0, 10**15], [1, 1]], IndexError, "is 1000000000000000"),
        ([[0.0, 1.0], [1.0, 1.0]], ValueError, "integer type"),
        ([[0, 1], [1, 1], [2, 2]], ValueError, r"shape \[2, edges\]"),
    ],
)
def test_bad_edges_are_named(path, edge_index, error, message):
    with pytest.raises(error, match=message):
        path(ext.SAGEConv(1, 2))(G_X, torch.tensor(edge_index))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: ext.SAGEConv(4, 2)(G_X, G_EDGES), "1 columns, but the layer takes 4"),
        (lambda: ext.MaxPoolSAGEConv(4, 2)(G_X, G_EDGES), "1 columns, but the layer takes 4"),
        (lambda: ext.SAGEConv(1, 2)(G_X, G_EDGES.to("meta")), "on meta, but x is on cpu"),
        (lambda: ext.SAGEConv(1, 2).to("meta")(G_X, G_EDGES), "the layer is on meta"),
        (lambda: ext.SAGEConv(1, 2)(G_X, G_EDGES, (4, 3)), "3 rows, but .* expects 4"),
        (lambda: ext.SAGEConv(1, 2)(G_X, G_EDGES, None, torch.ones(3)), "has 2 edges"),
        (lambda: ext.GCNSAGEConv(1, 2)((G_X, None), G_EDGES), "needs targets' features"),
        (lambda: ext.SAGEConv(1, 2)(G_X, G_EDGES, torch.ones(2)), "Write edge_weight="),
        (lambda: ext.GraphSAGE(1, 2, 2)(None, G_EDGES), "x must be a tensor, .* is NoneType"),
        (lambda: ext.SAGEConv(1, 2)(G_X.numpy(), G_EDGES), "x must be a tensor, .* is ndarray"),
        (lambda: ext.SAGEConv(1, 2)((None, G_X), G_EDGES), "'NoneType', 'Tensor'"),
        (lambda: ext.SAGEConv(1, 2)(G_X[:, 0], G_EDGES), r"has shape \[3\]"),
        (lambda: ext.GCNSAGEConv((1, 2), 2), "of width 1, not 2"),
        (lambda: ext.MeanPoolSAGEConv(1, 2, pool_channels=0), "at least 1"),
    ],
)
def test_bad_arguments_are_named(call, message):
    with pytest.raises(ValueError, match=message):
        call()
