"""Exact inference by several ranks together, each of which holds a share of every layer.

A rank computes the nodes of its own range. To aggregate, the ranks trade their rows of the messages
for a slice of the columns of all rows. Each reduces its columns for every target, and they trade
back. So the traffic follows the number of nodes and not of edges, no row is computed twice, and the
edges are read where they lie, a piece at a time.
"""

from collections.abc import Iterable, Iterator
from itertools import pairwise
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from pyg_sage_ext.kernels.interface import index_dtype
from pyg_sage_ext.nn.calls import call_on_block, is_direct
from pyg_sage_ext.nn.fused import fused
from pyg_sage_ext.nn.inference import Allocate, ReadRows, evaluated_stack, is_columnwise
from pyg_sage_ext.nn.linear import applied
from pyg_sage_ext.nn.stages import Finish, Inputs, Stage, run
from pyg_sage_ext.ops.adjacency import Adjacency
from pyg_sage_ext.ops.blocks import EdgeType, NodeType, ends
from pyg_sage_ext.ops.exchange import Peers, gaps
from pyg_sage_ext.ops.features import take_rows
from pyg_sage_ext.ops.neighborhoods import edges_into
from pyg_sage_ext.ops.pending import Pending

_EDGES_AT_ONCE = 1 << 19


class Source(NamedTuple):
    """The features of one node type."""

    size: int
    read: ReadRows  # for nodes of this rank's range
    is_plain: bool  # whether one process would read them in place


@torch.no_grad()
def infer_sharded(
    model: Any,
    sources: dict[NodeType, Source],
    edges: dict[EdgeType, Adjacency],
    nodes: dict[NodeType, Tensor],
    peers: Peers,
    *,
    depth: int | None,
    batch_size: int,
    allocate: Allocate,
    receives: bool = True,
) -> dict[NodeType, Tensor]:
    """As `infer_typed`, for layers that read only their targets' edges. Every rank must ask for
    the same `nodes`. One that `receives` nothing gets matrices without rows."""
    sizes = {kind: source.size for kind, source in sources.items()}
    with evaluated_stack(model, depth) as stack:
        levels = _levels(edges, sizes, nodes, len(stack.stages), peers)
        work = _Work(peers, next(model.parameters()), batch_size, allocate)
        shares = run(stack, {}, _Sharded(levels, edges, sources, work))
    out = {}
    for kind, some in nodes.items():
        level, share = levels[-1][kind], _Share.of(levels[-1][kind], shares.pop(kind), work)
        places = torch.searchsorted(level.nodes, some.to(level.nodes))
        pieces = (share.fetch(few if receives else few[:0]) for few in places.split(batch_size))
        out[kind] = work.collected(pieces, len(some) * receives)
    return out


class _Level(NamedTuple):
    """The nodes of one type that a layer reads or computes, and where each rank's begin."""

    nodes: Tensor  # sorted
    bounds: list[int]
    size: int  # of the type

    def chunk(self, rank: int, number: int, batch_size: int) -> slice:
        start, end = self.bounds[rank : rank + 2]
        return slice(*(min(start + each * batch_size, end) for each in (number, number + 1)))

    def places(self) -> Tensor | None:
        """Each node's row among `nodes`, unless that is its own number."""
        if len(self.nodes) == self.size:
            return None
        places = self.nodes.new_empty(self.size, dtype=index_dtype(self.size))
        rows = torch.arange(len(self.nodes), dtype=places.dtype, device=places.device)
        return places.index_copy_(0, self.nodes, rows)


def _levels(
    edges: dict[EdgeType, Adjacency],
    sizes: dict[NodeType, int],
    nodes: dict[NodeType, Tensor],
    depth: int,
    peers: Peers,
) -> list[dict[NodeType, _Level]]:
    """From the nodes whose features are read to `nodes`."""
    device = next(iter(edges.values())).col.device

    def no_nodes(kind: NodeType) -> Tensor:
        return torch.zeros(sizes[kind], dtype=torch.bool, device=device)

    def level(kind: NodeType) -> _Level:
        found = needed[kind].nonzero().view(-1)
        bounds = torch.tensor(peers.bounds(sizes[kind]), device=device)
        return _Level(found, torch.searchsorted(found, bounds).tolist(), sizes[kind])

    needed = {k: no_nodes(k).index_fill_(0, some.to(device), True) for k, some in nodes.items()}
    levels = [{kind: level(kind) for kind in needed}]
    for _ in range(depth):
        for name, adjacency in edges.items():
            source, target = ends(name)
            if target in levels[0]:
                if source not in needed:
                    needed[source] = no_nodes(source)
                if not needed[source].all():
                    for piece in _pieces(adjacency.with_edge_attr(None), levels[0][target].nodes):
                        needed[source].index_fill_(0, piece.col.long(), True)
        levels.insert(0, {kind: level(kind) for kind in needed})
    return levels


def _pieces(edges: Adjacency, targets: Tensor) -> Iterator[Adjacency]:
    """The edges into the sorted `targets`, in at least one piece of a bounded size."""
    counts = _degrees(edges, targets).cumsum_(0).div_(_EDGES_AT_ONCE, rounding_mode="floor")
    for some in targets.split(counts.unique_consecutive(return_counts=True)[1].tolist() or [0]):
        first, last = some[[0, -1]].tolist() if len(some) else (0, -1)
        if last - first + 1 == len(some):  # so their edges lie side by side
            span = edges.rowptr[[first, last + 1]].tolist()
            yield edges.part(slice(first, last + 1), slice(*span), edges.num_sources)
        else:
            yield edges_into(edges, some)


def _degrees(edges: Adjacency, targets: Tensor) -> Tensor:
    return edges.rowptr[1:].index_select(0, targets).sub_(edges.rowptr.index_select(0, targets))


def _renumbered(edges: Adjacency, places: Tensor | None, num_sources: int) -> Adjacency:
    return edges if places is None else edges.over(places.index_select(0, edges.col), num_sources)


class _Work(NamedTuple):
    peers: Peers
    like: Tensor  # a weight
    batch_size: int
    allocate: Allocate

    def rounds(self, level: _Level) -> Iterator[list[slice]]:
        """Each rank's next rows. There is at least one round, which tells the output's width."""
        for number in range(max(-(-max(gaps(level.bounds)) // self.batch_size), 1)):
            yield [level.chunk(rank, number, self.batch_size) for rank in range(self.peers.size)]

    def collected(self, pieces: Iterator[Tensor], size: int) -> Tensor:
        """Takes every piece, even an empty one, since each is made together with the others."""
        piece = next(pieces)
        out, at = self.allocate(size, piece.size(1), piece.dtype), len(piece)
        out[:at] = piece
        for piece in pieces:
            out[at : at + len(piece)], at = piece, at + len(piece)
        return out


class _Share(NamedTuple):
    """This rank's rows of a level. `read` counts them from its first."""

    level: _Level
    read: ReadRows
    work: _Work
    is_plain: bool = True

    @staticmethod
    def of(level: _Level, matrix: Tensor, work: _Work) -> "_Share":
        return _Share(level, lambda rows: take_rows(matrix, rows.to(matrix.device)), work)

    @property
    def start(self) -> int:
        return self.level.bounds[self.work.peers.rank]

    def own(self, places: Tensor) -> Tensor:
        """Rows of the level that this rank holds, on the model's device."""
        return self.read(places - self.start).to(self.work.like.device, self.work.like.dtype)

    def fetch(self, places: Tensor) -> Tensor:
        """Any rows of the level. This is a collective."""
        return self.work.peers.fetch(places, self.level.bounds, self.read).in_order()


class _Relation:
    """One relation's layer, which gives its term for each round of the `targets`."""

    def __init__(
        self, conv: Any, edges: Adjacency, source: _Share, targets: _Level, is_own: bool
    ) -> None:
        self.conv, self.edges, self.source, self.targets = conv, edges, source, targets
        self.work, self.places, self.steps = source.work, source.level.places(), fused(conv)
        sample = source.own(targets.nodes[:0])
        self.by_columns = is_direct(conv, sample) and is_columnwise(conv, edges_apart=True)
        self.by_columns &= is_own or not self.steps.averages_in_target()
        if self.by_columns:
            # In the order that one process takes, so as to give its numbers.
            sizes: Any = SimpleNamespace(
                num_sources=len(source.level.nodes),
                num_targets=len(targets.nodes),
                num_edges=int(_degrees(edges, targets.nodes).sum()),
            )
            self.early = self.steps.projects_early(sample, sizes)
            self.early |= not source.is_plain and self.steps.is_linear()
            self.columns = self.work.peers.bounds(self.steps.send(sample, self.early).size(1))
            self.messages = self._own_columns()

    def term(self, chunks: list[slice], target: Tensor) -> Pending:
        """For this rank's of the `chunks`, whose own input is `target`."""
        peers, device = self.work.peers, self.work.like.device
        if not self.by_columns:  # as for the LSTM: it fetches the row of each edge's source
            part = edges_into(self.edges, self.targets.nodes[chunks[peers.rank]])
            sources, part = _renumbered(part, self.places, len(self.source.level.nodes)).compact()
            x = self.source.fetch(sources)
            return Pending.of(call_on_block(self.conv, x, target, part.to(device)))
        reduced = torch.cat([out for rows in chunks for out in self._reduced(rows)])
        widths, count = gaps(self.columns), len(target)
        sent = [(rows.stop - rows.start) * widths[peers.rank] for rows in chunks]
        expected = [count * width for width in widths]
        slices = peers.swap(reduced.view(-1), sent, expected)().split(expected)
        whole = torch.cat([s.view(count, w) for s, w in zip(slices, widths, strict=True)], 1)
        places = torch.arange(count + 1, device=device)  # each target has one message left
        last = Adjacency(places, places[:-1], count, edge_attr=self._of_edges(chunks[peers.rank]))
        return self.steps.receive(whole, target, last, self.early)

    def _of_edges(self, rows: slice) -> Tensor | None:
        """The aggregates of the edges' features, which every rank has whole, for some targets."""
        if not self.steps.joins:
            return None
        parts = (part.to(self.work.like.device) for part in self._parts(rows))
        return torch.cat([self.steps.edge_terms(part)[0][0] for part in parts])

    def _own_columns(self) -> Tensor:
        """This rank's columns of the messages of all sources."""
        work, level, widths = self.work, self.source.level, gaps(self.columns)
        width, device = widths[work.peers.rank], level.nodes.device
        out = work.allocate(len(level.nodes), width, work.like.dtype)
        for chunks in work.rounds(level):
            own = chunks[work.peers.rank]
            x = self.source.own(torch.arange(own.start, own.stop, device=device))
            x = self.steps.send(x, self.early)
            flat = torch.cat([x[:, start:end].reshape(-1) for start, end in pairwise(self.columns)])
            expected = [(rows.stop - rows.start) * width for rows in chunks]
            got = work.peers.swap(flat, [len(x) * each for each in widths], expected)()
            for rows, piece in zip(chunks, got.split(expected), strict=True):
                out[rows] = piece.view(rows.stop - rows.start, width)
        return out

    def _reduced(self, rows: slice) -> Iterator[Tensor]:
        """This rank's columns of the aggregates of some targets."""
        messages, count = self.messages, rows.stop - rows.start
        if not (count and messages.size(1)):
            yield messages.new_empty(count, messages.size(1))
            return
        for part in self._parts(rows):
            part = part.with_edge_attr(None).to(messages.device)
            yield self.steps.reduce(messages, part, messages.dtype)

    def _parts(self, rows: slice) -> Iterator[Adjacency]:
        """The edges that some targets aggregate over."""
        targets, at = self.targets.nodes[rows], 0
        for piece in _pieces(self.edges, targets):
            own, at = targets[at : at + piece.num_targets], at + piece.num_targets
            part = _renumbered(piece, self.places, len(self.source.level.nodes))
            if self.steps.averages_in_target():
                part = self.steps.with_own(part, own if self.places is None else self.places[own])
            yield part


class _Sharded:
    """The stage loop's plan: this rank's targets of each layer, in rounds that all ranks take."""

    has_own_masks = True
    norm_arguments: tuple[Any, ...] = ()

    def __init__(
        self,
        levels: list[dict[NodeType, _Level]],
        edges: dict[EdgeType, Adjacency],
        sources: dict[NodeType, Source],
        work: _Work,
    ) -> None:
        self.levels, self.edges, self.sources, self.work = levels, edges, sources, work

    def types(self, index: int) -> Iterable[NodeType]:
        return self.levels[index + 1]

    def compute(
        self, index: int, stage: Stage, kind: NodeType, x: Inputs, finish: Finish
    ) -> Tensor:
        targets, rank = self.levels[index + 1][kind], self.work.peers.rank
        share = self._input(index, kind, x)
        relations = [
            _Relation(
                conv, self.edges[name], self._input(index, source, x), targets, source == kind
            )
            for name, conv in stage.into(kind).items()
            for source in ends(name)[:1]
        ]

        def piece(chunks: list[slice]) -> Tensor:
            own, first = chunks[rank], targets.bounds[rank]
            target = share.own(torch.searchsorted(share.level.nodes, targets.nodes[own]))
            parts = [relation.term(chunks, target) for relation in relations]
            if kind in stage.linears:
                parts.append(applied(stage.linears[kind], target))
            return finish(parts, slice(own.start - first, own.stop - first))

        return self.work.collected(
            map(piece, self.work.rounds(targets)), gaps(targets.bounds)[rank]
        )

    def narrowed(self, index: int, kind: NodeType, out: Tensor) -> Tensor:
        before, after = self.levels[index][kind], self.levels[index + 1][kind]
        own = after.nodes[slice(*after.bounds[self.work.peers.rank :][:2])]
        share = _Share.of(before, out, self.work)
        return share.read(torch.searchsorted(before.nodes, own) - share.start)

    def _input(self, index: int, kind: NodeType, x: Inputs) -> _Share:
        level = self.levels[index][kind]
        if index:
            return _Share.of(level, x[kind].matrix, self.work)
        source, own = self.sources[kind], level.nodes[level.bounds[self.work.peers.rank] :]
        is_plain = source.is_plain and len(level.nodes) == level.size
        return _Share(
            level, lambda rows: source.read(own[rows.to(own.device)]), self.work, is_plain
        )
