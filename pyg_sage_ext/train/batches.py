"""Sampled batches of one view of a graph."""

import torch
from torch import Tensor
from torch_geometric.data import Data

from pyg_sage_ext.data.randomness import subkey
from pyg_sage_ext.loader.neighbor_loader import NeighborLoader
from pyg_sage_ext.model.network import Network, View


class Batches:
    """`x` is the matrix that the model reads in place, or None if the batches carry their rows."""

    def __init__(self, view: View, network: Network) -> None:
        self.features, self.settings = view.features, network.settings
        self.x = view.features.in_place(network.device)
        graph, settings = view.graph, network.settings
        if settings.neighbor_table:
            graph = graph.neighbor_table(settings.neighbor_table, subkey(settings.seed, "table"))
        edges = {"edge_index": graph.edge_index, "edge_weight": graph.edge_weight}
        self._loader = NeighborLoader(
            Data(**edges, num_nodes=graph.num_nodes),
            list(settings.num_neighbors),
            # The paper's draws have a fixed size; a table has done that filling already.
            replace=settings.resample and not settings.neighbor_table,
            resample=settings.resample,
        )

    def draw(self, seeds: Tensor, key: int) -> Data:
        batch = self._loader._batch(seeds, key)
        if self.x is None:
            batch.x = self.features.rows(batch.n_id)
        return batch

    @torch.no_grad()
    def outputs(self, network: Network, nodes: Tensor) -> Tensor:
        """The outputs of `nodes` on the CPU, each from one sample, which is the same every time."""
        batches = (
            self.draw(seeds, subkey(self.settings.seed, "scores", number))
            for number, seeds in enumerate(nodes.split(self.settings.batch_size))
        )
        return torch.cat([network(batch.to(network.device), self.x).cpu() for batch in batches])
