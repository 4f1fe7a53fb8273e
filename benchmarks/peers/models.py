"""Models as users write them with PyG's layers, and the ways to run each on a batch."""

import copy
import functools
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor
from torch.nn import Dropout, LayerNorm, Linear, ModuleList
from torch_geometric.data import Data, HeteroData
from torch_geometric.nn import HeteroConv, SAGEConv, to_hetero

import pyg_sage_ext
from benchmarks.peers.step import DROPOUT, EXPERT, STOCK, SWAPPED, Step, sorted_matrix
from benchmarks.results import OURS
from benchmarks.workloads import Workload

BY_HAND = f"{OURS}, sliced by hand"


class OwnModel(torch.nn.Module):
    """Layers with LayerNorm, ReLU, dropout and a residual, and then a linear head."""

    def __init__(self, workload: Workload) -> None:
        super().__init__()
        width = workload.width
        self.convs = ModuleList(SAGEConv(size, width) for size, _ in workload.layer_widths())
        self.norms = ModuleList(LayerNorm(width) for _ in self.convs)
        self.dropout, self.head = Dropout(DROPOUT), Linear(width, workload.num_classes)

    def forward(self, x: Tensor, edge_index: Tensor) -> Tensor:
        for conv, norm in zip(self.convs, self.norms, strict=True):
            h = self.dropout(norm(conv(x, edge_index)).relu())
            x = x + h if conv.in_channels == conv.out_channels else h
        return self.head(x)

    def sliced(self, x: Tensor, layers: Iterable[tuple[Any, int]]) -> Tensor:
        """The same, given each layer's edges and its number of targets."""
        for conv, norm, (edges, targets) in zip(self.convs, self.norms, layers, strict=True):
            h = self.dropout(norm(conv((x, x[:targets]), edges)).relu())
            x = x[:targets] + h if conv.in_channels == conv.out_channels else h
        return self.head(x)


def own_model_steps(
    workload: Workload, data: Data, our_batches: Iterable[Data], peer_batches: Iterable[Data]
) -> dict[str, Step]:
    def plain(model: OwnModel, batch: Data) -> Tensor:
        return model(batch.x, batch.edge_index)[: batch.batch_size]

    def expert(model: OwnModel, batch: Data) -> Tensor:
        layers = []
        for hops in range(len(model.convs), 0, -1):
            shape = _count(batch, hops), _count(batch, hops + 1)
            edges = batch.edge_index[:, : sum(batch.num_sampled_edges[:hops])]
            layers.append((sorted_matrix(edges, shape), shape[0]))
        return model.sliced(batch.x, layers)

    def by_hand(model: OwnModel, batch: Data) -> Tensor:
        layers = [(block, block.num_targets) for block in pyg_sage_ext.to_blocks(batch)]
        return model.sliced(data.x.index_select(0, batch.n_id), layers)

    model = OwnModel(workload)
    ours = _our_step(model, lambda fast, batch: fast(batch, _missing(batch, data.x)), our_batches)
    return {OURS: ours} | _other_steps(model, plain, expert, by_hand, our_batches, peer_batches)


class TwoLayers(torch.nn.Module):
    """For `to_hetero`. The second layer's outputs are the scores of the classes."""

    def __init__(self, workload: Workload) -> None:
        super().__init__()
        self.first, self.second = (SAGEConv(*pair) for pair in workload.layer_widths())

    def forward(self, x: Tensor, edge_index: Tensor) -> Tensor:
        return self.second(self.first(x, edge_index).relu(), edge_index)


def mag_steps(
    workload: Workload, data: HeteroData, our_batches: Iterable[Data], peer_batches: Iterable[Data]
) -> dict[str, Step]:
    seeds, features = workload.seed_type, data.x_dict

    def plain(model: Any, batch: HeteroData) -> Tensor:
        return model(batch.x_dict, batch.edge_index_dict)[seeds][: batch[seeds].batch_size]

    def expert(model: Any, batch: HeteroData) -> Tensor:
        x = batch.x_dict
        for hops, convs in ((2, model.first), (1, model.second)):
            out: dict[str, Tensor] = {}
            for relation, store in batch.edge_items():
                source, _, target = relation
                if targets := _count(batch[target], hops):
                    edges = store.edge_index[:, : sum(store.num_sampled_edges[:hops])]
                    matrix = sorted_matrix(edges, (targets, len(x[source])))
                    h = convs["__".join(relation)]((x[source], x[target][:targets]), matrix)
                    out[target] = out[target] + h if target in out else h
            x = {kind: h.relu() for kind, h in out.items()} if hops > 1 else out
        return x[seeds]

    def by_hand(model: Any, batch: HeteroData) -> Tensor:
        layers = _hetero_convs(model, tuple(data.edge_types))
        first, second = pyg_sage_ext.to_blocks(batch)
        x = {kind: rows.index_select(0, batch[kind].n_id) for kind, rows in features.items()}
        x = {kind: h.relu() for kind, h in layers[0](x, first).items()}
        return layers[1](x, second)[seeds]

    model = to_hetero(TwoLayers(workload), data.metadata())
    ours = _our_step(
        model, lambda fast, batch: fast(batch, _missing(batch, features))[seeds], our_batches
    )
    return {OURS: ours} | _other_steps(model, plain, expert, by_hand, our_batches, peer_batches)


@functools.cache
def _hetero_convs(model: Any, relations: tuple[tuple[str, str, str], ...]) -> list[HeteroConv]:
    """The layers that `to_hetero` made, in the form that takes blocks."""
    return [
        HeteroConv({name: convs["__".join(name)] for name in relations})
        for convs in (model.first, model.second)
    ]


Predict = Callable[[Any, Any], Tensor]  # from a model and a batch to the seeds' scores


def _our_step(model: torch.nn.Module, predict: Predict, batches: Iterable[Data]) -> Step:
    return _step(pyg_sage_ext.to_minibatch(copy.deepcopy(model)), predict, batches)


def _other_steps(
    model: torch.nn.Module,
    plain: Predict,
    expert: Predict,
    by_hand: Predict,
    our_batches: Iterable[Data],
    peer_batches: Iterable[Data],
) -> dict[str, Step]:
    """Each trains a copy of `model`."""
    return {
        STOCK: _step(copy.deepcopy(model), plain, peer_batches),
        EXPERT: _step(copy.deepcopy(model), expert, peer_batches),
        SWAPPED: _step(pyg_sage_ext.accelerate(copy.deepcopy(model)), plain, peer_batches),
        BY_HAND: _step(pyg_sage_ext.accelerate(copy.deepcopy(model)), by_hand, our_batches),
    }


def _step(model: torch.nn.Module, predict: Predict, batches: Iterable[Data]) -> Step:
    return Step(model, lambda batch: predict(model, batch), batches)


def _missing(batch: Data | HeteroData, features: Any) -> Any:
    """`features`, unless the batch has its own, as the one on which scores are compared does."""
    return None if "x" in batch else features


def _count(store: Any, hops: int) -> int:
    """The number of nodes that are fewer than `hops` hops from a seed."""
    return sum(store.num_sampled_nodes[:hops])
