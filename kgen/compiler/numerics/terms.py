"""Thread-IR scalars with Python's operators, so that the algorithms of this package read as formulas."""

from __future__ import annotations

import math
import struct
from collections.abc import Sequence
from typing import Any

from kgen.ir.emit import Emitter, Operand
from kgen.ir.nodes import Node, Routine
from kgen.ir.types import DType, boolean, f32, u32

SIGN, MAGNITUDE, INFINITY, SMALLEST_NORMAL = 0x80000000, 0x7FFFFFFF, 0x7F800000, 0x00800000
"""Bit patterns of f32."""
FRACTION_BITS, EXPONENT_BIAS = 23, 127
"""The layout of an f32: its exponent field, less the bias, stands above this many bits of fraction."""
INTEGER_BIAS = EXPONENT_BIAS + FRACTION_BITS
"""The bias of the exponent when the significand is read as a 24-bit integer."""

_FORMATS = {"f": "<f", "i": "<i", "u": "<I"}


class Term:
    """A scalar of the thread IR, with its emitter.

    Its operators are the hardware's, so `/` and `%` on integers need operands that are not negative.
    """

    __slots__ = ("emitter", "node")

    def __init__(self, emitter: Emitter, node: Node) -> None:
        self.emitter, self.node = emitter, node

    @property
    def dtype(self) -> DType:
        return self.node.dtype

    @property
    def width(self) -> int:
        """The bits of its type."""
        return 8 * self.dtype.itemsize

    @property
    def constant(self) -> Any:
        """The value of a constant, and otherwise None."""
        return self.node.attrs["value"] if self.node.op == "const" else None

    @property
    def bits(self) -> Term:
        """The bits of the term, as a u32."""
        return self.view(u32)

    @property
    def magnitude_bits(self) -> Term:
        """The bits of a float, without the sign. They order as the magnitudes do, with NaN last."""
        return self.bits & MAGNITUDE

    def number(self, value: float, dtype: DType | None = None) -> Term:
        """A constant, of this term's type unless another is given."""
        return Term(self.emitter, self.emitter.const(value, dtype or self.dtype))

    def op(self, op: str, *others: Value) -> Term:
        """An op of the thread IR, with this term as its first operand."""
        return Term(self.emitter, self.emitter.op(op, self.node, *map(_operand, others)))

    def to(self, dtype: DType) -> Term:
        """Converts the value to another type."""
        if self.constant is not None and self.dtype != f32 and dtype != f32:
            return self.number(self.constant, dtype)
        return Term(self.emitter, self.emitter.convert(self.node, dtype))

    def view(self, dtype: DType) -> Term:
        """Reads the bits as another type."""
        if self.constant is None:
            return Term(self.emitter, self.emitter.bitcast(self.node, dtype))
        data = struct.pack(_FORMATS[self.dtype.kind], self.constant)
        return self.number(struct.unpack(_FORMATS[dtype.kind], data)[0], dtype)

    def as_routine(self, name: str, summary: str = "", **args: Term) -> Term:
        """Marks this term as the result of a function of `args`, which a shader's text may then call by name."""
        nodes = tuple(arg.node for arg in args.values())
        if self.node.args and self.node not in nodes and all(known.name != name for known in self.node.routines):
            self.node.routines += (Routine(name, nodes, summary, tuple(args)),)
        return self

    def clamp(self, low: float, high: float) -> Term:
        return self.op("max", low).op("min", high)

    def with_sign_of(self, other: Term) -> Term:
        """This float with the sign of `other`. Its own sign bit must be clear."""
        return (self.bits | other.bits & SIGN).view(f32)

    def is_nan(self) -> Term:
        """Whether it is NaN, going by its bits, since drivers fold `x != x` away."""
        if self.constant is not None:
            return self.number(self.constant != self.constant, boolean)
        return self.magnitude_bits > INFINITY

    def eq(self, other: Value) -> Term:
        return self.op("eq", other)

    def ne(self, other: Value) -> Term:
        return self.op("ne", other)

    def __add__(self, other: Value) -> Term:
        return self.op("add", other)

    def __sub__(self, other: Value) -> Term:
        return self.op("sub", other)

    def __rsub__(self, other: float) -> Term:
        return self.number(other) - self

    def __mul__(self, other: Value) -> Term:
        return self.op("mul", other)

    def __truediv__(self, other: Value) -> Term:
        if isinstance(other, Term) and self.dtype == f32 and other.constant == 0:
            # lavapipe gives garbage for a division by a constant zero.
            return self * math.copysign(math.inf, other.constant)
        return self.op("div", other)

    def __rtruediv__(self, other: float) -> Term:
        return self.number(other) / self

    def __mod__(self, other: Value) -> Term:
        return self.op("rem", other)

    def __and__(self, other: Value) -> Term:
        return self.op("and", other)

    def __or__(self, other: Value) -> Term:
        return self.op("or", other)

    def __xor__(self, other: Value) -> Term:
        return self.op("xor", other)

    def __lshift__(self, count: Value) -> Term:
        return self.op("shl", count)

    def __rshift__(self, count: Value) -> Term:
        return self.op("shr", count)

    def __neg__(self) -> Term:
        return self.op("neg")

    def __invert__(self) -> Term:
        return self.op("not")

    def __abs__(self) -> Term:
        return self.op("abs") if self.constant is None else self.number(abs(self.constant))

    def __lt__(self, other: Value) -> Term:
        return self.op("lt", other)

    def __le__(self, other: Value) -> Term:
        return self.op("le", other)

    def __gt__(self, other: Value) -> Term:
        return Term(self.emitter, self.emitter.op("lt", _operand(other), self.node))

    def __ge__(self, other: Value) -> Term:
        return Term(self.emitter, self.emitter.op("le", _operand(other), self.node))


Value = Term | float


class Variable:
    """A thread-IR variable that holds terms."""

    def __init__(self, initial: Term, name: str) -> None:
        self._emitter, self._node = initial.emitter, initial.emitter.var(initial.node, name)

    def get(self) -> Term:
        return Term(self._emitter, self._emitter.get(self._node))

    def set(self, value: Term) -> None:
        self._emitter.set(self._node, value.node)


def _operand(value: Value) -> Operand:
    return value.node if isinstance(value, Term) else value


def where(condition: Term, yes: Value, no: Value, dtype: DType | None = None) -> Term:
    """`yes` where the condition holds, else `no`. `dtype` is needed if both are numbers."""
    return Term(condition.emitter, condition.emitter.select(condition.node, _operand(yes), _operand(no), dtype))


def polynomial(x: Term, coefficients: Sequence[float]) -> Term:
    """A polynomial in `x`, by Horner's rule. The coefficients go from the constant one up."""
    total = x.number(coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        total = total.op("fma", x, coefficient)
    return total
