"""Small batches, and the comparison of `to_minibatch` with the plain call."""

import copy
import re

import torch
from torch_geometric.data import Data, HeteroData

import pyg_sage_ext as ext

F64 = torch.float64
WIDTH, NODES, SEEDS = 6, 300, 4
WRITES, WRITTEN = ("author", "writes", "paper"), ("paper", "rev_writes", "author")
CITES, WORKS = ("paper", "cites", "paper"), ("school", "employs", "author")
ABOUT = ("paper", "about", "topic")
SIZES = {"paper": 200, "author": 120, "school": 30, "topic": 10}


def graph():
    return Data(torch.randn(NODES, WIDTH, dtype=F64), torch.randint(NODES, (2, 1200)))


def typed_graph(relations=(WRITES, WRITTEN, CITES, ABOUT)):
    data = HeteroData()
    for source, _, target in relations:
        for kind in source, target:
            data[kind].x = torch.randn(SIZES[kind], WIDTH, dtype=F64)
    for name in relations:
        data[name].edge_index = torch.stack([torch.randint(SIZES[k], (700,)) for k in name[::2]])
    return data


def batch_of(data, fanouts=(3, 2), **options):
    seeds = torch.randperm(100)[:SEEDS]
    seeds = ("paper", seeds) if isinstance(data, HeteroData) else seeds
    return next(iter(ext.NeighborLoader(data, list(fanouts), seeds, batch_size=SEEDS, **options)))


class Net(torch.nn.Module):
    """Its forward is ``body(self, x, edge_index)``."""

    def __init__(self, body, **modules):
        super().__init__()
        self.body = body
        for name, module in modules.items():
            setattr(self, name, module)
        self.double()

    def forward(self, x, edge_index):
        return self.body(self, x, edge_index)


def plain_call(model, batch):
    if isinstance(batch, HeteroData):
        out = model({k: x.clone() for k, x in batch.x_dict.items()}, batch.edge_index_dict)
        return {"paper": out["paper"][:SEEDS]} if isinstance(out, dict) else out[:SEEDS]
    return model(batch.x.clone(), batch.edge_index)[:SEEDS]


def assert_as_plain(model, batch, *x, plain=plain_call, twin=None, **options):
    """Values, gradients (a missing one too) and buffers. Returns the fast model."""
    twin, fast = twin or copy.deepcopy(model), ext.to_minibatch(model)
    given = copy.copy(batch)
    for store in given.node_stores if x else ():
        del store["x"]
    torch.manual_seed(3)
    expected = plain(twin, batch)
    torch.manual_seed(3)
    got = fast(given.clone(), *x, **options)
    torch.testing.assert_close(got, expected)
    for out in got, expected:
        parts = out.values() if isinstance(out, dict) else out if type(out) is tuple else [out]
        loss = sum((part * torch.arange(part.numel()).view_as(part).cos()).sum() for part in parts)
        if loss.requires_grad:
            loss.backward()
    for (name, ours), theirs in zip(model.named_parameters(), twin.parameters(), strict=True):
        assert (ours.grad is None) == (theirs.grad is None), name
        if ours.grad is not None:
            torch.testing.assert_close(ours.grad, theirs.grad, msg=lambda m: f"{name}: {m}")  # noqa: B023
    torch.testing.assert_close(model.state_dict(), twin.state_dict())
    assert all(type(each) is torch.Tensor for each in model.buffers())
    model.zero_grad()
    return fast


def rows(fast):
    """Each layer's computed rows and all its rows, as ``print`` shows them."""
    found = re.findall(r"(\S+) \(\w+\): ([\d,]+) of ([\d,]+) rows", str(fast))
    return {name: tuple(int(n.replace(",", "")) for n in counts) for name, *counts in found}
