"""Values that belong to edges, such as attention scores: making them, and aggregating by them.

Even a plain gather is a reduction here, over rows of one edge each. Its gradient then has one
writer for each element, as every kernel's has.
"""

import math
from functools import cached_property

import torch
from torch import Tensor

from pyg_sage_ext.kernels import scatter
from pyg_sage_ext.kernels.interface import accumulator
from pyg_sage_ext.ops.adjacency import Adjacency
from pyg_sage_ext.ops.dense import compute_dtype, dense
from pyg_sage_ext.ops.features import is_sparse, take_rows
from pyg_sage_ext.ops.reduce import GATHER_COST, edge_dots, reduce_rows


class PerEdge:
    """Moves rows between the nodes and the edges of an adjacency, whose weights it ignores."""

    def __init__(self, edges: Adjacency) -> None:
        self.edges = edges

    @cached_property
    def _numbers(self) -> Tensor:
        return torch.arange(self.edges.num_edges + 1, device=self.edges.col.device)

    @cached_property
    def into_targets(self) -> Adjacency:
        """The adjacency whose sources are the edges themselves."""
        edges = self.edges
        out = Adjacency(edges.rowptr, self._numbers[:-1].to(edges.col.dtype), edges.num_edges)
        out.longest = edges.longest
        return out

    @cached_property
    def _from_sources(self) -> Adjacency:
        return self._one_each(self.edges.col, self.edges.num_sources)

    @cached_property
    def _from_targets(self) -> Adjacency:
        edges = self.edges
        owners = scatter.owners(edges.rowptr, edges.num_edges).to(edges.col.dtype)
        return self._one_each(owners, edges.num_targets)

    def _one_each(self, index: Tensor, size: int) -> Adjacency:
        out = Adjacency(self._numbers, index, size)
        out.longest = 1
        return out

    def of_sources(self, x: Tensor) -> Tensor:
        """Each edge's row of the sources' `x`."""
        return reduce_rows(x, self._from_sources, "sum")

    def of_targets(self, x: Tensor) -> Tensor:
        return reduce_rows(x, self._from_targets, "sum")

    def softmax(self, scores: Tensor) -> Tensor:
        """Over each target's edges, leaving out those of weight 0."""
        scores = scores.to(accumulator(scores.dtype))
        if self.edges.weight is not None:
            scores = scores.masked_fill((self.edges.weight == 0).unsqueeze(1), -math.inf)
        greatest = reduce_rows(scores.detach(), self.into_targets, "max")
        grown = (scores - self.of_targets(greatest)).exp()
        return grown / self.of_targets(reduce_rows(grown, self.into_targets, "sum"))


class Heads:
    """``x @ weight.T + bias`` as [sources, heads, channels], to be read along `edges`.

    Both of attention's uses are linear in it. So where the targets are few, each head reads `x`
    itself, and its weights multiply the targets' rows in place of the sources'.
    """

    def __init__(
        self, x: Tensor, weight: Tensor, bias: Tensor | None, heads: int, edges: Adjacency
    ) -> None:
        if edges.num_sources > edges.num_edges:  # as in a chunk of a whole graph
            x, edges = take_rows(x, edges.col.long()), PerEdge(edges).into_targets
        self.x, self.weight, self.bias, self.heads = x, weight, bias, heads
        self.edges, self.per_edge = edges, PerEdge(edges)
        after, before = weight.shape
        spared = (edges.num_sources - edges.num_targets) * before * after
        added = GATHER_COST * edges.num_edges * (heads * before - after)
        self.is_late = spared > added and not is_sparse(x)

    @cached_property
    def _projected(self) -> Tensor:
        return dense([(self.x, self.weight)], self.bias)

    @cached_property
    def _by_head(self) -> tuple[Tensor, ...]:
        """What each head gathers."""
        if self.is_late:
            return (self.x,) * self.heads
        return self._projected.chunk(self.heads, 1) if self.heads > 1 else (self._projected,)

    def _split(self, tensor: Tensor) -> Tensor:
        return tensor.unflatten(0, (self.heads, -1))

    def of_edges(self) -> Tensor:
        """[edges, heads * channels]"""
        self.is_late = False
        return self.per_edge.of_sources(self._projected)

    def scores(self, vectors: Tensor) -> Tensor:
        """[edges, heads]: the dot products with one vector for each head, without the bias."""
        return self.per_edge.of_sources(scores(self.x, self.weight, vectors))

    def dots(self, query: Tensor) -> Tensor:
        """[edges, heads]: dot products with the targets' `query`, [targets, heads, channels]."""
        queries = query.unbind(1)
        if self.is_late:
            pairs = zip(queries, self._split(self.weight), strict=True)
            queries = tuple(dense([(rows, weight.t())]) for rows, weight in pairs)
        found = [edge_dots(*pair, self.edges) for pair in zip(self._by_head, queries, strict=True)]
        out = torch.stack(found, dim=1)
        if self.is_late and self.bias is not None:
            out = out + self.per_edge.of_targets((query * self._split(self.bias)).sum(2))
        return out

    def sums(self, attention: Tensor) -> Tensor:
        """[targets, heads, channels]: the sums weighted by `attention`, [edges, heads]."""
        dtype = compute_dtype(self.weight)
        outs = [
            reduce_rows(x, self.edges.with_weight(weight), "sum", dtype)
            for x, weight in zip(self._by_head, attention.t().contiguous(), strict=True)
        ]
        if self.is_late:
            outs = [dense([pair]) for pair in zip(outs, self._split(self.weight), strict=True)]
        out = torch.stack(outs, dim=1) if self.heads > 1 else outs[0].unsqueeze(1)
        if self.is_late and self.bias is not None:
            total = reduce_rows(attention, self.per_edge.into_targets, "sum")
            out = out + (total.unsqueeze(2) * self._split(self.bias)).to(dtype)
        return out


def scores(x: Tensor, weight: Tensor, vectors: Tensor) -> Tensor:
    """[rows, heads]: each head of ``x @ weight.T`` times its vector, without forming the first."""
    heads, channels = vectors.shape[-2:]
    joined = (weight.unflatten(0, (heads, channels)) * vectors.view(heads, channels, 1)).sum(1)
    return dense([(x, joined)])
