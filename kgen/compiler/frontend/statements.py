"""Evaluates the statements that neither branch nor loop."""

from __future__ import annotations

import ast
from typing import TYPE_CHECKING, Any

from kgen.compiler.frontend import structs
from kgen.compiler.frontend.accesses import BITWISE_OPS
from kgen.compiler.frontend.flow import NOTHING, Exit
from kgen.compiler.frontend.inlining import users_method
from kgen.compiler.frontend.operators import OPERATORS
from kgen.compiler.frontend.promotion import KIND_ORDER, typing_of
from kgen.compiler.frontend.scopes import name_after
from kgen.compiler.frontend.skips import SKIPPED
from kgen.compiler.frontend.store_warnings import may_repeat
from kgen.compiler.frontend.values import NUMERIC, FString, TensorValue, Value, counted, describe
from kgen.errors import Error
from kgen.ir.types import i64

if TYPE_CHECKING:
    from kgen.compiler.frontend.evaluator import Evaluator


class Statements:
    """Evaluates assignments, definitions, asserts and exits."""

    def __init__(self, evaluator: Evaluator) -> None:
        self._evaluator, self._graph, self._python = evaluator, evaluator.graph, evaluator.python
        self._builder, self._journal, self._names = evaluator.builder, evaluator.journal, evaluator.names
        self._evaluate, self._point_at = evaluator.evaluate, evaluator.point_at

    def on_Expr(self, node: ast.Expr) -> None:
        self._evaluate(node.value)

    def on_Pass(self, node: ast.Pass) -> None:
        pass

    def on_Nonlocal(self, node: ast.Nonlocal) -> None:
        if not self._names.current.nonlocals.issuperset(node.names):
            self._point_at(node)
            self._graph.fail("nonlocal must stand at the top level of its function")

    def on_Return(self, node: ast.Return) -> Exit:
        return Exit(node, node.value and self._evaluate(node.value))

    def on_Break(self, node: ast.Break) -> Exit:
        return Exit(node)

    def on_Continue(self, node: ast.Continue) -> Exit:
        return Exit(node)

    def on_FunctionDef(self, node: ast.FunctionDef) -> None:
        decorators = [self._evaluate(decorator) for decorator in node.decorator_list]
        function = self._evaluator.inliner.define(node)
        for decorator, written in zip(decorators[::-1], node.decorator_list[::-1], strict=True):
            self._point_at(written)
            function = self._evaluator.calls.call(decorator, function)
        self._names.bind(node.name, function)

    def on_Assign(self, node: ast.Assign) -> None:
        value = self._evaluate(node.value)
        for target in node.targets:
            self.assign(target, value)

    def on_AnnAssign(self, node: ast.AnnAssign) -> None:
        if node.value:
            self.assign(node.target, self._evaluate(node.value))

    def on_AugAssign(self, node: ast.AugAssign) -> None:
        target, op, operators = node.target, OPERATORS[type(node.op)], self._evaluator.operators
        if not isinstance(target, ast.Subscript):
            old, change = self._evaluate(target), self._evaluate(node.value)
            self._point_at(node)
            self.assign(target, operators.in_place(op, old, change))
            return
        owner, key = self._evaluate(target.value), self._evaluate(target.slice)
        if isinstance(owner, TensorValue):
            self._update_tensor(node, owner, key)
            return
        self._point_at(target)
        old, change = self._evaluator.attributes.subscript(owner, key), self._evaluate(node.value)
        self._point_at(node)
        new = operators.in_place(op, old, change)
        self._point_at(target)
        self._set_item(owner, key, new)

    def _update_tensor(self, node: ast.AugAssign, tensor: TensorValue, key: Any) -> None:
        """Builds `tensor[key] op= value`.

        Sums and bit operators accumulate, and the others are a load and a plain store.
        """
        op, accesses = OPERATORS[type(node.op)], self._builder.accesses
        self._point_at(node.target)
        old = None if op in ("add", "sub") else accesses.load(tensor, key)
        change = self._evaluate(node.value)
        self._point_at(node.target)
        if op == "sub":
            accesses.subtract_at(tensor, key, change)
        elif op == "add" or (op in BITWISE_OPS and self._has_bits_for(tensor, change)):
            accesses.scatter(tensor, key, change, op)
        else:
            self._point_at(node)
            new = self._evaluator.operators.binary(op, old, change)
            self._point_at(node.target)
            if may_repeat(accesses.scatter(tensor, key, new)):
                message = (
                    f"the positions of this update of {tensor.tensor.name} may repeat, and then only one counts. "
                    "Only +=, -=, |=, &= and ^= count all. If they never repeat, write it as a plain assignment."
                )
                self._evaluator.warnings[message, self._graph.at] = None

    def _has_bits_for(self, tensor: TensorValue, change: Any) -> bool:
        """Whether a bit operator can accumulate `change` into a tensor. Devices have no atomics on i64."""
        kind = typing_of(self._builder.operands.check(change))[0].kind
        return tensor.dtype != i64 and KIND_ORDER[kind] <= KIND_ORDER[tensor.dtype.kind] < KIND_ORDER["f"]

    def assign(self, target: ast.expr, value: Any) -> None:
        """Evaluates `target = value`."""
        if isinstance(target, ast.Name):
            name_after(value, target.id)
            if self._names.current.nonlocals:
                self._point_at(target)
            self._names.bind(target.id, value)
        elif isinstance(target, ast.Subscript):
            owner, key = self._evaluate(target.value), self._evaluate(target.slice)
            self._point_at(target)
            self._set_item(owner, key, value)
        elif isinstance(target, ast.Tuple | ast.List):
            self._unpack(target, value)
        else:
            self._point_at(target)
            self._graph.fail("an attribute cannot be assigned in a kernel", "Use a variable, or a list.")

    def _unpack(self, target: ast.Tuple | ast.List, value: Any) -> None:
        """Evaluates an assignment to several targets, such as `a, *rest = value`."""
        self._point_at(target)
        parts, values = target.elts, list(self._python.items(value))
        star = next((n for n, part in enumerate(parts) if isinstance(part, ast.Starred)), None)
        needed = len(parts) if star is None else len(parts) - 1
        if len(values) < needed or (star is None and len(values) > needed):
            self._evaluator.attributes.wants_rank(values, needed)
            self._graph.fail(f"{counted(len(values), 'item')} cannot be unpacked into {counted(needed, 'name')}")
        if star is not None:
            stop = len(values) - (needed - star)
            values[star:stop] = [self._journal.note(values[star:stop])]
        for part, item in zip(parts, values, strict=True):
            self.assign(part.value if isinstance(part, ast.Starred) else part, item)

    def _set_item(self, owner: Any, key: Any, value: Any) -> None:
        """Evaluates `owner[key] = value`."""
        attributes = self._evaluator.attributes
        if isinstance(owner, TensorValue):
            self._builder.accesses.scatter(owner, key, value)
        elif isinstance(owner, NUMERIC):
            attributes.refuse_as_tensor(owner, "be stored into", len(key) if isinstance(key, tuple | list) else 1)
        elif isinstance(owner, list) and isinstance(key, slice):
            self._journal.require_reshapable(owner)
            self._python.call(owner.__setitem__, key, self._python.items(value))
            self._python.check_size(owner)
        elif isinstance(owner, list) and self._evaluator.lookups.is_needed(owner, key):
            self._evaluator.lookups.write(owner, key, value)
        elif isinstance(owner, list):
            self._journal.write(owner, attributes.position_in(owner, key), value)
        elif isinstance(owner, dict):
            key = self._builder.statics.number(key, "a key") if isinstance(key, Value) and not key.axis else key
            if not self._python.call(owner.__contains__, key):
                self._journal.require_reshapable(owner)
            self._journal.write(owner, key, value)
        elif isinstance(owner, structs.ChosenList):
            remedy = "Copy it with list(), change that and assign it back, or keep one flat list: m[row * n + column]."
            self._graph.fail("this list was chosen at run time, so a change to it would be lost", remedy)
        elif method := users_method(owner, "__setitem__"):
            self._evaluator.inliner.call_method(method, owner, key, value)
        else:
            self._graph.fail(f"{describe(owner)} cannot be changed", "Use a list, or a tensor.")

    def on_Assert(self, node: ast.Assert) -> None:
        conditions, reports = self._evaluator.conditions, self._builder.reports
        condition = conditions.asserted(node.test)
        if condition is True:
            return
        message = f"assert {ast.unparse(node.test)} fails"
        if written := node.msg:
            message = self._evaluator.skips.only_where(conditions.negated(condition), lambda: self._message(written))
        if message is not SKIPPED:
            self._point_at(node.test)
            reports.require(condition, reports.join([message]))

    def _message(self, node: ast.expr) -> FString:
        """The message of an assert. What it assigns is taken back, since no element that evaluates it goes on."""
        self._journal.open()
        message = self._builder.reports.join([self._evaluate(node)])
        self._journal.rewind()
        return message

    def on_Raise(self, node: ast.Raise) -> Exit:
        """Evaluates a `raise`. In an arm it becomes a check at run time, and anywhere else it fails the compilation."""
        error = node.exc and self._evaluate(node.exc)
        self._point_at(node)
        if isinstance(error, type):
            error = self._python.call(error) if issubclass(error, BaseException) else error
        if not isinstance(error, BaseException):
            self._graph.fail(f"{describe(error)} cannot be raised")
        text = error.message if isinstance(error, Error) else error.args[0] if len(error.args) == 1 else str(error)
        heading = f"the kernel raises {type(error).__name__}{': ' if error.args else ''}"
        if self._builder.masks.live:
            self._builder.reports.require(False, self._builder.reports.join([heading, text]))
            return Exit(node, NOTHING)
        if isinstance(text, FString):
            text = text.template.format(
                *(self._builder.statics.number(x, "a part of this message") for x in text.shown)
            )
        if isinstance(error, Error):
            raise type(error)(str(text), self._graph.at, error.remedy)
        self._graph.fail(f"{heading}{text}")
