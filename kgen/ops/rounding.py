"""Correctly rounded division, for kernels whose ties must fall as they do on a CPU."""

import kgen as kg

_FRACTION_BITS = 23
_HIDDEN_BIT = 1 << _FRACTION_BITS
"""The leading 1 of the significand of an f32. As the bits of an f32, it is the least normal number."""
_BIAS = 127
_LARGEST_EXPONENT_FIELD = 254


def rounded_quotient(a: kg.Value, b: kg.Value) -> kg.Value:
    """In a kernel: `a / b` for f32 that are not negative, correctly rounded. A GPU's own may be 2.5 ULP off.

    The device's quotient of the significands is a guess, which their exact remainder corrects.
    """
    a_bits, b_bits = kg.bitcast(a, kg.i32), kg.bitcast(b, kg.i32)
    top, bottom = [(bits & (_HIDDEN_BIT - 1)) | _HIDDEN_BIT for bits in (a_bits, b_bits)]
    shift = kg.where(top < bottom, _FRACTION_BITS + 1, _FRACTION_BITS)
    guess = (top / bottom * (1 << shift)).astype(kg.i32)
    # Both terms wrap, but their small difference is exact.
    remainder = (top << shift) - guess * bottom
    significand = guess + (2 * remainder + bottom) // (2 * bottom)
    field = (a_bits >> _FRACTION_BITS) - (b_bits >> _FRACTION_BITS) + (_BIAS + _FRACTION_BITS) - shift
    # The hidden bit of the significand adds 1 to the exponent field.
    exact = kg.bitcast(((field - 1) << _FRACTION_BITS) + significand, kg.f32)
    are_normal = (kg.minimum(a_bits, b_bits) >= _HIDDEN_BIT) & kg.isfinite(a) & kg.isfinite(b)
    return kg.where(are_normal & (field > 0) & (field < _LARGEST_EXPONENT_FIELD), exact, a / b)
