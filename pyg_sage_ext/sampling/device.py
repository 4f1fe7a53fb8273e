"""Uniform neighbour sampling on the device that holds the graph."""

from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor

from pyg_sage_ext.kernels.triton import sampling
from pyg_sage_ext.kernels.triton.sampling import Hop
from pyg_sage_ext.ops.blocks import Block, MiniBatch
from pyg_sage_ext.ops.transfer import key_tensor, upload
from pyg_sage_ext.ops.trusted import trust
from pyg_sage_ext.sampling.drawn import Drawn, Edges
from pyg_sage_ext.sampling.expand import Plan
from pyg_sage_ext.sampling.limits import check_batch
from pyg_sage_ext.sampling.topology import Topology

# Room for this many edges, about 50 bytes each, is cheaper than waiting to hear how many there are.
_ROOM = 2**22
_SOURCE, _TARGET, _POSITION = range(3)  # rows of a matrix of edges; its last row has their ids
_NO_HOP = Hop(0, 0, False, False)


class Capacity(NamedTuple):
    """The most that a batch can hold."""

    rows: list[int]  # before the first hop, and after each
    edges: list[int]  # that each hop adds


class Extras(NamedTuple):
    """What a loader would otherwise have to work out again, or wait for."""

    whole: Block | None  # all the edges, unless each layer has its own
    edge_ids: Tensor  # each edge's place in the user's edges
    nodes_on_host: Tensor
    edge_ids_on_host: Tensor


@dataclass
class _Growth:
    """A batch as the kernels leave it, in buffers of its `capacity`."""

    batch: sampling.Batch
    capacity: Capacity
    edges: Tensor
    pointers: list[Tensor]  # each hop's
    starts: list[int]  # the column of `edges` from which those pointers count


class DeviceSampler:
    """Draws the batch that the CPU sampler draws with the same key.

    The host waits for the device once per batch, to learn its size. It also waits before each
    later hop whose fan-out allows more than `_ROOM` edges: never more than once per hop in all.
    A `padded` batch needs no wait.
    """

    def __init__(self, topology: Topology, plan: Plan) -> None:
        relation, self._graph = topology.relations[None], topology.adjacency()
        self._rowptr_on_host, self._resample = relation.rowptr, plan.resample
        self.device = self._graph.rowptr.device
        self._edge_ids = None if relation.edge_id is None else relation.edge_id.to(self.device)
        most = int(relation.rowptr.diff().max()) if self._graph.num_targets else 0
        self._hops = []
        for depth, fanout in enumerate(plan.fanouts[None]):
            repeats = plan.replace and fanout > 0
            fanout = fanout if repeats else most if fanout < 0 else min(fanout, most)
            self._hops.append(Hop(depth, fanout, repeats, plan.resample))

    def sample(self, seeds: Tensor, key: int) -> MiniBatch:
        """Sample around `seeds`, which are checked, int64 and on the host."""
        growth = self._grown(seeds, key, None)
        tally, blocks = growth.batch.tally.tolist(), []
        rows = [count for count, _ in tally]
        for hop, pointers, start in zip(self._hops, growth.pointers, growth.starts, strict=False):
            edges = growth.edges[:, start : start + tally[hop.depth + 1][1]]
            rowptr, sources = pointers[: rows[hop.depth] + 1], rows[hop.depth + 1]
            blocks.append(self._block(hop, rowptr, edges[_SOURCE], edges[_POSITION], sources))
        return _as_minibatch(growth.batch.nodes[: rows[-1]], blocks, rows)

    def draw(self, seeds: Tensor, key: int) -> Drawn:
        """The same batch for a loader. The edges' positions are trusted, with its `Extras`."""
        growth = self._grown(seeds, key, _NO_HOP)
        nodes = growth.batch.nodes[: growth.capacity.rows[-1]]
        # These copies are complete when the tally arrives, so they cost no wait of their own.
        nodes_on_host = nodes.to("cpu", non_blocking=True)
        ids_on_host = growth.edges[-1].to("cpu", non_blocking=True)
        tally = growth.batch.tally.tolist()

        known, ends = (list(column) for column in zip(*tally, strict=True))
        if self._resample:
            per_hop = ends[1:]
            parts = [slice(at, at + size) for at, size in zip(growth.starts, per_hop, strict=True)]
        else:
            per_hop, parts = [b - a for a, b in pairwise(ends)], [slice(ends[-1])]
        edges, size, whole = _joined(growth.edges, parts), known[-1], None
        if self._hops and not self._resample:
            rowptr, total = growth.pointers[-1][: size + 1], ends[-1]
            whole = Block(rowptr, edges[_SOURCE], size, None, slice(0, total), total)
            whole.longest = max(hop.fanout for hop in self._hops)
            reached = zip([*ends[1:], total], [*known[1:], size], strict=True)
            whole.reaches = dict(zip(known, reached, strict=True))
        found = Edges(edges[_SOURCE], edges[_TARGET], edges[_POSITION], per_hop)
        extras = Extras(whole, edges[-1], nodes_on_host[:size], _joined(ids_on_host, parts))
        trust(found.position, extras)
        return Drawn({None: nodes[:size]}, {None: known}, {None: found})

    def capacity(self, num_seeds: int) -> Capacity:
        """What holds for any `num_seeds` seeds and any key."""
        capacity = Capacity([num_seeds], [])
        for hop in self._hops:
            self._extend(capacity, self._most_edges(capacity, hop))
        return capacity

    def can_pad(self, num_seeds: int) -> bool:
        """Whether the fan-outs bound a batch closely enough for `padded`."""
        return self._graph.num_edges > 0 and max(self.capacity(num_seeds).edges) <= _ROOM

    def padded(self, seeds: Tensor, key: Tensor, distinct: bool) -> tuple[MiniBatch, Tensor]:
        """A batch whose shapes follow from the number of seeds alone, and its true number of rows.

        The seeds and the int64 `key` are on the device, and the host reads nothing. Spare rows
        repeat the first seed and have no edges. No true row reads one, so they change no seed's
        output and get no gradient. Unless `distinct`, the last hop may repeat nodes too.
        """
        capacity = self.capacity(len(seeds))
        if not distinct:
            # Numbering is needless work, unless the graph's size is what bounds the rows.
            distinct = capacity.rows[-1] < capacity.rows[-2] + capacity.edges[-1]
        nodes = seeds[:1].repeat(capacity.rows[-1])
        edges = seeds.new_zeros(3, sum(capacity.edges))
        batch, pointers = self._begin(seeds, nodes)
        rowptr, col, blocks, start = self._graph.rowptr, self._graph.col, [], 0
        for hop, following in zip(self._hops, [*self._hops[1:], None], strict=True):
            most, rows = capacity.edges[hop.depth], capacity.rows[hop.depth + 1]
            end = sum(capacity.edges[: hop.depth + 1])
            part, own = edges[:, start:end], pointers
            numbered = distinct or following is not None
            sampling.draw(rowptr, col, None, key, batch, hop, own, part, most, numbered)
            if numbered:
                pointers = sampling.number(rowptr, batch, hop, own, part, most, following, rows)
            # Unused room names the last source, as the transpose needs it.
            used = torch.arange(end - start, device=self.device) < own[-1]
            sources = part[_SOURCE].int().where(used, rows - 1)
            blocks.append(self._block(hop, own, sources, part[_POSITION], rows))
            start = end if self._resample else 0
        return _as_minibatch(nodes, blocks, capacity.rows), batch.tally[-1, 0]

    def _grown(self, seeds: Tensor, key: int, last: Hop | None) -> _Growth:
        """With a `last` hop, which is not drawn, the growth ends with that hop's pointers."""
        check_batch(len(seeds), "seeds")
        rowptr, col, ids = self._graph.rowptr, self._graph.col, self._edge_ids
        bound, capacity = self.capacity(len(seeds)), Capacity([len(seeds)], [])
        given = upload(torch.cat([seeds, key_tensor([key])]), self.device)
        batch, pointers = self._begin(given[:-1], given.new_empty(bound.rows[-1]))
        room = sum(most for most in bound.edges if most <= _ROOM)
        edges = given.new_empty(3 if ids is None else 4, room)
        growth = _Growth(batch, capacity, edges, [pointers], [])
        for hop, following in pairwise([*self._hops, last]):
            assert hop is not None
            most, used = self._most_edges(capacity, hop), sum(capacity.edges)
            if most > _ROOM:
                most = max(self._true_edges(seeds, batch, hop, pointers), 1)
            check_batch(used + most)
            self._extend(capacity, most)
            if used + most > growth.edges.size(1):
                growth.edges = edges.new_empty(len(edges), used + most)
                growth.edges[:, :used], edges = edges[:, :used], growth.edges
            growth.starts.append(used if self._resample else 0)
            part, rows = edges[:, growth.starts[-1] :], capacity.rows[-1]
            sampling.draw(rowptr, col, ids, given[-1:], batch, hop, pointers, part, most, True)
            pointers = sampling.number(rowptr, batch, hop, pointers, part, most, following, rows)
            growth.pointers.append(pointers)
        return growth

    def _begin(self, seeds: Tensor, nodes: Tensor) -> tuple[sampling.Batch, Tensor]:
        first = self._hops[0] if self._hops else _NO_HOP
        return sampling.begin(self._graph.rowptr, seeds, nodes, first, len(self._hops))

    def _most_edges(self, capacity: Capacity, hop: Hop) -> int:
        """At least 1, since a hop without edges still has to write its tally."""
        seeds, drawing = capacity.rows[0], capacity.rows[-1]
        if hop.depth and not self._resample:
            drawing = min(capacity.edges[-1], self._graph.num_targets)
        most = drawing * hop.fanout
        if not hop.replace:  # an edge is then drawn once, unless its target is a repeated seed
            most = min(most, self._graph.num_edges + seeds * hop.fanout)
        return max(most, 1)

    def _extend(self, capacity: Capacity, edges: int) -> None:
        rows = capacity.rows
        rows.append(min(rows[-1] + edges, rows[0] + self._graph.num_targets))
        capacity.edges.append(edges)

    def _true_edges(self, seeds: Tensor, batch: sampling.Batch, hop: Hop, pointers: Tensor) -> int:
        if hop.depth:
            return int(pointers[-1] - (0 if self._resample else batch.tally[hop.depth, 1]))
        degree = self._rowptr_on_host[seeds + 1] - self._rowptr_on_host[seeds]
        if hop.replace:
            return int(degree.count_nonzero()) * hop.fanout
        return int(degree.clamp(max=hop.fanout).sum())

    def _block(self, hop: Hop, rowptr: Tensor, col: Tensor, position: Tensor, rows: int) -> Block:
        weight = self._graph.weight
        block = Block(
            rowptr, col, rows, None if weight is None else weight.index_select(0, position)
        )
        drew = [hop] if self._resample else self._hops[: hop.depth + 1]
        block.longest = max(each.fanout for each in drew)
        return block


def _as_minibatch(nodes: Tensor, blocks: list[Block], rows: list[int]) -> MiniBatch:
    """`blocks` and `rows` are in the order of the hops, which is the reverse of the layers'."""
    return MiniBatch(
        {None: nodes}, [{None: b} for b in blocks[::-1]], [{None: n} for n in rows[::-1]]
    )


def _joined(values: Tensor, parts: list[slice]) -> Tensor:
    pieces = [values[..., part] for part in parts or [slice(0)]]
    return pieces[0] if len(pieces) == 1 else torch.cat(pieces, -1)
