"""Which of PyG's aggregation modules the kernels can stand in for."""

from typing import Any

from torch import Tensor
from torch_geometric.nn import aggr

from pyg_sage_ext.kernels import scatter
from pyg_sage_ext.kernels.interface import accumulator
from pyg_sage_ext.nn.internals import is_plain, is_unhooked

_FUSED = {
    aggr.MeanAggregation: "mean",
    aggr.SumAggregation: "sum",
    aggr.MaxAggregation: "max",
    aggr.MinAggregation: "min",
}
# The others may pad every node's messages to the longest list, so that nodes affect each other.
_ROW_WISE = (
    *_FUSED,
    aggr.MulAggregation,
    aggr.StdAggregation,
    aggr.VarAggregation,
    aggr.SoftmaxAggregation,
    aggr.PowerMeanAggregation,
)
_COLUMN_WISE = (*_ROW_WISE, aggr.MedianAggregation)


def _parts(module: Any) -> list[Any]:
    return list(module.aggrs) if is_plain(module, aggr.MultiAggregation) else [module]


def reduction(module: Any) -> str | None:
    """The kernels' name for `module`, if it is a single one of theirs."""
    return _FUSED.get(type(module)) if module is not None and is_unhooked(module) else None


def reductions(module: Any) -> list[Any]:
    """`reduction` for each part of `module`."""
    return [reduction(part) for part in _parts(module)]


def combined(module: Any, outs: list[Tensor]) -> Tensor:
    return outs[0] if len(outs) == 1 else module.combine(outs)


def aggregate_width(module: Any, width: int) -> int:
    """The width of what a module of the kernels' makes of messages `width` wide."""
    return module.get_out_channels(width) if isinstance(module, aggr.MultiAggregation) else width


def is_row_wise(module: Any) -> bool:
    """Whether a target's result depends on its own messages alone."""
    return all(type(part) in _ROW_WISE for part in _parts(module))


def is_column_wise(module: Any) -> bool:
    """Whether `module` treats each column alike and alone, so that it takes any width."""
    mixes = isinstance(module, aggr.MultiAggregation) and module.mode in ("proj", "attn")
    return not mixes and all(
        type(part) in _COLUMN_WISE and getattr(part, "channels", 1) == 1 for part in _parts(module)
    )


def first_best(messages: Tensor, index: Tensor, size: int, dim: int, reduce: str) -> Tensor:
    """Max or min over `dim`. Unlike PyG's, it gives a tie's whole gradient to the first edge."""
    messages = messages.transpose(0, dim)
    rest = list(messages.shape[1:])
    flat = messages.unsqueeze(-1).flatten(1)
    out = scatter.reduce_messages(flat, index, size, reduce)
    return out.reshape([size] + rest).transpose(0, dim)  # noqa: RUF005


def aggregate_messages(
    module: Any, messages: Tensor, index: Tensor, ptr: Tensor | None, size: Any, dim: int
) -> Tensor:
    """``module(messages, index)``, with the kernels' rules for ties and for 16-bit sums."""
    names, index = reductions(module), index.long()
    if size is None or not messages.is_floating_point() or not any(names):
        return module(messages, index, ptr=ptr, dim_size=size, dim=dim)
    outs, dtype = [], messages.dtype
    for part, name in zip(_parts(module), names, strict=True):
        if name in ("max", "min"):
            outs.append(first_best(messages, index, size, dim, name))
        elif name is None or dtype == accumulator(dtype):
            outs.append(part(messages, index, ptr=ptr, dim_size=size, dim=dim))
        else:
            outs.append(part(messages.float(), index, ptr=ptr, dim_size=size, dim=dim).to(dtype))
    return combined(module, outs)
