"""The paper's LSTM aggregator."""

import contextlib
from collections.abc import Iterator
from typing import Any, NoReturn, Optional

import torch
from torch import Tensor
from torch.nn.modules.lazy import LazyModuleMixin
from torch.nn.utils.rnn import PackedSequence
from torch_geometric.typing import Adj, OptPairTensor, OptTensor, Size

from pyg_sage_ext.kernels import scatter
from pyg_sage_ext.nn.fused import Fused, fused
from pyg_sage_ext.nn.internals import is_plain
from pyg_sage_ext.nn.layer import Activation, Channels, Layer, both_sides, build_output, take_edges
from pyg_sage_ext.ops.adjacency import Adjacency
from pyg_sage_ext.ops.backend import is_exporting, needs_plain_torch
from pyg_sage_ext.ops.checks import check_same_device
from pyg_sage_ext.ops.dense import dense
from pyg_sage_ext.ops.edges import is_matrix, to_edge_list
from pyg_sage_ext.ops.lstm import last_states, schedule
from pyg_sage_ext.ops.pool import joined_rows

_WEIGHTS = ["weight_ih_l0", "weight_hh_l0", "bias_ih_l0", "bias_hh_l0"]
_NOT_RECORDABLE = (
    "LSTMSAGEConv cannot be scripted, traced or exported, because its number of steps depends on "
    "the graph. Call it directly, or use another variant."
)


class _FusedLSTM(Fused):
    def has_kernels(self) -> bool:
        """Whether `lstm` is only its four weights: not pruned, hooked, stacked or replaced."""
        return type(self.conv.lstm) is _LazyLSTM or (
            is_plain(self.conv.lstm, torch.nn.LSTM)
            and [name for name, _ in self.conv.lstm.named_parameters()] == _WEIGHTS
        )

    def pools(self) -> bool:
        return True

    def give_widths(self, source: Tensor, target: OptTensor, edge_attr: OptTensor) -> None:
        super().give_widths(source, target, edge_attr)
        if not self.joins:
            return
        lstm, width, more = self.conv.lstm, source.size(-1), self.edge_features(edge_attr).size(1)
        if type(lstm) is _LazyLSTM:
            lstm.hidden_size = lstm.hidden_size if lstm.hidden_size > 0 else width
            lstm.settle(torch.empty(0, width + more))
        if (takes := getattr(lstm, "input_size", width + more)) != width + more:
            raise ValueError(
                f"x has {width} columns and edge_attr {more}, but the layer takes {takes} in all."
            )

    def send(self, x: Tensor, early: bool) -> Tensor:
        if type(self.conv.lstm) is _LazyLSTM:
            self.conv.lstm.settle(x)
        weight = self.conv.lstm.weight_ih_l0
        weight = weight[:, : x.size(-1)] if self.joins else weight  # the rest is for the edges
        if x.size(-1) != weight.size(1):
            raise ValueError(f"x has {x.size(-1)} columns, but the layer takes {weight.size(1)}.")
        check_same_device("x", x, "the layer", weight)
        # No bias yet: an edge's weight scales the message alone.
        return x @ weight.t() if needs_plain_torch(x) else dense([(x, weight)])

    @torch.compiler.disable
    def reduce(self, messages: Tensor, adjacency: Adjacency, dtype: Any) -> Tensor:
        lstm = self.conv.lstm
        if self.joins:
            edge_attr = self.edge_features(adjacency.edge_attr)
            first = lstm.input_size - edge_attr.size(1)
            messages = joined_rows(messages, edge_attr, lstm.weight_ih_l0[:, first:], adjacency)
            adjacency = adjacency.over_edges()
        plan = schedule(adjacency, self.conv.training)
        return last_states(messages, plan, lstm.weight_hh_l0, lstm.bias_ih_l0 + lstm.bias_hh_l0)

    def through_module(self, inputs: Tensor, adjacency: Adjacency) -> Tensor:
        plan, lead = schedule(adjacency, self.conv.training), inputs.shape[:-2]
        rows = plan.messages(inputs).movedim(-2, 0).flatten(0, -2)
        with _differentiable(self.conv.lstm, rows):
            if len(rows):
                sizes = torch.tensor(plan.sizes, device="cpu") * lead.numel()
                last = self.conv.lstm(PackedSequence(rows, sizes))[1][0][-1]
            else:  # torch refuses an empty sequence, yet the weights need their zero gradients
                last = self.conv.lstm(rows.new_zeros(1, rows.size(1)))[1][0][:0]
        return plan.by_target(last.view(plan.sizes[0], *lead, last.size(1)).movedim(0, -2))


@contextlib.contextmanager
def _differentiable(lstm: torch.nn.Module, x: Tensor) -> Iterator[None]:
    """cuDNN has no backward pass for an LSTM in evaluation mode, so torch's own kernels run it."""
    cudnn = torch.backends.cudnn
    if not (x.is_cuda and cudnn.enabled and torch.is_grad_enabled()) or lstm.training:
        yield
        return
    cudnn.enabled = False  # `cudnn.flags` would also reset the other flags
    try:
        yield
    finally:
        cudnn.enabled = True


class LSTMSAGEConv(Layer):
    """The paper's LSTM aggregator.

    ``out[t] = lin_l(last state of lstm(x[s] for each edge s -> t)) + lin_r(x[t])``

    With `edge_dim`, the LSTM reads each ``x[s]`` joined with ``edge_attr[s -> t]``, and the
    layer holds four more numbers per edge for each of `lstm_channels`, in evaluation too.

    A target reads its own edges and no padding: in a random order while training, and in the order
    of `edge_index` in evaluation. The LSTM has a kernel on the CPU, and is a loop of torch
    operations on CUDA. The layer cannot be scripted, traced or exported.

    Args:
        in_channels: The input width, a pair for sources and targets, or -1 to take it from the
            first input.
        out_channels: The output width.
        lstm_channels: The width of the state; by default that of the sources. Training holds
            about six times that many numbers per edge.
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
        >>> from pyg_sage_ext import LSTMSAGEConv
        >>> x, edge_index = torch.randn(100, 16), torch.randint(100, (2, 500))
        >>> LSTMSAGEConv(16, 32, lstm_channels=8)(x, edge_index).shape
        torch.Size([100, 32])
    """

    _sage_fused = _FusedLSTM

    def __init__(
        self,
        in_channels: Channels,
        out_channels: int,
        *,
        lstm_channels: Optional[int] = None,
        normalize: bool = False,
        root_weight: bool = True,
        bias: bool = True,
        act: Activation = None,
        edge_dim: Optional[int] = None,
    ) -> None:
        super().__init__(aggr=None)
        if lstm_channels is not None and lstm_channels < 1:
            raise ValueError(f"lstm_channels must be at least 1, but is {lstm_channels}.")
        source = both_sides(in_channels)[0]
        width = source if lstm_channels is None else lstm_channels
        take_edges(self, edge_dim)
        if source < 1 or edge_dim == -1:
            self.lstm: Any = _LazyLSTM(width)
        else:
            self.lstm = torch.nn.LSTM(source + int(edge_dim or 0), width, batch_first=True)
        build_output(self, in_channels, width, out_channels, normalize, root_weight, bias, act)

    def _sage_aggregated(
        self,
        x: OptPairTensor,
        edge_index: Adj,
        size: Size,
        edge_weight: OptTensor,
        edge_attr: OptTensor,
    ) -> Tensor:
        if torch.jit.is_tracing() or is_exporting():
            raise NotImplementedError(_NOT_RECORDABLE)
        if is_matrix(edge_index):
            size = x[0].size(self.node_dim), fused(self).count_targets(x, edge_index, size)
            edge_index, edge_weight = to_edge_list(edge_index)
        return self._sage_propagated(x, edge_index, size, edge_weight, edge_attr)

    @torch.compiler.disable
    def aggregate(
        self,
        inputs: Tensor,
        index: Tensor,
        ptr: Optional[Tensor] = None,
        dim_size: Optional[int] = None,
    ) -> Tensor:
        """Each message becomes a source with one edge."""
        assert dim_size is not None
        inputs, count = inputs.movedim(self.node_dim, -2), index.size(0)
        sources = torch.arange(count, device=index.device)
        rowptr, col, _ = scatter.compress(sources, index, dim_size, torch.long, False, False)
        adjacency = Adjacency(rowptr, col, count)
        steps = _FusedLSTM(self)
        steps.joins = False  # the messages hold the edges' features already
        if steps.has_kernels():
            out = steps.reduce(steps.send(inputs, False), adjacency, None)
        else:
            out = steps.through_module(inputs, adjacency)
        return out.movedim(-2, self.node_dim)

    def __prepare_scriptable__(self) -> NoReturn:
        raise NotImplementedError(_NOT_RECORDABLE)


class _LazyLSTM(LazyModuleMixin, torch.nn.LSTM):
    """An LSTM that takes its widths from its first input, or from a state dict."""

    cls_to_become = torch.nn.LSTM  # type: ignore[assignment]

    def __init__(self, hidden_size: int) -> None:
        super().__init__(1, 1, batch_first=True)
        self.input_size, self.hidden_size = -1, hidden_size  # -1: as wide as the input
        for name in _WEIGHTS:
            setattr(self, name, torch.nn.UninitializedParameter())

    def reset_parameters(self) -> None:
        if not self.has_uninitialized_params():
            self._read_widths()
            super().reset_parameters()

    def flatten_parameters(self) -> None:
        """cuDNN cannot pack weights that have no shape."""

    def initialize_parameters(self, x: Tensor) -> None:  # type: ignore[override]
        if self.has_uninitialized_params():
            hidden = self.hidden_size if self.hidden_size > 0 else x.size(-1)
            for name, columns in zip(_WEIGHTS, ([x.size(-1)], [hidden], [], []), strict=True):
                getattr(self, name).materialize((4 * hidden, *columns))
            self.reset_parameters()
        self._read_widths()

    def _read_widths(self) -> None:
        self.input_size, self.hidden_size = (getattr(self, name).size(1) for name in _WEIGHTS[:2])

    def settle(self, x: Tensor) -> None:
        """Become a plain LSTM for inputs like `x`, without running."""
        self._infer_parameters(self, (x,))
