"""Every other way to take the mean or maximum over neighbours.

A peer's own format is built here, outside its time. Ours starts from `edge_index` on every call.
"""

import functools
from collections.abc import Callable
from importlib.util import find_spec

import torch
from torch import Tensor
from torch_geometric.utils import scatter

Aggregator = Callable[[Tensor], Tensor]

PYG = "PyG"


def aggregation_peers(
    edge_index: Tensor, num_sources: int, num_targets: int, reduce: str, dtype: torch.dtype
) -> dict[str, Aggregator]:
    """The installed peers, as functions of the source rows. Some refuse some dtypes when called."""
    source, target = edge_index
    by_target = (target * num_sources + source).argsort()
    col = source[by_target]
    degree = torch.bincount(target, minlength=num_targets)
    rowptr = torch.cat([degree.new_zeros(1), degree.cumsum(0)])
    shape = (num_targets, num_sources)

    peers: dict[str, Aggregator] = {
        PYG: lambda x: _gather_scatter(x, source, target, num_targets, reduce),
        "PyG compiled": lambda x: _compiled()(x, source, target, num_targets, reduce),
    }
    if find_spec("torch_scatter"):
        from torch_scatter import segment_csr

        peers["torch-scatter"] = lambda x: segment_csr(x.index_select(0, col), rowptr, None, reduce)
    if find_spec("torch_sparse"):
        from torch_sparse import SparseTensor, matmul

        matrix = SparseTensor(rowptr=rowptr, col=col, sparse_sizes=shape, is_sorted=True)
        matrix.fill_cache_()
        peers["torch-sparse"] = lambda x: matmul(matrix, x, reduce)
    if col.is_cpu:
        ones = torch.sparse_csr_tensor(rowptr, col, torch.ones_like(col, dtype=dtype), shape)
        peers["sparse.mm"] = lambda x: torch.sparse.mm(ones, x, reduce.replace("max", "amax"))
    elif reduce == "mean":  # cuSPARSE only sums
        shares = degree.reciprocal().repeat_interleave(degree).to(dtype)
        means = torch.sparse_csr_tensor(rowptr, col, shares, shape)
        peers["sparse.mm"] = lambda x: torch.sparse.mm(means, x)
    peers["embedding_bag"] = lambda x: torch.nn.functional.embedding_bag(
        col, x, rowptr, mode=reduce, include_last_offset=True
    )
    return peers


def distinct_features(
    rows: int, width: int, dtype: torch.dtype, device: torch.device | str = "cpu"
) -> Tensor:
    """Random features, in float32 none of them zero or twice in a column.

    Peers share out the gradient of a tied maximum in different ways, so ties would fail the check.
    """
    generator, levels = torch.Generator().manual_seed(0), 1 << 23
    odd = torch.randint(levels // 2, (width,), generator=generator) * 2 + 1
    level = torch.outer(torch.randperm(levels, generator=generator)[:rows], odd) & (levels - 1)
    return level.float().sub_((levels - 1) / 2).div_(levels / 2).to(device, dtype)


def _gather_scatter(x: Tensor, source: Tensor, target: Tensor, size: int, reduce: str) -> Tensor:
    return scatter(x.index_select(0, source), target, 0, size, reduce)


@functools.cache
def _compiled() -> Callable[..., Tensor]:
    # Past its limit of variants, torch.compile would quietly run this peer uncompiled.
    torch._dynamo.config.recompile_limit = 64
    return torch.compile(_gather_scatter, dynamic=True, fullgraph=True)
