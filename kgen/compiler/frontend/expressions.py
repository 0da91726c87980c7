"""Evaluates expressions. What is known at compile time is computed by Python, and the rest goes to the builder."""

from __future__ import annotations

import ast
import itertools
import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from types import ModuleType
from typing import Any, NoReturn

import numpy as np

from kgen.compiler.frontend.builder import Builder
from kgen.compiler.frontend.constants import MISSING
from kgen.compiler.frontend.folding import PYTHON_OPERATORS
from kgen.compiler.frontend.limits import MAX_UNROLL
from kgen.compiler.frontend.memory import literally
from kgen.compiler.frontend.promotion import as_dtype, typing_of
from kgen.compiler.frontend.scopes import Scope, State
from kgen.compiler.frontend.values import Strength, TensorValue, Value, describe
from kgen.errors import Error
from kgen.ir.types import DType, boolean

OPERATORS: dict[type[ast.AST], str] = {
    ast.Add: "add", ast.Sub: "sub", ast.Mult: "mul", ast.Div: "div", ast.FloorDiv: "floordiv", ast.Mod: "mod",
    ast.Pow: "pow", ast.BitAnd: "and", ast.BitOr: "or", ast.BitXor: "xor", ast.LShift: "shl", ast.RShift: "shr",
    ast.Lt: "lt", ast.LtE: "le", ast.Gt: "lt", ast.GtE: "le", ast.Eq: "eq", ast.NotEq: "ne",
}  # fmt: skip
NUMERIC = Value | TensorValue | int | float | np.generic
RUN_TIME = Value | TensorValue
_CONSTRUCTS = {
    "Try": "try", "TryStar": "try", "With": "with", "ClassDef": "a class", "Import": "import", "ImportFrom": "import",
    "Global": "global", "Delete": "del", "Match": "match", "Yield": "yield", "YieldFrom": "yield", "Await": "await",
    "AsyncFunctionDef": "async",
}  # fmt: skip


class Unroll(Exception):
    """Abandons a run-time loop, so that it is evaluated again at compile time."""

    def __init__(self, statement: ast.stmt, loop: object) -> None:
        self.statement, self.loop = statement, loop


@dataclass(frozen=True, slots=True)
class Text:
    """An f-string that shows run-time values: `template` is to be formatted with `shown`."""

    template: str
    shown: tuple[Value, ...]


class Expressions(State):
    def __init__(self, builder: Builder) -> None:
        super().__init__(builder)
        self.asserting = False
        """In an assert, conditions on extents are checked at each call, and so need not pin them."""

    def evaluate(self, node: ast.expr) -> Any:
        method = getattr(self, f"_on_{type(node).__name__}", None)
        return method(node) if method else self.refuse(node)

    def point_at(self, node: ast.expr | ast.stmt) -> Builder:
        self.builder.at = self.scope.file.at(node)
        return self.builder

    def refuse(self, node: ast.expr | ast.stmt) -> NoReturn:
        name = type(node).__name__
        self.point_at(node).fail(
            f"{_CONSTRUCTS.get(name, name)} cannot be used in a kernel", "Do it outside the kernel."
        )

    def python(self, function: Callable[..., Any], *args: Any, **keywords: Any) -> Any:
        """Lets Python do something at compile time. What goes wrong is an error in the kernel."""
        at = self.builder.at
        try:
            result = function(*args, **keywords)
            return self.items(result) if isinstance(result, Iterator) else result
        except Error as error:
            error.at = error.at or at
            raise
        except (Unroll, RecursionError):
            raise
        except Exception as error:
            self.builder.at = at
            self.builder.fail(f"{type(error).__name__}: {error}")

    def items(self, thing: Any) -> tuple[Any, ...]:
        """All of a compile-time sequence."""
        if not isinstance(thing, Iterable) or isinstance(thing, Value):
            remedy = "An axis needs no loop: index with it, or reduce over it." if isinstance(thing, Value) else None
            self.builder.fail(f"{describe(thing)} is not a sequence", remedy)
        found = tuple(map(self.available, itertools.islice(thing, MAX_UNROLL + 1)))
        self.check_length(len(found))
        return found

    def check_length(self, length: int) -> None:
        if length > MAX_UNROLL:
            self.builder.fail(
                f"this is evaluated at compile time, and has more than {MAX_UNROLL:,} rounds or items",
                "Put the work on an axis, or in a range whose counter is not needed at compile time.",
            )

    def truth(self, node: ast.expr) -> bool:
        value = self.evaluate(node)
        self.point_at(node)
        return value if type(value) is bool else bool(self.python(bool, value))

    def assign(self, target: ast.expr, value: Any) -> None:
        raise NotImplementedError

    def _on_Constant(self, node: ast.Constant) -> Any:
        return node.value

    def _on_Name(self, node: ast.Name) -> Any:
        value = self.scope.variables.get(node.id)
        if type(value) is Value:
            return value
        self.point_at(node)
        return self.look_up(node.id)

    def _on_NamedExpr(self, node: ast.NamedExpr) -> Any:
        value, inner = self.evaluate(node.value), self.scope
        while self.scope.is_comprehension and self.scope.parent:
            self.scope = self.scope.parent
        self.assign(node.target, value)
        self.scope = inner
        return value

    def spread(self, nodes: Sequence[ast.expr]) -> list[Any]:
        values: list[Any] = []
        for node in nodes:
            if isinstance(node, ast.Starred):
                inner = self.evaluate(node.value)
                self.point_at(node)
                values += self.items(inner)
            else:
                values.append(self.evaluate(node))
        return values

    def _on_Tuple(self, node: ast.Tuple) -> Any:
        return tuple(self.spread(node.elts))

    def _on_List(self, node: ast.List) -> Any:
        return self.note(self.spread(node.elts))

    def _on_Set(self, node: ast.Set) -> Any:
        values = self.spread(node.elts)
        self.point_at(node)
        return self.note(self.python(set, values))

    def _on_Dict(self, node: ast.Dict) -> Any:
        result: dict[Any, Any] = {}
        for key, value in zip(node.keys, node.values, strict=True):
            more = [(self.evaluate(key), self.evaluate(value))] if key else self.evaluate(value)
            self.point_at(key or value)
            self.python(result.update, more)
        return self.note(result)

    def _on_Slice(self, node: ast.Slice) -> Any:
        return slice(*(part and self.evaluate(part) for part in (node.lower, node.upper, node.step)))

    def _on_IfExp(self, node: ast.expr) -> Any:
        while isinstance(node, ast.IfExp):
            node = node.body if self.truth(node.test) else node.orelse
        return self.evaluate(node)

    def _comprehend(self, clauses: Sequence[ast.comprehension], item: Callable[[], Any]) -> list[Any]:
        outer, found = self.scope, []
        self.scope = Scope(outer.file, outer.function, outer, frozenset(), self.note({}), is_comprehension=True)

        def run(clause: ast.comprehension, *rest: ast.comprehension) -> None:
            sequence = self.evaluate(clause.iter)
            self.point_at(clause.iter)
            for value in self.items(sequence):
                self.builder.step()
                self.assign(clause.target, value)
                if all(map(self.truth, clause.ifs)):
                    if rest:
                        run(*rest)
                    else:
                        found.append(item())

        run(*clauses)
        self.scope = outer
        return found

    def _on_ListComp(self, node: ast.ListComp) -> Any:
        return self.note(self._comprehend(node.generators, lambda: self.evaluate(node.elt)))

    def _on_GeneratorExp(self, node: ast.GeneratorExp) -> Any:
        return tuple(self._comprehend(node.generators, lambda: self.evaluate(node.elt)))

    def _on_SetComp(self, node: ast.SetComp) -> Any:
        return self.note(self.python(set, self._comprehend(node.generators, lambda: self.evaluate(node.elt))))

    def _on_DictComp(self, node: ast.DictComp) -> Any:
        pairs = self._comprehend(node.generators, lambda: (self.evaluate(node.key), self.evaluate(node.value)))
        return self.note(self.python(dict, pairs))

    def _on_BinOp(self, node: ast.expr) -> Any:
        # A long sum leans left, and would pass the recursion limit.
        chain = []
        while isinstance(node, ast.BinOp):
            chain.append(node)
            node = node.left
        result = self.evaluate(node)
        for link in reversed(chain):
            right = self.evaluate(link.right)
            self.point_at(link)
            result = self.binary(link.op, result, right)
        return result

    def binary(self, symbol: ast.AST, left: Any, right: Any) -> Any:
        op = OPERATORS.get(type(symbol))
        if op is None:
            self.builder.fail("@ cannot be used in a kernel", "Write the sum: kg.sum(a[m, k] * b[k, n], over=k).")
        if op == "mul":
            for sequence, count in (left, right), (right, left):
                if isinstance(sequence, tuple | list | str):
                    times = self.builder.static_integer(count, "the count of a repeated sequence")
                    self.check_length(len(sequence) * times)
                    return self.note(sequence * times)
        numbers = isinstance(left, int | float) and isinstance(right, int | float)
        if numbers or isinstance(left, RUN_TIME) or isinstance(right, RUN_TIME):
            return self.builder.apply(op, left, right)
        with np.errstate(all="ignore"):
            return self.note(self.python(PYTHON_OPERATORS[op], left, right))

    def _on_UnaryOp(self, node: ast.UnaryOp) -> Any:
        value = self.evaluate(node.operand)
        builder = self.point_at(node)
        if isinstance(node.op, ast.Not):
            return self._negated(value)
        if isinstance(node.op, ast.UAdd):
            return builder.operand(value)
        return builder.apply("neg" if isinstance(node.op, ast.USub) else "not", value)

    def _negated(self, value: Any) -> Any:
        if not isinstance(value, RUN_TIME):
            return not self.python(bool, value)
        return self.builder.apply("not", self.as_condition(value))

    def as_condition(self, value: Any) -> Any:
        if not isinstance(value, RUN_TIME):
            return self.python(bool, value)
        operand = self.builder.operand(value)
        return operand if typing_of(operand)[0] == boolean else self.builder.apply("ne", operand, 0)

    def connect(self, op: str, operands: Iterable[Any]) -> Any:
        """Python's `and` or `or`. Conditions that are known only at run time are all computed, and then joined."""
        builder, at = self.builder, self.builder.at
        joined: Any = None
        for operand in operands:
            builder.at = at
            if isinstance(operand, TensorValue):
                operand = builder.operand(operand)
            if isinstance(operand, Value) and operand.dtype == boolean:
                joined = operand if joined is None else builder.apply(op, joined, operand)
            elif self.python(bool, operand) == (op == "or"):
                return operand if joined is None else builder.apply(op, joined, op == "or")
        return op == "and" if joined is None else joined

    def _on_BoolOp(self, node: ast.BoolOp) -> Any:
        op, result = "and" if isinstance(node.op, ast.And) else "or", self.evaluate(node.values[0])
        for previous, following in itertools.pairwise(node.values):
            builder = self.point_at(previous)
            if (
                isinstance(result, Value)
                and result.dtype == boolean
                and (self.asserting or not builder.is_static(result))
            ):
                right = self.evaluate(following)
                self.point_at(node)
                if self.asserting or (isinstance(right, NUMERIC) and typing_of(builder.operand(right))[0] == boolean):
                    result = builder.apply(op, result, self.as_condition(right))
                elif builder.truth(result) != (op == "or"):
                    result = right
            elif self.python(bool, result) == (op == "or"):
                return op == "or" if isinstance(result, Value) and result.dtype == boolean else result
            else:
                result = self.evaluate(following)
        return result

    def _on_Compare(self, node: ast.Compare) -> Any:
        left = self.evaluate(node.left)
        result: Any = True
        for symbol, right_node in zip(node.ops, node.comparators, strict=True):
            right = self.evaluate(right_node)
            builder = self.point_at(node)
            if isinstance(right, Value) and right_node is not node.comparators[-1] and self._is_bare_mask(right_node):
                builder.fail("& and | bind more tightly than comparisons", "Add parentheses: (a < b) & (c < d).")
            link = self._compare(symbol, left, right)
            link = bool(link) if isinstance(link, np.bool_) else link
            result = link if result is True else builder.apply("and", result, link)
            if result is False:
                break
            left = right
        return result

    def _is_bare_mask(self, node: ast.expr) -> bool:
        at = self.scope.file.at(node)
        is_mask = isinstance(node, ast.BinOp) and isinstance(node.op, ast.BitAnd | ast.BitOr)
        return is_mask and not at.text[: at.start].rstrip().endswith("(")

    def _compare(self, symbol: ast.cmpop, left: Any, right: Any) -> Any:
        if isinstance(symbol, ast.Is | ast.IsNot):
            return (left is right) == isinstance(symbol, ast.Is)
        if isinstance(symbol, ast.In | ast.NotIn):
            found = self._contains(right, left)
            return found if isinstance(symbol, ast.In) else self._negated(found)
        if isinstance(symbol, ast.Eq):
            return self._equal(left, right)
        if isinstance(symbol, ast.NotEq) and not (isinstance(left, NUMERIC) and isinstance(right, NUMERIC)):
            return self._negated(self._equal(left, right))
        return self.binary(symbol, *((right, left) if isinstance(symbol, ast.Gt | ast.GtE) else (left, right)))

    def _equal(self, left: Any, right: Any) -> Any:
        if isinstance(left, NUMERIC) and isinstance(right, NUMERIC):
            return self.binary(ast.Eq(), left, right)
        if any(isinstance(left, kind) and isinstance(right, kind) for kind in (tuple, list)):
            return len(left) == len(right) and self.connect("and", map(self._equal, left, right))
        if isinstance(left, DType) or isinstance(right, DType):
            return as_dtype(left) == as_dtype(right)
        return not (isinstance(left, RUN_TIME) or isinstance(right, RUN_TIME)) and self.python(operator.eq, left, right)

    def _contains(self, container: Any, item: Any) -> Any:
        if not isinstance(container, tuple | list | set | frozenset):
            key = self.builder.static(item, "this value") if isinstance(item, Value) else item
            return self.python(operator.contains, container, key)
        if all(isinstance(x, Value) and x.axis for x in (item, *container)):
            return any(x is item for x in container)
        return self.connect("or", (self._equal(item, x) for x in container))

    def _on_Subscript(self, node: ast.Subscript) -> Any:
        owner, key = self.evaluate(node.value), self.evaluate(node.slice)
        self.point_at(node)
        return self.subscript(owner, key)

    def subscript(self, owner: Any, key: Any) -> Any:
        builder = self.builder
        if isinstance(owner, TensorValue):
            return builder.load(owner, key)
        if isinstance(owner, NUMERIC):
            if isinstance(key, tuple) and not key:
                return owner
            self.refuse_as_tensor(owner, "be indexed", len(key) if isinstance(key, tuple | list) else 1)
        if isinstance(owner, tuple | list) and isinstance(key, NUMERIC):
            position = self.position_in(owner, key)
            return self.available(owner[position])
        result = self.available(self.python(operator.getitem, owner, key))
        return self.note(result) if isinstance(key, slice) else result

    def position_in(self, sequence: Sequence[Any], key: Any) -> int:
        builder, kind = self.builder, type(sequence).__name__
        remedy = "To look up run-time positions, pass a tensor, or choose with kg.where."
        number = builder.static(builder.operand(key), f"the index of a {kind}", remedy)
        position = builder.static_integer(number, f"the index of a {kind}")
        if not -len(sequence) <= position < len(sequence):
            self.wants_rank(sequence, max(position + 1, -position))
            builder.fail(f"the index {position} is outside a {kind} of {len(sequence)}")
        return position % len(sequence)

    def wants_rank(self, sequence: Sequence[Any], rank: int) -> None:
        """Notes that `sequence`, if it is the shape of an argument, should have been of this length."""
        first = sequence[0] if sequence else None
        atom = first.expr.atom if isinstance(first, Value) and first.expr is not None else None
        if atom and atom.text.endswith(".shape0"):
            self.builder.wanted[atom.text.removesuffix(".shape0")] = rank

    def refuse_as_tensor(self, value: Any, action: str, rank: int) -> NoReturn:
        if name := self.builder.scalar_name(value):
            self.builder.wanted[name] = rank
            self.builder.fail(f"{name} is a scalar, so it cannot {action}", f"Pass an array for {name}.")
        remedy = "A value has axes, not dimensions. Make a tensor of it with .order(...)."
        self.builder.fail(f"{describe(value)} cannot {action}", remedy if isinstance(value, Value) else None)

    def _on_Attribute(self, node: ast.Attribute) -> Any:
        owner, name = self.evaluate(node.value), node.attr
        builder = self.point_at(node)
        if isinstance(owner, TensorValue):
            if name not in ("shape", "ndim", "dtype", "get"):
                remedy = "A tensor has shape, ndim, dtype and get. Index it with axes to compute with its elements."
                builder.fail(f"{describe(owner)} has no attribute {name}", remedy)
            return getattr(owner, name)
        if isinstance(owner, NUMERIC):
            return self._number_attribute(owner, name)
        if isinstance(owner, ModuleType | type):
            if not self.python(hasattr, owner, name):
                builder.fail(f"{owner.__name__} has no attribute {name}")
            if isinstance(owner, ModuleType) and owner.__name__ in ("kgen", "kgen.language", "math"):
                return getattr(owner, name)
            return self.immutable(self.guards.attribute(owner, name), f"{owner.__name__}.{name}")
        value = self.python(getattr, owner, name, MISSING)
        if value is MISSING:
            builder.fail(f"{describe(owner)} has no attribute {name}")
        if name in getattr(owner, "__dict__", ()) and callable(owner):
            return self.immutable(self.guards.attribute(owner, name), name)
        return value

    def _number_attribute(self, owner: Any, name: str) -> Any:
        builder = self.builder
        operand = builder.operand(owner)
        if name == "dtype":
            return typing_of(operand)[0]
        if name in ("astype", "order") and isinstance(operand, Value):
            return getattr(operand, name)
        if name == "astype":
            return lambda dtype: builder.cast(operand, dtype)
        if name == "order":
            return lambda *axes: builder.order(operand, axes)
        if name in ("shape", "ndim", "get"):
            self.refuse_as_tensor(operand, f"have .{name}", 2)
        if typing_of(operand)[1] == Strength.WEAK and hasattr(1.0 if typing_of(operand)[0].kind == "f" else 1, name):
            return getattr(builder.static(operand, "this number"), name)
        builder.fail(
            f"a value has no attribute {name}",
            "A value has dtype, astype and order. The rest are functions, as in kg.sum(v, over=k).",
        )

    def _on_JoinedStr(self, node: ast.JoinedStr) -> Any:
        shown: list[Value] = []

        def spell(value: Any, form: str = "", convert: Callable[[Any], Any] = lambda x: x) -> str:
            if isinstance(value, Value):
                self.python(format, 0.0 if value.dtype.kind == "f" else 0, form)
                shown.append(value)
                return f"{{{len(shown) - 1}{form and ':'}{form}}}"
            if type(value) in (tuple, list):
                inside = ", ".join(spell(x, convert=repr) for x in value)
                return f"[{inside}]" if isinstance(value, list) else f"({inside}{',' * (len(value) == 1)})"
            return literally(self.python(format, convert(value), form))

        parts = []
        for part in node.values:
            if isinstance(part, ast.FormattedValue):
                value, form = self.evaluate(part.value), self.evaluate(part.format_spec) if part.format_spec else ""
                self.point_at(node)
                parts.append(spell(value, form, repr) if part.conversion == ord("r") else spell(value, form))
            else:
                parts.append(literally(self.evaluate(part)))
        return Text("".join(parts), tuple(shown)) if shown else "".join(parts).format()
