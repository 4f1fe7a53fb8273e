"""`to_minibatch` and the module that it returns."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import Module
from torch_geometric.data import Data, HeteroData

from pyg_sage_ext.nn.deferred.arguments import Signature, Wrap
from pyg_sage_ext.nn.deferred.running import Call, run_on_batch
from pyg_sage_ext.nn.deferred.whole_graph import Folder, infer_traced, with_features
from pyg_sage_ext.nn.notices import say_once
from pyg_sage_ext.ops.batches import BatchReader

_BATCH_NORMS = ("all_rows", "kept_rows")


def to_minibatch(model: Module, *, method: str = "forward", batch_norm: str = "all_rows") -> Module:
    """Make any PyG model compute only the rows of a sampled batch that reach its seeds.

    The result is a module that is called with the batch. ``fast(batch)`` has the values and the
    gradients of ``model(batch.x, batch.edge_index)[:batch.batch_size]``, except that dropout
    draws other masks. ``fast(batch, x)`` is for a loader with ``fetch_features=False``, and reads
    the whole graph's matrix `x`, or a dict of them by node type, in place.

    The model may use PyG's ``SAGEConv`` or this package's layers, alone, in ``HeteroConv`` or
    through ``to_hetero``. A first parameter that the edges do not follow gets the batch itself.
    Further parameters get the keywords of the call. Failing that, a required one gets the batch's
    attribute of its name, and an optional one only ``edge_weight``, ``edge_attr``, ``edge_type``,
    ``edge_label_index``, ``n_id`` or ``e_id``. A dict of outputs comes back with the seeds' types
    only. An operation that mixes rows, or that is not known, gets all its rows; ``print(fast)``
    shows the rows that each layer last computed, and what forced more.

    Args:
        model: It is not changed. The result shares its parameters, buffers, training mode and
            state dict, so either can be trained, saved or moved.
        method: The name of the model's method to run, such as ``"encode"``.
        batch_norm: With ``"kept_rows"``, a batch norm in training takes its statistics over the
            rows that reach the seeds. That changes the values, and keeps the speed.

    Returns:
        A module whose call is ``fast(batch, x=None, **arguments)``. Its method
        ``fast.inference(data, nodes=None, scratch=None)`` runs the model on a whole graph.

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
    if not callable(getattr(inner, method, None)):
        raise ValueError(f"method is {method!r}, but {type(inner).__name__} has no such method.")
    return MiniBatchModel(inner, method, batch_norm == "kept_rows")


class MiniBatchModel(Module):
    """It has the model's own tables of parameters and submodules, and so the same names."""

    _sage_model: Module
    _sage_method = "forward"  # for a pickle of release 0.1, which has none

    def __init__(self, model: Module, method: str, keeps_rows: bool) -> None:
        super().__init__()
        shared = ("_parameters", "_buffers", "_non_persistent_buffers_set", "_modules")
        vars(self).update({name: vars(model)[name] for name in shared}, _sage_model=model)
        self._sage_method, self._sage_keeps_rows = method, keeps_rows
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
        reader = BatchReader(batch, "to_minibatch's model")
        signature = Signature(self._sage_model, self._sage_method)
        if not isinstance(x, Tensor | dict | None) and len(signature.parameters) > 1:
            named = given | {signature.parameters[1].name: x}
            if signature.takes_batch(reader, named):  # as in fast(batch, "users")
                x, given = None, named
        call = self._sage_call(signature, reader, given)
        out, report = run_on_batch(self._sage_model, call, reader, x, self._sage_keeps_rows)
        self._sage_lines = report.lines()
        if (warning := report.warning("to_minibatch")) is not None:
            say_once(self, warning, 5)
        return out

    @torch.compiler.disable
    def inference(
        self,
        data: Data | HeteroData,
        nodes: Any = None,
        scratch: Folder = None,
        *,
        progress_bar: bool = True,
        **given: Any,
    ) -> Any:
        """Compute ``model.eval()(data.x, data.edge_index)[nodes]`` with every neighbour.

        It works a layer at a time in chunks of rows, without gradients, and stores only what
        crosses a layer. The model keeps its training mode. An operation that mixes rows, or a
        layer that is not known, gets the whole graph at once.

        Args:
            data: The whole graph. Its features may be sparse, mapped from a file, stored in fewer
                bits than the model, or on the host while the model is on a GPU.
            nodes: Ids in any order or a mask; only their neighbourhoods are computed. For several
                node types: a type, ``(type, nodes)``, or a dict of nodes by type.
            scratch: A folder in which the layers' outputs and the result live, in place of memory.
            progress_bar: Show the progress of a run that takes more than a second.
            **given: Further arguments of the model, by name.

        Returns:
            What the model returns, with the rows of `nodes`, on the device of the features. A dict
            by node type has only the types in `nodes`.

        Example:
            >>> import torch
            >>> from torch_geometric.data import Data
            >>> from torch_geometric.nn import GraphSAGE
            >>> from pyg_sage_ext import to_minibatch
            >>> data = Data(torch.randn(100, 16), torch.randint(100, (2, 500)))
            >>> to_minibatch(GraphSAGE(16, 32, num_layers=2)).inference(data, [7, 3]).shape
            torch.Size([2, 32])
        """
        model = self._sage_model
        signature = Signature(model, self._sage_method)
        if isinstance(data, Data | HeteroData) and "x" in given:  # as in fast(batch, x)
            data = with_features(data, given.pop("x"))
        out, report = infer_traced(
            model,
            lambda reader: self._sage_call(signature, reader, given),
            data,
            nodes,
            scratch,
            progress_bar,
        )
        self._sage_lines = report.lines()
        if report.costly:
            cause = report.costly[-1]
            say_once(self, f"inference computes the whole graph at once, up to {cause}", 3)
        return out

    def _sage_call(self, signature: Signature, reader: BatchReader, given: dict[str, Any]) -> Call:
        model, name = self._sage_model, self._sage_method
        method = model if name == "forward" else getattr(model, name)

        def call(features: dict[Any, Tensor], wrap: Wrap) -> Any:
            args, kwargs = signature.arguments(reader, features, wrap, given)
            return method(*args, **kwargs)

        return call
