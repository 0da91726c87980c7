"""Evaluates a part of an expression that Python may skip, such as the last operand of `a < b < c`."""

from __future__ import annotations

import ast
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

from kgen.compiler.frontend.guards import MISSING
from kgen.compiler.frontend.journal import Change
from kgen.compiler.frontend.scopes import FLAG_ENDING, Unavailable, flag_of
from kgen.compiler.frontend.values import FString, Value
from kgen.errors import CompileError
from kgen.ir.nodes import Node

if TYPE_CHECKING:
    from kgen.compiler.frontend.evaluator import Evaluator

SKIPPED: Any = object()
"""Stands for the value of a part that no element reaches."""


class Watch:
    """Tells what has been stored, printed or checked since it was made."""

    def __init__(self, evaluator: Evaluator) -> None:
        self._builder = builder = evaluator.builder
        self._effects, self._checks = len(builder.graph.effects), len(builder.shape_checks.nodes)
        self._tensors = len(builder.tensors.made)

    @property
    def has_acted(self) -> bool:
        """Whether there has been a print, a check, or a store into a tensor that was there before."""
        builder = self._builder
        effects = builder.graph.effects[self._effects :]
        own = list(builder.tensors.made)[self._tensors :] if effects else []
        has_checked = len(builder.shape_checks.nodes) > self._checks
        return has_checked or any(effect.attrs.get("tensor") not in own for effect in effects)

    @property
    def has_only_made_tensors(self) -> bool:
        """Whether there have been stores into new tensors, and no other effects."""
        return len(self._builder.graph.effects) > self._effects and not self.has_acted


class Skips:
    """Keeps the effects of a part to the elements that reach it. A part with none costs nothing, and pins nothing."""

    def __init__(self, evaluator: Evaluator) -> None:
        self._evaluator, self._builder, self._graph = evaluator, evaluator.builder, evaluator.graph
        self._flow, self._journal = evaluator.flow, evaluator.journal

    def only_where(self, condition: bool | Value, part: Callable[[], Any]) -> Any:
        """The value of `part()`, which means something only where a condition holds, or SKIPPED if it never does.

        `part` may be called again, after all that it did has been taken back.
        """
        if not isinstance(condition, Value):
            return part() if condition else SKIPPED
        evaluator, at, refusal = self._evaluator, self._graph.at, None
        saved, watch, branches = evaluator.save(), Watch(evaluator), self._flow.branches
        try:
            result, assigned = self._in_arm(condition, part)
        except CompileError as error:
            refusal = error
        else:
            if not (self._is_worth_pinning(condition, assigned) if assigned else watch.has_only_made_tensors):
                self._graph.at = at
                self._flow.close(None)
                self._keep_first_values(condition, assigned)
                if not assigned and not watch.has_acted:
                    self._flow.branches = branches
                return result
        evaluator.restore(saved)
        self._graph.at = at
        if (refusal or assigned) and not isinstance(decided := evaluator.conditions.decided(condition), Value):
            return part() if decided else SKIPPED
        # An arm limits what may be reduced or made into a tensor, so a part that has no effects does without one.
        log = self._journal.open()
        result = part()
        if refusal and (log.changes or log.has_reshaped or watch.has_acted):
            raise refusal
        self._journal.keep()
        return result

    def _in_arm(self, condition: Value, part: Callable[[], Any]) -> tuple[Any, list[tuple[Change, Any]]]:
        """The value of a part, and what it assigned to which places. The region around its arm is left open."""
        found: list[Any] = []
        region = self._flow.open()
        self._flow.branch(condition, lambda: found.append(part()))
        (path,) = region.paths
        return found[0], [(change, path.values[key]) for key, change in path.changes.items()]

    def _is_worth_pinning(self, condition: Value, assigned: list[tuple[Change, Any]]) -> bool:
        """Whether to decide a condition on shapes now, so that what a part replaces stays known at compile time."""
        statics, is_asserting = self._builder.statics, self._evaluator.conditions.is_asserting
        if is_asserting or not statics.is_static(condition) or all(_is_no_value(each.old) for each, _ in assigned):
            return False
        try:
            statics.truth(condition)
        except CompileError:
            return False  # The signature leaves an extent open.
        return True

    def _keep_first_values(self, condition: Value, assigned: list[tuple[Change, Any]]) -> None:
        """Lets the elements that ran a part read the variables that it gave their first values."""
        scope = self._evaluator.names.scope
        while scope:
            values = {change.key: (change.old, new) for change, new in assigned if change.container is scope.variables}
            for name, (old, new) in values.items():
                if _is_no_value(old) and not name.endswith(FLAG_ENDING):
                    _, inner = values.get(flag_of(name), (None, True))
                    flag = self._builder.arithmetic.apply("and", condition, inner if isinstance(inner, Value) else True)
                    self._journal.write(scope.variables, name, new)
                    self._journal.write(scope.variables, flag_of(name), flag)
            scope = scope.parent

    def require_assigned(self, node: ast.Name) -> None:
        """Checks that no element reads a variable whose only assignment it skipped."""
        scope, live = self._evaluator.names.scope, self._builder.masks.live
        while scope and node.id not in scope.variables:
            scope = scope.parent
        flag = scope.variables.get(flag_of(node.id)) if scope else None
        if not isinstance(flag, Value):
            return
        if live is None or not set(_facts(self._builder.operands.as_bool(flag))) <= set(_facts(live)):
            self._evaluator.point_at(node)
            text = f"{node.id} is read where its assignment was skipped, so give it a number before that"
            self._builder.reports.require(flag, FString(text, ()))


def _is_no_value(thing: Any) -> bool:
    return thing is MISSING or thing is None or isinstance(thing, Unavailable)


def _facts(condition: Node) -> Iterator[tuple[Node, bool]]:
    """The simplest conditions that together make up a condition, each with the truth that it must have."""
    pending = [(condition, True)]
    while pending:
        node, holds = pending.pop()
        if node.op in ("branch", "not", "and" if holds else "or"):
            pending += [(arg, holds != (node.op == "not")) for arg in node.args]
        else:
            yield node, holds
