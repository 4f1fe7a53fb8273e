"""Run in a fresh process, because PyG generates each class's propagate from its first instance."""

import sys

import torch
import torch_geometric.nn as pyg
from torch_geometric.explain.algorithm.utils import set_masks

import pyg_sage_ext as ext

BUILDERS = {
    "pyg": pyg.SAGEConv,
    "ours": ext.SAGEConv,
    "accelerated": lambda *arguments, **options: ext.accelerate(
        pyg.SAGEConv(*arguments, **options)
    ),
}
X, EDGES = torch.tensor([[1.0], [3.0], [10.0]]), torch.tensor([[0, 1], [2, 2]])
MATRIX = torch.sparse_coo_tensor(EDGES.flip(0), torch.ones(2), (3, 3)).to_sparse_csr()

with ext.use_backend("scatter"):
    for name in sys.argv[1:]:
        BUILDERS[name](1, 1, aggr="lstm")  # has no sparse product
    for name in sys.argv[1:]:
        conv = BUILDERS[name](1, 1, root_weight=False, bias=False)
        torch.nn.init.ones_(conv.lin_l.weight)
        if name != "pyg":
            assert conv(X, MATRIX)[2] == torch.jit.script(conv)(X, MATRIX)[2] == 2, name
            conv.register_propagate_forward_hook(lambda *_: None)
            assert conv(X, MATRIX)[2] == 2, name
        set_masks(conv, torch.tensor([1.0, 0.0]), EDGES, apply_sigmoid=False)
        assert conv(X, EDGES)[2] == 0.5, name
