"""A user's graph with its edges checked, and the parts of it that training is allowed to see.

Everything is keyed by node type or edge type. A homogeneous graph has the one key None.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor
from torch_geometric.data import Data, HeteroData

from pyg_sage_ext.graph.memory import check_fits
from pyg_sage_ext.graph.randomness import generator
from pyg_sage_ext.ops.backend import index_backend
from pyg_sage_ext.ops.blocks import EdgeType, NodeType, ends
from pyg_sage_ext.ops.checks import check_edge_index, check_edge_weight, check_ends
from pyg_sage_ext.sampling.limits import check_num_nodes
from pyg_sage_ext.sampling.topology import Topology

AnyData: TypeAlias = Data | HeteroData
Store = Any  # What holds one type's attributes: a Data, or one storage of a HeteroData.

_TABLE_BYTES = 64  # for each entry of a neighbour table, while it is being made


def store_of(data: AnyData, kind: NodeType | EdgeType) -> Store:
    """Indexing a HeteroData by a type that it lacks would add that type to the user's graph."""
    if kind is None:
        return data
    return data[kind] if kind in (*data.node_types, *data.edge_types) else Data()


def of_type(kind: NodeType | EdgeType) -> str:
    """Words that name a type in a message, and none for a homogeneous graph."""
    return "" if kind is None else f" of {kind!r}"


class Edges(NamedTuple):
    """One relation's edges [2, E], and the weights [E] of their messages."""

    index: Tensor  # type: ignore[assignment]
    weight: Tensor | None = None

    def take(self, which: Tensor) -> "Edges":
        """Those that a mask or a list of positions selects."""
        which = which.to(self.index.device)
        return Edges(self.index[:, which], None if self.weight is None else self.weight[which])


@dataclass(frozen=True, eq=False)
class Graph:
    """Checked edges. The methods return new graphs on the same nodes."""

    num_nodes: dict[NodeType, int]
    edges: dict[EdgeType, Edges]

    @staticmethod
    def of(data: AnyData) -> "Graph":
        """A relation between two types gets a reverse, unless it is directed or has one."""
        if not isinstance(data, Data | HeteroData):
            raise TypeError(
                f"Expected one torch_geometric Data or HeteroData, not {type(data).__name__}. "
                "For a data set, pass dataset[0]; for files, what read_graph returns."
            )
        typed = isinstance(data, HeteroData)
        given = {name: _edges(data, name) for name in (data.edge_types if typed else [None])}
        if not given:
            raise ValueError("The graph has no edge type. Give data[source, name, target] edges.")
        types = dict.fromkeys([*(data.node_types if typed else ()), *sum(map(ends, given), ())])
        num_nodes = {kind: _count_nodes(data, kind, given) for kind in types}
        if not any(num_nodes.values()):
            raise ValueError("The graph has no nodes.")
        edges, linked = dict(given), set(map(ends, given))
        for name, (index, weight) in given.items():
            _check_ends(index, name, num_nodes)
            directed = any(getattr(each, "directed", 0) for each in (store_of(data, name), data))
            if name is not None and not directed and ends(name)[::-1] not in linked:
                edges[name[2], f"rev_{name[1]}", name[0]] = Edges(index.flip(0), weight)
        return Graph(num_nodes, edges)

    @property
    def device(self) -> torch.device:
        return next(iter(self.edges.values())).index.device

    def topology(self, units: Mapping[EdgeType, float | None]) -> Topology:
        """The edges compressed, with each relation's weights divided by its unit."""
        weights = {
            name: edges.weight if units[name] == 1 else edges.weight / (units[name] or 1)
            for name, edges in self.edges.items()
            if edges.weight is not None
        }
        index = {name: edges.index for name, edges in self.edges.items()}
        return Topology.from_edges(index, self.num_nodes, weights)

    def degree(self, node_type: NodeType = None, outgoing: bool = False) -> Tensor:
        """The number of edges into each node, or out of it, over all relations."""
        size, end = self.num_nodes[node_type], int(not outgoing)
        total = torch.zeros(size, dtype=torch.int64, device=self.device)
        for name, edges in self.edges.items():
            if ends(name)[end] == node_type:
                total += torch.bincount(edges.index[end], minlength=size)
        return total

    def keeping(self, which: Mapping[EdgeType, Tensor]) -> "Graph":
        """With only some edges of the relations in `which`, by mask or by position."""
        taken = {name: self.edges[name].take(some) for name, some in which.items()}
        return Graph(self.num_nodes, self.edges | taken)

    def without_nodes(self, node_type: NodeType, hidden: Tensor) -> "Graph":
        """Without any edge that touches a node of the mask `hidden`."""
        hidden, kept = hidden.to(self.device), {}
        for name, edges in self.edges.items():
            if sides := [side for side, kind in enumerate(ends(name)) if kind == node_type]:
                kept[name] = ~hidden[edges.index[sides[0] : sides[-1] + 1]].any(0)
        return self.keeping(kept)

    def neighbor_table(self, size: int, key: int) -> "Graph":
        """Exactly `size` edges of each relation into each node that has any: a random choice of a
        longer list, and draws with replacement from a shorter one."""
        draws = generator(key)
        return self.keeping(
            {name: _table(edges.index[1].cpu(), size, draws) for name, edges in self.edges.items()}
        )


def _table(target: Tensor, size: int, draws: torch.Generator) -> Tensor:
    degree = torch.bincount(target)[:, None]
    start, filled = degree.cumsum(0) - degree, degree.view(-1) > 0
    start, degree = start[filled], degree[filled]
    check_fits(
        len(degree) * size * _TABLE_BYTES,
        f"A table of {size} neighbours for {len(degree):,} nodes",
        "Set `neighbor_table` lower, or to 0.",
    )
    order = torch.randperm(len(target), generator=draws)
    order = order[target[order].argsort(stable=True)]
    drawn = torch.randint(2**62, (len(degree), size), generator=draws) % degree
    return order[(start + torch.where(degree >= size, torch.arange(size), drawn)).view(-1)]


def _edges(data: AnyData, name: EdgeType) -> Edges:
    store = store_of(data, name)
    index, weight = getattr(store, "edge_index", None), getattr(store, "edge_weight", None)
    if not isinstance(index, Tensor):
        raise ValueError(
            f"The graph has no edge_index tensor{of_type(name)}. Give one of shape [2, edges]."
        )
    index = check_edge_index(index)
    if weight is None:
        return Edges(index)
    if not isinstance(weight, Tensor):
        raise TypeError(f"edge_weight must be a tensor, not {type(weight).__name__}.")
    check_edge_weight(weight, index)
    weight = weight.detach().float().reshape(-1)
    if len(bad := (~weight.isfinite()).nonzero()):
        edge = int(bad[0])
        raise ValueError(
            f"edge_weight[{edge}]{of_type(name)} is {float(weight[edge])}, but must be finite."
        )
    return Edges(index, weight)


def _count_nodes(data: AnyData, kind: NodeType, edges: dict[EdgeType, Edges]) -> int:
    """What the graph says, or else the rows of its attributes, or else the highest id plus one."""
    store = store_of(data, kind)
    rows = [getattr(store, name, None) for name in ("x", "y")]
    sizes = [len(value) for value in rows if isinstance(value, Tensor) and value.dim()]
    sizes += [len(store["node_ids"])] if "node_ids" in store else []
    if "num_nodes" in store:
        count = int(store["num_nodes"])
    elif sizes:
        count = sizes[0]
    elif kind is None:
        count = data.num_nodes
    else:
        sides = [edges[name].index[i] for name in edges for i in (0, 1) if ends(name)[i] == kind]
        count = max((int(side.max()) + 1 for side in sides if len(side)), default=0)
    check_num_nodes(count)
    return count


def _check_ends(index: Tensor, name: EdgeType, num_nodes: dict[NodeType, int]) -> None:
    source, target = index.contiguous()
    sources, targets = (num_nodes[kind] for kind in ends(name))
    try:
        check_ends(source, target, sources, targets, False, index_backend(index.device))
    except IndexError as error:
        if name is None:
            raise
        raise IndexError(f"In the edges{of_type(name)}: {error}") from None
