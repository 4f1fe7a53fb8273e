"""A new network for a task, with inputs that suit the nodes that training may see."""

from dataclasses import replace

import torch

from pyg_sage_ext.graph.encoder import Encoder
from pyg_sage_ext.graph.features import DEGREE_FEATURES
from pyg_sage_ext.graph.graph import NodeTable
from pyg_sage_ext.graph.memory import check_fits
from pyg_sage_ext.graph.randomness import subkey
from pyg_sage_ext.graph.relevance import relevant_structure
from pyg_sage_ext.graph.scaling import Scaling, scaling
from pyg_sage_ext.graph.schema import NodeSchema, Schema, weight_unit
from pyg_sage_ext.graph.structure import Structure
from pyg_sage_ext.model.architecture import Architecture
from pyg_sage_ext.model.link_weights import start_as_filter
from pyg_sage_ext.model.network import Network
from pyg_sage_ext.ops.blocks import NodeType
from pyg_sage_ext.tasks.linker import Linker
from pyg_sage_ext.tasks.nodes import NodeTask
from pyg_sage_ext.tasks.task import Task
from pyg_sage_ext.train.ranks import Ranks
from pyg_sage_ext.train.settings import Settings
from pyg_sage_ext.train.timing import dates_of, with_timing

_BYTES_PER_WEIGHT = 24  # itself, its gradient, Adam's two moments, its average and the best epoch's
_TALL_ROWS, _ROWS_PER_INPUT = 1000, 20  # what a tall table has at least, of training nodes
_EDGE_TOKENS = 64  # of each column, since the features of edges are dense
_NARROW = 64  # A copy of so many columns is smaller than one layer's activations.


def new_network(
    task: Task, given: Settings, schema: Schema | None, ranks: Ranks
) -> tuple[Network, Settings]:
    """Also returns the `given` settings resolved, since some defaults depend on the inputs. With a
    checkpoint's `schema`, the scales are left for the checkpoint to fill in."""
    settings = given.resolved()
    if settings.node_table and all(nodes.has_features for nodes in task.graph.nodes.values()):
        raise ValueError("`node_table` is for graphs without features. Drop it, or drop them.")
    if settings.neighbor_table and task.timed_seeds:
        raise ValueError(
            "A table of neighbours is drawn from all of a node's links, so it would show the model "
            "later ones. Set `neighbor_table` to 0, or drop the links' times."
        )
    scales: dict[NodeType, Scaling] = {}
    if schema is None:
        schema, scales = _schema(task, settings, ranks)
    # A mean could not join an edge with its source.
    if schema.edge_encoders and not (given.variant or task.head.linear):
        given = replace(given, variant="meanpool")
    steps = max(task.steps(settings.batch_size * ranks.size), 1)
    settings = given.resolved(_is_tall_table(task, schema), steps)
    architecture = settings.part(Architecture)
    weights = architecture.count_weights(schema, task.head)
    check_fits(
        weights * _BYTES_PER_WEIGHT,
        f"Training {weights:,} weights",
        "Lower `hidden_channels`, `num_layers` or `node_table`.",
    )
    network = Network(architecture, schema, task.head, subkey(settings.seed, "weights"))
    if isinstance(task.head, Linker) and task.head.linear:
        start_as_filter(network, task.head, task.graph)
    for node_type, (mean, scale, _) in scales.items():
        network.tensor("mean", node_type).copy_(mean)
        network.tensor("scale", node_type).copy_(scale)
    return network, settings


def _schema(task: Task, settings: Settings, ranks: Ranks) -> tuple[Schema, dict[NodeType, Scaling]]:
    graph, scales = task.graph, {}
    nodes = {node_type: _inputs(task, node_type, settings) for node_type in graph.nodes}
    for node_type, node in nodes.items():
        if (table := graph.nodes[node_type]).has_features and task.keeps_rows(node_type):
            node = replace(
                node,
                table_rows=table.count,
                table_ids=None if table.ids is None else list(table.ids),
                takes_new_nodes=True,
                row_width=settings.hidden_channels,
            )
            nodes[node_type] = node
        if found := _scaling(task, node_type, node, settings, ranks):
            nodes[node_type] = replace(node, standardized=True, offset=found.offset)
            scales[node_type] = found
    return ranks.once(lambda: _with_edges(task, nodes, settings), writable=True), scales


def _with_edges(task: Task, nodes: dict[NodeType, NodeSchema], settings: Settings) -> Schema:
    """The part that reads the edges, which one rank of a host does for all."""
    graph = task.graph
    for node_type, structure in _structures(task, nodes, settings).items():
        nodes[node_type] = replace(nodes[node_type], structure=structure)
    units = {name: weight_unit(edges.weight) for name, edges in task.seen.edges.items()}
    encoders = {}
    for name, edges in task.seen.edges.items():
        if edges.columns:
            table = NodeTable(count := edges.index.size(1), columns=edges.columns)
            encoders[name] = Encoder.fit(
                table, torch.arange(count), settings.standardize, _EDGE_TOKENS
            )
    schema = Schema(
        nodes, units, graph.directed, dict(graph.read_options), encoders, keeps_repeats=True
    )
    if isinstance(task, NodeTask) and task.as_of:
        schema = with_timing(schema, task, list(settings.num_neighbors))
    return schema


def _is_tall_table(task: Task, schema: Schema) -> bool:
    node = schema.nodes.get(None)
    if node is None or node.inputs != "columns" or task.as_of or not isinstance(task, NodeTask):
        return False
    return len(task.split.train) >= max(_TALL_ROWS, _ROWS_PER_INPUT * node.num_features)


def _inputs(task: Task, node_type: NodeType, settings: Settings) -> NodeSchema:
    nodes = task.graph.nodes[node_type]
    if task.as_of:
        dates = dates_of(nodes)
        nodes = replace(nodes, columns={k: v for k, v in nodes.columns.items() if k not in dates})
    if nodes.columns:
        encoder = Encoder.fit(nodes, task.seen_nodes(node_type), settings.standardize)
        return NodeSchema("columns", encoder.width, encoder=encoder)
    if nodes.x is not None:
        return NodeSchema("features", nodes.x.size(1), nodes.feature_names)
    inputs = task.featureless(node_type)
    if settings.node_table or inputs == "table":
        return NodeSchema(
            "table",
            settings.node_table or settings.hidden_channels,
            table_rows=nodes.count,
            table_ids=None if nodes.ids is None else list(nodes.ids),
            takes_new_nodes=node_type is not None or inputs == "table",
        )
    if task.as_of:  # Counts and ages follow.
        return NodeSchema(inputs, 1)
    # A constant is as wide: a layer with one input starts with biases that drown other relations.
    return NodeSchema(inputs, DEGREE_FEATURES)


def _scaling(
    task: Task, node_type: NodeType, node: NodeSchema, settings: Settings, ranks: Ranks
) -> Scaling | None:
    """Encoders scale their own columns, and degree features are made at unit size."""
    scaled = {None: ("features",), True: ("features", "degree"), False: ()}[settings.standardize]
    if node.inputs not in scaled or not len(nodes := task.seen_nodes(node_type)):
        return None
    features = ranks.held(node.features(task.seen, node_type), task.graph.nodes[node_type].x)
    # Without its mean, a row no longer tells the mean weight of the edges that it is sent along.
    weighted = any(edges.weight is not None for edges in task.graph.edges.values())
    centre = settings.recipe == "pyg" and not weighted
    return scaling(features, nodes, always=bool(settings.standardize), centre=centre)


def _structures(
    task: Task, nodes: dict[NodeType, NodeSchema], settings: Settings
) -> dict[NodeType, Structure]:
    """The other recipes stay as published. A wide dense matrix stays in place, and tells its nodes
    apart anyway. On one node type, degree features are all the counts that there are."""

    def takes_more(node_type: NodeType) -> bool:
        node, x = nodes[node_type], task.graph.nodes[node_type].x
        if task.graph.nodes[node_type].time is not None and task.as_of:
            return False  # Later examples meet other events.
        if x is not None:
            return x.is_sparse or x.is_sparse_csr or x.size(1) <= _NARROW
        return node.inputs == "columns" or (node.inputs != "table" and node_type is not None)

    types = [node_type for node_type in nodes if takes_more(node_type)]
    if not (types and isinstance(task, NodeTask) and settings.recipe == "pyg") or task.pairs:
        return {}
    train = task.examples.take(task.split.train)
    if len(train.nodes.unique()) < len(
        train
    ):  # Its neighbours would name a node that has many labels.
        return {}
    return relevant_structure(task.seen, train, settings.num_layers, types, not task.as_of)
