"""Before format 3, the reader kept a repeated edge once, at the earliest of its times."""

import numpy as np
import torch

from pyg_sage_ext.graph.graph import Graph
from pyg_sage_ext.ops.blocks import ends


def merged_repeats(graph: Graph) -> Graph:
    """A graph that was read from files, as a model of that time knows them."""
    kept = {}
    for name, edges in graph.edges.items():
        if (
            edges.time is not None
            and "time_column" in graph.edges[edges.reverse_of or name].summary
        ):
            source, target = edges.index.cpu().long()
            keys = (source * graph.num_nodes[ends(name)[1]] + target).numpy()
            order = np.lexsort([edges.time.numpy(), keys])
            kept[name] = torch.from_numpy(np.sort(order[np.diff(keys[order], prepend=-1) > 0]))
    return graph.keeping(kept)
