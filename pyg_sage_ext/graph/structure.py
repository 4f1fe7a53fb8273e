"""Inputs that a node gets from its place in the graph, beside its own features.

A mean over neighbours cannot count them, and cannot tell one card or shop from another that has
the same features. So a type may get its numbers of edges, and a one-hot input for each of its nodes
that training meets. Their weights in the first layer are those nodes' learned rows.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import scipy.sparse
import torch
from torch import Tensor

from pyg_sage_ext.graph.column_encoders import Numbers
from pyg_sage_ext.graph.features import Features, from_scipy, side_by_side
from pyg_sage_ext.ops.blocks import EdgeType

End = tuple[EdgeType, int]  # a relation, and 0 for its sources or 1 for its targets

_DENSE_IDS = 64  # Up to here, a dense row is about as small as a sparse one, and faster.
_ID_VALUE = (
    4.0  # One input stands for a whole learned row, and 1 would learn as slowly as one word.
)


@dataclass(frozen=True, eq=False)
class Structure:
    """Saved in the model file.

    Attributes:
        counted: The ends at which a node's edges are counted. Each gives one input.
        curves: How each count is scaled, as a table's column of numbers is.
        nodes: The positions in training of the nodes that have an input of their own.
        ids: Their ids, by which they are found where both graphs have ids.
    """

    counted: list[End]
    curves: list[Numbers]
    nodes: Tensor
    ids: list[str] | None

    @property
    def width(self) -> int:
        return len(self.counted) + len(self.nodes)

    def joined(
        self,
        features: Features,
        count: Callable[[EdgeType, int], Tensor],
        nodes: Tensor,
        ids: Sequence[str] | None,
    ) -> Features:
        """`features` with these inputs beside them. `count` gives the numbers of edges of the same
        `nodes`, and `ids` are those of their whole type."""
        size, device = len(features.x), features.x.device
        own = features.rows(torch.arange(size)).cpu()
        counts = torch.empty(size, len(self.counted))
        for place, (end, curve) in enumerate(zip(self.counted, self.curves, strict=True)):
            counts[:, place] = torch.from_numpy(curve.of(count(*end).cpu().double().numpy())[:, 0])
        rows, columns = self._known(nodes, ids)
        values = np.full(len(rows), _ID_VALUE, np.float32)
        one_hot = from_scipy(
            scipy.sparse.csr_array((values, (rows, columns)), (size, len(self.nodes)))
        )
        one_hot = one_hot.to_dense() if len(self.nodes) <= _DENSE_IDS else one_hot
        return Features(side_by_side(own, side_by_side(counts, one_hot)).to(device))

    def state(self) -> dict[str, Any]:
        counts = [
            {
                "relation": name,
                "end": end,
                "knots": np.asarray(curve.knots).tolist(),
                "levels": np.asarray(curve.levels).tolist(),
            }
            for (name, end), curve in zip(self.counted, self.curves, strict=True)
        ]
        return {"counts": counts, "nodes": self.nodes, "ids": self.ids}

    @staticmethod
    def from_state(counts: list[Any], nodes: Tensor, ids: list[str] | None) -> "Structure":
        ends = [(each["relation"] and tuple(each["relation"]), each["end"]) for each in counts]
        curves = [Numbers(np.array(c["knots"]), np.array(c["levels"]), 0.0) for c in counts]
        return Structure(ends, curves, nodes, ids)

    @cached_property
    def _columns(self) -> dict[Any, int]:
        return {name: column for column, name in enumerate(self.ids or ())}

    def _known(self, nodes: Tensor, ids: Sequence[str] | None) -> tuple[np.ndarray, np.ndarray]:
        """Which of `nodes` have an input, and its column. Any other node has none."""
        if not len(self.nodes):
            return np.empty(0, np.int64), np.empty(0, np.int64)
        if ids is None or self.ids is None:
            columns = torch.searchsorted(self.nodes, nodes).clamp(max=len(self.nodes) - 1)
            found = torch.where(self.nodes[columns] == nodes, columns, -1).numpy()
        else:
            found = np.array(
                [self._columns.get(ids[node], -1) for node in nodes.tolist()], np.int64
            )
        return np.flatnonzero(found >= 0), found[found >= 0]
