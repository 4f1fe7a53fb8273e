"""Features of which each rank holds one range of the rows."""

import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from pyg_sage_ext.graph.features import Features
from pyg_sage_ext.graph.mapped import mapped_at
from pyg_sage_ext.graph.memory import check_fits
from pyg_sage_ext.graph.rows_and_features import RowsAndFeatures
from pyg_sage_ext.ops.exchange import Fetch, Peers, as_bytes
from pyg_sage_ext.ops.features import take_rows

_BYTES_AT_ONCE = 1 << 28  # Linux reads at most 2 GiB in one call


@dataclass(frozen=True, kw_only=True)
class ShardedFeatures(Features):
    """`x` has this rank's range of the `count` rows. Reading rows is a collective: all ranks must
    do so equally often, or else inside `serving`. Rows travel as they are stored."""

    peers: Peers
    count: int
    whole_row_size: int  # the same on every rank, so that all cut their work alike
    is_plain: bool  # whether a layer would read the whole matrix in place
    only_own: bool = False  # whether it is asked for no other rank's rows

    @property
    def row_size(self) -> int:
        return self.whole_row_size

    def in_place(self, device: torch.device) -> None:
        return None

    def fetch(self, nodes: Tensor | None) -> Fetch:
        return self.peers.fetch(nodes, self.peers.bounds(self.count), super().stored)

    def stored(self, nodes: Tensor, pinned: bool = False) -> Tensor:
        if self.only_own:
            return super().stored(nodes - self.peers.own(self.count).start)
        return self.fetch(nodes).in_order().to(self.x.device)

    def arrived(self, fetch: Fetch) -> Tensor:
        """As `rows`, on the device through which they came."""
        rows = fetch.in_order()
        return replace(self, x=rows).to(rows.device).encoded(rows)

    def to(self, device: torch.device) -> "ShardedFeatures":
        moved: dict[str, Any] = vars(super().to(device))
        moved |= {"origin": self.origin, "blank": self.blank}
        return replace(self, **moved)

    def resident(self, device: torch.device) -> "ShardedFeatures":
        """Not scaled, since another rank may have no room and must send the same dtype."""
        return self.to(device)

    def first_not_finite(self) -> str | None:
        return Features(self.x if self.origin is None else self.origin).first_not_finite()


@dataclass
class Shards:
    """Cuts out this rank's ranges. It reads that of a mapped file only once."""

    peers: Peers
    _read: dict[tuple[object, ...], tuple[Tensor, Tensor]] = field(default_factory=dict)

    def of(self, features: Features, given: Tensor | None) -> Features:
        """`given` is the user's matrix for these nodes, which stays where it is in any case."""
        if isinstance(features, RowsAndFeatures):  # whose table every rank holds whole
            return replace(features, features=self.of(features.features, given))
        if features.learned or isinstance(features, ShardedFeatures):
            return features
        x, own = features.x, self.peers.own(len(features.x))
        if given is not None and given.layout == x.layout == torch.strided and x.is_set_to(given):
            key = x.data_ptr(), x.shape, x.stride(), x.dtype
            if key not in self._read:
                self._read[key] = x, _in_memory(x[own])
            part = self._read[key][1]
        else:
            part = take_rows(x, own).clone()
        fields: dict[str, Any] = vars(features) | {"x": part, "origin": given}
        return ShardedFeatures(
            **fields,
            peers=self.peers,
            count=len(x),
            whole_row_size=features.row_size,
            is_plain=features.in_place(x.device) is not None,
        )


def _in_memory(rows: Tensor) -> Tensor:
    mapped = mapped_at(rows.data_ptr()) if rows.is_cpu and len(rows) else None
    if mapped is None or not mapped.on_disk:
        return rows
    advice = "Start more processes on more hosts, or drop `shard_features`."
    check_fits(rows.nbytes, "This process's share of the features", advice)
    out = torch.empty(rows.shape, dtype=rows.dtype, device="cpu")
    if not rows.is_contiguous() or (descriptor := mapped.descriptor()) is None:
        return out.copy_(rows)
    # Past the map, whose pages would count as this process's memory a second time.
    room, done = as_bytes(out).numpy().data, 0
    while done < len(room):
        read = os.preadv(descriptor, [room[done : done + _BYTES_AT_ONCE]], mapped.offset + done)
        if not read:
            raise OSError(f"{mapped.path} has become shorter since it was opened.")
        done += read
    return out


def without_collective(features: Features) -> Features:
    """The same for the nodes of this rank's range, which are all that it can then read."""
    if isinstance(features, RowsAndFeatures):
        return replace(features, features=without_collective(features.features))
    return replace(features, only_own=True) if isinstance(features, ShardedFeatures) else features


@contextmanager
def serving(features: Iterable[Features]) -> Iterator[None]:
    """Inside, a rank may draw any number of batches, each of which reads all of `features` in
    their order. At the end it answers the others until all are done."""
    sharded = [each.given for each in features if isinstance(each.given, ShardedFeatures)]
    yield
    is_done = not sharded
    while not is_done:
        for each in sharded:
            fetch = each.fetch(None)
            fetch.rows()
            is_done = fetch.all_idle
