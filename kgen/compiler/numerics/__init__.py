"""Builds NumPy's meaning of each pointwise op out of the hardware's ops. `docs/numerics.md` has the errors.

A GPU's own ops differ from NumPy's at the edges. Its `max` may drop a NaN, its `%` is undefined on negative integers,
and its `sin` is accurate only near 0. `Numerics.apply` takes an op of the tensor IR, and emits thread IR that gets
those cases right. The algorithms are written as formulas over `Term`s.
"""

import math
from collections.abc import Callable, Sequence

import numpy as np

from kgen.compiler.numerics import exponentials, floats, hyperbolic, integers, special, storage, trigonometry
from kgen.compiler.numerics.terms import Term, where
from kgen.ir.emit import Emitter
from kgen.ir.nodes import Node
from kgen.ir.pointwise import evaluate, storage_type
from kgen.ir.target import Target
from kgen.ir.types import DType, carrier, f32, i64

_INTEGER_OPS: dict[str, Callable[..., Term]] = {
    "floordiv": integers.floordiv,
    "mod": integers.mod,
    "fmod": integers.fmod,
    "pow": integers.power,
    "sign": integers.sign,
    "shl": integers.shift_left,
    "shr": integers.shift_right,
    "popcount": integers.popcount,
    "clz": integers.leading_zeros,
    "ctz": integers.trailing_zeros,
    "mulhi": integers.high_product,
}
_FLOAT_OPS: dict[str, Callable[..., Term]] = {
    "floordiv": floats.floordiv,
    "mod": floats.mod,
    "fmod": floats.fmod,
    "copysign": floats.copysign,
    "hypot": floats.hypot,
    "sign": floats.sign,
    "isnan": Term.is_nan,
    "isinf": floats.is_infinite,
    "isfinite": floats.is_finite,
    "pow": exponentials.power,
    "log": exponentials.log,
    "log2": exponentials.log2,
    "log10": exponentials.log10,
    "log1p": exponentials.log1p,
    "expm1": exponentials.expm1,
    "sinh": hyperbolic.sinh,
    "cosh": hyperbolic.cosh,
    "tanh": hyperbolic.tanh,
    "asinh": hyperbolic.asinh,
    "acosh": hyperbolic.acosh,
    "atanh": hyperbolic.atanh,
    "sigmoid": exponentials.sigmoid,
    "erf": special.erf,
    "erfc": special.erfc,
    "erfinv": special.erfinv,
    "lgamma": special.lgamma,
    "asin": trigonometry.asin,
    "acos": trigonometry.acos,
    "atan": trigonometry.atan,
    "atan2": trigonometry.atan2,
}
_TESTS = frozenset({"isnan", "isinf", "isfinite"})
"""These never become functions. Under fast math, a compiler may take a function's parameter to be finite."""
ROUTINES = frozenset({*_FLOAT_OPS, "sin", "cos", "tan"}) - {"sign", "copysign", *_TESTS}
"""The ops that become tens of instructions, or hundreds."""
_HARDWARE_NAMES = {"minimum": "min", "maximum": "max"}


class Numerics:
    """Emits pointwise ops for one target. Narrow values are held in their carriers, already rounded or wrapped.

    Some ops open blocks of their own, and most leave dead nodes behind. With `fast_math`, it leaves out the code that
    only NaNs, huge divisors and huge angles need.
    """

    def __init__(self, emitter: Emitter, target: Target, fast_math: bool = False) -> None:
        self._emitter, self._guarded = emitter, not fast_math
        self._conversions = storage.Conversions("half_rounding" in target.features, self._guarded)
        self._has_i64 = "i64" in target.features

    def apply(self, op: str, dtype: DType, args: Sequence[Node], arg_types: Sequence[DType]) -> Node:
        """Emits one op of `POINTWISE`, whose result has the type `dtype`. An op on constants is worked out at once."""
        if op == "branch":
            return args[0]
        if all(arg.op == "const" for arg in args):
            values = [np.array(arg.attrs["value"], storage_type(arg.dtype)) for arg in args]
            value = evaluate(op, dtype, values, arg_types).item()
            # A Python float would lose the payload of a NaN, which a bitcast must keep.
            if not (op == "bitcast" and math.isnan(value)):
                return self._emitter.const(value, carrier(dtype))
            if dtype == f32:
                return self._emitter.bitcast(args[0], f32)
        terms = self._terms(args)
        if op == "cast":
            cast = self._conversions.cast(terms[0], arg_types[0], dtype)
            return cast.as_routine(f"{dtype}_from_{arg_types[0]}", x=terms[0]).node
        if op == "bitcast":
            return self._conversions.bitcast(terms[0], arg_types[0], dtype).node
        if op == "mulhi" and self._has_i64 and dtype != i64:
            return (terms[0].to(i64) * terms[1].to(i64) >> 32).to(terms[0].dtype).node
        if op == "where":
            return where(terms[0], terms[1], terms[2]).node
        result = self._float_op(op, terms) if terms[0].dtype == f32 else _exact_op(op, terms)
        if op not in ("div", *_TESTS) and not set(result.node.args) <= set(args):
            operands = dict(zip("x" if len(terms) == 1 else "abc", terms, strict=False))
            result.as_routine(_routine_name(op, terms), "", **operands)
        return result.node

    def end_extremum(self, value: Node) -> None:
        """Keeps later extrema from sharing the test for NaN of this one, so that each is a call of one function."""
        self._emitter.forget(("extremum", value))

    def _float_op(self, op: str, terms: list[Term]) -> Term:
        x = terms[0]
        if op in _FLOAT_OPS:
            return _FLOAT_OPS[op](*terms)
        if op in ("sin", "cos", "tan"):
            return trigonometry.circular(op, x, any_range=self._guarded)
        if op == "div":
            return floats.divide(*terms) if self._guarded else x / terms[1]
        if op in ("minimum", "maximum") and self._guarded:
            return floats.extremum(_HARDWARE_NAMES[op], *terms)
        if op in ("eq", "ne") and x.node is terms[1].node:
            return x.is_nan() if op == "ne" else ~x.is_nan()
        if op == "ne":
            # wgpu's own `!=` is false on NaN.
            return ~x.eq(terms[1])
        return _hardware_op(op, terms)

    def unpack(self, word: Node, position: int | Node, dtype: DType) -> Node:
        """Element `position` of a u32 word of narrow or bool elements, as its carrier."""
        place = Term(self._emitter, position) if isinstance(position, Node) else position
        return storage.unpack(Term(self._emitter, word), place, dtype).node

    def pack(self, values: Sequence[Node], dtype: DType) -> Node:
        """A u32 word of values that already fit `dtype`, from bit 0 up. The rest of it is zero."""
        return self._conversions.pack(self._terms(values), dtype, rounds=False).node

    def _terms(self, nodes: Sequence[Node]) -> list[Term]:
        return [Term(self._emitter, node) for node in nodes]


def _routine_name(op: str, terms: list[Term]) -> str:
    """What a shader's text calls the function for an op, such as `pow_with_2.5`. Constant operands are built in."""
    numbers = (f"{term.constant:{'g' if term.dtype == f32 else 'd'}}" for term in terms if term.constant is not None)
    constants = [number.replace("-", "minus_") for number in numbers]
    return "_with_".join([op, *constants])


def _exact_op(op: str, terms: list[Term]) -> Term:
    """An op on integers or bools."""
    return _INTEGER_OPS[op](*terms) if op in _INTEGER_OPS else _hardware_op(op, terms)


def _hardware_op(op: str, terms: list[Term]) -> Term:
    """An op that the hardware has, with NumPy's meaning."""
    return terms[0].op(_HARDWARE_NAMES.get(op, op), *terms[1:])
