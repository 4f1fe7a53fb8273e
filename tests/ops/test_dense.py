import pytest
import torch
import torch.nn.functional as F

from pyg_sage_ext import use_backend
from pyg_sage_ext.kernels.numba import pieces
from pyg_sage_ext.ops import dense as module
from pyg_sage_ext.ops.dense import Tail, dense


def tail_of(relu, normalize, dropout):
    return Tail(None, "relu" if relu else None, normalize, dropout)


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
        return dense(terms, bias, addend.clone(), tail_of(relu, normalize, dropout))

    x, weight, other, other_weight, bias, addend = inputs
    expected = addend + x @ weight.T + other @ other_weight.T + bias
    expected = expected.relu() if relu else expected
    expected = F.normalize(expected) if normalize else expected
    out = run(*inputs)
    torch.testing.assert_close(out, expected * (out != 0) / (1 - dropout) if dropout else expected)
    assert 0 < out.count_nonzero() <= expected.count_nonzero() - int(dropout > 0)
    assert torch.autograd.gradcheck(run, inputs, fast_mode=True)
    assert torch.autograd.gradgradcheck(run, inputs, fast_mode=True)


@pytest.mark.parametrize("frozen", [None, 0, 1, 4])
@pytest.mark.parametrize("key", [3, 2**40 - 9])  # the second runs over its low half
@pytest.mark.parametrize(
    "options", [(True, False, 0.4), (False, False, 0.4), (True, True, 0), (False, True, 0)]
)
def test_backward_in_pieces_gives_the_oracles_gradients(monkeypatch, frozen, key, options):
    sizes = []
    monkeypatch.setattr(pieces, "is_fresh", lambda shape, _: sizes.append(shape) or True)
    monkeypatch.setattr(pieces, "_PIECE", 0)
    monkeypatch.setattr(pieces, "_LEAST_ROWS", 7)
    monkeypatch.setattr(torch, "randint", lambda *_, **__: key)
    shapes = [(30, 3), (19, 3), (30, 2), (19, 2), (19,)]
    inputs = [
        torch.randn(shape, dtype=torch.float64, requires_grad=place != frozen)
        for place, shape in enumerate(shapes)
    ]
    grad, results = torch.randn(19, 30, dtype=torch.float64).t(), []
    for backend in ("numba", "scatter"):
        with use_backend(backend):
            out = dense([inputs[:2], inputs[2:4]], inputs[4], None, tail_of(*options))
        results.append(torch.autograd.grad(out, [x for x in inputs if x.requires_grad], grad))
    assert sizes == [(30, 19)]
    torch.testing.assert_close(*results)


def test_dropout_of_one_leaves_zeros():
    assert not dense([(torch.ones(3, 2), torch.ones(4, 2))], tail=Tail(dropout=1.0)).any()


def test_bias_of_another_length_is_broadcast_or_refused(backend, device):
    terms = [(torch.ones(3, 2, device=device), torch.ones(4, 2, device=device))]
    assert dense(terms, torch.ones(1, device=device)).tolist() == [[3] * 4] * 3
    with pytest.raises(RuntimeError, match="size"):
        dense(terms, torch.ones(3, device=device))
