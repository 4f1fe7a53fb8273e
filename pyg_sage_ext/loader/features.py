"""Fetching the attributes that PyG's filter would fetch slowly or not at all.

They are `x`, lists, and a torch sparse `adj_t`.
"""

import copy
from collections.abc import Iterator
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch_geometric.data import Batch, Data, HeteroData

from pyg_sage_ext.loader.matrices import Matrix
from pyg_sage_ext.ops.blocks import ends
from pyg_sage_ext.ops.features import is_sparse, take_rows, to_csr
from pyg_sage_ext.sampling.containers import edge_values, is_torch_sparse

_HIDDEN = object()


def node_stores(data: Any) -> Iterator[tuple[Any, Any]]:
    """Each node type with its attributes. A pair of stores has none in memory."""
    if isinstance(data, Data):
        yield None, data._store
    elif isinstance(data, HeteroData):
        yield from data.node_items()


def may_be_mapped(data: Any) -> bool:
    """Whether some `x` lies in memory that torch does not own, as that of a mapped file is."""
    return any(
        isinstance(x, np.ndarray)
        or (isinstance(x, Tensor) and not is_sparse(x) and not x.untyped_storage().resizable())
        for x in (store.get("x") for _, store in node_stores(data))
    )


class Features:
    """Hides such attributes from the filter, then adds their rows; those of `x` only if `fetch`.

    `data` is read anew for each batch, as users change `loader.data` between epochs.
    """

    def __init__(self, data: Any, fetch: bool) -> None:
        self.fetches = fetch
        self._csr: dict[Any, tuple[Tensor, Tensor]] = {}
        self._places: dict[int, Tensor] = {}
        for kind, store in node_stores(data):
            if fetch and is_torch_sparse(store.get("x")):
                self._as_csr(kind, store["x"])  # once, not in each worker of each epoch
        self._matrices_of(data)

    def hidden(self, data: Any, num_nodes: dict[Any, int]) -> Any:
        """`data` as PyG's filter should see it."""
        if isinstance(data, tuple | list):
            return data if self.fetches else (_WithoutX(data[0]), data[1])
        matrices, data = self._matrices_of(data), copy.copy(data)
        if isinstance(data, Batch):  # whose batch_size is its number of graphs, whatever is stored
            plain = next(base for base in type(data).__mro__ if not issubclass(base, Batch))
            object.__setattr__(data, "__class__", plain)
        for kind, store in node_stores(data):
            if "num_nodes" not in store:  # which PyG might count from all edges, for each batch
                store["num_nodes"] = num_nodes[kind]
            if "x" in store and (not self.fetches or _ours_to_fetch(data, store)):
                store["x"] = _HIDDEN  # keeps its place among the attributes
        for store in data.edge_stores:
            if store._key in matrices:
                del store["adj_t"]
                if "edge_index" not in store:
                    store["edge_index"] = matrices[store._key].placeholder()
        for store, key, value in _lists(data):
            if store.is_node_attr(key) or store.is_edge_attr(key):
                if len(value) not in self._places:
                    self._places[len(value)] = torch.arange(len(value), device="cpu")
                store[key] = self._places[len(value)]  # the filter picks among the list's places
        return data

    def restore(self, batch: Any, data: Any, nodes: dict[Any, Tensor]) -> None:
        """Undo `hidden` on the batch, whose rows are `nodes`."""
        stores = {store._key: store for store in batch.node_stores + batch.edge_stores}
        for whole, key, value in _lists(data):
            places = stores[whole._key].get(key)
            if isinstance(places, Tensor):
                stores[whole._key][key] = [value[place] for place in places.tolist()]
        for name, matrix in self._matrices_of(data).items():
            store, rows = stores[name], (nodes[kind] for kind in ends(name))
            store["adj_t"] = matrix.part(store["edge_index"], *rows)
            if "edge_index" not in (data if name is None else data[name]):
                del store["edge_index"]
        for kind, whole in node_stores(data):
            store = stores[kind]
            if "num_nodes" not in whole:
                del store["num_nodes"]
            if store.get("x") is _HIDDEN:
                store["x"] = self._rows(kind, whole["x"], nodes[kind]) if self.fetches else None

    def _matrices_of(self, data: Any) -> dict[Any, Matrix]:
        found = {k: v for k, v in edge_values(data, "adj_t").items() if is_torch_sparse(v)}
        for name, whole in found.items():
            if name not in self._matrices or self._matrices[name].whole is not whole:
                self._matrices[name] = Matrix(whole)
        return {name: self._matrices[name] for name in found}

    @cached_property
    def _matrices(self) -> dict[Any, Matrix]:
        return {}

    def _rows(self, kind: Any, x: Any, nodes: Tensor) -> Tensor:
        if isinstance(x, np.ndarray):  # np.take would first copy all of a strided array
            return torch.from_numpy(np.ascontiguousarray(x[nodes.cpu().numpy()]))
        nodes = nodes.to(x.device, torch.int64)
        if not is_sparse(x):
            return take_rows(x, nodes)
        rows = take_rows(self._as_csr(kind, x), nodes)
        return rows if rows.layout == x.layout else rows.to_sparse(layout=x.layout)

    def _as_csr(self, kind: Any, x: Tensor) -> Tensor:
        if kind not in self._csr or self._csr[kind][0] is not x:
            self._csr[kind] = x, to_csr(x)
        return self._csr[kind][1]


def _lists(data: Any) -> list[tuple[Any, str, Any]]:
    """Each list or tuple among the attributes, with its store and name."""
    if isinstance(data, tuple | list):
        return []
    stores = data.stores if isinstance(data, Data) else data.node_stores + data.edge_stores
    return [(s, k, v) for s in stores for k, v in s.items() if isinstance(v, list | tuple)]


def _ours_to_fetch(data: Any, store: Any) -> bool:
    x = store["x"]
    # In a worker, PyG writes a dense tensor's rows straight into shared memory.
    dense = type(x) is Tensor and torch.utils.data.get_worker_info() is None
    return (
        (dense or is_torch_sparse(x) or isinstance(x, np.ndarray))
        and x.shape[:1] == (store["num_nodes"],)
        and data.__cat_dim__("x", x, store) == 0
    )


class _WithoutX:
    """The part of a `FeatureStore` that PyG's filter uses, without the tensors named x."""

    def __init__(self, store: Any) -> None:
        self._store = store

    def get_all_tensor_attrs(self) -> list[Any]:
        return [attr for attr in self._store.get_all_tensor_attrs() if attr.attr_name != "x"]

    def multi_get_tensor(self, attrs: list[Any]) -> list[Any]:
        return self._store.multi_get_tensor(attrs)
