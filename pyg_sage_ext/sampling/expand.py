"""The sampling core: grow a batch from its seeds, hop by hop.

Every mode runs here. A homogeneous graph has one node type and one relation, both named None.
"""

from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch_geometric.sampler import HeteroSamplerOutput

from pyg_sage_ext.kernels.numba.sampling.draws import (
    count_draws,
    draw_uniform,
    draw_weighted,
    drop_later,
    gather,
)
from pyg_sage_ext.sampling.keys import derive
from pyg_sage_ext.sampling.limits import check_batch
from pyg_sage_ext.sampling.relation import Relation
from pyg_sage_ext.sampling.rows import DisjointRows, SharedRows, extended
from pyg_sage_ext.sampling.topology import Graph

_NONE = np.empty(0, np.int64)


@dataclass(frozen=True)
class Plan:
    """How to draw. `fanouts` has `hops` numbers for each relation; -1 takes every edge."""

    fanouts: dict[Any, list[int]]
    hops: int
    replace: bool
    disjoint: bool
    latest: bool  # of the edges that are early enough, the latest ones only
    induced: bool
    resample: bool  # every hop draws again for all nodes so far, not only for the new ones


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


def expand(
    graph: Graph, seeds: dict[Any, NDArray], seed_time: NDArray | None, plan: Plan, key: int
) -> HeteroSamplerOutput:
    """Sample around checked `seeds`. `seed_time` runs over the seeds of all types, in order."""
    rows = _first_rows(graph, seeds, plan.disjoint)
    edges = {name: _Edges() for name in graph.relations}
    ends = {kind: [0, len(rows[kind].nodes)] for kind in rows}  # of the rows that each hop added

    for hop in range(plan.hops):
        for number, (name, relation) in enumerate(graph.relations.items()):
            first = 0 if plan.resample else ends[relation.target][-2]
            frontier = slice(first, ends[relation.target][-1])
            fanout = plan.fanouts[name][hop]
            if fanout == 0 or frontier.start == frontier.stop:
                edges[name].per_hop.append(0)
                continue
            targets = rows[relation.target]
            start, degree = relation.spans(targets.nodes[frontier])
            if relation.time is not None:
                assert seed_time is not None
                limit = seed_time[targets.subgraph[frontier]]
                drop_later(relation.time.numpy(), start, degree, limit)
                if plan.latest and fanout > 0:
                    earlier = np.maximum(degree - fanout, 0)
                    start, degree = start + earlier, degree - earlier
            hop_key = derive(key, hop * len(edges) + number)
            source, target = _draw(
                relation, start, degree, first, fanout, plan.replace, hop_key, edges[name]
            )
            if plan.disjoint:
                rows[relation.source].renumber(source, targets.subgraph[target])
            else:
                rows[relation.source].renumber(source)
        for kind in rows:
            ends[kind].append(len(rows[kind].nodes))

    if plan.induced:
        for name, relation in graph.relations.items():
            start, degree = relation.spans(rows[relation.target].nodes)
            within = rows[relation.source].edges_within(start, degree, relation.col.numpy())
            edges[name].source, edges[name].target, edges[name].position = within

    out = HeteroSamplerOutput(
        node={kind: torch.from_numpy(rows[kind].nodes) for kind in rows},
        row={name: torch.from_numpy(edges[name].source) for name in edges},
        col={name: torch.from_numpy(edges[name].target) for name in edges},
        edge={name: torch.from_numpy(edges[name].position) for name in edges},
    )
    if not plan.induced:  # induced edges belong to no hop
        out.num_sampled_nodes = {kind: [b - a for a, b in pairwise(ends[kind])] for kind in rows}
        out.num_sampled_edges = {name: edges[name].per_hop for name in edges}
    if plan.disjoint:
        out.batch = {kind: torch.from_numpy(rows[kind].subgraph) for kind in rows}
    else:
        # After an exception the slots are dirty, and are dropped by never getting here.
        graph.spare_slots.append({kind: rows[kind].release() for kind in rows})
    return out


def _first_rows(graph: Graph, seeds: dict[Any, NDArray], disjoint: bool) -> dict[Any, Any]:
    if disjoint:
        firsts = dict(zip(seeds, np.cumsum([0, *map(len, seeds.values())]), strict=False))
        return {k: DisjointRows(seeds.get(k, _NONE), firsts.get(k, 0)) for k in graph.num_nodes}
    slots = graph.borrow_slots()
    return {kind: SharedRows(seeds.get(kind, _NONE), slots[kind]) for kind in graph.num_nodes}


def _draw(
    relation: Relation,
    start: NDArray,
    degree: NDArray,
    first: int,
    fanout: int,
    replace: bool,
    key: int,
    edges: _Edges,
) -> tuple[NDArray, NDArray]:
    """Add one hop to `edges`. Returns its sources, still as node ids, and its target rows."""
    replace = replace and fanout > 0
    count = np.empty_like(degree)
    total, longest = count_draws(degree, fanout, replace, count)
    source, target, position = edges.add_hop(total)
    draw = (start, degree, count, first, np.uint64(key), replace)
    col = relation.col.numpy()
    if relation.weight is None:
        draw_uniform(*draw, col, np.zeros(longest, np.bool_), source, target, position)
    else:
        draw_weighted(*draw, relation.weight.numpy(), np.empty(2 * longest), target, position)
        gather(col, position, source)
    return source, target
