"""What the sampler accepts. Whatever passes these checks is safe for its kernels."""

import functools
import operator
import os
from typing import Any

import torch
from torch import Tensor

from pyg_sage_ext.ops.checks import MAX_ROWS
from pyg_sage_ext.ops.features import check_range

MAX_FANOUT = 2**24  # with replacement; without it, the degree is the bound
MAX_BATCH = 2**30  # edges, or seeds: together they keep a batch's rows within 32 bits
MAX_DEGREE = 2**32 - 1
_BYTES_PER_EDGE = 48  # of a batch: both ends, the position, the id, and edge_index
_BYTES_PER_NODE = 12  # of the graph: a pointer and a slot


@functools.cache
def physical_memory() -> float:
    if not hasattr(os, "sysconf"):
        return float("inf")
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


def check_batch(size: int, what: str = "edges") -> None:
    most = int(min(MAX_BATCH, physical_memory() / _BYTES_PER_EDGE))
    if size > most:
        raise ValueError(
            f"A batch would hold {size} {what}, but at most {most} fit on this machine. "
            "Ask for fewer, or lower the batch size."
        )


def check_num_nodes(size: int) -> None:
    most = int(min(MAX_ROWS, physical_memory() / _BYTES_PER_NODE))
    if not 0 <= size <= most:
        raise ValueError(
            f"The graph would have {size} nodes (valid on this machine: 0 to {most}). "
            "Node ids must be row numbers, counted from 0."
        )


def checked_fanouts(fanouts: Any, replace: bool) -> list[int]:
    try:
        numbers = [operator.index(fanout) for fanout in fanouts]
    except TypeError:
        raise ValueError(
            f"num_neighbors is {fanouts!r}, but must be a list with one integer fan-out per hop."
        ) from None
    for fanout in numbers:
        if fanout < -1:
            raise ValueError(
                f"num_neighbors has the fan-out {fanout} (valid: 0 or more, or -1 for all)."
            )
        if replace and fanout > MAX_FANOUT:
            raise ValueError(
                f"num_neighbors has the fan-out {fanout}, but the limit with replacement is "
                f"{MAX_FANOUT}. Use -1 to take every neighbour."
            )
    return [min(fanout, MAX_DEGREE) for fanout in numbers]


def checked_nodes(nodes: Tensor, size: int, what: str, node_type: str | None = None) -> Tensor:
    """`nodes` as int64 on the host. `what` is the word for one of them."""
    dtype = nodes.dtype
    if nodes.numel() and (dtype.is_floating_point or dtype.is_complex or dtype == torch.bool):
        raise ValueError(f"Each {what} must be an integer node id, but they are {dtype}.")
    if nodes.dim() != 1:
        raise ValueError(f"The {what}s must have shape [n], but have shape {list(nodes.shape)}.")
    nodes = nodes.cpu().long().contiguous()
    check_ids(f"The {what} at position {{}}", nodes, size, node_type)
    return nodes


def check_ids(name: str, ids: Tensor, size: int, node_type: str | None) -> None:
    """Refuse an id that no node has. Its place goes into the braces of `name`."""
    check_range(name, ids, size, "the graph" if node_type is None else f"the type {node_type!r}")


def _numbers(values: Any, size: int, name: str) -> Tensor:
    values = torch.as_tensor(values).detach().cpu()
    if values.numel() != size or values.shape[:1] != (size,) or values.is_complex():
        raise ValueError(
            f"{name} must hold {size} real numbers, but has shape {list(values.shape)} "
            f"and type {values.dtype}."
        )
    return values.reshape(size)


def _refuse(bad: Tensor, values: Tensor, name: str, rule: str) -> None:
    if bad.any():
        place = int(bad.nonzero()[0])
        raise ValueError(f"{name} is {values[place].item()} at position {place}, but {rule}.")


def checked_times(times: Any, size: int, name: str) -> Tensor:
    """`times` as int64 or float64 on the host."""
    times = _numbers(times, size, name)
    if not times.is_floating_point():
        return times.long().contiguous()
    _refuse(times.isnan(), times, name, "a time must be a number")
    return times.double().contiguous()


def checked_weights(weights: Any, size: int, name: str) -> Tensor:
    """`weights` as float32 or float64 on the host. Any sum of them is finite in float64."""
    weights = _numbers(weights, size, name)
    weights = weights if weights.dtype == torch.float32 else weights.double()
    valid = (weights >= 0) & weights.isfinite()
    _refuse(~valid, weights, name, "a sampling weight must be finite and not negative")
    if weights.dtype == torch.float64 and size and weights.max() > 2.0**960:
        weights = weights * 2.0**-64
    return weights.contiguous()
