"""Small adjacencies with chosen degrees, and comparison with the oracle."""

import pytest
import torch

from pyg_sage_ext.kernels import scatter
from pyg_sage_ext.kernels import triton as kernels

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
FLOATS = [torch.float32, torch.float64, torch.float16, torch.bfloat16]

needs_cuda = pytest.mark.skipif(DEVICE.type != "cuda", reason="needs a CUDA device")


def adjacency(degrees, num_sources, dtype=torch.int32):
    rowptr = torch.tensor([0, *degrees]).cumsum(0)
    col = torch.randint(num_sources, (int(rowptr[-1]),), dtype=dtype)
    return rowptr.to(DEVICE), col.to(DEVICE)


def whole_numbers(*shape, dtype=torch.float32):
    """Values that tie often, and whose sums are exact in any order."""
    return torch.randint(-4, 5, shape).to(DEVICE, dtype)


def assert_like_oracle(launcher, *args):
    found, expected = getattr(kernels, launcher)(*args), getattr(scatter, launcher)(*args)
    torch.testing.assert_close(found, expected, equal_nan=True)
    return found


def check_aggregation(x, rowptr, col, reduce, weight=None, grad=None):
    """The result, the winners and both gradients."""
    picks, mean = reduce in ("max", "min"), reduce == "mean"
    out, winner = assert_like_oracle("reduce_rows", x, rowptr, col, weight, reduce, x.dtype, picks)
    grad = whole_numbers(*out.shape, dtype=x.dtype) if grad is None else grad
    transposed = assert_like_oracle("transpose", rowptr, col, len(x))
    assert_like_oracle("spread_rows", grad, rowptr, transposed, weight, mean, winner)
    if weight is not None:
        assert_like_oracle("edge_dots", x, grad, rowptr, col, mean, winner)
