"""The paper's convolutional aggregator."""

from typing import Any, Optional

import torch
import torch.nn.functional as F
import torch_geometric.utils
from torch import Tensor
from torch_geometric.typing import Adj, OptPairTensor, OptTensor, Size

from pyg_sage_ext.nn.fused import Fused, fused
from pyg_sage_ext.nn.layer import (
    Activation,
    Channels,
    Layer,
    both_sides,
    build_lin_edge,
    build_output,
)
from pyg_sage_ext.ops.adjacency import Adjacency
from pyg_sage_ext.ops.edges import to_edge_list
from pyg_sage_ext.ops.features import as_dense, is_sparse
from pyg_sage_ext.ops.pending import Pending

_NEEDS_TARGETS = "GCNSAGEConv averages each target with its sources, so it needs targets' features"


class _FusedGCN(Fused):
    def count_targets(self, x: Any, edge_index: Any, size: Any) -> int:
        _check_targets(*x)
        return super().count_targets(x, edge_index, size)

    def averages_in_target(self) -> bool:
        return True

    def with_own(self, adjacency: Adjacency, own_rows: Optional[Tensor]) -> Adjacency:
        return adjacency.with_self(own_rows, apart=False)

    def run(self, source: Tensor, target: Any, adjacency: Adjacency) -> Pending:
        own_rows = None
        if target is not source:  # the targets become further sources
            _check_targets(source, target)
            first, last = source.size(-2), source.size(-2) + target.size(-2)
            own_rows = torch.arange(first, last, device=source.device)
            sides = [
                x.to_sparse_coo() if is_sparse(source) else as_dense(x) for x in (source, target)
            ]
            source = torch.cat(sides, dim=-2)
            adjacency = adjacency.over(adjacency.col, last)
        return super().run(source, None, self.with_own(adjacency, own_rows))


def _check_targets(source: Tensor, target: Optional[Tensor]) -> None:
    if target is None or target.size(-1) != source.size(-1):
        found = "none" if target is None else f"width {target.size(-1)}"
        raise ValueError(f"{_NEEDS_TARGETS} of width {source.size(-1)}, but got {found}.")


class GCNSAGEConv(Layer):
    """The paper's convolutional aggregator, which averages each node with its neighbours.

    ``out[t] = lin_l((x[t] + sum(x[s] for each edge s -> t)) / (edges + 1))``

    A self-loop counts as one more edge. Sources and targets must have the same width. With
    `edge_dim`, the output also has the term ``lin_edge(sum(edge_attr[s -> t]) / (edges + 1))``.

    Args:
        in_channels: The input width, a pair for sources and targets, or -1 to take it from the
            first input.
        out_channels: The output width.
        normalize: Scale each output row to length 1, after `act`.
        bias: Give ``lin_l`` a bias.
        act: An activation for the output, or its name.
        edge_dim: The width of `edge_attr`, or -1 to take it from the first input. By default the
            layer takes no edge features.

    Shapes:
        `x` is ``[nodes, in_channels]``, or a pair of sources and targets, and `edge_index` is
        ``[2, edges]``. The output is ``[targets, out_channels]``. The call takes everything that
        `SAGEConv.forward` takes.

    Example:
        >>> import torch
        >>> from pyg_sage_ext import GCNSAGEConv
        >>> x, edge_index = torch.randn(100, 16), torch.randint(100, (2, 500))
        >>> GCNSAGEConv(16, 32)(x, edge_index).shape
        torch.Size([100, 32])
    """

    _sage_fused = _FusedGCN

    def __init__(
        self,
        in_channels: Channels,
        out_channels: int,
        *,
        normalize: bool = False,
        bias: bool = True,
        act: Activation = None,
        edge_dim: Optional[int] = None,
    ) -> None:
        super().__init__("mean")
        source, target = both_sides(in_channels)
        if source != target and min(source, target) > 0:
            raise ValueError(f"{_NEEDS_TARGETS} of width {source}, not {target}.")
        self.project = False
        build_output(self, in_channels, source, out_channels, normalize, False, bias, act)
        build_lin_edge(self, edge_dim, out_channels)

    def _sage_aggregated(
        self,
        x: OptPairTensor,
        edge_index: Adj,
        size: Size,
        edge_weight: OptTensor,
        edge_attr: OptTensor,
    ) -> Tensor:
        if not torch.jit.is_scripting():
            fused(self).count_targets(x, edge_index, size)
        if torch_geometric.utils.is_sparse(edge_index):
            edge_index, edge_weight = to_edge_list(edge_index)
        target = x[1]
        assert target is not None and isinstance(edge_index, Tensor)
        index = edge_index[1].long()
        count = index.new_zeros([target.size(-2)]).scatter_add(0, index, torch.ones_like(index))
        share = (count / (count + 1).to(torch.promote_types(target.dtype, torch.float32)))[:, None]
        mean = self._sage_propagated(x, edge_index, size, edge_weight, edge_attr)
        if edge_attr is not None:
            target = F.pad(target, [0, edge_attr.size(1)])
        return (mean * share + target / (count[:, None] + 1)).to(mean.dtype)
