"""The builder's lowest layer: nodes and blocks, conversions between types, and what is known at compile time."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NoReturn, cast

import numpy as np

from kgen.compiler.frontend.folding import fold_numbers
from kgen.compiler.frontend.limits import MAX_AXES, MAX_STEPS
from kgen.compiler.frontend.promotion import as_dtype, typing_of
from kgen.compiler.frontend.values import NO_AXES, Number, Operand, Strength, TensorValue, Value, describe
from kgen.errors import CompileError, ShapeError, Source
from kgen.ir.index import INT_MAX, INT_MIN, Atom, Expr
from kgen.ir.nodes import Axis, Node
from kgen.ir.pointwise import POINTWISE
from kgen.ir.types import DTYPES, DType, boolean, carrier, f32, i32, i64, integer_range

if TYPE_CHECKING:
    from kgen.compiler.frontend.builder import Builder

_ATOM_OPS = {"//": "floordiv", "%": "mod", "min": "minimum", "max": "maximum"}
_KNOWN = "Only constants and shapes are known at compile time. Make an argument keyword-only to fix its value."
_SELECT = "Choose between values with kg.where(condition, a, b)."


@dataclass(eq=False, slots=True)
class Frame:
    """A block that is being built. `op` is that of its loop or scan, and empty at the top level."""

    op: str
    axes: frozenset[Axis] = NO_AXES
    """Those of the loop's bounds or condition."""
    nodes: list[Node] = field(default_factory=list)
    unroll: Callable[[], None] = lambda: None
    """Called before refusing what an unrolled loop could do. Where the loop can be unrolled, it does not return."""


class Graph:
    def __init__(self, extents: Mapping[str, int] | None = None) -> None:
        self.at: Source | None = None
        """Goes on every new node and error."""
        self.pinned: dict[str, int] = {}
        self.wanted: dict[str, int | DType] = {}
        """After a failure: the rank or type of an argument that would have avoided it."""
        self.steps = 0
        self.frames = [Frame("")]
        self.undo: list[Callable[[], object]] = []
        """What takes back each change that outlives its block, for when a loop's body is built again."""
        self.sources: dict[Node, Frame] = {}
        """The loop that each parameter and result comes from."""
        self._extents = extents or {}
        self._scalars: set[str] = set()
        self._awaited: dict[str, Axis] = {}
        """The symbols that stand for the extents of axes that had not yet indexed a tensor."""
        self._host: dict[Node, None] = {}
        """The nodes that the host can work out. They go first, where asserts and all blocks see them."""
        self._asserts: list[Node] = []
        self._builder = cast("Builder", self)

    def fail(self, message: str, remedy: str | None = None) -> NoReturn:
        raise CompileError(message, self.at, remedy)

    def step(self) -> None:
        self.steps += 1
        if self.steps > MAX_STEPS:
            self.fail(
                f"the kernel is too large: it unrolls to more than {MAX_STEPS:,} operations",
                "Put repeated work on an axis, or in a range whose counter is not needed at compile time.",
            )

    def emit(
        self, op: str, dtype: DType | None, *args: Node, axes: frozenset[Axis] | None = None, **attrs: Any
    ) -> Node:
        """Adds a node, with no checks. Its axes are those of its arguments unless they are given."""
        self.step()
        if axes is None:
            axes = NO_AXES
            for arg in args:
                if not arg.axes <= axes:
                    axes = axes | arg.axes if axes else arg.axes
        if len(axes) > MAX_AXES:
            self.fail(f"this value has {len(axes)} axes, and the limit is {MAX_AXES}", "Reduce some of them first.")
        node = Node(op, dtype, args, attrs, axes, None, self.at)
        host = self._host
        if not axes and (op in ("const", "size", "scalar") or (op in POINTWISE and all(a in host for a in args))):
            host[node] = None
        else:
            self.frames[-1].nodes.append(node)
        return node

    def value(self, node: Node, dtype: DType | None = None, strength: Strength = Strength.STRONG) -> Value:
        return Value(self._builder, node, dtype or node.dtype, strength)

    def size(self, expr: Expr) -> Value | int:
        return Value(self._builder, None, i32, Strength.WEAK, expr=expr) if expr.terms else expr.constant

    def dtype(self, thing: object) -> DType:
        dtype = as_dtype(thing)
        if dtype is None:
            name = getattr(thing, "__name__", None) or (thing if isinstance(thing, np.dtype) else describe(thing))
            self.fail(f"{name} is not one of kgen's types", f"They are {', '.join(DTYPES)}, as in kg.f32.")
        return dtype

    def operand(self, thing: object) -> Operand:
        """Checks that `thing` is a number or a value. A 0-d tensor is loaded."""
        if isinstance(thing, Value | int) or type(thing) is float:
            return thing
        if isinstance(thing, TensorValue):
            if thing.ndim == 0:
                return thing[()]
            indices = ", ".join("ijklmnopqrstuvwx"[: thing.ndim])
            self.fail(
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
        self.fail(f"expected a number or a value, not {describe(thing)}")

    def constant(self, number: Number, dtype: DType) -> Node:
        """`dtype` is a carrier. An integer must fit it."""
        if dtype.kind == "b":
            return self.emit("const", dtype, value=bool(number))
        if dtype.kind == "f":
            if abs(number) >= 2.0**128 - 2.0**103:
                number = math.inf if number > 0 else -math.inf
            return self.emit("const", dtype, value=float(np.float32(number)))
        self.require_fit(number, dtype)
        return self.emit("const", dtype, value=int(number))

    def require_fit(self, number: Number, dtype: DType) -> None:
        low, high = integer_range(dtype)
        if not low <= number <= high:
            self.fail(
                f"{number} does not fit in {dtype}",
                "Compute in a type that holds it, as in v.astype(kg.u32), or wrap it with kg.cast.",
            )

    def convert(self, operand: Operand, dtype: DType) -> Node:
        """A node of exactly this type."""
        if isinstance(operand, Value):
            node = operand.node or self._expr_node(cast(Expr, operand.expr), carrier(dtype))
        elif isinstance(operand, float) and dtype.kind in "iu":
            low, high = integer_range(dtype)
            node = self.constant(0 if operand != operand else int(min(max(operand, low), high)), carrier(dtype))
        else:
            if dtype.kind in "iu":
                self.require_fit(operand, dtype)
            node = self.constant(operand, carrier(dtype))
        if node.type is dtype or node.type == dtype:
            return node
        if carrier(node.dtype) not in (node.dtype, dtype):
            node = self.emit("cast", carrier(node.dtype), node)
        return self.emit("cast", dtype, node)

    def _expr_node(self, expr: Expr, dtype: DType) -> Node:
        """An extent or integer scalar as `dtype` if that saves it from passing through 32 bits, else as i32."""
        atom = expr.atom
        if atom and atom.text in self._scalars:
            return self.emit("scalar", i32 if dtype == boolean else dtype, name=atom.text)
        if not (dtype == i64 or (dtype == f32 and may_overflow(expr))):
            return self.emit("size", i32, expr=expr)
        parts = [self.constant(expr.constant, dtype)] if expr.constant or not expr.terms else []
        for monomial, coefficient in expr.terms:
            factors = [self._atom_node(atom, dtype) for atom in monomial]
            parts.append(self._chain("mul", factors + [self.constant(coefficient, dtype)] * (coefficient != 1)))
        return self._chain("add", parts)

    def _atom_node(self, atom: Atom, dtype: DType) -> Node:
        if atom.operator and dtype == i64:
            return self.emit(_ATOM_OPS[atom.operator], dtype, *(self._expr_node(e, dtype) for e in atom.operands))
        if atom.text in self._scalars:
            return self.emit("scalar", dtype, name=atom.text)
        return self.emit("cast", dtype, self.emit("size", i32, expr=Expr(0, (((atom,), 1),))))

    def _chain(self, op: str, nodes: Sequence[Node]) -> Node:
        result = nodes[0]
        for node in nodes[1:]:
            result = self.emit(op, result.dtype, result, node)
        return result

    def is_static(self, operand: Operand) -> bool:
        """Whether the operand follows from extents and numbers."""
        if not isinstance(operand, Value):
            return True
        if operand.expr is not None:
            return not any(atom.text in self._scalars for atom in operand.expr.variables())
        return operand.recipe is not None

    def static(self, operand: Operand, what: str, remedy: str = _KNOWN) -> Number:
        """The operand as a Python number. The extents in it are pinned."""
        if not isinstance(operand, Value):
            return operand
        if not self.is_static(operand):
            self.unroll_sources(operand)
            self.fail(f"{what} is known only at run time, but is needed at compile time", remedy)
        known: dict[int, Number] = {}
        pending = [operand]
        while pending:
            top = pending[-1]
            if top.expr is not None:
                expr = self.resolve(top.expr)
                known[id(top)] = expr.evaluate({atom.text: self._pin(atom.text) for atom in expr.variables()})
            elif top.recipe and id(top) not in known:
                op, args = top.recipe
                if missing := [x for x in args if isinstance(x, Value) and id(x) not in known]:
                    pending += missing
                    continue
                numbers = [known[id(x)] if isinstance(x, Value) else x for x in args]
                known[id(top)] = cast(Number, self.fold(op, numbers))
            pending.pop()
        return known[id(operand)]

    def fold(self, op: str, numbers: Sequence[Any]) -> Number | None:
        try:
            return fold_numbers(op, numbers)
        except OverflowError:
            self.fail("this number is too large to work out at compile time")

    def static_integer(self, thing: object, what: str) -> int:
        number = self.static(self.operand(thing), what)
        if isinstance(number, float):
            self.fail(f"{what} must be an integer, not {number}", "Divide with //, or round with int().")
        return int(number)

    def truth(self, operand: Operand) -> bool:
        return bool(self.static(operand, "this condition", _SELECT))

    def resolve(self, expr: Expr) -> Expr:
        """`expr`, with the awaited extents that are known by now put in."""
        axes = {atom.text: self._awaited[atom.text] for atom in expr.variables() if atom.text in self._awaited}
        known = {symbol: self.resolve(axis.extent) for symbol, axis in axes.items() if axis.extent is not None}
        return expr.substitute(known) if known else expr

    @staticmethod
    def no_extent(axis: Axis, at: Source | None) -> CompileError:
        remedy = f"Index a tensor with it bare, as in x[{axis.name}], or make it with kg.arange(extent)."
        return CompileError(f"the axis {axis.name} has no extent", at, remedy)

    def _pin(self, symbol: str) -> int:
        if symbol in self._awaited:
            raise self.no_extent(self._awaited[symbol], self.at)
        if symbol not in self._extents:
            if symbol in self._scalars:
                self.fail(f"{symbol} is known only at run time, but is needed at compile time", _KNOWN)
            tensor, _, dimension = symbol.rpartition(".shape")
            self.fail(
                f"{tensor}.shape[{dimension}] is needed at compile time, but the signature leaves it open",
                "Give it as a number in the signature, as in f32[M, 64].",
            )
        self.pinned[symbol] = self._extents[symbol]
        return self.pinned[symbol]

    def unroll_sources(self, *operands: Operand) -> None:
        """Asks for the loops to be unrolled that alone keep these operands from being known at compile time."""
        pending = [x.node for x in operands if isinstance(x, Value) and x.node and x.strength == Strength.WEAK]
        seen, loops = set(pending), []
        while pending:
            node = pending.pop()
            if node.axes or node.op in ("load", "scalar", "reduce"):
                return
            if node in self.sources:
                loops.append(self.sources[node])
            else:
                pending += [arg for arg in node.args if arg not in seen]
                seen.update(node.args)
        for loop in loops:
            loop.unroll()

    def scalar_name(self, thing: object) -> str | None:
        """The name of the scalar argument that this is, if it is one."""
        if not isinstance(thing, Value):
            return None
        if thing.node and thing.node.op == "scalar":
            return str(thing.node.attrs["name"])
        return str(thing.expr) if thing.expr is not None and str(thing.expr) in self._scalars else None

    def require_integer(self, operand: Operand, what: str, remedy: str) -> None:
        dtype, _ = typing_of(operand)
        if dtype.kind not in "iu":
            node = operand.node if isinstance(operand, Value) else None
            while node and node.op in POINTWISE and node.op not in ("div", "cast"):
                node = next(
                    (arg for arg in node.args if arg.dtype.kind == "f" and arg.op not in ("const", "cast")), None
                )
            if node and node.op in ("load", "scalar"):
                self.wanted[node.attrs["name"] if node.op == "scalar" else node.attrs["tensor"].name] = i32
            self.fail(f"{what} must be an integer, not {dtype}", remedy)

    def extent(self, thing: object, what: str = "an extent") -> Expr:
        operand = self.operand(thing)
        self.require_integer(operand, what, "Divide with //, and pass counts as integers.")
        if isinstance(operand, Value) and operand.expr is not None:
            return operand.expr
        if not self.is_static(operand):
            self.unroll_sources(operand)
            self.fail(
                f"{what} must be an expression of shapes, constants and integer arguments",
                "Build it with + - * // % min and max. For a bound that varies, loop with kg.tiles or range.",
            )
        number = int(self.static(operand, what))
        if number > INT_MAX:
            self.fail(f"{what} of {number} is too large", f"The limit is {INT_MAX}.")
        return Expr(number)

    def as_bool(self, thing: object) -> Node:
        operand = self.operand(thing)
        if not isinstance(operand, Value) or operand.dtype == boolean:
            return self.convert(operand, boolean)
        wide = carrier(operand.dtype)
        return self.emit("ne", boolean, self.convert(operand, wide), self.constant(0, wide))

    def require(self, condition: object, message: str, shown: Iterable[object] = (), remedy: str | None = None) -> None:
        """Checks a condition on shapes and scalars at each call. `message` is formatted with `shown`."""
        operand = self.operand(condition)
        values = [self.operand(x) for x in shown]
        if not isinstance(operand, Value):
            if not operand:
                numbers = (x if not isinstance(x, Value) else self._extents_or_name(x) for x in values)
                raise ShapeError(message.format(*numbers), self.at, remedy)
            return
        pending, details = [self.as_bool(operand)], [self.convert(x, carrier(typing_of(x)[0])) for x in values]
        if not all(node in self._host for node in pending + details):
            self.unroll_sources(operand, *values)
            self.fail(
                "an assert may use only shapes, constants and scalar arguments",
                "To check data, return a flag, as in kg.all(condition, over=i).",
            )
        while pending:
            node = pending.pop()
            if node.op == "and":
                pending += node.args[::-1]
            else:
                attrs = {"error": "shape", "message": message, "remedy": remedy}
                self._asserts.append(Node("assert", None, (node, *details), attrs, at=self.at))
                self.undo.append(self._asserts.pop)

    def _extents_or_name(self, value: Value) -> object:
        if value.expr is not None and all(atom.text in self._extents for atom in value.expr.variables()):
            return value.expr.evaluate(self._extents)
        return value


def may_overflow(expr: Expr) -> bool:
    """Whether an expression can leave i32 although each extent and scalar in it is of a usual size."""
    products = any(len(monomial) > 1 or abs(coefficient) > 1024 for monomial, coefficient in expr.terms)
    return (products or abs(expr.constant) > INT_MAX) and not (expr.low >= INT_MIN and expr.high <= INT_MAX)
