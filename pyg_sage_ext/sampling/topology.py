"""The graph as the sampler reads it, from any of the containers that PyG's loaders take."""

import copy
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch_geometric.data import Data, FeatureStore, GraphStore, HeteroData, remote_backend_utils
from torch_geometric.data.graph_store import EdgeLayout
from torch_geometric.index import ptr2index
from torch_geometric.typing import SparseTensor

from pyg_sage_ext.ops.checks import MAX_ROWS, check_edge_index
from pyg_sage_ext.ops.features import check_compressed
from pyg_sage_ext.sampling.limits import check_num_nodes, checked_times, checked_weights
from pyg_sage_ext.sampling.relation import Relation

# Where a store holds several, the first one numbers the edges, as in PyG.
_LAYOUTS = (EdgeLayout.CSC, EdgeLayout.COO, EdgeLayout.CSR)


@dataclass
class Graph:
    """Everything is keyed by node or edge type; in a homogeneous graph that key is None."""

    num_nodes: dict[Any, int]
    relations: dict[Any, Relation]
    node_time: dict[Any, Tensor]
    device: torch.device  # of the user's edges; ours are on the host
    dtype: torch.dtype  # of the user's edges, which a batch's indices follow
    spare_slots: list[dict[Any, NDArray]] = field(default_factory=list)

    def borrow_slots(self) -> dict[Any, NDArray]:
        """An all-zero entry per node for one batch. Concurrent batches each get their own."""
        try:
            return self.spare_slots.pop()
        except IndexError:
            return {kind: np.zeros(size, np.int32) for kind, size in self.num_nodes.items()}

    def with_weights(self, weights: dict[Any, Any]) -> "Graph":
        """The same edges with these sampling weights, by position, and no others."""
        relations = {name: replace(r, weight=None) for name, r in self.relations.items()}
        for name, weight in weights.items():
            relation = relations[name]
            relation.weight = checked_weights(weight, len(relation.col), "The edge weight")
        return replace(self, relations=relations)

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "spare_slots": []}


@dataclass
class _Parts:
    num_nodes: dict[Any, int | None]
    edges: dict[Any, Tensor]
    node_time: dict[Any, Any] = field(default_factory=dict)
    edge_time: dict[Any, Any] = field(default_factory=dict)
    weight: dict[Any, Any] = field(default_factory=dict)


def build_graph(data: Any, time_attr: str | None, weight_attr: str | None, backward: bool) -> Graph:
    """Check and compress the edges of `data`. With `backward`, every edge is turned round."""
    if isinstance(data, Data):
        parts = _homogeneous(data, time_attr, weight_attr)
    elif isinstance(data, HeteroData):
        parts = _heterogeneous(data, time_attr, weight_attr)
    elif weight_attr is not None:
        raise NotImplementedError(
            f"weight_attr={weight_attr!r} needs a Data or HeteroData, not a pair of stores."
        )
    else:
        parts = _stored(data[0], data[1], time_attr)

    if parts.node_time and parts.edge_time:
        raise ValueError(
            f"The time attribute {time_attr!r} holds both node-level and edge-level information. "
            "Rename one of the two."
        )
    if time_attr is not None and not parts.node_time and not parts.edge_time:
        raise ValueError(
            f"The time attribute {time_attr!r} is neither a node-level or edge-level attribute. "
            "It needs one value per node, or one per edge."
        )
    if weight_attr is not None and not parts.weight:
        raise KeyError(f"weight_attr is {weight_attr!r}, but no edges have such an attribute.")

    num_nodes = _count_nodes(parts)
    node_time = {
        kind: checked_times(time, num_nodes[kind], f"The node time {time_attr!r}")
        for kind, time in parts.node_time.items()
        if kind in num_nodes
    }
    relations = {}
    for name, edge_index in parts.edges.items():
        relations[name] = Relation.from_edges(
            edge_index,
            ends(name),
            num_nodes,
            backward=backward,
            source_time=node_time.get(ends(name)[0]),
            time=parts.edge_time.get(name),
            weight=parts.weight.get(name),
        )
    like = max(parts.edges.values(), key=Tensor.numel, default=torch.arange(0))
    return Graph(num_nodes, relations, node_time, like.device, like.dtype)


def ends(edge_type: Any) -> tuple[Any, Any]:
    """The source and the target node type."""
    return (None, None) if edge_type is None else (edge_type[0], edge_type[-1])


def _count_nodes(parts: _Parts) -> dict[Any, int]:
    """The stated size of each node type or, failing that, what its edges imply."""
    sizes = {kind: size or 0 for kind, size in parts.num_nodes.items()}
    for name, edge_index in parts.edges.items():
        for kind, index in zip(ends(name), edge_index, strict=True):
            if parts.num_nodes.get(kind) is None:
                sizes[kind] = max(sizes.get(kind, 0), int(index.max()) + 1 if len(index) else 0)
    for size in sizes.values():
        check_num_nodes(size)
    return {kind: int(size) for kind, size in sizes.items()}


def _edge_index(store: Any) -> Tensor:
    """The edges of `store`, in the order of its edge attributes."""
    for key in ("adj", "adj_t"):  # they win over edge_index, as in PyG
        if isinstance(store.get(key), SparseTensor):
            row, col, _ = store[key].coo()
            return torch.stack([row, col] if key == "adj" else [col, row])
        if key in store and "edge_index" not in store:
            raise TypeError(
                f"{key} is a {type(store[key]).__name__}, but the loaders need a "
                "torch_sparse.SparseTensor there. Or give the edges as edge_index."
            )
    return check_edge_index(store.get("edge_index", torch.empty(2, 0, dtype=torch.int64)))


def _homogeneous(data: Data, time_attr: str | None, weight_attr: str | None) -> _Parts:
    edge_index = _edge_index(data._store)  # checked before num_nodes reads it
    parts = _Parts({None: data.num_nodes}, {None: edge_index})
    if time_attr in data and data.is_node_attr(time_attr):
        parts.node_time[None] = data[time_attr]
    elif time_attr in data and data.is_edge_attr(time_attr):
        parts.edge_time[None] = data[time_attr]
    if weight_attr in data:
        parts.weight[None] = data[weight_attr]
    return parts


def _heterogeneous(data: HeteroData, time_attr: str | None, weight_attr: str | None) -> _Parts:
    nodes, edges = data.node_items(), data.edge_items()
    return _Parts(
        num_nodes={kind: store.num_nodes for kind, store in nodes},
        edges={name: _edge_index(store) for name, store in edges},
        node_time={kind: store[time_attr] for kind, store in nodes if time_attr in store},
        edge_time={name: store[time_attr] for name, store in edges if time_attr in store},
        weight={name: store[weight_attr] for name, store in edges if weight_attr in store},
    )


def _stored_edges(graph: GraphStore, attr: Any) -> Tensor:
    ends = [torch.as_tensor(part) for part in graph.get_edge_index(attr)]
    if attr.layout != EdgeLayout.COO:
        axis = int(attr.layout == EdgeLayout.CSC)
        pointers, index = ends[axis], ends[1 - axis]
        check_compressed(pointers, index, len(pointers) - 1, MAX_ROWS)
        ends[axis] = ptr2index(pointers)
    return check_edge_index(torch.stack(ends))


def _stored(features: FeatureStore, graph: GraphStore, time_attr: str | None) -> _Parts:
    parts, edge_attrs = _Parts({}, {}), graph.get_all_edge_attrs()
    for name in dict.fromkeys(attr.edge_type for attr in edge_attrs):
        layouts = {attr.layout: attr for attr in edge_attrs if attr.edge_type == name}
        attr = next(layouts[layout] for layout in _LAYOUTS if layout in layouts)
        parts.edges[name] = _stored_edges(graph, attr)
        for kind, size in zip(ends(name), attr.size or (), strict=False):
            parts.num_nodes[kind] = max(size, parts.num_nodes.get(kind) or 0)
    homogeneous = None in parts.edges

    for attr in features.get_all_tensor_attrs():
        group = None if homogeneous else attr.group_name
        if isinstance(group, str) and group not in parts.num_nodes:
            parts.num_nodes[group] = remote_backend_utils.num_nodes(features, graph, group)
        if time_attr is not None and attr.attr_name == time_attr:
            whole = copy.copy(attr)
            whole.index = None
            # A homogeneous store does not say what a tensor belongs to: PyG goes by its name.
            of_nodes = time_attr == "time" if homogeneous else isinstance(group, str)
            (parts.node_time if of_nodes else parts.edge_time)[group] = features.get_tensor(whole)
    return parts
