"""Multi-label targets with many classes, held in memory that follows the labels given.

They are a CSR matrix of ones. A row without labels would be -1 throughout, so a row that holds a
-1 anywhere stands for that. The functions here also take targets that are dense.
"""

import numpy as np
import scipy.sparse
import torch
from torch import Tensor

from pyg_sage_ext.ops.features import csr, is_sparse, take_rows

_DENSE_CELLS = 1 << 22
_CELLS_PER_ENTRY = 32  # Up to this, the dense form is not much larger.


def from_pairs(rows: np.ndarray, classes: np.ndarray, known: np.ndarray, width: int) -> Tensor:
    """Targets that are 1 at each of `rows` and `classes`, and missing in rows not `known`. They
    are dense unless that would waste much memory."""
    missing = np.flatnonzero(~known)
    cells = np.append(rows, missing), np.append(classes, np.zeros_like(missing))
    found = scipy.sparse.csr_array((np.ones(len(cells[0]), bool), cells), (len(known), width))
    values = np.where(known, 1, -1).repeat(np.diff(found.indptr))
    pointers, columns = (torch.from_numpy(each).long() for each in (found.indptr, found.indices))
    y = csr(pointers, columns, torch.from_numpy(values).long(), found.shape)
    is_small = y.shape.numel() <= max(_DENSE_CELLS, _CELLS_PER_ENTRY * len(values))
    return dense(y) if is_small else y


def known(y: Tensor) -> Tensor:
    """Mask of the rows of the sparse `y` that have labels."""
    owners = torch.repeat_interleave(y.crow_indices().diff()).long()
    return torch.ones(len(y), dtype=torch.bool).index_fill_(0, owners[y.values() < 0], False)


def take(y: Tensor, rows: Tensor) -> Tensor:
    """``y[rows]``, in the layout of `y`."""
    if not is_sparse(y):
        return y[rows]
    return take_rows(y, rows.nonzero().view(-1) if rows.dtype == torch.bool else rows)


def dense(y: Tensor) -> Tensor:
    return y.to_dense().masked_fill_(~known(y)[:, None], -1) if is_sparse(y) else y


def ones(y: Tensor) -> scipy.sparse.csr_array:
    """Where `y` is 1."""
    if not is_sparse(y):
        return scipy.sparse.csr_array(y.numpy() == 1)
    parts = y.values() == 1, y.col_indices(), y.crow_indices()
    return scipy.sparse.csr_array(tuple(part.numpy() for part in parts), y.shape)


def counts(y: Tensor) -> tuple[Tensor, Tensor]:
    """For each class, how many rows have it, and how many say whether they do. A sparse `y` must
    have no row without labels."""
    if not is_sparse(y):
        return (y == 1).sum(0), (y >= 0).sum(0)
    having = torch.from_numpy(ones(y).sum(0))
    return having, torch.full_like(having, len(y))
