"""From any of PyG's sampled batches to the seeds' outputs."""

from typing import Any

import torch
from torch import Tensor
from torch_geometric.data import Data

from ..ops.adjacency import Adjacency
from ..ops.backend import needs_plain_torch
from ..ops.blocks import MiniBatch, Sample, trim
from ..ops.checks import check_same_device
from ..ops.features import check_range, is_sparse, take_rows, to_csr
from .stages import is_local, mixes_rows, run_blocks

_LINK_FIELDS = ("edge_label_index", "src_index", "dst_pos_index", "dst_neg_index")


def forward_batch(model: Any, batch: Data, x: Tensor | None) -> Tensor:
    if isinstance(batch, MiniBatch):
        assert x is not None
        return run_blocks(model, x, batch.rows.get(None), [each[None] for each in batch.blocks])
    if not isinstance(batch, Data):
        raise TypeError(
            f"forward_batch takes a homogeneous batch (Data), not a {type(batch).__name__}. "
            "For a heterogeneous one, call the model that to_hetero returns."
        )
    sample: Sample | None = getattr(batch, "_sample", None)
    _check_depth(model.num_layers, batch, sample)
    x, rows = _features(batch, x, sample)
    num_nodes = x.size(0) if rows is None else rows.size(0)
    if sample is not None and sample.blocks is not None:
        return run_blocks(model, x, rows, _own_blocks(model, sample.blocks, num_nodes, x))

    edges = batch.edge_index if batch.edge_index is not None else batch.get("adj_t")
    seeds = _count_seeds(batch, num_nodes)
    conv = model.convs[0]
    if (
        needs_plain_torch(x)
        or not all(is_local(other) and other.flow == conv.flow for other in model.convs)
        or any(map(mixes_rows, model.norms))
    ):
        x = x if rows is None else take_rows(x, rows).to(next(model.parameters()).dtype)
        return model._forward(x, edges, batch.edge_weight)[:seeds]
    nodes = x if rows is None else x.new_empty(num_nodes, 0, layout=torch.strided)
    adjacency = conv._adjacency((nodes, nodes), edges, None, batch.edge_weight)
    return run_blocks(model, x, rows, trim(adjacency, seeds, model.num_layers))


def _check_depth(depth: int, batch: Data, sample: Sample | None) -> None:
    if sample is not None:
        hops = sample.hops
    elif batch.get("num_sampled_nodes") is not None:
        hops = len(batch.num_sampled_nodes) - 1
    else:
        return  # torch-sparse's sampler does not say
    if hops != depth:
        raise ValueError(
            f"The model has {depth} layer(s), but the batch was sampled with {hops} hop(s). "
            "Give the loader one fan-out per layer."
        )


def _features(batch: Data, x: Any, sample: Sample | None) -> tuple[Tensor, Tensor | None]:
    """The matrix to read and, if it is the whole graph's, each node's row in it."""
    if (x is None) == (batch.x is None):
        raise ValueError(
            "The batch has no features. Pass the whole graph's matrix as x."
            if x is None
            else "The batch has features, and x is given too. Leave out x, or build the loader "
            "with fetch_features=False."
        )
    matrix = batch.x if x is None else x
    if not isinstance(matrix, Tensor) or matrix.dim() != 2 or not matrix.is_floating_point():
        found = f"{matrix.dtype} {list(matrix.shape)}" if torch.is_tensor(matrix) else type(matrix)
        raise ValueError(f"x must be a float tensor [nodes, width], but is {found}.")
    if x is None:
        return to_csr(matrix) if is_sparse(matrix) else matrix, None
    rows = batch.get("n_id") if sample is None else sample.rows
    if rows is None:
        raise ValueError("The batch has no n_id to find its nodes in x by.")
    if "n_id" in batch and len(batch.n_id) != len(rows):
        raise ValueError(
            "The batch's nodes changed after sampling, so their rows in x are unknown. "
            "Build the loader with fetch_features=True."
        )
    # Checking before the move costs no wait when the loader ran on the host.
    check_range("The batch's node {}", rows, x.size(0), "x")
    return x, rows.to(x.device, non_blocking=x.is_cuda)


def _count_seeds(batch: Data, num_nodes: int) -> int:
    ends = [batch[name].flatten() for name in _LINK_FIELDS if name in batch]
    if "batch_size" in batch:
        seeds = int(batch.batch_size)
    elif ends:
        seeds = int(torch.cat(ends).max()) + 1 if sum(map(len, ends)) else 0
    else:
        raise ValueError(
            "forward_batch takes a batch from a neighbour loader, but this has no batch_size. "
            "For a whole graph, call the model itself."
        )
    if not 0 <= seeds <= num_nodes:
        raise ValueError(f"The batch has {seeds} seeds, but {num_nodes} nodes.")
    return seeds


def _own_blocks(model: Any, blocks: list[Adjacency], num_nodes: int, x: Tensor) -> list[Adjacency]:
    if blocks[0].num_sources != num_nodes:
        raise ValueError(
            f"The batch was drawn with {blocks[0].num_sources} nodes, but now has {num_nodes}. "
            "With resample=True, a transform cannot add or drop nodes."
        )
    if any(conv.flow != "source_to_target" for conv in model.convs):
        raise ValueError("resample=True draws sources, so it needs flow='source_to_target'.")
    check_same_device("x", x, "the model", next(model.parameters()))
    return [block.to(x.device) for block in blocks]
