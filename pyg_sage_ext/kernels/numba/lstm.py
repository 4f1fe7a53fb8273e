"""An LSTM over packed sequences: per step, one matrix product and one pass over its result.

Step ``k`` reads the next ``sizes[k]`` edges, one for each of the first ``sizes[k]`` targets. Gates
are in torch's order. All numbers are float32, or all float64.
"""

from typing import Any

import numpy as np
from torch import Tensor

from pyg_sage_ext.kernels.interface import LSTMStates
from pyg_sage_ext.kernels.numba.activations import sigmoid, tanh
from pyg_sage_ext.kernels.numba.jit import inline
from pyg_sage_ext.kernels.numba.memory import array, empty, optional
from pyg_sage_ext.kernels.numba.products import matmul
from pyg_sage_ext.kernels.numba.simd import (
    filled,
    lane_count,
    lanes_for,
    load,
    prefetch,
    store,
)
from pyg_sage_ext.kernels.numba.threads import share, threaded


@inline
def _four(gates: Any, row: int, start: int, lanes: Any) -> tuple[Any, Any, Any, Any]:
    return (
        load(gates, row, start, lanes),
        load(gates, row + 1, start, lanes),
        load(gates, row + 2, start, lanes),
        load(gates, row + 3, start, lanes),
    )


@threaded
def _step(
    part: int,
    parts: int,
    projected: Any,
    col: Any,
    weight: Any,
    bias: Any,
    targets: Any,
    states: Any,
    out: Any,
    counts: tuple[int, int, int],
    places: tuple[int, int, int],
    lanes: Any,
) -> None:
    """One step, whose first `edge` is that of the first target. `going_on` targets have another.

    `gates` has four rows to an edge, which after the first step hold the hidden state's product.
    `places` are the rows of the states at which the earlier cells, this step and the next begin.
    """
    (gates, cell, hidden), (edge, size, going_on), (before, now, after) = states, counts, places
    one = filled(cell, lanes, 1)
    first, last = share(size, part, parts)
    for rank in range(first, last):
        row, source = 4 * (now + rank), 4 * col[edge + rank]
        ahead = 4 * col[min(edge + rank + 2, len(col) - 1)]
        for gate in range(4):
            for start in range(0, cell.shape[1], lane_count(lanes)):
                prefetch(projected, (ahead + gate, start))
                total = load(projected, source + gate, start, lanes)
                if weight is not None:
                    total = total * weight[edge + rank]
                total = total + load(bias, gate, start, lanes)
                if edge > 0:
                    total = total + load(gates, row + gate, start, lanes)
                store(gates, row + gate, start, tanh(total) if gate == 2 else sigmoid(total, one))
        for start in range(0, cell.shape[1], lane_count(lanes)):
            admit, keep, candidate, show = _four(gates, row, start, lanes)
            earlier = load(cell, before + rank, start, lanes) if edge > 0 else one * 0
            state = keep * earlier + admit * candidate
            store(cell, now + rank, start, state)
            state = show * tanh(state)
            if rank < going_on:
                store(hidden, after + rank, start, state)
            else:
                store(out, targets[rank], start, state)


def _by_gate(tensor: Tensor, width: int) -> np.ndarray:
    """A row for each gate, so that a vector never reaches from one gate into the next."""
    return array(tensor.contiguous()).reshape(-1, width)


def lstm_forward(
    projected: Tensor,
    col: Tensor,
    weight: Tensor | None,
    sizes: list[int],
    targets: Tensor,
    weight_hh: Tensor,
    bias: Tensor,
    keep: bool,
) -> tuple[Tensor, LSTMStates]:
    """Each target's last state. Unless the states are kept, all steps share their rows."""
    width, dtype = weight_hh.size(1), projected.dtype
    count, later = (len(col), len(col) - sizes[0]) if keep else (sizes[0], sizes[0])
    shapes = ((count, 4 * width), (count, width), (later, width))
    states = LSTMStates(*(empty(shape, dtype) for shape in shapes))
    out = empty((len(targets), width), dtype).zero_()
    inputs = (_by_gate(projected, width), array(col), optional(weight), _by_gate(bias, width))
    fixed = (*inputs, array(targets), tuple(_by_gate(part, width) for part in states), array(out))
    factor, lanes = weight_hh.t().contiguous(), lanes_for(1, dtype.itemsize)
    edge = before = after = 0
    for size, going_on in zip(sizes, [*sizes[1:], 0], strict=True):
        now = edge if keep else 0
        if edge > 0:
            matmul(
                states.hidden[after : after + size], factor, states.gates[now : now + size], False
            )
        after = now + size - sizes[0] if keep else 0
        _step(4 * size * width, *fixed, (edge, size, going_on), (before, now, after), lanes)
        edge, before = edge + size, now
    return out, states


@threaded
def _step_back(
    part: int,
    parts: int,
    grad: Any,
    targets: Any,
    gates: Any,
    cell: Any,
    grads: Any,
    counts: tuple[int, int, int],
    before: int,
    lanes: Any,
) -> None:
    """`grad_hidden` and `grad_cell` have a row for each target, and come from the next step."""
    (grad_cell, grad_hidden), (edge, size, going_on) = grads, counts
    one = filled(cell, lanes, 1)
    first, last = share(size, part, parts)
    for rank in range(first, last):
        row = 4 * (edge + rank)
        for start in range(0, cell.shape[1], lane_count(lanes)):
            if rank < going_on:
                by_hidden = load(grad_hidden, rank, start, lanes)
                by_cell = load(grad_cell, rank, start, lanes)
            else:
                by_hidden, by_cell = load(grad, targets[rank], start, lanes), one * 0
            admit, keep, candidate, show = _four(gates, row, start, lanes)
            earlier = load(cell, before + rank, start, lanes) if edge > 0 else one * 0
            shown = tanh(load(cell, edge + rank, start, lanes))
            by_cell = by_cell + by_hidden * show * (one - shown * shown)
            store(gates, row, start, by_cell * candidate * admit * (one - admit))
            store(gates, row + 1, start, by_cell * earlier * keep * (one - keep))
            store(gates, row + 2, start, by_cell * admit * (one - candidate * candidate))
            store(gates, row + 3, start, by_hidden * shown * show * (one - show))
            store(grad_cell, rank, start, by_cell * keep)


def lstm_backward(
    grad: Tensor, gates: Tensor, cell: Tensor, sizes: list[int], targets: Tensor, weight_hh: Tensor
) -> None:
    width, dtype = weight_hh.size(1), grad.dtype
    grad_cell, grad_hidden = (empty((sizes[0], width), dtype) for _ in range(2))
    grads = (array(grad_cell), array(grad_hidden))
    fixed = (_by_gate(grad, width), array(targets), _by_gate(gates, width), array(cell))
    edge, going_on, lanes = len(gates), 0, lanes_for(1, dtype.itemsize)
    for size, earlier in zip(sizes[::-1], [*sizes[-2::-1], 0], strict=True):
        edge -= size
        _step_back(4 * size * width, *fixed, grads, (edge, size, going_on), edge - earlier, lanes)
        if edge > 0:
            matmul(gates[edge : edge + size], weight_hh, grad_hidden[:size], False)
        going_on = size
