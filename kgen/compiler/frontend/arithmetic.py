"""Builds pointwise ops.

It promotes operands, widens narrow types to their carriers, and stands in for ops a type lacks.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NoReturn

from kgen.compiler.frontend.body_graph import BodyGraph
from kgen.compiler.frontend.folding import fold_exprs
from kgen.compiler.frontend.operands import Operands, may_overflow
from kgen.compiler.frontend.promotion import Typing, promote, typing_of
from kgen.compiler.frontend.statics import Statics
from kgen.compiler.frontend.values import Operand, Strength, Value
from kgen.ir import index
from kgen.ir.index import INT_MAX, INT_MIN, Expr
from kgen.ir.nodes import Node
from kgen.ir.pointwise import POINTWISE
from kgen.ir.types import DType, boolean, carrier, f32, i8, i32, i64, integer_range, u32

_SYMBOLS = {"and": "&", "or": "|", "xor": "^", "not": "~", "shl": "<<", "shr": ">>", "sub": "-", "neg": "-"}
_ON_BOOLS = {"add": "or", "mul": "and", "maximum": "or", "minimum": "and"}
_ROUNDINGS = ("floor", "ceil", "round", "trunc")
_BIT_COUNTS = ("popcount", "clz", "ctz", "mulhi")
_LARGEST_UNROLLED_POWER = 8
"""Literal powers up to this become products, which the planner and the gradients can see through."""
_PAST_EVERY_WIDTH = 64
"""A shift by this count moves every bit out of any type."""


class Arithmetic:
    """Applies pointwise ops to operands, with the language's rules for types."""

    def __init__(self, graph: BodyGraph, operands: Operands, statics: Statics) -> None:
        self._graph, self._operands, self._statics = graph, operands, statics

    def apply(self, op: str, *things: object) -> Operand:
        """Applies any op of the pointwise table but the casts. On numbers and extents, it is worked out at once."""
        args = [x if type(x) is Value else self._operands.check(x) for x in things]
        values = [x for x in args if isinstance(x, Value)]
        if not values and (number := self._statics.fold(op, args)) is not None:
            return number
        if op in ("and", "or") and values and values[0].dtype == boolean:
            neutral = op == "and"  # `x & True` and `x | False` are x.
            if any(x is neutral for x in args):
                return values[0]
        weak = all(x.strength == Strength.WEAK for x in values)
        result = self._on_extents(op, args) if weak and values else None
        if result is None:
            result = self._where(*args) if op == "where" else self._on_values(op, args)
        is_new = isinstance(result, Value) and not any(result is x for x in values)
        if weak and is_new and op not in _BIT_COUNTS and all(map(self._statics.is_static, values)):
            assert isinstance(result, Value)
            result.recipe = op, tuple(args)
        return result

    def cast(self, thing: object, to: object) -> Value:
        """Builds `thing.astype(to)`. An integer number that does not fit wraps."""
        operand, dtype = self._operands.check(thing), self._operands.dtype(to)
        if isinstance(operand, int) and dtype.kind in "iu":
            low, high = integer_range(dtype)
            operand = (operand - low) % (high - low + 1) + low
        result = self._operands.value(
            self._operands.as_bool(operand) if dtype == boolean else self._operands.convert(operand, dtype)
        )
        if dtype == i32 and isinstance(operand, Value) and operand.dtype == i32:
            result.expr = operand.expr
        return result

    def as_python_type(self, thing: object, kind: type) -> Operand:
        """Builds `int(x)` or `float(x)`. A weak value stays weak, so it still adapts to other operands."""
        operand, dtype = self._operands.check(thing), self._operands.dtype(kind)
        if not isinstance(operand, Value):
            return self.apply(kind.__name__, operand)
        if operand.strength != Strength.WEAK:
            return self.cast(operand, dtype)
        if operand.dtype == dtype:
            return operand
        result = self._operands.value(self._operands.convert(operand, dtype), dtype, Strength.WEAK)
        result.recipe = (kind.__name__, (operand,)) if self._statics.is_static(operand) else None
        return result

    def bitcast(self, thing: object, to: object) -> Value:
        """The bits of `thing`, as the type `to`."""
        operand, dtype = self._operands.check(thing), self._operands.dtype(to)
        source, _ = typing_of(operand)
        if type(operand) is int and INT_MAX < operand < 2**32:
            operand -= 2**32
        if source.itemsize != dtype.itemsize:
            self._graph.fail(
                f"{source} cannot be bitcast to {dtype}, which has another size",
                "First convert with .astype to a type of the same size.",
            )
        node = self._operands.convert(operand, source)
        return self._operands.value(node if source == dtype else self._graph.emit("bitcast", dtype, node))

    def clip(self, thing: object, low: object, high: object) -> Operand:
        """Builds `minimum(maximum(thing, low), high)`, leaving out a bound that is None."""
        result = self._operands.check(thing) if low is None else self.apply("maximum", thing, low)
        return result if high is None else self.apply("minimum", result, high)

    def promote(self, a: Typing, b: Typing) -> Typing:
        """The typing in which two others meet. A pair that has none is refused."""
        result = promote(a, b)
        if result is None:
            self._graph.fail(f"{a[0]} and {b[0]} have no common type", "Convert one of them with .astype.")
        return result

    def position(self, thing: object, what: str) -> Node:
        """An index or a loop's bound, as i32. One that does not fit is clipped, so it stays outside every tensor."""
        operand = self.integer(thing, what)
        dtype, _ = typing_of(operand)
        if dtype in (i64, u32):
            operand = self.clip(operand, INT_MIN if dtype == i64 else None, INT_MAX)
        return self._operands.convert(operand, i32)

    def integer(self, thing: object, what: str) -> Operand:
        """`thing` as an operand, which must be an integer."""
        operand = self._operands.check(thing)
        self._operands.require_integer(operand, what, "Convert it with .astype(kg.i32), or divide with //.")
        return operand

    def refuse_negated_bools(self) -> NoReturn:
        """Refuses `-` on bools, as NumPy does."""
        self._graph.fail("bools cannot be subtracted or negated", "Use ^ or ~, or convert with .astype(kg.i32).")

    def _on_extents(self, op: str, args: Sequence[Operand]) -> Operand | None:
        """Applies an op in the index algebra.

        None unless all operands are expressions there, and the result is short.
        """
        exprs = [e for x in args if (e := _expr_of(x)) is not None]
        if len(exprs) < len(args) or op == "where":
            return None
        if op not in ("lt", "le", "eq", "ne"):
            expr = fold_exprs(op, exprs)
            return None if expr is None else self._operands.size(expr)
        gap = exprs[0] - exprs[1]
        if not gap.terms or all(map(self._statics.is_static, args)):
            # The comparison is decided if it comes out the same at both ends of the gap's range, and nearest to 0.
            answers = {self._statics.fold(op, [x, 0]) for x in (gap.low, gap.high, min(max(gap.low, 0), gap.high))}
            if len(answers) == 1:
                return answers.pop()
        if any(may_overflow(e) and (op in ("lt", "le") or not e.terms) for e in exprs):
            # The host works out the sign of the gap exactly, where an operand might not fit an i32.
            exprs = [index.minimum(index.maximum(gap, -1), 1), Expr(0)]
        return self._operands.value(
            self._graph.emit(op, boolean, *(self._graph.emit("size", i32, expr=e) for e in exprs)), None, Strength.WEAK
        )

    def _where(self, condition: Operand, a: Operand, b: Operand) -> Value:
        dtype, strength = self.promote(typing_of(a), typing_of(b))
        if strength == Strength.WEAK and typing_of(condition)[1] != Strength.WEAK:
            strength = Strength.INDEX if dtype == i32 else Strength.STRONG
        wide = carrier(dtype)
        node = self._graph.emit(
            "where",
            wide,
            self._operands.as_bool(condition),
            self._operands.convert(a, wide),
            self._operands.convert(b, wide),
        )
        return self._operands.value(node, dtype, strength)

    def _on_values(self, op: str, args: Sequence[Operand]) -> Operand:
        """Emits an op as nodes, in the type that its operands promote to."""
        rule = POINTWISE[op]
        if "f" not in rule.kinds:
            self._refuse_floats(op, args)
        if op in ("shl", "shr"):
            return self._shift(op, *args)
        dtype, strength = typing_of(args[0])
        if len(args) == 2:
            dtype, strength = self.promote((dtype, strength), typing_of(args[1]))
        if dtype.kind not in rule.kinds:
            # The IR has no such op for this kind of type, as with `floor` of an integer. Do as NumPy does.
            if op in _ROUNDINGS or (op == "abs" and strength != Strength.WEAK):
                return args[0]
            if op in ("isnan", "isinf", "isfinite"):
                return self._operands.value(self._graph.constant(op == "isfinite", boolean), None, strength)
            if rule.kinds == "f":
                dtype = f32
            elif op == "add" and self._graph.frames[-1].op == "scan":
                dtype = i32
            elif op in _ON_BOOLS and (strength != Strength.WEAK or op in ("minimum", "maximum")):
                op = _ON_BOOLS[op]
            elif op in ("sub", "neg") and strength != Strength.WEAK:
                self.refuse_negated_bools()
            else:
                dtype = i32 if strength == Strength.WEAK else i8
        if op == "pow":
            return self._power(args[0], args[1], dtype, strength)
        wide = carrier(dtype)
        if rule.gives_bool and wide.kind in "iu" and strength != Strength.WEAK:
            # A number outside the type's range compares alike with all of its values.
            low, high = integer_range(wide)
            if any(isinstance(x, int) and not low <= x <= high for x in args):
                answer = self._statics.fold(op, [low if isinstance(x, Value) else x for x in args])
                return self._operands.value(self._graph.constant(bool(answer), boolean))
        nodes = [self._operands.convert(x, wide) for x in args]
        if rule.gives_bool:
            return self._result(self._graph.emit(op, boolean, *nodes), boolean, strength)
        if wide != dtype and (op in _BIT_COUNTS or (op == "not" and dtype.kind == "u")):
            return self._result(self._on_narrow_bits(op, dtype, nodes), dtype, strength)
        return self._result(self._graph.emit(op, wide, *nodes), dtype, strength)

    def _refuse_floats(self, op: str, args: Sequence[Operand]) -> None:
        for operand in args:
            if typing_of(operand)[0].kind == "f":
                remedy = "Convert it with .astype or kg.bitcast. Comparisons around & and | need parentheses."
                self._operands.require_integer(operand, f"an operand of {_SYMBOLS.get(op, f'kg.{op}')}", remedy)

    def _result(self, node: Node, dtype: DType, strength: Strength) -> Value:
        """Wraps a node as a value. Only an i32 can have the strength of an axis."""
        return self._operands.value(
            node, dtype, Strength.STRONG if strength == Strength.INDEX and dtype != i32 else strength
        )

    def _on_narrow_bits(self, op: str, dtype: DType, nodes: list[Node]) -> Node:
        """Emits an op that depends on the width of a narrow type, such as `clz`, on values in its wider carrier."""
        bits = 8 * dtype.itemsize
        mask = self._graph.constant((1 << bits) - 1, i32)
        if op == "not":
            return self._graph.emit("xor", i32, nodes[0], mask)
        if op == "mulhi":
            upper = self._graph.emit("shr", i32, self._graph.emit("mul", i32, *nodes), self._graph.constant(bits, i32))
            return self._graph.emit("and", i32, upper, mask) if dtype.kind == "u" else upper
        if op == "ctz":
            return self._graph.emit(
                op, i32, self._graph.emit("or", i32, nodes[0], self._graph.constant(1 << bits, i32))
            )
        count = self._graph.emit(op, i32, self._graph.emit("and", i32, nodes[0], mask))
        return self._graph.emit("sub", i32, count, self._graph.constant(32 - bits, i32)) if op == "clz" else count

    def _shift(self, op: str, left: Operand, count: Operand) -> Value:
        """A shift, which has the type of its left side unless that is a number."""
        dtype, strength = typing_of(left)
        if strength == Strength.WEAK:
            dtype, strength = self.promote((i32, strength), typing_of(count))
        elif dtype == boolean:
            dtype = i32
        wide = carrier(dtype)
        if isinstance(count, int):
            count = count if 0 <= count < _PAST_EVERY_WIDTH else _PAST_EVERY_WIDTH
        elif typing_of(count)[0] == i64 and wide != i64:
            count = self.clip(count, -1, _PAST_EVERY_WIDTH)
        return self._operands.value(
            self._graph.emit(op, wide, self._operands.convert(left, wide), self._operands.convert(count, wide)),
            dtype,
            strength,
        )

    def _power(self, base: Operand, exponent: Operand, dtype: DType, strength: Strength) -> Value:
        """Builds `base ** exponent`. Common literal exponents become roots and products."""
        if dtype.kind != "f" and _is_negative(exponent):
            if strength == Strength.WEAK:
                dtype = f32
            elif not isinstance(exponent, Value):
                self._graph.fail("an integer cannot be raised to a negative power", "Convert it with .astype(kg.f32).")
        wide = carrier(dtype)
        node = self._operands.convert(base, wide)
        if isinstance(exponent, Value):
            node = self._graph.emit("pow", wide, node, self._operands.convert(exponent, wide))
        elif exponent == 0.5 or (exponent == -0.5 and isinstance(base, Value) and base.expr is not None):
            node = self._graph.emit("sqrt" if exponent > 0 else "rsqrt", wide, node)
        elif -2 <= exponent <= _LARGEST_UNROLLED_POWER and exponent == int(exponent):
            node = self._multiply_out(node, abs(int(exponent)))
            node = self._graph.emit("div", wide, self._graph.constant(1, wide), node) if exponent < 0 else node
        else:
            node = self._graph.emit("pow", wide, node, self._graph.constant(exponent, wide))
        return self._result(node, dtype, strength)

    def _multiply_out(self, node: Node, count: int) -> Node:
        """Builds `node ** count` by repeated squaring."""
        if count < 2:
            return node if count else self._graph.constant(1, node.dtype)
        half = self._multiply_out(node, count // 2)
        square = self._graph.emit("mul", node.dtype, half, half)
        return self._graph.emit("mul", node.dtype, square, node) if count % 2 else square


def _expr_of(operand: Operand) -> Expr | None:
    if isinstance(operand, Value):
        return operand.expr
    return Expr(int(operand)) if isinstance(operand, int) else None


def _is_negative(exponent: Operand) -> bool:
    """Whether an exponent is written as a negative number, as in `2 ** -t`, where Python would give a float."""
    if not isinstance(exponent, Value):
        return exponent < 0
    if exponent.expr is not None:
        return all(coefficient < 0 for _, coefficient in exponent.expr.terms) and exponent.expr.constant <= 0
    return exponent.node is not None and exponent.node.op == "neg"
