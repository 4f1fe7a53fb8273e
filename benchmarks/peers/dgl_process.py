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
from torch.nn import LayerNorm, Linear, ModuleDict, ModuleList
from torch.nn.functional import cross_entropy, dropout

from benchmarks.timing import check_equal, measure_alone

Batch = tuple[list[Any], Any, Tensor]  # blocks, features and labels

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
        self.load_state_dict(_renamed(weights, variant))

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


class TypedModel(torch.nn.Module):
    """`models.TwoLayers` under `to_hetero`: a layer for each relation, summed for each type."""

    def __init__(self, weights: dict[str, Tensor], seed_type: str) -> None:
        super().__init__()
        self.seed_type, self.first, self.second = seed_type, ModuleDict(), ModuleDict()
        for key, value in weights.items():
            if key.endswith("lin_l.weight"):
                layer, relation = key.split(".")[:2]
                getattr(self, layer)[relation] = dgl.nn.SAGEConv(*reversed(value.shape), "mean")
        self.load_state_dict(_renamed(weights, "mean"))

    def forward(self, blocks: list[Any], x: dict[str, Tensor]) -> Tensor:
        for convs, block in zip((self.first, self.second), blocks, strict=True):
            out: dict[str, Tensor] = {}
            for relation in block.canonical_etypes:
                source, _, target = relation
                if size := block.num_dst_nodes(target):
                    h = convs["__".join(relation)](block[relation], (x[source], x[target][:size]))
                    out[target] = out[target] + h if target in out else h
            if convs is self.first:  # A type that no seed reaches has no rows.
                x = dict.fromkeys(x, h[:0]) | {kind: each.relu() for kind, each in out.items()}
        return out[self.seed_type]


def _renamed(weights: dict[str, Tensor], variant: str) -> dict[str, Tensor]:
    bias = "bias" if variant == "gcn" else "fc_self.bias"
    names = {"lin_l.bias": bias, "lin_l": "fc_neigh", "lin_r": "fc_self", "lin.": "fc_pool."}
    for ours, theirs in names.items():
        weights = {key.replace(ours, theirs): value for key, value in weights.items()}
    return weights


def classic(graph: Any, job: dict[str, Any], workers: int) -> Iterator[Batch]:
    kind, nodes = job["seed_type"], torch.arange(len(job["y"]))
    loader = dgl.dataloading.DataLoader(
        graph,
        {kind: nodes} if kind else nodes,
        dgl.dataloading.NeighborSampler(job["fan_out"][::-1]),
        batch_size=job["batch_size"],
        shuffle=True,
        drop_last=True,
        num_workers=workers,
        persistent_workers=workers > 0,
    )
    while True:
        for sources, seeds, blocks in loader:
            if kind:
                x = {each: job["x"][each].index_select(0, rows) for each, rows in sources.items()}
                yield blocks, x, job["y"][seeds[kind]]
            else:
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
    model: torch.nn.Module, batches: Iterator[Batch], job: dict[str, Any], workers: int
) -> list[float]:
    optimizer = torch.optim.Adam(model.parameters(), foreach=True)
    first = next(batches)
    # DGL lists fan-outs from the outermost hop inwards.
    degrees = [torch.cat([b.in_degrees(etype=e) for e in b.canonical_etypes]) for b in first[0]]
    assert [int(each.max()) for each in degrees] == job["fan_out"][::-1]
    batches = itertools.chain([first], batches)

    def step() -> None:
        blocks, x, y = next(batches)
        optimizer.zero_grad()
        cross_entropy(model(blocks, x), y).backward()
        optimizer.step()

    return measure_alone(step, job["seconds"], workers)


def _typed(edges: dict[Any, Tensor], x: dict[str, Tensor]) -> Any:
    sizes = {kind: len(rows) for kind, rows in x.items()}
    return dgl.heterograph({name: tuple(index) for name, index in edges.items()}, sizes)


def main(path: str, loader: str, workers: str) -> None:
    job = torch.load(path, weights_only=True)
    torch.set_num_threads(job["threads"])
    x, edges, expected = job["check"]
    if job["seed_type"]:
        model: torch.nn.Module = TypedModel(job["weights"], job["seed_type"])
        small, graph = _typed(edges, x), _typed(job["edges"], job["x"]).formats("csc")
    else:
        model = Model(job["weights"], job["variant"], job["dropout"])
        small = dgl.graph(tuple(edges), num_nodes=len(x))
        no_ids = torch.empty(0, dtype=torch.int64)
        graph = dgl.graph(("csc", (*job["edges"], no_ids))).formats("csc")
    found = model.eval()([small] * len(job["fan_out"]), x)
    check_equal("DGL", found[: len(expected)], expected)

    batches = {"classic": classic, "graphbolt": graphbolt}[loader](graph, job, int(workers))
    times = step_times(model.train(), batches, job, int(workers))
    print(json.dumps([f"DGL {dgl.__version__} on torch {torch.__version__}", times]))


if __name__ == "__main__":
    main(*sys.argv[1:])
