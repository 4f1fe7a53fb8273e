"""One call of a model: what has been put off, and what had to be computed in full."""

import contextlib
import gc
from collections.abc import Callable, Iterable, Iterator
from itertools import islice
from typing import Any

import torch
from torch import Tensor
from torch.utils import checkpoint

from pyg_sage_ext.nn.deferred import errors, rules
from pyg_sage_ext.nn.deferred.evaluation import evaluate
from pyg_sage_ext.nn.deferred.layers import Conv, LazyBlocks
from pyg_sage_ext.nn.deferred.nodes import Known, Mode, Node, version
from pyg_sage_ext.nn.deferred.report import Report
from pyg_sage_ext.nn.deferred.tensor import Deferred, current, mapped, tensors_in, unwrapped
from pyg_sage_ext.nn.internals import shares_memory
from pyg_sage_ext.ops.batches import BatchReader
from pyg_sage_ext.ops.rows import Rows


class Trace:
    def __init__(
        self, device: torch.device, keeps_rows: bool, reader: BatchReader, report: Report
    ) -> None:
        self.mode, self.is_typed = Mode.now(device.type), reader.is_typed
        self.keeps_rows = keeps_rows  # whether a batch norm may see only the needed rows
        self.report = report
        self.waiting: list[Node] = []
        self.computed: list[Node] = []
        self.edges: dict[Any, LazyBlocks] = {}  # each edge_index, compressed once for all layers
        self.is_computing = False
        self._watches_functions = self.mode.grad and torch._C._is_fwd_grad_enabled()

    @contextlib.contextmanager
    def recording(self) -> Iterator[None]:
        before, current.trace = current.trace, self
        try:
            yield
        finally:
            current.trace = before

    @contextlib.contextmanager
    def computing(self) -> Iterator[None]:
        """Layers that are called in here do their real work."""
        before, self.is_computing = self.is_computing, True
        try:
            yield
        finally:
            self.is_computing = before

    def call(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Any torch function that is given a stand-in."""
        self.refuse_functions()
        result = rules.apply(self, func, args, kwargs)
        if result is not NotImplemented:
            return result
        if func is Tensor.__bool__ and any(map(errors.is_users, islice(errors.frames(), 1))):
            raise errors.untraceable("branches on the values of a tensor")
        if rules.mutates(func, kwargs):
            return self._mutate(func, args, kwargs)
        return self.in_full(rules.name_of(func), func, args, kwargs)

    def refuse_functions(self) -> None:
        """Inside ``autograd.Function.apply`` we would record the forward and lose the backward."""
        is_inside = not (torch._C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled())
        if is_inside and self._watches_functions:
            raise errors.untraceable("applies its own torch.autograd.Function")

    def node_of(self, tensor: Tensor) -> Node:
        if isinstance(tensor, Deferred):
            return tensor._sage_node
        node = Known(tensor)
        node.read = [(tensor, version(tensor))]
        return node

    def real(self, value: Any, reason: str) -> Any:
        """`value` with real tensors, for which all rows are computed now."""
        nodes = [each._sage_node for each in tensors_in(value) if isinstance(each, Deferred)]
        self._compute_all([node for node in nodes if not node.is_computed()], reason)
        return unwrapped(value)

    def defer(self, node: Node, reads: Iterable[Any] = ()) -> Deferred:
        """A stand-in for `node`, which also `reads` these real tensors."""
        node.mode = Mode.now(self.mode.device)
        node.read += [(tensor, version(tensor)) for tensor in reads if tensor is not None]
        node.read += [each for known in node.inputs if type(known) is Known for each in known.read]
        self.waiting.append(node)
        return Deferred.of(node)

    def in_full(self, reason: str, func: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        """Run an operation that may mix rows. What follows it can be put off again."""
        given = tensors_in((args, kwargs))
        args, kwargs = self.real((args, kwargs), reason)
        real = tensors_in((args, kwargs))
        with self.computing():
            result = func(*args, **kwargs)
        nodes = [each._sage_node for each in given if isinstance(each, Deferred)]

        def stand_in(out: Tensor) -> Tensor:
            if type(out) is not Tensor or out.is_nested:
                return out
            node = Known(out)
            node.is_per_link = bool(nodes) and all(each.is_per_link for each in nodes)
            for before, tensor in zip(given, real, strict=True):
                if tensor is out:
                    return before
                if shares_memory(out, tensor):
                    node.is_aliased = self.node_of(before).is_aliased = True
            return Deferred.of(node)

        wrapped = mapped(stand_in, result)
        outs = [each._sage_node for each in tensors_in(wrapped) if isinstance(each, Deferred)]
        for node in outs:
            node.is_aliased |= len(outs) > 1  # perhaps with each other
        self.computed += outs
        return wrapped

    def _mutate(self, func: Any, args: Any, kwargs: Any) -> Any:
        """A real change in place. Whatever reads the old values is computed first."""
        reason = rules.name_of(func)
        changed = tensors_in(kwargs["out"] if kwargs.get("out") is not None else args[0])
        nodes = set(map(self.node_of, changed))
        if any(node.is_aliased for node in nodes) or not all(
            isinstance(each, Deferred) for each in changed
        ):
            nodes.update(self.waiting)  # any of them may read or view that memory
        real = {id(node.tensor) for node in nodes if isinstance(node, Known)}
        for node in self.waiting:
            if not nodes.isdisjoint(node.inputs) or any(id(each) in real for each, _ in node.read):
                nodes.add(node)
        readers = [node for node in self.waiting if node in nodes and node.is_held()]
        self._compute_all(readers, reason)
        result = self.in_full(reason, func, args, kwargs)
        for node in [*self.computed, *nodes]:  # forget the copies of their first rows
            if node.rows is not None and node.rows.index is None:
                node.rows = Rows(node.rows.matrix)
        for each in changed:  # its shape may be another now
            if isinstance(each, Deferred):
                was, node = each._sage_node, Known(each._sage_node.whole())
                node.is_aliased, node.is_per_link = was.is_aliased, was.is_per_link
                each.become(node)
                self.computed.append(node)
        return result

    def _compute_all(self, nodes: list[Node], reason: str) -> None:
        if nodes:
            if any(frame.f_globals is vars(checkpoint) for frame in errors.frames()):
                raise errors.untraceable(f"needs all rows for {reason} inside a checkpoint")
            layers = self._compute({node: node.count for node in nodes})
            self.report.add_cause(reason, is_costly=layers > 0)

    def _compute(self, wanted: dict[Node, int]) -> int:
        """Returns the number of layers among the nodes that were computed."""
        with self.computing():
            counts = evaluate(self.waiting, wanted)
        self.waiting = [node for node in self.waiting if node not in counts]
        self.computed += [node for node in counts if node.rows is not None]
        layers = [node for node in counts if isinstance(node, Conv)]
        for node in layers:
            self.report.add_layer(node.conv, counts[node], node.count)
        return len(layers)

    def finish(self, wanted: dict[Node, int]) -> bool:
        """Compute the outputs' rows, and all rows of each result that the model has kept.

        Returns whether it has kept any.
        """
        if any(node.is_held() for node in self.waiting):
            gc.collect(1)  # a closure in forward may have tied its locals into a cycle
        held = [node for node in self.waiting if node.is_held()]
        if held:
            self.report.add_cause("a result that the model keeps or hands to a hook", True)
        waits = {node: count for node, count in wanted.items() if not node.is_computed()}
        self._compute(waits | {node: node.count for node in held})
        for node in self.waiting:
            if isinstance(node, Conv):
                self.report.add_layer(node.conv, None, node.count)
        return bool(held) or any(node.is_held() for node in self.computed)
