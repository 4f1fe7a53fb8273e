"""What only the Numba backend has: its own products and conversions, and unsorted edges."""

import pytest
import torch

from pyg_sage_ext import aggregate, use_backend
from pyg_sage_ext.kernels.interface import KeyedTail
from pyg_sage_ext.kernels.numba import gemm, launchers, outer_sums, products
from pyg_sage_ext.ops.edge_list import EdgeList


def test_every_float16_is_widened_and_narrowed_exactly():
    """Also in software, which CI's run on a generic processor reaches."""
    halves = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(torch.float16).view(-1, 64)
    launchers.finish(halves, None, KeyedTail(), out=(wide := torch.empty(halves.shape)))
    torch.testing.assert_close(wide, halves.float(), rtol=0, atol=0, equal_nan=True)
    ties = (wide + wide.roll(1)) / 2
    wide = torch.cat(
        [wide, ties, ties * (1 + 2**-23), ties * (1 - 2**-23), wide * 1.0003, wide * 9]
    )
    launchers.finish(wide, None, KeyedTail(), out=(narrow := torch.empty_like(wide).half()))
    torch.testing.assert_close(narrow, wide.half(), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("count", [1, 2])
@pytest.mark.parametrize(("height", "width"), [(64, 100), (128, 128), (139, 200), (256, 333)])
def test_weight_gradient_that_skips_zeros_is_the_product(threads, count, height, width):
    threads(count)
    # Whole numbers make the product exact in any order.
    grad = torch.randint(-9, 9, (2500, height)) * (torch.rand(2500, height) < 0.25).float()
    grad[:200, 0], grad[:, 1], grad[77, 2] = 1, 0, torch.nan
    x = torch.randint(-9, 9, (2500, width)).float()
    assert outer_sums.is_mostly_zero(grad, x) and not outer_sums.is_mostly_zero(x, grad)
    got, expected = launchers.matmul(grad.t(), x, None), grad.t().double() @ x.double()
    assert got._base is None and got.is_contiguous()
    torch.testing.assert_close(got.double(), expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("shape", [(1, 1, 1), (7, 47, 65), (200, 257, 41), (13, 600, 515)])
@pytest.mark.parametrize("layout", ["forward", "input gradient", "weight gradient", "strided"])
def test_own_product_is_the_product(threads, shape, layout):
    height, depth, width = shape
    a, b = (torch.randint(-9, 9, size).float() for size in ((height, depth), (depth, width)))
    a[0, -1], b[0, -1] = torch.nan, torch.inf
    if layout == "forward":
        b = b.t().contiguous().t()
    elif layout == "weight gradient":
        a = a.t().contiguous().t()
    elif layout == "strided":
        a, b = a.repeat(1, 2)[:, :depth], b.repeat_interleave(2, 1)[:, ::2]
    expected, addend = a.double() @ b.double(), torch.randint(-9, 9, (height, width)).float()
    for count in (1, 2):
        threads(count)
        for adds in (False, True):
            gemm.product(a, b, out := addend.clone(), adds)
            got = (out - adds * addend).double()
            torch.testing.assert_close(got, expected, rtol=0, atol=0, equal_nan=True)


def test_own_product_has_the_same_bits_on_any_number_of_threads(threads):
    a, b, results = torch.randn(301, 300), torch.randn(300, 70), torch.empty(2, 301, 70)
    for count, out in enumerate(results, 1):
        threads(count)
        gemm.product(a, b, out, False)
    assert torch.equal(*results)


@pytest.mark.parametrize("nodes", [4096, 4097, 4607])
@pytest.mark.parametrize("form", ["forward", "weight gradient"])
@pytest.mark.parametrize("adds", [False, True])
def test_bfloat16_split_into_grains_is_the_product(nodes, form, adds):
    a = torch.randint(-1, 2, (nodes, 19)).bfloat16()
    a, b = (a, torch.randint(-1, 2, (19, 7))) if form == "forward" else (a.t(), a[:, :7].roll(1, 0))
    b = b.bfloat16()
    a[-1, -1], b[0, 0] = torch.nan, torch.inf
    out = torch.full((len(a), 7), 3 if adds else torch.nan, dtype=a.dtype)
    expected = a.double() @ b.double() + 3 * adds  # whole numbers that bfloat16 holds exactly
    assert products.matmul(a, b, out, adds) is out
    torch.testing.assert_close(out.double(), expected, rtol=0, atol=0, equal_nan=True)


def test_batches_of_about_one_size_multiply_bfloat16_in_the_same_shapes():
    def shapes(nodes):
        x = torch.ones(nodes, 8, dtype=torch.bfloat16)
        with torch.profiler.profile(record_shapes=True) as profile:
            products.matmul(x.t(), products.matmul(x, x[:8], None), None)
        return [event.input_shapes for event in profile.events() if "mm" in event.name]

    assert shapes(5000) == shapes(5100) != []


@pytest.mark.parametrize(("inner", "addend"), [(63, None), (64, (4000, 63)), (64, (3999, 64))])
def test_operands_that_do_not_fit_never_reach_our_product(monkeypatch, inner, addend):
    monkeypatch.setattr(products, "_IS_AMD_AVX512", True)
    with pytest.raises(RuntimeError, match=r"shape|size"):
        products.matmul(torch.ones(4000, 64), torch.ones(inner, 64), addend and torch.ones(addend))


@pytest.mark.parametrize("reduce", ["sum", "mean", "max", "min"])
@pytest.mark.parametrize(("edges", "width"), [(0, 3), (40, 0), (40, 1), (300, 47), (900, 19)])
def test_unsorted_edges_give_the_oracles_values_and_derivatives(reduce, edges, width):
    x = torch.randn(50, width, dtype=torch.float64).round(decimals=1)  # with ties
    x[:3, :1] = torch.tensor([[torch.nan], [-torch.inf], [torch.inf]])
    edge_index = torch.stack([torch.randint(50, (edges,)), torch.randint(69, (edges,))])
    grad, second = torch.randn(70, width, dtype=x.dtype, requires_grad=True), torch.randn_like(x)
    assert EdgeList(edge_index, (50, 70), False, "numba").suits(x.requires_grad_())
    results = []
    for backend in ("numba", "scatter"):
        with use_backend(backend):
            out = aggregate(x, edge_index, reduce, dim_size=70)
        (first,) = torch.autograd.grad(out, x, grad, create_graph=True)
        results.append((out, first, *torch.autograd.grad(first, grad, second)))
    torch.testing.assert_close(*results, equal_nan=True)


@pytest.mark.parametrize("reduce", ["mean", "max"])
@pytest.mark.parametrize("value", [-1, 50, 2**32, -(2**63)])
@pytest.mark.parametrize("place", [(0, 0), (1, 899), (0, 77)])
def test_unsorted_edges_are_checked_wherever_the_bad_one_is(reduce, value, place):
    edge_index = torch.randint(50, (2, 900))
    edge_index[place] = value
    with pytest.raises(IndexError, match=rf"edge_index\[{place[0]}, {place[1]}\] is {value}"):
        aggregate(torch.randn(50, 16), edge_index, reduce)
