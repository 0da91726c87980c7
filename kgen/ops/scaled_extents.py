"""Works out the size of a dimension after scaling, so that a bundle's integers agree with a plain call's floats."""

import functools
import math
from fractions import Fraction
from typing import Any

import numpy as np

from kgen.errors import CallArgumentError
from kgen.ir.index import INT_MAX
from kgen.ir.types import divide_up
from kgen.runtime.symbolic import is_concrete, plain

_LARGEST_DENOMINATOR = 10_000
"""A scale factor of up to four decimals counts as an exact fraction."""
_MOST_MULTIPLES = 1 << 21
"""How many multiples of that fraction's denominator are tried, to learn which of them floats round down."""


@functools.cache
def _short_extents(ratio: Fraction, kind: Any) -> tuple[int, list[list[int]]]:
    """Finds the extents whose product with `ratio` rounds down to another integer in floats of `kind` than exactly.

    Below the limit that it gives, those are the multiples of the denominator within some ranges, which come out 1 less.
    """
    numerator, denominator = ratio.numerator, ratio.denominator
    # Any other product lies at least `1 / denominator` from an integer, which is more than its error below this.
    limit = min(int(1 / (np.finfo(kind).eps * numerator)), _MOST_MULTIPLES * denominator, INT_MAX)
    counts = np.arange(divide_up(limit, denominator))
    is_short = (counts * denominator).astype(kind) * kind(float(ratio)) < counts * numerator
    edges = np.flatnonzero(np.diff(is_short, prepend=False, append=False)).reshape(-1, 2)
    return limit, ((edges - [0, 1]) * denominator).tolist()


def _is_multiple_within(extent: Any, step: int, low: int, high: int) -> bool:
    """Whether `extent` is a multiple of `step` from `low` to `high`.

    It takes one comparison, since a bundle refuses the extents that change the outcome of any. The distances to the two
    ends add up to `high - low` inside the range, and to more outside it.
    """
    return bool(extent % step + abs(extent - low) + abs(extent - high) == high - low)


def scaled_extent(extent: Any, factor: float, kind: Any = np.float64) -> Any:
    """`extent * factor`, rounded down. The product is taken in floats of `kind`, where 90 * 0.7 may be short of 63.

    A bundle's host computes extents in integers, by the fraction that `factor` stands for. The comparisons here make it
    refuse an extent for which that would give another size.
    """
    if not 0 < factor < math.inf:
        raise CallArgumentError(f"a scale factor must be positive, not {factor}")
    if not is_concrete([extent]):
        ratio = Fraction(factor).limit_denominator(_LARGEST_DENOMINATOR)
        size = extent * ratio.numerator // ratio.denominator
        if ratio == factor:
            # The product is exact while its numerator fits a float, and always if it only moves the exponent.
            most = 2 << np.finfo(kind).nmant
            if ratio.numerator.bit_count() == 1 or most > INT_MAX or extent * ratio.numerator < most:
                return size
        elif kind(float(ratio)) == factor:
            limit, ranges = _short_extents(ratio, kind)
            if extent < limit:
                is_short = any(_is_multiple_within(extent, ratio.denominator, low, high) for low, high in ranges)
                return size - 1 if is_short else size
    return math.floor(kind(plain(extent)) * kind(factor))
