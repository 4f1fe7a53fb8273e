"""The rows that the first layer reads. A dense matrix may be a memory map, so it is never copied:
its columns are chosen and scaled batch by batch."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import scipy.sparse
import torch
from torch import Tensor

from pyg_sage_ext.graph.graph import Graph
from pyg_sage_ext.io.names import places
from pyg_sage_ext.ops.blocks import NodeType
from pyg_sage_ext.ops.features import csr, take_rows, to_csr

DEGREE_FEATURES = 32
_CHUNK_VALUES = 1 << 21
_READ_IN_PLACE = (torch.float32, torch.float16, torch.bfloat16)


@dataclass(frozen=True)
class Features:
    """Stands for `(x[:, columns] - offset - mean) / scale`, where `x` is dense or sparse CSR."""

    x: Tensor
    columns: Tensor | None = None
    mean: Tensor | None = None
    scale: Tensor | None = None
    offset: Tensor | None = None  # int64 or float64, so that it is taken off before rounding
    origin: Tensor | None = None  # the user's matrix, if `x` was worked out from it
    blank: bool = False  # whether all is known to be zero

    @staticmethod
    def of(x: Tensor) -> "Features":
        return Features(x.detach() if x.layout == torch.strided else to_csr(x.detach().float()))

    @property
    def sparse(self) -> bool:
        return self.x.layout != torch.strided

    @property
    def learned(self) -> bool:
        """Whether `x` is the network's own node table."""
        return self.x.requires_grad

    @property
    def given(self) -> "Features | None":
        """The part that is not learned."""
        return None if self.learned else self

    @property
    def row_size(self) -> int:
        """About how many numbers `rows` gives for one node."""
        if self.sparse and self.mean is None:
            return self.x.values().numel() // max(len(self.x), 1) + 1
        return self.x.size(1)

    @property
    def width(self) -> int:
        return self.x.size(1) if self.columns is None else len(self.columns)

    def in_place(self, device: torch.device) -> Tensor | None:
        """The matrix itself, if a model on `device` can read it as it is."""
        plain = self.columns is None and self.scale is None and self.x.device == device
        plain = plain and (self.sparse or self.x.is_contiguous())
        return self.x if plain and self.x.dtype in _READ_IN_PLACE else None

    def rows(self, nodes: Tensor, pinned: bool = False) -> Tensor:
        """The float32 rows of `nodes`; sparse if `x` is, unless they are to be centred. With
        `pinned`, rows on the host are on their way to a GPU."""
        return self.encoded(self.stored(nodes, pinned))

    def stored(self, nodes: Tensor, pinned: bool = False) -> Tensor:
        """A copy of those rows of `x`."""
        x, nodes = self.x, nodes.to(self.x.device)
        if not (self.sparse or x.is_contiguous()):
            # index_select would first copy a whole matrix that is stored column by column.
            return x[nodes].contiguous()
        if pinned and x.is_cpu and not self.sparse:
            # Torch keeps freed pinned buffers, so a few of them serve all batches.
            out = torch.empty(len(nodes), x.size(1), dtype=x.dtype, device="cpu", pin_memory=True)
            return torch.index_select(x, 0, nodes, out=out)
        return take_rows(x, nodes)

    def encoded(self, rows: Tensor) -> Tensor:
        """What a copy of some rows of `x` stands for. It may be overwritten."""
        if self.columns is not None:
            rows = rows.index_select(1, self.columns)
        if self.offset is not None:
            rows = rows.to_dense()
            exact = not (rows.is_floating_point() or self.offset.is_floating_point())
            rows = (rows.long() if exact else rows.double()) - self.offset
        rows = rows.float()
        if self.mean is not None and self.scale is not None:
            rows = rows.to_dense().sub_(self.mean).div_(self.scale)
        return rows

    def chunks(self, nodes: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
        """`nodes` in small runs, each with its rows on the CPU."""
        for run in nodes.split(max(_CHUNK_VALUES // self.row_size, 1)):
            yield run, self.rows(run).cpu()

    def to(self, device: torch.device) -> "Features":
        parts = (self.x, self.columns, self.mean, self.scale, self.offset)
        return Features(*(None if part is None else part.to(device) for part in parts))  # type: ignore[arg-type]

    def resident(self, device: torch.device) -> "Features":
        """On `device`, and if dense, chosen and scaled once so that it is read in place."""
        if self.sparse or self.in_place(self.x.device) is not None:
            return self if self.x.device == device else self.to(device)
        out = torch.empty(len(self.x), self.width, dtype=torch.float32, device=device)
        size = max(_CHUNK_VALUES // self.row_size, 1)
        nodes = torch.arange(len(self.x), device=self.x.device)
        for run, part in zip(nodes.split(size), out.split(size), strict=True):
            part.copy_(self.rows(run))
        return Features(out, origin=self.x)

    def scaled(self, mean: Tensor, scale: Tensor, offset: Tensor | None = None) -> "Features":
        mean, scale = mean.to(self.x.device), scale.to(self.x.device)
        if not self.sparse or mean.any() or offset is not None:
            offset = None if offset is None else offset.to(self.x.device)
            return replace(self, mean=mean, scale=scale, offset=offset)
        x, column = self.x, self.x.col_indices()
        return Features(csr(x.crow_indices(), column, x.values() / scale[column], x.shape))

    def aligned(self, names: Sequence[str], vocabulary: Sequence[str]) -> "Features":
        """With its columns, called `names`, in the order of a model's `vocabulary`."""
        if list(names) == list(vocabulary):
            return self
        if not self.sparse:  # Columns match in any letter case, as they do in the command.
            spelt = dict(zip(places(vocabulary, names), vocabulary, strict=False))
            names = [spelt.get(column, name) for column, name in enumerate(names)]
        known = {name: column for column, name in enumerate(vocabulary)}
        place = torch.tensor([known.get(name, -1) for name in names], device=self.x.device)
        # Sparse data lists only the features that occur, so there a missing one is a zero.
        missing = sorted(known.keys() - set(names))
        if missing and (not self.sparse or len(missing) == len(known)):
            raise ValueError(
                f"The graph lacks {len(missing)} of the model's {len(known)} features, such as "
                f"{missing[0]!r}. Give the features that the model was trained on."
            )
        if not self.sparse:
            return Features(self.x, place.argsort()[len(names) - len(known) :])
        cells = self.x.to_sparse_coo().coalesce()
        row, column = cells.indices()
        kept = place[column] >= 0
        index, shape = torch.stack([row, place[column]])[:, kept], (len(self.x), len(vocabulary))
        moved = torch.sparse_coo_tensor(index, cells.values()[kept], shape, check_invariants=False)
        return Features(to_csr(moved))

    def first_not_finite(self) -> str | None:
        """Names a cell that is NaN or infinite, if there is one."""
        x = self.x if self.origin is None else self.origin
        for nodes, rows in Features(x).chunks(torch.arange(len(x))):
            if not (rows.values() if self.sparse else rows).isfinite().all():
                cells = rows.to_sparse_coo().coalesce()
                first = int((~cells.values().isfinite()).nonzero()[0])
                row, column = cells.indices()[:, first].tolist()
                return f"x[{int(nodes[row])}, {column}] is {float(cells.values()[first])}"
        return None


def to_scipy(rows: Tensor) -> scipy.sparse.csr_array:
    if not rows.is_sparse_csr:
        return scipy.sparse.csr_array(rows.numpy())
    parts = rows.values(), rows.col_indices(), rows.crow_indices()
    return scipy.sparse.csr_array(tuple(part.numpy() for part in parts), rows.shape)


def from_scipy(rows: scipy.sparse.csr_array) -> Tensor:
    rows.sort_indices()
    pointers, columns = (torch.from_numpy(each).long() for each in (rows.indptr, rows.indices))
    return csr(pointers, columns, torch.from_numpy(rows.data).float(), rows.shape)


def side_by_side(left: Tensor, right: Tensor) -> Tensor:
    """Two matrices on the host as one, which is sparse if either is."""
    if not (left.is_sparse_csr or right.is_sparse_csr):
        return torch.cat([left, right], 1)
    return from_scipy(scipy.sparse.hstack([to_scipy(left), to_scipy(right)], "csr"))


def degree_features(graph: Graph, node_type: NodeType) -> Features:
    return from_degrees(*(graph.degree(node_type, outgoing) for outgoing in (False, True)))


def from_degrees(incoming: Tensor, outgoing: Tensor) -> Features:
    """Stand-ins for a graph without features: the logarithms of each node's in- and out-degree,
    and its in-degree one-hot in steps of half an octave."""
    octaves = (torch.stack([incoming, outgoing], dim=1) + 1).float().log2()
    x = octaves.new_zeros(len(octaves), DEGREE_FEATURES)
    x[:, :2] = octaves / 4
    step = (2 * octaves[:, :1]).round().long().clamp(max=DEGREE_FEATURES - 3)
    return Features(x.scatter_(1, step + 2, 1.0))
