"""The modules that a trace does not look into: layers that it can cut, and those that it cannot."""

import contextlib
import functools
import threading
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING, Any

import torch
import torch_geometric.nn as pyg
from torch import Tensor
from torch.nn import Module, UninitializedParameter
from torch_geometric.nn.models.rev_gnn import InvertibleModule

from pyg_sage_ext.nn.calls import is_local, run_on_block
from pyg_sage_ext.nn.deferred.nodes import Node, RowWise, version
from pyg_sage_ext.nn.deferred.tensor import Deferred, current
from pyg_sage_ext.nn.deferred.watcher import uncompiled
from pyg_sage_ext.nn.fused import fused
from pyg_sage_ext.nn.internals import (
    WatchedPassing,
    as_it_is,
    divert_calls,
    has_backward_hooks,
    is_lazy,
    is_plain,
    is_unhooked,
    parameters_of,
    uncompiled_call,
)
from pyg_sage_ext.ops.adjacency import taken
from pyg_sage_ext.ops.blocks import Block
from pyg_sage_ext.ops.checks import check_edge_attr, check_edge_index
from pyg_sage_ext.ops.edges import holds_vectors, is_matrix
from pyg_sage_ext.ops.pending import Pending
from pyg_sage_ext.ops.rows import Rows
from pyg_sage_ext.ops.trimming import first_targets, whole_block

if TYPE_CHECKING:
    from pyg_sage_ext.nn.deferred.trace import Trace

# These run code that a stand-in cannot follow, such as autograd functions of their own.
_CLOSED = (
    pyg.MessagePassing,
    pyg.Aggregation,
    pyg.JumpingKnowledge,
    InvertibleModule,
    torch.nn.SyncBatchNorm,
    torch.jit.ScriptModule,
)
_ACTIVATIONS = """ReLU ReLU6 LeakyReLU PReLU ELU SELU CELU GELU SiLU Mish Tanh Sigmoid Softplus
Softsign Hardtanh Hardswish Hardsigmoid Identity"""
_PER_ELEMENT = tuple(getattr(torch.nn, name) for name in _ACTIVATIONS.split())
_LINEARS = (pyg.Linear, torch.nn.Linear)
_ROW_WISE = (*_PER_ELEMENT, *_LINEARS, pyg.JumpingKnowledge)
# By exact class: ``rule(trace, module, *args, **kwargs)`` defers a call, or else returns None.
MODULE_RULES: dict[type, Callable[..., Any]] = {}


class LazyBlocks:
    """An ``edge_index`` or a sparse matrix, compressed when a layer first needs it."""

    def __init__(self, given: Any, sizes: tuple[int, int], flipped: bool) -> None:
        self.given, self.sizes, self.flipped = given, sizes, flipped
        self.blocks: dict[int, Block] = {}

    @functools.cached_property
    def _whole(self) -> Block:
        return whole_block(self.given, *self.sizes, self.flipped)

    def block(self, count: int) -> Block:
        if count not in self.blocks:
            self.blocks[count] = first_targets(self._whole, count)
        return self.blocks[count]


class Conv(Node):
    """A GraphSAGE layer. Its inputs are the sources and, if it reads them, the targets."""

    is_repeatable = True
    rest: Callable[[Tensor], Tensor] | None = None  # of the layer's forward, to be traced as usual
    edge_attr: Tensor | None = None

    def __init__(
        self, conv: Any, inputs: list[Node], edges: LazyBlocks, weight: Tensor | None, alone: bool
    ) -> None:
        super().__init__(inputs, edges.sizes[1], 2)
        self.conv, self.edges, self.weight, self.alone = conv, edges, weight, alone

    def needs(self, count: int) -> list[int]:
        return [self.edges.block(count).num_sources, count][: len(self.inputs)]

    def compute(self, count: int, inputs: list[Any]) -> Pending:
        return self.on_block(self.weighted(self.edges.block(count)), inputs)

    def weighted(self, block: Block) -> Block:
        block = block.with_batch_attr(self.edge_attr)
        keeps_values = self.weight is None and self.conv.fuse  # a matrix's are its weights
        return block if keeps_values else block.weighted(self.weight)

    def on_block(self, block: Block, inputs: list[Rows]) -> Pending:
        target = inputs[1] if len(inputs) > 1 else None
        return run_on_block(self.conv, inputs[0], target, block, self.alone)

    def _sampled(self) -> Tensor:
        samples = {node: Rows(node.sample()) for node in self.inputs}
        rowptr = torch.zeros(1, dtype=torch.long, device=self.inputs[0].sample().device)
        with current.trace.computing():
            block = Block(rowptr, rowptr[:0], 0, edge_attr=taken(self.edge_attr, slice(0)))
            return self.on_block(block, [samples[node] for node in self.inputs]).value()


def is_cuttable(conv: Any) -> bool:
    """Whether each target's output is known to follow from its own row and edges alone."""
    if not (is_local(conv) and is_unhooked(conv) and conv.node_dim in (-2, 0)):
        return False
    steps = fused(conv)
    linears = map(steps.modules.get, ("lin", "lin_l", "lin_r", "lin_edge"))
    return all(map(is_row_wise, [*linears, steps.act])) and (
        steps.has_kernels() or all(map(is_unhooked, conv.aggr_module.modules()))
    )


def is_row_wise(step: Any) -> bool:
    """Whether `step` is None, or a module that is known to treat each row alone."""
    return (
        step is None or is_plain(step, *_ROW_WISE) or (isinstance(step, _LINEARS) and is_lazy(step))
    )


def reads_edges(conv: Any, edges: Any) -> bool:
    """Whether a block can stand for `edges`. PyG has its own rules for some sparse matrices."""
    if not is_matrix(edges):
        return isinstance(edges, Tensor)
    return conv.flow == "source_to_target" and not holds_vectors(edges)


def read_call(
    trace: "Trace", conv: Any, x: Any, edge_index: Any, size: Any, edge_weight: Any
) -> tuple[list[Node], LazyBlocks, Any] | None:
    """A call's sources and any targets, its edges, and their real weights or features.

    None for a call that is out of the ordinary, which is left to the layer to run or refuse.
    """
    pair = list(x) if isinstance(x, tuple | list) else [x, x]
    if len(pair) != 2 or not all(
        isinstance(t, Tensor) for t in pair[: 1 if pair[1] is None else 2]
    ):
        return None
    source = trace.node_of(pair[0])
    target = source if pair[1] is pair[0] else None if pair[1] is None else trace.node_of(pair[1])
    if source.ndim != 2 or (target is not None and target.ndim != 2):
        return None
    if target is None and (type(edge_index) is not Tensor or is_matrix(edge_index)):
        return None  # the edges may state the number of targets
    stated = (None, None) if size is None else size
    sizes = source.count, (source.count if stated[1] is None else stated[1])
    sizes = sizes if target is None else (source.count, target.count)
    if any(given not in (None, found) for given, found in zip(stated, sizes, strict=True)):
        return None
    edge_index, edge_weight = trace.real((edge_index, edge_weight), "the edges or their weights")
    flipped = conv.flow != "source_to_target"
    if not reads_edges(conv, edge_index) or (flipped and target is not source):
        return None
    if edge_weight is not None and is_matrix(edge_index):
        return None

    key = id(edge_index), version(edge_index), sizes, flipped, torch.is_inference_mode_enabled()
    if key not in trace.edges:
        trace.edges[key] = LazyBlocks(edge_index, sizes, flipped)
    return [source] if target is None else [source, target], trace.edges[key], edge_weight


def defer_layer(trace: "Trace", node: Conv, reads: list[Any]) -> Tensor:
    out = trace.defer(node, reads)
    if any(type(each) is UninitializedParameter for each in parameters_of(node.conv)):
        node.sample()  # now, so that lazy weights are drawn in the order of the plain call
    node.conv = trace.hold(node, node.conv)
    return out


def _deferred_conv(
    trace: "Trace",
    conv: Any,
    x: Any,
    edge_index: Any,
    size: Any = None,
    edge_weight: Any = None,
    edge_attr: Any = None,
) -> Tensor | None:
    if (edge_attr is not None) != fused(conv).joins or (
        fused(conv).joins and is_matrix(edge_index)
    ):
        return None  # for the layer to refuse
    call = read_call(trace, conv, x, edge_index, size, edge_weight)
    if call is None or (edge_weight is not None and not isinstance(conv, WatchedPassing)):
        return None
    inputs, edges, weight = call
    reads_targets = conv.root_weight or edges.flipped or fused(conv).averages_in_target()
    node = Conv(conv, inputs if reads_targets else inputs[:1], edges, weight, not trace.is_typed)
    if (edge_attr := trace.real(edge_attr, "the edges' features")) is not None:
        node.edge_attr = check_edge_attr(
            edge_attr, check_edge_index(edges.given).size(1), edges.given
        )
    return defer_layer(trace, node, [edges.given, weight, edge_attr])


def _deferred_jump(trace: "Trace", jump: Any, xs: Any) -> Tensor | None:
    nodes = [trace.node_of(x) for x in xs]
    if not nodes or {(node.count, node.ndim) for node in nodes} != {(nodes[0].count, 2)}:
        return None
    forward = functools.partial(pyg.JumpingKnowledge.forward, as_it_is(jump))
    return trace.defer(RowWise(lambda *rows: forward(list(rows)), nodes), jump.parameters())


def _call(module: Any, real_call: Any, *args: Any, **kwargs: Any) -> Any:
    trace = current.trace
    if trace is None:
        return real_call(*args, **kwargs)
    if torch.compiler.is_compiling():
        return uncompiled(_call, module, real_call, *args, **kwargs)
    real_call = uncompiled_call(module)  # the trace must see the operations, and fuses them itself
    if trace.is_computing or not _is_closed(module):
        return real_call(*args, **kwargs)
    with trace.operation():
        trace.refuse_functions()
        is_layer = isinstance(module, pyg.MessagePassing)
        origin = trace.origins.of_targets(args, kwargs) if is_layer else None
        out = _deferred(trace, module, args, kwargs)
        rest = None if out is None else getattr(trace.node_of(out), "rest", None)
        if out is None:
            reason = trace.report.label(module)
            if is_layer or isinstance(module, torch.jit.ScriptModule):
                trace.report.add_cause(reason, is_costly=True)
            out = trace.in_full(reason, real_call, args, kwargs, module)
        if is_layer and isinstance(out, Deferred):
            out._sage_node.origin = origin or trace.origins.by_count(out._sage_node.count)
    return out if rest is None else rest(out)


def _deferred(trace: "Trace", module: Any, args: Any, kwargs: dict[str, Any]) -> Tensor | None:
    if type(module) in MODULE_RULES:
        return MODULE_RULES[type(module)](trace, module, *args, **kwargs)
    if isinstance(module, pyg.MessagePassing):
        named = ("x", "edge_index", "size", "edge_weight", "edge_attr")[len(args) :]
        if (
            is_cuttable(module)
            and kwargs.keys() <= set(named)
            and 2 <= len(args) + len(kwargs) <= 5
        ):
            return _deferred_conv(trace, module, *args, **kwargs)
    elif type(module) is pyg.JumpingKnowledge and all(map(is_unhooked, module.modules())):
        return _deferred_jump(trace, module, *args, **kwargs)
    return None


_lock = threading.Lock()
_traces: Counter[Module] = Counter()  # how many threads are tracing each module
_undo: dict[Module, Any] = {}


@contextlib.contextmanager
def intercepting(modules: Iterable[Module]) -> Iterator[None]:
    """Send the calls of the closed ones among `modules` to the trace. Other threads' go through."""
    closed = [module for module in modules if _is_closed(module) or _is_compiled(module)]
    with _lock:
        for module in closed:
            _traces[module] += 1
            if _traces[module] == 1:
                _undo[module] = divert_calls(module, functools.partial(_call, module))
    try:
        yield
    finally:
        with _lock:
            for module in closed:
                _traces[module] -= 1
                if not _traces[module]:
                    del _traces[module]
                    _undo.pop(module)()


def _is_closed(module: Module) -> bool:
    is_graph_norm = type(module) is pyg.LayerNorm and module.mode == "graph"
    return isinstance(module, _CLOSED) or is_graph_norm or has_backward_hooks(module)


def _is_compiled(module: Module) -> bool:
    return "_orig_mod" in module._modules or vars(module).get("_compiled_call_impl") is not None
