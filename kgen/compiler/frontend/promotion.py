"""Type promotion: the type in which an op on two operands is done."""

from __future__ import annotations

import numpy as np

from kgen.compiler.frontend.values import Operand, Strength, Value
from kgen.ir.types import DTYPES, DType, boolean, f32, i32, u32

Typing = tuple[DType, Strength]

KIND_ORDER = {"b": 0, "u": 1, "i": 1, "f": 2}
"""A type of a later kind can hold the values of an earlier one, at least roughly."""
_WORDS = {"f": "float", "i": "int", "u": "uint"}
_BY_NUMPY_NAME = {f"{_WORDS[t.kind]}{8 * t.itemsize}": t for t in DTYPES.values() if t.kind != "b" and t.name != "bf16"}
_BY_NUMPY_NAME |= {"bfloat16": DTYPES["bf16"], "bool": boolean}


def as_dtype(thing: object) -> DType | None:
    """The type that a kgen, NumPy or Python type stands for, if there is one."""
    if isinstance(thing, DType):
        return thing
    if thing is float or thing is int or thing is bool:
        return {float: f32, int: i32, bool: boolean}[thing]
    if isinstance(thing, str):
        return DTYPES.get(thing) or _BY_NUMPY_NAME.get(thing)
    if isinstance(thing, np.dtype) or (isinstance(thing, type) and issubclass(thing, np.generic)):
        try:
            return _BY_NUMPY_NAME.get(np.dtype(thing).name)
        except TypeError:
            return None
    return None


def typing_of(operand: Operand) -> Typing:
    """The type and the strength of a value, or of a number on its own."""
    if isinstance(operand, Value):
        return operand.dtype, operand.strength
    if isinstance(operand, bool):
        return boolean, Strength.WEAK
    return (i32 if isinstance(operand, int) else f32), Strength.WEAK


def promote(a: Typing, b: Typing) -> Typing | None:
    """The type and the strength in which two operands meet. None for u32 with a signed type, which have none.

    The higher kind wins, with floats above integers and integers above bools. Within a kind, a weak operand takes the
    other's type. Two strong ones meet in f32 if they are floats, and otherwise in the smallest integer that holds both.
    """
    if a == b:
        return a
    (weaker, low), (firmer, high) = (a, b) if a[1] <= b[1] else (b, a)
    if KIND_ORDER[weaker.kind] > KIND_ORDER[firmer.kind]:
        if high == Strength.WEAK:
            return weaker, high
        # A count of bools is as free to become a u32 as the number that it started from.
        return weaker, Strength.INDEX if weaker == i32 and low < Strength.STRONG else Strength.STRONG
    if low == Strength.WEAK or KIND_ORDER[weaker.kind] < KIND_ORDER[firmer.kind] or weaker == firmer:
        return firmer, high
    if firmer.kind == "f":
        return f32, high
    if low == Strength.INDEX and firmer == u32:
        return u32, high
    if weaker.kind == firmer.kind:
        return max(weaker, firmer, key=lambda t: t.itemsize), high
    signed, unsigned = (weaker, firmer) if weaker.kind == "i" else (firmer, weaker)
    if unsigned == u32:
        return None
    return DTYPES[f"i{8 * max(signed.itemsize, 2 * unsigned.itemsize)}"], high
