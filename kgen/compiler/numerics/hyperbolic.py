"""The hyperbolic functions and their inverses.

Each polynomial is a minimax fit, to within about half a unit in the last place on the range that its comment gives.
"""

import math

from kgen.compiler.numerics.exponentials import log1p
from kgen.compiler.numerics.terms import Term, polynomial, where

# sinh(x) / x in x^2, for |x| <= 1.
_SINH = (1.0, 0.16666734, 0.008329912, 0.0002039399)
# tanh(x) / x in x^2, for |x| <= 5/8.
_TANH = (1.0, -0.3333328, 0.1333141, -0.05373714, 0.020630825, -0.005695813)
_TANH_FIT_END = 0.625
_LARGE = 2.0**12
"""From here on, `x * x + 1` and `x * x - 1` round to `x * x`."""


def _half_exp(x: Term) -> Term:
    """`exp(abs(x)) / 2`, which stays finite a little further than `exp` does."""
    return (abs(x) * (1 / math.log(2)) - 1).op("exp2")


def sinh(x: Term) -> Term:
    """The hyperbolic sine."""
    half = _half_exp(x)
    return where(abs(x) >= 1, (half - 0.25 / half).with_sign_of(x), x * polynomial(x * x, _SINH))


def cosh(x: Term) -> Term:
    """The hyperbolic cosine."""
    half = _half_exp(x)
    return half + 0.25 / half


def tanh(x: Term) -> Term:
    """The hyperbolic tangent, in a form that never overflows."""
    far = 1 - 2 / ((abs(x) * (2 / math.log(2))).op("exp2") + 1)
    return where(abs(x) >= _TANH_FIT_END, far.with_sign_of(x), x * polynomial(x * x, _TANH))


def asinh(x: Term) -> Term:
    """`log(x + sqrt(x * x + 1))`, arranged so that nothing cancels or overflows."""
    size, square = abs(x), x * x
    near = log1p(size + square / ((square + 1).op("sqrt") + 1))
    return abs(where(size >= _LARGE, size.op("log") + math.log(2), near)).with_sign_of(x)


def acosh(x: Term) -> Term:
    """`log(x + sqrt(x * x - 1))`, arranged so that nothing cancels or overflows."""
    excess = x - 1
    near = log1p(excess + (excess * (x + 1)).op("sqrt"))
    return where(x >= _LARGE, x.op("log") + math.log(2), where(x < 1, math.nan, near))


def atanh(x: Term) -> Term:
    """`log((1 + x) / (1 - x)) / 2`, arranged so that nothing cancels."""
    size = abs(x)
    inside = log1p(size / (1 - size) * 2) * 0.5
    return abs(where(size > 1, math.nan, where(size.eq(1), math.inf, inside))).with_sign_of(x)
