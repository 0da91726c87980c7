"""Pointwise ops on Python numbers and on extents, which are worked out at compile time and exactly."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from kgen.compiler.frontend.values import Number, UnrolledCounter
from kgen.interrupts import ignoring_float_errors
from kgen.ir import index
from kgen.ir.index import Expr
from kgen.ir.pointwise import POINTWISE

LONGEST_INTEGER = 4096
"""The most bits of an integer that is worked out at compile time. A longer one is taken to be a mistake."""
_LONGEST_EXPR = 600
"""The most characters of an index expression. Longer ones become nodes, so that a long chain takes linear time."""
_MOST_FACTORS = 4
"""The highest power that is multiplied out, and the most terms of its base, since the terms multiply."""

PYTHON_OPERATORS: dict[str, Callable[..., Any]] = {
    "add": operator.add, "sub": operator.sub, "mul": operator.mul, "div": operator.truediv,
    "floordiv": operator.floordiv, "mod": operator.mod, "pow": operator.pow, "neg": operator.neg,
    "lt": operator.lt, "le": operator.le, "eq": operator.eq, "ne": operator.ne,
    "and": operator.and_, "or": operator.or_, "xor": operator.xor, "shl": operator.lshift, "shr": operator.rshift,
}  # fmt: skip

_ON_NUMBERS: dict[str, Callable[..., Any]] = PYTHON_OPERATORS | {
    "abs": abs,
    "not": lambda x: not x if isinstance(x, bool) else ~x,
    "where": lambda condition, a, b: _common_type(a, b)(a if condition else b),
    "minimum": lambda a, b: _common_type(a, b)(a if a <= b or a != a else b),
    "maximum": lambda a, b: _common_type(a, b)(a if a >= b or a != a else b),
    "sign": lambda x: x if x != x else _common_type(x, 0)(int(x > 0) - int(x < 0)),
    "erf": math.erf,
    "erfc": math.erfc,
    "float": float,
    "int": int,
}


def _common_type(a: Number, b: Number) -> type:
    if isinstance(a, float) or isinstance(b, float):
        return float
    return bool if isinstance(a, bool) and isinstance(b, bool) else int


def fold_numbers(op: str, args: Sequence[Any]) -> Number | None:
    """The result of a pointwise op on numbers: Python's answer, or the device's where Python has none.

    It is None if the op needs a type with a width. An integer that is too large to be meant raises OverflowError.
    """
    integers = not any(isinstance(x, float) for x in args)
    if op in POINTWISE and "f" not in POINTWISE[op].kinds and not (integers and op in _ON_NUMBERS):
        return None
    if integers and op in ("pow", "shl", "mul"):
        a, b = args
        bits = {"pow": (a.bit_length() - 1) * b, "shl": b, "mul": a.bit_length() + b.bit_length()}[op]
        if bits > LONGEST_INTEGER:
            raise OverflowError
    result: Any = None
    if op in _ON_NUMBERS:
        try:
            result = _ON_NUMBERS[op](*args)
        except (ArithmeticError, ValueError):
            if integers and op in ("floordiv", "mod", "shl", "shr"):
                result = -1 if op == "shr" and args[0] < 0 else 0
    elif integers and op in ("floor", "ceil", "round", "trunc"):
        result = args[0]
    elif integers and op == "fmod":
        a, b = args
        result = _c_remainder(a, b)
    if result is None or isinstance(result, complex):
        function = POINTWISE[op].function if op in POINTWISE else None
        if function is None:
            raise OverflowError
        result = call_quietly(function, *(np.float64(x) for x in args)).item()
    number: Number = UnrolledCounter(result) if type(result) is int and UnrolledCounter in map(type, args) else result
    return number


@ignoring_float_errors
def call_quietly(function: Callable[..., Any], *args: Any) -> Any:
    """Calls a function with NumPy's warnings of overflow and NaN turned off."""
    return function(*args)


def _c_remainder(a: int, b: int) -> int:
    """The remainder with the sign of the dividend, as in C. It is 0 for a divisor of 0."""
    size = abs(a) % abs(b) if b else 0
    return -size if a < 0 else size


def fold_exprs(op: str, args: Sequence[Expr]) -> Expr | None:
    """Applies an integer op in the index algebra. None unless it has a short form there."""
    result = _on_exprs(op, args[0], args[-1])
    return result if result is not None and len(str(result)) <= _LONGEST_EXPR else None


def _on_exprs(op: str, a: Expr, b: Expr) -> Expr | None:
    count = b.literal
    match op:
        case "add" | "sub" | "mul":
            result: Expr = PYTHON_OPERATORS[op](a, b)
            return result
        case "neg":
            return -a
        case "abs":
            return index.maximum(a, -a)
        case "minimum":
            return index.minimum(a, b)
        case "maximum":
            return index.maximum(a, b)
        case "floordiv" | "mod" if b.low >= 0:
            return a // b if op == "floordiv" else a % b
        case "floordiv" | "mod":
            # The algebra has no negative divisors, so each sign gets a term. The other term divides by 0, and is 0.
            up, down = index.maximum(b, 0), index.maximum(-b, 0)
            return a // up + -a // down if op == "floordiv" else a % up - -a % down
        case "pow" if count is not None and 0 <= count <= _MOST_FACTORS and len(a.terms) <= _MOST_FACTORS:
            return index.product([a] * count)
        case "shl" | "shr" if count is not None and 0 <= count < 31:
            return a * (1 << count) if op == "shl" else a // (1 << count)
    return None
