"""The operations whose computation is put off, each of which can give just its first rows."""

import contextlib
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from pyg_sage_ext.ops.blocks import NodeType
from pyg_sage_ext.ops.dense import Tail
from pyg_sage_ext.ops.features import is_sparse
from pyg_sage_ext.ops.pending import Pending, total
from pyg_sage_ext.ops.rows import Rows


class Mode(NamedTuple):
    """The ``with`` blocks around an operation, which must hold again when it is computed."""

    device: str
    inference: bool
    grad: bool
    autocast: torch.dtype | None

    @staticmethod
    def now(device: str) -> "Mode":
        dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else None
        return Mode(device, torch.is_inference_mode_enabled(), torch.is_grad_enabled(), dtype)

    def restored(self) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext() if self == Mode.now(self.device) else self._entered()

    @contextlib.contextmanager
    def _entered(self) -> Iterator[None]:
        with (
            torch.inference_mode(self.inference),
            torch.set_grad_enabled(self.grad),
            torch.autocast(self.device, self.autocast, self.autocast is not None),
        ):
            yield


def version(tensor: Any) -> int:
    """It rises with each change in place."""
    return tensor._version if isinstance(tensor, Tensor) and not tensor.is_inference() else 0


class Origin(NamedTuple):
    """What a tensor's rows stand for: the first nodes of one type, or something else."""

    is_nodes: bool
    node_type: NodeType = None
    is_edges: bool = False  # known to be edges or links, whereas others may be nodes in some order


NOT_NODES, EDGES = Origin(False), Origin(False, is_edges=True)


def shared_origin(nodes: Sequence["Node"], count: int) -> Origin | None:
    """That of a result with one row for each row of those `nodes` that have `count`."""
    origins = [node.origin for node in nodes if node.count == count and node.origin]
    return max(origins, key=lambda each: (each.is_nodes, each.is_edges), default=None)


class Node:
    """A tensor of `count` rows and `ndim` axes. Its first rows need only `inputs`' first.

    `compute` may be called again for more rows, so it must leave the node able to do that.
    """

    is_repeatable = False  # whether computing it again gives the same rows, as a dropout does not
    is_row_wise = False  # whether `compute` gives any rows, from the same rows of the inputs

    def __init__(self, inputs: Sequence["Node"], count: int, ndim: int) -> None:
        self.inputs, self.count, self.ndim = list(inputs), count, ndim
        self.mode: Mode | None = None
        self.rows: Rows | None = None  # its first rows or all, once they are computed
        self.holder: weakref.ref[Any] | None = None  # the model's stand-in for it
        self.is_aliased = False  # another tensor may share its memory
        self.origin = shared_origin(inputs, count)  # None if it is unknown
        self.writes: list[Tensor] = []  # the running statistics that computing it updates
        self.was_computed = False
        self.read: list[tuple[Any, int]] = []  # the real tensors that it reads, with their versions
        self._sample: Tensor | None = None

    def needs(self, count: int) -> list[int]:
        """How many rows of each input give the first `count` of this."""
        return [count] * len(self.inputs)

    def compute(self, count: int, inputs: list[Any]) -> Pending:
        """The first `count` rows, from each input's `Rows` or, if it `joins`, its `Pending`."""
        raise NotImplementedError

    def joins(self, is_kept: bool) -> bool:
        """Whether `compute` can extend an input's `Pending`, for a result that the user may see."""
        return False

    def is_unchanged(self) -> bool:
        return all(version(tensor) == seen for tensor, seen in self.read)

    def is_held(self) -> bool:
        return self.holder is not None and self.holder() is not None

    def is_sparse(self) -> bool:
        return False

    def sample(self) -> Tensor:
        """The tensor without its rows, which tells its width, dtype and device at no cost."""
        if self._sample is None:
            unknown, seen = [self], {self}
            for node in unknown:  # no recursion, since a model may be deeper than Python's stack
                more = [each for each in node.inputs if each._sample is None and each not in seen]
                unknown += more
                seen.update(more)
            while unknown:
                ready = [n for n in unknown if all(i._sample is not None for i in n.inputs)]
                for node in ready:
                    with contextlib.nullcontext() if node.mode is None else node.mode.restored():
                        node._sample = node._sampled() if node.rows is None else node.rows.first(0)
                unknown = [node for node in unknown if node._sample is None]
        assert self._sample is not None
        return self._sample

    def _sampled(self) -> Tensor:
        return self.compute(0, [Rows(each.sample()) for each in self.inputs]).value()

    def whole(self) -> Tensor:
        """The real tensor."""
        if self.rows is None or not self.is_computed():
            raise RuntimeError(
                "This tensor stands for a result of a to_minibatch call that has failed, or that "
                "is still running on another thread."
            )
        return self.rows.matrix

    def is_computed(self) -> bool:
        return self.rows is not None and self.rows.count == self.count

    def memory(self) -> Tensor | None:
        """The tensor in which its computed rows lie."""
        return None if self.rows is None else self.rows.matrix


class Known(Node):
    """A real tensor."""

    def __init__(self, tensor: Tensor, origin: Origin | None = None) -> None:
        super().__init__([], tensor.size(0) if tensor.dim() else 1, tensor.dim())
        self.tensor, self.origin = tensor, origin
        self.rows = Rows(tensor) if tensor.dim() else None
        self._sample = None if tensor.dim() else tensor

    def is_sparse(self) -> bool:
        return is_sparse(self.tensor)

    def whole(self) -> Tensor:
        return self.tensor

    def is_computed(self) -> bool:
        return True

    def memory(self) -> Tensor:
        return self.tensor


class Ungathered(Node):
    """A batch's rows of the whole graph's features, which are gathered only if somebody must."""

    def __init__(self, rows: Rows, mode: Mode, origin: Origin) -> None:
        super().__init__([], rows.count, rows.matrix.dim())
        self.origin = origin
        self.rows, self.mode, self.layout = rows, mode, rows.matrix.layout

    def is_sparse(self) -> bool:
        return self.layout != torch.strided

    def whole(self) -> Tensor:
        assert self.rows is not None and self.mode is not None
        if self.rows.index is not None:
            with self.mode.restored():
                x = self.rows.first(self.count)
                self.rows = Rows(x if x.layout == self.layout else x.to_sparse(layout=self.layout))
        return self.rows.matrix


class RowWise(Node):
    """Any function that makes each row from the same row of its inputs."""

    is_repeatable = is_row_wise = True

    def __init__(
        self, function: Callable[..., Tensor], inputs: Sequence[Node], ndim: int | None = None
    ) -> None:
        super().__init__(inputs, inputs[0].count, inputs[0].ndim if ndim is None else ndim)
        self.function = function

    def compute(self, count: int, inputs: list[Any]) -> Pending:
        return Pending.of(self.function(*(rows.first(count) for rows in inputs)))


class BatchNormed(RowWise):
    """A batch norm whose statistics are those of the rows that are computed."""

    is_repeatable = is_row_wise = False

    def needs(self, count: int) -> list[int]:
        return [min(max(count, 2), self.count)]  # a variance takes two

    def compute(self, count: int, inputs: list[Any]) -> Pending:
        return Pending.of(self.function(inputs[0].first(*self.needs(count)))[:count])

    def _sampled(self) -> Tensor:
        return self.inputs[0].sample()


class Linear(Node):
    is_repeatable = is_row_wise = True

    def __init__(self, x: Node, weight: Tensor, bias: Tensor | None) -> None:
        super().__init__([x], x.count, 2)
        self.weight, self.bias = weight, bias

    def compute(self, count: int, inputs: list[Any]) -> Pending:
        return Pending([(inputs[0].first(count), self.weight)], self.bias)


class Tailed(Node):
    """A norm, an activation or a dropout that the kernels can do as they finish a result."""

    is_row_wise = True

    def __init__(self, x: Node, tail: Tail) -> None:
        super().__init__([x], x.count, x.ndim)
        self.tail, self.is_repeatable = tail, not tail.dropout

    def joins(self, is_kept: bool) -> bool:
        # A dropout's result may be changed in place, but a ReLU in its pass needs it for backward.
        return not (is_kept and self.tail.dropout)

    def compute(self, count: int, inputs: list[Any]) -> Pending:
        return _pending(inputs[0], count).then(self.tail)

    def _sampled(self) -> Tensor:
        return self.inputs[0].sample() if self.tail.dropout else super()._sampled()


class Sum(Node):
    is_repeatable = is_row_wise = True

    def __init__(self, inputs: Sequence[Node]) -> None:
        super().__init__(inputs, inputs[0].count, inputs[0].ndim)

    def joins(self, is_kept: bool) -> bool:
        return True

    def compute(self, count: int, inputs: list[Any]) -> Pending:
        return total([_pending(each, count) for each in inputs])


def _pending(value: Rows | Pending, count: int) -> Pending:
    return value if isinstance(value, Pending) else Pending.of(value.first(count))


class Stacked(Node):
    """``torch.stack`` on a new first axis, which ``HeteroConv`` goes on to reduce."""

    is_repeatable = True

    def __init__(self, inputs: Sequence[Node]) -> None:
        super().__init__(inputs, len(inputs), inputs[0].ndim + 1)
        self.origin = NOT_NODES

    def needs(self, count: int) -> list[int]:
        return [each.count for each in self.inputs]

    def compute(self, count: int, inputs: list[Any]) -> Pending:
        return Pending.of(torch.stack([rows.first(rows.count) for rows in inputs])[:count])

    def _sampled(self) -> Tensor:
        stacked = torch.stack([each.sample() for each in self.inputs])
        return stacked.new_empty(0, self.inputs[0].count, *stacked.shape[2:])


class Prefix(Node):
    """``x[:count]``"""

    is_repeatable = True

    def __init__(self, x: Node, count: int) -> None:
        super().__init__([x], min(count, x.count), x.ndim)
        self.origin = x.origin

    def compute(self, count: int, inputs: list[Any]) -> Pending:
        rows = inputs[0]
        return Pending.of(rows.matrix[:count] if rows.index is None else rows.first(count))


class Picked(Node):
    """``x[index]``, as a decoder of links takes its ends."""

    is_repeatable = True

    def __init__(self, x: Node, index: Tensor, origin: Origin) -> None:
        super().__init__([x], index.size(0), x.ndim + index.dim() - 1)
        self.index, self.origin = index, origin
        self._needed: dict[int, int] = {0: 0}

    def needs(self, count: int) -> list[int]:
        x = self.inputs[0]
        if count not in self._needed:
            self._needed[count] = x.count
            if not x.is_computed() and self.index.numel():
                least, greatest = torch.stack(self.index[:count].aminmax()).tolist()
                self._needed[count] = x.count if least < 0 else min(greatest + 1, x.count)
        return [self._needed[count]]

    def compute(self, count: int, inputs: list[Any]) -> Pending:
        return Pending.of(inputs[0].first(*self.needs(count))[self.index[:count]])
