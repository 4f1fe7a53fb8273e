"""Finding the nodes, edges and times in any of the containers that PyG's loaders take."""

import copy
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch_geometric.data import Data, FeatureStore, GraphStore, HeteroData, remote_backend_utils
from torch_geometric.data.graph_store import EdgeLayout
from torch_geometric.index import ptr2index
from torch_geometric.typing import SparseTensor

from pyg_sage_ext.ops.blocks import EdgeType, NodeType, ends
from pyg_sage_ext.ops.checks import MAX_ROWS, check_edge_index
from pyg_sage_ext.ops.features import check_compressed, is_sparse, to_csr
from pyg_sage_ext.sampling.limits import check_num_nodes

# Where a store holds several, the first one numbers the edges, as in PyG.
_LAYOUTS = (EdgeLayout.CSC, EdgeLayout.COO, EdgeLayout.CSR)


@dataclass
class Parts:
    """What a container holds. The values of the edges and times are not checked yet."""

    num_nodes: dict[NodeType, int | None]
    edges: dict[EdgeType, Tensor]
    node_time: dict[Any, Any] = field(default_factory=dict)
    edge_time: dict[Any, Any] = field(default_factory=dict)

    def count_nodes(self) -> dict[NodeType, int]:
        """The stated size of each node type or, failing that, what its edges imply."""
        sizes = {kind: size or 0 for kind, size in self.num_nodes.items()}
        for name, edge_index in self.edges.items():
            for kind, index in zip(ends(name), edge_index, strict=True):
                if self.num_nodes.get(kind) is None:
                    sizes[kind] = max(sizes.get(kind, 0), int(index.max()) + 1 if len(index) else 0)
        for size in sizes.values():
            check_num_nodes(size)
        return {kind: int(size) for kind, size in sizes.items()}


def read_parts(data: Any, time_attr: str | None) -> Parts:
    """`data` is a `Data`, a `HeteroData` or a `(FeatureStore, GraphStore)` pair."""
    if isinstance(data, Data):
        parts = _homogeneous(data, time_attr)
    elif isinstance(data, HeteroData):
        parts = _heterogeneous(data, time_attr)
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
    return parts


def edge_values(data: Any, attr: str | None) -> dict[EdgeType, Any]:
    """The attribute `attr` of each edge type that has it. A pair of stores has none in memory."""
    stores = [] if isinstance(data, tuple | list) else data.edge_stores
    return {store._key: store[attr] for store in stores if attr in store}


def is_torch_sparse(value: Any) -> bool:
    return isinstance(value, Tensor) and is_sparse(value)


def matrix_entries(matrix: Tensor) -> Tensor:
    """A torch sparse matrix as coalesced coordinates: in order of row, then of column."""
    checked = matrix if matrix.is_sparse and matrix.dense_dim() else to_csr(matrix)
    return checked.to_sparse_coo().coalesce()


def _edge_index(store: Any) -> Tensor:
    """The edges of `store`, in the order of its edge attributes."""
    for key in ("adj", "adj_t"):  # they win over edge_index, as in PyG
        if isinstance(store.get(key), SparseTensor):
            row, col, _ = store[key].coo()
            return torch.stack([row, col] if key == "adj" else [col, row])
    if "edge_index" not in store:
        if is_torch_sparse(store.get("adj_t")):
            return matrix_entries(store["adj_t"]).indices().flip(0)
        for key in {"adj", "adj_t"} & set(store):
            raise TypeError(
                f"{key} is a {type(store[key]).__name__}, but the loaders read the edges from "
                "edge_index or from a sparse adj_t."
            )
    return check_edge_index(
        store.get("edge_index", torch.empty(2, 0, dtype=torch.int64, device="cpu"))
    )


def _homogeneous(data: Data, time_attr: str | None) -> Parts:
    edge_index = _edge_index(data._store)  # checked before num_nodes reads it
    parts = Parts({None: data.num_nodes}, {None: edge_index})
    if time_attr in data and data.is_node_attr(time_attr):
        parts.node_time[None] = data[time_attr]
    elif time_attr in data and data.is_edge_attr(time_attr):
        parts.edge_time[None] = data[time_attr]
    return parts


def _heterogeneous(data: HeteroData, time_attr: str | None) -> Parts:
    nodes = data.node_items()
    return Parts(
        num_nodes={kind: store.num_nodes for kind, store in nodes},
        edges={name: _edge_index(store) for name, store in data.edge_items()},
        node_time={kind: store[time_attr] for kind, store in nodes if time_attr in store},
        edge_time=edge_values(data, time_attr),
    )


def _stored_edges(graph: GraphStore, attr: Any) -> Tensor:
    ends = [torch.as_tensor(part) for part in graph.get_edge_index(attr)]
    if attr.layout != EdgeLayout.COO:
        axis = int(attr.layout == EdgeLayout.CSC)
        pointers, index = ends[axis], ends[1 - axis]
        check_compressed(pointers, index, len(pointers) - 1, MAX_ROWS)
        ends[axis] = ptr2index(pointers)
    return check_edge_index(torch.stack(ends))


def _stored(features: FeatureStore, graph: GraphStore, time_attr: str | None) -> Parts:
    parts, edge_attrs = Parts({}, {}), graph.get_all_edge_attrs()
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
