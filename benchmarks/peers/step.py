"""A training step in PyG, from as it comes to expertly tuned, and ours from the same weights."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
import torch_geometric
from torch import Tensor
from torch.nn.functional import cross_entropy, dropout
from torch_geometric.data import Data, HeteroData
from torch_geometric.nn import SAGEConv
from torch_geometric.typing import WITH_PYG_LIB, WITH_TORCH_SPARSE, SparseTensor
from torch_geometric.utils import add_self_loops, trim_to_layer

import pyg_sage_ext
from benchmarks.results import OURS
from benchmarks.timing import check_equal
from benchmarks.workloads import Workload

STOCK, TRIMMED, EXPERT = "stock", "trimmed", "expert"
SWAPPED = "layer swapped"  # stock, with our layer in place of PyG's and nothing else
NARROW = f"{OURS}, bfloat16"  # under autocast
# Without pyg-lib, PyG cannot sample, or gives no per-hop counts to trim by.
LOADER_NOTE = "" if WITH_PYG_LIB else "fed by our loader, as pyg-lib is not installed"

DROPOUT = 0.5
_LAYER_ARGUMENTS: dict[str, dict[str, Any]] = {
    "mean": {},
    "gcn": {"root_weight": False},  # on edges with self-loops added
    "meanpool": {"project": True},
    "maxpool": {"project": True, "aggr": "max"},
    "lstm": {"aggr": "lstm"},
}


class Stock(torch.nn.Module):
    """PyG's layers on every row of the batch."""

    def __init__(self, workload: Workload, variant: str) -> None:
        super().__init__()
        self.convs = torch.nn.ModuleList(
            SAGEConv(*pair, **_LAYER_ARGUMENTS[variant]) for pair in workload.layer_widths()
        )
        self.variant = variant

    def forward(self, x: Tensor, edge_index: Tensor, *counts: list[int]) -> Tensor:
        for layer, conv in enumerate(self.convs):
            x, edge_index = self.convolve(layer, conv, x, edge_index, *counts)
            if layer < len(self.convs) - 1:
                x = dropout(x.relu_(), DROPOUT, self.training)
        return x

    def convolve(
        self, layer: int, conv: SAGEConv, x: Tensor, edge_index: Tensor, *counts: list[int]
    ) -> tuple[Tensor, Tensor]:
        return conv(x, self.with_loops(edge_index, x.size(0))), edge_index

    def with_loops(self, edge_index: Tensor, num_targets: int) -> Tensor:
        if self.variant != "gcn":
            return edge_index
        return add_self_loops(edge_index, num_nodes=num_targets)[0]


class Trimmed(Stock):
    """Drops the outermost hop after each layer, with `trim_to_layer`."""

    def convolve(
        self, layer: int, conv: SAGEConv, x: Tensor, edge_index: Tensor, *counts: list[int]
    ) -> tuple[Tensor, Tensor]:
        x, edge_index, _ = trim_to_layer(layer, *counts, x, edge_index)
        return super().convolve(layer, conv, x, edge_index)


class Expert(Stock):
    """Computes only the target rows of each layer, through a sorted sparse matrix."""

    def convolve(
        self, layer: int, conv: SAGEConv, x: Tensor, edge_index: Tensor, *counts: list[int]
    ) -> tuple[Tensor, Tensor]:
        num_targets, num_edges = (sum(each[: len(self.convs) - layer]) for each in counts)
        edges = self.with_loops(edge_index[:, :num_edges], num_targets)
        if self.variant == "gcn":
            edges = edges[:, edges[1].argsort(stable=True)]
        adjacency = self.adjacency(edges, (num_targets, x.size(0)))
        return conv((x, x[:num_targets]), adjacency), edge_index

    def adjacency(self, edges: Tensor, shape: tuple[int, int]) -> Any:
        if self.variant == "lstm":  # PyG has no sparse product for it
            return edges
        if self.variant == "maxpool" and not (edges.is_cpu or WITH_TORCH_SPARSE):
            return edges  # nor has torch, off the CPU
        return sorted_matrix(edges, shape)


def sorted_matrix(edges: Tensor, shape: tuple[int, int]) -> Any:
    """PyG's fastest format, from edges that are sorted by target."""
    source, target = edges
    if WITH_TORCH_SPARSE:
        return SparseTensor(
            row=target, col=source, sparse_sizes=shape, is_sorted=True, trust_data=True
        )
    rowptr = torch.searchsorted(target, torch.arange(shape[0] + 1, device=edges.device))
    ones = torch.ones_like(source, dtype=torch.float32)
    return torch.sparse_csr_tensor(rowptr, source, ones, shape)


class Step:
    """Calling it trains on the next batch: sampling, forward, loss, backward and Adam."""

    def __init__(
        self, model: torch.nn.Module, predict: Callable[[Data], Tensor], batches: Iterable[Data]
    ) -> None:
        self.model, self.predict, self.batches = model, predict, endless(batches)
        self.optimizer = torch.optim.Adam(model.parameters(), fused=True)

    def __call__(self) -> None:
        self.train_on(next(self.batches))

    def train_on(self, batch: Data) -> None:
        self.optimizer.zero_grad()
        seeds = batch[next(iter(batch.batch_size_dict))] if isinstance(batch, HeteroData) else batch
        cross_entropy(self.predict(batch), seeds.y[: seeds.batch_size]).backward()
        self.optimizer.step()

    @torch.no_grad()
    def evaluate(self, batch: Data) -> Tensor:
        self.model.eval()
        scores = self.predict(batch)
        self.model.train()
        return scores


def peer_loader_class(data: Data) -> Any:
    """PyG's loader where it can serve, else ours. See `LOADER_NOTE`."""
    on_cpu = data.edge_stores[0].edge_index.is_cpu
    home = torch_geometric.loader if WITH_PYG_LIB and on_cpu else pyg_sage_ext
    return home.NeighborLoader


def peer_loader(workload: Workload, data: Data, **options: Any) -> Iterable[Data]:
    return _shuffled(peer_loader_class(data), workload, data, **options)


def our_loader(workload: Workload, data: Data) -> Iterable[Data]:
    return _shuffled(pyg_sage_ext.NeighborLoader, workload, data, fetch_features=False)


def our_model(workload: Workload, variant: str) -> Any:
    return pyg_sage_ext.GraphSAGE(
        workload.num_features,
        workload.width,
        len(workload.fan_out),
        workload.num_classes,
        dropout=DROPOUT,
        variant=variant,
    )


def copy_weights(ours: torch.nn.Module, theirs: torch.nn.Module) -> None:
    weights = ours.state_dict()  # PyG keeps its LSTM one level down
    theirs.load_state_dict(
        {key: weights[key.replace("aggr_module.", "")] for key in theirs.state_dict()}
    )


def our_step(workload: Workload, variant: str, x: Tensor, batches: Iterable[Data]) -> Step:
    """Our model on `x`'s device. It reads `x` in place for batches that carry no features."""
    model = our_model(workload, variant).to(x.device)
    return Step(
        model, lambda batch: model.forward_batch(batch, None if "x" in batch else x), batches
    )


def narrow_step(workload: Workload, variant: str, x: Tensor, batches: Iterable[Data]) -> Step:
    step = our_step(workload, variant, x, batches)
    step.predict = torch.autocast(x.device.type, torch.bfloat16)(step.predict)
    return step


def peer_step(
    name: str, workload: Workload, variant: str, ours: Step, batches: Iterable[Data]
) -> Step:
    """The named peer's step, with a copy of our weights and on their device."""
    model = {TRIMMED: Trimmed, EXPERT: Expert}.get(name, Stock)(workload, variant)
    copy_weights(ours.model, model)
    model.to(next(ours.model.parameters()).device)
    if name == SWAPPED:
        pyg_sage_ext.accelerate(model)

    def predict(batch: Data) -> Tensor:
        trims = name in (TRIMMED, EXPERT)
        counts = (batch.num_sampled_nodes, batch.num_sampled_edges) if trims else ()
        return model(batch.x, batch.edge_index, *counts)[: batch.batch_size]

    return Step(model, predict, batches)


def check_steps(steps: dict[str, Step], batch: Data) -> None:
    """Every model must give our scores on `batch`, which carries features."""
    expected = steps[OURS].evaluate(batch)
    for name, step in steps.items():
        check_equal(name, step.evaluate(batch), expected)


def _shuffled(loader: Any, workload: Workload, data: Data, **options: Any) -> Iterable[Data]:
    fan_out, size = list(workload.fan_out), workload.batch_size
    options |= {"input_nodes": workload.seed_type, "shuffle": True, "drop_last": True}
    return loader(data, fan_out, batch_size=size, **options)


def endless(batches: Iterable[Data]) -> Iterator[Data]:
    while True:
        yield from batches
