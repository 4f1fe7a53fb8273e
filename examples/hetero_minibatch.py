"""Classify papers in a graph of papers and authors, with `to_hetero` and `to_minibatch`."""

import torch
import torch.nn.functional as F
import torch_geometric.transforms as T
from torch_geometric.data import HeteroData
from torch_geometric.nn import SAGEConv, to_hetero

from pyg_sage_ext import NeighborLoader, to_minibatch

torch.manual_seed(0)

# Each author writes in one of four areas. A paper's own features only hint at its area.
area, speciality = torch.randint(4, (1000,)), torch.randint(4, (200,))
wrote = (speciality[:, None] == area) & (torch.rand(200, 1000) < 0.08)
data = HeteroData()
data["paper"].x = F.one_hot(area, 16) + torch.randn(1000, 16)
data["paper"].y = area
data["author"].x = torch.ones(200, 1)
data["author", "wrote", "paper"].edge_index = wrote.nonzero().t()
data = T.ToUndirected()(data)
is_train = torch.rand(1000) < 0.6


class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.conv1 = SAGEConv((-1, -1), 32)
        self.conv2 = SAGEConv((-1, -1), 4)

    def forward(self, x, edge_index):
        return self.conv2(self.conv1(x, edge_index).relu(), edge_index)


model = to_hetero(Net(), data.metadata())
fast = to_minibatch(model)  # shares the model's parameters
loader = NeighborLoader(
    data, [5, 10], ("paper", is_train), batch_size=64, shuffle=True, fetch_features=False
)

with torch.no_grad():
    model(data.x_dict, data.edge_index_dict)  # gives the lazy layers their widths
optimizer = torch.optim.Adam(model.parameters(), lr=0.01)

for epoch in range(1, 6):
    for batch in loader:
        optimizer.zero_grad()
        out = fast(batch, data.x_dict)["paper"]  # one row for each seed
        loss = F.cross_entropy(out, batch["paper"].y[: len(out)])
        loss.backward()
        optimizer.step()
    print(f"epoch {epoch}: loss {loss.item():.3f}")

# The plain model has the trained weights, and takes the whole graph.
predicted = model.eval()(data.x_dict, data.edge_index_dict)["paper"].argmax(dim=1)
print(f"test accuracy: {(predicted == area)[~is_train].float().mean():.3f}")
