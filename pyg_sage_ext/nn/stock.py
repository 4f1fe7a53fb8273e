"""PyG's own layers other than ``SAGEConv``, computed for a block's targets from their weights.

Each class here restates the forward of exactly one of PyG's classes. A subclass, a hook, a patch
or an option that is not restated makes `restated` return None, and the layer is then called.
"""

from collections.abc import Callable
from types import SimpleNamespace
from typing import Any, ClassVar

import torch
import torch_geometric.nn as pyg
from torch import Tensor

from pyg_sage_ext.kernels.interface import accumulator
from pyg_sage_ext.nn.fused import Fused
from pyg_sage_ext.nn.internals import give_width, is_lazy, is_stock, own_weight, stock_functions
from pyg_sage_ext.nn.linear import fitting, is_bare
from pyg_sage_ext.nn.reductions import reduction
from pyg_sage_ext.ops.adjacency import Adjacency
from pyg_sage_ext.ops.blocks import Block
from pyg_sage_ext.ops.dense import Tail, compute_dtype
from pyg_sage_ext.ops.loops import normalized
from pyg_sage_ext.ops.pending import Pending
from pyg_sage_ext.ops.per_edge import PerEdge
from pyg_sage_ext.ops.reduce import reduce_rows
from pyg_sage_ext.ops.rows import Rows

Linear = tuple[Tensor, Tensor | None]  # a weight and a bias
KINDS: dict[type, tuple[type["Stock"], tuple[Any, ...]]] = {}


def restated(conv: Any) -> "Stock | None":
    """What computes `conv` on a block, if its result is sure to be that of calling it."""
    kind, functions = KINDS.get(type(conv), (None, ()))
    if kind is None or not is_stock(conv, functions):
        return None
    layer = kind(conv)
    return layer if layer.is_known() else None


class Stock:
    """One call of a layer. `prepare` sees all the edges once, and `on_block` then some of them."""

    linears: ClassVar[tuple[str, ...]] = ()  # the submodules whose weights are read
    reads_targets = True
    projects_sources = False  # whether its work follows the sources, even those without an edge
    takes_pairs = True  # of sources and targets
    takes_sparse = True  # features
    is_symmetric = True  # whether a reversed flow only swaps the ends of the edges
    weighs_edges = False  # whether `edges` reads the call's weights
    dropout = 0.0  # of its attention

    def __init_subclass__(cls, of: type | None = None) -> None:
        if of is not None:
            KINDS[of] = cls, stock_functions(of)

    def __init__(self, conv: Any) -> None:
        self.conv = conv
        self.reduce: Any = reduction(self.modules.get("aggr_module"))
        self.edge_values: Tensor | None = None  # a row for each place of the prepared edges

    @property
    def modules(self) -> dict[str, Any]:
        return self.conv._modules

    def is_known(self) -> bool:
        """Whether all of the layer's options and parts are restated here."""
        linears = (self.modules.get(name) for name in self.linears)
        return (
            self.reduce is not None
            and self.conv.node_dim in (-2, 0)
            and all(each is None or is_bare(each) or is_lazy(each) for each in linears)
        )

    def takes(self, values: Tensor | None, sizes: tuple[int, int], has_targets: bool) -> bool:
        """Whether a call with these weights or features of the edges is restated here."""
        return True

    def changes_edges(self) -> tuple[Any, ...] | None:
        """The options that `edges` depends on, or None if it changes nothing."""
        return None

    def edges(self, whole: Block, values: Tensor | None) -> Block:
        """The edges that the layer aggregates over."""
        return whole

    def prepare(self, whole: Block, values: Tensor | None) -> None:
        """Take the call's weights or features of the `whole` edges, as the user gave both."""
        self.edge_values = values

    def on_block(self, source: Rows, target: Rows | None, block: Block, alone: bool) -> Pending:
        """As `Fused.on_block`."""
        raise NotImplementedError

    def without_edges(self) -> Linear | None:
        """The output of a target that no given edge leads to, if it is linear in its own row.

        A weight of one element is a factor.
        """
        return None

    def rest(self) -> Callable[[Tensor], Tensor] | None:
        """What the layer's forward goes on to do with the result of `on_block`."""
        return None

    def linear(self, name: str, x: Tensor) -> Linear:
        """The parameters of a submodule that is to multiply `x`."""
        module = self.modules[name]
        if is_lazy(module):
            give_width(module, x.size(-1))
        return fitting("x", x, own_weight(module)), module.bias

    def read(self, rows: Rows, count: int) -> Tensor:
        """The first rows in the dtype of the weights, unless autocast narrows them anyway."""
        x, weight = rows.first(count), next(self.conv.parameters())
        return x if x.dtype == compute_dtype(weight) else x.to(weight.dtype)


def _as_sage(conv: Any, neighbors: Any, root: Any) -> Fused:
    modules = {"lin_l": neighbors, "lin_r": root, "aggr_module": conv.aggr_module}
    options = {"project": False, "normalize": False, "root_weight": root is not None}
    return Fused(SimpleNamespace(_modules=modules, **options))


def _weighted(block: Block, weight: Tensor | None) -> Adjacency:
    return block if weight is None else block.with_weight(block.picked(weight.reshape(-1)))


class GraphConv(Stock, of=pyg.GraphConv):
    linears = ("lin_rel", "lin_root")

    def is_known(self) -> bool:
        return super().is_known() and self.modules["lin_root"].bias is None

    def takes(self, values: Tensor | None, sizes: tuple[int, int], has_targets: bool) -> bool:
        return values is None or values.numel() == len(values)

    def on_block(self, source: Rows, target: Rows | None, block: Block, alone: bool) -> Pending:
        steps = _as_sage(self.conv, self.modules["lin_rel"], self.modules["lin_root"])
        return steps.on_block(source, target, _weighted(block, self.edge_values), alone)

    def without_edges(self) -> Linear | None:
        return self.modules["lin_root"].weight, self.modules["lin_rel"].bias


class GCNConv(Stock, of=pyg.GCNConv):
    linears = ("lin",)
    reads_targets = takes_pairs = False
    weighs_edges = True

    def is_known(self) -> bool:
        conv = self.conv
        is_cached = conv.normalize and (conv.cached or conv._cached_edge_index is not None)
        counts_loops = self._has_loops() and self.reduce != "sum"  # even those of weight 0
        return super().is_known() and conv.lin.bias is None and not (is_cached or counts_loops)

    def _has_loops(self) -> bool:
        return bool(self.conv.normalize and self.conv.add_self_loops)

    def takes(self, values: Tensor | None, sizes: tuple[int, int], has_targets: bool) -> bool:
        return values is None or (values.dim() == 1 and values.is_floating_point())

    def changes_edges(self) -> tuple[Any, ...] | None:
        loop = (2.0 if self.conv.improved else 1.0) if self._has_loops() else None
        return (loop, accumulator(self.conv.lin.weight.dtype)) if self.conv.normalize else None

    def edges(self, whole: Block, values: Tensor | None) -> Block:
        options = self.changes_edges()
        return whole if options is None else normalized(whole, values, *options)

    def prepare(self, whole: Block, values: Tensor | None) -> None:
        self.edge_values = None if self.conv.normalize else values

    def on_block(self, source: Rows, target: Rows | None, block: Block, alone: bool) -> Pending:
        edges = _weighted(block, self.edge_values)
        out = _as_sage(self.conv, self.conv.lin, None).on_block(source, None, edges)
        out.bias = self.conv.bias
        weight = self.conv.lin.weight  # under autocast, PyG's weights of the edges widen the result
        is_cast = compute_dtype(weight) != weight.dtype
        return Pending.of(out.value().to(weight.dtype)) if is_cast else out

    def without_edges(self) -> Linear | None:
        weight = self.conv.lin.weight
        return weight if self._has_loops() else weight * 0, self.conv.bias


class GINConv(Stock, of=pyg.GINConv):
    takes_sparse = False

    def on_block(self, source: Rows, target: Rows | None, block: Block, alone: bool) -> Pending:
        eps = self.conv.eps
        dtype = torch.promote_types(source.dtype, eps.dtype)
        out = self._aggregated(source, block, dtype)
        if target is not None:
            own = target.first(block.num_targets)
            is_alike = (own.shape, own.dtype) == (out.shape, dtype) and not out._is_view()
            out = out.addcmul_(own, 1 + eps) if is_alike else out + (1 + eps) * own
        return Pending.of(out)

    def without_edges(self) -> Linear | None:
        return (1 + self.conv.eps, None) if self.conv.eps.shape == (1,) else None

    def _aggregated(self, source: Rows, block: Block, dtype: torch.dtype) -> Tensor:
        x, edges = _in_place(source, block, dtype)
        return reduce_rows(x, edges, self.reduce, dtype)

    def rest(self) -> Callable[[Tensor], Tensor] | None:
        return self.conv.nn


class GINEConv(GINConv, of=pyg.GINEConv):
    linears = ("lin",)

    def takes(self, values: Tensor | None, sizes: tuple[int, int], has_targets: bool) -> bool:
        return values is not None and values.dim() == 2

    def _aggregated(self, source: Rows, block: Block, dtype: torch.dtype) -> Tensor:
        assert self.edge_values is not None
        x, edges = _in_place(source, block, dtype)
        per_edge, features = PerEdge(edges), block.picked(self.edge_values)
        messages = per_edge.of_sources(x).to(dtype)
        if self.modules.get("lin") is not None:
            weight, bias = self.linear("lin", features)
            out = Pending([(features, weight)], bias, messages)
        elif features.size(1) == x.size(1):
            out = Pending([], None, messages + features)
        else:
            raise ValueError(
                f"edge_attr has {features.size(1)} columns and x has {x.size(1)}. Give GINEConv "
                "an edge_dim if they are to differ."
            )
        return reduce_rows(out.then(Tail(act="relu")).value(), per_edge.into_targets, self.reduce)


def _in_place(source: Rows, block: Block, dtype: torch.dtype) -> tuple[Tensor, Adjacency]:
    """A matrix that holds the sources, without a copy if possible, and the edges into its rows."""
    x, edges = source.matrix, Adjacency(block.rowptr, block.col, source.count)
    edges.longest = block.longest
    if source.index is None:
        return x if x.is_floating_point() else x.to(dtype), edges
    if source.learns or not x.is_floating_point():
        edges.num_sources = block.num_sources
        return source.first(block.num_sources).to(dtype), edges
    return x, edges.reading(source.index, x.size(0))
