"""A layer's fused path, in two steps: work per source (`send`), then per target (`receive`).

It stands beside the layer and not in it, so that it takes no name that a subclass might use, and
so that it can run PyG's own ``SAGEConv`` too.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch_geometric.typing import OptTensor

from pyg_sage_ext.nn.internals import (
    WatchedPassing,
    give_width,
    has_bias,
    has_shipped_steps,
    is_lazy,
    is_plain,
    own_weight,
)
from pyg_sage_ext.nn.linear import applied, fitting, is_bare, rectified
from pyg_sage_ext.nn.reductions import aggregate_width, combined, reduction, reductions
from pyg_sage_ext.ops.adjacency import Adjacency
from pyg_sage_ext.ops.backend import needs_plain_torch
from pyg_sage_ext.ops.checks import FLOATS, check_same_device
from pyg_sage_ext.ops.dense import NO_TAIL, Tail, compute_dtype, dense, side_by_side
from pyg_sage_ext.ops.edges import (
    agreed_size,
    holds_vectors,
    is_matrix,
    stated_sizes,
    to_adjacency,
)
from pyg_sage_ext.ops.features import as_dense, is_sparse
from pyg_sage_ext.ops.pending import Pending
from pyg_sage_ext.ops.pool import pool_rows
from pyg_sage_ext.ops.reduce import GATHER_COST, reduce_rows
from pyg_sage_ext.ops.rows import Rows

_RELU, _NORMALIZE = Tail(act="relu"), Tail(normalize=True)


def fused(conv: Any) -> "Fused":
    """The fused path of one of our layers, or of PyG's ``SAGEConv``."""
    return getattr(type(conv), "_sage_fused", Fused)(conv)


def edge_dim(conv: Any) -> int | None:
    """The layer's ``edge_dim``. A user's subclass may have its own attribute of that name."""
    return conv.__dict__.get("_sage_edge_dim")


class Fused:
    """A new aggregator overrides `has_kernels`, `send` and `reduce`.

    `early` says that ``lin_l`` is applied to the sources, before the aggregation, which gives the
    same result for a sum or a mean.
    """

    def __init__(self, conv: Any) -> None:
        self.conv, self.modules = conv, conv._modules
        is_ours = isinstance(conv, WatchedPassing)
        self.act = conv._sage_act if is_ours else None
        self.halves: bool = is_ours and conv._sage_halves
        self.joins = edge_dim(conv) is not None  # each source's row with the edge's features

    def has_kernels(self) -> bool:
        if self.joins and not (is_bare(linear := self.modules["lin_edge"]) or is_lazy(linear)):
            return False
        return None not in reductions(self.modules.get("aggr_module"))

    def serves(self, source: Any) -> bool:
        """Whether the kernels give what propagate would."""
        return (
            not needs_plain_torch(source)
            and source.dtype in FLOATS
            and source.dim() >= 2
            and self.conv.node_dim in (-2, source.dim() - 2)
            and has_shipped_steps(self.conv)
            and self.has_kernels()
        )

    def follows(self, x: Any, edge_index: Any) -> bool:
        """Whether the kernels can read these edges. PyG has its own rules for a reversed flow
        over two node sets or a matrix, and for a matrix whose values are vectors."""
        if not is_matrix(edge_index):
            return self.conv.flow == "source_to_target" or x[0] is x[1]
        return self.conv.flow == "source_to_target" and not holds_vectors(edge_index)

    def count_targets(self, x: Any, edge_index: Any, size: Any) -> int:
        dim = self.conv.node_dim
        num_sources, num_targets = stated_sizes(edge_index, size)
        num_sources = agreed_size(num_sources, x[0].size(dim), "x")
        if x[1] is not None:
            return agreed_size(num_targets, x[1].size(dim), "The targets' x")
        return num_sources if num_targets is None else num_targets

    def adjacency(
        self, x: Any, edge_index: Any, size: Any, edge_weight: Any, edge_attr: Any = None
    ) -> Adjacency:
        conv = self.conv
        sizes = x[0].size(conv.node_dim), self.count_targets(x, edge_index, size)
        flipped = conv.flow != "source_to_target"
        return to_adjacency(edge_index, x[0], sizes, edge_weight, flipped, conv.fuse, edge_attr)

    def edge_features(self, edge_attr: Tensor | None) -> Tensor:
        """A matrix of edge features in the layer's dtype, if the layer takes it."""
        width, linear = edge_dim(self.conv), self.modules.get("lin_edge")
        assert width is not None
        if edge_attr is None:
            raise ValueError(
                f"The layer was built with edge_dim={width}, so it needs edge_attr=, with a row "
                "for each edge."
            )
        if width < 0 and linear is not None and is_bare(linear):
            width = own_weight(linear).size(1) // self._edge_parts()
        if width >= 0 and edge_attr.size(1) != width:
            raise ValueError(
                f"edge_attr has {edge_attr.size(1)} columns, but the layer takes {width}."
            )
        return edge_attr.to(self.weights_dtype())

    def _edge_parts(self) -> int:
        """How many columns ``lin_edge`` reads for each one of the edges' features."""
        return 1 if self.pools() else aggregate_width(self.modules["aggr_module"], 1)

    def pools(self) -> bool:
        """Whether a message is more than its source's features."""
        return self.conv.project and "lin" in self.modules

    def is_linear(self) -> bool:
        """Whether the aggregation is a sum or mean that leads straight into bare weights."""
        if self.joins and self.pools():  # the ReLU comes after the edge's features are added
            return False
        return reduction(self.modules.get("aggr_module")) in ("sum", "mean") and self.is_bare()

    def is_bare(self) -> bool:
        """Whether the output is only two matrices and the bias of ``lin_l``."""
        modules = self.modules
        return is_bare(modules["lin_l"]) and (
            not self.conv.root_weight
            or (is_bare(modules["lin_r"]) and not has_bias(modules["lin_r"]))
        )

    def without_edges(self) -> tuple[Tensor, Tensor | None] | None:
        """The weight and bias that give a target without edges its output, if there are such."""
        is_zero = type(self).reduce is Fused.reduce and reduction(self.modules.get("aggr_module"))
        is_last = self.act is None and not (self.conv.normalize or self.halves)
        if not (is_zero and is_last and self.conv.root_weight and self.is_bare()):
            return None
        return own_weight(self.modules["lin_r"]), self.modules["lin_l"].bias

    def projects_early(self, x: Tensor, adjacency: Adjacency, copies: bool = False) -> bool:
        """Whether that is the cheaper order. It `copies` sources that could be read in place."""
        if not is_bare(linear := self.modules["lin_l"]):
            return False
        after, before = own_weight(linear).shape
        if is_sparse(x) and not self.pools():
            pays = True
        elif torch.compiler.is_compiling():  # a rule on the graph's size would recompile with it
            pays = after < before
        else:
            # Sources that are read in place get no gradient, so the backward pass repeats the
            # multiplication and the narrow gather, but never the wide one.
            passes = 2 if copies and torch.is_grad_enabled() else 1
            more_rows = passes * (adjacency.num_sources - adjacency.num_targets)
            saved = adjacency.num_edges * (before - passes * after)
            saved -= copies * adjacency.num_sources * before
            pays = more_rows * before * after < GATHER_COST * saved
        return pays and self.is_linear()

    def weight(self, name: str, x: Tensor) -> Tensor:
        """The matrix of the bare ``lin_l`` or ``lin_r``, which is to multiply `x`."""
        weight = own_weight(self.modules[name])
        fitting("x" if name == "lin_l" else "The targets' x", x, weight)
        return self._placed(name, weight)

    def _placed(self, name: str, weight: Tensor) -> Tensor:
        if not self.halves:
            return weight
        rows = weight.size(0)
        return F.pad(weight, (0, 0, 0, rows) if name == "lin_r" else (0, 0, rows, 0))

    def give_widths(self, source: Tensor, target: Tensor | None, edge_attr: OptTensor) -> None:
        """Make a lazy layer's first call like all later ones, as recomputing it requires."""
        modules = self.modules
        if "lin" in modules and self.conv.project and is_lazy(modules["lin"]):
            give_width(modules["lin"], source.size(-1))
        if is_lazy(modules["lin_l"]):
            width = aggregate_width(modules.get("aggr_module"), source.size(-1))
            give_width(modules["lin_l"], width)
        if self.conv.root_weight and target is not None and is_lazy(modules["lin_r"]):
            give_width(modules["lin_r"], target.size(-1))
        if self.joins and "lin_edge" in modules and is_lazy(linear := modules["lin_edge"]):
            if isinstance(linear, torch.nn.LazyLinear):  # of a pool that is as wide as its sources
                linear.out_features = source.size(-1)
            give_width(linear, self._edge_parts() * self.edge_features(edge_attr).size(1))

    def send(self, x: Tensor, early: bool) -> Tensor:
        """Each source's message."""
        if self.pools() and self.joins:
            return applied(self.modules["lin"], x).value()
        if self.pools():
            x = rectified(self.modules["lin"], x)
        if not early:
            return as_dense(x)
        return dense([(x, self.weight("lin_l", x))])

    def with_own(self, adjacency: Adjacency, own_rows: Tensor | None) -> Adjacency:
        """The edges to aggregate over, given each target's row among the sources (None: first)."""
        return adjacency

    def averages_in_target(self) -> bool:
        """Whether `with_own` adds edges, so that the targets must be among the sources."""
        return False

    def reduce(self, messages: Tensor, adjacency: Adjacency, dtype: torch.dtype | None) -> Tensor:
        module = self.modules["aggr_module"]
        if self.joins and self.pools():
            joined = self.edge_features(adjacency.edge_attr), own_weight(self.modules["lin_edge"])
            outs = [pool_rows(messages, *joined, adjacency, name) for name in reductions(module)]
        else:
            outs = [reduce_rows(messages, adjacency, name, dtype) for name in reductions(module)]
        return combined(module, outs)

    def edge_terms(self, adjacency: Adjacency) -> list[tuple[Tensor, Tensor]]:
        """The aggregate of the edges' features and its matrix, if they are a term of the output."""
        if not self.joins or self.pools():
            return []
        out = self.reduce(self.edge_features(adjacency.edge_attr), adjacency.over_edges(), None)
        return [(out, self._placed("lin_edge", own_weight(self.modules["lin_edge"])))]

    def receive(
        self,
        messages: Tensor,
        target: Tensor | None,
        adjacency: Adjacency,
        early: bool,
        dtype: torch.dtype | None = None,
    ) -> Pending:
        """The targets' outputs. `dtype` is that of the aggregate, if not that of the messages."""
        target = target if self.conv.root_weight else None
        out = self.reduce(messages, adjacency, dtype)
        if not (early or self.is_bare()):
            out = self.modules["lin_l"](out)
            if target is not None:
                own = self.modules["lin_r"](as_dense(target))
                out = torch.cat([own, out], dim=-1) if self.halves else out + own
            for term in self.edge_terms(adjacency):
                out = out + F.linear(*term)
            return self._activated(Pending.of(out))
        terms = [] if early else [(out, self.weight("lin_l", out))]
        if target is not None:
            terms.append((target, self.weight("lin_r", target)))
        terms += self.edge_terms(adjacency)
        return self._activated(Pending(terms, self.modules["lin_l"].bias, out if early else None))

    def _activated(self, out: Pending) -> Pending:
        if self.act is not None:
            is_relu = is_plain(self.act, torch.nn.ReLU)
            out = out.then(_RELU) if is_relu else Pending.of(self.act(out.value()))
        return out.then(_NORMALIZE if self.conv.normalize else NO_TAIL)

    def run(self, source: Tensor, target: Tensor | None, adjacency: Adjacency) -> Pending:
        """The outputs of all the targets of `adjacency`."""
        self.give_widths(source, target, adjacency.edge_attr)
        early = self.projects_early(source, adjacency)
        return self.receive(self.send(source, early), target, adjacency, early)

    def on_block(
        self, source: Rows, target: Rows | None, block: Adjacency, alone: bool = True
    ) -> Pending:
        """The outputs of a block's targets, which are the first rows of `target`.

        A relation that is not `alone` leaves the targets' own term to be shared with the others.
        """
        x, count, root = source.matrix, block.num_targets, self.conv.root_weight
        check_same_device("The adjacency", block.col, "x", x)
        self.give_widths(x, None if target is None else target.matrix, block.edge_attr)
        dtype = self.input_dtype(x)
        if target is not source and self.averages_in_target():
            own = None if target is None else target.first(count).to(dtype)
            return self.run(source.first(block.num_sources).to(dtype), own, block)

        in_place = source.index is not None and not source.learns
        early = self.projects_early(x, block, in_place)
        as_stored, own_rows = not (early or self.pools() or is_sparse(x)), None
        if as_stored and in_place:
            assert source.index is not None
            block, own_rows = block.reading(source.index, x.size(0)), source.index[:count]
        elif as_stored and source.index is None and source.learns:
            x = x.to(dtype)  # whole, because a slice's gradient would be copied into a larger one
        else:
            x = source.first(max(block.num_sources, count if target is source else 0)).to(dtype)
        if block.num_sources != x.size(0):
            block = block.over(block.col, x.size(0))

        if as_stored and root and alone and target is source and self.is_linear():
            # One product over [self | aggregate], and one pass back to both halves' sources.
            weight = side_by_side(*[self.weight("lin_l", x), self.weight("lin_r", x)][::-1])
            both = self.reduce(x, block.with_self(own_rows, apart=True), compute_dtype(weight))
            both = both.view(count, 2 * x.size(1))
            source.offer(both[:, : x.size(1)])  # for a residual
            terms = [(both, weight), *self.edge_terms(block)]
            return self._activated(Pending(terms, self.modules["lin_l"].bias))
        own = None
        if root and target is not None:
            own = target.first(count)
            own = own.to(self.input_dtype(own))
        messages, block = self.send(x, early), self.with_own(block, own_rows)
        return self.receive(messages, own, block, early, dtype if as_stored else None)

    def input_dtype(self, x: Tensor) -> torch.dtype:
        """The dtype to read `x` in: the weights', unless autocast narrows them to that of `x`."""
        weight = own_weight(self.modules["lin_l"])
        weight = next(self.conv.parameters()) if weight is None else weight
        return x.dtype if x.dtype == compute_dtype(weight) else weight.dtype

    def weights_dtype(self) -> torch.dtype:
        weight = own_weight(self.modules["lin_l"])
        weight = next(self.conv.parameters(), None) if weight is None else weight
        return torch.float32 if weight is None else weight.dtype  # quantised layers read float32
