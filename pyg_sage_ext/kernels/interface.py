"""The launchers that every backend provides.

Launchers trust their arguments (`ops` checks them), never wait for the device, and change no
input unless they say so. An adjacency is in compressed rows: row ``t`` is a target, and
``col[rowptr[t]:rowptr[t + 1]]`` are its sources. ``rowptr`` is int64 and runs from 0 to
``len(col)``. ``col`` is int32 or int64, and edge positions share its dtype. Index and weight
vectors are contiguous; matrices may have any strides and any size, zero included. Weights are in
the order of ``col`` and have the `accumulator` dtype of the features.
"""

from typing import NamedTuple, Protocol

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


class Epilogue(NamedTuple):
    """What follows the bias, in this order. `normalize` and `dropout` never come together."""

    relu: bool = False
    normalize: bool = False
    dropout: float = 0.0  # below 1
    key: int = 0  # below 2**63; fixes the mask, which `scatter.kept` defines


class Backend(Protocol):
    def survey(self, source: Tensor, target: Tensor) -> Tensor:
        """int64 [5]: least and greatest source, least and greatest target, 1 if unsorted by target.

        The one launcher that sees unchecked indices. There is at least one edge.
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
    ) -> tuple[Tensor, Tensor | None]:
        """The sum, mean, max or min of each row's messages ``weight * x[col]``; 0 for none.

        The result has `dtype`, whose accumulator is that of `x`. `keep_winner` (max and min only)
        also gives each element's winning position in `col`: the first NaN, else the first best
        edge, and -1 in an empty row.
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

    def matmul(self, a: Tensor, b: Tensor, add_to: Tensor | None) -> Tensor:
        """``a @ b``, added in place to the contiguous `add_to` where that is given."""

    def finish(self, h: Tensor, bias: Tensor | None, epilogue: Epilogue) -> Tensor | None:
        """Apply bias (of the dtype of `h`) and epilogue in place to the contiguous `h`.

        With `normalize`, returns each row's norm before the floor, in the accumulator dtype.
        """

    def finish_backward(
        self, grad: Tensor, out: Tensor | None, norm: Tensor | None, epilogue: Epilogue
    ) -> tuple[Tensor, Tensor]:
        """Gradients for `h` and the bias, in the dtype of `grad`.

        `out` is what `finish` left in `h`; it is given with `relu` or `normalize`.
        """
