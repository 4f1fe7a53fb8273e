"""The nodes that a user asks about: ids, positions or a mask."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pyg_sage_ext.graph.graph import NodeTable
from pyg_sage_ext.ops.features import check_range

Nodes = Tensor | Sequence[str] | Sequence[int] | None


class IndexedIds(list[str]):
    """Ids that are looked up again and again, and so are worth a dict. They must not change."""

    @cached_property
    def places(self) -> dict[str, int]:
        return {name: position for position, name in enumerate(self)}


def positions(nodes: Any, table: NodeTable) -> Tensor:
    """The checked int64 positions of a user's `nodes`. None means all."""
    ids, num_nodes = table.ids, table.count
    if nodes is None:
        return torch.arange(num_nodes)
    if isinstance(nodes, Tensor):
        return _checked(nodes.cpu(), num_nodes)
    if isinstance(nodes, str | bytes) or not hasattr(nodes, "__iter__"):
        raise TypeError(f"nodes must be a list or a tensor, not {nodes!r}.")
    nodes = list(nodes)
    if all(isinstance(node, str) for node in nodes):
        if ids is None and nodes:
            raise ValueError("The graph has no node_ids, so give nodes as positions, not as text.")
        return positions_of(nodes, () if ids is None else ids, "is not in the graph.")
    numbers = np.array(nodes)
    if numbers.dtype.kind not in "bi":
        raise TypeError(f"nodes must be all ids (text) or all positions, not {nodes[:3]}.")
    if ids is not None and numbers.dtype.kind == "i":
        # Where a number could be an id as well as a position, a guess might score the wrong node.
        for node in numbers.ravel().tolist():
            if not 0 <= node < num_nodes or str(ids[node]) != str(node):
                raise ValueError(
                    f"Node {node} could be an id or a position. Give ids as text, such as "
                    f"'{node}', or positions as a tensor."
                )
    return _checked(torch.from_numpy(numbers), num_nodes)


def positions_of(wanted: Sequence[str], ids: Sequence[str], complaint: str) -> Tensor:
    """Where each of `wanted` is in `ids`, in memory that follows `wanted`."""
    if isinstance(ids, IndexedIds):
        found = ids.places
    else:
        needed = set(wanted)
        found = {name: position for position, name in enumerate(ids) if name in needed}
    if missing := [name for name in wanted if name not in found]:
        others = f" (like {len(missing) - 1} more)" if len(missing) > 1 else ""
        raise ValueError(f"Node {missing[0]!r}{others} {complaint}")
    return torch.tensor([found[name] for name in wanted], dtype=torch.int64)


def _checked(nodes: Tensor, num_nodes: int) -> Tensor:
    if nodes.dtype == torch.bool and nodes.shape == (num_nodes,):
        return nodes.nonzero().view(-1)
    if nodes.dim() != 1 or nodes.dtype not in (torch.int64, torch.int32):
        raise ValueError(
            f"nodes must be a list of positions or a mask of {num_nodes} nodes, but is "
            f"{nodes.dtype} of shape {list(nodes.shape)}."
        )
    check_range("nodes[{}]", nodes, num_nodes, "the graph")
    return nodes.long()
