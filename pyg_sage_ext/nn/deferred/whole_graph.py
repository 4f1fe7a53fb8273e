"""``fast.inference``: a trace of the model on a whole graph, which `chunks` computes."""

import copy
import os
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import Module
from tqdm import tqdm

from pyg_sage_ext.nn.deferred.chunks import Converted, Index, Runner, Stored, grouped
from pyg_sage_ext.nn.deferred.nodes import Known, Node, Origin
from pyg_sage_ext.nn.deferred.outputs import Output, Outputs
from pyg_sage_ext.nn.deferred.report import Report
from pyg_sage_ext.nn.deferred.running import Call, read_dtype, traced, weight_of
from pyg_sage_ext.nn.deferred.trace import Trace
from pyg_sage_ext.nn.inference import evaluating
from pyg_sage_ext.ops.backend import empty
from pyg_sage_ext.ops.batches import BatchReader
from pyg_sage_ext.ops.blocks import NodeType
from pyg_sage_ext.ops.features import check_range
from pyg_sage_ext.ops.rows import Rows
from pyg_sage_ext.ops.scratch import in_file

Folder = str | os.PathLike[str] | None
_QUIET_SECONDS = 1  # a run that is over sooner shows no progress
_ANY_TYPE = object()  # the key of `nodes` that were given without their type


def infer_traced(
    model: Module,
    call_on: Callable[[BatchReader], Call],
    data: Any,
    nodes: Any,
    scratch: Folder,
    progress_bar: bool,
) -> tuple[Any, Report]:
    """The rows `nodes` of the model's outputs in evaluation mode, and what was computed."""
    like = weight_of(model)
    reader = _reader(data, like.device)
    features = {kind: store["x"] for kind, store in reader.nodes.items() if "x" in store}
    home = next((x.device for x in features.values()), like.device)
    if scratch is not None:
        os.makedirs(scratch, exist_ok=True)
    bar = tqdm(
        desc="Inference",
        total=0,
        unit=" rows",
        unit_scale=True,
        delay=_QUIET_SECONDS,
        disable=not progress_bar,
    )
    with torch.no_grad(), evaluating(model), bar:
        trace = _WholeGraph(like.device, reader, Report(model), _by_type(nodes, reader))
        trace.home, trace.scratch, trace.bar = home, scratch, bar
        inputs = {kind: trace.input(x, kind, like) for kind, x in features.items()}
        return traced(trace, call_on(reader), inputs).filled(trace.rows_of), trace.report


class _WholeGraph(Trace):
    home: torch.device  # of what is stored
    scratch: Folder
    bar: tqdm

    def __init__(
        self, device: torch.device, reader: BatchReader, report: Report, nodes: dict[Any, Any]
    ) -> None:
        types = [kind for kind in reader.nodes if not nodes or {kind, _ANY_TYPE} & nodes.keys()]
        super().__init__(device, False, reader, {k: reader.num_nodes(k) for k in types}, report)
        self.device, self.nodes = device, nodes
        self._asked: dict[Output, Tensor] = {}
        self._distinct: dict[Node, Index] = {}
        self._results: dict[Node, Stored] = {}

    def input(self, x: Tensor, kind: NodeType, like: Tensor) -> Node:
        node: Node = Known(x, Origin(True, kind))
        if (dtype := read_dtype(x, like)) != x.dtype or x.device != like.device:
            node = Converted(lambda rows: rows.to(like.device, dtype), [node])
            node.mode = self.mode
            self.waiting.append(node)
        return node

    def finish(self, outputs: Outputs) -> bool:
        of_nodes = [each for each in outputs.tensors if each.is_of_nodes]
        types = sorted({str(each.node_type) for each in of_nodes})
        if _ANY_TYPE in self.nodes and len(types) > 1:
            raise ValueError(
                f"The model returns nodes of the types {types}, so nodes must name one, as in "
                f"nodes=({types[0]!r}, ids)."
            )
        if self.nodes and not of_nodes:
            raise ValueError("nodes is given, but no output of the model has a row for each.")
        for each in of_nodes:
            asked = self.nodes.get(each.node_type, self.nodes.get(_ANY_TYPE))
            if asked is not None:
                self._asked[each] = _checked(asked, each.node.count).to(self.device)
        whole = {each.node for each in outputs.tensors if each not in self._asked}
        for each, asked in self._asked.items():
            if each.node not in whole:
                self._distinct[each.node] = asked.unique()
        return super().finish(outputs)

    def rows_of(self, output: Output) -> Tensor:
        stored = self._results.get(output.node) or Stored(output.node.whole())
        asked = self._asked.get(output)
        return stored.matrix if asked is None else stored.take(asked)

    def _evaluate(self, wanted: dict[Node, int], is_final: bool) -> dict[Node, int]:
        rows = {node: None if node.is_held() else self._distinct.get(node) for node in wanted}
        groups = grouped(self.waiting, rows, self._has_returned)
        self.bar.total += sum(group.count for group in groups)
        for node, stored in Runner(groups, self._room, self.bar.update).run().items():
            if stored.rows is None:
                node.rows = Rows(stored.matrix)
            else:
                self._results[node] = stored
        return {node: group.count for group in groups for node in group.members[::-1]}

    def _room(self, shape: tuple[int, ...], like: Tensor) -> Tensor:
        if not (self._has_returned or like.is_cpu):  # the model goes on to read it where it is
            return empty(shape, like.dtype, like.device)
        if self.scratch is not None:
            return in_file(self.scratch, shape, like.dtype)
        return empty(shape, like.dtype, self.home if self._has_returned else like.device)

    def _is_costly(self, layer: Node, count: int) -> bool:
        return count == layer.count and any(each is not None for each in self.nodes.values())


def with_features(data: Any, x: Any) -> Any:
    """A copy of `data` with the matrix `x`, or a dict of them by node type."""
    reader = BatchReader(copy.copy(data), "inference", is_whole=True)
    for kind, matrix in reader.by_type(x).items():
        reader.nodes[kind]["x"] = matrix
    return reader.batch


def _reader(data: Any, device: torch.device) -> BatchReader:
    """Of a copy of `data` whose tensors are on `device`, except for the features."""
    reader = BatchReader(copy.copy(data), "inference", is_whole=True)
    for store in reader.batch.stores:
        for name, value in store.to_dict().items():
            if name == "x" and isinstance(value, np.ndarray):
                store[name] = torch.from_numpy(value)
            elif name != "x" and isinstance(value, Tensor):
                store[name] = value.to(device)
    for kind, store in reader.nodes.items():
        if "n_id" not in store:
            store["n_id"] = torch.arange(reader.num_nodes(kind), device=device)
    return reader


def _by_type(nodes: Any, reader: BatchReader) -> dict[Any, Any]:
    """Each wanted type's nodes, or None for all of them. Empty if everything is wanted."""
    if nodes is None:
        return {}
    if isinstance(nodes, str):
        nodes = {nodes: None}
    elif isinstance(nodes, tuple) and len(nodes) == 2 and isinstance(nodes[0], str):
        nodes = dict([nodes])
    elif not isinstance(nodes, dict):
        return {_ANY_TYPE: nodes}
    if not nodes or not reader.is_typed or not nodes.keys() <= reader.nodes.keys():
        types = list(reader.nodes) if reader.is_typed else "none"
        raise ValueError(f"nodes names the types {list(nodes)}, but the graph has {types}.")
    return nodes


def _checked(nodes: Any, count: int) -> Tensor:
    """Ids, a mask or a slice, as ids."""
    if isinstance(nodes, slice):
        return torch.arange(*nodes.indices(count))
    ids = torch.as_tensor(nodes)
    if ids.dim() != 1 or (ids.is_floating_point() and len(ids)):
        raise ValueError(
            f"nodes must be a vector of ids or a mask, but is {ids.dtype} {list(ids.shape)}."
        )
    if ids.dtype == torch.bool:
        if len(ids) != count:
            raise ValueError(f"nodes is a mask of {len(ids)} nodes, but there are {count}.")
        return ids.nonzero().view(-1)
    check_range("nodes[{}]", ids, count, "the graph")
    return ids.long()
