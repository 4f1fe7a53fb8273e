"""The edges of one type, checked and grouped by target."""

from dataclasses import dataclass
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor

from pyg_sage_ext.kernels.interface import index_dtype
from pyg_sage_ext.kernels.numba.adjacency import compress
from pyg_sage_ext.kernels.numba.sampling.draws import find_spans
from pyg_sage_ext.ops.blocks import NodeType
from pyg_sage_ext.ops.checks import check_edge_index, check_edge_weight
from pyg_sage_ext.sampling.limits import MAX_DEGREE, check_ids, checked_times, checked_weights


@dataclass
class Relation:
    """Node t draws from `col[rowptr[t]:rowptr[t + 1]]`; an index into `col` is a position.

    All is on the host. A row is in order of `time` if there is one, else in the user's order.
    """

    source: NodeType  # the node type that is drawn
    target: NodeType  # the node type that draws
    rowptr: Tensor
    col: Tensor  # 32-bit where that fits, as is `edge_id`
    edge_id: Tensor | None  # each position's place in the user's edges, if kept and not the same
    time: Tensor | None
    weight: Tensor | None  # how likely each edge is to be drawn
    message_weight: Tensor | None = None  # what each edge's message is multiplied by
    edge_attr: Tensor | None = None

    @staticmethod
    def from_edges(
        edge_index: Tensor,
        ends: tuple[NodeType, NodeType],
        num_nodes: dict[NodeType, int],
        *,
        backward: bool = False,
        keep_ids: bool = False,
        source_time: Tensor | None = None,
        time: Any = None,
        weight: Any = None,
        message_weight: Tensor | None = None,
    ) -> "Relation":
        """Check and compress `edge_index`, which runs between the node types `ends`."""
        edge_index = check_edge_index(edge_index).cpu().contiguous()
        for axis, kind in enumerate(ends):
            check_ids(f"edge_index[{axis}, {{}}]", edge_index[axis], num_nodes[kind], kind)
        source, target = edge_index[int(backward)], edge_index[int(not backward)]
        ends = ends[::-1] if backward else ends
        num_edges = len(source)

        if time is not None:
            time = checked_times(time, num_edges, "The edge time")
        elif source_time is not None:
            time = source_time[source]
        if weight is not None:
            weight = checked_weights(weight, num_edges, "The edge weight")
        if message_weight is not None:
            check_edge_weight(message_weight.cpu(), edge_index)
            message_weight = message_weight.detach().cpu().reshape(num_edges).contiguous()

        by_time = None if time is None else time.argsort(stable=True)
        if by_time is not None:
            source, target = source[by_time], target[by_time]
        is_sorted = bool((target[1:] >= target[:-1]).all())
        dtype = index_dtype(num_nodes[ends[0]], num_edges)
        values = (time, weight, message_weight)
        needs_order = not is_sorted and (keep_ids or any(each is not None for each in values))
        rowptr, col, order = compress(
            source, target, num_nodes[ends[1]], dtype, needs_order, is_sorted
        )
        if num_edges > MAX_DEGREE and rowptr.diff().max() > MAX_DEGREE:
            raise ValueError(f"A node has more than {MAX_DEGREE} neighbours, which is the limit.")
        if by_time is not None:
            order = (by_time if order is None else by_time[order]).to(dtype)
        by_position = (each if each is None or order is None else each[order] for each in values)
        return Relation(*ends, rowptr, col, order if keep_ids else None, *by_position)

    def spans(self, targets: NDArray) -> tuple[NDArray, NDArray]:
        """The first position and the number of edges of each of `targets`."""
        return find_spans(self.rowptr.numpy(), targets)

    def share_memory(self) -> None:
        for value in vars(self).values():
            if torch.is_tensor(value):
                value.share_memory_()
