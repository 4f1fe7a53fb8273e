import math

import pytest
import torch

from pyg_sage_ext.nn.loss import unsupervised_loss


@pytest.mark.parametrize("shape", [(2,), (1, 2)])
def test_worked_example(shape):
    z, negative = torch.tensor([1.0, 0.0]).view(shape), torch.tensor([0.0, 1.0]).view(shape)
    assert unsupervised_loss(z, z, negative).item() == pytest.approx(1.006409, abs=1e-6)


@pytest.mark.parametrize("shared", [True, False])
def test_negatives_are_summed_and_pairs_averaged(shared):
    torch.manual_seed(0)
    z, positive = torch.randn(2, 3, 4, dtype=torch.float64)
    negative = torch.randn((5, 4) if shared else (3, 5, 4), dtype=torch.float64)
    total = 0.0
    for u, v, others in zip(z, positive, negative.expand(3, 5, 4), strict=True):
        total += math.log1p(math.exp(-u @ v)) + sum(math.log1p(math.exp(u @ n)) for n in others)
    assert unsupervised_loss(z, positive, negative).item() == pytest.approx(total / 3)
    inputs = [t.clone().requires_grad_() for t in (z, positive, negative)]
    assert torch.autograd.gradcheck(unsupervised_loss, inputs)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_huge_products_stay_finite(dtype):
    z = torch.tensor([[512.0, 0.0]], dtype=dtype, requires_grad=True)
    with torch.autocast("cpu", torch.float16):
        loss = unsupervised_loss(z, -z, z)
    loss.backward()
    assert loss.item() == 2 * 512**2
    assert z.grad.tolist() == [[2048, 0]]


@pytest.mark.parametrize(
    ("positive", "negative"),
    [((1, 4), (5, 4)), ((3, 4), (5, 2)), ((3, 4), (2, 5, 4)), ((3, 4), (1, 3, 5, 4))],
)
def test_shapes_that_differ_are_refused(positive, negative):
    with pytest.raises(ValueError, match="must"):
        unsupervised_loss(torch.ones(3, 4), torch.ones(positive), torch.ones(negative))
