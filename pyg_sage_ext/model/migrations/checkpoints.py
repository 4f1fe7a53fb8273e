"""Checkpoints of formats 1 and 2, which hold no schema. Their runs go on as they began, so the
inputs are worked out again by the rules of that time."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pyg_sage_ext.graph import tags
from pyg_sage_ext.graph.column import NUMERIC
from pyg_sage_ext.graph.column_encoders import Vectors
from pyg_sage_ext.graph.encoder import Encoder
from pyg_sage_ext.graph.features import DEGREE_FEATURES
from pyg_sage_ext.graph.graph import NodeTable
from pyg_sage_ext.graph.pyg_columns import columns_matrix
from pyg_sage_ext.graph.schema import NodeSchema, Schema, weight_unit
from pyg_sage_ext.model.network import View
from pyg_sage_ext.tasks.classification import Classification
from pyg_sage_ext.tasks.nodes import NodeTask
from pyg_sage_ext.tasks.task import Task
from pyg_sage_ext.tasks.walks import Walks

_SAMPLED_ROWS = 1024
# How these formats' runs went, in the terms of settings that came later.
SETTINGS = {"min_gain": 0.0, "average": False, "passes": 1}


def schema(task: Task, header: dict[str, Any], tensors: dict[str, Tensor]) -> Schema:
    """The saved weights show which types had a node table, and which were scaled. Format 1 had no
    encoders, and used edge weights as they came."""
    graph, settings, first = task.graph, header["run"], header.get("begun_in", 1) == 1
    nodes, links = {}, settings.get("task") == "link"
    for place, (node_type, table) in enumerate(graph.nodes.items()):
        suffix = "" if node_type is None else f"_{place}"
        matrix = columns_matrix(table) if table.columns else (table.x, table.feature_names)
        if table.columns and not (first and matrix):
            encoder = _encoder(table, task.seen_nodes(node_type), settings["standardize"])
            node = NodeSchema("columns", encoder.width, encoder=encoder)
        elif matrix and matrix[0] is not None:
            node = NodeSchema("features", matrix[0].size(1), matrix[1])
        elif (rows := tensors.get(f"network/table{suffix}")) is not None:
            node = NodeSchema(
                "table",
                rows.size(1),
                table_rows=len(rows),
                table_ids=None if table.ids is None else list(table.ids),
                takes_new_nodes=node_type is not None or links,
            )
        else:
            node = NodeSchema(task.featureless(node_type) if links else "degree", DEGREE_FEATURES)
        nodes[node_type] = replace(node, standardized=f"network/mean{suffix}" in tensors)
    seen = task.seen if settings["inductive"] else graph
    units = {name: weight_unit(edges.weight) for name, edges in seen.edges.items()}
    units = {name: unit and 1.0 for name, unit in units.items()} if first else units
    return Schema(nodes, units, graph.directed, dict(graph.read_options))


def restore_loss(task: Task, header: dict[str, Any]) -> None:
    """Before format 3, the outputs of a run with class weights were the weighted odds."""
    if header.get("begun_in", 1) < 3 and isinstance(labels := _labels(task), Classification):
        labels.head.class_weights, labels.head.threshold = None, 0.5


def fingerprint(task: Task, view: View) -> Iterator[Tensor]:
    """What these formats hashed: a sample of the feature rows, and a label for every node."""
    for edges in task.graph.edges.values():
        yield from (part for part in (edges.index, edges.weight) if part is not None)
    for features in view.features.values():
        if not features.learned:
            size = len(features.x)
            rows = features.rows(torch.arange(0, size, max(size // _SAMPLED_ROWS, 1)))
            yield from (rows.col_indices(), rows.values()) if rows.is_sparse_csr else [rows]
    if isinstance(labels := _labels(task), NodeTask):
        examples = labels.examples
        yield examples.by_node(tags.dense(labels.y), task.graph.num_nodes[labels.node_type])
        yield from (examples.nodes[rows] for rows in (labels.split.train, labels.split.val))
    else:
        yield from task.fingerprint()


def _labels(task: Task) -> Task | None:
    return task.probed if isinstance(task, Walks) else task


def _encoder(nodes: NodeTable, rows: Tensor, standardize: bool | None) -> Encoder:
    """A table of numbers alone, and each column of vectors, was left unscaled near unit size."""
    fit = partial(Encoder.fit, nodes, rows, most_tokens=10_000)
    if standardize is not None:
        return fit(standardize)
    columns = [column.take(rows.numpy()) for column in nodes.columns.values()]
    if all(column.kind in NUMERIC for column in columns):
        return fit(not _near_unit_size(each.values for each in columns))
    encoder = fit(True)
    for place, (part, column) in enumerate(zip(encoder.parts, columns, strict=True)):
        if isinstance(part, Vectors) and _near_unit_size(column.values.T):
            encoder.parts[place] = replace(part, scale=None)
    return encoder


def _near_unit_size(columns: Iterable[np.ndarray]) -> bool:
    known = [values[~np.isnan(values)].astype(np.float64) for values in columns]
    known = [values for values in known if len(values)]
    size = max((np.square(values).mean() ** 0.5 for values in known), default=0)
    return 0.01 <= size <= 3 and all(np.abs(values).max() <= 30 for values in known)
