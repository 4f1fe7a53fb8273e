"""The one loop over a model's stages. A stage is a layer for each relation, whose outputs are
summed for each node type, and the norm, activation and dropout that follow.

A `Plan` decides which rows are computed: all of them, a batch's blocks, or a chunk at a time.
"""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple, Protocol

import torch
import torch_geometric.nn
from torch import Tensor
from torch.nn import Module

from pyg_sage_ext.nn.internals import is_plain
from pyg_sage_ext.ops.blocks import EdgeType, NodeType, ends
from pyg_sage_ext.ops.dense import LayerNorm, Tail
from pyg_sage_ext.ops.pending import Pending, total
from pyg_sage_ext.ops.rows import Rows

_ROW_NORMS = (torch.nn.Identity, torch.nn.LayerNorm, torch.nn.RMSNorm)
GELUS = {"none": "gelu", "tanh": "gelu_tanh"}

Step = Callable[..., Tensor]


class TailModules(NamedTuple):
    """What follows a layer for one node type."""

    norm: Module
    act: Step | None
    dropout: Module
    act_first: bool = False
    norm_takes_batch: bool = False


class Stage(NamedTuple):
    convs: dict[EdgeType, Module]
    after: dict[NodeType, TailModules]  # empty where the layer's output is the model's
    linears: dict[NodeType, Module]  # in place of layers, for types that no relation leads into

    def into(self, kind: NodeType) -> dict[EdgeType, Module]:
        return {name: conv for name, conv in self.convs.items() if ends(name)[1] == kind}


class Stack(NamedTuple):
    """A model as the loop sees it."""

    stages: list[Stage]
    head: Callable[[Tensor, list[Tensor]], Tensor]  # from the last output, and all if it `jumps`
    embedding: Callable[[Tensor], Tensor]  # what the classifier would read of the last output
    jumps: bool


class Staged(Protocol):
    def _sage_stack(self) -> Stack: ...


Inputs = dict[NodeType, Rows]
Finish = Callable[[list[Pending], slice], Tensor]  # from some targets' terms, and which they are


class Plan(Protocol):
    has_own_masks: bool  # whether dropout may use the kernels' masks in place of torch's
    norm_arguments: tuple[Any, ...]

    def types(self, index: int) -> Iterable[NodeType]:
        """The node types that stage `index` computes."""

    def compute(
        self, index: int, stage: Stage, kind: NodeType, x: Inputs, finish: Finish
    ) -> Tensor:
        """The output of one type, through `finish`."""

    def narrowed(self, index: int, kind: NodeType, out: Tensor) -> Tensor:
        """The rows of the stage before `index` that are targets of that stage."""


def run(stack: Stack, x: Inputs, plan: Plan) -> dict[NodeType, Tensor]:
    """The model's output for the last stage's targets."""
    out: dict[NodeType, Tensor] = {}
    earlier: dict[NodeType, list[Tensor]] = {}  # for jumping knowledge
    for index, stage in enumerate(stack.stages):
        out = {}
        for kind in plan.types(index):
            before = [plan.narrowed(index, kind, each) for each in earlier.get(kind, [])]
            head = stack.head if index == len(stack.stages) - 1 else None
            finish = _Finisher(plan, stage.after.get(kind), head, before)
            out[kind] = plan.compute(index, stage, kind, x, finish)
            earlier[kind] = [*before, out[kind]] if stack.jumps else []
        x = {kind: Rows(each) for kind, each in out.items()}
    return out


class _Finisher:
    def __init__(
        self, plan: Plan, after: TailModules | None, head: Step | None, earlier: list[Tensor]
    ) -> None:
        self.plan, self.after, self.head, self.earlier = plan, after, head, earlier

    def __call__(self, parts: list[Pending], rows: slice) -> Tensor:
        pending = total(parts)
        out = (pending if self.after is None else self._tail(pending, self.after)).value()
        if self.head is None:
            return out
        return self.head(out, [*(each[rows].to(out.device) for each in self.earlier), out])

    def _tail(self, out: Pending, after: TailModules) -> Pending:
        norm = after.norm, self.plan.norm_arguments if after.norm_takes_batch else ()
        for step, arguments in [(after.act, ()), norm][:: 1 if after.act_first else -1]:
            if step is not None:
                tail = _as_tail(step, out.shape[-1])
                out = Pending.of(step(out.value(), *arguments)) if tail is None else out.then(tail)
        dropout: Any = after.dropout
        if self.plan.has_own_masks and is_plain(dropout, torch.nn.Dropout):
            return out.then(Tail(dropout=dropout.p if dropout.training else 0.0))
        return Pending.of(dropout(out.value()))


def _as_tail(step: Any, width: int) -> Tail | None:
    """The kernels' equal of a norm or an activation, if they have one."""
    if is_plain(step, torch.nn.Identity):
        return Tail()
    if is_plain(step, torch.nn.ReLU):
        return Tail(act="relu")
    if is_plain(step, torch.nn.GELU):
        return Tail(act=GELUS[step.approximate])
    if (is_plain(step, torch.nn.LayerNorm) and tuple(step.normalized_shape) == (width,)) or (
        is_plain(step, torch_geometric.nn.LayerNorm)
        and (step.mode, step.in_channels) == ("node", width)
    ):
        return Tail(norm=LayerNorm(step.weight, step.bias, step.eps))
    return None


def mixes_rows(norm: Any) -> bool:
    """Whether one node's value may depend on the others that `norm` is given."""
    if type(norm) is torch_geometric.nn.LayerNorm:
        return norm.mode != "node"
    norm = norm.module if type(norm) is torch_geometric.nn.BatchNorm else norm
    if type(norm) in (torch.nn.BatchNorm1d, torch.nn.SyncBatchNorm):
        return norm.training or norm.running_mean is None
    return type(norm) not in _ROW_NORMS


def mixing_norm(stack: Stack) -> Module | None:
    norms = (after.norm for stage in stack.stages for after in stage.after.values())
    return next(filter(mixes_rows, norms), None)
