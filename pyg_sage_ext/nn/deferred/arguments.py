"""Filling the parameters of a model's forward from a batch."""

import copy
import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from pyg_sage_ext.ops.batches import BatchReader

_EDGES = ("edge_index", "adj_t")
# In a heterogeneous batch only the seeds' type has these, so a plain name takes its value.
_OF_SEEDS = ("batch_size", "input_id", "edge_label_index", "edge_label", "src_index")
_OF_TRIPLETS = ("dst_pos_index", "dst_neg_index")
_MISSING = object()


def arguments(
    model: torch.nn.Module,
    batch: Any,
    reader: BatchReader,
    features: dict[Any, Tensor],
    wrap: Callable[[Tensor], Tensor],
    given: dict[str, Any],
) -> tuple[list[Any], dict[str, Any]]:
    """The arguments for `model`. `given` ones come first, and `wrap` marks a tensor of nodes."""
    parameters = _parameters(model)
    keys = [parameter.name.removesuffix("_dict") for parameter in parameters]

    def typed(values: dict[Any, Any]) -> Any:
        return values if reader.is_typed else values.get(None)

    def attribute(name: str, key: str) -> Any:
        if key == "num_nodes":
            return typed({kind: reader.num_nodes(kind) for kind in reader.nodes})
        found: dict[Any, Any] = {k: s[key] for k, s in reader.relations.items() if key in s}
        found |= {k: _of_nodes(s[key], key, wrap) for k, s in reader.nodes.items() if key in s}
        if not found:
            return batch[name] if reader.is_typed and name in batch.stores[0] else _MISSING
        takes_dicts = name != key or isinstance(model, torch.fx.GraphModule)
        if key in _OF_SEEDS + _OF_TRIPLETS and not takes_dicts:
            stores = reader.nodes | reader.relations  # type: ignore[operator]
            drawn = [value for k, value in found.items() if "input_id" in stores[k]]
            return (drawn or list(found.values()))[0]
        return typed(found)

    required = [each.name for each in parameters if each.default is each.empty]
    if required in (["data"], ["batch"]) and parameters[0].name in required:
        return [_with_features(batch, reader, features, wrap)], given

    args: list[Any] = []
    kwargs = dict(given)
    for place, (parameter, key) in enumerate(zip(parameters, keys, strict=True)):
        is_required = parameter.default is parameter.empty
        if parameter.name in given:
            value = kwargs.pop(parameter.name)
        elif key in _EDGES:
            value = typed(reader.edges())
        elif key != "x" and (value := attribute(parameter.name, key)) is not _MISSING:
            pass
        elif key == "x" or (place == 0 and "x" not in keys):
            if not features and is_required:
                raise ValueError("The batch has no features. Pass the whole graph's matrix as x.")
            value = typed(features)
        elif place == 1 and not {*_EDGES} & {*keys} and (is_required or parameter.default is None):
            value = typed(reader.edges())
        elif is_required:
            raise TypeError(
                f"{type(model).__name__}.forward takes {parameter.name!r}, but the batch has no "
                f"such attribute. Pass it by name: fast(batch, {parameter.name}=...)."
            )
        else:
            continue
        # By position where possible, since hooks and generated code expect that.
        if place == len(args) and parameter.kind is not parameter.KEYWORD_ONLY:
            args.append(value)
        else:
            kwargs[parameter.name] = value
    return args, kwargs


def _parameters(model: torch.nn.Module) -> list[inspect.Parameter]:
    """The named ones. A forward that only passes its arguments on is given x and edge_index."""
    model = getattr(model, "_orig_mod", model)  # as torch.compile returns it
    named = []
    if not isinstance(model, torch.jit.ScriptModule):
        everything = inspect.signature(model.forward).parameters.values()
        named = [
            each for each in everything if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)
        ]
        if not any(each.kind is each.VAR_POSITIONAL for each in everything):
            return named
    usual = [
        inspect.Parameter(name, inspect.Parameter.POSITIONAL_ONLY) for name in ("x", _EDGES[0])
    ]
    positional = [each for each in named if each.kind is not each.KEYWORD_ONLY]
    return [*positional, *usual[len(positional) :], *named[len(positional) :]]


def _of_nodes(value: Any, key: str, wrap: Callable[[Tensor], Tensor]) -> Any:
    is_plain = type(value) is Tensor and value.dim() > 0 and value.layout == torch.strided
    return wrap(value) if is_plain and not ("edge" in key or "index" in key) else value


def _with_features(
    batch: Any, reader: BatchReader, features: dict[Any, Tensor], wrap: Callable[[Tensor], Tensor]
) -> Any:
    """For a ``forward(self, data)``."""
    batch = copy.copy(batch)
    for kind, store in BatchReader(batch, reader.caller).nodes.items():
        if kind in features:
            store["x"] = features[kind]
        if "n_id" in store:
            store["n_id"] = wrap(store["n_id"])
    return batch
