"""The table of things to predict, from which every task draws."""

from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from pyg_sage_ext.graph import tags
from pyg_sage_ext.graph.column import Column
from pyg_sage_ext.ops.blocks import NodeType

PARTS = ("train", "val", "test")


@dataclass(frozen=True, eq=False)
class Examples:
    """One row for each thing to predict, on the host.

    Attributes:
        node_type: Of `nodes` or, for pairs, of their sources.
        nodes: Positions [K], or pairs of them [K, 2]. Only examples with times may repeat.
        target: Classes are [K], or [K, classes] of 0 and 1, and -1 is missing. Amounts are floats
            [K] or [K, targets], and NaN is missing. None if there is only a split. Many classes
            to a node may be sparse, as `tags` describes.
        class_names, target_names: A reader gives one of them, and so says what `target` holds.
        split: A mask of the rows for each of `PARTS` that is given. They do not overlap.
        time: When each is predicted, in float64.
        columns: The features of pairs that are edges.
    """

    node_type: NodeType
    nodes: Tensor
    target: Tensor | None = None
    class_names: list[str] | None = None
    target_names: list[str] | None = None
    split: dict[str, Tensor] = field(default_factory=dict)
    time: Tensor | None = None
    columns: dict[str, Column] = field(default_factory=dict)

    def __len__(self) -> int:
        return len(self.nodes)

    def known(self) -> Tensor:
        """Mask of the rows that have a target."""
        if (y := self.target) is None:
            return torch.zeros(len(self), dtype=torch.bool)
        if y.is_sparse_csr:
            return tags.known(y)
        cells = ~y.isnan() if y.is_floating_point() else y >= 0
        return cells.any(1) if cells.dim() == 2 else cells

    def take(self, rows: Tensor) -> "Examples":
        target = None if self.target is None else tags.take(self.target, rows)
        time = None if self.time is None else self.time[rows]
        split = {part: mask[rows] for part, mask in self.split.items()}
        columns = {name: column.take(rows.numpy()) for name, column in self.columns.items()}
        taken = replace(self, nodes=self.nodes[rows], target=target, time=time)
        return replace(taken, split=split, columns=columns)

    def part(self, name: str) -> Tensor:
        """The nodes or pairs of one part of the split."""
        return self.nodes[self.split[name]]

    def by_node(self, values: Tensor, count: int) -> Tensor:
        """`values`, which has a row for each example, with a row for each of `count` nodes. The
        other nodes are False, -1 or NaN."""
        if torch.equal(self.nodes, torch.arange(count)):
            return values
        values = tags.dense(values)
        missing = False if values.dtype == torch.bool else -1
        empty = torch.nan if values.is_floating_point() else missing
        return values.new_full((count, *values.shape[1:]), empty).index_copy_(0, self.nodes, values)
