"""A result that is described but not yet computed, so that what follows it can join its pass."""

from typing import Any

import torch
from torch import Tensor

from pyg_sage_ext.ops.dense import (
    NO_TAIL,
    STEPS,
    Tail,
    compute_dtype,
    dense,
    fused_tail,
    steps_of,
)
from pyg_sage_ext.ops.features import is_sparse


class Pending:
    """``tail(addend + sum(x @ weight.T for x, weight in terms) + bias)``, as `dense` takes it.

    `then` and `plus` extend the description where one pass can still compute it, and otherwise
    compute what there is and begin another. Each object is used once.
    """

    def __init__(
        self,
        terms: list[tuple[Tensor, Tensor]],
        bias: Tensor | None = None,
        addend: Tensor | None = None,
        tail: Tail | None = None,  # torch 2.7 cannot compile a named tuple as a default
        is_shared: bool = False,
    ) -> None:
        self.terms, self.bias, self.addend = terms, bias, addend
        self.tail = NO_TAIL if tail is None else tail
        self.is_shared = is_shared  # there are no terms, and `addend` must not be overwritten

    @staticmethod
    def of(tensor: Tensor) -> "Pending":
        return Pending([], None, tensor, NO_TAIL, True)

    @property
    def shape(self) -> tuple[int, ...]:
        if self.addend is not None:
            return tuple(self.addend.shape)
        x, weight = self.terms[0]
        return (*x.shape[:-1], weight.size(0))

    def value(self) -> Tensor:
        if not self.is_shared:
            return dense(self.terms, self.bias, self.addend, self.tail)
        assert self.addend is not None
        return fused_tail(self.addend, self.tail, self.bias)

    def then(self, tail: Tail) -> "Pending":
        """This result, followed by `tail`."""
        mine, new = steps_of(self.tail), steps_of(tail)
        if not new:
            return self
        residual = self.tail.residual
        if residual is not None and len(mine) == 1 and self._can_start_from(residual):
            addend = residual.clone() if self.addend is None else self.addend + residual
            return Pending(self.terms, self.bias, addend, tail)  # as in norm(conv(x) + x)
        if mine and new[0] <= mine[-1]:
            return Pending.of(self.value()).then(tail)
        fields: list[Any] = [tail[step] if step in new else self.tail[step] for step in STEPS]
        joined = Tail(*fields)  # torch 2.7 cannot compile `_make`
        return Pending(self.terms, self.bias, self.addend, joined, self.is_shared)

    def plus(self, other: "Pending") -> "Pending":
        """The sum of two results, in one matrix multiplication if both are still open."""
        if self.shape != other.shape:
            return Pending.of(self.value() + other.value())
        if self._is_open() and other._is_open() and self._dtype() == other._dtype():
            bias, addend = _added(self.bias, other.bias), _added(self.addend, other.addend)
            return Pending(_merged(self.terms + other.terms), bias, addend)
        if self.is_shared and not steps_of(self.tail):
            self, other = other, self
        return self.then(Tail(residual=other.value()))

    def _can_start_from(self, tensor: Tensor) -> bool:
        return not self.is_shared and tensor.dtype == self._dtype() and not is_sparse(tensor)

    def _is_open(self) -> bool:
        return not self.is_shared and not steps_of(self.tail)

    def _dtype(self) -> torch.dtype:
        return compute_dtype(self.terms[0][1]) if self.addend is None else self.addend.dtype


def total(parts: list[Pending]) -> Pending:
    out = parts[0]
    for part in parts[1:]:
        out = out.plus(part)
    return out


def _added(a: Tensor | None, b: Tensor | None) -> Tensor | None:
    return a if b is None else b if a is None else a + b


def _merged(terms: list[tuple[Tensor, Tensor]]) -> list[tuple[Tensor, Tensor]]:
    """Each relation multiplies the targets' own features, so add those weights first."""
    merged: list[tuple[Tensor, Tensor]] = []
    for x, weight in terms:
        place = next((place for place, (other, _) in enumerate(merged) if other is x), None)
        if place is None:
            merged.append((x, weight))
        else:
            merged[place] = x, merged[place][1] + weight
    return merged
