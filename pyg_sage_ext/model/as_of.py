"""What a user asks of a model that predicts as of a time, and the outputs for it."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pyg_sage_ext.graph.column import CATEGORY, Column
from pyg_sage_ext.graph.edge_examples import LabelledEdges
from pyg_sage_ext.graph.examples import Examples
from pyg_sage_ext.graph.graph import Graph
from pyg_sage_ext.graph.nodes import positions
from pyg_sage_ext.graph.split import check_existing
from pyg_sage_ext.io.cells.columns import read_times
from pyg_sage_ext.io.cells.spelling import Spelling, distinct
from pyg_sage_ext.io.messages import quoted
from pyg_sage_ext.io.names import fold
from pyg_sage_ext.model.history import History, Queries
from pyg_sage_ext.model.network import Network, View
from pyg_sage_ext.nn.plans import run_minibatch
from pyg_sage_ext.ops.blocks import NodeType, ends

_AT_ONCE = 512  # examples


@torch.no_grad()
def outputs_of(
    network: Network, history: History, queries: Queries, embed: bool = False
) -> Iterator[Tensor]:
    """For a run of `queries` at a time, on the CPU."""
    device, pairs = network.device, network.schema.pairs
    computed = ends(pairs.relation) if pairs else [network.head.node_type]
    if queries.node_type not in computed:
        raise ValueError(f"The model embeds only what it predicts: {quoted([*{*computed}])}.")
    if not len(queries.nodes):
        yield torch.empty(
            0, network.architecture.hidden_channels if embed else network.head.out_channels or 0
        )
        return
    for rows in torch.arange(len(queries.nodes)).split(_AT_ONCE):
        minibatch, x = history.batch(queries.take(rows))
        given = minibatch.to(device), {name: each.to(device) for name, each in x.items()}
        with torch.autocast(device.type, enabled=False):
            out = run_minibatch(network.model, *given) if embed else network(*given)
        yield View(history.topology, history.features).finite(out)[queries.node_type].cpu()


def asked_nodes(graph: Graph, node_type: NodeType, nodes: Any, at: Any) -> Examples:
    """All nodes are those that exist at that time."""
    table = graph.nodes[node_type]
    examples = Examples(node_type, positions(nodes, table))
    examples = replace(examples, time=times_of(at, len(examples)))
    if nodes is None and table.time is not None and examples.time is not None:
        examples = examples.take(~(table.time > examples.time))
    check_existing(examples, graph)
    return examples


def asked_pairs(graph: Graph, labelled: LabelledEdges, pairs: Any, at: Any) -> Examples:
    """`pairs` are positions [2, P], or a list of (source, target), each perhaps with a dict of the
    edge's features. By default they are the graph's own edges, each as of its time."""
    source, target = ends(labelled.relation)
    if pairs is None:
        if at is not None:
            raise ValueError("The graph's own edges have their times. With `at`, list the pairs.")
        return labelled.examples(graph)
    values: list[Any] = []
    if isinstance(pairs, Tensor):
        if pairs.dim() != 2 or len(pairs) != 2:
            raise ValueError(f"Pairs as a tensor must be [2, pairs], not {list(pairs.shape)}.")
        sides: Any = pairs
    else:
        pairs = list(pairs)
        if wrong := [p for p in pairs if not isinstance(p, tuple | list) or len(p) not in (2, 3)]:
            raise ValueError(
                "The model predicts edges, so give (source, target) or (source, target, "
                f"features), not {wrong[0]!r}."
            )
        sides = [[pair[end] for pair in pairs] for end in (0, 1)]
        values = [pair[2] if len(pair) == 3 else {} for pair in pairs]
    columns, known = columns_of(values), list(graph.edges[labelled.relation].columns)
    if unknown := [name for name in columns if fold(name) not in map(fold, known)]:
        only = f", only {quoted(known)}" if known else ""
        raise ValueError(f"The edges have no feature {unknown[0]!r}{only}. A pair's time is `at`.")
    both = [positions(sides[0], graph.nodes[source]), positions(sides[1], graph.nodes[target])]
    time = times_of(at, len(both[0]))
    examples = Examples(source, torch.stack(both, 1), time=time, columns=columns)
    check_existing(examples, graph)
    return examples


def ids_of(examples: Examples, graph: Graph, labelled: LabelledEdges | None) -> list[Any]:
    if labelled is None:
        return list(graph.nodes[examples.node_type].ids_at(examples.nodes))
    tables = (graph.nodes[name] for name in ends(labelled.relation))
    return list(
        zip(
            *(t.ids_at(nodes) for t, nodes in zip(tables, examples.nodes.T, strict=True)),
            strict=True,
        )
    )


def columns_of(rows: list[Any]) -> dict[str, Column]:
    """Python values by column name, as the cells that a file would hold."""
    if wrong := [row for row in rows if not isinstance(row, Mapping)]:
        raise TypeError(f"Features must be a dict by column, not {wrong[0]!r}.")
    found = {}
    for name in dict.fromkeys(name for row in rows for name in row):
        texts, places = distinct([row.get(name) for row in rows], Spelling())
        found[str(name)] = Column(CATEGORY, places, texts)
    return found


def times_of(at: Any, count: int) -> Tensor | None:
    """`at` is a number or a date, or one for each of `count` examples. None is the latest."""
    if at is None or (isinstance(at, str) and at == "latest"):
        return None
    values = at.detach().cpu().numpy() if isinstance(at, Tensor) else at
    single = np.ndim(values) == 0
    cells = (
        np.asarray(values).reshape(-1) if hasattr(values, "dtype") else [at] if single else list(at)
    )
    time = torch.from_numpy(read_times(cells, Spelling(), "at"))
    if not single and len(time) != count:
        raise ValueError(
            f"`at` has {len(time):,} times, but {count:,} are needed. Give that many, or one."
        )
    if not time.isfinite().all():
        raise ValueError(
            "`at` must hold numbers or dates such as 2024-01-31, and none may be missing."
        )
    return time.expand(count).clone()
