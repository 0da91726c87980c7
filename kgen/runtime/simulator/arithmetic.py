"""The ops of the thread IR that compute a value from others in the same thread."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from kgen.ir.nodes import Node
from kgen.ir.pointwise import Array, storage_type
from kgen.ir.types import integer_range
from kgen.runtime.simulator.batch import Batch
from kgen.runtime.simulator.lanes import (
    Lanes,
    Mask,
    Value,
    bit_type,
    bits_of,
    choose,
    depending_on,
    every_bit,
    tainted,
    within,
)


def _half_bits(x: Array) -> Array:
    return x.astype(np.float16).view(np.uint16).astype(np.uint32)


FUNCTIONS: dict[str, Callable[..., Any]] = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "neg": np.negative,
    "div": lambda a, b: _quotient(a, b) if a.dtype.kind == "f" else a // b,
    "rem": np.remainder,
    "min": np.minimum,
    "max": np.maximum,
    "abs": np.abs,
    "lt": np.less,
    "le": np.less_equal,
    "eq": np.equal,
    "ne": np.not_equal,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
    "not": np.invert,
    "shl": lambda a, count: a << count.astype(a.dtype),
    "shr": lambda a, count: a >> count.astype(a.dtype),
    # Unfused, which is all that a device promises.
    "fma": lambda a, b, c: a * b + c,
    "floor": np.floor,
    "ceil": np.ceil,
    "trunc": np.trunc,
    "round": np.rint,
    "sqrt": np.sqrt,
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "exp": np.exp,
    "exp2": np.exp2,
    "log": np.log,
    "log2": np.log2,
    "sin": np.sin,
    "cos": np.cos,
    "popcount": lambda x: np.bitwise_count(x).astype(np.uint32),
    "clz": lambda x: (32 - np.frexp(x.astype(np.float64))[1]).astype(np.uint32),
    "pack_half": lambda low, high: _half_bits(low) | _half_bits(high) << 16,
}
_PARTIAL = frozenset({"div", "rem", "min", "max", "abs", "shl", "shr", "convert"})
"""The ops that are undefined for some operands."""
_LARGEST_DIVISOR = 2.0**126
"""The greatest f32 whose reciprocal is not denormal."""
OPS = frozenset({*FUNCTIONS, "select", "convert", "bitcast", "unpack_half"})


def _quotient(a: Array, b: Array) -> Array:
    """Divides floats as a GPU does: by the divisor's reciprocal, which is flushed to zero if it is denormal."""
    return a / np.where(abs(b) > _LARGEST_DIVISOR, b * np.float32(np.inf), b)


def compute(node: Node, args: list[Lanes], mask: Mask, batch: Batch) -> Value:
    """Gives the result of an op of `OPS`, with the bits that are undefined in it."""
    op = node.op
    if function := FUNCTIONS.get(op):
        data = function(*[x.data for x in args])
    elif op == "convert":
        data = args[0].data.astype(storage_type(node.dtype))
    elif op == "bitcast":
        return Lanes(args[0].data.view(storage_type(node.dtype)), args[0].poison, args[0].cause)
    elif op == "select":
        return _with_poison_of(choose(args[0].data, args[1], args[2]), args[0])
    else:
        return _half(args[0], 0, batch.flushes_halves), _half(args[0], 16, batch.flushes_halves)
    is_poisoned = any(arg.poison is not None for arg in args)
    result = _spread_poison(op, data, args) if is_poisoned else Lanes(data)
    if op in _PARTIAL and (found := _undefined(node, [x.data for x in args])):
        where, reason = within(mask, found[0]), found[1]
        if where.any():
            return _with_poison_of(
                result, Lanes(where, where, batch.causes.number(f"{reason}, at {batch.describe(node)}"))
            )
    return result


def _with_poison_of(value: Lanes, source: Lanes) -> Lanes:
    """Gives `value`, made wholly undefined wherever `source` is."""
    if source.poison is None:
        return value
    return tainted(value.data, value.bits | every_bit(source.poison != 0, value.data), [value, source])


def _half(word: Lanes, shift: int, flushes: bool) -> Lanes:
    """Gives the f16 that starts at bit `shift` of each word, as an f32. If it `flushes`, a denormal gives 0."""
    data = (word.data >> shift).astype(np.uint16).view(np.float16).astype(np.float32)
    if flushes:
        data = np.where(abs(data) < np.finfo(np.float16).smallest_normal, data * np.float32(0), data)
    if word.poison is None:
        return Lanes(data)
    return tainted(data, every_bit((word.poison >> shift & 0xFFFF) != 0, data), [word])


def _undefined(node: Node, args: list[Array]) -> tuple[Array, str] | None:
    """Gives where an op is undefined for these operands, and why. Gives None if it never is."""
    op, is_float = node.op, args[0].dtype.kind == "f"
    if op in ("div", "rem") and not is_float:
        return (args[0] < 0) | (args[1] <= 0), "a negative dividend, or a divisor that is not positive"
    if op in ("min", "max") and is_float:
        return np.isnan(args[0]) | np.isnan(args[-1]), "a NaN operand"
    if op in ("shl", "shr"):
        return args[1] >= 8 * args[0].itemsize, "a shift by the width or more"
    if op == "convert" and is_float and node.dtype.kind != "f":
        (low, high), whole = integer_range(node.dtype), np.trunc(args[0])
        return ~((whole >= float(low)) & (whole < float(high + 1))), f"a float that does not fit {node.dtype}"
    return None


def _spread_poison(op: str, data: Array, args: list[Lanes]) -> Lanes:
    """Carries the operands' undefined bits into a result, bit by bit for the ops that pack and unpack words."""
    a, b = args[0], args[-1]
    if op in ("and", "or"):
        # A bit matters unless the other operand's is defined, and decides the result.
        open_a, open_b = ((bits_of(x.data) if op == "and" else ~bits_of(x.data)) | x.bits for x in (a, b))
        return tainted(data, a.bits & open_b | b.bits & open_a, args)
    if op in ("xor", "not"):
        return tainted(data, a.bits | b.bits, args)
    if op in ("shl", "shr"):
        return _with_poison_of(tainted(data, bits_of(FUNCTIONS[op](a.bits.view(data.dtype), b.data)), [a]), b)
    if op == "pack_half":
        return tainted(data, every_bit(a.bits != 0, data) >> 16 | every_bit(b.bits != 0, data) << 16, args)
    if a.data.dtype.kind in "iu" and data.dtype.kind in "iu":
        if op == "convert":
            return tainted(data, a.bits.view(a.data.dtype).astype(bit_type(data)), args)
        if op in ("add", "sub", "mul", "neg"):
            either = a.bits | b.bits
            # A carry spreads the lowest undefined bit to all above it.
            return tainted(data, either | np.negative(either), args)
    return depending_on(data, args)
