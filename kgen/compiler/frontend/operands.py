"""Turns what a user wrote into operands, and operands into nodes of the type that each use needs."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any

import numpy as np

from kgen.compiler.frontend.body_graph import BodyGraph
from kgen.compiler.frontend.promotion import as_dtype, typing_of
from kgen.compiler.frontend.values import Operand, Strength, TensorValue, Value, describe
from kgen.ir.index import INT_MAX, INT_MIN, Atom, Expr
from kgen.ir.nodes import Node
from kgen.ir.pointwise import POINTWISE
from kgen.ir.types import DTYPES, DType, boolean, carrier, f32, i32, i64, integer_range

if TYPE_CHECKING:
    from kgen.compiler.frontend.builder import Builder

_ATOM_OPS = {"//": "floordiv", "%": "mod", "min": "minimum", "max": "maximum"}
_MODEST_COEFFICIENT = 1024
"""The largest factor by which a usual extent can be multiplied and still fit an i32."""


class Operands:
    """Checks and converts operands. An operand is a Python number or a `Value`."""

    def __init__(self, builder: Builder, graph: BodyGraph) -> None:
        self._builder, self._graph = builder, graph
        self.scalars: set[str] = set()
        """The names of the scalar arguments."""
        self.wanted_arguments: dict[str, int | DType] = {}
        """After a failure, the rank or type of each argument that would have avoided it, for the default signature."""

    def value(self, node: Node, dtype: DType | None = None, strength: Strength = Strength.STRONG) -> Value:
        """A node as a value. `dtype` may be a narrow type of which the node has the carrier."""
        return Value(self._builder, node, dtype or node.dtype, strength)

    def size(self, expr: Expr) -> Value | int:
        """An expression of extents and integer scalars, as an operand."""
        return Value(self._builder, None, i32, Strength.WEAK, expr=expr) if expr.terms else expr.constant

    def dtype(self, thing: object) -> DType:
        """The type that `thing` names. Anything else is refused."""
        dtype = as_dtype(thing)
        if dtype is None:
            name = getattr(thing, "__name__", None) or (thing if isinstance(thing, np.dtype) else describe(thing))
            self._graph.fail(f"{name} is not one of kgen's types", f"They are {', '.join(DTYPES)}, as in kg.f32.")
        return dtype

    def check(self, thing: object) -> Operand:
        """Checks that `thing` is a number or a value, and gives it as an operand.

        A tensor with no dimensions is loaded.
        """
        if isinstance(thing, Value | int) or type(thing) is float:
            return thing
        if isinstance(thing, TensorValue):
            if thing.ndim == 0:
                return thing[()]
            indices = ", ".join("ijklmnopqrstuvwx"[: thing.ndim])
            self._graph.fail(
                f"{thing.tensor.name} is a tensor, and only its elements can be computed with",
                f"Index it with axes from kg.axes, as in {thing.tensor.name}[{indices}].",
            )
        if isinstance(thing, np.float64 | np.int64 | np.uint64 | np.bool_):
            return thing.item()
        if isinstance(thing, np.generic) and (dtype := as_dtype(thing.dtype)):
            kind: Any = float if dtype.kind == "f" else int
            result = self.value(self.convert(kind(thing), dtype))
            result.recipe = kind.__name__, (kind(thing),)
            return result
        if isinstance(thing, float):
            return float(thing)
        remedy = "Keep its two parts in a named tuple with operators." if isinstance(thing, complex) else None
        self._graph.fail(f"expected a number or a value, not {describe(thing)}", remedy)

    def convert(self, operand: Operand, dtype: DType) -> Node:
        """An operand as a node of exactly this type."""
        graph = self._graph
        if isinstance(operand, Value):
            if operand.node:
                node = operand.node
            else:
                assert operand.expr is not None
                node = self._expr_node(operand.expr, carrier(dtype))
        elif isinstance(operand, float) and dtype.kind in "iu":
            low, high = integer_range(dtype)
            node = graph.constant(0 if math.isnan(operand) else int(min(max(operand, low), high)), carrier(dtype))
        else:
            if dtype.kind in "iu":
                graph.require_fit(operand, dtype)
            node = graph.constant(operand, carrier(dtype))
        if node.type is dtype or node.type == dtype:
            return node
        if carrier(node.dtype) not in (node.dtype, dtype):
            node = graph.emit("cast", carrier(node.dtype), node)
        return graph.emit("cast", dtype, node)

    def as_carrier(self, operand: Operand) -> Node:
        """An operand as a node of the type in which its arithmetic is done."""
        return self.convert(operand, carrier(typing_of(operand)[0]))

    def as_bool(self, thing: object) -> Node:
        """The node that says whether an operand is not zero."""
        operand = self.check(thing)
        if not isinstance(operand, Value) or operand.dtype == boolean:
            return self.convert(operand, boolean)
        node = self.as_carrier(operand)
        return self._graph.emit("ne", boolean, node, self._graph.constant(0, node.dtype))

    def _expr_node(self, expr: Expr, dtype: DType) -> Node:
        """The node for an expression of extents and integer scalars.

        It is an i32, unless `dtype` can hold more and the value might need that. Then it is computed in `dtype`
        throughout.
        """
        graph, lone = self._graph, expr.atom
        if lone and lone.text in self.scalars:
            return graph.emit("scalar", i32 if dtype == boolean else dtype, name=lone.text)
        if not (dtype == i64 or (dtype == f32 and may_overflow(expr))):
            return graph.emit("size", i32, expr=expr)
        parts = [graph.constant(expr.constant, dtype)] if expr.constant or not expr.terms else []
        for monomial, coefficient in expr.terms:
            factors = [self._atom_node(atom, dtype) for atom in monomial]
            if coefficient != 1:
                factors.append(graph.constant(coefficient, dtype))
            parts.append(graph.chain("mul", factors))
        return graph.chain("add", parts)

    def _atom_node(self, atom: Atom, dtype: DType) -> Node:
        graph = self._graph
        if atom.operator and dtype == i64:
            return graph.emit(_ATOM_OPS[atom.operator], dtype, *(self._expr_node(e, dtype) for e in atom.operands))
        if atom.text in self.scalars:
            return graph.emit("scalar", dtype, name=atom.text)
        return graph.emit("cast", dtype, graph.emit("size", i32, expr=Expr(0, (((atom,), 1),))))

    def scalar_name(self, thing: object) -> str | None:
        """The name of the scalar argument that this is, if it is one."""
        if not isinstance(thing, Value):
            return None
        if thing.node and thing.node.op == "scalar":
            return str(thing.node.attrs["name"])
        return str(thing.expr) if thing.expr is not None and str(thing.expr) in self.scalars else None

    def require_integer(self, operand: Operand, what: str, remedy: str) -> None:
        """Refuses an operand that is no integer, and notes the argument that made it a float."""
        dtype, _ = typing_of(operand)
        if dtype.kind in "iu":
            return
        node = operand.node if isinstance(operand, Value) else None
        while node and node.op in POINTWISE and node.op not in ("div", "cast"):
            floats = (arg for arg in node.args if arg.dtype.kind == "f" and arg.op not in ("const", "cast"))
            node = next(floats, None)
        if node and node.op in ("load", "scalar"):
            self.wanted_arguments[node.attrs["name"] if node.op == "scalar" else node.attrs["tensor"].name] = i32
        self._graph.fail(f"{what} must be an integer, not {dtype}", remedy)


def may_overflow(expr: Expr) -> bool:
    """Whether an expression can leave i32 although each extent and scalar in it is of a usual size."""
    grows = any(len(monomial) > 1 or abs(coefficient) > _MODEST_COEFFICIENT for monomial, coefficient in expr.terms)
    return (grows or abs(expr.constant) > INT_MAX) and not (expr.low >= INT_MIN and expr.high <= INT_MAX)
