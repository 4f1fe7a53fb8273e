"""PyG's neighbour sampler, on our sampling core."""

import contextlib
import copy
import dataclasses
from collections.abc import Iterator
from contextvars import ContextVar
from functools import cached_property
from typing import Any, Literal

import numpy as np
import torch
import torch_geometric.sampler as pyg
from numpy.typing import NDArray
from torch import Tensor
from torch_geometric.data import Data
from torch_geometric.sampler.base import DataType, NumNeighbors, SubgraphType

from pyg_sage_ext.kernels.numba.sampling.draws import gather
from pyg_sage_ext.loader.outputs import Output, by_type, mapped, to_pyg, with_dtype
from pyg_sage_ext.ops.blocks import EdgeType
from pyg_sage_ext.ops.features import check_range
from pyg_sage_ext.ops.transfer import host_by_default
from pyg_sage_ext.sampling.expand import expand
from pyg_sage_ext.sampling.hidden import both_directions
from pyg_sage_ext.sampling.keys import next_key
from pyg_sage_ext.sampling.limits import checked_fanouts, checked_nodes, checked_times
from pyg_sage_ext.sampling.sampler import Sampler
from pyg_sage_ext.sampling.topology import Topology

_hidden: ContextVar[dict[EdgeType, Tensor] | None] = ContextVar("hidden", default=None)


@contextlib.contextmanager
def hiding(links: dict[EdgeType, Tensor] | None) -> Iterator[None]:
    """Keep `links` out of what is sampled in the block, through PyG's calls in between."""
    token = _hidden.set(links)
    try:
        yield
    finally:
        _hidden.reset(token)


class NeighborSampler(pyg.NeighborSampler):
    """PyG's `NeighborSampler`, needing neither pyg-lib nor torch-sparse.

    Pass it to PyG's own loaders as `neighbor_sampler=`. Draws follow `torch.manual_seed`.

    Args:
        data: A `Data`, a `HeteroData` or a `(FeatureStore, GraphStore)` pair.
        num_neighbors: The fan-out of each hop, or such a list per edge type. -1 takes all edges.
        subgraph_type: "directional" (the edges drawn), "bidirectional" (those and their
            reverses) or "induced" (every edge among the nodes drawn).
        replace: Draw with replacement.
        disjoint: Give each seed a subgraph of its own. Temporal sampling always does.
        temporal_strategy: "uniform" or "last", among the edges no later than the seed.
        time_attr: The attribute that holds a time per node, [N], or per edge, [E].
        weight_attr: The attribute that holds a sampling weight per edge, [E].
        is_sorted: Whether the edges are sorted by target. The result is right either way.
        share_memory: Put the compressed graph in shared memory.
        directed: Deprecated by PyG. False means `subgraph_type="induced"`.
        sample_direction: "forward" draws a node's incoming edges, "backward" its outgoing ones.

    Example:
        >>> import torch
        >>> from torch_geometric.data import Data
        >>> from torch_geometric.loader import NodeLoader
        >>> from pyg_sage_ext import NeighborSampler
        >>> data = Data(x=torch.randn(100, 8), edge_index=torch.randint(100, (2, 1000)))
        >>> loader = NodeLoader(data, node_sampler=NeighborSampler(data, [5, 3]), batch_size=16)
        >>> next(iter(loader)).batch_size
        16
    """

    # PyG's attributes: one value for a homogeneous graph, else a dict by type.
    edge_types: Any
    num_nodes: Any
    node_time: Any
    edge_time: Any
    _edge_weight: Any
    colptr: Tensor
    row: Tensor

    _sampler: Sampler | None = None

    @host_by_default()
    def __init__(
        self,
        data: Any,
        num_neighbors: Any,
        subgraph_type: SubgraphType | str = "directional",
        replace: bool = False,
        disjoint: bool = False,
        temporal_strategy: str = "uniform",
        time_attr: str | None = None,
        weight_attr: str | None = None,
        is_sorted: bool = False,
        share_memory: bool = False,
        directed: bool = True,
        sample_direction: Literal["forward", "backward"] = "forward",
    ) -> None:
        # The parent would sort the edges unchecked and ask for pyg-lib. With no graph and this
        # subgraph type it only stores the options.
        super().__init__(
            Data(num_nodes=0),
            num_neighbors,
            subgraph_type=SubgraphType.induced,
            replace=replace,
            disjoint=disjoint,
            temporal_strategy=temporal_strategy,
            directed=directed,
        )
        if directed:
            self.subgraph_type = SubgraphType(subgraph_type)
        elif SubgraphType(subgraph_type) == SubgraphType.bidirectional:
            raise ValueError("directed=False means subgraph_type='induced', not 'bidirectional'.")
        if sample_direction not in ("forward", "backward"):
            raise ValueError(
                f"sample_direction is {sample_direction!r}, but must be 'forward' or 'backward'."
            )
        backward = sample_direction == "backward"
        if backward and time_attr is not None:
            raise NotImplementedError("time_attr needs sample_direction='forward', as in PyG.")
        self.sample_direction = sample_direction
        self.data_type = DataType.from_data(data)
        self._graph = Topology.for_loader(data, time_attr, weight_attr, backward)
        if share_memory:
            for relation in self._graph.relations.values():
                relation.share_memory()
        self._set_pyg_attributes()
        self._resample = False
        self._warm_up(self._configured())  # refuses bad options now, not in a worker

    def _warm_up(self, sampler: Sampler) -> None:
        """Load the kernels, which each forked worker of each epoch would otherwise do again."""
        if self._graph.device.type == "cpu":
            seeds = {kind: np.arange(min(size, 1)) for kind, size in self._graph.num_nodes.items()}
            plan, times = sampler.plan, np.zeros(len(seeds), np.int64)
            small = dataclasses.replace(plan, fanouts={name: [1] for name in plan.fanouts}, hops=1)
            self._with_edge_ids(to_pyg(expand(self._graph, seeds, times, small, 0, {}), plan))

    def _set_pyg_attributes(self) -> None:
        graph = self._graph
        times = {name: r.time for name, r in graph.relations.items() if r.time is not None}
        weights = {name: r.weight for name, r in graph.relations.items() if r.weight is not None}
        times = {} if graph.node_time else times
        self.node_types, self.edge_types = list(graph.num_nodes), list(graph.relations)
        del self.perm, self.colptr, self.row
        if not self.is_hetero:
            self.num_nodes = graph.num_nodes[None]
            self.colptr, self.row = graph.relations[None].rowptr, graph.relations[None].col
            self.node_time, self.edge_time = graph.node_time.get(None), times.get(None)
            self._edge_weight = weights.get(None)
            return
        names = self.to_rel_type = {name: "__".join(name) for name in self.edge_types}
        self.to_edge_type = {joined: name for name, joined in names.items()}
        self.num_nodes = graph.num_nodes
        self.colptr_dict = {names[name]: r.rowptr for name, r in graph.relations.items()}
        self.row_dict = {names[name]: r.col for name, r in graph.relations.items()}
        self.node_time = graph.node_time or None
        self.edge_time = {names[name]: time for name, time in times.items()} or None
        self._edge_weight = {names[name]: weight for name, weight in weights.items()} or None

    @property
    def num_neighbors(self) -> NumNeighbors:
        """The fan-outs, under the edge types of `data` in either direction."""
        return self._num_neighbors

    @num_neighbors.setter
    def num_neighbors(self, value: Any) -> None:
        if isinstance(value, range | np.ndarray | Tensor):
            value = list(value) if isinstance(value, range) else value.tolist()
        self._num_neighbors = value if isinstance(value, NumNeighbors) else NumNeighbors(value)

    @property
    def edge_weight(self) -> Any:
        """The sampling weights, in the order of `perm`. New ones apply from the next batch on."""
        return self._edge_weight

    @edge_weight.setter
    def edge_weight(self, value: Any) -> None:
        if hasattr(self, "_graph"):  # PyG's constructor sets it earlier
            names = self.to_edge_type if self.is_hetero else {None: None}
            given = {} if value is None else by_type(value)
            self._graph = self._graph.with_weights({names[key]: given[key] for key in given})
        self._edge_weight = value

    @cached_property
    def perm(self) -> Any:
        """The int64 edge id at each position that the sampler returns; None if they are equal."""
        # Only PyG's loaders ask for it: ours read the 32-bit original.
        perm = {
            name: None if r.edge_id is None else r.edge_id.to(self._graph.device, torch.int64)
            for name, r in self._graph.relations.items()
        }
        return perm if self.is_hetero else perm[None]

    @host_by_default()
    def sample_from_nodes(self, inputs: pyg.NodeSamplerInput) -> Output:
        """Sample around the seeds `inputs.node`, [B]."""
        return with_dtype(super().sample_from_nodes(inputs), self._graph.dtype)

    @host_by_default()
    def sample_from_edges(self, inputs: pyg.EdgeSamplerInput, neg_sampling: Any = None) -> Output:
        """Sample around both ends of the links `inputs.row`, `inputs.col`, and of negatives."""
        return with_dtype(super().sample_from_edges(inputs, neg_sampling), self._graph.dtype)

    def _sample(self, seed: Any, seed_time: Any = None) -> Output:
        sampler, key = self._configured(), next_key()
        seeds = self._checked_seeds(by_type(seed))
        times = self._seed_times(seeds, by_type(seed_time))
        without = both_directions(_hidden.get() or {}, self._graph.relations)
        backward = self.sample_direction == "backward"
        if backward:
            without = {name: pairs.flip(0) for name, pairs in without.items()}
        out = to_pyg(sampler.draw(seeds, key, without, times), sampler.plan)
        if SubgraphType(self.subgraph_type) == SubgraphType.bidirectional:
            # On CUDA, PyG's merging of an edge with its reverse gives either one's id.
            for field in ("node", "row", "col", "edge"):
                setattr(out, field, mapped(getattr(out, field), lambda _, index: index.cpu()))
        if backward:
            out.row, out.col = out.col, out.row
        return out

    def _with_edge_ids(self, out: Output) -> Output:
        """`out` with each edge's place in the user's edges, instead of its position in ours."""

        def look_up(name: Any, position: Tensor) -> Tensor:
            edge_id = self._graph.relations[name].edge_id
            if edge_id is None:
                return position
            if position.device.type != "cpu":
                return self.perm[position]
            # A subclass or a transform may have changed the positions.
            position = position.long().contiguous()
            check_range("The sampled edge {}", position, len(edge_id), "edge_index")
            ids = np.empty(len(position), np.int64)
            gather(edge_id.numpy(), position.numpy(), ids)
            return torch.from_numpy(ids)

        out = copy.copy(out)
        out.edge = mapped(out.edge, look_up)
        return out

    def __getstate__(self) -> dict[str, Any]:
        return {k: v for k, v in self.__dict__.items() if k not in ("perm", "_sampler")}

    def _configured(self) -> Sampler:
        """The sampler for the options as they are now: PyG lets users change them at any time."""
        subgraph_type = SubgraphType(self.subgraph_type)
        if self.temporal_strategy not in ("uniform", "last"):
            raise ValueError(
                f"temporal_strategy is {self.temporal_strategy!r}, but must be 'uniform' or 'last'."
            )
        latest = self.temporal_strategy == "last"
        if latest and not self.is_temporal:
            raise ValueError("temporal_strategy='last' needs time_attr. Give it, or drop this.")
        if latest and self.edge_weight is not None:
            raise ValueError(
                "temporal_strategy='last' leaves nothing for weight_attr to choose. Drop one."
            )
        if self.disjoint and subgraph_type == SubgraphType.induced:
            raise ValueError(
                "'disjoint' sampling not supported with subgraph_type='induced' (temporal "
                "sampling is always disjoint). Use 'directional' or 'bidirectional'."
            )
        if self._resample and (
            self.is_hetero
            or subgraph_type != SubgraphType.directional
            or self.sample_direction != "forward"
        ):
            raise ValueError(
                "resample=True needs a homogeneous graph, subgraph_type='directional' and "
                "sample_direction='forward'."
            )
        if self.is_hetero:
            fanouts = self.num_neighbors.get_values(self.edge_types)
        else:
            fanouts = {None: self.num_neighbors.values}
        sampler = Sampler(
            self._graph,
            {name: checked_fanouts(each, self.replace) for name, each in fanouts.items()}
            or [0] * self.num_neighbors.num_hops,
            replace=bool(self.replace),
            disjoint=bool(self.disjoint),
            latest=latest,
            induced=subgraph_type == SubgraphType.induced,
            resample=self._resample,
        )
        last = self._sampler  # which may hold the graph on a device
        if last is not None and last.topology is self._graph and last.plan == sampler.plan:
            return last
        self._sampler = sampler
        return sampler

    def _check_inputs(self, kind: Any, nodes: Tensor, time: Any, name: str) -> None:
        self._seed_times(self._checked_seeds({kind: nodes}, name), {kind: time})

    def _index_links(self, name: EdgeType) -> None:
        """Builds what hiding links of `name` reads, or each new worker would build it again."""
        no_links = torch.empty(2, 0, dtype=torch.int64)
        for relation in both_directions({name: no_links}, self._graph.relations):
            self._graph.by_source(relation)

    def _checked_seeds(self, seeds: dict[Any, Tensor], name: str = "seed") -> dict[Any, Tensor]:
        sizes = self._graph.num_nodes
        for kind in seeds.keys() - sizes.keys():
            known = f"has the node types {list(sizes)}" if self.is_hetero else "is homogeneous"
            raise ValueError(f"The seeds have node type {kind!r}, but the graph {known}.")
        return {kind: checked_nodes(ids, sizes[kind], name, kind) for kind, ids in seeds.items()}

    def _seed_times(self, seeds: dict[Any, Tensor], given: dict[Any, Any]) -> NDArray | None:
        if not self.is_temporal:
            if any(time is not None for time in given.values()):
                raise ValueError("The seeds have times, but the sampler has no time_attr.")
            return None
        times = []
        for kind, nodes in seeds.items():
            if given.get(kind) is not None:
                times.append(checked_times(given[kind], len(nodes), "The seed time").numpy())
            elif kind in self._graph.node_time:
                times.append(self._graph.node_time[kind][nodes].numpy())
            else:
                raise ValueError(
                    "The seed nodes have no time of their own, so temporal sampling needs "
                    "input_time."
                )
        return np.concatenate(times)
