"""Evaluates statements, all but loops."""

from __future__ import annotations

import ast
from collections.abc import Sequence
from typing import Any, NamedTuple

from kgen.compiler.frontend.calls import Calls
from kgen.compiler.frontend.expressions import NUMERIC, Text
from kgen.compiler.frontend.memory import UNNAMED_AXIS, UNNAMED_TENSOR, literally
from kgen.compiler.frontend.values import TensorValue, Value, counted, describe
from kgen.errors import Error


class Exit(NamedTuple):
    """How a block ended early: at a `return`, `break` or `continue`."""

    statement: ast.stmt
    value: Any = None


class Statements(Calls):
    def run_body(self, body: list[ast.stmt]) -> Any:
        end = self.run(body)
        if end:
            self.point_at(end.statement)
        return end and end.value

    def run(self, body: Sequence[ast.stmt]) -> Exit | None:
        for node in body:
            method = getattr(self, f"_on_{type(node).__name__}", self.refuse)
            end: Exit | None = method(node)
            if end:
                return end
        return None

    def _on_Expr(self, node: ast.Expr) -> None:
        self.evaluate(node.value)

    def _on_Pass(self, node: ast.Pass) -> None:
        pass

    def _on_Nonlocal(self, node: ast.Nonlocal) -> None:
        if not self.scope.nonlocals.issuperset(node.names):
            self.point_at(node).fail("nonlocal must stand at the top level of its function")

    def _on_Return(self, node: ast.Return) -> Exit:
        return Exit(node, node.value and self.evaluate(node.value))

    def _on_Break(self, node: ast.stmt) -> Exit:
        return Exit(node)

    _on_Continue = _on_Break

    def _on_If(self, node: ast.If) -> Exit | None:
        while not self.truth(node.test):
            if len(node.orelse) != 1 or not isinstance(node.orelse[0], ast.If):
                return self.run(node.orelse)
            node = node.orelse[0]
        return self.run(node.body)

    def _on_FunctionDef(self, node: ast.FunctionDef) -> None:
        decorators = [self.evaluate(decorator) for decorator in node.decorator_list]
        function = self.define(node)
        for decorator, written in zip(decorators[::-1], node.decorator_list[::-1], strict=True):
            self.point_at(written)
            function = self.call(decorator, function)
        self.write(self.home_of(node.name), node.name, function)

    def _on_Assign(self, node: ast.Assign) -> None:
        value = self.evaluate(node.value)
        for target in node.targets:
            self.assign(target, value)

    def _on_AnnAssign(self, node: ast.AnnAssign) -> None:
        if node.value:
            self.assign(node.target, self.evaluate(node.value))

    def _on_AugAssign(self, node: ast.AugAssign) -> None:
        target = node.target
        if not isinstance(target, ast.Subscript):
            old, change = self.evaluate(target), self.evaluate(node.value)
            self.point_at(node)
            self.assign(target, self._updated(node.op, old, change))
            return
        owner, key = self.evaluate(target.value), self.evaluate(target.slice)
        if isinstance(owner, TensorValue) and isinstance(node.op, ast.Add | ast.Sub):
            change, builder = self.evaluate(node.value), self.point_at(target)
            if isinstance(node.op, ast.Add):
                builder.scatter(owner, key, change, "add")
            else:
                builder.subtract_at(owner, key, change)
            return
        self.point_at(target)
        old, change = self.subscript(owner, key), self.evaluate(node.value)
        self.point_at(node)
        new = self._updated(node.op, old, change)
        self.point_at(target)
        self._set_item(owner, key, new)

    def _updated(self, symbol: ast.operator, old: Any, change: Any) -> Any:
        if not isinstance(old, list | dict | set):
            return self.binary(symbol, old, change)
        self.require_changeable(old)
        if isinstance(old, list):
            old[:] = self.binary(symbol, old, list(self.items(change)) if isinstance(symbol, ast.Add) else change)
            self.check_length(len(old))
        else:
            new = self.binary(symbol, old, change)
            old.clear()
            old.update(new)
        return old

    def assign(self, target: ast.expr, value: Any) -> None:
        if isinstance(target, ast.Name):
            name_after(value, target.id)
            if self.scope.nonlocals:
                self.point_at(target)
            self.write(self.home_of(target.id), target.id, value)
        elif isinstance(target, ast.Subscript):
            owner, key = self.evaluate(target.value), self.evaluate(target.slice)
            self.point_at(target)
            self._set_item(owner, key, value)
        elif isinstance(target, ast.Tuple | ast.List):
            self._unpack(target, value)
        else:
            self.point_at(target).fail("an attribute cannot be assigned in a kernel", "Use a variable, or a list.")

    def _unpack(self, target: ast.Tuple | ast.List, value: Any) -> None:
        builder, parts = self.point_at(target), target.elts
        values = list(self.items(value))
        star = next((n for n, part in enumerate(parts) if isinstance(part, ast.Starred)), None)
        if len(values) != len(parts) and (star is None or len(values) < len(parts) - 1):
            needed = len(parts) - (star is not None)
            self.wants_rank(values, needed)
            builder.fail(f"{counted(len(values), 'item')} cannot be unpacked into {counted(needed, 'name')}")
        if star is not None:
            stop = len(values) - (len(parts) - star - 1)
            values[star:stop] = [self.note(values[star:stop])]
        for part, item in zip(parts, values, strict=True):
            self.assign(part.value if isinstance(part, ast.Starred) else part, item)

    def _set_item(self, owner: Any, key: Any, value: Any) -> None:
        if isinstance(owner, TensorValue):
            self.builder.scatter(owner, key, value)
        elif isinstance(owner, NUMERIC):
            self.refuse_as_tensor(owner, "be stored into", len(key) if isinstance(key, tuple | list) else 1)
        elif isinstance(owner, list) and isinstance(key, slice):
            self.require_changeable(owner)
            self.python(owner.__setitem__, key, self.items(value))
        elif isinstance(owner, list):
            self.write(owner, self.position_in(owner, key), value)
        elif isinstance(owner, dict):
            key = self.builder.static(key, "a key") if isinstance(key, Value) and not key.axis else key
            if not self.python(owner.__contains__, key):
                self.require_changeable(owner)
            self.write(owner, key, value)
        else:
            self.builder.fail(f"{describe(owner)} cannot be changed", "Use a list, or a tensor.")

    def _on_Assert(self, node: ast.Assert) -> None:
        outer, self.asserting = self.asserting, True
        condition = self.evaluate(node.test)
        self.point_at(node.test)
        condition, self.asserting = self.as_condition(condition), outer
        if condition is True:
            return
        text = self.evaluate(node.msg) if node.msg else f"assert {ast.unparse(node.test)} fails"
        if not isinstance(text, Text):
            text = Text(literally(str(text)), ())
        self.point_at(node.test).require(condition, text.template, text.shown)

    def _on_Raise(self, node: ast.Raise) -> None:
        error = node.exc and self.evaluate(node.exc)
        builder = self.point_at(node)
        if isinstance(error, type):
            builder.fail(f"the kernel raises {error.__name__}")
        if not isinstance(error, BaseException):
            builder.fail(f"{describe(error)} cannot be raised")
        text = error.message if isinstance(error, Error) else error.args[0] if len(error.args) == 1 else error
        if isinstance(text, Text):
            text = text.template.format(*(builder.static(x, "a part of this message") for x in text.shown))
        if isinstance(error, Error):
            raise type(error)(str(text), builder.at, error.remedy)
        builder.fail(f"the kernel raises {type(error).__name__}: {text}")


def name_after(thing: Any, name: str) -> None:
    """Gives the user's name to what has none yet, for messages and for readers of the shader."""
    if name == "_":
        return
    if isinstance(thing, Value):
        if thing.axis and thing.axis.name == UNNAMED_AXIS:
            thing.axis.name = name
        if thing.node and not thing.node.name:
            thing.node.name = name
    elif isinstance(thing, TensorValue):
        if thing.tensor.name == UNNAMED_TENSOR and thing.builder.is_made(thing.tensor):
            thing.tensor.name = name
    elif isinstance(thing, tuple | list) and len(thing) <= 32:
        for number, item in enumerate(thing):
            if not isinstance(item, tuple | list):
                name_after(item, f"{name}{number}")
