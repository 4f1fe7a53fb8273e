"""The last layers of a model that predicts nodes as of a time, or edges."""

import torch
from torch import Tensor

from pyg_sage_ext.graph.schema import Schema
from pyg_sage_ext.tasks.task import Head

OWN = "\0own"  # In a batch's inputs, the key of the pairs' own features. No node type has it.


class Readout(torch.nn.Module):
    """From the embedding of a node, or from those of a pair's ends and its own features, through
    one hidden layer. If `symmetric`, the order of the ends makes no difference."""

    def __init__(self, width: int, outputs: int, own: int | None, symmetric: bool) -> None:
        super().__init__()
        self.symmetric = symmetric
        self.hidden = torch.nn.Linear(width if own is None else 3 * width + own, width)
        self.out = torch.nn.Linear(width, outputs)

    @staticmethod
    def of(schema: Schema, head: Head, width: int) -> "Readout":
        pairs = schema.pairs
        own = schema.edge_width(pairs.relation) if pairs else None
        readout = Readout(width, head.out_channels or 0, own, bool(pairs and pairs.undirected))
        if (start := head.first_outputs()) is not None:
            readout.out.bias.data += start
        return readout

    def forward(
        self, first: Tensor, second: Tensor | None = None, own: Tensor | None = None
    ) -> Tensor:
        if second is None or own is None:
            return self.out(self.hidden(first.relu()).relu())
        orders = [(first, second), (second, first)][: 1 + self.symmetric]
        rows = [torch.cat([a.relu(), b.relu(), a * b, own.to(a.dtype)], 1) for a, b in orders]
        return self.out(torch.stack([self.hidden(each).relu() for each in rows]).mean(0))
