"""Telling the rows of nodes from other rows, such as links', where no rule has followed them."""

import functools
from typing import Any

from torch import Tensor

from pyg_sage_ext.nn.deferred.nodes import NOT_NODES, Node, Origin, shared_origin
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
        if isinstance(target, Deferred) and target._sage_node.origin is not None:
            return target._sage_node.origin
        return self._by_edges.get(_start(edges))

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
    if not out.dim() or not operands:
        return NOT_NODES
    count, first = out.size(0), operands[0]
    if name in _ACROSS_ROWS and first.origin is not None and first.origin.is_nodes:
        keeps_rows = count == first.count and count not in first.whole().shape[1:]
        return first.origin if keeps_rows else NOT_NODES
    if name in _ACROSS_ROWS or any(_may_index(node, count) for node in operands):
        return None
    is_mixed = any(node.origin == NOT_NODES and node.count == count for node in operands)
    return None if is_mixed else shared_origin(operands, count)


def _may_index(node: Node, count: int) -> bool:
    """Whether it could be the index that gathers the result's rows, or scatters into them."""
    tensor = node.whole()
    is_of_nodes = node.origin is not None and node.origin.is_nodes
    return not (tensor.is_floating_point() or is_of_nodes) and count in tensor.shape


def _start(edges: Any) -> int | None:
    return edges.data_ptr() if type(edges) is Tensor and not is_sparse(edges) else None
