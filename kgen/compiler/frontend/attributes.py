"""Evaluates attributes and subscripts."""

from __future__ import annotations

import ast
import dataclasses
import functools
import inspect
import operator
from collections.abc import Sequence
from types import BuiltinMethodType, MethodType, ModuleType
from typing import TYPE_CHECKING, Any, NoReturn

from kgen.compiler.frontend.constants import is_constant
from kgen.compiler.frontend.guards import MISSING
from kgen.compiler.frontend.inlining import is_users, users_method
from kgen.compiler.frontend.promotion import typing_of
from kgen.compiler.frontend.values import NUMERIC, Strength, TensorValue, Value, describe

if TYPE_CHECKING:
    from kgen.compiler.frontend.evaluator import Evaluator

_FIXED_MODULES = ("kgen", "kgen.language", "math")
"""The modules whose names nobody rebinds, so that reading them needs no guard."""


class Attributes:
    """Reads attributes and items of tensors, values, sequences and constants.

    What it reads of a constant is guarded.
    """

    def __init__(self, evaluator: Evaluator) -> None:
        self._evaluator, self._graph, self._python = evaluator, evaluator.graph, evaluator.python
        self._builder, self._operands, self._names = evaluator.builder, evaluator.builder.operands, evaluator.names

    def on_Subscript(self, node: ast.Subscript) -> Any:
        owner, key = self._evaluator.evaluate(node.value), self._evaluator.evaluate(node.slice)
        self._evaluator.point_at(node)
        return self.subscript(owner, key)

    def subscript(self, owner: Any, key: Any) -> Any:
        """Evaluates `owner[key]`."""
        if isinstance(owner, TensorValue):
            return self._builder.accesses.load(owner, key)
        if isinstance(owner, NUMERIC):
            if isinstance(key, tuple) and not key:
                return owner
            self.refuse_as_tensor(owner, "be indexed", len(key) if isinstance(key, tuple | list) else 1)
        if method := users_method(owner, "__getitem__"):
            return self._evaluator.inliner.call_method(method, owner, key)
        if isinstance(owner, tuple | list) and self._evaluator.lookups.is_needed(owner, key):
            return self._evaluator.lookups.read(owner, key)
        if isinstance(owner, tuple | list) and isinstance(key, NUMERIC):
            return self._names.available(owner[self.position_in(owner, key)])
        result = self._names.available(self._python.call(operator.getitem, owner, key))
        return self._evaluator.journal.note(result) if isinstance(key, slice) else result

    def position_in(self, sequence: Sequence[Any], key: Any) -> int:
        """Checks an index of a tuple or list, and gives it counted from the start."""
        kind = type(sequence).__name__
        position = self._builder.statics.integer(key, f"the index of a {kind}")
        if not -len(sequence) <= position < len(sequence):
            self.wants_rank(sequence, max(position + 1, -position))
            self._graph.fail(f"the index {position} is outside a {kind} of {len(sequence)}")
        return position % len(sequence)

    def wants_rank(self, sequence: Sequence[Any], rank: int) -> None:
        """If `sequence` is the shape of an argument, notes that it needs this rank, for the default signature."""
        first = sequence[0] if sequence else None
        atom = first.expr.atom if isinstance(first, Value) and first.expr is not None else None
        if atom and atom.text.endswith(".shape0"):
            self._operands.wanted_arguments[atom.text.removesuffix(".shape0")] = rank

    def refuse_as_tensor(self, value: Any, action: str, rank: int) -> NoReturn:
        """Refuses an `action` on a number or a value that only a tensor of this rank would allow."""
        if name := self._operands.scalar_name(value):
            self._operands.wanted_arguments[name] = rank
            self._graph.fail(f"{name} is a scalar, so it cannot {action}", f"Pass an array for {name}.")
        remedy = "A value has axes, not dimensions. Read it with .at(axis, index), or make a tensor with .order(...)."
        self._graph.fail(f"{describe(value)} cannot {action}", remedy if isinstance(value, Value) else None)

    def on_Attribute(self, node: ast.Attribute) -> Any:
        owner = self._evaluator.evaluate(node.value)
        self._evaluator.point_at(node)
        return self.attribute(owner, node.attr)

    def attribute(self, owner: Any, name: str) -> Any:
        """Evaluates `owner.name`."""
        if isinstance(owner, TensorValue):
            if name not in ("shape", "ndim", "dtype", "get"):
                remedy = "A tensor has shape, ndim, dtype and get. Index it with axes to compute with its elements."
                self._graph.fail(f"{describe(owner)} has no attribute {name}", remedy)
            return getattr(owner, name)
        is_subclassed = isinstance(owner, int | float) and hasattr(owner, "__dict__") and hasattr(owner, name)
        if isinstance(owner, NUMERIC) and not is_subclassed:
            return self._of_number(owner, name)
        if isinstance(owner, ModuleType | type):
            if self._python.call(getattr, owner, name, MISSING) is MISSING:
                self._graph.fail(f"{owner.__name__} has no attribute {name}")
            if isinstance(owner, ModuleType) and owner.__name__ in _FIXED_MODULES:
                return getattr(owner, name)
            return self._names.constant(self._evaluator.guards.attribute(owner, name), f"{owner.__name__}.{name}")
        return self._of_instance(owner, name)

    def _of_instance(self, owner: Any, name: str) -> Any:
        """An attribute of any other object.

        A user's property is inlined, and whatever could change later is guarded.
        """
        guards, member = self._evaluator.guards, inspect.getattr_static(type(owner), name, None)
        getter = member.fget if isinstance(member, property) else None
        if isinstance(member, functools.cached_property) and not is_constant(owner):
            getter = member.func
        if is_users(getter) and type(owner).__module__ != "kgen.ir.types":
            guards.attribute(type(owner), name)
            return self._evaluator.inliner.call_method(getter, owner)  # type: ignore[arg-type]
        value = self._python.call(getattr, owner, name, MISSING)
        if value is MISSING:
            self._graph.fail(f"{describe(owner)} has no attribute {name}")
        is_own = name in getattr(owner, "__dict__", ())
        if is_own and callable(owner) and not dataclasses.is_dataclass(owner):
            return self._names.constant(guards.attribute(owner, name), name)
        if type(owner).__module__ in ("builtins", "kgen.ir.types") or name in getattr(owner, "_fields", ()):
            return value
        is_builtin_method = isinstance(value, BuiltinMethodType) and value.__self__ is owner
        if (is_builtin_method or isinstance(value, MethodType)) and member is not None:
            guards.attribute(type(owner), name)
        elif is_constant(owner):
            self._guard(owner, name, value)
        elif member is not None and value is member:
            self._guard(type(owner), name, value)
        return value

    def _guard(self, owner: object, name: str, value: object) -> None:
        """Guards an attribute: by its identity if it is immutable, and else by what it holds."""
        if is_constant(value):
            self._evaluator.guards.attribute(owner, name)
        else:
            self._evaluator.guards.result(getattr, (owner, name), {}, value)

    def _of_number(self, owner: Any, name: str) -> Any:
        """An attribute of a number or a run-time value."""
        builder, operand = self._builder, self._operands.check(owner)
        dtype, strength = typing_of(operand)
        if name == "dtype":
            return dtype
        if name in ("astype", "order", "at") and isinstance(operand, Value):
            return getattr(operand, name)
        if name == "astype":
            return lambda dtype: builder.arithmetic.cast(operand, dtype)
        if name == "order":
            return lambda *axes: builder.tensors.order(operand, axes)
        if name == "at":
            return lambda axis, index: builder.vectors.at(operand, axis, index)
        if name in ("shape", "ndim", "get"):
            self.refuse_as_tensor(operand, f"have .{name}", 2)
        if strength == Strength.WEAK and hasattr(1.0 if dtype.kind == "f" else 1, name):
            return getattr(builder.statics.number(operand, "this number"), name)
        self._graph.fail(
            f"a value has no attribute {name}",
            "A value has dtype, astype, at and order. The rest are functions, as in kg.sum(v, over=k).",
        )
