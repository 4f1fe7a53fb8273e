import pytest
import torch

from pyg_sage_ext.kernels import scatter
from pyg_sage_ext.kernels import triton as kernels
from pyg_sage_ext.kernels.interface import KeyedTail, LayerNorm
from pyg_sage_ext.kernels.triton import tail as module
from tests.kernels.triton.graphs import DEVICE, assert_like_oracle

DROPPING = KeyedTail(act="relu", dropout=0.3, key=2**62 + 2**31 + 5)
NORMALIZING = KeyedTail(act="relu", normalize=True)
EVERYTHING = KeyedTail(LayerNorm(None, None, 1e-5), "gelu_tanh", True, 0.3, 7)
each_tail = pytest.mark.parametrize(
    "tail", [DROPPING, NORMALIZING, EVERYTHING], ids=["dropout", "normalize", "everything"]
)


def check(h, tail):
    bias, weight, shift = torch.randn(3, h.size(1), dtype=h.dtype, device=DEVICE)
    if tail.norm is not None:
        tail = tail._replace(norm=LayerNorm(weight, shift, 1e-5))
    assert_like_oracle("finish_backward", torch.randn_like(h), h, bias, tail)
    residual, expected = torch.randn_like(h), h.clone()
    kernels.finish(h, bias, tail, residual)
    scatter.finish(expected, bias, tail, residual)
    torch.testing.assert_close(h, expected)


@pytest.mark.parametrize("width", [1, 47, 100, 602, 1025, 4096])
@each_tail
def test_any_width_matches_the_oracle(width, tail):
    check(torch.randn(3, width, device=DEVICE), tail)


@each_tail
def test_bias_gradient_counts_every_tile_of_a_strip(monkeypatch, tail):
    monkeypatch.setattr(module, "_STRIPS", 2)
    check(torch.randn(21, 256, device=DEVICE), tail)


@pytest.mark.parametrize("key", [0, 1, 2**31 - 1, 2**31, 2**32 - 1, 2**32, 2**63 - 1])
def test_mask_is_the_oracles_whatever_integer_type_the_key_fits(key):
    expected = scatter.kept((4, 32), KeyedTail(dropout=0.5, key=key), DEVICE)
    for given in (key, torch.tensor(key, device=DEVICE)):
        h = torch.ones(4, 32, device=DEVICE)
        kernels.finish(h, None, KeyedTail(dropout=0.5, key=given))
        assert torch.equal(h != 0, expected)


def test_float64_keeps_the_full_precision_of_the_scale_and_the_floor():
    h = torch.ones(1, 16, dtype=torch.float64, device=DEVICE)
    kernels.finish(h, None, DROPPING)
    assert h.max().item() == 1 / (1 - DROPPING.dropout)
    h = torch.full((1, 1), 1e-13, dtype=torch.float64, device=DEVICE)
    kernels.finish(h, None, NORMALIZING)
    assert h.item() == 1e-13 / 1e-12
