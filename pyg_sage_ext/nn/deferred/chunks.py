"""Computing a trace of a whole graph a layer at a time, in chunks of rows.

Only some nodes are stored: those that a layer gathers from, that are wanted, or that several
stored ones read. Each heads a group of the nodes that only it reads, which exist a chunk at a time.
"""

import itertools
from collections import Counter
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from pyg_sage_ext.nn.deferred.evaluation import check_unchanged
from pyg_sage_ext.nn.deferred.layers import Conv
from pyg_sage_ext.nn.deferred.nodes import Node, RowWise
from pyg_sage_ext.nn.fused import fused
from pyg_sage_ext.nn.inference import BATCH_SIZE, Chunks, Input, RelationInChunks
from pyg_sage_ext.ops.adjacency import Adjacency
from pyg_sage_ext.ops.blocks import Block
from pyg_sage_ext.ops.features import is_sparse, row_entries, take_rows, to_csr
from pyg_sage_ext.ops.neighborhoods import neighborhoods
from pyg_sage_ext.ops.pending import Pending
from pyg_sage_ext.ops.rows import Rows

Index = Tensor | None  # distinct rows in rising order, or None for all
Room = Callable[[tuple[int, ...], Tensor], Tensor]  # for a shape, and values like the given ones
Term = Callable[[int, Any], Pending]  # a layer's output for a chunk, from its number and targets

_MOST_EDGES = 1 << 18  # in a chunk, for the layers that make a row for each edge
_RELATION = ("source", "to", "target")


class Converted(RowWise):
    """Features in the model's dtype and on its device. They are converted as they are read."""


class Stored(NamedTuple):
    """Some `rows` of a node."""

    matrix: Tensor
    rows: Index = None

    def places(self, rows: Tensor) -> Tensor:
        rows = rows if self.rows is None else torch.searchsorted(self.rows, rows.to(self.rows))
        return rows.to(self.matrix.device)

    def take(self, rows: Tensor | slice) -> Tensor:
        return take_rows(self.matrix, rows if isinstance(rows, slice) else self.places(rows))


class Group:
    def __init__(self, head: Node, index: Index, is_whole: bool) -> None:
        self.head, self.index, self.is_whole = head, index, is_whole
        self.count = head.count if index is None else len(index)
        self.is_kept = False  # whether its rows outlive the groups that read them
        self.members: list[Node] = []  # the last first
        self.edges: dict[Node, _Reach] = {}

    def reads(self) -> set[Node]:
        return {each for node in self.members for each in node.inputs} - set(self.members)


class _Reach(NamedTuple):
    """A layer's edges into the rows of a group."""

    sources: Index
    edges: Adjacency  # from those sources to those rows
    own: Index  # each row's place among the sources, if the layer reads it there


def grouped(waiting: list[Node], wanted: dict[Node, Index], has_returned: bool) -> list[Group]:
    """The groups that give the `wanted` rows, in the order in which to compute them.

    Until the model `has_returned`, what it can still ask for is stored, with all its rows.
    """
    asked: dict[Node, list[Index]] = {node: [index] for node, index in wanted.items()}
    readers: dict[Node, dict[Group, None]] = {}
    later: set[Node] = set()
    groups: list[Group] = []
    for node in reversed(waiting):
        if node.is_held():
            later.add(node)
        is_streamed = isinstance(node, Converted) and node not in wanted and not node.is_aliased
        if is_streamed or not (node in asked or node in readers):
            later.update(node.inputs if node in later else ())
            continue
        # A view that the model may yet write to must lie in the memory of its base.
        is_shared = node.is_aliased and not has_returned
        is_view = is_shared and all(each.is_aliased for each in node.inputs)
        is_whole = is_view or not (node.is_row_wise or isinstance(node, Conv))
        reading = list(readers.get(node, ()))
        if is_whole or is_shared or node in later or node in asked or len(reading) > 1:
            needs = [*asked.get(node, ()), *(each.index for each in reading)]
            index = None if is_whole or node in later else _union(needs, node.count)
            groups.append(group := Group(node, index, is_whole))
        else:
            (group,) = reading
        group.members.append(node)
        by_row = node.inputs
        if is_whole:
            by_row = []
            for each in node.inputs:
                asked.setdefault(each, []).append(None)
        elif isinstance(node, Conv):
            by_row, group.edges[node] = node.inputs[1:], _reach(node, group.index)
            asked.setdefault(node.inputs[0], []).append(group.edges[node].sources)
        for each in by_row:
            readers.setdefault(each, {})[group] = None
    for group in groups:
        group.is_kept = group.head in wanted or group.head in later or group.head.is_aliased
    return groups[::-1]


def _union(indices: list[Index], count: int) -> Index:
    given = [each for each in indices if each is not None]
    if len(given) < len(indices):
        return None
    rows = given[0] if len(given) == 1 else torch.cat(given).unique()
    return None if len(rows) == count else rows


def _reach(node: Conv, index: Index) -> _Reach:
    with node.mode.restored():  # type: ignore[union-attr]
        whole = node.weighted(node.edges.block(node.count))
    if index is None:
        return _Reach(None, whole, None)
    source, _, target = name = ("node", "to", "node") if _reads_own(node) else _RELATION
    sizes: Any = {source: whole.num_sources, target: node.count}
    nodes, (hop,) = neighborhoods({name: whole}, sizes, {target: index}, 1)
    return _Reach(nodes[source], hop.blocks[name], hop.own[target] if source == target else None)


def _reads_own(node: Conv) -> bool:
    """Whether the layer finds each target's own row among the sources."""
    is_own = type(node) is Conv and node.inputs[-1] is node.inputs[0]
    return is_own and fused(node.conv).averages_in_target()


class Runner:
    """Computes groups, and frees what they stored as soon as the last reader is done."""

    def __init__(self, groups: list[Group], room: Room, advance: Callable[[int], Any]) -> None:
        self.groups, self.room, self.advance = groups, room, advance
        self.stored: dict[Node, Stored] = {}

    def run(self) -> dict[Node, Stored]:
        """Returns the rows of the groups that are kept."""
        unread = Counter(node for group in self.groups for node in group.reads())
        kept = {group.head for group in self.groups if group.is_kept}
        for group in self.groups:
            group.head.sample()  # while it still has its inputs
            for node in group.members:
                check_unchanged(node)
            matrix = self._whole(group.head) if group.is_whole else self._in_chunks(group)
            self.stored[group.head] = Stored(matrix, group.index)
            for node in group.reads():
                unread[node] -= 1
                if not unread[node] and node not in kept:
                    self.stored.pop(node, None)
            for node in group.members:
                node.inputs, node.read, node.was_computed = [], [], True
            group.edges.clear()
            del matrix
        return {node: self.stored[node] for node in kept}

    def _source(self, node: Node) -> Stored:
        if node not in self.stored:
            x = (node if node.is_computed() else node.inputs[0]).whole()  # or it is `Converted`
            self.stored[node] = Stored(to_csr(x) if is_sparse(x) else x)
        return self.stored[node]

    def _as_sample(self, node: Node, x: Tensor) -> Tensor:
        """`x` from where it is stored, as the model would see it."""
        sample = node.sample()
        return x.to(sample.device, sample.dtype)

    def _whole(self, node: Node) -> Tensor:
        inputs = [Rows(self._as_sample(each, self._source(each).matrix)) for each in node.inputs]
        with node.mode.restored():  # type: ignore[union-attr]
            out = node.compute(node.count, inputs).value()
        self.advance(node.count)
        return out

    def _in_chunks(self, group: Group) -> Tensor:
        ranges, members = _ranges(group), group.members[::-1]
        terms: dict[Node, Term] = {}
        for node in members:
            if isinstance(node, Conv):
                with node.mode.restored():  # type: ignore[union-attr]
                    terms[node] = self._term(node, group, ranges)
        by_row = {node: node.inputs[1:] if node in terms else node.inputs for node in members}
        uses = Counter(each for inputs in by_row.values() for each in inputs)
        joined = {
            each
            for node, inputs in by_row.items()
            for each in inputs
            if each in by_row and uses[each] == 1 and node.joins(False) and node.mode == each.mode
        }
        out = None
        for number, part in enumerate(ranges):
            rows, count = part if group.index is None else group.index[part], part.stop - part.start
            values: dict[Node, Any] = {
                node: Rows(self._as_sample(node, self._source(node).take(rows)))
                for node in uses
                if node not in by_row
            }
            for node in members:
                inputs = [values[each] for each in by_row[node]]
                with node.mode.restored():  # type: ignore[union-attr]
                    if node in terms:
                        result = terms[node](number, inputs[0] if inputs else None)
                    else:
                        result = node.compute(count, inputs)
                    values[node] = result if node in joined else Rows(result.value())
            piece = values[group.head].matrix
            if out is None:
                out = self.room((group.count, *piece.shape[1:]), piece)
            out[part] = piece
            self.advance(count)
        assert out is not None
        return out

    def _term(self, node: Conv, group: Group, ranges: list[slice]) -> Term:
        stored, reach = self._source(node.inputs[0]), group.edges[node]
        if type(node) is not Conv:
            return lambda number, target: self._of_stock(node, group, ranges[number], target)
        like = next(node.conv.parameters())
        is_all = reach.sources is None or len(reach.sources) == stored.matrix.size(0)
        rows = Rows(stored.matrix, None if is_all else stored.places(reach.sources))  # type: ignore[arg-type]
        own = reach.own if _reads_own(node) else None

        def room(count: int, width: int, dtype: torch.dtype) -> Tensor:
            return self.room((count, width), like.new_empty(0, dtype=dtype))

        chunks = Chunks(ranges, own, BATCH_SIZE, room)
        source = Input(rows, None, like).near(BATCH_SIZE)
        relation = RelationInChunks(node.conv, source, reach.edges, chunks, _reads_own(node))
        return lambda number, target: relation.term(number, target and target.matrix.to(like.dtype))

    def _of_stock(self, node: Any, group: Group, part: slice, target: Rows | None) -> Pending:
        """One of PyG's other layers, on a block of just the chunk's edges."""
        whole, stored = node.edges.block(node.count), self._source(node.inputs[0])
        device = whole.col.device
        rows = torch.arange(part.start, part.stop, device=device)
        rowptr, entries = row_entries(
            whole.rowptr, rows if group.index is None else group.index[part]
        )
        col, x, sample = whole.col[entries], stored.matrix, node.inputs[0].sample()
        is_at_hand = (x.dtype, x.device, x.layout) == (sample.dtype, sample.device, torch.strided)
        if is_at_hand and not node.layer.projects_sources:
            col = stored.places(col).to(col.dtype)
        else:
            sources, edges = Adjacency(rowptr, col, whole.num_sources).compact()
            col, x = edges.col, self._as_sample(node.inputs[0], stored.take(sources))
        weight = None if whole.weight is None else whole.weight[entries]
        places = whole.places[entries] if isinstance(whole.places, Tensor) else entries
        block = Block(rowptr, col, x.size(0), weight, places, whole.total)
        return node.on_block(block, [Rows(x)] if target is None else [Rows(x), target])


def _ranges(group: Group) -> list[slice]:
    """Never none: an empty chunk still tells the output's width."""
    ends = {*range(BATCH_SIZE, group.count, BATCH_SIZE), group.count}
    for node, reach in group.edges.items():
        if type(node) is not Conv and reach.edges.num_edges > _MOST_EDGES:
            rowptr = reach.edges.rowptr
            steps = torch.arange(_MOST_EDGES, reach.edges.num_edges, _MOST_EDGES).to(rowptr)
            ends.update(torch.searchsorted(rowptr, steps).tolist())
    return [slice(*pair) for pair in itertools.pairwise([0, *sorted(ends)])]
