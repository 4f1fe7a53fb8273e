"""Fetching a batch's `x`, where PyG would make it slowly or not at all."""

import copy
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch_geometric.data import Data, HeteroData

from pyg_sage_ext.ops.features import is_sparse, take_rows, to_csr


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
    """Hides `x` from PyG's filter and, with `fetch`, puts its rows into the batch afterwards.

    `data` is read anew for each batch, as users change `loader.data` between epochs.
    """

    def __init__(self, data: Any, fetch: bool) -> None:
        self.fetch = fetch
        self._csr: dict[Any, tuple[Tensor, Tensor]] = {}
        for kind, store in node_stores(data):
            if self._takes(store.get("x")) and fetch:
                self._readable(kind, store["x"])  # once, not in each worker of each epoch

    def _takes(self, x: Any) -> bool:
        if x is None or not self.fetch:
            return x is not None
        # In a worker, PyG writes dense rows straight into shared memory.
        return type(x) is Tensor and (is_sparse(x) or torch.utils.data.get_worker_info() is None)

    def _readable(self, kind: Any, x: Tensor) -> Tensor:
        if not is_sparse(x):
            return x
        if kind not in self._csr or self._csr[kind][0] is not x:
            self._csr[kind] = x, to_csr(x)
        return self._csr[kind][1]

    def hidden(self, data: Any, num_nodes: dict[Any, int]) -> Any:
        """`data` as PyG's filter should see it."""
        if isinstance(data, tuple | list):
            return data if self.fetch else (_WithoutX(data[0]), data[1])
        data = copy.copy(data)
        for kind, store in node_stores(data):
            if self._takes(store.get("x")):
                store["x"] = ...  # keeps its place among the attributes
            if "num_nodes" not in store:  # which PyG might count from all edges, for each batch
                store["num_nodes"] = num_nodes[kind]
        return data

    def restore(self, batch: Any, data: Any, nodes: dict[Any, Tensor], sizes: dict) -> None:
        """Undo `hidden` on the batch, whose rows are `nodes` of a graph of `sizes` nodes."""
        stores = dict(node_stores(batch))
        for kind, whole in node_stores(data):
            store, x = stores[kind], whole.get("x")
            if "num_nodes" not in whole:
                del store["num_nodes"]
            if store.get("x") is not ...:
                continue
            if not self.fetch:
                del store["x"]
            elif x.shape[:1] != (sizes[kind],):
                store["x"] = x  # not one row per node, so PyG passes it on whole
            else:
                rows = take_rows(self._readable(kind, x), nodes[kind].to(x.device, torch.int64))
                store["x"] = rows if rows.layout == x.layout else rows.to_sparse(layout=x.layout)


class _WithoutX:
    """The part of a `FeatureStore` that PyG's filter uses, without the tensors named x."""

    def __init__(self, store: Any) -> None:
        self._store = store

    def get_all_tensor_attrs(self) -> list[Any]:
        return [attr for attr in self._store.get_all_tensor_attrs() if attr.attr_name != "x"]

    def multi_get_tensor(self, attrs: list[Any]) -> list[Any]:
        return self._store.multi_get_tensor(attrs)
