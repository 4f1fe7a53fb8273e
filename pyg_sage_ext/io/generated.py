"""A built-in graph, so that a first model trains with no download."""

import torch
from torch_geometric.data import Data
from torch_geometric.utils import remove_self_loops, to_undirected

_DEGREE = 16
_SHARE_INSIDE_COMMUNITY = 0.7
_DISTANCE_OF_CENTRES = 1.4  # From the origin, in units of the noise.


def generated_graph(
    num_nodes: int = 5000, *, num_classes: int = 6, num_features: int = 32, seed: int = 0
) -> Data:
    """A graph of communities, in which a node's class is its community.

    A node's own features are too noisy to tell its class; the mean over its neighbours is not. So
    a model must use the edges to score well. The global random state is not touched.
    """
    generator = torch.Generator().manual_seed(seed)
    y = torch.arange(num_nodes) % num_classes
    centres = torch.randn(num_classes, num_features, generator=generator)
    centres *= _DISTANCE_OF_CENTRES / centres.norm(dim=1, keepdim=True)
    x = centres[y] + torch.randn(num_nodes, num_features, generator=generator)

    source, anywhere = torch.randint(num_nodes, (2, num_nodes * _DEGREE // 2), generator=generator)
    same_class = anywhere - y[anywhere] + y[source]
    inside = torch.rand(len(source), generator=generator) < _SHARE_INSIDE_COMMUNITY
    target = torch.where(inside & (same_class < num_nodes), same_class, anywhere)
    edge_index, _ = remove_self_loops(torch.stack([source, target]))
    return Data(x=x, edge_index=to_undirected(edge_index, num_nodes=num_nodes), y=y)
