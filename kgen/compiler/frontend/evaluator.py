"""Evaluates loops, which completes the evaluator. Its layers are scopes, expressions, calls, statements and this one.

A run-time loop carries whatever its body turns out to assign. The body is evaluated, its assignments are taken back,
and it is evaluated again with those variables as parameters, until nothing more changes.
"""

from __future__ import annotations

import ast
import contextlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from kgen import language
from kgen.compiler.frontend.builder import Builder
from kgen.compiler.frontend.constants import MISSING
from kgen.compiler.frontend.expressions import Unroll
from kgen.compiler.frontend.limits import MAX_UNROLL, SHORT_RANGE
from kgen.compiler.frontend.loops import Carry, Loop
from kgen.compiler.frontend.scopes import Container, Unavailable, assigned_names
from kgen.compiler.frontend.statements import Exit, Statements, name_after
from kgen.compiler.frontend.values import Round, Strength, TensorValue, Value, describe
from kgen.errors import CompileError, Source

_Shape = Carry | tuple[Any, ...] | None
"""What is carried of a variable: a value, the shapes of a sequence's items, or nothing because it does not change."""
_CARRIED = Value | int | float | np.generic


@dataclass(eq=False, slots=True)
class _Place:
    """A variable, or an item of a list or dict, that a loop assigns."""

    container: Container
    key: Any
    initial: Any
    shape: _Shape = None
    refusal: CompileError | None = None
    start: Any = None
    """What it holds when the body starts."""
    at: Source | None = None
    """Where it is last assigned."""

    @property
    def name(self) -> str:
        return self.key if isinstance(self.key, str) else f"item {self.key} of {describe(self.container)}"


class Evaluator(Statements):
    def __init__(self, builder: Builder, unrolled: set[ast.stmt]) -> None:
        super().__init__(builder)
        self._unrolled = unrolled
        """The loops that are known to need unrolling."""

    def _on_For(self, node: ast.For) -> Exit | None:
        call = node.iter
        if isinstance(call, ast.Call):
            function = self.evaluate(call.func)
            args, keywords = self.arguments(call)
            if function is language.tiles:
                start, stop = self.language_arguments(function, args, keywords)
                return self._run_time(node, Loop(self.builder, "tiles", (0, start) if stop is None else (start, stop)))
            if function is range and not keywords and 1 <= len(args) <= 3:
                return self._range(node, *([0, *args] if len(args) == 1 else args))
            sequence = self.call(function, *args, **keywords)
        else:
            sequence = self.evaluate(call)
        self.point_at(call)
        if isinstance(sequence, range):
            return self._range(node, sequence.start, sequence.stop, sequence.step)
        return self._unroll(node, self.items(sequence))

    def _unroll(self, node: ast.For, items: Iterable[Any]) -> Exit | None:
        for item in items:
            self.point_at(node.iter).step()
            self.assign(node.target, item)
            end = self.run(node.body)
            if end and not isinstance(end.statement, ast.Continue):
                return end if isinstance(end.statement, ast.Return) else None
        return self.run(node.orelse)

    def _range(self, node: ast.For, start: Any, stop: Any, step: Any = 1) -> Exit | None:
        builder = self.builder
        start, stop = (x.item() if isinstance(x, np.integer) else builder.operand(x) for x in (start, stop))
        step = builder.loop_step(step)
        if not (isinstance(start, int) and isinstance(stop, int)) or -((start - stop) // step) > MAX_UNROLL:
            loop = Loop(builder, "range", (start, stop), step)
            loop.frame.unroll = lambda: builder.unroll_sources(start, stop)
            return self._run_time(node, loop)
        if -((start - stop) // step) > SHORT_RANGE and node not in self._unrolled:
            with contextlib.suppress(_Abandoned):
                return self._unless_unrolled(node, Loop(builder, "range", (start, stop), step), True)
        return self._unroll(node, map(Round, range(start, stop, step)))

    def _on_While(self, node: ast.While) -> Exit | None:
        builder = self.builder
        for rounds in range(1, MAX_UNROLL + 2):
            condition = self.evaluate(node.test)
            self.point_at(node.test).step()
            condition = self.as_condition(condition)
            if not builder.is_static(condition):
                loop = Loop(builder, "while")
                loop.frame.unroll = lambda: builder.unroll_sources(condition)  # noqa: B023
                return self._run_time(node, loop)
            if isinstance(condition, Value) and node not in self._unrolled:
                with contextlib.suppress(_Abandoned):
                    return self._unless_unrolled(node, Loop(builder, "while"), False)
            self.point_at(node.test)
            if not builder.truth(condition):
                break
            self.check_length(rounds)
            end = self.run(node.body)
            if end and not isinstance(end.statement, ast.Continue):
                return end if isinstance(end.statement, ast.Return) else None
        return self.run(node.orelse)

    def _unless_unrolled(self, node: ast.For | ast.While, loop: Loop, may_be_plain: bool) -> Exit | None:
        """Tries a run-time loop that could also be unrolled. Raises _Abandoned, with all as before, if it must be."""

        def unroll() -> None:
            raise Unroll(node, loop)

        loop.frame.unroll = unroll
        saved = self.scope, self.call_depth, self.asserting
        mark, depth = len(self.journal), len(self.loop_starts)
        try:
            self._build(node, loop, may_be_plain)
        except Unroll as request:
            if request.loop is not loop:
                raise
            loop.abandon()
            del self.loop_starts[depth + 1 :]
            self.rewind(mark)
            del self.loop_starts[depth:]
            self.scope, self.call_depth, self.asserting = saved
            self._unrolled.add(node)
            raise _Abandoned from None
        return self.run(node.orelse)

    def _run_time(self, node: ast.For | ast.While, loop: Loop) -> Exit | None:
        self._build(node, loop, False)
        return self.run(node.orelse)

    def _build(self, node: ast.For | ast.While, loop: Loop, may_be_plain: bool) -> None:
        places = self._likely_places(node, loop)
        mark, guessed = len(self.journal), True
        while True:
            carries = [carry for place in places.values() for carry in _carries(place.shape)]
            counter, params = loop.enter(carries)
            self.open_loop()
            self._fill(places.values(), iter(params), loop)
            self._one_round(node, loop, counter)
            for container, key, old, at in self.journal[mark:]:
                if self.is_outside_loop(container):
                    places.setdefault((id(container), key), _Place(container, key, old, start=old)).at = at
            ends = [place.container[place.key] for place in places.values()]
            self.rewind(mark)
            self.loop_starts.pop()
            changes = [self._learn(place, end, loop, guessed) for place, end in zip(places.values(), ends, strict=True)]
            if not any(changes):
                break
            loop.abandon()
            guessed = False
        if may_be_plain and carries and all(c.strength == Strength.WEAK for c in carries) and loop.is_plain_python():
            loop.frame.unroll()
        initial = [x for place in places.values() for x in _leaves(place.shape, place.initial)]
        following = [x for place, end in zip(places.values(), ends, strict=True) for x in _leaves(place.shape, end)]
        operands = (list(map(self.builder.operand, values)) for values in (initial, following))
        self._fill(places.values(), iter(loop.close(carries, *operands)), loop)

    def _likely_places(self, node: ast.stmt, loop: Loop) -> dict[tuple[int, Any], _Place]:
        """A first guess. When it is right, the body is evaluated once, so nested loops do not multiply the work."""
        variables, places = self.scope.variables, {}
        for name in sorted(assigned_names(node)):
            value = variables.get(name)
            if isinstance(value, Value) and value.strength == Strength.STRONG:
                places[id(variables), name] = _Place(variables, name, value, loop.widen(None, value, value))
        return places

    def _fill(self, places: Iterable[_Place], values: Iterator[Value], loop: Loop) -> None:
        for place in places:
            if place.refusal:
                place.start = Unavailable(place.refusal, loop.frame.unroll)
            else:
                place.start = _rebuilt(place.shape, place.initial, values, self.note)
                if place.shape and isinstance(place.key, str):
                    name_after(place.start, place.key)
            self.write(place.container, place.key, place.start)
            place.start = _snapshot(place.shape, place.start)

    def _one_round(self, node: ast.For | ast.While, loop: Loop, counter: Value | None) -> None:
        if isinstance(node, ast.For):
            self.assign(node.target, counter)
        else:
            mark = len(self.journal)
            condition = self.evaluate(node.test)
            builder = self.point_at(node.test)
            if any(self.is_outside_loop(container) for container, *_ in self.journal[mark:]):
                loop.frame.unroll()
                builder.fail("the condition of a run-time while cannot assign", "Assign before the loop, and in it.")
            loop.continue_while(condition)
        end = self.run(node.body)
        if end and not isinstance(end.statement, ast.Continue):
            loop.frame.unroll()
            self.point_at(end.statement).fail(
                f"{type(end.statement).__name__.lower()} cannot leave a run-time loop",
                "To stop each element on its own, use `while condition:`.",
            )

    def _learn(self, place: _Place, end: Any, loop: Loop, guessed: bool) -> bool:
        """Updates what is carried of a place, given what one round left in it. True if the body must be built again."""
        if place.refusal:
            return False
        before, self.builder.at = place.shape, place.at
        if place.initial is MISSING or isinstance(place.initial, Unavailable):
            message = f"{place.name} is assigned only inside a run-time loop, so it has no value after it"
            place.refusal = CompileError(message, remedy="Give it a value before the loop.")
            return False
        try:
            place.shape = self._grown(None if guessed and end is place.start else before, place, loop, end)
        except CompileError as error:
            place.shape, place.refusal = None, error
            return True
        return place.shape != before

    def _grown(self, shape: _Shape, place: _Place, loop: Loop, end: Any) -> _Shape:
        builder, name = self.builder, place.name

        def grow(shape: Any, initial: Any, start: Any, end: Any) -> _Shape:
            if isinstance(end, Unavailable):
                raise end.error
            if shape is None and end is start:
                return None
            if isinstance(initial, _CARRIED) and isinstance(end, _CARRIED):
                return loop.widen(shape, builder.operand(initial), builder.operand(end), name)
            if isinstance(initial, tuple | list) and isinstance(end, tuple | list) and len(initial) == len(end):
                return tuple(map(grow, shape or [None] * len(end), initial, start, end))
            if isinstance(initial, TensorValue) or isinstance(end, TensorValue):
                builder.fail(
                    f"the tensor variable {name} cannot be rebound in a run-time loop",
                    f"Store into it instead, as in {name}[i] = v: the right side is read before anything is written.",
                )
            builder.fail(
                f"{name} is {_kind(initial)} before the loop, but {_kind(end)} after a round",
                "A run-time loop carries numbers, values, and tuples or lists of them that keep their length.",
            )

        return grow(shape, place.initial, place.start, end)


class _Abandoned(Exception):
    pass


def _kind(thing: Any) -> str:
    return f"{describe(thing)} of {len(thing)}" if isinstance(thing, tuple | list) else describe(thing)


def _carries(shape: _Shape) -> list[Carry]:
    if isinstance(shape, Carry):
        return [shape]
    return [carry for part in shape or () for carry in _carries(part)]


def _leaves(shape: _Shape, thing: Any) -> list[Any]:
    if isinstance(shape, Carry):
        return [thing]
    return [x for part, item in zip(shape, thing, strict=True) for x in _leaves(part, item)] if shape else []


def _rebuilt(shape: _Shape, thing: Any, values: Iterator[Value], note: Any) -> Any:
    """`thing`, with the next of `values` in place of each part that is carried."""
    if isinstance(shape, Carry):
        return next(values)
    if shape is None:
        return thing
    items = [_rebuilt(part, item, values, note) for part, item in zip(shape, thing, strict=True)]
    return note(items) if isinstance(thing, list) else getattr(type(thing), "_make", tuple)(items)


def _snapshot(shape: _Shape, thing: Any) -> Any:
    """A copy of the carried lists in `thing`, which the body may change in place."""
    return thing if shape is None or isinstance(shape, Carry) else tuple(map(_snapshot, shape, thing))
