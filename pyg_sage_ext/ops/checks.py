"""Checks on users' tensors. Whatever passes them is safe for a kernel, which checks nothing."""

import torch
from torch import Tensor
from torch_geometric import EdgeIndex

from pyg_sage_ext.ops.backend import kernels

FLOATS = (torch.float32, torch.float64, torch.bfloat16, torch.float16)
MAX_ROWS = 2**36  # the pointers alone would take 512 GiB


def check_pair(x: object) -> None:
    """For features that are not one tensor."""
    if not (isinstance(x, (tuple, list)) and len(x) == 2 and isinstance(x[0], Tensor)):
        found = [type(part).__name__ for part in x[:3]] if isinstance(x, (tuple, list)) else None
        raise ValueError(
            "x must be a tensor, or a pair of the sources' tensor and the targets', "
            f"but is {found or type(x).__name__}."
        )


def check_edge_index(edge_index: Tensor) -> Tensor:
    """`edge_index` as a plain int32 or int64 tensor. Its values are left to `check_ends`."""
    if not isinstance(edge_index, Tensor):
        raise ValueError(
            "edge_index must be an integer tensor of shape [2, edges] or a sparse matrix, "
            f"but is a {type(edge_index).__name__}."
        )
    if isinstance(edge_index, EdgeIndex):
        edge_index = edge_index.as_tensor()
    dtype = edge_index.dtype
    if dtype.is_floating_point or dtype.is_complex or dtype == torch.bool:
        raise ValueError(f"edge_index must be of integer type, but is {dtype}. Try .long().")
    if edge_index.dim() != 2 or edge_index.size(0) != 2:
        hint = " Try .t()." if edge_index.dim() == 2 and edge_index.size(1) == 2 else ""
        raise ValueError(
            f"edge_index must have shape [2, edges], but has shape {list(edge_index.shape)}.{hint}"
        )
    return edge_index if dtype in (torch.int64, torch.int32) else edge_index.long()


def check_edge_weight(weight: Tensor | None, edge_index: Tensor) -> None:
    if weight is None:
        return
    if not isinstance(weight, Tensor):
        raise ValueError(f"edge_weight must be a tensor, but is a {type(weight).__name__}.")
    num_edges = edge_index.size(1)
    if weight.dim() not in (1, 2) or weight.size(0) != num_edges or weight.numel() != num_edges:
        raise ValueError(
            f"edge_weight has shape {list(weight.shape)}, but edge_index has {num_edges} edges: "
            "give one number per edge."
        )
    if weight.is_complex():
        raise ValueError(f"edge_weight must be real, but is {weight.dtype}.")
    check_same_device("edge_weight", weight, "edge_index", edge_index)


def check_edge_attr(edge_attr: Tensor, num_edges: int, edges: Tensor) -> Tensor:
    """`edge_attr` as a matrix. `edges` is any tensor of the edges, for its device."""
    if not isinstance(edge_attr, Tensor) or edge_attr.layout != torch.strided:
        found = edge_attr.layout if isinstance(edge_attr, Tensor) else type(edge_attr).__name__
        raise ValueError(f"edge_attr must be a dense tensor, but is a {found}.")
    if edge_attr.dim() not in (1, 2) or edge_attr.size(0) != num_edges:
        raise ValueError(
            f"edge_attr has shape {list(edge_attr.shape)}, but edge_index has {num_edges} edges: "
            "give one row per edge."
        )
    if edge_attr.is_complex():
        raise ValueError(f"edge_attr must be real, but is {edge_attr.dtype}.")
    check_same_device("edge_attr", edge_attr, "edge_index", edges)
    return edge_attr if edge_attr.dim() == 2 else edge_attr.unsqueeze(1)


def check_same_device(name: str, tensor: Tensor, other_name: str, other: Tensor) -> None:
    if tensor.device != other.device:
        raise ValueError(
            f"{name} is on {tensor.device}, but {other_name} is on {other.device}. "
            "Move both to one device with .to()."
        )


def check_ends(
    source: Tensor, target: Tensor, num_sources: int, num_targets: int, flipped: bool, backend: str
) -> bool:
    """Raise on an index out of range, and say whether targets are sorted. One wait on CUDA."""
    if not 0 <= num_targets <= MAX_ROWS:
        raise ValueError(f"The number of targets is {num_targets} (valid: 0 to {MAX_ROWS}).")
    if source.size(0) == 0:
        return True
    survey = kernels(backend).survey(source, target).tolist()
    least_source, greatest_source, least_target, greatest_target, unsorted = survey
    if least_source < 0 or greatest_source >= num_sources:
        raise out_of_range(f"edge_index[{int(flipped)}, {{}}]", source, num_sources, "x")
    if least_target < 0 or greatest_target >= num_targets:
        raise out_of_range(
            f"edge_index[{int(not flipped)}, {{}}]", target, num_targets, "the output"
        )
    return not unsorted


def out_of_range(name: str, index: Tensor, size: int, holder: str) -> IndexError:
    """The error for the first bad entry of `index`, whose place goes into the braces of `name`."""
    index = index.long()
    place = int(((index < 0) | (index >= size)).nonzero()[0])
    one_based = int(index.min()) >= 1 and int(index.max()) == size
    return IndexError(
        f"{name.format(place)} is {int(index[place])}, but {holder} has {size} rows"
        + (f" (valid: 0 to {size - 1})." if size else ".")
        + (" Do the node ids start at 1?" if one_based else "")
    )
