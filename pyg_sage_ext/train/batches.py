"""Sampled batches of one view of a graph."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from pyg_sage_ext.graph.pinned import Pinned, pinning
from pyg_sage_ext.model.network import View
from pyg_sage_ext.ops.blocks import MiniBatch, NodeType
from pyg_sage_ext.sampling.sampler import Sampler
from pyg_sage_ext.tasks.task import ByType, Seeds
from pyg_sage_ext.train.settings import Settings


class Batch(NamedTuple):
    """One step's input. `x` has the rows of the types whose features cannot be read in place, and
    `minibatch.rows` says where to read the others."""

    minibatch: MiniBatch
    x: ByType
    truth: Tensor | None
    share: float | Tensor

    def to(self, device: torch.device) -> "Batch":
        x = {kind: rows.to(device) for kind, rows in self.x.items()}
        truth = None if self.truth is None else self.truth.to(device)
        return Batch(self.minibatch.to(device), x, truth, self.share)


class Batches:
    """`in_place` holds the matrices that a model on `device` reads as they are."""

    def __init__(self, view: View, settings: Settings, device: torch.device) -> None:
        self.view, self.device = view, device
        self.pinned: dict[NodeType, Pinned] = {}
        matrices = {kind: each.in_place(device) for kind, each in view.features.items()}
        self.in_place = {kind: x for kind, x in matrices.items() if x is not None}
        self.sampler = Sampler(
            view.topology,
            list(settings.num_neighbors),
            # The paper's draws have a fixed size; a table has done that filling already.
            replace=settings.resample and not settings.neighbor_table,
            resample=settings.resample,
        )

    def draw(self, seeds: Seeds, key: int) -> Batch:
        minibatch = self.sampler.sample(seeds.nodes, key, seeds.hidden, seeds.earlier)
        rows, x = dict(minibatch.rows), {}
        for kind in minibatch.rows:
            if kind not in self.in_place:
                x[kind] = self._rows(kind, rows.pop(kind))
        return Batch(replace(minibatch, rows=rows), x, seeds.truth, seeds.share)

    @contextmanager
    def pinning(self) -> Iterator[None]:
        """Inside, a batch that is sampled on the GPU gathers host features from there too."""
        with ExitStack() as stack:
            stack.callback(self.pinned.clear)
            if self.sampler.on_device is not None:  # so there is one node type
                pinned = stack.enter_context(pinning(self.view.features[None], self.device))
                self.pinned |= {} if pinned is None else {None: pinned}
            yield

    def _rows(self, kind: NodeType, nodes: Tensor) -> Tensor:
        if kind in self.pinned and nodes.is_cuda:
            return self.pinned[kind].rows(nodes)
        return self.view.features[kind].rows(nodes, pinned=self.device.type == "cuda")
