"""The paper's pooling aggregators."""

from typing import Optional

from torch_geometric.nn import Linear

from pyg_sage_ext.nn.layer import (
    Activation,
    Channels,
    Layer,
    both_sides,
    build_lin_edge,
    build_output,
)
from pyg_sage_ext.nn.linear import LazySquare


class _PoolSAGEConv(Layer):
    _sage_aggr = ""

    def __init__(
        self,
        in_channels: Channels,
        out_channels: int,
        *,
        pool_channels: Optional[int] = None,
        normalize: bool = False,
        root_weight: bool = True,
        bias: bool = True,
        act: Activation = None,
        edge_dim: Optional[int] = None,
    ) -> None:
        super().__init__(self._sage_aggr)
        if pool_channels is not None and pool_channels < 1:
            raise ValueError(f"pool_channels must be at least 1, but is {pool_channels}.")
        source = both_sides(in_channels)[0]
        width = source if pool_channels is None else pool_channels
        self.project = True
        self.lin = Linear(source, width) if width > 0 else LazySquare()
        build_output(self, in_channels, width, out_channels, normalize, root_weight, bias, act)
        build_lin_edge(self, edge_dim, width)


class MeanPoolSAGEConv(_PoolSAGEConv):
    """The paper's mean pooling aggregator.

    ``out[t] = lin_l(mean(relu(lin(x[s])) for each edge s -> t)) + lin_r(x[t])``

    With `edge_dim`, the messages are ``relu(lin(x[s]) + lin_edge(edge_attr[s -> t]))``.

    Args:
        in_channels: The input width, a pair for sources and targets, or -1 to take it from the
            first input.
        out_channels: The output width.
        pool_channels: The output width of ``lin``; by default that of the sources.
        normalize: Scale each output row to length 1, after `act`.
        root_weight: Add the target's own features, through ``lin_r``.
        bias: Give ``lin_l`` a bias.
        act: An activation for the output, or its name.
        edge_dim: The width of `edge_attr`, or -1 to take it from the first input. By default the
            layer takes no edge features.

    Shapes:
        `x` is ``[nodes, in_channels]``, or a pair of sources and targets, and `edge_index` is
        ``[2, edges]``. The output is ``[targets, out_channels]``. The call takes everything that
        `SAGEConv.forward` takes.

    Example:
        >>> import torch
        >>> from pyg_sage_ext import MeanPoolSAGEConv
        >>> x, edge_index = torch.randn(100, 16), torch.randint(100, (2, 500))
        >>> MeanPoolSAGEConv(16, 32, pool_channels=64)(x, edge_index).shape
        torch.Size([100, 32])
    """

    _sage_aggr = "mean"


class MaxPoolSAGEConv(_PoolSAGEConv):
    """The paper's max pooling aggregator.

    ``out[t] = lin_l(max(relu(lin(x[s])) for each edge s -> t)) + lin_r(x[t])``

    With `edge_dim`, the messages are ``relu(lin(x[s]) + lin_edge(edge_attr[s -> t]))``.

    Args:
        in_channels: The input width, a pair for sources and targets, or -1 to take it from the
            first input.
        out_channels: The output width.
        pool_channels: The output width of ``lin``; by default that of the sources.
        normalize: Scale each output row to length 1, after `act`.
        root_weight: Add the target's own features, through ``lin_r``.
        bias: Give ``lin_l`` a bias.
        act: An activation for the output, or its name.
        edge_dim: The width of `edge_attr`, or -1 to take it from the first input. By default the
            layer takes no edge features.

    Shapes:
        `x` is ``[nodes, in_channels]``, or a pair of sources and targets, and `edge_index` is
        ``[2, edges]``. The output is ``[targets, out_channels]``. The call takes everything that
        `SAGEConv.forward` takes.

    Example:
        >>> import torch
        >>> from pyg_sage_ext import MaxPoolSAGEConv
        >>> x, edge_index = torch.randn(100, 16), torch.randint(100, (2, 500))
        >>> MaxPoolSAGEConv(16, 32, pool_channels=64)(x, edge_index).shape
        torch.Size([100, 32])
    """

    _sage_aggr = "max"
