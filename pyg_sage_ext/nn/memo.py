"""What a repeated call of exact inference need not work out again while only the weights change."""

from collections.abc import Callable, Hashable
from typing import Any, TypeVar

import torch
from torch import Tensor

from pyg_sage_ext.ops.blocks import NodeType
from pyg_sage_ext.ops.neighborhoods import LayerGraph, Nodes

T = TypeVar("T")


class Memo:
    """Keeps neighbourhoods and first aggregates in `room` bytes, first come, first served. What
    fits depends on the calls alone, so a resumed run rounds as the whole run does."""

    def __init__(self, room: int) -> None:
        self._room = room
        self._calls: list[tuple[Any, dict[NodeType, Tensor], Call]] = []

    def call(self, graph: Any, nodes: dict[NodeType, Tensor]) -> "Call | None":
        """The share of the call for `nodes` of `graph`, whose edges and features never change."""
        for other, wanted, call in self._calls:
            is_like = other is graph and wanted.keys() == nodes.keys()
            if is_like and all(torch.equal(wanted[kind], nodes[kind]) for kind in nodes):
                return call
        if not self.takes(sum(each.nbytes for each in nodes.values())):
            return None
        self._calls.append((graph, dict(nodes), Call(self)))
        return self._calls[-1][2]

    def takes(self, size: int) -> bool:
        fits = size <= self._room
        self._room -= size if fits else 0
        return fits


class Call:
    def __init__(self, memo: Memo) -> None:
        self._memo = memo
        self._kept: dict[Hashable, Any] = {}

    def neighborhoods(
        self, find: Callable[[], tuple[Nodes, list[LayerGraph]]]
    ) -> tuple[Nodes, list[LayerGraph]]:
        if (found := self._kept.get("hops")) is None:
            found = find()
            blocks = (block for hop in found[1] for block in hop.blocks.values())
            parts = (p for b in blocks for p in (b.rowptr, b.col, b.weight, b.edge_attr))
            if self._memo.takes(sum(part.nbytes for part in parts if part is not None)):
                self._kept["hops"] = found
        return found

    def kept(self, name: Hashable, size: int, compute: Callable[[], T]) -> T | None:
        """The result of `compute`, or None if there is no room for its `size` bytes."""
        if name not in self._kept:
            self._kept[name] = compute() if self._memo.takes(size) else None
        return self._kept[name]
