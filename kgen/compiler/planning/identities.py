"""The pointwise op behind each kind of reduction, and its identity."""

import math

from kgen.ir.types import DType, boolean, f32, integer_range

REDUCING_OPS = {"sum": "add", "prod": "mul", "max": "maximum", "min": "minimum", "any": "or", "all": "and"}
NUMERIC_KINDS = {REDUCING_OPS[kind]: kind for kind in ("sum", "prod", "max", "min")}
"""The kind of reduction that repeats each op on numbers. On those, `or` and `and` are bitwise, and have none."""
_ON_BOOLS = {"maximum": "or", "minimum": "and"}


def reducing_op(kind: str, dtype: DType) -> str:
    """The pointwise op that combines two partial results of a reduction."""
    op = REDUCING_OPS[kind]
    return _ON_BOOLS.get(op, op) if dtype == boolean else op


def identity_of(op: str, dtype: DType) -> bool | int | float:
    """The identity of a pointwise op, such as 0 for "add" or -inf for "maximum"."""
    if op in ("maximum", "minimum"):
        least, most = (-math.inf, math.inf) if dtype == f32 else integer_range(dtype)
        return most if op == "minimum" else least
    if dtype == boolean:
        return op == "and"
    all_ones = -1 if dtype.kind == "i" else (1 << 8 * dtype.itemsize) - 1
    number = {"mul": 1, "and": all_ones}.get(op, 0)
    return float(number) if dtype == f32 else number
