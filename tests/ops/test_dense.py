import itertools
from unittest import mock

import pytest
import torch
import torch.nn.functional as F

from pyg_sage_ext import use_backend
from pyg_sage_ext.kernels import scatter
from pyg_sage_ext.kernels.interface import KeyedTail
from pyg_sage_ext.kernels.numba import launchers
from pyg_sage_ext.ops import dense as module
from pyg_sage_ext.ops.dense import LayerNorm, Tail, apply_tail, dense, fused_tail, keys_from

F64 = torch.float64
TAILS = [
    "",
    "relu",
    "normalize",
    "relu normalize",
    "dropout",
    "relu dropout",
    "dropout residual",
    "relu dropout residual",
    "norm relu dropout",
    "norm relu dropout residual",
    "bare_norm gelu_tanh",
    "scaling relu dropout",
    "norm gelu normalize dropout residual",
]


@pytest.fixture(autouse=True)
def _fuse_small_outputs(monkeypatch):
    monkeypatch.setattr(module, "_FEW", 0)


def tail_of(steps, weight, shift, residual):
    steps = set(steps.split())
    norm = LayerNorm(None, None, 0.1) if "bare_norm" in steps else None
    norm = LayerNorm(weight, shift, None) if "scaling" in steps else norm
    return Tail(
        LayerNorm(weight, shift, 1e-3) if "norm" in steps else norm,
        next(iter(steps & {"relu", "gelu", "gelu_tanh"}), None),
        "normalize" in steps,
        0.4 if "dropout" in steps else 0.0,
        residual if "residual" in steps else None,
    )


def by_torch(h, tail, key):
    """The tail by torch's operations, with our mask in place of torch's."""
    out = apply_tail(h, tail._replace(dropout=0.0, residual=None))
    mask = scatter.kept(out.shape, KeyedTail(dropout=tail.dropout, key=key), out.device)
    out = out * mask / (1 - tail.dropout)
    return out if tail.residual is None else out + tail.residual


def leaves(shapes, device="cpu", dtype=F64):
    return [torch.randn(shape, dtype=dtype).to(device).requires_grad_() for shape in shapes]


def derivatives(out, inputs):
    """The values, the gradients as the kernels give them, and second derivatives."""
    torch.manual_seed(2)
    grad, options = torch.randn_like(out), {"allow_unused": True, "materialize_grads": True}
    plain = torch.autograd.grad(out, inputs, grad, retain_graph=True, **options)
    first = torch.autograd.grad(out.square(), inputs, grad, create_graph=True, **options)
    second = torch.autograd.grad(sum(part.sin().sum() for part in first), inputs, **options)
    return out, plain, first, second


@pytest.mark.parametrize("steps", TAILS)
@pytest.mark.parametrize(
    ("rows", "count", "adds"), [(5, 3, True), (5, 1, False), (5, 0, True), (0, 2, False)]
)
def test_values_and_two_derivatives_are_torchs(backend, device, steps, rows, count, adds):
    shapes = [(19,), (19,), (19,), (rows, 19), (rows, 19), *[(rows, 3), (19, 3)] * count]
    bias, weight, shift, residual, addend, *factors = inputs = leaves(shapes, device)
    terms = list(zip(factors[::2], factors[1::2], strict=True))
    tail = tail_of(steps, weight, shift, residual)
    expected = by_torch(sum(x @ w.T for x, w in terms) + bias + addend * adds, tail, 77)
    with keys_from(lambda: 77), mock.patch.object(module, "apply_tail", side_effect=AssertionError):
        out = dense(terms, bias, addend.clone() if adds else None, tail)
        with torch.no_grad():
            assert torch.equal(dense(terms, bias, addend.clone() if adds else None, tail), out)
    torch.testing.assert_close(derivatives(out, inputs), derivatives(expected, inputs))


@pytest.mark.parametrize("frozen", [None, 0, 1, 4, 5])
@pytest.mark.parametrize("key", [3, 2**40 - 9])  # the second runs over its low half
@pytest.mark.parametrize(
    "steps", ["relu dropout", "dropout", "relu normalize", "norm relu dropout residual"]
)
def test_backward_in_pieces_gives_the_oracles_gradients(monkeypatch, frozen, key, steps):
    monkeypatch.setattr(launchers, "piece_rows", lambda _: 7)
    monkeypatch.setattr(launchers, "finish_backward", mock.Mock(wraps=launchers.finish_backward))
    inputs = leaves([(30, 3), (19, 3), (30, 2), (19, 2), (19,), (19,), (19,), (30, 19)])
    learned = [
        x for place, x in enumerate(inputs) if x.requires_grad_(place != frozen).requires_grad
    ]
    grad, results = torch.randn(19, 30, dtype=F64).t(), []
    for backend in ("numba", "scatter"):
        with use_backend(backend), keys_from(lambda: key):
            out = dense([inputs[:2], inputs[2:4]], inputs[4], None, tail_of(steps, *inputs[5:]))
        results.append(torch.autograd.grad(out, learned, grad, allow_unused=True))
    assert launchers.finish_backward.call_count == 5
    torch.testing.assert_close(*results)


@pytest.mark.parametrize("steps", TAILS)
def test_a_tail_saves_one_matrix_at_most(steps):
    x, matrix, bias, *rest = leaves([(50, 3), (19, 3), (19,), (19,), (19,), (50, 19)])
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t.shape), lambda _: None):
        dense([(x, matrix)], bias, None, tail_of(steps, *rest))
    rows = [shape for shape in saved if shape[0] == 50 and shape != x.shape]
    assert rows == [(50, 19)] * (steps not in ("", "dropout", "dropout residual"))


@pytest.mark.parametrize("steps", ["norm relu dropout", "relu dropout residual", "normalize"])
@pytest.mark.parametrize("residual_dtype", [torch.float32, torch.bfloat16, F64])
def test_autocast_gives_torchs_dtypes(backend, device, steps, residual_dtype):
    inputs = leaves([(6, 3), (19, 3), (19,), (19,), (19,)], device, torch.float32)
    inputs += leaves([(6, 19)], device, residual_dtype)
    for tensor in inputs[:3]:  # whole numbers, so that both sides round the product alike
        tensor.detach().mul_(2).round_()
    tail, results = tail_of(steps, *inputs[3:]), []
    with torch.autocast(device.type, torch.bfloat16), keys_from(lambda: 5):
        outs = dense([inputs[:2]], inputs[2], None, tail), by_torch(F.linear(*inputs[:3]), tail, 5)
    grad = torch.randn_like(outs[1])
    for out in outs:
        results.append([out, *torch.autograd.grad(out, inputs, grad, allow_unused=True)])
    for got, expected in zip(*results, strict=True):
        assert getattr(got, "dtype", None) == getattr(expected, "dtype", None)
        assert got is None or (got - expected).norm() <= 2**-5 * expected.norm()


def test_key_in_a_tensor_gives_the_mask_of_its_value(backend, device):
    (h,), results = leaves([(9, 20)], device), []
    for key in (2**62 + 2**31, torch.tensor([2**62 + 2**31], device=device)):
        with keys_from(itertools.repeat(key).__next__):
            out = dense([], None, h.clone(), Tail(dropout=0.5))
        results.append((out, *torch.autograd.grad(out.sum(), h)))
    torch.testing.assert_close(*results, rtol=0, atol=0)
    assert not torch.equal(dense([], None, h.clone(), Tail(dropout=0.5)), out)


@pytest.mark.parametrize("steps", TAILS)
def test_tail_alone_leaves_its_input_unchanged(backend, device, steps):
    x, *rest = inputs = leaves([(7, 19), (19,), (19,), (5, 19)], device)
    tail, before = tail_of(steps, *rest), x.detach().clone()
    with keys_from(lambda: 9):
        out = fused_tail(x[:5], tail)
    assert torch.equal(x, before)
    expected = by_torch(x[:5], tail, 9)
    torch.testing.assert_close(derivatives(out, inputs), derivatives(expected, inputs))


@pytest.mark.parametrize("dtype", [F64, torch.int64, torch.bool])
def test_residual_alone_that_no_kernel_adds_is_added_by_torch(backend, device, monkeypatch, dtype):
    monkeypatch.setattr(module, "_FEW", 0)
    (x,) = leaves([(7, 19)], device, torch.float32)
    residual = torch.randint(2, (7, 19), device=device).to(dtype)
    out = fused_tail(x, Tail(residual=residual))
    torch.testing.assert_close(out, x + residual, rtol=0, atol=0)
    assert torch.equal(torch.autograd.grad(out.sum(), x)[0], torch.ones_like(x))


def test_addend_may_be_a_view(backend, device):
    h, x, weight = leaves([(9, 4), (5, 3), (4, 3)], device)
    out = dense([(x, weight)], None, (h * 2)[:5], Tail(act="gelu"))
    expected = F.gelu(h[:5] * 2 + x @ weight.T)
    torch.testing.assert_close(*(derivatives(side, [h, x, weight]) for side in (out, expected)))


def test_dropout_of_one_leaves_zeros():
    assert not dense([(torch.ones(3, 2), torch.ones(4, 2))], tail=Tail(dropout=1.0)).any()


def test_vectors_of_other_shapes_are_broadcast_or_refused_by_torch(backend, device):
    terms = [(torch.ones(3, 2, device=device), torch.ones(4, 2, device=device))]
    one, three = torch.ones(1, device=device), torch.ones(3, device=device)
    assert dense(terms, one).tolist() == [[3] * 4] * 3
    assert dense(terms, tail=Tail(residual=one)).tolist() == [[3] * 4] * 3
    for bias, tail in (
        (three, Tail()),
        (None, Tail(residual=three)),
        (None, Tail(LayerNorm(three, None, 1e-5))),
    ):
        with pytest.raises(RuntimeError, match=r"size|shape"):
            dense(terms, bias, None, tail)
