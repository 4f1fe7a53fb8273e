"""Where a graph's edges and features lie while a network works on them."""

from dataclasses import dataclass

import torch

from pyg_sage_ext.model.network import Network, View

_BYTES_PER_EDGE = 48
_BYTES_PER_CELL = 20  # of a sparse matrix


@dataclass(frozen=True)
class Placement:
    """`device` takes the edges and the features. None leaves them where they are."""

    device: torch.device | None

    @staticmethod
    def of(view: View, network: Network, on_disk: bool) -> "Placement":
        """The GPU if the graph fits there, which saves copying each batch. Half the free memory is
        left for the steps."""
        device = network.device
        if device.type != "cuda" or on_disk:
            return Placement(None)
        fits = 2 * _bytes_needed(view, network) < torch.cuda.mem_get_info(device)[0]
        return Placement(device if fits else None)

    def apply(self, view: View) -> View:
        if self.device is None:
            return view
        features = {kind: each.to(self.device) for kind, each in view.features.items()}
        return View(view.topology.to(self.device), features)


def _bytes_needed(view: View, network: Network) -> int:
    """About what the graph, its compressed forms and exact inference take on one device."""
    size = sum(len(each.col) for each in view.topology.relations.values()) * _BYTES_PER_EDGE
    for each in view.features.values():
        size += each.x._nnz() * _BYTES_PER_CELL if each.sparse else each.x.nbytes
        size += 3 * len(each.x) * network.architecture.hidden_channels * 4
    return size
