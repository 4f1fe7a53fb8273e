"""Which links train, validate and test, and what each of these parts may see of the graph."""

from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from pyg_sage_ext.graph.examples import PARTS, Examples
from pyg_sage_ext.graph.graph import EdgeTable, Graph, of_type
from pyg_sage_ext.graph.links import mirrors, negative_name, pair_keys
from pyg_sage_ext.graph.randomness import generator
from pyg_sage_ext.graph.revealing import Revealing
from pyg_sage_ext.ops.blocks import EdgeType, ends

TRAIN, VAL, TEST = range(3)
_UNUSED = -1  # a row that the user's split puts in no part, which only carries messages
_HELD_OUT = 0.1  # for validation, and as much again for the test


class Visible(NamedTuple):
    """What a part's links may see."""

    graph: Graph
    of_targets: Graph  # which all sources share, so it ends before the first held-out link
    cuts: Tensor | None = None  # where sources differ, the time that each one's view ends before


class LinkSplit:
    """The links of `relation` as examples, each in a part.

    A link is a pair at its first time or, with `repeats`, at each of its times.

    Attributes:
        graph: The given one, where a link's copy without a time has got the link's.
        examples: The links, in both directions if they are undirected. They have times if these
            put the sources' links in an order.
        by: How they were split: "given", "time", "latest" (of each source) or "random".
        repeated: The share of the relation's rows that repeat a pair at a later time.
    """

    def __init__(
        self, graph: Graph, relation: EdgeType, key: int, repeats: bool, one_cut: bool
    ) -> None:
        self.relation, self.revealing = relation, Revealing(graph, relation)
        turned = mirrors(graph, relation)
        self.undirected = relation in turned
        self.graph = graph = _with_times_in(graph, relation, turned)
        table = graph.edges[relation]
        if repeats and table.time is None:
            raise ValueError(
                f"`repeats` needs the times of the links{of_type(relation)}, since a repeat is a "
                "pair at a later time. Name their column with `time_column`, or drop `repeats`."
            )
        pairs, given = table.index.cpu().long(), _given_parts(table)
        rows = (pairs[0] != pairs[1]) | (len(set(ends(relation))) == 2)
        if not rows.any():
            raise ValueError(
                f"The graph has no link{of_type(relation)} between two different nodes."
            )
        pairs = pairs[:, rows].sort(0).values if self.undirected else pairs[:, rows]
        time = graph.edge_times(relation)[rows]
        if table.time is None and not one_cut:
            time.fill_(-torch.inf)
        link, first, self.repeated = _links(pair_keys(graph, relation, pairs), time, repeats)
        links, when = pairs[:, first], time[first]
        is_ordered = _is_ordered(links[0] * (not self.undirected), when)

        draws = generator(key)
        if one_cut:
            if given is not None:
                raise ValueError("The links have a split, so `split_by` is one too many. Drop one.")
            parts, self.by = _by_time(when), "time"
        elif given is None:
            parts = self._latest(links, when if is_ordered else None, draws)
            self.by = "latest" if is_ordered else "random"
        else:
            # A pair that is listed in two parts at once belongs to the later part.
            firsts = torch.where(time == when[link], given[rows], _UNUSED)
            parts = firsts.new_full(when.shape, _UNUSED).scatter_reduce_(0, link, firsts, "amax")
            if table.labels is not None and "val" not in table.labels.split:
                train = (parts == TRAIN).nonzero().view(-1)
                latest = self._latest(links[:, train], when[train] if is_ordered else None, draws)
                parts[train[latest == TEST]] = VAL
            self.by = "given"
        self._dated = is_ordered or one_cut
        row_parts = parts[link] if given is None else parts[link].maximum(given[rows])
        self._rows = [(pairs, time, row_parts)]
        negatives = graph.edges.get(name := negative_name(relation))
        if negatives is not None and (theirs := _given_parts(negatives)) is not None:
            self._rows.append((negatives.index.cpu().long(), graph.edge_times(name), theirs))

        if self.undirected:
            links, when, parts = (
                torch.cat([links, links.flip(0)], 1),
                when.repeat(2),
                parts.repeat(2),
            )
        split = {part: parts == code for code, part in enumerate(PARTS)}
        self._parts = parts
        self.examples = Examples(
            ends(relation)[0],
            links.T,
            torch.ones_like(parts),
            split=split,
            time=when if is_ordered else None,
        )

    def before(self, part: int) -> Tensor:
        """The links [2, L] of all earlier parts."""
        return self.examples.nodes[self._parts < part].T

    def visible(self, part: int) -> tuple[Graph, Visible]:
        """The graph without the rows of `part` and later, and what those may see of that."""
        pairs, time, parts = (torch.cat(each, -1) for each in zip(*self._rows, strict=True))
        held = parts >= part
        if not held.any():
            return self.graph, Visible(self.graph, self.graph)
        graph = self.revealing.without(
            self.graph, pairs[:, held], time[held] if self._dated else None
        )
        held &= time.isfinite()
        if not (self._dated and held.any()):
            return graph, Visible(graph, graph)
        start = float(time[held].min())
        if not (time[~held & (parts >= TRAIN)] >= start).any() or self.by == "time":
            graph = graph.before(start)
            return graph, Visible(graph, graph)
        kind = ends(self.relation)[0]
        cuts = torch.full((graph.num_nodes[kind],), torch.inf, dtype=torch.float64)
        for end in range(1 + self.undirected):
            cuts.scatter_reduce_(0, pairs[end, held], time[held], "amin")
        kept = {
            name: graph.edge_times(name) < cuts[edges.index[int(ends(name)[1] == kind)].cpu()]
            for name, edges in graph.edges.items()
            if kind in ends(name)  # Within that type, an edge is seen by the end that it leads to.
        }
        return graph, Visible(graph.keeping(kept), graph.before(start), cuts)

    def _latest(self, links: Tensor, time: Tensor | None, draws: torch.Generator) -> Tensor:
        """Each source's latest links are held out, or random ones. An undirected link has no
        source, so there they are the latest of all."""
        if self.undirected and time is not None and len(time.unique()) > 2:
            return _by_time(time)
        order = torch.randperm(links.size(1), generator=draws)
        if time is not None:
            order = order[time[order].argsort(stable=True)]
        owner, by_owner = (links[0, order] * (not self.undirected)).sort(stable=True)
        order, counts = order[by_owner], torch.bincount(owner)
        # Links of one instant, such as a basket, stay together: none of them is earlier.
        instant = torch.arange(len(owner)) if time is None else _runs(owner, time[order])
        sizes = torch.bincount(instant)
        later, size = counts.cumsum(0)[owner] - sizes.cumsum(0)[instant], sizes[instant]
        # A random offset rounds each source's tenth up or down, so short lists give a share too.
        offset = torch.rand(len(counts), generator=draws, dtype=torch.float64)
        share = (later + offset[owner] * size) / counts[owner]
        share[later + size == counts[owner]] = 1  # A source keeps its first links, to be known by.
        parts = (share < _HELD_OUT).long() + (share < 2 * _HELD_OUT)
        return torch.empty_like(parts).index_copy_(0, order, parts)


def _given_parts(edges: EdgeTable) -> Tensor | None:
    if edges.labels is None or not (masks := edges.labels.split):
        return None
    parts = torch.full((len(edges.labels),), _UNUSED if "train" in masks else TRAIN)
    for part, mask in masks.items():
        parts[mask] = PARTS.index(part)
    return parts


def _links(keys: Tensor, time: Tensor, repeats: bool) -> tuple[Tensor, Tensor, float]:
    """Each row's link, each link's first row, and the share of later repeats among the rows."""
    order = time.argsort(stable=True)
    order = order[keys[order].argsort(stable=True)]
    pairs, events = _runs(keys[order]), _runs(keys[order], time[order])
    link = events if repeats else pairs
    first = order[link.diff(prepend=link.new_full((1,), -1)) > 0]
    repeated = 1 - (int(pairs[-1]) + 1) / (int(events[-1]) + 1)
    return torch.empty_like(link).index_copy_(0, order, link), first, repeated


def _runs(*columns: Tensor) -> Tensor:
    """Numbers the runs of equal rows."""
    changes = torch.stack([each[1:] != each[:-1] for each in columns]).any(0)
    return torch.cat([changes.new_zeros(1), changes]).cumsum(0)[: len(columns[0])]


def _is_ordered(sources: Tensor, time: Tensor) -> bool:
    """False where nearly every source has all its links at one time, such as that of an import. A
    link would then have nothing earlier to be predicted from."""
    first = time.new_full((int(sources.max()) + 1,), torch.inf)
    first.scatter_reduce_(0, sources, time, "amin")
    later = int((time > first[sources]).sum())
    return later > _HELD_OUT * (len(sources) - len(sources.unique()))


def _by_time(time: Tensor) -> Tensor:
    """The parts of one cut for all, as near to a tenth each as equal times allow."""
    values, counts = time.unique(return_counts=True)
    if len(values) < 3:
        raise ValueError(
            "`split_by` needs three different times among the links, one for each part, but they "
            f"have {int(values.isfinite().sum())}. Name the column of the links' times."
        )
    rest = counts.flip(0).cumsum(0).flip(0) / len(time)
    test = 2 + int((rest[2:] - _HELD_OUT).abs().argmin())
    val = 1 + int((rest[1:test] - rest[test] - _HELD_OUT).abs().argmin())
    return (time >= values[val]).long() + (time >= values[test])


def _with_times_in(graph: Graph, relation: EdgeType, turned: list[EdgeType]) -> Graph:
    """`graph`, where each edge of a mirror without times has the first time of its pair."""
    table, edges = graph.edges[relation], dict(graph.edges)
    for name in turned:
        if table.time is not None and edges[name].time is None:
            keys, link = pair_keys(graph, relation, table.index).unique(return_inverse=True)
            first = table.time.new_empty(len(keys))
            first.scatter_reduce_(0, link, table.time, "amin", include_self=False)
            places = torch.searchsorted(keys, pair_keys(graph, relation, edges[name].index.flip(0)))
            edges[name] = replace(edges[name], time=first[places])
    return replace(graph, edges=edges)
