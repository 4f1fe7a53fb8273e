"""The fused pools over edge features, against torch's own operations in float64."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from pyg_sage_ext import use_backend
from pyg_sage_ext.kernels import scatter
from pyg_sage_ext.ops.adjacency import Adjacency
from pyg_sage_ext.ops.pool import pool_rows
from tests.conftest import BACKENDS
from tests.kernels.conftest import threads  # noqa: F401

F64 = torch.float64
fused = pytest.mark.parametrize(
    "backend", [name for name in ("numba", "triton") if name in BACKENDS], indirect=True
)


def problem(degrees, width, depth, device="cpu", dtype=F64, sources=6):
    """The pointers and sources, and then h, edge_attr, matrix and weight."""
    rowptr = torch.tensor([0, *degrees], device=device).cumsum(0)
    edges = int(rowptr[-1])
    col = torch.randint(sources - 1, (edges,), dtype=torch.int32, device=device)
    shapes = (sources, width), (edges, depth), (width, depth), (edges,)
    return (rowptr, col), [
        torch.randn(shape).to(device, dtype).requires_grad_() for shape in shapes
    ]


def pooled(edges, reduce, h, edge_attr, matrix, weight=None):
    return pool_rows(h, edge_attr, matrix, Adjacency(*edges, h.size(-2), weight), reduce)


def oracle(edges, reduce, h, edge_attr, matrix, weight=None):
    rowptr, col = edges
    messages = (h.double()[col] + edge_attr.double() @ matrix.double().t()).relu()
    messages = messages if weight is None else messages * weight[:, None]
    target = scatter.owners(rowptr, len(col))
    return scatter.reduce_messages(messages, target, len(rowptr) - 1, reduce).to(h.dtype)


def check(edges, reduce, inputs, **tolerances):
    got, expected = pooled(edges, reduce, *inputs), oracle(edges, reduce, *inputs)
    grad = torch.randn_like(expected.t()).t()
    got, expected = ([out, *torch.autograd.grad(out, inputs, grad)] for out in (got, expected))
    torch.testing.assert_close(got, expected, **tolerances)


@fused
@pytest.mark.parametrize(
    ("reduce", "weighted"), [("mean", False), ("sum", True), ("max", False), ("min", True)]
)
def test_result_and_gradients_match_the_oracle(reduce, weighted, backend, device):
    edges, inputs = problem([0, 3, 1, 0, 7, 9, 0], 11, 3, device)
    check(edges, reduce, inputs if weighted else inputs[:3])


@pytest.mark.parametrize("width", [1, 7, 8, 16, 19, 32, 70])
@pytest.mark.parametrize("depth", [1, 4, 19])
def test_any_widths_over_several_slabs(width, depth):
    edges, inputs = problem([2500, 0, *range(70)], width, depth, sources=90)
    check(edges, "mean", inputs[:3])


@pytest.mark.skipif("triton" not in BACKENDS, reason="needs Triton")
@pytest.mark.parametrize("backend", ["triton"], indirect=True)
@pytest.mark.parametrize("reduce", ["mean", "max"])
def test_triton_splits_hubs_slabs_and_wide_features(reduce, backend, device, monkeypatch):
    from pyg_sage_ext.kernels.triton import pool, tiles

    for key, tile in tiles.TILES.items():
        monkeypatch.setitem(tiles.TILES, key, tile._replace(chunk=4))
    monkeypatch.setattr(pool, "_SLAB_EDGES", 16)
    edges, inputs = problem(
        [2, 0, 13, 5], *((3, 17) if reduce == "max" else (35, 2)), device, sources=3
    )
    check(edges, reduce, inputs)


@pytest.mark.skipif("triton" not in BACKENDS, reason="needs Triton")
@pytest.mark.parametrize("backend", ["triton"], indirect=True)
def test_triton_ignores_unused_room(backend, device):
    (rowptr, col), inputs = problem([3, 0, 2, 4], 4, 2, device)
    col[5:], inputs[1].data[5:] = len(inputs[0]) - 1, torch.nan
    got = pooled((rowptr[:-1], col), "mean", *inputs)
    used = [inputs[0], inputs[1][:5], inputs[2], inputs[3][:5]]
    expected = oracle((rowptr[:-1], col[:5]), "mean", *used)
    grads = ([out, *torch.autograd.grad(out.sum(), inputs)] for out in (got, expected))
    torch.testing.assert_close(*grads)


@fused
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_narrower_floats_are_summed_in_float32(dtype, backend, device):
    edges, inputs = problem([4, 0, 8], 8, 2, device, dtype)
    exact = [each.mul(2).round().detach().requires_grad_() for each in inputs[:3]]
    check(edges, "mean", exact, **({} if dtype == torch.float32 else {"atol": 0.02, "rtol": 0.02}))


@fused
@pytest.mark.parametrize("degrees", [[], [0, 0]])
def test_no_edges_give_zeros(degrees, backend, device):
    edges, inputs = problem(degrees, 3, 2, device)
    check(edges, "mean", inputs[:3])


@fused
@pytest.mark.parametrize("reduce", ["mean", "max"])
def test_nan_in_an_edge_reaches_its_target_alone(reduce, backend, device):
    edges, inputs = problem([2, 3, 2], 3, 2, device)
    inputs[1].data[3, 1] = torch.nan
    assert pooled(edges, reduce, *inputs[:3]).isnan().sum(1).tolist() == [0, 3, 0]


@pytest.mark.parametrize("reduce", ["mean", "max"])
def test_second_and_mapped_derivatives(reduce):
    edges, inputs = problem([2, 0, 3], 3, 2)
    function = lambda *given: pooled(edges, reduce, *given)  # noqa: E731
    assert torch.autograd.gradgradcheck(function, inputs, fast_mode=True)
    jacobians = [
        torch.autograd.functional.jacobian(function, tuple(inputs), vectorize=mapped)
        for mapped in (False, True)
    ]
    torch.testing.assert_close(*jacobians)


def test_bits_do_not_depend_on_the_threads(threads):  # noqa: F811
    edges, inputs = problem([40] * 2000, 35, 3, sources=300)
    results = []
    for count in 1, 3:
        threads(count)
        out = pooled(edges, "mean", *inputs[:3])
        results.append([out, *torch.autograd.grad(out, inputs[:3], out)])
    torch.testing.assert_close(*results, rtol=0, atol=0)


class Largest(TorchDispatchMode):
    size = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        out = function(*args, **(kwargs or {}))
        sizes = [each.numel() for each in tree_leaves(out) if isinstance(each, torch.Tensor)]
        self.size = max([self.size, *sizes])
        return out


@pytest.mark.parametrize(("name", "is_held"), [("numba", False), ("scatter", True)])
def test_no_tensor_of_edges_by_channels(name, is_held):
    edges, inputs = problem([100] * 4, 35, 3)
    with use_backend(name), Largest() as largest:
        pooled(edges, "mean", *inputs[:3]).sum().backward()
    assert (largest.size >= 400 * 35) == is_held
