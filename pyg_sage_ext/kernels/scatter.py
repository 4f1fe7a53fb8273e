"""The launchers in plain PyTorch: the oracle for the other backends, on any device."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from pyg_sage_ext.kernels.interface import NORM_FLOOR, KeyedTail, Offers, Transposed, accumulator

offers = Offers()

# GELU's approximation is ``x * sigmoid(x * (GELU_LINEAR + GELU_CUBIC * x**2))``.
GELU_LINEAR = math.sqrt(8 / math.pi)
GELU_CUBIC = 0.044715 * GELU_LINEAR


def empty(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
    return torch.empty(shape, dtype=dtype, device=device)


def survey(source: Tensor, target: Tensor) -> Tensor:
    unsorted = (target[1:] < target[:-1]).any().to(target.dtype)
    return torch.stack([*source.aminmax(), *target.aminmax(), unsorted]).long()


def compress(
    source: Tensor,
    target: Tensor,
    num_targets: int,
    dtype: torch.dtype,
    keep_order: bool,
    is_sorted: bool,
) -> tuple[Tensor, Tensor, Tensor | None]:
    if is_sorted:
        col = source.to(dtype, copy=True)
        order = torch.arange(len(col), dtype=dtype, device=col.device) if keep_order else None
        return _pointers(target, num_targets), col, order
    target, order = target.sort(stable=True)
    col = source[order].to(dtype)
    return _pointers(target, num_targets), col, order.to(dtype) if keep_order else None


def transpose(rowptr: Tensor, col: Tensor, num_sources: int) -> Transposed:
    source, position = col.sort(stable=True)
    row = torch.searchsorted(rowptr[1:], position, right=True, out_int32=col.dtype == torch.int32)
    return Transposed(_pointers(source, num_sources), row, position.to(col.dtype))


def _pointers(index: Tensor, size: int) -> Tensor:
    # Unlike bincount, a search never asks the device how long its result is.
    return torch.searchsorted(index, torch.arange(size + 1, device=index.device))


def owners(rowptr: Tensor, num_edges: int) -> Tensor:
    """The row of each edge."""
    return torch.repeat_interleave(rowptr.diff(), output_size=num_edges)


def prepend(rowptr: Tensor, col: Tensor, heads: Tensor) -> Tensor:
    num_edges, num_rows = col.size(0), heads.size(0)
    head_places = rowptr[:-1] + torch.arange(num_rows, device=col.device)
    edge_places = owners(rowptr, num_edges) + torch.arange(1, num_edges + 1, device=col.device)
    out = col.new_zeros(num_edges + num_rows)
    return out.index_copy(0, head_places, heads).index_copy(0, edge_places, col)


# The next three functions are differentiable and compile under TorchScript and to ONNX.


def find_winners(messages: Tensor, target: Tensor, num_targets: int, largest: bool) -> Tensor:
    """For each target and column, the first NaN or best message; ``len(messages)`` if none."""
    score = messages.detach() if largest else -messages.detach()
    index = target.long().unsqueeze(1).expand_as(score)
    shape = [num_targets, score.size(1)]
    best = score.new_full(shape, float("-inf")).scatter_reduce(0, index, score, "amax")
    wins = (score == best.gather(0, index)) | score.isnan()
    place = torch.arange(score.size(0), device=score.device).unsqueeze(1)
    none = torch.zeros_like(best, dtype=torch.long) + score.size(0)
    return none.scatter_reduce(0, index, torch.where(wins, place, score.size(0)), "amin")


def pick(messages: Tensor, winner: Tensor) -> Tensor:
    """Each element of `winner`'s message, and 0 where it is ``len(messages)``."""
    return torch.cat([messages, messages.new_zeros([1, messages.size(1)])]).gather(0, winner)


def reduce_messages(messages: Tensor, target: Tensor, num_targets: int, reduce: str) -> Tensor:
    """Reduce [edges, width] messages, in any order, to their targets."""
    if reduce == "max" or reduce == "min":
        return pick(messages, find_winners(messages, target, num_targets, reduce == "max"))
    index = target.long().unsqueeze(1)
    total = messages.new_zeros([num_targets, messages.size(1)])
    total = total.scatter_add(0, index.expand_as(messages), messages)
    if reduce == "sum":
        return total
    count = index.new_zeros([num_targets, 1]).scatter_add(0, index, torch.ones_like(index))
    return total / count.clamp(min=1).to(total.dtype)


def messages_of(x: Tensor, source: Tensor, weight: Tensor | None) -> Tensor:
    """The [edges, width] tensor that the fused backends avoid."""
    messages = x.index_select(0, source.long()).to(accumulator(x.dtype))
    return messages if weight is None else messages * weight.unsqueeze(1)


def reduce_rows(
    x: Tensor,
    rowptr: Tensor,
    col: Tensor,
    weight: Tensor | None,
    reduce: str,
    dtype: torch.dtype,
    keep_winner: bool,
    longest: int | None = None,
) -> tuple[Tensor, Tensor | None]:
    messages, target = messages_of(x, col, weight), owners(rowptr, len(col))
    if not keep_winner:
        return reduce_messages(messages, target, len(rowptr) - 1, reduce).to(dtype), None
    winner = find_winners(messages, target, len(rowptr) - 1, reduce == "max")
    out = pick(messages, winner).to(dtype)
    return out, winner.masked_fill(winner == len(col), -1).to(col.dtype)


def edge_gradients(
    grad: Tensor, rowptr: Tensor, row: Tensor, position: Tensor, mean: bool, winner: Tensor | None
) -> Tensor:
    """The gradient of each edge's message."""
    share = messages_of(grad, row, None)
    if mean:
        share = share / rowptr.diff()[row].unsqueeze(1)
    if winner is not None:
        share = torch.where(winner[row] == position.unsqueeze(1), share, 0)
    return share


def spread_rows(
    grad: Tensor,
    rowptr: Tensor,
    transposed: Transposed,
    weight: Tensor | None,
    mean: bool,
    winner: Tensor | None,
) -> Tensor:
    colptr, row, position = transposed
    share = edge_gradients(grad, rowptr, row, position, mean, winner)
    if weight is not None:
        share = share * weight[position].unsqueeze(1)
    return reduce_messages(share, owners(colptr, len(row)), len(colptr) - 1, "sum").to(grad.dtype)


def edge_dots(
    x: Tensor, grad: Tensor, rowptr: Tensor, col: Tensor, mean: bool, winner: Tensor | None
) -> Tensor:
    position = torch.arange(len(col), device=col.device)
    share = edge_gradients(grad, rowptr, owners(rowptr, len(col)), position, mean, winner)
    return (share * messages_of(x, col, None)).sum(1)


def matmul(a: Tensor, b: Tensor, out: Tensor | None, adds: bool = True) -> Tensor:
    if out is None:
        return a @ b
    return out.addmm_(a, b) if adds else torch.mm(a, b, out=out)


def dropout_threshold(dropout: float) -> int:
    """An element is kept if its 24 random bits reach this."""
    return round(dropout * 2**24)


def kept(shape: torch.Size, tail: KeyedTail, device: torch.device) -> Tensor:
    """The dropout mask: a hash of key, row and column, so that no backend stores it.

    All arithmetic is modulo 2**32, which vectorises on every processor.
    """

    def mix(bits: Tensor) -> Tensor:  # MurmurHash3's finaliser
        bits = bits & 0xFFFFFFFF
        bits = ((bits ^ (bits >> 16)) * 0x85EBCA6B) & 0xFFFFFFFF
        bits = ((bits ^ (bits >> 13)) * 0xC2B2AE35) & 0xFFFFFFFF
        return bits ^ (bits >> 16)

    row = torch.arange(shape[0], device=device).unsqueeze(1)
    column = torch.arange(shape[1], device=device)
    stream = mix(row + (tail.key & 0xFFFFFFFF)) ^ (tail.key >> 32)
    return mix(stream + column * 0x9E3779B9) >> 8 >= dropout_threshold(tail.dropout)


def _drop(values: Tensor, tail: KeyedTail) -> Tensor:
    # A product rather than a choice: as in torch's dropout, a dropped NaN stays NaN.
    return values * kept(values.shape, tail, values.device) * (1 / (1 - tail.dropout))


def activate(values: Tensor, act: str | None) -> Tensor:
    if act is None or act == "relu":
        return values.relu() if act else values
    return F.gelu(values, approximate="tanh" if act == "gelu_tanh" else "none")


def column_moments(h: Tensor) -> tuple[Tensor, Tensor]:
    variance, mean = torch.var_mean(h.to(accumulator(h.dtype)), 0, correction=0)
    return mean, variance


def column_products(x: Tensor, index: Tensor | None, pivot: Tensor) -> tuple[Tensor, Tensor]:
    rows = ((x if index is None else x[index]) - pivot).double()
    return rows.sum(0), rows.t() @ rows


def _standardized(h: Tensor, eps: float | None) -> tuple[Tensor, Tensor | None]:
    """The rows at mean 0 and variance 1, and the factor that scaled each."""
    if eps is None:
        return h, None
    centered = h - h.mean(1, keepdim=True)
    scale = (centered.square().mean(1, keepdim=True) + eps).rsqrt()
    return centered * scale, scale


def _biased(h: Tensor, bias: Tensor | None) -> Tensor:
    h = h.to(accumulator(h.dtype))
    return h if bias is None else h + bias


def _scaled(values: Tensor, weight: Tensor | None) -> Tensor:
    return values if weight is None else values * weight


def finish(
    h: Tensor,
    bias: Tensor | None,
    tail: KeyedTail,
    residual: Tensor | None = None,
    out: Tensor | None = None,
) -> None:
    values, norm = _biased(h, bias), tail.norm
    if norm is not None:
        values = _biased(_scaled(_standardized(values, norm.eps)[0], norm.weight), norm.bias)
    values = activate(values, tail.act)
    if tail.normalize:
        values = values / torch.linalg.vector_norm(values, dim=1, keepdim=True).clamp(NORM_FLOOR)
    if tail.dropout:
        values = _drop(values, tail)
    (h if out is None else out).copy_(values if residual is None else values + residual)


def finish_backward(
    grad: Tensor, h: Tensor, bias: Tensor | None, tail: KeyedTail
) -> tuple[Tensor, Tensor]:
    """Differentiable, so that it serves every backend's second derivatives."""
    grad, values, norm = grad.to(accumulator(grad.dtype)), _biased(h, bias), tail.norm
    if norm is not None:
        standard, scale = _standardized(values, norm.eps)
        values = _biased(_scaled(standard, norm.weight), norm.bias)
    if tail.dropout:
        grad = _drop(grad, tail)
    if tail.normalize:
        active = activate(values, tail.act)
        length = torch.linalg.vector_norm(active, dim=1, keepdim=True)
        unit = active / length.clamp(NORM_FLOOR)
        along = (grad * unit).sum(1, keepdim=True) * (length >= NORM_FLOOR)
        grad = (grad - along * unit) / length.clamp(NORM_FLOOR)
    if tail.act == "relu":
        grad = grad.masked_fill(values <= 0, 0)
    elif tail.act is not None:
        approximate = "tanh" if tail.act == "gelu_tanh" else "none"
        grad = torch.ops.aten.gelu_backward(grad, values, approximate=approximate)
    sums = []
    if norm is not None:
        sums = [(grad * standard).sum(0), grad.sum(0)]
        grad = _scaled(grad, norm.weight)
        if scale is not None:
            along = (grad * standard).mean(1, keepdim=True)
            grad = (grad - grad.mean(1, keepdim=True) - along * standard) * scale
    return grad.to(h.dtype), torch.stack([grad.sum(0), *sums])
