"""Logarithms, exponentials and powers. They use the hardware's `exp` and `log`, except where those lose digits.

Each polynomial is a minimax fit, to within half a unit in the last place on the range that its comment gives.
"""

import math

from kgen.compiler.numerics.floats import is_finite
from kgen.compiler.numerics.integers import repeated_product
from kgen.compiler.numerics.terms import SIGN, Term, polynomial, where
from kgen.ir.types import f32, u32

# atanh(s) / s in s^2, for |s| <= 1/3.
_ATANH = (1.0, 0.3333321, 0.20010717, 0.14001548, 0.14003186)
# expm1(x) / x, for |x| <= 1/2.
_EXPM1 = (1.0, 0.50000006, 0.16666669, 0.041664958, 0.008332853, 0.0014010841, 0.00020086158)

_EXACT_EXPONENT_BITS = 5
"""Whole exponents of up to this many bits are multiplied out."""


def _twice_atanh(s: Term, scale: float = 1.0) -> Term:
    """`scale * log((1 + s) / (1 - s))`."""
    return s * polynomial(s * s, [2 * scale * coefficient for coefficient in _ATANH])


def _logarithm(x: Term, op: str, scale: float) -> Term:
    """The logarithm `scale * log(x)`, for which the hardware has the op `op`.

    Between 1/2 and 2 a polynomial is used instead. The result is near 0 there, and the hardware bounds only its
    absolute error.
    """
    return where(_is_outside(x, 0.5, 2), x.op(op), _twice_atanh((x - 1) / (x + 1), scale))


def _is_outside(x: Term, low: float, high: float) -> Term:
    """Whether `x` is at most `low` or at least `high`, in one comparison."""
    return abs(x - (low + high) / 2) >= (high - low) / 2


def log(x: Term) -> Term:
    """The natural logarithm."""
    return _logarithm(x, "log", 1.0)


def log2(x: Term) -> Term:
    """The logarithm to base 2."""
    return _logarithm(x, "log2", 1 / math.log(2))


def log10(x: Term) -> Term:
    """The logarithm to base 10."""
    return log2(x) * math.log10(2)


def log1p(x: Term) -> Term:
    """`log(1 + x)`, with no loss of digits near 0."""
    return where(_is_outside(x, -0.5, 1), (x + 1).op("log"), _twice_atanh(x / (x + 2)))


def expm1(x: Term) -> Term:
    """`exp(x) - 1`, with no loss of digits near 0."""
    return where(abs(x) >= 0.5, x.op("exp") - 1, x * polynomial(x, _EXPM1))


def sigmoid(x: Term) -> Term:
    """`1 / (1 + exp(-x))`."""
    return 1 / ((-x).op("exp") + 1)


def power(x: Term, y: Term) -> Term:
    """`x ** y`. Small whole exponents multiply, and so are exact where the result is. The rest take logarithms."""
    exponent, limit = y.constant, 1 << _EXACT_EXPONENT_BITS
    if exponent is not None and abs(exponent) < limit and exponent.is_integer():
        product = repeated_product(x, abs(int(exponent)))
        return 1 / product if exponent < 0 else product
    if exponent == 0.5:
        return x.op("sqrt")
    if exponent == -0.5:
        # C's `pow` ignores the sign of -0 and -inf here, and `rsqrt` does not.
        return where(x.eq(-math.inf) | x.eq(0), abs(x), x).op("rsqrt")
    if exponent is not None and math.isnan(exponent):
        return where(x.eq(1), 1, y)
    whole = y.op("floor").eq(y)
    general = _power_by_logarithm(x, y, whole)
    if exponent is not None:
        return general
    # The exponent is known only at run time, so both results are computed. This one is by repeated squaring.
    small = whole & (y.magnitude_bits < y.number(limit).bits)
    count = where(small, abs(y), 0).to(u32)
    product, square = where((count & 1).eq(0), 1, x), x
    for bit in range(1, _EXACT_EXPONENT_BITS):
        square *= square
        product = where((count & 1 << bit).eq(0), product, product * square)
    return where(small, where(y < 0, 1 / product, product), general)


def _power_by_logarithm(x: Term, y: Term, whole: Term) -> Term:
    """`x ** y` as `exp2(y * log2(abs(x)))`, with C's special cases. `whole` says that `y` is an integer."""
    if x.constant is not None and 0 < x.constant < math.inf:
        return x if x.constant == 1 else (y * math.log2(x.constant)).op("exp2")
    if x.constant == 0:
        # Drivers fold a constant log2(0) to anything.
        size = where(y.is_nan(), y, where(y < 0, math.inf, 0, f32))
    else:
        size = where(x.magnitude_bits.eq(x.number(1).bits), 1, (y * log2(abs(x))).op("exp2"))
    odd = whole & ((y * 0.5).op("floor") * 2).ne(y)
    signed = where(odd, (size.bits | x.bits & SIGN).view(f32), size)
    return where((x < 0) & is_finite(x) & (~whole | y.is_nan()), math.nan, signed)
