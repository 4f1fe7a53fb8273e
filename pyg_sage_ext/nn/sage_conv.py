"""The drop-in for PyG's SAGEConv."""

from typing import Any, Union

import torch_geometric.nn
from torch_geometric.nn import Aggregation

from pyg_sage_ext.nn.layer import Activation, Channels, Layer, set_options


class SAGEConv(Layer, torch_geometric.nn.SAGEConv):
    """PyG's ``SAGEConv`` on fused kernels: the same arguments, state dict and numbers.

    ``out[t] = lin_l(aggr(x[s] for each edge s -> t)) + lin_r(x[t])``

    Args:
        in_channels: The input width, a pair for sources and targets, or -1 to take it from the
            first input.
        out_channels: The output width.
        aggr: Any of PyG's aggregations. Sum, mean, max, min and lists of them are fused.
        normalize: Scale each output row to length 1, after `act`.
        root_weight: Add the target's own features, through ``lin_r``.
        project: Pass the sources through ``relu(lin(x))`` first.
        bias: Give ``lin_l`` a bias.
        act: An activation, or its name. PyG's layer has no such argument.
        **kwargs: Arguments of ``MessagePassing``.

    Shapes:
        `x` is ``[nodes, in_channels]``, or a pair of sources and targets, and `edge_index` is
        ``[2, edges]``. The output is ``[targets, out_channels]``.

    Example:
        >>> import torch
        >>> from pyg_sage_ext import SAGEConv
        >>> x, edge_index = torch.randn(100, 16), torch.randint(100, (2, 500))
        >>> SAGEConv(16, 32)(x, edge_index).shape
        torch.Size([100, 32])
    """

    def __init__(
        self,
        in_channels: Channels,
        out_channels: int,
        aggr: Union[str, list[str], Aggregation, None] = "mean",
        normalize: bool = False,
        root_weight: bool = True,
        project: bool = False,
        bias: bool = True,
        *,
        act: Activation = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(
            in_channels, out_channels, aggr, normalize, root_weight, project, bias, **kwargs
        )
        set_options(self, act)

    reset_parameters = torch_geometric.nn.SAGEConv.reset_parameters
    __repr__ = torch_geometric.nn.SAGEConv.__repr__
