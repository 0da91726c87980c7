"""`kg.rand`: the Philox 2x32 generator of Salmon, Moraes, Dror and Shaw, which keeps no state."""

from __future__ import annotations

from kgen.compiler.frontend.arithmetic import Arithmetic
from kgen.compiler.frontend.values import Operand
from kgen.ir.types import f32, u32

_MULTIPLIER, _KEY_STEP, _ROUNDS = 0xD256D193, 0x9E3779B9, 10
_FLOAT_BITS = 24
"""An f32 holds every multiple of 2^-24 below 1."""


def rand(arithmetic: Arithmetic, seed: object, counter: object) -> Operand:
    """An f32 in [0, 1) from the low 32 bits of two integers."""
    apply = arithmetic.apply
    key: Operand = arithmetic.cast(arithmetic.integer(seed, "the seed of kg.rand"), u32)
    left: Operand = arithmetic.cast(arithmetic.integer(counter, "the counter of kg.rand"), u32)
    right: Operand = 0
    for _ in range(_ROUNDS):
        upper = apply("mulhi", left, _MULTIPLIER)
        left, right = apply("xor", apply("xor", upper, key), right), apply("mul", left, _MULTIPLIER)
        key = apply("add", key, _KEY_STEP)
    return apply("mul", arithmetic.cast(apply("shr", left, 32 - _FLOAT_BITS), f32), 2.0**-_FLOAT_BITS)
