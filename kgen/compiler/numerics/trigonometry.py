"""Trigonometry over the whole range of f32. The hardware promises only 11 bits, and only within one turn.

Each polynomial is a minimax fit, to within half a unit in the last place on the range that its comment gives.
"""

import math

from kgen.compiler.numerics.floats import is_finite
from kgen.compiler.numerics.integers import high_product
from kgen.compiler.numerics.terms import (
    FRACTION_BITS,
    INFINITY,
    INTEGER_BIAS,
    SIGN,
    SMALLEST_NORMAL,
    Term,
    Variable,
    polynomial,
    where,
)
from kgen.ir.types import f32, i32, u32

# sin(x) / x and cos(x) in x^2, for |x| <= 0.79.
_SIN = (1.0, -0.16666654, 0.008332106, -0.00019507846)
_COS = (1.0, -0.5, 0.041666646, -0.0013887304, 2.4431201e-05)
# atan(x) / x in x^2, for |x| <= 1.
_ATAN = (1.0, -0.33333153, 0.19993769, -0.14211024, 0.10665893, -0.075519934, 0.043209426, -0.01636652, 0.0029203598)
# asin(x) / x in x^2, for |x| <= 1/2.
_ASIN = (1.0, 0.16666791, 0.07494435, 0.045550186, 0.023858173, 0.042635635)

_MODERATE = 8192.0
"""The largest angle that four f32 parts of pi / 2 reduce accurately."""
_HUGE = 2.0**125
"""Near this, the reciprocal of a divisor becomes denormal."""
# They add up to pi / 2. All but the last have 11 bits, so that their products with a moderate count are exact.
_QUARTER_TURN = (1.5703125, 0.0004837512969970703, 7.549533620476723e-08, 2.5633440682570896e-12)
# The words of 1 / (2 pi), from its integer part on.
_TURNS_PER_RADIAN = (0, 0x28BE60DB, 0x9391054A, 0x7F09D5F4, 0x7D4D3770, 0x36D8A566, 0x4F10E410, 0x7F9458EA)


def circular(op: str, x: Term, any_range: bool) -> Term:
    """`sin`, `cos` or `tan`. Without `any_range`, it is right only for moderate angles."""
    angle, quarters = _reduce(x, any_range)
    square = angle * angle
    sine, cosine = angle * polynomial(square, _SIN), polynomial(square, _COS)
    turned = quarters + 1 if op == "cos" else quarters
    even = (turned & 1).eq(0)
    if op == "tan":
        result = where(even, sine, -cosine) / where(even, cosine, sine)
    else:
        result = (where(even, sine, cosine).bits ^ ((turned.bits << 30) & SIGN)).view(f32)
    summary = "The argument is angle + quarters * pi / 2."
    return result.as_routine(f"{op}_of_reduced", summary, angle=angle, quarters=quarters)


def _reduce(x: Term, any_range: bool) -> tuple[Term, Term]:
    """`x` as an angle of at most about pi / 4, plus a number of quarter turns."""
    if not any_range:
        return _reduce_moderate(x)
    emitter, key = x.emitter, ("angle", x.node)
    reduced: tuple[Term, Term] | None = emitter.recall(key)
    if reduced is None:
        large = x.magnitude_bits > x.number(_MODERATE).bits
        moderate_angle, moderate_quarters = _reduce_moderate(where(large, 0, x))
        angle, quarters = Variable(moderate_angle, "angle"), Variable(moderate_quarters, "quarters")
        with emitter.when(large.node):
            large_angle, large_quarters = _reduce_large(x)
            angle.set(where(is_finite(x), large_angle, math.nan))
            quarters.set(large_quarters)
        reduced = angle.get(), quarters.get()
        emitter.remember(key, reduced)
    return reduced


def _reduce_moderate(x: Term) -> tuple[Term, Term]:
    """Reduces an angle by Cody and Waite's method.

    The `min` changes no value, but stops a driver from summing the parts first.
    """
    quarters = (x * (2 / math.pi)).op("round")
    angle = quarters.op("fma", -_QUARTER_TURN[0], x)
    for part in _QUARTER_TURN[1:]:
        angle = quarters.op("fma", -part, angle.op("min", 4.0))
    return angle.as_routine("reduced_angle", x=x), quarters.to(i32)


def _reduce_large(x: Term) -> tuple[Term, Term]:
    """Reduces any finite angle by Payne and Hanek's method.

    It multiplies the significand by those 96 bits of 1 / (2 pi) that give the fraction of a turn.
    """
    significand = (x.bits & (SMALLEST_NORMAL - 1)) | SMALLEST_NORMAL
    first_bit = (x.magnitude_bits >> FRACTION_BITS) - (INTEGER_BIAS - 32)
    word, shift = first_bit >> 5, first_bit & 31
    words = [x.number(value, u32) for value in _TURNS_PER_RADIAN[:4]]
    for start in range(1, 5):
        words = [where(word.eq(start), _TURNS_PER_RADIAN[start + n], other) for n, other in enumerate(words)]
    first, second, third = ((words[n] << shift) | (words[n + 1] >> 1 >> (31 - shift)) for n in range(3))
    carried = high_product(significand, third)
    low = significand * second + carried
    high = significand * first + high_product(significand, second) + where(low < carried, 1, 0, u32)
    # The top two bits of the fraction of a turn, rounded, count its quarters.
    quarters = ((high + (1 << 29)) >> 30).view(i32)
    # The sign comes off first, since two floats of opposite signs would cancel.
    upper = ((high << 2) | (low >> 30)).view(i32)
    negative = (upper >> 31).bits
    fraction = (upper.bits ^ negative).to(f32) + ((low << 2) ^ negative).to(f32) * 2.0**-32
    angle = ((fraction * (math.pi / 2 * 2.0**-32)).bits | ((negative ^ x.bits) & SIGN)).view(f32)
    quarters = where(x < 0, -quarters, quarters)
    return angle.as_routine("reduced_large_angle", x=x), quarters.as_routine("quarters_of_large_angle", x=x)


def atan2(y: Term, x: Term) -> Term:
    """The angle of the point `(x, y)`, from the inverse tangent of the lesser magnitude over the greater."""
    low, high = x.magnitude_bits.op("min", y.magnitude_bits), x.magnitude_bits.op("max", y.magnitude_bits)
    # Division goes through a reciprocal, which would underflow. Lowering both exponents keeps the ratio.
    lowered = where(high > x.number(_HUGE).bits, 4 << FRACTION_BITS, 0, u32)
    ratio = (low.op("max", lowered) - lowered).view(f32) / (high - lowered).view(f32)
    ratio = where(high < SMALLEST_NORMAL, 0, where(low.eq(high), 1, where(high.eq(INFINITY), 0, ratio)))
    angle = ratio * polynomial(ratio * ratio, _ATAN)
    angle = where(x.magnitude_bits < y.magnitude_bits, math.pi / 2 - angle, angle)
    angle = where(x.bits >= SIGN, math.pi - angle, angle)
    return where(high > INFINITY, math.nan, angle.with_sign_of(y))


def atan(x: Term) -> Term:
    """The inverse tangent."""
    size = abs(x)
    ratio = where(size > 1, 1 / size, size)
    angle = ratio * polynomial(ratio * ratio, _ATAN)
    return abs(where(size > 1, math.pi / 2 - angle, angle)).with_sign_of(x)


def asin(x: Term) -> Term:
    """The inverse sine."""
    is_steep, angle = _small_arcsine(abs(x))
    return abs(where(is_steep, math.pi / 2 - angle * 2, angle)).with_sign_of(x)


def acos(x: Term) -> Term:
    """The inverse cosine."""
    is_steep, angle = _small_arcsine(abs(x))
    return where(is_steep, where(x < 0, math.pi - angle * 2, angle * 2), math.pi / 2 - where(x < 0, -angle, angle))


def _small_arcsine(x: Term) -> tuple[Term, Term]:
    """Whether `x` is above 1/2, and an angle: there `asin(sqrt((1 - x) / 2)) == acos(x) / 2`, else `asin(x)`."""
    is_steep = x > 0.5
    square = where(is_steep, (1 - x) * 0.5, x * x)
    sine = where(is_steep, square.op("sqrt"), x)
    return is_steep, where(x > 1, math.nan, sine * polynomial(square, _ASIN))
