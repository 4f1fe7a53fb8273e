"""Converting LLVM vectors between float32 and the two 16-bit floats, which Numba lacks."""

from typing import Any

from llvmlite import ir
from numba import types

from pyg_sage_ext.kernels.numba.jit import HAS_FLOAT16

BFLOAT16, FLOAT16 = types.int16, types.uint16  # as `memory.array` presents them
_I32 = ir.IntType(32)


def widen(builder: Any, raw: Any, dtype: Any) -> Any:
    lanes = raw.type.count
    floats = ir.VectorType(ir.FloatType(), lanes)
    if dtype == FLOAT16 and not HAS_FLOAT16:
        return _widen_in_software(builder, raw)
    if dtype == FLOAT16:
        return builder.fpext(builder.bitcast(raw, ir.VectorType(ir.HalfType(), lanes)), floats)
    if dtype == BFLOAT16:
        words = ir.VectorType(_I32, lanes)
        return builder.bitcast(builder.shl(builder.zext(raw, words), words([16] * lanes)), floats)
    return raw


def narrow(builder: Any, value: Any, dtype: Any) -> Any:
    lanes = value.type.count
    halves, words = ir.VectorType(ir.IntType(16), lanes), ir.VectorType(_I32, lanes)
    if dtype == FLOAT16 and not HAS_FLOAT16:
        return _narrow_in_software(builder, value)
    if dtype == FLOAT16:
        return builder.bitcast(builder.fptrunc(value, ir.VectorType(ir.HalfType(), lanes)), halves)
    if dtype == BFLOAT16:  # round to nearest even, and keep NaN from carrying into infinity
        bits, shift = builder.bitcast(value, words), words([16] * lanes)
        odd = builder.and_(builder.lshr(bits, shift), words([1] * lanes))
        bits = builder.lshr(builder.add(builder.add(bits, words([0x7FFF] * lanes)), odd), shift)
        is_nan = builder.fcmp_unordered("uno", value, value)
        return builder.trunc(builder.select(is_nan, words([0x7FC0] * lanes), bits), halves)
    return value


def _widen_in_software(builder: Any, raw: Any) -> Any:
    """float16 to float32. LLVM would call a library function that Numba does not link."""
    lanes = raw.type.count
    floats, words = ir.VectorType(ir.FloatType(), lanes), ir.VectorType(_I32, lanes)

    def word(value: int) -> Any:
        return words([value] * lanes)

    bits = builder.zext(raw, words)
    size = builder.and_(bits, word(0x7FFF))
    is_finite = builder.icmp_unsigned("<", size, word(0x7C00))
    exponent = builder.select(is_finite, word(112 << 23), word(224 << 23))
    normal = builder.add(builder.shl(size, word(13)), exponent)
    tiny = builder.fmul(builder.sitofp(size, floats), floats([2.0**-24] * lanes))
    is_tiny = builder.icmp_unsigned("<", size, word(0x400))
    wide = builder.select(is_tiny, builder.bitcast(tiny, words), normal)
    sign = builder.shl(builder.xor(bits, size), word(16))
    return builder.bitcast(builder.or_(wide, sign), floats)


def _narrow_in_software(builder: Any, value: Any) -> Any:
    """float32 to float16, rounded to nearest even."""
    lanes, floats = value.type.count, value.type
    words = ir.VectorType(_I32, lanes)

    def word(value: int) -> Any:
        return words([value] * lanes)

    bits = builder.bitcast(value, words)
    size = builder.and_(bits, word(0x7FFFFFFF))
    odd = builder.and_(builder.lshr(size, word(13)), word(1))
    half = builder.lshr(builder.add(builder.sub(size, word((112 << 23) - 0xFFF)), odd), word(13))
    # In a sum with 0.5 the last place is 2**-24, as in a subnormal float16.
    tiny = builder.fadd(builder.bitcast(size, floats), floats([0.5] * lanes))
    tiny = builder.sub(builder.bitcast(tiny, words), word(126 << 23))
    for relation, bound, other in (
        ("<", 113 << 23, tiny),
        (">=", 143 << 23, word(0x7C00)),  # infinity
        (">", 255 << 23, word(0x7E00)),  # NaN
    ):
        half = builder.select(builder.icmp_unsigned(relation, size, word(bound)), other, half)
    signed = builder.or_(half, builder.lshr(builder.xor(bits, size), word(16)))
    return builder.trunc(signed, ir.VectorType(ir.IntType(16), lanes))
