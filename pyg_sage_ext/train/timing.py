"""What a model that predicts as of a time learns about its inputs, from the training period."""

from dataclasses import replace
from typing import Any

import torch

from pyg_sage_ext.graph.column import DATE, Column, unnamed
from pyg_sage_ext.graph.edge_examples import has_repeats
from pyg_sage_ext.graph.examples import Examples
from pyg_sage_ext.graph.features import Features
from pyg_sage_ext.graph.graph import Graph, NodeTable
from pyg_sage_ext.graph.links import mirrors
from pyg_sage_ext.graph.randomness import at_most
from pyg_sage_ext.graph.schema import Schema
from pyg_sage_ext.graph.timing import LabelInputs, Squash, Timing
from pyg_sage_ext.model.history import History, Queries
from pyg_sage_ext.ops.blocks import EdgeType, ends
from pyg_sage_ext.tasks.nodes import NodeTask
from pyg_sage_ext.train.settings import Settings

_SAMPLED_EXAMPLES = 2048
_DEFAULTS: dict[str, Any] = {"hidden_channels": 64, "lr": 0.003}
# A node's labels repeat, so a model is soon tempted to memorise it. Edges are many and all differ.
_FOR_NODES = {"dropout": 0.3, "weight_decay": 5e-4}
_FOR_EDGES = {"dropout": 0.1, "weight_decay": 0.0}
_WITHOUT_HISTORY = (
    *("recipe", "unsupervised", "inductive", "node_table", "linear_head"),
    *("resample", "neighbor_table", "sampled_scores", "shard_features"),
)


def dates_of(nodes: NodeTable) -> dict[str, Column]:
    """The columns that such a model reads as ages."""
    named = list(nodes.columns) != unnamed(len(nodes.columns))
    return {name: column for name, column in nodes.columns.items() if named and column.kind == DATE}


def for_history(given: Settings, graph: Graph, examples: Examples) -> Settings:
    """With the defaults for examples that have times or are edges."""
    plain = Settings()
    for name in _WITHOUT_HISTORY:
        if getattr(given, name) not in (getattr(plain, name), False, 0):
            raise ValueError(
                f"`{name}` does not go with labels that have times or are on edges. Drop it."
            )
    if given.split_by not in (None, graph.read_options.get("split_by")) or given.variant == "gcn":
        what = "The variant 'gcn'" if given.variant == "gcn" else "`split_by`"
        raise ValueError(
            f"{what} does not go with labels that have times or are on edges. Drop it."
        )
    _check_reverses(graph)
    # A log alone has nothing at a second hop that the means at the first do not tell.
    on_edges = examples.nodes.dim() == 2
    depth = given.num_layers or (1 if on_edges and len(graph.given_relations) == 1 else 2)
    values: dict[str, Any] = _DEFAULTS | (_FOR_EDGES if on_edges else _FOR_NODES)
    values["num_neighbors"] = [32] if depth == 1 else [12] + [4] * (depth - 1)
    if not given.num_neighbors:
        values["num_layers"] = depth
    if any(
        edges.columns or edges.has_targets or edges.time is not None
        for edges in graph.edges.values()
    ):
        values["variant"] = "meanpool"
    return replace(given, **{k: v for k, v in values.items() if getattr(given, k) is None})


def _check_reverses(graph: Graph) -> None:
    """The reverse of labelled edges is made anew. Any other needs the times of its edges."""
    timed = [name for name, edges in graph.edges.items() if edges.time is not None]
    for name in timed if len(timed) < len(graph.edges) else ():
        for other in mirrors(graph, name):
            edges, labelled = graph.edges[other], graph.edges[name].has_targets
            if other not in timed and not (labelled and edges.reverse_of == name):
                raise ValueError(
                    f"The edges of {other} are those of {name} turned round, but have no times, so "
                    "a label would see later ones. Give them the same times."
                )


def with_timing(schema: Schema, task: NodeTask, fanouts: list[int]) -> Schema:
    graph, seen, pairs = task.graph, task.seen, task.pairs
    origins: dict[EdgeType, tuple[EdgeType, int]] = {name: (name, 1) for name in graph.edges}
    for name in graph.given_relations if pairs else ():
        if not _has_reverse(graph, name, task):
            source, target = ends(name)
            origins[target, f"rev_{name[1] if name else 'to'}", source] = name, 0  # type: ignore[index]
    labels, widths = (
        None,
        {name: schema.edge_width(origin) for name, (origin, _) in origins.items()},
    )
    if pairs:
        head = task.head.arguments()
        labels = LabelInputs(head["names"], head.get("mean"), head.get("scale"))
        for name, (origin, _) in origins.items():
            if origin == pairs.relation or pairs.is_reverse(name, graph.edges[origin]):
                widths[name] = labels.width + schema.edge_width(pairs.relation)
    train = task.examples.take(task.split.train)
    timing = Timing(
        fanouts,
        list(origins),
        [name for name, nodes in graph.nodes.items() if nodes.time is not None],
        [name for name, (origin, _) in origins.items() if graph.edges[origin].time is not None],
        {
            node_type: {name: each.spelling.day_first for name, each in dates_of(nodes).items()}
            for node_type, nodes in graph.nodes.items()
        },
        # A foreign key is one edge, which needs no count.
        [name for name, origin in origins.items() if (seen.count_edges(*origin) > 1).any()],
        widths,
        pairs,
        labels,
        pairs is not None and has_repeats(train.nodes),
        task.examples.time is not None,
    )
    schema = replace(schema, timing=timing)
    unread: dict = {name: Features(torch.empty(0, 0)) for name in graph.nodes}
    sample = train.take(at_most(torch.arange(len(train)), _SAMPLED_EXAMPLES, key=0))
    of_nodes, of_edges = History(seen, schema, unread).sizes(Queries.of(sample, schema))
    timing.node_squashes.update({name: Squash.fit(values) for name, values in of_nodes.items()})
    timing.edge_squashes.update({name: Squash.fit(values) for name, values in of_edges.items()})
    return schema


def _has_reverse(graph: Graph, name: EdgeType, task: NodeTask) -> bool:
    if name is not None and any(edges.reverse_of == name for edges in graph.edges.values()):
        return True
    if task.pairs and name == task.pairs.relation:
        return task.pairs.undirected
    return bool(mirrors(graph, name))
