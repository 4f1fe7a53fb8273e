"""Exact inference for a network, on disk where asked."""

import os
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from pyg_sage_ext.graph.features import Features
from pyg_sage_ext.graph.shards import ShardedFeatures, without_collective
from pyg_sage_ext.model.network import Network, View
from pyg_sage_ext.model.placement import buffers_fit
from pyg_sage_ext.nn.inference import BATCH_SIZE, Allocate, ReadRows, allocator, infer_typed
from pyg_sage_ext.nn.memo import Memo
from pyg_sage_ext.nn.sharded_inference import Source, infer_sharded
from pyg_sage_ext.ops.blocks import NodeType
from pyg_sage_ext.ops.exchange import Peers
from pyg_sage_ext.ops.scratch import in_file
from pyg_sage_ext.tasks.task import ByType

_BATCH_VALUES = 1 << 22  # so that wide rows come in smaller batches


@dataclass(frozen=True)
class Scorer:
    """With a `scratch` folder, every matrix that has a row per node lives in a file there."""

    network: Network
    scratch: str | os.PathLike[str] | None
    on_device: bool | None = None  # whether a GPU holds those matrices; by default, if they fit
    peers: Peers | None = None  # the ranks that all make the same calls, and share the work
    receives: bool = True  # False for one of them that only helps, and gets no rows
    memo: Memo | None = None  # for calls that recur while only the weights change

    def __post_init__(self) -> None:
        if self.scratch is not None:
            os.makedirs(self.scratch, exist_ok=True)

    def __call__(self, view: View, nodes: ByType, embed: bool = False) -> ByType:
        """The outputs or the embeddings of `nodes`, on the CPU. See `View.finite` for a check."""
        network, features = self.network, view.features
        widths = [network.architecture.hidden_channels, network.head.out_channels or 0]
        widest = max(*widths, *(each.row_size for each in features.values()))
        readers: dict[NodeType, ReadRows] = {
            k: f.rows for k, f in features.items() if f.in_place(network.device) is None
        }
        topology = view.topology
        allocate: Allocate | None = None if self.scratch is None else self.matrix
        if network.device.type == "cuda":
            fits = buffers_fit(view, network) if self.on_device is None else self.on_device
            if fits and self.scratch is None:
                allocate = allocator(network.device)
            else:  # collecting the neighbourhoods takes room too
                topology, allocate = topology.to(torch.device("cpu")), self.matrix
        with torch.autocast(network.device.type, enabled=False):
            options: dict[str, Any] = {
                "depth": network.embedding_depth if embed else None,
                "batch_size": min(BATCH_SIZE, _BATCH_VALUES // widest + 1),
                "allocate": allocate or self.matrix,
            }
            model, edges = network.model, topology.adjacencies()
            if self.peers is None or self.peers.size == 1:
                x = {kind: each.x for kind, each in features.items()}
                options |= {"allocate": allocate, "read_rows": readers}
                options["memo"] = self.memo and self.memo.call(view, nodes)
                out = infer_typed(model, x, edges, dict(nodes), **options)
            else:
                sources = {kind: _source(each, network.device) for kind, each in features.items()}
                options["receives"] = self.receives
                out = infer_sharded(model, sources, edges, nodes, self.peers, **options)
        return {kind: out[kind].cpu() for kind in nodes}

    def matrix(self, rows: int, width: int, dtype: torch.dtype) -> Tensor:
        """Room on the host."""
        if self.scratch is None:
            return torch.empty(rows, width, dtype=dtype)
        return in_file(self.scratch, (rows, width), dtype)


def _source(features: Features, device: torch.device) -> Source:
    read = without_collective(features).rows
    if isinstance(features, ShardedFeatures):
        return Source(features.count, read, features.is_plain)
    return Source(len(features.x), read, features.in_place(device) is not None)
