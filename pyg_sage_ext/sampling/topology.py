"""A graph's edges, checked and compressed once for sampling, walks and inference."""

from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from pyg_sage_ext.kernels.interface import Transposed
from pyg_sage_ext.kernels.numba.adjacency import transpose
from pyg_sage_ext.ops.adjacency import Adjacency
from pyg_sage_ext.ops.blocks import EdgeType, NodeType, ends
from pyg_sage_ext.sampling.containers import Parts, edge_values, read_parts
from pyg_sage_ext.sampling.limits import checked_times, checked_weights
from pyg_sage_ext.sampling.relation import Relation


@dataclass
class Topology:
    """Everything is keyed by node or edge type; in a homogeneous graph that key is None."""

    num_nodes: dict[NodeType, int]
    relations: dict[EdgeType, Relation]
    node_time: dict[NodeType, Tensor]
    device: torch.device  # of the user's edges and of `adjacency`; `relations` are on the host
    dtype: torch.dtype  # of the user's edges, which the indices of a loader's batch follow
    spare_slots: list[dict[NodeType, NDArray]] = field(default_factory=list)

    @staticmethod
    def from_edges(
        edges: dict[EdgeType, Tensor],
        num_nodes: dict[NodeType, int],
        weights: dict[EdgeType, Tensor] | None = None,
        times: dict[EdgeType, Tensor] | None = None,
        attrs: dict[EdgeType, Tensor] | None = None,
    ) -> "Topology":
        """Check and compress `edges`, each [2, E]. `weights`, each [E], scale the messages.

        `attrs`, each [E, width], are the edges' features. With `times`, each
        relation also keeps its edges' places in `edges`.
        """
        parts = Parts(dict(num_nodes), edges, edge_time=times or {})
        topology = _build(parts, weights or {}, {}, keep_ids=bool(times or attrs))
        for name, attr in (attrs or {}).items():
            relation = topology.relations[name]
            relation.edge_attr = attr if relation.edge_id is None else attr[relation.edge_id]
        return topology

    @staticmethod
    def of(data: Any) -> "Topology":
        """The edges of a `Data`, a `HeteroData` or a pair of stores, with their `edge_weight`."""
        return _build(read_parts(data, None), edge_values(data, "edge_weight"), {})

    @staticmethod
    def for_loader(
        data: Any, time_attr: str | None, weight_attr: str | None, backward: bool
    ) -> "Topology":
        """With each edge's place in `data`, by which a loader finds the edges' attributes.

        `weight_attr` names sampling weights. With `backward`, every edge is turned round.
        """
        if weight_attr is not None and isinstance(data, tuple | list):
            raise NotImplementedError(
                f"weight_attr={weight_attr!r} needs a Data or HeteroData, not a pair of stores."
            )
        parts, weights = read_parts(data, time_attr), edge_values(data, weight_attr)
        if weight_attr is not None and not weights:
            raise KeyError(f"weight_attr is {weight_attr!r}, but no edges have such an attribute.")
        return _build(parts, {}, weights, time_attr, backward=backward, keep_ids=True)

    def adjacency(self, name: EdgeType = None) -> Adjacency:
        """One relation as the layers read it, on `device`. On the host it is no copy."""
        if name not in self._adjacencies:
            relation = self.relations[name]
            size, weight = self.num_nodes[relation.source], relation.message_weight
            whole = Adjacency(relation.rowptr, relation.col, size, weight)
            if relation.edge_attr is not None:
                whole = whole.with_edge_attr(relation.edge_attr)
            self._adjacencies[name] = whole.to(self.device)
        return self._adjacencies[name]

    def adjacencies(self) -> dict[EdgeType, Adjacency]:
        return {name: self.adjacency(name) for name in self.relations}

    def by_source(self, name: EdgeType) -> Transposed:
        """One relation grouped by source, on the host, for looking up given links."""
        if name not in self._by_source:
            relation = self.relations[name]
            size = self.num_nodes[relation.source]
            self._by_source[name] = transpose(relation.rowptr, relation.col, size)
        return self._by_source[name]

    def to(self, device: torch.device) -> "Topology":
        """The same edges for layers on `device`. They are copied there when first read."""
        return self if device == self.device else replace(self, device=device)

    def with_weights(self, weights: dict[EdgeType, Any]) -> "Topology":
        """The same edges with these sampling weights, by position, and no others."""
        relations = {name: replace(r, weight=None) for name, r in self.relations.items()}
        for name, weight in weights.items():
            relation = relations[name]
            relation.weight = checked_weights(weight, len(relation.col), "The edge weight")
        return replace(self, relations=relations)

    def borrow_slots(self) -> dict[NodeType, NDArray]:
        """An all-zero entry per node for one batch. Concurrent batches each get their own."""
        try:
            return self.spare_slots.pop()
        except IndexError:
            return {kind: np.zeros(size, np.int32) for kind, size in self.num_nodes.items()}

    @cached_property
    def _adjacencies(self) -> dict[EdgeType, Adjacency]:
        return {}

    @cached_property
    def _by_source(self) -> dict[EdgeType, Transposed]:
        return {}

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "spare_slots": [], "_adjacencies": {}}


def _build(
    parts: Parts,
    message_weights: dict[EdgeType, Tensor],
    sampling_weights: dict[EdgeType, Any],
    time_attr: str | None = None,
    **options: bool,
) -> Topology:
    num_nodes = parts.count_nodes()
    node_time = {
        kind: checked_times(time, num_nodes[kind], f"The node time {time_attr!r}")
        for kind, time in parts.node_time.items()
        if kind in num_nodes
    }
    relations = {
        name: Relation.from_edges(
            edge_index,
            ends(name),
            num_nodes,
            source_time=node_time.get(ends(name)[0]),
            time=parts.edge_time.get(name),
            weight=sampling_weights.get(name),
            message_weight=message_weights.get(name),
            **options,
        )
        for name, edge_index in parts.edges.items()
    }
    like = max(parts.edges.values(), key=Tensor.numel, default=torch.arange(0, device="cpu"))
    return Topology(num_nodes, relations, node_time, like.device, like.dtype)
