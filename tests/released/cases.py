"""What is recorded from a release, and how each recording is used afterwards.

The recorder and the tests both read this file, so it uses public names only.
"""

from functools import partial

import numpy as np
import torch
import torch_geometric.nn as pyg
from torch_geometric.data import Data

import pyg_sage_ext as ext

NODES, WIDTH = 60, 6
VARIANTS = ("mean", "gcn", "meanpool", "maxpool", "lstm")
RECIPES = ("pyg", "paper", "authors")


def graph(kind="single"):
    """A small graph. NumPy's legacy generator draws the same numbers in every version."""
    random = np.random.RandomState(0)
    y = torch.arange(NODES) % 3
    x = torch.tensor(random.randn(NODES, WIDTH), dtype=torch.float32) + torch.eye(3, WIDTH)[y]
    edge_index = torch.tensor(random.randint(NODES, size=(2, 240)), dtype=torch.int64)
    part = torch.arange(NODES) * 5 // NODES
    masks = {"train_mask": part < 3, "val_mask": part == 3, "test_mask": part == 4}
    changes = {
        "single": {},
        "multi": {"y": (x[:, :4] > 0).long()},
        "bare": {"x": None},
        "sparse": {"x": (x * (x > 0.8)).to_sparse_csr()},
        "large": {"x": 1000 * x + 50},
        "weighted": {"edge_weight": torch.tensor(random.rand(240), dtype=torch.float32)},
    }[kind]
    return Data(**{"x": x, "edge_index": edge_index, "y": y, "num_nodes": NODES} | masks | changes)


# Training: a name, the kind of graph, and the settings.
_SHORT = {"hidden_channels": 4, "epochs": 2, "batch_size": 16, "num_neighbors": [3, 3]}
_WALKS = {"unsupervised": True, "steps_per_epoch": 2}
RUNS = {
    "single_label": ("single", {}),
    "multi_label": ("multi", {}),
    "unsupervised": ("single", _WALKS),
    "node_table": ("bare", {"node_table": 4}),
    "degrees": ("bare", {}),
    "sparse": ("sparse", {}),
    "scaled": ("large", {}),
    "weighted": ("weighted", {"layer_norm": True}),
    "gcn": ("single", {"variant": "gcn"}),
    "paper": ("single", {"recipe": "paper", "variant": "maxpool"}),
    "authors": ("single", {"recipe": "authors"}),
    "lstm": ("single", {"variant": "lstm"}),
    "authors_unsupervised": ("single", {"recipe": "authors", "variant": "gcn"} | _WALKS),
}
RESUMED = ("single_label", "unsupervised", "node_table", "paper")
PICKLED_RUNS = ("single_label", "multi_label", "unsupervised", "node_table", "scaled")


def train(name, **changes):
    kind, settings = RUNS[name]
    return ext.fit(graph(kind), **_SHORT | settings | changes, progress=False, baselines=False)


def resume(name, folder):
    trained = train(name, checkpoint=folder, resume=True, epochs=4)
    losses = [record["loss"] for record in trained.report["history"]]
    return [*use_trained(name, trained), torch.tensor(losses)]


def use_trained(name, trained):
    data = graph(RUNS[name][0])
    return [trained.predict(data).probabilities, trained.embed(data)]


def _model(recipe, variant):
    # The authors' own widths would make large files.
    inner = {"meanpool": "pool_channels", "maxpool": "pool_channels", "lstm": "lstm_channels"}
    narrow = {inner[variant]: 5} if variant in inner else {}
    return ext.GraphSAGE(WIDTH, 4, 2, 3, variant=variant, recipe=recipe, **narrow)


_LAYERS = {
    kind: getattr(ext, kind)
    for kind in ("SAGEConv", "GCNSAGEConv", "MeanPoolSAGEConv", "MaxPoolSAGEConv", "LSTMSAGEConv")
}
MODULES = {
    **{name: partial(kind, WIDTH, 4) for name, kind in _LAYERS.items()},
    **{f"lazy_{name}": partial(kind, -1, 4) for name, kind in _LAYERS.items()},
    "options": partial(ext.SAGEConv, WIDTH, 4, "max", normalize=True, project=True, act="relu"),
    "prelu": lambda: ext.SAGEConv(WIDTH, 4, act=torch.nn.PReLU(4, init=0.1)),
    "prelu_model": partial(ext.GraphSAGE, WIDTH, 4, 2, 3, act="prelu", norm="batch_norm", jk="cat"),
    "lazy_model": partial(ext.GraphSAGE, -1, 4, 2, 3),
    "accelerated": lambda: ext.accelerate(pyg.GraphSAGE(WIDTH, 4, 2, 3)),
    **{f"{r}_{v}": partial(_model, r, v) for r in RECIPES for v in VARIANTS},
}


def use_module(name, module):
    """The outputs of the fused path, of PyG's path, and of a model's own methods."""
    data = graph()
    module.eval()
    if name.startswith("lazy"):
        module(data.x, data.edge_index)
        for weight in module.parameters():  # The draw itself is torch's to change.
            weight.data = torch.arange(weight.numel()).sin().view_as(weight) / 2
    outputs = [module(data.x, data.edge_index)]
    if isinstance(module, ext.GraphSAGE):
        loader = ext.NeighborLoader(data, [-1, -1], batch_size=8)
        outputs.append(module.forward_batch(next(iter(loader))))
        outputs.append(module.inference(ext.NeighborLoader(data, [-1], batch_size=32)))
    for layer in module.modules():
        if isinstance(layer, pyg.MessagePassing):
            layer.register_message_forward_hook(lambda *given: 2 * given[2])
    return [*outputs, module(data.x, data.edge_index)]


def use_wrapped(fast):
    return [fast.eval()(next(iter(ext.NeighborLoader(graph(), [-1, -1], batch_size=8))))]


def use_batch(batch, model):
    return [model.eval().forward_batch(batch, None if batch.x is not None else graph().x)]


BATCHES = {
    "nodes": lambda: ext.NeighborLoader(graph(), [3, 2], batch_size=8),
    "featureless": lambda: ext.NeighborLoader(graph(), [3, 2], batch_size=8, fetch_features=False),
    "resampled": lambda: ext.NeighborLoader(graph(), [3, 2], batch_size=8, resample=True),
    "links": lambda: ext.LinkNeighborLoader(graph(), [3, 2], batch_size=4),
}
