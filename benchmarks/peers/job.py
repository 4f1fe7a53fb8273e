"""A user's script from files to predictions, with this package, with PyG or with DGL.

``python -m benchmarks.peers.job NAME FOLDER SCORE`` trains until validation reaches the score, and
prints its times as JSON. The peers have the model and the settings that `fit` has by default.
"""

import json
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import pairwise
from pathlib import Path
from typing import Any

IMPORT, READ, STEPS = "import", "read the files", "training steps"
SCORE, PREDICT = "set up and validate", "predict and write"
_FAN_OUT, _BATCH, _WIDTH, _MOST_EPOCHS = [10, 25], 512, 128, 6

seconds = dict.fromkeys((IMPORT, READ, STEPS, SCORE, PREDICT), 0.0)


@contextmanager
def phase(name: str) -> Iterator[None]:
    start = time.perf_counter()
    yield
    seconds[name] += time.perf_counter() - start


def ours(folder: Path, goal: float) -> tuple[int, float, float]:
    with phase(IMPORT):
        import pandas

        from pyg_sage_ext import fit, read_graph
    with phase(READ):
        files = {"features": folder / "features.npy", "labels": folder / "labels.csv"}
        data = read_graph(folder / "edges.csv", **files)
    with phase(SCORE):
        trained = fit(data, on_epoch=lambda r: r["val"] >= goal, baselines=False, progress=False)
    report = trained.report
    seconds[STEPS] = sum(record["seconds"] for record in report["history"])
    seconds[SCORE] -= seconds[STEPS]
    with phase(PREDICT):
        found = trained.predict(data)
        pandas.Series(found.labels, found.ids).to_csv(folder / "predictions.csv")
    return report["epochs"], report["val"], report["test"]


def peer(name: str, folder: Path, goal: float) -> tuple[int, float, float]:
    with phase(IMPORT):
        import numpy
        import pandas
        import torch

        __import__("dgl" if name == "DGL" else "torch_geometric")
    with phase(READ):
        edges = torch.tensor(pandas.read_csv(folder / "edges.csv").to_numpy()).T
        edges = torch.cat([edges, edges.flip(0)], 1)
        x = torch.from_numpy(numpy.load(folder / "features.npy"))
        table = pandas.read_csv(folder / "labels.csv")
        y = torch.tensor(table["label"].to_numpy())
        train, val, test = (
            torch.tensor((table["split"] == part).to_numpy()).nonzero().view(-1)
            for part in ("train", "val", "test")
        )
    with phase(SCORE):
        torch.manual_seed(0)
        layer, batches, whole = (_dgl if name == "DGL" else _pyg)(name, edges, x, train)
        convs = torch.nn.ModuleList(
            layer(*pair) for pair in pairwise([x.size(1), _WIDTH, int(y.max()) + 1])
        )
        optimizer = torch.optim.Adam(convs.parameters(), 0.01, weight_decay=5e-4, foreach=True)

    def model(h: Any, layers: list[Any], training: bool) -> Any:
        h = torch.nn.functional.dropout(layers[0](convs[0], h).relu_(), 0.5, training)
        return layers[1](convs[1], h)

    epochs, score = 0, -1.0
    while score < goal and epochs < _MOST_EPOCHS:
        with phase(STEPS):
            for rows, layers, seeds in batches():
                optimizer.zero_grad()
                out = model(rows, layers, True)[: len(seeds)]
                torch.nn.functional.cross_entropy(out, y[seeds]).backward()
                optimizer.step()
        with phase(SCORE), torch.no_grad():
            labels = model(x, [whole, whole], False).argmax(1)
            epochs, score = epochs + 1, float((labels == y)[val].float().mean())
    with phase(PREDICT):  # The last validation has predicted every node already.
        pandas.Series(labels.numpy()).to_csv(folder / "predictions.csv")
    return epochs, score, float((labels == y)[test].float().mean())


def _pyg(name: str, edges: Any, x: Any, train: Any) -> tuple[Any, Any, Any]:
    """The layer class, an epoch's batches, and the function that runs a layer on all edges."""
    from torch_geometric.data import Data
    from torch_geometric.loader import NeighborLoader
    from torch_geometric.nn import SAGEConv
    from torch_geometric.typing import SparseTensor

    data = Data(x=x, edge_index=edges)
    loader = NeighborLoader(data, _FAN_OUT, train, batch_size=_BATCH, shuffle=True)

    def layer(index: Any, targets: int, sources: int, is_sorted: bool) -> Any:
        if name == "stock":
            return lambda conv, h: conv(h, index)
        matrix = SparseTensor(
            index[1], None, index[0], None, (targets, sources), is_sorted, trust_data=True
        )
        return lambda conv, h: conv((h, h[:targets]), matrix)

    def batches() -> Iterator[Any]:
        for batch in loader:
            nodes, counts, layers = batch.num_sampled_nodes, batch.num_sampled_edges, []
            for hops in (2, 1):
                index = batch.edge_index[:, : None if name == "stock" else sum(counts[:hops])]
                layers.append(layer(index, sum(nodes[:hops]), sum(nodes[: hops + 1]), True))
            yield batch.x, layers, batch.n_id[: batch.batch_size]

    return SAGEConv, batches, layer(edges, len(x), len(x), False)


def _dgl(name: str, edges: Any, x: Any, train: Any) -> tuple[Any, Any, Any]:
    import dgl

    graph = dgl.graph(tuple(edges), num_nodes=len(x))
    sampler = dgl.dataloading.NeighborSampler(_FAN_OUT[::-1])
    loader = dgl.dataloading.DataLoader(graph, train, sampler, batch_size=_BATCH, shuffle=True)

    def layer(block: Any) -> Any:
        return lambda conv, h: conv(block, h)

    def batches() -> Iterator[Any]:
        for sources, seeds, blocks in loader:
            yield x.index_select(0, sources), list(map(layer, blocks)), seeds

    return lambda *widths: dgl.nn.SAGEConv(*widths, "mean"), batches, layer(graph)


def main(name: str, folder: str, goal: str) -> None:
    arguments = Path(folder), float(goal)
    epochs, val, test = ours(*arguments) if name == "ours" else peer(name, *arguments)
    print(
        json.dumps({"seconds": seconds, "epochs": epochs, "val": val, "test accuracy": 100 * test})
    )


if __name__ == "__main__":
    main(*sys.argv[1:])
