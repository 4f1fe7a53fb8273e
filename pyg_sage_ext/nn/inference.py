"""Exact inference, a layer at a time, so that no node's neighbourhood is computed twice."""

import contextlib
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from tqdm import tqdm

from pyg_sage_ext.nn.calls import call_on_block, is_direct, is_local
from pyg_sage_ext.nn.fused import Fused, fused
from pyg_sage_ext.nn.linear import applied
from pyg_sage_ext.nn.memo import Call
from pyg_sage_ext.nn.reductions import reduction
from pyg_sage_ext.nn.stages import Finish, Inputs, Stack, Stage, mixing_norm, run
from pyg_sage_ext.ops.adjacency import Adjacency
from pyg_sage_ext.ops.backend import empty
from pyg_sage_ext.ops.blocks import EdgeType, NodeType, ends
from pyg_sage_ext.ops.features import check_range, is_sparse, take_rows, to_csr
from pyg_sage_ext.ops.neighborhoods import LayerGraph, neighborhoods
from pyg_sage_ext.ops.pending import Pending
from pyg_sage_ext.ops.rows import Rows
from pyg_sage_ext.ops.transfer import free_memory

Allocate = Callable[[int, int, torch.dtype], Tensor]
ReadRows = Callable[[Tensor], Tensor]

BATCH_SIZE = 8192  # rows; a batch's temporaries then stay in the cache or on the heap


def infer(
    model: Any,
    x: Tensor,
    edges: Tensor | Adjacency,
    *,
    edge_weight: Tensor | None = None,
    edge_attr: Tensor | None = None,
    nodes: Tensor | None = None,
    read_rows: ReadRows | None = None,
    **options: Any,
) -> Tensor:
    """`infer_typed` for one node type, whose `edges` may still be a user's ``edge_index``."""
    if not isinstance(edges, Adjacency):
        flipped = model.convs[0].flow != "source_to_target"
        sizes = x.size(0), x.size(0)
        edges = Adjacency.from_edge_index(edges, *sizes, edge_weight, flipped, edge_attr)
    options["read_rows"] = None if read_rows is None else {None: read_rows}
    return infer_typed(model, {None: x}, {None: edges}, {None: nodes}, **options)[None]


@torch.no_grad()
def infer_typed(
    model: Any,
    x: dict[NodeType, Tensor],
    edges: dict[EdgeType, Adjacency],
    nodes: dict[NodeType, Tensor | None],
    *,
    depth: int | None = None,
    batch_size: int = BATCH_SIZE,
    allocate: Allocate | None = None,
    read_rows: dict[NodeType, ReadRows] | None = None,
    progress_bar: bool = False,
    memo: Call | None = None,
) -> dict[NodeType, Tensor]:
    """The rows `nodes` of the model's output in evaluation mode, from their neighbourhoods alone.

    Only a layer's input, its output and, if it transforms its sources, their messages are held,
    on the device of `x`. The model may be on a GPU while they are on the host. A layer's input is
    then sent there once: whole if there is room, and otherwise in slices of columns.

    Args:
        nodes: For each wanted type, its nodes, or None for all.
        depth: Stop after this many layers, with what the next layer or the classifier would read.
        batch_size: The number of targets computed at a time.
        allocate: Gives each of those buffers, from its rows, width and dtype.
        read_rows: For some types, gives the features of some nodes in place of ``x[type][nodes]``.
        memo: Holds what this very call found before, with other weights.
    """
    sizes = {kind: matrix.size(0) for kind, matrix in x.items()}
    wanted = {kind: None if rows is None else rows.long() for kind, rows in nodes.items()}
    for kind, rows in wanted.items():
        if rows is not None:
            check_range("nodes[{}]", rows, sizes[kind], "the graph")
    allocate = allocate or allocator(next(iter(x.values())).device)
    with evaluated_stack(model, depth) as stack:
        is_narrowed = all(is_local(conv) for stage in stack.stages for conv in stage.convs.values())
        planned = wanted if is_narrowed else dict.fromkeys(wanted)
        find = partial(neighborhoods, edges, sizes, planned, len(stack.stages))
        inputs, hops = memo.neighborhoods(find) if memo else find()
        features = {
            kind: Rows(to_csr(x[kind]) if is_sparse(x[kind]) else x[kind], rows)
            for kind, rows in inputs.items()
        }
        with tqdm(total=len(hops), desc="Inference", disable=not progress_bar) as bar:
            weight = next(model.parameters())
            plan = _LayerWise(hops, weight, batch_size, allocate, read_rows, bar)
            plan.memo = memo
            out = run(stack, features, plan)
    return out if is_narrowed else {kind: _taken(out[kind], wanted[kind]) for kind in out}


@contextlib.contextmanager
def evaluated_stack(model: Any, depth: int | None) -> Iterator[Stack]:
    """The first `depth` stages of `model`, which is in evaluation mode inside."""
    with evaluating(model):
        stack = whole = model._sage_stack()
        if (norm := mixing_norm(stack)) is not None:
            raise ValueError(
                f"{type(norm).__name__} may use statistics of the whole graph, which layer-wise "
                "inference never sees at once. Call the model on the whole graph, or use "
                "batch_norm, or layer_norm with mode='node'."
            )
        if depth is not None:
            last = whole.embedding if depth == len(whole.stages) else lambda out: out
            stack = whole._replace(stages=whole.stages[:depth], head=lambda out, _: last(out))
        yield stack


class Input:
    """What a layer reads of one node type, handed out on the model's device a piece at a time."""

    def __init__(self, rows: Rows, read: ReadRows | None, like: Tensor) -> None:
        self.rows, self.read, self.like = rows, read, like
        self.at_hand = rows.matrix if rows.index is None and read is None else None

    def fetch(self, rows: Tensor | slice) -> Tensor:
        matrix, index = self.rows.matrix, self.rows.index
        if index is not None:
            rows = index[rows if isinstance(rows, slice) else rows.to(index.device)]
        found = _taken(matrix, rows) if self.read is None else self.read(_listed(rows, matrix))
        return found.to(self.like.device, self.like.dtype)

    def near(self, batch_size: int) -> "Input":
        """The same rows on the model's GPU, if they are dense, on the host, and fit there."""
        like, size = self.like, self.rows.count
        if not (like.is_cuda and self.rows.matrix.is_cpu):
            return self
        sample = self.fetch(slice(0, 0))
        if is_sparse(sample) or _most_columns(size, like) < sample.size(1):
            return self
        pieces = map(self.fetch, _ranges(size, batch_size))
        return Input(Rows(_collected(pieces, size, allocator(like.device))), None, like)


class RelationInChunks:
    """One relation's layer, ready to give its term for any of the `chunks` of the targets."""

    def __init__(
        self, conv: Any, source: Input, block: Adjacency, chunks: "Chunks", is_own: bool
    ) -> None:
        self.conv, self.source, self.block, self.chunks = conv, source, block, chunks
        self.starts = block.rowptr[[0] + [rows.stop for rows in chunks.ranges]].tolist()
        sample, x = source.fetch(slice(0, 0)), source.at_hand
        self.steps = fused(conv) if is_direct(conv, sample) else None
        if self.steps is not None and self.steps.averages_in_target() and not is_own:
            self.steps = None
        self.messages, self.early, self.is_reduced = x, False, False
        if (steps := self.steps) is None:
            return
        if steps.joins:
            steps.give_widths(sample, None, block.edge_attr)
        if chunks.memo and (kept := self._first_aggregates(steps, sample, chunks.memo)) is not None:
            self.messages, self.is_reduced = kept, True
            return
        self.early = steps.projects_early(sample, block)
        if x is None or self.early or steps.pools() or is_sparse(x):
            self.early = self.early or (x is None and steps.is_linear())
            ranges = _ranges(block.num_sources, chunks.batch_size)
            sent = (steps.send(source.fetch(rows), self.early) for rows in ranges)
            x = self.messages = _collected(sent, block.num_sources, self._room_for_messages)
        if source.like.is_cuda and x.is_cpu and is_columnwise(conv):
            self.messages, self.is_reduced = self._reduced_in_slices(steps, x), True

    def term(self, number: int, target: Tensor) -> Pending:
        """For chunk `number`, whose own input is `target`."""
        like, near = self.source.like, self.messages
        if self.steps is None:
            sources, part = self._part(number).compact()
            x = self.source.fetch(sources)
            return Pending.of(call_on_block(self.conv, x, target, part.to(like.device)))
        assert near is not None
        dtype = like.dtype if near is self.source.at_hand else None
        if self.is_reduced:  # so each target has one message left
            near = near[self.chunks.ranges[number]].to(like.device)
            places = torch.arange(len(near) + 1, device=like.device)
            part = Adjacency(places, places[:-1], len(near))
        else:
            part = self._part(number)
        if near.device != like.device:
            sources, part = part.compact()
            near = _taken(near, sources).to(like.device)
        return self.steps.receive(near, target, part.to(like.device), self.early, dtype)

    def _part(self, number: int) -> Adjacency:
        """The edges that chunk `number` aggregates over."""
        block, edges = self.block, slice(*self.starts[number : number + 2])
        part = block.part(self.chunks.ranges[number], edges, block.num_sources)
        if self.steps is None or not self.steps.averages_in_target():
            return part
        return self.steps.with_own(part, _listed(self.chunks.own_rows(number), part.col))

    def _first_aggregates(self, steps: Fused, sample: Tensor, memo: Call) -> Tensor | None:
        """Each target's aggregate of the features, where no weight has a part in it."""
        source, block = self.source, self.block
        is_fixed = not (steps.pools() or source.rows.matrix.requires_grad or is_sparse(sample))
        if not (is_fixed and is_columnwise(self.conv)):
            return None

        def aggregates() -> Tensor:
            pieces = map(source.fetch, _ranges(block.num_sources, self.chunks.batch_size))
            x = _collected(pieces, block.num_sources, self.chunks.allocate)
            return self._reduced_in_slices(steps, x)

        rows = max(block.num_sources, block.num_targets)
        return memo.kept(self.conv, rows * sample.size(1) * sample.element_size(), aggregates)

    def _room_for_messages(self, rows: int, width: int, dtype: torch.dtype) -> Tensor:
        like = self.source.like
        fits = like.is_cuda and width <= _most_columns(rows, like)
        return (allocator(like.device) if fits else self.chunks.allocate)(rows, width, dtype)

    def _reduced_in_slices(self, steps: Fused, messages: Tensor) -> Tensor:
        """Each target's aggregate, from as many columns at a time as the GPU has room for."""
        like, chunks, (size, width) = self.source.like, self.chunks, messages.shape
        out = chunks.allocate(self.block.num_targets, width, like.dtype)
        for columns in _ranges(width, max(_most_columns(size, like), 1) if like.is_cuda else width):
            pieces = (messages[rows, columns] for rows in _ranges(size, chunks.batch_size))
            near = _collected(pieces, size, allocator(like.device))
            for number, rows in enumerate(chunks.ranges):
                part = self._part(number).to(like.device)
                out[rows, columns] = steps.reduce(near, part, like.dtype)
            del near
        return out


class Chunks(NamedTuple):
    """The targets of one node type, in the pieces that are computed at a time."""

    ranges: list[slice]
    own: Tensor | None  # each target's row in its type's input; None if that is its own number
    batch_size: int
    allocate: Allocate
    memo: Call | None = None  # in the first layer

    def own_rows(self, number: int) -> Tensor | slice:
        return self.ranges[number] if self.own is None else self.own[self.ranges[number]]


class _LayerWise:
    """The stage loop's plan: all of a layer's targets, `batch_size` at a time."""

    has_own_masks = True
    norm_arguments: tuple[Any, ...] = ()
    memo: Call | None = None

    def __init__(
        self,
        hops: list[LayerGraph],
        like: Tensor,
        batch_size: int,
        allocate: Allocate,
        read_rows: dict[NodeType, ReadRows] | None,
        bar: tqdm,
    ) -> None:
        self.hops, self.like, self.batch_size, self.allocate = hops, like, batch_size, allocate
        self.read_rows, self.bar = read_rows or {}, bar
        self._inputs: dict[NodeType, Input] = {}  # of the current layer

    def types(self, index: int) -> Iterable[NodeType]:
        yield from self.hops[index].sizes
        self._inputs.clear()
        self.bar.update()

    def compute(
        self, index: int, stage: Stage, kind: NodeType, x: Inputs, finish: Finish
    ) -> Tensor:
        hop, convs, readers = self.hops[index], stage.into(kind), {} if index else self.read_rows
        inputs, size = self._inputs, hop.sizes[kind]
        for each in [kind, *(ends(name)[0] for name in convs)]:
            if each not in inputs:
                inputs[each] = Input(x[each], readers.get(each), self.like).near(self.batch_size)
        ranges = _ranges(size, self.batch_size if all(map(is_local, convs.values())) else size or 1)
        memo = None if index else self.memo
        chunks = Chunks(ranges, hop.own[kind], self.batch_size, self.allocate, memo)
        relations = [
            RelationInChunks(
                conv, inputs[ends(name)[0]], hop.blocks[name], chunks, ends(name)[0] == kind
            )
            for name, conv in convs.items()
        ]

        def piece(number: int, rows: slice) -> Tensor:
            target = inputs[kind].fetch(chunks.own_rows(number))
            parts = [relation.term(number, target) for relation in relations]
            if kind in stage.linears:
                parts.append(applied(stage.linears[kind], target))
            return finish(parts, rows)

        return _collected((piece(*each) for each in enumerate(ranges)), size, self.allocate)

    def narrowed(self, index: int, kind: NodeType, out: Tensor) -> Tensor:
        return _taken(out, self.hops[index].own[kind])


def allocator(device: torch.device) -> Allocate:
    return lambda rows, width, dtype: empty((rows, width), dtype, device)


def _most_columns(rows: int, like: Tensor) -> int:
    """The width of a matrix that takes half the free memory of the GPU of `like`."""
    return free_memory(like.device) // (2 * max(rows, 1) * like.element_size())


def is_columnwise(conv: Any, edges_apart: bool = False) -> bool:
    """Whether each column of the aggregate comes from the same column of the messages alone. With
    `edges_apart`, the caller sees to edge features that are a term of their own."""
    steps = fused(conv)
    joins = steps.joins and (steps.pools() or not edges_apart)
    is_plain = type(steps).reduce is Fused.reduce and not joins
    return is_plain and reduction(conv.aggr_module) is not None


def _listed(rows: Tensor | slice, like: Tensor) -> Tensor:
    """`rows` as a tensor on the device of `like`."""
    if isinstance(rows, slice):
        return torch.arange(rows.start, rows.stop, device=like.device)
    return rows.to(like.device)


def _taken(matrix: Tensor, rows: Tensor | slice | None) -> Tensor:
    if rows is None:
        return matrix
    return take_rows(matrix, rows if isinstance(rows, slice) else rows.to(matrix.device))


def _ranges(size: int, batch_size: int) -> list[slice]:
    """Never none: an empty batch still tells the output's width."""
    return [slice(at, min(at + batch_size, size)) for at in range(0, max(size, 1), batch_size)]


def _collected(pieces: Iterator[Tensor], size: int, allocate: Allocate) -> Tensor:
    piece = next(pieces)
    out, at = allocate(size, piece.size(1), piece.dtype), 0
    while True:
        out[at : at + len(piece)], at = piece, at + len(piece)
        if at == size:
            return out
        piece = next(pieces)


@contextlib.contextmanager
def evaluating(model: torch.nn.Module) -> Iterator[None]:
    modes = [(module, module.training) for module in model.modules()]
    try:
        model.eval()
        yield
    finally:
        for module, mode in modes:
            module.training = mode
