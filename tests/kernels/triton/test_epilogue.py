import pytest
import torch

from pyg_sage_ext.kernels import scatter
from pyg_sage_ext.kernels import triton as kernels
from pyg_sage_ext.kernels.interface import Epilogue
from pyg_sage_ext.kernels.triton import epilogue as module
from tests.kernels.triton.graphs import DEVICE, assert_like_oracle

DROPPING = Epilogue(relu=True, dropout=0.3, key=2**62 + 2**31 + 5)
NORMALIZING = Epilogue(relu=True, normalize=True)


def check(h, epilogue):
    bias, expected = torch.randn_like(h[0]), h.clone()
    norm = kernels.finish(h, bias, epilogue)
    torch.testing.assert_close((h, norm), (expected, scatter.finish(expected, bias, epilogue)))
    assert_like_oracle("finish_backward", torch.randn_like(h), h, norm, epilogue)


@pytest.mark.parametrize("width", [1, 47, 100, 602, 1025, 4096])
@pytest.mark.parametrize("epilogue", [DROPPING, NORMALIZING], ids=["dropout", "normalize"])
def test_any_width_matches_the_oracle(width, epilogue):
    check(torch.randn(3, width, device=DEVICE), epilogue)


@pytest.mark.parametrize("epilogue", [DROPPING, NORMALIZING], ids=["dropout", "normalize"])
def test_bias_gradient_counts_every_tile_of_a_strip(monkeypatch, epilogue):
    monkeypatch.setattr(module, "_STRIPS", 2)
    check(torch.randn(21, 256, device=DEVICE), epilogue)


@pytest.mark.parametrize("key", [0, 1, 2**31 - 1, 2**31, 2**32 - 1, 2**32, 2**63 - 1])
def test_mask_is_the_oracles_whatever_integer_type_the_key_fits(key):
    h, epilogue = torch.ones(4, 32, device=DEVICE), Epilogue(dropout=0.5, key=key)
    kernels.finish(h, None, epilogue)
    assert torch.equal(h != 0, scatter.kept(h.shape, epilogue, DEVICE))


def test_float64_keeps_the_full_precision_of_the_scale_and_the_floor():
    h = torch.ones(1, 16, dtype=torch.float64, device=DEVICE)
    kernels.finish(h, None, DROPPING)
    assert h.max().item() == 1 / (1 - DROPPING.dropout)
    h = torch.full((1, 1), 1e-13, dtype=torch.float64, device=DEVICE)
    kernels.finish(h, None, NORMALIZING)
    assert h.item() == 1e-13 / 1e-12
