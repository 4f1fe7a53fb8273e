"""Joining a sampler's output with the graph's attributes, into the batch that PyG would give."""

from typing import Any

import torch
from torch_geometric.data import Data, HeteroData
from torch_geometric.loader import utils
from torch_geometric.sampler import SamplerOutput

from pyg_sage_ext.loader.outputs import Output, by_type, mapped


def join(data: Any, out: Output, permutation: Any, custom_cls: Any) -> Any:
    """The batch's nodes and edges. `permutation` turns `out.edge` into places in `data`."""
    parts = (out.node, out.row, out.col, out.edge)
    if isinstance(data, Data):
        batch = utils.filter_data(data, *parts, permutation)
    elif isinstance(data, HeteroData):
        batch = utils.filter_hetero_data(data, *parts, permutation)
    elif isinstance(out, SamplerOutput):
        batch = utils.filter_custom_store(*data, *parts, custom_cls)
    else:
        batch = utils.filter_custom_hetero_store(*data, *parts, custom_cls)

    def edge_ids(name: Any, edge: torch.Tensor) -> torch.Tensor:
        order = by_type(permutation).get(name)
        return edge.long() if order is None else order[edge.long()]

    for field, values in ("n_id", out.node), ("e_id", mapped(out.edge, edge_ids)):
        for key, value in by_type(values).items():
            if value is not None and field not in store_of(batch, key):  # the user's own stays
                store_of(batch, key)[field] = value
    for field in ("batch", "num_sampled_nodes", "num_sampled_edges"):
        values = getattr(out, field)
        for key, value in (by_type(values) if isinstance(batch, Data) else values or {}).items():
            store_of(batch, key)[field] = value
    return batch


def store_of(batch: Any, key: Any) -> Any:
    """The attributes of a node type or an edge type. Setting one to None removes it."""
    return batch._store if key is None else batch[key]
