"""DGL's training step. DGL needs an older torch than ours, so this runs in DGL's own Python.

It reads the job that `peers.dgl` saved, and prints the times as JSON.
"""

import itertools
import json
import sys
from collections.abc import Iterator
from typing import Any

import dgl
import dgl.graphbolt as gb
import torch
from torch import Tensor
from torch.nn import LayerNorm, Linear, ModuleList
from torch.nn.functional import cross_entropy, dropout

from benchmarks.timing import check_equal, measure_alone

Batch = tuple[list[Any], Tensor, Tensor]  # blocks, features and labels

_AGGREGATORS = {"mean": "mean", "gcn": "gcn", "maxpool": "pool"}


class Model(torch.nn.Module):
    """DGL's layers with our weights. Weights with a head are those of `models.OwnModel`."""

    def __init__(self, weights: dict[str, Tensor], variant: str, dropout: float) -> None:
        super().__init__()
        shapes = [value.shape for key, value in weights.items() if key.endswith("lin_l.weight")]
        self.convs = ModuleList(dgl.nn.SAGEConv(i, o, _AGGREGATORS[variant]) for o, i in shapes)
        self.dropout, self.head = dropout, None
        if "head.weight" in weights:
            self.norms = ModuleList(LayerNorm(outputs) for outputs, _ in shapes)
            self.head = Linear(*reversed(weights["head.weight"].shape))
        bias = "bias" if variant == "gcn" else "fc_self.bias"
        names = {"lin_l.bias": bias, "lin_l": "fc_neigh", "lin_r": "fc_self", "lin.": "fc_pool."}
        for ours, theirs in names.items():
            weights = {key.replace(ours, theirs): value for key, value in weights.items()}
        self.load_state_dict(weights)

    def forward(self, blocks: list[Any], x: Tensor) -> Tensor:
        for layer, (conv, block) in enumerate(zip(self.convs, blocks, strict=True)):
            h = conv(block, x)
            if self.head:
                h = dropout(self.norms[layer](h).relu(), self.dropout, self.training)
                h = x[: len(h)] + h if x.size(1) == h.size(1) else h
            elif layer < len(self.convs) - 1:
                h = dropout(h.relu_(), self.dropout, self.training)
            x = h
        return self.head(x) if self.head else x


def classic(graph: Any, job: dict[str, Any], workers: int) -> Iterator[Batch]:
    loader = dgl.dataloading.DataLoader(
        graph,
        torch.arange(graph.num_nodes()),
        dgl.dataloading.NeighborSampler(job["fan_out"][::-1]),
        batch_size=job["batch_size"],
        shuffle=True,
        drop_last=True,
        num_workers=workers,
        persistent_workers=workers > 0,
    )
    while True:
        for sources, seeds, blocks in loader:
            yield blocks, job["x"].index_select(0, sources), job["y"][seeds]


def graphbolt(graph: Any, job: dict[str, Any], workers: int) -> Iterator[Batch]:
    rowptr, col, _ = graph.adj_tensors("csc")
    items = gb.ItemSet((torch.arange(len(job["y"])), job["y"]), names=("seeds", "labels"))
    store = gb.BasicFeatureStore({("node", None, "x"): gb.TorchBasedFeature(job["x"])})
    pipe = gb.ItemSampler(items, job["batch_size"], shuffle=True, drop_last=True)
    pipe = pipe.sample_neighbor(gb.fused_csc_sampling_graph(rowptr, col), job["fan_out"][::-1])
    loader = gb.DataLoader(pipe.fetch_feature(store, node_feature_keys=["x"]), num_workers=workers)
    while True:
        for batch in loader:
            yield batch.blocks, batch.node_features["x"], batch.labels


def step_times(
    model: Model, batches: Iterator[Batch], job: dict[str, Any], workers: int
) -> list[float]:
    optimizer = torch.optim.Adam(model.parameters(), foreach=True)
    first = next(batches)
    # DGL lists fan-outs from the outermost hop inwards.
    assert [int(block.in_degrees().max()) for block in first[0]] == job["fan_out"][::-1]
    batches = itertools.chain([first], batches)

    def step() -> None:
        blocks, x, y = next(batches)
        optimizer.zero_grad()
        cross_entropy(model(blocks, x), y).backward()
        optimizer.step()

    return measure_alone(step, job["seconds"], workers)


def main(path: str, loader: str, workers: str) -> None:
    job = torch.load(path, weights_only=True)
    torch.set_num_threads(job["threads"])
    model = Model(job["weights"], job["variant"], job["dropout"])
    x, edge_index, expected = job["check"]
    whole = dgl.graph(tuple(edge_index), num_nodes=len(x))
    found = model.eval()([whole] * len(model.convs), x)
    check_equal("DGL", found[: len(expected)], expected)

    no_ids = torch.empty(0, dtype=torch.int64)
    graph = dgl.graph(("csc", (job["rowptr"], job["col"], no_ids))).formats("csc")
    batches = {"classic": classic, "graphbolt": graphbolt}[loader](graph, job, int(workers))
    times = step_times(model.train(), batches, job, int(workers))
    print(json.dumps([f"DGL {dgl.__version__} on torch {torch.__version__}", times]))


if __name__ == "__main__":
    main(*sys.argv[1:])
