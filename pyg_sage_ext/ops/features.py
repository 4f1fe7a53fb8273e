"""Node features, dense or sparse: checking them and taking some of their rows."""

import warnings

import torch
from torch import Tensor

from pyg_sage_ext.kernels import scatter
from pyg_sage_ext.kernels.interface import index_dtype
from pyg_sage_ext.ops.adjacency import Adjacency
from pyg_sage_ext.ops.backend import empty, index_backend, kernels, needs_plain_torch
from pyg_sage_ext.ops.checks import out_of_range

_INDICES = {torch.int32, torch.int64}


def is_sparse(x: Tensor) -> bool:
    return x.layout != torch.strided


def as_dense(x: Tensor) -> Tensor:
    # Compiled by torch 2.7, the to_dense of a dense tensor silently drops its gradient.
    return x.to_dense() if is_sparse(x) else x


def csr(pointers: Tensor, columns: Tensor, values: Tensor, shape: tuple[int, ...]) -> Tensor:
    """A sparse matrix of our own making, which needs no check."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Sparse CSR tensor support is in beta")
        return torch.sparse_csr_tensor(
            pointers, columns, values, shape, device=values.device, check_invariants=False
        )


def to_csr(x: Tensor) -> Tensor:
    """A user's sparse matrix in compressed rows, with its indices checked."""
    if x.dim() != 2 or x.dense_dim() != 0:
        raise ValueError(
            f"A sparse matrix must have two sparse dimensions, but is {list(x.shape)}."
        )
    if x.layout == torch.sparse_csr:
        _check_values(x, x.col_indices())
        check_compressed(x.crow_indices(), x.col_indices(), x.size(0), x.size(1))
        return x
    # Torch builds sparse tensors unchecked, and its conversions trust them.
    if x.layout == torch.sparse_csc:
        _check_values(x, x.row_indices())
        check_compressed(x.ccol_indices(), x.row_indices(), x.size(1), x.size(0))
    elif x.layout == torch.sparse_coo:
        for axis, index in enumerate(x._indices()):
            check_range(
                f"The sparse matrix's index [{axis}, {{}}]", index, x.size(axis), "that axis"
            )
    else:
        raise ValueError(f"The sparse layout {x.layout} is not supported. Use CSR, CSC or COO.")
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Sparse CSR tensor support is in beta")
        return x.to_sparse_csr()


def _check_values(matrix: Tensor, index: Tensor) -> None:
    if matrix.values().shape != index.shape:
        raise ValueError(
            f"The sparse matrix has {len(index)} indices, but its values have shape "
            f"{list(matrix.values().shape)}."
        )


def check_range(name: str, index: Tensor, size: int, holder: str) -> None:
    if index.numel():
        least, greatest = torch.stack(index.aminmax()).tolist()
        if least < 0 or greatest >= size:
            raise out_of_range(name, index, size, holder)


def check_compressed(pointers: Tensor, index: Tensor, num_groups: int, size: int) -> None:
    """Raise unless `pointers` cut `index` into `num_groups` groups of values below `size`."""
    if pointers.shape != (num_groups + 1,):
        raise ValueError(
            f"The sparse matrix has {pointers.numel()} pointers, but needs {num_groups + 1}."
        )
    rising = (pointers[0] == 0) & (pointers[-1] == len(index)) & (pointers.diff() >= 0).all()
    least, greatest = index.aminmax() if len(index) else (0, -1)
    inside = torch.as_tensor((least >= 0) & (greatest < size), device=index.device)
    is_rising, is_inside = torch.stack([rising, inside]).tolist()
    if not is_rising:
        raise ValueError(
            f"The sparse matrix's pointers do not rise from 0 to its {len(index)} entries."
        )
    if not is_inside:
        raise out_of_range("The sparse matrix's index {}", index, size, "that axis")


def adopted(
    pointers: Tensor, index: Tensor, shape: tuple[int, ...], target: Tensor | None = None
) -> Adjacency | None:
    """A user's compressed rows, checked in one pass, also against each edge's `target`.

    None if they fail, or if the backend has no such pass. The caller then checks them its own way.
    """
    if torch.compiler.is_compiling() or needs_plain_torch(index):
        return None
    launchers = kernels(index_backend(index.device))
    fits = pointers.shape == (shape[0] + 1,) and {pointers.dtype, index.dtype} <= _INDICES
    if not (launchers.offers.adoption and fits):
        return None
    copies = launchers.adopt(pointers, index, shape[1], target)
    return None if copies is None else Adjacency(*copies, shape[1])


def from_compressed(
    pointers: Tensor, index: Tensor, shape: tuple[int, ...], weight: Tensor | None = None
) -> Adjacency:
    """A user's compressed rows, checked."""
    if (adjacency := adopted(pointers, index, shape)) is not None:
        adjacency.weight = weight
        return adjacency
    check_compressed(pointers, index, *shape)
    col = index.to(index_dtype(*shape, len(index))).contiguous()
    return Adjacency(pointers.long().contiguous(), col, shape[1], weight)


def as_adjacency(matrix: Tensor) -> Adjacency:
    """A sparse matrix as weighted edges from its columns to its rows."""
    if matrix.layout != torch.sparse_csr or matrix.dim() != 2:
        matrix = to_csr(matrix)
    pointers, index = matrix.crow_indices(), matrix.col_indices()
    _check_values(matrix, index)
    values = matrix.values()  # a view of a sparse tensor, on which torch.compile fails
    values = values.clone() if values.requires_grad else values.detach()
    return from_compressed(pointers, index, matrix.shape, values)


def row_entries(rowptr: Tensor, rows: Tensor) -> tuple[Tensor, Tensor]:
    """The pointers of `rows` taken from a compressed matrix, and where their entries were."""
    first = rowptr.index_select(0, rows).long()
    counts = rowptr.index_select(0, rows + 1) - first
    pointers = torch.cat([counts.new_zeros(1), counts.cumsum(0)])
    total = int(pointers[-1])
    shift = (first - pointers[:-1]).index_select(0, scatter.owners(pointers, total))
    return pointers, shift + torch.arange(total, device=rows.device)


def take_rows(x: Tensor, rows: Tensor | slice) -> Tensor:
    """``x[rows]`` for rows known to be in range. Sparse stays sparse, and comes back as CSR.

    The cost follows `rows`, not `x`, if `x` is dense or has been through `to_csr`.
    """
    if isinstance(rows, slice):
        if not is_sparse(x):
            return x if rows == slice(None) else x[rows]
        rows = torch.arange(*rows.indices(x.size(0)), device=x.device)
    if not is_sparse(x):
        learns = x.requires_grad and torch.is_grad_enabled()
        if learns and x.is_cuda:  # there, index_select adds a repeated row's gradients by atomics
            return x[rows]
        if learns or not x.is_cpu:
            return x.index_select(0, rows)
        out = empty((len(rows), *x.shape[1:]), x.dtype, x.device)
        return torch.index_select(x, 0, rows, out=out)
    x = x if x.layout == torch.sparse_csr else to_csr(x)
    pointers, places = row_entries(x.crow_indices(), rows)
    columns, values = x.col_indices().index_select(0, places), x.values().index_select(0, places)
    shape = (len(rows), x.size(1))
    return torch.sparse_csr_tensor(pointers, columns.long(), values, shape, check_invariants=False)
