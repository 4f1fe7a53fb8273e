"""A user's unweighted edges on the CPU, left unsorted if they are too few to be worth it."""

from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from pyg_sage_ext.ops.adjacency import Adjacency
from pyg_sage_ext.ops.backend import is_mapped, kernels

_FEW = 1 << 18  # elements read and written; up to here the number of calls decides the time


def are_few(edge_index: Tensor, sizes: tuple[int, int], width: int) -> bool:
    return (edge_index.size(1) + sum(sizes)) * (width + 8) <= _FEW


class EdgeList(Adjacency):
    """It is checked and compressed when `rowptr` or `col` is first read."""

    weight = _transposed = None

    def __init__(
        self, edge_index: Tensor, sizes: tuple[int, int], flipped: bool, backend: str
    ) -> None:
        self.given, self.sizes, self.flipped = edge_index, sizes, flipped
        self.num_sources, self.backend = sizes[0], backend

    @cached_property
    def _compressed(self) -> Adjacency:
        return Adjacency.from_edge_index(self.given, *self.sizes, None, self.flipped)

    rowptr = property(lambda self: self._compressed.rowptr)  # type: ignore[assignment]
    col = property(lambda self: self._compressed.col)  # type: ignore[assignment]
    num_targets = property(lambda self: self.sizes[1])  # type: ignore[assignment]
    num_edges = property(lambda self: self.given.size(1))  # type: ignore[assignment]

    def suits(self, x: Tensor) -> bool:
        """Whether `reduce` can serve `x`, and sooner than the sorted kernels."""
        return (
            (x.dtype is torch.float32 or x.dtype is torch.float64)
            and "_compressed" not in self.__dict__
            and self.sizes[1] >= 0
            and are_few(self.given, self.sizes, x.size(1))
        )

    def reduce(self, x: Tensor, reduce: str) -> Tensor:
        if x.requires_grad and torch.is_grad_enabled():
            return _Reduce.apply(x, self, reduce, None)
        return self._launch(x, reduce, None)[0]

    def _launch(self, x: Tensor, reduce: str, divisor: Any) -> tuple[Tensor, Any]:
        launch = kernels(self.backend).reduce_edges
        result = launch(x, self.given, self.flipped, self.sizes[1], reduce, divisor)
        if result is None:
            _ = self._compressed  # which raises, and names the index
        assert result is not None
        return result


class _Reduce(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, edges: EdgeList, reduce: str, divisor: Any) -> Tensor:
        out, saved = edges._launch(x, reduce, divisor)
        ctx.form = (
            edges.sizes,
            edges.flipped,
            edges.backend,
            divisor,
            saved if reduce == "mean" else None,
        )
        ctx.picks = reduce in ("max", "min")
        ctx.save_for_backward(torch.from_numpy(saved) if ctx.picks else edges.given)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        (saved,), (sizes, flipped, backend, divisor, degree) = ctx.saved_tensors, ctx.form
        if ctx.picks:  # an extra row takes the gradients of targets without edges
            total = grad.new_zeros(sizes[0] + 1, grad.size(1)).scatter_add(0, saved, grad)
            return total[:-1], None, None, None
        # The same edges, reversed. What divided a target's sum now divides a source's message.
        reverse = EdgeList(saved, sizes[::-1], not flipped, backend)
        if is_mapped(grad):
            source, target = saved[int(flipped)].long(), saved[int(not flipped)].long()
            share = grad.index_select(0, target)
            for counts, end in ((degree, target), (divisor, source)):
                share = share if counts is None else share / torch.from_numpy(counts)[end, None]
            total = grad.new_zeros(sizes[0], grad.size(1)).index_add(0, source, share)
        elif torch.is_grad_enabled():
            total = _Reduce.apply(grad, reverse, "sum" if divisor is None else "mean", degree)
        else:
            total = reverse._launch(grad, "sum" if divisor is None else "mean", degree)[0]
        return total, None, None, None
