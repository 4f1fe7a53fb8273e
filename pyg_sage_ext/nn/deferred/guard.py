"""Keeping what a deferred operation reads as it was when the model called that operation.

Before the model writes to any memory, or hands it out, the operations that wait to read it are
computed. Memory that NumPy shared from the start can change unseen, so it is compared with a copy.
"""

import functools
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from pyg_sage_ext.nn.deferred import errors
from pyg_sage_ext.nn.deferred.memory import is_foreign, memory_of
from pyg_sage_ext.nn.deferred.nodes import Node, Ungathered
from pyg_sage_ext.nn.deferred.tensor import Deferred, tensors_in
from pyg_sage_ext.ops.features import as_dense
from pyg_sage_ext.ops.rows import Rows

if TYPE_CHECKING:
    from pyg_sage_ext.nn.deferred.trace import Trace

_SMALL = 1 << 16  # elements, whose copy costs next to nothing
_FIRST_ROWS = "a result of which the first rows have already been computed apart from the others"


def differentiated(func: Any, args: Any, kwargs: dict[str, Any]) -> list[Tensor]:
    """The tensors whose gradient a call asks for."""
    if func in (Tensor.register_hook, Tensor.retain_grad):
        return [args[0]]
    if func is torch.autograd.grad:
        return tensors_in(args[1])
    is_backward = func in (Tensor.backward, torch.autograd.backward)
    return tensors_in(kwargs.get("inputs")) if is_backward else []


class Parted(Tensor):
    """A result that the model has kept, although its outputs came from a copy of the first rows.
    Its values are right, and so is all that is computed from it, but its own gradient is not."""

    @classmethod
    def __torch_function__(
        cls, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if any(isinstance(each, Parted) for each in differentiated(func, args, kwargs or {})):
            raise errors.untraceable(f"keeps {_FIRST_ROWS}, and its gradient is now asked for", "")
        with torch._C.DisableTorchFunctionSubclass():
            return func(*args, **(kwargs or {}))

    def __reduce_ex__(self, protocol: Any) -> Any:
        """As a plain tensor, so that a saved model does not name this class."""
        return self.as_subclass(Tensor).__reduce_ex__(protocol)


class Guard:
    def __init__(self, trace: "Trace") -> None:
        self.trace = trace
        self.exposed: set[int] = set()  # memory that the model has handed out
        self.weights: list[Tensor] = []  # which the plain backward pass reads anew, and ours not
        self.writers: list[Node] = []
        self.partial: list[tuple[Node, Tensor]] = []  # nodes with the first rows that they had
        self._copies: list[tuple[Tensor, Tensor, str, str]] = []  # with the fault and its line

    @functools.cached_property
    def _of_batch(self) -> tuple[set[int], int]:
        """The memory of the batch's tensors, and the most rows that any of them has."""
        reader = self.trace.reader
        stores = [*reader.nodes.values(), *reader.relations.values()]
        tensors = [each for store in stores for each in store.values() if type(each) is Tensor]
        return set(map(memory_of, tensors)), max(
            (max(t.shape, default=0) for t in tensors), default=0
        )

    def note_reads(self, node: Node) -> bool:
        """Returns whether `node` may wait."""
        if self.exposed and not self.exposed.isdisjoint(_read_by(node)):
            return False
        for tensor, _ in node.read:
            if is_foreign(tensor):
                memory, most_rows = self._of_batch  # a loader's tensors often come from NumPy
                is_cheap = tensor.numel() <= _SMALL or len(tensor) <= most_rows
                if is_cheap and memory_of(tensor) not in memory:
                    self._expect(tensor, "changes through NumPy a tensor that this line has read")
        return True

    def before_read(self, tensors: list[Tensor], updated: Sequence[Tensor] = ()) -> None:
        """Running statistics must be up to date, unless they are only to be `updated` again."""
        self.writers = [node for node in self.writers if not node.was_computed]
        if not self.writers:
            return
        real = (each for each in tensors if not isinstance(each, Deferred))
        memory = set(map(memory_of, real)) - set(map(memory_of, updated))
        due = [node for node in self.writers if not memory.isdisjoint(map(memory_of, node.writes))]
        self.trace.compute_now(due, "reading running statistics")

    def before_write(self, tensors: list[Tensor], reason: str, is_certain: bool = True) -> None:
        """`tensors` are real. Unless it `is_certain`, the write may come at any time or never."""
        trace, memory = self.trace, set(map(memory_of, tensors))
        if not is_certain:
            self.exposed |= memory
        for node in trace.features:
            if isinstance(node, Ungathered) and memory_of(node.rows.matrix) in memory:  # type: ignore[union-attr]
                node.whole()
        while readers := self._readers(memory):  # again, since a reader may have been a view
            trace.compute_now(readers, reason, is_final=True)
        for node in [*trace.features, *trace.computed]:  # forget the copies of their first rows
            if node.rows is not None and node.rows.has_copies() and _lies_in(node, memory):
                node.rows = Rows(node.rows.matrix)
        for key, edges in list(trace.edges.items()):
            if isinstance(edges.given, Tensor) and memory_of(edges.given) in memory:
                del trace.edges[key]
        for weight in self.weights if is_certain else ():
            if memory_of(weight) in memory:
                self._expect(weight, "changes a weight between its use and its gradient")
        for node, first in self.partial:
            if (memory_of(first) in memory or _lies_in(node, memory)) and self._has_parted(
                node, first, tensors
            ):
                if is_certain:
                    raise errors.untraceable(f"changes in place {_FIRST_ROWS}")
                for tensor in tensors:
                    self._expect(tensor, f"changes through NumPy {_FIRST_ROWS}")

    def before_gradient_of(self, nodes: list[Node]) -> None:
        if any(node is each for node in nodes for each, _ in self.partial):
            raise errors.untraceable(f"asks for the gradient of {_FIRST_ROWS}")

    def mark_kept(self) -> None:
        """Once the model has returned, and what it has kept is computed."""
        for node in {node for node, first in self.partial if first.requires_grad}:
            if node.is_held() and node.is_computed():
                node.rows = Rows(node.whole().as_subclass(Parted))

    def _readers(self, memory: set[int]) -> list[Node]:
        trace = self.trace
        readers = [node for node in trace.waiting if not memory.isdisjoint(_read_by(node))]
        if not readers:
            return []
        live = _live(trace.waiting)
        return [node for node in readers if node in live]

    def _has_parted(self, node: Node, first: Tensor, written: list[Tensor]) -> bool:
        """Whether a write would miss some of what is one tensor in the plain call."""
        if first.requires_grad and not all(each.requires_grad for each in written):
            return True  # the plain backward pass would read the new values
        views = (each for each in self.trace.computed if each is not node and each.is_held())
        is_viewed = any(_lies_in(each, {memory_of(first)}) for each in views)
        return is_viewed and (node.is_computed() or node in _live(self.trace.waiting))

    def _expect(self, tensor: Tensor, fault: str) -> None:
        self._copies.append((tensor, as_dense(tensor.detach()).clone(), fault, errors.line()))

    def check(self) -> None:
        """Refuse the call if a tensor that had to stay as it was has changed."""
        for tensor, before, fault, line in self._copies:
            now = as_dense(tensor.detach())
            if now.shape != before.shape or not (
                torch.equal(now, before) or torch.allclose(now, before, 0, 0, equal_nan=True)
            ):
                raise errors.untraceable(fault, line)


def _lies_in(node: Node, memory: set[int]) -> bool:
    tensor = node.memory()
    return tensor is not None and memory_of(tensor) in memory


def _read_by(node: Node) -> list[int]:
    tensors = [*(tensor for tensor, _ in node.read), *(each.memory() for each in node.inputs)]
    return [memory_of(tensor) for tensor in tensors if isinstance(tensor, Tensor)]


def _live(waiting: list[Node]) -> set[Node]:
    """The nodes that may yet be computed."""
    live: set[Node] = set()
    for node in reversed(waiting):
        if node in live or node.is_held() or (node.writes and not node.was_computed):
            live.update([node, *node.inputs])
    return live
