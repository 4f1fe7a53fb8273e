"""Models drawn at random must give the plain call's values, gradients and running statistics."""

import os
import random

import pytest
import torch
import torch.nn.functional as F
import torch_geometric.nn as pyg
from torch import nn

import pyg_sage_ext as ext
from tests.nn.deferred.common import (
    CITES,
    NODES,
    WIDTH,
    WORKS,
    WRITES,
    WRITTEN,
    Net,
    assert_as_plain,
    batch_of,
    graph,
    typed_graph,
)

pytestmark = pytest.mark.filterwarnings("ignore:to_minibatch loses", "ignore:There exist node")
W = WIDTH
MODELS = int(os.environ.get("RANDOM_MODELS", 150))

LAYERS = [
    lambda: pyg.SAGEConv(W, W),
    lambda: pyg.SAGEConv(-1, W, normalize=True),
    lambda: pyg.SAGEConv(W, W, aggr="sum", root_weight=False),
    lambda: pyg.SAGEConv(W, W, aggr="softmax", project=True),
    lambda: ext.SAGEConv(W, W),
    lambda: ext.SAGEConv((-1, -1), W, aggr=["mean", "sum"], bias=False),
    lambda: ext.SAGEConv(W, W, aggr="max", act="relu"),
    lambda: ext.GCNSAGEConv(W, W, act="tanh"),
    lambda: ext.MeanPoolSAGEConv(W, W, pool_channels=3),
    lambda: ext.MaxPoolSAGEConv(-1, W, normalize=True),
    lambda: pyg.GraphConv(W, W),
]
ONE_TYPE_LAYERS = [
    lambda: pyg.SAGEConv(W, W, flow="target_to_source"),
    lambda: pyg.GCNConv(W, W),
    lambda: pyg.GATConv(W, W),
]
MODULES = [
    lambda: nn.Linear(W, W),
    lambda: nn.LazyLinear(W),
    lambda: pyg.Linear(-1, W, bias=False),
    lambda: nn.LayerNorm(W),
    lambda: nn.LayerNorm(W, elementwise_affine=False),
    lambda: nn.RMSNorm(W),
    lambda: nn.GroupNorm(2, W),
    lambda: nn.BatchNorm1d(W),
    lambda: nn.BatchNorm1d(W, track_running_stats=False),
    lambda: pyg.BatchNorm(W),
    lambda: pyg.LayerNorm(W),
    lambda: pyg.LayerNorm(W, mode="node"),
    lambda: pyg.GraphNorm(W),
    lambda: pyg.PairNorm(),
    lambda: pyg.MLP([W, 4, W], norm="layer_norm", norm_kwargs={"mode": "node"}),
    nn.ReLU,
    nn.GELU,
    lambda: nn.GELU("tanh"),
    nn.PReLU,
    lambda: nn.Dropout(0.0),
    lambda: nn.Softmax(0),
    lambda: nn.LogSoftmax(1),
]


def added_in_place(a, b):
    a = a * 1
    a += b
    return a


def changed_after_a_reader(a, b):
    a = a + 1
    before = a - b
    a[::2] = 0
    return before + a


def changed_through_a_view(a, b):
    a = a + b
    a[:, :2].mul_(3)
    return a


def changed_under_a_view(a, b):
    a = a - 1
    view = a.view(-1, 2, W // 2)
    a.add_(b)
    return view.flatten(1)


def summed_into_zeros(a, b):
    out = torch.zeros(a.shape, dtype=a.dtype)
    out += a
    return out.sub_(b)


def without_gradient(a, b):
    with torch.no_grad():
        gate, scale = b.sigmoid(), b.abs().mean()
    return a * gate + scale


def swapped_halves(a, b):
    left, right = a.chunk(2, dim=-1)
    return torch.cat([right, left * b[:, : W // 2]], 1)


FUNCTIONS = [
    lambda a, b: a + b,
    lambda a, b: b + a.relu(),
    lambda a, b: F.gelu(a + b),
    lambda a, b: a * b.tanh() - 0.5,
    lambda a, b: 1 - a / (2 + b**2),
    lambda a, b: torch.add(a, b, alpha=2),
    lambda a, b: torch.where(a > 0.1, a, b),
    lambda a, b: a + b.sum(1, keepdim=True),
    lambda a, b: a * b.norm(dim=-1).unsqueeze(-1),
    lambda a, b: a + b.mean(0),
    lambda a, b: a - b.mean(0, keepdim=True),
    lambda a, b: a / (1 + b.abs().max()),
    lambda a, b: a / a.size(0) + len(b),
    lambda a, b: a + torch.arange(a.size(0)).view(-1, 1) / 100,
    lambda a, b: a + torch.randn_like(b),
    lambda a, b: a + b[0] + b[:1],
    lambda a, b: a + b.flip(0),
    lambda a, b: a + b[torch.arange(len(b)) // 2],
    lambda a, b: a + b[-1 - torch.arange(len(b))],
    lambda a, b: a + b.cumsum(0) / 50 + b.cumsum(1),
    lambda a, b: a @ (b.t() @ b / 100).tanh(),
    lambda a, b: torch.cat([a, b])[: len(a)] + torch.cat([a[3:], b[:3]]),
    lambda a, b: torch.stack([a, b.exp().clamp(max=3)]).sum(0),
    lambda a, b: torch.stack([a, b + 0.3]).max(0)[0],
    lambda a, b: torch.stack([a, b])[1],
    lambda a, b: torch.stack([a, b], dim=-1).mean(-1),
    lambda a, b: torch.stack([a, b], dim=1).transpose(1, 2).reshape(len(a), -1)[..., :W],
    lambda a, b: a.view(-1, 2).flip(1).reshape(-1, W),
    lambda a, b: F.normalize(a + 1) + F.normalize(b + 1, dim=0),
    lambda a, b: a + b.detach(),
    lambda a, b: F.relu(a + 0.1, inplace=True),
    lambda a, b: (a * 2).float().double().tanh_(),
    lambda a, b: a * F.cosine_similarity(a + 1, b - 1)[:, None],
    lambda a, b: sum([a, b, a]),
    added_in_place,
    changed_after_a_reader,
    changed_through_a_view,
    changed_under_a_view,
    summed_into_zeros,
    without_gradient,
    swapped_halves,
]


def random_steps(rng, make_layer):
    """Each step reads two earlier results, mostly recent ones."""
    steps, modules = [], nn.ModuleList()
    for place in range(rng.randint(2, 9)):
        kind = rng.choice(["layer", "layer", "module", "function", "function"])
        shared = [step[1] for step in steps if step[0] == kind and rng.random() < 0.1]
        if kind == "function":
            what = rng.choice(FUNCTIONS)
        elif shared:
            what = shared[0]
        else:
            what = len(modules)
            modules.append(make_layer() if kind == "layer" else rng.choice(MODULES)())
        steps.append((kind, what, min(rng.randint(0, 4) // 4, place), rng.randint(0, place)))
    return steps, modules


def run_steps(net, x, edges):
    results, last_use = [x], {}
    for place, (_, _, back, other) in enumerate(net.steps):
        last_use |= {place - back: place, other: place}
    for place, (kind, what, back, other) in enumerate(net.steps):
        a, b = results[place - back], results[other]
        if kind == "layer":
            results.append(net.parts[what](a, edges))
        else:
            step = what if kind == "function" else lambda a, _: net.parts[what](a)  # noqa: B023
            is_typed = isinstance(a, dict)
            results.append({k: step(a[k], b[k]) for k in a if k in b} if is_typed else step(a, b))
        # As in a hand-written forward, a result that nobody names any more is let go.
        for old in [old for old in range(place + 1) if last_use.get(old, 0) <= place]:
            results[old] = None
        del a, b
    return results[-1]


def random_net(rng, make_layer):
    steps, parts = random_steps(rng, make_layer)
    return Net(run_steps, parts=parts, steps=steps).train(rng.random() < 0.7)


@pytest.mark.parametrize("seed", range(MODELS))
def test_random_model_of_one_node_type(seed):
    rng = random.Random(seed)
    torch.manual_seed(seed)
    data = graph()
    net = random_net(rng, lambda: rng.choice(LAYERS + ONE_TYPE_LAYERS)())
    subgraph_type = rng.choice(["directional", "directional", "induced", "bidirectional"])
    batch = batch_of(data, [3, 2, 2][: rng.randint(1, 3)], subgraph_type=subgraph_type)
    assert batch.num_nodes < NODES
    assert_as_plain(net, batch, *([data.x] if rng.random() < 0.5 else []))


@pytest.mark.parametrize("seed", range(MODELS // 3))
def test_random_model_of_several_node_types(seed):
    rng = random.Random(seed)
    torch.manual_seed(seed)
    relations = [WRITES, WRITTEN, CITES, ("author", "rev_employs", "school"), WORKS]
    data = typed_graph(relations)

    def make_layer():
        convs = {name: rng.choice(LAYERS)() for name in relations}
        return pyg.HeteroConv(convs, rng.choice(["sum", "sum", "mean", "max"]))

    batch = batch_of(data, [4, 3, 2][: rng.randint(2, 3)])
    assert_as_plain(
        random_net(rng, make_layer), batch, *([data.x_dict] if rng.random() < 0.5 else [])
    )
