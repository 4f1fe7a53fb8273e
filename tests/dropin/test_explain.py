import pytest
import torch
import torch_geometric.nn as pyg
from torch_geometric.explain import Explainer, GNNExplainer, GraphMaskExplainer, PGExplainer
from torch_geometric.explain.algorithm.utils import clear_masks, set_masks
from torch_geometric.utils import get_embeddings

import pyg_sage_ext as ext
from tests.dropin.common import FUSED, PROPAGATE, each_variant, from_both, simple_graph, takes
from tests.dropin.test_containers import METADATA, TwoLayers, hetero_graph
from tests.nn.common import F64, assert_same, layer

CLASSES = {"mode": "multiclass_classification", "task_level": "node", "return_type": "raw"}
MASKS = {"node_mask_type": "attributes", "edge_mask_type": "object"}


def test_edge_mask_scales_messages_and_has_a_gradient():
    x, edge_index = torch.tensor([[1.0], [3.0], [10.0]]), torch.tensor([[0, 1], [2, 2]])
    conv, mask = ext.SAGEConv(1, 1, root_weight=False, bias=False), torch.tensor([1.0, 0.0])
    torch.nn.init.ones_(conv.lin_l.weight)
    set_masks(conv, mask.requires_grad_(), edge_index, apply_sigmoid=False)
    out = conv(x, edge_index)[2]
    out.backward()
    assert (out.item(), mask.grad.tolist()) == (0.5, [0.5, 1.5])


@each_variant
@pytest.mark.parametrize("weighted", [False, True])
def test_edge_mask_acts_as_a_weight_until_cleared(variant, weighted):
    (x, edge_index), net = simple_graph(), ext.GraphSAGE(5, 6, 2, variant=variant).double().eval()
    edge_index = edge_index[:, torch.randperm(edge_index.size(1))]
    mask, weight = torch.rand(2, edge_index.size(1), dtype=F64)
    weight, mask = weight if weighted else None, mask.requires_grad_()
    before = net(x, edge_index, weight)
    expected = net(x, edge_index, mask * weight if weighted else mask)
    set_masks(net, mask, edge_index, apply_sigmoid=False)
    with takes(PROPAGATE):
        assert_same(net(x, edge_index, weight), expected, [x, mask])
    clear_masks(net)
    with takes(FUSED):
        assert torch.equal(net(x, edge_index, weight), before)


def test_subclass_built_after_its_parent_honours_the_mask():
    class Child(ext.SAGEConv):
        pass

    (x, edge_index), parent, child = simple_graph(), layer("mean", 5, 4), Child(5, 4).double()
    child.load_state_dict(parent.state_dict())
    mask = torch.rand(edge_index.size(1), dtype=F64)
    set_masks(child, mask, edge_index, apply_sigmoid=False)
    torch.testing.assert_close(child(x, edge_index), parent(x, edge_index, edge_weight=mask))


def explained(net, algorithm, x, edges):
    torch.manual_seed(5)
    if algorithm is PGExplainer:
        explainer = Explainer(net, algorithm(1), "phenomenon", CLASSES, edge_mask_type="object")
        target = torch.arange(12) % 3
        explainer.algorithm.train(0, net, x, edges, target=target, index=2)
        return explainer(x, edges, target=target, index=2)
    options = {"num_layers": 2, "log": False} if algorithm is GraphMaskExplainer else {}
    return Explainer(net, algorithm(epochs=5, **options), "model", CLASSES, **MASKS)(
        x, edges, index=2
    )


@pytest.mark.parametrize("algorithm", [GNNExplainer, PGExplainer, GraphMaskExplainer])
def test_explainers_find_what_they_find_for_pygs_model(algorithm):
    x, edge_index = simple_graph()
    ours, theirs = (
        explained(net.float(), algorithm, x.detach().float(), edge_index)
        for net in from_both(lambda library: library.GraphSAGE(5, 6, 2, 3))
    )
    assert ours.edge_mask.any()
    for name in theirs.available_explanations:
        torch.testing.assert_close(ours[name], theirs[name])


def test_heterogeneous_explanation_is_pygs():
    class Users(torch.nn.Module):
        def __init__(self, library):
            super().__init__()
            self.net = pyg.to_hetero(TwoLayers(library, aggr="mean"), METADATA)

        def forward(self, x, edge_index):
            return self.net(x, edge_index)["user"]

    x, edges = hetero_graph()
    x = {name: rows.detach().float() for name, rows in x.items()}
    ours, theirs = (explained(net.float(), GNNExplainer, x, edges) for net in from_both(Users))
    torch.testing.assert_close(ours.edge_mask_dict, theirs.edge_mask_dict)
    torch.testing.assert_close(ours.node_mask_dict, theirs.node_mask_dict)


def test_embeddings_are_collected_from_each_layer():
    x, edge_index = simple_graph()
    pair = from_both(lambda library: library.GraphSAGE(5, 6, 3, 2))
    with takes(FUSED):
        got = get_embeddings(pair[0], x, edge_index)
    torch.testing.assert_close(got, get_embeddings(pair[1], x, edge_index))
