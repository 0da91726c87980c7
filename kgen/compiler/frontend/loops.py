"""Evaluates `for` and `while`, and decides whether each is unrolled or becomes a run-time loop.

A loop over a sequence, or over a short range with literal bounds, is unrolled. A longer literal range is first tried as
a run-time loop. If its body then needs the counter at compile time, say to index a tuple of functions, `Unroll` is
raised, and the loop is built again unrolled. A `while` goes the other way: it is unrolled for as long as numbers decide
its condition.
"""

from __future__ import annotations

import ast
import contextlib
import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np

from kgen import language
from kgen.compiler.frontend.flow import Exit, Region
from kgen.compiler.frontend.limits import MAX_UNROLL, SHORT_RANGE
from kgen.compiler.frontend.loop_builder import LoopBuilder
from kgen.compiler.frontend.promotion import typing_of
from kgen.compiler.frontend.python import Restart
from kgen.compiler.frontend.run_time_loops import RunTimeLoop
from kgen.compiler.frontend.searches import Begun
from kgen.compiler.frontend.values import NO_AXES, UnrolledCounter, Value
from kgen.ir.nodes import Axis, in_order
from kgen.ir.types import boolean, i32

if TYPE_CHECKING:
    from kgen.compiler.frontend.evaluator import Evaluator

LoopNode = ast.For | ast.While


class Unroll(Restart):
    """Abandons a run-time loop, so that it is evaluated again at compile time."""

    def __init__(self, statement: ast.stmt, loop: LoopBuilder) -> None:
        self.statement, self.loop = statement, loop


class _StopUnrolling(Restart):
    """Abandons the unrolling of a `while`, whose elements turn out to take different numbers of rounds."""


class _Abandoned(Exception):
    """A run-time loop has been taken back, and is to be unrolled."""


class Loops:
    """Chooses how each loop is built, and unrolls those that are to be."""

    def __init__(self, evaluator: Evaluator) -> None:
        self._evaluator, self._graph, self._flow = evaluator, evaluator.graph, evaluator.flow
        self._builder, self._statics = evaluator.builder, evaluator.builder.statics
        self._unrolled = evaluator.loop_needs.unrolled

    def on_For(self, node: ast.For) -> Exit | None:
        evaluator, call = self._evaluator, node.iter
        if isinstance(call, ast.Call):
            function = evaluator.evaluate(call.func)
            if function is reversed and (bounds_of := self._inner_range(call)):
                return self._reversed_range(node, evaluator.calls.arguments(bounds_of)[0])
            args, keywords = evaluator.calls.arguments(call)
            if function is language.tiles:
                start, stop = evaluator.calls.library.bind(function, args, keywords)
                bounds = (0, start) if stop is None else (start, stop)
                return RunTimeLoop(evaluator, node, LoopBuilder(self._builder, "tiles", bounds)).run()
            if function is range and not keywords and 1 <= len(args) <= 3:
                return self._range(node, *([0, *args] if len(args) == 1 else args))
            sequence = evaluator.calls.call(function, *args, **keywords)
        else:
            sequence = evaluator.searches.argument(call)
        evaluator.point_at(call)
        if isinstance(sequence, range):
            return self._range(node, sequence.start, sequence.stop, sequence.step)
        if not (isinstance(sequence, Begun) or _may_leave(node) or evaluator.searches.may_be_stale(sequence)):
            sequence = evaluator.python.items(sequence)  # An iterator's items are then not made a second time.
        return self._unroll(node, functools.partial(self._for_rounds, node, sequence))

    def _inner_range(self, call: ast.Call) -> ast.Call | None:
        """The only argument of a call, if that is written as `range(...)`. Otherwise None."""
        match call:
            case ast.Call(args=[ast.Call(func=ast.Name() as name, keywords=[]) as inner], keywords=[]):
                return inner if self._evaluator.evaluate(name) is range else None
        return None

    def _reversed_range(self, node: ast.For, args: list[Any]) -> Exit | None:
        """Evaluates `for t in reversed(range(*args))`. With bounds that are known at compile time, it is unrolled."""
        arithmetic, operands = self._builder.arithmetic, list(map(self._builder.operands.check, args))
        if all(map(self._statics.is_static, operands)) or len(args) > 3:
            items = self._evaluator.python.items(self._evaluator.calls.call(range, *args))[::-1]
            return self._unroll(node, functools.partial(self._for_rounds, node, items))
        start, stop, *steps = [0, *operands] if len(args) == 1 else operands
        # An unsigned bound could not count down to -1.
        start, stop = (arithmetic.cast(x, i32) if typing_of(x)[0].kind == "u" else x for x in (start, stop))
        apply, step = arithmetic.apply, self._step(*steps)
        unit = 1 if step > 0 else -1
        further_rounds = apply("floordiv", apply("sub", apply("sub", stop, unit), start), step)
        last = apply("add", start, apply("mul", further_rounds, step))
        return self._range(node, last, apply("sub", start, unit), -step)

    def _step(self, thing: Any = 1) -> int:
        """Checks the step of a range, which must be known at compile time."""
        remedy = "Make it a keyword-only argument, or loop with while."
        number = self._statics.number(self._builder.operands.check(thing), "the step of a range", remedy)
        step = self._statics.integer(number, "the step of a range")
        if step == 0:
            self._graph.fail("the step of a range cannot be 0")
        self._graph.require_fit(step, i32)
        return step

    def _range(self, node: ast.For, start: Any, stop: Any, step: Any = 1) -> Exit | None:
        """Evaluates a `for` over a range, unrolled or at run time."""
        builder = self._builder
        start, stop = (x.item() if isinstance(x, np.integer) else builder.operands.check(x) for x in (start, stop))
        step = self._step(step)
        rounds = -((start - stop) // step) if isinstance(start, int) and isinstance(stop, int) else None
        if rounds is None or rounds > MAX_UNROLL:
            loop = LoopBuilder(builder, "range", (start, stop), step)
            loop.frame.unroll = lambda: self._statics.unroll_sources(start, stop)
            return RunTimeLoop(self._evaluator, node, loop).run()
        if rounds > SHORT_RANGE and node not in self._unrolled:
            with contextlib.suppress(_Abandoned):
                return self._try_at_run_time(node, LoopBuilder(builder, "range", (start, stop), step))
        return self._unroll(
            node, functools.partial(self._for_rounds, node, list(map(UnrolledCounter, range(start, stop, step))))
        )

    def _for_rounds(self, node: ast.For, sequence: Any, region: Region) -> Exit | None:
        """Unrolls a `for`. Each item is taken only as its round begins, and only for the elements still in the loop."""
        evaluator, flow = self._evaluator, self._flow
        evaluator.point_at(node.iter)
        items, require_stoppable = evaluator.searches.each(sequence)
        for count, (kept, item) in enumerate(items, 1):
            evaluator.point_at(node.iter)
            evaluator.python.check_length(count)
            self._graph.step()
            flow.open(ast.Continue)
            if isinstance(kept, Value):
                flow.branch(evaluator.conditions.negated(kept), lambda: None)
            evaluator.statements.assign(node.target, item)
            end = flow.close(evaluator.run(node.body))
            if (end or region.paths or region.has_escapes) and _may_leave(node):
                evaluator.point_at(node.iter)
                require_stoppable()
            if end:
                return end
        return self._run_else(node, region)

    def on_While(self, node: ast.While) -> Exit | None:
        saved = self._evaluator.save()
        with contextlib.suppress(_StopUnrolling):
            return self._unroll(node, functools.partial(self._while_rounds, node))
        self._evaluator.restore(saved)
        self._evaluator.point_at(node.test)
        loop = LoopBuilder(self._builder, "while")
        loop.frame.prefers_unrolling, loop.is_entered = False, True
        with contextlib.suppress(_Abandoned):
            return self._try_at_run_time(node, loop)
        return self.on_While(node)

    def _while_rounds(self, node: ast.While, region: Region) -> Exit | None:
        """Unrolls the rounds that a condition on numbers decides, and leaves the rest to a run-time loop."""
        graph, flow = self._graph, self._flow
        before = len(graph.effects), flow.branches
        for rounds in range(1, MAX_UNROLL + 2):
            has_acted = (len(graph.effects), flow.branches) != before
            condition = self._peek(node)
            is_run_time = not self._statics.is_static(condition)
            # Unrolled rounds would repeat the code, and their stores would lack the axes of the later rounds'.
            elements_differ = (is_run_time and has_acted) or region.paths or region.has_escapes
            if elements_differ and node not in self._unrolled and not region.log.has_reshaped:
                raise _StopUnrolling
            if is_run_time:
                loop = LoopBuilder(self._builder, "while")
                loop.frame.unroll = functools.partial(self._statics.unroll_sources, condition)
                region.catches = ()
                return RunTimeLoop(self._evaluator, node, loop).run()
            if isinstance(condition, Value) and node not in self._unrolled:
                region.catches = ()
                with contextlib.suppress(_Abandoned):
                    return self._try_at_run_time(node, LoopBuilder(self._builder, "while"))
                region.catches = (ast.Break,)
                condition = self._peek(node)
            self._evaluator.point_at(node.test)
            if not self._statics.truth(condition):
                break
            self._evaluator.python.check_length(rounds)
            if end := self._round(node):
                return end
        return self._run_else(node, region)

    def _peek(self, node: ast.While) -> bool | Value:
        """Evaluates the condition of a `while`.

        If a run-time loop is to be tried, the condition's effects are taken back for that loop to have.
        """
        evaluator, saved = self._evaluator, self._evaluator.save()
        region = self._flow.open()
        thing = evaluator.evaluate(node.test)
        evaluator.point_at(node.test)
        self._graph.step()
        condition = evaluator.conditions.of(thing)
        is_static = self._statics.is_static(condition)
        if is_static and isinstance(condition, Value) and region.log.has_reshaped:
            self._unrolled.add(node)
        if is_static and (not isinstance(condition, Value) or node in self._unrolled):
            self._flow.close(None)
        else:
            # The loop sees a carried variable where the first test saw a bare axis, so the extents must stay.
            bindings = self._builder.axes.bindings()
            evaluator.restore(saved)
            for axis, extent, spelling in bindings:
                if axis.extent is None and axis in self._builder.axes.free:
                    self._builder.axes.bind(axis, extent, spelling)
        return condition

    def _round(self, node: LoopNode) -> Exit | None:
        """Evaluates one unrolled round, in the region that `continue` leaves."""
        self._flow.open(ast.Continue)
        return self._flow.close(self._evaluator.run(node.body))

    def _run_else(self, node: LoopNode, region: Region) -> Exit | None:
        """Runs a loop's `else`, in which a `break` leaves the loop around it."""
        region.catches = ()
        return self._evaluator.run(node.orelse)

    def _unroll(self, node: LoopNode, rounds: Callable[[Region], Exit | None]) -> Exit | None:
        """Builds all the `rounds` of an unrolled loop, in the region that its `break` leaves.

        In a run-time loop that elements leave on their own, each effect repeats along their axes from the first round
        on. A loop must mean the same when it is unrolled. So if such axes turn up, the rounds are built again, under a
        mask that has them and is always true.
        """
        evaluator, graph, masks = self._evaluator, self._graph, self._builder.masks
        saved, first_effect, first_axis = evaluator.save(), len(graph.effects), self._builder.axes.count
        axes: frozenset[Axis] = NO_AXES
        while True:
            region = self._flow.open(ast.Break)
            for axis in in_order(axes):
                masks.narrow(graph.emit("le", boolean, graph.constant(0, i32), graph.index(axis)))
            end = rounds(region)
            wanted = frozenset(axis for axis in self._flow.exit_axes(region) if axis.number < first_axis)
            effects = graph.effects[first_effect:] if wanted - axes and not region.log.has_reshaped else []
            if all(wanted <= effect.axes for effect in effects):
                return self._flow.close(end)
            evaluator.restore(saved)
            axes |= wanted

    def _try_at_run_time(self, node: LoopNode, loop: LoopBuilder) -> Exit | None:
        """Tries a run-time loop that could also be unrolled. Raises _Abandoned, with all as before, if it must be."""

        def unroll() -> None:
            raise Unroll(node, loop)

        loop.frame.unroll = unroll
        saved, built = self._evaluator.save(), RunTimeLoop(self._evaluator, node, loop)
        try:
            built.build(may_be_plain=loop.op == "range")
        except Unroll as request:
            if request.loop is not loop:
                raise
            loop.abandon()
            self._evaluator.restore(saved)
            self._unrolled.add(node)
            raise _Abandoned from None
        return built.finish()


def _may_leave(node: ast.For) -> bool:
    """Whether the text of a loop has a `break` or a `return`."""
    return any(isinstance(part, ast.Break | ast.Return) for part in ast.walk(node))
