"""Splitting a layer's output into the rows that have edges, and the leaves that follow them.

A leaf's output is linear in its own input, and stays so through sums and linear layers.
"""

from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor

from pyg_sage_ext.kernels.interface import accumulator
from pyg_sage_ext.nn.deferred.layers import Conv
from pyg_sage_ext.nn.deferred.nodes import Linear, Mode, Node, Sum
from pyg_sage_ext.nn.deferred.rules.convs import StockConv
from pyg_sage_ext.nn.deferred.tensor import Deferred
from pyg_sage_ext.nn.fused import fused
from pyg_sage_ext.ops.features import take_rows
from pyg_sage_ext.ops.moments import Affine, Leaves
from pyg_sage_ext.ops.pending import Pending

if TYPE_CHECKING:
    from pyg_sage_ext.nn.deferred.trace import Trace

_LEAST_SHARE = 0.25  # of the rows; fewer leaves do not repay the split
_DEEPEST = 32  # sums and linear layers in a row that are looked through


class Extended(Node):
    """The rows `head`, followed by `leaves` if they are ever needed, and then any `affine`."""

    is_repeatable = True

    def __init__(
        self,
        sources: list[Node],
        like: Node,
        head: Tensor,
        leaves: Leaves,
        affine: Affine | None = None,
    ) -> None:
        super().__init__(sources, like.count, 2)
        self.origin = like.origin
        self.head, self.leaves, self.affine = head, leaves, affine

    def deferred(self, trace: "Trace") -> Deferred:
        reads = [self.head, self.leaves.x, self.leaves.picked, self.leaves.bias]
        return trace.defer(self, [*reads, *(self.affine or ())])

    def compute(self, count: int, inputs: list[Any]) -> Pending:
        if count <= len(self.head):
            h = self.head if count == len(self.head) else self.head[:count]
            return Pending.of(h) if self.affine is None else self.affine.of(h)
        h, bias = self.leaves.after(self.head, count), self.leaves.bias
        return Pending([], bias, h) if self.affine is None else self.affine.of(h, bias)

    def _sampled(self) -> Tensor:
        return self.head[:0]


class _LeafForm(NamedTuple):
    """From row `start` on, a node is ``sum(x @ weight.T for x, weight in terms) + bias``.

    A weight of one element multiplies its `x` as a number. `start` is None without a layer.
    """

    start: int | None
    terms: list[tuple[Node, Tensor]]
    bias: Tensor | None


def split_at_leaves(trace: "Trace", x: Deferred, reason: str) -> Extended | None:
    """Compute the rows of `x` that have edges, and make it stand for those and its leaves."""
    node, mode = x._sage_node, Mode.now(trace.mode.device)
    if node.is_aliased or node.was_computed or _is_stored(trace, x):
        return None
    if mode.autocast is not None or node.sample().itemsize < 4:
        return None
    form = _form(node, mode, _DEEPEST)
    if form.start is None or node.count - form.start < _LEAST_SHARE * node.count:
        return None
    like = node.sample()
    weights: dict[Node, Tensor] = {}
    for source, weight in form.terms:
        if source.is_sparse() or source.sample().dtype != like.dtype:
            return None
        if weight.dim() == 1:
            weight = weight * torch.eye(like.size(1), dtype=like.dtype, device=like.device)
        weights[source] = weights[source] + weight if source in weights else weight

    start, sources = max(form.start, 1), list(weights)
    x.become(Node([], node.count, 2))  # or all its rows would be computed for the model
    if any(map(_waits_for_a_layer, sources)):
        trace.report.add_cause(reason, is_costly=True)
    wanted = {each: each.count for each in sources if not each.is_computed()}
    trace.compute_first(wanted | {node: start})
    assert node.rows is not None
    rows = _leaf_rows(start, [each.rows for each in sources])
    leaves = Leaves(*rows, torch.cat(list(weights.values()), dim=1), form.bias)
    split = Extended(sources, node, node.rows.first(start), leaves)
    split.deferred(trace)
    trace.guard.partial.append((split, split.head))
    x.become(split)
    return split


def _is_stored(trace: "Trace", x: Deferred) -> bool:
    """Then all its rows are needed anyway, and the model may later ask for their gradient."""
    return any(id(x) in map(id, vars(module).values()) for module in trace.report.names)


def _leaf_rows(start: int, sources: list[Any]) -> tuple[Tensor, int, Tensor | None]:
    """The `Rows` from `start` on, side by side, as `Leaves` takes them."""
    if len(sources) > 1 or (sources[0].index is not None and sources[0].matrix.requires_grad):
        return torch.cat([each.first(each.count)[start:] for each in sources], dim=1), 0, None
    x, index = sources[0].matrix, sources[0].index
    if index is None:
        return x, start, None
    if accumulator(x.dtype) != sources[0].dtype:
        return take_rows(x, index[start:]).to(sources[0].dtype), 0, None
    return x, 0, index[start:].contiguous()


def _waits_for_a_layer(node: Node) -> bool:
    waiting, seen = [node], {node}
    for each in waiting:
        if not each.is_computed():
            if isinstance(each, Conv | Extended):
                return True
            waiting += [other for other in each.inputs if other not in seen]
            seen.update(each.inputs)
    return False


def _form(node: Node, mode: Mode, depth: int) -> _LeafForm:
    """Where nothing better is known, the node is its own one term."""
    if node.is_computed() or node.mode != mode or not depth:
        pass
    elif isinstance(node, Conv) and (form := _of_layer(node)) is not None:
        return form
    elif type(node) is Linear:
        start, terms, bias = _form(node.inputs[0], mode, depth - 1)
        terms = [(x, node.weight * w if w.dim() == 1 else node.weight @ w) for x, w in terms]
        return _LeafForm(
            start, terms, _sum([None if bias is None else node.weight @ bias, node.bias])
        )
    elif type(node) is Sum and len({each.sample().shape for each in node.inputs}) == 1:
        parts = [_form(each, mode, depth - 1) for each in node.inputs]
        start = max((part.start for part in parts if part.start is not None), default=None)
        terms = [term for part in parts for term in part.terms]
        return _LeafForm(start, terms, _sum([part.bias for part in parts]))
    return _LeafForm(None, [(node, node.sample().new_ones(1))], None)


def _of_layer(node: Conv) -> _LeafForm | None:
    if isinstance(node, StockConv):
        linear, own = node.layer.without_edges(), node.inputs[-1]
        has_own = len(node.inputs) > 1 or not node.layer.reads_targets
        if not has_own or (node.layer.changes_edges() is not None and own is not node.inputs[0]):
            return None
    else:
        linear = fused(node.conv).without_edges() if len(node.inputs) > 1 else None
    if linear is None:
        return None
    whole = getattr(node.edges, "plain", node.edges).block(node.count)
    start = int(torch.searchsorted(whole.rowptr, whole.num_edges))
    return _LeafForm(start, [(node.inputs[-1], linear[0])], linear[1])


def _sum(tensors: list[Tensor | None]) -> Tensor | None:
    given = [each for each in tensors if each is not None]
    return sum(given[1:], given[0]) if given else None
