"""`to_minibatch` and the module that it returns."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import Module

from pyg_sage_ext.nn.deferred.arguments import arguments
from pyg_sage_ext.nn.deferred.layers import intercepting
from pyg_sage_ext.nn.deferred.nodes import InPlace, Known, Node
from pyg_sage_ext.nn.deferred.report import Report
from pyg_sage_ext.nn.deferred.tensor import Deferred, mapped, unwrapped
from pyg_sage_ext.nn.deferred.trace import Trace
from pyg_sage_ext.nn.notices import say_once
from pyg_sage_ext.ops.backend import needs_plain_torch
from pyg_sage_ext.ops.batches import BatchReader
from pyg_sage_ext.ops.blocks import NodeType
from pyg_sage_ext.ops.features import is_sparse
from pyg_sage_ext.ops.rows import Rows

_BATCH_NORMS = ("all_rows", "kept_rows")


def to_minibatch(model: Module, *, batch_norm: str = "all_rows") -> Module:
    """Make any PyG model compute only the rows of a sampled batch that reach its seeds.

    The result is a module that is called with the batch. ``fast(batch)`` has the values and the
    gradients of ``model(batch.x, batch.edge_index)[:batch.batch_size]``, except that dropout
    draws other masks. ``fast(batch, x)`` is for a loader with ``fetch_features=False``, and reads
    the whole graph's matrix `x`, or a dict of them by node type, in place.

    The model may use PyG's ``SAGEConv`` or this package's layers, alone, in ``HeteroConv`` or
    through ``to_hetero``. Further parameters of its ``forward`` are filled from keywords of the
    call, or else from the batch's attributes of the same name. A dict of outputs comes back with
    the seeds' types only. An operation that mixes rows, or that is not known, gets all its rows;
    ``print(fast)`` shows the rows that each layer last computed, and what forced more.

    Args:
        model: It is not changed. The result shares its parameters, buffers, training mode and
            state dict, so either can be trained, saved or moved.
        batch_norm: With ``"kept_rows"``, a batch norm in training takes its statistics over the
            rows that reach the seeds. That changes the values, and keeps the speed.

    Returns:
        A module whose call is ``fast(batch, x=None, **arguments)``.

    Example:
        >>> import torch
        >>> from torch_geometric.data import Data
        >>> from torch_geometric.nn import GraphSAGE
        >>> from pyg_sage_ext import NeighborLoader, to_minibatch
        >>> data = Data(torch.randn(100, 16), torch.randint(100, (2, 500)))
        >>> fast = to_minibatch(GraphSAGE(16, 32, num_layers=2, out_channels=4))
        >>> loader = NeighborLoader(data, [5, 5], batch_size=8, fetch_features=False)
        >>> fast(next(iter(loader)), data.x).shape
        torch.Size([8, 4])
    """
    if not isinstance(model, Module):
        raise TypeError(f"to_minibatch takes a torch.nn.Module, not a {type(model).__name__}.")
    if isinstance(model, torch.nn.parallel.DistributedDataParallel | torch.nn.DataParallel):
        raise TypeError(
            f"to_minibatch takes the model itself. Write {type(model).__name__}"
            "(to_minibatch(model)), in that order."
        )
    if batch_norm not in _BATCH_NORMS:
        raise ValueError(f"batch_norm is {batch_norm!r}, but must be 'all_rows' or 'kept_rows'.")
    inner = model._sage_model if isinstance(model, MiniBatchModel) else model
    return MiniBatchModel(inner, batch_norm == "kept_rows")


class MiniBatchModel(Module):
    """It has the model's own tables of parameters and submodules, and so the same names."""

    _sage_model: Module

    def __init__(self, model: Module, keeps_rows: bool) -> None:
        super().__init__()
        shared = ("_parameters", "_buffers", "_non_persistent_buffers_set", "_modules")
        vars(self).update({name: vars(model)[name] for name in shared}, _sage_model=model)
        self._sage_keeps_rows = keeps_rows
        self._sage_lines = ["Call it on a batch, then print it for the rows of each layer."]

    @property
    def training(self) -> bool:  # type: ignore[override]
        return self._sage_model.training

    @training.setter
    def training(self, mode: bool) -> None:  # Lightning restores modes without calling train()
        if "_sage_model" in vars(self):
            self._sage_model.training = mode

    def train(self, mode: bool = True) -> "MiniBatchModel":
        self._sage_model.train(mode)
        return self

    def state_dict(self, *args: Any, **kwargs: Any) -> Any:
        return self._sage_model.state_dict(*args, **kwargs)

    def _load_from_state_dict(self, *args: Any, **kwargs: Any) -> None:
        self._sage_model._load_from_state_dict(*args, **kwargs)

    def extra_repr(self) -> str:
        return "\n".join(self._sage_lines)

    @torch.compiler.disable
    def forward(self, batch: Any, /, x: Any = None, **given: Any) -> Any:
        model, reader = self._sage_model, BatchReader(batch, "to_minibatch's model")
        seeds, features = reader.seeds(), reader.features(x)
        names = {module: name for name, module in model.named_modules()}
        weight = next((each for each in model.parameters() if each.is_floating_point()), None)
        like = weight if weight is not None else torch.empty(0)
        trace = Trace(like.device, self._sage_keeps_rows, reader, Report(names))
        inputs = {kind: _input(reader, kind, rows, like, trace) for kind, rows in features.items()}

        if needs_plain_torch(torch.empty(0, device="cpu")):  # under torch.func or an exporter
            plain = {kind: node.whole() for kind, node in inputs.items()}
            args, kwargs = arguments(model, batch, reader, plain, lambda tensor: tensor, given)
            outputs = _Outputs(reader, seeds, trace).of(model(*args, **kwargs), is_top=True)
            return mapped(_Output.tensor, outputs, _Output)

        with intercepting(names), trace.recording():
            outputs = _traced_call(
                model, batch, reader, inputs, given, _Outputs(reader, seeds, trace)
            )
            wanted: dict[Node, int] = {}
            mapped(lambda out: out.add_to(wanted), outputs, _Output)
            has_kept = trace.finish(wanted)
        if has_kept:
            _put_back(names)
        self._sage_lines = trace.report.lines()
        if (warning := trace.report.warning()) is not None:
            say_once(self, warning, 5)
        return mapped(_Output.tensor, outputs, _Output)


def _input(reader: BatchReader, kind: NodeType, rows: Rows, weight: Tensor, trace: Trace) -> Node:
    if rows.index is None:
        return Known(reader.nodes[kind]["x"])
    is_narrow = rows.matrix.is_floating_point() and rows.matrix.itemsize < weight.itemsize
    return InPlace(Rows(rows.matrix, rows.index, weight.dtype if is_narrow else None), trace.mode)


def _traced_call(
    model: Module,
    batch: Any,
    reader: BatchReader,
    inputs: dict[NodeType, Node],
    given: dict[str, Any],
    outputs: "_Outputs",
) -> Any:
    """Once this has returned, a stand-in is alive only if the model has kept it."""
    features: dict[Any, Tensor] = {kind: Deferred.of(node) for kind, node in inputs.items()}
    args, kwargs = arguments(model, batch, reader, features, lambda t: Deferred.of(Known(t)), given)
    return outputs.of(model(*args, **kwargs), is_top=True)


class _Output:
    """The first `count` rows of `node`."""

    def __init__(self, node: Node, count: int) -> None:
        self.node, self.count = node, min(count, node.count)

    def add_to(self, wanted: dict[Node, int]) -> None:
        wanted[self.node] = max(self.count, wanted.get(self.node, 0))

    def tensor(self) -> Tensor:
        if self.count == self.node.count:
            return self.node.whole()
        assert self.node.rows is not None
        rows = self.node.rows.first(self.count)
        return rows if is_sparse(rows) else rows.contiguous()


class _Outputs(NamedTuple):
    """Decides which rows of a model's outputs are the seeds'."""

    reader: BatchReader
    seeds: dict[NodeType, int]
    trace: Trace

    def of(self, value: Any, kind: NodeType = None, is_top: bool = False) -> Any:
        if isinstance(value, Tensor):
            node = self.trace.node_of(value)
            return _Output(node, self._count(node, kind, is_top))
        if (
            isinstance(value, dict)
            and self.reader.is_typed
            and value.keys() <= self.reader.nodes.keys()
        ):
            return {key: self.of(each, key) for key, each in value.items() if key in self.seeds}
        if isinstance(value, dict):
            return {key: self.of(each, kind) for key, each in value.items()}
        if isinstance(value, list | tuple):
            items = [self.of(each, kind) for each in value]
            return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)
        return value

    def _count(self, node: Node, kind: NodeType, is_top: bool) -> int:
        reader = self.reader
        if not node.ndim:
            return node.count
        if is_top and not reader.is_typed and reader.has_node_seeds():
            return self.seeds[None]
        kinds = self.seeds if kind is None else [kind]
        fitting = [self.seeds[each] for each in kinds if reader.num_nodes(each) == node.count]
        is_scores = node.is_per_link and kind is None and not reader.has_node_seeds()
        return max(fitting) if fitting and not is_scores else node.count


def _put_back(modules: Any) -> None:
    """Give the model real tensors for the stand-ins that it has stored in its attributes."""
    for module in modules:
        for table in vars(module), module._buffers:
            table.update({k: unwrapped(v) for k, v in table.items() if isinstance(v, Deferred)})
