"""Train a hand-written model with Lightning, through `to_minibatch`. Needs `lightning`."""

import lightning
import torch
import torch.nn.functional as F
from torch_geometric.data import Data
from torch_geometric.nn import SAGEConv
from torch_geometric.utils import stochastic_blockmodel_graph

from pyg_sage_ext import NeighborLoader, to_minibatch

torch.manual_seed(0)

# Four communities. A node's own features only hint at its community.
y = torch.arange(4).repeat_interleave(250)
edge_index = stochastic_blockmodel_graph([250] * 4, 0.002 + 0.04 * torch.eye(4))
data = Data(x=F.one_hot(y, 16) + torch.randn(1000, 16), edge_index=edge_index, y=y)
is_train = torch.rand(1000) < 0.6


class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.conv1, self.conv2 = SAGEConv(16, 32), SAGEConv(32, 32)
        self.norm, self.head = torch.nn.LayerNorm(32), torch.nn.Linear(32, 4)

    def forward(self, x, edge_index):
        x = F.dropout(self.norm(self.conv1(x, edge_index)).relu(), 0.2, self.training)
        return self.head(x + self.conv2(x, edge_index).relu())


class Classifier(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = to_minibatch(Net())
        # As a buffer, the features follow the module to its device. Checkpoints leave them out.
        self.register_buffer("x", data.x, persistent=False)

    def training_step(self, batch):
        return F.cross_entropy(self.net(batch, self.x), batch.y[: batch.batch_size])

    def test_step(self, batch):
        right = self.net(batch, self.x).argmax(dim=1) == batch.y[: batch.batch_size]
        self.log("accuracy", right.float().mean(), batch_size=batch.batch_size)

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=0.01)


def loader(nodes, fan_out, **options):
    return NeighborLoader(data, fan_out, nodes, batch_size=64, fetch_features=False, **options)


classifier = Classifier()
trainer = lightning.Trainer(
    max_epochs=5, devices=1, logger=False, enable_checkpointing=False, enable_progress_bar=False
)
trainer.fit(classifier, loader(is_train, [10, 5], shuffle=True))
(scores,) = trainer.test(classifier, loader(~is_train, [-1, -1]), verbose=False)
print(f"test accuracy: {scores['accuracy']:.3f}")
