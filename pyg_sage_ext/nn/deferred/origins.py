"""Telling the rows of nodes from other rows, such as links', where no rule has followed them."""

import functools
from typing import Any

from torch import Tensor

from pyg_sage_ext.nn.deferred.memory import memory_of
from pyg_sage_ext.nn.deferred.nodes import EDGES, NOT_NODES, Node, Origin, shared_origin
from pyg_sage_ext.nn.deferred.tensor import Deferred
from pyg_sage_ext.ops.batches import BatchReader
from pyg_sage_ext.ops.blocks import ends
from pyg_sage_ext.ops.features import is_sparse

_NAMES = """sum mean prod amax amin max min argmax argmin logsumexp any all std var norm median
linalg_norm linalg_vector_norm t T mT transpose permute"""
_ACROSS_ROWS = frozenset(_NAMES.split())  # where they spare the rows, a rule has taken them


class Origins:
    def __init__(self, reader: BatchReader) -> None:
        self.reader = reader

    def of_targets(self, args: Any, kwargs: dict[str, Any]) -> Origin | None:
        """That of the output of a layer which is called with these arguments."""
        x, edges = [*args, *kwargs.values(), None, None][:2]
        x, edges = kwargs.get("x", x), kwargs.get("edge_index", edges)
        target = x[-1] if isinstance(x, tuple | list) and x else x
        origin = target._sage_node.origin if isinstance(target, Deferred) else None
        if origin is not None and origin.is_nodes:
            return origin
        return self._by_edges.get(_start(edges), origin)  # as for shuffled features

    def of_picked(self, index: Tensor) -> Origin:
        """That of the rows which a real `index` picks."""
        return EDGES if memory_of(index) in self._of_edges else NOT_NODES

    @functools.cached_property
    def _of_edges(self) -> set[int]:
        stores, names = self.reader.relations.values(), ("edge_index", "edge_label_index")
        found = (store.get(name) for store in stores for name in names)
        return {memory_of(each) for each in found if type(each) is Tensor}

    @functools.cached_property
    def _by_edges(self) -> dict[int | None, Origin]:
        """By where they start, which PyG's trimming leaves as it is."""
        starts = {_start(edges): name for name, edges in self.reader.edges().items()}
        return {start: Origin(True, ends(name)[1]) for start, name in starts.items() if start}

    def by_count(self, count: int) -> Origin | None:
        """The type of `count` rows that are known to be nodes, if only one has so many."""
        types = [each for each in self.reader.nodes if self.reader.num_nodes(each) == count]
        return Origin(True, types[0]) if len(types) == 1 else None


def origin_after(name: str, operands: list[Node], out: Tensor) -> Origin | None:
    """That of the result of the function `name`, which has no rule for these `operands`."""
    if not out.dim():
        return NOT_NODES
    if not operands:
        return None
    count, first = out.size(0), operands[0]
    if name in _ACROSS_ROWS and first.origin is not None and first.origin.is_nodes:
        keeps_rows = count == first.count and count not in first.whole().shape[1:]
        return first.origin if keeps_rows else NOT_NODES
    if name in _ACROSS_ROWS or any(_may_index(node, count) for node in operands):
        return None
    origins = {node.origin for node in operands if node.count == count and node.origin}
    is_mixed = NOT_NODES in origins or (EDGES in origins and len(origins) > 1)
    return None if is_mixed else shared_origin(operands, count)


def _may_index(node: Node, count: int) -> bool:
    """Whether it could be the index that gathers the result's rows, or scatters into them."""
    tensor = node.whole()
    is_of_nodes = node.origin is not None and node.origin.is_nodes
    return not (tensor.is_floating_point() or is_of_nodes) and count in tensor.shape


def _start(edges: Any) -> int | None:
    return edges.data_ptr() if type(edges) is Tensor and not is_sparse(edges) else None
