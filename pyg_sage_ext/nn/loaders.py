"""What `GraphSAGE.inference` needs to know of the loader that it is given."""

import copy
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import BatchSampler
from torch_geometric.data import Data
from torch_geometric.loader import NeighborLoader
from torch_geometric.sampler.base import SubgraphType
from tqdm import tqdm

from pyg_sage_ext.ops.blocks import Block
from pyg_sage_ext.ops.trimming import whole_block


def sees_whole_graph(loader: Any) -> bool:
    """Whether each of the loader's batches holds all the edges into its seeds, unchanged."""
    if not isinstance(loader, NeighborLoader) or not isinstance(loader.data, Data):
        return False
    sampler = loader.node_sampler
    return (
        isinstance(loader.data.edge_index, Tensor)
        and isinstance(loader.data.x, Tensor)
        and list(sampler.num_neighbors.get_values()) == [-1]
        and getattr(sampler, "sample_direction", None) == "forward"
        and SubgraphType(sampler.subgraph_type) == SubgraphType.directional
        and not sampler.is_temporal
        and sampler.edge_weight is None
        and loader.transform is None
        and loader.transform_sampler_output is None
    )


def in_node_order(loader: Any) -> tuple[Any, Tensor | None]:
    """A loader like this that gives node 0, 1, 2 and so on, and its inputs if they are not those.

    PyG's loop takes the n-th row that a layer computed for node n, whatever the loader's order.
    """
    if not isinstance(loader, NeighborLoader) or not isinstance(loader.data, Data):
        return loader, None
    nodes, count = loader.input_data.node, loader.data.num_nodes
    ids, order = nodes.sort()
    if not torch.equal(ids, torch.arange(count).to(ids)):
        raise ValueError(
            f"With a loader that samples, inference needs each of the {count} nodes once among "
            "the input_nodes. For only some nodes, give the loader num_neighbors=[-1]."
        )
    ordered, places = copy.copy(loader), order.tolist()
    batches = BatchSampler(places, loader.batch_size or 1024, drop_last=False)
    vars(ordered).update(sampler=places, batch_sampler=batches, _iterator=None, _tickets=None)
    return ordered, None if torch.equal(ids, nodes) else nodes


@torch.no_grad()
def infer_with_edge_attr(
    model: Any, loader: Any, device: Any, embedding_device: Any, progress_bar: bool, cache: bool
) -> Tensor:
    """PyG's loop, which would drop the edges' features. Here each batch's block carries them."""
    if model.training or model.jk_mode not in (None, "last"):
        raise AssertionError("With a loader that samples, inference needs eval() and no jk.")
    if len(loader.node_sampler.num_neighbors) != 1:
        raise AssertionError("inference needs a loader of one hop.")
    x, kept = loader.data.x.to(embedding_device), list(_blocks(loader)) if cache else None
    for layer in tqdm(range(model.num_layers), desc="Inference", disable=not progress_bar):
        outs = []
        for nodes, block, seeds in kept or _blocks(loader):
            rows = x[nodes.to(x.device)].to(device)
            outs.append(
                model.inference_per_layer(layer, rows, block.to(device), seeds).to(x.device)
            )
        x = torch.cat(outs)
    return x


def _blocks(loader: Any) -> Iterator[tuple[Tensor, Block, int]]:
    for batch in loader:
        edges, size = batch.get("edge_index", batch.get("adj_t")), len(batch.n_id)
        block = whole_block(edges, size, size).with_batch_attr(batch.edge_attr)
        yield batch.n_id, block, batch.batch_size
