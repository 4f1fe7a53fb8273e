"""Moving rows between the ranks of a job, each of which holds a range of a matrix's rows.

All of it is ``all_to_all_single``. So every rank must make the same calls in the same order, from
one thread, though each may ask for other rows.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from pyg_sage_ext.ops.backend import empty
from pyg_sage_ext.ops.features import is_sparse, take_rows

_VALUES_AT_ONCE = 1 << 20

Arriving = Callable[[], Tensor]  # waits for something that is on its way


class Fetch(NamedTuple):
    """What was asked for is ``rows()[places]``."""

    rows: Arriving
    places: Tensor
    all_idle: bool  # whether no rank had a request

    def in_order(self) -> Tensor:
        rows = self.rows()
        return take_rows(rows, self.places.to(rows.device))


@dataclass(frozen=True)
class Peers:
    """This process among `size` ranks. What they send each other passes through `device`."""

    device: torch.device
    rank: int = 0
    size: int = 1

    def bounds(self, count: int) -> list[int]:
        """Rank r holds the rows from ``bounds[r]`` up to ``bounds[r + 1]``."""
        return [count * rank // self.size for rank in range(self.size + 1)]

    def own(self, count: int) -> slice:
        return slice(*self.bounds(count)[self.rank : self.rank + 2])

    def swap(
        self, rows: Tensor, sent: list[int], expected: list[int], out: Tensor | None = None
    ) -> Arriving:
        """Starts to send each rank in turn so many of the dense `rows`, and to receive theirs.
        They come to the start of `out`."""
        rows = rows.to(self.device)
        out = rows.new_empty(sum(expected), *rows.shape[1:]) if out is None else out
        # As bytes, since neither Gloo nor NCCL knows every dtype.
        size = math.prod(rows.shape[1:]) * rows.itemsize
        buffers = [as_bytes(out[: sum(expected)]), as_bytes(rows)]
        inward, outward = ([count * size for count in counts] for counts in (expected, sent))
        pending = [dist.all_to_all_single(buffers[0], buffers[1], inward, outward, async_op=True)]

        def arrived() -> Tensor:
            while pending:
                pending.pop().wait()
            buffers.clear()  # The rows that were sent can now be freed.
            return out

        return arrived

    def fetch(
        self, rows: Tensor | None, bounds: list[int], serve: Callable[[Tensor], Tensor]
    ) -> Fetch:
        """Starts to fetch `rows` from their owners. This rank answers with `serve`, which counts
        from its own first row and gives a dense or CSR matrix. With None, it only answers."""
        wanted = torch.arange(0, device="cpu") if rows is None else rows.long()
        ends, first = torch.tensor(bounds[1:], device=wanted.device), bounds[self.rank]
        owners, like = torch.bucketize(wanted, ends, right=True, out_int32=True), serve(wanted[:0])
        if not is_sparse(like):  # This rank's own rows come last, and do not travel.
            owners.masked_fill_(owners == self.rank, self.size)
        order = owners.argsort(stable=True)
        places = torch.arange(len(order), device=order.device)
        places, wanted = torch.empty_like(order).scatter_(0, order, places), wanted[order]
        counts, ones = torch.bincount(owners, minlength=self.size)[: self.size], [1] * self.size
        heard = self.swap(counts - int(rows is None), ones, ones)().tolist()
        mine, theirs = counts.tolist(), [max(count, 0) for count in heard]
        answer = serve(self.swap(wanted[: sum(mine)], mine, theirs)() - first)
        if is_sparse(like):
            return Fetch(self._swap_sparse(answer, theirs, mine), places, max(heard) < 0)
        out = empty((len(wanted), like.size(1)), like.dtype, self.device)
        step = _VALUES_AT_ONCE // like.size(1) + 1
        for at in range(sum(mine), len(out), step):
            out[at : at + step] = serve(wanted[at : at + step] - first)
        return Fetch(self.swap(answer, theirs, mine, out), places, max(heard) < 0)

    def _swap_sparse(self, rows: Tensor, sent: list[int], expected: list[int]) -> Arriving:
        lengths = self.swap(rows.crow_indices().diff().long(), sent, expected)()
        pointers = torch.cat([lengths.new_zeros(1), lengths.cumsum(0)])
        cells = _cells(rows.crow_indices(), sent), _cells(pointers, expected)
        columns = self.swap(rows.col_indices().long(), *cells)
        values, shape = self.swap(rows.values(), *cells), (len(lengths), rows.size(1))
        return lambda: torch.sparse_csr_tensor(
            pointers, columns(), values(), shape, device=self.device, check_invariants=False
        )


def as_bytes(tensor: Tensor) -> Tensor:
    """The same memory if `tensor` is contiguous, in which case a lone entry may have any stride."""
    return tensor.contiguous().as_strided([tensor.numel()], [1]).view(torch.uint8)


def gaps(bounds: list[int]) -> list[int]:
    return [end - start for start, end in pairwise(bounds)]


def _cells(pointers: Tensor, counts: list[int]) -> list[int]:
    """How many cells lie in each run of so many rows."""
    ends = torch.tensor([0, *counts], device=pointers.device).cumsum(0)
    return gaps(pointers[ends].tolist())
