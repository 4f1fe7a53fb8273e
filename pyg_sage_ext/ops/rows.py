"""The features of a batch's nodes, gathered only as far as somebody reads them."""

import torch
from torch import Tensor

from pyg_sage_ext.ops.features import is_sparse, take_rows


class Rows:
    """``matrix[index]``, or all of `matrix`. A layer can read it in place, without the copy."""

    def __init__(
        self, matrix: Tensor, index: Tensor | None = None, dtype: torch.dtype | None = None
    ) -> None:
        self.matrix, self.index = matrix, index
        self.dtype = (
            dtype or matrix.dtype
        )  # of gathered rows, which may be wider than they are stored
        self.count = (matrix if index is None else index).size(0)
        self._known: list[Tensor] = [matrix] if index is None else []

    @property
    def learns(self) -> bool:
        return self.matrix.requires_grad and torch.is_grad_enabled()

    def first(self, count: int) -> Tensor:
        """The first `count` rows, and the same tensor each time that they are asked for."""
        # From the shortest prefix that holds them: a slice's gradient is as large as its origin.
        origin = None
        for known in self._known:
            if (
                known is not self.matrix
                and known.is_inference() > torch.is_inference_mode_enabled()
            ):
                continue  # autograd could not save it
            if known.size(0) >= count and (origin is None or known.size(0) < origin.size(0)):
                origin = known
        if origin is not None and origin.size(0) == count:
            return origin
        if origin is None:
            assert self.index is not None
            rows = take_rows(self.matrix, self.index[:count]).to(self.dtype)
        else:
            rows = take_rows(origin, slice(count))
        self.offer(rows)
        return rows

    def has_copies(self) -> bool:
        """Whether some rows of `matrix`, which are all its own, are also remembered elsewhere."""
        return self.index is None and len(self._known) > 1

    def offer(self, rows: Tensor) -> None:
        """Remember a copy of the first rows that a layer has made anyway."""
        is_like = rows.dtype == self.dtype and is_sparse(rows) == is_sparse(self.matrix)
        if is_like and self.learns == self.matrix.requires_grad:  # else it has no gradient
            self._known.append(rows)
