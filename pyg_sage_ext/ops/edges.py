"""Every kind of adjacency that PyG's layers take, turned into an `Adjacency`."""

import operator
from typing import Any

import torch
from torch import Tensor
from torch_geometric import EdgeIndex
from torch_geometric.typing import Adj, OptTensor, SparseTensor
from torch_geometric.utils import is_sparse

from pyg_sage_ext.ops.adjacency import Adjacency
from pyg_sage_ext.ops.backend import backend_name, kernels
from pyg_sage_ext.ops.checks import check_edge_index, check_edge_weight, check_same_device
from pyg_sage_ext.ops.edge_list import EdgeList, are_few
from pyg_sage_ext.ops.features import adopted, as_adjacency, from_compressed, to_csr

Sizes = tuple[int | None, int | None]


def is_matrix(edges: Any) -> bool:
    """Whether `edges` is a sparse matrix of targets by sources."""
    if isinstance(edges, Tensor):
        return edges.layout != torch.strided
    return isinstance(edges, SparseTensor)


def holds_vectors(matrix: Any) -> bool:
    """Whether a torch sparse matrix's values are edge features rather than weights."""
    return isinstance(matrix, Tensor) and matrix.dense_dim() > 0


def stated_sizes(edges: Any, size: Sizes | None = None) -> Sizes:
    """The numbers of sources and targets, as far as `edges`, or else `size`, gives them."""
    if isinstance(edges, EdgeIndex):
        return edges.num_rows, edges.num_cols
    if is_matrix(edges):
        if edges.dim() < 2:
            to_csr(edges)  # which names the fault
        return edges.size(1), edges.size(0)
    if size is None:
        return None, None
    if isinstance(size, Tensor) and size.is_floating_point():
        raise ValueError(
            "size must be two counts, but is a float tensor. Write edge_weight= or edge_attr=."
        )
    return as_count(size[0]), as_count(size[1])


def as_count(size: Any) -> Any:
    """`size`, perhaps a NumPy or tensor integer, as a plain one. A traced size stays as it is."""
    if size is None or isinstance(size, (int, torch.SymInt)) or torch.jit.is_tracing():
        return size
    return operator.index(size)


def agreed_size(stated: int | None, rows: int, name: str) -> int:
    if stated is not None and stated != rows:
        raise ValueError(
            f"{name} has {rows} rows, but the adjacency or the size argument expects {stated}."
        )
    return rows


def refuse_second_weight(edges: Adj, edge_weight: OptTensor) -> None:
    if edge_weight is not None and is_sparse(edges):
        raise ValueError(
            "edge_weight goes with an edge_index. Put the weights of a sparse adjacency in the "
            "values of a torch sparse matrix."
        )


def refuse_matrix(edges: Adj, edge_attr: OptTensor) -> None:
    if edge_attr is not None and is_sparse(edges):
        raise ValueError(
            "edge_attr goes with an edge_index of shape [2, edges], not with a sparse matrix."
        )


def to_adjacency(
    edges: Any,
    x: Tensor,
    sizes: tuple[int, int],
    edge_weight: Tensor | None = None,
    flipped: bool = False,
    use_values: bool = True,
    edge_attr: Tensor | None = None,
) -> Adjacency:
    """Check `edges` against the `sizes` of sources and targets, and the device of `x`. As in PyG, a
    torch sparse matrix's values are weights (if `use_values`), and a SparseTensor's are not. The
    indices of an `EdgeList` are checked when they are first used."""
    if not is_matrix(edges):
        if isinstance(edges, Tensor):
            check_same_device("edge_index", edges, "x", x)
        if edge_attr is None and not torch.compiler.is_compiling():
            if (adjacency := _with_own_pointers(edges, x, sizes, edge_weight, flipped)) is not None:
                return adjacency
            if edge_weight is None and kernels(backend := backend_name(x.device)).offers.edge_lists:
                return EdgeList(check_edge_index(edges), sizes, flipped, backend)
        return Adjacency.from_edge_index(edges, *sizes, edge_weight, flipped, edge_attr)
    refuse_second_weight(edges, edge_weight)
    refuse_matrix(edges, edge_attr)
    if isinstance(edges, SparseTensor):
        rowptr, col, _ = edges.csr()
        adjacency = from_compressed(rowptr, col, (edges.size(0), edges.size(1)))
    else:
        adjacency = as_adjacency(edges)
        adjacency.weight = adjacency.weight if use_values else None
    check_same_device("The adjacency", adjacency.col, "x", x)
    return adjacency


def _with_own_pointers(
    edges: Any, x: Tensor, sizes: tuple[int, int], weight: Tensor | None, flipped: bool
) -> Adjacency | None:
    """An EdgeIndex that is sorted by target and has its pointers, if those are still true."""
    if not isinstance(edges, EdgeIndex) or edges.sort_order != ("row" if flipped else "col"):
        return None
    pointers = getattr(edges, "_indptr", None)  # get_indptr would trust the indices
    edge_index = check_edge_index(edges)
    if pointers is None or (weight is None and are_few(edge_index, sizes, x.size(-1))):
        return None
    check_edge_weight(weight, edge_index)
    source, target = edge_index.unbind()[:: -1 if flipped else 1]
    adjacency = adopted(pointers, source, sizes[::-1], target)
    if adjacency is not None and weight is not None:
        adjacency.weight = weight.reshape(-1)
    return adjacency


def to_edge_list(matrix: Adj) -> tuple[Tensor, OptTensor]:
    """A sparse adjacency as an edge_index and its weights, by torch's own operations."""
    if isinstance(matrix, SparseTensor):
        target, source, _ = matrix.coo()
        return torch.stack([source, target]), None
    if not torch.jit.is_scripting():
        matrix = to_csr(matrix)
    entries = matrix.to_sparse().coalesce()
    return entries.indices().flip(0), entries.values()
