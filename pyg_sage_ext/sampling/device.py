"""Uniform neighbour sampling on the device that holds the graph."""

from functools import cached_property

import torch
from torch import Tensor

from pyg_sage_ext.kernels.interface import index_dtype
from pyg_sage_ext.kernels.triton import sampling
from pyg_sage_ext.sampling.drawn import Drawn, Edges
from pyg_sage_ext.sampling.keys import derive
from pyg_sage_ext.sampling.limits import check_batch

# Room for this many edges, 32 bytes each, is cheaper than waiting to hear how many there are.
_ROOM = 2**22


class DeviceSampler:
    """Draws the batch that the CPU sampler draws with the same key.

    The host waits for the device once per batch, to learn its size. It also waits before each
    later hop whose fan-out allows more than `_ROOM` edges: never more than once per hop in all.
    """

    def __init__(self, rowptr: Tensor, col: Tensor) -> None:
        self.rowptr, self.col = rowptr, col
        self.num_nodes = rowptr.size(0) - 1
        self.max_degree = int(rowptr.diff().max()) if self.num_nodes else 0

    def sample(
        self, seeds: Tensor, fanouts: list[int], key: int, *, replace: bool, resample: bool
    ) -> Drawn:
        """Sample around `seeds`, which are checked, int64 and on the host."""
        rowptr, num_seeds = self.rowptr, seeds.size(0)
        # A copy from memory that is not pinned may wait for all earlier work in the stream.
        on_device = (seeds.pin_memory() if rowptr.is_cuda else seeds).to(rowptr, non_blocking=True)
        batch = sampling.begin(on_device, self.num_nodes, len(fanouts), index_dtype(self.num_nodes))

        hops, most_targets, most_so_far = [], num_seeds, 0
        for hop, fanout in enumerate(fanouts):
            repeats = replace and fanout > 0
            if not repeats:
                fanout = self.max_degree if fanout < 0 else min(fanout, self.max_degree)
            ends = sampling.count(rowptr, batch, hop, most_targets, fanout, repeats, resample)
            most = most_targets * fanout
            if most > _ROOM:
                most = int(ends[-1]) if hop else self._first_hop_size(seeds, fanout, repeats)
            most_so_far += most
            check_batch(most_so_far)
            draw = (hop, ends, most, derive(key, hop), repeats, resample)
            hops.append(sampling.draw(rowptr, self.col, batch, *draw))
            most_targets = min(most, self.num_nodes) + (most_targets if resample else 0)

        rows, edges = zip(*batch.tally.tolist(), strict=True)
        parts = [drawn[:, :size] for drawn, size in zip(hops, edges[2:], strict=True)]
        source, target, position = torch.cat(parts, 1) if parts else rowptr.new_empty((3, 0))
        return Drawn(
            nodes={None: batch.nodes[: rows[-1]].to(torch.int64, copy=True)},
            known={None: list(rows[1:])},
            edges={None: Edges(source, target, position, list(edges[2:]))},
        )

    def _first_hop_size(self, seeds: Tensor, fanout: int, repeats: bool) -> int:
        degree = self._degree_on_host[seeds]
        return int(((degree > 0) * fanout if repeats else degree.clamp(max=fanout)).sum())

    @cached_property
    def _degree_on_host(self) -> Tensor:
        return self.rowptr.diff().cpu()
