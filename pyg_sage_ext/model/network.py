"""All that training learns, as one module: the model, and what stands before and after it."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from pyg_sage_ext.graph.features import Features
from pyg_sage_ext.graph.graph import Graph, of_type
from pyg_sage_ext.graph.randomness import Initialising
from pyg_sage_ext.graph.rows_and_features import RowsAndFeatures
from pyg_sage_ext.graph.schema import Schema
from pyg_sage_ext.model.architecture import Architecture
from pyg_sage_ext.model.migrations.repeats import merged_repeats
from pyg_sage_ext.model.readout import OWN, Readout
from pyg_sage_ext.nn.plans import run_minibatch
from pyg_sage_ext.ops.blocks import MiniBatch, NodeType, ends
from pyg_sage_ext.sampling.topology import Topology
from pyg_sage_ext.tasks.task import ByType, Head

Once = Callable[[Callable[[], Any]], Any]


@dataclass(frozen=True)
class View:
    """A graph as a network sees it."""

    topology: Topology
    features: dict[NodeType, Features]

    def finite(self, out: ByType) -> ByType:
        """`out`, unless it holds a NaN or an infinity."""
        for rows in out.values():
            if rows.numel() and not torch.stack(rows.aminmax()).isfinite().all():
                raise self.not_finite("The model's output")
        return out

    def not_finite(self, what: str) -> FloatingPointError:
        """The error for a NaN or infinite `what`, with its cause."""
        for kind, features in self.features.items():
            if features.given and (cell := features.given.first_not_finite()):
                return FloatingPointError(
                    f"{what} is not finite, because {cell} in the features{of_type(kind)}. Fill "
                    "in that cell."
                )
        return FloatingPointError(
            f"{what} is not finite, though every input is: the numbers overflowed. Train with a "
            "lower `lr`, or with `standardize`."
        )


class Network(torch.nn.Module):
    """The names in its state dict are those of the model file. `key` seeds the weights."""

    def __init__(self, architecture: Architecture, schema: Schema, head: Head, key: int) -> None:
        super().__init__()
        self.architecture, self.schema = architecture, schema
        with Initialising(key):
            self.model = architecture.build(schema, head)
            if schema.timing:
                self.readout = Readout.of(schema, head, architecture)
            for kind, node in schema.nodes.items():
                width = node.num_features
                if node.standardized:
                    self.register_buffer(self._name("mean", kind), torch.zeros(width))
                    self.register_buffer(self._name("scale", kind), torch.ones(width))
                if node.has_table:
                    table = torch.randn(node.table_rows, node.width) / node.width**0.5
                    self.register_parameter(self._name("table", kind), torch.nn.Parameter(table))
                if node.row_width:  # At first the features say nothing, as if there were none.
                    weight = torch.nn.Parameter(torch.zeros(node.row_width, width))
                    self.register_parameter(self._name("projection", kind), weight)
        self.head = head
        self.float()

    @property
    def device(self) -> torch.device:
        return next(self.model.parameters()).device

    @property
    def embedding_depth(self) -> int:
        """How many layers give the embedding. In PyG's model the last layer is the classifier."""
        architecture = self.architecture
        plain = architecture.recipe == "pyg" and not architecture.linear_head
        return max(architecture.num_layers - (plain and self.head.out_channels is not None), 1)

    def tensor(self, name: str, node_type: NodeType) -> Any:
        """A node type's "mean", "scale", "table" or "projection"."""
        return getattr(self, self._name(name, node_type))

    def scaled(self, features: Features, node_type: NodeType) -> Features:
        """A type's own inputs, scaled as in training."""
        if not (node := self.schema.nodes[node_type]).standardized:
            return features
        mean, scale = (self.tensor(name, node_type) for name in ("mean", "scale"))
        return features.scaled(mean, scale, node.offset)

    def own_features(self, graph: Graph, node_type: NodeType) -> Features:
        """A type's inputs without those of its `Structure`."""
        node = self.schema.nodes[node_type]
        if not node.has_table:
            return self.scaled(node.features(graph, node_type), node_type)
        table = self.tensor("table", node_type)
        if (order := node.table_order(graph.nodes[node_type])) is not None:
            table = torch.cat([table, self.new_row(node_type)])[order.to(table.device)]
        if not node.row_width:
            return Features(table)
        features = self.scaled(node.features(graph, node_type), node_type)
        return RowsAndFeatures(
            table, features=features, projection=self.tensor("projection", node_type)
        )

    def new_row(self, node_type: NodeType) -> torch.Tensor:
        """The row [1, width] of a node that the table lacks. One with features needs none."""
        mean = self.tensor("table", node_type).mean(0, keepdim=True)
        return torch.zeros_like(mean) if self.schema.nodes[node_type].row_width else mean

    def checked(self, graph: Graph) -> Graph:
        """A user's `graph` with the relations that the model reads, if it can read it."""
        graph = graph if self.schema.keeps_repeats else merged_repeats(graph)
        graph = self.head.arranged(graph, self.schema.relations)
        self.schema.check(graph)
        return graph

    def features(self, graph: Graph, node_type: NodeType) -> Features:
        """What the first layer reads for one node type."""
        own, nodes = self.own_features(graph, node_type), graph.nodes[node_type]
        if (structure := self.schema.nodes[node_type].structure) is None:
            return own
        return structure.joined(own, graph.count_edges, torch.arange(nodes.count), nodes.ids)

    def view(
        self, graph: Graph, like: View | None = None, once: Once = lambda make: make()
    ) -> View:
        """`graph` with the features to read on it. `like`, a view of other edges between the same
        nodes, lends its features unless they depend on the edges. `once` is handed the making of
        each part that several processes can share."""
        features = {}
        for kind, node in self.schema.nodes.items():
            make = partial(self.features, graph, kind)
            if like is not None and not node.follows_edges:
                features[kind] = like.features[kind]
            else:
                features[kind] = make() if node.has_table else once(make)
        return View(once(partial(self.topology, graph)), features)

    def topology(self, graph: Graph, timed: bool = False) -> Topology:
        """With the edges' features, unless a `History` reads those."""
        schema = self.schema
        attrs = {
            name: schema.edge_inputs(name, edges.index.size(1), edges.columns)
            for name, edges in graph.edges.items()
            if schema.edge_width(name) and not schema.timing
        }
        return graph.topology(schema.relations, timed, attrs=attrs)

    def forward(self, minibatch: MiniBatch, x: ByType) -> ByType:
        """The seeds' outputs. `x` is a type's whole matrix if the batch has its `rows`."""
        out = run_minibatch(self.model, minibatch, x)
        if not (timing := self.schema.timing):
            return out
        node_type = self.head.node_type
        if not timing.pairs:
            return {node_type: self.readout(out[node_type])}
        (source, target), count = ends(timing.pairs.relation), len(x[OWN])
        return {node_type: self.readout(out[source][:count], out[target][-count:], x[OWN])}

    def _name(self, name: str, node_type: NodeType) -> str:
        # A type's own name may hold a dot, which a state dict's names cannot.
        return name if node_type is None else f"{name}_{list(self.schema.nodes).index(node_type)}"
