"""Smooth activations on whole vectors."""

import math
from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic, overload

from pyg_sage_ext.kernels.numba.jit import inline
from pyg_sage_ext.kernels.numba.simd import select
from pyg_sage_ext.kernels.scatter import GELU_CUBIC, GELU_LINEAR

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
def sigmoid(x: Any, one: Any) -> Any:
    return one / (_expm1(_clamped(x) * -1) + 2)


@inline
def tanh(x: Any) -> Any:
    grown = _expm1(_clamped(x) * 2)
    return grown / (grown + 2)


@intrinsic
def _erf_by_lane(typing: Any, x: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        erf, out = context.get_function(math.erf, x.dtype(x.dtype)), values[0]
        for lane in map(ir.IntType(32), range(x.lanes)):
            out = builder.insert_element(
                out, erf(builder, [builder.extract_element(out, lane)]), lane
            )
        return out

    return x(x), generate


def _erf(x: Any, bell: Any, one: Any) -> Any:
    """The error function, given ``bell = exp(-x * x)``."""


@overload(_erf, jit_options={"forceinline": True})
def _(x, bell, one):  # type: ignore[no-untyped-def]
    if x.dtype == types.float64:
        return lambda x, bell, one: _erf_by_lane(x)

    def approximate(x, bell, one):  # type: ignore[no-untyped-def]
        # Abramowitz and Stegun's formula 7.1.26, which is off by at most 1.5e-7.
        sign = select(x >= 0, one, -1)
        t = one / (x * sign * 0.3275911 + 1)
        series = ((t * 1.061405429 - 1.453152027) * t + 1.421413741) * t - 0.284496736
        return (one - (series * t + 0.254829592) * t * bell) * sign

    return approximate


@inline
def gelu(x: Any, approximate: bool, one: Any) -> tuple[Any, Any]:
    """GELU and its slope."""
    if approximate:
        gate = tanh(x * (x * x * (GELU_CUBIC / 2) + GELU_LINEAR / 2)) * 0.5 + 0.5
        density = gate * (one - gate) * (x * x * (3 * GELU_CUBIC) + GELU_LINEAR)
    else:
        bell = _expm1(_clamped(x * x * -0.5)) + 1
        gate = _erf(x * math.sqrt(0.5), bell, one) * 0.5 + 0.5
        density = bell * math.sqrt(0.5 / math.pi)
    return x * gate, gate + x * density
