"""Private. Builds NumPy's meaning of each pointwise op out of the hardware's ops. `docs/numerics.md` has the errors."""

import math
from collections.abc import Callable, Sequence

import numpy as np

from kgen.compiler.numerics import exponentials, floats, integers, storage, trigonometry
from kgen.compiler.numerics.terms import Term, where
from kgen.ir.emit import Emitter
from kgen.ir.nodes import Node
from kgen.ir.pointwise import evaluate, storage_type
from kgen.ir.target import Target
from kgen.ir.types import DType, boolean, carrier, f32, i64

_INTEGER_OPS: dict[str, Callable[..., Term]] = {
    "floordiv": integers.floordiv,
    "mod": integers.mod,
    "pow": integers.power,
    "sign": integers.sign,
    "shl": integers.shift_left,
    "shr": integers.shift_right,
    "popcount": integers.popcount,
    "clz": integers.leading_zeros,
    "mulhi": integers.high_product,
}
_FLOAT_OPS: dict[str, Callable[..., Term]] = {
    "floordiv": floats.floordiv,
    "mod": floats.mod,
    "sign": floats.sign,
    "isnan": Term.is_nan,
    "isinf": floats.is_infinite,
    "isfinite": floats.is_finite,
    "pow": exponentials.power,
    "log": exponentials.log,
    "log2": exponentials.log2,
    "log1p": exponentials.log1p,
    "expm1": exponentials.expm1,
    "tanh": exponentials.tanh,
    "sigmoid": exponentials.sigmoid,
    "erf": exponentials.erf,
    "erfc": exponentials.erfc,
    "atan2": trigonometry.atan2,
}


class Numerics:
    """Emits pointwise ops for one target. Narrow values are held in their carriers, already rounded or wrapped.

    Some ops open blocks of their own, and most leave dead nodes behind.
    """

    def __init__(self, emitter: Emitter, target: Target, fast_math: bool = False) -> None:
        self._emitter, self._guarded = emitter, not fast_math
        self._storage = storage.Storage("half_rounding" in target.features, self._guarded)
        self._has_i64 = "i64" in target.features

    def apply(self, op: str, dtype: DType, args: Sequence[Node], arg_types: Sequence[DType]) -> Node:
        """One op of `POINTWISE`, whose result has the type `dtype`."""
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
            return self._storage.cast(terms[0], arg_types[0], dtype).node
        if op == "bitcast":
            return self._storage.bitcast(terms[0], arg_types[0], dtype).node
        if op == "mulhi" and self._has_i64 and dtype != i64:
            return (terms[0].to(i64) * terms[1].to(i64) >> 32).to(terms[0].dtype).node
        if op == "where":
            return where(terms[0], terms[1], terms[2]).node
        return (self._float_op(op, terms) if terms[0].dtype == f32 else _exact_op(op, terms)).node

    def _float_op(self, op: str, terms: list[Term]) -> Term:
        x = terms[0]
        if op in _FLOAT_OPS:
            return _FLOAT_OPS[op](*terms)
        if op in ("sin", "cos", "tan"):
            return trigonometry.circular(op, x, any_range=self._guarded)
        if op == "div":
            return floats.divide(*terms) if self._guarded else x / terms[1]
        if op in ("minimum", "maximum") and self._guarded:
            return floats.extremum(op[:3], *terms)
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
        """Values that already fit `dtype`, as a u32 word from bit 0. The rest of it is zero."""
        return self._storage.pack(self._terms(values), dtype, rounds=False).node

    def is_nan(self, x: Node) -> Node:
        return Term(self._emitter, x).is_nan().node if x.type == f32 else self._emitter.const(False, boolean)

    def _terms(self, nodes: Sequence[Node]) -> list[Term]:
        return [Term(self._emitter, node) for node in nodes]


def _exact_op(op: str, terms: list[Term]) -> Term:
    return _INTEGER_OPS[op](*terms) if op in _INTEGER_OPS else _hardware_op(op, terms)


def _hardware_op(op: str, terms: list[Term]) -> Term:
    return terms[0].op(op[:3] if op in ("minimum", "maximum") else op, *terms[1:])
