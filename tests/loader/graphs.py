"""Graphs and checks that the loader tests share."""

from collections import Counter

import torch
from torch_geometric.data import Data, HeteroData

CITES, WRITES, WRITTEN = (
    ("paper", "cites", "paper"),
    ("author", "writes", "paper"),
    ("paper", "rev_writes", "author"),
)


def three_nodes():
    return Data(x=torch.tensor([[1.0], [3.0], [10.0]]), edge_index=torch.tensor([[0, 1], [2, 2]]))


def random_graph(num_nodes=40, num_edges=150):
    """Unsorted, with repeated edges, self-loops, tied times and isolated nodes."""
    return Data(
        x=torch.randn(num_nodes, 3),
        y=torch.arange(num_nodes),
        time=torch.randint(10, (num_nodes,)),
        edge_index=torch.randint(num_nodes - 2, (2, num_edges)),
        edge_weight=torch.rand(num_edges),
        edge_time=torch.randint(10, (num_edges,)),
    )


def typed_graph():
    data = HeteroData()
    for kind, size in ("paper", 30), ("author", 20):
        data[kind].x, data[kind].time = torch.randn(size, 3), torch.randint(10, (size,))
    writes = torch.stack([torch.randint(20, (60,)), torch.randint(30, (60,))])
    cites = torch.randint(30, (2, 70))
    for name, edges in (CITES, cites), (WRITES, writes), (WRITTEN, writes.flip(0)):
        data[name].edge_index = edges
        data[name].edge_weight = torch.rand(edges.size(1))
        data[name].edge_time = torch.randint(10, (edges.size(1),))
    return data


def first(loader):
    return next(iter(loader))


def plain(batch):
    """A batch as nested lists, to compare with `==`."""
    return [
        {
            key: (value.dtype, value.tolist()) if torch.is_tensor(value) else value
            for key, value in store.items()
        }
        for store in batch.stores
    ]


def p_value(outcomes, probabilities):
    """Pearson's chi-square test of `outcomes`; 0 if any of them should be impossible."""
    seen = Counter(outcomes)
    possible = {outcome: p for outcome, p in probabilities.items() if p > 0}
    assert abs(sum(possible.values()) - 1) < 1e-6
    if not seen.keys() <= possible.keys():
        return 0.0
    total = seen.total()
    expected = {outcome: p * total for outcome, p in possible.items()}
    assert min(expected.values()) >= 5
    statistic = sum((seen[outcome] - n) ** 2 / n for outcome, n in expected.items())
    halves = torch.tensor([max(len(possible) - 1, 1), statistic], dtype=torch.float64) / 2
    return float(torch.special.gammaincc(*halves))


def fits(outcomes, probabilities):
    return p_value(outcomes, probabilities) > 1e-4


def uniform(outcomes):
    outcomes = list(outcomes)
    return dict.fromkeys(outcomes, 1 / len(outcomes))
