"""PyG's `LinkNeighborLoader`, on our sampler."""

from collections.abc import Callable
from typing import Any

import torch
import torch_geometric.loader as pyg
from torch import Tensor
from torch_geometric.loader.utils import get_edge_label_index
from torch_geometric.sampler import NegativeSampling
from torch_geometric.sampler.base import SubgraphType

from pyg_sage_ext.loader.base import Loader, sampler_for
from pyg_sage_ext.loader.join import store_of
from pyg_sage_ext.loader.negatives import KeyedNegatives
from pyg_sage_ext.loader.neighbor_sampler import NeighborSampler, hiding
from pyg_sage_ext.loader.outputs import Output
from pyg_sage_ext.ops.blocks import ends
from pyg_sage_ext.ops.checks import check_edge_index
from pyg_sage_ext.ops.transfer import host_by_default


class LinkNeighborLoader(Loader, pyg.LinkNeighborLoader):
    """Batches of links, with negatives, and the sampled neighbourhoods of all their ends.

    It takes PyG's arguments and gives PyG's batches, and needs neither pyg-lib nor torch-sparse.
    `torch.manual_seed` fixes the batches and their negatives, whatever the number of threads or
    workers. A batch's `edge_label_index` and `edge_label` hold its links and their negatives.

    Args:
        data: A `Data`, a `HeteroData` or a `(FeatureStore, GraphStore)` pair.
        num_neighbors: The fan-out of each hop, or such a list per edge type. -1 takes all edges.
        edge_label_index: The links, [2, L], or None for all. With edge types, `(type, links)`.
        edge_label: A label per link.
        edge_label_time: A time per link, for temporal sampling.
        neg_sampling: "binary", "triplet", or a `NegativeSampling`.
        neg_sampling_ratio: Deprecated by PyG. The number of binary negatives per link.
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
        exclude_links: Sample each batch as if its own links were not in the graph, in either
            direction. By default, as in PyG, a link to predict that is also an edge of `data` may
            carry messages, which shows the model its answer. The reverse of the edge type
            `(a, "r", b)` is `(b, "rev_r", a)` or, without one, every type from `b` to `a` that
            has no such partner.
        **kwargs: For `torch.utils.data.DataLoader`, such as `batch_size` and `shuffle`.

    Example:
        >>> import torch
        >>> from torch_geometric.data import Data
        >>> from pyg_sage_ext import LinkNeighborLoader
        >>> path = Data(edge_index=torch.tensor([[0, 1, 1, 2], [1, 0, 2, 1]]), num_nodes=3)
        >>> batch = next(iter(LinkNeighborLoader(path, [-1], exclude_links=True)))
        >>> batch.n_id[batch.edge_label_index].tolist(), batch.n_id[batch.edge_index].tolist()
        ([[0], [1]], [[2], [1]])
    """

    _SAMPLER = "link_sampler"
    neg_sampling: Any
    _excludes_links = False

    @host_by_default()
    def __init__(
        self,
        data: Any,
        num_neighbors: Any,
        edge_label_index: Any = None,
        edge_label: Tensor | None = None,
        edge_label_time: Tensor | None = None,
        replace: bool = False,
        subgraph_type: SubgraphType | str = "directional",
        disjoint: bool = False,
        temporal_strategy: str = "uniform",
        neg_sampling: Any = None,
        neg_sampling_ratio: float | None = None,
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
        exclude_links: bool = False,
        **kwargs: Any,
    ) -> None:
        if neg_sampling is not None and neg_sampling_ratio:
            raise ValueError("neg_sampling_ratio would replace neg_sampling. Give one of the two.")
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
        if exclude_links and not isinstance(sampler, NeighborSampler):
            raise ValueError(
                "exclude_links=True needs this package's NeighborSampler. Drop neighbor_sampler."
            )
        _check_links(data, edge_label_index)
        super().__init__(
            data,
            num_neighbors,
            edge_label_index=edge_label_index,
            edge_label=edge_label,
            edge_label_time=edge_label_time,
            neg_sampling=neg_sampling,
            neg_sampling_ratio=neg_sampling_ratio,
            time_attr=time_attr,
            transform=transform,
            transform_sampler_output=transform_sampler_output,
            filter_per_worker=filter_per_worker,
            neighbor_sampler=sampler,
            **kwargs,
        )
        self._set_up(fetch_features, filter_per_worker)
        self._excludes_links = exclude_links
        if type(self.neg_sampling) is NegativeSampling:  # a subclass draws in its own way
            self.neg_sampling = KeyedNegatives(self.neg_sampling)

        inputs = self.input_data  # refuse a bad link now, not in some late batch
        for name, values in ("edge_label", inputs.label), ("edge_label_time", inputs.time):
            if values is not None and len(values) != len(inputs.row):
                raise ValueError(
                    f"{name} has {len(values)} entries, but there are {len(inputs.row)} links."
                )
        if isinstance(sampler, NeighborSampler):
            for kind, nodes in zip(ends(inputs.input_type), (inputs.row, inputs.col), strict=True):
                sampler._check_inputs(kind, nodes, inputs.time, "link end")
            if exclude_links:
                sampler._index_links(inputs.input_type)

    @host_by_default()
    def collate_fn(self, index: Any) -> Any:
        """Sample around both ends of the links at the positions `index`."""
        if not self._excludes_links:
            return super().collate_fn(index)
        links = self.input_data[index]
        with hiding({links.input_type: torch.stack([links.row, links.col])}):
            return super().collate_fn(index)

    def _add_inputs(self, batch: Any, out: Output) -> None:
        name = self.input_data.input_type if isinstance(out.node, dict) else None
        links, (sources, targets) = store_of(batch, name), (store_of(batch, k) for k in ends(name))
        links["input_id"], *given = out.metadata
        if self.neg_sampling is None or self.neg_sampling.is_binary():
            links["edge_label_index"], links["edge_label"], links["edge_label_time"] = given[:3]
            return
        sources["src_index"], targets["dst_pos_index"], targets["dst_neg_index"] = given[:3]
        sources["seed_time"] = targets["seed_time"] = given[3]
        links["edge_label_index"] = links["edge_label_time"] = None  # the whole graph's, if any


def _check_links(data: Any, links: Any) -> None:
    try:
        index = get_edge_label_index(data, links)[1]
    except AssertionError:  # PyG's own checks give no message
        raise ValueError(
            "This graph needs edge_label_index: one of its edge types, or (edge type, links)."
        ) from None
    check_edge_index(index)
