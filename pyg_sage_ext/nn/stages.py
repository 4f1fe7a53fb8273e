"""A model run stage by stage on checked adjacencies. A stage is a layer with the norm, activation
and dropout that follow it."""

from typing import Any

import torch
import torch_geometric.nn
from torch import Tensor

from ..ops.adjacency import Adjacency
from ..ops.features import as_dense, take_rows
from .internals import has_shipped_forward, has_shipped_steps, is_plain, is_unhooked
from .reductions import is_row_wise

_ROW_NORMS = (torch.nn.Identity, torch.nn.LayerNorm, torch.nn.RMSNorm)


def is_direct(conv: Any, x: Tensor) -> bool:
    """Whether the layer's fused steps may be run on `x` in place of calling it."""
    return has_shipped_forward(conv) and is_unhooked(conv) and conv._fuses(x)


def mixes_rows(norm: Any) -> bool:
    """Whether one node's value may depend on the others that `norm` is given."""
    if type(norm) is torch_geometric.nn.LayerNorm:
        return norm.mode != "node"
    norm = norm.module if type(norm) is torch_geometric.nn.BatchNorm else norm
    if type(norm) in (torch.nn.BatchNorm1d, torch.nn.SyncBatchNorm):
        return norm.training or norm.running_mean is None
    return type(norm) not in _ROW_NORMS


def is_local(conv: Any) -> bool:
    """Whether the layer's output for a target is known to depend on that target's edges alone."""
    return (
        has_shipped_forward(conv)
        and has_shipped_steps(conv)
        and (conv._has_kernels() or is_row_wise(conv.aggr_module))
    )


def has_tail(model: Any, index: int) -> bool:
    return index < model.num_layers - 1 or model.jk_mode is not None


def fused_tail(model: Any, index: int) -> bool:
    """Whether all that stands between the layer and its dropout is at most a ReLU."""
    return is_plain(model.norms[index], torch.nn.Identity) and (
        model.act is None or is_plain(model.act, torch.nn.ReLU)
    )


def tail(model: Any, index: int, x: Tensor, batch: Any = None, batch_size: Any = None) -> Tensor:
    """The norm and activation after layer `index`."""
    if model.act is not None and model.act_first:
        x = model.act(x)
    norm = model.norms[index]
    x = norm(x, batch, batch_size) if model.supports_norm_batch else norm(x)
    return x if model.act is None or model.act_first else model.act(x)


def call_on_block(conv: Any, source: Tensor, target: Tensor, block: Adjacency) -> Tensor:
    """A layer that must be called as a module, on a block."""
    dtype, weights = next(conv.parameters()).dtype, {}
    if block.weight is not None:
        weights["edge_weight"] = block.weight
    if conv.flow == "source_to_target":
        return conv((source.to(dtype), target.to(dtype)), block.edge_index(), **weights)
    # With the flow reversed PyG takes one node set, so the targets go in front of the sources.
    count, nodes = target.size(0), torch.cat([as_dense(target), as_dense(source)]).to(dtype)
    sources, targets = block.edge_index()
    return conv(nodes, torch.stack([targets, sources + count]), **weights)[:count]


def run_whole(model: Any, x: Tensor, adjacency: Adjacency, batch: Any, batch_size: Any) -> Tensor:
    """Every node's output. Every layer is direct. Dropout is torch's, as in PyG's model."""
    outs = []
    for index, conv in enumerate(model.convs):
        is_fused = has_tail(model, index) and fused_tail(model, index)
        x = conv._run(x, x, adjacency, is_fused and model.act is not None)
        if has_tail(model, index):
            x = model.dropout(x if is_fused else tail(model, index, x, batch, batch_size))
            outs += [x] if hasattr(model, "jk") else []
    return model._head(x, outs)


def run_blocks(model: Any, x: Tensor, rows: Tensor | None, blocks: list[Adjacency]) -> Tensor:
    """The outputs of the last block's targets. The first one's sources are `x`, or ``x[rows]``."""
    outs, count = [], blocks[0].num_sources
    x, rows = (take_rows(x, slice(count)), None) if rows is None else (x, rows[:count])
    rate = model.dropout.p if is_plain(model.dropout, torch.nn.Dropout) else None
    for index, (conv, block) in enumerate(zip(model.convs, blocks, strict=True)):
        is_fused = False
        if is_direct(conv, x):
            is_fused = has_tail(model, index) and fused_tail(model, index) and rate is not None
            dropout = rate if is_fused and model.dropout.training else 0.0
            x = conv._run_block(x, rows, block, is_fused and model.act is not None, dropout)
        else:
            x = x if rows is None else take_rows(x, rows)
            x = call_on_block(conv, x, take_rows(x, slice(block.num_targets)), block)
        if has_tail(model, index):
            x = x if is_fused else model.dropout(tail(model, index, x))
            outs.append(x)
        rows = None
    seeds = blocks[-1].num_targets
    return model._head(x, [out[:seeds] for out in outs] if hasattr(model, "jk") else [])
