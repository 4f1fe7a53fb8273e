"""One call of a model: what has been deferred, and what had to be computed at once."""

import contextlib
import functools
import gc
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
import torch_geometric.nn as pyg
from torch import Tensor
from torch.nn import Module

from pyg_sage_ext.nn.deferred import errors, memory, rules
from pyg_sage_ext.nn.deferred.evaluation import evaluate
from pyg_sage_ext.nn.deferred.guard import Guard, differentiated
from pyg_sage_ext.nn.deferred.nodes import Known, Mode, Node, version
from pyg_sage_ext.nn.deferred.origins import Origins, origin_after
from pyg_sage_ext.nn.deferred.outputs import Outputs
from pyg_sage_ext.nn.deferred.report import Report
from pyg_sage_ext.nn.deferred.tensor import Deferred, current, mapped, tensors_in, unwrapped
from pyg_sage_ext.nn.deferred.watcher import Watcher, is_in_checkpoint, without_checkpoint
from pyg_sage_ext.nn.internals import as_it_is, parameters_of
from pyg_sage_ext.ops.batches import BatchReader
from pyg_sage_ext.ops.blocks import NodeType

_TWICE = "changes a buffer or a parameter inside a checkpoint, which would do so twice"


class Trace:
    def __init__(
        self,
        device: torch.device,
        keeps_rows: bool,
        reader: BatchReader,
        seeds: dict[NodeType, int],
        report: Report,
    ) -> None:
        self.mode, self.is_typed = Mode.now(device.type), reader.is_typed
        self.keeps_rows = keeps_rows  # whether a batch norm may see only the needed rows
        self.reader, self.seeds, self.report = reader, seeds, report
        self.origins = Origins(reader)
        self.features: list[Node] = []
        self.waiting: list[Node] = []
        self.computed: weakref.WeakSet[Node] = weakref.WeakSet()
        self.layers: dict[Node, Module] = {}
        self.edges: dict[Any, Any] = {}  # each edge_index, compressed once for all layers
        self.is_computing = False
        self._due: list[Node] = []
        self._in_checkpoint = self._has_returned = False
        self._has_fwd_grad, self._has_grad = torch._C._is_fwd_grad_enabled(), self.mode.grad

    @contextlib.contextmanager
    def recording(self) -> Iterator[None]:
        before, current.trace = current.trace, self
        self.guard, self.watcher = Guard(self), Watcher(self)
        try:
            yield
        finally:
            current.trace = before
            del self.guard, self.watcher  # their cycles would keep the rows alive

    @contextlib.contextmanager
    def computing(self) -> Iterator[None]:
        """Layers that are called in here do their real work."""
        before, self.is_computing = self.is_computing, True
        try:
            yield
        finally:
            self.is_computing = before

    @contextlib.contextmanager
    def operation(self) -> Iterator[None]:
        """Around the handling of each function or layer that the model calls."""
        self._has_grad = self._has_grad or torch.is_grad_enabled()
        is_outermost = self._has_grad and not self._in_checkpoint and is_in_checkpoint()
        self._in_checkpoint |= is_outermost
        try:
            hooks = without_checkpoint() if is_outermost else contextlib.nullcontext()
            with self.watcher.paused(), hooks:
                if is_outermost:
                    self.refuse_functions()
                yield
                due, self._due = self._due, []
                self.compute_now(due, "reading memory that NumPy shares", is_final=True)
        finally:
            self._in_checkpoint ^= is_outermost

    def call(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Any torch function that the model calls."""
        given = tensors_in((args, kwargs))
        is_real = not any(isinstance(each, Deferred) for each in given)
        if is_real and (not given or memory.is_query(func)):
            return func(*args, **kwargs)
        with self.operation():
            self.guard.before_read(given, memory.statistics_of(func, args, kwargs))
            if self._in_checkpoint:  # whose second run would read them as they are by then
                self.guard.weights += self._of_model(given)
            if not is_real:
                self.refuse_functions()
                if (result := self._deferred(func, args, kwargs)) is not NotImplemented:
                    return result
            reason, changed = rules.name_of(func), memory.changed_by(func, args, kwargs)
            if changed:
                self._before_write(changed, reason)
            elif memory.exposes(func) and not errors.is_called_by_us():
                self.guard.before_write(self.real(given[:1], reason, True), reason, False)
            if is_real:
                return func(*args, **kwargs)
            wanted = differentiated(func, args, kwargs)
            self.guard.before_gradient_of([self.node_of(each) for each in wanted])
            result = self.in_full(reason, func, args, kwargs)
            for each in changed:  # its shape may be another now
                if isinstance(each, Deferred):
                    each.become(Known(each._sage_node.whole(), each._sage_node.origin))
                    self.computed.add(each._sage_node)
            return result

    def _deferred(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        statistics = memory.statistics_of(func, args, kwargs)
        if not statistics:
            return rules.apply(self, func, args, kwargs)
        if any(isinstance(each, Deferred) for each in statistics):
            return NotImplemented
        self._before_write(statistics, "batch_norm")
        start, result = len(self.waiting), rules.apply(self, func, args, kwargs)
        if self.keeps_rows and isinstance(result, Deferred):  # else they are updated at once
            for node in self.waiting[start:]:
                node.read = [
                    each for each in node.read if all(each[0] is not t for t in statistics)
                ]
            result._sage_node.writes = statistics
            self.guard.writers.append(result._sage_node)
        return result

    def _before_write(self, changed: list[Tensor], reason: str) -> None:
        changed = self.real(changed, reason, is_final=True)
        if self._in_checkpoint and self._of_model(changed):
            raise errors.untraceable(_TWICE)
        self.guard.before_write(changed, reason)

    def _of_model(self, tensors: list[Tensor]) -> list[Tensor]:
        """Those that lie in the model's parameters or buffers."""
        own = self._own_memory
        return [t for t in tensors if not isinstance(t, Deferred) and memory.memory_of(t) in own]

    @functools.cached_property
    def _own_memory(self) -> set[int]:
        tables = [each for m in self.report.names for each in (m._parameters, m._buffers)]
        tensors = (t for table in tables for t in table.values() if t is not None)
        return {memory.memory_of(t) for t in tensors if not isinstance(t, Deferred)}

    def refuse_functions(self) -> None:
        """Inside ``autograd.Function.apply`` we would record the forward and lose the backward."""
        is_inside = not (torch._C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled())
        if is_inside and self._has_grad and self._has_fwd_grad and not self.is_computing:
            raise errors.untraceable("applies its own torch.autograd.Function")

    def node_of(self, tensor: Tensor) -> Node:
        if isinstance(tensor, Deferred):
            return tensor._sage_node
        node = Known(tensor)
        node.read = [(tensor, version(tensor))]
        return node

    def real(self, value: Any, reason: str, is_final: bool = False) -> Any:
        """`value` with real tensors, for which all rows are computed now."""
        nodes = [each._sage_node for each in tensors_in(value) if isinstance(each, Deferred)]
        self.compute_now([node for node in nodes if not node.is_computed()], reason, is_final)
        return unwrapped(value)

    def defer(self, node: Node, reads: Iterable[Any] = ()) -> Deferred:
        """A stand-in for `node`, which also `reads` these real tensors."""
        node.mode = Mode.now(self.mode.device)
        node.read += [(tensor, version(tensor)) for tensor in reads if tensor is not None]
        node.read += [each for known in node.inputs if type(known) is Known for each in known.read]
        if not self.guard.note_reads(node):
            self._due.append(node)
        self.waiting.append(node)
        return Deferred.of(node)

    def hold(self, node: Node, layer: Any) -> Any:
        """The graph `layer` as it is now, for the deferred `node` to compute with."""
        weights = parameters_of(layer)
        node.read += [(each, version(each)) for each in weights if type(each) is torch.nn.Parameter]
        self.layers[node] = layer
        if torch.is_grad_enabled():
            self.guard.weights += [each for each in weights if type(each) is torch.nn.Parameter]
        if self.guard.exposed and not self.guard.note_reads(node):
            self._due.append(node)
        return as_it_is(layer)

    def in_full(
        self, reason: str, func: Callable[..., Any], args: Any, kwargs: Any, module: Any = None
    ) -> Any:
        """Run an operation that may mix rows. What follows it can be deferred again."""
        given = tensors_in((args, kwargs))
        args, kwargs = self.real((args, kwargs), reason)
        real = tensors_in((args, kwargs))
        self.guard.before_read(real)
        is_watched = module is not None and not isinstance(module, torch.jit.ScriptModule)
        with self.computing(), self.watcher.paused(not is_watched):
            result = func(*args, **kwargs)
        operands = [] if isinstance(module, pyg.Aggregation) else list(map(self.node_of, given))

        def stand_in(out: Tensor) -> Tensor:
            if type(out) is not Tensor or out.is_nested:
                return out
            for before, tensor in zip(given, real, strict=True):
                if tensor is out:
                    return before
            self.computed.add(node := Known(out, origin_after(reason, operands, out)))
            return Deferred.of(node)

        return mapped(stand_in, result)

    def compute_now(self, nodes: list[Node], reason: str, is_final: bool = False) -> None:
        """All rows of `nodes`. If that `is_final`, nothing before them is computed only in part."""
        if nodes:
            counts = self._compute({node: node.count for node in nodes}, is_final)
            self._report(reason, counts)

    def compute_first(self, wanted: dict[Node, int]) -> None:
        """Some first rows of the `wanted` nodes, while the model still runs."""
        self._compute(wanted, is_final=False)

    def _report(self, reason: str, counts: dict[Node, int]) -> None:
        last = next((node for node in reversed(counts) if node in self.layers), None)
        is_costly = last is not None and self._is_costly(last, counts[last])
        if is_costly or last is None:
            self.report.add_cause(reason, is_costly)

    def _is_costly(self, layer: Node, count: int) -> bool:
        """Whether a layer that computed `count` rows has lost its saving."""
        return count == layer.count > 2 * max(self.seeds.values())

    def _evaluate(self, wanted: dict[Node, int], is_final: bool) -> dict[Node, int]:
        return evaluate(self.waiting, wanted, None if is_final else self.seeds)

    def _compute(self, wanted: dict[Node, int], is_final: bool) -> dict[Node, int]:
        self.guard.check()
        for node in self.features:
            if node.is_aliased and node.is_computed() and not self._has_returned:
                node.whole()  # a view must be of the memory that a later write would change
        with self.computing(), self.watcher.paused():
            counts = self._evaluate(wanted, is_final)
        self.waiting = [node for node in self.waiting if node.inputs]
        for node, count in counts.items():
            if node.rows is not None:
                self.computed.add(node)
                if node.inputs:
                    self.guard.partial.append((node, node.rows.matrix))
            if node in self.layers:
                self.report.add_layer(node, self.layers[node], count, node.count)
        return counts

    def finish(self, outputs: Outputs) -> bool:
        """Compute the outputs' rows, and all rows of each result that the model has kept.

        Returns whether it has kept any.
        """
        self._has_returned = True
        if any(node.is_held() for node in self.waiting):
            gc.collect(1)  # a closure in forward may have tied its locals into a cycle
        held = [node for node in self.waiting if node.is_held()]
        waits = {node: count for node, count in outputs.wanted().items() if not node.is_computed()}
        for node in self.guard.writers:
            if not node.was_computed:  # if it reaches no seed, it has no rows for statistics
                node.writes = []
        counts = self._compute(waits | {node: node.count for node in held}, is_final=True)
        if held:
            self._report("a result that the model keeps or hands to a hook", counts)
        self.guard.mark_kept()
        for node in self.waiting:
            if node in self.layers and not node.was_computed:
                self.report.add_layer(node, self.layers[node], None, node.count)
        return bool(held) or any(node.is_held() for node in [*self.features, *self.computed])
