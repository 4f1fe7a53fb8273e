"""The checked, compressed adjacency that every kernel reads."""

from functools import cached_property
from typing import Any, TypeVar

import torch
from torch import Tensor

from pyg_sage_ext.kernels import scatter
from pyg_sage_ext.kernels.interface import Transposed, index_dtype
from pyg_sage_ext.ops.backend import index_backend, kernels
from pyg_sage_ext.ops.checks import check_edge_attr, check_edge_index, check_edge_weight, check_ends

_Derived = TypeVar("_Derived", bound="Adjacency")


class Adjacency:
    """Edges grouped by target, each group in its original order. Kernels trust it.

    Row ``t``'s sources are ``col[rowptr[t]:rowptr[t + 1]]``. `weight` and the rows of `edge_attr`,
    if there are any, are in the order of `col` and may carry a gradient. As a block of a batch,
    its targets are the first rows of its sources. For Triton's kernels alone, `col` may end in
    unused room.
    """

    longest: int | None = None  # a bound on a row's length, where one is known without looking
    edge_attr: Tensor | None = None  # [edges, edge_dim], which only layers with an edge_dim read

    def __init__(
        self,
        rowptr: Tensor,
        col: Tensor,
        num_sources: int,
        weight: Tensor | None = None,
        edge_attr: Tensor | None = None,
    ) -> None:
        self.rowptr, self.col, self.num_sources, self.weight = rowptr, col, num_sources, weight
        self.edge_attr = edge_attr
        self._transposed: Transposed | None = None

    @staticmethod
    def from_edge_index(
        edge_index: Tensor,
        num_sources: int,
        num_targets: int,
        weight: Tensor | None = None,
        flipped: bool = False,
        edge_attr: Tensor | None = None,
    ) -> "Adjacency":
        """Check and compress a user's edges. With `flipped`, the targets are in the first row."""
        edge_index = check_edge_index(edge_index)
        check_edge_weight(weight, edge_index)
        if edge_attr is not None:
            edge_attr = check_edge_attr(edge_attr, edge_index.size(1), edge_index)
        keep_order = weight is not None or edge_attr is not None
        rowptr, col, order = compress(edge_index, num_sources, num_targets, flipped, keep_order)
        if weight is not None:
            weight = weight.reshape(-1).index_select(0, order)
        return Adjacency(rowptr, col, num_sources, weight, taken(edge_attr, order))

    @property
    def num_targets(self) -> int:
        return self.rowptr.size(0) - 1

    @property
    def num_edges(self) -> int:
        return self.col.size(0)

    def transposed(self, backend: str) -> Transposed:
        if self._transposed is None:
            self._transposed = kernels(backend).transpose(self.rowptr, self.col, self.num_sources)
        return self._transposed

    def edge_index(self) -> Tensor:
        return torch.stack([self.col.long(), scatter.owners(self.rowptr, self.num_edges)])

    def to(self, device: torch.device) -> "Adjacency":
        rowptr, col = self.rowptr.to(device), self.col.to(device)
        weight = None if self.weight is None else self.weight.to(device)
        edge_attr = None if self.edge_attr is None else self.edge_attr.to(device)
        return Adjacency(rowptr, col, self.num_sources, weight, edge_attr)

    def with_edge_attr(self, edge_attr: Tensor | None) -> "Adjacency":
        """The same edges with these features, which are in the order of `col`."""
        edges = (self.rowptr, self.col, self.num_sources)
        return self._bounded(Adjacency(*edges, self.weight, edge_attr))

    def over(self, col: Tensor, num_sources: int) -> "Adjacency":
        """The same edges, with their sources numbered in another way."""
        return self._bounded(Adjacency(self.rowptr, col, num_sources, self.weight, self.edge_attr))

    def over_edges(self) -> "Adjacency":
        """The same edges and weights, over a matrix that has a row for each edge."""
        count, dtype = self.num_edges, index_dtype(self.num_edges, self.num_targets)
        return self.over(torch.arange(count, dtype=dtype, device=self.rowptr.device), count)

    def part(self, targets: slice, edges: slice, num_sources: int) -> "Adjacency":
        """A range of targets. The caller knows their `edges`, so the device is not asked."""
        rowptr = self.rowptr[targets.start or 0 : targets.stop + 1]
        rowptr = rowptr - edges.start if edges.start else rowptr
        weight, edge_attr = taken(self.weight, edges), taken(self.edge_attr, edges)
        return Adjacency(rowptr, self.col[edges], num_sources, weight, edge_attr)

    def reading(self, rows: Tensor, num_rows: int) -> "Adjacency":
        """The same edges over a larger matrix, in which source ``s`` is row ``rows[s]``."""
        if rows.is_cpu:  # where narrow ids stay in the cache; on a GPU this would be a launch
            rows = rows.to(index_dtype(num_rows, self.num_edges, self.num_targets))
        if torch.compiler.is_compiling():
            return self.over(rows.index_select(0, self.col), num_rows)
        return self._bounded(_Reading(self, rows, num_rows))

    def with_weight(self, weight: Tensor) -> "Adjacency":
        """The same edges with other weights. They are transposed once for all such views."""
        edges = (self.rowptr, self.col, self.num_sources)
        out = self._bounded(Adjacency(*edges, weight, self.edge_attr))
        out.transposed = self.transposed  # type: ignore[method-assign]
        return out

    def compact(self) -> tuple[Tensor, "Adjacency"]:
        """The sources that have an edge, and the same edges over those alone."""
        sources, col = self.col.unique(return_inverse=True)
        return sources.long(), self.over(col.to(self.col.dtype), sources.size(0))

    def with_self(self, own_rows: Tensor | None, apart: bool) -> "Adjacency":
        """Add an edge of weight 1 from source ``own_rows[t]`` (or ``t``) to each target ``t``.

        With `apart`, that edge gets a row of its own before the target's. Aggregating then gives
        ``[self | neighbours]`` side by side in one pass, and one pass again for its gradient.
        The edges' features are then dropped. Otherwise those of the new edges are 0.
        """
        count, device = self.num_targets, self.rowptr.device
        dtype = index_dtype(self.num_sources, self.num_edges + count, 2 * count)
        launchers: Any = (
            scatter if torch.compiler.is_compiling() else kernels(index_backend(device))
        )
        at_once = launchers is not scatter and launchers.offers.self_edges
        if (weight := self.weight) is not None:
            # Only torch's own operations pass a gradient on. Only the kernel allows unused room.
            prepend = launchers.prepend if at_once and not weight.requires_grad else scatter.prepend
            weight = prepend(self.rowptr, weight.contiguous(), weight.new_ones(count))
        edge_attr = None
        if self.edge_attr is not None and not apart:
            places = torch.arange(self.num_edges, dtype=dtype, device=device)
            padding = places.new_full([count], self.num_edges)
            places = launchers.prepend(self.rowptr, places, padding)
            blank = self.edge_attr.new_zeros(1, self.edge_attr.size(1))
            edge_attr = torch.cat([self.edge_attr, blank]).index_select(0, places)
        if at_once:
            heads = None if own_rows is None else own_rows.contiguous()
            sources, through = self._sources()
            edges = (self.rowptr, sources, heads, through, self.num_sources)
            rowptr, col = launchers.with_self(*edges, apart, dtype)
        else:
            if own_rows is None:
                own_rows = torch.arange(count, dtype=dtype, device=device)
            heads = own_rows.to(dtype).contiguous()
            col = launchers.prepend(self.rowptr, self.col.to(dtype), heads)
            rowptr = self.rowptr + torch.arange(count + 1, device=device)
            if apart:
                rowptr = torch.stack([rowptr, rowptr + 1], dim=1).view(-1)[:-1]
        return self._bounded(Adjacency(rowptr, col, self.num_sources, weight, edge_attr), 1)

    def _sources(self) -> tuple[Tensor, Tensor | None]:
        """`col`, or else the places in a second vector at which its entries stand."""
        return self.col, None

    def _bounded(self, derived: _Derived, more: int = 0) -> _Derived:
        """`derived`, whose rows are at most `more` edges longer than these."""
        if self.longest is not None:
            derived.longest = self.longest + more
        return derived


class _Reading(Adjacency):
    """What `reading` gives. `with_self` mostly follows, and looks up the rows itself."""

    def __init__(self, edges: Adjacency, rows: Tensor, num_rows: int) -> None:
        self.rowptr, self.num_sources, self.weight = edges.rowptr, num_rows, edges.weight
        self._places, self._rows, self._transposed = edges.col, rows.contiguous(), None
        self.edge_attr = edges.edge_attr

    @cached_property
    def col(self) -> Tensor:  # type: ignore[override]
        return self._rows.index_select(0, self._places)

    @property
    def num_edges(self) -> int:
        return self._places.size(0)

    def _sources(self) -> tuple[Tensor, Tensor | None]:
        return self._places, self._rows


def taken(values: Tensor | None, places: Tensor | slice) -> Tensor | None:
    """Some edges' weights or features, if there are any."""
    if values is None:
        return None
    return values[places] if isinstance(places, slice) else values.index_select(0, places)


def compress(
    edge_index: Tensor, num_sources: int, num_targets: int, flipped: bool, keep_order: bool
) -> tuple[Tensor, Tensor, Tensor]:
    """Check the indices, and give rowptr, col and, if `keep_order`, each edge's former place."""
    run = _compress_op if torch.compiler.is_compiling() else _compress
    backend = index_backend(edge_index.device)
    return run(edge_index, num_sources, num_targets, flipped, keep_order, backend)


def _compress(
    edge_index: Tensor,
    num_sources: int,
    num_targets: int,
    flipped: bool,
    keep_order: bool,
    backend: str,
) -> tuple[Tensor, Tensor, Tensor]:
    edge_index = edge_index.contiguous()
    source, target = edge_index[int(flipped)], edge_index[int(not flipped)]
    is_sorted = check_ends(source, target, num_sources, num_targets, flipped, backend)
    dtype = index_dtype(num_sources, num_targets, source.size(0))
    rowptr, col, order = kernels(backend).compress(
        source, target, num_targets, dtype, keep_order, is_sorted
    )
    return rowptr, col, col.new_empty(0) if order is None else order


# The check waits for the device, so the compiler must keep it out of its CUDA graphs. Torch has had
# a tag for that since version 2.8.
_WAITS: Any = (
    {"tags": (torch.Tag.cudagraph_unsafe,)} if hasattr(torch.Tag, "cudagraph_unsafe") else {}
)
_compress_op = torch.library.custom_op(
    "pyg_sage_ext::compress", _compress, mutates_args=(), **_WAITS
)


@_compress_op.register_fake
def _(
    edge_index: Tensor,
    num_sources: int,
    num_targets: int,
    flipped: bool,
    keep_order: bool,
    backend: str,
) -> tuple[Tensor, Tensor, Tensor]:
    num_edges = edge_index.size(1)
    col = edge_index.new_empty(num_edges, dtype=index_dtype(num_sources, num_targets, num_edges))
    rowptr = edge_index.new_empty(num_targets + 1, dtype=torch.int64)
    return rowptr, col, col.new_empty(num_edges if keep_order else 0)
