"""How the quantised formats of GGUF files lay out a block of weights in bytes."""

from collections.abc import Callable
from typing import Any, NamedTuple

import kgen as kg

Bytes = Callable[[Any], kg.Value]
"""Loads the u8 at an offset in the current block."""


class Format(NamedTuple):
    """A block holds `weights` weights in `size` bytes. In a kernel, `decode(byte, j)` gives its weight `j` in f32."""

    weights: int
    size: int
    decode: Callable[[Bytes, kg.Value], kg.Value]


def _half(byte: Bytes, at: int) -> kg.Value:
    """The little-endian f16 at an offset, as f32."""
    return kg.bitcast(byte(at).astype(kg.u16) | (byte(at + 1).astype(kg.u16) << 8), kg.f16).astype(kg.f32)


def _field(byte: kg.Value, number: Any, bits: int) -> Any:
    """One of the fields of so many bits in a byte, counted from the lowest."""
    return (byte.astype(kg.i32) >> (number * bits)) & ((1 << bits) - 1)


def _q8_0(byte: Bytes, j: kg.Value) -> Any:
    """An f16 scale, then 32 i8."""
    scale = _half(byte, 0)
    return kg.bitcast(byte(2 + j), kg.i8) * scale


def _q4_0(byte: Bytes, j: kg.Value) -> Any:
    """An f16 scale, then 16 bytes. Their low halves hold the first 16 weights plus 8, their high halves the rest."""
    scale = _half(byte, 0)
    return (_field(byte(2 + j % 16), j // 16, 4) - 8) * scale


def _q4_k(byte: Bytes, j: kg.Value) -> Any:
    """Eight groups of 32 weights of 4 bits, each group with a factor and an offset of 6 bits.

    Bytes 0 to 3 are an f16 scale for the factors and one for the offsets. The factors of groups 0 to 3 are the low 6
    bits of bytes 4 to 7, and their offsets those of bytes 8 to 11. Groups 4 to 7 take their 2 high bits from the rest
    of the same bytes, and their 4 low bits from bytes 12 to 15. Then each 32 bytes hold two groups, one in each half.
    """
    group = j // 32

    def six_bits(first: int, half: int) -> kg.Value:
        own = byte(first + group % 4).astype(kg.i32)
        return kg.where(group < 4, own & 63, ((own >> 6) << 4) | _field(byte(12 + group % 4), half, 4))

    quant = _field(byte(16 + j // 64 * 32 + j % 32), group % 2, 4)
    return _half(byte, 0) * six_bits(4, 0) * quant - _half(byte, 2) * six_bits(8, 1)


def _q6_k(byte: Bytes, j: kg.Value) -> Any:
    """Sixteen groups of 16 weights of 6 bits, which are stored plus 32.

    128 bytes hold their 4 low bits, and 64 their 2 high bits, for each 128 weights in turn. Then come an i8 factor for
    each group, and an f16 scale.
    """
    low = _field(byte(j // 128 * 64 + j % 64), j // 64 % 2, 4)
    high = _field(byte(128 + j // 128 * 32 + j % 32), j // 32 % 4, 2)
    return _half(byte, 208) * kg.bitcast(byte(192 + j // 16), kg.i8) * ((low | (high << 4)) - 32)


FORMATS = (
    ("Q8_0", Format(32, 34, _q8_0)),
    ("Q4_0", Format(32, 18, _q4_0)),
    ("Q4_K", Format(256, 144, _q4_k)),
    ("Q6_K", Format(256, 210, _q6_k)),
)
"""Each format with its name. A kernel can read a tuple, but no dict."""
