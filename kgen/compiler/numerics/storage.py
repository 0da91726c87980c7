"""Casts between types, and the packing of narrow elements into 32-bit words.

Two things are remembered about a value, so that round trips cost nothing. Its "origin" is the word and the position
that it was unpacked from. For a value that was rounded to a narrow float, "unrounded" is what it was before.
"""

import functools
import operator
from collections.abc import Sequence

import numpy as np

from kgen.compiler.numerics.terms import EXPONENT_BIAS, FRACTION_BITS, INFINITY, Term, where
from kgen.ir.pointwise import storage_type, to_storage
from kgen.ir.types import DType, Vector, bf16, boolean, carrier, f16, f32, i32, integer_range, u32

_HALF_SIGN, _HALF_INFINITY, _HALF_NAN, _BFLOAT_NAN = 0x8000, 0x7C00, 0x7E00, 0x7FC0
"""Bit patterns of f16 and bf16."""
_HALF_BIAS = 15
_DROPPED_BITS = 13
"""An f16 has this many fewer bits of fraction than an f32."""
_REBIAS = (EXPONENT_BIAS - _HALF_BIAS) << FRACTION_BITS
"""Taken from the bits of an f32, it leaves the exponent of an f16."""
_SMALLEST_NORMAL_HALF = (EXPONENT_BIAS - _HALF_BIAS + 1) << FRACTION_BITS
"""The smallest normal f16, as the bits of an f32."""
_HALF_DENORMAL_STEPS = 2.0**24
"""The least f16 is one over this."""


class Conversions:
    """Converts between types, and between words and the carriers of their elements.

    `half_rounding` says that the hardware packs f16 to nearest even. Unless `guarded`, NaN gives any result.
    """

    def __init__(self, half_rounding: bool, guarded: bool) -> None:
        self._half_rounding, self._guarded = half_rounding, guarded

    def cast(self, x: Term, source: DType, dtype: DType) -> Term:
        """The value of `x`, which has the type `source`, as `dtype`."""
        if source == dtype:
            return x
        if dtype == boolean:
            return (x.magnitude_bits if x.dtype == f32 else x).ne(0)
        if source == boolean:
            return where(x, 1, 0, carrier(dtype))
        if dtype.kind == "f":
            exact = dtype == f32 or source.itemsize == 1
            return x.to(f32) if exact else self._round(x.to(f32), dtype)
        if source.kind == "f":
            return self._saturate(x, dtype)
        (low, high), (least, most) = integer_range(dtype), integer_range(source)
        if dtype.itemsize >= 4 or (low <= least and most <= high):
            return x.to(carrier(dtype))
        return unpack(x.to(u32), 0, dtype)

    def bitcast(self, x: Term, source: DType, dtype: DType) -> Term:
        """The bits of `x`, which has the type `source`, as `dtype`."""
        if source == dtype:
            return x
        if dtype.itemsize == 4:
            return x.view(dtype)
        # The hardware's conversion would change the payload of a NaN.
        is_half = source == f16 and x.constant is None
        return unpack(self._element_bits(x, f16, False) if is_half else self.pack([x], source, rounds=False), 0, dtype)

    def _round(self, x: Term, dtype: DType) -> Term:
        """An f32 rounded to a narrow float.

        Drivers drop a conversion to f16 and back, unless something that they cannot see through stands between.
        """
        if dtype != f16 or x.constant is not None:
            word = self.pack([x], dtype, rounds=True)
        elif self._half_rounding:
            packed = Term(x.emitter, x.emitter.pure("pack_half", u32, x.node, x.number(0).node))
            # No grid has a third side, so this adds 0.
            word = packed + Term(x.emitter, x.emitter.builtin("group_z")).view(u32)
        else:
            word = self._half_bits(x)
        rounded = unpack(word, 0, dtype)
        x.emitter.remember(("unrounded", dtype, rounded.node), x)
        return rounded

    def _saturate(self, x: Term, dtype: DType) -> Term:
        """A float truncated to an integer, and held within its range. NaN gives 0."""
        low, high = integer_range(dtype)
        if self._guarded:
            x = where(x.is_nan(), 0, x)
        if dtype.itemsize < 4:
            return x.clamp(low, high).to(i32)
        # An f32 cannot hold `high` itself. This is the largest one below it.
        largest_float = (high + 1) * (1 - 2.0**-24)
        return where(x > largest_float, high, x.clamp(low, largest_float).to(dtype))

    def pack(self, values: Sequence[Term], dtype: DType, rounds: bool) -> Term:
        """Packs `values` into one word, from bit 0 up.

        With `rounds`, floats may be any f32, and are rounded. Otherwise the values must already fit the type.
        """
        first, emitter = values[0], values[0].emitter
        if all(value.constant is not None for value in values):
            numbers = np.array([value.constant for value in values], storage_type(carrier(dtype)))
            return first.number(int.from_bytes(to_storage(numbers, dtype).tobytes(), "little"), u32)
        origins = [emitter.recall(("origin", dtype, value.node)) for value in values]
        if origins[0] and origins == [(origins[0][0], n) for n in range(4 // dtype.itemsize)]:
            return Term(emitter, origins[0][0])
        is_copy = all(origins) and not any(emitter.recall(("unrounded", dtype, value.node)) for value in values)
        if dtype == f16 and self._half_rounding and not is_copy:
            low, high, *_ = (emitter.recall(("unrounded", f16, v.node)) or v for v in (*values, first.number(0)))
            return Term(emitter, emitter.pure("pack_half", u32, low.node, high.node))
        parts = [self._element_bits(v, dtype, rounds) << (8 * dtype.itemsize * n) for n, v in enumerate(values)]
        return functools.reduce(operator.or_, parts)

    def _element_bits(self, x: Term, dtype: DType, rounds: bool) -> Term:
        """The bits of one element, at the bottom of a u32."""
        if dtype == boolean:
            return where(x, 1, 0, u32)
        if dtype.kind != "f":
            return x.bits if dtype.kind == "u" else x.bits & ((1 << (8 * dtype.itemsize)) - 1)
        if origin := x.emitter.recall(("origin", dtype, x.node)):
            word, position = Term(x.emitter, origin[0]), origin[1]
            return word >> 16 if position else word & 0xFFFF
        if dtype == f16:
            return self._half_bits(x)
        if not rounds:
            return x.bits >> 16
        rounded = (x.bits + ((x.bits >> 16) & 1) + _just_below_half(16)) >> 16
        bits = where(x.is_nan(), _BFLOAT_NAN, rounded) if self._guarded else rounded
        return bits.as_routine("bf16_bits", x=x)

    def _half_bits(self, x: Term) -> Term:
        """The bits of the f16 nearest to `x`, ties to even, which the hardware's packing does not promise."""
        size = x.magnitude_bits
        nudged = size + ((size >> _DROPPED_BITS) & 1) + (_just_below_half(_DROPPED_BITS) - _REBIAS)
        normal = (nudged >> _DROPPED_BITS).op("min", _HALF_INFINITY)
        denormal = (size.op("min", _SMALLEST_NORMAL_HALF).view(f32) * _HALF_DENORMAL_STEPS).op("round").to(u32)
        bits = where(size < _SMALLEST_NORMAL_HALF, denormal, normal)
        if self._guarded:
            bits = where(size > INFINITY, _HALF_NAN, bits)
        bits |= (x.bits >> 16) & _HALF_SIGN
        return bits.as_routine("f16_bits", "Rounds to nearest even, which the built-in packing does not promise.", x=x)


def _just_below_half(bits: int) -> int:
    """What to add, with the lowest bit that stays, so that dropping `bits` bits rounds to nearest even."""
    return (1 << (bits - 1)) - 1


def unpack(word: Term, position: int | Term, dtype: DType) -> Term:
    """Element `position` of a word, as its carrier."""
    emitter, width = word.emitter, 8 * dtype.itemsize
    if isinstance(position, Term):
        if position.constant is None:
            return unpack(word >> (position.to(u32) * width), 0, dtype)
        position = int(position.constant)
    start, mask = position * width, (1 << width) - 1
    if dtype == boolean:
        return (word & (mask << start)).ne(0)
    if dtype == f16:
        element = Term(emitter, emitter.extract(emitter.pure("unpack_half", Vector(f32, 2), word.node), position))
    elif dtype == bf16:
        element = (word & 0xFFFF0000 if position else word << 16).view(f32)
    elif dtype.kind == "i":
        element = (word << (32 - width - start)).view(i32) >> (32 - width)
    else:
        element = (word >> start if start + width == 32 else (word >> start) & mask).view(i32)
    # Packing an element again then costs nothing, and keeps every bit.
    emitter.remember(("origin", dtype, element.node), (word.node, position))
    return element
