"""The error function and its kin, and the logarithm of the gamma function.

Each polynomial is a minimax fit, to within about half a unit in the last place on the range that its comment gives.
"""

import math

from kgen.compiler.numerics.exponentials import log
from kgen.compiler.numerics.floats import is_infinite
from kgen.compiler.numerics.terms import Term, polynomial, where

# erf(x) / x in x^2, for |x| <= 1.
_ERF = (1.1283791, -0.3761222, 0.11278998, -0.02666226, 0.004824888, -0.0004820924, -2.6667993e-05)
# log2(erfc(x)), for 1 <= x <= 4, weighted by its effect on erf. It goes on falling after 4.
_ERF_TAIL = (-0.004546598, -1.6096088, -0.9478168, -0.12535867, 0.020457657, -0.0015437439)
# erfc(x) * exp(x^2) / t in t = 2 / (2 + x), for 0 <= x <= 10.1, where erfc underflows.
_ERFC = (0.28208622, 0.2823787, 0.24307916, 0.20278399, -0.02685486, 0.27839965, -0.4874905, 0.28471535, -0.05909775)
_ERF_IS_ONE = 4.0
"""From here on, `erf` rounds to 1."""

# erfinv(x) / x, where w = -log(1 - x^2): in w - 2.5 for w <= 5, and in sqrt(w) - 3 from there to the last f32 below 1.
_ERFINV = (
    1.5014094, 0.24664028, -0.004177387, -0.0012527419, 0.00021834444, -4.9633454e-06, -3.4627044e-06, 4.6617012e-07,
    2.3232625e-08, -8.791018e-09,
)  # fmt: skip
_ERFINV_TAIL = (
    2.832977, 1.001674, 0.009437217, -0.007623198, 0.0057512983, -0.0036686554, 0.0013229066, 9.491638e-05,
    -0.00018147063,
)  # fmt: skip

# lgamma(2 + t) / t, for |t| <= 1/2.
_LGAMMA = (
    0.42278433, 0.32246703, -0.06735222, 0.020581601, -0.007387427, 0.0028790568, -0.0011778423, 0.00056982145,
    -0.00026985077,
)  # fmt: skip
# Stirling's series, times x, in 1 / x^2. These terms are enough from _STIRLING_START on.
_STIRLING = (1 / 12, -1 / 360, 1 / 1260, -1 / 1680)
_STIRLING_START = 3.5
# sin(pi * x) / (pi * x) in x^2, for |x| <= 1/2.
_SINC = (1.0, -1.6449331, 0.8117124, -0.19042638, 0.024688238)


def erf(x: Term) -> Term:
    """The error function."""
    far = 1 - polynomial(abs(x).op("min", _ERF_IS_ONE), _ERF_TAIL).op("exp2")
    return where(abs(x) >= 1, far.with_sign_of(x), x * polynomial(x * x, _ERF))


def erfc(x: Term) -> Term:
    """`1 - erf(x)`, with no loss of digits for large `x`."""
    t = 2 / (abs(x) + 2)
    tail = t * polynomial(t, _ERFC) * (-(x * x)).op("exp")
    return where(x < 0, 2 - tail, tail)


def erfinv(x: Term) -> Term:
    """The inverse of `erf`."""
    size = abs(x)
    w = -((1 - size) * (size + 1)).op("log")
    ratio = where(w < 5, polynomial(w - 2.5, _ERFINV), polynomial(w.op("sqrt") - 3, _ERFINV_TAIL))
    return x * where(size > 1, math.nan, where(size.eq(1), math.inf, ratio))


def lgamma(x: Term) -> Term:
    """`log(abs(gamma(x)))`. A negative `x` is reflected: `gamma(x) * gamma(-x) == -pi / (x * sin(pi * x))`."""
    positive = _lgamma_of_positive(abs(x))
    offset = abs(x - x.op("round"))
    reflected = -(log(abs(x)) + positive + log(offset * polynomial(offset * offset, _SINC)))
    is_pole = (x <= 0) & offset.eq(0)
    return where(is_pole | is_infinite(x), math.inf, where(x < 0, reflected, positive))


def _lgamma_of_positive(x: Term) -> Term:
    """Stirling's series for a large `x`. A small one is moved to near 2 by `gamma(x + 1) == x * gamma(x)`."""
    whole = x.op("round").op("min", 3.0)
    t = x - whole
    steps = where(whole.eq(0), x * (x + 1), where(whole.eq(1), x, where(whole.eq(2), 1, x - 1)))
    logarithm = log(where(x < _STIRLING_START, steps, x))
    small = t * polynomial(t, _LGAMMA) + where(whole < 2, -logarithm, logarithm)
    inverse = 1 / x
    series = inverse * polynomial(inverse * inverse, _STIRLING) + (math.log(2 * math.pi) - 1) / 2
    return where(x < _STIRLING_START, small, (x - 0.5) * (logarithm - 1) + series)
