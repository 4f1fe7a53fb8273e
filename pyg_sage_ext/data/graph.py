"""A graph's edges, and the parts of them that training is allowed to see."""

from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor
from torch_geometric.data import Data

from pyg_sage_ext.data.randomness import generator
from pyg_sage_ext.ops.adjacency import Adjacency
from pyg_sage_ext.ops.checks import check_edge_index, check_edge_weight
from pyg_sage_ext.sampling.limits import check_num_nodes, physical_memory

_TABLE_BYTES = 64  # for each entry of a neighbour table, while it is being made


@dataclass(frozen=True)
class Graph:
    """Checked edges. The methods return new graphs on the same nodes."""

    edge_index: Tensor
    edge_weight: Tensor | None
    num_nodes: int

    @staticmethod
    def of(data: Data) -> "Graph":
        if not isinstance(data, Data):
            raise TypeError(
                f"Expected one homogeneous torch_geometric Data, not {type(data).__name__}. "
                "For a data set, pass dataset[0]; for files, what read_graph returns."
            )
        if not isinstance(data.edge_index, Tensor):
            raise ValueError("The graph has no edge_index tensor. Give one of shape [2, edges].")
        edge_index = check_edge_index(data.edge_index)
        rows = next((v for v in (data.x, data.y) if isinstance(v, Tensor) and v.dim()), None)
        num_nodes = data.num_nodes if rows is None or "num_nodes" in data else rows.size(0)
        if not num_nodes:
            raise ValueError("The graph has no nodes.")
        check_num_nodes(num_nodes)
        graph = Graph(edge_index, _weights(data), num_nodes)
        _ = graph.adjacency  # Checks the indices, which everything else here then trusts.
        return graph

    @cached_property
    def adjacency(self) -> Adjacency:
        size = self.num_nodes
        return Adjacency.from_edge_index(self.edge_index, size, size, self.edge_weight)

    def degree(self) -> Tensor:
        """The number of edges into each node."""
        return self.adjacency.rowptr.diff()

    def to(self, device: torch.device) -> "Graph":
        weight = None if self.edge_weight is None else self.edge_weight.to(device)
        return Graph(self.edge_index.to(device), weight, self.num_nodes)

    def edges(self, which: Tensor) -> "Graph":
        """The edges that a mask or a list of positions selects."""
        weight = None if self.edge_weight is None else self.edge_weight[which]
        return Graph(self.edge_index[:, which], weight, self.num_nodes)

    def without_nodes(self, hidden: Tensor) -> "Graph":
        """Without any edge that touches a node of the mask `hidden`."""
        return self.edges(~hidden.to(self.edge_index.device)[self.edge_index].any(0))

    def hold_out(self, count: int, key: int) -> tuple["Graph", Tensor]:
        """The rest of the graph, and up to `count` random pairs [2, P] of distinct neighbours.

        The rest has no edge between the nodes of a pair: neither the reverse edge nor a repeat.
        """
        source, target = self.edge_index.cpu().long()
        pair = torch.minimum(source, target) * self.num_nodes + torch.maximum(source, target)
        draws = generator(key)
        chosen = torch.randint(len(pair), (count,), generator=draws)
        held = pair[chosen[source[chosen] != target[chosen]]].unique()
        rest = self.edges(~torch.isin(pair, held).to(self.edge_index.device))
        held = held[torch.randperm(len(held), generator=draws)]
        return rest, torch.stack([held // self.num_nodes, held % self.num_nodes])

    def neighbor_table(self, size: int, key: int) -> "Graph":
        """Exactly `size` edges into each node that has any: a random choice of a longer list, and
        draws with replacement from a shorter one."""
        degree = self.degree().cpu()[:, None]
        start, filled = degree.cumsum(0) - degree, degree.view(-1) > 0
        start, degree = start[filled], degree[filled]
        check_fits(
            len(degree) * size * _TABLE_BYTES,
            f"A table of {size} neighbours for {len(degree):,} nodes",
            "Set `neighbor_table` lower, or to 0.",
        )
        draws = generator(key)
        order = torch.randperm(self.edge_index.size(1), generator=draws)
        order = order[self.edge_index[1].cpu()[order].argsort(stable=True)]
        drawn = torch.randint(2**62, (len(degree), size), generator=draws) % degree
        offset = torch.where(degree >= size, torch.arange(size), drawn)
        return self.edges(order[(start + offset).view(-1)].to(self.edge_index.device))


def check_fits(size: int, what: str, advice: str) -> None:
    """Refuses at once what the system would only kill later, without a word."""
    if size > physical_memory():
        raise MemoryError(
            f"{what} needs {size / 2**30:,.0f} GiB of memory, but this machine has "
            f"{physical_memory() / 2**30:,.0f}. {advice}"
        )


def _weights(data: Data) -> Tensor | None:
    weight = data.edge_weight
    if weight is None:
        return None
    if not isinstance(weight, Tensor):
        raise TypeError(f"edge_weight must be a tensor, not {type(weight).__name__}.")
    check_edge_weight(weight, data.edge_index)
    weight = weight.detach().float().reshape(-1)
    if len(bad := (~weight.isfinite()).nonzero()):
        edge = int(bad[0])
        raise ValueError(f"edge_weight[{edge}] is {float(weight[edge])}, but must be finite.")
    return weight
