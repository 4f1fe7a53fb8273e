"""The processes of a data-parallel job. One process alone is a job of one rank."""

import itertools
import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from datetime import timedelta
from functools import partial
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

from pyg_sage_ext.graph.features import Features
from pyg_sage_ext.graph.graph import Graph
from pyg_sage_ext.graph.shards import Shards
from pyg_sage_ext.model.network import Network, View
from pyg_sage_ext.ops.exchange import Peers
from pyg_sage_ext.train import host

T = TypeVar("T")

# One rank may read or write a large file while the others wait. NCCL's default is ten minutes.
_PATIENCE = timedelta(hours=2)

_groups_made = itertools.count()
_last_group: list[Any] = []


@dataclass(frozen=True)
class Ranks(Peers):
    """This process's place in the job. Every rank must make the same calls in the same order."""

    firsts: list[int] = field(default_factory=list)  # for each rank, the first on its host
    shards: Shards | None = None  # if the features are sharded

    def once(self, compute: Callable[[], T], known: Any = None, writable: bool = False) -> T:
        """The result of `compute`, which one rank on each host runs. They all map one copy of its
        arrays, and must not write to those unless they are `writable`.

        `known` is what `compute` starts from, which every rank has. Where the result refers to a
        part of that, each rank gets its own. An error is raised on every rank.
        """
        return compute() if self.size == 1 else host.once(compute, self.firsts, known, writable)

    def view(self, network: Network, graph: Graph, like: View | None = None) -> View:
        """As `Network.view`, with one copy on a host, and as much of the features as `held`."""
        view = network.view(graph, like, partial(self.once, known=graph))
        held = {kind: self.held(each, graph.nodes[kind].x) for kind, each in view.features.items()}
        return View(view.topology, held)

    def held(self, features: Features, given: Tensor | None) -> Features:
        """As much of a type's `features` as this rank keeps. `given` is the user's matrix."""
        return features if self.shards is None else self.shards.of(features, given)

    def share(self, batch: Tensor) -> tuple[Tensor, float]:
        """This rank's rows of the job's batch, and the weight of its mean loss.

        The weights make the mean gradient over ranks that of the whole batch. A rank with no rows
        borrows one at weight 0, since it must still take the step.
        """
        mine = batch.tensor_split(self.size)[self.rank]
        return mine if len(mine) else batch[:1], len(mine) * self.size / len(batch)

    def synchronised(self, module: torch.nn.Module) -> torch.nn.Module:
        """`module`, with its gradients averaged over the ranks."""
        return module if self.size == 1 else DistributedDataParallel(module)

    def mean(self, *values: float) -> list[float]:
        if self.size == 1:
            return list(values)
        total = torch.tensor(values, dtype=torch.float64, device=self.device)
        dist.all_reduce(total)
        return (total / self.size).tolist()

    def any(self, flag: bool) -> bool:
        return self.mean(flag)[0] > 0

    def shard(self, nodes: Tensor) -> Tensor:
        """This rank's share of `nodes`, or all of them if they are too few to share."""
        return nodes if len(nodes) < self.size else nodes.tensor_split(self.size)[self.rank]

    def gathered(self, mine: Tensor, total: int) -> Tensor:
        """The rows of all `total` nodes, from each rank's rows for its `shard`."""
        if self.size == 1 or total < self.size:
            return mine
        sizes = [total // self.size + (rank < total % self.size) for rank in range(self.size)]
        # Gloo gathers equal sizes only.
        padded = mine.new_zeros(sizes[0], mine.size(1), device=self.device)
        padded[: len(mine)] = mine
        parts = [torch.empty_like(padded) for _ in sizes]
        dist.all_gather(parts, padded)
        return torch.cat([p[:size] for p, size in zip(parts, sizes, strict=True)]).to(mine.device)

    def from_first(self, compute: Callable[[], Any]) -> Any:
        """The result of `compute`, which only rank 0 runs. Its error is raised on every rank."""
        if self.size == 1:
            return compute()
        box: list[Any] = [None, None]
        if self.rank == 0:
            try:
                box[0] = compute()
            except Exception as error:
                box[1] = error
        dist.broadcast_object_list(box)
        if box[1] is not None:
            raise box[1]
        return box[0]


@contextmanager
def joined(device_name: str, shard_features: bool = False) -> Iterator[Ranks]:
    """Joins the caller's process group, or else makes one for the block if under torchrun."""
    device = checked_device(device_name)
    with ExitStack() as stack:
        if device.type == "cuda":
            stack.enter_context(torch.cuda.device(device))
        if int(os.environ.get("WORLD_SIZE", "1")) > 1 and not dist.is_initialized():
            store, rank, size = next(dist.rendezvous("env://"))
            # torchrun's store outlives a group, and a new group would dial the old addresses.
            prefix = f"pyg-sage/{os.environ.get('TORCHELASTIC_RESTART_COUNT')}/{next(_groups_made)}"
            backend = "nccl" if device.type == "cuda" else "gloo"
            store = dist.PrefixStore(prefix, store)
            dist.init_process_group(
                backend, store=store, rank=rank, world_size=size, timeout=_PATIENCE
            )
            stack.callback(leave)
        ranks = Ranks(device)
        if dist.is_available() and dist.is_initialized():
            ranks = Ranks(device, dist.get_rank(), dist.get_world_size(), host.first_on_host())
        yield replace(ranks, shards=Shards(ranks)) if shard_features and ranks.size > 1 else ranks


def leave() -> None:
    """Destroys the process group, but keeps its object until the next job ends or the process does.

    Gloo's destructor in torch 2.7 joins its threads while it holds the interpreter lock, which a
    thread that has only just finished may need to free its tensors. A caller's group is never kept:
    its store would live on too, and give the caller's next group the old addresses.
    """
    _last_group[:] = [dist.group.WORLD]
    dist.destroy_process_group()


def checked_device(name: str) -> torch.device:
    try:
        device = torch.device(name)
        count = torch.get_device_module(device).device_count()
    except RuntimeError as error:
        raise ValueError(f"Unknown device {name!r}. Use cpu, cuda or cuda:1, say.") from error
    if device.type == "cpu":
        return torch.device("cpu")
    index = device.index
    if index is None:
        current = torch.cuda.current_device() if device.type == "cuda" and count else 0
        index = int(os.environ.get("LOCAL_RANK", current))
    if index >= count:
        raise ValueError(
            f"Cannot use {device.type}:{index}: torch sees {count} {device.type} devices. "
            "Use the device cpu, or a build of torch that sees yours."
        )
    return torch.device(device.type, index)
