"""Cutting a model's outputs to the seeds, in whatever containers they come."""

import copy
import dataclasses
from collections import deque
from collections.abc import Callable, Mapping, MutableMapping
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch_geometric.data import Data, HeteroData

from pyg_sage_ext.nn.deferred.nodes import EDGES, NOT_NODES, Node
from pyg_sage_ext.nn.deferred.tensor import Deferred
from pyg_sage_ext.ops.blocks import NodeType
from pyg_sage_ext.ops.features import is_sparse

if TYPE_CHECKING:
    from pyg_sage_ext.nn.deferred.trace import Trace


class Output:
    """The first `count` rows of `node`. They stand for nodes of `node_type` if `is_of_nodes`."""

    def __init__(self, node: Node, is_of_nodes: bool, node_type: NodeType, count: int) -> None:
        self.node, self.count = node, min(count, node.count)
        self.is_of_nodes, self.node_type = is_of_nodes, node_type

    def tensor(self) -> Tensor:
        if self.count == self.node.count:
            return self.node.whole()
        assert self.node.rows is not None
        rows = self.node.rows.first(self.count)
        return rows if is_sparse(rows) else rows.contiguous()

    def sliced(self) -> Tensor:
        """The same, by torch's own operations, for a call that deferred nothing itself."""
        stand_in = None if self.node.holder is None else self.node.holder()
        whole = self.node.whole() if stand_in is None else stand_in
        return whole if self.count == self.node.count else whole[: self.count]


class Outputs:
    """What the model returned, with an `Output` for each tensor and no hold on a stand-in."""

    def __init__(self, trace: "Trace", value: Any) -> None:
        self.trace = trace
        self.tensors: list[Output] = []
        if isinstance(value, Tensor) and self._is_cut_in_any_case(trace.node_of(value)):
            self._value: Any = self._added(trace.node_of(value), [None])  # model(...)[:batch_size]
        else:
            self._value = self._of(value, None)

    def _is_cut_in_any_case(self, node: Node) -> bool:
        """Whether a lone output is taken for nodes, as it is unless something speaks against it."""
        reader = self.trace.reader
        if reader.is_typed or reader.has_link_seeds() or node.origin == EDGES:
            return False
        if node.count == reader.num_nodes(None):
            return True
        if reader.is_whole or node.origin == NOT_NODES:
            return False
        edge_index = reader.relations[None].get("edge_index")
        return edge_index is None or node.count != edge_index.size(1)

    def wanted(self) -> dict[Node, int]:
        counts: dict[Node, int] = {}
        for each in self.tensors:
            counts[each.node] = max(each.count, counts.get(each.node, 0))
        return counts

    def filled(self, tensor_of: Callable[[Output], Tensor] = Output.tensor) -> Any:
        def fill(value: Any) -> Any:
            return tensor_of(value) if isinstance(value, Output) else _rebuilt(value, fill)

        return fill(self._value)

    def _of(self, value: Any, key: NodeType) -> Any:
        """`key` is the node type under which a dict holds `value`."""
        trace, reader = self.trace, self.trace.reader
        if isinstance(value, Tensor):
            node = trace.node_of(value)
            return self._added(node, self._types_of(value, node, key))
        if isinstance(value, dict) and reader.is_typed and value.keys() <= reader.nodes.keys():
            return {key: self._of(each, key) for key, each in value.items() if key in trace.seeds}
        return _rebuilt(value, lambda each: self._of(each, key))

    def _types_of(self, tensor: Tensor, node: Node, key: NodeType) -> list[NodeType]:
        """The types of which the rows may be the nodes."""
        reader = self.trace.reader
        if node.origin is not None and (node.origin.is_nodes or key is None):
            return [node.origin.node_type] if node.origin.is_nodes else []
        # Nothing tells where the rows came from. Among links, that leaves them whole.
        is_of_edges = any(
            tensor is value and ("edge" in name or name == "e_id")
            for store in reader.relations.values()
            for name, value in store.items()
        )
        if is_of_edges or (isinstance(tensor, torch.nn.Parameter) and not reader.is_whole):
            return []
        if key is None and reader.has_link_seeds():
            return []
        types = self.trace.seeds if key is None else [key]
        return [each for each in types if reader.num_nodes(each) == node.count]

    def _added(self, node: Node, types: list[NodeType]) -> Output:
        seeds = self.trace.seeds
        types = [each for each in types if each in seeds and node.ndim]
        count = max((seeds[each] for each in types), default=node.count)
        self.tensors.append(Output(node, bool(types), types[0] if types else None, count))
        return self.tensors[-1]


def _rebuilt(value: Any, function: Callable[[Any], Any]) -> Any:
    """A container like `value` with `function` applied to its items; or `value`, if it is none."""
    if isinstance(value, list | tuple | deque) and not isinstance(value, torch.Size):
        items = [function(item) for item in value]
        return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)
    if isinstance(value, Data | HeteroData):
        graph = copy.copy(value)
        for store in graph.stores:
            for name, item in store.to_dict().items():
                store[name] = function(item)
        return graph
    if isinstance(value, Mapping):
        table = copy.copy(value) if isinstance(value, MutableMapping) else {}
        for key, item in value.items():
            table[key] = function(item)
        return table
    if not (names := _fields(value)):
        return value
    record = copy.copy(value)
    for name in names:
        object.__setattr__(record, name, function(getattr(value, name)))
    return record


def _fields(value: Any) -> list[str]:
    """The attributes of a record that may hold outputs."""
    if isinstance(value, type | torch.nn.Module | torch.distributions.Distribution):
        return []
    names = [*getattr(value, "__dict__", ()), *getattr(type(value), "__slots__", ())]
    names = [name for name in names if hasattr(value, name) and not name.startswith("__")]
    if dataclasses.is_dataclass(value) or isinstance(value, SimpleNamespace):
        return names
    return [name for name in names if _holds_outputs(getattr(value, name))]


def _holds_outputs(value: Any) -> bool:
    if isinstance(value, list | tuple | dict):
        return any(map(_holds_outputs, value.values() if isinstance(value, dict) else value))
    return isinstance(value, Deferred | Output)
