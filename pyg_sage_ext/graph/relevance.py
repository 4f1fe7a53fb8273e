"""Which inputs from the graph's structure tell something about the training labels.

The others would only give a model more to memorise, so a type gets none of them.
"""

from collections.abc import Iterator

import numpy as np
import scipy.sparse
import torch
from torch import Tensor

from pyg_sage_ext.graph import tags
from pyg_sage_ext.graph.column_encoders import Numbers
from pyg_sage_ext.graph.examples import Examples
from pyg_sage_ext.graph.graph import Graph
from pyg_sage_ext.graph.randomness import at_most
from pyg_sage_ext.graph.structure import End, Structure
from pyg_sage_ext.ops.blocks import EdgeType, NodeType, ends

# The means that lead from the examples to the nodes of a type, one matrix for each hop.
Path = list[scipy.sparse.csr_array]

_MOST_EXAMPLES = 1 << 20
_MOST_IDS = 1 << 17  # Each has weights that every step updates. The least used ones are left out.
_CODE_WIDTH = 16
_BINS = 8
_EXPLAINED = 0.02  # the least share of the labels' variance that a count explains
_COUNT_SCORE, _ID_SCORE = 4.0, 2.5  # standard errors above chance
_EXAMPLES_PER_ID = 5  # With so many, a model cannot memorise its examples by the ids.
_EDGES_AT_ONCE = 1 << 22


def relevant_structure(
    graph: Graph, train: Examples, depth: int, types: list[NodeType], counted: bool
) -> dict[NodeType, Structure]:
    """For those of `types` within `depth` hops of the examples `train` that have such inputs.
    Counts are left out unless `counted`."""
    train = train.take(at_most(torch.arange(len(train)), _MOST_EXAMPLES, key=0))
    codes, found = _codes(train), {}
    for node_type, paths in _paths(graph, train, depth).items():
        if node_type not in types:
            continue
        counts = {
            end: values
            for end, values in _counts(graph, node_type)
            if counted and any(_explains(path, values.numpy(), codes) for path in paths)
        }
        # An input for each node of the predicted type would only memorise its label.
        is_predicted = node_type == train.node_type
        nodes = _ids(graph, node_type, [] if is_predicted else paths, codes)
        if counts or len(nodes):
            table = graph.nodes[node_type]
            found[node_type] = Structure(
                list(counts),
                [Numbers.fit(values.numpy(), scale=True) for values in counts.values()],
                nodes,
                None if table.ids is None else list(table.ids_at(nodes)),
            )
    return found


def _codes(train: Examples) -> np.ndarray:
    """Each example's target as a short centred row. Many classes share random directions."""
    assert train.target is not None
    y, draws = train.target, np.random.RandomState(0)
    width = int(y.max()) + 1 if y.ndim == 1 else y.shape[1]
    basis = np.eye(width) if width <= _CODE_WIDTH else draws.randn(width, _CODE_WIDTH)
    if y.ndim == 1:
        codes = basis[y.numpy()]
    elif y.is_floating_point():  # By rank, so that no outlier decides.
        columns = np.where(y.isnan(), np.nanmedian(y.numpy(), 0), y).T
        codes = np.stack([np.searchsorted(np.sort(each), each) for each in columns], 1) @ basis
    else:
        codes = tags.ones(y) @ basis
    return codes - codes.mean(0)


def _paths(graph: Graph, train: Examples, depth: int) -> dict[NodeType, list[Path]]:
    """The shortest ways to each type, and those of one hop within the examples' own."""
    size = graph.num_nodes[train.node_type]
    start = _mean(np.arange(len(train)), train.nodes.numpy(), (len(train), size))
    found: dict[NodeType, list[Path]] = {train.node_type: [[start]]}
    last = {train.node_type: [start]}
    for hop in range(depth):
        known = set(found) if hop else set()
        reached: dict[NodeType, Path] = {}
        for name in graph.edges:
            source, target = ends(name)
            if target in last and source not in known:
                path = [*last[target], _hop(graph, name, last[target][-1].indices)]
                found.setdefault(source, []).append(path)
                if source != train.node_type:
                    reached.setdefault(source, path)
        last = reached
    return found


def _hop(graph: Graph, name: EdgeType, targets: np.ndarray) -> scipy.sparse.csr_array:
    """The mean over the edges of a relation that lead into `targets`."""
    sources, size = (graph.num_nodes[node_type] for node_type in ends(name))
    wanted = torch.zeros(size, dtype=torch.bool)
    wanted[torch.from_numpy(targets).long()] = True
    runs = (run.cpu() for run in graph.edges[name].index.split(_EDGES_AT_ONCE, 1))
    source, target = torch.cat([run[:, wanted[run[1]]] for run in runs], 1).numpy()
    return _mean(target, source, (size, sources))


def _mean(rows: np.ndarray, columns: np.ndarray, shape: tuple[int, int]) -> scipy.sparse.csr_array:
    shares = (1 / np.bincount(rows)[rows]).astype(np.float32)
    return scipy.sparse.csr_array((shares, (rows, columns)), shape)


def _at_examples(path: Path, values: np.ndarray) -> np.ndarray:
    for mean in reversed(path):
        values = mean @ values
    return values


def _at_nodes(path: Path, values: np.ndarray) -> np.ndarray:
    for mean in path:
        values = mean.T @ values
    return values


def _counts(graph: Graph, node_type: NodeType) -> Iterator[tuple[End, Tensor]]:
    """The type's numbers of edges, without those that repeat another."""
    seen: list[Tensor] = []
    for end in (1, 0):
        for name in graph.edges:
            if ends(name)[end] == node_type:
                values = graph.count_edges(name, end).cpu().double()
                varies = len(values) and values.min() < values.max()
                if varies and not any(torch.equal(values, other) for other in seen):
                    seen.append(values)
                    yield (name, end), values


def _explains(path: Path, counts: np.ndarray, codes: np.ndarray) -> bool:
    """Whether the targets differ between bins of the `counts` that `path` brings, by an analysis of
    variance. The outer bins are narrow, since a rare class may lie at either end."""
    values = _at_examples(path, np.log1p(counts))
    # The counts of a few nodes merely name them, so those nodes are the sample.
    sample = min(len(values), len(np.unique(path[-1].indices)))
    tails = 0.5 ** np.arange(4, max(int(np.log2(len(values) / 8)), 4))
    shares = np.concatenate([np.arange(1, _BINS) / _BINS, tails, 1 - tails])
    cuts = np.unique(np.quantile(values, shares, method="lower"))
    bins = np.searchsorted(cuts, values)
    sizes, total = np.bincount(bins), np.square(codes).sum()
    freedom = np.count_nonzero(sizes) - 1
    if not (total and freedom):
        return False
    sums = np.stack([np.bincount(bins, column) for column in codes.T], 1)
    explained = (np.square(sums).sum(1) / np.maximum(sizes, 1)).sum() / total
    above_chance = explained - freedom / max(sample - 1, 1)
    return above_chance > max(_EXPLAINED, _COUNT_SCORE * (2 * freedom) ** 0.5 / sample)


def _ids(graph: Graph, node_type: NodeType, paths: list[Path], codes: np.ndarray) -> Tensor:
    """The sorted nodes that get an input of their own: those that join an example to others."""
    use = np.zeros(graph.num_nodes[node_type])
    for path in paths:
        reach = _at_nodes(path, np.ones(len(codes)))
        if np.count_nonzero(reach) * _EXAMPLES_PER_ID <= len(codes) or _agree(path, codes):
            use += reach
    if use.any():
        use *= (graph.degree(node_type, outgoing=True) > 1).cpu().numpy()
    most_used = np.argsort(-use, kind="stable")[: min(np.count_nonzero(use), _MOST_IDS)]
    return torch.from_numpy(np.sort(most_used))


def _agree(path: Path, codes: np.ndarray) -> bool:
    """Whether the targets of half of the examples, sent along `path` and back, predict the rest."""
    sent = np.random.RandomState(0).rand(len(codes)) < 0.5
    if sent.all() or not sent.any():
        return False
    first, second = ((codes - codes[half].mean(0)) * half[:, None] for half in (sent, ~sent))
    there = _at_nodes(path, first.astype(np.float32))
    terms = (_at_examples(path, there) * second).sum(1)
    return terms.sum() > _ID_SCORE * np.square(terms).sum() ** 0.5
