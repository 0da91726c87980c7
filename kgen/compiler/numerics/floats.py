"""Float operations that work on signs, sizes and bits: classification, extrema, division and remainders."""

import math

from kgen.compiler.numerics.terms import (
    FRACTION_BITS,
    INFINITY,
    INTEGER_BIAS,
    SIGN,
    SMALLEST_NORMAL,
    Term,
    Variable,
    where,
)
from kgen.ir.types import f32, i32, u32

_LARGEST_DIVISOR = 2.0**126
"""The reciprocal of a larger one is denormal, and may flush to zero."""
_KEEP_NAN = "min and max may drop a NaN. The witness is a sum of absolute values, which does not."
_BITS_A_ROUND = 8
"""The bits that each round of long division takes. A remainder has 24 bits, and must fit in 32 after the shift."""
_SHORT_BITS = 12
"""The product of two numbers with this many significant bits is exact."""
_MODERATE_DIVISOR = 2.0**60
"""Between this and its reciprocal, no step of a remainder can overflow or become denormal."""
_QUOTIENT_BIAS = 1 + 2.0**-20
"""This outweighs the rounding of a quotient, which is then right or one too large."""


def is_infinite(x: Term) -> Term:
    """Whether `x` is an infinity of either sign."""
    return x.magnitude_bits.eq(INFINITY)


def is_finite(x: Term) -> Term:
    """Whether `x` is neither infinite nor NaN."""
    return x.magnitude_bits < INFINITY


def sign(x: Term) -> Term:
    """-1 or 1 by the sign of `x`. Zeros and NaN stay as they are."""
    neither_zero_nor_nan = x.magnitude_bits - 1 < INFINITY
    return where(neither_zero_nor_nan, x.number(1.0).with_sign_of(x), x)


def copysign(a: Term, b: Term) -> Term:
    """The magnitude of `a` with the sign of `b`."""
    return (a.magnitude_bits | (b.bits & SIGN)).view(f32)


def hypot(a: Term, b: Term) -> Term:
    """`sqrt(a * a + b * b)`, with no overflow on the way. An infinity outweighs a NaN."""
    low, high = (a.magnitude_bits.op(op, b.magnitude_bits).view(f32) for op in ("min", "max"))
    ratio = where(high.bits < SMALLEST_NORMAL, 0, divide(low, high))
    return where(is_infinite(a) | is_infinite(b), math.inf, high * (ratio * ratio + 1).op("sqrt"))


def extremum(op: str, a: Term, b: Term) -> Term:
    """The hardware's `min` or `max`, or NaN if an operand is.

    A sum of absolute values is NaN just when one of them is, and `abs` is free on GPUs. Nested extrema extend one
    sum, so that the inner tests die: a fold over n values costs 2n operations.
    """
    if a.constant is not None:
        a, b = b, a
    if b.constant is not None and math.isnan(b.constant):
        return b
    if b.constant == (math.inf if op == "min" else -math.inf):
        return a
    if b.constant == 0:
        # In the order of their bits, the NaNs of either sign lie next to the numbers that are kept.
        kept = a.view(i32) > (SIGN | INFINITY) - 2**32 if op == "max" else a.bits > INFINITY
        return where(kept, a, b)
    plain, witness = _plain_and_witness(a)
    if b.constant is None:
        b, other_witness = _plain_and_witness(b)
        witness += other_witness
    plain = plain.op(op, b)
    result = where(witness.bits > INFINITY, witness, plain)
    result.as_routine("keep_nan", _KEEP_NAN, value=plain, witness=witness)
    witness.node.role = "witness"
    a.emitter.remember(("extremum", result.node), (plain, witness))
    return result


def _plain_and_witness(x: Term) -> tuple[Term, Term]:
    """Splits `x` into a term that equals it unless it is NaN, and a witness of whether it is NaN.

    The witness is NaN if `x` is, and is otherwise not negative, so that a sum of witnesses never cancels to NaN.
    """
    known: tuple[Term, Term] | None = x.emitter.recall(("extremum", x.node))
    return known or (x, abs(x))


def divide(a: Term, b: Term) -> Term:
    """`a / b`. GPUs multiply by the reciprocal, so both sides are scaled down where the divisor is huge."""
    if a.constant == 0:
        # A driver would fold the quotient to 0, even where `b` is 0 or NaN.
        neither_zero_nor_nan = b.magnitude_bits - 1 < INFINITY
        return where(neither_zero_nor_nan, (a.bits ^ (b.bits & SIGN)).view(f32), math.nan)
    if b.node.op == "convert" or (b.constant is not None and not abs(b.constant) > _LARGEST_DIVISOR):
        return a / b
    if b.constant is not None and math.isinf(b.constant):
        return where(is_finite(a), a.number(0.0).with_sign_of(a if b.constant > 0 else -a), math.nan)
    scale = where(abs(b) > _LARGEST_DIVISOR, 0.25, 1.0, f32)
    scale.node.role = "scale"
    summary = "GPUs multiply by the reciprocal, which would underflow for a huge divisor."
    return ((a * scale) / (b * scale)).as_routine("divide", summary, a=a, b=b)


def mod(a: Term, b: Term) -> Term:
    """Python's `a % b`, which has the sign of `b`."""
    if b.constant == 1:
        return where(is_finite(a), a - a.op("floor"), math.nan)
    remainder = fmod(a, b)
    return where(_signs_differ(remainder, b), remainder + b, remainder)


def floordiv(a: Term, b: Term) -> Term:
    """Python's `a // b`, from the exact remainder."""
    if b.constant == 1:
        return where(is_finite(a), a.op("floor"), math.nan)
    remainder = fmod(a, b)
    quotient = divide(a - remainder, b).op("round")
    return where(b.magnitude_bits.eq(0), a / b, where(_signs_differ(remainder, b), quotient - 1, quotient))


def _signs_differ(remainder: Term, b: Term) -> Term:
    """Whether a remainder that is not zero has the other sign than the divisor."""
    return remainder.magnitude_bits.ne(0) & ((remainder.bits ^ b.bits) >= SIGN)


def fmod(a: Term, b: Term) -> Term:
    """C's `fmod`, which has the sign of `a` and is exact."""
    emitter, key = a.emitter, ("fmod", a.node, b.node)
    result: Term | None = emitter.recall(key)
    if result is None:
        result = _by_short_constant(a, b) if _is_short(b.constant) else _long_division(a, b)
        emitter.remember(key, result)
    return result


def _is_short(divisor: float | None) -> bool:
    """Whether a divisor is a constant of moderate size with few significant bits, as 24 and 360 are."""
    if divisor is None or not 1 / _MODERATE_DIVISOR <= abs(divisor) <= _MODERATE_DIVISOR:
        return False
    return math.ldexp(math.frexp(divisor)[0], _SHORT_BITS).is_integer()


def _by_short_constant(a: Term, b: Term) -> Term:
    """`fmod` by a short constant. While the quotient is short too, their product is exact, and so is what is left."""
    divisor = abs(b.constant or 0)
    whole = (abs(a) * (_QUOTIENT_BIAS / divisor)).op("floor")
    rest = abs(a) - whole * divisor
    result = Variable(copysign(where(rest < 0, rest + divisor, rest), a), "remainder")
    with a.emitter.when((a.magnitude_bits >= a.number(divisor * 2 ** (_SHORT_BITS - 1)).bits).node):
        result.set(_long_division(a, b))
    return result.get()


def _long_division(a: Term, b: Term) -> Term:
    """`fmod` for any operands, by long division of their significands."""
    emitter = a.emitter
    (dividend, high), (divisor, low) = _significand_and_exponent(a), _significand_and_exponent(b)
    divisor, distance = divisor.op("max", 1), high - low
    rest = Variable(dividend % divisor, "remainder")
    with emitter.count(emitter.const(0, i32), distance.node, _BITS_A_ROUND, "bit") as done:
        rest.set((rest.get() << (distance - Term(emitter, done)).op("min", _BITS_A_ROUND).to(u32)) % divisor)
    whole = rest.get()
    scaled = whole.to(f32).view(i32) + ((low - INTEGER_BIAS) << FRACTION_BITS)
    size = where(whole.eq(0), 0, where(scaled < SMALLEST_NORMAL, 0, scaled)).view(f32)
    undefined = ~is_finite(a) | (b.magnitude_bits - 1 >= INFINITY)
    return where(undefined, math.nan, where(a.magnitude_bits < b.magnitude_bits, a, size.with_sign_of(a)))


def _significand_and_exponent(x: Term) -> tuple[Term, Term]:
    """Integers such that `abs(x) == significand * 2 ** (exponent - INTEGER_BIAS)`."""
    exponent = (x.magnitude_bits >> FRACTION_BITS).op("max", 1)
    return x.magnitude_bits - ((exponent - 1) << FRACTION_BITS), exponent.to(i32)
