"""Export a model that was trained on a table to ONNX, and serve a larger graph with it."""

import tempfile
from pathlib import Path

import numpy as np
import onnxruntime
import pandas as pd
import torch

from pyg_sage_ext import fit, read_graph


def accounts(count):
    """A table with a category, a skewed number and gaps, and edges within each of two groups."""
    rng = np.random.default_rng(count)
    group = np.arange(count) % 2
    balance = np.where(rng.random(count) < 0.1, np.nan, rng.lognormal(8 + group))
    plan = rng.choice(["free", "paid"], count)
    nodes = pd.DataFrame({"id": range(count), "plan": plan, "balance": balance, "group": group})
    source = rng.integers(count, size=5 * count)
    target = 2 * rng.integers(count // 2, size=5 * count) + source % 2
    edges = pd.DataFrame({"source": source, "target": target})
    return read_graph(edges, features=nodes, labels=nodes, label_column="group")


data = accounts(300)
trained = fit(data, epochs=10, progress=False)

# The model reads the encoded columns, which `features` gives, and not the table.
nodes, edges = torch.export.Dim("nodes", max=10**9), torch.export.Dim("edges", max=10**9)
inputs = trained.features(data), data.edge_index
program = torch.export.export(trained.model, inputs, dynamic_shapes=({0: nodes}, {1: edges}))
with tempfile.TemporaryDirectory() as folder:
    path = Path(folder, "model.onnx")
    torch.onnx.export(program, (), path, verbose=False)
    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])

later = accounts(500)
feed = {"x": trained.features(later).numpy(), "edge_index": later.edge_index.numpy()}
probabilities = torch.from_numpy(session.run(None, feed)[0]).softmax(1)
difference = (probabilities - trained.predict(later).probabilities).abs().max()
print(f"largest difference from predict: {difference:.1e}")
