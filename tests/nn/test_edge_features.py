"""Layers and models with ``edge_dim``, against their formulas, one target at a time."""

import copy

import pytest
import torch
import torch.nn.functional as F

import pyg_sage_ext as ext
from pyg_sage_ext.nn.inference import infer_typed
from pyg_sage_ext.nn.plans import run_minibatch
from pyg_sage_ext.nn.recipes import VARIANTS
from pyg_sage_ext.nn.typed_model import TypedGraphSAGE
from pyg_sage_ext.ops.adjacency import Adjacency
from pyg_sage_ext.ops.blocks import MiniBatch
from pyg_sage_ext.ops.trimming import trim, whole_block
from tests.nn.common import F64, assert_same, layer, random_graph

variants = pytest.mark.parametrize("variant", VARIANTS)
_REDUCE = {
    "mean": lambda rows: rows.mean(0),
    "sum": lambda rows: rows.sum(0),
    "max": lambda rows: rows.max(0).values,
    "min": lambda rows: rows.min(0).values,
}


def graph(nodes=12, edges=40):
    x, edge_index = random_graph(nodes, edges)
    edge_attr, weight = torch.randn(edges, 3, dtype=F64), torch.randn(edges, dtype=F64)
    return x.requires_grad_(), edge_index, edge_attr.requires_grad_(), weight.requires_grad_()


def by_formula(conv, source, target, edge_index, edge_attr, weight=None):
    is_lstm, is_gcn = isinstance(conv, ext.LSTMSAGEConv), isinstance(conv, ext.GCNSAGEConv)
    pools, width = not is_lstm and conv.project, source.size(1)
    if pools:
        messages = (conv.lin(source[edge_index[0]]) + conv.lin_edge(edge_attr)).relu()
    else:
        messages = torch.cat([source[edge_index[0]], edge_attr], dim=1)
    messages = messages if weight is None else messages * weight[:, None]
    rows = []
    for node in range(len(target)):
        own = messages[edge_index[1] == node]
        if is_lstm:
            state = conv.lstm(own)[0][-1] if len(own) else own.new_zeros(conv.lstm.hidden_size)
            rows.append(conv.lin_l(state))
            continue
        if is_gcn:
            own = torch.cat([own, F.pad(target[node : node + 1], (0, edge_attr.size(1)))])
        own = own if len(own) else own.new_zeros(1, own.size(1))
        names = conv.aggr if isinstance(conv.aggr, list) else [conv.aggr]
        parts = torch.stack([_REDUCE[name](own) for name in names])
        if pools:
            rows.append(conv.lin_l(parts.flatten()))
        else:
            nodes, edges = parts[:, :width].flatten(), parts[:, width:].flatten()
            rows.append(conv.lin_l(nodes) + conv.lin_edge(edges))
    out = torch.stack(rows)
    return out + conv.lin_r(target) if conv.root_weight else out


def watched(conv):
    """The same weights, on the path through propagate."""
    twin = copy.copy(conv)
    twin._message_forward_hooks = {0: lambda *_: None}
    return twin


@variants
@pytest.mark.parametrize("weighted", [False, True])
def test_layer_follows_its_formula(variant, weighted, backend, device):
    conv = layer(variant, 5, 4, edge_dim=3).eval().to(device)
    x, edge_index, edge_attr, weight = (each.to(device) for each in graph())
    weight = weight if weighted else None
    inputs = [x, edge_attr, *conv.parameters(), *([weight] if weighted else [])]
    for each in conv, watched(conv):
        got = each(x, edge_index, edge_weight=weight, edge_attr=edge_attr)
        assert_same(got, by_formula(conv, x, x, edge_index, edge_attr, weight), inputs)


@variants
def test_block_carries_features_through_a_typed_model(variant):
    buys, bought, knows = ("u", "buys", "i"), ("i", "rev_buys", "u"), ("u", "knows", "u")
    x = {"u": torch.randn(9, 5, dtype=F64), "i": torch.randn(7, 5, dtype=F64)}
    edges = {buys: torch.randint(7, (2, 30)), knows: torch.randint(9, (2, 20))}
    features = {buys: torch.randn(30, 2, dtype=F64)}
    options = {"variant": variant, "edge_dims": {buys: 2, bought: 2}, "seed_types": ["u"]}
    net = TypedGraphSAGE({"u": 5, "i": 5}, [buys, bought, knows], 6, 2, **options).double().eval()
    expected = net(x, edges, None, features)["u"]

    edges[bought], features[bought] = edges[buys].flip(0), features[buys]
    sizes = {name: (len(x[name[0]]), len(x[name[2]])) for name in edges}
    whole = {
        name: whole_block(index, *sizes[name]).with_batch_attr(features.get(name))
        for name, index in edges.items()
    }
    batch = trim(whole, {"u": 3}, 2).to(torch.device("cpu"))
    in_place = MiniBatch({k: torch.arange(len(v)) for k, v in x.items()}, batch.blocks, batch.sizes)
    adjacencies = {
        name: Adjacency.from_edge_index(index, *sizes[name], edge_attr=features.get(name))
        for name, index in edges.items()
    }
    for nodes in None, torch.tensor([4, 1]):
        got = infer_typed(net, x, adjacencies, {"u": nodes}, batch_size=4)["u"]
        torch.testing.assert_close(got, expected if nodes is None else expected[nodes])
    for each in batch, in_place:
        expected = net(x, edges, None, features)["u"][:3]
        assert_same(run_minibatch(net, each, x)["u"], expected, net.parameters())
