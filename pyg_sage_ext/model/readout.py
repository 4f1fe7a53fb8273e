"""The last layers of a model that predicts nodes as of a time, or edges."""

import torch
from torch import Tensor

from pyg_sage_ext.graph.schema import Schema
from pyg_sage_ext.model.architecture import Architecture
from pyg_sage_ext.ops.dense import Tail
from pyg_sage_ext.ops.pending import Pending
from pyg_sage_ext.tasks.task import Head

OWN = "\0own"  # In a batch's inputs, the key of the pairs' own features. No node type has it.


class Readout(torch.nn.Module):
    """From the embedding of a node, or from those of a pair's ends and its own features, through
    one hidden layer. If `symmetric`, the order of the ends makes no difference."""

    def __init__(
        self,
        width: int,
        outputs: int,
        own: int | None,
        symmetric: bool,
        dropout: float,
        layer_norm: bool,
    ) -> None:
        super().__init__()
        self.symmetric = symmetric
        self.norm = torch.nn.LayerNorm(width) if layer_norm else torch.nn.Identity()
        self.dropout = dropout
        self.hidden = torch.nn.Linear(width if own is None else 3 * width + own, width)
        self.out = torch.nn.Linear(width, outputs)

    @staticmethod
    def of(schema: Schema, head: Head, architecture: Architecture) -> "Readout":
        pairs = schema.pairs
        own = schema.edge_width(pairs.relation) if pairs else None
        # After one graph layer, this is the only place between two layers.
        between = (
            (architecture.dropout, architecture.layer_norm)
            if architecture.num_layers == 1
            else (0.0, False)
        )
        sizes = architecture.hidden_channels, head.out_channels or 0, own
        readout = Readout(*sizes, bool(pairs and pairs.undirected), *between)
        if (start := head.first_outputs()) is not None:
            readout.out.bias.data += start
        return readout

    def forward(
        self, first: Tensor, second: Tensor | None = None, own: Tensor | None = None
    ) -> Tensor:
        first = self._between(first)
        if second is None or own is None:
            return self.out(self.hidden(first.relu()).relu())
        second = self._between(second)
        orders = [(first, second), (second, first)][: 1 + self.symmetric]
        rows = [torch.cat([a.relu(), b.relu(), a * b, own.to(a.dtype)], 1) for a, b in orders]
        return self.out(torch.stack([self.hidden(each).relu() for each in rows]).mean(0))

    def _between(self, rows: Tensor) -> Tensor:
        # Torch's own dropout would draw from its global generator.
        tail = Tail(dropout=self.dropout if self.training else 0.0)
        return Pending.of(self.norm(rows)).then(tail).value()
