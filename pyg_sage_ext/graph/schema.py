"""What a model was trained on, and so what a graph must offer before the model can read it."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from pyg_sage_ext.graph.column import DATE, Column
from pyg_sage_ext.graph.edge_examples import LabelledEdges
from pyg_sage_ext.graph.encoder import Encoder
from pyg_sage_ext.graph.features import Features, degree_features
from pyg_sage_ext.graph.graph import Graph, NodeTable, of_type
from pyg_sage_ext.graph.nodes import positions_of
from pyg_sage_ext.graph.pyg_columns import columns_matrix
from pyg_sage_ext.graph.structure import Structure
from pyg_sage_ext.graph.timing import Timing
from pyg_sage_ext.io.cells.spelling import Spelling
from pyg_sage_ext.io.messages import quoted
from pyg_sage_ext.ops.blocks import EdgeType, NodeType


@dataclass(frozen=True)
class NodeSchema:
    """What the first layer reads for one node type: `num_features` inputs, then its `structure`.

    `inputs` is "features" (the matrix x) or "columns" (a table, through `encoder`). For a type
    that has neither, it is "degree", "constant" or "table" (a learned row for each node).
    """

    inputs: str
    num_features: int
    feature_names: list[str] | None = None
    standardized: bool = False
    table_rows: int = 0
    table_ids: list[str] | None = None
    takes_new_nodes: bool = False  # whether a node that the table lacks gets the mean row
    encoder: Encoder | None = None
    offset: Tensor | None = None  # see `Scaling`
    structure: Structure | None = None
    row_width: int = 0  # of learned rows that the features add to; see `RowsAndFeatures`
    projected: Tensor | None = None  # what the training graph's features added to those rows

    @property
    def width(self) -> int:
        return self.row_width or self.num_features + (self.structure.width if self.structure else 0)

    @property
    def has_table(self) -> bool:
        return self.inputs == "table" or self.row_width > 0

    @property
    def follows_edges(self) -> bool:
        """Whether a node's inputs change with its edges."""
        return self.inputs == "degree" or bool(self.structure and self.structure.counted)

    def features(self, graph: Graph, node_type: NodeType) -> Features:
        """The type's own inputs before any scaling. Columns match by name if both have names."""
        nodes = graph.nodes[node_type]
        if self.inputs == "degree":
            return degree_features(graph, node_type)
        if self.inputs == "constant":
            return Features(
                torch.zeros(nodes.count, self.num_features, device=graph.device), blank=True
            )
        if self.encoder is not None:
            return Features(self.encoder.encode(nodes))
        x, names = (nodes.x, nodes.feature_names) if nodes.x is not None else _as_matrix(nodes)
        features = Features.of(x)
        if names is not None and self.feature_names is not None:
            return features.aligned(names, self.feature_names)
        if features.width != self.num_features:
            raise ValueError(
                f"The graph has {features.width} features{of_type(node_type)}, but the model was "
                f"trained on {self.num_features}. Give the same columns in the same order."
            )
        return features

    def table_order(self, nodes: NodeTable) -> Tensor | None:
        """Each node's row in the node table, or `table_rows` for a new node; None if in step."""
        advice = "A node table covers only the nodes it was trained on; train again without it."
        ids = nodes.ids
        if ids is not None and self.table_ids is not None and ids != self.table_ids:
            if not self.takes_new_nodes:
                return positions_of(ids, self.table_ids, f"is new to the model. {advice}")
            rows = {name: row for row, name in enumerate(self.table_ids)}
            return torch.tensor([rows.get(name, self.table_rows) for name in ids]).long()
        if nodes.count == self.table_rows:
            return None
        if not self.takes_new_nodes:
            raise ValueError(f"The graph has {nodes.count} nodes, not {self.table_rows}. {advice}")
        return torch.arange(nodes.count).clamp(max=self.table_rows)

    def state(self) -> dict[str, Any]:
        parts = {"encoder": self.encoder, "structure": self.structure}
        return vars(self) | {name: part and part.state() for name, part in parts.items()}

    @staticmethod
    def from_state(encoder: Any = None, structure: Any = None, **others: Any) -> "NodeSchema":
        return NodeSchema(
            **others,
            encoder=encoder and Encoder.from_state(encoder),
            structure=structure and Structure.from_state(**structure),
        )


@dataclass(frozen=True)
class Schema:
    """Saved in the model file: a change that older releases would misread needs a new version."""

    nodes: dict[NodeType, NodeSchema]
    relations: dict[EdgeType, float | None]  # the unit of each one's weights; None without weights
    directed: bool | None  # None if the graph did not say
    read_options: dict[str, Any] = field(default_factory=dict)  # the flags of the training files
    edge_encoders: Mapping[EdgeType, Encoder] | None = None  # of the relations that have features
    timing: Timing | None = None
    keeps_repeats: bool = False  # whether repeated edges with times were read as events

    @property
    def pairs(self) -> LabelledEdges | None:
        return None if self.timing is None else self.timing.pairs

    def node_columns(self, node_type: NodeType) -> dict[str, tuple[str, Spelling]]:
        """The kind and the spelling of each column that the model reads of a type."""
        encoder = self.nodes[node_type].encoder
        dates = self.timing.dates[node_type] if self.timing else {}
        ages = {name: (DATE, Spelling(day_first=order)) for name, order in dates.items()}
        return (encoder.known if encoder else {}) | ages

    def edge_width(self, name: EdgeType) -> int:
        encoder = (self.edge_encoders or {}).get(name)
        return encoder.width if encoder else 0

    def edge_inputs(self, name: EdgeType, count: int, columns: dict[str, Column]) -> Tensor:
        """The dense features of `count` edges of a relation, which may have none."""
        if not self.edge_width(name) or not self.edge_encoders:
            return torch.empty(count, 0)
        encoder = self.edge_encoders[name]
        if not count:
            return torch.empty(0, encoder.width)
        if not columns:
            raise ValueError(
                f"The model was trained with the edge features {quoted([*encoder.kinds])}"
                f"{of_type(name)}, but these edges have none."
            )
        return encoder.encode(NodeTable(count, columns=columns)).to_dense()

    def check(self, graph: Graph) -> None:
        """Refuses a graph that the model would read without complaint, but wrongly."""
        if graph.directed is not None and self.directed not in (None, graph.directed):
            raise ValueError(
                f"The model was trained with directed={self.directed}, but this graph was read "
                f"with directed={graph.directed}. Read it as the training graph was."
            )
        _check_types("node", self.nodes, graph.nodes)
        _check_types("edge", self.relations, graph.edges)
        for name, unit in self.relations.items():
            weighted = graph.edges[name].weight is not None
            _check_presence(f"edge weights{of_type(name)}", unit is not None, weighted)
        for node_type, node in self.nodes.items():
            wanted = node.inputs in ("features", "columns")
            wanted = wanted or bool(self.timing and self.timing.dates[node_type])
            given = graph.nodes[node_type].has_features
            _check_presence(f"node features{of_type(node_type)}", wanted, given)
        if timing := self.timing:
            for node_type, nodes in graph.nodes.items():
                wanted, given = node_type in timing.timed_nodes, nodes.time is not None
                _check_presence(f"node times{of_type(node_type)}", wanted, given)
            for name, edges in graph.edges.items():
                wanted, given = name in timing.timed_edges, edges.time is not None
                _check_presence(f"edge times{of_type(name)}", wanted, given)
            if timing.pairs:
                name = timing.pairs.relation
                _check_presence(f"edge labels{of_type(name)}", True, graph.edges[name].has_targets)

    def state(self) -> dict[str, Any]:
        """JSON values and tensors."""
        encoders = self.edge_encoders or {}
        return {
            "nodes": [{"type": name, **node.state()} for name, node in self.nodes.items()],
            "relations": [
                {"type": name, "weight_unit": unit}
                | ({"encoder": encoders[name].state()} if name in encoders else {})
                for name, unit in self.relations.items()
            ],
            "directed": self.directed,
            "read_options": self.read_options,
            "keeps_repeats": self.keeps_repeats,
            "timing": self.timing and self.timing.state(),
        }

    @staticmethod
    def from_state(
        nodes: list[Any], relations: list[Any], timing: Any = None, **others: Any
    ) -> "Schema":
        by_type = {node.pop("type"): node for node in map(dict, nodes)}
        by_name = {each["type"] and tuple(each["type"]): each for each in relations}
        encoded = {name: each["encoder"] for name, each in by_name.items() if "encoder" in each}
        return Schema(
            {name: NodeSchema.from_state(**node) for name, node in by_type.items()},
            {name: each["weight_unit"] for name, each in by_name.items()},
            **others,
            edge_encoders={name: Encoder.from_state(state) for name, state in encoded.items()},
            timing=timing and Timing.from_state(timing),
        )


def weight_unit(weight: Tensor | None) -> float | None:
    """The weights' mean size. Training divides by it, so that cents give what dollars give."""
    if weight is None:
        return None
    return float(weight.abs().sum(dtype=torch.float64)) / max(len(weight), 1) or 1.0


def _as_matrix(nodes: NodeTable) -> tuple[Tensor, list[str] | None]:
    if (found := columns_matrix(nodes)) is None:
        raise ValueError(
            "The model was trained on a complete matrix of numbers, but these features have empty "
            "cells or other kinds of column. Fill in or leave out those, or train on this table."
        )
    return found


def _check_types(noun: str, wanted: Iterable[Any], given: Iterable[Any]) -> None:
    def listed(types: Iterable[Any]) -> str:
        names = ", ".join(repr(name) for name in types if name is not None)
        return f"the {noun} types {names}" if names else f"one unnamed {noun} type"

    if set(wanted) != set(given):
        raise ValueError(
            f"The model was trained on {listed(wanted)}, but this graph has {listed(given)}."
        )


def _check_presence(what: str, wanted: bool, given: bool) -> None:
    if wanted and not given:
        raise ValueError(f"The model was trained with {what}, but this graph has none.")
    if given and not wanted:
        raise ValueError(f"The model was trained without {what}. Leave them out here too.")
