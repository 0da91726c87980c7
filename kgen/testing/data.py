"""Random arrays that a few words describe, so that a counterexample can make them again."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import numpy as np

from kgen.arrays import conversion
from kgen.arrays.conversion import Host
from kgen.errors import ArgumentError, Error
from kgen.ir.types import DType, integer_range

FLOAT_PATTERNS = ("ramp", "whole", "positive", "normal")
INDEX_PATTERNS = ("sorted", "indices")
INTEGER_PATTERNS = (*INDEX_PATTERNS, "ramp", "whole")

_WHOLE_FLOATS = -4, 2**31
"""What stands for the range of a float type, where a pattern draws integers."""


class Sample(NamedTuple):
    """The description of a random array: the arguments of `sample`."""

    dtype: DType
    shape: tuple[int, ...]
    pattern: str
    seed: int
    below: int


def sample(dtype: Any, shape: tuple[int, ...], pattern: str = "normal", seed: int = 0, below: int = 1) -> Host:
    """Makes a NumPy array of test data, which is the same whenever the arguments are.

    The patterns are "ramp" (1 to 7, repeated), "whole" (-4 to 4), "positive" (1/8 to 1), "normal", "indices" (from 0,
    under `below`), "sorted" (those, in order) and "wide" (the whole range of an integer type).
    """
    element, random, size = conversion.as_dtype(dtype), np.random.default_rng(seed), math.prod(shape)
    least, most = _WHOLE_FLOATS if element.kind == "f" else integer_range(element)
    values: Host
    match pattern:
        case "ramp":
            values = np.arange(size) % 7 + 1
        case "whole":
            values = random.integers(max(least, -4), min(most, 4), size, endpoint=True)
        case "positive":
            values = random.uniform(0.125, 1, size)
        case "normal":
            values = random.standard_normal(size)
        case "indices" | "sorted":
            values = random.integers(0, min(max(below - 1, 0), most), size, endpoint=True)
            values = np.sort(values) if pattern == "sorted" else values
        case "wide":
            values = random.integers(least, most, size, endpoint=True)
        case _:
            raise ArgumentError(f"there is no pattern {pattern!r}")
    array = conversion.from_elements(conversion.to_elements(values.reshape(shape), element, "a sample"), element)
    if conversion.exact_type(array.dtype) != element:
        raise Error("NumPy needs ml_dtypes to hold bf16", remedy="Install it: pip install ml_dtypes")
    return array
