"""What a model was trained on, and so what a graph must offer before the model can read it."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from pyg_sage_ext.graph.encoder import Encoder, has_columns
from pyg_sage_ext.graph.features import Features, degree_features
from pyg_sage_ext.graph.graph import AnyData, Graph, Store, of_type, store_of
from pyg_sage_ext.ops.blocks import EdgeType, NodeType


@dataclass(frozen=True)
class NodeSchema:
    """What the first layer reads for one node type.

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

    def features(self, store: Store, graph: Graph, node_type: NodeType) -> Features:
        """The inputs before any scaling. Columns match by name if both sides have names."""
        num_nodes = graph.num_nodes[node_type]
        if self.inputs == "degree":
            return degree_features(graph, node_type)
        if self.inputs == "constant":
            return Features(torch.zeros(num_nodes, self.num_features, device=graph.device))
        if self.encoder is not None:
            return Features.of(self.encoder.encode(store), num_nodes)
        features = Features.of(_matrix(store), num_nodes)
        names = names_of(store, "feature_names", features.width)
        if names is not None and self.feature_names is not None:
            return features.aligned(names, self.feature_names)
        if features.width != self.num_features:
            raise ValueError(
                f"The graph has {features.width} features{of_type(node_type)}, but the model was "
                f"trained on {self.num_features}. Give the same columns in the same order."
            )
        return features

    def table_order(self, store: Store, num_nodes: int) -> Tensor | None:
        """Each node's row in the node table, or `table_rows` for a new node; None if in step."""
        advice = "A node table covers only the nodes it was trained on; train again without it."
        ids = names_of(store, "node_ids", num_nodes)
        if ids is not None and self.table_ids is not None and ids != self.table_ids:
            if not self.takes_new_nodes:
                return positions_of(ids, self.table_ids, f"is new to the model. {advice}")
            rows = {name: row for row, name in enumerate(self.table_ids)}
            return torch.tensor([rows.get(name, self.table_rows) for name in ids]).long()
        if num_nodes == self.table_rows:
            return None
        if not self.takes_new_nodes:
            raise ValueError(f"The graph has {num_nodes} nodes, not {self.table_rows}. {advice}")
        return torch.arange(num_nodes).clamp(max=self.table_rows)

    def state(self) -> dict[str, Any]:
        encoder = None if self.encoder is None else self.encoder.state()
        return vars(self) | {"encoder": encoder}

    @staticmethod
    def from_state(encoder: Any = None, **others: Any) -> "NodeSchema":
        return NodeSchema(**others, encoder=encoder and Encoder.from_state(encoder))


@dataclass(frozen=True)
class Schema:
    """Saved in the model file: a change that older releases would misread needs a new version."""

    nodes: dict[NodeType, NodeSchema]
    relations: dict[EdgeType, float | None]  # the unit of each one's weights; None without weights
    directed: bool | None  # None if the graph did not say
    read_options: dict[str, Any] = field(default_factory=dict)  # the flags of the training files

    def check(self, data: AnyData, graph: Graph) -> None:
        """Refuses a graph that the model would read without complaint, but wrongly."""
        directed = getattr(data, "directed", None)
        if directed is not None and self.directed not in (None, directed):
            raise ValueError(
                f"The model was trained with directed={self.directed}, but this graph was read "
                f"with directed={directed}. Read it as the training graph was."
            )
        _check_types("node", self.nodes, graph.num_nodes)
        _check_types("edge", self.relations, graph.edges)
        for name, unit in self.relations.items():
            weighted = graph.edges[name].weight is not None
            _check_presence(f"edge weights{of_type(name)}", unit is not None, weighted)
        for kind, node in self.nodes.items():
            wanted = node.inputs in ("features", "columns")
            given = has_features(store_of(data, kind))
            _check_presence(f"node features{of_type(kind)}", wanted, given)

    def state(self) -> dict[str, Any]:
        """JSON values and tensors."""
        return vars(self) | {
            "nodes": [{"type": kind, **node.state()} for kind, node in self.nodes.items()],
            "relations": [{"type": k, "weight_unit": unit} for k, unit in self.relations.items()],
        }

    @staticmethod
    def from_state(nodes: list[Any], relations: list[Any], **others: Any) -> "Schema":
        by_type = {node.pop("type"): node for node in map(dict, nodes)}
        return Schema(
            {kind: NodeSchema.from_state(**node) for kind, node in by_type.items()},
            {each["type"] and tuple(each["type"]): each["weight_unit"] for each in relations},
            **others,
        )


def has_features(store: Store) -> bool:
    return has_columns(store) or getattr(store, "x", None) is not None


def weight_unit(weight: Tensor | None) -> float | None:
    """The weights' mean size. Training divides by it, so that cents give what dollars give."""
    if weight is None:
        return None
    return float(weight.abs().sum(dtype=torch.float64)) / max(len(weight), 1) or 1.0


def names_of(store: Store, key: str, count: int) -> list[str] | None:
    """`store[key]` as `count` distinct strings, if it is there."""
    if key not in store:
        return None
    names = [str(name) for name in store[key]]
    if len(names) != count or len(set(names)) != count:
        raise ValueError(
            f"{key} must hold {count} distinct names, but has {len(names)} "
            f"({len(set(names))} distinct)."
        )
    return names


def positions_of(wanted: Sequence[str], ids: Sequence[str], complaint: str) -> Tensor:
    """Where each of `wanted` is in `ids`, in memory that follows `wanted`."""
    needed = set(wanted)
    found = {name: position for position, name in enumerate(map(str, ids)) if name in needed}
    if missing := [name for name in wanted if name not in found]:
        others = f" (like {len(missing) - 1} more)" if len(missing) > 1 else ""
        raise ValueError(f"Node {missing[0]!r}{others} {complaint}")
    return torch.tensor([found[name] for name in wanted], dtype=torch.int64)


def _matrix(store: Store) -> Tensor:
    if getattr(store, "x", None) is None:
        raise ValueError(
            "The model was trained on a complete matrix of numbers, but these features have empty "
            "cells or other kinds of column. Fill in or leave out those, or train on this table."
        )
    return store.x


def _check_types(noun: str, wanted: Iterable[Any], given: Iterable[Any]) -> None:
    def listed(types: Iterable[Any]) -> str:
        names = ", ".join(repr(kind) for kind in types if kind is not None)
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
