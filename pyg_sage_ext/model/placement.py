"""Where the edges, the features and the buffers of inference lie while a GPU works on them."""

from dataclasses import dataclass

import torch

from pyg_sage_ext.graph.features import Features
from pyg_sage_ext.graph.shards import ShardedFeatures
from pyg_sage_ext.model.network import Network, View
from pyg_sage_ext.ops.blocks import NodeType
from pyg_sage_ext.ops.transfer import free_memory

_USABLE = 0.85  # of the free memory; the rest is for the libraries and for fragmentation
_SMALL_BYTES = 1 << 27
_GRAPHS = 2  # training may see another graph than scoring does
_BYTES_PER_CELL = 20  # of a sparse matrix
_PLANNING_BYTES_PER_EDGE = 40  # while inference collects the neighbourhoods of some nodes
_LAYER_BUFFERS = 3  # input, messages and output
_STEP_COPIES = 8  # of a layer's activations: with gradients, and both eager and captured


@dataclass(frozen=True)
class Placement:
    """What goes to the network's `device`. Everything else stays where it is."""

    device: torch.device
    edges: bool = False
    features: frozenset[NodeType] = frozenset()
    buffers: bool = False

    @staticmethod
    def of(
        view: View, network: Network, on_disk: bool, batch_rows: float, ranks: int = 1
    ) -> "Placement":
        """The edges first, which every step needs, then the features, then the buffers, each if
        it still fits. A batch's first layer computes at most `batch_rows` rows, and the `ranks`
        share the buffers."""
        device = network.device
        if device.type != "cuda":
            return Placement(device)
        room = _USABLE * free_memory(device)
        room -= min(_step_bytes(view, network, batch_rows), room / 2)

        def takes(size: int) -> bool:
            nonlocal room
            fits = size <= room
            room -= size if fits else 0
            return fits

        edges = takes(_GRAPHS * _edge_bytes(view))
        sizes = {kind: _new_bytes(each, device) for kind, each in view.features.items()}
        features = frozenset(
            kind for kind in sorted(sizes, key=sizes.__getitem__) if takes(sizes[kind])
        )
        buffers = not on_disk and takes(_inference_bytes(view, network) // ranks)
        return Placement(device, edges, features, buffers)

    def apply(self, view: View) -> View:
        if self.device.type != "cuda":
            return View(view.topology, {k: _scaled_once(each) for k, each in view.features.items()})
        features = {
            kind: each.resident(self.device) if kind in self.features else each
            for kind, each in view.features.items()
        }
        return View(view.topology.to(self.device if self.edges else torch.device("cpu")), features)


def _scaled_once(features: Features) -> Features:
    """A small matrix is worth a scaled copy, which the steps then read in place."""
    if type(features) is not Features or features.scale is None:
        return features
    is_small = 4 * len(features.x) * features.width <= _SMALL_BYTES
    return features.resident(features.x.device) if is_small else features


def buffers_fit(view: View, network: Network) -> bool:
    """Whether the network's GPU has room now for all of inference."""
    device = network.device
    return device.type == "cuda" and _inference_bytes(view, network) < _USABLE * free_memory(device)


def _edge_bytes(view: View) -> int:
    relations = view.topology.relations.values()
    parts = (part for each in relations for part in (each.rowptr, each.col, each.message_weight))
    return sum(part.nbytes for part in parts if part is not None)


def _new_bytes(features: Features, device: torch.device) -> int:
    """What `Features.resident` allocates."""
    x = features.x
    if features.in_place(device) is not None:
        return 0
    if features.sparse:
        return x._nnz() * _BYTES_PER_CELL
    as_stored = isinstance(features, ShardedFeatures) or features.in_place(x.device) is not None
    return x.nbytes if as_stored else 4 * len(x) * features.width


def _step_bytes(view: View, network: Network, batch_rows: float) -> int:
    rows = int(min(batch_rows, sum(view.topology.num_nodes.values())))
    widest = max(each.row_size for each in view.features.values())
    return _STEP_COPIES * rows * (widest + network.architecture.hidden_channels) * 4


def _inference_bytes(view: View, network: Network) -> int:
    nodes = sum(view.topology.num_nodes.values())
    edges = sum(len(each.col) for each in view.topology.relations.values())
    width = _LAYER_BUFFERS * network.architecture.hidden_channels + (network.head.out_channels or 0)
    return nodes * width * 4 + edges * _PLANNING_BYTES_PER_EDGE
