"""Logarithms, powers and their kin. The hardware's `exp` and `log` serve except where they would cancel.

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
# tanh(x) / x in x^2, for |x| <= 5/8.
_TANH = (1.0, -0.3333328, 0.1333141, -0.05373714, 0.020630825, -0.005695813)
# erf(x) / x in x^2, for |x| <= 1.
_ERF = (1.1283791, -0.3761222, 0.11278998, -0.02666226, 0.004824888, -0.0004820924, -2.6667993e-05)
# log2(erfc(x)), for 1 <= x <= 4, weighted by its effect on erf. It goes on falling after 4.
_ERF_TAIL = (-0.004546598, -1.6096088, -0.9478168, -0.12535867, 0.020457657, -0.0015437439)
# erfc(x) * exp(x^2) / t in t = 2 / (2 + x), for 0 <= x <= 10.1, where erfc underflows.
_ERFC = (0.28208622, 0.2823787, 0.24307916, 0.20278399, -0.02685486, 0.27839965, -0.4874905, 0.28471535, -0.05909775)

_EXACT_EXPONENT_BITS = 5


def _twice_atanh(s: Term, scale: float = 1.0) -> Term:
    """`scale * log((1 + s) / (1 - s))`."""
    return s * polynomial(s * s, [2 * scale * coefficient for coefficient in _ATANH])


def _logarithm(x: Term, op: str, scale: float) -> Term:
    """Between 1/2 and 2, the hardware bounds only its absolute error."""
    return where(abs(x - 1.25) >= 0.75, x.op(op), _twice_atanh((x - 1) / (x + 1), scale))


def log(x: Term) -> Term:
    return _logarithm(x, "log", 1.0)


def log2(x: Term) -> Term:
    return _logarithm(x, "log2", 1 / math.log(2))


def log1p(x: Term) -> Term:
    return where(abs(x - 0.25) >= 0.75, (x + 1).op("log"), _twice_atanh(x / (x + 2)))


def expm1(x: Term) -> Term:
    return where(abs(x) >= 0.5, x.op("exp") - 1, x * polynomial(x, _EXPM1))


def tanh(x: Term) -> Term:
    far = 1 - 2 / ((abs(x) * (2 / math.log(2))).op("exp2") + 1)
    return where(abs(x) >= 0.625, far.with_sign_of(x), x * polynomial(x * x, _TANH))


def sigmoid(x: Term) -> Term:
    return 1 / ((-x).op("exp") + 1)


def erf(x: Term) -> Term:
    far = 1 - polynomial(abs(x).op("min", 4.0), _ERF_TAIL).op("exp2")
    return where(abs(x) >= 1, far.with_sign_of(x), x * polynomial(x * x, _ERF))


def erfc(x: Term) -> Term:
    t = 2 / (abs(x) + 2)
    tail = t * polynomial(t, _ERFC) * (-(x * x)).op("exp")
    return where(x < 0, 2 - tail, tail)


def power(x: Term, y: Term) -> Term:
    """Small whole exponents multiply, and so are exact where the result is. The rest go through logarithms."""
    exponent, limit = y.constant, 1 << _EXACT_EXPONENT_BITS
    if exponent is not None and abs(exponent) < limit and exponent.is_integer():
        product = repeated_product(x, abs(int(exponent)))
        return 1 / product if exponent < 0 else product
    if exponent == 0.5:
        return x.op("sqrt")
    if exponent == -0.5:
        return where(x.eq(-math.inf) | x.eq(0), abs(x), x).op("rsqrt")
    if exponent is not None and math.isnan(exponent):
        return where(x.eq(1), 1, y)
    whole = y.op("floor").eq(y)
    general = _power_by_logarithm(x, y, whole)
    if exponent is not None:
        return general
    small = whole & (y.magnitude_bits < y.number(limit).bits)
    count = where(small, abs(y), 0).to(u32)
    product, square = where((count & 1).eq(0), 1, x), x
    for bit in range(1, _EXACT_EXPONENT_BITS):
        square *= square
        product = where((count & 1 << bit).eq(0), product, product * square)
    return where(small, where(y < 0, 1 / product, product), general)


def _power_by_logarithm(x: Term, y: Term, whole: Term) -> Term:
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
