"""How a model may run a layer on a block: by its fused path, by calling it, or not at all."""

from typing import Any

import torch
from torch import Tensor

from pyg_sage_ext.nn.fused import edge_dim, fused
from pyg_sage_ext.nn.internals import has_shipped_forward, has_shipped_steps, is_unhooked
from pyg_sage_ext.nn.reductions import is_row_wise
from pyg_sage_ext.ops.adjacency import Adjacency
from pyg_sage_ext.ops.features import as_dense
from pyg_sage_ext.ops.pending import Pending
from pyg_sage_ext.ops.rows import Rows


def is_direct(conv: Any, x: Tensor) -> bool:
    """Whether the layer's fused path may be run on `x` in place of calling it."""
    return has_shipped_forward(conv) and is_unhooked(conv) and fused(conv).serves(x)


def is_local(conv: Any) -> bool:
    """Whether the layer's output for a target is known to depend on that target's edges alone."""
    return (
        has_shipped_forward(conv)
        and has_shipped_steps(conv)
        and (fused(conv).has_kernels() or is_row_wise(conv.aggr_module))
    )


def run_on_block(
    conv: Any, source: Rows, target: Rows | None, block: Adjacency, alone: bool = True
) -> Pending:
    """The outputs of the block's targets, by the fused path where it may be taken."""
    if is_direct(conv, source.matrix):
        return fused(conv).on_block(source, target, block, alone)
    own = None if target is None else target.first(block.num_targets)
    return Pending.of(call_on_block(conv, source.first(block.num_sources), own, block))


def call_on_block(conv: Any, source: Tensor, target: Tensor | None, block: Adjacency) -> Tensor:
    """A layer that must be called as a module, on a block."""
    read_as = fused(conv).input_dtype if has_shipped_forward(conv) else None
    dtype = next(conv.parameters()).dtype if read_as is None else read_as(source)
    options: dict[str, Any] = {} if block.weight is None else {"edge_weight": block.weight}
    if edge_dim(conv) is not None:
        options["edge_attr"] = block.edge_attr
    if target is None:
        options["size"] = source.size(0), block.num_targets
        return conv((source.to(dtype), None), block.edge_index(), **options)
    if conv.flow == "source_to_target":
        return conv((source.to(dtype), target.to(dtype)), block.edge_index(), **options)
    # With the flow reversed PyG takes one node set, so the targets go in front of the sources.
    count, nodes = target.size(0), torch.cat([as_dense(target), as_dense(source)]).to(dtype)
    sources, targets = block.edge_index()
    return conv(nodes, torch.stack([targets, sources + count]), **options)[:count]
