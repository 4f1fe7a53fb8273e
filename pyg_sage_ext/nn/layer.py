"""What all layers share: forward, which takes the fused path if it can and PyG's if not."""

from collections.abc import Callable
from typing import Any, Optional, Union

import torch
import torch.nn.functional as F
from torch import Tensor
from torch_geometric.nn import Linear
from torch_geometric.nn.resolver import activation_resolver
from torch_geometric.typing import Adj, OptPairTensor, OptTensor, Size, SparseTensor
from torch_geometric.utils import spmm

from ..ops.adjacency import Adjacency
from ..ops.aggregate import aggregate
from ..ops.backend import needs_plain_torch
from ..ops.checks import FLOATS, check_edge_index, check_edge_weight, check_pair
from ..ops.edges import (
    agreed_size,
    holds_vectors,
    is_matrix,
    refuse_second_weight,
    stated_sizes,
    to_adjacency,
)
from ..ops.features import as_dense
from .fused import FusedSteps
from .internals import WatchedPassing, has_shipped_steps
from .reductions import aggregate_messages, first_best

Activation = Union[str, Callable[[Tensor], Tensor], None]
Channels = Union[int, tuple[int, int]]


def both_sides(in_channels: Channels) -> tuple[int, int]:
    return (in_channels, in_channels) if isinstance(in_channels, int) else in_channels


class Layer(FusedSteps, WatchedPassing):
    """``normalize(act(lin_l(aggregate(messages)) + lin_r(target)))``.

    This file is the path through PyG's propagate, which TorchScript must be able to compile.
    """

    def _build_output(
        self,
        in_channels: Channels,
        aggregate_channels: int,
        out_channels: int,
        normalize: bool,
        root_weight: bool,
        bias: bool,
        act: Activation,
    ) -> None:
        self.in_channels, self.out_channels = in_channels, out_channels
        self.normalize, self.root_weight = normalize, root_weight
        self.lin_l = Linear(aggregate_channels, out_channels, bias=bias)
        if root_weight:
            self.lin_r = Linear(both_sides(in_channels)[1], out_channels, bias=False)
        self._set_options(act)
        self.reset_parameters()

    def _set_options(self, act: Activation) -> None:
        # Private names, because subclasses written for PyG's layer have an `act` of their own.
        self._act = None if act is None else activation_resolver(act)
        self._halves = False  # the authors' code joins the two terms instead of adding them

    def reset_parameters(self) -> None:
        # In PyG's order, so that one seed gives both libraries the same weights.
        for name in ("aggr_module", "lin", "lstm", "lin_l", "lin_r"):
            if getattr(self, name, None) is not None:
                getattr(self, name).reset_parameters()

    def forward(
        self,
        x: Union[Tensor, OptPairTensor],
        edge_index: Adj,
        size: Size = None,
        edge_weight: OptTensor = None,
    ) -> Tensor:
        """Compute each target's new features.

        Args:
            x: ``[nodes, in_channels]``, dense or sparse, or a pair of sources and targets.
            edge_index: ``[2, edges]``, an ``EdgeIndex``, or a sparse matrix of targets by sources.
            size: The numbers of sources and targets, where `x` does not give them.
            edge_weight: A factor on each edge's message.
        """
        if isinstance(x, Tensor):
            x = (x, x)
        elif not torch.jit.is_scripting():
            check_pair(x)
        if not torch.jit.is_scripting():
            if self._fuses(x[0]) and self._follows(x, edge_index):
                return self._run(x[0], x[1], self._adjacency(x, edge_index, size, edge_weight))
            x = self._checked(x, edge_index, size, edge_weight)

        refuse_second_weight(edge_index, edge_weight)
        out = self.lin_l(self._propagated(x, edge_index, size, edge_weight))
        target = x[1]
        if hasattr(self, "lin_r"):  # noqa: SIM102
            if self.root_weight and target is not None:
                own = self.lin_r(target)
                out = torch.cat([own, out], dim=-1) if self._halves else out + own
        if self._act is not None:
            out = self._act(out)
        return F.normalize(out, p=2.0, dim=-1) if self.normalize else out

    def _fuses(self, source: Any) -> bool:
        """Whether the kernels give what propagate would."""
        return (
            not needs_plain_torch(source)
            and source.dtype in FLOATS
            and source.dim() >= 2
            and self.node_dim in (-2, source.dim() - 2)
            and has_shipped_steps(self)
            and self._has_kernels()
        )

    def _follows(self, x: Any, edge_index: Any) -> bool:
        """Whether the kernels can read these edges. PyG has its own rules for a reversed flow
        over two node sets or a matrix, and for a matrix whose values are vectors."""
        if not is_matrix(edge_index):
            return self.flow == "source_to_target" or x[0] is x[1]
        return self.flow == "source_to_target" and not holds_vectors(edge_index)

    def _count_targets(self, x: Any, edge_index: Any, size: Any) -> int:
        num_sources, num_targets = stated_sizes(edge_index, size)
        num_sources = agreed_size(num_sources, x[0].size(self.node_dim), "x")
        if x[1] is not None:
            return agreed_size(num_targets, x[1].size(self.node_dim), "The targets' x")
        return num_sources if num_targets is None else num_targets

    def _adjacency(self, x: Any, edge_index: Any, size: Any, edge_weight: Any) -> Adjacency:
        sizes = x[0].size(self.node_dim), self._count_targets(x, edge_index, size)
        flipped = self.flow != "source_to_target"
        return to_adjacency(edge_index, x[0], sizes, edge_weight, flipped, self.fuse)

    def _checked(self, x: Any, edge_index: Any, size: Any, edge_weight: Any) -> Any:
        """`x`, made dense for propagate, after the checks that the fused path makes."""
        if needs_plain_torch(x[0]) or torch.compiler.is_compiling():
            return x
        if x[0].dim() < -self.node_dim:
            raise ValueError(f"x must be [nodes, width], but has shape {list(x[0].shape)}.")
        if self._follows(x, edge_index):
            _ = self._adjacency(x, edge_index, size, edge_weight).col
        elif not is_matrix(edge_index):
            check_edge_weight(edge_weight, check_edge_index(edge_index))
        return as_dense(x[0]), None if x[1] is None else as_dense(x[1])

    def _propagated(
        self, x: OptPairTensor, edge_index: Adj, size: Size, edge_weight: OptTensor
    ) -> Tensor:
        """The aggregate of each target's messages."""
        if hasattr(self, "lin"):  # noqa: SIM102
            if self.project:
                x = (self.lin(x[0]).relu(), x[1])
        return self._weighted(x, edge_index, size, edge_weight)

    def _weighted(
        self, x: OptPairTensor, edge_index: Adj, size: Size, edge_weight: OptTensor
    ) -> Tensor:
        if edge_weight is None:
            # propagate_type: (x: OptPairTensor)
            return self.propagate(edge_index, x=x, size=size)

        # Each edge gets a source of its own, already weighted. So propagate and message keep PyG's
        # signatures, on which hooks and subclasses rely.
        assert isinstance(edge_index, Tensor)
        dim, flipped = self.node_dim, self.flow != "source_to_target"
        shape = [1] * x[0].dim()
        shape[dim] = -1
        messages = x[0].index_select(dim, edge_index[int(flipped)].long())
        messages = messages * edge_weight.to(messages.dtype).reshape(shape)
        edges, num_targets = torch.arange(messages.size(dim), device=x[0].device), x[0].size(dim)
        if flipped:  # PyG then reads and writes the first node set
            nodes = torch.cat([x[0], messages], dim)
            edge_index = torch.stack([edge_index[0].long(), edges + num_targets])
            return self.propagate(edge_index, x=(nodes, nodes), size=None).narrow(
                dim, 0, num_targets
            )
        target = x[1]
        if target is not None:
            num_targets = target.size(dim)
        elif size is not None:
            num_targets = size[1]
        if not torch.jit.is_scripting():
            num_targets = self._count_targets(x, edge_index, size)
        edge_index = torch.stack([edges, edge_index[1].long()])
        size = (messages.size(dim), num_targets)
        return self.propagate(edge_index, x=(messages, target), size=size)

    def aggregate(
        self,
        inputs: Tensor,
        index: Tensor,
        ptr: Optional[Tensor] = None,
        dim_size: Optional[int] = None,
    ) -> Tensor:
        if not torch.jit.is_scripting():
            return aggregate_messages(self.aggr_module, inputs, index, ptr, dim_size, self.node_dim)
        name = self.aggr
        if isinstance(name, str):  # noqa: SIM102
            if dim_size is not None and name in ["max", "min"]:
                return first_best(inputs, index, dim_size, self.node_dim, name)
        index = index.long()  # torch can scatter by an expanded 32-bit index wrongly
        return self.aggr_module(inputs, index, ptr=ptr, dim_size=dim_size, dim=self.node_dim)

    def message_and_aggregate(self, adj_t: Adj, x: OptPairTensor) -> Tensor:
        if not torch.jit.is_scripting():  # noqa: SIM102
            if x[0].is_floating_point():
                return aggregate(x[0], adj_t, "sum" if self.aggr == "add" else self.aggr)
        if isinstance(adj_t, SparseTensor):
            adj_t = adj_t.set_value(None, layout=None)
        name = self.aggr
        if isinstance(name, str):
            return spmm(adj_t, x[0], reduce=name)
        raise ValueError("Only one sum, mean, max or min can run as a sparse product.")

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.in_channels}, {self.out_channels})"
