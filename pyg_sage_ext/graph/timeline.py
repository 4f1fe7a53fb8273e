"""One relation's edges in the order of time, with what each node had received by any moment."""

import zlib
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from pyg_sage_ext.graph.graph import NodeTable
from pyg_sage_ext.kernels.numba.sampling.draws import drop_later
from pyg_sage_ext.ops.features import row_entries
from pyg_sage_ext.sampling.relation import Relation


class Timeline:
    """`attr` and `own_time` follow the positions of `relation`, whose rows are in order of time.
    The first `averaged` columns of `attr` are those that `received` adds up."""

    def __init__(
        self, relation: Relation, attr: Tensor, own_time: Tensor | None, averaged: int
    ) -> None:
        assert relation.time is not None
        self.relation, self.time, self.attr, self.own_time = relation, relation.time, attr, own_time
        self._averaged = averaged

    def received(self, nodes: Tensor, limit: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """Of the edges into each of `nodes` no later than its `limit`: their number, the times of
        the first and of the last (NaN without any), and the sums of their inputs."""
        spans = self.relation.spans(nodes.numpy())
        drop_later(self.time.numpy(), *spans, limit.numpy())
        start, count = map(torch.from_numpy, spans)
        stop, none = start + count, count == 0
        first, last = (
            self._padded_time.index_select(0, each.masked_fill(none, len(self.time)))
            for each in (start, stop - 1)
        )
        return (
            count,
            first,
            last,
            self._totals.index_select(0, stop) - self._totals.index_select(0, start),
        )

    def between(self, pairs: Tensor, limit: Tensor) -> tuple[Tensor, Tensor]:
        """For each of `pairs`, [K, 2], the number of its edges by `limit`, and their sums."""
        keys, order = self._by_pair
        wanted = pairs[:, 0] * (len(self.relation.rowptr) - 1) + pairs[:, 1]
        spans = torch.stack(
            [torch.searchsorted(keys, wanted, side=s) for s in ("left", "right")], 1
        )
        pointers, places = row_entries(spans.view(-1), 2 * torch.arange(len(pairs)))
        owner, position = torch.repeat_interleave(pointers.diff()), order[places]
        early = self.time[position] <= limit[owner]
        owner, values = owner[early], self.attr[position[early], : self._averaged].double()
        sums = values.new_zeros(len(pairs), self._averaged).index_add_(0, owner, values)
        return torch.bincount(owner, minlength=len(pairs)), sums

    @cached_property
    def _padded_time(self) -> Tensor:
        return torch.cat([self.time, self.time.new_full((1,), torch.nan)])

    @cached_property
    def _totals(self) -> Tensor:
        totals = self.attr[:, : self._averaged].cumsum(0, dtype=torch.float64)
        return torch.cat([totals.new_zeros(1, self._averaged), totals])

    @cached_property
    def _by_pair(self) -> tuple[Tensor, Tensor]:
        rowptr, col = self.relation.rowptr.long(), self.relation.col.long()
        keys, order = (col * (len(rowptr) - 1) + torch.repeat_interleave(rowptr.diff())).sort()
        return keys, order


def node_hashes(nodes: NodeTable) -> np.ndarray:
    """By id, so that a node keeps its number when others come or go."""
    if nodes.ids is None:
        return _mixed(np.arange(nodes.count, dtype=np.uint64))
    texts = (name.encode(errors="surrogatepass") for name in nodes.ids)
    return _mixed(np.fromiter(map(zlib.crc32, texts), np.uint64, nodes.count))


def pair_order(sources: np.ndarray, targets: np.ndarray, symmetric: bool) -> Tensor:
    """A number in [0, 1) for each pair of `node_hashes`, which looks random."""
    bits = _mixed(sources + (targets if symmetric else _mixed(targets)))
    return torch.from_numpy((bits >> np.uint64(11)) / 2.0**53)


def edge_order(of_pairs: Tensor, attr: Tensor, weight: Tensor | None) -> Tensor:
    """Sorts edges by `of_pairs`, and those of one pair by what they hold, so that the order of a
    table's rows does not decide which of them a node reads."""
    if not attr.size(1) and weight is None:
        return of_pairs.argsort(stable=True)
    # Random factors give different rows different sums, at less cost than a sort by each column.
    content = attr @ attr.new_tensor(np.random.RandomState(0).randn(attr.size(1)))
    order = (content if weight is None else content + weight).argsort(stable=True)
    return order[of_pairs[order].argsort(stable=True)]


def _mixed(bits: np.ndarray) -> np.ndarray:
    """The output function of SplitMix64."""
    bits = bits + np.uint64(0x9E3779B97F4A7C15)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        bits = (bits ^ (bits >> np.uint64(shift))) * np.uint64(factor)
    return bits ^ (bits >> np.uint64(31))
