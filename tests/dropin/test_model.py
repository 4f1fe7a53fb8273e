import pytest
import torch
import torch.nn.functional as F
import torch_geometric.nn as pyg
from torch_geometric import EdgeIndex
from torch_geometric.data import Data

import pyg_sage_ext as ext
from tests.dropin.common import FUSED, assert_as_pyg, from_both, models, takes
from tests.nn.common import F64, assert_same, random_graph

NORMS = [None, "batch_norm", "layer_norm", "graph_norm", "instance_norm", "pair_norm"]


def graph():
    return Data(*random_graph(50, 200, 6))


@pytest.mark.parametrize("norm", [*NORMS, torch.nn.LayerNorm(8)], ids=str)
@pytest.mark.parametrize("jk", [None, "last", "cat", "max", "lstm"])
def test_norms_and_jumping_knowledge_give_pygs_numbers(norm, jk):
    data, pair = graph(), models(6, 8, 3, 4, dropout=0.2, norm=norm, jk=jk)
    graphs = {"batch": torch.arange(50) // 20, "batch_size": 3}
    assert_as_pyg(pair, FUSED, data.x, data.edge_index, **graphs)
    torch.testing.assert_close(*(net.state_dict() for net in pair))


@pytest.mark.parametrize(
    "act",
    [None, "leaky_relu", "prelu", torch.relu_, F.elu, torch.nn.ReLU(inplace=True)],
    ids=lambda act: getattr(act, "__name__", str(act)),
)
@pytest.mark.parametrize("options", [{}, {"act_first": True, "normalize": True}], ids=str)
def test_every_activation_gives_pygs_numbers(act, options):
    data = graph()
    assert_as_pyg(models(6, 8, 3, act=act, **options), FUSED, data.x, data.edge_index)


def test_one_layer_model_takes_a_pair():
    (x, edge_index), target = random_graph(), torch.randn(11, 3, dtype=F64)
    assert_as_pyg(models((5, 3), 8, 1), FUSED, (x, target), edge_index)


def test_reset_draws_pygs_weights():
    pair = models(6, 8, 2, 3, project=True, aggr="lstm", norm="batch_norm", jk="lstm")
    for net in pair:
        torch.manual_seed(7)
        net.reset_parameters()
    torch.testing.assert_close(*(net.state_dict() for net in pair), rtol=0, atol=0)


@pytest.mark.parametrize("kind", [torch.clone, EdgeIndex])
def test_trimming_by_hop_counts_gives_pygs_numbers(kind):
    batch = next(iter(ext.NeighborLoader(graph(), [2, 2, 2], batch_size=3)))
    counts = {
        "num_sampled_nodes_per_hop": batch.num_sampled_nodes,
        "num_sampled_edges_per_hop": batch.num_sampled_edges,
    }
    pair, edges = models(6, 8, 3, 4), kind(batch.edge_index)
    assert_as_pyg(pair, FUSED, batch.x, edges, edge_attr=torch.rand(batch.num_edges, 2), **counts)
    weight = torch.rand(batch.num_edges, dtype=F64)
    outs = (pair[0](batch.x, edges, weight, **given)[:3] for given in (counts, {}))
    assert_same(*outs, pair[0].parameters())


@pytest.mark.parametrize("options", [{}, {"jk": "last", "norm": "batch_norm"}, {"aggr": "std"}])
@pytest.mark.parametrize("given", [{}, {"cache": True, "progress_bar": True, "device": "cpu"}])
@pytest.mark.parametrize("fanout", [-1, 2])
def test_inference_gives_pygs_numbers(options, given, fanout):
    outs = []
    for net in models(6, 8, 2, 3, **options):
        torch.manual_seed(4)
        loader = ext.NeighborLoader(graph(), [fanout], batch_size=16)
        outs.append(net.eval().inference(loader, **given))
    torch.testing.assert_close(*outs)
    assert not outs[0].requires_grad


def test_inference_takes_a_loader_with_its_own_batches():
    data, net = graph(), models(6, 8, 2, 3)[0].eval()
    batches = torch.utils.data.BatchSampler(range(50), 16, drop_last=False)
    with takes(FUSED):
        got = net.inference(ext.NeighborLoader(data, [-1], batch_sampler=batches))
    torch.testing.assert_close(got, net(data.x, data.edge_index))


def test_inference_follows_a_backward_sampler():
    data = graph()
    sampler = ext.NeighborSampler(data, [-1], sample_direction="backward")
    loader = ext.NeighborLoader(data, [-1], neighbor_sampler=sampler, batch_size=16)
    torch.testing.assert_close(*(net.eval().inference(loader) for net in models(6, 8, 2)))


@pytest.mark.parametrize("norm", [None, "batch_norm"])
def test_forward_of_a_subclass_may_call_forward_batch(norm):
    class OnBatches(ext.GraphSAGE):
        def forward(self, batch):
            return self.forward_batch(batch)

    net, theirs = OnBatches(6, 8, 2, norm=norm).double(), models(6, 8, 2, norm=norm)[1]
    net.load_state_dict(theirs.state_dict())
    batch = next(iter(ext.NeighborLoader(graph(), [3, 3], batch_size=4)))
    torch.testing.assert_close(net(batch), theirs(batch.x, batch.edge_index)[:4])


def test_inference_runs_a_subclasss_step():
    def build(library):
        class Shifted(library.GraphSAGE):
            def inference_per_layer(self, *arguments):
                return super().inference_per_layer(*arguments) + 1

        return Shifted(6, 8, 2).eval()

    loader = ext.NeighborLoader(graph(), [-1], batch_size=16)
    torch.testing.assert_close(*(net.inference(loader) for net in from_both(build)))


def test_inference_needs_evaluation_mode():
    with pytest.raises(AssertionError, match=r"model\.eval"):
        models(6, 8, 2)[0].inference(ext.NeighborLoader(graph(), [-1]))


def test_subclass_keeps_its_own_classifier():
    def build(library):
        class Classifier(library.GraphSAGE):
            def __init__(self):
                super().__init__(6, 8, 2)
                self.classifier = torch.nn.Sequential(torch.nn.Linear(8, 8))

            def forward(self, x, edge_index):
                return self.classifier(super().forward(x, edge_index))

        net = Classifier()
        net.reset_parameters()
        return net

    data = graph()
    assert_as_pyg(from_both(build), FUSED, data.x, data.edge_index)


def test_other_layers_may_stand_among_ours():
    batch, pair = next(iter(ext.NeighborLoader(graph(), [3, 3], batch_size=4))), models(6, 8, 2)
    pair[0].convs[0] = pair[1].convs[0] = pyg.GCNConv(6, 8).double()
    assert_as_pyg(pair, FUSED, batch.x, batch.edge_index)
    expected = pair[1](batch.x, batch.edge_index)[:4]
    torch.testing.assert_close(pair[0].forward_batch(batch), expected)


def test_state_passes_between_the_libraries():
    data, ours, theirs = graph(), ext.GraphSAGE(-1, 8, 2), pyg.GraphSAGE(6, 8, 2)
    ours.load_state_dict(theirs.state_dict())
    back = pyg.GraphSAGE(6, 8, 2)
    back.load_state_dict(ours.state_dict())
    assert_as_pyg((ours.double(), back.double()), FUSED, data.x, data.edge_index)
    torch.testing.assert_close(back.state_dict(), theirs.double().state_dict())
