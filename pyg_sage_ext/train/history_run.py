"""A run whose examples each see the graph as of their own time. Its seeds are rows of the task's
examples, and its batches are put together on the host, since every input depends on the time."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property, partial

import scipy.sparse
import torch
from torch import Tensor

from pyg_sage_ext.graph.examples import PARTS
from pyg_sage_ext.graph.features import Features, from_scipy, to_scipy
from pyg_sage_ext.graph.graph import Graph
from pyg_sage_ext.model.as_of import outputs_of
from pyg_sage_ext.model.history import History, Queries
from pyg_sage_ext.model.network import Network, View
from pyg_sage_ext.model.placement import Placement
from pyg_sage_ext.model.readout import OWN
from pyg_sage_ext.ops.blocks import NodeType, ends
from pyg_sage_ext.tasks.nodes import NodeTask
from pyg_sage_ext.tasks.task import ByType, Outputs, Seeds
from pyg_sage_ext.train.batches import Batch, Batches
from pyg_sage_ext.train.run import Run

_BASELINE_ROWS = 1024  # at a time
_DENSE_WIDTH = 512


class HistoryRun(Run):
    task: NodeTask

    @cached_property
    def queries(self) -> Queries:
        return Queries.of(self.task.examples, self.network.schema)

    def view(self, graph: Graph) -> View:
        return super().view(self.task.graph)  # Its features hold at any time.

    def batches(self, graph: Graph) -> "_Batches":
        if not isinstance(found := self._batches.get(graph), _Batches):
            view = self.view(graph)
            make = partial(History, graph, self.network.schema, view.features)
            history = self.ranks.once(make, (graph, view.features))
            found = self._batches[graph] = _Batches(view, history, self.queries)
        return found

    def outputs(self, network: Network | None = None) -> Outputs:
        return _Outputs(self, network or self.network)

    def validation(self) -> Outputs:
        return self.outputs()

    def fingerprint(self) -> Iterator[Tensor]:
        yield from super().fingerprint()
        yield from self.batches(self.task.graph).history.fingerprint()

    def _placement(self, whole: View) -> Placement:
        return Placement(torch.device("cpu"))


class _Batches(Batches):
    def __init__(self, view: View, history: History, queries: Queries) -> None:
        self.view, self.history, self.queries = view, history, queries
        self.sampler, self.in_place, self.pinned, self.sharded = history.sampler, {}, {}, {}

    def sampled(self, seeds: Seeds, key: int) -> Batch:
        (rows,) = seeds.nodes.values()
        minibatch, x = self.history.batch(self.queries.take(rows), training=True)
        return Batch(minibatch, x, seeds.truth, seeds.share)

    @contextmanager
    def pinning(self) -> Iterator[None]:
        yield


@dataclass(frozen=True)
class _Outputs:
    """Every rank computes a share of the examples, and gets all."""

    run: HistoryRun
    network: Network

    def __call__(self, graph: Graph, nodes: ByType, exact: bool = False) -> ByType:
        run, ((node_type, rows),) = self.run, nodes.items()
        mine = run.queries.take(run.ranks.shard(rows))
        out = torch.cat([*outputs_of(self.network, run.batches(graph).history, mine)])
        return run.view(graph).finite({node_type: run.ranks.gathered(out, len(rows))})

    def features(self, graph: Graph, node_type: NodeType) -> Features:
        """For each example: its own inputs, and the means of its earlier edges and neighbours."""
        run, task = self.run, self.run.task
        parts = {part: getattr(task.split, part) for part in PARTS}
        found = [
            _aggregates(
                run.batches(task.visible[part]).history, run.queries.take(some), part == "train"
            )
            for part, rows in parts.items()
            for some in rows.split(_BASELINE_ROWS)
            if len(some)
        ]
        rows = torch.cat([*parts.values()])
        places = torch.zeros(len(task.examples), dtype=torch.int64)  # Other rows are never read.
        places[rows] = torch.arange(len(rows))
        matrix = from_scipy(scipy.sparse.vstack(found, "csr")[places.numpy()])
        return Features(matrix.to_dense() if matrix.size(1) <= _DENSE_WIDTH else matrix)


def _aggregates(history: History, queries: Queries, training: bool) -> scipy.sparse.csr_array:
    minibatch, inputs = history.batch(queries, training)
    x, count, columns = (
        {name: to_scipy(rows) for name, rows in inputs.items()},
        len(queries.nodes),
        [],
    )
    for node_type, seeds in minibatch.num_seeds.items():
        parts = [x[node_type][:seeds]]
        for name, block in minibatch.blocks[-1].items():
            if ends(name)[1] == node_type:
                sizes, edges = block.rowptr.diff().long(), torch.arange(block.num_edges)
                shares = (1 / sizes).repeat_interleave(sizes)
                mean = scipy.sparse.csr_array((shares, edges, block.rowptr), (seeds, len(edges)))
                parts.append(mean @ x[ends(name)[0]][block.col.numpy()])
                parts += [] if block.edge_attr is None else [mean @ to_scipy(block.edge_attr)]
        joined = scipy.sparse.hstack(parts, "csr")
        columns += [joined[start : start + count] for start in range(0, seeds, count)]
    return scipy.sparse.hstack([*columns, *([x[OWN]] if OWN in x else [])], "csr")
