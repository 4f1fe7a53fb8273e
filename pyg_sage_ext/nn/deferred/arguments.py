"""Filling the parameters of a model's forward from a batch."""

import copy
import inspect
from collections.abc import Callable
from inspect import Parameter
from typing import Any

import torch
from torch import Tensor

from pyg_sage_ext.ops.batches import NO_FEATURES, BatchReader
from pyg_sage_ext.ops.blocks import NodeType

Wrap = Callable[[Tensor, NodeType], Tensor]  # marks a tensor that has a row for each node

_EDGES = ("edge_index", "adj_t")
# The only optional parameters that a batch fills. Any other, such as `y`, changes what is computed.
_STRUCTURE = ("edge_weight", "edge_attr", "edge_type", "edge_label_index", "n_id", "e_id")
# In a heterogeneous batch only the seeds' type has these, so a plain name takes its value.
_OF_SEEDS = ("batch_size", "input_id", "edge_label_index", "edge_label", "src_index")
_OF_TRIPLETS = ("dst_pos_index", "dst_neg_index")
_MISSING = object()


class Signature:
    """The named parameters of a model's method."""

    def __init__(self, model: torch.nn.Module, method: str) -> None:
        model = getattr(model, "_orig_mod", model)  # as torch.compile returns it
        self.name = f"{type(model).__name__}.{method}"
        self.takes_dicts = isinstance(model, torch.fx.GraphModule)  # as to_hetero returns it
        self.parameters = _parameters(model, method)
        self.keys = [parameter.name.removesuffix("_dict") for parameter in self.parameters]
        if type(model).__module__.startswith("torch.nn.") and self.keys[:1] == ["input"]:
            self.keys[0] = "x"  # as in Sequential

    def takes_batch(self, reader: BatchReader, given: dict[str, Any]) -> bool:
        """Whether the first parameter is for the batch itself: the edges do not follow it."""
        if not self.parameters or self.parameters[0].name in given or {*_EDGES} & {*self.keys}:
            return False
        if self.parameters[0].name in ("batch", "data"):
            return True
        is_named = self.keys[0] == "x" or any(self.keys[0] in s for s in reader.nodes.values())
        return not (is_named or self._edges_come_second(reader, given))

    def _edges_come_second(self, reader: BatchReader, given: dict[str, Any]) -> bool:
        """Whether the second parameter is for the edges, although it has neither of their names."""
        if len(self.parameters) < 2 or {*_EDGES} & {*self.keys}:
            return False
        second, key = self.parameters[1], self.keys[1]
        if key in _STRUCTURE or self._attribute(reader, second.name, key, _bare) is not _MISSING:
            return False
        if key.startswith(("adj", "edge")):
            return True
        is_positional = second.kind is not second.KEYWORD_ONLY
        return is_positional and second.default is second.empty and second.name not in given

    def arguments(
        self,
        reader: BatchReader,
        features: dict[Any, Tensor],
        wrap: Wrap,
        given: dict[str, Any],
    ) -> tuple[list[Any], dict[str, Any]]:
        """The arguments of the call. `given` ones go before the batch's."""
        args: list[Any] = []
        kwargs = dict(given)
        takes_batch = self.takes_batch(reader, given)
        for place, (parameter, key) in enumerate(zip(self.parameters, self.keys, strict=True)):
            name, is_required = parameter.name, parameter.default is parameter.empty
            value: Any = _MISSING
            if name in given:
                value = kwargs.pop(name)
            elif takes_batch and place == 0:
                value = _with_features(reader, features, wrap)
            elif takes_batch and not is_required:
                continue  # the model can read the batch for itself
            elif key in _EDGES or (
                place == 1 and not takes_batch and self._edges_come_second(reader, given)
            ):
                value = _typed(reader, reader.edges())
            elif key != "x" and (is_required or key in _STRUCTURE):
                value = self._attribute(reader, name, key, wrap)
            if value is _MISSING and (key == "x" or (place == 0 and "x" not in self.keys)):
                if not features and is_required:
                    raise ValueError(NO_FEATURES)
                value = _typed(reader, features)
            if value is _MISSING and is_required:
                raise TypeError(
                    f"{self.name} takes {name!r}, but the batch has no such attribute. Pass it by "
                    f"name: fast(batch, {name}=...)."
                )
            if value is _MISSING:
                continue
            # By position where possible, since hooks and generated code expect that.
            if place == len(args) and parameter.kind is not parameter.KEYWORD_ONLY:
                args.append(value)
            else:
                kwargs[name] = value
        return args, kwargs

    def _attribute(self, reader: BatchReader, name: str, key: str, wrap: Wrap) -> Any:
        if key == "num_nodes":
            return _typed(reader, {kind: reader.num_nodes(kind) for kind in reader.nodes})
        found: dict[Any, Any] = {k: s[key] for k, s in reader.relations.items() if key in s}
        found |= {k: _marked(reader, k, key, wrap) for k, s in reader.nodes.items() if key in s}
        if not found:
            batch = reader.batch
            return batch[name] if reader.is_typed and name in batch.stores[0] else _MISSING
        if key in _OF_SEEDS + _OF_TRIPLETS and name == key and not self.takes_dicts:
            stores = reader.nodes | reader.relations  # type: ignore[operator]
            drawn = [value for k, value in found.items() if "input_id" in stores[k]]
            return (drawn or list(found.values()))[0]
        return _typed(reader, found)


def _parameters(model: torch.nn.Module, method: str) -> list[Parameter]:
    """A method that only passes its arguments on is given x and edge_index."""
    named = []
    if not isinstance(model, torch.jit.ScriptModule):
        function = getattr(model, method)
        everything = inspect.signature(getattr(function, "forward", function)).parameters.values()
        named = [
            each for each in everything if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)
        ]
        if not any(each.kind is each.VAR_POSITIONAL for each in everything):
            return named
    usual = [Parameter(name, Parameter.POSITIONAL_ONLY) for name in ("x", _EDGES[0])]
    positional = [each for each in named if each.kind is not each.KEYWORD_ONLY]
    if positional and positional[0].name in ("batch", "data"):
        return named
    return [*positional, *usual[len(positional) :], *named[len(positional) :]]


def _typed(reader: BatchReader, values: dict[Any, Any]) -> Any:
    return values if reader.is_typed else values.get(None)


def _bare(tensor: Tensor, _: NodeType) -> Tensor:
    return tensor


def _marked(reader: BatchReader, kind: NodeType, key: str, wrap: Wrap) -> Any:
    """An attribute of a node type's store, which for one type also holds those of the edges."""
    value = reader.nodes[kind][key]
    is_plain = type(value) is Tensor and value.dim() > 0 and value.layout == torch.strided
    is_other = "edge" in key or "index" in key or key in ("e_id", "input_id", "seed_time")
    is_of_nodes = is_plain and not is_other and len(value) == reader.num_nodes(kind)
    return wrap(value, kind) if is_of_nodes else value


def _with_features(reader: BatchReader, features: dict[Any, Tensor], wrap: Wrap) -> Any:
    """For a ``forward(self, data)``."""
    batch = copy.copy(reader.batch)
    for kind, store in BatchReader(batch, reader.caller).nodes.items():
        if kind in features:
            store["x"] = features[kind]
        if "n_id" in store:
            store["n_id"] = wrap(store["n_id"], kind)
    return batch
