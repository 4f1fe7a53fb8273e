"""What all layers share: forward, which takes the fused path if it can and PyG's if not."""

from collections.abc import Callable
from numbers import Integral
from typing import Any, Optional, Union

import torch
import torch.nn.functional as F
from torch import Tensor
from torch_geometric.nn import Linear
from torch_geometric.nn.resolver import activation_resolver
from torch_geometric.typing import Adj, OptPairTensor, OptTensor, Size, SparseTensor
from torch_geometric.utils import spmm

from pyg_sage_ext.nn.fused import Fused, edge_dim, fused
from pyg_sage_ext.nn.internals import WatchedPassing
from pyg_sage_ext.nn.reductions import aggregate_messages, first_best
from pyg_sage_ext.ops.aggregate import aggregate
from pyg_sage_ext.ops.backend import needs_plain_torch
from pyg_sage_ext.ops.blocks import Block
from pyg_sage_ext.ops.checks import check_edge_attr, check_edge_index, check_edge_weight, check_pair
from pyg_sage_ext.ops.edges import is_matrix, refuse_matrix, refuse_second_weight
from pyg_sage_ext.ops.features import as_dense, is_sparse, to_csr
from pyg_sage_ext.ops.rows import Rows

Activation = Union[str, Callable[[Tensor], Tensor], None]
Channels = Union[int, tuple[int, int]]


def both_sides(in_channels: Channels) -> tuple[int, int]:
    return (in_channels, in_channels) if isinstance(in_channels, int) else in_channels


def build_output(
    layer: "Layer",
    in_channels: Channels,
    aggregate_channels: int,
    out_channels: int,
    normalize: bool,
    root_weight: bool,
    bias: bool,
    act: Activation,
) -> None:
    """The end of a layer's constructor, after its own modules."""
    layer.in_channels, layer.out_channels = in_channels, out_channels
    layer.normalize, layer.root_weight = normalize, root_weight
    layer.lin_l = Linear(aggregate_channels, out_channels, bias=bias)
    if root_weight:
        layer.lin_r = Linear(both_sides(in_channels)[1], out_channels, bias=False)
    set_options(layer, act)
    layer.reset_parameters()


def set_options(layer: "Layer", act: Activation) -> None:
    layer._sage_act = None if act is None else activation_resolver(act)
    layer._sage_halves = False  # the authors' code joins the two terms instead of adding them


def take_edges(layer: "Layer", width: Optional[int]) -> None:
    """Give `layer` its ``edge_dim``. Without one it gains no attribute, and pickles as before."""
    if width is None:
        return
    if isinstance(width, bool) or not isinstance(width, Integral) or (width < 1 and width != -1):
        raise ValueError(
            "edge_dim must be at least 1, or -1 to take it from the first input, or None, but is "
            f"{width!r}."
        )
    layer._sage_edge_dim = layer.edge_dim = int(width)


def build_lin_edge(layer: "Layer", width: Optional[int], out_channels: int, parts: int = 1) -> None:
    """`take_edges`, and the matrix for `parts` aggregates of the edges' features."""
    take_edges(layer, width)
    if width is not None and out_channels < 1:
        layer.lin_edge = torch.nn.LazyLinear(0, bias=False)  # see `Fused.give_widths`
    elif width is not None:
        layer.lin_edge = Linear(max(layer._sage_edge_dim * parts, -1), out_channels, bias=False)


class Layer(WatchedPassing):
    """``normalize(act(lin_l(aggregate(messages)) + lin_r(target)))``.

    This file is the path through PyG's propagate, which TorchScript must be able to compile.
    Every name that PyG's layer lacks begins with ``_sage_``, to leave all others to subclasses.
    """

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "_sage_halves" not in state:  # pickled by version 0.1
            state["_sage_halves"] = state.pop("_halves")
            holder = state if "_act" in state else state["_modules"]
            holder["_sage_act"] = holder.pop("_act")
        super().__setstate__(state)

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *arguments: Any) -> None:
        old, new = f"{prefix}_act.", f"{prefix}_sage_act."  # version 0.1's name, and today's
        if "_sage_act" in self._modules and "_act" not in self._modules:
            for key in [key for key in state_dict if key.startswith(old)]:
                state_dict[new + key.removeprefix(old)] = state_dict.pop(key)
        super()._load_from_state_dict(state_dict, prefix, *arguments)

    def reset_parameters(self) -> None:
        # In PyG's order, so that one seed gives both libraries the same weights.
        for name in ("aggr_module", "lin", "lstm", "lin_l", "lin_r"):
            if getattr(self, name, None) is not None:
                getattr(self, name).reset_parameters()
        self._sage_reset_edges()

    def _sage_reset_edges(self) -> None:
        if edge_dim(self) is not None and hasattr(self, "lin_edge"):
            self.lin_edge.reset_parameters()

    def forward(
        self,
        x: Union[Tensor, OptPairTensor],
        edge_index: Adj,
        size: Size = None,
        edge_weight: OptTensor = None,
        edge_attr: OptTensor = None,
    ) -> Tensor:
        """Compute each target's new features, ``[targets, out_channels]``.

        A target without edges aggregates to 0. NaN propagates, and 16-bit floats are summed in
        float32.

        Args:
            x: ``[nodes, in_channels]``, ``[..., nodes, in_channels]``, or a pair of sources and
                targets. A sparse matrix (CSR or COO) stays sparse under a sum, a mean, a pool or
                the LSTM.
            edge_index: ``[2, edges]`` in any order, with any repeats and self-loops; an
                ``EdgeIndex``; a sparse matrix of targets by sources; or a block from `to_blocks`,
                for which only ``block.num_targets`` rows are computed.
            size: The numbers of sources and targets, where `x` does not give them.
            edge_weight: ``[edges]``, a factor on each message, which gets a gradient. A mean still
                divides by the number of edges. With a block, give the whole batch's weights.
            edge_attr: ``[edges, edge_dim]``, the edges' features, which get a gradient. A layer
                takes them if, and only if, it was built with ``edge_dim``. They do not go with a
                sparse matrix. With a block, give the whole batch's.

        Example:
            >>> import torch
            >>> from pyg_sage_ext import SAGEConv
            >>> users, items = torch.randn(3, 16), torch.randn(2, 8)
            >>> edge_index, stars = torch.tensor([[0, 1, 2], [0, 0, 1]]), torch.rand(3)
            >>> SAGEConv((16, 8), 32)((users, items), edge_index, edge_weight=stars).shape
            torch.Size([2, 32])
            >>> conv = SAGEConv((16, 8), 32, edge_dim=3)
            >>> conv((users, items), edge_index, edge_attr=torch.randn(3, 3)).shape
            torch.Size([2, 32])
        """
        if isinstance(x, Tensor):
            x = (x, x)
        elif not torch.jit.is_scripting():
            check_pair(x)
        if not torch.jit.is_scripting():
            steps = fused(self)
            if edge_attr is not None and not steps.joins:
                raise ValueError("edge_attr is given, but the layer was built without edge_dim.")
            if isinstance(edge_index, Block):
                return _on_block(self, x, edge_index.with_batch_attr(edge_attr), edge_weight)
            if steps.serves(x[0]) and steps.follows(x, edge_index):
                adjacency = steps.adjacency(x, edge_index, size, edge_weight, edge_attr)
                return steps.run(x[0], x[1], adjacency).value()
            x = _checked(steps, x, edge_index, size, edge_weight)
            if steps.joins:
                edge_attr = _checked_features(steps, x, edge_index, edge_attr)
        elif (edge_attr is not None) != hasattr(self, "_sage_edge_dim"):
            raise ValueError("A layer takes edge_attr if, and only if, it has an edge_dim.")

        refuse_second_weight(edge_index, edge_weight)
        refuse_matrix(edge_index, edge_attr)
        if edge_attr is not None and edge_attr.dim() == 1:
            edge_attr = edge_attr.unsqueeze(1)
        out = self._sage_aggregated(x, edge_index, size, edge_weight, edge_attr)
        out = self._sage_neighbors_term(out, x[0], edge_attr)
        target = x[1]
        if hasattr(self, "lin_r"):  # noqa: SIM102
            if self.root_weight and target is not None:
                own = self.lin_r(target)
                out = torch.cat([own, out], dim=-1) if self._sage_halves else out + own
        if self._sage_act is not None:
            out = self._sage_act(out)
        return F.normalize(out, p=2.0, dim=-1) if self.normalize else out

    def _sage_neighbors_term(self, out: Tensor, source: Tensor, edge_attr: OptTensor) -> Tensor:
        """``lin_l`` of the aggregate `out`, whose columns from the edges go to ``lin_edge``."""
        if hasattr(self, "_sage_edge_dim") and hasattr(self, "lin_edge"):  # noqa: SIM102
            if edge_attr is not None and not self.project:
                width = source.size(-1)
                out = out.unflatten(-1, [-1, width + edge_attr.size(1)])  # for each aggregation
                nodes, edges = out[..., :width].flatten(-2), out[..., width:].flatten(-2)
                return self.lin_l(nodes) + self.lin_edge(edges)
        return self.lin_l(out)

    def _sage_joined(self, rows: Tensor, edge_attr: Tensor) -> Tensor:
        """Each edge's message, from its source's row and its features."""
        shape = [1] * rows.dim()
        shape[self.node_dim], shape[-1] = edge_attr.size(0), edge_attr.size(1)
        edge_attr = edge_attr.reshape(shape)
        if hasattr(self, "_sage_edge_dim") and hasattr(self, "lin_edge"):  # noqa: SIM102
            if self.project:
                return (rows + self.lin_edge(edge_attr)).relu()
        edge_attr = edge_attr.to(rows.dtype).expand(list(rows.shape[:-1]) + [-1])  # noqa: RUF005
        return torch.cat([rows, edge_attr], dim=-1)

    def _sage_aggregated(
        self,
        x: OptPairTensor,
        edge_index: Adj,
        size: Size,
        edge_weight: OptTensor,
        edge_attr: OptTensor,
    ) -> Tensor:
        """The aggregate of each target's messages."""
        if hasattr(self, "lin"):  # noqa: SIM102
            if self.project:
                rows = self.lin(x[0])
                x = (rows.relu() if edge_attr is None else rows, x[1])
        return self._sage_propagated(x, edge_index, size, edge_weight, edge_attr)

    def _sage_propagated(
        self,
        x: OptPairTensor,
        edge_index: Adj,
        size: Size,
        edge_weight: OptTensor,
        edge_attr: OptTensor,
    ) -> Tensor:
        if edge_weight is None and edge_attr is None:
            # propagate_type: (x: OptPairTensor)
            return self.propagate(edge_index, x=x, size=size)

        # Each edge gets a source of its own, already joined and weighted. So propagate and message
        # keep PyG's signatures, on which hooks and subclasses rely.
        assert isinstance(edge_index, Tensor)
        dim, flipped = self.node_dim, self.flow != "source_to_target"
        shape = [1] * x[0].dim()
        shape[dim] = -1
        messages = x[0].index_select(dim, edge_index[int(flipped)].long())
        if edge_attr is not None:
            messages = self._sage_joined(messages, edge_attr)
        if edge_weight is not None:
            messages = messages * edge_weight.to(messages.dtype).reshape(shape)
        edges, num_targets = torch.arange(messages.size(dim), device=x[0].device), x[0].size(dim)
        if flipped:  # PyG then reads and writes the first node set
            nodes = torch.cat([F.pad(x[0], [0, messages.size(-1) - x[0].size(-1)]), messages], dim)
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
            num_targets = fused(self).count_targets(x, edge_index, size)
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
        return self._sage_repr(f"{type(self).__name__}({self.in_channels}, {self.out_channels})")

    def _sage_repr(self, plain: str) -> str:
        return plain if edge_dim(self) is None else f"{plain[:-1]}, edge_dim={edge_dim(self)})"


def _checked(steps: Fused, x: Any, edge_index: Any, size: Any, edge_weight: Any) -> Any:
    """`x`, made dense for propagate, after the checks that the fused path makes."""
    if needs_plain_torch(x[0]) or torch.compiler.is_compiling():
        return x
    if x[0].dim() < -steps.conv.node_dim:
        raise ValueError(f"x must be [nodes, width], but has shape {list(x[0].shape)}.")
    if steps.follows(x, edge_index):
        _ = steps.adjacency(x, edge_index, size, edge_weight).col
    elif not is_matrix(edge_index):
        check_edge_weight(edge_weight, check_edge_index(edge_index))
    return as_dense(x[0]), None if x[1] is None else as_dense(x[1])


def _checked_features(steps: Fused, x: Any, edge_index: Any, edge_attr: OptTensor) -> Tensor:
    refuse_matrix(edge_index, edge_attr)
    if edge_attr is not None:
        edge_attr = check_edge_attr(edge_attr, edge_index.size(1), edge_index)
    steps.give_widths(x[0], x[1], edge_attr)
    return steps.edge_features(edge_attr)


def _on_block(layer: Layer, x: Any, block: Block, edge_weight: OptTensor) -> Tensor:
    if layer.flow != "source_to_target":
        raise ValueError("A block's edges run from source to target, so it needs that flow.")
    dim, sizes = layer.node_dim, (block.num_sources, block.num_targets)
    for name, rows, size in zip(("x", "The targets' x"), x, sizes, strict=True):
        if rows is not None and rows.size(dim) < size:
            raise ValueError(
                f"{name} has {rows.size(dim)} rows, but the block reads {size}. Give each layer "
                "its own block, in the order of to_blocks."
            )
    if edge_weight is not None or not layer.fuse:  # else a sparse matrix's values stay weights
        block = block.weighted(edge_weight)
    is_own, steps = x[1] is x[0], fused(layer)
    if steps.serves(x[0]) and x[0].dim() == 2:
        source, target = (None if t is None else Rows(to_csr(t) if is_sparse(t) else t) for t in x)
        assert source is not None
        return steps.on_block(source, source if is_own else target, block).value()
    cut = [
        None if t is None else as_dense(t).narrow(dim, 0, n) for t, n in zip(x, sizes, strict=True)
    ]
    edge_attr = block.edge_attr if steps.joins else None
    return Layer.forward(layer, tuple(cut), block.edge_index(), sizes, block.weight, edge_attr)
