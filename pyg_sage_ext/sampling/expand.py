"""The sampling core: grow a batch from its seeds, hop by hop.

Every mode runs here. A homogeneous graph has one node type and one relation, both named None.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from pyg_sage_ext.kernels.numba.memory import array
from pyg_sage_ext.kernels.numba.sampling.draws import (
    count_draws,
    draw_uniform,
    draw_weighted,
    drop_later,
    gather,
)
from pyg_sage_ext.ops.blocks import EdgeType, NodeType
from pyg_sage_ext.sampling.drawn import Drawn, Edges
from pyg_sage_ext.sampling.hidden import HiddenEdges
from pyg_sage_ext.sampling.keys import derive
from pyg_sage_ext.sampling.limits import check_batch
from pyg_sage_ext.sampling.relation import Relation
from pyg_sage_ext.sampling.rows import DisjointRows, SharedRows, extended
from pyg_sage_ext.sampling.topology import Topology

_NONE = np.empty(0, np.int64)


@dataclass(frozen=True)
class Plan:
    """How to draw. `fanouts` has `hops` numbers for each relation; -1 takes every edge."""

    fanouts: dict[EdgeType, list[int]]
    hops: int
    replace: bool = False
    disjoint: bool = False
    latest: bool = False  # of the edges that are early enough, the latest ones only
    induced: bool = False
    resample: bool = False  # every hop draws again for all nodes so far, not only the new ones


class _Edges:
    """One relation's edges in the batch so far."""

    def __init__(self) -> None:
        self.source = self.target = self.position = _NONE
        self.per_hop: list[int] = []

    def add_hop(self, size: int) -> tuple[NDArray, NDArray, NDArray]:
        """Room for the sources, targets and positions of `size` more edges."""
        known = len(self.source)
        check_batch(known + size)
        self.per_hop.append(size)
        self.source = extended(self.source, size)
        self.target = extended(self.target, size)
        self.position = extended(self.position, size)
        return self.source[known:], self.target[known:], self.position[known:]

    def finished(self) -> Edges:
        source, target, position = map(torch.from_numpy, (self.source, self.target, self.position))
        return Edges(source, target, position, self.per_hop)


def expand(
    topology: Topology,
    seeds: dict[NodeType, NDArray],
    seed_time: NDArray | None,
    plan: Plan,
    key: int,
    hidden: dict[EdgeType, HiddenEdges],
) -> Drawn:
    """Sample around checked `seeds`, as if the edges in `hidden` did not exist.

    `seed_time` runs over the seeds of all types, in order.
    """
    rows = _first_rows(topology, seeds, plan.disjoint)
    edges = {name: _Edges() for name in topology.relations}
    known = {kind: [len(rows[kind].nodes)] for kind in rows}

    for hop in range(plan.hops):
        for number, (name, relation) in enumerate(topology.relations.items()):
            first = 0 if plan.resample or hop == 0 else known[relation.target][-2]
            frontier = slice(first, known[relation.target][-1])
            fanout = plan.fanouts[name][hop]
            if fanout == 0 or frontier.start == frontier.stop:
                edges[name].per_hop.append(0)
                continue
            targets = rows[relation.target]
            start, degree = relation.spans(targets.nodes[frontier])
            if relation.time is not None:
                assert seed_time is not None
                limit = seed_time[targets.subgraph[frontier]]
                drop_later(array(relation.time), start, degree, limit)
            if name in hidden:
                start, degree = hidden[name].skip(start, degree)
            if plan.latest and relation.time is not None and fanout > 0:
                older = np.maximum(degree - fanout, 0)
                start, degree = start + older, degree - older
            hop_key = derive(key, hop * len(edges) + number)
            draw = (start, degree, first, fanout, plan.replace, hop_key)
            source, target = _draw(relation, hidden.get(name), edges[name], *draw)
            if plan.disjoint:
                rows[relation.source].renumber(source, targets.subgraph[target])
            else:
                rows[relation.source].renumber(source)
        for kind in rows:
            known[kind].append(len(rows[kind].nodes))

    if plan.induced:
        for name, relation in topology.relations.items():
            start, degree = relation.spans(rows[relation.target].nodes)
            within = rows[relation.source].edges_within(start, degree, relation.col.numpy())
            if name in hidden:
                within = within.compress(~np.isin(within[2], hidden[name].positions), axis=1)
            edges[name].source, edges[name].target, edges[name].position = within

    drawn = Drawn(
        nodes={kind: torch.from_numpy(rows[kind].nodes) for kind in rows},
        known=known,
        edges={name: edges[name].finished() for name in edges},
    )
    if plan.disjoint:
        drawn.subgraph = {kind: torch.from_numpy(rows[kind].subgraph) for kind in rows}
    else:
        # After an exception the slots are dirty, and are dropped by never getting here.
        topology.spare_slots.append({kind: rows[kind].release() for kind in rows})
    return drawn


def _first_rows(
    topology: Topology, seeds: dict[NodeType, NDArray], disjoint: bool
) -> dict[NodeType, Any]:
    kinds = topology.num_nodes
    if disjoint:
        firsts = dict(zip(seeds, np.cumsum([0, *map(len, seeds.values())]), strict=False))
        return {kind: DisjointRows(seeds.get(kind, _NONE), firsts.get(kind, 0)) for kind in kinds}
    slots = topology.borrow_slots()
    return {kind: SharedRows(seeds.get(kind, _NONE), slots[kind]) for kind in kinds}


def _draw(
    relation: Relation,
    hidden: HiddenEdges | None,
    edges: _Edges,
    start: NDArray,
    degree: NDArray,
    first: int,
    fanout: int,
    replace: bool,
    key: int,
) -> tuple[NDArray, NDArray]:
    """Add one hop to `edges`. Returns its sources, still as node ids, and its target rows."""
    replace = replace and fanout > 0
    pointers = np.empty(len(degree) + 1, np.int64)
    total, longest = count_draws(degree, fanout, replace, pointers)
    source, target, position = hop = edges.add_hop(total)
    draw = (degree, pointers, first, np.uint64(key), replace)
    col = relation.col.numpy()
    if relation.weight is None:
        draw_uniform((start, *draw), longest, col, hop)
        if hidden is None:
            return source, target
        hidden.restore(position)
    elif hidden is None:
        draw_weighted((start, *draw), longest, array(relation.weight), hop)
    else:
        packed = np.cumsum(degree) - degree  # the kernel reads each row's weights side by side
        kept = np.repeat(start - packed, degree) + np.arange(degree.sum())
        hidden.restore(kept)
        draw_weighted((packed, *draw), longest, array(relation.weight)[kept], hop)
        position[:] = kept[position]
    gather(col, position, source)
    return source, target
