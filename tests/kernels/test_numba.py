"""What only the Numba backend has: threads, and the product that skips zeros."""

import pytest
import torch

from pyg_sage_ext import aggregate, use_backend
from pyg_sage_ext.kernels import scatter
from pyg_sage_ext.kernels.interface import Epilogue
from pyg_sage_ext.kernels.numba import gemm, launchers, memory, outer_sums, products
from pyg_sage_ext.ops.edge_list import EdgeList


@pytest.fixture
def threads():
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)


def with_hubs(nodes, edges):
    return (torch.rand(2, edges) ** 4 * nodes).long()


@pytest.mark.parametrize("reduce", ["mean", "max"])
def test_result_has_the_same_bits_on_any_number_of_threads(threads, reduce):
    x, edge_index = torch.randn(3000, 50, requires_grad=True), with_hubs(3000, 150_000)
    weight, results = torch.rand(150_000, requires_grad=True), []
    for count in (1, 2, 5):
        threads(count)
        out = aggregate(x, edge_index, reduce, edge_weight=weight)
        results.append((out, *torch.autograd.grad(out.square().sum(), (x, weight))))
    torch.testing.assert_close(results[1:], results[:1] * 2, rtol=0, atol=0)


@pytest.mark.parametrize("reduce", ["mean", "max"])
@pytest.mark.parametrize("degrees", [[], [0, 0], [2, 0, 3], [0, 2, 0, 3, 0, 0]])
def test_last_rows_without_edges_are_zero_in_fresh_memory(monkeypatch, reduce, degrees):
    monkeypatch.setattr(memory, "_FRESH", 1)
    x, rowptr = torch.randn(9, 20, dtype=torch.float64), torch.tensor([0, *degrees]).cumsum(0)
    col = torch.randint(9, (sum(degrees),), dtype=torch.int32)
    arguments = (x, rowptr, col, None, reduce, x.dtype, reduce == "max")
    torch.testing.assert_close(launchers.reduce_rows(*arguments), scatter.reduce_rows(*arguments))


def test_edges_sorted_in_chunks_keep_their_order(threads):
    threads(2)
    source, target = with_hubs(500, 200_000)
    arguments = (source, target, 500, torch.int32, True, False)
    rowptr, col, _ = expected = scatter.compress(*arguments)
    torch.testing.assert_close(launchers.compress(*arguments), expected)
    torch.testing.assert_close(*(side.transpose(rowptr, col, 500) for side in (launchers, scatter)))


def test_threaded_epilogue_matches_the_oracle(threads):
    threads(2)
    h, bias = torch.randn(3001, 47, dtype=torch.float64), torch.randn(47, dtype=torch.float64)
    epilogue, results = Epilogue(relu=True, dropout=0.5, key=3), []
    for side in (launchers, scatter):
        side.finish(out := h.clone(), bias, epilogue)
        results.append((out, *side.finish_backward(h, out, None, epilogue)))
    torch.testing.assert_close(*results)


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
    assert EdgeList(edge_index, (50, 70), False).suits(x.requires_grad_())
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
