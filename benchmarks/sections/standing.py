"""Adding one node to a standing graph and scoring it, on a large graph and on a small one."""

import itertools
from collections.abc import Iterator

import torch
from torch_geometric.data import Data

from benchmarks.results import OURS, Row
from benchmarks.run import Run
from benchmarks.timing import Call, check_equal
from pyg_sage_ext import TrainedModel, fit

_CASE = "add a node and score it"
_DEGREE, _FEATURES, _CLASSES = 10, 64, 8


def measure(run: Run) -> Iterator[list[Row]]:
    if not run.wants(_CASE):
        return
    large, small = map(_graph, (600, 300) if run.quick else (1_000_000, 10_000))
    trained = fit(small, epochs=1, baselines=False, progress=False)
    calls = {
        OURS: _newcomers(trained, large),
        "a hundredth of the nodes": _newcomers(trained, small),
    }
    # Not in turns with the others: a pass over the whole graph would empty the caches for them.
    unbound = {"predict without bind": lambda: trained.predict(large, [0])}
    yield run.time(_CASE, calls, 1) + run.time(_CASE, unbound, 1)


def _graph(size: int) -> Data:
    """Random and undirected, so that a neighbourhood is as large at any size."""
    links = torch.randint(size, (2, size * _DEGREE // 2))
    x, y = torch.randn(size, _FEATURES), torch.randint(_CLASSES, (size,))
    return Data(x, torch.cat([links, links.flip(0)], 1), y=y, directed=False)


def _newcomers(trained: TrainedModel, data: Data) -> Call:
    """Each call adds a node with links to random others, and predicts its class."""
    live, size = trained.bind(data), data.num_nodes
    nodes, row = itertools.count(size), torch.randn(_FEATURES)

    def serve(others: torch.Tensor | None = None) -> torch.Tensor:
        node = next(nodes)
        others = torch.randint(size, (_DEGREE,)) if others is None else others
        live.add([(node, other) for other in others.tolist()], {node: row})
        return live.predict([node]).probabilities

    links = torch.stack([torch.full((_DEGREE,), size), torch.arange(_DEGREE)])
    edges = torch.cat([data.edge_index, links, links.flip(0)], 1)
    rebuilt = Data(torch.cat([data.x, row[None]]), edges)
    check_equal("bind", serve(links[1]), trained.predict(rebuilt, [size]).probabilities)
    return serve
