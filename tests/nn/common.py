"""Small graphs, and each layer's formula written out with dense matrices."""

import torch

import pyg_sage_ext as ext
from pyg_sage_ext.nn.recipes import VARIANTS

F64 = torch.float64
KERNEL_VARIANTS = ["mean", "gcn", "meanpool", "maxpool"]


def random_graph(nodes=12, edges=40, width=5):
    """Unsorted, with repeats and self-loops. The last node has no edges."""
    return torch.randn(nodes, width, dtype=F64), torch.randint(nodes - 1, (2, edges))


def layer(variant, *arguments, **options):
    return VARIANTS[variant](*arguments, **options).double()


def model(*arguments, **options):
    return ext.GraphSAGE(*arguments, **options).double()


def by_formula(variant, conv, source, target, edge_index, weight=None):
    messages = (conv.lin(source).relu() if "pool" in variant else source)[edge_index[0]]
    messages = messages if weight is None else messages * weight[:, None]
    rows = []
    for node in range(len(target)):
        own = messages[edge_index[1] == node]
        if variant == "gcn":
            own = torch.cat([own, target[node : node + 1]])
        own = own if len(own) else messages.new_zeros(1, messages.size(1))
        rows.append(own.max(0).values if variant == "maxpool" else own.mean(0))
    out = conv.lin_l(torch.stack(rows))
    out = out + conv.lin_r(target) if conv.root_weight else out
    out = out if conv._sage_act is None else conv._sage_act(out)
    return torch.nn.functional.normalize(out) if conv.normalize else out


def assert_same(got, expected, inputs, other_inputs=None):
    """Equal values, and equal gradients for `inputs` (of `expected`: `other_inputs`, if given)."""
    torch.testing.assert_close(got, expected)
    grad = torch.randn_like(expected)
    inputs = list(inputs)
    pairs = [(got, inputs), (expected, inputs if other_inputs is None else list(other_inputs))]
    grads = [torch.autograd.grad(*pair, grad, materialize_grads=True) for pair in pairs]
    torch.testing.assert_close(*grads)
