"""What a model was trained on, and so what a graph must offer before the model can read it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch_geometric.data import Data

from pyg_sage_ext.data.features import DEGREE_FEATURES, Features
from pyg_sage_ext.data.graph import Graph
from pyg_sage_ext.data.labels import Labels
from pyg_sage_ext.train.settings import Settings


@dataclass(frozen=True)
class Schema:
    """Saved as JSON in the model file: a change here needs a new format version."""

    classes: list[Any] | None
    multilabel: bool
    inputs: str  # "features", "degree" or "table"
    num_features: int
    feature_names: list[str] | None
    standardized: bool
    directed: bool | None  # None if the graph did not say.
    weighted: bool
    table_rows: int
    table_ids: list[str] | None

    @staticmethod
    def of(data: Data, graph: Graph, labels: Labels | None, settings: Settings) -> "Schema":
        """The schema of a training graph, with `standardized` yet to be decided."""
        names = ids = None
        if data.x is not None and settings.node_table:
            raise ValueError("`node_table` is for graphs without features. Drop it, or drop them.")
        if data.x is not None:
            inputs, width = "features", Features.of(data.x, graph.num_nodes).width
            names = names_of(data, "feature_names", width)
        elif settings.node_table:
            inputs, width = "table", settings.node_table
            ids = names_of(data, "node_ids", graph.num_nodes)
        else:
            inputs, width = "degree", DEGREE_FEATURES
        return Schema(
            classes=None if labels is None else labels.classes,
            multilabel=labels is not None and labels.multilabel,
            inputs=inputs,
            num_features=width,
            feature_names=names,
            standardized=False,
            directed=bool(data.directed) if "directed" in data else None,
            weighted=graph.edge_weight is not None,
            table_rows=graph.num_nodes if inputs == "table" else 0,
            table_ids=ids,
        )

    def check(self, data: Data) -> None:
        """Refuses a graph that the model would read without complaint, but wrongly."""
        if "directed" in data and self.directed not in (None, data.directed):
            raise ValueError(
                f"The model was trained with directed={self.directed}, but this graph was read "
                f"with directed={data.directed}. Read it as the training graph was."
            )
        for what, wanted, given in (
            ("edge weights", self.weighted, data.edge_weight is not None),
            ("node features", self.inputs == "features", data.x is not None),
        ):
            if wanted and not given:
                raise ValueError(f"The model was trained with {what}, but this graph has none.")
            if given and not wanted:
                raise ValueError(f"The model was trained without {what}. Leave them out here too.")

    def features(self, data: Data, num_nodes: int) -> Features:
        """`data.x` in the model's column order: by name if both have names, else by position."""
        features = Features.of(data.x, num_nodes)
        names = names_of(data, "feature_names", features.width)
        if names is not None and self.feature_names is not None:
            return features.aligned(names, self.feature_names)
        if features.width != self.num_features:
            raise ValueError(
                f"The graph has {features.width} features, but the model was trained on "
                f"{self.num_features}. Give the same columns in the same order."
            )
        return features

    def table_order(self, data: Data, num_nodes: int) -> Tensor | None:
        """The row of the node table for each node of `data`; None if they are in step."""
        advice = "A node table covers only the nodes it was trained on; train again without it."
        ids = names_of(data, "node_ids", num_nodes)
        if ids is not None and self.table_ids is not None and ids != self.table_ids:
            return positions_of(ids, self.table_ids, f"is new to the model. {advice}")
        if num_nodes != self.table_rows:
            raise ValueError(f"The graph has {num_nodes} nodes, not {self.table_rows}. {advice}")
        return None


def names_of(data: Data, key: str, count: int) -> list[str] | None:
    """`data[key]` as `count` distinct strings, if it is there."""
    if key not in data:
        return None
    names = [str(name) for name in data[key]]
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
