"""The steps of link prediction: which targets each link competes with, and what it may not see."""

import math
from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import cross_entropy, softplus

from pyg_sage_ext.graph.examples import Examples
from pyg_sage_ext.graph.graph import Graph
from pyg_sage_ext.graph.links import Lists, negative_name, pair_keys
from pyg_sage_ext.graph.randomness import generator, subkey
from pyg_sage_ext.graph.revealing import Revealing
from pyg_sage_ext.ops.blocks import EdgeType, ends
from pyg_sage_ext.ops.distinct import distinct
from pyg_sage_ext.sampling.hidden import reverse_name
from pyg_sage_ext.tasks.linker import Linker
from pyg_sage_ext.tasks.task import Seeds, Share

_SHARPNESS = 8  # what the softmax multiplies a cosine by
_DRAWN = 256  # uniform negatives of a step, beside the targets of its other links
_LEAST_STEPS = 16  # of an epoch: a step hides its own links, so it must not take most of them


class LinkSteps:
    """Each link of a step competes in a softmax with the step's other targets and with uniform
    negatives. It also competes with one of its source's explicit negatives, if there are any.

    With times, both ends of a link see only what is strictly earlier. Edges without a time that
    stand for one of the step's pairs are taken out of the graph before the draw.
    """

    def __init__(
        self,
        graph: Graph,
        examples: Examples,
        head: Linker,
        revealing: Revealing | None,
        drawn: int = _DRAWN,
    ) -> None:
        self._head, self._revealing, self._drawn = head, revealing, drawn
        self._sizes = sizes = [graph.num_nodes[kind] for kind in ends(head.relation)]
        assert examples.target is not None
        yes, no = examples.take(examples.target > 0), examples.nodes[examples.target == 0]
        self.links, self._time = yes.nodes.T.contiguous(), yes.time
        self.popularity = torch.bincount(self.links[1], minlength=sizes[1])
        self._negatives = Lists.by_source(no.T, *sizes) if len(no) else None
        # With repeats, a source's other targets are what its next link chooses among.
        known = self.links[:, : 0 if head.repeat_weight is not None else None]
        self._keys = distinct(pair_keys(graph, head.relation, known).numpy())
        self._starts = np.searchsorted(self._keys, np.arange(sizes[0] + 1) * sizes[1])
        self._columns = np.full(sizes[1], -1, np.int32)  # of a step's candidates, or -1
        self._others = dict(self._untimed_edges(graph, revealing)) if revealing else {}

    def count(self, batch_size: int) -> int:
        size = self.links.size(1)
        return max(math.ceil(size / batch_size), min(size, _LEAST_STEPS))

    def seeds(self, batch_size: int, key: int, share: Share) -> Iterator[Seeds]:
        draws = generator(subkey(key, "links"))
        order = torch.randperm(self.links.size(1), generator=draws)
        for places in order.tensor_split(self.count(batch_size)):
            mine, weight = share(places)
            links = self.links[:, mine]
            targets, truth = self.candidates(links, draws)
            hidden = {} if self._time is not None else {self._head.relation: links}
            if self._negatives is not None:
                refused = torch.stack([links[0], targets[-len(mine) :]])[:, truth[:, -1] > 0]
                hidden[negative_name(self._head.relation)] = refused
                links = torch.cat([links, refused], 1)
            hidden |= self._standing_for(links)
            seeds = self._head.seeds(self.links[0, mine], targets)
            yield Seeds(seeds, truth, weight, hidden, time=self._limits(mine, len(targets)))

    def candidates(self, links: Tensor, draws: torch.Generator) -> tuple[Tensor, Tensor]:
        """The targets that `links` choose among, their own first, and what to add to each logit.

        Popular targets are candidates more often. Taking off the logarithm of that chance makes
        the softmax an estimate of the one over all targets. No negative counts twice, and none is
        a source's own link. With explicit negatives, one for each link comes last, and a further
        column says which links have one.
        """
        count, size = links.size(1), self._sizes[1]
        targets = torch.cat([links[1], torch.randint(size, (self._drawn,), generator=draws)])
        expected = self.popularity[targets] * (count / self.links.size(1)) + self._drawn / size
        own = -np.log(-np.expm1(-expected.numpy()))
        nodes, first, column = np.unique(targets.numpy(), return_index=True, return_inverse=True)
        sources, row = np.unique(links[0].numpy(), return_inverse=True)
        by_source = np.full((len(sources), len(own)), -np.inf, np.float32)
        by_source[:, first] = own[first]
        by_source[self._known(sources, nodes, first)] = -np.inf
        offsets, diagonal = by_source[row], np.arange(count)
        offsets[diagonal, first[column[:count]]] = -np.inf
        offsets[diagonal, diagonal] = own[:count]
        if self._negatives is None:
            return targets, torch.from_numpy(offsets)
        pointers, listed = self._negatives
        start, counts = pointers[links[0]], pointers[links[0] + 1] - pointers[links[0]]
        places = start + (torch.rand(count, generator=draws, dtype=torch.float64) * counts).long()
        refused = listed[places.clamp_(max=len(listed) - 1)]
        has_one = (counts > 0) & (refused != links[1])
        truth = torch.cat([torch.from_numpy(offsets), has_one[:, None]], 1)
        return torch.cat([targets, refused]), truth

    def loss(self, sources: Tensor, targets: Tensor, truth: Tensor) -> Tensor:
        """Of unit vectors for some links' sources and for their `candidates`."""
        count, extra = len(sources), sources.new_zeros(())
        if self._negatives is not None:
            gaps = (sources * (targets[-count:] - targets[:count])).sum(1)
            extra = (softplus(_SHARPNESS * gaps) * truth[:, -1]).mean()
            targets, truth = targets[:-count], truth[:, :-1]
        logits = torch.addmm(truth, _SHARPNESS * sources, targets.T)
        return cross_entropy(logits, torch.arange(count, device=logits.device)) + extra

    def _known(self, sources: np.ndarray, nodes: np.ndarray, columns: np.ndarray) -> tuple:
        """Which of `sources` link to which of the sorted `nodes`, as rows and `columns`. A short
        list is read through, and a long one is searched, so a hub costs no more than the nodes."""
        size, starts = self._sizes[1], self._starts[sources]
        counts = self._starts[sources + 1] - starts
        long = np.flatnonzero(counts > 4 * len(nodes))
        counts[long] = 0
        rows = np.repeat(np.arange(len(sources)), counts)
        places = (starts - counts.cumsum() + counts)[rows] + np.arange(len(rows))
        read = self._keys[places] - (sources * size)[rows]
        if self._head.one_type:
            rows, read = np.append(rows, np.arange(len(sources))), np.append(read, sources)
        self._columns[nodes] = columns
        found = self._columns[read]
        self._columns[nodes] = -1
        wanted = sources[long, None] * size + nodes
        at = np.searchsorted(self._keys, wanted).clip(max=len(self._keys) - 1)
        more, which = np.nonzero(self._keys[at] == wanted)
        some = np.flatnonzero(found >= 0)
        return np.append(rows[some], long[more]), np.append(found[some], columns[which])

    def _limits(self, rows: Tensor, num_targets: int) -> Tensor | None:
        """The latest time that each seed may see. A drawn target takes the time of some link."""
        if self._time is None:
            return None
        time = self._time[rows].nextafter(self._time.new_tensor(-torch.inf))
        drawn = time[torch.arange(self._drawn) % len(rows)]
        return torch.cat([time, time, drawn, time])[: len(rows) + num_targets]

    def _untimed_edges(
        self, graph: Graph, revealing: Revealing
    ) -> Iterator[tuple[EdgeType, tuple[Tensor, Tensor]]]:
        """For each further relation, the edges that stand for some pair and that no time keeps out
        of sight, with the keys of those pairs in order. The sampler hides their reverses too."""
        own = self._head.relation, negative_name(self._head.relation)
        covered = {*own, *map(reverse_name, [*own, *graph.edges])}
        for name in (name for name in graph.edges if name not in covered):
            if found := list(revealing.edges(graph, name)):
                places, keys = map(torch.cat, zip(*found, strict=True))
                if self._time is not None:
                    untimed = ~graph.edge_times(name)[places].isfinite()
                    places, keys = places[untimed], keys[untimed]
                keys, order = keys.sort(stable=True)
                if len(keys):
                    yield name, (keys, graph.edges[name].index.cpu()[:, places[order]])

    def _standing_for(self, links: Tensor) -> dict[EdgeType, Tensor]:
        found = {}
        for name, (keys, edges) in self._others.items():
            assert self._revealing is not None
            wanted = self._revealing.keys(links)
            start, stop = (torch.searchsorted(keys, wanted, right=side) for side in (False, True))
            counts = stop - start
            shift = (stop - counts.cumsum(0)).repeat_interleave(counts)
            found[name] = edges[:, shift + torch.arange(len(shift))].long()
        return found
