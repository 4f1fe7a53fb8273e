"""An LSTM over packed sequences: per step, one matrix product and one pass over its result.

Step ``k`` reads the next ``sizes[k]`` edges, one for each of the first ``sizes[k]`` targets. Gates
are in torch's order. All numbers are float32, or all float64.
"""

import math
from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic
from torch import Tensor

from pyg_sage_ext.kernels.numba.jit import inline
from pyg_sage_ext.kernels.numba.memory import array, empty, optional
from pyg_sage_ext.kernels.numba.products import multiply
from pyg_sage_ext.kernels.numba.simd import (
    filled,
    lane_count,
    lanes_for,
    load,
    prefetch,
    select,
    store,
)
from pyg_sage_ext.kernels.numba.threads import share, threaded

_SATURATED = 40  # beyond this, sigmoid and tanh are constant to float64's precision
_LN2_HIGH, _LN2_LOW = 355 / 512, -2.121944400546905827679e-4  # products with the first are exact
# Bits in all, bits of the fraction, the exponent's bias, and the Taylor terms for that precision.
_FORMATS = {types.float32: (32, 23, 127, 7), types.float64: (64, 52, 1023, 13)}


@intrinsic
def _expm1(typing: Any, x: Any) -> Any:
    """``exp(x) - 1`` for ``|x| <= 80``. LLVM's own would call the C library once per lane."""
    bits, fraction, bias, terms = _FORMATS[x.dtype]

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        floats, words = values[0].type, ir.VectorType(ir.IntType(bits), x.lanes)

        def number(value: float) -> Any:
            return floats([value] * x.lanes)

        def madd(a: Any, b: Any, c: Any) -> Any:
            return builder.fadd(builder.fmul(a, b, flags=["contract"]), c, flags=["contract"])

        # x = n ln 2 + rest. Adding `magic` rounds to n, and leaves its biased form in the low bits.
        magic = number(1.5 * 2**fraction + bias)
        shifted = madd(values[0], number(1 / math.log(2)), magic)
        power = builder.shl(builder.bitcast(shifted, words), words([fraction] * x.lanes))
        n, power = builder.fsub(shifted, magic), builder.bitcast(power, floats)
        rest = madd(n, number(-_LN2_LOW), madd(n, number(-_LN2_HIGH), values[0]))
        series = number(1 / math.factorial(terms))
        for term in range(terms - 1, 0, -1):
            series = madd(series, rest, number(1 / math.factorial(term)))
        return madd(builder.fmul(series, rest), power, builder.fsub(power, number(1.0)))

    return x(x), generate


@inline
def _clamped(x: Any) -> Any:
    return select(x >= _SATURATED, _SATURATED, select(x <= -_SATURATED, -_SATURATED, x))


@inline
def _sigmoid(x: Any, one: Any) -> Any:
    return one / (_expm1(_clamped(x) * -1) + 2)


@inline
def _tanh(x: Any) -> Any:
    grown = _expm1(_clamped(x) * 2)
    return grown / (grown + 2)


@inline
def _four(gates: Any, row: int, start: int, lanes: Any) -> tuple[Any, Any, Any, Any]:
    return (
        load(gates, row, start, lanes),
        load(gates, row + 1, start, lanes),
        load(gates, row + 2, start, lanes),
        load(gates, row + 3, start, lanes),
    )


class Trace(NamedTuple):
    """What backward needs, with a row for each edge."""

    gates: Tensor  # after their activations
    cell: Tensor
    hidden: Tensor  # the state before the edge; the first step, which starts from 0, has no rows


@threaded
def _step(
    part: int,
    parts: int,
    projected: Any,
    col: Any,
    weight: Any,
    bias: Any,
    targets: Any,
    trace: Any,
    out: Any,
    counts: tuple[int, int, int],
    places: tuple[int, int, int],
    lanes: Any,
) -> None:
    """One step, whose first `edge` is that of the first target. `going_on` targets have another.

    `gates` has four rows to an edge, which after the first step hold the hidden state's product.
    `places` are the rows of the trace at which the earlier cells, this step and the next begin.
    """
    (gates, cell, hidden), (edge, size, going_on), (before, now, after) = trace, counts, places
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
                store(gates, row + gate, start, _tanh(total) if gate == 2 else _sigmoid(total, one))
        for start in range(0, cell.shape[1], lane_count(lanes)):
            admit, keep, candidate, show = _four(gates, row, start, lanes)
            earlier = load(cell, before + rank, start, lanes) if edge > 0 else one * 0
            state = keep * earlier + admit * candidate
            store(cell, now + rank, start, state)
            state = show * _tanh(state)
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
) -> tuple[Tensor, Trace]:
    """Each target's last state. Unless the trace is to be kept, all steps share its rows."""
    width, dtype = weight_hh.size(1), projected.dtype
    count, later = (len(col), len(col) - sizes[0]) if keep else (sizes[0], sizes[0])
    shapes = ((count, 4 * width), (count, width), (later, width))
    trace = Trace(*(empty(shape, dtype) for shape in shapes))
    out = empty((len(targets), width), dtype).zero_()
    inputs = (_by_gate(projected, width), array(col), optional(weight), _by_gate(bias, width))
    fixed = (*inputs, array(targets), tuple(_by_gate(part, width) for part in trace), array(out))
    factor, lanes = weight_hh.t().contiguous(), lanes_for(1, dtype.itemsize)
    edge = before = after = 0
    for size, going_on in zip(sizes, [*sizes[1:], 0], strict=True):
        now = edge if keep else 0
        if edge > 0:
            multiply(trace.hidden[after : after + size], factor, trace.gates[now : now + size])
        after = now + size - sizes[0] if keep else 0
        _step(4 * size * width, *fixed, (edge, size, going_on), (before, now, after), lanes)
        edge, before = edge + size, now
    return out, trace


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
            shown = _tanh(load(cell, edge + rank, start, lanes))
            by_cell = by_cell + by_hidden * show * (one - shown * shown)
            store(gates, row, start, by_cell * candidate * admit * (one - admit))
            store(gates, row + 1, start, by_cell * earlier * keep * (one - keep))
            store(gates, row + 2, start, by_cell * admit * (one - candidate * candidate))
            store(gates, row + 3, start, by_hidden * shown * show * (one - show))
            store(grad_cell, rank, start, by_cell * keep)


def lstm_backward(
    grad: Tensor, gates: Tensor, cell: Tensor, sizes: list[int], targets: Tensor, weight_hh: Tensor
) -> None:
    """Overwrite `gates` with the gradient of each edge's gates before their activations."""
    width, dtype = weight_hh.size(1), grad.dtype
    grad_cell, grad_hidden = (empty((sizes[0], width), dtype) for _ in range(2))
    grads = (array(grad_cell), array(grad_hidden))
    fixed = (_by_gate(grad, width), array(targets), _by_gate(gates, width), array(cell))
    edge, going_on, lanes = len(gates), 0, lanes_for(1, dtype.itemsize)
    for size, earlier in zip(sizes[::-1], [*sizes[-2::-1], 0], strict=True):
        edge -= size
        _step_back(4 * size * width, *fixed, grads, (edge, size, going_on), edge - earlier, lanes)
        if edge > 0:
            multiply(gates[edge : edge + size], weight_hh, grad_hidden[:size])
        going_on = size
