import pytest
import torch
from torch import func
from torch.autograd import forward_ad
from torch.utils.checkpoint import checkpoint
from torch_geometric.data import Data

import pyg_sage_ext as ext
from tests.dropin.common import (
    FUSED,
    PROPAGATE,
    each_variant,
    hooked,
    layers,
    models,
    simple_graph,
    takes,
)
from tests.nn.common import F64, assert_same, layer


def weighted_problem(variant, width=3):
    """A smooth function of features and edge weights, and a point to evaluate it at."""
    x, edge_index = simple_graph(6, 6, 4)
    conv = layer(variant, 4, width, normalize=True).eval()
    weight = torch.rand(edge_index.size(1), dtype=F64, requires_grad=True)
    return lambda x, weight: conv(x, edge_index, edge_weight=weight), (x, weight)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("is_narrow", [False, True], ids=["float32 x", "narrow x"])
@pytest.mark.parametrize(
    "options",
    [{}, {"normalize": True}, {"project": True}, {"aggr": ["sum", "max"]}, {"aggr": "std"}],
    ids=str,
)
@pytest.mark.parametrize("width", [2, 16], ids=["project first", "aggregate first"])
def test_autocast_gives_pygs_dtypes_and_values(dtype, is_narrow, options, width):
    x, edge_index = simple_graph(width=8)
    x, results = x.detach().to(dtype if is_narrow else torch.float32).requires_grad_(), []
    grad = torch.randn(12, width)
    for conv in layers(8, width, **options):
        with torch.autocast("cpu", dtype):
            out = conv.float()(x, edge_index)
        results.append([out, *torch.autograd.grad(out, [x, *conv.parameters()], grad)])
    for got, expected in zip(*results, strict=True):
        assert got.dtype == expected.dtype
        assert (got - expected).float().norm() < 8 * torch.finfo(
            dtype
        ).eps * expected.float().norm()


@each_variant
@pytest.mark.parametrize("backward_inside", [False, True])
def test_every_variant_trains_under_autocast(variant, backward_inside):
    (x, edge_index), net = simple_graph(), ext.GraphSAGE(5, 8, 2, 3, variant=variant).eval()
    x, weight = x.detach().float(), torch.rand(edge_index.size(1))
    batch, conv = Data(x, edge_index, edge_weight=weight, batch_size=12), hooked(net.convs[0])
    calls = [
        (lambda: net(x, edge_index, weight), FUSED),
        (lambda: net.forward_batch(batch), FUSED),
        (lambda: conv(x, edge_index, edge_weight=weight), PROPAGATE),
    ]
    for call, path in calls:
        with takes(path), torch.autocast("cpu", torch.bfloat16):
            out = call()
        assert out.dtype == torch.bfloat16
        torch.testing.assert_close(out.float(), call(), rtol=0, atol=0.03)
        with torch.autocast("cpu", torch.bfloat16, enabled=backward_inside):
            out.sum().backward()
    for parameter in [*net.parameters(), *conv.parameters()]:
        assert parameter.grad.dtype == torch.float32 and parameter.grad.isfinite().all()


@each_variant
@pytest.mark.parametrize("width", [2, 7])
def test_second_derivatives_are_right_on_the_fused_path(variant, width):
    function, point = weighted_problem(variant, width)
    with takes(FUSED):
        assert torch.autograd.gradgradcheck(function, point, fast_mode=True)


@pytest.mark.parametrize("options", [{}, {"aggr": "max"}, {"project": True, "normalize": True}])
def test_gradient_penalty_trains_as_in_pyg(both_kernels, options):
    (x, edge_index), pair, penalties = simple_graph(), models(5, 6, 2, **options), []
    for net in pair:
        (grad,) = torch.autograd.grad(net(x, edge_index).sin().sum(), x, create_graph=True)
        penalties.append(grad.square().sum())
    assert_same(*penalties, *([x, *net.parameters()] for net in pair))


@each_variant
def test_forward_mode_agrees_with_reverse_mode(variant):
    function, point = weighted_problem(variant)
    tangents = tuple(torch.randn_like(part) for part in point)
    _, expected = torch.autograd.functional.jvp(function, point, tangents)
    with takes(PROPAGATE), forward_ad.dual_level():
        out = function(*map(forward_ad.make_dual, point, tangents))
        torch.testing.assert_close(forward_ad.unpack_dual(out).tangent, expected)
    torch.testing.assert_close(func.jvp(function, point, tangents)[1], expected)


@each_variant
def test_func_transforms_agree_with_autograd(variant):
    function, (x, weight) = weighted_problem(variant)
    jacobians = torch.autograd.functional.jacobian(function, (x, weight))
    for transform in (func.jacrev, func.jacfwd):
        with takes(PROPAGATE):
            torch.testing.assert_close(transform(function, (0, 1))(x, weight), jacobians)

    def loss(x):
        return function(x, weight).sin().sum()

    torch.testing.assert_close(func.hessian(loss)(x), torch.autograd.functional.hessian(loss, x))
    weights = torch.stack([weight, 1 - weight])
    expected = torch.stack([function(x, one) for one in weights])
    torch.testing.assert_close(func.vmap(function, (None, 0))(x, weights), expected)


@each_variant
def test_backward_of_a_fused_call_can_be_vectorised(variant):
    function, point = weighted_problem(variant)
    expected = torch.autograd.functional.jacobian(function, point)
    with takes(FUSED):
        got = torch.autograd.functional.jacobian(function, point, vectorize=True)
    torch.testing.assert_close(got, expected)
    out, rows = function(*point), torch.eye(18, dtype=F64).view(18, 6, 3)
    got = func.vmap(lambda row: torch.autograd.grad(out, point, row, retain_graph=True))(rows)
    torch.testing.assert_close(got, tuple(part.flatten(0, 1) for part in expected))

    def loss(x, weight):
        return function(x, weight).sin().sum()

    hessians = (torch.autograd.functional.hessian(loss, point, vectorize=v) for v in (True, False))
    torch.testing.assert_close(*hessians)


@pytest.mark.parametrize("aggr", ["mean", "max"])
def test_vectorised_hessian_is_pygs(both_kernels, aggr):
    x, edge_index = simple_graph(6, 6, 3)
    hessians = [
        torch.autograd.functional.hessian(
            lambda x, net=net: net(x, edge_index).sin().sum(), x, vectorize=True
        )
        for net in models(3, 4, 2, aggr=aggr)
    ]
    torch.testing.assert_close(*hessians)


@pytest.mark.parametrize("aggr", ["mean", "max"])
def test_per_sample_gradients_and_ensembles_are_pygs(aggr):
    (_, edge_index), xs, results = simple_graph(), torch.randn(3, 12, 5, dtype=F64), []
    for net in models(5, 6, 2, aggr=aggr):

        def loss(weights, x, net=net):
            return func.functional_call(net, weights, (x, edge_index)).square().sum()

        weights = dict(net.named_parameters())
        many = {name: torch.stack([weight, -weight]) for name, weight in weights.items()}
        per_sample = func.vmap(func.grad(loss), (None, 0))(weights, xs)
        results.append((per_sample, func.vmap(loss, (0, None))(many, xs[0])))
    torch.testing.assert_close(*results)


def test_graphs_may_be_mapped_over():
    x, edges, conv = simple_graph()[0], torch.randint(12, (3, 2, 20)), layer("maxpool", 5, 4)
    expected = torch.stack([conv(x, one) for one in edges])
    torch.testing.assert_close(func.vmap(conv, (None, 0))(x, edges), expected)


def test_functional_call_alone_stays_fused():
    (x, edge_index), (ours, theirs) = simple_graph(), models(5, 6, 2)
    weights = {name: 2 * weight for name, weight in ours.named_parameters()}
    with takes(FUSED):
        got = func.functional_call(ours, weights, (x, edge_index))
    assert_same(got, func.functional_call(theirs, weights, (x, edge_index)), weights.values())


@each_variant
@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("width", [5, -1])
def test_checkpointing_gives_the_same_gradients(variant, reentrant, width):
    (x, edge_index), grads = simple_graph(), []
    net = ext.GraphSAGE(width, 4, 2, dropout=0.5 if width > 0 else 0, variant=variant).double()
    net.train(width > 0)  # initialising draws numbers, which a second run does not
    for call in (lambda f, x: checkpoint(f, x, use_reentrant=reentrant), lambda f, x: f(x)):
        for run in (net, lambda *graph: net.forward_batch(Data(*graph, batch_size=4))):
            torch.manual_seed(6)
            with takes(FUSED):
                call(lambda x, run=run: run(x, edge_index), x).square().sum().backward()
            grads.append([part.grad for part in (x, *net.parameters())])
            net.zero_grad()
            x.grad = None
    torch.testing.assert_close(grads[:2], grads[2:], rtol=0, atol=0)


@each_variant
def test_inference_mode_gives_the_same_bits_and_leaves_nothing_behind(variant):
    (x, edge_index), net = simple_graph(), ext.GraphSAGE(5, 6, 2, variant=variant).double().eval()
    with takes(FUSED), torch.inference_mode():
        made_inside = edge_index.clone()
        got = net(x.clone(), made_inside)
        seeds = net.forward_batch(Data(x.clone(), made_inside, batch_size=3))
    expected = net(x, edge_index)
    expected.sum().backward()
    assert torch.equal(got, expected) and x.grad.any()
    torch.testing.assert_close(seeds, expected[:3])


def test_edges_changed_before_backward_give_the_right_gradient_or_pygs_error(both_kernels):
    (x, edge_index), conv = simple_graph(), layer("mean", 5, 4)
    got, expected = conv(x, edge_index), conv(x, edge_index.clone())
    edge_index.fill_(10**9)
    if both_kernels == "sorted":
        assert_same(got, expected, [x])
    else:
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            got.sum().backward()
