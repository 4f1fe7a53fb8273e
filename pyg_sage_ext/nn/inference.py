"""Exact inference, a layer at a time, so that no node's neighbourhood is computed twice."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch_geometric.data import Data
from torch_geometric.loader import NeighborLoader
from torch_geometric.sampler.base import SubgraphType
from tqdm import tqdm

from ..kernels.interface import index_dtype
from ..kernels.numba.memory import empty
from ..ops.adjacency import Adjacency
from ..ops.features import check_range, is_sparse, row_entries, take_rows, to_csr
from .stages import call_on_block, fused_tail, has_tail, is_direct, is_local, mixes_rows, tail

Allocate = Callable[[int, int, torch.dtype], Tensor]
Reader = Callable[[Tensor | slice], Tensor]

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


class _Step(NamedTuple):
    """One layer's work. Its sources are the rows that the layer before it computed."""

    block: Adjacency
    own: Tensor | None  # each target's row among the sources; None if these are the same nodes


def _plan(adjacency: Adjacency, nodes: Tensor, depth: int) -> tuple[Tensor | None, list[_Step]]:
    """The nodes whose features are read (None: all), and the steps that lead to `nodes`."""
    steps: list[_Step] = []
    size = adjacency.num_targets
    for _ in range(depth):
        if len(nodes) == size and torch.equal(nodes, torch.arange(size, device=nodes.device)):
            steps.append(_Step(adjacency, None))
            continue
        rowptr, places = row_entries(adjacency.rowptr, nodes)
        col = adjacency.col.index_select(0, places).long()
        needed = torch.zeros(size, dtype=torch.bool, device=nodes.device)
        needed.index_fill_(0, col, True).index_fill_(0, nodes, True)
        place, sources = needed.cumsum(0) - 1, needed.nonzero().view(-1)
        weight = None if adjacency.weight is None else adjacency.weight.index_select(0, places)
        col = place.to(index_dtype(size, len(col), len(nodes))).index_select(0, col)
        steps.append(_Step(Adjacency(rowptr, col, len(sources), weight), place[nodes]))
        nodes = sources
    return None if steps[-1].block.num_sources == size else nodes, steps[::-1]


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


def _layer(
    model: Any, index: int, x: Tensor | None, read: Reader, step: _Step, size: int, spare: Allocate
) -> Iterator[Tensor]:
    """A stage's output, `size` targets at a time. `x` is all that `read` gives, if at hand."""
    conv, (block, own) = model.convs[index], step
    device, dtype = (weight := next(conv.parameters())).device, weight.dtype

    def fetch(rows: Tensor | slice) -> Tensor:
        return read(rows).to(device, dtype)

    sample = fetch(slice(0, 0))
    direct = is_direct(conv, sample)
    early = direct and conv._projects_early(sample, block)
    messages = x
    if direct and (x is None or early or conv._pools() or is_sparse(x)):
        early = early or (x is None and conv._is_linear())
        sent = (conv._send(fetch(rows), early) for rows in _ranges(block.num_sources, size))
        messages = _collected(sent, block.num_sources, spare)
    is_fused = direct and has_tail(model, index) and fused_tail(model, index)

    ranges = _ranges(block.num_targets, size if is_local(conv) else max(block.num_targets, 1))
    ends = block.rowptr[[0] + [rows.stop for rows in ranges]].tolist()
    for rows, first, last in zip(ranges, ends, ends[1:], strict=False):
        part = block.part(rows, slice(first, last), block.num_sources)
        mine = rows if own is None else own[rows]
        if not direct:
            sources, part = part.compact()
            out = call_on_block(conv, fetch(sources), fetch(mine), part.to(device))
        else:
            assert messages is not None
            own_rows = torch.arange(rows.start, rows.stop) if own is None else own[rows]
            part, near = conv._with_own(part, own_rows.to(part.col.device)), messages
            if near.device != device or part.col.device != device:
                sources, part = part.compact()
                near, part = take_rows(near, sources.to(near.device)).to(device), part.to(device)
            target, relu = fetch(mine) if conv.root_weight else None, is_fused and bool(model.act)
            out = conv._receive(
                near, target, part, early, relu, 0.0, dtype if messages is x else None
            )
        yield tail(model, index, out) if has_tail(model, index) and not is_fused else out


@contextlib.contextmanager
def _evaluating(model: torch.nn.Module) -> Iterator[None]:
    modes = [(module, module.training) for module in model.modules()]
    try:
        model.eval()
        yield
    finally:
        for module, mode in modes:
            module.training = mode


@torch.no_grad()
def infer(
    model: Any,
    x: Tensor,
    edges: Tensor | Adjacency,
    *,
    edge_weight: Tensor | None = None,
    nodes: Tensor | None = None,
    depth: int | None = None,
    batch_size: int = BATCH_SIZE,
    allocate: Allocate | None = None,
    read_rows: Callable[[Tensor], Tensor] | None = None,
    progress_bar: bool = False,
) -> Tensor:
    """The rows `nodes` of the model's output in evaluation mode, from their neighbourhoods alone.

    Only a layer's input, its output and, if it transforms its sources, their messages are held,
    on the device of `x`. The model may be on another.

    Args:
        depth: Stop after this many layers, with what the next layer or the classifier would read.
        batch_size: The number of targets computed at a time.
        allocate: Gives each of those buffers, from its rows, width and dtype.
        read_rows: Gives the features of some nodes, in place of ``x[nodes]``.
    """
    size, device = x.size(0), x.device
    x = to_csr(x) if is_sparse(x) else x
    if not isinstance(edges, Adjacency):
        flipped = model.convs[0].flow != "source_to_target"
        edges = Adjacency.from_edge_index(edges, size, size, edge_weight, flipped)
    nodes = torch.arange(size) if nodes is None else nodes.long()
    check_range("nodes[{}]", nodes, size, "the graph")
    is_narrowed = all(map(is_local, model.convs))
    planned = nodes if is_narrowed else torch.arange(size)
    inputs, steps = _plan(edges, planned.to(edges.col.device), depth or model.num_layers)

    def on_device(rows: int, width: int, dtype: torch.dtype) -> Tensor:
        shape = (rows, width)
        return empty(shape, dtype) if x.is_cpu else torch.empty(shape, dtype=dtype, device=device)

    def read_input(rows: Tensor | slice) -> Tensor:
        rows = rows if inputs is None else inputs[rows]
        if read_rows is None:
            return _reader(x)(rows)
        return read_rows(torch.arange(rows.start, rows.stop) if isinstance(rows, slice) else rows)

    allocate = allocate or on_device
    h = x if inputs is None and read_rows is None else None
    read: Reader = read_input
    earlier: list[Tensor] = []  # for jumping knowledge: each stage's output for the latest targets
    with _evaluating(model):
        _refuse_mixing(model)
        for index, step in enumerate(tqdm(steps, "Inference", disable=not progress_bar)):
            pieces = _layer(model, index, h, read, step, batch_size, allocate)
            earlier = [out if step.own is None else _reader(out)(step.own) for out in earlier]
            if index == model.num_layers - 1:
                pieces = _headed(model, pieces, earlier, depth is None)
            h = _collected(pieces, step.block.num_targets, allocate)
            read = _reader(h)
            del pieces
            earlier += [h] if hasattr(model, "jk") else []
    assert h is not None
    return h if is_narrowed else read(nodes)


def _reader(matrix: Tensor) -> Reader:
    return lambda rows: take_rows(
        matrix, rows if isinstance(rows, slice) else rows.to(matrix.device)
    )


def _headed(
    model: Any, pieces: Iterator[Tensor], earlier: list[Tensor], classify: bool
) -> Iterator[Tensor]:
    at = 0
    for piece in pieces:
        outs = [out[at : at + len(piece)].to(piece.device) for out in earlier]
        at += len(piece)
        yield model._head(piece, [*outs, piece]) if classify else model._embedding(piece)


def _refuse_mixing(model: Any) -> None:
    for norm in model.norms:
        if mixes_rows(norm):
            raise ValueError(
                f"{type(norm).__name__} may use statistics of the whole graph, which layer-wise "
                "inference never sees at once. Call the model on the whole graph, or use "
                "batch_norm, or layer_norm with mode='node'."
            )
