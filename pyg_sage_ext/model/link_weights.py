"""The first weights of a link model, which make it a plain collaborative filter.

A target starts as its own row, and a source as the mean of its targets' rows. From random weights
the two would first have to be aligned, and a small log is memorised before that happens.
"""

from typing import Any

import torch
from torch import Tensor

from pyg_sage_ext.graph.graph import Graph
from pyg_sage_ext.graph.links import mirrors, negative_name
from pyg_sage_ext.model.network import Network
from pyg_sage_ext.ops.blocks import EdgeType, NodeType, ends
from pyg_sage_ext.sampling.hidden import reverse_name
from pyg_sage_ext.tasks.linker import Linker

# A cosine ignores the scale, but Adam's steps do not: large matrices change slowly beside the rows.
_GAIN = 8.0
_OTHERS = 0.3  # what any further relation counts at first, beside the links


@torch.no_grad()
def start_as_filter(network: Network, head: Linker, graph: Graph) -> None:
    """For layers of the mean variant, with no activation between them."""
    stages, negatives = network.model._sage_stack().stages, negative_name(head.relation)
    shares: dict[EdgeType, float] = {negatives: 0, reverse_name(negatives): 0}
    shares |= dict.fromkeys(mirrors(graph, head.relation)[:1], 1)
    for depth, stage in enumerate(stages):

        def start(weight: Tensor, kind: NodeType, share: float, depth: int = depth) -> None:
            weight.zero_()
            has_rows = depth > 0 or network.schema.nodes[kind].has_table
            weight.diagonal().fill_(_GAIN * share * has_rows)

        convs: dict[EdgeType, Any] = stage.convs
        for name, conv in convs.items():
            (source, target), own, neighbors = ends(name), conv.lin_r.weight, conv.lin_l.weight
            start(own, target, 1 / len(stage.into(target)))
            start(neighbors, source, shares.get(name, _OTHERS))
            if head.directed and stage is stages[-1]:
                # The sources' half reads the half that the neighbours have as targets.
                rows = neighbors[len(own) // 2 :].clone() * (shares.get(name, 0) > 0)
                neighbors.zero_()[: len(rows)] = rows
                own[: len(own) // 2] = 0
