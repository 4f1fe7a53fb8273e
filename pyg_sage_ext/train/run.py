"""A network at work on a task: the graphs as it sees them, its batches and its outputs."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from itertools import chain, islice

import torch
from torch import Tensor

from pyg_sage_ext.graph.features import Features
from pyg_sage_ext.graph.graph import Graph
from pyg_sage_ext.graph.neighbor_table import neighbor_table
from pyg_sage_ext.graph.randomness import subkey
from pyg_sage_ext.graph.shards import serving
from pyg_sage_ext.model.inference import Scorer
from pyg_sage_ext.model.network import Network, View
from pyg_sage_ext.model.placement import Placement
from pyg_sage_ext.nn.memo import Memo
from pyg_sage_ext.ops.blocks import NodeType
from pyg_sage_ext.sampling.keys import derive
from pyg_sage_ext.tasks.task import ByType, Outputs, Report, Seeds, Task
from pyg_sage_ext.train.batches import Batches
from pyg_sage_ext.train.ranks import Ranks
from pyg_sage_ext.train.settings import Settings

_DRAWS = 4  # samples whose mean stands for a whole neighbourhood
_LEAST_MEMO = 1 << 27  # bytes


class Run:
    """Each of the task's graphs is compressed once, for sampling, walks and inference alike."""

    def __init__(self, task: Task, network: Network, settings: Settings, ranks: Ranks) -> None:
        self.task, self.network, self.settings, self.ranks = task, network, settings, ranks
        whole = ranks.view(network, task.graph)
        self.placement = self._placement(whole)
        self.notes: Report = {}  # how a GPU was used
        self._views = {task.graph: self.placement.apply(whole)}
        self._batches: dict[Graph, Batches] = {}
        self.quiet = not settings.progress or ranks.rank > 0
        steps = task.steps(settings.batch_size * ranks.size) * settings.passes
        self.steps = min(steps, settings.steps_per_epoch or steps)

    def _placement(self, whole: View) -> Placement:
        settings = self.settings
        # The other variants also transform every source of the first layer.
        fanouts = settings.num_neighbors[: -1 if settings.variant in ("mean", "gcn") else None]
        growth = (math.inf if each < 0 else 1 + each for each in fanouts)
        rows = settings.batch_size * math.prod(growth)
        return Placement.of(
            whole, self.network, settings.scratch is not None, rows, self.ranks.size
        )

    def view(self, graph: Graph) -> View:
        if graph not in self._views:
            view = self.ranks.view(self.network, graph, like=self._views[self.task.graph])
            self._views[graph] = self.placement.apply(view)
        return self._views[graph]

    def batches(self, graph: Graph) -> Batches:
        if graph not in self._batches:
            view, settings = self.view(graph), self.settings
            if settings.neighbor_table:
                table = partial(
                    neighbor_table, graph, settings.neighbor_table, subkey(settings.seed, "table")
                )
                topology = self.ranks.once(lambda: self.network.topology(table()), graph)
                view = self.placement.apply(View(topology, view.features))
            elif self.task.timed_seeds:
                timed = partial(self.network.topology, graph, timed=True)
                view = self.placement.apply(View(self.ranks.once(timed, graph), view.features))
            self._batches[graph] = Batches(view, settings, self.ranks.device, self.task.timed_seeds)
        return self._batches[graph]

    def placed(self, batches: Batches) -> Report:
        """Where each part lies while `batches` are drawn for a GPU."""
        features = {
            kind: "pinned" if kind in batches.pinned else "host" if each.x.is_cpu else "device"
            for kind, each in batches.view.features.items()
        }
        elsewhere = "host" if self.settings.scratch is None else "scratch"
        return {
            "edges": "device" if self.placement.edges else "host",
            "features": features.get(None, features),
            "inference": "device" if self.placement.buffers else elsewhere,
        }

    def seeds(self, key: int) -> Iterator[tuple[Seeds, int]]:
        """This rank's steps of the epoch with `key`, each with the key of its sample."""
        task, ranks = self.task, self.ranks
        topology, size = self.view(task.train_graph).topology, self.settings.batch_size * ranks.size
        keys = chain([key], (subkey(key, "pass", each) for each in range(1, self.settings.passes)))
        steps = chain.from_iterable(task.seeds(topology, size, each, ranks.share) for each in keys)
        for step, seeds in enumerate(islice(steps, self.steps)):
            yield seeds, _sample_key(subkey(key, step), "rank", ranks.rank)

    def outputs(self, network: Network | None = None) -> Outputs:
        """Of the run's network, or of a copy of it."""
        return _Outputs(self, network or self.network)

    def validation(self) -> Outputs:
        """The same, for asking about the same nodes after each epoch. It remembers up to as much
        as two layers' activations take, unless a GPU's memory or `scratch` says that is scarce."""
        if self.settings.scratch is not None or self.ranks.device.type == "cuda":
            return self.outputs()
        activations = sum(self.task.graph.num_nodes.values()) * self.settings.hidden_channels * 4
        return _Outputs(self, self.network, Memo(max(_LEAST_MEMO, 2 * activations)))

    def fingerprint(self) -> Iterator[Tensor]:
        """The edges, times, features, labels and split, some rows at a time."""
        graph = self.task.graph
        for edges in graph.edges.values():
            yield from (
                part for part in (edges.index, edges.weight, edges.time) if part is not None
            )
        yield from (nodes.time for nodes in graph.nodes.values() if nodes.time is not None)
        relations = self.view(graph).topology.relations.values()
        yield from (each.edge_attr for each in relations if each.edge_attr is not None)
        for node_type, features in self.view(graph).features.items():
            if features.given:
                for _, rows in features.given.chunks(torch.arange(graph.num_nodes[node_type])):
                    if rows.is_sparse_csr:
                        yield from (rows.crow_indices(), rows.col_indices(), rows.values())
                    else:
                        yield rows
        yield from self.task.fingerprint()


def _sample_key(key: int, *place: int | str) -> int:
    """The first key that a loader would take for this batch, as earlier checkpoints expect."""
    return derive(subkey(key, *place), 0)


@dataclass(frozen=True)
class _Outputs:
    """Every rank does a share of the work, and gets all the rows."""

    run: Run
    network: Network
    memo: Memo | None = None

    def __call__(self, graph: Graph, nodes: ByType, exact: bool = False) -> ByType:
        run, view = self.run, self.run.view(graph)
        ranks = run.ranks
        if run.settings.sampled_scores and not exact and all(map(len, nodes.values())):
            with serving(view.features.values()):
                out = {k: self._sampled(graph, k, ranks.shard(some)) for k, some in nodes.items()}
            out = {kind: ranks.gathered(out[kind], len(some)) for kind, some in nodes.items()}
        else:
            where = run.settings.scratch, run.placement.buffers, ranks
            out = Scorer(self.network, *where, memo=self.memo)(view, nodes)
        return view.finite(out)  # After the gather, so that every rank raises the same error.

    def as_of(self, graph: Graph, node_type: NodeType, nodes: Tensor, time: Tensor) -> Tensor:
        ranks = self.run.ranks
        with serving(self.run.view(graph).features.values()):
            mine = graph, node_type, ranks.shard(nodes), ranks.shard(time)
            out = torch.stack([self._sampled(*mine, draw) for draw in range(_DRAWS)]).mean(0)
        return ranks.gathered(out, len(nodes))

    def features(self, graph: Graph, node_type: NodeType) -> Features:
        if self.network.schema.nodes[node_type].structure is not None:
            own = self.network.own_features(graph, node_type)
            return self.run.ranks.held(own, graph.nodes[node_type].x)
        return self.run.view(graph).features[node_type]

    @torch.no_grad()
    def _sampled(
        self,
        graph: Graph,
        node_type: NodeType,
        nodes: Tensor,
        time: Tensor | None = None,
        draw: int = 0,
    ) -> Tensor:
        """Each node's output from one sample, which is the same every time."""
        batches, settings, out = self.run.batches(graph), self.run.settings, []
        for number, rows in enumerate(torch.arange(len(nodes)).split(settings.batch_size)):
            key = _sample_key(settings.seed + draw, "scores", number)
            seeds = Seeds({node_type: nodes[rows]}, time=None if time is None else time[rows])
            batch = batches.draw(seeds, key).to(self.network.device)
            out.append(self.network(batch.minibatch, batches.in_place | batch.x)[node_type].cpu())
        return torch.cat(out)
