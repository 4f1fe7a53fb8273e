"""Explicit vectors for Numba kernels.

Numba's own vectoriser keeps a row's running sum in memory. A `Vector` is an LLVM vector, which
the compiler splits into the registers that the processor has, so sums stay in registers. Each
lane is computed alone: results do not depend on the number of lanes. Operators work lane by lane,
and a scalar on the right is broadcast.
"""

import functools
import operator
from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, models, overload, register_model

from pyg_sage_ext.kernels.numba.halves import BFLOAT16, FLOAT16, narrow, widen
from pyg_sage_ext.kernels.numba.jit import HAS_AVX512

_I32 = ir.IntType(32)


@functools.cache
def lanes_for(width: int, element_size: int, registers: int = 8) -> np.ndarray:
    """The argument that tells a kernel how many lanes to use on rows of this width.

    They fill one cache line or up to that many `registers`. Masks are slow, so a row that is
    longer than a cache line must fill them all.
    """
    size = max(element_size, 4)
    choices = [64 * count if HAS_AVX512 else 32 * count for count in (4, registers)]
    return lanes_of(max(room for room in (64, *choices) if room <= max(width * size, 64)) // size)


def lanes_of(count: int) -> np.ndarray:
    # A record's size is part of its type, so each lane count compiles separately.
    return np.zeros(1, [("lanes", np.uint8, count)])


class Vector(types.Type):
    def __init__(self, dtype: Any, lanes: int) -> None:
        self.dtype, self.lanes = dtype, lanes
        super().__init__(f"Vector({dtype} x {lanes})")


@register_model(Vector)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, vector: Vector) -> None:
        element = manager.lookup(vector.dtype).get_value_type()
        super().__init__(manager, vector, ir.VectorType(element, vector.lanes))


def _vector_of(array: Any, lanes: Any) -> Vector:
    half = array.dtype in (BFLOAT16, FLOAT16)
    count = lanes.lanes if isinstance(lanes, Vector) else lanes.dtype.size
    return Vector(types.float32 if half else array.dtype, count)


def _broadcast(builder: Any, scalar: Any, lanes: int) -> Any:
    one = builder.insert_element(ir.VectorType(scalar.type, lanes)(ir.Undefined), scalar, _I32(0))
    return builder.shuffle_vector(one, one, ir.VectorType(_I32, lanes)(None))


def _as_vector(context: Any, builder: Any, value: Any, kind: Any, vector: Vector) -> Any:
    if isinstance(kind, Vector):
        return value
    return _broadcast(builder, context.cast(builder, value, kind, vector.dtype), vector.lanes)


def _llvm(builder: Any, name: str, vector: Any, result: Any, *values: Any) -> Any:
    element = vector.element
    suffix = f"i{element.width}" if isinstance(element, ir.IntType) else element.intrinsic_name
    kind = ir.FunctionType(result, [value.type for value in values])
    name = f"llvm.{name.format(f'v{vector.count}{suffix}')}"
    return builder.call(cgutils.get_or_insert_function(builder.module, kind, name), values)


def _address(context: Any, builder: Any, kind: Any, value: Any, indices: Any, check: bool) -> Any:
    array = context.make_array(kind)(context, builder, value)
    pointer = cgutils.get_item_pointer(
        context, builder, kind, array, indices, boundscheck=check and context.enable_boundscheck
    )
    return array, pointer


def _span(context: Any, builder: Any, kind: Any, values: Any, lanes: int) -> tuple[Any, ...]:
    """Pointer to ``matrix[row, start]``, whether the row fills all lanes, and which it fills."""
    array, pointer = _address(context, builder, kind, values[0], values[1:3], check=True)
    left = builder.sub(builder.extract_value(array.shape, 1), values[2])
    places = ir.VectorType(_I32, lanes)(list(range(lanes)))
    mask = builder.icmp_signed("<", places, _broadcast(builder, builder.trunc(left, _I32), lanes))
    raw = ir.VectorType(context.get_data_type(kind.dtype), lanes)
    whole = builder.icmp_signed(">=", left, left.type(lanes))
    return builder.bitcast(pointer, raw.as_pointer()), raw, whole, mask


@intrinsic
def load(typing: Any, matrix: Any, row: Any, start: Any, lanes: Any) -> Any:
    """A row's elements from `start` on, as float32 if they are 16-bit; 0 past the row's end."""
    vector = _vector_of(matrix, lanes)

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        pointer, raw, whole, mask = _span(context, builder, matrix, values, vector.lanes)
        result = cgutils.alloca_once(builder, raw)
        with builder.if_else(whole) as (full, partial):
            with full:
                builder.store(builder.load(pointer, align=1), result)
            with partial:
                masked = (pointer, _I32(1), mask, raw(None))
                builder.store(_llvm(builder, "masked.load.{}.p0", raw, raw, *masked), result)
        return widen(builder, builder.load(result), matrix.dtype)

    return vector(matrix, types.intp, types.intp, lanes), generate


@intrinsic
def store(typing: Any, matrix: Any, row: Any, start: Any, vector: Any) -> Any:
    """Write a row's elements from `start` on, stopping at its end."""
    if _vector_of(matrix, vector) != vector:
        return None

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        pointer, raw, whole, mask = _span(context, builder, matrix, values, vector.lanes)
        value = narrow(builder, values[3], matrix.dtype)
        with builder.if_else(whole) as (full, partial):
            with full:
                builder.store(value, pointer, align=1)
            with partial:
                masked = (value, pointer, _I32(1), mask)
                _llvm(builder, "masked.store.{}.p0", raw, ir.VoidType(), *masked)
        return context.get_dummy_value()

    return types.none(matrix, types.intp, types.intp, vector), generate


@intrinsic
def prefetch(typing: Any, array: Any, index: Any) -> Any:
    """Start fetching ``array[index]`` into the cache. Any index is safe: nothing is read."""
    kinds = index.types if isinstance(index, types.BaseTuple) else (index,)

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        is_tuple = isinstance(index, types.BaseTuple)
        given = cgutils.unpack_tuple(builder, values[1]) if is_tuple else [values[1]]
        indices = [
            context.cast(builder, *pair, types.intp) for pair in zip(given, kinds, strict=True)
        ]
        _prefetch(builder, _address(context, builder, array, values[0], indices, check=False)[1])
        return context.get_dummy_value()

    return types.none(array, index), generate


@intrinsic
def prefetch_lanes(typing: Any, matrix: Any, row: Any, start: Any, lanes: Any) -> Any:
    """Start fetching every cache line that `load` would read with these arguments."""
    count, per_line = lanes.dtype.size, 512 // matrix.dtype.bitwidth

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        _, first = _address(context, builder, matrix, values[0], values[1:3], check=False)
        for offset in (*range(0, count, per_line), count - 1):
            _prefetch(builder, builder.gep(first, [_I32(offset)]))
        return context.get_dummy_value()

    return types.none(matrix, types.intp, types.intp, lanes), generate


def _prefetch(builder: Any, pointer: Any) -> None:
    kind = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t, _I32, _I32, _I32])
    function = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
    builder.call(function, [builder.bitcast(pointer, kind.args[0]), _I32(0), _I32(3), _I32(1)])


@intrinsic
def filled(typing: Any, matrix: Any, lanes: Any, scalar: Any) -> Any:
    """The kind of vector that `load` gives for `matrix`, with `scalar` in every lane."""
    vector = _vector_of(matrix, lanes)

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return _as_vector(context, builder, values[2], scalar, vector)

    return vector(matrix, lanes, scalar), generate


@intrinsic
def lane_count(typing: Any, lanes: Any) -> Any:
    return types.intp(lanes), lambda context, *_: context.get_constant(types.intp, lanes.dtype.size)


@intrinsic
def lane_numbers(typing: Any, lanes: Any) -> Any:
    """0, 1, 2, ... as uint32."""
    count = lanes.dtype.size
    numbers = ir.VectorType(_I32, count)(list(range(count)))
    return Vector(types.uint32, count)(lanes), lambda *_: numbers


@intrinsic
def select(typing: Any, mask: Any, chosen: Any, other: Any) -> Any:
    vector = chosen if isinstance(chosen, Vector) else other

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        yes = _as_vector(context, builder, values[1], chosen, vector)
        return builder.select(
            values[0], yes, _as_vector(context, builder, values[2], other, vector)
        )

    return vector(mask, chosen, other), generate


@intrinsic
def multiply_add(typing: Any, vector: Any, factor: Any, total: Any) -> Any:
    """``vector * factor + total``, in one instruction where the processor has it."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        first, second, third = values
        second = _as_vector(context, builder, second, factor, vector)
        return _llvm(builder, "fmuladd.{}", first.type, first.type, first, second, third)

    return vector(vector, factor, total), generate


@intrinsic
def lane_sum(typing: Any, vector: Any) -> Any:
    """The sum of the lanes, folded in halves."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        value = values[0]
        while (half := value.type.count // 2) > 0:
            low, high = (
                builder.shuffle_vector(value, value, ir.VectorType(_I32, half)(list(places)))
                for places in (range(half), range(half, 2 * half))
            )
            value = builder.fadd(low, high)
        return builder.extract_element(value, _I32(0))

    return vector.dtype(vector), generate


def _define(
    function: Callable[..., Any], on_floats: str, on_integers: str, *predicate: str
) -> None:
    @intrinsic
    def apply(typing: Any, left: Any, right: Any) -> Any:
        def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
            emit = getattr(builder, on_floats if left.dtype in types.real_domain else on_integers)
            return emit(*predicate, values[0], _as_vector(context, builder, values[1], right, left))

        return (Vector(types.boolean, left.lanes) if predicate else left)(left, right), generate

    @overload(function, jit_options={"forceinline": True})
    def on_vectors(left, right):  # type: ignore[no-untyped-def]
        if isinstance(left, Vector):
            return lambda left, right: apply(left, right)


_define(operator.add, "fadd", "add")
_define(operator.sub, "fsub", "sub")
_define(operator.mul, "fmul", "mul")
_define(operator.truediv, "fdiv", "")
_define(operator.and_, "", "and_")
_define(operator.xor, "", "xor")
_define(operator.rshift, "", "lshr")
# As in Python, every comparison with NaN is false. `beats` is the one that lets NaN through.
_define(operator.eq, "fcmp_ordered", "icmp_signed", "==")
_define(operator.le, "fcmp_ordered", "icmp_signed", "<=")
_define(operator.ge, "fcmp_ordered", "icmp_signed", ">=")


@intrinsic
def beats(typing: Any, value: Any, best: Any) -> Any:
    """Where `value` is greater than `best` or is NaN, unless `best` is NaN already."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        is_number = builder.fcmp_ordered("ord", values[1], values[1])
        return builder.and_(builder.fcmp_unordered(">", *values), is_number)

    return Vector(types.boolean, value.lanes)(value, best), generate
