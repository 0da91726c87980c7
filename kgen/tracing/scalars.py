"""Follows a captured function's scalars through Python, so that a replay never launches with a stale one.

Each is wrapped in a `Live`. That is no subclass of int or float, whose value C code could read unseen. Arithmetic on it
goes on a tape that each replay runs again. Any other use leaves a guard on the tape: a comparison must come out the
same, and a conversion needs the same value.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np

from kgen.runtime.symbolic import Placeholder, peek, plain
from kgen.source import current_site

NUMBERS = (int, float, np.integer, np.floating)


class Tape:
    """Values are numbered in the order that they were made, the arguments first."""

    def __init__(self) -> None:
        self.is_open = True
        self.values: list[Any] = []
        self._steps: list[Callable[[list[Any], list[Callable[[], object]]], bool]] = []
        self._known: dict[Hashable, Any] = {}
        self.fixed_at: str | None = None
        """Where Python first needed the exact value of a scalar."""

    def live(self, value: Any) -> Any:
        self.values.append(value)
        return _live_type(type(value))(self, len(self.values) - 1, value)  # type: ignore[arg-type]

    def owns(self, value: Any) -> bool:
        return isinstance(value, Live) and value._tape is self

    def _operands(self, operands: Sequence[Any]) -> tuple[Hashable, Callable[[list[Any]], list[Any]]]:
        places = tuple((x._place, None) if self.owns(x) else (None, peek(x)) for x in operands)
        key = tuple((place, exact(constant)) for place, constant in places)
        return key, lambda values: [constant if place is None else values[place] for place, constant in places]

    def apply(self, function: Callable[..., Any], *operands: Any) -> Any:
        """Arithmetic. Its type must stay the same, since that decides which kernel is called."""
        key, fetch = self._operands(operands)
        if (function, key) not in self._known:
            result = function(*fetch(self.values))
            if not is_scalar(result):
                return function(*map(plain, operands))
            kind = type(result)

            def step(values: list[Any], _: object) -> bool:
                values.append(function(*fetch(values)))
                return type(values[-1]) is kind

            self._steps.append(step)
            self._known[function, key] = self.live(result)
        return self._known[function, key]

    def guard(self, function: Callable[..., Any], *operands: Any) -> Any:
        """Gives `function(*operands)`, and lets only those replays go on in which it is the same."""
        key, fetch = self._operands(operands)
        if (function, key) not in self._known:
            result = self._known[function, key] = function(*fetch(self.values))
            self._steps.append(lambda values, _: bool(function(*fetch(values)) == result))
        return self._known[function, key]

    def fix(self, scalar: Live) -> None:
        self.guard(exact, scalar)
        if self.fixed_at is None:
            self.fixed_at = current_site().place

    def produced(self, produce: Callable[[], Any], undo: Callable[[Any], object] | None) -> Any:
        def form(result: Any) -> list[object]:
            return [type(x) if is_scalar(x) else x for x in (result if isinstance(result, tuple) else (result,))]

        def step(values: list[Any], undos: list[Callable[[], object]]) -> bool:
            result = produce()
            if undo:
                undos.append(functools.partial(undo, result))
            values += filter(is_scalar, result if isinstance(result, tuple) else (result,))
            return form(result) == expected

        first = produce()
        expected = form(first)
        self._steps.append(step)
        parts = [self.live(x) if is_scalar(x) else x for x in (first if isinstance(first, tuple) else (first,))]
        return tuple(parts) if isinstance(first, tuple) else parts[0]

    def run(self, arguments: list[Any], rehearsal: bool) -> list[Any] | None:
        """All the values for these arguments, or None if a guard fails. Then, or in a rehearsal, it has no effect."""
        values, holds = arguments.copy(), True
        undos: list[Callable[[], object]] = []
        try:
            for step in self._steps:
                if not (holds := step(values, undos)):
                    break
        except Exception:  # The function runs in place of the replay, and raises it in its own place.
            holds = False
        if rehearsal or not holds:
            for undo in reversed(undos):
                undo()
        return values if holds else None


class Live(Placeholder):
    """Passes for its value's type in `isinstance`. Once its tape is closed, it acts as that value."""

    __slots__ = ("_place", "_tape", "_value")

    def __init__(self, tape: Tape, place: int, value: Any) -> None:
        self._tape, self._place, self._value = tape, place, value

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self._value)

    def typical(self) -> Any:
        return self._value

    def fixed(self) -> Any:
        if self._tape.is_open:
            self._tape.fix(self)
        return self._value

    def __getattr__(self, name: str) -> Any:
        found = getattr(self._value, name)
        if name != "dtype":
            plain(self)
        return found

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Any:
        return np.asarray(plain(self), dtype)

    def __reduce_ex__(self, _: object) -> tuple[Any, ...]:
        return type(self._value), (plain(self),)


@functools.cache
def _live_type(kind: type) -> type[Live]:
    """One for each type of number, since a kernel finds its compiled call by the types of its arguments."""
    methods = {"__index__": _conversion(operator.index)} if hasattr(kind, "__index__") else {}
    return type(kind.__name__, (Live,), {"__slots__": (), **methods})


def is_scalar(value: Any) -> bool:
    return isinstance(value, NUMBERS) and not isinstance(value, bool)


def exact(value: Any) -> tuple[type, object]:
    """Tells 1 from 1.0 and 0.0 from -0.0, and takes NaN for equal to itself."""
    return type(value), value if type(value) is int else repr(value)


def _open_tape(operands: Sequence[Any]) -> Tape | None:
    return next((x._tape for x in operands if isinstance(x, Live) and x._tape.is_open), None)


def _operator(function: Callable[..., Any], how: Callable[..., Any], reflected: bool = False) -> Callable[..., Any]:
    def method(*operands: Any) -> Any:
        operands = operands[::-1] if reflected else operands
        if not all(isinstance(x, (*NUMBERS, np.bool_)) for x in operands):
            return NotImplemented if _leaves_to(operands) else function(*map(plain, operands))
        tape = _open_tape(operands)
        return how(tape, function, *operands) if tape else function(*map(peek, operands))

    return method


def _leaves_to(operands: Sequence[Any]) -> bool:
    """Whether an operand is an Array, whose own operator passes the scalar on to a kernel."""
    return any(hasattr(type(x), "_storage") for x in operands)


def _conversion(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda self, *rest: function(plain(self), *rest)


def _define_operators() -> None:
    for name in "add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "lshift", "rshift", "and", "or", "xor":
        function = getattr(operator, f"__{name}__")
        setattr(Live, f"__{name}__", _operator(function, Tape.apply))
        setattr(Live, f"__r{name}__", _operator(function, Tape.apply, reflected=True))
    for name in "neg", "pos", "abs", "invert":
        setattr(Live, f"__{name}__", _operator(getattr(operator, name), Tape.apply))
    for function in math.floor, math.ceil, math.trunc, round, divmod:
        setattr(Live, f"__{function.__name__}__", _operator(function, Tape.apply))
    setattr(Live, "__rdivmod__", _operator(divmod, Tape.apply, reflected=True))  # noqa: B010
    for function in operator.lt, operator.le, operator.gt, operator.ge, operator.eq, operator.ne, bool:
        setattr(Live, f"__{function.__name__}__", _operator(function, Tape.guard))
    for function in int, float, complex, hash, repr, str, format:
        setattr(Live, f"__{function.__name__}__", _conversion(function))


_define_operators()
