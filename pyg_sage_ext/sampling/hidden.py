"""Keeping the links to predict out of the messages.

They are taken out before the draw. Dropping them afterwards would leave their ends with fewer
neighbours than other nodes have, which a model can learn to notice.
"""

from collections.abc import Collection

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from pyg_sage_ext.kernels.numba.sampling.draws import add_counts, find_links
from pyg_sage_ext.ops.blocks import EdgeType, ends
from pyg_sage_ext.sampling.topology import Topology


def reverses(name: EdgeType, relations: Collection[EdgeType]) -> list[EdgeType]:
    """The relations that may hold the links of `name` turned round.

    That is its partner under the prefix ``rev_``. Without one, it is every relation in the other
    direction that has no partner either. A relation within one type may also hold its own.
    """
    source, target = ends(name)
    found = _partners(name, relations) or [
        other
        for other in relations
        if name and ends(other) == (target, source) and not _partners(other, relations)
    ]
    own = [name] if source == target and name in relations else []
    return list(dict.fromkeys([*own, *found]))


def reverse_name(name: EdgeType) -> EdgeType:
    """Of a reverse that is added. That of a homogeneous graph's edges has None at both ends."""
    source, target = ends(name)
    return target, f"rev_{name[1] if name else 'to'}", source  # type: ignore[return-value]


def _partners(name: EdgeType, relations: Collection[EdgeType]) -> list[EdgeType]:
    return [each for each in relations if each == reverse_name(name) or reverse_name(each) == name]


def both_directions(
    links: dict[EdgeType, Tensor], relations: Collection[EdgeType]
) -> dict[EdgeType, Tensor]:
    """The pairs, [2, L] for each relation, that stand for `links` in either direction."""
    pairs: dict[EdgeType, list[Tensor]] = {}
    for name, index in links.items():
        if name in relations:
            pairs.setdefault(name, []).append(index)
        for other in reverses(name, relations):
            pairs.setdefault(other, []).append(index.flip(0))
    return {name: torch.cat(parts, dim=1) for name, parts in pairs.items()}


class HiddenEdges:
    """Every edge of a relation that joins one of the checked `pairs`, repeats included.

    The sampler draws among the positions that the other edges would have in a graph without these.
    So the draws are exactly that graph's.
    """

    def __init__(self, topology: Topology, name: EdgeType, pairs: Tensor) -> None:
        colptr, row, position = (part.numpy() for part in topology.by_source(name))
        source, target = pairs.to("cpu", torch.int64, copy=True).contiguous().numpy()
        first, count = np.empty((2, len(source)), np.int64)
        find_links(colptr, row, source, target, first, count)
        places = np.repeat(first + count - np.cumsum(count), count) + np.arange(count.sum())
        self.positions = np.unique(position[places]).astype(np.int64)

    def skip(self, start: NDArray, degree: NDArray) -> tuple[NDArray, NDArray]:
        """The same spans of positions, in the graph without these edges."""
        bounds = np.stack([start, start + degree], axis=1)
        add_counts(self.positions + 1, -1, bounds.reshape(-1))
        return bounds[:, 0].copy(), bounds[:, 1] - bounds[:, 0]

    def restore(self, position: NDArray) -> None:
        """Turn positions in the graph without these edges into true ones, in place."""
        add_counts(self.positions - np.arange(len(self.positions)), 1, position)
