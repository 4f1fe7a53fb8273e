"""The inputs of nodes that have both a learned row and features."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from pyg_sage_ext.graph.features import Features
from pyg_sage_ext.ops.dense import dense


@dataclass(frozen=True, kw_only=True)
class RowsAndFeatures(Features):
    """Stands for `x + features @ projection.T`, where `x` is a node table. The features add to a
    node's row, so useless ones take nothing away, and a node without a row still has them."""

    features: Features
    projection: Tensor

    @property
    def learned(self) -> bool:
        return True

    @property
    def given(self) -> Features:
        return self.features

    @property
    def row_size(self) -> int:
        return max(self.x.size(1), self.features.row_size)

    def in_place(self, device: torch.device) -> None:
        return None

    def rows(self, nodes: Tensor, pinned: bool = False) -> Tensor:
        return self.x[nodes.to(self.x.device)] + self.projected(nodes)

    def projected(self, nodes: Tensor) -> Tensor:
        """What the features of `nodes` add to their rows."""
        return dense([(self.features.rows(nodes).to(self.x.device), self.projection)])

    def resident(self, device: torch.device) -> "RowsAndFeatures":
        return replace(self, features=self.features.resident(device))
