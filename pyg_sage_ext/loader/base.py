"""What the node loader and the link loader add to PyG's."""

import copy
import inspect
import multiprocessing
from collections.abc import Iterator
from types import MethodType
from typing import Any

from torch import Tensor
from torch.utils.data import DataLoader
from torch_geometric.data import Data
from torch_geometric.loader.base import DataLoaderIterator
from torch_geometric.sampler.base import NumNeighbors, SubgraphType

from pyg_sage_ext.loader.epochs import Positions, Ticket, Tickets
from pyg_sage_ext.loader.features import Features, may_be_mapped, node_stores
from pyg_sage_ext.loader.join import join
from pyg_sage_ext.loader.neighbor_sampler import NeighborSampler
from pyg_sage_ext.loader.on_device import extras_of, hand_over
from pyg_sage_ext.loader.outputs import Output, by_type, mapped, resampled_blocks
from pyg_sage_ext.loader.transforms import transformed
from pyg_sage_ext.ops.blocks import Sample
from pyg_sage_ext.ops.transfer import host_by_default
from pyg_sage_ext.sampling.keys import keyed, new_key


def sampler_for(data: Any, given: Any, num_neighbors: Any, **options: Any) -> Any:
    """A new sampler with these options, or the `given` one if it does not contradict them."""
    if given is None:
        return NeighborSampler(data, num_neighbors, **options)
    if not options.pop("directed"):
        options["subgraph_type"] = "induced"
    defaults = inspect.signature(NeighborSampler).parameters
    options["subgraph_type"] = SubgraphType(options["subgraph_type"]).value
    asked = {name: value for name, value in options.items() if value != defaults[name].default}
    agrees = {
        "subgraph_type": lambda value: SubgraphType(value) == given.subgraph_type,
        "time_attr": lambda _: given.is_temporal,
        "weight_attr": lambda _: given.edge_weight is not None,
        "is_sorted": lambda _: True,
        "num_neighbors": lambda value: _fanouts(value) == _fanouts(given.num_neighbors),
    }
    if num_neighbors is not None and hasattr(given, "num_neighbors"):
        asked["num_neighbors"] = num_neighbors
    for name, value in asked.items():
        if not (agrees[name](value) if name in agrees else getattr(given, name) == value):
            raise ValueError(
                f"{name} is {value!r}, but the neighbor_sampler was built otherwise, and would "
                "ignore it. Give both the same value."
            )
    return given


def _fanouts(value: Any) -> Any:
    values = (value if isinstance(value, NumNeighbors) else NumNeighbors(value)).values
    return {k: list(v) for k, v in values.items()} if isinstance(values, dict) else list(values)


_Base: Any = DataLoader  # the type checker cannot see PyG's classes between it and ours


class Loader(_Base):
    """Goes before one of PyG's loaders among a class's bases."""

    _SAMPLER: str  # the attribute in which that loader keeps its sampler
    data: Any
    filter_per_worker: bool
    transform: Any
    transform_sampler_output: Any

    def _set_up(self, fetch_features: bool, filter_per_worker: bool | None) -> None:
        """Call after PyG's constructor, with the user's own `filter_per_worker`."""
        self._features = Features(self.data, fetch_features)
        self.__dict__["dataset"] = Positions(len(self.dataset))
        self._tickets: Tickets | None = None
        if filter_per_worker is None and self._would_copy_features():
            self.filter_per_worker = False

    def _would_copy_features(self) -> bool:
        """Starting a worker by any means but a fork copies all that it is given."""
        if self.num_workers == 0 or not may_be_mapped(self.data):
            return False
        context = self.multiprocessing_context or multiprocessing
        method = context.get_start_method(allow_none=True)
        return (method or multiprocessing.get_all_start_methods()[0]) != "fork"

    @property
    def _index_sampler(self) -> Tickets:
        if self._tickets is None:
            self._tickets = Tickets(super()._index_sampler, self.generator)
        return self._tickets

    @host_by_default()
    def __iter__(self) -> Any:
        if self._iterator is not None:
            new_key(self.generator)  # torch draws a seed for each epoch, unless workers persist
        iterator = super().__iter__()
        self._index_sampler.begin()
        return iterator

    def _get_iterator(self) -> Iterator[Any]:
        if self.filter_per_worker or not self._would_copy_features():
            return super()._get_iterator()
        light = copy.copy(self)
        light.__dict__.update(data=None, _features=None, transform=None)
        light.__dict__.update(collate_fn=MethodType(type(self).collate_fn, light))
        return DataLoaderIterator(_Base._get_iterator(light), self.filter_fn)

    @host_by_default()
    def collate_fn(self, index: Any) -> Any:
        """Sample around the inputs at the positions `index`."""
        with keyed(index.key if isinstance(index, Ticket) else new_key(self.generator)):
            return super().collate_fn(index)

    def filter_fn(self, out: Output) -> Any:
        """Join a sampler's output with the graph's attributes."""
        if self.transform_sampler_output:
            out = self.transform_sampler_output(out)
        batch = self._joined(out)
        if self.transform is None:
            return batch
        return transformed(self.transform, batch, self.data, self._features.fetches)

    @host_by_default()
    def _joined(self, out: Output) -> Any:
        sampler, permutation = getattr(self, self._SAMPLER), None
        extras = None if self.transform_sampler_output else extras_of(sampler, out)
        if extras is not None:
            out = copy.copy(out)
            out.edge = extras.edge_ids
        elif isinstance(sampler, NeighborSampler):
            out = sampler._with_edge_ids(out)
        else:
            permutation = sampler.edge_permutation
        sizes = by_type(getattr(sampler, "num_nodes", None) or _count_nodes(self.data))
        batch = join(self._features.hidden(self.data, sizes), out, permutation, self.custom_cls)
        self._features.restore(batch, self.data, by_type(out.node))
        self._add_inputs(batch, out)

        if hasattr(sampler, "num_neighbors"):
            resampled = getattr(sampler, "_resample", False)
            blocks = resampled_blocks(out, batch.edge_weight) if resampled else None
            rows = mapped(out.node, lambda _, nodes: nodes.long())
            batch._sample = Sample(rows, _count_hops(sampler.num_neighbors), blocks)
        hand_over(batch, sampler, out, extras)
        if hasattr(sampler, "num_neighbors"):
            batch._sample = batch._sample._replace(ids=_own_ids(batch))
        return batch

    def _add_inputs(self, batch: Any, out: Output) -> None:
        """Say in `batch` which of its rows are the seeds or the links."""
        raise NotImplementedError


def _own_ids(batch: Any) -> dict[Any, Any] | None:
    """By these, a model can find each node's features after a transform has moved the nodes."""
    rows = by_type(batch._sample.rows)
    ids = {
        kind: n_id.clone() if isinstance(n_id, Tensor) else copy.copy(n_id)
        for kind, store in node_stores(batch)
        if (n_id := store.get("n_id")) is not None and n_id is not rows.get(kind)
    }
    return ids or None


def _count_hops(fanouts: Any) -> int:
    return (fanouts if isinstance(fanouts, NumNeighbors) else NumNeighbors(fanouts)).num_hops


def _count_nodes(data: Any) -> Any:
    if isinstance(data, tuple | list):
        return {}
    return data.num_nodes if isinstance(data, Data) else data.num_nodes_dict
