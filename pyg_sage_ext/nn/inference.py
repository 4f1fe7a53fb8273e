"""Exact inference, a layer at a time, so that no node's neighbourhood is computed twice."""

import contextlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch_geometric.data import Data
from torch_geometric.loader import NeighborLoader
from torch_geometric.sampler.base import SubgraphType
from tqdm import tqdm

from pyg_sage_ext.kernels.numba.memory import empty
from pyg_sage_ext.nn.calls import call_on_block, is_direct, is_local
from pyg_sage_ext.nn.fused import fused
from pyg_sage_ext.nn.linear import applied
from pyg_sage_ext.nn.stages import Features, Finish, Stage, mixing_norm, run
from pyg_sage_ext.ops.adjacency import Adjacency
from pyg_sage_ext.ops.blocks import EdgeType, NodeType, ends
from pyg_sage_ext.ops.features import check_range, is_sparse, take_rows, to_csr
from pyg_sage_ext.ops.neighborhoods import Hop, neighborhoods
from pyg_sage_ext.ops.pending import Pending
from pyg_sage_ext.ops.rows import Rows

Allocate = Callable[[int, int, torch.dtype], Tensor]
ReadRows = Callable[[Tensor], Tensor]

BATCH_SIZE = 8192  # rows; a batch's temporaries then stay in the cache or on the heap


def sees_whole_graph(loader: Any) -> bool:
    """Whether each of the loader's batches holds all the edges into its seeds, unchanged."""
    if not isinstance(loader, NeighborLoader) or not isinstance(loader.data, Data):
        return False
    sampler = loader.node_sampler
    return (
        isinstance(loader.data.edge_index, Tensor)
        and isinstance(loader.data.x, Tensor)
        and list(sampler.num_neighbors.get_values()) == [-1]
        and getattr(sampler, "sample_direction", None) == "forward"
        and SubgraphType(sampler.subgraph_type) == SubgraphType.directional
        and not sampler.is_temporal
        and sampler.edge_weight is None
        and loader.transform is None
        and loader.transform_sampler_output is None
    )


def infer(
    model: Any,
    x: Tensor,
    edges: Tensor | Adjacency,
    *,
    edge_weight: Tensor | None = None,
    nodes: Tensor | None = None,
    read_rows: ReadRows | None = None,
    **options: Any,
) -> Tensor:
    """`infer_typed` for one node type, whose `edges` may still be a user's ``edge_index``."""
    if not isinstance(edges, Adjacency):
        flipped = model.convs[0].flow != "source_to_target"
        edges = Adjacency.from_edge_index(edges, x.size(0), x.size(0), edge_weight, flipped)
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
) -> dict[NodeType, Tensor]:
    """The rows `nodes` of the model's output in evaluation mode, from their neighbourhoods alone.

    Only a layer's input, its output and, if it transforms its sources, their messages are held,
    on the device of `x`. The model may be on another.

    Args:
        nodes: For each wanted type, its nodes, or None for all.
        depth: Stop after this many layers, with what the next layer or the classifier would read.
        batch_size: The number of targets computed at a time.
        allocate: Gives each of those buffers, from its rows, width and dtype.
        read_rows: For some types, gives the features of some nodes in place of ``x[type][nodes]``.
    """
    sizes = {kind: matrix.size(0) for kind, matrix in x.items()}
    wanted = {kind: None if rows is None else rows.long() for kind, rows in nodes.items()}
    for kind, rows in wanted.items():
        if rows is not None:
            check_range("nodes[{}]", rows, sizes[kind], "the graph")
    device = next(iter(x.values())).device

    def on_device(rows: int, width: int, dtype: torch.dtype) -> Tensor:
        shape = (rows, width)
        on_host = device.type == "cpu"
        return empty(shape, dtype) if on_host else torch.empty(shape, dtype=dtype, device=device)

    with _evaluating(model):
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
        is_narrowed = all(is_local(conv) for stage in stack.stages for conv in stage.convs.values())
        planned = wanted if is_narrowed else dict.fromkeys(wanted)
        inputs, hops = neighborhoods(edges, sizes, planned, len(stack.stages))
        features = {
            kind: Rows(to_csr(x[kind]) if is_sparse(x[kind]) else x[kind], rows)
            for kind, rows in inputs.items()
        }
        with tqdm(total=len(hops), desc="Inference", disable=not progress_bar) as bar:
            weight, spare = next(model.parameters()), allocate or on_device
            out = run(stack, features, _LayerWise(hops, weight, batch_size, spare, read_rows, bar))
    return out if is_narrowed else {kind: _taken(out[kind], wanted[kind]) for kind in out}


class _Input:
    """What a layer reads of one node type, handed out on the model's device a piece at a time."""

    def __init__(self, rows: Rows, read: ReadRows | None, like: Tensor) -> None:
        self.rows, self.read, self.like = rows, read, like
        self.at_hand = rows.matrix if rows.index is None and read is None else None

    def fetch(self, rows: Tensor | slice) -> Tensor:
        index = self.rows.index
        if index is not None:
            rows = index[rows if isinstance(rows, slice) else rows.to(index.device)]
        if self.read is None:
            found = _taken(self.rows.matrix, rows)
        else:
            is_range = isinstance(rows, slice)
            found = self.read(torch.arange(rows.start, rows.stop) if is_range else rows)  # type: ignore
        return found.to(self.like.device, self.like.dtype)


class _Relation:
    """One relation's layer, ready to give its term for any range of the targets."""

    def __init__(
        self, conv: Any, source: _Input, block: Adjacency, is_own: bool, plan: "_LayerWise"
    ) -> None:
        self.conv, self.source, self.block, self.is_own = conv, source, block, is_own
        sample, x = source.fetch(slice(0, 0)), source.at_hand
        self.steps = fused(conv) if is_direct(conv, sample) else None
        if self.steps is not None and self.steps.averages_in_target() and not is_own:
            self.steps = None
        self.messages, self.early = x, False
        if (steps := self.steps) is not None:
            self.early = steps.projects_early(sample, block)
            if x is None or self.early or steps.pools() or is_sparse(x):
                self.early = self.early or (x is None and steps.is_linear())
                ranges = _ranges(block.num_sources, plan.batch_size)
                sent = (steps.send(source.fetch(rows), self.early) for rows in ranges)
                self.messages = _collected(sent, block.num_sources, plan.allocate)

    def term(self, part: Adjacency, target: Tensor, own: Tensor | slice) -> Pending:
        """`part` has the edges of the targets, whose rows in their type's input are `own`."""
        like, near = self.source.like, self.messages
        if self.steps is None:
            sources, part = part.compact()
            x = self.source.fetch(sources)
            return Pending.of(call_on_block(self.conv, x, target, part.to(like.device)))
        assert near is not None
        if self.steps.averages_in_target():
            device = part.col.device
            if isinstance(own, slice):
                own = torch.arange(own.start, own.stop, device=device)
            part = self.steps.with_own(part, own.to(device))
        dtype = like.dtype if near is self.source.at_hand else None
        if near.device != like.device or part.col.device != like.device:
            sources, part = part.compact()
            near, part = _taken(near, sources).to(like.device), part.to(like.device)
        return self.steps.receive(near, target, part, self.early, dtype)


class _LayerWise:
    """The stage loop's plan: all of a layer's targets, `batch_size` at a time."""

    has_own_masks = True
    norm_arguments: tuple[Any, ...] = ()

    def __init__(
        self,
        hops: list[Hop],
        like: Tensor,
        batch_size: int,
        allocate: Allocate,
        read_rows: dict[NodeType, ReadRows] | None,
        bar: tqdm,
    ) -> None:
        self.hops, self.like, self.batch_size, self.allocate = hops, like, batch_size, allocate
        self.read_rows, self.bar = read_rows or {}, bar

    def types(self, index: int) -> Iterable[NodeType]:
        yield from self.hops[index].sizes
        self.bar.update()

    def compute(
        self, index: int, stage: Stage, kind: NodeType, x: Features, finish: Finish
    ) -> Tensor:
        hop, convs, readers = self.hops[index], stage.into(kind), {} if index else self.read_rows
        inputs = {each: _Input(rows, readers.get(each), self.like) for each, rows in x.items()}
        relations = [
            _Relation(conv, inputs[ends(name)[0]], hop.blocks[name], ends(name)[0] == kind, self)
            for name, conv in convs.items()
        ]
        size, own = hop.sizes[kind], hop.own[kind]
        ranges = _ranges(size, self.batch_size if all(map(is_local, convs.values())) else size or 1)
        stops = [0] + [rows.stop for rows in ranges]
        starts = [relation.block.rowptr[stops].tolist() for relation in relations]

        def piece(number: int, rows: slice) -> Tensor:
            mine = rows if own is None else own[rows]
            target, parts = inputs[kind].fetch(mine), []
            for relation, at in zip(relations, starts, strict=True):
                block = relation.block
                part = block.part(rows, slice(at[number], at[number + 1]), block.num_sources)
                parts.append(relation.term(part, target, mine))
            if kind in stage.linears:
                parts.append(applied(stage.linears[kind], target))
            return finish(parts, rows)

        return _collected((piece(*each) for each in enumerate(ranges)), size, self.allocate)

    def narrowed(self, index: int, kind: NodeType, out: Tensor) -> Tensor:
        return _taken(out, self.hops[index].own[kind])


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
def _evaluating(model: torch.nn.Module) -> Iterator[None]:
    modes = [(module, module.training) for module in model.modules()]
    try:
        model.eval()
        yield
    finally:
        for module, mode in modes:
            module.training = mode
