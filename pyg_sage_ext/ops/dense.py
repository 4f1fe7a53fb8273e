"""The dense half of a layer: a sum of matrix products, a bias and the epilogue, in one buffer."""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from pyg_sage_ext.kernels import scatter
from pyg_sage_ext.kernels.interface import Epilogue
from pyg_sage_ext.ops.backend import backend_name, is_mapped, kernels
from pyg_sage_ext.ops.features import as_adjacency, is_sparse
from pyg_sage_ext.ops.reduce import reduce_rows

# Below this many outputs, on the CPU, a Python backward costs more than fusing saves.
_FEW = 1 << 16


class LayerNorm(NamedTuple):
    """A layer normalisation over each row."""

    weight: Tensor | None
    bias: Tensor | None
    eps: float


class Tail(NamedTuple):
    """What follows a matrix multiplication and its bias, in this order."""

    norm: LayerNorm | None = None
    act: str | None = None  # "relu", "gelu" or "gelu_tanh"
    normalize: bool = False  # to an L2 norm of 1
    dropout: float = 0.0
    residual: Tensor | None = None  # added last, and left unchanged


NO_TAIL = Tail()


def compute_dtype(tensor: Tensor) -> torch.dtype:
    """The dtype in which a product with `tensor` is formed: autocast's, if that applies."""
    kind = "cpu" if tensor.is_cpu else tensor.device.type
    if tensor.dtype != torch.float64 and torch.is_autocast_enabled(kind):
        return torch.get_autocast_dtype(kind)
    return tensor.dtype


def dense(
    terms: list[tuple[Tensor, Tensor]],
    bias: Tensor | None = None,
    addend: Tensor | None = None,
    tail: Tail = NO_TAIL,
) -> Tensor:
    """``addend + sum(x @ weight.T for x, weight in terms) + bias``, then the `tail`.

    An `x` may be sparse. `addend` may be overwritten, so nothing else may need it.
    """
    if tail.norm is not None or tail.residual is not None or tail.act not in (None, "relu"):
        return apply_tail(dense(terms, bias, addend), tail)
    relu, normalize, dropout = tail.act == "relu", tail.normalize, tail.dropout
    factors = []
    for x, weight in terms:
        dtype = compute_dtype(weight)
        if is_sparse(x):
            product = reduce_rows(weight.t(), as_adjacency(x), "sum", dtype)
            addend = product if addend is None else addend + product
        else:
            factors += [x, weight] if dtype == weight.dtype else [x.to(dtype), weight.to(dtype)]
    if not _worth_fusing(factors, bias, addend, dropout):
        return apply_tail(_plain(factors, bias, addend), tail)
    first = factors[0] if addend is None else addend
    if normalize and (dropout or torch.is_autocast_enabled(first.device.type)):
        # Autocast has its own rule for the norm's dtype.
        out = _fused(factors, bias, addend, Epilogue(relu))
        return apply_tail(out, tail._replace(act=None))
    # The key comes from the CPU's generator, which is read without waiting for any device.
    key = int(torch.randint(2**63 - 1, (), device="cpu")) if dropout else 0
    return _fused(factors, bias, addend, Epilogue(relu, normalize, dropout, key))


def apply_tail(out: Tensor, tail: Tail) -> Tensor:
    """`tail` by torch's own operations, with torch's dropout masks."""
    if tail.norm is not None:
        out = F.layer_norm(out, out.shape[-1:], *tail.norm)
    if tail.act == "relu":
        out = out.relu()
    elif tail.act is not None:
        out = F.gelu(out, approximate="tanh" if tail.act == "gelu_tanh" else "none")
    out = F.normalize(out, dim=-1) if tail.normalize else out
    out = F.dropout(out, tail.dropout) if tail.dropout else out
    return out if tail.residual is None else out + tail.residual


def _worth_fusing(
    factors: list[Tensor], bias: Tensor | None, addend: Tensor | None, dropout: float
) -> bool:
    if torch.compiler.is_compiling() or dropout == 1:
        return False
    first = factors[0] if addend is None else addend
    width = factors[1].size(0) if addend is None else addend.size(-1)
    if not dropout and first.size(0) * width < _FEW and backend_name(first.device) == "numba":
        return False
    # Anything else is left to torch to broadcast, promote or refuse.
    if bias is not None and bias.shape != (width,):
        return False
    return first.dim() == 2 and all(
        x.dim() == 2 and x.size(0) == first.size(0) and x.dtype == first.dtype for x in factors[::2]
    )


def _plain(factors: list[Tensor], bias: Tensor | None, out: Tensor | None) -> Tensor:
    for place in range(0, len(factors), 2):
        x, weight = factors[place], factors[place + 1]
        if out is not None and bias is None and x.dim() == out.dim() == 2:
            out = torch.addmm(out, x, weight.t())
        else:
            product, bias = F.linear(x, weight, bias), None
            out = product if out is None else out + product
    assert out is not None
    return out if bias is None else out + bias.to(out.dtype)


def _fused(
    factors: list[Tensor], bias: Tensor | None, addend: Tensor | None, options: Epilogue
) -> Tensor:
    first = factors[0] if addend is None else addend
    bias = None if bias is None else bias.to(first.dtype)
    addend = None if addend is None else addend.contiguous()
    out, _ = _Dense.apply(addend, bias, options, backend_name(first.device), *factors)
    # PyG's normalised output may be changed in place, but backward needs this one.
    return out.clone() if options.normalize and out.requires_grad else out


class _Dense(torch.autograd.Function):
    """The norm is an output too, so that the backward pass can itself be differentiated."""

    @staticmethod
    def forward(
        ctx: Any, out: Any, bias: Tensor | None, options: Epilogue, backend: str, *factors: Tensor
    ) -> tuple[Tensor, Tensor | None]:
        launchers, norm = kernels(backend), None
        if out is not None:
            ctx.mark_dirty(out)
        for x, weight in zip(factors[::2], factors[1::2], strict=True):
            out = launchers.matmul(x, weight.t(), out)
        if bias is not None or options != Epilogue():
            norm = launchers.finish(out, bias, options)
        ctx.options, ctx.backend = options, backend
        ctx.set_materialize_grads(False)
        # Each factor is needed only for its partner's gradient.
        needs = ctx.needs_input_grad[4:]
        kept = [factor if needs[place ^ 1] else None for place, factor in enumerate(factors)]
        ctx.save_for_backward(out if options.relu or options.normalize else None, norm, *kept)
        return out, norm

    @staticmethod
    def backward(ctx: Any, grad: Any, grad_norm: Tensor | None) -> Any:
        out, norm, *factors = ctx.saved_tensors
        needs, grad_bias = ctx.needs_input_grad, None
        if grad is None and grad_norm is None:
            return (None,) * len(needs)
        is_plain = torch.is_grad_enabled() or is_mapped(grad_norm if grad is None else grad)
        launchers: Any = scatter if is_plain else kernels(ctx.backend)
        if grad is not None and ctx.options != Epilogue():
            may_split = ctx.backend == "numba" and not (is_plain or needs[0]) and grad_norm is None
            if may_split and launchers.suits_pieces(grad):
                with torch.autocast("cpu", enabled=False):
                    sums, rest = launchers.backward_in_pieces(grad, out, norm, ctx.options, factors)
                return None, sums if needs[1] else None, None, None, *rest
            grad, grad_bias = launchers.finish_backward(grad, out, norm, ctx.options)
        if grad_norm is not None:
            through_norm = (grad_norm.unsqueeze(1) * out).to(out.dtype)
            grad, grad_bias = through_norm if grad is None else grad + through_norm, None
        grad = grad.contiguous()
        if needs[1] and grad_bias is None:
            grad_bias = grad.sum(0)
        grads = [grad if needs[0] else None, grad_bias if needs[1] else None, None, None]
        with torch.autocast(grad.device.type, enabled=False):
            for x, weight in zip(factors[::2], factors[1::2], strict=True):
                grads.append(None if weight is None else launchers.matmul(grad, weight, None))
                grads.append(None if x is None else launchers.matmul(grad.t(), x, None))
        return tuple(grads)
