"""A layer's fused path, in two steps: work per source (`_send`), then per target (`_receive`)."""

from typing import TYPE_CHECKING, Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..ops.adjacency import Adjacency
from ..ops.dense import Tail, apply_tail, compute_dtype, dense
from ..ops.features import as_dense, is_sparse, take_rows
from ..ops.reduce import reduce_rows
from .internals import give_width, has_bias, is_lazy, is_plain, own_weight
from .linear import fitting, is_bare, rectified
from .reductions import aggregate_width, combined, reduction, reductions

_GATHER_COST = 16  # gathering an element takes about as long as this many multiply-adds


def _tail(relu: bool, normalize: bool, dropout: float) -> Tail:
    return Tail(None, "relu" if relu else None, normalize, dropout)


def epilogue(out: Tensor, relu: bool, normalize: bool, dropout: float) -> Tensor:
    return apply_tail(out, _tail(relu, normalize, dropout))


class FusedSteps:
    """Mixed into `Layer`. A new aggregator overrides `_has_kernels`, `_send` and `_reduce`.

    `early` says that `lin_l` is applied to the sources, before the aggregation, which gives the
    same result for a sum or a mean. `relu` and `dropout` are the model's, and follow the layer.
    """

    if TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any: ...

    def _has_kernels(self) -> bool:
        return None not in reductions(self._modules.get("aggr_module"))

    def _pools(self) -> bool:
        """Whether a message is more than its source's features."""
        return self.project and "lin" in self._modules

    def _is_linear(self) -> bool:
        """Whether the aggregation is a sum or mean that leads straight into bare weights."""
        return reduction(self.aggr_module) in ("sum", "mean") and self._is_bare()

    def _is_bare(self) -> bool:
        """Whether the output is only two matrices and the bias of ``lin_l``."""
        modules = self._modules
        return is_bare(modules["lin_l"]) and (
            not self.root_weight or (is_bare(modules["lin_r"]) and not has_bias(modules["lin_r"]))
        )

    def _projects_early(self, x: Tensor, adjacency: Adjacency) -> bool:
        if not is_bare(linear := self._modules["lin_l"]):
            return False
        after, before = own_weight(linear).shape
        if is_sparse(x) and not self._pools():
            pays = True
        elif torch.compiler.is_compiling():  # a rule on the graph's size would recompile with it
            pays = after < before
        else:
            more_rows = adjacency.num_sources - adjacency.num_targets
            saved = _GATHER_COST * adjacency.num_edges * (before - after)
            pays = more_rows * before * after < saved
        return pays and self._is_linear()

    def _weight(self, name: str, x: Tensor) -> Tensor:
        """The matrix of the bare ``lin_l`` or ``lin_r``, which is to multiply `x`."""
        weight = own_weight(self._modules[name])
        fitting("x" if name == "lin_l" else "The targets' x", x, weight)
        if not self._halves:
            return weight
        rows = weight.size(0)
        return F.pad(weight, (0, 0, 0, rows) if name == "lin_r" else (0, 0, rows, 0))

    def _send(self, x: Tensor, early: bool) -> Tensor:
        """Each source's message."""
        if self._pools():
            x = rectified(self.lin, x)
        if not early:
            return as_dense(x)
        return dense([(x, self._weight("lin_l", x))])

    def _with_own(self, adjacency: Adjacency, own_rows: Tensor | None) -> Adjacency:
        """The edges to aggregate over, given each target's row among the sources (None: first)."""
        return adjacency

    def _reduce(self, messages: Tensor, adjacency: Adjacency, dtype: torch.dtype | None) -> Tensor:
        module = self._modules["aggr_module"]
        outs = [reduce_rows(messages, adjacency, name, dtype) for name in reductions(module)]
        return combined(module, outs)

    def _receive(
        self,
        messages: Tensor,
        target: Tensor | None,
        adjacency: Adjacency,
        early: bool,
        relu: bool = False,
        dropout: float = 0.0,
        dtype: torch.dtype | None = None,
    ) -> Tensor:
        """The targets' outputs. `dtype` is that of the aggregate, if not that of the messages."""
        target = target if self.root_weight else None
        out = self._reduce(messages, adjacency, dtype)
        if not (early or self._is_bare()):
            out = self.lin_l(out)
            if target is not None:
                own = self.lin_r(as_dense(target))
                out = torch.cat([own, out], dim=-1) if self._halves else out + own
            out = out if self._act is None else self._act(out)
            return epilogue(epilogue(out, False, self.normalize, 0.0), relu, False, dropout)
        terms = [] if early else [(out, self._weight("lin_l", out))]
        if target is not None:
            terms.append((target, self._weight("lin_r", target)))
        return self._output(terms, out if early else None, relu, dropout)

    def _output(
        self, terms: list[tuple[Tensor, Tensor]], addend: Tensor | None, relu: bool, dropout: float
    ) -> Tensor:
        bias, own_relu = self._modules["lin_l"].bias, is_plain(self._act, torch.nn.ReLU)
        if self._act is not None and not own_relu:
            out = epilogue(self._act(dense(terms, bias, addend)), False, self.normalize, 0.0)
        elif relu and self.normalize and not own_relu:  # the model's ReLU follows the norm
            out = dense(terms, bias, addend, Tail(normalize=True))
        else:
            return dense(terms, bias, addend, _tail(relu or own_relu, self.normalize, dropout))
        return epilogue(out, relu, False, dropout)

    def _give_widths(self, source: Tensor, target: Tensor | None) -> None:
        """Make a lazy layer's first call like all later ones, as recomputing it requires."""
        modules = self._modules
        if "lin" in modules and self.project and is_lazy(modules["lin"]):
            give_width(self.lin, source.size(-1))
        if is_lazy(modules["lin_l"]):
            give_width(self.lin_l, aggregate_width(self.aggr_module, source.size(-1)))
        if self.root_weight and target is not None and is_lazy(modules["lin_r"]):
            give_width(self.lin_r, target.size(-1))

    def _run(
        self,
        source: Tensor,
        target: Tensor | None,
        adjacency: Adjacency,
        relu: bool = False,
        dropout: float = 0.0,
    ) -> Tensor:
        self._give_widths(source, target)
        early = self._projects_early(source, adjacency)
        return self._receive(self._send(source, early), target, adjacency, early, relu, dropout)

    def _run_block(
        self, x: Tensor, rows: Tensor | None, block: Adjacency, relu: bool, dropout: float
    ) -> Tensor:
        """The outputs of a block's targets. Its sources are ``x[rows]``, or else all of `x`."""
        dtype, count = self._input_dtype(x), block.num_targets
        early = self._projects_early(x, block)
        as_stored = not (early or self._pools() or is_sparse(x))
        if rows is not None and as_stored and not (x.requires_grad and torch.is_grad_enabled()):
            block, own = block.reading(rows, x.size(0)), rows[:count]
        else:
            x, own = (x if rows is None else take_rows(x, rows)).to(dtype), None
        if as_stored and self.root_weight and self._is_linear():
            # One product over [self | aggregate], and one pass back to both halves' sources.
            weight = torch.cat([self._weight("lin_l", x), self._weight("lin_r", x)][::-1], dim=1)
            both = self._reduce(x, block.with_self(own, apart=True), compute_dtype(weight))
            return self._output([(both.view(count, 2 * x.size(1)), weight)], None, relu, dropout)
        target = None
        if self.root_weight:
            target = take_rows(x, slice(count) if own is None else own).to(dtype)
        messages, block = self._send(x, early), self._with_own(block, own)
        wider = dtype if as_stored else None
        return self._receive(messages, target, block, early, relu, dropout, wider)

    def _input_dtype(self, x: Tensor) -> torch.dtype:
        """The dtype to read `x` in: the weights', unless autocast narrows them to that of `x`."""
        weight = next(self.parameters())
        return x.dtype if x.dtype == compute_dtype(weight) else weight.dtype
