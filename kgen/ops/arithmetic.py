"""Pointwise arithmetic, comparisons, logic and the functions of the language.

Each is a function of scalars in the kernel language, which `apply` runs over arrays.
"""

import functools
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

import kgen as kg
from kgen.arrays.array import Array
from kgen.errors import ShapeError
from kgen.ir.types import integer_range
from kgen.ops.arguments import Data, as_dtype, integer, named, number, op
from kgen.ops.elementwise import Function, apply, in_kernels

_EXACT_POWERS = frozenset({-2, -1, 0, 0.5, 1, 2, 3, 4})
"""Exponents that are worth a kernel of their own, which only multiplies."""


def _unary(name: str, function: Function, doc: str | None = None) -> Callable[[Data], Any]:
    """The op that applies a scalar function to one operand."""
    made = op(operands=("x",))(named(lambda x: apply(function, x), name, doc or function.__doc__))
    return in_kernels(lambda x: function(x))(made)


def _binary(name: str, function: Function, doc: str | None = None) -> Callable[[Data, Data], Any]:
    """The op that applies a scalar function to two operands."""
    made = op(operands=("a", "b"))(named(lambda a, b: apply(function, a, b), name, doc or function.__doc__))
    return in_kernels(lambda a, b: function(a, b))(made)


def _arithmetic(name: str, function: Function, doc: str | None = None) -> Callable[[Data, Data], Any]:
    """A binary op that keeps the type of an integer array, and so checks that a Python integer fits that."""

    def checked(a: Data, b: Data) -> Any:
        if isinstance(b, int) or isinstance(a, int):
            check_numbers(a, b)
        return apply(function, a, b)

    made = op(operands=("a", "b"))(named(checked, name, doc or function.__doc__))
    return in_kernels(lambda a, b: function(a, b))(made)


def _narrow_range(x: Any) -> tuple[int, int] | None:
    """The range of an array of narrow integers, else None.

    Kernels carry those in 32 bits, and check a scalar only against 32.
    """
    return integer_range(x.dtype) if type(x) is Array and x.itemsize < 4 and x.dtype.kind in "iu" else None


def check_number(value: int, x: Any) -> None:
    """Refuses a Python integer that the type of `x` cannot hold, as NumPy does."""
    if (limits := _narrow_range(x)) and not limits[0] <= value <= limits[1]:
        raise ShapeError(f"{x.dtype} cannot hold {value}", remedy="Widen the array with .astype(kg.i32).")


def check_numbers(a: Any, b: Any) -> None:
    """Applies `check_number` to whichever of two operands is a Python integer."""
    if isinstance(b, int):
        check_number(b, a)
    elif isinstance(a, int):
        check_number(a, b)


abs = _unary("abs", kg.abs)
sign = _unary("sign", kg.sign)
floor = _unary("floor", kg.floor)
ceil = _unary("ceil", kg.ceil)
sqrt = _unary("sqrt", kg.sqrt)
rsqrt = _unary("rsqrt", kg.rsqrt)
exp = _unary("exp", kg.exp)
exp2 = _unary("exp2", kg.exp2)
expm1 = _unary("expm1", kg.expm1)
log = _unary("log", kg.log)
log2 = _unary("log2", kg.log2)
log1p = _unary("log1p", kg.log1p)
sin = _unary("sin", kg.sin)
cos = _unary("cos", kg.cos)
tan = _unary("tan", kg.tan)
tanh = _unary("tanh", kg.tanh)
sigmoid = _unary("sigmoid", kg.sigmoid)
erf = _unary("erf", kg.erf)
erfc = _unary("erfc", kg.erfc)
isnan = _unary("isnan", kg.isnan)
isinf = _unary("isinf", kg.isinf)
isfinite = _unary("isfinite", kg.isfinite)
popcount = _unary("popcount", kg.popcount)
clz = _unary("clz", kg.clz)
asin = _unary("asin", kg.asin)
acos = _unary("acos", kg.acos)
atan = _unary("atan", kg.atan)
sinh = _unary("sinh", kg.sinh)
cosh = _unary("cosh", kg.cosh)
asinh = _unary("asinh", kg.asinh)
acosh = _unary("acosh", kg.acosh)
atanh = _unary("atanh", kg.atanh)
log10 = _unary("log10", kg.log10)
trunc = _unary("trunc", kg.trunc)
lgamma = _unary("lgamma", kg.lgamma)
erfinv = _unary("erfinv", kg.erfinv)
ctz = _unary("ctz", kg.ctz)
minimum = _arithmetic("minimum", kg.minimum)
maximum = _arithmetic("maximum", kg.maximum)
atan2 = _binary("atan2", kg.atan2)
hypot = _binary("hypot", kg.hypot)
copysign = _binary("copysign", kg.copysign)
fmod = _arithmetic("fmod", kg.fmod)
mulhi = _binary("mulhi", kg.mulhi)

add = _arithmetic("add", operator.add, "The sum, `a + b`.")
subtract = _arithmetic("subtract", operator.sub, "The difference, `a - b`.")
multiply = _arithmetic("multiply", operator.mul, "The product, `a * b`.")
divide = _binary("divide", operator.truediv, "The quotient, `a / b`, which is a float for integers too.")
floor_divide = _arithmetic("floor_divide", operator.floordiv, "The quotient rounded down, `a // b`.")
remainder = _arithmetic("remainder", operator.mod, "The remainder, `a % b`, which has the sign of `b`.")
negative = _unary("negative", operator.neg, "The negation, `-x`.")
positive = _unary("positive", lambda x: +x, "A copy of `x`, which is `+x`.")
square = _unary("square", lambda x: x * x, "`x * x`.")
reciprocal = _unary("reciprocal", lambda x: 1 / x, "`1 / x`, a float for integers too.")

equal = _binary("equal", operator.eq, "Whether `a == b`.")
not_equal = _binary("not_equal", operator.ne, "Whether `a != b`.")
less = _binary("less", operator.lt, "Whether `a < b`.")
less_equal = _binary("less_equal", operator.le, "Whether `a <= b`.")
greater = _binary("greater", operator.gt, "Whether `a > b`.")
greater_equal = _binary("greater_equal", operator.ge, "Whether `a >= b`.")

logical_and = _binary("logical_and", lambda a, b: (a != 0) & (b != 0), "Whether neither is zero.")
logical_or = _binary("logical_or", lambda a, b: (a != 0) | (b != 0), "Whether either is not zero.")
logical_xor = _binary("logical_xor", lambda a, b: (a != 0) ^ (b != 0), "Whether just one is zero.")
logical_not = _unary("logical_not", lambda x: x == 0, "Whether `x` is zero.")
bitwise_and = _arithmetic("bitwise_and", operator.and_, "The bits that both have, `a & b`.")
bitwise_or = _arithmetic("bitwise_or", operator.or_, "The bits that either has, `a | b`.")
bitwise_xor = _arithmetic("bitwise_xor", operator.xor, "The bits that just one has, `a ^ b`.")
invert = _unary("invert", operator.invert, "`x` with every bit flipped, `~x`.")
left_shift = _arithmetic("left_shift", operator.lshift, "`a` shifted left by `b` bits, `a << b`.")
right_shift = _arithmetic("right_shift", operator.rshift, "`a` shifted right by `b` bits, `a >> b`.")


@functools.lru_cache(None, typed=True)
def _raised_to(exponent: float) -> Function:
    """The scalar function that has this exponent as a constant."""
    return lambda x, _: x**exponent


def power_function(base: Any, exponent: Any) -> Function:
    """The scalar function for `base ** exponent`."""
    is_integral = isinstance(base, int) or (hasattr(base, "dtype") and base.dtype.kind in "iub")
    if is_integral and isinstance(exponent, int | np.integer) and exponent < 0:
        raise ShapeError("an integer cannot be raised to a negative power", remedy="Convert it with .astype(kg.f32).")
    return _raised_to(exponent) if type(exponent) in (int, float) and exponent in _EXACT_POWERS else operator.pow


@in_kernels(lambda a, b: a**b)
@op(operands=("a", "b"))
def power(a: Data, b: Data) -> Any:
    """`a ** b`."""
    check_numbers(a, b)
    return apply(power_function(a, b), a, b)


def _round_scaled(x: Any, scale: Any) -> Any:
    """Rounds to a multiple of `1 / scale`."""
    return kg.round(x * scale) / scale if x.dtype.kind == "f" else x


def _round_coarsely(x: Any, step: Any) -> Any:
    """Rounds to a multiple of `step`, ties to even. Integers never pass through a float."""
    if x.dtype.kind == "f":
        return kg.round(x / step) * step
    count, rest = x // step, x % step
    rounds_up = (rest > step - rest) | ((rest == step - rest) & (count % 2 == 1))
    return (count + rounds_up) * step


def _rounded(x: Any, decimals: int = 0) -> Any:
    if decimals < 0:
        return _round_coarsely(x, 10**-decimals)
    return _round_scaled(x, 10.0**decimals) if decimals else kg.round(x)


@in_kernels(_rounded)
@op(operands=("x",))
def round(x: Data, decimals: int = 0) -> Any:
    """Rounds to so many decimal places, ties to even, and keeps the type."""
    decimals = integer(decimals, "decimals")
    if decimals < 0:
        return apply(_round_coarsely, x, 10**-decimals)
    return apply(_round_scaled, x, 10.0**decimals) if decimals else apply(kg.round, x)


def _at_least(x: Any, low: Any) -> Any:
    """`maximum(x, low)`, but an element on the bound keeps all of its gradient, as in PyTorch."""
    return kg.where(x >= low, x, kg.maximum(x, low))


def _at_most(x: Any, high: Any) -> Any:
    return kg.where(x <= high, x, kg.minimum(x, high))


def _clipped(x: Any, min: Any = None, max: Any = None) -> Any:
    raised = x if min is None else _at_least(x, min)
    return raised if max is None else _at_most(raised, max)


@in_kernels(_clipped)
@op(operands=("x", "min", "max"))
def clip(x: Data, min: Data = None, max: Data = None) -> Any:
    """`minimum(maximum(x, min), max)`. A bound that is None is left out."""
    # A bound beyond its own end of the type binds nothing, and is harmless.
    if isinstance(min, int) and _narrow_range(x) and min > 0:
        check_number(min, x)
    if isinstance(max, int) and _narrow_range(x) and max < 0:
        check_number(max, x)
    if min is None:
        return positive(x) if max is None else apply(_at_most, x, max)
    return apply(_at_least, x, min) if max is None else apply(_clipped, x, min, max)


@functools.cache
def _bits_as(dtype: Any) -> Function:
    return lambda x: kg.bitcast(x, dtype)


@in_kernels(lambda x, dtype: kg.bitcast(x, dtype))
@op("x")
def bitcast(x: Data, dtype: Any) -> Any:
    """The bits of `x`, as another type of the same size."""
    return apply(_bits_as(as_dtype(dtype)), x)


_LARGEST = {"f32": (2 - 2.0**-23) * 2.0**127, "f16": 65504.0, "bf16": (2 - 2.0**-7) * 2.0**127}
"""The largest finite number of each float type."""


def _made_finite(x: Any, nan: Any = 0.0, posinf: Any = None, neginf: Any = None) -> Any:
    if x.dtype.kind != "f":
        return x
    high = _LARGEST[x.dtype.name] if posinf is None else posinf
    low = -_LARGEST[x.dtype.name] if neginf is None else neginf
    return kg.where(kg.isnan(x), nan, kg.where(kg.isinf(x), kg.where(x > 0, high, low), x)).astype(x.dtype)


@in_kernels(_made_finite)
@op("x")
def nan_to_num(x: Data, *, nan: float = 0.0, posinf: float | None = None, neginf: float | None = None) -> Any:
    """Replaces NaN and the two infinities. By default those become the finite extremes of the type."""
    largest = _LARGEST.get(x.dtype.name, 0.0)
    high = largest if posinf is None else number(posinf, "posinf")
    low = -largest if neginf is None else number(neginf, "neginf")
    return apply(_made_finite, x, number(nan, "nan"), high, low)
