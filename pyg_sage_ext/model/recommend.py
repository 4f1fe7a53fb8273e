"""What a link model says about a graph: each source's best targets, and the scores of pairs."""

import operator
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from pyg_sage_ext.graph.graph import Graph
from pyg_sage_ext.graph.links import Lists
from pyg_sage_ext.model.inference import Scorer
from pyg_sage_ext.model.network import Network, View
from pyg_sage_ext.tasks.link import Linker
from pyg_sage_ext.tasks.ranking import Ranked, best_targets

_PAIRS_AT_ONCE = 1 << 14


@dataclass(frozen=True)
class Recommendation:
    """Each source's best targets among those that it has no link to.

    Attributes:
        ids: The sources, in the order asked.
        targets: For each source, the ids of its targets, best first. There are fewer than ``k``
            only if no other target is left.
        scores: The targets' scores, from -1 to 1, as a ``[sources, k]`` tensor on the CPU. It has
            NaN where a list has ended, and no more columns than there are targets.

    Example:
        >>> from torch_geometric.datasets import KarateClub
        >>> from pyg_sage_ext import fit
        >>> data = KarateClub()[0]
        >>> fit(data, task="link", epochs=2, progress=False).recommend(data, k=3).scores.shape
        torch.Size([34, 3])
    """

    ids: Sequence[Any]
    targets: list[list[Any]]
    scores: Tensor

    @staticmethod
    def of(
        ids: Sequence[Any], runs: Iterable[Ranked], target_ids: Sequence[Any]
    ) -> "Recommendation":
        _, places, scores = map(torch.cat, zip(*runs, strict=True))
        targets = [[target_ids[place] for place in row if place >= 0] for row in places.tolist()]
        return Recommendation(ids, targets, scores)


def linker_of(network: Network) -> Linker:
    if not isinstance(network.head, Linker):
        raise ValueError(
            "The model was not trained to predict links. Train one with `task='link'`."
        )
    return network.head


def checked_k(k: Any) -> int:
    if isinstance(k, bool) or not hasattr(k, "__index__") or operator.index(k) < 1:
        raise ValueError(f"k is {k!r}, but must be a whole number of at least 1.")
    return operator.index(k)


def recommended(
    scorer: Scorer, view: View, graph: Graph, sources: Tensor, k: int
) -> Iterator[Ranked]:
    """The best `k` targets that `graph` does not link them to, for a run of `sources` at a time."""
    head = linker_of(scorer.network)
    sizes = graph.num_nodes[head.node_type], graph.num_nodes[head.target_type]
    known = Lists.by_source(graph.edges[head.relation].index.cpu(), *sizes)
    vectors = _vectors(scorer, view, sources, torch.arange(sizes[1]))
    return best_targets(sources, *vectors, known.take, k, head.one_type)


def pair_scores(scorer: Scorer, view: View, pairs: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
    """Runs of `pairs`, [2, P], each with its scores."""
    (sources, first), (targets, second) = (end.unique(return_inverse=True) for end in pairs)
    of_sources, of_targets = _vectors(scorer, view, sources, targets)
    for run in torch.arange(pairs.size(1)).split(_PAIRS_AT_ONCE):
        yield pairs[:, run], (of_sources[first[run]] * of_targets[second[run]]).sum(1)


def to_unit_length(rows: Tensor) -> Tensor:
    """In place, since `rows` may be a file that is larger than memory."""
    return rows.div_(rows.norm(dim=1, keepdim=True).clamp_(min=1e-12))


def _vectors(scorer: Scorer, view: View, sources: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
    head = linker_of(scorer.network)
    out = view.finite(scorer(view, head.seeds(sources, targets)))
    return head.ends({kind: to_unit_length(rows) for kind, rows in out.items()}, len(sources))
