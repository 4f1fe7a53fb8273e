"""The drop-in for PyG's SAGEConv."""

from typing import Any, Optional, Union

import torch_geometric.nn
from torch_geometric.nn import Aggregation

from pyg_sage_ext.nn.layer import Activation, Channels, Layer, build_lin_edge, set_options
from pyg_sage_ext.nn.reductions import aggregate_width, is_column_wise


class SAGEConv(Layer, torch_geometric.nn.SAGEConv):
    """PyG's ``SAGEConv`` on fused kernels: the same arguments, state dict and numbers.

    ``out[t] = lin_l(aggr(x[s] for each edge s -> t)) + lin_r(x[t])``

    With `edge_dim`, the output also has the term ``lin_edge(aggr(edge_attr[s -> t]))``. If the
    layer also has `project`, the messages are ``relu(lin(x[s]) + lin_edge(edge_attr[s -> t]))``
    instead.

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
        edge_dim: The width of `edge_attr`, or -1 to take it from the first input. By default the
            layer takes no edge features.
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
        edge_dim: Optional[int] = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(
            in_channels, out_channels, aggr, normalize, root_weight, project, bias, **kwargs
        )
        set_options(self, act)
        if edge_dim is None:
            return
        if project:
            build_lin_edge(self, edge_dim, self.lin.out_channels)
        elif is_column_wise(self.aggr_module):
            build_lin_edge(self, edge_dim, out_channels, aggregate_width(self.aggr_module, 1))
        else:
            raise ValueError(
                "With edge_dim, aggr must treat each column alone, as sum, mean, max and std do, "
                f"but is {self.aggr_module}. Add project=True, or use LSTMSAGEConv."
            )

    def reset_parameters(self) -> None:
        torch_geometric.nn.SAGEConv.reset_parameters(self)
        self._sage_reset_edges()

    def __repr__(self) -> str:
        return self._sage_repr(torch_geometric.nn.SAGEConv.__repr__(self))
