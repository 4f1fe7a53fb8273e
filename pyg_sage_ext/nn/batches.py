"""`GraphSAGE.forward_batch`: `to_minibatch`, with a shortcut for a model that is only stages."""

import inspect
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch_geometric.data import Data, HeteroData

from pyg_sage_ext.nn.deferred.arguments import Signature, Wrap
from pyg_sage_ext.nn.deferred.layers import is_cuttable, is_row_wise, reads_edges
from pyg_sage_ext.nn.deferred.running import run_on_batch
from pyg_sage_ext.nn.deferred.tensor import current
from pyg_sage_ext.nn.internals import is_plain, is_unhooked
from pyg_sage_ext.nn.notices import say_once
from pyg_sage_ext.nn.plans import Blocks
from pyg_sage_ext.nn.stages import Stack, mixing_norm, run
from pyg_sage_ext.ops.backend import needs_plain_torch
from pyg_sage_ext.ops.batches import NO_FEATURES, BatchReader
from pyg_sage_ext.ops.checks import check_same_device
from pyg_sage_ext.ops.edges import is_matrix, refuse_matrix, refuse_second_weight
from pyg_sage_ext.ops.rows import Rows


def forward_batch(model: Any, base: Any, batch: Data, x: Tensor | None, weighted: bool) -> Tensor:
    """The seeds' outputs. `model` is of the class `base`, whose forward its stages stand for."""
    if isinstance(batch, HeteroData):
        raise TypeError(
            "forward_batch takes a homogeneous batch (Data), not a HeteroData. For a "
            "heterogeneous one, use to_minibatch(to_hetero(model, metadata))."
        )
    reader, stack = BatchReader(batch, "forward_batch"), model._sage_stack()
    if reader.hops() not in (None, depth := len(stack.stages)):
        raise ValueError(
            f"The model has {depth} layer(s), but the batch was sampled with {reader.hops()} "
            "hop(s). Give the loader one fan-out per layer."
        )
    edges, weight = reader.edges().get(None), batch.edge_weight if weighted else None
    is_extended = type(model).forward is not base.forward or not is_unhooked(model)
    if is_extended and not _is_called_by_subclass(model, base):
        if reader.is_resampled():
            raise ValueError(
                f"With resample=True, forward_batch cannot run {type(model).__name__}'s own "
                "forward or hooks. Give each layer its block from to_blocks(batch)."
            )
        signature = Signature(model, "forward")
        given = {"edge_weight": None} if not weighted and "edge_weight" in signature.keys else {}

        def call(features: dict[Any, Tensor], wrap: Wrap) -> Any:
            args, kwargs = signature.arguments(reader, features, wrap, given)
            return model(*args, **kwargs)

        return _traced(model, call, reader, x)

    rows, edge_attr = _features(reader, x), batch.edge_attr if model.supports_edge_attr else None
    if reader.is_resampled() or _is_only_blocks(model, stack, rows, edges):
        return _on_blocks(model, stack, reader, rows, edges, weight, edge_attr)
    given_edges = edges, weight, edge_attr
    return _traced(model, lambda xs, _: base.forward(model, xs[None], *given_edges), reader, x)


@torch.compiler.disable
def _traced(model: Any, call: Callable[..., Any], reader: BatchReader, x: Any) -> Tensor:
    out, report = run_on_batch(model, call, reader, x)
    if (warning := report.warning("forward_batch")) is not None:
        say_once(model, warning, 5)
    return out


def _is_only_blocks(model: Any, stack: Stack, rows: Rows, edges: Any) -> bool:
    """Whether a trace would defer every step, and so arrive at the blocks of the batch."""
    convs: list[Any] = [stage.convs[None] for stage in stack.stages]
    steps = [model.act, *map(model._modules.get, ("jk", "lin"))]
    steps += [model.classifier] if model._sage_classifies else []
    return (
        current.trace is None
        and not needs_plain_torch(rows.matrix)
        and all(is_cuttable(conv) and reads_edges(conv, edges) for conv in convs)
        and len({conv.flow for conv in convs}) == 1
        and mixing_norm(stack) is None
        and all(map(is_unhooked, model.norms.modules()))
        and is_plain(model.dropout, torch.nn.Dropout)
        and all(map(is_row_wise, steps))
    )


def _on_blocks(
    model: Any,
    stack: Stack,
    reader: BatchReader,
    rows: Rows,
    edges: Any,
    weight: Tensor | None,
    edge_attr: Tensor | None,
) -> Tensor:
    convs: list[Any] = [stage.convs[None] for stage in stack.stages]
    flipped = any(conv.flow != "source_to_target" for conv in convs)
    refuse_second_weight(edges, weight)
    refuse_matrix(edges, edge_attr)
    minibatch = reader.minibatch(len(convs), flipped)
    if reader.is_resampled():
        if flipped:
            raise ValueError("resample=True draws sources, so it needs flow='source_to_target'.")
        check_same_device("x", rows.matrix, "the model", next(model.parameters()))
        minibatch = minibatch.to(rows.matrix.device)
        weight = None if weight is None else weight.to(rows.matrix.device)
        edge_attr = None if edge_attr is None else edge_attr.to(rows.matrix.device)
    if not (is_matrix(edges) and convs[0].fuse):  # else its values are the weights
        cut = (layer[None].weighted(weight) for layer in minibatch.blocks)
        blocks = [{None: block.with_batch_attr(edge_attr)} for block in cut]
        minibatch = replace(minibatch, blocks=blocks)  # type: ignore[arg-type]
    return run(stack, {None: rows}, Blocks(minibatch))[None]


def _features(reader: BatchReader, x: Any) -> Rows:
    rows = reader.features(x).get(None)
    if rows is None:
        raise ValueError(NO_FEATURES)
    if rows.matrix.dim() != 2 or not rows.matrix.is_floating_point():
        found = f"{rows.matrix.dtype} {list(rows.matrix.shape)}"
        raise ValueError(f"x must be a float tensor [nodes, width], but is {found}.")
    return rows


@torch.compiler.disable
def _is_called_by_subclass(model: Any, base: type) -> bool:
    """Whether the model's own forward or forward_batch is the caller, which adds the rest."""
    own = type(model).__mro__[: type(model).__mro__.index(base)]
    methods = [vars(kind).get(name) for kind in own for name in ("forward", "forward_batch")]
    codes = {getattr(inspect.unwrap(each), "__code__", None) for each in methods if each}
    frame = inspect.currentframe()
    while frame is not None and frame.f_code not in codes:
        frame = frame.f_back
    return frame is not None
