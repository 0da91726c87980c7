"""All that the operators and methods of `kg.Array` call: the ops, their in-place forms, subscripts and text."""

import functools
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from kgen import ops
from kgen.arrays.array import Array
from kgen.errors import ShapeError
from kgen.ops.arguments import Data, op
from kgen.ops.arithmetic import check_number, power_function
from kgen.ops.elementwise import Function, replacement, update
from kgen.ops.keywords import holds_kind
from kgen.ops.subscripts import assignment, indexing

getitem, setitem = indexing, assignment

_OPERATORS: dict[str, Function] = {
    "add": operator.add,
    "subtract": operator.sub,
    "multiply": operator.mul,
    "divide": operator.truediv,
    "floor_divide": operator.floordiv,
    "remainder": operator.mod,
    "power": operator.pow,
    "bitwise_and": operator.and_,
    "bitwise_or": operator.or_,
    "bitwise_xor": operator.xor,
    "left_shift": operator.lshift,
    "right_shift": operator.rshift,
}


@functools.cache
def _storable(function: Function) -> Function:
    """`function`, with a check that storing its result in place does not truncate it, as in NumPy."""

    def checked(target: Any, other: Any) -> Any:
        result = function(target, other)
        fits = holds_kind(target.dtype, result.dtype)
        assert fits, f"the result is {result.dtype}, and cannot be stored in place in {target.dtype}"
        return result

    return checked


def _in_place(name: str) -> Callable[[Array, Data], Any]:
    """The op behind an augmented assignment such as `+=`."""

    def in_place(target: Array, other: Data) -> Array:
        if isinstance(other, int):
            check_number(other, target)
        update(_storable(power_function(target, other) if name == "power" else _OPERATORS[name]), target, other)
        return target

    in_place.__name__ = name
    return op("target", operands=("other",))(in_place)


@op()
def matmul_in_place(target: Array, other: Data) -> Array:
    """The op behind `@=`."""
    product = target @ other
    if product.shape != target.shape:
        raise ShapeError(f"a result of shape {product.shape} does not fit a target of shape {target.shape}")
    update(_storable(replacement), target, product)
    return target


def describe(x: Array) -> str:
    """The text of an array, as NumPy prints them. Of a large one, only the edges are read."""
    options, shown = np.get_printoptions(), x
    is_large, edge = x.size > options["threshold"], options["edgeitems"]
    for axis, extent in enumerate(x.shape):
        if is_large and extent > 2 * edge + 1:
            shown = ops.take(shown, [*range(edge + 1), *range(-edge, 0)], axis)
    host = shown.numpy()
    host = host.astype(np.float32) if x.dtype.name == "bf16" else host
    text = np.array2string(host, separator=", ", prefix="kg.Array(", threshold=0 if is_large else x.size)
    shape = f", shape={x.shape}" if is_large or not x.size else ""
    return f"kg.Array({text}{shape}, dtype={x.dtype}, device={x.device.name!r})"


def __getattr__(name: str) -> Any:
    """Any op by its name, or its in-place form by the name with `_in_place` after it."""
    plain = name.removesuffix("_in_place")
    return _in_place(plain) if plain != name else getattr(ops, name)
