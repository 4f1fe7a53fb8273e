"""The paper's pooling aggregators."""

from typing import Optional

from torch_geometric.nn import Linear

from pyg_sage_ext.nn.layer import Activation, Channels, Layer, both_sides, build_output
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
    ) -> None:
        super().__init__(self._sage_aggr)
        if pool_channels is not None and pool_channels < 1:
            raise ValueError(f"pool_channels must be at least 1, but is {pool_channels}.")
        source = both_sides(in_channels)[0]
        width = source if pool_channels is None else pool_channels
        self.project = True
        self.lin = Linear(source, width) if width > 0 else LazySquare()
        build_output(self, in_channels, width, out_channels, normalize, root_weight, bias, act)


class MeanPoolSAGEConv(_PoolSAGEConv):
    """``out[t] = lin_l(mean(relu(lin(x[s])) for each edge s -> t)) + lin_r(x[t])``

    `pool_channels` is the output width of ``lin``; by default that of the sources. The other
    arguments are as in `SAGEConv`.
    """

    _sage_aggr = "mean"


class MaxPoolSAGEConv(_PoolSAGEConv):
    """``out[t] = lin_l(max(relu(lin(x[s])) for each edge s -> t)) + lin_r(x[t])``

    `pool_channels` is the output width of ``lin``; by default that of the sources. The other
    arguments are as in `SAGEConv`.
    """

    _sage_aggr = "max"
