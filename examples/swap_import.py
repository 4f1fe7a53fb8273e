"""Train a node classifier on sampled batches: a PyG program in which only one import changed."""

import torch
import torch.nn.functional as F
from torch_geometric.data import Data
from torch_geometric.utils import stochastic_blockmodel_graph

from pyg_sage_ext import GraphSAGE, NeighborLoader  # were from torch_geometric.nn and .loader

torch.manual_seed(0)

# Four communities. A node's own features only hint at its community.
y = torch.arange(4).repeat_interleave(250)
edge_index = stochastic_blockmodel_graph([250] * 4, 0.002 + 0.04 * torch.eye(4))
data = Data(x=F.one_hot(y, 16) + torch.randn(1000, 16), edge_index=edge_index, y=y)
is_train = torch.rand(1000) < 0.6

loader = NeighborLoader(data, [10, 5], input_nodes=is_train, batch_size=64, shuffle=True)
model = GraphSAGE(16, 32, num_layers=2, out_channels=4, dropout=0.2)
optimizer = torch.optim.Adam(model.parameters(), lr=0.01)

for epoch in range(1, 6):
    for batch in loader:
        optimizer.zero_grad()
        # model.forward_batch(batch) gives these rows too, and skips the others.
        out = model(batch.x, batch.edge_index)[: batch.batch_size]
        loss = F.cross_entropy(out, batch.y[: batch.batch_size])
        loss.backward()
        optimizer.step()
    print(f"epoch {epoch}: loss {loss.item():.3f}")

predicted = model.eval().inference(NeighborLoader(data, [-1], batch_size=512)).argmax(dim=1)
print(f"test accuracy: {(predicted == y)[~is_train].float().mean():.3f}")
