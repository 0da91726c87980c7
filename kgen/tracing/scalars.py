"""The symbolic numbers that a function is given while it is recorded, in the place of those that may change.

What Python does with one goes to its `NumberScope`. Arithmetic such as `n + 1` is followed, and gives another symbolic
number. A comparison such as `n < 8` gives a plain answer, and leaves a guard. Anything else, such as `range(n)`, fixes
its value.

None is a subclass of `int` or `float`, whose value C code could read unseen, but `isinstance` takes each for one.
"""

from __future__ import annotations

import enum
import functools
import math
import operator
from abc import ABC, abstractmethod
from collections import Counter, deque
from collections.abc import Callable, Hashable, Sequence
from typing import Any, Literal, NoReturn

import numpy as np

from kgen.arrays.array import Array
from kgen.errors import Error
from kgen.ir.graph import RunTimeScalar
from kgen.ir.index import Expr, Monomial, at_most, maximum
from kgen.runtime.symbolic import Placeholder, Symbolic, peek, plain
from kgen.source import is_called_by_library

NUMBERS = (int, float, np.integer, np.floating)
_CHOICES = (bool, enum.Enum)
"""The numbers that Python branches on, and compares with `is`."""
_LONGEST_EXPRESSION = 24
"""The most factors in an index expression. Longer arithmetic is no size, and is slow to multiply out."""
_GREATEST_POWER, _LONGEST_SHIFT = 4, 64
"""The largest exponent and shift that are multiplied out."""

Relation = Literal["eq", "ne", "lt", "le"]


class NumberScope(ABC):
    """Follows the symbolic numbers of one recording.

    `kg.capture` has a `ScalarTape`, and `kg.compile` has `Assumptions`.
    """

    def __init__(self) -> None:
        self.is_open = True
        """Once the recording ends, its numbers act as their values."""
        self.values: dict[str, Any] = {}
        """The value of each name in this recording."""
        self.refusals: list[Error] = []
        """The errors that a plain call would not have raised."""

    def refuse(self, error: Error) -> NoReturn:
        """Raises an error for what only a plain call can do. If the function catches it, it is raised again."""
        self.refusals.append(error)
        raise error

    def public_type(self, value: Any) -> type:
        """Gives the type that the function sees in a symbolic number which has this value."""
        return type(value)

    @abstractmethod
    def apply(self, function: Callable[..., Any], *operands: Any) -> Any:
        """Gives `function(*operands)`, for arithmetic that the index algebra cannot express."""

    @abstractmethod
    def guard(self, function: Callable[..., Any], *operands: Any) -> Any:
        """Gives `function(*operands)`, which must then be the same in every run."""

    @abstractmethod
    def assume(self, relation: Relation, a: Expr, b: Expr) -> None:
        """Limits the recording to the runs in which this holds, as it does now."""

    @abstractmethod
    def fix(self, number: SymbolicNumber) -> None:
        """Limits the recording to the runs in which `number` has the value that it has now."""

    @abstractmethod
    def is_unit(self, extent: SymbolicInteger) -> bool:
        """Whether a dimension of this extent broadcasts."""

    @abstractmethod
    def text(self, number: SymbolicNumber, convert: Callable[[Any], str]) -> str:
        """Gives `convert(number)`, for `repr`, `str` and `format`."""

    def prefer(self, a: Expr, b: Expr) -> None:  # noqa: B027
        """Notes that a slice most likely means `a <= b`. It is called before the two are compared."""

    def extent(self, value: Expr) -> Any:
        """Gives an index expression as a number that a shape or a stride can hold."""
        return SymbolicExtent(self, value) if value.literal is None else value.literal

    def equal(self, a: Expr, b: Expr) -> bool:
        """Whether `a == b`. Unless that can be proved, the answer for the present values is assumed."""
        if a == b or at_most(a + 1, b) or at_most(b + 1, a):
            return a == b
        holds = a.evaluate(self.values) == b.evaluate(self.values)
        self.assume("eq" if holds else "ne", a, b)
        return holds

    def less(self, a: Expr, b: Expr) -> bool:
        """Whether `a < b`. Unless that can be proved, the answer for the present values is assumed."""
        if at_most(a + 1, b) or at_most(b, a):
            return at_most(a + 1, b)
        if a.evaluate(self.values) < b.evaluate(self.values):
            self.assume("lt", a, b)
            return True
        self.assume("le", b, a)
        return False

    def divide(self, a: Expr, b: Expr) -> tuple[Expr, Expr]:
        """Gives the quotient and the remainder, as Python's `divmod` does."""
        if b.terms and (exact := _exact_quotient(a, b)) is not None:
            return exact, Expr(0)
        if self.less(b, Expr(0)):
            quotient, remainder = self.divide(-a, -b)
            return quotient, -remainder
        if self.equal(b, Expr(0)):
            raise ZeroDivisionError("integer division or modulo by zero")
        return divmod(a, maximum(b, 0))


def _exact_quotient(a: Expr, b: Expr) -> Expr | None:
    """Gives `a // b` by long division, if the polynomial `b` is a factor of `a`."""
    divisor, factor = _leading_term(b)
    quotient = Expr(0)
    while a != 0:
        monomial, coefficient = _leading_term(a)
        if coefficient % factor or Counter(divisor) - Counter(monomial):
            return None
        left = tuple(sorted((Counter(monomial) - Counter(divisor)).elements()))
        part = (Expr(0, ((left, 1),)) if left else Expr(1)) * (coefficient // factor)
        quotient, a = quotient + part, a - part * b
    return quotient


def _leading_term(value: Expr) -> tuple[Monomial, int]:
    """The term of the highest degree, and of those the first by its atoms' names. Products keep that order."""
    return min(value.terms, key=lambda term: (-len(term[0]), term[0]), default=((), value.constant))


class SymbolicNumber(Placeholder):
    """A stand-in for a number of any type. `source` says how a run works it out."""

    __slots__ = ("scope", "source")

    def __init__(self, scope: NumberScope, source: RunTimeScalar | Expr) -> None:
        self.scope, self.source = scope, source

    def typical(self) -> Any:
        return evaluate(self.source, self.scope.values)

    def fixed(self) -> Any:
        if self.scope.is_open:
            self.scope.fix(self)
        return self.typical()

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self.typical()) if is_called_by_library() else self.scope.public_type(self.typical())

    def __getattr__(self, name: str) -> Any:
        found = getattr(self.typical(), name)
        if name != "dtype":
            self.fixed()
        return found

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Any:
        return np.asarray(self.fixed(), dtype)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **keywords: Any) -> Any:
        """Gives NumPy the plain number. As an array of 64 bits, it would widen the other operands."""
        return getattr(ufunc, method)(*_unwrapped(inputs), **_unwrapped(keywords))

    def __array_function__(self, function: Any, _: object, args: Any, keywords: Any) -> Any:
        return function(*_unwrapped(args), **_unwrapped(keywords))

    def __reduce_ex__(self, _: object) -> tuple[Any, ...]:
        return type(self.typical()), (self.fixed(),)

    def __hash__(self) -> int:
        return hash(self.fixed())

    def __repr__(self) -> str:
        return self._text(repr)

    def __str__(self) -> str:
        return self._text(str)

    def __format__(self, spec: str) -> str:
        return self._text(lambda value: format(value, spec))

    def _text(self, convert: Callable[[Any], str]) -> str:
        return self.scope.text(self, convert) if self.scope.is_open else convert(self.typical())


def _unwrapped(arguments: Any) -> Any:
    """Gives a copy of the arguments of a NumPy function, with the fixed value of each symbolic number."""
    if isinstance(arguments, dict):
        return {name: _unwrapped(value) for name, value in arguments.items()}
    if isinstance(arguments, list | deque):
        return list(map(_unwrapped, arguments))
    return tuple(map(_unwrapped, arguments)) if isinstance(arguments, tuple) else plain(arguments)


@functools.cache
def _symbolic_type(kind: Any) -> type[SymbolicNumber]:
    """Gives the subclass for one type of number. A kernel finds its plan by the types of its arguments."""
    methods = {"__index__": _conversion(operator.index)} if hasattr(kind, "__index__") else {}
    return type(kind.__name__, (SymbolicNumber,), {"__slots__": (), **methods})


def symbolic_number(scope: NumberScope, source: RunTimeScalar | Expr) -> SymbolicNumber:
    """Makes a stand-in of the type that its source has in this recording."""
    kind: Any = type(evaluate(source, scope.values))
    return _symbolic_type(kind)(scope, source)


class SymbolicInteger(SymbolicNumber, Symbolic):
    """A Python integer that is an index expression, so it may slice an array or size one."""

    __slots__ = ()
    source: Expr

    def is_always(self, other: Any) -> bool:
        return self.source == expr_of(other)

    def is_unit(self) -> bool:
        return self.scope.is_unit(self) if self.scope.is_open else self.typical() == 1

    def as_extent(self) -> Any:
        return self.scope.extent(maximum(self.source, 0))

    def identity(self) -> Hashable:
        return self.source, self.scope

    def as_offset(self) -> Any:
        return self.scope.extent(self.source)

    def prefer_at_most(self, limit: Any) -> None:
        self.scope.prefer(self.source, expr_of(limit))

    def __index__(self) -> int:
        return int(self.fixed())


class SymbolicExtent(SymbolicInteger):
    """An integer that comes from a layout.

    Ops keep caches by shape. So kgen's own code may hash one without fixing its value, which a user's code cannot.
    """

    __slots__ = ()

    def __hash__(self) -> int:
        # An op's cache must not answer for another recording, which would then miss its guards.
        return hash(self.identity()) if is_called_by_library() else hash(self.fixed())


def evaluate(source: Any, values: dict[str, Any]) -> Any:
    """The value in one run of an index expression, a run-time scalar or a constant."""
    if isinstance(source, Expr):
        return source.evaluate(values)
    return values[source.name] if isinstance(source, RunTimeScalar) else source


def expr_of(number: Any) -> Expr:
    """An extent, a stride or an offset as an index expression."""
    return (
        number.source if isinstance(number, SymbolicInteger) and number.scope.is_open else Expr(operator.index(number))
    )


def guard_range(number: Any, low: int, high: int) -> bool:
    """Compares a symbolic number with its limits, which leaves the guards that keep later runs on the same side."""
    return bool(low <= number <= high)


def is_scalar(value: Any) -> bool:
    """Whether a captured function takes it anew at each call. A flag or a member of an enum is a constant."""
    return isinstance(value, NUMBERS) and not isinstance(value, _CHOICES)


def exact(value: Any) -> tuple[type, object]:
    """A key that tells 1 from 1.0 and 0.0 from -0.0, and takes NaN for equal to itself."""
    return type(value), value if type(value) is int else repr(value)


def _power(a: Expr, b: Expr) -> Expr | None:
    """Gives `a ** b` as a product, if `b` is a small number."""
    is_small = b.literal is not None and 0 <= b.literal <= _GREATEST_POWER
    return math.prod([a] * b.constant, start=Expr(1)) if is_small else None


def _shifted(a: Expr, b: Expr, apply: Callable[[Expr, int], Expr]) -> Expr | None:
    """Gives a shift by a number as a product or a quotient."""
    return apply(a, 1 << b.constant) if b.literal is not None and 0 <= b.literal <= _LONGEST_SHIFT else None


def _masked(a: Expr, b: Expr) -> Expr | None:
    """Gives `a & b` as a remainder, if `b` is a mask of the lowest bits."""
    is_low_bits = b.literal is not None and b.constant >= 0 and (b.constant & (b.constant + 1)) == 0
    return a % (b.constant + 1) if is_low_bits else None


_ALGEBRA: dict[Callable[..., Any], Callable[..., Any]] = {
    operator.add: lambda _, a, b: a + b,
    operator.sub: lambda _, a, b: a - b,
    operator.mul: lambda _, a, b: a * b,
    operator.floordiv: lambda scope, a, b: scope.divide(a, b)[0],
    operator.mod: lambda scope, a, b: scope.divide(a, b)[1],
    operator.pow: lambda _, a, b: _power(a, b),
    operator.lshift: lambda _, a, b: _shifted(a, b, operator.mul),
    operator.rshift: lambda _, a, b: _shifted(a, b, operator.floordiv),
    operator.and_: lambda _, a, b: _masked(a, b),
    operator.neg: lambda _, a: -a,
    operator.pos: lambda _, a: a,
    operator.abs: lambda _, a: maximum(a, -a),
    operator.eq: NumberScope.equal,
    operator.ne: lambda scope, a, b: not scope.equal(a, b),
    operator.lt: NumberScope.less,
    operator.gt: lambda scope, a, b: scope.less(b, a),
    operator.le: lambda scope, a, b: not scope.less(b, a),
    operator.ge: lambda scope, a, b: not scope.less(a, b),
    bool: lambda scope, a: not scope.equal(a, Expr(0)),
}
"""The operators on integers, as functions of a scope and `Expr`s. One gives None where its operands do not suit it."""


def _algebraic(scope: NumberScope, function: Callable[..., Any], operands: Sequence[Any]) -> Any:
    """Gives `function(*operands)` in the index algebra, or None if that cannot express it."""
    if function not in _ALGEBRA or not all(isinstance(x, SymbolicInteger) or type(x) is int for x in operands):
        return None
    result = _ALGEBRA[function](scope, *map(expr_of, operands))
    if not isinstance(result, Expr):
        return result
    if result.literal is not None:
        return result.literal
    if sum(1 for _ in result.variables()) > _LONGEST_EXPRESSION:
        return None
    return (
        SymbolicExtent(scope, result)
        if any(type(x) is SymbolicExtent for x in operands)
        else SymbolicInteger(scope, result)
    )


def _operator(function: Callable[..., Any], is_guard: bool = False, is_reflected: bool = False) -> Callable[..., Any]:
    """Makes the special method for an operator. If it `is_guard`, its result is a plain value that must not change."""

    def method(*operands: Any) -> Any:
        operands = operands[::-1] if is_reflected else operands
        if any(isinstance(x, Array) for x in operands):
            return NotImplemented  # The array's own operator passes the number on to a kernel.
        if not all(isinstance(x, (*NUMBERS, np.bool_)) for x in operands):
            is_unrelated = is_guard and any(x is None or isinstance(x, str | tuple) for x in operands)
            return NotImplemented if is_unrelated else function(*map(plain, operands))
        scope = next((x.scope for x in operands if isinstance(x, SymbolicNumber) and x.scope.is_open), None)
        if scope is None:
            return function(*map(peek, operands))
        own = [x if not isinstance(x, SymbolicNumber) or x.scope is scope else x.fixed() for x in operands]
        if (result := _algebraic(scope, function, own)) is not None:
            return result
        return scope.guard(function, *own) if is_guard else scope.apply(function, *own)

    return method


def _conversion(function: Callable[..., Any]) -> Callable[..., Any]:
    """Makes the special method for a conversion, which fixes the number's value."""
    return lambda self: function(self.fixed())


def _define_operators() -> None:
    """Gives `SymbolicNumber` its arithmetic, comparisons and conversions."""
    methods = {
        "__divmod__": lambda a, b: (a // b, a % b),
        "__rdivmod__": lambda b, a: (a // b, a % b),
    }
    for name in "add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "lshift", "rshift", "and", "or", "xor":
        function = getattr(operator, f"__{name}__")
        methods[f"__{name}__"], methods[f"__r{name}__"] = _operator(function), _operator(function, is_reflected=True)
    for function in operator.neg, operator.pos, operator.abs, operator.invert, math.floor, math.ceil, math.trunc, round:
        methods[f"__{function.__name__}__"] = _operator(function)
    for function in operator.lt, operator.le, operator.gt, operator.ge, operator.eq, operator.ne, bool:
        methods[f"__{function.__name__}__"] = _operator(function, is_guard=True)
    for function in int, float, complex:
        methods[f"__{function.__name__}__"] = _conversion(function)
    for name, method in methods.items():
        setattr(SymbolicNumber, name, method)


_define_operators()
