"""The builder's pointwise ops: promotion, carriers, and the ops that some types lack."""

from __future__ import annotations

from collections.abc import Sequence

from kgen.compiler.frontend.folding import fold_exprs
from kgen.compiler.frontend.graph import Graph, may_overflow
from kgen.compiler.frontend.promotion import Typing, promote, typing_of
from kgen.compiler.frontend.values import Operand, Strength, Value
from kgen.ir import index
from kgen.ir.index import Expr
from kgen.ir.nodes import Node
from kgen.ir.pointwise import POINTWISE
from kgen.ir.types import DType, boolean, carrier, f32, i8, i32, i64, integer_range

_SYMBOLS = {"and": "&", "or": "|", "xor": "^", "not": "~", "shl": "<<", "shr": ">>", "sub": "-", "neg": "-"}
_ON_BOOLS = {"add": "or", "mul": "and", "maximum": "or", "minimum": "and"}
_ROUNDINGS = ("floor", "ceil", "round", "trunc")
_BIT_COUNTS = ("popcount", "clz", "ctz", "mulhi")
_LARGEST_UNROLLED_POWER = 8


class Arithmetic(Graph):
    def apply(self, op: str, *things: object) -> Operand:
        """Any op of the pointwise table but the conversions. Numbers and extents are worked out at once."""
        args = [x if type(x) is Value else self.operand(x) for x in things]
        values = [x for x in args if isinstance(x, Value)]
        if not values and (number := self.fold(op, args)) is not None:
            return number
        if op in ("and", "or") and values and values[0].dtype == boolean and any(x is (op == "and") for x in args):
            return values[0]
        weak = all(x.strength == Strength.WEAK for x in values)
        result = self._on_extents(op, args) if weak and values else None
        if result is None:
            result = self._where(*args) if op == "where" else self._on_values(op, args)
        is_new = isinstance(result, Value) and not any(result is x for x in values)
        if weak and is_new and op not in _BIT_COUNTS and all(map(self.is_static, values)):
            assert isinstance(result, Value)
            result.recipe = op, tuple(args)
        return result

    def cast(self, thing: object, to: object) -> Value:
        operand, dtype = self.operand(thing), self.dtype(to)
        if isinstance(operand, int) and dtype.kind in "iu":
            low, high = integer_range(dtype)
            operand = (operand - low) % (high - low + 1) + low
        result = self.value(self.as_bool(operand) if dtype == boolean else self.convert(operand, dtype))
        if dtype == i32 and isinstance(operand, Value) and operand.dtype == i32:
            result.expr = operand.expr
        return result

    def as_python_type(self, thing: object, kind: type) -> Operand:
        """`int(x)` or `float(x)`. What adapts to other operands goes on doing so."""
        operand, dtype = self.operand(thing), self.dtype(kind)
        if not isinstance(operand, Value):
            return self.apply(kind.__name__, operand)
        if operand.strength != Strength.WEAK:
            return self.cast(operand, dtype)
        if operand.dtype == dtype:
            return operand
        result = self.value(self.convert(operand, dtype), dtype, Strength.WEAK)
        result.recipe = (kind.__name__, (operand,)) if self.is_static(operand) else None
        return result

    def bitcast(self, thing: object, to: object) -> Value:
        operand, dtype = self.operand(thing), self.dtype(to)
        source, _ = typing_of(operand)
        if type(operand) is int and operand > index.INT_MAX and operand < 2**32:
            operand -= 2**32
        if source.itemsize != dtype.itemsize:
            self.fail(
                f"{source} cannot be bitcast to {dtype}, which has another size",
                "First convert with .astype to a type of the same size.",
            )
        node = self.convert(operand, source)
        return self.value(node if source == dtype else self.emit("bitcast", dtype, node))

    def clip(self, thing: object, low: object, high: object) -> Operand:
        result = self.operand(thing) if low is None else self.apply("maximum", thing, low)
        return result if high is None else self.apply("minimum", result, high)

    def promote(self, a: Typing, b: Typing) -> Typing:
        result = promote(a, b)
        if result is None:
            self.fail(f"{a[0]} and {b[0]} have no common type", "Convert one of them with .astype.")
        return result

    def _on_extents(self, op: str, args: Sequence[Operand]) -> Operand | None:
        exprs = [e for x in args if (e := _expr_of(x)) is not None]
        if len(exprs) < len(args) or op == "where":
            return None
        if op not in ("lt", "le", "eq", "ne"):
            expr = fold_exprs(op, exprs)
            return None if expr is None else self.size(expr)
        gap = exprs[0] - exprs[1]
        if not gap.terms or all(map(self.is_static, args)):
            answers = {self.fold(op, [x, 0]) for x in (gap.low, gap.high, min(max(gap.low, 0), gap.high))}
            if len(answers) == 1:
                return answers.pop()
        if any(may_overflow(e) and (op in ("lt", "le") or not e.terms) for e in exprs):
            exprs = [index.minimum(index.maximum(gap, -1), 1), Expr(0)]
        return self.value(self.emit(op, boolean, *(self.emit("size", i32, expr=e) for e in exprs)), None, Strength.WEAK)

    def _where(self, condition: Operand, a: Operand, b: Operand) -> Value:
        dtype, strength = self.promote(typing_of(a), typing_of(b))
        if strength == Strength.WEAK and typing_of(condition)[1] != Strength.WEAK:
            strength = Strength.INDEX if dtype == i32 else Strength.STRONG
        wide = carrier(dtype)
        node = self.emit("where", wide, self.as_bool(condition), self.convert(a, wide), self.convert(b, wide))
        return self.value(node, dtype, strength)

    def _on_values(self, op: str, args: Sequence[Operand]) -> Operand:
        rule = POINTWISE[op]
        if "f" not in rule.kinds:
            for operand in args:
                if typing_of(operand)[0].kind == "f":
                    name = _SYMBOLS.get(op, f"kg.{op}")
                    remedy = "Convert it with .astype or kg.bitcast. Comparisons around & and | need parentheses."
                    self.require_integer(operand, f"an operand of {name}", remedy)
        if op in ("shl", "shr"):
            return self._shift(op, *args)
        dtype, strength = typing_of(args[0])
        if len(args) == 2:
            dtype, strength = self.promote((dtype, strength), typing_of(args[1]))
        if dtype.kind not in rule.kinds:
            if op in _ROUNDINGS or (op == "abs" and strength != Strength.WEAK):
                return args[0]
            if op in ("isnan", "isinf", "isfinite"):
                return self.value(self.constant(op == "isfinite", boolean), None, strength)
            if rule.kinds == "f":
                dtype = f32
            elif op == "add" and self.frames[-1].op == "scan":
                dtype = i32
            elif op in _ON_BOOLS and (strength != Strength.WEAK or op in ("minimum", "maximum")):
                op = _ON_BOOLS[op]
            elif op in ("sub", "neg") and strength != Strength.WEAK:
                self.fail("bools cannot be subtracted or negated", "Use ^ or ~, or convert with .astype(kg.i32).")
            else:
                dtype = i32 if strength == Strength.WEAK else i8
        if op == "pow":
            return self._power(args[0], args[1], dtype, strength)
        wide = carrier(dtype)
        if rule.gives_bool and wide.kind in "iu" and strength != Strength.WEAK:
            low, high = integer_range(wide)
            if any(isinstance(x, int) and not low <= x <= high for x in args):
                answer = self.fold(op, [low if isinstance(x, Value) else x for x in args])
                return self.value(self.constant(bool(answer), boolean))
        nodes = [self.convert(x, wide) for x in args]
        if rule.gives_bool:
            return self._result(self.emit(op, boolean, *nodes), boolean, strength)
        if wide != dtype and (op in _BIT_COUNTS or (op == "not" and dtype.kind == "u")):
            return self._result(self._on_narrow_bits(op, dtype, nodes), dtype, strength)
        return self._result(self.emit(op, wide, *nodes), dtype, strength)

    def _result(self, node: Node, dtype: DType, strength: Strength) -> Value:
        return self.value(node, dtype, Strength.STRONG if strength == Strength.INDEX and dtype != i32 else strength)

    def _on_narrow_bits(self, op: str, dtype: DType, nodes: list[Node]) -> Node:
        """These ops depend on the width of the type, which its carrier does not have."""
        bits = 8 * dtype.itemsize
        mask = self.constant((1 << bits) - 1, i32)
        if op == "not":
            return self.emit("xor", i32, nodes[0], mask)
        if op == "mulhi":
            upper = self.emit("shr", i32, self.emit("mul", i32, *nodes), self.constant(bits, i32))
            return self.emit("and", i32, upper, mask) if dtype.kind == "u" else upper
        if op == "ctz":
            return self.emit(op, i32, self.emit("or", i32, nodes[0], self.constant(1 << bits, i32)))
        count = self.emit(op, i32, self.emit("and", i32, nodes[0], mask))
        return self.emit("sub", i32, count, self.constant(32 - bits, i32)) if op == "clz" else count

    def _shift(self, op: str, left: Operand, count: Operand) -> Value:
        dtype, strength = typing_of(left)
        if strength == Strength.WEAK:
            dtype, strength = self.promote((i32, strength), typing_of(count))
        elif dtype == boolean:
            dtype = i32
        wide = carrier(dtype)
        if isinstance(count, int):
            count = count if 0 <= count < 64 else 64
        elif typing_of(count)[0] == i64 and wide != i64:
            count = self.clip(count, -1, 64)
        return self.value(self.emit(op, wide, self.convert(left, wide), self.convert(count, wide)), dtype, strength)

    def _power(self, base: Operand, exponent: Operand, dtype: DType, strength: Strength) -> Value:
        if dtype.kind != "f" and _is_negative(exponent):
            if strength == Strength.WEAK:
                dtype = f32
            elif not isinstance(exponent, Value):
                self.fail("an integer cannot be raised to a negative power", "Convert it with .astype(kg.f32).")
        wide = carrier(dtype)
        node = self.convert(base, wide)
        if isinstance(exponent, Value):
            node = self.emit("pow", wide, node, self.convert(exponent, wide))
        elif exponent == 0.5 or (exponent == -0.5 and isinstance(base, Value) and base.expr is not None):
            node = self.emit("sqrt" if exponent > 0 else "rsqrt", wide, node)
        elif -2 <= exponent <= _LARGEST_UNROLLED_POWER and exponent == int(exponent):
            node = self._multiply_out(node, abs(int(exponent)))
            node = self.emit("div", wide, self.constant(1, wide), node) if exponent < 0 else node
        else:
            node = self.emit("pow", wide, node, self.constant(exponent, wide))
        return self._result(node, dtype, strength)

    def _multiply_out(self, node: Node, count: int) -> Node:
        if count < 2:
            return node if count else self.constant(1, node.dtype)
        half = self._multiply_out(node, count // 2)
        square = self.emit("mul", node.dtype, half, half)
        return self.emit("mul", node.dtype, square, node) if count % 2 else square


def _expr_of(operand: Operand) -> Expr | None:
    if isinstance(operand, Value):
        return operand.expr
    return Expr(int(operand)) if isinstance(operand, int) else None


def _is_negative(exponent: Operand) -> bool:
    """Whether it is written as a negative number, as in `2 ** -t`, where Python would give a float."""
    if not isinstance(exponent, Value):
        return exponent < 0
    if exponent.expr is not None:
        return all(coefficient < 0 for _, coefficient in exponent.expr.terms) and exponent.expr.constant <= 0
    return exponent.node is not None and exponent.node.op == "neg"
