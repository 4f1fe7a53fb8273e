"""Running a user's transform on a batch, and refusing one whose work would be lost."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from pyg_sage_ext.loader.features import node_stores

_QUERIES = {"__get__", "__len__", "__repr__", "size", "dim", "numel", "is_floating_point"}
_MOVES = {"to", "cpu", "cuda", "pin_memory", "contiguous", "clone", "detach", "share_memory_"}
_READS_FEATURES = (
    "The transform reads or changes x, but with fetch_features=False a batch has none. Apply it "
    "to the whole graph first, or leave fetch_features on."
)


def transformed(transform: Callable[[Any], Any], batch: Any, data: Any, has_features: bool) -> Any:
    """`transform(batch)`, where `batch` was drawn from `data`."""
    stores, whole = dict(node_stores(batch)), {} if has_features else dict(node_stores(data))
    for kind, store in stores.items():
        if kind in whole and "x" in whole[kind] and isinstance(store.get("n_id"), Tensor):
            store["x"] = _Unfetched.of(store["n_id"], whole[kind]["x"])
    is_resampled = getattr(getattr(batch, "_sample", None), "blocks", None) is not None
    drawn = batch.edge_index.clone() if is_resampled and "edge_index" in batch else None

    out = transform(batch)
    for graph in out if isinstance(out, tuple | list) else [out]:
        for _, store in node_stores(graph):
            if isinstance(x := store.get("x"), _Unfetched):
                if x.is_picked and not _are_equal(x.ids, store.get("n_id")):
                    raise ValueError(_READS_FEATURES)
                del store["x"]
    edges = getattr(out, "edge_index", None)
    if drawn is not None and edges is not None and not _are_equal(drawn, edges):
        raise ValueError(
            "The transform changes the edges, but with resample=True each layer keeps those that "
            "it drew. Apply it to the whole graph first, or leave resample off."
        )
    return out


def _are_equal(a: Tensor, b: Any) -> bool:
    return isinstance(b, Tensor) and torch.equal(a, b.to(a))


class _Unfetched(Tensor):
    """In place of `x`: it has no values, but can be moved and have its rows picked."""

    ids: Tensor
    is_picked: bool

    @staticmethod
    def of(ids: Tensor, like: Any, is_picked: bool = False) -> "_Unfetched":
        dtype = like.dtype if isinstance(like, Tensor) else None
        shape = (len(ids), *getattr(like, "shape", ())[1:])
        x = torch.empty((), dtype=dtype, device=ids.device).expand(shape).as_subclass(_Unfetched)
        x.ids, x.is_picked = ids, is_picked
        return x

    def __deepcopy__(self, memo: Any) -> "_Unfetched":
        return self

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, x, kwargs = getattr(func, "__name__", ""), args[0] if args else None, kwargs or {}
        if not isinstance(x, _Unfetched):
            raise ValueError(_READS_FEATURES)
        with torch._C.DisableTorchFunctionSubclass():
            if name in _QUERIES and not isinstance(found := func(*args, **kwargs), Tensor):
                return found
            if name in _MOVES and all(
                not isinstance(each, torch.dtype) or each == x.dtype
                for each in (*args, *kwargs.values())
            ):
                return x
            rows = args[-1]
            picks_rows = name == "__getitem__" or (name == "index_select" and args[1:2] == (0,))
            if picks_rows and (
                isinstance(rows, slice) or (type(rows) is Tensor and rows.dim() == 1)
            ):
                return _Unfetched.of(
                    x.ids[rows if isinstance(rows, slice) else rows.cpu()], x, True
                )
        raise ValueError(_READS_FEATURES)
