"""Sampled batches of one view of a graph."""

from collections.abc import Generator, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from pyg_sage_ext.graph.pinned import Pinned, pinning
from pyg_sage_ext.graph.shards import ShardedFeatures
from pyg_sage_ext.model.network import View
from pyg_sage_ext.ops.blocks import EdgeType, MiniBatch, NodeType, ends
from pyg_sage_ext.ops.exchange import Fetch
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

    def __init__(
        self, view: View, settings: Settings, device: torch.device, timed: bool = False
    ) -> None:
        self.view, self.device = view, device
        self.pinned: dict[NodeType, Pinned] = {}
        matrices = {kind: each.in_place(device) for kind, each in view.features.items()}
        self.in_place = {kind: x for kind, x in matrices.items() if x is not None}
        self.sharded = {k: f for k, f in view.features.items() if isinstance(f, ShardedFeatures)}
        self.sampler = Sampler(
            view.topology,
            {name: _fanouts(name, view, settings) for name in view.topology.relations},
            # The paper's draws have a fixed size; a table has done that filling already.
            replace=settings.resample and not settings.neighbor_table,
            resample=settings.resample,
            disjoint=timed,
        )

    def draw(self, seeds: Seeds, key: int) -> Batch:
        """For scoring. With sharded features this is a collective, as reading their rows is."""
        batch = self.sampled(seeds, key)
        rows, none = batch.minibatch.rows, torch.arange(0, device="cpu")
        for kind, features in self.view.features.items():  # in the order that `serving` expects
            if kind in self.sharded:
                batch = self._completed(
                    batch, {kind: self.sharded[kind].fetch(rows.get(kind, none))}
                )
            elif isinstance(features.given, ShardedFeatures):
                others = {k: nodes for k, nodes in batch.minibatch.rows.items() if k != kind}
                x = batch.x | {kind: features.rows(rows.get(kind, none))}
                batch = batch._replace(minibatch=replace(batch.minibatch, rows=others), x=x)
        return batch

    def sampled(self, seeds: Seeds, key: int) -> Batch:
        """Without the rows of sharded features, so that any thread may call it."""
        minibatch = self.sampler.sample(seeds.nodes, key, seeds.hidden, seeds.time)
        rows, x = dict(minibatch.rows), {}
        for kind in minibatch.rows:
            # A step reads learned rows itself, since it may follow others after this draw.
            features = self.view.features[kind]
            later = features.learned and torch.is_grad_enabled()
            if not (later or kind in self.in_place or isinstance(features.given, ShardedFeatures)):
                x[kind] = self._rows(kind, rows.pop(kind))
        return Batch(replace(minibatch, rows=rows), x, seeds.truth, seeds.share)

    def fetching_ahead(self, sampled: Iterable[Batch]) -> Generator[Batch, None, None]:
        """Completes the batches. While one trains, the rows of the next are on their way."""
        if not self.sharded:
            yield from sampled
            return
        waiting: list[tuple[Batch, dict[NodeType, Fetch]]] = []
        try:
            for batch in sampled:
                ready = [self._completed(*waiting.pop())] if waiting else []
                waiting.append((batch, self._asked(batch)))
                while ready:  # in lists, so that a batch is freed as soon as it has trained
                    yield ready.pop()
            while waiting:
                yield self._completed(*waiting.pop())
        finally:
            with suppress(RuntimeError):  # If a rank has died, the first error says so.
                for each in waiting:
                    self._completed(*each)

    def _asked(self, batch: Batch) -> dict[NodeType, Fetch]:
        rows, none = batch.minibatch.rows, torch.arange(0, device="cpu")
        return {kind: each.fetch(rows.get(kind, none)) for kind, each in self.sharded.items()}

    def _completed(self, batch: Batch, fetches: dict[NodeType, Fetch]) -> Batch:
        if not fetches:
            return batch
        rows, x = dict(batch.minibatch.rows), dict(batch.x)
        for kind, fetch in fetches.items():
            # A layer takes the same steps as on the whole matrix, and so gives the same bits.
            if rows.pop(kind, None) is not None and self.sharded[kind].is_plain:
                x[kind], rows[kind] = fetch.rows(), fetch.places
            else:
                x[kind] = self.sharded[kind].arrived(fetch)
        return batch._replace(minibatch=replace(batch.minibatch, rows=rows), x=x)

    @contextmanager
    def pinning(self) -> Iterator[None]:
        """Inside, a batch that is sampled on the GPU gathers host features from there too."""
        with ExitStack() as stack:
            stack.callback(self.pinned.clear)
            given = (each.given for each in self.view.features.values())
            is_sharded = any(isinstance(each, ShardedFeatures) for each in given)
            if self.sampler.on_device is not None and not is_sharded:  # so there is one type
                pinned = stack.enter_context(pinning(self.view.features[None], self.device))
                self.pinned |= {} if pinned is None else {None: pinned}
            yield

    def _rows(self, kind: NodeType, nodes: Tensor) -> Tensor:
        if kind in self.pinned and nodes.is_cuda:
            return self.pinned[kind].rows(nodes)
        return self.view.features[kind].rows(nodes, pinned=self.device.type == "cuda")


def _fanouts(name: EdgeType, view: View, settings: Settings) -> list[int]:
    """The mean of any number of zeros is zero, so the last hop need not draw blank nodes."""
    *inner, last = settings.num_neighbors
    is_plain = view.topology.relations[name].edge_attr is None
    is_zero = view.features[ends(name)[0]].blank and settings.variant == "mean" and is_plain
    return [*inner, 0 if is_zero and settings.task == "link" else last]
