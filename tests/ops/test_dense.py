import pytest
import torch
import torch.nn.functional as F

from pyg_sage_ext.ops import dense as module
from pyg_sage_ext.ops.dense import dense


@pytest.fixture(autouse=True)
def _fuse_small_outputs(monkeypatch):
    monkeypatch.setattr(module, "_FEW", 0)


@pytest.mark.parametrize("relu", [False, True])
@pytest.mark.parametrize(("normalize", "dropout"), [(False, 0), (True, 0), (False, 0.4)])
def test_dense_has_right_values_and_two_derivatives(backend, device, relu, normalize, dropout):
    shapes = [(5, 3), (4, 3), (5, 2), (4, 2), (4,), (5, 4)]
    inputs = [torch.randn(s, dtype=torch.float64).to(device).requires_grad_() for s in shapes]

    def run(x, weight, other, other_weight, bias, addend):
        torch.manual_seed(1)
        terms = [(x, weight), (other, other_weight)]
        return dense(terms, bias, addend.clone(), relu, normalize, dropout)

    x, weight, other, other_weight, bias, addend = inputs
    expected = addend + x @ weight.T + other @ other_weight.T + bias
    expected = expected.relu() if relu else expected
    expected = F.normalize(expected) if normalize else expected
    out = run(*inputs)
    torch.testing.assert_close(out, expected * (out != 0) / (1 - dropout) if dropout else expected)
    assert 0 < out.count_nonzero() <= expected.count_nonzero() - int(dropout > 0)
    assert torch.autograd.gradcheck(run, inputs, fast_mode=True)
    assert torch.autograd.gradgradcheck(run, inputs, fast_mode=True)


def test_dropout_of_one_leaves_zeros():
    assert not dense([(torch.ones(3, 2), torch.ones(4, 2))], dropout=1.0).any()


def test_bias_of_another_length_is_broadcast_or_refused(backend, device):
    terms = [(torch.ones(3, 2, device=device), torch.ones(4, 2, device=device))]
    assert dense(terms, torch.ones(1, device=device)).tolist() == [[3] * 4] * 3
    with pytest.raises(RuntimeError, match="size"):
        dense(terms, torch.ones(3, device=device))
