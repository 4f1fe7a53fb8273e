import pytest
import torch

from pyg_sage_ext.kernels import scatter
from pyg_sage_ext.kernels import triton as kernels
from pyg_sage_ext.kernels.triton.adjacency import with_self
from pyg_sage_ext.kernels.triton.launch import BLOCK
from tests.kernels.triton.graphs import DEVICE, adjacency, assert_like_oracle, whole_numbers

SIZES = [(0, 3), (1, 1), (BLOCK, BLOCK - 1), (BLOCK + 1, BLOCK), (3 * BLOCK, 7), (5, 2 * BLOCK + 1)]


@pytest.mark.parametrize(("num_edges", "num_targets"), SIZES)
@pytest.mark.parametrize("is_sorted", [False, True])
def test_compression_is_right_across_programs(num_edges, num_targets, is_sorted):
    source, target = torch.randint(num_targets, (2, num_edges), device=DEVICE)
    target = target.sort().values if is_sorted else target
    assert_like_oracle("compress", source, target, num_targets, torch.int32, True, is_sorted)


@pytest.mark.parametrize(("num_edges", "num_targets"), SIZES)
def test_transpose_and_prepend_are_right_across_programs(num_edges, num_targets):
    degrees = torch.randint(num_targets, (num_edges,)).bincount(minlength=num_targets)
    rowptr, col = adjacency(degrees.tolist(), 9)
    assert_like_oracle("transpose", rowptr, col, 9)
    assert_like_oracle("prepend", rowptr, col, torch.arange(num_targets).to(col))


def with_room(col, last_source, room=300):
    return torch.cat([col, col.new_full((room,), last_source)])


@pytest.mark.parametrize("apart", [False, True])
@pytest.mark.parametrize("degrees", [[], [0, 0], [2, 0, BLOCK, 1]], ids=str)
def test_own_rows_go_before_each_row_and_unused_room_stays_at_the_end(degrees, apart):
    rowptr, col = adjacency(degrees, 9)
    own, through = torch.arange(len(degrees), device=DEVICE), torch.randperm(20, device=DEVICE)
    lengths = [[1, degree] if apart else [1 + degree] for degree in degrees]
    expected = torch.tensor([0, *(n for each in lengths for n in each)], device=DEVICE).cumsum(0)
    for heads, table in ((None, None), (own + 5, through)):
        pointers, out = with_self(rowptr, with_room(col, 8), heads, table, 20, apart, torch.int32)
        sources = col.long() if table is None else table[col]
        joined = scatter.prepend(rowptr, sources, own if heads is None else heads)
        torch.testing.assert_close((pointers, out), (expected, with_room(joined.int(), 19)))


@pytest.mark.parametrize("reduce", ["mean", "max"])
def test_unused_room_changes_no_result_and_no_gradient(reduce):
    rowptr, col = adjacency([3, 0, 140, 2, 0], 2)
    x, grad = whole_numbers(2, 4, dtype=torch.float64), whole_numbers(5, 4, dtype=torch.float64)
    weight, mean = whole_numbers(len(col), dtype=torch.float64), reduce == "mean"

    def results(launchers, col, weight):
        out, winner = launchers.reduce_rows(x, rowptr, col, weight, reduce, x.dtype, not mean)
        transposed = launchers.transpose(rowptr, col, len(x))
        spread = launchers.spread_rows(grad, rowptr, transposed, weight, mean, winner)
        return out, spread, launchers.edge_dots(x, grad, rowptr, col, mean, winner)

    *expected, dots = results(scatter, col, weight)
    found = results(kernels, with_room(col, 1), with_room(weight, torch.nan))
    torch.testing.assert_close(found, (*expected, with_room(dots, 0)))
