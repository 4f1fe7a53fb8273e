"""Models drawn at random from layers, modules, functions and the less usual things in torch."""

import torch
import torch.nn.functional as F
import torch_geometric.nn as pyg
from torch import nn
from torch.utils.checkpoint import checkpoint

import pyg_sage_ext as ext
from tests.nn.deferred.common import (
    CITES,
    SEEDS,
    WORKS,
    WRITES,
    WRITTEN,
    Net,
    batch_of,
    graph,
    typed_graph,
)
from tests.nn.deferred.common import WIDTH as W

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
    lambda: pyg.GINConv(pyg.MLP([W, W, W], act="tanh")),
    lambda: pyg.TransformerConv(W, W // 2, heads=2),
]
ONE_TYPE_LAYERS = [
    lambda: pyg.SAGEConv(W, W, flow="target_to_source"),
    lambda: pyg.GCNConv(W, W),
    lambda: pyg.GATConv(W, W),
    lambda: pyg.GATv2Conv(W, W),
    lambda: pyg.SGConv(W, W, K=2),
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


def clamped_unseen(net, a, b):
    a = a + b
    with torch.no_grad():
        a.clamp_(-1, 1)
    return a


def view_scaled_unseen(net, a, b):
    a = a - b
    with torch.no_grad():
        a[:, 1:].mul_(0.5)
    return a * net.q


def changed_through_data(net, a, b):
    a = a * 1
    before = a + b
    a.data.mul_(2)
    return a - before


def averaged_parameter(net, a, b):
    out = a + net.p
    net.p.data = 0.9 * net.p.data + 0.1 * b.mean(0).data
    return out - net.p / 2


def averaged_buffer(net, a, b):
    out = a - net.centre
    net.centre.data.mul_(0.9).add_(0.1)
    return out


def replaced_buffer(net, a, b):
    net.centre = 0.5 * net.centre + b.detach()[:SEEDS].mean(0)
    return a + net.centre


def halved_weight(net, a, b):
    out, w = a, torch.ones(W, dtype=a.dtype)
    for part in a, b:
        out = out + (w + part)
        w *= 0.5
    return out


def changed_after_numpy(net, a, b):
    a = a + b
    array = a.detach().numpy()
    a.mul_(2)
    return a + torch.from_numpy(array.copy())


def changed_by_numpy(net, a, b):
    a = a + 1
    before, array = a - b, a.detach().numpy()
    between = a + b
    array *= 2
    return before + between + a


def buffer_changed_by_numpy(net, a, b):
    out = a + net.centre
    net.centre.numpy()[0] += 1
    return out


def drawn_anew(net, a, b):
    noise = a.detach() + 1
    return a + noise + nn.init.uniform_(noise)


def checkpointed(net, a, b):
    return checkpoint(lambda h: h * net.p * net.q.sigmoid(), a, use_reentrant=False)


def checkpointed_across_rows(net, a, b):
    return checkpoint(lambda g, h: (g * net.q.exp()).softmax(0) + h, a, b, use_reentrant=False)


def in_inference_mode(net, a, b):
    with torch.inference_mode():
        gate = b.sigmoid()
        gate *= net.q
    return a * gate.clone()


def with_gradient(net, a, b):
    with torch.enable_grad():
        return a + b.relu()


def of_the_seeds(net, a, b):
    return a + b[:SEEDS].tanh().mean(0)


def of_the_seeds_and_then_all(net, a, b):
    return a[:SEEDS].sum(0) / 9 + a[: 3 * SEEDS].std() + b / (1 + a.abs().max())


def written_after_the_seeds_are_read(net, a, b):
    a = a + b
    mean = a[:SEEDS].mean(0)
    a[1] = 0
    return a + mean


def seeds_changed_in_place(net, a, b):
    a = a - b
    a[:SEEDS] += 1
    return a


def branched(net, a, b):
    return a + b if a[:SEEDS].sum() > 0 else a - b


def frozen_after_use(net, a, b):
    scale = net.q.detach().clone().requires_grad_()
    out = a + scale
    scale.requires_grad_(False).zero_()
    return out


EFFECTS = [
    clamped_unseen,
    view_scaled_unseen,
    changed_through_data,
    averaged_parameter,
    averaged_buffer,
    replaced_buffer,
    halved_weight,
    changed_after_numpy,
    changed_by_numpy,
    buffer_changed_by_numpy,
    drawn_anew,
    checkpointed,
    checkpointed_across_rows,
    in_inference_mode,
    with_gradient,
    of_the_seeds,
    of_the_seeds_and_then_all,
    written_after_the_seeds_are_read,
    seeds_changed_in_place,
    branched,
    frozen_after_use,
]


def random_steps(rng, make_layer):
    """Each step reads two earlier results, mostly recent ones."""
    steps, modules = [], nn.ModuleList()
    for place in range(rng.randint(2, 9)):
        kind = rng.choice(["layer", "layer", "module", "function", "effect"])
        shared = [step[1] for step in steps if step[0] == kind and rng.random() < 0.1]
        if kind in ("function", "effect"):
            what = rng.choice(FUNCTIONS if kind == "function" else EFFECTS)
        elif shared:
            what = shared[0]
        else:
            what = len(modules)
            modules.append(make_layer() if kind == "layer" else rng.choice(MODULES)())
        steps.append((kind, what, min(rng.randint(0, 4) // 4, place), rng.randint(0, place)))
    return steps, modules


def as_function(net, kind, what):
    if kind == "module":
        return lambda a, _: net.parts[what](a)
    return what if kind == "function" else lambda a, b: what(net, a, b)


def run_steps(net, x, edges):
    results, last_use = [x], {}
    for features in (x.values() if isinstance(x, dict) else [x]) if net.scales_input else ():
        features[:, :3].div_(2)
    for place, (_, _, back, other) in enumerate(net.steps):
        last_use |= {place - back: place, other: place}
    for place, (kind, what, back, other) in enumerate(net.steps):
        a, b = results[place - back], results[other]
        if kind == "layer":
            results.append(net.parts[what](a, edges))
        else:
            step = as_function(net, kind, what)
            is_typed = isinstance(a, dict)
            results.append({k: step(a[k], b[k]) for k in a if k in b} if is_typed else step(a, b))
        # As in a hand-written forward, a result that nobody names any more is let go.
        for old in [old for old in range(place + 1) if last_use.get(old, 0) <= place]:
            results[old] = None
        del a, b
    return results[-1]


def random_net(rng, make_layer):
    steps, parts = random_steps(rng, make_layer)
    own = {name: nn.Parameter(torch.randn(W)) for name in "pq"}
    net = Net(run_steps, parts=parts, steps=steps, scales_input=rng.random() < 0.1, **own)
    net.register_buffer("centre", torch.randn(W, dtype=torch.float64))
    return net.train(rng.random() < 0.7)


def random_case(rng, is_typed):
    """A model, a graph and a batch of it."""
    if not is_typed:
        data, net = graph(), random_net(rng, lambda: rng.choice(LAYERS + ONE_TYPE_LAYERS)())
        subgraph_type = rng.choice(["directional", "directional", "induced", "bidirectional"])
        return (
            net,
            data,
            batch_of(data, [3, 2, 2][: rng.randint(1, 3)], subgraph_type=subgraph_type),
        )
    relations = [WRITES, WRITTEN, CITES, ("author", "rev_employs", "school"), WORKS]
    data = typed_graph(relations)

    def make_layer():
        convs = {name: rng.choice(LAYERS)() for name in relations}
        return pyg.HeteroConv(convs, rng.choice(["sum", "sum", "mean", "max"]))

    return random_net(rng, make_layer), data, batch_of(data, [4, 3, 2][: rng.randint(2, 3)])
