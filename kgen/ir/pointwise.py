"""The scalar ops of the tensor IR: their type rules, and their meaning as NumPy functions.

Operands share one type, shift counts too; `where` takes a bool first. Values of narrow types are held in their carrier.
The meaning is NumPy's, and where NumPy has none or leaves it to the platform:

- Integer `// 0` and `% 0` give 0.
- A shift by a negative count, or by the width or more, shifts every bit out.
- An integer to a negative power is the true result truncated: 0, unless the base is 1 or -1.
- A cast from float to integer truncates, and saturates at the target's range; NaN gives 0.
- `branch` changes nothing. It marks the condition of an arm, whose work may be skipped where no element takes it.
- `popcount`, `clz` and `ctz` see the bits of the whole type, and give that type.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kgen.interrupts import ignoring_float_errors
from kgen.ir.nodes import Node
from kgen.ir.types import DType, bf16, boolean, carrier, integer_range

Array = NDArray[Any]
"""A NumPy array. Nothing in the IR knows of `kg.Array`."""
Number = bool | int | float


@dataclass(frozen=True, slots=True)
class Pointwise:
    """The type rule and the meaning of one pointwise op."""

    arity: int
    kinds: str
    """The letters of the kinds of type that the operands may have, as in `DType.kind`."""
    function: Callable[..., Any] | None
    """The op on NumPy arrays. None for `cast` and `bitcast`, whose meaning depends on the result's type."""
    gives_bool: bool = False


def accepts(op: str, dtype: DType, arg_types: Sequence[DType]) -> bool:
    """Whether `op` may give `dtype` from operands of these types."""
    rule = POINTWISE[op]
    if len(arg_types) != rule.arity:
        return False
    if rule.function is None:
        return op == "cast" or dtype.itemsize == arg_types[0].itemsize
    shared = arg_types[-1]
    expected = [boolean, shared, shared] if op == "where" else [shared] * rule.arity
    return (
        list(arg_types) == expected
        and shared == carrier(shared)
        and shared.kind in rule.kinds
        and dtype == (boolean if rule.gives_bool else shared)
    )


@ignoring_float_errors
def evaluate(op: str, dtype: DType, args: Sequence[Array], arg_types: Sequence[DType]) -> Array:
    """Applies an op to NumPy arrays, and gives values of `dtype` in its carrier.

    The result of a conversion may share memory with its operand.
    """
    if function := POINTWISE[op].function:
        return np.asarray(function(*args))
    if op == "cast":
        return _cast(np.asarray(args[0]), dtype)
    bits = to_storage(np.asarray(args[0]), arg_types[0])
    return np.asarray(bits != 0) if dtype == boolean else from_storage(bits.view(storage_type(dtype)), dtype)


def evaluate_host(node: Node, values: Mapping[str, Any]) -> Number:
    """The value of a node that the host can compute, given extents and scalars by name.

    Such a node depends on const, size, scalar and pointwise nodes alone.
    """
    known: dict[Node, Array] = {}
    pending = [node]  # A stack, since a chain of nodes may be longer than Python lets calls nest.
    while pending:
        top = pending[-1]
        if missing := [arg for arg in top.args if arg not in known]:
            pending += missing
            continue
        pending.pop()
        if top not in known:
            args, types = [known[arg] for arg in top.args], [arg.dtype for arg in top.args]
            known[top] = evaluate(top.op, top.dtype, args, types) if args else evaluate_leaf(top, values)
    result: Number = known[node].item()
    return result


@ignoring_float_errors
def evaluate_leaf(node: Node, values: Mapping[str, Any]) -> Array:
    """The value of a const, size or scalar node. Integers that do not fit wrap."""
    if node.op == "const":
        return np.array(node.attrs["value"], storage_type(carrier(node.dtype)))
    value = node.attrs["expr"].evaluate(values) if node.op == "size" else values[node.attrs["name"]]
    if isinstance(value, int) and node.dtype.kind != "b":
        value = float(value) if node.dtype.kind == "f" else np.uint64(value % 2**64)
    return _cast(np.asarray(value), node.dtype)


@functools.cache
def storage_type(dtype: DType) -> np.dtype[Any]:
    """The NumPy type of an element in memory. That of bf16 is its bits."""
    return np.dtype("u2" if dtype == bf16 else f"{dtype.kind}{dtype.itemsize}")


def from_storage(elements: Array, dtype: DType) -> Array:
    """Widens elements of `dtype`, as they lie in memory, to their carrier."""
    if dtype == bf16:
        return np.asarray(elements.astype(np.uint32) << np.uint32(16)).view(np.float32)
    return elements.astype(storage_type(carrier(dtype)), copy=False)


@ignoring_float_errors
def to_storage(values: Array, dtype: DType) -> Array:
    """Narrows carrier values to elements of `dtype` in memory: floats round to nearest even, and integers wrap."""
    if dtype == bf16:
        return _round_to_bf16(values)
    return values.astype(storage_type(dtype), copy=False)


def _round_to_bf16(values: Array) -> Array:
    """The bits of the bf16 nearest to each f32. A bf16 is the upper half of an f32."""
    fraction_bits, quiet_bit, just_under_half = 0x7F, 0x40, 0x7FFF
    bits = values.view(np.uint32)
    upper = bits >> 16
    # A tie carries into the upper half only if that is odd.
    rounded = np.add(bits, just_under_half + (upper & 1)) >> 16
    # Rounding a NaN would carry into its sign, and truncating could leave the bits of infinity.
    as_nan = np.where(upper & fraction_bits, upper, upper | quiet_bit)
    return np.where(np.isnan(values), as_nan, rounded).astype(np.uint16)


def _cast(x: Array, dtype: DType) -> Array:
    """Converts values to `dtype`, and gives them in its carrier. Floats saturate on their way to an integer type."""
    wide = storage_type(carrier(dtype))
    if x.dtype.kind == "f" and dtype.kind in "iu":
        low, high = integer_range(dtype)
        above = x >= float(high + 1)
        inside = np.where(above | np.isnan(x), 0, np.maximum(x, float(low)))
        return np.where(above, wide.type(high), inside.astype(wide))
    return from_storage(to_storage(x.astype(wide, copy=False), dtype), dtype)


def _power(base: Array, exponent: Array) -> Any:
    """`base ** exponent`, also for an integer to a negative power, which NumPy refuses."""
    if np.ndim(exponent) == 0 and exponent == 2:
        return np.square(base)
    if base.dtype.kind == "f":
        return np.power(base, exponent)
    negative = exponent < 0
    return np.where(negative & (np.abs(base) != 1), 0, np.power(base, np.where(negative, exponent & 1, exponent)))


def _unsigned(x: Array) -> Array:
    """The same bits, as unsigned integers."""
    return np.asarray(x).view(f"u{x.itemsize}")


def _popcount(x: Array) -> Any:
    return np.bitwise_count(_unsigned(x)).astype(x.dtype)


def _leading_zeros(x: Array) -> Any:
    """Counts leading zeros, by copying the highest set bit into all below it and counting the zeros that are left."""
    smeared = _unsigned(x)
    for step in 1, 2, 4, 8, 16, 32:
        smeared = smeared | (smeared >> step)
    return np.bitwise_count(~smeared).astype(x.dtype)


def _high_product(a: Array, b: Array) -> Any:
    """The upper half of the double-width product of two integers."""
    if a.itemsize == 4:
        return (np.multiply(a, b, dtype=f"{a.dtype.kind}8") >> 32).astype(a.dtype)
    # NumPy has no 128-bit integers, so this is long multiplication with 32-bit digits.
    digit = 0xFFFFFFFF
    a_high, a_low, b_high, b_low = a >> 32, a & digit, b >> 32, b & digit
    carry = ((_unsigned(a_low) * _unsigned(b_low)) >> 32).astype(np.int64)
    first_cross = a_high * b_low + carry
    second_cross = a_low * b_high + (first_cross & digit)
    return a_high * b_high + (first_cross >> 32) + (second_cross >> 32)


def _sigmoid(x: Array) -> Any:
    return 1 / (1 + np.exp(-x))


_ERFC_VANISHES = 11.0
"""Beyond this, `erfc` is below the least f32."""
_ERFC_DEGREE = 15
"""The degree of the fit, at which its error is far below the rounding of an f32."""
_ERFINV_STEPS = 4
"""Each step of Newton's method doubles the digits, and the first guess has one."""


@functools.cache
def _erfc_polynomial() -> list[float]:
    """The coefficients of a polynomial from which `erf` and `erfc` are computed, since NumPy has neither.

    They are those of `g`, highest power first, where `erfc(x) = exp(-x * (x + g(1 / (2 + x))))` for `x >= 0`.
    """
    from numpy.polynomial import Chebyshev, Polynomial

    def exact(points: Array) -> Array:
        return np.array([-math.log(math.erfc(x)) / x - x for x in 1 / points - 2])

    fit = Chebyshev.interpolate(exact, _ERFC_DEGREE, domain=(1 / (2 + _ERFC_VANISHES), 1 / 2))
    return [float(c) for c in fit.convert(kind=Polynomial).coef[::-1]]


def _log_erfc_of_magnitude(x: Array) -> Any:
    """`log(erfc(abs(x)))`, in float64."""
    magnitude = np.minimum(np.abs(x, dtype=np.float64), _ERFC_VANISHES)
    point, total = 1 / (2 + magnitude), np.zeros_like(magnitude)
    for coefficient in _erfc_polynomial():
        total *= point
        total += coefficient
    return -magnitude * (magnitude + total)


def _erf(x: Array) -> Any:
    return np.copysign(np.expm1(_log_erfc_of_magnitude(x)).astype(np.float32), x)


def _erfc(x: Array) -> Any:
    tail = np.exp(_log_erfc_of_magnitude(x))
    return np.where(x < 0, 2 - tail, tail).astype(np.float32)


def _erfinv(x: Array) -> Any:
    """The inverse of `erf`, by Newton's method on `log(erfc(y)) == log(1 - abs(x))`."""
    size = np.abs(x, dtype=np.float64)
    y = np.sqrt(-math.pi / 4 * np.log1p(-size * size))
    for _ in range(_ERFINV_STEPS):
        log_erfc = _log_erfc_of_magnitude(y)
        y = y + (log_erfc - np.log1p(-size)) * np.exp(y * y + log_erfc) * (math.sqrt(math.pi) / 2)
    return np.copysign(np.where(size == 1, np.inf, y).astype(x.dtype), x)


def _lgamma(x: Array) -> Any:
    """`log(abs(gamma(x)))`, which is infinite at the poles, where `math.lgamma` would raise."""
    is_pole = (x <= 0) & (x == np.floor(x))
    values = np.vectorize(math.lgamma, otypes=[np.float64])(np.where(is_pole, 1, x))
    return np.where(is_pole, np.inf, values).astype(x.dtype)


def _trailing_zeros(x: Array) -> Any:
    return _popcount(~x & np.subtract(x, 1))


_NUMBERS, _INTEGERS, _BITS, _ALL = "fiu", "iu", "iub", "fiub"

POINTWISE: dict[str, Pointwise] = {
    "add": Pointwise(2, _NUMBERS, np.add),
    "sub": Pointwise(2, _NUMBERS, np.subtract),
    "mul": Pointwise(2, _NUMBERS, np.multiply),
    "div": Pointwise(2, "f", np.divide),
    "floordiv": Pointwise(2, _NUMBERS, np.floor_divide),
    "mod": Pointwise(2, _NUMBERS, np.remainder),
    "fmod": Pointwise(2, _NUMBERS, np.fmod),
    "pow": Pointwise(2, _NUMBERS, _power),
    "neg": Pointwise(1, _NUMBERS, np.negative),
    "abs": Pointwise(1, _NUMBERS, np.abs),
    "sign": Pointwise(1, _NUMBERS, np.sign),
    "minimum": Pointwise(2, _NUMBERS, np.minimum),
    "maximum": Pointwise(2, _NUMBERS, np.maximum),
    "lt": Pointwise(2, _NUMBERS, np.less, gives_bool=True),
    "le": Pointwise(2, _NUMBERS, np.less_equal, gives_bool=True),
    "eq": Pointwise(2, _ALL, np.equal, gives_bool=True),
    "ne": Pointwise(2, _ALL, np.not_equal, gives_bool=True),
    "and": Pointwise(2, _BITS, np.bitwise_and),
    "or": Pointwise(2, _BITS, np.bitwise_or),
    "xor": Pointwise(2, _BITS, np.bitwise_xor),
    "not": Pointwise(1, _BITS, np.invert),
    "shl": Pointwise(2, _INTEGERS, np.left_shift),
    "shr": Pointwise(2, _INTEGERS, np.right_shift),
    "where": Pointwise(3, _ALL, np.where),
    "branch": Pointwise(1, "b", np.asarray),
    "floor": Pointwise(1, "f", np.floor),
    "ceil": Pointwise(1, "f", np.ceil),
    "round": Pointwise(1, "f", np.rint),
    "trunc": Pointwise(1, "f", np.trunc),
    "copysign": Pointwise(2, "f", np.copysign),
    "hypot": Pointwise(2, "f", np.hypot),
    "sqrt": Pointwise(1, "f", np.sqrt),
    "rsqrt": Pointwise(1, "f", lambda x: 1 / np.sqrt(x)),
    "exp": Pointwise(1, "f", np.exp),
    "exp2": Pointwise(1, "f", np.exp2),
    "expm1": Pointwise(1, "f", np.expm1),
    "log": Pointwise(1, "f", np.log),
    "log2": Pointwise(1, "f", np.log2),
    "log10": Pointwise(1, "f", np.log10),
    "log1p": Pointwise(1, "f", np.log1p),
    "sin": Pointwise(1, "f", np.sin),
    "cos": Pointwise(1, "f", np.cos),
    "tan": Pointwise(1, "f", np.tan),
    "asin": Pointwise(1, "f", np.arcsin),
    "acos": Pointwise(1, "f", np.arccos),
    "atan": Pointwise(1, "f", np.arctan),
    "atan2": Pointwise(2, "f", np.arctan2),
    "sinh": Pointwise(1, "f", np.sinh),
    "cosh": Pointwise(1, "f", np.cosh),
    "tanh": Pointwise(1, "f", np.tanh),
    "asinh": Pointwise(1, "f", np.arcsinh),
    "acosh": Pointwise(1, "f", np.arccosh),
    "atanh": Pointwise(1, "f", np.arctanh),
    "sigmoid": Pointwise(1, "f", _sigmoid),
    "erf": Pointwise(1, "f", _erf),
    "erfc": Pointwise(1, "f", _erfc),
    "erfinv": Pointwise(1, "f", _erfinv),
    "lgamma": Pointwise(1, "f", _lgamma),
    "isnan": Pointwise(1, "f", np.isnan, gives_bool=True),
    "isinf": Pointwise(1, "f", np.isinf, gives_bool=True),
    "isfinite": Pointwise(1, "f", np.isfinite, gives_bool=True),
    "popcount": Pointwise(1, _INTEGERS, _popcount),
    "clz": Pointwise(1, _INTEGERS, _leading_zeros),
    "ctz": Pointwise(1, _INTEGERS, _trailing_zeros),
    "mulhi": Pointwise(2, _INTEGERS, _high_product),
    "cast": Pointwise(1, _ALL, None),
    "bitcast": Pointwise(1, _ALL, None),
}
