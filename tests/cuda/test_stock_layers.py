"""PyG's other layers and the norms that mix rows, through `to_minibatch` on the device."""

import copy

import pytest
import torch
import torch_geometric.nn as pyg

from pyg_sage_ext import GraphSAGE, to_minibatch
from tests.cuda.helpers import graph
from tests.cuda.test_loop import first_batch
from tests.kernels.triton.waits import recorded_waits


class Gine(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = pyg.GINEConv(pyg.MLP([8, 8, 3], act="tanh"), edge_dim=2)

    def forward(self, x, edge_index, edge_attr):
        return self.conv(x, edge_index, edge_attr)


class Transformer(Gine):
    def __init__(self):
        super().__init__()
        self.conv = pyg.TransformerConv(8, 3, heads=2, edge_dim=2)


# A model, and the name and shape of what it reads of each edge.
MODELS = {
    "GCN": (lambda: pyg.GCN(8, 16, 3, 3), {}),
    "weighted GCN": (lambda: pyg.GCN(8, 16, 3, 3), {"edge_weight": ()}),
    "GIN": (lambda: pyg.GIN(8, 16, 3, 3), {}),
    "GINE": (Gine, {"edge_attr": (2,)}),
    "GAT": (lambda: pyg.GAT(8, 16, 3, 3, heads=2, edge_dim=2), {"edge_attr": (2,)}),
    "GATv2": (lambda: pyg.GAT(8, 16, 3, 3, v2=True, heads=2), {}),
    "Transformer": (Transformer, {"edge_attr": (2,)}),
    "graph-wide layer norm": (lambda: pyg.GraphSAGE(8, 16, 3, 3, norm="layer_norm"), {}),
    "GCN with edges": (lambda: GraphSAGE(8, 8, 3, variant="gcn", edge_dim=2), {"edge_attr": (2,)}),
    "frozen batch norm": (lambda: pyg.GraphSAGE(8, 16, 3, 3, norm="batch_norm").eval(), {}),
}


@pytest.mark.filterwarnings("ignore:to_minibatch loses")
@pytest.mark.parametrize("name", MODELS)
def test_model_gives_the_cpus_gradients_with_no_wait(name):
    def gradients(model, batch, x, values):
        out = to_minibatch(model)(batch, x, **values)
        out.square().sum().backward()
        return [out, *(weight.grad for weight in model.parameters())]

    build, shapes = MODELS[name]
    model, data = build(), graph()
    there, moved = copy.deepcopy(model).cuda(), data.clone().cuda()
    batch = first_batch(data, fetch_features=False)
    values = {key: torch.rand(batch.num_edges, *shape) for key, shape in shapes.items()}
    expected = gradients(model, batch, data.x, values)
    batch = first_batch(moved, fetch_features=False)
    values = {key: each.cuda() for key, each in values.items()}
    with recorded_waits() as seen:
        found = gradients(there, batch, moved.x, values)
    assert all(tensor.is_cuda for tensor in found)
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-4, check_device=False)
    assert len(seen) == 0
