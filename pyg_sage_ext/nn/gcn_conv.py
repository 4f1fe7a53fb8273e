"""The paper's convolutional aggregator."""

from typing import Any, Optional

import torch
import torch_geometric.utils
from torch import Tensor
from torch_geometric.typing import Adj, OptPairTensor, OptTensor, Size

from ..ops.adjacency import Adjacency
from ..ops.edges import to_edge_list
from ..ops.features import as_dense, is_sparse
from .layer import Activation, Channels, Layer, both_sides

_NEEDS_TARGETS = "GCNSAGEConv averages each target with its sources, so it needs targets' features"


class GCNSAGEConv(Layer):
    """``out[t] = lin_l((x[t] + sum(x[s] for each edge s -> t)) / (edges + 1))``

    A self-loop counts as one more edge. The arguments are as in `SAGEConv`.
    """

    def __init__(
        self,
        in_channels: Channels,
        out_channels: int,
        *,
        normalize: bool = False,
        bias: bool = True,
        act: Activation = None,
    ) -> None:
        super().__init__("mean")
        source, target = both_sides(in_channels)
        if source != target and min(source, target) > 0:
            raise ValueError(f"{_NEEDS_TARGETS} of width {source}, not {target}.")
        self.project = False
        self._build_output(in_channels, source, out_channels, normalize, False, bias, act)

    def _count_targets(self, x: Any, edge_index: Any, size: Any) -> int:
        if x[1] is None or x[1].size(-1) != x[0].size(-1):
            found = "none" if x[1] is None else f"width {x[1].size(-1)}"
            raise ValueError(f"{_NEEDS_TARGETS} of width {x[0].size(-1)}, but got {found}.")
        return super()._count_targets(x, edge_index, size)

    def _with_own(self, adjacency: Adjacency, own_rows: Optional[Tensor]) -> Adjacency:
        return adjacency.with_self(own_rows, apart=False)

    def _run(
        self,
        source: Tensor,
        target: Any,
        adjacency: Adjacency,
        relu: bool = False,
        dropout: float = 0.0,
    ) -> Tensor:
        own_rows = None
        if target is not source:  # the targets become further sources
            first, last = source.size(-2), source.size(-2) + target.size(-2)
            own_rows = torch.arange(first, last, device=source.device)
            sides = [
                x.to_sparse_coo() if is_sparse(source) else as_dense(x) for x in (source, target)
            ]
            source = torch.cat(sides, dim=-2)
            adjacency = Adjacency(adjacency.rowptr, adjacency.col, last, adjacency.weight)
        return super()._run(source, None, self._with_own(adjacency, own_rows), relu, dropout)

    def _propagated(
        self, x: OptPairTensor, edge_index: Adj, size: Size, edge_weight: OptTensor
    ) -> Tensor:
        if not torch.jit.is_scripting():
            self._count_targets(x, edge_index, size)
        if torch_geometric.utils.is_sparse(edge_index):
            edge_index, edge_weight = to_edge_list(edge_index)
        target = x[1]
        assert target is not None and isinstance(edge_index, Tensor)
        index = edge_index[1].long()
        count = index.new_zeros([target.size(-2)]).scatter_add(0, index, torch.ones_like(index))
        share = (count / (count + 1).to(torch.promote_types(target.dtype, torch.float32)))[:, None]
        mean = self._weighted(x, edge_index, size, edge_weight)
        return (mean * share + target / (count[:, None] + 1)).to(mean.dtype)
