"""Pointwise ops. Each is a function of scalars in the kernel language, which `apply` runs over arrays."""

import functools
import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

import kgen as kg
from kgen.arrays.array import Array
from kgen.errors import CallArgumentError, ShapeError
from kgen.ir.types import integer_range
from kgen.ops.arguments import Data, as_dtype, integer, number, op
from kgen.ops.elementwise import Function, apply

_LINEAR_SOFTPLUS = 20.0
"""From here on, softplus(x) rounds to x."""
_EXACT_POWERS = frozenset({-2, -1, 0, 0.5, 1, 2, 3, 4})
"""Exponents that are worth a kernel of their own, which only multiplies."""


def _named(function: Function, name: str, doc: str | None, *operands: str) -> Function:
    function.__name__ = function.__qualname__ = name
    function.__doc__ = doc
    return op(operands=operands)(function)


def _unary(name: str, function: Function, doc: str | None = None) -> Callable[[Data], Any]:
    return _named(lambda x: apply(function, x), name, doc or function.__doc__, "x")


def _binary(name: str, function: Function, doc: str | None = None) -> Callable[[Data, Data], Any]:
    return _named(lambda a, b: apply(function, a, b), name, doc or function.__doc__, "a", "b")


def _arithmetic(name: str, function: Function) -> Callable[[Data, Data], Any]:
    """A binary op that gives an integer array's own type with a Python integer."""

    def checked(a: Data, b: Data) -> Any:
        if isinstance(b, int) or isinstance(a, int):
            check_numbers(a, b)
        return apply(function, a, b)

    return _named(checked, name, function.__doc__, "a", "b")


def _narrow_range(x: Any) -> tuple[int, int] | None:
    """Kernels carry narrow integers in 32 bits, and so check a scalar only against those."""
    return integer_range(x.dtype) if type(x) is Array and x.itemsize < 4 and x.dtype.kind in "iu" else None


def check_number(value: int, x: Any) -> None:
    """As NumPy does, refuses a Python integer that the type of `x` cannot hold."""
    if (limits := _narrow_range(x)) and not limits[0] <= value <= limits[1]:
        raise ShapeError(f"{x.dtype} cannot hold {value}", remedy="Widen the array with .astype(kg.i32).")


def check_numbers(a: Any, b: Any) -> None:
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
minimum = _arithmetic("minimum", kg.minimum)
maximum = _arithmetic("maximum", kg.maximum)
atan2 = _binary("atan2", kg.atan2)
mulhi = _binary("mulhi", kg.mulhi)

add = _arithmetic("add", operator.add)
subtract = _arithmetic("subtract", operator.sub)
multiply = _arithmetic("multiply", operator.mul)
divide = _binary("divide", operator.truediv)
floor_divide = _arithmetic("floor_divide", operator.floordiv)
remainder = _arithmetic("remainder", operator.mod)
negative = _unary("negative", operator.neg)
positive = _unary("positive", lambda x: +x, "A copy.")
square = _unary("square", lambda x: x * x, "`x * x`.")
reciprocal = _unary("reciprocal", lambda x: 1 / x, "`1 / x`, a float for integers too.")

equal = _binary("equal", operator.eq)
not_equal = _binary("not_equal", operator.ne)
less = _binary("less", operator.lt)
less_equal = _binary("less_equal", operator.le)
greater = _binary("greater", operator.gt)
greater_equal = _binary("greater_equal", operator.ge)

logical_and = _binary("logical_and", lambda a, b: (a != 0) & (b != 0), "Whether neither is zero.")
logical_or = _binary("logical_or", lambda a, b: (a != 0) | (b != 0), "Whether either is not zero.")
logical_xor = _binary("logical_xor", lambda a, b: (a != 0) ^ (b != 0), "Whether just one is zero.")
logical_not = _unary("logical_not", lambda x: x == 0, "Whether `x` is zero.")
bitwise_and = _arithmetic("bitwise_and", operator.and_)
bitwise_or = _arithmetic("bitwise_or", operator.or_)
bitwise_xor = _arithmetic("bitwise_xor", operator.xor)
invert = _unary("invert", operator.invert)
left_shift = _arithmetic("left_shift", operator.lshift)
right_shift = _arithmetic("right_shift", operator.rshift)

relu = _unary("relu", lambda x: kg.where(x <= 0, 0, x), "`maximum(x, 0)`.")
silu = _unary("silu", lambda x: x * kg.sigmoid(x), "`x * sigmoid(x)`.")


@functools.lru_cache(None, typed=True)
def _raised_to(exponent: float) -> Function:
    return lambda x, _: x**exponent


def power_function(base: Any, exponent: Any) -> Function:
    """The scalar function for `base ** exponent`."""
    is_integral = isinstance(base, int) or (hasattr(base, "dtype") and base.dtype.kind in "iub")
    if is_integral and isinstance(exponent, int | np.integer) and exponent < 0:
        raise ShapeError("an integer cannot be raised to a negative power", remedy="Convert it with .astype(kg.f32).")
    return _raised_to(exponent) if type(exponent) in (int, float) and exponent in _EXACT_POWERS else operator.pow


@op(operands=("a", "b"))
def power(a: Data, b: Data) -> Any:
    """`a ** b`."""
    check_numbers(a, b)
    return apply(power_function(a, b), a, b)


def _round_scaled(x: Any, scale: Any) -> Any:
    return kg.round(x * scale) / scale


def _round_coarsely(x: Any, step: Any) -> Any:
    if x.dtype.kind == "f":
        return kg.round(x / step) * step
    count, rest = x // step, x % step
    return (count + ((rest > step - rest) | ((rest == step - rest) & (count & 1 == 1)))) * step


@op(operands=("x",))
def round(x: Data, decimals: int = 0) -> Any:
    """Rounds to so many decimal places, ties to even, and keeps the type."""
    decimals = integer(decimals, "decimals")
    if decimals < 0:
        return apply(_round_coarsely, x, 10**-decimals)
    if decimals and (isinstance(x, float) or (not isinstance(x, int) and x.dtype.kind == "f")):
        return apply(_round_scaled, x, 10.0**decimals)
    return apply(kg.round, x)


def _at_least(x: Any, low: Any) -> Any:
    """An element on the bound keeps all of its gradient, as in PyTorch. `maximum` alone would share it."""
    return kg.where(x >= low, x, kg.maximum(x, low))


def _at_most(x: Any, high: Any) -> Any:
    return kg.where(x <= high, x, kg.minimum(x, high))


def _between(x: Any, low: Any, high: Any) -> Any:
    return _at_most(_at_least(x, low), high)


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
    return apply(_at_least, x, min) if max is None else apply(_between, x, min, max)


@functools.cache
def _bits_as(dtype: Any) -> Function:
    return lambda x: kg.bitcast(x, dtype)


@op("x")
def bitcast(x: Data, dtype: Any) -> Any:
    """The bits of `x`, as another type of the same size."""
    return apply(_bits_as(as_dtype(dtype)), x)


def _gelu(x: Any) -> Any:
    # 1 + erf(x) would lose all its digits in the negative tail.
    return 0.5 * x * kg.erfc(x * -math.sqrt(0.5))


def _gelu_by_tanh(x: Any) -> Any:
    return x * kg.sigmoid(math.sqrt(8 / math.pi) * x * (1 + 0.044715 * x * x))


@op(operands=("x",))
def gelu(x: Data, approximate: str = "none") -> Any:
    """`x` times the normal distribution function at `x`. `approximate="tanh"` gives the usual approximation."""
    if approximate not in ("none", "tanh"):
        raise CallArgumentError(f'approximate must be "none" or "tanh", not {approximate!r}')
    return apply(_gelu if approximate == "none" else _gelu_by_tanh, x)


def _softplus(x: Any, beta: Any, threshold: Any) -> Any:
    scaled = x * beta
    return kg.where(scaled > threshold, x, kg.log1p(kg.exp(kg.minimum(scaled, threshold))) / beta)


@op(operands=("x",))
def softplus(x: Data, beta: float = 1.0, threshold: float = 20.0) -> Any:
    """`log(1 + exp(beta * x)) / beta`, and `x` itself where `beta * x` is above `threshold`."""
    return apply(_softplus, x, number(beta, "beta"), min(number(threshold, "threshold"), _LINEAR_SOFTPLUS))
