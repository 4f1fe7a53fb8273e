"""What a link model keeps of its task: which relation it predicts, and how a pair is scored."""

from collections.abc import Collection, Sequence
from typing import Any

import torch
from torch import Tensor

from pyg_sage_ext.graph.graph import Graph, of_type
from pyg_sage_ext.graph.links import Lists, negative_name, with_negatives_apart, with_reverses
from pyg_sage_ext.ops.blocks import EdgeType, NodeType, ends
from pyg_sage_ext.tasks.ranking import Offsets
from pyg_sage_ext.tasks.task import ByType, Head

_WIDE = 1 << 32  # more than any number of targets


class Linker(Head):
    """A pair's score is the cosine between its source's vector and its target's.

    Attributes:
        node_type: That of the sources.
        directed: Whether a node's vector as a source is the first half of its embedding, and as a
            target the second. Otherwise both are all of it.
        reads_no: Whether a row may say no. In format 2, any row was a link.
        repeat_weight: What a pair gains for each unit of ``log(1 + its links so far)``. None if a
            source's own targets are left out.
    """

    kind = "link"
    directed = reads_no = False  # A pickle of format 2 has none of these.
    repeat_weight: float | None = None

    def __init__(
        self,
        relation: Sequence[str] | None,
        directed: bool = False,
        reads_no: bool = False,
        linear: bool = False,
        repeat_weight: float | None = None,
    ) -> None:
        self.relation: EdgeType = None if relation is None else (*relation,)  # type: ignore[assignment]
        source, self.target_type = ends(self.relation)
        super().__init__(source)
        self.directed, self.reads_no = directed, reads_no
        self.linear, self.repeat_weight = linear, repeat_weight

    @property
    def one_type(self) -> bool:
        return self.node_type == self.target_type

    @property
    def seed_types(self) -> list[NodeType]:
        return list(dict.fromkeys(ends(self.relation)))

    def arguments(self) -> dict[str, Any]:
        names = "directed", "reads_no", "linear", "repeat_weight"
        own = {name: getattr(self, name) for name in names}
        return {"relation": self.relation and list(self.relation), **own}

    def arranged(self, graph: Graph, relations: Collection[EdgeType]) -> Graph:
        graph = graph.without_later_labels()
        links = graph.edges.get(self.relation)
        merged = links and links.time is None and links.summary.get("repeated_edges")
        if merged and self.repeat_weight is not None:
            raise ValueError(
                f"The model counts a pair's repeats, but the links{of_type(self.relation)} were "
                "read without times, which merges them. Name their times with `time_column`."
            )
        if self.reads_no and self.relation in graph.edges:
            known = (negatives := negative_name(self.relation)) in relations
            graph = with_negatives_apart(graph, self.relation, always=known)
            if negatives in graph.edges and not known:
                raise self.unknown_negatives()
        return with_reverses(graph, relations)

    def unknown_negatives(self) -> ValueError:
        return ValueError(
            f"A row{of_type(self.relation)} says no, by a label of 0 or a weight of 0 or less, but "
            "the model was trained without such rows. Leave them out, or train again with them."
        )

    def seeds(self, sources: Tensor, targets: Tensor) -> ByType:
        if self.one_type:
            return {self.node_type: torch.cat([sources, targets])}
        return {self.node_type: sources, self.target_type: targets}

    def ends(self, out: ByType, num_sources: int) -> tuple[Tensor, Tensor]:
        """From the outputs of `seeds`: the vectors of the sources, and those of the targets."""
        sources, targets = out[self.node_type], out[self.target_type]
        if self.one_type:
            sources, targets = sources.split([num_sources, len(sources) - num_sources])
        return self.as_sources(sources), self.as_targets(targets)

    def as_sources(self, rows: Tensor) -> Tensor:
        return rows[:, : (rows.size(1) + 1) // 2] if self.directed else rows

    def as_targets(self, rows: Tensor) -> Tensor:
        return rows[:, rows.size(1) // 2 :] if self.directed else rows

    def offsets(
        self, sources: Tensor, links: Lists, negatives: Lists | None, weight: float | None
    ) -> Offsets:
        """What the past of `sources` does to their scores, under a `repeat_weight`. A target is
        left out if the source has said no to it as often as yes."""
        parts = [] if negatives is None else [Offsets.of(negatives, -1.0)]
        rows, targets, values = Offsets.joined(Offsets.of(links, 1.0), *parts)
        found = Offsets(rows, targets, torch.full_like(values, -torch.inf))
        if weight is not None:
            keys, pair = (rows * _WIDE + targets).unique(return_inverse=True)
            counts = values.new_zeros(len(keys)).index_add_(0, pair, values)
            gains = torch.where(counts > 0, weight * counts.log1p(), -torch.inf)
            found = Offsets(keys // _WIDE, keys % _WIDE, gains)
        if not self.one_type:
            return found
        return Offsets.joined(found, Offsets.of(Lists(torch.arange(len(sources) + 1), sources)))
