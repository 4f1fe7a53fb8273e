"""The blocks of a batch in which every layer has its own draw: the paper's Algorithm 2."""

import torch
from torch import Tensor
from torch_geometric.sampler import SamplerOutput

from pyg_sage_ext.kernels.interface import index_dtype
from pyg_sage_ext.ops.adjacency import Adjacency


def blocks_of(out: SamplerOutput, weight: Tensor | None) -> list[Adjacency]:
    """One block per hop, the last hop first. A hop's edges are in order of their targets."""
    source = out.row.to(index_dtype(len(out.node), len(out.row)))
    blocks, targets, first = [], out.num_sampled_nodes[0], 0
    for new, size in zip(out.num_sampled_nodes[1:], out.num_sampled_edges, strict=True):
        edges = slice(first, first + size)
        rows = torch.arange(targets + 1, dtype=out.col.dtype, device=out.col.device)
        rowptr = torch.searchsorted(out.col[edges], rows)
        part = None if weight is None else weight[edges].reshape(size).to(source.device)
        blocks.append(Adjacency(rowptr, source[edges], targets + new, part))
        targets, first = targets + new, edges.stop
    return blocks[::-1]
