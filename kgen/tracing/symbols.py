"""Integers that stand for the named extents and the scalars of a signature, while a Python function is recorded.

Arithmetic builds expressions. A comparison that cannot be proved is answered from typical values, and that answer
becomes a check in the manifest: so a bundle may refuse a call, but never takes the wrong path for it.
"""

from __future__ import annotations

import math
import operator
from collections import Counter
from collections.abc import Callable, Mapping
from typing import Any, NoReturn

from kgen.arrays.array import Array
from kgen.errors import CompileError
from kgen.ir.index import Expr, as_expr, at_most, total
from kgen.runtime.symbolic import Placeholder, Symbolic

_SIGNS = {"eq": "==", "ne": "!=", "lt": "<", "le": "<="}
Condition = tuple[str, Expr, Expr]


class Assumptions:
    """What one recording has taken for granted. `probes` has a value for each symbol, and `names` a name."""

    def __init__(self, probes: Mapping[str, int], names: Mapping[str, str]) -> None:
        self.probes, self._names = probes, names
        self.conditions: dict[Condition, None] = {}

    def number(self, value: Expr) -> Any:
        return Extent(value, self) if value.literal is None else value.literal

    def show(self, value: Expr) -> str:
        text = repr(value)
        for symbol in sorted(self._names, key=len, reverse=True):
            text = text.replace(symbol, self._names[symbol])
        return text

    def describe(self, condition: Condition) -> str:
        op, a, b = condition
        return f"{self.show(a)} {_SIGNS[op]} {self.show(b)}"

    def equal(self, a: Expr, b: Expr) -> bool:
        if a == b or at_most(a + 1, b) or at_most(b + 1, a):
            return a == b
        holds = a.evaluate(self.probes) == b.evaluate(self.probes)
        self.conditions["eq" if holds else "ne", a, b] = None
        return holds

    def less(self, a: Expr, b: Expr) -> bool:
        if at_most(a + 1, b) or at_most(b, a):
            return at_most(a + 1, b)
        holds = a.evaluate(self.probes) < b.evaluate(self.probes)
        self.conditions[("lt", a, b) if holds else ("le", b, a)] = None
        return holds

    def divide(self, a: Expr, b: Expr) -> tuple[Expr, Expr]:
        if self.less(b, Expr(0)):
            quotient, remainder = self.divide(-a, -b)
            return quotient, -remainder
        if self.equal(b, Expr(0)):
            raise ZeroDivisionError("integer division or modulo by zero")
        if (exact := _exact_quotient(a, b)) is not None:
            return exact, Expr(0)
        if b.low < 0:
            Extent(b, self).refuse()
        return divmod(a, b)


def _exact_quotient(a: Expr, b: Expr) -> Expr | None:
    """Where `b` is one product, and a factor of each term of `a`."""
    if a == b:
        return Expr(1)
    if a.constant or b.constant or len(b.terms) != 1:
        return None
    ((atoms, factor),) = b.terms
    parts = []
    for monomial, coefficient in a.terms:
        if coefficient % factor or Counter(atoms) - Counter(monomial):
            return None
        left = tuple(sorted((Counter(monomial) - Counter(atoms)).elements()))
        parts.append((Expr(0, ((left, 1),)) if left else Expr(1)) * (coefficient // factor))
    return total(parts)


def _binary(apply: Callable[[Assumptions, Expr, Expr], Any], reflected: bool = False) -> Callable[[Extent, Any], Any]:
    def method(self: Extent, other: Any) -> Any:
        if isinstance(other, float):
            self.refuse()
        if not isinstance(other, int | Extent) or getattr(other, "owner", self.owner) is not self.owner:
            return NotImplemented
        pair = self.value, expr_of(other)
        result = apply(self.owner, *(pair[::-1] if reflected else pair))
        return self.owner.number(result) if isinstance(result, Expr) else result

    return method


def expr_of(number: Any) -> Expr:
    return number.value if isinstance(number, Extent) else as_expr(operator.index(number))


class Extent(Symbolic):
    """It is no `int`, so that nothing can read a value from it unseen."""

    def __init__(self, value: Expr, owner: Assumptions) -> None:
        self.value, self.owner = value, owner

    def typical(self) -> int:
        return self.value.evaluate(self.owner.probes)

    def is_always(self, other: Any) -> bool:
        return self.value == expr_of(other)

    def refuse(self, *_: object, **__: object) -> NoReturn:
        remedy = "Write a number for it in the signature, or set it as a constant."
        raise CompileError(f"{self} is known only at run time, but is needed at compile time", remedy=remedy)

    def __repr__(self) -> str:
        return self.owner.show(self.value)

    def __hash__(self) -> int:
        # An op's cache must not answer for another recording, which would then miss its assumptions.
        return hash((self.value, id(self.owner)))

    def __bool__(self) -> bool:
        return not self.owner.equal(self.value, Expr(0))

    def __neg__(self) -> Any:
        return self.owner.number(-self.value)

    def __abs__(self) -> Any:
        return -self if self < 0 else self

    def __pow__(self, exponent: Any) -> Any:
        return math.prod([self] * exponent) if type(exponent) is int and exponent >= 0 else self.refuse()

    def __divmod__(self, other: Any) -> tuple[Any, Any]:
        return self // other, self % other

    __add__ = __radd__ = _binary(lambda _, a, b: a + b)
    __mul__ = __rmul__ = _binary(lambda _, a, b: a * b)
    __sub__, __rsub__ = _binary(lambda _, a, b: a - b), _binary(lambda _, a, b: b - a)
    __floordiv__, __rfloordiv__ = (_binary(lambda known, a, b: known.divide(a, b)[0], r) for r in (False, True))
    __mod__, __rmod__ = (_binary(lambda known, a, b: known.divide(a, b)[1], r) for r in (False, True))
    __lt__, __gt__ = (_binary(Assumptions.less, r) for r in (False, True))
    __ge__, __le__ = (_binary(lambda known, a, b: not known.less(a, b), r) for r in (False, True))
    __eq__ = _binary(Assumptions.equal)
    __index__ = __float__ = __array__ = __truediv__ = __rtruediv__ = __rpow__ = bit_length = refuse
    __and__ = __rand__ = __or__ = __ror__ = __lshift__ = __rlshift__ = __rshift__ = __rrshift__ = refuse


class Scalar(Placeholder):
    """A float or a flag of the signature. Python can only pass it on to a kernel."""

    def __init__(self, name: str) -> None:
        self.name = name

    def refuse(self, *_: object, **__: object) -> NoReturn:
        remedy = "Pass it straight to a kernel or a pointwise op, or set it as a constant."
        raise CompileError(f"{self.name} is known only at run time, but is needed at compile time", remedy=remedy)

    def _leave_to_array(self, other: object) -> Any:
        return NotImplemented if isinstance(other, Array) else self.refuse()

    __bool__ = __float__ = __int__ = __array__ = __neg__ = __radd__ = __rsub__ = __rmul__ = __rtruediv__ = refuse
    __eq__ = __lt__ = __le__ = __gt__ = __ge__ = _leave_to_array
    __add__ = __sub__ = __mul__ = __truediv__ = __pow__ = _leave_to_array
