"""Every backend's launchers against the plain-PyTorch oracle, on seeded random inputs."""

import pytest
import torch

from pyg_sage_ext.kernels import scatter
from pyg_sage_ext.kernels.interface import Backend, KeyedTail, LayerNorm, Transposed, accumulator
from pyg_sage_ext.ops.backend import kernels

F64 = torch.float64
# Targets, sources, edges and width: empty sides, and widths around the vector sizes.
SHAPES = [(0, 0, 0, 3), (4, 3, 0, 5), (3, 4, 9, 0), (1, 1, 3, 1), (7, 5, 30, 16), (9, 20, 45, 47)]
SHAPES += [(5, 6, 40, 133)]


@pytest.fixture(autouse=True)
def _dirty_memory(monkeypatch):
    """New tensors start as NaN or the greatest integer, which exposes unwritten elements."""
    plain = torch.empty

    def dirty(*shape, **options):
        out = plain(*shape, **options)
        return out.fill_(torch.nan if out.is_floating_point() else torch.iinfo(out.dtype).max)

    monkeypatch.setattr(torch, "empty", dirty)


def graph(targets, sources, edges, dtype=torch.int32):
    target = torch.randint(max(targets - 1, 1), (edges,))  # the last target has no edges
    source = torch.randint(max(sources, 1), (edges,))
    return scatter.compress(source, target, targets, dtype, False, False)[:2]


def moved(value, device):
    if isinstance(value, (Transposed, KeyedTail, LayerNorm)):
        return type(value)(*(moved(part, device) for part in value))
    return value.to(device) if isinstance(value, torch.Tensor) else value


@pytest.fixture
def agree(backend, device):
    def check(name, *arguments, **tolerance):
        got = getattr(kernels(backend), name)(*(moved(value, device) for value in arguments))
        expected = getattr(scatter, name)(*arguments)
        torch.testing.assert_close(got, expected, equal_nan=True, check_device=False, **tolerance)
        return expected

    return check


@pytest.mark.parametrize("given", [torch.int64, torch.int32])
@pytest.mark.parametrize("is_sorted", [False, True])
def test_edges_are_grouped_stably(agree, given, is_sorted):
    for targets, sources, edges, _ in SHAPES:
        source = torch.randint(max(sources, 1), (edges,), dtype=given)
        target = torch.randint(max(targets, 1), (edges,), dtype=given)
        target = target.sort().values if is_sorted else target
        if edges:
            agree("survey", source - 2, target)
        dtype = torch.int32 if given == torch.int64 else torch.int64
        rowptr, col, order = agree("compress", source, target, targets, dtype, True, is_sorted)
        assert order.tolist() == sorted(range(edges), key=target.tolist().__getitem__)
        agree("compress", source, target, targets, dtype, False, is_sorted)
        agree("transpose", rowptr, col, sources)
        agree("prepend", rowptr, col, torch.arange(targets, dtype=dtype).flip(0))


@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize("reduce", ["sum", "mean", "max", "min"])
def test_reduction_and_its_gradients_match_the_oracle(agree, reduce, weighted):
    mean, picks = reduce == "mean", reduce in ("max", "min")
    for targets, sources, edges, width in SHAPES:
        rowptr, col = graph(targets, sources, edges)
        x = torch.randn(sources, width, dtype=F64).round(decimals=1)  # with ties
        weight = torch.randn(edges, dtype=F64) if weighted else None
        grad = torch.randn(targets, width, dtype=F64)
        _, winner = agree("reduce_rows", x, rowptr, col, weight, reduce, F64, picks)
        transposed = scatter.transpose(rowptr, col, sources)
        agree("spread_rows", grad, rowptr, transposed, weight, mean, winner)
        if weighted:
            agree("edge_dots", x, grad, rowptr, col, mean, winner)


@pytest.mark.parametrize("reduce", ["sum", "max", "min"])
def test_nan_and_infinity_come_through(agree, reduce):
    rowptr, col = graph(12, 9, 30)
    ends = [torch.finfo(F64).min, torch.finfo(F64).max] * (reduce != "sum")  # a sum's order matters
    values = torch.tensor([torch.nan, torch.inf, -torch.inf, -torch.inf, 0, 1, *ends], dtype=F64)
    x = values[torch.randint(len(values), (9, 19))]
    agree("reduce_rows", x, rowptr, col, None, reduce, F64, reduce != "sum")


@pytest.mark.parametrize("reduce", ["mean", "max"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_narrow_floats_are_summed_in_float32(agree, dtype, reduce):
    rowptr, col = graph(3, 40, 700)
    # Whole numbers: their sums are exact in float32, in any order, and far from it in 16 bits.
    x = torch.randint(90, 110, (40, 70)).to(dtype)
    _, winner = agree("reduce_rows", x, rowptr, col, None, reduce, dtype, reduce == "max")
    grad, transposed = torch.rand(3, 70).to(dtype), scatter.transpose(rowptr, col, 40)
    agree("spread_rows", grad, rowptr, transposed, None, reduce == "mean", winner)
    if reduce == "mean":
        agree("reduce_rows", x, rowptr, col, None, reduce, torch.float32, False)


def test_strided_matrices_and_wide_indices_are_read_correctly(agree):
    rowptr, col = graph(6, 8, 25, torch.int64)
    big = torch.randn(40, 40, dtype=F64)
    for x in (big[:16:2, 3:22], big[:19, :8].t(), big[:1, :19].expand(8, 19)):
        _, winner = agree("reduce_rows", x, rowptr, col, None, "max", F64, True)
        transposed = scatter.transpose(rowptr, col, 8)
        agree("spread_rows", x[:6], rowptr, transposed, None, False, winner)


NORM = LayerNorm(None, None, 1e-5)
TAILS = [
    KeyedTail(),
    KeyedTail(act="relu"),
    KeyedTail(normalize=True),
    KeyedTail(act="relu", normalize=True),
    KeyedTail(dropout=0.3, key=2**63 - 5),
    KeyedTail(act="relu", dropout=0.5, key=2**32 - 2),
    KeyedTail(NORM, "relu", dropout=0.5, key=5),
    KeyedTail(NORM, "gelu_tanh", dropout=0.1, key=5),
    KeyedTail(NORM, "gelu", dropout=0.1, key=5),
    KeyedTail(NORM._replace(eps=None), "relu", dropout=0.5, key=5),
]


@pytest.mark.parametrize("dtype", [F64, torch.bfloat16])
@pytest.mark.parametrize("tail", TAILS)
def test_tail_and_its_gradient_match_the_oracle(agree, backend, device, tail, dtype):
    # The Numba backend sums its vectors' gradients 256 rows at a time.
    for shape in [(0, 4), (3, 0), (1, 1), (5, 47), (300 if backend == "numba" else 70, 16)]:
        h, bias, grad = (torch.randn(size).to(dtype) for size in (shape, shape[1], shape))
        if shape[0] == 5:
            h[1], h[2, 0] = -bias, torch.nan  # a row of zeros, whose length is below the floor
        if tail.norm is not None:
            vectors = torch.randn(2, shape[1], dtype=accumulator(dtype))
            tail = tail._replace(norm=LayerNorm(*vectors, tail.norm.eps))
        agree("finish_backward", grad, h, bias, tail)
        got = h.to(device, copy=True)
        kernels(backend).finish(got, bias.to(device), moved(tail, device))
        scatter.finish(h, bias, tail)
        torch.testing.assert_close(got, h, equal_nan=True, check_device=False)


@pytest.mark.parametrize("dtype", [F64, torch.float32, torch.bfloat16])
def test_moments_of_columns_survive_a_large_mean(backend, device, dtype):
    for shape in [(1, 1), (128, 16), (1000, 47)]:
        h = (torch.randn(shape) + 1000 * (dtype != torch.bfloat16)).to(device, dtype)
        expected = [each.to(accumulator(dtype)) for each in scatter.column_moments(h.double())]
        torch.testing.assert_close(kernels(backend).column_moments(h), expected)


@pytest.mark.parametrize(("dtype", "error"), [(F64, 1e-14), (torch.bfloat16, 1e-6)])
def test_products_of_columns_match_the_oracle(backend, device, dtype, error):
    for count, width in [(1, 1), (130, 16), (2500, 47)]:
        x, index = torch.randn(300, width).to(device, dtype), torch.randint(300, (count,))
        pivot, index = torch.randn(width).to(device, accumulator(dtype)), index.to(device)
        expected = scatter.column_products(x.double(), index, pivot)
        for given in (x, index), (x[index], None):
            found = kernels(backend).column_products(*given, pivot)
            torch.testing.assert_close(found, expected, rtol=error, atol=4 * count * error)


@pytest.mark.parametrize(("dtype", "tolerance"), [(F64, 1e-13), (torch.float32, 2e-6)])
@pytest.mark.parametrize("act", ["gelu", "gelu_tanh"])
def test_gelu_is_accurate_over_the_whole_line(backend, device, act, dtype, tolerance):
    far = torch.tensor([-1e12, -1e4, -50, -1e-20, 0, 1e-20, 50, 1e4, 1e12])
    h = torch.cat([torch.linspace(-12, 12, 2001), far]).to(device, dtype).view(10, -1)
    exact = h.double().clone().requires_grad_()
    expected = scatter.activate(exact, act)
    expected.sum().backward()
    slope, _ = kernels(backend).finish_backward(torch.ones_like(h), h, None, KeyedTail(act=act))
    kernels(backend).finish(h, None, KeyedTail(act=act))
    got = (h.double(), slope.double())
    torch.testing.assert_close(got, (expected, exact.grad), rtol=tolerance, atol=tolerance)


def test_backend_has_each_launcher_that_it_does_not_decline(backend):
    optional = {
        "adoption": {"adopt"},
        "edge_lists": {"reduce_edges"},
        "winners": {"spread_winners"},
        "lstm": {"lstm_forward", "lstm_backward"},
        "pieces": {"piece_rows"},
        "pools": {"pool_rows", "spread_pooled", "pooled_dots"},
        "self_edges": {"with_self"},
        "host_rows": {"gather_rows"},
    }
    launchers, names = kernels(backend), {name for name in vars(Backend) if name[0] != "_"}
    declined = [group for offer, group in optional.items() if not getattr(launchers.offers, offer)]
    assert {name for name in names if hasattr(launchers, name)} == names.difference(*declined)


def test_dropout_mask_is_fair_and_independent():
    mask = scatter.kept(torch.Size([4000, 64]), KeyedTail(dropout=0.3, key=77), "cpu").double()
    assert abs(mask.mean() - 0.7) < 0.004
    assert (torch.corrcoef(mask.t()) - torch.eye(64)).abs().max() < 0.07
    assert torch.corrcoef(torch.stack([mask[1:].flatten(), mask[:-1].flatten()]))[0, 1].abs() < 0.01
