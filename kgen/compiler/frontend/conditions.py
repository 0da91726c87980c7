"""Evaluates conditions and what they choose between: `if`, `a if c else b`, `and`, `or` and `not`."""

from __future__ import annotations

import ast
import functools
import itertools
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any

from kgen.compiler.frontend import structs
from kgen.compiler.frontend.flow import Exit
from kgen.compiler.frontend.inlining import users_method
from kgen.compiler.frontend.promotion import typing_of
from kgen.compiler.frontend.skips import SKIPPED
from kgen.compiler.frontend.values import NUMERIC, RUN_TIME, TensorValue, Value
from kgen.ir.types import boolean

if TYPE_CHECKING:
    from kgen.compiler.frontend.evaluator import Evaluator


class Conditions:
    """Decides a condition at compile time if that can be done, and otherwise builds both ways."""

    def __init__(self, evaluator: Evaluator) -> None:
        self._evaluator, self._graph, self._flow = evaluator, evaluator.graph, evaluator.flow
        self._builder, self._statics = evaluator.builder, evaluator.builder.statics
        self.is_asserting = False
        """Whether an assert is being evaluated. Its conditions on extents are checked at each call, and so pin none."""
        self._asserted: set[ast.expr] = set()
        """The parts of asserts of which only the truth matters."""

    def of(self, thing: Any) -> bool | Value:
        """The truth of `thing`: a bool if it is known now, and otherwise a value of type bool."""
        if method := users_method(thing, "__bool__"):
            thing = self._evaluator.inliner.call_method(method, thing)
        if not isinstance(thing, RUN_TIME):
            return thing if type(thing) is bool else bool(self._evaluator.python.call(bool, thing))
        operand = self._builder.operands.check(thing)
        if typing_of(operand)[0] != boolean:
            operand = self._builder.arithmetic.apply("ne", operand, 0)
        return operand if isinstance(operand, Value) else bool(operand)

    def negated(self, thing: Any) -> Any:
        """Evaluates `not thing`."""
        return self._builder.arithmetic.apply("not", self.of(thing))

    def test(self, node: ast.expr) -> bool | Value:
        """Evaluates the test of a branch. It gives a bool if shapes decide it, or if unrolling a loop would."""
        thing = self._evaluator.evaluate(node)
        self._evaluator.point_at(node)
        return self.decided(thing)

    def decided(self, thing: Any) -> bool | Value:
        """The truth of `thing`, at compile time if at all possible.

        That may pin extents, or start a loop again unrolled.
        """
        if isinstance(thing, Value) and self._statics.is_static(thing):
            return self._statics.truth(thing)
        if isinstance(thing, Value):
            for loop in self._statics.source_loops(thing):
                if loop.prefers_unrolling:
                    loop.unroll()
        return self.of(thing)

    def asserted(self, test: ast.expr) -> bool | Value:
        """Evaluates the test of an assert."""
        pending = [test]
        while pending:
            self._asserted.add(part := pending.pop())
            if isinstance(part, ast.BoolOp):
                pending += part.values
            elif isinstance(part, ast.UnaryOp) and isinstance(part.op, ast.Not):
                pending.append(part.operand)
            elif isinstance(part, ast.IfExp):
                pending += part.test, part.body, part.orelse
            elif isinstance(part, ast.Call) and ast.unparse(part.func) in ("any", "all"):
                pending += [arg.elt for arg in part.args if isinstance(arg, ast.GeneratorExp | ast.ListComp)]
        outer, self.is_asserting = self.is_asserting, True
        thing = self._evaluator.evaluate(test)
        self._evaluator.point_at(test)
        condition, self.is_asserting = self.of(thing), outer
        return condition

    def on_If(self, node: ast.If) -> Exit | None:
        """Evaluates an `if` and its whole chain of `elif`s, as one region."""
        run, is_open = self._evaluator.run, False
        while True:
            condition = self.test(node.test)
            if isinstance(condition, Value):
                if not is_open:
                    self._flow.open()
                    is_open = True
                self._flow.branch(condition, functools.partial(run, node.body))
            if condition is True or len(node.orelse) != 1 or not isinstance(node.orelse[0], ast.If):
                break
            node = node.orelse[0]
        end = run(node.body if condition is True else node.orelse)
        return self._flow.close(end) if is_open else end

    def on_IfExp(self, node: ast.IfExp) -> Any:
        evaluate, region = self._evaluator.evaluate, None
        rest: ast.expr = node
        while isinstance(rest, ast.IfExp):
            condition = self.test(rest.test)
            if isinstance(condition, Value):
                region = region or self._flow.open(ast.IfExp)
                self._flow.branch(condition, functools.partial(self._value_of, node, rest.body))
            rest = rest.body if condition is True else rest.orelse
        if region is None:
            return evaluate(rest)
        end = self._value_of(node, rest)
        self._evaluator.point_at(node)
        self._flow.close(end)
        is_older = self._evaluator.journal.is_older
        were_lists = all(isinstance(path.result, list) and is_older(path.result, region.log) for path in region.paths)
        return structs.read_only(region.result) if region.paths and were_lists else region.result

    def _value_of(self, whole: ast.expr, part: ast.expr) -> Exit:
        """The exit by which one part of an expression gives the value of the whole."""
        return Exit(whole, self._evaluator.evaluate(part))

    def on_BoolOp(self, node: ast.BoolOp) -> Any:
        op, result = "and" if isinstance(node.op, ast.And) else "or", self._evaluator.evaluate(node.values[0])
        for previous, following in itertools.pairwise(node.values):
            self._evaluator.point_at(previous)
            right = functools.partial(self._evaluator.evaluate, following)
            is_flag = isinstance(result, Value) and result.dtype == boolean
            stays_a_value = is_flag and (self.is_asserting or not self._statics.is_static(result))
            decided = result if stays_a_value else self.decided(result)
            if isinstance(decided, Value):
                result = self.short_circuit(op, result, right, node)
            elif decided == (op == "or"):
                return decided if is_flag else result
            else:
                result = right()
        return result

    def short_circuit(self, op: str, left: Any, right: Callable[[], Any], node: ast.expr) -> Any:
        """Builds `left and right()` or `left or right()`, where `left` is known only at run time.

        `right` is evaluated in an arm, so that an index in it is checked only where Python would reach it.
        """
        arithmetic, found = self._builder.arithmetic, []
        condition = self.of(left)
        assert isinstance(condition, Value)
        goes_on = condition if op == "and" else self.negated(condition)
        if self.is_asserting:
            other = self._evaluator.skips.only_where(goes_on, right)
            self._evaluator.point_at(node)
            if other is SKIPPED:
                return left
            if node in self._asserted or not isinstance(other, NUMERIC) or (self._is_flag(other) and condition is left):
                return arithmetic.apply(op, condition, self.of(other))
            return self._flow.choose(goes_on, other, left, f"the result of `{op}`")
        self._flow.open()
        taken = self._flow.branch(goes_on, lambda: found.append(right()))
        self._evaluator.point_at(node)
        self._flow.close(None)
        (other,) = found
        if self._is_flag(other) and condition is left:
            return arithmetic.apply(op, taken if op == "and" else self.negated(taken), self.of(other))
        self.decided(condition)
        return self._flow.choose(taken, other, left, f"the result of `{op}`")

    def _is_flag(self, thing: Any) -> bool:
        return isinstance(thing, NUMERIC) and typing_of(self._builder.operands.check(thing))[0] == boolean

    def connect(self, op: str, things: Iterable[Any]) -> Any:
        """Evaluates `all` or `any`, by the op "and" or "or".

        Run-time conditions are all computed, with no short circuit.
        """
        builder, at = self._builder, self._graph.at
        joined: Any = None
        for thing in things:
            self._graph.at = at
            operand = builder.operands.check(thing) if isinstance(thing, TensorValue) else thing
            if isinstance(operand, Value) and operand.dtype == boolean:
                joined = operand if joined is None else builder.arithmetic.apply(op, joined, operand)
            elif self._evaluator.python.call(bool, operand) == (op == "or"):
                return operand if joined is None else builder.arithmetic.apply(op, joined, op == "or")
        return op == "and" if joined is None else joined
