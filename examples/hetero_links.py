"""Predict which items a user rates, on a graph with two node types."""

import torch
import torch.nn.functional as F
import torch_geometric.transforms as T
from torch_geometric.data import HeteroData
from torch_geometric.nn import to_hetero

from pyg_sage_ext import GraphSAGE, LinkNeighborLoader

torch.manual_seed(0)
RATES, RATED_BY = ("user", "rates", "item"), ("item", "rev_rates", "user")

# Each user rates items of one genre. Only the items' features hint at the genre.
taste, genre = torch.randint(8, (400,)), torch.randint(8, (300,))
data = HeteroData()
data["user"].x = torch.ones(400, 1)
data["item"].x = F.one_hot(genre, 8) + 0.2 * torch.randn(300, 8)
data[RATES].edge_index = ((taste[:, None] == genre) & (torch.rand(400, 300) < 0.3)).nonzero().t()

# The links to predict are kept out of the graph that carries the messages.
train, _, test = T.RandomLinkSplit(
    num_val=0.0,
    num_test=0.2,
    disjoint_train_ratio=0.3,
    add_negative_train_samples=False,
    edge_types=RATES,
    rev_edge_types=RATED_BY,
)(T.ToUndirected()(data))
loader = LinkNeighborLoader(
    train,
    [8, 4],
    edge_label_index=(RATES, train[RATES].edge_label_index),
    neg_sampling="binary",
    batch_size=128,
    shuffle=True,
)
model = to_hetero(GraphSAGE(-1, 32, num_layers=2), train.metadata())


def scores(graph):
    z = model(graph.x_dict, graph.edge_index_dict)
    users, items = graph[RATES].edge_label_index
    return (z["user"][users] * z["item"][items]).sum(dim=1)


with torch.no_grad():
    scores(train)  # gives the lazy layers their widths
optimizer = torch.optim.Adam(model.parameters(), lr=0.01)

for epoch in range(1, 9):
    for batch in loader:
        optimizer.zero_grad()
        loss = F.binary_cross_entropy_with_logits(scores(batch), batch[RATES].edge_label.float())
        loss.backward()
        optimizer.step()
    print(f"epoch {epoch}: loss {loss.item():.3f}")

with torch.no_grad():
    score, is_link = scores(test), test[RATES].edge_label.bool()
print(f"test AUC: {(score[is_link, None] > score[~is_link]).float().mean():.3f}")
