"""Follows a captured function's scalars through Python, so that a replay never launches with a stale one."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Hashable, Sequence
from typing import Any

from kgen.interrupts import is_from_signal_handler
from kgen.ir.graph import RunTimeScalar
from kgen.ir.index import INT_MAX, INT_MIN, Expr, variable
from kgen.runtime.symbolic import plain
from kgen.source import current_site
from kgen.tracing.scalars import (
    NumberScope,
    Relation,
    SymbolicInteger,
    SymbolicNumber,
    evaluate,
    exact,
    is_scalar,
    symbolic_number,
)

Values = dict[str, Any]
Undo = Callable[[], object]
TapeStep = Callable[[Values, list[Undo]], bool]
"""Adds to the values of a run, and says whether the run may go on. If it has an effect, it adds what reverses that."""


class ScalarTape(NumberScope):
    """The arithmetic and the guards of one recording, in order. Each replay runs them again on its own scalars."""

    def __init__(self) -> None:
        super().__init__()
        self.fixed_at: str | None = None
        """Where Python first needed the exact value of a scalar."""
        self._arguments: list[str] = []
        self._steps: list[TapeStep] = []
        self._known: dict[Hashable, Any] = {}
        self._undos: list[Undo] = []

    def argument(self, value: Any) -> SymbolicNumber:
        """Gives the stand-in for the function's next scalar argument."""
        self._arguments.append(self._next_name())
        return self._symbolic(value)

    def _next_name(self) -> str:
        return f"@{len(self.values)}"

    def _symbolic(self, value: Any) -> SymbolicNumber:
        """Gives the stand-in for a value that an earlier step works out.

        In each replay the value must have the same type, since that decides which kernels run.
        """
        name, kind = self._next_name(), type(value)
        self.values[name] = value
        if kind is int and INT_MIN <= value <= INT_MAX:
            self._steps.append(lambda values, _: type(values[name]) is int and INT_MIN <= values[name] <= INT_MAX)
            return SymbolicInteger(self, variable(name, INT_MIN))
        self._steps.append(lambda values, _: type(values[name]) is kind)
        return symbolic_number(self, RunTimeScalar(name))

    def apply(self, function: Callable[..., Any], *operands: Any) -> Any:
        key, call = _deferred(function, operands)
        if key not in self._known:
            result, name = self._now(call, operands), self._next_name()
            if not is_scalar(result):
                return function(*map(plain, operands))

            def step(values: Values, _: object) -> bool:
                values[name] = call(values)
                return True

            self._steps.append(step)
            self._known[key] = self._symbolic(result)
        return self._known[key]

    def guard(self, function: Callable[..., Any], *operands: Any) -> Any:
        key, call = _deferred(function, operands)
        if key not in self._known:
            result = self._known[key] = self._now(call, operands)
            self._steps.append(lambda values, _: bool(call(values) == result))
        return self._known[key]

    def _now(self, call: Callable[[Values], Any], operands: Sequence[Any]) -> Any:
        """Gives a call's result now. An error fixes its operands, since the function may catch that and go on."""
        try:
            return call(self.values)
        except Exception:
            plain(tuple(operands))
            raise

    def assume(self, relation: Relation, a: Expr, b: Expr) -> None:
        if (relation, a, b) not in self._known:
            holds = self._known[relation, a, b] = getattr(operator, relation)
            self._steps.append(lambda values, _: holds(a.evaluate(values), b.evaluate(values)))

    def fix(self, number: SymbolicNumber) -> None:
        self.guard(exact, number)
        self.fixed_at = self.fixed_at or current_site().place

    def is_unit(self, extent: SymbolicInteger) -> bool:
        return self.equal(extent.source, Expr(1))

    def text(self, number: SymbolicNumber, convert: Callable[[Any], str]) -> str:
        return convert(number.fixed())

    def refreshed(self, produce: Callable[[], Any], undo: Callable[[Any], object] | None) -> Any:
        """Gives what `produce` does, and has each replay call it again. See `kgen.arrays.tracer.refreshed`."""
        first = produce()
        if undo:
            self._undos.append(functools.partial(undo, first))
        names = [f"@{len(self.values) + n}" for n in range(sum(map(is_scalar, _parts(first))))]
        expected = _form(first)

        def step(values: Values, undos: list[Undo]) -> bool:
            result = produce()
            if undo:
                undos.append(functools.partial(undo, result))
            values.update(zip(names, filter(is_scalar, _parts(result)), strict=False))
            return _form(result) == expected

        self._steps.append(step)
        parts = [self._symbolic(part) if is_scalar(part) else part for part in _parts(first)]
        return tuple(parts) if isinstance(first, tuple) else parts[0]

    def close(self) -> NumberProgram:
        """Ends the recording. Ops' caches may keep its numbers alive, so it then holds nothing else."""
        program = NumberProgram(self._arguments, self._steps, self._undos)
        self.is_open, self._steps, self._known, self._undos = False, [], {}, []
        return program


class NumberProgram:
    """The steps of a closed tape. A replay runs them to work out its scalars, and to check its guards."""

    def __init__(self, arguments: list[str], steps: list[TapeStep], undos: list[Undo]) -> None:
        self._arguments, self._steps, self._undos = arguments, steps, undos

    def undo_recording(self) -> None:
        """Reverses the effects that the recording had, such as its draws from the default stream."""
        _undo(self._undos)

    def run(self, arguments: Sequence[Any], admits: Callable[[Values], bool]) -> Values | None:
        """Gives the value of each name for these arguments.

        If a guard or `admits` refuses them, it gives None, and reverses whatever the steps did.
        """
        values = dict(zip(self._arguments, arguments, strict=True))
        undos: list[Undo] = []
        try:
            for step in self._steps:
                if not step(values, undos):
                    break
            else:
                if admits(values):
                    return values
        except Exception as error:
            # Otherwise the function runs in place of the replay, and raises it in its own place.
            if is_from_signal_handler(error):
                raise
        _undo(undos)
        return None


def _undo(undos: list[Undo]) -> None:
    while undos:
        undos.pop()()


def _deferred(function: Callable[..., Any], operands: Sequence[Any]) -> tuple[Hashable, Callable[[Values], Any]]:
    """Gives a key for `function(*operands)`, and a function that works it out from the values of a run."""
    sources = [x.source if isinstance(x, SymbolicNumber) else x for x in operands]
    key = function, *(x.source if isinstance(x, SymbolicNumber) else exact(x) for x in operands)
    return key, lambda values: function(*[evaluate(source, values) for source in sources])


def _parts(result: Any) -> tuple[Any, ...]:
    return result if isinstance(result, tuple) else (result,)


def _form(result: Any) -> list[object]:
    """Gives what must stay the same in a refreshed result: the types of its scalars, and its other parts."""
    return [type(part) if is_scalar(part) else part for part in _parts(result)]
