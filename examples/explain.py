"""Ask PyG's GNNExplainer which edge a prediction rests on."""

import torch
import torch.nn.functional as F
from torch_geometric.explain import Explainer, GNNExplainer

from pyg_sage_ext import GraphSAGE

torch.manual_seed(0)

# Each node has five sources, and its label says whether one of them is flagged.
flagged = torch.rand(300) < 0.12
sources = torch.randint(300, (300, 5))
edge_index = torch.stack([sources.flatten(), torch.arange(300).repeat_interleave(5)])
x, y = F.one_hot(flagged.long()).float(), flagged[sources].any(dim=1).long()

model = GraphSAGE(2, 16, num_layers=1, out_channels=2, aggr="sum")
optimizer = torch.optim.Adam(model.parameters(), lr=0.1)
for _ in range(60):
    optimizer.zero_grad()
    F.cross_entropy(model(x, edge_index), y).backward()
    optimizer.step()

node = int((flagged[sources].sum(dim=1) == 1).nonzero()[0])
explainer = Explainer(
    model,
    GNNExplainer(epochs=100),
    explanation_type="model",
    edge_mask_type="object",
    model_config={"mode": "multiclass_classification", "task_level": "node", "return_type": "raw"},
)
importance = explainer(x, edge_index, index=node).edge_mask

for edge in importance.topk(5).indices:
    source, target = edge_index[:, edge].tolist()
    note = " (flagged)" if flagged[source] else ""
    print(f"{source} -> {target}: {importance[edge]:.2f}{note}")
