"""Evaluates operators and comparisons: on numbers and values, on sequences, and on the user's own classes."""

from __future__ import annotations

import ast
import dataclasses
import functools
import operator
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from kgen.compiler.frontend import structs
from kgen.compiler.frontend.constants import compared_by_identity, is_constant
from kgen.compiler.frontend.flow import NOTHING
from kgen.compiler.frontend.folding import PYTHON_OPERATORS, call_quietly
from kgen.compiler.frontend.inlining import users_method
from kgen.compiler.frontend.promotion import as_dtype
from kgen.compiler.frontend.searches import Begun
from kgen.compiler.frontend.skips import SKIPPED
from kgen.compiler.frontend.values import NUMERIC, RUN_TIME, FString, Value, describe
from kgen.ir.types import DType

if TYPE_CHECKING:
    from kgen.compiler.frontend.evaluator import Evaluator

OPERATORS: dict[type[ast.AST], str] = {
    ast.Add: "add", ast.Sub: "sub", ast.Mult: "mul", ast.Div: "div", ast.FloorDiv: "floordiv", ast.Mod: "mod",
    ast.Pow: "pow", ast.BitAnd: "and", ast.BitOr: "or", ast.BitXor: "xor", ast.LShift: "shl", ast.RShift: "shr",
    ast.MatMult: "matmul", ast.Lt: "lt", ast.LtE: "le", ast.Gt: "gt", ast.GtE: "ge", ast.Eq: "eq", ast.NotEq: "ne",
}  # fmt: skip
_METHOD_NAMES = {"div": "truediv", "shl": "lshift", "shr": "rshift"}
"""Where Python's name for an operator is not the IR's."""
_MIRRORED = {"lt": "gt", "le": "ge", "gt": "lt", "ge": "le", "eq": "eq", "ne": "ne"}
_UNARY_METHODS = {ast.USub: "__neg__", ast.UAdd: "__pos__", ast.Invert: "__invert__"}


class Operators:
    """Applies Python's operators by Python's protocol, with the builder standing in for values."""

    def __init__(self, evaluator: Evaluator) -> None:
        self._evaluator, self._graph, self._python = evaluator, evaluator.graph, evaluator.python
        self._builder, self._arithmetic = evaluator.builder, evaluator.builder.arithmetic

    def on_BinOp(self, node: ast.expr) -> Any:
        # A long sum leans left, and would pass the recursion limit.
        chain = []
        while isinstance(node, ast.BinOp):
            chain.append(node)
            node = node.left
        result = self._evaluator.evaluate(node)
        for link in reversed(chain):
            right = self._evaluator.evaluate(link.right)
            self._evaluator.point_at(link)
            result = self.binary(OPERATORS[type(link.op)], result, right)
        return result

    def binary(self, op: str, left: Any, right: Any) -> Any:
        """Applies an arithmetic operator or a comparison, given by its name in OPERATORS."""
        are_numeric = isinstance(left, NUMERIC) and isinstance(right, NUMERIC)
        if not are_numeric and (result := self._by_methods(op, left, right)) is not NotImplemented:
            return result
        if op == "matmul":
            self._graph.fail("@ cannot be used in a kernel", "Write the sum: kg.sum(a[m, k] * b[k, n], over=k).")
        if op in ("gt", "ge"):
            op, left, right = _MIRRORED[op], right, left
        if op in ("lt", "le") and self.are_ordered_at_run_time(left, right):
            return self._precedes(op, left, right)
        if op == "mul":
            for sequence, count in (left, right), (right, left):
                if isinstance(sequence, tuple | list | str):
                    times = self._builder.statics.integer(count, "the count of a repeated sequence")
                    self._python.check_length(len(sequence) * times)
                    return self._evaluator.journal.note(sequence * times)
        if op == "add" and {type(left), type(right)} in ({FString}, {FString, str}):
            return self._evaluator.expressions.joined([left, right])
        are_numbers = isinstance(left, int | float) and isinstance(right, int | float)
        if are_numbers or isinstance(left, RUN_TIME) or isinstance(right, RUN_TIME):
            return self._arithmetic.apply(op, left, right)
        return self._evaluator.journal.note(call_quietly(self._python.call, PYTHON_OPERATORS[op], left, right))

    def are_ordered_at_run_time(self, *things: Any) -> bool:
        """Whether these are structs that Python orders item by item, and some items are known only at run time."""
        if not all(isinstance(thing, tuple | list) or _is_ordered_dataclass(thing) for thing in things):
            return False
        leaves = (leaf for leaf in structs.leaves(things) if isinstance(leaf, Value))
        return not all(map(self._builder.statics.is_static, leaves))

    def _precedes(self, op: str, left: Any, right: Any) -> Any:
        """Builds `left < right` or `left <= right` on structs. The first items that differ decide."""
        apply, firsts, seconds = self._arithmetic.apply, _compared_items(left), _compared_items(right)
        result = apply(op, len(firsts), len(seconds))
        if _has_own_test((firsts, seconds), "__eq__", "__lt__", "__gt__"):
            return self._precedes_in_turn(zip(firsts, seconds, strict=False), result)
        for a, b in reversed(list(zip(firsts, seconds, strict=False))):
            result = apply("or", self.binary("lt", a, b), apply("and", self._equal(a, b), result))
        return result

    def _precedes_in_turn(self, pairs: Iterable[tuple[Any, Any]], on_a_tie: Any) -> Any:
        """Orders structs as Python does: `==` runs up to the first pair that differs, and `<` on that pair alone."""
        conditions, only_where = self._evaluator.conditions, self._evaluator.skips.only_where

        def test_where(condition: Any, test: Callable[..., Any], *args: Any) -> Any:
            holds = only_where(condition, lambda: conditions.of(test(*args)))
            return holds is not SKIPPED and conditions.connect("and", [condition, holds])

        result, is_tied = False, True
        for a, b in pairs:
            stays_tied = test_where(is_tied, self._equal, a, b)
            differs = conditions.connect("and", [is_tied, conditions.negated(stays_tied)])
            result = conditions.connect("or", [result, test_where(differs, self.binary, "lt", a, b)])
            is_tied = stays_tied
        return conditions.connect("or", [result, on_a_tie and is_tied])

    def in_place(self, op: str, left: Any, right: Any) -> Any:
        """The value that `left op= right` assigns. A list, dict or set is changed in place, as in Python."""
        if method := users_method(left, f"__i{_METHOD_NAMES.get(op, op)}__"):
            result = self._evaluator.inliner.call_method(method, left, right)
            if result is not NotImplemented:
                return result
        if not isinstance(left, list | dict | set):
            return self.binary(op, left, right)
        self._evaluator.journal.require_reshapable(left)
        if isinstance(left, list):
            left[:] = self.binary(op, left, list(self._python.items(right)) if op == "add" else right)
        else:
            new = self.binary(op, left, right)
            left.clear()
            left.update(new)
        return left

    def _by_methods(self, op: str, left: Any, right: Any) -> Any:
        """Applies an operator through the methods that the user wrote for either side.

        NotImplemented if none takes it.
        """
        name = _METHOD_NAMES.get(op, op)
        own = users_method(left, f"__{name}__")
        reflected = users_method(right, f"__{_MIRRORED.get(op) or 'r' + name}__")
        if type(left) is type(right) and op not in _MIRRORED:
            reflected = None
        tries = [(own, left, right), (reflected, right, left)]
        if type(left) is not type(right) and isinstance(right, type(left)):
            tries.reverse()
        for method, owner, other in tries:
            result = self._evaluator.inliner.call_method(method, owner, other) if method else NotImplemented
            if result is not NotImplemented:
                return result
        if (own or reflected) and op not in _MIRRORED:
            self._graph.fail(f"neither {describe(left)} nor {describe(right)} has a __{name}__ that takes the other")
        return NotImplemented

    def on_UnaryOp(self, node: ast.UnaryOp) -> Any:
        value = self._evaluator.evaluate(node.operand)
        self._evaluator.point_at(node)
        if isinstance(node.op, ast.Not):
            return self._evaluator.conditions.negated(value)
        if method := users_method(value, _UNARY_METHODS[type(node.op)]):
            return self._evaluator.inliner.call_method(method, value)
        if isinstance(node.op, ast.UAdd):
            return self._builder.operands.check(value)
        return self._arithmetic.apply("neg" if isinstance(node.op, ast.USub) else "not", value)

    def on_Compare(self, node: ast.Compare) -> Any:
        left = self._evaluator.evaluate(node.left)
        result: Any = True
        for number in range(len(node.ops)):
            goes_on = self._evaluator.conditions.of(result)
            found = self._evaluator.skips.only_where(goes_on, functools.partial(self._link, node, number, left))
            if found is SKIPPED:
                break
            left, link = found
            result = link if result is True else self._arithmetic.apply("and", result, link)
        return result

    def _link(self, node: ast.Compare, number: int, left: Any) -> tuple[Any, Any]:
        """One comparison of a chain: its right operand, and its result."""
        symbol, right_node = node.ops[number], node.comparators[number]
        is_last = right_node is node.comparators[-1]
        is_search = is_last and isinstance(symbol, ast.In | ast.NotIn)
        right = self._evaluator.searches.argument(right_node) if is_search else self._evaluator.evaluate(right_node)
        self._evaluator.point_at(node)
        if right is NOTHING:
            return right, False
        if isinstance(right, Value) and not is_last and self._is_bare_mask(right_node):
            self._graph.fail("& and | bind more tightly than comparisons", "Add parentheses: (a < b) & (c < d).")
        link = self._compare(symbol, left, right)
        return right, bool(link) if isinstance(link, np.bool_) else link

    def _is_bare_mask(self, node: ast.expr) -> bool:
        """Whether a node is the middle of `a < b & c < d`, where the user has left out the parentheses."""
        at = self._evaluator.names.current.file.at(node)
        is_mask = isinstance(node, ast.BinOp) and isinstance(node.op, ast.BitAnd | ast.BitOr)
        return is_mask and not at.text[: at.start].rstrip().endswith("(")

    def _compare(self, symbol: ast.cmpop, left: Any, right: Any) -> Any:
        negated = self._evaluator.conditions.negated
        match symbol:
            case ast.Is() | ast.IsNot():
                return _is_same(left, right) == isinstance(symbol, ast.Is)
            case ast.In():
                return self._contains(right, left)
            case ast.NotIn():
                return negated(self._contains(right, left))
            case ast.Eq():
                return self._equal(left, right)
            case ast.NotEq() if not (isinstance(left, NUMERIC) and isinstance(right, NUMERIC)):
                result = self._by_methods("ne", left, right)
                return negated(self._equal(left, right)) if result is NotImplemented else result
        return self.binary(OPERATORS[type(symbol)], left, right)

    def _equal(self, left: Any, right: Any) -> Any:
        if isinstance(left, NUMERIC) and isinstance(right, NUMERIC):
            return self.binary("eq", left, right)
        self._graph.step()
        if (result := self._by_methods("eq", left, right)) is not NotImplemented:
            return result
        if isinstance(left, FString) or isinstance(right, FString):
            self._graph.fail("an f-string of a run-time value cannot be compared", "Compare the value itself.")
        if type(left) is type(right) and _compares_fields(left):
            left, right = _compared_items(left), _compared_items(right)
        if any(isinstance(left, kind) and isinstance(right, kind) for kind in (tuple, list)):
            return len(left) == len(right) and self._are_items_equal(left, right)
        if isinstance(left, DType) or isinstance(right, DType):
            return as_dtype(left) == as_dtype(right)
        if isinstance(left, RUN_TIME) or isinstance(right, RUN_TIME):
            return False
        return self._python.call(operator.eq, left, right)

    def _are_items_equal(self, left: Sequence[Any], right: Sequence[Any]) -> Any:
        """Compares two sequences of one length. A user's `__eq__` runs only where the items before it were equal."""
        conditions = self._evaluator.conditions
        if not _has_own_test((left, right), "__eq__"):
            return conditions.connect("and", map(self._equal, left, right))
        pairs = tuple(zip(left, right, strict=True))
        return self._evaluator.searches.connect("and", pairs, lambda pair: conditions.of(self._equal(*pair)))

    def _contains(self, container: Any, item: Any) -> Any:
        if method := users_method(container, "__contains__"):
            return self._evaluator.conditions.of(self._evaluator.inliner.call_method(method, container, item))
        has_own_test = isinstance(container, tuple | list) and _has_own_test((item, *container), "__eq__")
        if has_own_test or isinstance(container, Begun) or self._evaluator.searches.is_iterator(container):
            return self._is_among(container, item)
        if not isinstance(container, tuple | list | set | frozenset):
            key = self._builder.statics.number(item, "this value") if isinstance(item, Value) else item
            if isinstance(container, range) and isinstance(key, int):
                return int(key) in container
            return self._python.call(operator.contains, container, key)
        if all(isinstance(x, Value) and x.axis for x in (item, *container)):
            return any(x is item for x in container)
        return self._evaluator.conditions.connect("or", (self._equal(item, x) for x in container))

    def _is_among(self, iterator: Any, item: Any) -> Any:
        """Evaluates `item in iterator`, which stops at the first match. Among axes alone, it compares no positions."""
        conditions = self._evaluator.conditions
        axes: list[Value] = []
        are_all_axes = isinstance(item, Value) and bool(item.axis)

        def matches(other: Any) -> Any:
            nonlocal are_all_axes
            if are_all_axes and isinstance(other, Value) and other.axis:
                axes.append(other)
                return other is item
            are_all_axes = False
            return conditions.connect("or", (conditions.of(self._equal(item, x)) for x in (*axes, other)))

        return self._evaluator.searches.connect("or", iterator, matches)


def _has_own_test(things: Iterable[Any], *names: str) -> bool:
    """Whether a user wrote one of these methods for any of the things, or for an item at any depth in them."""
    pending, seen = list(things), set[int]()
    while pending:
        thing = pending.pop()
        if any(users_method(thing, name) for name in names):
            return True
        if id(thing) not in seen:
            seen.add(id(thing))
            pending += structs.items(thing) or ()
    return False


def _compares_fields(thing: Any) -> bool:
    """Whether it is a dataclass whose `==` compares its fields."""
    return dataclasses.is_dataclass(thing) and not isinstance(thing, type) and type(thing).__eq__ is not object.__eq__


def _is_ordered_dataclass(thing: Any) -> bool:
    return _compares_fields(thing) and thing.__dataclass_params__.order


def _compared_items(struct: Any) -> list[Any]:
    """The items of a sequence, or the fields of a dataclass that its comparisons look at."""
    if isinstance(struct, tuple | list):
        return list(structs.items(struct) or ())
    return [getattr(struct, field.name) for field in dataclasses.fields(struct) if field.compare]


def _is_same(left: Any, right: Any) -> bool:
    """Evaluates `left is right`.

    From then on, equal constants of a class that is compared in this way compile apart.
    """
    is_record = dataclasses.is_dataclass(left) or hasattr(left, "_fields")
    if is_record and type(left) is type(right) and is_constant(left):
        compared_by_identity.add(type(left))
    return left is right
