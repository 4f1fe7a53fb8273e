"""The model that `fit` trains on weighted edges."""

import copy
from typing import Any

from torch import Tensor
from torch_geometric.data import Data

from pyg_sage_ext.nn.model import GraphSAGE


class WeightedGraphSAGE(GraphSAGE):
    """Takes a graph's own edge weights and divides them by `weight_unit`, as training did."""

    def __init__(self, weight_unit: float, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.weight_unit = weight_unit
        # A hook, since forward_batch would warn that it skips an overridden forward.
        self.register_forward_pre_hook(_divide_weights, with_kwargs=True)

    def forward_batch(self, batch: Data, *args: Any, **kwargs: Any) -> Tensor:
        if isinstance(batch, Data) and batch.edge_weight is not None:
            batch = copy.copy(batch)
            batch.edge_weight = batch.edge_weight / self.weight_unit
        return super().forward_batch(batch, *args, **kwargs)

    def inference(self, *args: Any, **kwargs: Any) -> Tensor:
        return super().inference(*args, **_divide_weights(self, (), kwargs)[1])


def _divide_weights(model: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, Any]:
    if len(args) > 2 and args[2] is not None:
        args = (*args[:2], args[2] / model.weight_unit, *args[3:])
    if kwargs.get("edge_weight") is not None:
        kwargs = kwargs | {"edge_weight": kwargs["edge_weight"] / model.weight_unit}
    return args, kwargs
