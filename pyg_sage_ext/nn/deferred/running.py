"""One traced call of a model on a batch, which `to_minibatch` and ``forward_batch`` share."""

import contextlib
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from pyg_sage_ext.nn.deferred.arguments import Wrap
from pyg_sage_ext.nn.deferred.layers import intercepting
from pyg_sage_ext.nn.deferred.nodes import Known, Node, Origin, Ungathered
from pyg_sage_ext.nn.deferred.outputs import Output, Outputs
from pyg_sage_ext.nn.deferred.report import Report
from pyg_sage_ext.nn.deferred.tensor import Deferred, current, unwrapped
from pyg_sage_ext.nn.deferred.trace import Trace
from pyg_sage_ext.ops.backend import needs_plain_torch
from pyg_sage_ext.ops.batches import BatchReader
from pyg_sage_ext.ops.blocks import NodeType
from pyg_sage_ext.ops.rows import Rows

Call = Callable[[dict[Any, Tensor], Wrap], Any]  # runs the model on each type's features


def run_on_batch(
    model: Module, call: Call, reader: BatchReader, x: Any, keeps_rows: bool = False
) -> tuple[Any, Report]:
    """The seeds' outputs, and what was computed for them."""
    seeds, features, like = reader.seeds(), reader.features(x), weight_of(model)
    trace = Trace(like.device, keeps_rows, reader, seeds, Report(model))
    # Under torch.func or an exporter nothing can be deferred, and inside a trace that one defers.
    if current.trace is not None or needs_plain_torch(torch.empty(0, device="cpu")):
        plain = {kind: _gathered(trace, kind, rows, like) for kind, rows in features.items()}
        result = call(plain, lambda tensor, _: tensor)
        return Outputs(trace, result).filled(Output.sliced), trace.report
    inputs = {kind: _input(trace, kind, rows, like) for kind, rows in features.items()}
    return traced(trace, call, inputs).filled(), trace.report


def traced(trace: Trace, call: Call, inputs: dict[NodeType, Node]) -> Outputs:
    """Run the model on stand-ins for `inputs`, and compute what it returns or keeps."""
    modules, trace.features = trace.report.names, list(inputs.values())
    with intercepting(modules), trace.recording():
        try:
            outputs = _traced_call(trace, call, inputs)
            has_kept = trace.finish(outputs)
        except Exception:
            with contextlib.suppress(Exception):  # the first error is the one to tell
                _put_back(modules, lambda value: trace.real(value, "an error"))
            raise
    if has_kept:
        _put_back(modules, unwrapped)
    return outputs


def _traced_call(trace: Trace, call: Call, inputs: dict[NodeType, Node]) -> Outputs:
    """Once this has returned, a stand-in is alive only if the model has kept it."""

    def wrap(tensor: Tensor, kind: NodeType) -> Tensor:
        with trace.watcher.paused():
            return Deferred.of(Known(tensor, Origin(True, kind)))

    features: dict[Any, Tensor] = {kind: Deferred.of(node) for kind, node in inputs.items()}
    with trace.watcher:
        result = call(features, wrap)
    return Outputs(trace, result)


def weight_of(model: Module) -> Tensor:
    """A tensor with the model's device and dtype."""
    weight = next((each for each in model.parameters() if each.is_floating_point()), None)
    return weight if weight is not None else torch.empty(0)


def read_dtype(x: Tensor, weight: Tensor) -> torch.dtype:
    """Features may be stored in fewer bits than the weights."""
    return weight.dtype if x.is_floating_point() and x.itemsize < weight.itemsize else x.dtype


def _input(trace: Trace, kind: NodeType, rows: Rows, weight: Tensor) -> Node:
    if rows.index is None:
        return Known(trace.reader.nodes[kind]["x"], Origin(True, kind))
    rows = Rows(rows.matrix, rows.index, read_dtype(rows.matrix, weight))
    return Ungathered(rows, trace.mode, Origin(True, kind))


def _gathered(trace: Trace, kind: NodeType, rows: Rows, weight: Tensor) -> Tensor:
    if rows.index is not None and current.trace is not None:
        return rows.matrix[rows.index].to(read_dtype(rows.matrix, weight))
    return _input(trace, kind, rows, weight).whole()


def _put_back(modules: Iterable[Module], real: Callable[[Any], Any]) -> None:
    """Give the model real tensors for the stand-ins that it has stored in its attributes."""
    for module in modules:
        for table in vars(module), module._buffers:
            table.update({k: real(v) for k, v in table.items() if isinstance(v, Deferred)})
            for items in (each for each in table.values() if type(each) is list):
                for place, item in enumerate(items):
                    if isinstance(item, Deferred):
                        items[place] = real(item)
