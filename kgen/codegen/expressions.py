"""The text of expressions and constants in a language with C's syntax."""

import math
import struct
from typing import NamedTuple

from kgen.ir.types import DType, integer_range, u32

ATOM, UNARY, PRODUCT, SUM, OTHER = range(5)
"""How loosely an expression binds. WGSL lets few operators mix, so all of OTHER are bracketed inside one another."""

OPERATORS = {
    "mul": ("*", PRODUCT),
    "div": ("/", PRODUCT),
    "rem": ("%", PRODUCT),
    "add": ("+", SUM),
    "sub": ("-", SUM),
    "and": ("&", OTHER),
    "or": ("|", OTHER),
    "xor": ("^", OTHER),
    "shl": ("<<", OTHER),
    "shr": (">>", OTHER),
    "lt": ("<", OTHER),
    "le": ("<=", OTHER),
    "gt": (">", OTHER),
    "ge": (">=", OTHER),
    "eq": ("==", OTHER),
    "ne": ("!=", OTHER),
}
COMPARISONS = frozenset({"lt", "le", "gt", "ge", "eq", "ne"})
_LEAST_HEXADECIMAL = 0xFFFF
"""A u32 from here up is most likely a mask or a bit pattern, and is printed in hexadecimal."""
_F32_MAX, _F32_LEAST_NORMAL = 3.4028234663852886e38, 2.0**-126
_F32_DIGITS = range(6, 10)
"""The numbers of significant digits to try. Nine tell any two f32 apart."""


class Code(NamedTuple):
    """The text of an expression."""

    text: str
    binding: int = ATOM
    """How loosely its outermost operator binds."""

    def within(self, loosest: int) -> str:
        """The text as an operand, in brackets if it binds more loosely than `loosest`."""
        return self.text if self.binding <= loosest else f"({self.text})"


def call(function: str, *args: Code) -> Code:
    """A call of a function, or of a type's constructor.

    WGSL would read `a < b, c > d` as a template, so a `<` gets brackets if a later argument could close it.
    """
    texts, has_closer = [], False
    for arg in reversed(args):
        is_loose = arg.binding == OTHER
        texts.append(f"({arg.text})" if has_closer and is_loose and " < " in arg.text else arg.text)
        has_closer |= is_loose and " >" in arg.text
    return Code(f"{function}({', '.join(reversed(texts))})")


def integer_literal(value: int | float, dtype: DType, suffix: str) -> Code:
    """An integer constant, with the suffix by which the language knows its type."""
    if value < 0 and value == integer_range(dtype)[0]:
        # A negative literal is a positive one negated, and this one's magnitude does not fit the type.
        return Code(f"({value + 1}{suffix} - 1{suffix})")
    digits = f"{value:#x}" if dtype == u32 and value >= _LEAST_HEXADECIMAL else str(value)
    return Code(digits + suffix, UNARY if value < 0 else ATOM)


def float_digits(value: float) -> str | None:
    """A short decimal that reads back as this f32, or None where only its bits will do."""
    # A shader compiler may read a denormal, or -0.0, as 0.0.
    if not math.isfinite(value) or (abs(value) < _F32_LEAST_NORMAL and float_bits(value)):
        return None
    for precision in _F32_DIGITS:
        short = float(f"{value:.{precision}g}")
        if abs(short) <= _F32_MAX and float_bits(short) == float_bits(value):
            return repr(short)
    return repr(value)


def float_bits(value: float) -> int:
    """The bits of the nearest f32, as an unsigned integer."""
    return int.from_bytes(struct.pack("<f", value), "little")
