import pytest
import torch

from pyg_sage_ext.kernels.triton.launch import BLOCK
from tests.kernels.triton.graphs import DEVICE, adjacency, assert_like_oracle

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
