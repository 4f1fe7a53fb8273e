"""What a sampler drew, on the host or on a device, and the blocks that follow from it."""

from dataclasses import dataclass
from itertools import accumulate
from typing import NamedTuple

from torch import Tensor

from pyg_sage_ext.kernels.interface import index_dtype
from pyg_sage_ext.ops.backend import index_backend, kernels
from pyg_sage_ext.ops.blocks import Block, EdgeType, MiniBatch, NodeType, ends


class Edges(NamedTuple):
    """One relation's edges, hop after hop. Within a hop they are in order of their targets."""

    source: Tensor  # rows of the batch, as is `target`
    target: Tensor
    position: Tensor  # each edge's place in the topology
    per_hop: list[int]


@dataclass
class Drawn:
    """A batch's rows are its seeds as given, then the other nodes as they were first reached."""

    nodes: dict[NodeType, Tensor]  # each row's node in the whole graph
    known: dict[NodeType, list[int]]  # the number of rows before the first hop, and after each
    edges: dict[EdgeType, Edges]
    subgraph: dict[NodeType, Tensor] | None = None  # each row's seed, in a disjoint batch

    def minibatch(
        self,
        seed_types: list[NodeType],
        weights: dict[EdgeType, Tensor],
        resample: bool,
        attrs: dict[EdgeType, Tensor] | None = None,
    ) -> MiniBatch:
        """One layer per hop. The messages' `weights` and the features `attrs` follow `edges`.

        A layer reads all hops up to its own, or with `resample` its own alone.
        """
        hops = len(next(iter(self.known.values()))) - 1
        sizes, blocks = [{kind: self.known[kind][0] for kind in seed_types}], []
        whole: dict[EdgeType, Block] = {}
        for hop in range(hops):
            names = [name for name in self.edges if ends(name)[1] in sizes[-1]]
            layer = {}
            for name in names:
                values = weights.get(name), (attrs or {}).get(name)
                if resample:
                    layer[name] = self._block(name, hop, hop, *values)
                    continue
                if name not in whole:
                    whole[name] = self._block(name, 0, hops - 1, *values)
                layer[name] = self._up_to(whole[name], name, hop)
            kinds = [*sizes[-1], *(ends(name)[0] for name in names)]
            sizes.append({kind: self.known[kind][hop + 1] for kind in kinds})
            blocks.append(layer)
        return MiniBatch({kind: self.nodes[kind] for kind in sizes[-1]}, blocks[::-1], sizes[::-1])

    def _block(
        self, name: EdgeType, first: int, last: int, weight: Tensor | None, attr: Tensor | None
    ) -> Block:
        """The edges of the hops `first` to `last`, which are in order of their targets."""
        (source, target), edges = ends(name), self.edges[name]
        starts = [0, *accumulate(edges.per_hop)]
        part = slice(starts[first], starts[last + 1])
        num_sources, num_targets = self.known[source][last + 1], self.known[target][last]
        dtype = index_dtype(num_sources, num_targets, starts[-1])
        rowptr, col, _ = kernels(index_backend(edges.source.device)).compress(
            edges.source[part], edges.target[part], num_targets, dtype, False, True
        )
        block = Block(rowptr, col, num_sources, None if weight is None else weight[part])
        return block if attr is None else block.with_edge_attr(attr[part])

    def _up_to(self, whole: Block, name: EdgeType, hop: int) -> Block:
        source, target = ends(name)
        size = sum(self.edges[name].per_hop[: hop + 1])
        return whole.first(self.known[target][hop], size, self.known[source][hop + 1])
