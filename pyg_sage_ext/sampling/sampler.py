"""Neighbour sampling: seeds in, a `MiniBatch` out."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import TYPE_CHECKING

import torch
from numpy.typing import NDArray
from torch import Tensor

from pyg_sage_ext.kernels.numba.memory import array
from pyg_sage_ext.ops.backend import index_backend
from pyg_sage_ext.ops.blocks import EdgeType, MiniBatch, NodeType
from pyg_sage_ext.sampling.drawn import Drawn
from pyg_sage_ext.sampling.expand import Plan, expand
from pyg_sage_ext.sampling.hidden import HiddenEdges, both_directions
from pyg_sage_ext.sampling.limits import check_batch, checked_fanouts
from pyg_sage_ext.sampling.topology import Topology

if TYPE_CHECKING:
    from pyg_sage_ext.sampling.device import DeviceSampler


class Sampler:
    """A batch is a function of its seeds and its key, on any thread or device.

    `fanouts` has a number per hop, or such a list per relation; -1 takes every edge. `modes` are
    the switches of a `Plan`, such as `replace` and `resample`.
    """

    def __init__(
        self,
        topology: Topology,
        fanouts: Sequence[int] | Mapping[EdgeType, Sequence[int]],
        **modes: bool,
    ) -> None:
        if isinstance(fanouts, Mapping):
            hops = max(map(len, fanouts.values()), default=0)
        else:
            hops, fanouts = len(fanouts), dict.fromkeys(topology.relations, fanouts)
        replace = modes.get("replace", False)
        checked = {name: checked_fanouts(fanouts[name], replace) for name in topology.relations}
        self.topology, self.plan = topology, Plan(checked, hops, **modes)

    def sample(
        self,
        seeds: dict[NodeType, Tensor],
        key: int,
        hidden: dict[EdgeType, Tensor] | None = None,
        time: Tensor | None = None,
    ) -> MiniBatch:
        """Sample around `seeds`, which are checked, int64 and on the host, and may repeat.

        The links in `hidden`, [2, L] for a relation, carry no message in either direction.
        A `disjoint` plan on a topology with times takes a `time` for the seeds of all types, in
        order. Each seed then draws, at every hop, only from the edges that are no later.
        """
        if not hidden and self.on_device is not None:
            return self.on_device.sample(seeds[None], key)
        without = both_directions(hidden or {}, self.topology.relations)
        limits = None if time is None else array(time)
        drawn = self._draw_on_host(seeds, key, without, limits)
        attrs = {
            name: attr.index_select(0, edges.position)
            for name, edges in drawn.edges.items()
            if (attr := self.topology.relations[name].edge_attr) is not None
        }
        return drawn.minibatch(list(seeds), self.weights(drawn), self.plan.resample, attrs)

    def weights(self, drawn: Drawn) -> dict[EdgeType, Tensor]:
        """What the drawn edges' messages are multiplied by."""
        return {
            name: weight.index_select(0, edges.position)
            for name, edges in drawn.edges.items()
            if (weight := self.topology.relations[name].message_weight) is not None
        }

    def draw(
        self,
        seeds: dict[NodeType, Tensor],
        key: int,
        without: dict[EdgeType, Tensor],
        seed_time: NDArray | None = None,
    ) -> Drawn:
        """Draw as if no edge joined the pairs in `without`, [2, L] for a relation."""
        if not without and self.on_device is not None:
            return self.on_device.draw(seeds[None], key)
        return self._draw_on_host(seeds, key, without, seed_time)

    def _draw_on_host(
        self,
        seeds: dict[NodeType, Tensor],
        key: int,
        without: dict[EdgeType, Tensor],
        seed_time: NDArray | None,
    ) -> Drawn:
        check_batch(sum(map(len, seeds.values())), "seeds")
        hidden = {name: HiddenEdges(self.topology, name, pairs) for name, pairs in without.items()}
        arrays = {kind: array(nodes) for kind, nodes in seeds.items()}
        return expand(self.topology, arrays, seed_time, self.plan, key, hidden)

    @property
    def on_device(self) -> "DeviceSampler | None":
        """What draws these batches on the topology's device, unless the host has to."""
        only, plan = self.topology.relations.get(None), self.plan
        if (
            only is None
            or len(plan.fanouts) > 1
            or only.weight is not None
            or plan.disjoint
            or plan.induced
        ):
            return None
        if only.edge_attr is not None:
            return None
        in_worker = torch.utils.data.get_worker_info() is not None  # which must not touch CUDA
        if in_worker or index_backend(self.topology.device) != "triton":
            return None
        return self._device_sampler

    @cached_property
    def _device_sampler(self) -> "DeviceSampler":
        from pyg_sage_ext.sampling.device import DeviceSampler  # imports Triton

        return DeviceSampler(self.topology, self.plan)
