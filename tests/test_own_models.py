"""Users' own models reach the plain model's accuracy on real graphs through `to_minibatch`."""

import copy
import itertools
import shutil

import pytest
import torch
import torch.nn.functional as F
from torch_geometric.datasets import Amazon
from torch_geometric.nn import SAGEConv, to_hetero

from pyg_sage_ext import NeighborLoader, read_graph, to_minibatch, use_backend

pytestmark = pytest.mark.slow


class Net(torch.nn.Module):
    """PyG's layers, so that the plain call runs no code of ours."""

    def __init__(self, classes, width=64):
        super().__init__()
        self.conv1, self.conv2 = SAGEConv((-1, -1), width), SAGEConv(width, width)
        self.norm, self.dropout = torch.nn.LayerNorm(width), torch.nn.Dropout(0.5)
        self.head = torch.nn.Linear(width, classes)

    def forward(self, x, edge_index):
        x = self.dropout(self.norm(self.conv1(x, edge_index)).relu())
        return self.head(x + self.conv2(x, edge_index).relu())


def train(model, predict, loader, seeds, epochs):
    """`seeds` picks the part of a batch that has the labels."""
    torch.manual_seed(1)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.005, weight_decay=5e-4)
    # The two models draw other dropout masks, and at a constant rate accuracy swings by 0.04.
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, epochs)
    with use_backend("numba"):
        for _ in range(epochs):
            for batch in loader:
                optimizer.zero_grad()
                labels = seeds(batch).y[: seeds(batch).batch_size]
                F.cross_entropy(predict(batch)[: len(labels)], labels).backward()
                optimizer.step()
            schedule.step()
    model.eval()


def accuracy(scores, y, mask):
    return float((scores.argmax(1) == y)[mask].float().mean())


@pytest.fixture
def photo(shared_data, tmp_path):
    shutil.copytree(shared_data / "Photo" / "raw", tmp_path / "Photo" / "raw")
    return Amazon(tmp_path, "Photo")[0]


def test_a_hand_written_model_on_photo(photo):
    data = photo
    is_train = torch.rand(data.num_nodes) < 0.6
    loader = NeighborLoader(data, [10, 5], is_train, batch_size=512, shuffle=True)
    plain = Net(8)
    plain(data.x, data.edge_index[:, :1])  # sets the lazy widths
    model = copy.deepcopy(plain)
    fast = to_minibatch(model)

    train(plain, lambda batch: plain(batch.x, batch.edge_index), loader, lambda batch: batch, 15)
    train(model, fast, loader, lambda batch: batch, 15)

    with torch.no_grad():
        theirs, ours = (
            accuracy(net(data.x, data.edge_index), data.y, ~is_train) for net in (plain, model)
        )
    assert ours >= max(theirs - 0.01, 0.93)


class OGBNet(torch.nn.Module):
    """The GraphSAGE that OGB's examples train."""

    def __init__(self, *widths):
        super().__init__()
        self.convs = torch.nn.ModuleList(SAGEConv(*pair) for pair in itertools.pairwise(widths))
        self.norms = torch.nn.ModuleList(map(torch.nn.BatchNorm1d, widths[1:-1]))

    def forward(self, x, adj_t):
        for conv, norm in zip(self.convs, self.norms, strict=False):
            x = F.dropout(F.relu(norm(conv(x, adj_t))), 0.5, self.training)
        return self.convs[-1](x, adj_t).log_softmax(dim=-1)


@pytest.mark.filterwarnings("ignore:to_minibatch loses")  # at the first of its two norms
def test_ogbs_model_trains_on_photo_and_is_scored_by_inference(photo):
    is_train = torch.rand(photo.num_nodes) < 0.6
    loader = NeighborLoader(photo, [10, 5], is_train, batch_size=512, shuffle=True)
    plain = OGBNet(photo.num_features, 64, 64, 8)
    fast = to_minibatch(copy.deepcopy(plain))

    train(plain, lambda batch: plain(batch.x, batch.edge_index), loader, lambda batch: batch, 15)
    train(fast, fast, loader, lambda batch: batch, 15)

    scores = fast.inference(photo, ~is_train)
    with torch.no_grad():
        theirs = accuracy(plain(photo.x, photo.edge_index), photo.y, ~is_train)
        plain.load_state_dict(fast.state_dict())
        expected = plain(photo.x, photo.edge_index)[~is_train]
    torch.testing.assert_close(scores, expected, rtol=1e-4, atol=1e-4)
    ours = accuracy(scores, photo.y[~is_train], slice(None))
    assert ours >= max(theirs - 0.01, 0.93)


def test_a_to_hetero_model_on_acm(shared_data):
    data = read_graph(graph=shared_data / "acm" / "graph.yaml")
    papers = data["paper"]
    papers.x = papers.x.to_dense()
    data["author"].x = torch.ones(data["author"].num_nodes, 1)
    data["subject"].x = torch.eye(data["subject"].num_nodes)
    loader = NeighborLoader(
        data, [10, 10], ("paper", papers.train_mask), batch_size=64, shuffle=True
    )
    plain = to_hetero(Net(3), data.metadata())
    plain(data.x_dict, data.edge_index_dict)  # sets the lazy widths
    model = copy.deepcopy(plain)
    fast = to_minibatch(model)

    def whole(net, graph):
        return net(graph.x_dict, graph.edge_index_dict)["paper"]

    train(plain, lambda batch: whole(plain, batch), loader, lambda batch: batch["paper"], 15)
    train(model, lambda batch: fast(batch)["paper"], loader, lambda batch: batch["paper"], 15)

    with torch.no_grad():
        theirs, ours = (
            accuracy(whole(net, data), papers.y, papers.test_mask) for net in (plain, model)
        )
    assert ours >= max(theirs - 0.02, 0.8)
