"""The launchers: those that every backend provides, and those that a backend may offer.

Launchers trust their arguments (`ops` checks them), never wait for the device, and change no
input unless they say so. An adjacency is in compressed rows: row ``t`` is a target, and
``col[rowptr[t]:rowptr[t + 1]]`` are its sources. ``rowptr`` is int64 and runs from 0 to
``len(col)``. ``col`` is int32 or int64, and edge positions share its dtype. Index and weight
vectors are contiguous; matrices may have any strides and any size, zero included. Weights are in
the order of ``col`` and have the `accumulator` dtype of the features.

For Triton alone, ``col`` may end in unused room beyond ``rowptr[-1]``, which names the last source.
"""

from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

NORM_FLOOR = 1e-12  # as torch.nn.functional.normalize


def accumulator(dtype: torch.dtype) -> torch.dtype:
    """The dtype in which sums of `dtype` values are formed."""
    return torch.float64 if dtype == torch.float64 else torch.float32


def index_dtype(*sizes: int) -> torch.dtype:
    """The narrowest dtype that can index all of `sizes`."""
    return torch.int32 if all(size < 2**31 for size in sizes) else torch.int64


class Transposed(NamedTuple):
    """The same edges grouped by source. Each group keeps the order of ``col``."""

    colptr: Tensor  # int64 [sources + 1]
    row: Tensor  # each edge's target
    position: Tensor  # each edge's place in ``col``


class Joined(NamedTuple):
    """The messages ``relu(h[col] + edge_attr @ matrix)``. The last two are contiguous and have the
    `accumulator` dtype of `h`, and `matrix` is not empty."""

    h: Tensor  # [sources, width]
    edge_attr: Tensor  # [edges, edge_dim], in the order of ``col``
    matrix: Tensor  # [edge_dim, width]


class LayerNorm(NamedTuple):
    """A layer normalisation over each row. Without an `eps`, only its weight and its bias."""

    weight: Tensor | None
    bias: Tensor | None
    eps: float | None


class KeyedTail(NamedTuple):
    """A `Tail` as the kernels take it: what follows the bias, with the key of its dropout."""

    norm: LayerNorm | None = None  # its vectors have any dtype with the rows' accumulator
    act: str | None = None  # "relu", "gelu" or "gelu_tanh"
    normalize: bool = False  # to an L2 norm of 1
    dropout: float = 0.0  # below 1
    # Below 2**63, and fixes the mask, which `scatter.kept` defines. A tensor holds one int64 on
    # the device and is read when the kernel runs, so that a CUDA graph can replay with new keys.
    key: int | Tensor = 0

    @property
    def is_empty(self) -> bool:
        return self.norm is None and not (self.act or self.normalize or self.dropout)


class Offers(NamedTuple):
    """Which of the optional launchers a backend has, and what its launches cost."""

    adoption: bool = False  # `adopt`
    edge_lists: bool = False  # `reduce_edges`
    winners: bool = False  # `spread_winners`
    lstm: bool = False  # `lstm_forward` and `lstm_backward`
    pieces: bool = False  # `piece_rows`
    pools: bool = False  # `pool_rows`, `spread_pooled` and `pooled_dots`
    self_edges: bool = False  # `with_self`
    host_rows: bool = False  # `gather_rows`
    small_tails: bool = True  # whether `finish` beats torch's operations on few rows too


class LSTMStates(NamedTuple):
    """What an LSTM's backward pass needs, with a row for each edge."""

    gates: Tensor  # after their activations, in torch's order
    cell: Tensor
    hidden: Tensor  # the state before the edge; the first step, which starts from 0, has no rows


class Backend(Protocol):
    offers: Offers

    def empty(self, shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
        """`torch.empty`, in the memory that is quickest to fill."""

    def survey(self, source: Tensor, target: Tensor) -> Tensor:
        """int64 [5]: least and greatest source, least and greatest target, 1 if unsorted by target.

        The indices are unchecked. There is at least one edge.
        """

    def compress(
        self,
        source: Tensor,
        target: Tensor,
        num_targets: int,
        dtype: torch.dtype,
        keep_order: bool,
        is_sorted: bool,
    ) -> tuple[Tensor, Tensor, Tensor | None]:
        """Stable sort by target: rowptr, col (a new tensor), and each edge's former place."""

    def transpose(self, rowptr: Tensor, col: Tensor, num_sources: int) -> Transposed: ...

    def prepend(self, rowptr: Tensor, col: Tensor, heads: Tensor) -> Tensor:
        """`col` with ``heads[t]`` (same dtype) put before the entries of each row ``t``."""

    def reduce_rows(
        self,
        x: Tensor,
        rowptr: Tensor,
        col: Tensor,
        weight: Tensor | None,
        reduce: str,
        dtype: torch.dtype,
        keep_winner: bool,
        longest: int | None = None,
    ) -> tuple[Tensor, Tensor | None]:
        """The sum, mean, max or min of each row's messages ``weight * x[col]``; 0 for none.

        The result has `dtype`, whose accumulator is that of `x`. `keep_winner` (max and min only)
        also gives each element's winning position in `col`: the first NaN, else the first best
        edge, and -1 in an empty row. `longest`, if it is known, bounds the length of every row.
        """

    def spread_rows(
        self,
        grad: Tensor,
        rowptr: Tensor,
        transposed: Transposed,
        weight: Tensor | None,
        mean: bool,
        winner: Tensor | None,
    ) -> Tensor:
        """The gradient of `reduce_rows` for `x`, in the dtype of `grad`."""

    def edge_dots(
        self,
        x: Tensor,
        grad: Tensor,
        rowptr: Tensor,
        col: Tensor,
        mean: bool,
        winner: Tensor | None,
    ) -> Tensor:
        """The gradient of `reduce_rows` for `weight`. `x` and `grad` share an accumulator."""

    def matmul(self, a: Tensor, b: Tensor, out: Tensor | None, adds: bool = True) -> Tensor:
        """``a @ b``. Given a contiguous `out`, it is added to that, or else written there."""

    def finish(
        self,
        h: Tensor,
        bias: Tensor | None,
        tail: KeyedTail,
        residual: Tensor | None = None,
        out: Tensor | None = None,
    ) -> None:
        """Write ``tail(h + bias) + residual`` to `out`, or else over `h`.

        `h` and `out` are contiguous. The dtypes may differ, but share an accumulator.
        """

    def finish_backward(
        self, grad: Tensor, h: Tensor, bias: Tensor | None, tail: KeyedTail
    ) -> tuple[Tensor, Tensor]:
        """The gradient for `h`, in its dtype, and those of the vectors, in the accumulator's.

        The vectors' are the rows of one matrix: the bias's and, with a norm, its weight's and its
        bias's. All that `finish` computed is computed again from `h` and `bias`. For dropout alone,
        the values of `h` are not read.
        """

    def column_moments(self, h: Tensor) -> tuple[Tensor, Tensor]:
        """Each column's mean and biased variance, in the accumulator's dtype. `h` has a row."""

    def column_products(
        self, x: Tensor, index: Tensor | None, pivot: Tensor
    ) -> tuple[Tensor, Tensor]:
        """``rows.sum(0)`` and ``rows.T @ rows`` in float64, for the `rows` ``x[index] - pivot``.

        The products have the precision of `pivot`, whose dtype is the accumulator of `x`.
        """

    # The optional launchers. See `Offers`.

    def adopt(
        self, rowptr: Tensor, col: Tensor, num_sources: int, target: Tensor | None
    ) -> tuple[Tensor, Tensor] | None:
        """Copies of a user's unchecked compressed rows, or None if they are no valid adjacency.

        Given each edge's `target`, they must also agree with that. `rowptr` is not empty.
        """

    def piece_rows(self, h: Tensor) -> int:
        """How many rows of the product `h` a layer's backward pass should take at a time."""

    def pool_rows(
        self,
        joined: Joined,
        rowptr: Tensor,
        col: Tensor,
        weight: Tensor | None,
        reduce: str,
        keep_winner: bool,
        longest: int | None = None,
    ) -> tuple[Tensor, Tensor | None]:
        """`reduce_rows` for the `joined` messages, in the dtype of their `h`."""

    def spread_pooled(
        self,
        grad: Tensor,
        joined: Joined,
        rowptr: Tensor,
        col: Tensor,
        transposed: Transposed,
        weight: Tensor | None,
        mean: bool,
        winner: Tensor | None,
    ) -> tuple[Tensor, Tensor]:
        """The gradients of `pool_rows` for `h` and for `matrix`."""

    def pooled_dots(
        self,
        grad: Tensor,
        joined: Joined,
        rowptr: Tensor,
        col: Tensor,
        weight: Tensor | None,
        mean: bool,
        winner: Tensor | None,
    ) -> tuple[Tensor, Tensor]:
        """The gradients of `pool_rows` for `edge_attr` and for `weight`, even if that is None."""

    def reduce_edges(
        self, x: Tensor, ends: Tensor, flipped: bool, num_targets: int, reduce: str, divisor: Any
    ) -> tuple[Tensor, Any] | None:
        """Reduce float32 or float64 rows over unchecked, unsorted edges; None if one is outside.

        `ends` is ``[2, edges]``, with the sources first unless `flipped`. With the result comes a
        NumPy array for its gradient: for a sum or mean each target's number of edges, and otherwise
        each element's winning source, which is ``len(x)`` in an empty row. Given such counts as
        `divisor`, a sum's messages are first divided by their source's.
        """

    def spread_winners(
        self,
        grad: Tensor,
        rowptr: Tensor,
        col: Tensor,
        num_sources: int,
        weight: Tensor | None,
        winner: Tensor,
    ) -> Tensor:
        """`spread_rows` for max and min, without being given the transpose."""

    def lstm_forward(
        self,
        projected: Tensor,
        col: Tensor,
        weight: Tensor | None,
        sizes: list[int],
        targets: Tensor,
        weight_hh: Tensor,
        bias: Tensor,
        keep: bool,
    ) -> tuple[Tensor, LSTMStates]:
        """Each target's last state, and states that are valid with `keep`.

        Step ``k`` reads the next ``sizes[k]`` of `col`, one for each of the first ``sizes[k]`` of
        `targets`. All numbers are float32, or all float64.
        """

    def lstm_backward(
        self,
        grad: Tensor,
        gates: Tensor,
        cell: Tensor,
        sizes: list[int],
        targets: Tensor,
        weight_hh: Tensor,
    ) -> None:
        """Overwrite `gates` with the gradient of each edge's gates before their activations."""

    def with_self(
        self,
        rowptr: Tensor,
        col: Tensor,
        heads: Tensor | None,
        through: Tensor | None,
        num_sources: int,
        apart: bool,
        dtype: torch.dtype,
    ) -> tuple[Tensor, Tensor]:
        """The new rowptr and col (of `dtype`) with ``heads[t]``, or ``t``, before each row ``t``.

        With `apart`, each head is a row of its own. With `through`, each entry ``s`` of `col`
        becomes ``through[s]``.
        """

    def gather_rows(self, out: Tensor, x: Tensor, rows: Tensor, count: Tensor | None) -> Tensor:
        """Write ``x[rows]`` to the contiguous `out` on the device, in its dtype, and return that.

        `x` may be in pinned host memory, and its columns are adjacent. With `count`, an int64 on
        the device, only that many rows are read, and the rest are 0.
        """
