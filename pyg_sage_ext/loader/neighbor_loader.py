"""PyG's `NeighborLoader`, on our sampler."""

import copy
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import torch_geometric.loader as pyg
from torch import Tensor
from torch_geometric.data import Data, HeteroData
from torch_geometric.sampler.base import SubgraphType

from pyg_sage_ext.loader.base import Loader, sampler_for
from pyg_sage_ext.loader.join import store_of
from pyg_sage_ext.loader.neighbor_sampler import NeighborSampler
from pyg_sage_ext.loader.outputs import Output, by_type
from pyg_sage_ext.ops.transfer import host_by_default


class NeighborLoader(Loader, pyg.NeighborLoader):
    """Batches of seed nodes with their sampled neighbourhoods.

    It takes PyG's arguments and gives PyG's batches, and needs neither pyg-lib nor torch-sparse.
    `torch.manual_seed` fixes the batches, whatever the number of threads or workers.

    A batch's first `batch_size` nodes are its seeds, and `n_id` holds each node's id in `data`.

    Args:
        data: A `Data`, a `HeteroData` or a `(FeatureStore, GraphStore)` pair.
        num_neighbors: The fan-out of each hop, or such a list per edge type. -1 takes all edges.
        input_nodes: The seeds: ids, a mask, or None for all. With node types, `(type, seeds)`.
        input_time: The seeds' times, in place of those in `time_attr`.
        replace: Draw with replacement.
        subgraph_type: Which edges a batch holds: "directional" (those drawn), "bidirectional"
            (those and their reverses) or "induced" (every edge among its nodes).
        disjoint: Give each seed a subgraph of its own. Temporal sampling always does.
        temporal_strategy: "uniform" or "last", among the edges no later than the seed.
        time_attr: The attribute that holds a time per node or per edge.
        weight_attr: The attribute that holds a sampling weight per edge.
        transform: A function that is applied to each batch.
        transform_sampler_output: A function that is applied to the sampler's output.
        is_sorted: Whether the edges are sorted by target. The result is right either way.
        filter_per_worker: Whether the workers fetch the features, or the main process does.
        neighbor_sampler: A sampler to use in place of a new one.
        directed: Deprecated by PyG. False means `subgraph_type="induced"`.
        fetch_features: With False, batches have no `x`. Give the whole graph's matrix to a model
            from `to_minibatch`, or to `GraphSAGE.forward_batch`, which reads it in place.
        resample: Draw anew for every layer, as the paper's Algorithm 2 does. Only
            `GraphSAGE.forward_batch` and `to_blocks` tell the layers' edges apart.
        **kwargs: For `torch.utils.data.DataLoader`, such as `batch_size` and `shuffle`.

    Example:
        >>> import torch
        >>> from torch_geometric.data import Data
        >>> from pyg_sage_ext import NeighborLoader
        >>> data = Data(x=torch.randn(100, 8), edge_index=torch.randint(100, (2, 1000)))
        >>> batch = next(iter(NeighborLoader(data, [5, 3], batch_size=4)))
        >>> batch.n_id[: batch.batch_size]
        tensor([0, 1, 2, 3])
    """

    _SAMPLER = "node_sampler"

    @host_by_default()
    def __init__(
        self,
        data: Any,
        num_neighbors: Any,
        input_nodes: Any = None,
        input_time: Tensor | None = None,
        replace: bool = False,
        subgraph_type: SubgraphType | str = "directional",
        disjoint: bool = False,
        temporal_strategy: str = "uniform",
        time_attr: str | None = None,
        weight_attr: str | None = None,
        transform: Callable | None = None,
        transform_sampler_output: Callable | None = None,
        is_sorted: bool = False,
        filter_per_worker: bool | None = None,
        neighbor_sampler: Any = None,
        directed: bool = True,
        *,
        fetch_features: bool = True,
        resample: bool = False,
        **kwargs: Any,
    ) -> None:
        sampler = sampler_for(
            data,
            neighbor_sampler,
            num_neighbors,
            replace=replace,
            subgraph_type=subgraph_type,
            disjoint=disjoint,
            temporal_strategy=temporal_strategy,
            time_attr=time_attr,
            weight_attr=weight_attr,
            is_sorted=is_sorted,
            directed=directed,
        )
        if resample:
            if transform_sampler_output or not isinstance(sampler, NeighborSampler):
                raise ValueError(
                    "resample=True needs the output of this package's NeighborSampler unchanged: "
                    "drop transform_sampler_output, or the other neighbor_sampler."
                )
            sampler = copy.copy(sampler)
            sampler._resample = True
            sampler._configured()
        super().__init__(
            data,
            num_neighbors,
            input_nodes=_checked_inputs(input_nodes, data),
            input_time=input_time,
            time_attr=time_attr,
            transform=transform,
            transform_sampler_output=transform_sampler_output,
            filter_per_worker=filter_per_worker,
            neighbor_sampler=sampler,
            **kwargs,
        )
        self._set_up(fetch_features, filter_per_worker)
        if isinstance(sampler, NeighborSampler):  # refuse a bad seed now, not in some late batch
            inputs = self.input_data
            sampler._check_inputs(inputs.input_type, inputs.node, inputs.time, "seed")

    def _add_inputs(self, batch: Any, out: Output) -> None:
        if out.orig_row is not None and out.orig_col is not None:
            for name, row in by_type(out.orig_row).items():
                edges = torch.stack([row, by_type(out.orig_col)[name]])
                (batch if name is None else batch[name])._orig_edge_index = edges
        seeds = store_of(batch, self.input_data.input_type if isinstance(out.node, dict) else None)
        seeds["input_id"], seeds["seed_time"] = out.metadata[:2]
        seeds["batch_size"] = len(out.metadata[0])


def _checked_inputs(nodes: Any, data: Any) -> Any:
    """`input_nodes` in a form that PyG reads rightly. Its own checks are bare assertions."""
    if isinstance(nodes, str):
        nodes = (nodes, None)
    if isinstance(nodes, tuple | list) and nodes and isinstance(nodes[0], str):
        if isinstance(data, Data):
            raise ValueError(f"input_nodes names the type {nodes[0]!r}, but data is homogeneous.")
        if isinstance(data, HeteroData) and nodes[0] not in data.node_types:
            raise ValueError(f"input_nodes names {nodes[0]!r}, not one of {data.node_types}.")
        kind, seeds = nodes
        return kind if seeds is None else (kind, _as_tensor(seeds))  # stores fail on (kind, None)
    if isinstance(data, HeteroData) or (nodes is None and not isinstance(data, Data)):
        raise ValueError("This graph needs input_nodes: a node type, or (node type, seeds).")
    return _as_tensor(nodes)


def _as_tensor(nodes: Any) -> Any:
    if isinstance(nodes, int | tuple | list | np.ndarray):
        # PyG casts these to integers, and so takes a mask for the ids 0 and 1, and 0.5 for 0.
        exact = torch.tensor(nodes, device="cpu")
        is_ids = not exact.frac().any() if exact.is_floating_point() else exact.dtype != torch.bool
        nodes = torch.tensor(nodes, dtype=torch.int64, device="cpu") if is_ids else exact
    if isinstance(nodes, Tensor) and nodes.dim() != 1:
        raise ValueError(f"input_nodes must have shape [n], but has shape {list(nodes.shape)}.")
    return nodes
