"""A new network for a task, with inputs that suit the nodes that training may see."""

from dataclasses import replace

from torch import Tensor

from pyg_sage_ext.graph.encoder import Encoder, has_columns
from pyg_sage_ext.graph.features import DEGREE_FEATURES, Features, scaling
from pyg_sage_ext.graph.graph import store_of
from pyg_sage_ext.graph.memory import check_fits
from pyg_sage_ext.graph.randomness import subkey
from pyg_sage_ext.graph.schema import NodeSchema, Schema, has_features, names_of, weight_unit
from pyg_sage_ext.model.architecture import Architecture
from pyg_sage_ext.model.archive import VERSION
from pyg_sage_ext.model.network import Network
from pyg_sage_ext.ops.blocks import NodeType
from pyg_sage_ext.tasks.nodes import NodeTask
from pyg_sage_ext.tasks.task import Task
from pyg_sage_ext.train.settings import Settings

_BYTES_PER_WEIGHT = 20  # itself, its gradient, Adam's two moments and the best epoch's copy
_LONG_ROWS, _ROWS_PER_INPUT = 1000, 20  # what a long table has at least, of training nodes


def new_network(task: Task, given: Settings, version: int = VERSION) -> tuple[Network, Settings]:
    """Also returns the `given` settings resolved, since some defaults depend on the inputs. A run
    that was begun in `version` 1 goes on as it was: with no encoders, and raw edge weights."""
    data, settings = task.data, given.resolved()
    if settings.node_table and all(has_features(store_of(data, k)) for k in task.graph.num_nodes):
        raise ValueError("`node_table` is for graphs without features. Drop it, or drop them.")
    if settings.neighbor_table and task.edges_in_order:
        raise ValueError(
            "A table of neighbours is drawn from all of a node's links, so it would show the model "
            "later ones. Set `neighbor_table` to 0, or drop the links' times."
        )
    nodes, moments = {}, {}
    for kind in task.graph.num_nodes:
        nodes[kind] = _inputs(task, kind, settings, encodes=version > 1)
        if found := _moments(task, kind, nodes[kind], settings):
            nodes[kind], moments[kind] = replace(nodes[kind], standardized=True), found
    units = {name: weight_unit(edges.weight) for name, edges in task.seen.edges.items()}
    schema = Schema(
        nodes,
        units if version > 1 else {name: unit and 1.0 for name, unit in units.items()},
        bool(data.directed) if hasattr(data, "directed") else None,
        dict(getattr(data, "read_options", {})),
    )
    settings = given.resolved(_is_long_table(task, schema))
    architecture = settings.part(Architecture)
    weights = architecture.count_weights(schema, task.head)
    check_fits(
        weights * _BYTES_PER_WEIGHT,
        f"Training {weights:,} weights",
        "Lower `hidden_channels`, `num_layers` or `node_table`.",
    )
    network = Network(architecture, schema, task.head, subkey(settings.seed, "weights"))
    for kind, (mean, scale) in moments.items():
        network.tensor("mean", kind).copy_(mean)
        network.tensor("scale", kind).copy_(scale)
    return network, settings


def _is_long_table(task: Task, schema: Schema) -> bool:
    node = schema.nodes.get(None)
    if node is None or node.inputs != "columns" or not isinstance(task, NodeTask):
        return False
    return len(task.split.train) >= max(_LONG_ROWS, _ROWS_PER_INPUT * node.num_features)


def _inputs(task: Task, kind: NodeType, settings: Settings, encodes: bool) -> NodeSchema:
    store, size = store_of(task.data, kind), task.graph.num_nodes[kind]
    if encodes and has_columns(store):
        encoder = Encoder.fit(store, task.seen_nodes(kind), settings.standardize)
        return NodeSchema("columns", encoder.width, encoder=encoder)
    if has_features(store):
        width = Features.of(store.x, size).width
        return NodeSchema("features", width, names_of(store, "feature_names", width))
    inputs = task.featureless(kind)
    if settings.node_table or inputs == "table":
        return NodeSchema(
            "table",
            settings.node_table or settings.hidden_channels,
            table_rows=size,
            table_ids=names_of(store, "node_ids", size),
            takes_new_nodes=kind is not None or inputs == "table",
        )
    # A constant is as wide: a layer with one input starts with biases that drown other relations.
    return NodeSchema(inputs, DEGREE_FEATURES)


def _moments(
    task: Task, kind: NodeType, node: NodeSchema, settings: Settings
) -> tuple[Tensor, Tensor] | None:
    """The mean and the scale of a type's features, if they are to be standardized."""
    nodes = task.seen_nodes(kind)
    if node.inputs not in ("features", "degree") or settings.standardize is False or not len(nodes):
        return None
    features = node.features(store_of(task.data, kind), task.seen, kind)
    return scaling(features, nodes, always=bool(settings.standardize))
