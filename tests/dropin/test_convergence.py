import pytest
import torch
import torch.nn.functional as F
import torch_geometric.loader
import torch_geometric.typing
from torch_geometric.data import Data
from torch_geometric.transforms import ToSparseTensor

import pyg_sage_ext as ext
from tests.dropin.common import FUSED, each_variant, models, needs_torch_sparse, takes
from tests.nn.common import assert_same

pytestmark = pytest.mark.filterwarnings("ignore:Using .NeighborSampler. without a .pyg-lib")


def communities(nodes=400, classes=4):
    """A node's own features say little of its class. Its neighbours' mean says much."""
    y, target = torch.arange(nodes) % classes, torch.arange(nodes).repeat(8)
    source = (target + classes * torch.randint(nodes, target.shape)) % nodes
    x = F.one_hot(y, 12) + 0.8 * torch.randn(nodes, 12)
    return Data(x, torch.stack([source, target]), y=y)


def whole(net, batch):
    edges = batch.adj_t if "adj_t" in batch else batch.edge_index
    return net(batch.x, edges)[: batch.batch_size]


def losses(net, run, batches):
    torch.manual_seed(3)
    optimizer, curve = torch.optim.Adam(net.parameters(), lr=0.02), []
    for batch in batches:
        optimizer.zero_grad()
        loss = F.cross_entropy(run(net, batch), batch.y[: batch.batch_size])
        loss.backward()
        optimizer.step()
        curve.append(loss.item())
    return torch.tensor(curve)


def epochs(loader, count):
    return [batch for _ in range(count) for batch in loader]


@pytest.mark.parametrize(
    ("run", "options"),
    [
        (whole, {"dropout": 0.3}),
        (whole, {"aggr": "max", "norm": "batch_norm", "jk": "cat"}),
        (ext.GraphSAGE.forward_batch, {}),
        (ext.GraphSAGE.forward_batch, {"project": True, "normalize": True, "jk": "last"}),
    ],
)
def test_training_follows_pygs_loss_curve(both_kernels, run, options):
    batches = epochs(ext.NeighborLoader(communities(), [5, 5], batch_size=50, shuffle=True), 6)
    ours, theirs = (net.float() for net in models(12, 16, 2, 4, **options))
    with takes(FUSED):
        curve = losses(ours, run, batches)
    torch.testing.assert_close(curve, losses(theirs, whole, batches), rtol=0, atol=1e-4)
    assert curve[-8:].mean() < curve[0] / 4


def test_accelerated_model_follows_pygs_loss_curve():
    batches = epochs(ext.NeighborLoader(communities(), [5, 5], batch_size=50, shuffle=True), 6)
    ours, theirs = (models(12, 16, 2, 4)[1].float() for _ in range(2))
    with takes(FUSED):
        curve = losses(ext.accelerate(ours), whole, batches)
    torch.testing.assert_close(curve, losses(theirs, whole, batches), rtol=0, atol=1e-4)


@pytest.fixture(params=["pyg-lib", "torch-sparse"])
def pyg_loader(request, monkeypatch):
    """PyG's own NeighborLoader, on the add-on named."""
    pytest.importorskip(request.param.replace("-", "_"))
    if request.param == "torch-sparse":
        monkeypatch.setattr(torch_geometric.typing, "WITH_PYG_LIB", False)

    def build(data, fanouts, **options):
        loader = torch_geometric.loader.NeighborLoader(data, fanouts, batch_size=50, **options)
        if not options:
            assert ("num_sampled_nodes" in next(iter(loader))) == (request.param == "pyg-lib")
        return loader

    return build


@pytest.mark.parametrize("run", [whole, ext.GraphSAGE.forward_batch])
def test_training_on_pygs_loader_follows_pygs_loss_curve(pyg_loader, run):
    batches = epochs(pyg_loader(communities(), [5, 5]), 6)
    ours, theirs = (net.float() for net in models(12, 16, 2, 4))
    with takes(FUSED):
        curve = losses(ours, run, batches)
    torch.testing.assert_close(curve, losses(theirs, whole, batches), rtol=0, atol=1e-4)
    assert curve[-8:].mean() < curve[0] / 4


@each_variant
def test_every_variant_learns_on_pygs_loader(pyg_loader, variant):
    batches = epochs(pyg_loader(communities(), [5, 5]), 6)
    net = ext.GraphSAGE(12, 16, 2, 4, variant=variant)
    curve = losses(net, ext.GraphSAGE.forward_batch, batches)
    assert curve[-8:].mean() < curve[0] / 3


@each_variant
@pytest.mark.parametrize("subgraph_type", ["directional", "bidirectional", "induced"])
def test_forward_batch_gives_the_seeds_of_pygs_batches(pyg_loader, variant, subgraph_type):
    data, net = communities(), ext.GraphSAGE(12, 8, 3, 4, variant=variant).eval()
    options = {"subgraph_type": subgraph_type, "shuffle": True}
    batch = next(iter(pyg_loader(data, [2, 2, 2], **options)))
    assert_same(net.forward_batch(batch), whole(net, batch), net.parameters())
    expected = whole(net, batch)
    del batch.x
    assert_same(net.forward_batch(batch, data.x), expected, net.parameters())


@needs_torch_sparse
def test_forward_batch_takes_batches_of_sparse_tensors(pyg_loader):
    batch = next(iter(pyg_loader(ToSparseTensor()(communities()), [3, 3])))
    ours, theirs = (net.float() for net in models(12, 8, 2, 4))
    with takes(FUSED):
        torch.testing.assert_close(ours.forward_batch(batch), whole(theirs, batch))


def test_forward_batch_gives_the_ends_of_pygs_links(pyg_loader):
    options = {"batch_size": 20, "neg_sampling_ratio": 1.0}
    batch = next(iter(torch_geometric.loader.LinkNeighborLoader(communities(), [3, 3], **options)))
    net, ends = ext.GraphSAGE(12, 8, 2), batch.edge_label_index
    torch.testing.assert_close(net.forward_batch(batch)[ends], net(batch.x, batch.edge_index)[ends])


def test_inference_reads_pygs_loader(pyg_loader):
    loader = pyg_loader(communities(), [-1])
    ours, theirs = (net.float().eval() for net in models(12, 8, 2, 4))
    with takes(FUSED):
        torch.testing.assert_close(ours.inference(loader), theirs.inference(loader))


def test_batch_without_hop_counts_is_still_trimmed_rightly():
    """As torch-sparse's sampler gives them, but needing no add-on."""
    batch = next(iter(ext.NeighborLoader(communities(), [3, 3], batch_size=5)))
    bare, net = Data(batch.x, batch.edge_index, batch_size=5), ext.GraphSAGE(12, 8, 2)
    assert_same(net.forward_batch(bare), whole(net, batch), net.parameters())
