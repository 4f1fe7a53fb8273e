"""The one scaler of matrices: whether their columns need it, and by how much."""

from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from pyg_sage_ext.graph.features import Features
from pyg_sage_ext.graph.randomness import at_most

_MOST_ROWS = 100_000
_LARGEST = 3.0  # a column's root mean square
_ROW_RANGE = 8.0  # The least range of a column is this over their number, and at most 1.
_SMALLEST_SHARE = 0.02  # of the widest column's range
# The squared length of the mean row. A step moves all outputs alike in proportion to it, and a
# model then spends hundreds of steps on undoing that.
_LARGEST_MEAN = 16.0
_LOSES_DIGITS = (torch.float64, torch.int64, torch.int32)  # as float32


class Scaling(NamedTuple):
    """A model reads ``(x - offset - mean) / scale``. The offset is taken off in the type of `x`,
    where float32 would round the differences away."""

    mean: Tensor
    scale: Tensor
    offset: Tensor | None


def scaling(
    features: Features, nodes: Tensor, always: bool, centre: bool = False
) -> Scaling | None:
    """How to bring each column to unit size, judged by `nodes`.

    With `always`, columns get mean 0 and variance 1. Otherwise a matrix in which every column is
    near unit size is left alone, so that it is read in place, and a column of mostly zeros keeps
    them, since its variance would blow up a rare word. With `centre`, dense rows that
    share a large mean lose it all the same. Sparse columns are never centred.
    """
    nodes, x = at_most(nodes, _MOST_ROWS, key=0), features.x
    first = torch.zeros(features.width) if features.sparse else features.stored(nodes[:1])[0].cpu()
    first = first.double() if first.is_floating_point() else first.long()
    # Summing about the first row keeps the variance of a column like 1e9 +- 1 from cancelling.
    shift, variance, extent, filled = _statistics(features, nodes, first)
    mean = first + shift
    squares = variance + mean.square()
    if not (always or _far_from_unit_size(squares.sqrt(), extent)):
        mean = mean * (extent > 0)  # A constant column tells which nodes have neighbours.
        is_off = centre and mean.square().sum() > _LARGEST_MEAN
        return Scaling(mean.float(), torch.ones(len(mean)), None) if is_off else None
    scale = variance.sqrt()
    if not always:
        plain = (filled < 0.5) | features.sparse
        mean, scale = mean * ~plain, torch.where(plain, (squares / filled).sqrt(), scale)
    scale = torch.where(scale.float() > 0, scale, 1)
    lossy = (mean.abs() > 1000 * scale) & (x.dtype in _LOSES_DIGITS)
    offset = first * lossy if lossy.any() else None
    return Scaling(torch.where(lossy, shift, mean).float(), scale.float(), offset)


def _far_from_unit_size(size: Tensor, extent: Tensor) -> bool:
    """The columns of an embedding or a bag of words are small on purpose: the more there are, the
    smaller they may be."""
    least = max(min(_ROW_RANGE / len(extent), 1), _SMALLEST_SHARE * float(extent.max()))
    return bool((size > _LARGEST).any() or ((extent > 0) & (extent < least)).any())


def _statistics(features: Features, nodes: Tensor, origin: Tensor) -> tuple[Tensor, ...]:
    """Each column's mean and variance about `origin`, its range, and its share of cells that are
    not zero. A sparse column counts as centred, and the origin is among the values."""
    total, squares, low, high, filled = torch.zeros(5, features.width, dtype=torch.float64)
    shifted = (
        features if features.sparse else replace(features, offset=origin.to(features.x.device))
    )
    for _, rows in shifted.chunks(nodes):
        if features.sparse:
            columns, values = rows.col_indices().long(), rows.values().double()
            squares.index_add_(0, columns, values.square())
            filled.index_add_(0, columns, (values != 0).double())
            low.scatter_reduce_(0, columns, values, "amin")
            high.scatter_reduce_(0, columns, values, "amax")
        else:
            filled += (rows != -origin.float()).sum(0)
            low, high = low.minimum(rows.amin(0)), high.maximum(rows.amax(0))
            rows = rows.double()
            total += rows.sum(0)
            squares += rows.square_().sum(0)
    mean = total / len(nodes)
    variance = (squares / len(nodes) - mean.square()).clamp(min=0)
    return mean, variance, high - low, filled / len(nodes)
