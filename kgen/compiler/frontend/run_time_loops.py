"""Evaluates the body of a run-time loop.

The loop must carry whatever its body assigns, which is not known until the body has been evaluated. So the body is
evaluated, its assignments are taken back, and it is evaluated again with those variables as the loop's parameters. That
goes on until no new variable turns up, and no type or set of axes grows.
"""

from __future__ import annotations

import ast
import functools
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from kgen.compiler.frontend import structs
from kgen.compiler.frontend.flow import CHOOSABLE, NOTHING, Exit, kind_of
from kgen.compiler.frontend.guards import MISSING
from kgen.compiler.frontend.journal import Change, Log, PlaceKey
from kgen.compiler.frontend.loop_builder import Carry, LoopBuilder
from kgen.compiler.frontend.promotion import typing_of
from kgen.compiler.frontend.python import Restart
from kgen.compiler.frontend.scopes import Unavailable, assigned_names, name_after
from kgen.compiler.frontend.values import Strength, TensorValue, Value
from kgen.errors import CompileError

if TYPE_CHECKING:
    from kgen.compiler.frontend.evaluator import Evaluator

_Form = Carry | tuple[Any, ...] | None
"""What is carried of a variable: one value, a form for each item of a struct, or None if it does not change."""
_ZEROS = {"f": 0.0, "b": False}


@dataclass(eq=False, slots=True)
class LoopNeeds:
    """What earlier tries at a kernel have found out about its loops, which the next try starts with."""

    unrolled: set[ast.stmt] = field(default_factory=set)
    """The loops that must be unrolled."""
    outliving: set[tuple[ast.stmt, str]] = field(default_factory=set)
    """The variables that are first assigned in a run-time loop, and read after it."""


class Retry(Restart):
    """Abandons a try at a kernel, so that it is evaluated again with what `LoopNeeds` now holds."""


@dataclass(eq=False, slots=True)
class _Place:
    """A variable, or an item of a list or dict, that the loop assigns. `change.old` is what it starts with."""

    change: Change
    form: _Form = None
    refusal: CompileError | None = None
    """Why it cannot be carried, which matters only if it is read."""
    start: Any = None
    """What it holds when the body starts."""


class RunTimeLoop:
    """Builds one `for` or `while` statement as a run-time loop.

    A `break` or `return` becomes assignments to hidden variables, which are carried like any others. One of them,
    `running`, keeps an element that has left out of the later rounds.
    """

    def __init__(self, evaluator: Evaluator, node: ast.For | ast.While, loop: LoopBuilder) -> None:
        self._evaluator, self._node, self._loop = evaluator, node, loop
        self._builder, self._graph = evaluator.builder, evaluator.graph
        self._journal, self._flow = evaluator.journal, evaluator.flow
        self._hidden = self._journal.note({"running": True, "broke": False, "returned": False, "the result": NOTHING})
        self._places: dict[PlaceKey, _Place] = {}
        self._live = self._builder.masks.live
        self._return: ast.AST | None = None
        self._tests_in_body = False
        """Whether the condition of this `while` has effects. The loop is then built as `while True`, with a `break`."""
        names = _always_bound(node.test) if isinstance(node, ast.While) else ()
        self._set_by_test = {(id(evaluator.names.current.variables), name) for name in names}
        """The variables that the condition of this `while` assigns, even if no round follows."""

    def run(self) -> Exit | None:
        """Builds the loop and what follows from how it ended."""
        self.build()
        return self.finish()

    def build(self, may_be_plain: bool = False) -> None:
        """Adds the loop's node.

        With `may_be_plain`, a loop that only does arithmetic on numbers asks to be unrolled.
        """
        loop, places, is_first_try = self._loop, self._places, True
        self._guess_places()
        while True:
            carries = [carry for place in places.values() for carry in _carries(place.form)]
            counter, params = loop.enter(carries)
            log, tests_in_body = self._journal.open("loop"), self._tests_in_body
            self._fill(iter(params))
            self._one_round(counter)
            self._find_places(log)
            ends = [place.change.container[place.change.key] for place in places.values()]
            self._journal.rewind()
            has_grown = [self._learn(*pair, is_first_try) for pair in zip(places.values(), ends, strict=True)]
            if not any(has_grown) and tests_in_body == self._tests_in_body:
                break
            loop.abandon()
            is_first_try = False
        if may_be_plain and carries and all(c.strength == Strength.WEAK for c in carries) and loop.is_plain_python():
            loop.frame.unroll()
        check = self._builder.operands.check
        initial = [check(x) for place in places.values() for x in _leaves(place.form, place.change.old)]
        following = [
            check(x) for place, end in zip(places.values(), ends, strict=True) for x in _leaves(place.form, end)
        ]
        self._fill(iter(loop.close(carries, initial, following)))

    def finish(self) -> Exit | None:
        """Builds what follows the loop: elements that returned in it return, and those that stayed run its `else`."""
        node, flow, hidden = self._node, self._flow, self._hidden
        broke: Any = hidden["broke"] if node.orelse else False
        if self._return is None and broke is False:
            return self._evaluator.run(node.orelse)
        returning = Exit(self._return, self._evaluator.names.available(hidden["the result"])) if self._return else None
        if isinstance(node, ast.While) and _is_always_true(node.test) and hidden["broke"] is False:
            return returning
        flow.open()
        if returning:
            flow.branch(hidden["returned"], lambda: returning)
        if broke is not False:
            flow.branch(broke, lambda: None)
        return flow.close(self._evaluator.run(node.orelse))

    def _one_round(self, counter: Value | None) -> None:
        """Evaluates the body once."""
        evaluator, node, flow, running = self._evaluator, self._node, self._flow, self._hidden["running"]
        if isinstance(node, ast.While):
            self._loop.continue_while(running if self._tests_in_body else self._condition(node, running))
        depth = self._builder.masks.depth
        flow.open(ast.Break, ast.Continue, ast.Return, ast.Raise, on_exit=lambda end: self._leave(end, depth))
        if isinstance(node, ast.For):
            if isinstance(running, Value):
                assert running.node
                running.node.attrs["running"] = True
                flow.branch(evaluator.conditions.negated(running), lambda: None)
            evaluator.statements.assign(node.target, counter)
        elif self._tests_in_body:
            fails = evaluator.conditions.negated(self._test(node))
            if isinstance(fails, Value):
                flow.branch(fails, lambda: self._journal.write(self._hidden, "running", False))
        flow.close(evaluator.run(node.body))

    def _test(self, node: ast.While) -> Any:
        thing = self._evaluator.evaluate(node.test)
        self._evaluator.point_at(node.test)
        return self._evaluator.conditions.of(thing)

    def _condition(self, node: ast.While, running: bool | Value) -> Any:
        """Whether an element takes another round. The test is not evaluated for one that has left."""
        log, effects = self._journal.open(), len(self._graph.effects)
        if isinstance(running, Value):
            condition = self._evaluator.conditions.short_circuit("and", running, lambda: self._test(node), node.test)
        else:
            condition = self._test(node)
        self._tests_in_body = bool(log.changes) or len(self._graph.effects) > effects
        self._journal.keep()
        return condition

    def _leave(self, end: Exit, mask_depth: int) -> None:
        """Turns a `break` or `return` into assignments to the hidden variables."""
        if not isinstance(end.node, ast.Break | ast.Return):
            return
        if self._builder.masks.since(mask_depth) is None:
            self._loop.frame.unroll()
        if self._loop.op == "tiles":
            self._evaluator.point_at(end.node)
            self._graph.fail(
                f"{type(end.node).__name__.lower()} cannot leave a loop over kg.tiles, whose chunks have no set size",
                "Loop with range or while, or skip positions with continue.",
            )
        self._journal.write(self._hidden, "running", False)
        if isinstance(end.node, ast.Break):
            self._journal.write(self._hidden, "broke", True)
        else:
            self._return = end.node
            self._journal.write(self._hidden, "returned", True)
            self._journal.write(self._hidden, "the result", end.value)

    def _guess_places(self) -> None:
        """Guesses that the loop carries each variable that its text assigns, with the type that it has now.

        When that is right, the body is evaluated only once, so nested loops do not multiply the work.
        """
        variables = self._evaluator.names.current.variables
        for name in sorted(assigned_names(self._node)):
            value = variables.get(name)
            if isinstance(value, Value) and value.strength == Strength.STRONG:
                change = Change(variables, name, value, None)
                self._places[id(variables), name] = _Place(change, self._loop.widen(None, value, value))

    def _find_places(self, log: Log) -> None:
        """Adds the places that a round has written for the first time."""
        for key, change in log.changes.items():
            if key not in self._places:
                first = change.old
                if change.container is self._hidden and change.key == "running" and self._live:
                    first = self._builder.operands.value(self._live)
                elif first is NOTHING or self._is_set_by_first_round(change):
                    first = _blank(change.container[change.key])
                self._places[key] = _Place(Change(change.container, change.key, first, None), start=first)
            self._places[key].change.at = change.at

    def _is_set_by_first_round(self, change: Change) -> bool:
        """Whether a variable that is wanted after the loop needs no value before it.

        A round that read it too early has failed already, and one that may skip it has left it `Unavailable`.
        """
        is_wanted = self._is_reached(change) and (self._node, change.key) in self._evaluator.loop_needs.outliving
        is_set = not isinstance(change.container[change.key], Unavailable)
        return is_wanted and is_set and (change.old is MISSING or isinstance(change.old, Unavailable))

    def _is_reached(self, change: Change) -> bool:
        """Whether all running elements start the part of the loop that assigns a place: its condition or its body."""
        return self._loop.is_entered or (id(change.container), change.key) in self._set_by_test

    def _ask_for_value(self, change: Change) -> None:
        """Asks for another try, in which a variable that the loop assigns has a value after it.

        Returns only if none can.
        """
        outliving, name = self._evaluator.loop_needs.outliving, change.key
        # Unrolling a loop that elements leave on their own would give much code, or never end.
        is_left = (id(self._hidden), "running") in self._places
        if self._is_reached(change) and is_left and isinstance(name, str) and (self._node, name) not in outliving:
            outliving.add((self._node, name))
            raise Retry
        self._loop.frame.unroll()

    def _fill(self, values: Iterator[Value]) -> None:
        """Assigns the carried `values` to the places: the loop's parameters before a round, or its results after it."""
        for place in self._places.values():
            change = place.change
            if place.refusal:
                place.start = Unavailable(place.refusal, functools.partial(self._ask_for_value, change))
            else:
                place.start = _rebuilt(place.form, change.old, values, self._journal.note)
                if place.form and isinstance(change.key, str):
                    name_after(place.start, change.key)
            self._journal.write(change.container, change.key, place.start)
            place.start = _snapshot(place.form, place.start)

    def _learn(self, place: _Place, end: Any, is_first_try: bool) -> bool:
        """Updates what is carried of a place, given what one round left in it. True if the body must be built again."""
        if place.refusal:
            return False
        before, initial, self._graph.at = place.form, place.change.old, place.change.at
        if initial is MISSING or isinstance(initial, Unavailable):
            message = f"{place.change.name} is assigned only inside a run-time loop, so it has no value after it"
            place.refusal = CompileError(message, remedy="Give it a value before the loop.")
            return False
        was_guessed_wrongly = is_first_try and end is place.start
        try:
            place.form = self._grown(
                None if was_guessed_wrongly else before, initial, place.start, end, place.change.name
            )
        except CompileError as error:
            place.form, place.refusal = None, error
            return True
        return place.form != before

    def _grown(self, form: Any, initial: Any, start: Any, end: Any, name: str) -> _Form:
        """Grows `form` to carry a variable that began a round as `start` and ended it as `end`."""
        if isinstance(end, Unavailable):
            raise end.error
        if form is None and end is start:
            return None
        if isinstance(initial, CHOOSABLE) and isinstance(end, CHOOSABLE):
            check = self._builder.operands.check
            return self._loop.widen(form, check(initial), check(end), name)
        if structs.are_alike(initial, end):
            firsts, starts, ends = (structs.items(thing) or () for thing in (initial, start, end))
            parts = zip(form or [None] * len(ends), firsts, starts, ends, strict=True)
            return tuple(self._grown(*part, name) for part in parts)
        if isinstance(initial, TensorValue) or isinstance(end, TensorValue):
            self._graph.fail(
                f"the tensor variable {name} cannot be rebound in a run-time loop",
                f"Store into it instead, as in {name}[i] = v: the right side is read before anything is written.",
            )
        after = "a different one" if kind_of(end) == kind_of(initial) else kind_of(end)
        self._graph.fail(
            f"{name} is {kind_of(initial)} before the loop, but {after} after a round",
            "A run-time loop carries numbers, values, and structs of them that keep their form.",
        )


def _is_always_true(test: ast.expr) -> bool:
    return isinstance(test, ast.Constant) and bool(test.value)


def _always_bound(test: ast.AST) -> Iterator[str]:
    """The names that `:=` binds in the parts of an expression that Python never skips."""
    parts: Iterable[ast.AST] = ast.iter_child_nodes(test)
    match test:
        case ast.NamedExpr():
            yield test.target.id
        case ast.BoolOp():
            parts = test.values[:1]
        case ast.IfExp():
            parts = [test.test]
        case ast.Compare():
            parts = [test.left, test.comparators[0]]
        case ast.Lambda() | ast.GeneratorExp() | ast.ListComp() | ast.SetComp() | ast.DictComp():
            parts = []
    for part in parts:
        yield from _always_bound(part)


def _blank(thing: Any) -> Any:
    """A struct like `thing`, with a weak zero, which adapts to any type, in place of each number and value."""
    leaves = structs.leaves(thing)
    zeros = (_ZEROS.get(typing_of(x)[0].kind, 0) if isinstance(x, Value | int | float) else x for x in leaves)
    return structs.with_leaves(thing, zeros)


def _carries(form: _Form) -> list[Carry]:
    """The carried values in a form, in order."""
    if isinstance(form, Carry):
        return [form]
    return [carry for part in form or () for carry in _carries(part)]


def _leaves(form: _Form, thing: Any) -> list[Any]:
    """The parts of `thing` that are carried."""
    if isinstance(form, Carry):
        return [thing]
    pairs = zip(form, structs.items(thing) or (), strict=True) if form else ()
    return [leaf for part, item in pairs for leaf in _leaves(part, item)]


def _rebuilt(form: _Form, thing: Any, values: Iterator[Value], note: Callable[[Any], Any]) -> Any:
    """`thing`, with the next of `values` in place of each part that is carried."""
    if isinstance(form, Carry):
        return next(values)
    if form is None:
        return thing
    pairs = zip(form, structs.items(thing) or (), strict=True)
    return note(structs.rebuilt(thing, [_rebuilt(part, item, values, note) for part, item in pairs]))


def _snapshot(form: _Form, thing: Any) -> Any:
    """A copy of the carried lists in `thing`, which the body may change in place."""
    if form is None or isinstance(form, Carry):
        return thing
    return tuple(map(_snapshot, form, structs.items(thing) or ()))
