"""`GraphSAGE.forward_batch` on one of PyG's batches: checks and warnings, then the stage loop."""

import inspect
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch_geometric.data import Data, HeteroData

from pyg_sage_ext.nn.calls import is_local
from pyg_sage_ext.nn.notices import say_once
from pyg_sage_ext.nn.plans import Blocks
from pyg_sage_ext.nn.stages import Stack, mixing_norm, run
from pyg_sage_ext.ops.backend import needs_plain_torch
from pyg_sage_ext.ops.batches import BatchReader
from pyg_sage_ext.ops.checks import check_same_device
from pyg_sage_ext.ops.edges import holds_vectors, is_matrix, refuse_second_weight
from pyg_sage_ext.ops.rows import Rows


def forward_batch(
    model: torch.nn.Module,
    stack: Stack,
    forward: Callable[..., Tensor],
    batch: Data,
    x: Tensor | None,
    weighted: bool,
) -> Tensor:
    """The seeds' outputs. `forward` is the unbound function that `stack` stands for."""
    if isinstance(batch, HeteroData):
        raise TypeError(
            "forward_batch takes a homogeneous batch (Data), not a HeteroData. For a "
            "heterogeneous one, use to_minibatch(to_hetero(model, metadata))."
        )
    reader, depth = BatchReader(batch, "forward_batch"), len(stack.stages)
    if reader.hops() not in (None, depth):
        raise ValueError(
            f"The model has {depth} layer(s), but the batch was sampled with {reader.hops()} "
            "hop(s). Give the loader one fan-out per layer."
        )
    if type(model).forward is not forward:
        _warn_of_skipped_forward(model)
    rows, edges = _features(reader, x), reader.edges().get(None)
    weight = batch.edge_weight if weighted else None
    convs: list[Any] = [stage.convs[None] for stage in stack.stages]
    flipped = any(conv.flow != "source_to_target" for conv in convs)
    if reader.is_resampled():
        if flipped:
            raise ValueError("resample=True draws sources, so it needs flow='source_to_target'.")
        check_same_device("x", rows.matrix, "the model", next(model.parameters()))
    elif (cause := _needs_all_rows(stack, convs, edges)) or needs_plain_torch(rows.matrix):
        seeds = reader.seeds()[None]
        if cause:
            say_once(model, f"forward_batch computes every row, at about PyG's speed: {cause}", 3)
        x = rows.first(rows.count)
        x = x if rows.index is None else x.to(next(model.parameters()).dtype)
        return forward(model, x, edges, weight)[:seeds]

    refuse_second_weight(edges, weight)
    minibatch = reader.minibatch(depth, flipped)
    if reader.is_resampled():
        minibatch = minibatch.to(rows.matrix.device)
        weight = None if weight is None else weight.to(rows.matrix.device)
    if not (is_matrix(edges) and convs[0].fuse):  # else its values are the weights
        blocks = [{None: layer[None].weighted(weight)} for layer in minibatch.blocks]
        minibatch = replace(minibatch, blocks=blocks)  # type: ignore[arg-type]
    return run(stack, {None: rows}, Blocks(minibatch))[None]


def _features(reader: BatchReader, x: Any) -> Rows:
    rows = reader.features(x).get(None)
    if rows is None:
        raise ValueError("The batch has no features. Pass the whole graph's matrix as x.")
    if rows.matrix.dim() != 2 or not rows.matrix.is_floating_point():
        found = f"{rows.matrix.dtype} {list(rows.matrix.shape)}"
        raise ValueError(f"x must be a float tensor [nodes, width], but is {found}.")
    return rows


def _needs_all_rows(stack: Stack, convs: list[Any], edges: Any) -> str | None:
    """Why dropping rows could change the seeds' values, with the way out."""
    if (norm := mixing_norm(stack)) is not None:
        return (
            f"{type(norm).__name__} takes statistics over all the batch's nodes. Use "
            "norm='layer_norm' with norm_kwargs={'mode': 'node'}, or for a batch norm "
            "to_minibatch(model, batch_norm='kept_rows')."
        )
    flows = {conv.flow for conv in convs}
    if not all(map(is_local, convs)):
        return (
            "a layer is overridden, hooked or explained, or its aggregation pads, so one node's "
            "output may depend on the others. The package's own layers and variants have no such "
            "cost."
        )
    if len(flows) > 1 or (
        is_matrix(edges) and (flows != {"source_to_target"} or holds_vectors(edges))
    ):
        return "the layers need one flow, and a sparse matrix needs plain weights and the default."
    return None


@torch.compiler.disable
def _warn_of_skipped_forward(model: torch.nn.Module) -> None:
    own = getattr(inspect.unwrap(type(model).forward), "__code__", None)
    frame = inspect.currentframe()
    while frame is not None and frame.f_code is not own:
        frame = frame.f_back
    if frame is None:  # else that forward is the caller
        say_once(
            model,
            f"forward_batch does not run {type(model).__name__}.forward, so whatever that adds "
            "to GraphSAGE's is skipped. Use to_minibatch(model), which runs it.",
            5,
        )
